"""`--transform ekfac` rotates each gradient into its Kronecker eigenbasis, and scales it to unit variance there.

It is not rotated back, since that would change no inner product. Each basis is block-diagonal, and is stored like
the covariances in `covariances.py`. A weight matrix has two sides: left (its outputs) and right (its inputs).
Shape suffixes: S a side's size, W block width, P weights.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradattr.gradients.pieces import GradientPiece
from gradattr.gradients.reducers import Reducer
from gradattr.gradients.transforms.base import Arrays, FitInputs, Scaling, storage_device
from gradattr.gradients.transforms.covariances import (
    SIDES,
    Covariances,
    SideMatrices,
    block_width,
    diagonal_blocks,
    sample_rows,
    token_indexed_sides,
    variance_floor,
)

# For each input or output feature, this limits a basis to 4 kB, and a rotation to 1024 multiplications per token.
_WIDEST_BLOCK = 1024


class Ekfac(Scaling, name="ekfac"):
    """The EK-FAC transform: a rotation of each piece, and then a scale for each weight, which `state` holds."""

    prefix = "scale"
    _rotation: SideMatrices

    @classmethod
    def fit(cls, inputs: FitInputs) -> Arrays:
        """Make two passes over a sample of rows: one for the bases, and one for the variances in those bases."""
        options, device = inputs.options, inputs.device
        rows, shapes = sample_rows(inputs, options.ekfac_rows), _basis_shapes(inputs)
        storage = storage_device(device, sum(map(math.prod, shapes.values())) + inputs.selection.numel)
        covariances = Covariances(shapes, storage)
        inputs.run(rows, None, covariances, "Fitting ekfac, 1 of 2")
        bases = _compute_bases(covariances, device)
        variances = _Variances(inputs.selection.sizes, storage)
        inputs.run(rows, SideMatrices(bases, device, options), variances, "Fitting ekfac, 2 of 2")
        scales = variances.compute_scales(len(rows), options.ekfac_damping)
        tensors = bases | {f"{cls.prefix}/{name}": scale for name, scale in scales.items()}
        return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}

    def before_sum(self, name: str, piece: GradientPiece) -> GradientPiece:
        return self._rotation.before_sum(name, piece)

    def transposed(self, name: str, vector: Tensor) -> Tensor:
        return self._rotation.multiply(name, super().transposed(name, vector), transpose=True)

    def attachments(self, *, keep: bool) -> Arrays:
        return super().attachments(keep=keep) | self._rotation.attachments(keep=keep)

    def load_attachments(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        super().load_attachments(arrays, names)
        bases = {key: torch.tensor(array) for key, array in arrays.items() if key.partition("/")[0] in SIDES}
        self._rotation = SideMatrices(bases, self.state.device, self.options)


def _basis_shapes(inputs: FitInputs) -> dict[str, tuple[int, int]]:
    """Return the shape of the basis for each side of each matrix. Sides indexed by token id are not rotated."""
    left_out = token_indexed_sides(inputs)
    shapes = {}
    for name, shape in inputs.selection.shapes.items():
        if len(shape) == 2:
            for side, size in zip(SIDES, shape, strict=True):
                if f"{side}/{name}" not in left_out:
                    shapes[f"{side}/{name}"] = size, block_width(size, _WIDEST_BLOCK)
    return shapes


def _compute_bases(covariances: Covariances, device: torch.device) -> dict[str, Tensor]:
    """Replace each covariance block with its eigenvectors, in place."""
    covariances.check_finite("ekfac")
    for total_SW in covariances.sums.values():
        for block in diagonal_blocks(total_SW):
            block.copy_(torch.linalg.eigh(block.to(device, torch.float64)).eigenvectors)
    return covariances.sums


class _Variances(Reducer):
    """A reducer that sums each weight's squared gradient over all rows."""

    dense = True
    sums_over_rows = True

    def __init__(self, sizes: Mapping[str, int], storage: torch.device) -> None:
        self._sums = {name: torch.zeros(size, dtype=torch.float32, device=storage) for name, size in sizes.items()}

    def reset(self) -> None:
        for total_P in self._sums.values():
            total_P.zero_()

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        total_P = self._sums[name]
        for gradient_P in piece[0].reshape(len(piece[0]), -1).nan_to_num(0, 0, 0).to(total_P.device):
            total_P.addcmul_(gradient_P, gradient_P)

    def compute_scales(self, rows: int, damping: float) -> dict[str, Tensor]:
        """Turn the sums, in place, into 1 / sqrt(variance + damping * the parameter's mean variance)."""
        totals = {name: float(total_P.sum(dtype=torch.float64)) for name, total_P in self._sums.items()}
        min_variance = variance_floor(sum(totals.values()) / sum(map(len, self._sums.values())), "ekfac")
        for name, total_P in self._sums.items():
            total_P.add_(damping * max(totals[name] / len(total_P), min_variance)).rsqrt_().mul_(math.sqrt(rows))
        return self._sums
