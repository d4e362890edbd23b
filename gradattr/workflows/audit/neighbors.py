"""Finds each row's nearest neighbors in a store, for `gradattr audit`, reading the vectors a block at a time."""

from typing import NamedTuple

import numpy as np

from gradattr.attribution.from_stores.similarity import choose_products, row_scales
from gradattr.store.number_formats import RowBlock, rescale_extreme_rows
from gradattr.store.reader import Store, read_block, read_rows
from gradattr.store.shard import spans
from gradattr.utils.console import Progress, progress

# The memory for candidates' vectors. If they need more, the store is read in several passes.
HELD_BYTES = 128_000_000


class Neighbors(NamedTuple):
    """Two [rows, count] arrays, nearest first. Missing neighbors have the row number -1 and the cosine 0."""

    rows: np.ndarray
    cosines: np.ndarray


def nearest_rows(store: Store, dim: int, candidates: np.ndarray, original_of: np.ndarray, count: int) -> Neighbors:
    """Return, for every row, the `count` rows among `candidates` with the largest absolute cosine.

    The sign is ignored because a similar row with a different label has an opposite gradient. Rows with the same
    number in `original_of` are copies or chunks of one document, and do not count as each other's neighbors.
    """
    total, step = len(store), max(1, HELD_BYTES // (4 * dim))
    nearest = Neighbors(np.full((total, count), -1, np.int32), np.zeros((total, count), np.float32))
    multiply = choose_products(total * len(candidates) * dim)
    bar: Progress[None]
    with progress("Comparing", total=total * len(candidates), unit="pairs") as bar:
        for first in range(0, len(candidates), step):
            others = candidates[first : first + step]
            vectors = _unit_vectors(read_rows(store, dim, others))
            for start, stop in spans(total, max(dim, 4 * len(others))):
                cosines = multiply(_unit_vectors(read_block(store, dim, start, stop)), vectors)
                cosines[original_of[start:stop, None] == original_of[others]] = 0
                _keep_nearest(nearest, slice(start, stop), others, cosines)
                bar.update(cosines.size)
            del vectors  # free them before the next candidates are read
    nearest.rows[nearest.cosines == 0] = -1
    return nearest


def paired_cosines(store: Store, dim: int, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the cosine between `rows[i]` and `others[i]` for each i."""
    cosines = np.empty(len(rows))
    for start, stop in spans(len(rows), 4 * dim):
        left = _unit_vectors(read_rows(store, dim, rows[start:stop]))
        right = _unit_vectors(read_rows(store, dim, others[start:stop]))
        cosines[start:stop] = (left * right).sum(axis=1, dtype=np.float64).clip(-1, 1)
    return cosines


def _unit_vectors(block: RowBlock) -> np.ndarray:
    """Return the rows in float32, with length 1. Scaling the rows is far less work than scaling all their products."""
    block = rescale_extreme_rows(block)
    return block.values * row_scales(block, unit=True).astype(np.float32)[:, None]


def _keep_nearest(nearest: Neighbors, span: slice, others: np.ndarray, new_cosines: np.ndarray) -> None:
    """Merge the cosines with the candidates `others` into the neighbors found so far for the rows in `span`."""
    count = nearest.rows.shape[1]
    new_count = min(count, len(others))
    best_new = np.argpartition(np.abs(new_cosines, dtype=np.float32), -new_count, axis=1)[:, -new_count:]
    rows = np.hstack([nearest.rows[span], others[best_new]])
    cosines = np.hstack([nearest.cosines[span], np.take_along_axis(new_cosines, best_new, 1).clip(-1, 1)])
    best = np.argsort(-np.abs(cosines), axis=1, kind="stable")[:, :count]
    nearest.rows[span], nearest.cosines[span] = np.take_along_axis(rows, best, 1), np.take_along_axis(cosines, best, 1)
