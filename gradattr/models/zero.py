"""Running DeepSpeed, and leaving the process as it was."""

import copy
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradattr.errors import GradattrError


def import_deepspeed() -> Any:
    if importlib.util.find_spec("deepspeed") is None:
        raise GradattrError("--parallel zero needs DeepSpeed: pip install deepspeed")
    import deepspeed

    # On a CPU this operator takes over a minute to compile, and with it a failed rank can hang the others.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def check_zero(config: dict[str, Any], device: torch.device) -> None:
    """Have DeepSpeed read its configuration, which needs no model."""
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
        raise GradattrError(f"DeepSpeed refuses its configuration: {' '.join(str(error).split()):.400}") from error


def zero_engine(
    model: nn.Module, config: dict[str, Any], cleanup: ExitStack, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """DeepSpeed's engine, for a configuration that passed `check_zero`."""
    engine = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    cleanup.callback(engine.destroy)  # or DeepSpeed would keep the model alive
    return engine


@contextmanager
def restore_after_deepspeed() -> Iterator[None]:
    """Afterwards the process is as it was. DeepSpeed replaces torch's `linear` and keeps process groups for good."""
    deepspeed = import_deepspeed()
    places = [(nn.functional, "linear"), (deepspeed.comm.comm, "cdb"), (deepspeed.utils.groups, "_WORLD_GROUP")]
    before = [getattr(*place) for place in places]
    try:
        yield
        # Not after an error: that would wait for ranks that are inside a collective.
        if (group := deepspeed.utils.groups._WORLD_GROUP) is not before[-1]:
            torch.distributed.destroy_process_group(group)
    finally:
        for place, value in zip(places, before, strict=True):
            setattr(*place, value)


@contextmanager
def zero_for_collection(model: nn.Module) -> Iterator[None]:
    """Keep ZeRO-3 to fetching weights. An engine of the caller's leaves its `linear` in place for other models too."""
    replaced = (nn.functional.linear.__module__ or "").startswith("deepspeed")
    if not replaced and not any(hasattr(weight, "ds_id") for weight in model.parameters()):
        yield
        return
    # On a block of experts, a training engine reduces gradients after any backward pass, and makes up missing ones.
    reducing = [
        (module._backward_hooks, key, hook)
        for module in model.modules()
        for key, hook in module._backward_hooks.items()
        if getattr(hook, "__name__", None) == "reduce_leaf_module_grads"
    ]
    of_zero = nn.functional.linear

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # DeepSpeed's lets a weight be freed until the backward pass, but cannot take a stand-in for one.
        return (of_zero if type(weight) is nn.Parameter else torch._C._nn.linear)(input, weight, bias)

    nn.functional.linear = linear
    for hooks, key, _ in reducing:
        del hooks[key]
    try:
        yield
    finally:
        nn.functional.linear = of_zero
        for hooks, key, hook in reducing:
            hooks[key] = hook
