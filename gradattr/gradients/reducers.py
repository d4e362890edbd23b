"""What becomes of the gradients. A reducer fills buffers during a backward pass, and turns them into results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.data import Batch
from gradattr.gradients.capture import TokenSink
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import Dense, Piece
from gradattr.models.memory import download
from gradattr.store import NUMBER_FORMATS
from projectors import Projector, Sketch

# Sums in float32 stay accurate over this many terms. A GPU sums in a tree, and is slowed by small pieces.
SUMMED_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 24}
BUFFER_NUMBERS = 1 << 27  # for the rows of one batch
_MOST_UPLOADED = 1 << 29  # numbers

# Waits for the device, and gives [rows, width] results by their width.
PendingVectors = Callable[[], dict[int, Any]]


class Reducer:
    """A subclass needs `add`, and most often `width`.

    A batch is run again after running out of memory, and in float16 when its first buffer is not finite. Only the
    buffers are zeroed for that. A reducer whose `add` keeps sums elsewhere must set `sums_over_rows`, and have `reset`.
    """

    width = 1  # of a row's buffers
    dense = False  # whether each parameter's gradient must come once and whole, as a `Dense` piece
    linear = False  # whether the buffers are linear in the gradients
    thread_safe = False  # whether two batches may be reduced at once
    sums_over_rows = False  # whether `add` keeps sums of its own, from which a batch cannot be taken out again
    rows_per_group = 1  # how many rows should be finished together, even if they take several batches
    token_sink: TokenSink | None = None  # with one, hooks run in place of the fused Llama backward

    @property
    def result_widths(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def result_bytes(self) -> int:
        return 4 * sum(self.result_widths)

    def buffers(self, rows: int, device: torch.device) -> list[Tensor]:
        return [torch.zeros(rows, self.width, dtype=torch.float64, device=device)]

    def summable(self) -> "Reducer | None":
        """One whose float results for a sum of gradients are the sum of its results for each, if there is one."""
        return None

    def reset(self) -> None:
        """Set the sums over rows back to zero."""
        raise NotImplementedError

    def start(self, batch: Batch) -> None:
        """Called before each pass. A sharded rank with no rows left runs the row -1."""

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        """`rows` are those of the batch, and so of the buffers, that the piece covers. Unless the reducer is
        `dense`, the piece may have any form, and a parameter may have several.
        """
        raise NotImplementedError

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        """`rows` are the numbers of the examples in the buffers."""
        return pending(buffers[0])


def pending(vectors_BK: Tensor) -> PendingVectors:
    arrays, width = download(vectors_BK), vectors_BK.shape[1]
    return lambda: {width: arrays()[0]}


class OverflowCheck(Reducer):
    """Keeps nothing. A row's buffer is finite if all its pieces are."""

    def __init__(self, *, dense: bool) -> None:
        self.dense = dense

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        buffer_B1 = buffers[0][rows]
        for tensor in piece:
            sums_B1 = tensor.reshape(len(tensor), -1).sum(1, keepdim=True, dtype=torch.float32)
            buffer_B1 += sums_B1.to(buffer_B1.device)


class Project(Reducer):
    """Rows for a store. Its number format may round them before they leave the device."""

    linear = True

    def __init__(self, projectors: Sequence[Projector], number_format: str = "float32") -> None:
        self._projectors, self._format = projectors, NUMBER_FORMATS[number_format]
        self.width = sum(projector.buffer_width for projector in projectors)
        self.thread_safe = all(isinstance(projector, Sketch) for projector in projectors)
        # Rows share the blocks of a dense projection.
        self.rows_per_group = projectors[0].rows_to_share // len(projectors)

    @property
    def result_widths(self) -> tuple[int, ...]:
        return tuple(projector.dim for projector in self._projectors)

    @property
    def result_bytes(self) -> int:
        return sum(map(self._format.transfer_bytes, self.result_widths))

    def summable(self) -> Reducer:
        return Project(self._projectors)

    def buffers(self, rows: int, device: torch.device) -> list[Tensor]:
        return [projector.zeros(rows, device) for projector in self._projectors]

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        for projector, buffer in zip(self._projectors, buffers, strict=True):
            piece.project(projector, buffer[rows], name)

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        downloads = {
            projector.dim: download(*self._rounded(projector.finish(buffer)))
            for projector, buffer in zip(self._projectors, buffers, strict=True)
        }
        return lambda: {dim: self._format.downloaded(arrays()) for dim, arrays in downloads.items()}

    def _rounded(self, vectors_BK: Tensor) -> Sequence[Tensor]:
        if not vectors_BK.is_cpu:
            return self._format.on_device(vectors_BK, torch)
        # numpy does it in half of torch's time. Rows that are not finite are flagged later.
        with np.errstate(all="ignore"):
            return [torch.from_numpy(array) for array in self._format.on_device(vectors_BK.numpy(), np)]


class Products(Reducer):
    """A row's results are its gradient's product with each of D vectors, and last its length.

    Without `exact_length`, that of a sum of gradients may be the sum of theirs, which still shows a row that has none.
    """

    dense = True  # a length is not a sum over pieces

    def __init__(self, selected: SelectedParameters, vectors_DP: Tensor, *, exact_length: bool = True) -> None:
        self.width, self._vectors, self._exact_length = len(vectors_DP) + 1, selected.split(vectors_DP), exact_length
        self._uploaded: dict[str, Tensor] = {}

    def summable(self) -> Reducer | None:
        return None if self._exact_length else self

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        assert isinstance(piece, Dense)
        buffer_BK = buffers[0][rows]
        device = buffer_BK.device
        sides = (piece.gradient_BMN.reshape(len(buffer_BK), -1).to(device), self._vectors_near(name, device))
        for part_BP, vectors_DP in zip(*(side.split(SUMMED_AT_ONCE[device.type], 1) for side in sides), strict=True):
            buffer_BK[:, :-1] += part_BP @ vectors_DP.to(device).T
            buffer_BK[:, -1] += torch.linalg.vector_norm(part_BP, dim=1, dtype=torch.float64).square()

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        return pending(torch.cat([buffers[0][:, :-1], buffers[0][:, -1:].sqrt()], 1).float())

    def _vectors_near(self, name: str, device: torch.device) -> Tensor:
        """A batch's rows come one after another for each parameter, so vectors on the host go up once for them all."""
        vectors_DP = self._vectors[name]
        if vectors_DP.device == device or vectors_DP.numel() > _MOST_UPLOADED:
            return vectors_DP
        if name not in self._uploaded:
            self._uploaded.clear()
            self._uploaded[name] = vectors_DP.to(device)
        return self._uploaded[name]
