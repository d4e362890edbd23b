"""Estimates the block-diagonal covariances of `ekfac.py` and `kfac.py`, and applies the matrices made from them.

A matrix's gradient is a sum over tokens of outer(left, right), and each of the two sides has a covariance. Its
diagonal blocks are stacked in one [S, W] tensor under the key `left/NAME` or `right/NAME`, where S is the side's
size and W the block width. Block i starts at row i * W, and a shorter last block leaves some columns unused. Other
shape suffixes: B rows, T tokens, C blocks, V vocabulary.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.config.collect import GradientOptions
from gradattr.data import Batch
from gradattr.errors import GradattrError
from gradattr.gradients.pieces import Dense, GradientPiece, Lookup
from gradattr.gradients.reducers import Reducer
from gradattr.gradients.transforms.base import Arrays, FitInputs, Transform, TransformState
from projectors.randomness import random_words, stream_key

SIDES = ("left", "right")
_MIN_VARIANCE = 1e-6  # relative to the mean variance of all weights


def variance_floor(mean_variance: float, transform: str) -> float:
    """Return the least variance to divide by. Without it, pure rounding error would be amplified."""
    if not 0 < mean_variance < math.inf:
        raise GradattrError(
            f"--transform {transform} cannot be fitted: the sampled rows' gradients are all zero or not finite. "
            "Check the rows' labels and --params."
        )
    return _MIN_VARIANCE * mean_variance


def sample_rows(inputs: FitInputs, count: int) -> np.ndarray:
    """Choose up to `count` training rows to fit on. The choice depends only on the seed and the row numbers."""
    draws = random_words(stream_key(inputs.options.seed, "ekfac"), torch.from_numpy(inputs.rows)).numpy()
    return np.sort(inputs.rows[np.argsort(draws)[:count]])


def token_indexed_sides(inputs: FitInputs) -> set[str]:
    """Return the keys of the sides that are indexed by token id: an embedding's rows, and any over the vocabulary."""
    tables = {name for (layer, _), name in inputs.selection.locations.items() if isinstance(layer, nn.Embedding)}
    keys = set()
    for name, shape in inputs.selection.shapes.items():
        if len(shape) == 2:
            for side, size in zip(SIDES, shape, strict=True):
                if size in inputs.vocabulary_sizes or (side == "left" and name in tables):
                    keys.add(f"{side}/{name}")
    return keys


class Covariances(Reducer):
    """A reducer that sums the outer products of each side's factors over all tokens of all rows."""

    sums_over_rows = True

    def __init__(self, shapes: Mapping[str, tuple[int, int]], device: torch.device) -> None:
        self.sums = {key: torch.zeros(shape, device=device) for key, shape in shapes.items()}
        # For each parameter, the sum of the squared norms of the per-token gradients.
        self.squares = {key.partition("/")[2]: torch.zeros((), dtype=torch.float64, device=device) for key in shapes}

    def reset(self) -> None:
        for total in (*self.sums.values(), *self.squares.values()):
            total.zero_()

    def start(self, batch: Batch) -> None:
        self._positions = batch.ids_ST.shape[1]

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        if name not in self.squares:
            return
        if isinstance(piece, Dense):
            # There are no per-token factors, so the columns serve as left factors, and the rows as right factors.
            gradient = piece.gradient_BMN.nan_to_num(0, 0, 0)
            factors = {"right": gradient.reshape(len(gradient), -1)}
            if gradient.ndim > 2:
                factors = {"left": gradient.mT, "right": gradient}
            squares = torch.linalg.vector_norm(gradient, dtype=torch.float64).square()
        else:
            factors = {"right": piece.right_BTN} if isinstance(piece, Lookup) else dict(zip(SIDES, piece, strict=False))
            is_real_BT = _real_tokens(list(factors.values()), self._positions)
            factors = {side: x.where(is_real_BT[..., None], 0).float() for side, x in factors.items()}
            squares = torch.stack([x.norm(dim=-1).double() for x in factors.values()]).prod(0).square().sum()
            if isinstance(piece, Lookup) and f"left/{name}" in self.sums:
                # The left factors are one-hot, so their covariance is a count of each token id.
                counts_V1 = self.sums[f"left/{name}"]
                ids = piece.ids_BT.flatten().to(counts_V1.device)
                counts_V1.index_add_(0, ids, is_real_BT.view(-1, 1).to(counts_V1))
        self.squares[name] += squares.to(self.squares[name].device)
        for side, x in factors.items():
            total_SW = self.sums.get(f"{side}/{name}")
            if total_SW is not None:
                _add_products(total_SW, x.float().flatten(0, -2))

    def check_finite(self, transform: str) -> None:
        for key, total_SW in self.sums.items():
            if not total_SW.isfinite().all():
                name = key.partition("/")[2]
                raise GradattrError(
                    f"The gradients of {name} are too large to fit --transform {transform}. "
                    "Leave it out with --params, or use another transform."
                )


