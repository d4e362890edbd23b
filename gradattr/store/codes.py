"""Rows as codes of 8, 4 or 1 bits a number, for rows that a projection has made close to Gaussian.

A code `c` of `b` bits stands for the level `c - (2^b - 1) / 2`. A row `x` with levels `v` gets the scale
`|x|^2 / <v, x>`, which puts its whole rounding error at a right angle to `x`. So no product shrinks, and that with
`x` itself is exact.
"""

from typing import NamedTuple

import numpy as np

BITS = {"int8": 8, "int4": 4, "int1": 1}
# How many root mean squares the levels span on each side, if the row reaches that far. For 4 bits, this gives Gaussian
# numbers the least squared error. With 8 there are levels to spare, and 1 keeps only the sign.
_REACH = {8: np.inf, 4: 2.68, 1: np.inf}


class Coded(NamedTuple):
    codes: np.ndarray  # uint8 [n, bytes]; in a byte, the earlier number has the lower bits
    scales: np.ndarray
    norms: np.ndarray  # of the rows as they were given
    roundings: np.ndarray  # the length of each row's error, over its norm


def packed_bytes(dim: int, bits: int) -> int:
    return -(-dim * bits // 8)


def quantise(rows: np.ndarray, bits: int) -> Coded:
    """Takes finite float32 rows. A row of zeros gets the scale 0."""
    (count, dim), half = rows.shape, 2 ** (bits - 1)
    coded = Coded(np.zeros((count, packed_bytes(dim, bits)), np.uint8), *np.zeros((3, count)))
    for at in range(count):
        row = rows[at].astype(np.float64)  # which holds the square of any float32
        square = row @ row
        step = min(np.abs(row).max(), _REACH[bits] * np.sqrt(square / dim)) / half if square else 1.0
        levels = np.floor(row / step).clip(-half, half - 1) + 0.5
        coded.codes[at] = _packed((levels + (half - 0.5)).astype(np.uint8), bits)
        if square:
            coded.scales[at], coded.norms[at] = square / (levels @ row), np.sqrt(square)
            coded.roundings[at] = np.linalg.norm(coded.scales[at] * levels - row) / coded.norms[at]
    return coded


def codes_of(rows: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    """The codes that these scales turned into these rows. Quantising them again would give others."""
    levels = np.divide(rows, scales[:, None], out=np.zeros(rows.shape), where=scales[:, None] > 0)
    half = 2 ** (bits - 1)
    return np.stack([_packed(row, bits) for row in (np.floor(levels) + half).clip(0, 2 * half - 1).astype(np.uint8)])


def levels_of(codes: np.ndarray, bits: int, dim: int) -> np.ndarray:
    """float32 [n, dim]"""
    if bits == 1:
        codes = np.unpackbits(codes, axis=1, bitorder="little")
    elif bits == 4:
        wide = codes.astype("<u2")
        wide |= wide << 4
        wide &= 0x0F0F
        codes = wide.view(np.uint8)
    return np.subtract(codes[:, :dim], (2**bits - 1) / 2, dtype=np.float32)


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits == 1:
        return np.packbits(codes, bitorder="little")
    if bits == 4:
        packed = codes[::2].copy()
        packed[: len(codes) // 2] |= codes[1::2] << 4
        return packed
    return codes
