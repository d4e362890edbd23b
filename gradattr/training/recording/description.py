"""Describes a run's model, optimizer, trainer and loss as the JSON values that record.json stores."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer

from gradattr.models import language_model, named_weights
from gradattr.models.names import input_embedding

# Matches arguments such as hub_token, which must not be stored. eos_token and pad_token are not secrets.
_SECRET = re.compile(r"(?i)(^|_)(?<!eos_)(?<!pad_)token$|secret|password|api_?key|credential")
_KNOWN_TRAINERS = ("SFTTrainer", "DPOTrainer", "Trainer")
_STANDARD_DPO = {"use_weighting": False, "ld_alpha": None, "sync_ref_model": False, "f_divergence_type": "reverse_kl"}


def describe_model(model: nn.Module) -> dict[str, Any]:
    """Describe how the base model was loaded."""
    base = language_model(model)
    name = str(base.config.name_or_path)
    quantize = None
    if getattr(base, "is_loaded_in_8bit", False):
        quantize = "int8"
    elif getattr(base, "is_loaded_in_4bit", False):
        quantize = base.config.quantization_config.bnb_4bit_quant_type
    return {
        "name": str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        "revision": getattr(base.config, "_commit_hash", None),
        "dtype": str(input_embedding(model).weight.dtype).removeprefix("torch."),
        "attention": base.config._attn_implementation,
        "quantize": quantize,
    }


def describe_optimizer(optimizer: Any, model: nn.Module) -> dict[str, Any]:
    """Describe the optimizer's class, and each group's parameter names and settings. Each step stores its `lr`."""
    members = _group_members(optimizer)
    optimizer = unwrap_optimizer(optimizer)
    names = {weight: name for name, weight in named_weights(model).items() if weight.requires_grad}
    groups = [
        {"names": [names[weight] for weight in weights if weight in names]}
        | to_json({key: value for key, value in group.items() if key not in ("params", "param_names", "lr")})
        for group, weights in zip(optimizer.param_groups, members, strict=True)
    ]
    if not any(group["names"] for group in groups):  # FSDP1 has replaced the weights with flat copies
        groups[0]["names"] = list(names.values())
    return {"class": f"{type(optimizer).__module__}.{type(optimizer).__qualname__}", "groups": groups}


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside the wrappers of accelerate and DeepSpeed."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer


def _group_members(optimizer: Any) -> list[list[nn.Parameter]]:
    """Return the model's parameters in each group. DeepSpeed puts flat copies there, and lists these elsewhere."""
    groups = unwrap_optimizer(optimizer).param_groups
    while optimizer is not None:
        attributes = vars(optimizer)
        stage_3 = [group["params"] for group in attributes.get("trainable_param_groups", ())]
        members = attributes.get("bit16_groups") or attributes.get("bf16_groups") or stage_3
        if len(members) == len(groups):
            return members
        optimizer = attributes.get("optimizer")
    return [group["params"] for group in groups]


def describe_trainer(trainer: Any) -> dict[str, Any]:
    """Describe a Trainer's class, arguments, number of ranks and planned steps."""
    arguments = to_json(trainer.args.to_dict())
    # `accelerate launch` and DeepSpeed's configuration can override the arguments.
    precision = trainer.accelerator.mixed_precision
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
    """Describe the loss that the trainer's arguments specify. A custom loss is compared with it during training."""
    args: Any = trainer.args
    name = _library_class(trainer).__name__
    if name not in _KNOWN_TRAINERS:
        return unknown_loss(f"the loss of {name}")
    if name == "DPOTrainer":
        for key, value in _STANDARD_DPO.items():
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
    """Describe a loss that gradattr cannot compute. `name` appears in error messages."""
    return {"kind": "unknown", "name": name}


def has_custom_loss(trainer: Trainer) -> bool:
    """Return whether the user gave a loss function, or overrode the method that computes the loss."""
    library = _library_class(trainer)
    return trainer.compute_loss_func is not None or any(
        getattr(getattr(trainer, method, None), "__func__", None) is not getattr(library, method, None)
        for method in ("compute_loss", "_compute_loss")
    )


def _library_class(trainer: Trainer) -> type:
    """Return the class of transformers or TRL that the trainer is, or is derived from."""
    return next(cls for cls in type(trainer).__mro__ if cls.__module__.startswith(("transformers.", "trl.")))


def to_json(values: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that JSON can hold, without access tokens."""
    kept = {}
    for key, value in values.items():
        if not _SECRET.search(str(key)):
            with suppress(TypeError, ValueError):
                kept[key] = to_json(value) if isinstance(value, dict) else json.loads(json.dumps(value))
    return kept
