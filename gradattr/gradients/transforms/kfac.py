"""`--transform kfac` whitens a matrix's gradient G with the covariances of its two sides: L^(-1/2) G R^(-1/2).

It acts on the per-token factors, so it never builds a full gradient. The roots are block-diagonal, and are stored
like the covariances in `covariances.py`. Shape suffixes: S a side's size, W block width, B rows, T tokens.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradattr.gradients.pieces import Dense, GradientPiece
from gradattr.gradients.transforms.base import Arrays, FitInputs, Transform, storage_device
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

# Bounds the fit at 1 kB for each coordinate of a side, and its cost at 512 products a coordinate and token.
_WIDEST_BLOCK = 512
_ALIGNMENT = 8  # a GPU multiplies other widths slowly
_SCALE = "scale/"


class Kfac(Transform, name="kfac"):
    """The K-FAC transform."""

    dense = False
    _roots: SideMatrices  # inverse roots in float16, of covariances that are scaled to a mean eigenvalue of 1
    _scales: dict[str, float]  # for each parameter, 1 / sqrt(mean variance of its weights' gradients)

    @classmethod
    def fit(cls, inputs: FitInputs) -> Arrays:
        """Estimate the covariances in one pass over a sample of rows, and return their inverse roots and the scales."""
        options, sizes = inputs.options, inputs.selection.sizes
        rows, shapes = sample_rows(inputs, options.kfac_rows), fit_shapes(inputs.selection.shapes)
        shapes |= {key: (shapes[key][0], 1) for key in token_indexed_sides(inputs)}
        covariances = Covariances(shapes, storage_device(inputs.device, sum(map(math.prod, shapes.values()))))
        inputs.run(rows, None, covariances, "Fitting kfac")
        covariances.check_finite(cls.name)
        squares = {name: float(total) / len(rows) for name, total in covariances.squares.items()}
        min_variance = variance_floor(sum(squares.values()) / inputs.selection.numel, cls.name)
        fit = {
            _SCALE + name: np.array([max(squares[name] / size, min_variance) ** -0.5]) for name, size in sizes.items()
        }
        for key in shapes:
            fit[key] = _inverse_root(covariances.sums.pop(key).to(inputs.device), options.kfac_damping).cpu().numpy()
        return fit

    def before_sum(self, name: str, piece: GradientPiece) -> GradientPiece:
        piece, scale = self._roots.before_sum(name, piece), self._scales[name]
        if isinstance(piece, Dense):
            return Dense(piece.gradient_BMN.mul_(scale))
        right_BTN = piece.right_BTN
        if right_BTN.dtype == torch.float16:  # the scale would take it out of range
            right_BTN = right_BTN.float()
        return piece._replace(right_BTN=right_BTN.mul_(scale))

    def transposed(self, name: str, vector: Tensor) -> Tensor:
        return self.before_sum(name, Dense(vector[None]))[0][0]  # the roots are symmetric

    def attachments(self, *, keep: bool) -> Arrays:
        scales = {_SCALE + name: np.array([scale]) for name, scale in self._scales.items() if keep}
        return scales | self._roots.attachments(keep=keep)

    def load_attachments(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        roots = {key: torch.from_numpy(array) for key, array in arrays.items() if not key.startswith(_SCALE)}
        self._roots = SideMatrices(roots, self.state.device, self.options)
        self._scales = {key.removeprefix(_SCALE): float(arrays[key][0]) for key in arrays.keys() - roots.keys()}


def fit_shapes(parameters: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
    """Return the stored shape of each side's covariance.

    Stacked matrices, such as experts, share their covariances. A vector has one diagonal covariance.
    """
    shapes = {}
    for name, shape in parameters.items():
        if len(shape) < 2:
            shapes[f"right/{name}"] = math.prod(shape), 1
            continue
        for side, size in zip(SIDES, shape[-2:], strict=True):
            aligned_width = _ALIGNMENT * math.ceil(block_width(size, _WIDEST_BLOCK) / _ALIGNMENT)
            shapes[f"{side}/{name}"] = size, min(size, aligned_width)
    return shapes


def _inverse_root(total_SW: Tensor, damping: float) -> Tensor:
    """Return (covariance / mean eigenvalue + damping)^(-1/2) in float16, or the identity for a zero covariance."""
    total_SW = total_SW.double()
    blocks = [] if total_SW.shape[1] == 1 else diagonal_blocks(total_SW)
    trace = sum(block.trace() for block in blocks) if blocks else total_SW.sum()
    total_SW *= len(total_SW) / trace if trace > 0 else 0
    shift = damping if trace > 0 else 1
    for block in blocks:
        values, vectors = torch.linalg.eigh(block)
        root = (vectors * (values.clamp(min=0) + shift).rsqrt()) @ vectors.T
        block.copy_((root + root.T) / 2)
    return (total_SW if blocks else (total_SW + shift).rsqrt()).half()
