"""Faster float32 linear layers on a CPU.

They go through oneDNN where torch's default, MKL, runs at half its speed. Elsewhere, only outputs as wide as a
vocabulary gain, by being written to huge pages.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gradattr.models.memory import empty_float32
from gradattr.models.state import restored

_LEAST_SIDE = 128  # below this, oneDNN's set-up costs more than it saves
_WIDE = 1 << 14


@cache
def mkl_is_slow() -> bool:
    """MKL does not use AVX-512 on AMD's processors."""
    maker = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    usable = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return usable and "AMD" in maker and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, for tensors that need no gradient."""
    if _onednn_pays(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if _plain(x, weight) and x.ndim == 2 and bias is None:
        return torch.mm(x, weight.T, out=empty_float32(len(x), len(weight), device=x.device))
    return linear(x, weight, bias)


def product_into(out: Tensor, x: Tensor, weight: Tensor, *, add: bool = False) -> None:
    """Write or add `linear(x, weight)` to a contiguous tensor."""
    out, x = out.view(-1, out.shape[-1]), x.reshape(-1, x.shape[-1])
    if out.dtype == x.dtype and not _onednn_pays(x, weight):
        out.addmm_(x, weight.T, beta=int(add))
    elif add:
        out.add_(product(x, weight))
    else:
        out.copy_(product(x, weight))


def is_faster_linear(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _forward


@contextmanager
def faster_linears(model: nn.Module) -> Iterator[None]:
    """For a model that is not sharded. `torch.backends.mkldnn.enabled = False` keeps oneDNN out of it."""
    with restored(model):
        for layer in model.modules():
            if type(layer) is not nn.Linear or "forward" in vars(layer):
                continue
            if layer.weight.is_cpu and (mkl_is_slow() or layer.out_features >= _WIDE):
                vars(layer)["forward"] = partial(_forward, layer)
        yield


def _plain(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _onednn_pays(x: Tensor, weight: Tensor) -> bool:
    large = min(len(weight), x.numel() // max(1, x.shape[-1]) * 8) >= _LEAST_SIDE and weight.shape[1] >= 32
    return _plain(x, weight) and large and mkl_is_slow() and bool(torch.backends.mkldnn.enabled)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    trained = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    wide = layer.out_features >= _WIDE and _plain(input, layer.weight)
    if trained or not (wide or _onednn_pays(input, layer.weight)):
        return linear(input, layer.weight, layer.bias)
    return _FrozenLinear.apply(input, layer.weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return product(g, ctx.weight.T), None, None
