"""One forward and backward pass over a batch, with logits only at labelled positions, a bounded number at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.data.batch import IGNORED, Batch
from gradattr.gradients.capture import Capture
from gradattr.models.memory import empty_float32
from gradattr.models.state import wrapped_forward
from gradattr.models.transfers import upload

# The most logits that exist at once.
LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}


@dataclass(frozen=True)
class Forward:
    """How a model gives logits. It is always called at its root, where sharding and soft-capping happen."""

    model: nn.Module
    device: torch.device
    sharded: bool
    most: Callable[[int], int]  # the largest of a number over the ranks that must make the same calls
    masks_logits: bool  # whether `logits_to_keep` takes a boolean mask
    backbone: nn.Module | None = None  # all that comes before the head, if the root calls it once
    vocabulary: int = 0
    dtype: torch.dtype = torch.float32  # of the logits
    fragile: tuple[nn.Module, ...] = ()  # attention layers that must not use the fused kernel

    def logits(self, ids_ST: Tensor, keep_ST: Tensor) -> Tensor:
        # No attention mask: the padding is on the right, where a causal model cannot see it.
        if self.masks_logits:
            return self.model(input_ids=ids_ST, logits_to_keep=keep_ST, use_cache=False).logits
        logits_STV = self.model(input_ids=ids_ST, use_cache=False).logits
        return logits_STV[keep_ST.to(logits_STV.device)]


class _Mask(Tensor):
    """A boolean mask that knows its true positions. Selecting by a plain one waits for the device to count them."""

    positions_L: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is Tensor.__getitem__ and isinstance(args[1], cls) and args[0].device == args[1].device:
                return args[0].flatten(0, 1).index_select(0, args[1].positions_L)
            return function(*args, **kwargs or {})


def backpropagate(forward: Forward, batch: Batch, weights_S: np.ndarray, capture: Capture) -> Tensor:
    """Send the weighted cross-entropy back through `capture`. Returns the loss at each position, [S, T]."""
    rows, width = len(batch.rows_B), batch.ids_ST.shape[1]
    labelled = np.flatnonzero(batch.next_ST != IGNORED)
    calls = 1
    if forward.masks_logits and forward.backbone is not None:
        calls = min(len(labelled), -(-len(labelled) * forward.vocabulary // LOGITS_AT_ONCE[forward.device.type]))
        calls = forward.most(calls)
    ids_ST = upload(batch.ids_ST, forward.device)
    losses_ST = torch.zeros(ids_ST.shape, dtype=torch.float64, device=forward.device)
    with capture.attached(), _computed_once(forward.backbone if calls > 1 else None, capture), torch.enable_grad():
        for call, positions in enumerate(np.array_split(labelled, calls)):
            keep_ST = np.zeros(batch.ids_ST.shape, dtype=bool)
            keep_ST.flat[positions] = True
            capture.logits_per_row = keep_ST.reshape(rows, -1).sum(1).tolist()
            capture.last_call = call == calls - 1
            mask_ST = upload(keep_ST, forward.device).as_subclass(_Mask)
            mask_ST.positions_L = upload(positions, forward.device)
            logits_LV = forward.logits(ids_ST, mask_ST)
            labels_L = upload(batch.next_ST.flat[positions], logits_LV.device)
            weights_L = upload(weights_S[positions // width].astype(np.float32), logits_LV.device)
            losses_L, slope_LV = _cross_entropy(logits_LV.detach(), labels_L, weights_L)
            losses_ST.view(-1).index_copy_(0, mask_ST.positions_L, losses_L.to(losses_ST))
            if logits_LV.requires_grad:
                # The edge stands in for the logits, so that they are freed before the backward pass.
                edge = torch.autograd.graph.get_gradient_edge(logits_LV)
                del logits_LV
                torch.autograd.backward([edge], [slope_LV], inputs=capture.leaves)
            del slope_LV
    return losses_ST


def _cross_entropy(logits_LV: Tensor, labels_L: Tensor, weights_L: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the weighted sum's gradient, in one new tensor where autograd would make three."""
    slope_LV = empty_float32(*logits_LV.shape, device=logits_LV.device)
    torch.softmax(logits_LV, -1, dtype=torch.float32, out=slope_LV)
    # The label's own probability may have underflowed, so its loss is reckoned from the likeliest token's.
    gaps_L = logits_LV.amax(1).float() - logits_LV.gather(1, labels_L[:, None])[:, 0].float()
    losses_L = gaps_L - slope_LV.amax(1).log()
    slope_LV.scatter_(1, labels_L[:, None], torch.expm1(-losses_L)[:, None]).mul_(weights_L[:, None])
    return losses_L, slope_LV.to(logits_LV.dtype)


@contextmanager
def _computed_once(backbone: nn.Module | None, capture: Capture) -> Iterator[None]:
    """Let the root be called again and again for further logits, while the backbone runs once each way.

    Earlier calls see a detached copy of its output, which gathers their gradients. The last call sees the output
    itself, and takes those gradients along.
    """
    if backbone is None:
        yield
        return
    kept: list[Any] = []

    def forward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not kept:
            output = run(*args, **kwargs)
            kept.extend([output, output.last_hidden_state, output.last_hidden_state.detach()])
            if output.last_hidden_state.requires_grad:
                capture.leaves.append(kept[2].requires_grad_())
        output, hidden, stand_in = kept
        if capture.last_call and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient + stand_in.grad)
        output.last_hidden_state = hidden if capture.last_call else stand_in
        return output

    with wrapped_forward(backbone, forward):
        yield
