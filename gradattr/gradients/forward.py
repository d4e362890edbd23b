"""Finds out how to get logits from a model, by trying it on a tiny probe batch.

`find_forward` runs once for each model, and everything else in this package calls the model through the `ForwardPass`
that it returns. Shape suffixes: S sequences, T positions, L labeled positions, V vocabulary.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from gradattr.data import IGNORED, Batch
from gradattr.errors import GradattrError
from gradattr.gradients.attention import maskless_sliding_windows, sliding_window, unfused_attention
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import fsdp1_units
from gradattr.models.memory import upload
from gradattr.models.names import input_embedding, language_model, text_config
from gradattr.models.state import is_library_code

# The probe batch. These sizes and their products all differ, so that a tensor's shape tells which axis is which.
PROBE_SEQUENCES = 3
PROBE_POSITIONS = 7
PROBE_LABELED_POSITIONS = [1, 2, 3]
# The relative error that the self-checks accept.
TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


@dataclass(frozen=True)
class ForwardPass:
    """A model, together with what is known about how to run its forward pass.

    The model is always called at its root module, because sharding and logit soft-capping happen there.
    """

    model: nn.Module
    device: torch.device
    sharded: bool
    max_over_ranks: Callable[[int], int]  # lets sharded ranks, which must make the same calls, agree
    masks_logits: bool  # whether `logits_to_keep` takes a boolean mask
    backbone: nn.Module | None = None  # everything before the output head, if the root calls it exactly once
    vocabulary: int = 0
    dtype: torch.dtype = torch.float32  # of the logits
    fragile: tuple[nn.Module, ...] = ()  # attention layers that must not use the fused kernel
    window: int | None = None  # the length past which sliding layers are run without a dense mask

    def logits(self, ids_ST: Tensor, keep_ST: Tensor) -> Tensor:
        """Return the [L, V] logits at the positions where `keep_ST` is true."""
        # No attention mask: the padding is on the right, where a causal model cannot see it.
        if self.masks_logits:
            return self.model(input_ids=ids_ST, logits_to_keep=keep_ST, use_cache=False).logits
        return self.model(input_ids=ids_ST, use_cache=False).logits[keep_ST]

    @contextmanager
    def attention_kernels(self, positions: int) -> Iterator[None]:
        """Select the attention kernels for the model's own blocks. Wrap both the forward and backward pass in it."""
        windowed = self.window is not None and positions > self.window
        with (
            unfused_attention(self.fragile),
            maskless_sliding_windows(text_config(self.model)) if windowed else nullcontext(),
        ):
            yield


