"""Reads the DeepSpeed JSON file of `gradattr train --parallel zero`, and fills in its "auto" values from the flags."""

import json
import math
from pathlib import Path
from typing import Any

from gradattr.config.recipes import find_recipe
from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError
from gradattr.utils.console import note

_AUTO = "auto"
# These features would split the model or the step in ways that the training loop does not know about.
_UNSUPPORTED_KEYS = (
    *("tensor_parallel", "expert_parallel", "pipeline"),
    *("sequence_parallel_size", "elasticity", "torch_autocast"),
)


def zero_config(options: TrainOptions, ranks: int, passes: int, hidden_size: int) -> dict[str, Any]:
    """Return the configuration to give DeepSpeed, or raise if the file disagrees with a flag.

    `passes` is the number of micro-batches that each rank runs in a step.
    """
    path, config = _read_config(options)
    for key in ("optimizer", "scheduler"):
        if key in config:
            _check_section_is_unused(path, key, config.pop(key))

    micro_batch_size = min(options.micro_batch_size, math.ceil(options.batch_size / ranks))
    values_from_flags = [
        ("train_batch_size", options.batch_size, "--batch-size"),
        ("train_micro_batch_size_per_gpu", micro_batch_size, "--micro-batch-size"),
        ("gradient_accumulation_steps", passes, "--batch-size"),
        ("gradient_clipping", options.optim.max_grad_norm, "--max-grad-norm"),
        ("managed_gradient_accumulation", True, "gradattr"),
        ("bf16.enabled", options.loading.dtype == "bfloat16", "--dtype"),
        ("fp16.enabled", options.loading.dtype == "float16", "--dtype"),
    ]
    for name, value, flag in values_from_flags:
        section_name, _, key = name.rpartition(".")
        section = config.setdefault(section_name, {}) if section_name else config
        if section.get(key, _AUTO) not in (_AUTO, value):
            raise GradattrError(
                f"{path}: {name} is {json.dumps(section[key])}, but {flag} makes it {json.dumps(value)}. "
                'Set it to "auto".'
            )
        section[key] = value
    # DeepSpeed requires this to equal micro-batch size * passes * ranks, but our batches need not divide evenly.
    del config["train_batch_size"]
    config["zero_force_ds_cpu_optimizer"] = False

    zero = config["zero_optimization"]
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero |= {key: size for key, size in sizes.items() if zero.get(key) == _AUTO}
    if options.compile and zero["stage"] == 3:
        raise GradattrError(f"{path}: --compile cannot trace stage 3, which swaps weights. Use stage 2 or FSDP.")
    return config


def disables_dtype(options: TrainOptions, dtype: str) -> bool:
    """Return whether the file explicitly turns this half precision off."""
    _, config = _read_config(options)
    return config.get("bf16" if dtype == "bfloat16" else "fp16", {}).get("enabled") is False


def _read_config(options: TrainOptions) -> tuple[Path, dict[str, Any]]:
    path = find_recipe(options.deepspeed or "deepspeed/zero3.json")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GradattrError(f"{path}: not valid JSON: {error}") from None
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise GradattrError(f"{path}: zero_optimization.stage must be 1, 2 or 3. Without sharding, use --parallel ddp.")
    for key in ("optimizer", "scheduler", "fp16", "bf16"):
        if not isinstance(config.get(key, {}), dict):
            raise GradattrError(f"{path}: {key} must be a JSON object.")
    for key in _UNSUPPORTED_KEYS:
        if key in config:
            raise GradattrError(f"{path}: {key} is not supported. Remove it.")
    offload = zero.get("offload_optimizer")
    if isinstance(offload, dict) and offload.get("device") == "nvme":
        raise GradattrError(f"{path}: collect cannot read optimizer state that was offloaded to nvme. Offload to cpu.")
    return path, config


def _check_section_is_unused(path: Path, key: str, section: dict[str, Any]) -> None:
    """Raise if the optimizer or scheduler section sets a value, because the flags decide both."""
    # torch_adam only chooses an implementation.
    ignored = [name for name, value in section.get("params", {}).items() if value != _AUTO and name != "torch_adam"]
    if key == "optimizer" and str(section.get("type")).lower() not in ("adam", "adamw"):
        ignored.insert(0, "type")
    if ignored:
        raise GradattrError(
            f"{path}: the {key} is set by flags, so its {ignored[0]} would be ignored. Remove the {key} section."
        )
    note(f"The {key} section of the DeepSpeed configuration is not used, because the flags decide the {key}.")
