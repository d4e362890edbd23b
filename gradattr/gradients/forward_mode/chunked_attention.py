"""Differentiates attention in forward mode for a few queries at a time, so that no whole matrix of weights exists.

A name that starts with `d` is a tangent, as in `tangent_rules.py`. Shape suffixes: S sequences, H heads, T positions,
Q the queries of one chunk, D head size.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.nn.functional import scaled_dot_product_attention

from gradattr.gradients.attention import causal_attention
from gradattr.models.names import language_model, text_config

# The largest number of attention weights that exist at a time, by device type.
ATTENTION_WEIGHTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 25}
_FEWEST_QUERIES = 16
_EAGER = "eager_attention_forward"


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The rule for `scaled_dot_product_attention`, whose fused kernels have no forward-mode derivative."""
    (q, dq), (k, dk), (v, dv) = map(unpack_dual, (query, key, value))
    mask, dmask = (None, None) if attn_mask is None else unpack_dual(attn_mask)
    # torch.func hides that the inputs require a gradient, so a CUDA kernel would not prepare for its backward pass.
    with torch._C._DisableFuncTorch():
        plain_q, plain_k, plain_v = map(torch.func.debug_unwrap, (q, k, v))
        if is_causal:
            output = causal_attention(plain_q, plain_k, plain_v, scale, None)
        else:
            plain_mask = None if mask is None else torch.func.debug_unwrap(mask)
            output = scaled_dot_product_attention(
                plain_q, plain_k, plain_v, plain_mask, scale=scale, enable_gqa=enable_gqa
            )
    if dq is None and dk is None and dv is None and dmask is None:
        return output
    step = _queries_at_once(q, k)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        # The logits need float32. In bfloat16, one of size 30 would be off by 0.1, and its weight by 10%.
        dtype = torch.promote_types(q.dtype, torch.float32)
        q, k, v, dq, dk, dv = (
            torch.zeros_like(like, dtype=dtype) if x is None else x.to(dtype)
            for x, like in zip((q, k, v, dq, dk, dv), (q, k, v) * 2, strict=True)
        )
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        q = q * scale
        queries_SHTD, keys_SHTD = torch.cat([dq * scale, q], -1), torch.cat([k, dk], -1)
        chunks = []
        for start in range(0, q.shape[2], step):
            rows = slice(start, start + step)
            seen = slice(start + step if is_causal else None)
            logits_SHQT = _grouped_product(q[:, :, rows], k[:, :, seen].mT)
            dlogits_SHQT = _grouped_product(queries_SHTD[:, :, rows], keys_SHTD[:, :, seen].mT)
            if is_causal:
                future_QT = logits_SHQT.new_full(logits_SHQT.shape[2:], -torch.inf).triu_(start + 1)
                logits_SHQT += future_QT
            elif mask is not None:
                mask_QT = _query_rows(mask, rows)
                is_boolean = mask.dtype == torch.bool
                logits_SHQT = logits_SHQT.masked_fill_(~mask_QT, -torch.inf) if is_boolean else logits_SHQT + mask_QT
                if dmask is not None:
                    dlogits_SHQT = dlogits_SHQT + _query_rows(dmask, rows)
            weights_SHQT = logits_SHQT.softmax(-1)
            dlogits_SHQT *= weights_SHQT
            dweights_SHQT = torch.addcmul(dlogits_SHQT, weights_SHQT, dlogits_SHQT.sum(-1, keepdim=True), value=-1)
            chunks.append(
                _grouped_product(dweights_SHQT, v[:, :, seen]) + _grouped_product(weights_SHQT, dv[:, :, seen])
            )
        doutput = torch.cat(chunks, 2).to(output.dtype)
    return make_dual(output, doutput)


def _query_rows(mask: Tensor, rows: slice) -> Tensor:
    return mask if mask.shape[-2] == 1 else mask[..., rows, :]


def _grouped_product(left_SHQA: Tensor, right_SHAB: Tensor) -> Tensor:
    """Multiply matrices head by head, where several heads on the left may share one on the right."""
    sequences, heads, queries, size = left_SHQA.shape
    product = left_SHQA.reshape(sequences, right_SHAB.shape[1], -1, size) @ right_SHAB
    return product.view(sequences, heads, queries, -1)


def _queries_at_once(q_SHTD: Tensor, k_SHTD: Tensor) -> int:
    weights_per_query = q_SHTD.shape[0] * q_SHTD.shape[1] * k_SHTD.shape[2]
    return max(_FEWEST_QUERIES, ATTENTION_WEIGHTS_AT_ONCE[q_SHTD.device.type] // weights_per_query)


@contextmanager
def eager_attention_in_chunks(module_names: Iterable[str]) -> Iterator[None]:
    """Make the eager attention of these transformers modules run in chunks, within this context.

    Each family has its own function, which may cap the logits or add sinks, and torch can differentiate all of them.
    """
    with ExitStack() as stack:
        for name in module_names:
            source = sys.modules.get(name)
            if original := getattr(source, _EAGER, None):
                stack.callback(setattr, source, _EAGER, original)
                setattr(source, _EAGER, partial(_in_chunks, original))
        yield


def _in_chunks(
    attend: Callable[..., Any], layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Any:
    mask, others = (args[0], [*args[1:], *kwargs.values()]) if args else (None, [])
    has_plain_mask = isinstance(mask, Tensor) and mask.shape[2:] == (q.shape[2], q.shape[2])
    if not has_plain_mask or any(isinstance(x, Tensor) and x.ndim > 2 for x in others):
        return attend(layer, q, k, v, *args, **kwargs)  # it has inputs that we do not know how to cut
    step, chunks = _queries_at_once(q, k), []
    for start in range(0, q.shape[2], step):
        rows, seen = slice(start, start + step), slice(start + step)
        cut = q[:, :, rows], k[:, :, seen], v[:, :, seen], args[0][:, :, rows, seen]
        chunks.append(attend(layer, *cut, *args[1:], **kwargs)[0])
    return torch.cat(chunks, 1), None


@contextmanager
def without_external_kernels(model: nn.Module) -> Iterator[None]:
    """Replace flash and flex attention, which have no forward-mode derivative, within this context."""
    config = text_config(model)
    before = getattr(config, "_attn_implementation_internal", None)
    if not before or not ("flash" in before or "flex" in before):
        yield
        return
    # transformers' sdpa leaves out the capping of logits.
    has_sdpa = language_model(model)._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
    config._attn_implementation_internal = "sdpa" if has_sdpa else "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = before