class SideMatrices(Transform):
    """Multiplies each side of a gradient by a matrix that is stored like a covariance, if that side has one."""

    def __init__(self, matrices: Mapping[str, Tensor], device: torch.device, options: GradientOptions) -> None:
        # They are never sharded. The output head's gradients arrive one row at a time, so ranks would gather its
        # matrices different numbers of times.
        super().__init__(TransformState(device, sum(matrix.nbytes for matrix in matrices.values()) // 4, None), options)
        for key, matrix_SW in matrices.items():
            self.state[key] = matrix_SW

    def before_sum(self, name: str, piece: GradientPiece) -> GradientPiece:
        if isinstance(piece, Dense):
            return Dense(self.multiply(name, piece.gradient_BMN))
        right_BTN = self._multiply_side(f"right/{name}", piece.right_BTN)
        if not isinstance(piece, Lookup):
            return piece._replace(left_BTM=self._multiply_side(f"left/{name}", piece.left_BTM), right_BTN=right_BTN)
        if f"left/{name}" in self.state:  # over token ids, the matrix is diagonal
            right_BTN = right_BTN * self.state[f"left/{name}"].to(right_BTN)[piece.ids_BT]
        return Lookup(piece.ids_BT, right_BTN)

    def multiply(self, name: str, gradient: Tensor, *, transpose: bool = False) -> Tensor:
        """Multiply both sides of a full gradient by their matrices, or by the transposes."""
        if f"left/{name}" in self.state:
            gradient = self._multiply_side(f"left/{name}", gradient.mT, transpose).mT
        return self._multiply_side(f"right/{name}", gradient, transpose)

    def attachments(self, *, keep: bool) -> Arrays:
        return {key: self.state[key].cpu().numpy() for key in self.state if keep}

    def _multiply_side(self, key: str, x: Tensor, transpose: bool = False) -> Tensor:
        """Multiply the last axis of `x` by one side's matrix, in float32 if the matrix has that precision."""
        if key not in self.state:
            return x
        matrix_SW = self.state[key].to(x.device)
        x = x.float() if matrix_SW.dtype == torch.float32 else x
        matrix_SW, (size, width) = matrix_SW.to(x.dtype), matrix_SW.shape
        if width == 1:
            return x * matrix_SW[:, 0]
        blocked = size - size % width  # the coordinates in blocks of full width
        blocks_CWW, last_block = matrix_SW[:blocked].reshape(-1, width, width), matrix_SW[blocked:, : size - blocked]
        x_TS = x.reshape(-1, size)
        out_TS = torch.empty_like(x_TS, memory_format=torch.contiguous_format)
        x_CTW, out_CTW = (tensor[:, :blocked].unflatten(1, (-1, width)).transpose(0, 1) for tensor in (x_TS, out_TS))
        torch.bmm(x_CTW, blocks_CWW.mT if transpose else blocks_CWW, out=out_CTW)
        if blocked < size:
            out_TS[:, blocked:] = x_TS[:, blocked:] @ (last_block.T if transpose else last_block)
        return out_TS.view(x.shape)


def block_width(size: int, widest: int) -> int:
    """Return the width that splits `size` most evenly into the fewest blocks of at most `widest`."""
    return math.ceil(size / math.ceil(size / widest))


def diagonal_blocks(matrix_SW: Tensor) -> list[Tensor]:
    """Return views of the square blocks in a stacked block-diagonal matrix."""
    return [block[:, : len(block)] for block in matrix_SW.split(matrix_SW.shape[1])]


def _add_products(total_SW: Tensor, x_TS: Tensor) -> None:
    if total_SW.shape[1] == 1:
        total_SW += x_TS.square().sum(0)[:, None].to(total_SW.device)
        return
    for block, part in zip(diagonal_blocks(total_SW), x_TS.split(total_SW.shape[1], -1), strict=True):
        block += (part.T @ part).to(block.device)


def _real_tokens(factors: list[Tensor], positions: int) -> Tensor:
    """Return a mask that excludes padding and non-finite tokens.

    Padding is recognized as a run of zero gradients at a sequence's end. An earlier zero may be due to rounding.
    """
    sizes_BT = torch.stack([factor.abs().amax(-1).double() for factor in factors]).prod(0)
    sizes_ST = sizes_BT if sizes_BT.shape[1] % positions else sizes_BT.view(-1, positions)
    before_end_ST = (sizes_ST != 0).flip(1).cumsum(1).flip(1) > 0
    return before_end_ST.view_as(sizes_BT) & sizes_BT.isfinite()
