"""Logits at labelled positions, a bounded number at a time, from one pass through the blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.data import IGNORED, Batch
from gradattr.gradients.capture import Capture
from gradattr.gradients.forward import Forward, LogitMask
from gradattr.models.memory import upload
from gradattr.models.state import wrapped_forward

# The most logits that exist at once.
LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}


def calls_for_logits(forward: Forward, positions: int) -> int:
    """How often to call the model, so that no more than `LOGITS_AT_ONCE` exist."""
    if not forward.masks_logits or forward.backbone is None:
        return 1
    calls = -(-positions * forward.vocabulary // LOGITS_AT_ONCE[forward.device.type])
    return forward.max_over_ranks(min(positions, calls))


def logit_parts(forward: Forward, batch: Batch) -> list[np.ndarray]:
    """The flat positions that predict a label, for each call of the model."""
    labelled = np.flatnonzero(batch.next_ST != IGNORED)
    return np.array_split(labelled, calls_for_logits(forward, len(labelled)))


class LabelledLogits:
    """A batch's logits, a part at a time."""

    def __init__(self, forward: Forward, batch: Batch, capture: Capture) -> None:
        self._forward, self._batch, self.capture = forward, batch, capture
        self.parts, self.ids_ST = logit_parts(forward, batch), upload(batch.ids_ST, forward.device)
        self._previewed: tuple[Tensor, Tensor, Tensor] | None = None

    def part(self, call: int, *, last: bool | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, their labels, and their flat positions."""
        if found := self._previewed:
            self._previewed = None
            return found
        batch, positions, rows = self._batch, self.parts[call], len(self._batch.rows_B)
        self.capture.logits_per_row = np.bincount(positions // (batch.ids_ST.size // rows), minlength=rows).tolist()
        self.capture.last_call = call == len(self.parts) - 1 if last is None else last
        mask_ST = LogitMask.at(positions, self.ids_ST)
        logits_LV = self._forward.logits(self.ids_ST, mask_ST)
        return logits_LV, upload(batch.next_ST.flat[positions], logits_LV.device), mask_ST.positions_L

    def preview(self) -> Iterator[Tensor]:
        """Every part, before any backward pass. If there are several, the head computes each twice."""
        if len(self.parts) == 1:
            self._previewed = self.part(0)
            yield self._previewed[0].detach()
        else:
            yield from (self.part(call, last=False)[0].detach() for call in range(len(self.parts)))


@contextmanager
def labelled_logits(forward: Forward, batch: Batch, capture: Capture) -> Iterator[LabelledLogits]:
    logits = LabelledLogits(forward, batch, capture)
    backbone = forward.backbone if len(logits.parts) > 1 else None
    with capture.attached(), _computed_once(backbone, capture), torch.enable_grad():
        yield logits


@contextmanager
def _computed_once(backbone: nn.Module | None, capture: Capture) -> Iterator[None]:
    """Let the root be called again and again for further logits, while the backbone runs once each way.

    Earlier calls see a detached copy of its output, which gathers their gradients. The last call sees the output
    itself, and takes those gradients along.
    """
    if backbone is None:
        yield
        return
    output: Any = None
    hidden = stand_in = torch.empty(0)

    def forward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal output, hidden, stand_in
        if output is None:
            output = run(*args, **kwargs)
            hidden, stand_in = output.last_hidden_state, output.last_hidden_state.detach()
            if hidden.requires_grad:
                capture.leaves.append(stand_in.requires_grad_())
        if capture.last_call and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient + stand_in.grad)
        output.last_hidden_state = hidden if capture.last_call else stand_in
        return output

    with wrapped_forward(backbone, forward):
        yield
