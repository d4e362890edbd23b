"""Cosine and dot products between blocks of stored gradients, and the matrix multiplication behind them.

A stored block (`RowBlock`) holds each row as `values` times a scale, along with the row's norm. Products are float64,
and run on a GPU when there is enough work to repay importing torch.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gradattr.store.number_formats import MAX_FLOAT32_TERMS, RowBlock, rescale_extreme_rows
from gradattr.store.reader import Store, read_block
from gradattr.store.shard import spans
from gradattr.utils.console import note

# Takes matrices of [m, k] and [n, k], and returns the inner products of their rows as float64 [m, n].
Multiply = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A few cores do this many multiplications in about the time that torch takes to start on a GPU.
GPU_WORK = 3e11
STARTED_GPU_WORK = 1e10  # enough if this process already uses the GPU, as a session does
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def choose_device(multiplications: float) -> str | None:
    """Return the GPU if there is one and this many multiplications repay using it, and otherwise None."""
    is_started = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if multiplications < (STARTED_GPU_WORK if is_started else GPU_WORK):
        return None
    if hidden or not any(map(os.path.exists, GPU_DRIVERS)):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    if not is_started:
        note('Scoring on the GPU. CUDA_VISIBLE_DEVICES="" keeps it on the CPU.')
    # With its index, because other threads do not share this one's current device.
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cuda"


def choose_products(multiplications: float) -> Multiply:
    """Return the CPU or the GPU version of the matrix product, for a job of this many multiplications."""
    device = choose_device(multiplications)
    return partial(torch_products, device=device) if device else cpu_products


def cpu_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply with numpy, a range of columns at a time, so that float32 rounding errors do not build up."""
    column_ranges = (slice(start, start + MAX_FLOAT32_TERMS) for start in range(0, left.shape[1], MAX_FLOAT32_TERMS))
    parts = (left[:, columns] @ right[:, columns].T for columns in column_ranges)
    total = next(parts).astype(np.float64, copy=False)
    for part in parts:
        total += part
    return total


def torch_products(left: np.ndarray, right: np.ndarray, device: str) -> np.ndarray:
    """Multiply with torch on `device`, or on the CPU if the device runs out of memory."""
    import torch

    try:
        # Use float64, so that the caller's TF32 or autocast setting cannot lower the precision.
        on_left, on_right = (
            torch.tensor(np.ascontiguousarray(matrix), device=device).double() for matrix in (left, right)
        )
        return (on_left @ on_right.T).cpu().numpy()
    except torch.OutOfMemoryError:  # a model may be filling the GPU
        return cpu_products(left, right)


def scale_products(products: np.ndarray, train: RowBlock, targets: RowBlock, normalize: bool) -> np.ndarray:
    """Turn the [train, targets] products of two blocks' `values` into dot products or cosines, in place."""
    products *= row_scales(train, normalize)[:, None]
    products *= row_scales(targets, normalize)
    return products.clip(-1, 1, out=products) if normalize else products


def row_scales(block: RowBlock, unit: bool) -> np.ndarray:
    """Return the factors that turn a block's `values` into its rows or, with `unit`, into unit vectors or zeros."""
    if not unit:
        return block.scales
    return np.divide(block.scales, block.norms, out=np.zeros(len(block.norms)), where=block.norms > 0)


def as_float64(block: RowBlock, unit: bool = False) -> np.ndarray:
    """Return a block's rows as a float64 matrix, normalized to length 1 if `unit` is set."""
    return block.values * row_scales(block, unit)[:, None]


class TargetGradients:
    """The gradients of one target set at one checkpoint.

    Every block of training rows is multiplied with all of them. Unless `in_memory` is set, they are read again each
    time.
    """

    def __init__(self, store: Store, dim: int, in_memory: bool) -> None:
        self.store, self._dim = store, dim
        self._cached_blocks = list(self._read()) if in_memory else None
        self.norms = np.concatenate([block.norms for block in self.blocks()])

    def blocks(self) -> Iterator[RowBlock]:
        return iter(self._cached_blocks) if self._cached_blocks else self._read()

    def _read(self) -> Iterator[RowBlock]:
        for start, stop in spans(len(self.store), self._dim):
            yield rescale_extreme_rows(read_block(self.store, self._dim, start, stop))


def target_blocks(target_sets: Sequence[TargetGradients]) -> Iterator[RowBlock]:
    """Yield the blocks of all these sets, in the order of the columns of scores."""
    for targets in target_sets:
        yield from targets.blocks()
