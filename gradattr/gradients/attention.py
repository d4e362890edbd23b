"""Controls which attention kernel a model uses, for collection and for training.

It avoids two of torch's kernels where they are inaccurate or slow, and computes sliding-window attention without a
dense mask. Shape suffixes: S sequences, H heads, T positions, D head size, Q the queries of one band.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from gradattr.models.state import wrapped_forward

# The fused kernel's backward pass recomputes the attention weights. With logits in the thousands they round differently
# from the forward pass's, and on pythia-14m a float32 gradient is then off by as much as 40%.
_LARGEST_SAFE_LOGIT = 1000.0
_IMPLEMENTATION = "gradattr_sdpa"
# Sliding-window attention runs on this many queries at a time. Each also visits about as many masked keys.
_BAND = 512


class _LargestLogitRecorder(TorchFunctionMode):
    """Records the largest attention logit of the `scaled_dot_product_attention` calls made under it."""

    largest_logit = 0.0

    def record(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return run(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention:
            arguments = dict(zip(("query", "key"), args, strict=False)) | kwargs
            query, key = arguments["query"].float(), arguments["key"].float()
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
            with torch.autocast(query.device.type, enabled=False):
                largest = float((query @ key.mT).abs().max())
            self.largest_logit = max(self.largest_logit, largest * (arguments.get("scale") or query.shape[-1] ** -0.5))
        return function(*args, **kwargs)


@contextmanager
def detect_large_attention_logits(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Find the attention layers whose logits are too large for the fused kernel.

    Run the model inside this context. The list that it yields is filled when the context exits.
    """
    recorders = {
        layer: _LargestLogitRecorder() for layer in model.modules() if type(layer).__name__.endswith("Attention")
    }
    affected: list[nn.Module] = []
    with ExitStack() as stack:
        for layer, recorder in recorders.items():
            stack.enter_context(wrapped_forward(layer, recorder.record))
        yield affected
    affected += [layer for layer, recorder in recorders.items() if recorder.largest_logit > _LARGEST_SAFE_LOGIT]


@contextmanager
def unfused_attention(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Make these attention layers use torch's math kernel instead of the fused one, within this context."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(wrapped_forward(layer, _without_fusion))
        yield


def disable_fused_attention(layers: Sequence[nn.Module]) -> None:
    """Make these attention layers use torch's math kernel permanently."""
    for layer in layers:
        vars(layer)["forward"] = partial(_without_fusion, layer.forward)


@contextmanager
def cudnn_attention_disabled(device: torch.device) -> Iterator[None]:
    """Turn off cuDNN attention, which makes a new plan for every shape. Our batches seldom repeat a shape."""
    was_enabled = device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
    if was_enabled:
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:
            torch.backends.cuda.enable_cudnn_sdp(True)


def _without_fusion(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return run(*args, **kwargs)


@dataclass(frozen=True)
class Window:
    """Replaces an attention mask: each position attends to itself and the `size - 1` positions before it."""

    size: int


def causal_attention(q_SHTD: Tensor, k_SHTD: Tensor, v_SHTD: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Compute causal attention. With a sliding `window`, each band of queries reads only the keys near it."""
    positions, group = q_SHTD.shape[2], q_SHTD.shape[1] // k_SHTD.shape[1]
    fits_in_window = window is None or positions <= window
    # On CUDA, only the flash kernel shares a key among heads, and it takes no mask and no float32.
    if group > 1 and not q_SHTD.is_cpu and (not fits_in_window or q_SHTD.dtype == torch.float32):
        k_SHTD, v_SHTD = (x.repeat_interleave(group, 1) for x in (k_SHTD, v_SHTD))
    settings: dict[str, Any] = {"scale": scale, "enable_gqa": q_SHTD.shape[1] > k_SHTD.shape[1]}
    if window is None or fits_in_window:
        return scaled_dot_product_attention(q_SHTD, k_SHTD, v_SHTD, is_causal=True, **settings)
    q, k, v = (x[:, :, :window] for x in (q_SHTD, k_SHTD, v_SHTD))
    outputs = [scaled_dot_product_attention(q, k, v, is_causal=True, **settings)]
    mask_QT = _band_mask(window, _BAND, q_SHTD.dtype, q_SHTD.device)
    for start in range(window, positions, _BAND):
        q = q_SHTD[:, :, start : start + _BAND]
        k, v = (x[:, :, start - window : start + _BAND] for x in (k_SHTD, v_SHTD))
        outputs.append(scaled_dot_product_attention(q, k, v, mask_QT[: q.shape[2], : k.shape[2]], **settings))
    return torch.cat(outputs, 2)


@lru_cache(4)
def _band_mask(window: int, band: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Build the additive mask that all bands share. Each layer would convert and keep its own copy of a boolean one."""
    visible_QT = torch.ones(band, window + band, dtype=torch.bool, device=device).tril_(window).triu_(1)
    return torch.zeros(visible_QT.shape, dtype=dtype, device=device).masked_fill_(~visible_QT, -torch.inf)


def sliding_window(config: Any) -> int | None:
    """Return the config's sliding window, if it has one. That does not mean that any layer uses it."""
    size = getattr(config, "sliding_window", None)
    return size if isinstance(size, int) else None


@contextmanager
def maskless_sliding_windows(config: Any) -> Iterator[None]:
    """Make the sliding layers of an `sdpa` model use `causal_attention`, so that no dense mask is built."""
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    before = config._attn_implementation_internal
    config._attn_implementation_internal = _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def _mask(**request: Any) -> Window | Tensor | None:
    """Answer transformers' request for a mask with a `Window`, if a plain sliding window is all that it needs."""
    size = request.get("local_size")
    plain = request.get("allow_is_causal_skip") and request.get("attention_mask") is None
    sliding = plain and size is not None and size == sliding_window(request["config"])
    # Attention in fixed chunks has a local size too, but does not see across a chunk's edge.
    if sliding and request["mask_function"](*torch.tensor([0, 0, size, 1])):
        return Window(request["local_size"])
    return sdpa_mask(**request)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    if not isinstance(attention_mask, Window):
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    return causal_attention(q, k, v, options.get("scaling"), attention_mask.size).transpose(1, 2).contiguous(), None
