"""Number formats: a row is stored as values times a scale, so that neither tiny nor huge rows are lost."""

from typing import NamedTuple

import numpy as np

from gradattr.store.codes import BITS, packed_bytes

NUMBER_FORMATS: dict[str, np.dtype] = {
    "float16": np.dtype("<f2"),
    "float32": np.dtype("<f4"),
    **dict.fromkeys(BITS, np.dtype(np.uint8)),
}
# Sums in float32 stay accurate over this many terms; longer rows are summed in stretches, in float64.
STRETCH = 1 << 16
# A row's largest value goes just under 2^15, which leaves half precision its whole range below.
_TOP_EXPONENT = 15
# Within these norms, float32 products with a unit vector neither overflow nor lose digits.
_SAFE_NORMS = (1e-12, 1e12)


class Block(NamedTuple):
    """Consecutive rows. Row i is `values[i] * scales[i]`, and has length `norms[i]`.

    Rows from codes are longer by their rounding error: `norms` are the lengths that they had before.
    """

    values: np.ndarray  # float32 [n, k]
    scales: np.ndarray  # float64 [n]
    norms: np.ndarray  # float64 [n]

    def plain(self) -> np.ndarray:
        if (self.scales == 1).all():
            return self.values
        return np.multiply(self.values, self.scales[:, None], out=np.empty_like(self.values), casting="same_kind")


def stored_width(number_format: str, dim: int) -> int:
    """How many items of the format's type a row takes."""
    return packed_bytes(dim, BITS[number_format]) if number_format in BITS else dim


def encode(rows: np.ndarray, number_format: str) -> tuple[np.ndarray, np.ndarray]:
    """New values in a float format, and their scales. Scales are powers of two, and so add no rounding."""
    if number_format == "float32":
        return np.array(rows, "<f4", order="C"), np.ones(len(rows))
    values, scales = rescaled(rows, NUMBER_FORMATS[number_format])
    # Rounding up must not carry a row past the largest float32.
    at_limit = scales * 2.0**_TOP_EXPONENT > float(np.finfo(np.float32).max)
    below_top = np.nextafter(np.float16(2**_TOP_EXPONENT), np.float16(0))
    values[at_limit] = values[at_limit].clip(-below_top, below_top)
    return values, scales


def rescaled(rows: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    exponents = np.maximum(np.frexp(largest)[1] - _TOP_EXPONENT, -1074)
    values = np.ldexp(rows, -exponents[:, None], out=np.empty(rows.shape, dtype), casting="same_kind")
    return values, np.ldexp(1.0, exponents)


def row_norms(values: np.ndarray) -> np.ndarray:
    """Lengths as float64, for values of float32 or less, whose squares float32 itself cannot always hold."""
    squares = np.zeros(len(values))
    for start in range(0, values.shape[1], STRETCH):
        stretch = values[:, start : start + STRETCH]
        squares += np.einsum("nk,nk->n", stretch, stretch, dtype=np.float64)
    return np.sqrt(squares)


def safe_for_products(block: Block) -> Block:
    """The same rows, with values of a size that float32 arithmetic handles."""
    sizes = np.divide(block.norms, block.scales, out=np.zeros(len(block.norms)), where=block.norms > 0)
    extreme = (sizes > 0) & ((sizes < _SAFE_NORMS[0]) | (sizes > _SAFE_NORMS[1]))
    if not extreme.any():
        return block
    values, scales = block.values.copy(), block.scales.copy()
    values[extreme], factors = rescaled(values[extreme], values.dtype)
    scales[extreme] *= factors
    return Block(values, scales, block.norms)
