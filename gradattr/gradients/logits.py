"""Gives an objective a batch's logits in parts, so that long rows and large vocabularies fit in memory.

Logits are computed only at the positions that predict a label. The model is called once for each part, but its
blocks run only once. Shape suffixes: S sequences, T positions, L labeled positions, V vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.data import IGNORED, Batch
from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.forward import ForwardPass, LogitMask
from gradattr.models.memory import upload
from gradattr.models.state import wrapped_forward

# The largest number of logits in one part, by device type.
LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}


def count_logit_parts(forward: ForwardPass, positions: int) -> int:
    """Return how many calls of the model are needed so that no part exceeds `LOGITS_AT_ONCE`."""
    if not forward.masks_logits or forward.backbone is None:
        return 1
    calls = -(-positions * forward.vocabulary // LOGITS_AT_ONCE[forward.device.type])
    return forward.max_over_ranks(min(positions, calls))


def logit_parts(forward: ForwardPass, batch: Batch) -> list[np.ndarray]:
    """Return, for each call of the model, the positions in the flattened batch at which it computes logits."""
    labeled = np.flatnonzero(batch.next_ST != IGNORED)
    return np.array_split(labeled, count_logit_parts(forward, len(labeled)))


class LabeledLogits:
    """Computes the logits of one batch, one part at a time."""

    def __init__(self, forward: ForwardPass, batch: Batch, capture: GradientCapture) -> None:
        self._forward = forward
        self._batch = batch
        self.capture = capture
        self.parts = logit_parts(forward, batch)
        self.ids_ST = upload(batch.ids_ST, forward.device)
        self._previewed: tuple[Tensor, Tensor, Tensor] | None = None

    def part(self, call: int, *, last: bool | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of part number `call`, their labels, and their positions in the flattened batch."""
        if self._previewed is not None:
            previewed, self._previewed = self._previewed, None
            return previewed
        batch, positions, rows = self._batch, self.parts[call], len(self._batch.rows_B)
        self.capture.logits_per_row = np.bincount(positions // (batch.ids_ST.size // rows), minlength=rows).tolist()
        self.capture.last_call = call == len(self.parts) - 1 if last is None else last
        mask_ST = LogitMask.at(positions, self.ids_ST)
        logits_LV = self._forward.logits(self.ids_ST, mask_ST)
        return logits_LV, upload(batch.next_ST.flat[positions], logits_LV.device), mask_ST.positions_L

    def preview(self) -> Iterator[Tensor]:
        """Yield every part, detached, before any backward pass. With several parts, the head computes each twice."""
        if len(self.parts) == 1:
            self._previewed = self.part(0)
            yield self._previewed[0].detach()
        else:
            yield from (self.part(call, last=False)[0].detach() for call in range(len(self.parts)))


@contextmanager
def labeled_logits(forward: ForwardPass, batch: Batch, capture: GradientCapture) -> Iterator[LabeledLogits]:
    """Attach `capture` to the model, and yield the batch's logits with gradients enabled."""
    logits = LabeledLogits(forward, batch, capture)
    backbone = forward.backbone if len(logits.parts) > 1 else None
    with capture.attached(), _run_backbone_once(backbone, capture), torch.enable_grad():
        yield logits


@contextmanager
def _run_backbone_once(backbone: nn.Module | None, capture: GradientCapture) -> Iterator[None]:
    """Let the model be called repeatedly, while the backbone runs one forward and one backward pass.

    Earlier calls get a detached copy of the backbone's output, which accumulates their gradients. The last call gets
    the real output, and adds the accumulated gradients to its own.
    """
    if backbone is None:
        yield
        return
    output: Any = None
    hidden = detached = torch.empty(0)

    def forward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal output, hidden, detached
        if output is None:
            output = run(*args, **kwargs)
            hidden, detached = output.last_hidden_state, output.last_hidden_state.detach()
            if hidden.requires_grad:
                capture.leaves.append(detached.requires_grad_())
        if capture.last_call and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient + detached.grad)
        output.last_hidden_state = hidden if capture.last_call else detached
        return output

    with wrapped_forward(backbone, forward):
        yield
