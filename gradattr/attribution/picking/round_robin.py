"""The order in which `select` and `evaluate` pick rows: round-robin over the columns of scores, or at random."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gradattr.attribution.picking.near_duplicates import DuplicateFilter
from gradattr.attribution.score_source import ScoreBlock
from gradattr.attribution.top_rows import TopRows
from gradattr.errors import GradattrError

# All queues together hold QUEUED_ROWS rows, unless `_QUEUED_SHARE` of the training rows in each queue is more. They
# then take less memory than the scores, and even columns that all prefer the same rows need only a few passes.
QUEUED_ROWS = 2_000_000
_QUEUED_SHARE = 1 / 8
_SEARCH_STEP = 256

Blocks = Callable[[], Iterator[np.ndarray]]  # yields [rows, columns] scores in blocks, and may be called again


class Pick(NamedTuple):
    row: int
    column: int  # the column that picked the row
    score: np.floating


def pick_round_robin(
    values: Blocks, columns: int, usable: np.ndarray, expected: int, sign: int, distinct: DuplicateFilter | None
) -> Iterator[Pick]:
    """Yield rows round-robin: each column in turn picks its best row that has not been picked yet.

    One pass over the scores fills a queue for each column. The pass is repeated whenever a queue runs out.

    Args:
        usable: For each row, whether it may be picked.
        expected: About how many rows the caller will take, which sets the first length of the queues.
        sign: 1 to pick the highest scores, or -1 for the lowest.
        distinct: If given, near-duplicates of rows that were already picked are skipped.
    """
    available, remaining = usable.copy(), np.count_nonzero(usable)
    max_length = max(QUEUED_ROWS // columns, int(len(usable) * _QUEUED_SHARE), 1)
    length, column = min(expected, max_length), 0
    while remaining:
        queues = _Queues(values, columns, available, length, sign)
        while pick := queues.best_available(column):
            available[pick.row] = False
            remaining -= 1
            if distinct is None or distinct.take(pick.row):
                yield pick
                column = (column + 1) % columns
        del queues  # free their memory before the next ones are built
        length = min(max(8 * length, _SEARCH_STEP), max_length)


def pick_at_random(values: Blocks, usable: np.ndarray, seed: int, distinct: DuplicateFilter | None) -> Iterator[Pick]:
    """Yield the usable rows in a random order that depends only on `seed`, skipping near-duplicates if asked to."""
    scores, rows = np.concatenate(list(values()))[:, 0], np.flatnonzero(usable)
    # Raw bits are the only random stream that numpy promises to keep the same in every version.
    sort_keys = np.random.PCG64(seed).random_raw(len(scores))
    for row in rows[np.argsort(sort_keys[rows], kind="stable")].tolist():
        if distinct is None or distinct.take(row):
            yield Pick(row, 0, scores[row])


class _Queues:
    """Each column's best `length` rows among those that are `available`, a mask that the caller keeps updating."""

    def __init__(self, values: Blocks, columns: int, available: np.ndarray, length: int, sign: int) -> None:
        top_rows, start = TopRows(np.ones(columns, bool), length, sign, np.int32), 0
        for block in values():
            top_rows.add(ScoreBlock(start, block, available[start : start + len(block)], block[:, :0]))
            start += len(block)
        self._queues = [top_rows.best(column) for column in range(columns)]
        self._available = available
        self._positions = [0] * columns
        if not all(len(queue.rows) for queue in self._queues):
            raise GradattrError("The scores are too large to average over a group. Scale them down.")

    def best_available(self, column: int) -> Pick | None:
        """Return the column's best row that is still available, or None if its queue has run out."""
        rows, scores, _ = self._queues[column]
        for start in range(self._positions[column], len(rows), _SEARCH_STEP):
            position = start + int(self._available[rows[start : start + _SEARCH_STEP]].argmax())
            if self._available[rows[position]]:
                self._positions[column] = position
                return Pick(int(rows[position]), column, scores[position])
        return None


def rows_in_fraction(total: int, fraction: float) -> int:
    """Return how many rows make up this fraction of the total, rounded down, but at least one."""
    # Use the decimal that was typed, because in floating point 0.29 * 100 is just under 29.
    return max(1, int(Fraction(str(fraction)) * total))
