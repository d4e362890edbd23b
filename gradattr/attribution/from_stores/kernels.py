"""Multiplies a store's values, as they lie on disk, with a fixed set of targets.

For a few targets, converting the values to float32 would take many times longer than reading them. So the targets are
converted instead: each becomes a weighted sum of a few vectors in the store's own number format, which NumKong's SIMD
kernels multiply with the stored bytes. For many targets, the conversion is repaid by BLAS or by a GPU.
NumKong is imported only by the CPU kernels, so a GPU can search without it.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gradattr.attribution.from_stores.similarity import cpu_products
from gradattr.store.number_formats import Float16, LowBit, NumberFormat, rescale_rows, row_norms

# With more targets than this, it is faster to convert the rows to float32.
MAX_PACKED_TARGETS = 16
FULL_BITS = 24  # a target with this many bits is as precise as float32
_CACHED_BYTES = 1 << 21  # this much stays in the CPU's cache while it is read, checked and multiplied
_DECODED_BYTES, _GPU_DECODED_BYTES = 32_000_000, 256_000_000
_MAX_TERMS = 1 << 15  # a sum of this many products of bytes fits in int32, and stays accurate in float32


class Kernel(NamedTuple):
    """A function from stored values of [rows, width] to their float64 [rows, targets] products with the targets."""

    multiply: Callable[[np.ndarray], np.ndarray]
    chunk_rows: int  # how many rows to give it at a time
    errors: np.ndarray | None = None  # if the targets were rounded, the norm of each one's rounding error


def choose_kernel(number_format: NumberFormat, targets: np.ndarray, device: str | None) -> Kernel:
    """Return the fastest kernel that has the precision of float32. `device` is a torch device, if one is to be used."""
    if device:
        return torch_kernel(number_format, targets, device)
    if len(targets) <= MAX_PACKED_TARGETS and isinstance(number_format, LowBit):
        return integer_kernel(number_format, targets, FULL_BITS)
    if len(targets) <= MAX_PACKED_TARGETS and isinstance(number_format, Float16):
        return half_kernel(targets)
    return blas_kernel(number_format, targets)


def half_kernel(targets: np.ndarray) -> Kernel:
    """Write each target as a float16 vector plus, unless that is exact, a second one for the remainder."""
    high, scales = rescale_rows(targets, Float16.dtype)
    low = (targets / scales[:, None] - high).astype(Float16.dtype)
    terms = np.stack([high, low] if low.any() else [high], axis=1)
    return _packed_kernel(terms, "float16", scales[:, None], np.zeros(len(targets)))


def integer_kernel(number_format: LowBit, targets: np.ndarray, bits: int) -> Kernel:
    """Round each target to integers of `bits` bits, and split those into digits that are as wide as the store's codes.

    The rounding is stochastic, with a fixed seed, so that its errors are not correlated with any row.
    """
    middle, base = 2 ** (bits - 1), 2**number_format.bits
    steps = np.abs(targets).max(axis=1).astype(np.float64) / (middle - 1)
    exact = targets / np.where(steps > 0, steps, 1)[:, None]
    integers = np.floor(exact + np.random.default_rng(0).random(targets.shape[1])).clip(-middle, middle - 1)

    # Digits are unsigned, so `middle` is added to the integers. A last term, of all ones, subtracts it again.
    unsigned, shifts = (integers + middle).astype(np.uint32), range(0, bits, number_format.bits)
    terms = [number_format.pack((unsigned >> shift) & (base - 1), np) for shift in shifts]
    terms.append(number_format.pack(np.ones_like(unsigned), np))
    weights = np.outer(steps, [*(2**shift for shift in shifts), -middle])
    offsets = -(base - 1) / 2 * steps * integers.sum(axis=1)  # a code stands for itself minus (base - 1) / 2
    kernel = _packed_kernel(np.stack(terms, axis=1).astype(np.uint8), f"uint{number_format.bits}", weights, offsets)
    return kernel._replace(errors=steps * row_norms(integers - exact))


def _packed_kernel(terms: np.ndarray, dtype: str, weights: np.ndarray, offsets: np.ndarray) -> Kernel:
    """Multiply with [targets, terms, width] values of NumKong's `dtype`, and add up each target's weighted terms."""
    import numkong

    count, _, width = terms.shape
    column_ranges = [slice(start, start + _MAX_TERMS) for start in range(0, width, _MAX_TERMS)]
    matrix = terms.reshape(-1, width)
    packed = [numkong.dots_pack(matrix[:, columns].copy(), dtype=dtype) for columns in column_ranges]  # type: ignore

    def multiply(values: np.ndarray) -> np.ndarray:
        products = np.zeros((len(values), len(matrix)))
        for columns, part in zip(column_ranges, packed, strict=True):
            products += np.asarray(numkong.dots_packed(values[:, columns], part))
        return (products.reshape(len(values), count, -1) * weights).sum(axis=2) + offsets

    return Kernel(multiply, max(4, _CACHED_BYTES // matrix[0].nbytes))


def blas_kernel(number_format: NumberFormat, targets: np.ndarray) -> Kernel:
    """Convert the rows to float32, and multiply them with numpy."""
    count, dim = targets.shape
    # BLAS copies the targets in every call, so more targets need more rows to repay that.
    chunk_rows = max(1, _CACHED_BYTES // (4 * dim), min(count, _DECODED_BYTES // (4 * dim)))
    decode = _half_decoder(chunk_rows, dim) if isinstance(number_format, Float16) else number_format.decode
    return Kernel(lambda values: cpu_products(targets, decode(values, dim)).T, chunk_rows)


def _half_decoder(max_rows: int, dim: int) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return a faster `Float16.decode`. Each thread has one buffer, which its next call overwrites."""
    import numkong

    local = threading.local()

    def decode(values: np.ndarray, _: int) -> np.ndarray:
        if not hasattr(local, "buffer"):
            local.buffer = np.empty((max_rows, dim), np.float32)
        numkong.astype(values, "float32", out=local.buffer[: len(values)])
        return local.buffer[: len(values)]

    return decode


def torch_kernel(number_format: NumberFormat, targets: np.ndarray, device: str) -> Kernel:
    """Copy the stored bytes to a device, and decode and multiply them there. Without memory there, use the CPU."""
    import torch

    dim = targets.shape[1]

    @cache
    def targets_on_device() -> torch.Tensor:
        # Use float64, so that the caller's TF32 or autocast setting cannot lower the precision.
        return torch.tensor(targets, device=device).double()

    def multiply(values: np.ndarray) -> np.ndarray:
        try:
            rows = torch.tensor(values, device=device)
            if not isinstance(number_format, LowBit):
                return (rows.double() @ targets_on_device().T).cpu().numpy()
            largest = 2**number_format.bits - 1
            shifts = torch.arange(0, 8, number_format.bits, dtype=torch.uint8, device=device)
            codes = ((rows[:, :, None] >> shifts) & largest).flatten(1)[:, :dim]
            return (codes.double().sub_(largest / 2) @ targets_on_device().T).cpu().numpy()
        except torch.OutOfMemoryError:  # a model may be filling the GPU
            return cpu_products(number_format.decode(values, dim), targets)

    return Kernel(multiply, max(1, _GPU_DECODED_BYTES // (8 * dim)))
