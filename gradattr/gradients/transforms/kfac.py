"""K-FAC: S^(-1/2) G A^(-1/2), for the covariances S and A of a matrix's factors. It acts on the factors themselves."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradattr.errors import GradattrError
from gradattr.gradients.pieces import Dense, Lookup, Piece
from gradattr.gradients.transforms.base import Arrays, FitInputs, Transform, TransformState, home_for
from gradattr.gradients.transforms.covariances import (
    LEAST_VARIANCE,
    SIDES,
    Covariances,
    block_width,
    blocks_in,
    sampled_rows,
    sides_over_tokens,
)

# Bounds the fit at 1 kB for each coordinate of a side, and its cost at 512 products a coordinate and token.
_WIDEST_BLOCK = 512
_ALIGNMENT = 8  # a GPU multiplies other widths slowly
_SCALE = "scale/"


class Kfac(Transform, name="kfac"):
    """`state` has each side's inverse root in float16, for a covariance scaled to a mean eigenvalue of 1."""

    dense = False
    _scales: dict[str, float]  # 1 over the root of the variance of a parameter's mean weight

    @classmethod
    def fit(cls, inputs: FitInputs) -> Arrays:
        """One pass over a sample of the rows."""
        options, sizes = inputs.options, inputs.selection.sizes
        rows, shapes = sampled_rows(inputs, options.kfac_rows), fit_shapes(inputs.selection.shapes)
        shapes |= {key: (shapes[key][0], 1) for key in sides_over_tokens(inputs)}
        covariances = Covariances(shapes, home_for(inputs.device, sum(map(math.prod, shapes.values()))))
        inputs.run(rows, None, covariances, "Fitting kfac")
        covariances.require_finite(cls.name)
        squares = {name: float(total) / len(rows) for name, total in covariances.squares.items()}
        least = LEAST_VARIANCE * sum(squares.values()) / inputs.selection.numel
        if not 0 < least < math.inf:
            raise GradattrError("--transform kfac cannot be fitted: the sampled rows have no finite gradient but 0.")
        fit = {_SCALE + name: np.array([max(squares[name] / size, least) ** -0.5]) for name, size in sizes.items()}
        for key in shapes:
            fit[key] = _inverse_root(covariances.sums.pop(key).to(inputs.device), options.kfac_damping).cpu().numpy()
        return fit

    def before_sum(self, name: str, piece: Piece) -> Piece:
        scale = self._scales[name]
        if isinstance(piece, Dense):
            gradient = piece.gradient_BMN
            if gradient.ndim > 2:
                return Dense(self._times(f"right/{name}", self._times(f"left/{name}", gradient.mT).mT).mul_(scale))
            return Dense(
                self._times(f"right/{name}", gradient.reshape(len(gradient), -1)).mul_(scale).view_as(gradient)
            )
        right_BTN = self._times(f"right/{name}", piece.right_BTN)
        if right_BTN.dtype == torch.float16:  # the scale would take it out of range
            right_BTN = right_BTN.float()
        right_BTN.mul_(scale)
        if isinstance(piece, Lookup):
            return Lookup(piece.ids_BT, right_BTN.mul_(self.state[f"left/{name}"].to(right_BTN)[piece.ids_BT]))
        return piece._replace(left_BTM=self._times(f"left/{name}", piece.left_BTM), right_BTN=right_BTN)

    def transposed(self, name: str, vector: Tensor) -> Tensor:
        return self.before_sum(name, Dense(vector[None]))[0][0]  # the roots are symmetric

    def attachments(self, *, keep: bool) -> Arrays:
        scales = {_SCALE + name: np.array([scale]) for name, scale in self._scales.items()}
        return scales | {key: self.state[key].cpu().numpy() for key in self.state} if keep else {}

    def load_attachments(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        roots = {key: array for key, array in arrays.items() if not key.startswith(_SCALE)}
        self._scales = {key.removeprefix(_SCALE): float(arrays[key][0]) for key in arrays.keys() - roots.keys()}
        # Never sharded: a head's pieces come row by row, so ranks would not ask for them equally often.
        self.state = TransformState(self.state.device, sum(array.size for array in roots.values()) // 2, None)
        for key, array in roots.items():
            self.state[key] = torch.from_numpy(array)

    def _times(self, key: str, x: Tensor) -> Tensor:
        """A new tensor: `x` times a side's root, in the precision of `x`."""
        root_SW = self.state[key].to(x.device).to(x.dtype)
        size, width = root_SW.shape
        if width == 1:
            return x * root_SW[:, 0]
        x_TS, even = x.reshape(-1, size), size - size % width
        out_TS = torch.empty_like(x_TS, memory_format=torch.contiguous_format)
        x_CTW, out_CTW = (own[:, :even].unflatten(1, (-1, width)).transpose(0, 1) for own in (x_TS, out_TS))
        torch.bmm(x_CTW, root_SW[:even].view(-1, width, width), out=out_CTW)
        if even < size:
            out_TS[:, even:] = x_TS[:, even:] @ root_SW[even:, : size - even]
        return out_TS.view(x.shape)


def fit_shapes(parameters: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
    """Stacked matrices, such as experts, share their sides. A vector's covariance is diagonal."""
    shapes = {}
    for name, shape in parameters.items():
        if len(shape) < 2:
            shapes[f"right/{name}"] = math.prod(shape), 1
            continue
        for side, size in zip(SIDES, shape[-2:], strict=True):
            shapes[f"{side}/{name}"] = size, min(size, _ALIGNMENT * -(-block_width(size, _WIDEST_BLOCK) // _ALIGNMENT))
    return shapes


def _inverse_root(total_SW: Tensor, damping: float) -> Tensor:
    total_SW = total_SW.double()
    blocks = [] if total_SW.shape[1] == 1 else blocks_in(total_SW)
    trace = sum(block.trace() for block in blocks) if blocks else total_SW.sum()
    total_SW *= len(total_SW) / trace if trace > 0 else 0
    shift = damping if trace > 0 else 1
    for block in blocks:
        values, vectors = torch.linalg.eigh(block)
        root = (vectors * (values.clamp(min=0) + shift).rsqrt()) @ vectors.T
        block.copy_((root + root.T) / 2)
    return (total_SW if blocks else (total_SW + shift).rsqrt()).half()
