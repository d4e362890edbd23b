"""Starts DeepSpeed for --parallel zero, and undoes the global changes that it makes to the process."""

import copy
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradattr.errors import GradattrError


def import_deepspeed() -> Any:
    """Import DeepSpeed, which is optional and slow to import."""
    if importlib.util.find_spec("deepspeed") is None:
        raise GradattrError("--parallel zero needs DeepSpeed: pip install deepspeed")
    import deepspeed

    # On a CPU this operator takes over a minute to compile, and with it a failed rank can hang the others.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def check_zero(config: dict[str, Any], device: torch.device) -> None:
    """Raise if DeepSpeed cannot run this config on this device. No model is needed, so this can fail early."""
    deepspeed = import_deepspeed()
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != device.type:
        raise GradattrError(f"DeepSpeed would run on {accelerator.device_name()}. Set DS_ACCELERATOR={device.type}.")
    if config.get("fp16", {}).get("enabled") and not accelerator.is_fp16_supported():
        raise GradattrError("DeepSpeed does not support float16 on this device. Use --dtype bfloat16.")
    deepspeed.init_distributed()
    try:
        deepspeed.DeepSpeedConfig(copy.deepcopy(config))
    except (AssertionError, TypeError, ValueError, deepspeed.DeepSpeedConfigError) as error:
        raise GradattrError(f"The DeepSpeed config is invalid: {' '.join(str(error).split()):.400}") from error


def zero_engine(
    model: nn.Module, config: dict[str, Any], cleanup: ExitStack, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Create a DeepSpeed engine from a config that passed `check_zero`. `cleanup` destroys it."""
    engine = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    cleanup.callback(engine.destroy)  # or DeepSpeed would keep the model alive
    return engine


@contextmanager
def restore_after_deepspeed() -> Iterator[None]:
    """On exit, restore torch's `linear`, which DeepSpeed replaces, and release DeepSpeed's process groups."""
    deepspeed = import_deepspeed()
    attributes = [(nn.functional, "linear"), (deepspeed.comm.comm, "cdb"), (deepspeed.utils.groups, "_WORLD_GROUP")]
    originals = [getattr(*attribute) for attribute in attributes]
    try:
        yield
        # Not after an error: that would wait for ranks that are inside a collective.
        if (group := deepspeed.utils.groups._WORLD_GROUP) is not originals[-1]:
            torch.distributed.destroy_process_group(group)
    finally:
        for attribute, value in zip(attributes, originals, strict=True):
            setattr(*attribute, value)


@contextmanager
def zero_for_collection(model: nn.Module) -> Iterator[None]:
    """Let ZeRO-3 gather weights, but stop it from reducing gradients or rejecting tensors that are not parameters.

    This can apply to an unsharded model too, since a user's engine replaces torch's `linear` for the whole process.
    """
    replaced = (nn.functional.linear.__module__ or "").startswith("deepspeed")
    if not replaced and not any(hasattr(weight, "ds_id") for weight in model.parameters()):
        yield
        return
    # On a block of experts, a training engine reduces gradients after any backward pass, and makes up missing ones.
    reduce_hooks = [
        (module._backward_hooks, key, hook)
        for module in model.modules()
        for key, hook in module._backward_hooks.items()
        if getattr(hook, "__name__", None) == "reduce_leaf_module_grads"
    ]
    deepspeed_linear = nn.functional.linear

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # DeepSpeed's version lets a weight be freed until the backward pass, but accepts only real parameters.
        return (deepspeed_linear if type(weight) is nn.Parameter else torch._C._nn.linear)(input, weight, bias)

    nn.functional.linear = linear
    for hooks, key, _ in reduce_hooks:
        del hooks[key]
    try:
        yield
    finally:
        nn.functional.linear = deepspeed_linear
        for hooks, key, hook in reduce_hooks:
            hooks[key] = hook
