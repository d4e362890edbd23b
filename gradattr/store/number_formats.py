"""The number formats in which a store can hold its vectors, one for each choice of --store-dtype.

A row is stored as values and a scale, so that neither tiny nor huge rows lose precision. To add a format, subclass
`NumberFormat`, list it in `NUMBER_FORMATS`, and add its name to the choices of --store-dtype. Quantization runs on the
device that holds the gradients, so an argument named `xp` is the array library to use: numpy or torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradattr.errors import GradattrError

# A float32 sum stays accurate over this many terms. Longer rows are summed in pieces, which are added in float64.
MAX_FLOAT32_TERMS = 1 << 16
# A row is scaled so that its largest value is just under 2^15, which uses the whole range of float16.
_TOP_EXPONENT = 15
# For norms in this range, float32 products with a unit vector neither overflow nor lose digits.
_SAFE_NORMS = (1e-12, 1e12)
# How many numbers are quantized at a time. They should fit in a CPU's cache, whereas a GPU prefers few kernel launches.
_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 24


class RowBlock(NamedTuple):
    """Rows read from a store. Row i is `values[i] * scales[i]`, and its norm is `norms[i]`.

    For quantized rows, `norms` are the norms from before quantization.
    """

    values: np.ndarray  # float32 [n, k]
    scales: np.ndarray  # float64 [n]
    norms: np.ndarray  # float64 [n]

    def plain(self) -> np.ndarray:
        """Return the rows as one float32 array, with the scales multiplied in."""
        if (self.scales == 1).all():
            return self.values
        return np.multiply(self.values, self.scales[:, None], out=np.empty_like(self.values), casting="same_kind")


class Quantized(NamedTuple):
    """Rows that a `LowBit` format has quantized."""

    codes: np.ndarray  # uint8 [n, bytes]; in a byte, the earlier number has the lower bits
    scales: np.ndarray
    norms: np.ndarray  # from before quantization
    roundings: np.ndarray  # the norm of each row's quantization error, divided by the row's norm


Vectors = np.ndarray | Quantized  # what a writer takes: float32 [n, dim], or rows already quantized
Columns = dict[str, np.ndarray]  # one float64 for each row, by name


class NumberFormat(ABC):
    """Encodes and decodes the rows of a shard. The default methods suit floating-point formats."""

    name: str
    dtype: np.dtype  # of the stored values
    columns: tuple[str, ...] = ("scale", "norm")  # the columns that `encode` returns
    # Extra columns in the record of a float32 export, each with the name of the shard column that it copies.
    record_columns: Mapping[str, str] = {}

    @abstractmethod
    def encode(self, vectors: Any) -> tuple[np.ndarray, Columns]:
        """Return the values to store and their columns. The result shares no memory with `vectors`."""

    def decode(self, values: np.ndarray, dim: int) -> np.ndarray:
        """Return float32 [n, dim]. Multiplying it by the scales gives the rows."""
        return values.astype(np.float32, copy=False)

    def width(self, dim: int) -> int:
        """Return the number of stored values in a row."""
        return dim

    def row_bytes(self, dim: int) -> int:
        return self.width(dim) * self.dtype.itemsize

    def on_device(self, rows: Any, xp: ModuleType) -> Sequence[Any]:
        """Return the arrays to copy to the CPU for these float32 rows, without synchronizing their device."""
        return [rows]

    def downloaded(self, arrays: Sequence[np.ndarray]) -> Vectors:
        """Turn CPU copies of the arrays from `on_device` into what `Writer.add` takes."""
        return arrays[0]

    def transfer_bytes(self, dim: int) -> int:
        """Return the number of bytes that are copied to the CPU for each row."""
        return 4 * dim

    def zero_rows(self, vectors: Any, mask: np.ndarray, dim: int) -> Vectors:
        """Return a copy in which the rows in the mask are zero."""
        return np.where(mask[:, None], np.float32(0), vectors)

    def from_export(self, block: RowBlock, columns: Columns) -> Vectors:
        """Turn exported rows and their `record_columns` into vectors that encode to the original shard."""
        return block.plain()


class Float32(NumberFormat):
    name, dtype = "float32", np.dtype("<f4")

    def encode(self, vectors: np.ndarray) -> tuple[np.ndarray, Columns]:
        values = np.array(vectors, self.dtype, order="C")
        return values, {"scale": np.ones(len(values)), "norm": row_norms(values)}


class Float16(NumberFormat):
    """Half precision. The scales are powers of two, so they add no rounding error."""

    name, dtype = "float16", np.dtype("<f2")

    def encode(self, vectors: np.ndarray) -> tuple[np.ndarray, Columns]:
        values, scales = rescale_rows(vectors, self.dtype)
        # Rounding up must not carry a row past the largest float32.
        at_limit = scales * 2.0**_TOP_EXPONENT > float(np.finfo(np.float32).max)
        below_top = np.nextafter(np.float16(2**_TOP_EXPONENT), np.float16(0))
        values[at_limit] = values[at_limit].clip(-below_top, below_top)
        return values, {"scale": scales, "norm": row_norms(values) * scales}


class LowBit(NumberFormat):
    """Integer codes of a few bits, for rows whose numbers a projection has made close to Gaussian.

    A code `c` of `b` bits stands for the level `c - (2^b - 1) / 2`. A row `x` with levels `v` gets the scale
    `|x|^2 / <v, x>`, which makes the quantization error orthogonal to `x`. So inner products are not biased towards
    zero, and the product with `x` itself is exact.
    """

    dtype = np.dtype(np.uint8)
    columns = ("rounding", "scale", "norm")
    record_columns = {"rounding": "rounding", "step": "scale"}
    bits: int
    clip_rms = np.inf  # numbers beyond this many times the row's root mean square are clipped

    def encode(self, vectors: Vectors) -> tuple[np.ndarray, Columns]:
        quantized = vectors if isinstance(vectors, Quantized) else self.on_device(vectors, np)
        codes, scales, norms, roundings = map(np.array, quantized)
        return codes, {"rounding": roundings, "scale": scales, "norm": norms}

    def decode(self, values: np.ndarray, dim: int) -> np.ndarray:
        return np.subtract(self._unpack(values)[:, :dim], (2**self.bits - 1) / 2, dtype=np.float32)

    def width(self, dim: int) -> int:
        return -(-dim * self.bits // 8)

    def on_device(self, rows: Any, xp: ModuleType) -> Quantized:
        """Quantize rows. A row of zeros gets the scale 0, and a row that is not finite gets such a norm."""
        (count, dim), device = rows.shape, rows.device
        codes = xp.empty((count, self.width(dim)), dtype=xp.uint8, device=device)
        sums = xp.empty((3, count), dtype=xp.float64, device=device)
        step = max(1, (_CPU_CHUNK if str(device) == "cpu" else _GPU_CHUNK) // dim)
        for start in range(0, count, step):
            chunk = slice(start, start + step)
            rows64 = xp.asarray(rows[chunk], dtype=xp.float64, device=device, copy=True)  # squares cannot overflow
            sums[0, chunk] = _row_products(rows64, rows64, xp)
            unpacked, sums[1, chunk], sums[2, chunk] = self._quantize(rows[chunk], rows64, sums[0, chunk], xp)
            codes[chunk] = self.pack(unpacked, xp)
        squares, products, level_squares = sums
        products = xp.where(squares > 0, products, 1.0)
        scales = squares / products
        # The error is orthogonal to the row, so its squared norm is the quantized row's minus the original's.
        relative_errors = xp.sqrt((scales * level_squares / products - 1).clip(0, None))
        return Quantized(codes, scales, xp.sqrt(squares), relative_errors)

    def downloaded(self, arrays: Sequence[np.ndarray]) -> Quantized:
        return Quantized(*arrays)

    def transfer_bytes(self, dim: int) -> int:
        return self.row_bytes(dim)

    def zero_rows(self, vectors: Vectors, mask: np.ndarray, dim: int) -> Vectors:
        if not isinstance(vectors, Quantized):
            return super().zero_rows(vectors, mask, dim)
        copy = Quantized(*map(np.array, vectors))
        for column, zero in zip(copy, self.on_device(np.zeros((1, dim), np.float32), np), strict=True):
            column[mask] = zero
        return copy

    def from_export(self, block: RowBlock, columns: Columns) -> Quantized:
        # Quantizing the rows a second time would give different codes, so divide by the original scales.
        rows, steps, half = block.plain(), columns["step"], 2 ** (self.bits - 1)
        levels = np.divide(rows, steps[:, None], out=np.zeros(rows.shape), where=steps[:, None] > 0)
        codes = self.pack((np.floor(levels) + half).clip(0, 2 * half - 1), np).astype(np.uint8)
        return Quantized(codes, steps, block.norms, columns["rounding"])

    def _quantize(self, rows: Any, rows64: Any, squares: Any, xp: ModuleType) -> tuple[Any, Any, Any]:
        """Return the codes, and <v, x> and |v|^2 for each row. `rows64` is a float64 copy that may be overwritten."""
        dim, half = rows.shape[1], 2 ** (self.bits - 1)
        squares_or_one = xp.where(squares > 0, squares, 1.0)
        limit = xp.minimum(xp.amax(abs(rows), 1), self.clip_rms * xp.sqrt(squares_or_one / dim))
        levels = rows64 / xp.where(limit > 0, limit / half, 1.0)[:, None]
        xp.clip(xp.floor(levels, out=levels), -half, half - 1, out=levels)
        levels += 0.5
        products, level_squares = _row_products(levels, rows64, xp), _row_products(levels, levels, xp)
        levels += half - 0.5
        return levels, products, level_squares

    def pack(self, codes: Any, xp: ModuleType) -> Any:
        """Pack codes into bytes. Those that share a byte are viewed as one word, and shifted into its first byte."""
        (count, dim), per_byte = codes.shape, 8 // self.bits
        padded = xp.zeros((count, self.width(dim) * per_byte), dtype=xp.uint8, device=codes.device)
        padded[:, :dim] = codes
        words = padded.view({1: xp.uint8, 2: xp.int16, 4: xp.int32, 8: xp.int64}[per_byte])
        gathered = 1
        while gathered < per_byte:
            words |= words >> (gathered * (8 - self.bits))
            gathered *= 2
        return words & 0xFF

    @abstractmethod
    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        """Return one byte for each code."""


class Int8(LowBit):
    name, bits = "int8", 8

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        return codes


class Int4(LowBit):
    name, bits = "int4", 4
    clip_rms = 2.68  # minimizes the squared error for Gaussian numbers

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        pairs = codes.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)


class Int1(LowBit):
    """Keeps only the signs."""

    name, bits = "int1", 1

    def _quantize(self, rows: Any, rows64: Any, squares: Any, xp: ModuleType) -> tuple[Any, Any, Any]:
        return rows >= 0, xp.abs(rows64, out=rows64).sum(1) / 2, xp.full_like(squares, rows.shape[1] / 4)

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        return np.unpackbits(codes, axis=1, bitorder="little")


NUMBER_FORMATS: dict[str, NumberFormat] = {kind.name: kind() for kind in (Float16, Float32, Int8, Int4, Int1)}


def _row_products(left: Any, right: Any, xp: ModuleType) -> Any:
    """Return each row's inner product. numpy's vecdot wakes BLAS threads, which is very slow on a busy machine."""
    return xp.einsum("ij,ij->i", left, right)


def finite_rows(vectors: Vectors) -> np.ndarray:
    if isinstance(vectors, Quantized):
        return np.isfinite(vectors.norms)
    return np.asarray(np.isfinite(vectors).all(axis=1))


def slice_vectors(vectors: Vectors, rows: slice) -> Vectors:
    return Quantized(*(column[rows] for column in vectors)) if isinstance(vectors, Quantized) else vectors[rows]


def check_storable(number_format: str, projector: str) -> None:
    """Refuse to quantize unprojected gradients, whose few huge values would leave no precision for the rest."""
    if isinstance(NUMBER_FORMATS[number_format], LowBit) and projector == "none":
        raise GradattrError(
            f"--store-dtype {number_format} needs the evenly spread numbers that a projection gives, and "
            "--projector none leaves a few huge ones. Use --store-dtype float16, or --projector sketch."
        )


def rescale_rows(rows: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Convert rows to `dtype`, each divided by a power of two to fit its range. Returns the values and scales."""
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    exponents = np.maximum(np.frexp(largest)[1] - _TOP_EXPONENT, -1074)
    values = np.ldexp(rows, -exponents[:, None], out=np.empty(rows.shape, dtype), casting="same_kind")
    return values, np.ldexp(1.0, exponents)


def row_norms(values: np.ndarray) -> np.ndarray:
    """Return the rows' norms, computed in float64 because squares can overflow float32."""
    squares = np.zeros(len(values))
    for start in range(0, values.shape[1], MAX_FLOAT32_TERMS):
        piece = values[:, start : start + MAX_FLOAT32_TERMS]
        squares += np.einsum("nk,nk->n", piece, piece, dtype=np.float64)
    return np.sqrt(squares)


def rescale_extreme_rows(block: RowBlock) -> RowBlock:
    """Rescale any row whose values are too large or too small for float32 arithmetic."""
    sizes = np.divide(block.norms, block.scales, out=np.zeros(len(block.norms)), where=block.norms > 0)
    extreme = (sizes > 0) & ((sizes < _SAFE_NORMS[0]) | (sizes > _SAFE_NORMS[1]))
    if not extreme.any():
        return block
    values, scales = block.values.copy(), block.scales.copy()
    values[extreme], factors = rescale_rows(values[extreme], values.dtype)
    scales[extreme] *= factors
    return RowBlock(values, scales, block.norms)
