"""Putting a model into the state that collection needs, giving it back as it was, and seeing what others patched."""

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

_SWITCHES = ("training", "forward")
_recompute = partial(checkpoint, use_reentrant=False)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = tuple(
    f"{Path(found.origin).parent}/"
    for found in map(find_spec, ("torch", "transformers", "kernels", "peft"))
    if found and found.origin
)


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """On leaving, every parameter has its `.grad` and flag back, and every module its mode and `forward`."""
    parameters = [(parameter, parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
    modules = [
        (vars(module), {key: vars(module)[key] for key in _SWITCHES if key in vars(module)})
        for module in model.modules()
    ]
    orders = [(module, list(module._parameters)) for module in model.modules() if len(module._parameters) > 1]
    try:
        yield
    finally:
        for module, order in orders:
            # In each forward pass, peft moves an adapted fused parameter to the end of its layer's.
            if list(module._parameters) != order and module._parameters.keys() == set(order):
                module._parameters.update({key: module._parameters.pop(key) for key in order})
        for parameter, requires_grad, grad in parameters:
            parameter.requires_grad_(requires_grad).grad = grad
        for attributes, saved in modules:
            for key in _SWITCHES:
                attributes.pop(key, None)
            attributes.update(saved)


@contextmanager
def wrapped_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """The module computes `wrapper(its forward, *args, **kwargs)`."""
    replaced = vars(module).get("forward")
    vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if replaced is not None:
            vars(module)["forward"] = replaced


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also changes which weights require a gradient."""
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
    for block in _blocks(model):
        vars(block).update(gradient_checkpointing=True, _gradient_checkpointing_func=_recompute)


@contextmanager
def freeze_parameters(model: nn.Module, *, checkpointing: bool) -> Iterator[None]:
    """No weight needs a gradient and dropout is off. Checkpointing stays on where the caller had it on."""
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and (layer.merged or layer.disable_adapters):
            raise GradattrError("The model's adapter is merged or disabled. Unmerge and enable it, or unload it.")
    with preserve_model_state(model):
        for parameter in model.parameters():
            parameter.requires_grad_(False).grad = None
        model.eval()
        for block in _blocks(model) if checkpointing else model.modules():
            if isinstance(block, GradientCheckpointingLayer) and (checkpointing or block.gradient_checkpointing):
                # transformers checkpoints only in training mode, from which some blocks also take their dropout.
                vars(block)["forward"] = partial(_recompute, block.forward)
        for module in model.modules():
            if type(module).__module__.startswith("bitsandbytes"):
                # Its inference kernels repack the weights in place and pass no gradient back.
                module.training = True
        yield


def is_checkpointed(block: nn.Module) -> bool:
    """Whether `freeze_parameters` has made it recompute its class's own forward pass."""
    forward = vars(block).get("forward")
    if not isinstance(forward, partial) or forward.func is not checkpoint:
        return False
    return getattr(forward.args[0], "__func__", None) is type(block).forward


def _blocks(model: nn.Module) -> list[nn.Module]:
    blocks: list[nn.Module] = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not blocks:
        raise GradattrError("--activation-checkpointing cannot be used: this model has no blocks that support it.")
    return blocks


def all_hooks(module: nn.Module) -> list[Any]:
    return [hook for hooks in _HOOKS for hook in getattr(module, hooks).values()]


def has_hooks(module: nn.Module) -> bool:
    return bool(all_hooks(module))


def has_global_hooks() -> bool:
    return any(getattr(torch_modules, f"_global{hooks}") for hooks in _HOOKS)


def is_library_code(function: Any) -> bool:
    """Whether torch, transformers or peft wrote it, and all that it wraps. A patch may copy a name, but not a file."""
    if isinstance(function, nn.Module):  # transformers makes a module of a function that a hub kernel may replace
        return "forward" not in vars(function) and is_library_code(type(function).forward)
    code = getattr(function, "__code__", None)
    if code is None or not code.co_filename.startswith(_LIBRARIES):
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)
