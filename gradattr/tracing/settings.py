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
from gradattr.gradients.optimizer_state.unpickle import load_tensors
from gradattr.options.declare import checked, flatten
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
)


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


def recorded_beta(checkpoint: Path) -> float | None:
    settings = _json(checkpoint / "checkpoint.json").get("settings") or _trainer_arguments(checkpoint)
    return beta if isinstance(beta := settings.get("beta"), float) and beta > 0 else None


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
            found |= {
                key: settings.get(key)
                for key in (*_RETRAINING, *flatten(OptimizerOptions()))
                if not (settings["adapter"] and key.startswith("lora_"))
            }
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
    with suppress(*_UNREADABLE):
        return vars(load_tensors(checkpoint / "training_args.bin"))
    return {}
