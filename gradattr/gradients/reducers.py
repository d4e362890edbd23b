"""Reducers, which turn each row's gradient into a short result while the backward pass runs.

The full gradients of a batch therefore never exist at once. Shape suffixes: B rows, K result width, D given vectors,
P a flattened parameter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.data import Batch
from gradattr.gradients.capture import TokenSink
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import Dense, GradientPiece
from gradattr.models.memory import download
from gradattr.store.number_formats import NUMBER_FORMATS
from projectors import Projector, Sketch

# Sums in float32 stay accurate over this many terms. A GPU sums in a tree, so it can take more.
SUMMED_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 24}
BUFFER_NUMBERS = 1 << 27  # the most buffer elements for the rows of one batch
_MAX_CACHED_ELEMENTS = 1 << 29

# A function that waits for the device, and returns a [rows, width] array for each result width.
PendingVectors = Callable[[], dict[int, Any]]


class Reducer:
    """Accumulates the gradients of a batch, one parameter at a time, into one small buffer for each row.

    For each batch, the collector calls `buffers`, `start`, `add` for every gradient, and then `finish`. A subclass
    implements `add`, and usually sets `width`.

    A batch is run again after running out of memory, and in float16 when its first buffer is not finite. Only the
    buffers are zeroed for that, so a reducer that keeps sums elsewhere must set `sums_over_rows` and implement
    `reset`.
    """

    width = 1  # of a row's buffers
    dense = False  # whether each parameter's gradient must arrive once, as a `Dense` piece
    linear = False  # whether the buffers are linear in the gradients
    thread_safe = False  # whether two batches may be reduced at once
    sums_over_rows = False  # whether `add` keeps sums over all batches, outside the buffers
    rows_per_group = 1  # how many rows should be finished together, even if they take several batches
    token_sink: TokenSink | None = None  # with one, hooks run in place of the fused Llama backward

    @property
    def result_widths(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def result_bytes(self) -> int:
        return 4 * sum(self.result_widths)

    def buffers(self, rows: int, device: torch.device) -> list[Tensor]:
        """Allocate the zeroed buffers for this many rows."""
        return [torch.zeros(rows, self.width, dtype=torch.float64, device=device)]

    def summable(self) -> "Reducer | None":
        """Return a version of this reducer whose results can be added up across gradients, if there is one."""
        return None

    def reset(self) -> None:
        """Set the sums over rows back to zero."""
        raise NotImplementedError

    def start(self, batch: Batch) -> None:
        """Prepare for a pass over `batch`. A sharded rank with no rows left runs a dummy row numbered -1."""

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        """Add a gradient of the parameter `name` to the `rows` of the buffers.

        Unless the reducer is `dense`, the piece may have any form, and a parameter may send several.
        """
        raise NotImplementedError

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        """Turn the buffers into results. `rows` holds the dataset index of each buffer row."""
        return pending(buffers[0])


def pending(vectors_BK: Tensor) -> PendingVectors:
    """Start copying the vectors to the host, and return a function that waits for them."""
    arrays, width = download(vectors_BK), vectors_BK.shape[1]
    return lambda: {width: arrays()[0]}


class OverflowCheck(Reducer):
    """Detects float16 overflow and keeps no result: a row's buffer is finite only if all its gradients are."""

    def __init__(self, *, dense: bool) -> None:
        self.dense = dense

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        buffer_B1 = buffers[0][rows]
        for tensor in piece:
            sums_B1 = tensor.reshape(len(tensor), -1).sum(1, keepdim=True, dtype=torch.float32)
            buffer_B1 += sums_B1.to(buffer_B1.device)


class ProjectionReducer(Reducer):
    """Projects each gradient to the vectors that a store holds, and rounds them to its number format on the device."""

    linear = True

    def __init__(self, projectors: Sequence[Projector], number_format: str = "float32") -> None:
        self._projectors, self._format = projectors, NUMBER_FORMATS[number_format]
        self.width = sum(projector.buffer_width for projector in projectors)
        self.thread_safe = all(isinstance(projector, Sketch) for projector in projectors)
        # A dense projection generates its matrix once for each group of rows.
        self.rows_per_group = projectors[0].rows_to_share // len(projectors)

    @property
    def result_widths(self) -> tuple[int, ...]:
        return tuple(projector.dim for projector in self._projectors)

    @property
    def result_bytes(self) -> int:
        return sum(map(self._format.transfer_bytes, self.result_widths))

    def summable(self) -> Reducer:
        return ProjectionReducer(self._projectors)

    def buffers(self, rows: int, device: torch.device) -> list[Tensor]:
        return [projector.zeros(rows, device) for projector in self._projectors]

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        for projector, buffer in zip(self._projectors, buffers, strict=True):
            piece.project(projector, buffer[rows], name)

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        downloads = {
            projector.dim: download(*self._round(projector.finish(buffer)))
            for projector, buffer in zip(self._projectors, buffers, strict=True)
        }
        return lambda: {dim: self._format.downloaded(arrays()) for dim, arrays in downloads.items()}

    def _round(self, vectors_BK: Tensor) -> Sequence[Tensor]:
        if not vectors_BK.is_cpu:
            return self._format.on_device(vectors_BK, torch)
        # numpy does it in half of torch's time. Rows that are not finite are flagged later.
        with np.errstate(all="ignore"):
            return [torch.from_numpy(array) for array in self._format.on_device(vectors_BK.numpy(), np)]


class DotProductReducer(Reducer):
    """Computes each gradient's dot products with D given vectors, followed by its norm.

    Without `exact_norm`, the norm of a sum of gradients may be reported as the sum of their norms. That is still
    enough to detect a row with no gradient.
    """

    dense = True  # a norm cannot be summed over pieces

    def __init__(self, selected: SelectedParameters, vectors_DP: Tensor, *, exact_norm: bool = True) -> None:
        self.width = len(vectors_DP) + 1
        self._vectors = selected.split(vectors_DP)
        self._exact_length = exact_norm
        self._uploaded: dict[str, Tensor] = {}

    def summable(self) -> Reducer | None:
        return None if self._exact_length else self

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        assert isinstance(piece, Dense)
        buffer_BK = buffers[0][rows]
        device = buffer_BK.device
        gradient_parts = piece.gradient_BMN.reshape(len(buffer_BK), -1).to(device).split(SUMMED_AT_ONCE[device.type], 1)
        vector_parts = self._vectors_for(name, device).split(SUMMED_AT_ONCE[device.type], 1)
        for part_BP, vectors_DP in zip(gradient_parts, vector_parts, strict=True):
            buffer_BK[:, :-1] += part_BP @ vectors_DP.to(device).T
            buffer_BK[:, -1] += torch.linalg.vector_norm(part_BP, dim=1, dtype=torch.float64).square()

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        return pending(torch.cat([buffers[0][:, :-1], buffers[0][:, -1:].sqrt()], 1).float())

    def _vectors_for(self, name: str, device: torch.device) -> Tensor:
        """Return a parameter's vectors. The last upload is cached, as one parameter's rows arrive consecutively."""
        vectors_DP = self._vectors[name]
        if vectors_DP.device == device or vectors_DP.numel() > _MAX_CACHED_ELEMENTS:
            return vectors_DP
        if name not in self._uploaded:
            self._uploaded.clear()
            self._uploaded[name] = vectors_DP.to(device)
        return self._uploaded[name]
