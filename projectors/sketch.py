"""The default projector, which projects a layer's gradient from its per-token factors without building it.

Each parameter's gradient G is shrunk on both sides to L G R', where L and R are folds (see `fold.py`). A third fold
adds that small matrix into the outputs, which all parameters share. `finish` then applies one orthogonal transform.
Shape suffixes: B rows, T tokens, M and N a parameter's two sides, K outputs.
"""

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from projectors.fold import Fold, wrapped
from projectors.randomness import random_signs, stream_key

# These constants define the projection. Changing one needs a new VERSION, and the old one must stay available.
_NARROW_SIDE = 128  # a matrix with a side this short, such as LoRA's, costs too little to be worth folding
_MAX_SHARES = 256  # a few layers hold most of a deep model's gradient, so more depth must not narrow the folds
_WIDTH_PER_OUTPUT = 4
_MIN_WIDTH = 64
_FREE_FRACTION = 16  # a fold to 1/16 of the shorter side costs nothing beside the layer itself

_PRODUCT_NUMBERS = 1 << 24  # limits the memory for L G R', and does not affect the projection
BFLOAT16_PRODUCT_SIZE = 1 << 18  # a GPU computes an L G R' of at least this many numbers in bfloat16


class _Folds(NamedTuple):
    left: Fold
    right: Fold
    into_outputs: Fold


