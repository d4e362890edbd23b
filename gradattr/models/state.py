"""Temporarily changes a model, which may be the user's live one, and restores it afterwards.

Collection freezes the model and wraps its layers with these context managers. The functions at the end detect hooks
and patches, which the fast gradient paths cannot allow for.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.errors import GradattrError

_RESTORED_ATTRIBUTES = ("training", "forward")
_recompute = partial(checkpoint, use_reentrant=False)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARY_FOLDERS = tuple(
    f"{Path(spec.origin).parent}/"
    for spec in map(find_spec, ("torch", "transformers", "kernels", "peft"))
    if spec and spec.origin
)


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """On exit, restore each parameter's `grad` and `requires_grad`, and each module's mode and `forward`."""
    parameters = [(parameter, parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
    modules = [
        (vars(module), {key: vars(module)[key] for key in _RESTORED_ATTRIBUTES if key in vars(module)})
        for module in model.modules()
    ]
    orders = [(module, list(module._parameters)) for module in model.modules() if len(module._parameters) > 1]
    try:
        yield
    finally:
        for module, order in orders:
            # In each forward pass, peft moves an adapted fused parameter to the end of its layer's parameters.
            if list(module._parameters) != order and module._parameters.keys() == set(order):
                module._parameters.update({key: module._parameters.pop(key) for key in order})
        for parameter, requires_grad, grad in parameters:
            parameter.requires_grad_(requires_grad).grad = grad
        for attributes, saved in modules:
            for key in _RESTORED_ATTRIBUTES:
                attributes.pop(key, None)
            attributes.update(saved)


@contextmanager
def wrapped_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make the module call `wrapper(original_forward, *args, **kwargs)` in place of its forward pass."""
    replaced = vars(module).get("forward")
    vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if replaced is not None:
            vars(module)["forward"] = replaced


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """Disable the adapter. Unlike peft's `disable_adapter`, this leaves `requires_grad` alone."""
    layers = [layer for layer in model.modules() if isinstance(layer, (BaseTunerLayer, AuxiliaryTrainingWrapper))]
    for layer in layers:
        vars(layer)["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer in layers:
            vars(layer)["_disable_adapters"] = False


def enable_checkpointing(model: nn.Module) -> None:
    """Recompute each block in the backward pass, while it is in training mode.

    transformers' own switch also makes the embeddings require a gradient, which would send the backward pass
    through blocks that hold no selected parameter.
    """
    for block in _checkpointable_blocks(model, required=True):
        vars(block).update(gradient_checkpointing=True, _gradient_checkpointing_func=_recompute)


@contextmanager
def freeze_parameters(model: nn.Module, *, checkpointing: bool) -> Iterator[None]:
    """Freeze every weight and turn dropout off. Blocks are checkpointed if asked, or if they already were."""
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and (layer.merged or layer.disable_adapters):
            raise GradattrError("The model's adapter is merged or disabled. Unmerge and enable it, or unload it.")
    with preserve_model_state(model):
        for parameter in model.parameters():
            parameter.requires_grad_(False).grad = None
        model.eval()
        for block in _checkpointable_blocks(model, required=checkpointing):
            if checkpointing or block.gradient_checkpointing:
                # transformers checkpoints only in training mode, which would also turn on dropout.
                vars(block)["forward"] = partial(_recompute, block.forward)
        for module in model.modules():
            if type(module).__module__.startswith("bitsandbytes"):
                # Its inference kernels repack the weights in place and pass no gradient back.
                module.training = True
        yield


def is_checkpointed(block: nn.Module) -> bool:
    """Return whether `freeze_parameters` has checkpointed the block, and nothing else has replaced its `forward`."""
    forward = vars(block).get("forward")
    if not isinstance(forward, partial) or forward.func is not checkpoint:
        return False
    return getattr(forward.args[0], "__func__", None) is type(block).forward


def _checkpointable_blocks(model: nn.Module, *, required: bool) -> list[GradientCheckpointingLayer]:
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if required and not blocks:
        raise GradattrError("--activation-checkpointing cannot be used: this model has no blocks that support it.")
    return blocks


def all_hooks(module: nn.Module) -> list[Any]:
    """Return the forward and backward hooks that are registered on the module itself."""
    return [hook for hooks in _HOOKS for hook in getattr(module, hooks).values()]


def has_hooks(module: nn.Module) -> bool:
    return bool(all_hooks(module))


def has_global_hooks() -> bool:
    """Return whether any hook is registered for all modules."""
    return any(getattr(torch_modules, f"_global{hooks}") for hooks in _HOOKS)


def is_library_code(function: Any) -> bool:
    """Return whether the function, and everything that it wraps, is from torch, transformers, kernels or peft.

    This goes by the source file, because a patch can copy the name of the function that it replaces.
    """
    if isinstance(function, nn.Module):  # transformers makes a module of a function that a hub kernel may replace
        return "forward" not in vars(function) and is_library_code(type(function).forward)
    code = getattr(function, "__code__", None)
    if code is None or not code.co_filename.startswith(_LIBRARY_FOLDERS):
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)
