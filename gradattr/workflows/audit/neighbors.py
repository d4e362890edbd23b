"""Each row's nearest rows in a store, by the size of their cosine, in memory that does not grow with the vectors."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from gradattr.attribution.metrics import as_float64, choose_products, cosine
from gradattr.store import Store
from gradattr.store.formats import safe_for_products
from gradattr.store.reader import read_block, read_rows
from gradattr.store.shard import spans

# More candidates than fit in this take more passes over the store.
HELD_BYTES = 128_000_000


class Neighbours(NamedTuple):
    """Both are [rows, count], nearest first. A place that no row fills has the row -1 and the cosine 0."""

    rows: np.ndarray
    cosines: np.ndarray


def nearest_rows(store: Store, dim: int, candidates: np.ndarray, families: np.ndarray, count: int) -> Neighbours:
    """The sign is ignored, since a like row with another label points the opposite way.

    Rows with one number in `families` are not each other's neighbours.
    """
    total, step = len(store), max(1, HELD_BYTES // (4 * dim))
    found = Neighbours(np.full((total, count), -1, np.int32), np.zeros((total, count), np.float32))
    multiply = choose_products(total * len(candidates) * dim)
    with tqdm(
        total=total * len(candidates),
        desc="comparing",
        unit="pair",
        unit_scale=True,
        delay=2,
        leave=False,
        disable=None,
    ) as progress:
        for first in range(0, len(candidates), step):
            others = candidates[first : first + step]
            held = safe_for_products(read_rows(store, dim, others))
            for start, stop in spans(total, max(dim, 4 * len(others))):
                cosines = cosine(safe_for_products(read_block(store, dim, start, stop)), held, multiply)
                cosines[families[start:stop, None] == families[others]] = 0
                _keep_nearest(found, slice(start, stop), others, cosines)
                progress.update(cosines.size)
            del held  # before the next are read
    found.rows[found.cosines == 0] = -1
    return found


def paired_cosines(store: Store, dim: int, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    found = np.empty(len(rows))
    for start, stop in spans(len(rows), 4 * dim):
        left, right = (as_float64(read_rows(store, dim, own[start:stop]), unit=True) for own in (rows, others))
        found[start:stop] = (left * right).sum(axis=1).clip(-1, 1)
    return found


def _keep_nearest(found: Neighbours, span: slice, others: np.ndarray, new: np.ndarray) -> None:
    rows = np.hstack([found.rows[span], np.broadcast_to(others.astype(np.int32), new.shape)])
    cosines, count = np.hstack([found.cosines[span], new.astype(np.float32)]), found.rows.shape[1]
    best = np.argpartition(-np.abs(cosines), count - 1, axis=1)[:, :count]
    best = np.take_along_axis(best, np.argsort(-np.abs(np.take_along_axis(cosines, best, 1)), axis=1), 1)
    found.rows[span], found.cosines[span] = np.take_along_axis(rows, best, 1), np.take_along_axis(cosines, best, 1)