class LogitMask(Tensor):
    """A boolean mask that also stores its true positions, so that indexing with it does not wait for the GPU.

    It also serves as `logits_to_keep` in older transformers, whose models take `hidden[:, logits_to_keep, :]`.
    """

    positions_L: Tensor

    @classmethod
    def of(cls, keep_ST: np.ndarray, device: torch.device) -> "LogitMask":
        """Upload a boolean array."""
        mask_ST = upload(keep_ST, device).as_subclass(cls)
        mask_ST.positions_L = upload(np.flatnonzero(keep_ST), device)
        return mask_ST

    @classmethod
    def at(cls, positions_L: np.ndarray, ids_ST: Tensor) -> "LogitMask":
        """Build a mask shaped like `ids_ST` that is true at these positions of the flattened batch."""
        keep_ST = np.zeros(ids_ST.shape, dtype=bool)
        keep_ST.flat[positions_L] = True
        return cls.of(keep_ST, ids_ST.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is Tensor.__getitem__:
                x, index = args
                if isinstance(index, tuple) and len(index) == 3 and index[0] == index[2] == slice(None):
                    index = index[1]
                if isinstance(index, cls):
                    return x.flatten(0, 1).index_select(0, index.positions_L.to(x.device))
            return function(*args, **kwargs or {})


def probe_batch(model: nn.Module) -> Batch:
    """Build the tiny batch on which a model is inspected and checked.

    The first row contains the padding id. The other two differ only after their last label, which tests causality.
    """
    embedding = input_embedding(model)
    ids_ST = np.random.default_rng(0).integers(embedding.num_embeddings, size=(PROBE_SEQUENCES, PROBE_POSITIONS))
    if embedding.padding_idx is not None:
        ids_ST[0, 2] = embedding.padding_idx
    ids_ST[2, : PROBE_LABELED_POSITIONS[-1] + 1] = ids_ST[1, : PROBE_LABELED_POSITIONS[-1] + 1]
    next_ST = np.full_like(ids_ST, IGNORED)
    next_ST[:, PROBE_LABELED_POSITIONS] = ids_ST[0, -len(PROBE_LABELED_POSITIONS) :]
    return Batch(
        np.arange(PROBE_SEQUENCES), ids_ST, next_ST, np.full(PROBE_SEQUENCES, PROBE_POSITIONS), np.ones(PROBE_SEQUENCES)
    )


def probe_logits(forward: ForwardPass) -> Tensor:
    """Run the model on the probe batch."""
    batch = probe_batch(forward.model)
    keep_ST = LogitMask.of(batch.next_ST != IGNORED, forward.device)
    try:
        return forward.logits(torch.from_numpy(batch.ids_ST).to(forward.device), keep_ST)
    except (AttributeError, IndexError) as error:
        inner = language_model(forward.model)
        if not hasattr(inner, "get_output_embeddings") or inner.get_output_embeddings() is not None:
            raise
        raise GradattrError(
            f"A {type(inner).__name__} does not predict tokens. Load the model with AutoModelForCausalLM."
        ) from error


def find_forward(model: nn.Module, device: torch.device, ranks: Ranks) -> ForwardPass:
    """Try a frozen model on the probe batch, and return how to call it. A model that is not causal is refused."""
    inner = language_model(model)
    backbone = inner.get_decoder() if hasattr(inner, "get_decoder") else inner
    outputs: list[Any] = []
    masks_logits = "logits_to_keep" in inspect.signature(inner.forward).parameters
    forward = ForwardPass(model, device, ranks.sharded, ranks.max_if_sharded, masks_logits)
    with torch.no_grad(), backbone.register_forward_hook(lambda _, __, output: outputs.append(output)):
        try:
            logits_LV = probe_logits(forward)
        except (IndexError, RuntimeError, TypeError, ValueError):
            if not forward.masks_logits:
                raise
            logits_LV = torch.empty(0)
        if logits_LV.shape[:-1] != (PROBE_SEQUENCES * len(PROBE_LABELED_POSITIONS),):
            outputs.clear()
            forward = dataclasses.replace(forward, masks_logits=False)
            logits_LV = probe_logits(forward)
    _, second, third = logits_LV.float().chunk(PROBE_SEQUENCES)
    if (second - third).norm() > TOLERANCE[logits_LV.dtype] * second.norm():
        raise GradattrError(
            "This model is not causal: its predictions depend on later tokens. Use a causal language model."
        )
    separable = backbone is not inner and len(outputs) == 1 and hasattr(outputs[0], "last_hidden_state")
    # Once a backward pass has ended, FSDP1 no longer gathers weights for the forward pass before it.
    separable = separable and not fsdp1_units(model)
    return dataclasses.replace(
        forward,
        backbone=backbone if separable else None,
        vocabulary=logits_LV.shape[-1],
        dtype=logits_LV.dtype,
        window=_find_maskless_window(forward, logits_LV),
    )


def _find_maskless_window(forward: ForwardPass, logits_LV: Tensor) -> int | None:
    """Return the model's sliding window, if the model gives the same logits without a dense mask."""
    config = text_config(forward.model)
    window = sliding_window(config)
    if window is None or config._attn_implementation != "sdpa" or not is_library_code(ALL_ATTENTION_FUNCTIONS["sdpa"]):
        return None
    try:
        with torch.no_grad(), maskless_sliding_windows(config):
            error = (probe_logits(forward) - logits_LV).float().norm()
    except (AttributeError, TypeError):  # the model computes with its mask
        return None
    return window if error <= TOLERANCE[logits_LV.dtype] * logits_LV.float().norm() else None
