"""Putting a model into the state that collection needs, and giving it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.errors import GradattrError

_SWITCHES = ("training", "gradient_checkpointing", "_gradient_checkpointing_func")
_recompute = partial(checkpoint, use_reentrant=False)


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """On leaving, every parameter has its `.grad` and flag back, and every module its mode."""
    parameters = [(parameter, parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
    modules = [
        (vars(module), {key: vars(module)[key] for key in _SWITCHES if key in vars(module)})
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for parameter, requires_grad, grad in parameters:
            parameter.requires_grad_(requires_grad).grad = grad
        for attributes, saved in modules:
            for key in _SWITCHES:
                attributes.pop(key, None)
            attributes.update(saved)


def enable_checkpointing(model: nn.Module) -> None:
    """Recompute each block in the backward pass, while it is in training mode.

    transformers' own switch also makes the embeddings require a gradient, which would send the backward pass
    through blocks that hold no selected parameter.
    """
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not blocks:
        raise GradattrError("--activation-checkpointing cannot be used: this model has no blocks that support it.")
    for block in blocks:
        vars(block).update(gradient_checkpointing=True, _gradient_checkpointing_func=_recompute)


@contextmanager
def frozen(model: nn.Module, *, checkpointing: bool) -> Iterator[None]:
    """No weight needs a gradient and dropout is off. Checkpointing stays on where the caller had it on."""
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and (layer.merged or layer.disable_adapters):
            raise GradattrError("The model's adapter is merged or disabled. Unmerge and enable it, or unload it.")
    with restored(model):
        for parameter in model.parameters():
            parameter.requires_grad_(False).grad = None
        model.eval()
        if checkpointing:
            enable_checkpointing(model)
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
                _checkpoint_without_dropout(module)
            elif type(module).__module__.startswith("bitsandbytes"):
                # Its inference kernels repack the weights in place and pass no gradient back.
                module.training = True
        yield


def _checkpoint_without_dropout(block: nn.Module) -> None:
    """A block checkpoints only in training mode, but some (OPT's) also take their dropout from that mode."""

    def in_eval_mode(forward: partial, *args: object) -> object:
        block.training = False
        try:
            return forward(*args)
        finally:
            block.training = True

    vars(block).update(training=True, _gradient_checkpointing_func=partial(_recompute, in_eval_mode))
