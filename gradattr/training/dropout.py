"""Dropout on what each block adds to the residual stream, for models that have none of their own."""

from functools import partial
from typing import Any

from torch import nn
from torch.nn.functional import dropout

from gradattr.errors import GradattrError
from gradattr.models.parallel import blocks_of

# The two layers whose outputs are added. Gemma 2 and OLMo 2 normalise them first, so their pair is tried first.
_BRANCHES = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("self_attn", "mlp"),
    ("attention", "mlp"),
    ("attn", "mlp"),
)


def add_residual_dropout(model: nn.Module, rate: float, *, by_depth: bool) -> None:
    blocks = blocks_of(model)
    for depth, block in enumerate(blocks):
        children = dict(block.named_children())
        names = next((pair for pair in _BRANCHES if set(pair) <= children.keys()), None)
        if names is None:
            raise GradattrError(
                f"--residual-dropout cannot find the two branches of a {type(block).__name__}. "
                "Set the dropout in the model's config.json instead."
            )
        share = depth / (len(blocks) - 1) if by_depth and len(blocks) > 1 else 1
        for name in names:
            children[name].register_forward_hook(partial(_drop, rate * share))


def _drop(rate: float, layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (dropout(output[0], rate, layer.training), *output[1:])
    return dropout(output, rate, layer.training)
