"""Layer rules, which compute a weight's per-example gradients from the layer's input `x` and output gradient `g`.

To support a new kind of layer, write a function like `_linear` and return it from `rule_for`. `layer_map.py` checks
each rule against autograd before using it. Shape suffixes: B rows, T tokens, M and N the weight's two sides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from transformers.pytorch_utils import Conv1D

from gradattr.gradients.pieces import Dense, Factors, GradientPiece, Lookup

# rule(layer, x, g) returns the gradient of `layer.weight`. All these layers add their bias last: see `bias_piece`.
Rule = Callable[[Any, Tensor, Tensor], GradientPiece]


def rule_for(layer: nn.Module) -> Rule | None:
    """Return the rule for a layer, or None.

    The class that defines `forward` decides, because a subclass that overrides it may use the weight in any way.
    """
    layer_class = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    if layer_class is nn.Linear:
        return _linear
    if layer_class is Conv1D:
        return _transposed_linear
    if isinstance(layer, nn.Embedding):
        known = layer_class is nn.Embedding or layer_class.__name__.endswith(
            ("ScaledWordEmbedding", "OPTLearnedPositionalEmbedding")
        )
        return _embedding if known and layer.max_norm is None and not layer.scale_grad_by_freq else None
    if len(getattr(layer, "normalized_shape", (0,))) != 1:
        return None
    if layer_class is nn.LayerNorm:
        return _layer_norm
    if layer_class.__name__.endswith("RMSNorm") and isinstance(_epsilon(layer), float):
        return _rms_norm
    return None


def layer_input(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the tensor `x` that a layer's rule needs, from the arguments of its call, or None if it is unclear."""
    if type(layer).__name__ == "OPTLearnedPositionalEmbedding":
        positions = kwargs.get("position_ids")
        return None if positions is None else positions + layer.offset
    inputs = [*args, *kwargs.values()]
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Tensor) else None


def is_routed(path: str) -> bool:
    """Return whether the layer at `path` may see only the tokens that a router sends it."""
    return "expert" in path.replace("shared_expert", "")


def bias_piece(g_BTM: Tensor) -> GradientPiece:
    """Return the per-example gradients of a bias."""
    return Dense(g_BTM.sum(1, dtype=torch.float32))


def _linear(layer: Any, x_BTN: Tensor, g_BTM: Tensor) -> GradientPiece:
    return Factors(g_BTM, x_BTN)


def _transposed_linear(layer: Any, x_BTM: Tensor, g_BTN: Tensor) -> GradientPiece:
    return Factors(x_BTM, g_BTN)


def _embedding(layer: Any, ids_BT: Tensor, g_BTN: Tensor) -> GradientPiece:
    g_BTN = g_BTN.float()
    if hasattr(layer, "embed_scale"):
        g_BTN = g_BTN * torch.as_tensor(layer.embed_scale).to(layer.weight.dtype)
    if layer.padding_idx is not None:
        # Autograd gives the padding id no gradient, even in chat models where it is also the end-of-turn token.
        g_BTN = g_BTN.masked_fill((ids_BT == layer.padding_idx)[..., None], 0)
    return Lookup(ids_BT.long(), g_BTN)


def _layer_norm(layer: Any, x_BTN: Tensor, g_BTN: Tensor) -> GradientPiece:
    return Dense(layer_norm(x_BTN.float(), x_BTN.shape[-1:], eps=layer.eps).mul_(g_BTN).sum(1))


def _rms_norm(layer: Any, x_BTN: Tensor, g_BTN: Tensor) -> GradientPiece:
    """Return the gradient of an RMSNorm weight. It is the same for Gemma, which multiplies by 1 + weight."""
    x_BTN = x_BTN.float()
    mean_square_BT = torch.linalg.vector_norm(x_BTN, dim=-1).square_() / x_BTN.shape[-1]
    return Dense(((mean_square_BT + _epsilon(layer)).rsqrt_()[:, None] @ (x_BTN * g_BTN))[:, 0])


def _epsilon(layer: nn.Module) -> Any:
    return getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
