"""What a record says about a run besides its steps: the model, the optimizer, and a Trainer's arguments and loss."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from gradattr.models import language_model, named_weights
from gradattr.models.names import input_embedding

# Arguments such as hub_token, also within dicts such as model_init_kwargs. eos_token and pad_token are no secrets.
_SECRET = re.compile(r"(?i)(^|_)(?<!eos_)(?<!pad_)token$|secret|password|api_?key|credential")
_KNOWN_TRAINERS = ("SFTTrainer", "DPOTrainer", "Trainer")


def describe_model(model: nn.Module) -> dict[str, Any]:
    """How the base model was loaded."""
    base = language_model(model)
    name = str(base.config.name_or_path)
    quantize = (
        base.config.quantization_config.bnb_4bit_quant_type if getattr(base, "is_loaded_in_4bit", False) else None
    )
    return {
        "name": str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        "revision": getattr(base.config, "_commit_hash", None),
        "dtype": str(input_embedding(model).weight.dtype).removeprefix("torch."),
        "attention": base.config._attn_implementation,
        "quantize": "int8" if getattr(base, "is_loaded_in_8bit", False) else quantize,
    }


def describe_optimizer(optimizer: Any, model: nn.Module) -> dict[str, Any]:
    """Its class, and for each parameter group the names and the settings. `lr` is left to each step's record."""
    optimizer, members = plain_optimizer(optimizer), _group_members(optimizer)
    names = {weight: name for name, weight in named_weights(model).items() if weight.requires_grad}
    groups = [
        {"names": [names[weight] for weight in weights if weight in names]}
        | to_json({key: value for key, value in group.items() if key not in ("params", "param_names", "lr")})
        for group, weights in zip(optimizer.param_groups, members, strict=True)
    ]
    if not any(group["names"] for group in groups):  # an engine has flattened the weights beyond recognition
        groups[0]["names"] = list(names.values())
    return {"class": f"{type(optimizer).__module__}.{type(optimizer).__qualname__}", "groups": groups}


def plain_optimizer(optimizer: Any) -> Any:
    """Without the wrappers of accelerate and DeepSpeed."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer


def _group_members(optimizer: Any) -> list[list[Tensor]]:
    """DeepSpeed puts flat copies in the groups, and keeps the model's own parameters beside them."""
    groups = plain_optimizer(optimizer).param_groups
    while optimizer is not None:
        held = vars(optimizer)
        stage_3 = [group["params"] for group in held.get("trainable_param_groups", ())]
        if len(members := held.get("bit16_groups") or held.get("bf16_groups") or stage_3) == len(groups):
            return members
        optimizer = held.get("optimizer")
    return [group["params"] for group in groups]


def describe_trainer(trainer: Any) -> dict[str, Any]:
    # `accelerate launch` and DeepSpeed's own configuration can override the arguments.
    arguments, precision = to_json(trainer.args.to_dict()), trainer.accelerator.mixed_precision
    arguments |= {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    if trainer.is_deepspeed_enabled:
        arguments["deepspeed"] = arguments.get("deepspeed") or True
        arguments["max_grad_norm"] = trainer.deepspeed.gradient_clipping()
    if trainer.is_fsdp_enabled:
        arguments["fsdp"] = arguments.get("fsdp") or True
    return {
        "class": _library_class(trainer).__name__,
        "arguments": arguments,
        "ranks": trainer.accelerator.num_processes,
        "steps": trainer.state.max_steps,
    }


def describe_loss(trainer: Trainer) -> dict[str, Any]:
    """By the trainer's arguments. A loss that the user wrote is checked against this while the run trains."""
    args: Any = trainer.args
    name = _library_class(trainer).__name__
    if name not in _KNOWN_TRAINERS:
        return unknown_loss(f"the loss of {name}")
    if name == "DPOTrainer":
        usual = {"use_weighting": False, "ld_alpha": None, "sync_ref_model": False, "f_divergence_type": "reverse_kl"}
        for key, value in usual.items():
            if getattr(args, key, value) != value:
                return unknown_loss(f"DPO with {key}={getattr(args, key)}")
        types = [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type)
        weights = list(args.loss_weights or [1.0] * len(types))
        settings = {"beta": args.beta, "label_smoothing": args.label_smoothing}
        return {"kind": "dpo", "loss_type": types, "loss_weights": weights, **settings}
    if getattr(args, "loss_type", None) not in (None, "nll", "chunked_nll"):
        return unknown_loss(f"loss_type={args.loss_type}")
    return {"kind": "cross_entropy", "label_smoothing": args.label_smoothing_factor, "average": "token"}


def unknown_loss(name: str) -> dict[str, Any]:
    return {"kind": "unknown", "name": name}


def has_custom_loss(trainer: Trainer) -> bool:
    """Whether the user gave a loss function, or overrode the method that computes the loss."""
    library = _library_class(trainer)
    return trainer.compute_loss_func is not None or any(
        getattr(getattr(trainer, method, None), "__func__", None) is not getattr(library, method, None)
        for method in ("compute_loss", "_compute_loss")
    )


def _library_class(trainer: Trainer) -> type:
    """The class of transformers or TRL that the trainer is, or is derived from."""
    return next(cls for cls in type(trainer).__mro__ if cls.__module__.startswith(("transformers.", "trl.")))


def to_json(values: dict[str, Any]) -> dict[str, Any]:
    """The entries that JSON can hold, without access tokens."""
    kept = {}
    for key, value in values.items():
        if not _SECRET.search(str(key)):
            with suppress(TypeError, ValueError):
                kept[key] = to_json(value) if isinstance(value, dict) else json.loads(json.dumps(value))
    return kept
