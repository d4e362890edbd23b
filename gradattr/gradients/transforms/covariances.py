"""The block-diagonal covariances of a matrix's two factors, from which ekfac and kfac are fitted.

A side's matrix is kept as [side, width] under `left/NAME` or `right/NAME`: block i lies in the rows from i * width, and
a shorter last block leaves some columns unused.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.data import Batch
from gradattr.errors import GradattrError
from gradattr.gradients.pieces import Dense, Lookup, Piece
from gradattr.gradients.reducers import Reducer
from gradattr.gradients.transforms.base import FitInputs
from projectors.randomness import random_words, stream_key

SIDES = ("left", "right")
# Of the mean variance of all weights. Without it, a gradient that is zero but for rounding would be blown up.
LEAST_VARIANCE = 1e-6


def sampled_rows(inputs: FitInputs, count: int) -> np.ndarray:
    draws = random_words(stream_key(inputs.options.seed, "ekfac"), torch.from_numpy(inputs.rows)).numpy()
    return np.sort(inputs.rows[np.argsort(draws)[:count]])


def sides_over_tokens(inputs: FitInputs) -> set[str]:
    """An embedding's rows, and any side over the vocabulary."""
    tables = {name for (layer, _), name in inputs.selection.places.items() if isinstance(layer, nn.Embedding)}
    return {
        f"{side}/{name}"
        for name, shape in inputs.selection.shapes.items()
        if len(shape) == 2
        for side, size in zip(SIDES, shape, strict=True)
        if size in inputs.vocabulary_sizes or (side == "left" and name in tables)
    }


class Covariances(Reducer):
    """Sums over tokens."""

    sums_over_rows = True

    def __init__(self, shapes: Mapping[str, tuple[int, int]], home: torch.device) -> None:
        self.sums = {key: torch.zeros(shape, device=home) for key, shape in shapes.items()}
        # For each parameter, the squared lengths of all tokens' own gradients.
        self.squares = {key.partition("/")[2]: torch.zeros((), dtype=torch.float64, device=home) for key in shapes}

    def reset(self) -> None:
        for total in (*self.sums.values(), *self.squares.values()):
            total.zero_()

    def start(self, batch: Batch) -> None:
        self._positions = batch.ids_ST.shape[1]

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        if name not in self.squares:
            return
        if isinstance(piece, Dense):
            # With no tokens to go by, a gradient's columns stand for its left factors, and its rows for its right.
            gradient = piece.gradient_BMN.nan_to_num(0, 0, 0)
            factors = {"right": gradient.reshape(len(gradient), -1)}
            if gradient.ndim > 2:
                factors = {"left": gradient.mT, "right": gradient}
            squares = torch.linalg.vector_norm(gradient, dtype=torch.float64).square()
        else:
            factors = {"right": piece.right_BTN} if isinstance(piece, Lookup) else dict(zip(SIDES, piece, strict=False))
            counts_BT = _real_tokens(list(factors.values()), self._positions)
            factors = {side: x.where(counts_BT[..., None], 0).float() for side, x in factors.items()}
            squares = torch.stack([x.norm(dim=-1).double() for x in factors.values()]).prod(0).square().sum()
            if isinstance(piece, Lookup) and (counts_V1 := self.sums.get(f"left/{name}")) is not None:
                counts_V1.index_add_(
                    0, piece.ids_BT.flatten().to(counts_V1.device), counts_BT.view(-1, 1).to(counts_V1)
                )
        self.squares[name] += squares.to(self.squares[name].device)
        for side, x in factors.items():
            if (total_SW := self.sums.get(f"{side}/{name}")) is not None:
                _add_products(total_SW, x.float().flatten(0, -2))

    def require_finite(self, transform: str) -> None:
        for key, total_SW in self.sums.items():
            if not total_SW.isfinite().all():
                name = key.partition("/")[2]
                raise GradattrError(f"The gradients of {name} are too large to fit --transform {transform}.")


def block_width(size: int, widest: int) -> int:
    return -(-size // -(-size // widest))


def blocks_in(matrix_SW: Tensor) -> list[Tensor]:
    return [block[:, : len(block)] for block in matrix_SW.split(matrix_SW.shape[1])]


def _add_products(total_SW: Tensor, x_TS: Tensor) -> None:
    if total_SW.shape[1] == 1:
        total_SW += x_TS.square().sum(0)[:, None].to(total_SW.device)
        return
    for block, part in zip(blocks_in(total_SW), x_TS.split(total_SW.shape[1], -1), strict=True):
        block += (part.T @ part).to(block.device)


def _real_tokens(factors: list[Tensor], positions: int) -> Tensor:
    """Padding has an input but no gradient, and ends a sequence. Earlier gradients may be zero by luck of rounding."""
    sizes_BT = torch.stack([factor.abs().amax(-1).double() for factor in factors]).prod(0)
    sizes_ST = sizes_BT if sizes_BT.shape[1] % positions else sizes_BT.view(-1, positions)
    before_end_ST = (sizes_ST != 0).flip(1).cumsum(1).flip(1) > 0
    return before_end_ST.view_as(sizes_BT) & sizes_BT.isfinite()
