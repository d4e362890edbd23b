"""The forward and backward pass of causal attention, for the fused blocks in `block.py`.

Shape suffixes: T positions, S sequences, H heads, D head size, F = H * D.
"""

import math
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradattr.gradients.attention import causal_attention

# Up to this length, the attention weights take less room than the rest of a block's activations.
SHORT = 512
_BAND = 80  # the most query positions in one band


class _TorchAttention:
    """Attention through torch's kernel, with the backward pass left to autograd."""

    def __init__(self, qkv_TSHD: list[Tensor], scale: float, window: int | None, fused: bool) -> None:
        self._inputs = [x.permute(1, 2, 0, 3).detach().requires_grad_() for x in qkv_TSHD]
        with torch.enable_grad(), nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
            q, k, v = self._inputs
            self._output = causal_attention(q, k, v, scale, window)

    def output(self) -> Tensor:
        return self._output.detach().permute(2, 0, 1, 3).flatten(2)

    def backward(self, g_TSF: Tensor) -> list[Tensor]:
        g_SHTD = g_TSF.unflatten(-1, (self._output.shape[1], -1)).permute(1, 2, 0, 3)
        return [g.permute(2, 0, 1, 3) for g in torch.autograd.grad(self._output, self._inputs, g_SHTD)]


class _BandedAttention:
    """Attention as plain matrix products, which keeps the attention weights for the backward pass.

    The queries are split into bands of consecutive positions, and each band reads only the keys up to its end. The
    suffix K is sequences times key heads, and Q is positions times the query heads that share a key head.
    """

    def __init__(self, qkv_TSHD: list[Tensor], scale: float) -> None:
        q, k, v = qkv_TSHD
        self._q_shape, self._k_shape = q.shape, k.shape
        self._scale = scale
        self._group = q.shape[2] // k.shape[2]  # query heads per key head
        self._q_KQD = self._group_heads(q)
        self._k_KTD, self._v_KTD = (x.flatten(1, 2).transpose(0, 1) for x in (k, v))
        band_count = math.ceil(len(q) / _BAND)
        self._band = self._group * math.ceil(len(q) / band_count)
        self._weights: list[Tensor] = []
        outputs, end = [], 0
        for q_KQD in self._q_KQD.split(self._band, 1):
            start, end = end, end + q_KQD.shape[1] // self._group
            mask_QT = _causal_mask(self._group)[start * self._group : end * self._group, :end]
            logits_KQT = torch.baddbmm(mask_QT, q_KQD, self._k_KTD[:, :end].mT, alpha=scale)
            self._weights.append(torch.softmax(logits_KQT, -1, out=logits_KQT))
            outputs.append(logits_KQT @ self._v_KTD[:, :end])
        self._output = self._ungroup_heads(outputs).flatten(2)

    def output(self) -> Tensor:
        return self._output

    def backward(self, g_TSF: Tensor) -> list[Tensor]:
        g_k_KTD, g_v_KTD = (x.new_zeros(x.shape) for x in (self._k_KTD, self._v_KTD))
        g_q = []
        bands = self._group_heads(g_TSF).split(self._band, 1), self._q_KQD.split(self._band, 1), self._weights
        for g_KQD, q_KQD, weights_KQT in zip(*bands, strict=True):
            visible = slice(weights_KQT.shape[2])
            g_KQT = g_KQD @ self._v_KTD[:, visible].mT
            torch._softmax_backward_data(g_KQT, weights_KQT, -1, g_KQT.dtype, grad_input=g_KQT)
            g_q.append((g_KQT @ self._k_KTD[:, visible]).mul_(self._scale))
            g_k_KTD[:, visible].add_(g_KQT.mT @ q_KQD, alpha=self._scale)
            g_v_KTD[:, visible].add_(weights_KQT.mT @ g_KQD)
        return [self._ungroup_heads(g_q), *(g.transpose(0, 1).view(self._k_shape) for g in (g_k_KTD, g_v_KTD))]

    def _group_heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self._group, self._q_shape[-1]).transpose(0, 1).flatten(1, 2)

    def _ungroup_heads(self, bands: list[Tensor]) -> Tensor:
        by_time = [band_KQD.unflatten(1, (-1, self._group)).transpose(0, 1) for band_KQD in bands]
        return torch.cat(by_time).reshape(self._q_shape)


Attention = _TorchAttention | _BandedAttention


def attend(qkv_TSHD: list[Tensor], scale: float, window: int | None, *, fused: bool) -> Attention:
    """Run attention. The result has `output()`, and `backward(g)`, which returns the gradients of q, k and v.

    On a CPU, short rows run a third faster in bands than through the fused kernel, which recomputes its weights.
    """
    q = qkv_TSHD[0]
    window = window if window is not None and len(q) > window else None
    if q.is_cpu and q.dtype == torch.float32 and len(q) <= SHORT and window is None:
        return _BandedAttention(qkv_TSHD, scale)
    return _TorchAttention(qkv_TSHD, scale, window, fused)


@cache
def _causal_mask(group: int) -> Tensor:
    return torch.full((SHORT, SHORT), -torch.inf, dtype=torch.float32, device="cpu").triu(1).repeat_interleave(group, 0)
