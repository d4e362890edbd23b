"""Blocks of rows multiplied into float64 scores, on a GPU when the work repays importing torch."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gradattr.store import Store
from gradattr.store.formats import STRETCH, RowBlock, safe_for_products
from gradattr.store.reader import read_block
from gradattr.store.shard import spans
from gradattr.utils.console import note

# From [m, k] and [n, k] to their inner products, as float64 [m, n].
Multiply = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A few cores do this many multiplications in about the time that torch takes to start on a GPU.
GPU_WORK = 3e11
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def choose_products(multiplications: float) -> Multiply:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if multiplications < GPU_WORK or hidden or not any(map(os.path.exists, GPU_DRIVERS)):
        return cpu_products
    import torch

    if not torch.cuda.is_available():
        return cpu_products
    note('Scoring on the GPU. CUDA_VISIBLE_DEVICES="" keeps it on the CPU.')
    return partial(torch_products, device="cuda")


def cpu_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    stretches = (slice(start, start + STRETCH) for start in range(0, left.shape[1], STRETCH))
    parts = (left[:, stretch] @ right[:, stretch].T for stretch in stretches)
    total = next(parts).astype(np.float64, copy=False)
    for part in parts:
        total += part
    return total


def torch_products(left: np.ndarray, right: np.ndarray, device: str) -> np.ndarray:
    import torch

    try:
        # In float64, which a caller's TF32 or autocast setting cannot coarsen.
        on_left, on_right = (torch.tensor(np.ascontiguousarray(side), device=device).double() for side in (left, right))
        return (on_left @ on_right.T).cpu().numpy()
    except torch.OutOfMemoryError:  # a model may be filling the GPU
        return cpu_products(left, right)


def cosine(train: RowBlock, targets: RowBlock, multiply: Multiply) -> np.ndarray:
    """[train, targets]. Here and in `dot`, both blocks must have been through `safe_for_products`."""
    products = multiply(train.values, targets.values)
    products *= inverse_sizes(train)[:, None]
    products *= inverse_sizes(targets)
    return products.clip(-1, 1, out=products)


def dot(train: RowBlock, targets: RowBlock, multiply: Multiply) -> np.ndarray:
    products = multiply(train.values, targets.values)
    products *= train.scales[:, None]
    products *= targets.scales
    return products


def inverse_sizes(block: RowBlock) -> np.ndarray:
    """What turns the values, as opposed to the scaled rows, into unit vectors. Zero rows stay zero."""
    return np.divide(block.scales, block.norms, out=np.zeros(len(block.norms)), where=block.norms > 0)


def as_float64(block: RowBlock, unit: bool = False) -> np.ndarray:
    return block.values * (inverse_sizes(block) if unit else block.scales)[:, None]


class TargetSet:
    """One TARGET's rows at one checkpoint, which every block of training rows must meet."""

    def __init__(self, store: Store, dim: int, in_memory: bool) -> None:
        self.store, self._dim = store, dim
        self._kept = list(self._read()) if in_memory else None
        self.norms = np.concatenate([block.norms for block in self.blocks()])

    def blocks(self) -> Iterator[RowBlock]:
        return iter(self._kept) if self._kept else self._read()

    def _read(self) -> Iterator[RowBlock]:
        for start, stop in spans(len(self.store), self._dim):
            yield safe_for_products(read_block(self.store, self._dim, start, stop))