def fold_widths(shapes: Mapping[str, Sequence[int]], dim: int) -> dict[str, tuple[int, int]]:
    """Return the shape of the folded gradient L G R' for each parameter.

    A fold of width w adds variance of about share^2 / w to a cosine, where share is the parameter's part of the
    squared norm. To stay below the 1 / k of the last fold, w grows with k and with a guess at the share: an
    equal one, or more for a matrix as large as the embedding. The input side gets half the width, since the
    error of folding it is far smaller: it depends on how alike two rows' output gradients are, and they differ
    much more than their activations do.
    """
    sides = {name: _sides(shape) for name, shape in shapes.items()}
    sizes = [rows * columns for rows, columns in sides.values() if min(rows, columns) > _NARROW_SIDE]
    shares, total, scale = min(len(sizes), _MAX_SHARES), sum(sizes), _WIDTH_PER_OUTPUT * dim

    def round_width(side: int, width: int) -> int:
        width = -(-max(width, _MIN_WIDTH) // 16) * 16
        return side if 4 * width >= 3 * side else width

    widths = {}
    for name, (rows, columns) in sides.items():
        if min(rows, columns) <= _NARROW_SIDE:
            widths[name] = rows, columns
        else:
            width = max(scale // shares, math.isqrt(scale * scale * rows * columns // (total * shares)))
            width = max(width, min(rows, columns) // _FREE_FRACTION)
            widths[name] = round_width(rows, width), round_width(columns, width // 2)
    return widths


def _sides(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


class Sketch:
    """A fast random projection that preserves inner products in expectation, and stores no projection matrix.

    Args:
        shapes: The shape of each parameter, by name.
        dim: The number of outputs.
        seed: Selects the projection. Vectors are comparable only if all three arguments are the same.

    Example:
        >>> sketch = Sketch({"weight": (6, 4)}, dim=8, seed=0)
        >>> buffer = sketch.zeros(2, "cpu")
        >>> sketch.add_factors(buffer, "weight", torch.ones(2, 5, 6), torch.ones(2, 5, 4))
        >>> sketch.finish(buffer).shape
        torch.Size([2, 8])
    """

    KIND = "sketch"
    VERSION = 1
    rows_to_share = 1  # how many rows should be passed to `finish` together

    def __init__(self, shapes: Mapping[str, Sequence[int]], dim: int, seed: int) -> None:
        self.dim, self.buffer_width = dim, 2 * dim
        widths = fold_widths(shapes, dim)
        # A store records this hash, so that vectors made with different fold widths are never compared.
        self.layout = blake2b(repr(sorted(widths.items())).encode(), digest_size=8).hexdigest()
        self._folds = {}
        for name, (left, right) in widths.items():
            rows, columns = _sides(shapes[name])
            self._folds[name] = _Folds(
                Fold((seed, dim, name, "left"), rows, left, signed=True),
                Fold((seed, dim, name, "right"), columns, right, signed=True),
                # The two sides' signs already give every entry a sign, and any two entries independent ones.
                Fold((seed, dim, name, "outputs"), left * right, dim, signed=False),
            )
        self._mix_signs = random_signs(stream_key(seed, dim, "mix"), dim)

    def zeros(self, rows: int, device: torch.device | str) -> Tensor:
        """Return an empty buffer for this many rows, to pass to the `add_` methods and then to `finish`."""
        return torch.zeros(rows, self.buffer_width, dtype=torch.float32, device=device)

    def add_dense(self, buffer_BK: Tensor, name: str, gradient_BMN: Tensor) -> None:
        """Add the full gradient of the parameter `name`, for each row of the buffer."""
        left, right, into_outputs = self._folds[name]
        gradient_BMN = gradient_BMN.reshape(len(buffer_BK), left.size, right.size)
        into_outputs.add(buffer_BK, right(left(gradient_BMN, -2)).flatten(1))

    def add_factors(self, buffer_BK: Tensor, name: str, left_BTM: Tensor, right_BTN: Tensor) -> None:
        """Add a matrix's gradient, given as the sum over tokens t of outer(left[t], right[t]).

        For a linear layer, `left_BTM` is the gradient of its output, and `right_BTN` is its input.
        """
        left, right, into_outputs = self._folds[name]
        tokens = left_BTM.shape[1]
        # A side that is kept whole needs only its signs, which go on the factor or the product, whichever is smaller.
        left_signs_last = left.size == left.width and right.width < tokens
        right_signs_last = right.size == right.width and left.width < tokens
        # A GPU multiplies ten times as fast in bfloat16, which matters for a wide sketch. The factors were rounded
        # about as much already. It still sums in float32.
        is_half = left_BTM.is_cuda and left_BTM.element_size() == right_BTN.element_size() == 2
        dtype = torch.bfloat16 if is_half and into_outputs.size >= BFLOAT16_PRODUCT_SIZE else torch.float32
        left_BTM = (left_BTM if left_signs_last else left(left_BTM, dtype=dtype)).to(dtype)
        right_BTN = (right_BTN if right_signs_last else right(right_BTN, dtype=dtype)).to(dtype)
        step = max(1, _PRODUCT_NUMBERS * (8 if left_BTM.is_cuda else 1) // into_outputs.size)
        for start in range(0, len(buffer_BK), step):
            rows = slice(start, start + step)
            product = left_BTM[rows].mT @ right_BTN[rows]
            if left_signs_last:
                product *= left.signs_along(-2, product.device)
            if right_signs_last:
                product *= right.signs_along(-1, product.device)
            into_outputs.add(buffer_BK[rows], product.flatten(1))

    def add_routed(self, buffer_BK: Tensor, name: str, left_BTM: Tensor, right_BTN: Tensor, experts_BT: Tensor) -> None:
        """Add the gradient of a stack of matrices: token t adds outer(left[t], right[t]) to matrix experts[t]."""
        left, right, into_outputs = self._folds[name]
        step = max(1, _PRODUCT_NUMBERS // into_outputs.size)
        for start in range(0, len(buffer_BK), step):
            rows = slice(start, start + step)
            product = left.fold_parts(left_BTM[rows], experts_BT[rows]).mT @ right(right_BTN[rows])
            into_outputs.add(buffer_BK[rows], product.flatten(1))

    def add_lookup(self, buffer_BK: Tensor, name: str, ids_BT: Tensor, right_BTN: Tensor) -> None:
        """Add an embedding table's gradient: token t adds right[t] to row ids[t]."""
        left, right, into_outputs = self._folds[name]
        values = right(right_BTN).mul_(left.signs_along(-2, ids_BT.device)[ids_BT])
        entries = left.bucket(ids_BT)[..., None] * right.width + torch.arange(right.width, device=ids_BT.device)
        buffer_BK.scatter_add_(1, into_outputs.bucket(entries).flatten(1), values.flatten(1))

    def finish(self, buffer_BK: Tensor) -> Tensor:
        """Return the [rows, dim] projected vectors.

        Random signs and a Hartley transform even out very large coordinates, without changing any inner product.
        """
        self._mix_signs = self._mix_signs.to(buffer_BK.device)  # a copy to a GPU would wait for it every time
        spectrum = torch.fft.fft(wrapped(buffer_BK) * self._mix_signs, norm="ortho")
        return spectrum.real - spectrum.imag
