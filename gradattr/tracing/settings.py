"""How a checkpoint was trained, as far as it says, in gradattr's options. TRL's and transformers' are read too."""

import json
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradattr.data import Rows
from gradattr.data.messages import holds_messages
from gradattr.data.schema import EXCHANGE, MESSAGES, PAIR
from gradattr.errors import GradattrError
from gradattr.following.run import is_run, open_run
from gradattr.options.data import RowOptions
from gradattr.options.declare import changed, checked, flatten, pick
from gradattr.options.model import LoraOptions
from gradattr.options.train import EvaluateOptions, OptimizerOptions, TrainOptions

_UNREADABLE = (
    GradattrError,
    OSError,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)
_RETRAINING = (
    "params",
    "epochs",
    "batch_size",
    "objective",
    "beta",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "quantize",
    "seed",
)
# What `evaluate` has no option for, with the values that need none.
_NOT_REPEATED: dict[str, Any] = {"steps": None, "max_steps": -1, "fraction": 1, "holdout": 0, "residual_dropout": 0}
_NOT_REPEATED |= {
    "lora_dropout": 0,
    "modules_to_save": None,
    "use_rslora": False,
    "use_dora": False,
    "rank_pattern": {},
}


def in_its_run(checkpoint: Path) -> Path:
    """For an adapter that was saved apart, the checkpoint of the run around it that has the same weights."""
    for folder in filter(is_run, [checkpoint, *checkpoint.resolve().parents[:2]]):
        if not any((checkpoint / name).is_file() for name in ("checkpoint.json", "training_args.bin")):
            with suppress(GradattrError):
                return open_run(folder, checkpoint).final
    return checkpoint


def recorded_rows(place: Path) -> dict[str, Any]:
    """The columns and weights of a run of `gradattr train`, from its folder or a checkpoint in it."""
    record = _json(place / "run.json") or (
        _json(place / "checkpoint.json") and _json(place.resolve().parent / "run.json")
    )
    with suppress(*_UNREADABLE):
        found = changed(pick(RowOptions, record["data"]["row_options"]))
        return {key: value for key, value in found.items() if key not in ("limit", "split", "subset", "data_revision")}
    return {}


def recorded_objective(checkpoint: Path, rows: Rows) -> dict[str, Any]:
    """Pairs are taken for DPO's, which is what trainers do with them."""
    arguments = _json(checkpoint / "checkpoint.json").get("settings") or _trainer_arguments(checkpoint)
    if rows.shapes[0].kind == PAIR:
        return {
            "objective": "dpo",
            "beta": beta if isinstance(beta := arguments.get("beta"), float) and beta > 0 else None,
        }
    return {"weight_column": "label"} if "desirable_weight" in arguments else {}  # of KTOConfig


def recorded_tokens(checkpoint: Path, rows: Rows) -> dict[str, Any]:
    """Its chat format, loss mask and length, where those are not gradattr's defaults."""
    if ours := _json(checkpoint / "checkpoint.json"):
        with suppress(*_UNREADABLE):
            return checked(TrainOptions, ours["tokens"])
    arguments = _trainer_arguments(checkpoint)
    found = {"max_length": length} if type(length := arguments.get("max_length")) is int else {}
    if not arguments.keys() & {"completion_only_loss", "precompute_ref_log_probs"}:  # of SFTConfig, and of DPOConfig
        return found
    first = next(row for row in rows if not row.fault)
    shape, tokens = rows.shapes[0], dict[str, Any]()
    if shape.kind in (EXCHANGE, PAIR):
        tokens["loss_on"] = "all" if arguments.get("completion_only_loss") is False else "completion"
        if not any(holds_messages(first.values.get(column)) for column in shape.columns.values()):
            tokens["chat_format"] = "raw"
    elif shape.kind == MESSAGES:
        tokens["loss_on"] = "assistant" if arguments.get("assistant_only_loss") else "all"
    return found | tokens


def recorded_start(checkpoint: Path) -> str | None:
    """The adapter that `gradattr train` went on from."""
    return _json(checkpoint / "checkpoint.json").get("settings", {}).get("adapter")


def not_repeated(checkpoint: Path) -> list[str]:
    """What was set in training, and is missing from `retraining_options`."""
    trained = _json(checkpoint / "checkpoint.json").get("settings") or _trainer_arguments(checkpoint)
    found = (adapter := _json(checkpoint / "adapter_config.json")) | trained
    missing = [key for key, usual in _NOT_REPEATED.items() if found.get(key) not in (usual, None)]
    missing += ["the pattern of target_modules"] if isinstance(adapter.get("target_modules"), str) else []
    missing += ["KTO's loss"] if "desirable_weight" in trained else []
    return missing if trained else [*missing, "the rate, batch size and epochs, which are not recorded"]


def recorded_base(checkpoint: Path) -> str | None:
    """The model that `gradattr train` started a whole model from."""
    settings = _json(checkpoint / "checkpoint.json").get("settings", {})
    return None if settings.get("from_scratch") else settings.get("model")


def retraining_options(checkpoint: Path) -> dict[str, Any]:
    """For `evaluate removal`, where they are not its defaults."""
    found = dict[str, Any]()
    with suppress(*_UNREADABLE):
        if adapter := _json(checkpoint / "adapter_config.json"):
            found = {"params": "lora", "lora_rank": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
            if isinstance(adapter["target_modules"], list):
                found["lora_targets"] = sorted(adapter["target_modules"])
        if settings := _json(checkpoint / "checkpoint.json").get("settings"):
            found |= {key: settings.get(key) for key in (*_RETRAINING, *flatten(OptimizerOptions()))}
            if settings["steps"]:
                found["epochs"] = max(1, round(_json(checkpoint / "checkpoint.json")["epoch"]))
            if settings["adapter"]:  # which brings its own shape
                found = {key: value for key, value in found.items() if key not in flatten(LoraOptions())}
        elif arguments := _trainer_arguments(checkpoint):
            state = _json(checkpoint / "trainer_state.json")
            ranks = getattr(arguments.get("distributed_state"), "num_processes", 1)
            found["batch_size"] = (
                arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"] * ranks
            )
            found |= {
                "lr": arguments["learning_rate"],
                "epochs": max(1, round(state.get("epoch") or arguments["num_train_epochs"])),
            }
            found |= {
                "warmup": arguments["warmup_steps"],
                "max_grad_norm": arguments["max_grad_norm"],
                "weight_decay": arguments["weight_decay"],
                "betas": (arguments["adam_beta1"], arguments["adam_beta2"]),
                "eps": arguments["adam_epsilon"],
            }
            kind = (
                str(getattr(kind := arguments["lr_scheduler_type"], "arguments", [kind])[-1]).lower().partition("_")[0]
            )
            found["schedule"] = kind if kind in ("linear", "cosine", "constant") else None
    defaults = flatten(EvaluateOptions())
    with suppress(GradattrError):
        return {key: value for key, value in checked(EvaluateOptions, found).items() if value != defaults[key]}
    return {}


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return {**json.loads(path.read_bytes())}
    return {}


def _trainer_arguments(checkpoint: Path) -> dict[str, Any]:
    from gradattr.gradients.optimizer_state.unpickle import load_tensors  # torch is slow to import

    with suppress(*_UNREADABLE):
        return vars(load_tensors(checkpoint / "training_args.bin"))
    return {}
