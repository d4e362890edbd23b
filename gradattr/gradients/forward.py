"""How a model is called for its logits, and the small probe batch from which that is found out."""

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
from gradattr.gradients.attention import sliding_window, unfused, windows_unbuilt
from gradattr.models.memory import upload
from gradattr.models.names import input_embedding, language_model, text_config
from gradattr.models.ranks import Ranks
from gradattr.models.sharded import fsdp1_units
from gradattr.models.state import is_library_code

# Of the probe batch. These sizes and their products all differ, so that a tensor's shape tells which axis is which.
SEQUENCES, POSITIONS, LABELLED_POSITIONS = 3, 7, [1, 2, 3]
TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


@dataclass(frozen=True)
class Forward:
    """How a model gives logits. It is always called at its root, where sharding and soft-capping happen."""

    model: nn.Module
    device: torch.device
    sharded: bool
    max_over_ranks: Callable[[int], int]  # over those that must make the same calls
    masks_logits: bool  # whether `logits_to_keep` takes a boolean mask
    backbone: nn.Module | None = None  # all that comes before the head, if the root calls it once
    vocabulary: int = 0
    dtype: torch.dtype = torch.float32  # of the logits
    fragile: tuple[nn.Module, ...] = ()  # attention layers that must not use the fused kernel
    window: int | None = None  # the length past which sliding layers are run without a dense mask

    def logits(self, ids_ST: Tensor, keep_ST: Tensor) -> Tensor:
        # No attention mask: the padding is on the right, where a causal model cannot see it.
        if self.masks_logits:
            return self.model(input_ids=ids_ST, logits_to_keep=keep_ST, use_cache=False).logits
        return self.model(input_ids=ids_ST, use_cache=False).logits[keep_ST]

    @contextmanager
    def own_attention(self, positions: int) -> Iterator[None]:
        """Around a pass, both ways, through the model's own blocks."""
        windowed = self.window is not None and positions > self.window
        with unfused(self.fragile), windows_unbuilt(text_config(self.model)) if windowed else nullcontext():
            yield


class LogitMask(Tensor):
    """A boolean mask that knows its true positions. Selecting by a plain one waits for the device to count them.

    It also serves as `logits_to_keep` in older transformers, whose models take `hidden[:, logits_to_keep, :]`.
    """

    positions_L: Tensor

    @classmethod
    def of(cls, keep_ST: np.ndarray, device: torch.device) -> "LogitMask":
        mask_ST = upload(keep_ST, device).as_subclass(cls)
        mask_ST.positions_L = upload(np.flatnonzero(keep_ST), device)
        return mask_ST

    @classmethod
    def at(cls, positions_L: np.ndarray, ids_ST: Tensor) -> "LogitMask":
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
    """The first row holds the padding id. The other two differ only after their last label."""
    embedding = input_embedding(model)
    ids_ST = np.random.default_rng(0).integers(embedding.num_embeddings, size=(SEQUENCES, POSITIONS))
    if embedding.padding_idx is not None:
        ids_ST[0, 2] = embedding.padding_idx
    ids_ST[2, : LABELLED_POSITIONS[-1] + 1] = ids_ST[1, : LABELLED_POSITIONS[-1] + 1]
    next_ST = np.full_like(ids_ST, IGNORED)
    next_ST[:, LABELLED_POSITIONS] = ids_ST[0, -len(LABELLED_POSITIONS) :]
    return Batch(np.arange(SEQUENCES), ids_ST, next_ST, np.full(SEQUENCES, POSITIONS), np.ones(SEQUENCES))


def probe_logits(forward: Forward) -> Tensor:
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


def find_forward(model: nn.Module, device: torch.device, ranks: Ranks) -> Forward:
    """How to call a frozen model."""
    inner = language_model(model)
    backbone = inner.get_decoder() if hasattr(inner, "get_decoder") else inner
    outputs: list[Any] = []
    masks_logits = "logits_to_keep" in inspect.signature(inner.forward).parameters
    forward = Forward(model, device, ranks.sharded, ranks.max_if_sharded, masks_logits)
    with torch.no_grad(), backbone.register_forward_hook(lambda _, __, output: outputs.append(output)):
        try:
            logits_LV = probe_logits(forward)
        except (IndexError, RuntimeError, TypeError, ValueError):
            if not forward.masks_logits:
                raise
            logits_LV = torch.empty(0)
        if logits_LV.shape[:-1] != (SEQUENCES * len(LABELLED_POSITIONS),):
            outputs.clear()
            forward = dataclasses.replace(forward, masks_logits=False)
            logits_LV = probe_logits(forward)
    _, second, third = logits_LV.float().chunk(SEQUENCES)
    if (second - third).norm() > TOLERANCE[logits_LV.dtype] * second.norm():
        raise GradattrError("This model is not causal: its predictions depend on the tokens that come after them.")
    separable = backbone is not inner and len(outputs) == 1 and hasattr(outputs[0], "last_hidden_state")
    # Once a backward pass has ended, FSDP1 no longer gathers weights for the forward pass before it.
    separable = separable and not fsdp1_units(model)
    return dataclasses.replace(
        forward,
        backbone=backbone if separable else None,
        vocabulary=logits_LV.shape[-1],
        dtype=logits_LV.dtype,
        window=_unbuilt_window(forward, logits_LV),
    )


def _unbuilt_window(forward: Forward, logits_LV: Tensor) -> int | None:
    """The model's sliding window, if it gives the same logits without a dense mask."""
    config = text_config(forward.model)
    window = sliding_window(config)
    if window is None or config._attn_implementation != "sdpa" or not is_library_code(ALL_ATTENTION_FUNCTIONS["sdpa"]):
        return None
    try:
        with torch.no_grad(), windows_unbuilt(config):
            error = (probe_logits(forward) - logits_LV).float().norm()
    except (AttributeError, TypeError):  # the model computes with its mask
        return None
    return window if error <= TOLERANCE[logits_LV.dtype] * logits_LV.float().norm() else None
