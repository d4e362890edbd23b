"""The order in which `select` takes rows: the columns of scores take turns, or the rows are drawn at random."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import cycle
from typing import NamedTuple

import numpy as np

from gradattr.attribution.duplicates import DistinctRows
from gradattr.attribution.ranking import TopRows
from gradattr.attribution.source import ScoreBlock
from gradattr.errors import GradattrError

# The columns' queues hold this many rows in all, or each this share of the rows if that is more. So they take less
# memory than the scores, and even columns that all want the same rows need only a few passes.
QUEUED_ROWS = 2_000_000
_QUEUED_SHARE = 1 / 8
_LOOKED_AT_ONCE = 256

Blocks = Callable[[], Iterator[np.ndarray]]  # the [rows, columns] values in blocks of rows; may be called again


class Pick(NamedTuple):
    row: int
    column: int  # that picked it
    score: np.floating


def in_turns(
    values: Blocks, columns: int, usable: np.ndarray, expected: int, sign: int, distinct: DistinctRows | None
) -> Iterator[Pick]:
    """The columns take turns, each with its best row that is still free: the highest, or with `sign` -1 the lowest.

    A pass over the values queues each column's best free rows, `expected` at first, and is repeated when one runs out.
    """
    free, left = usable.copy(), np.count_nonzero(usable)
    longest = max(QUEUED_ROWS // columns, int(len(usable) * _QUEUED_SHARE), 1)
    turns = cycle(range(columns))
    column, length = next(turns), min(expected, longest)
    while left:
        queues = _Queues(values, columns, free, length, sign)
        while pick := queues.best_free(column):
            free[pick.row], left = False, left - 1
            if distinct is None or distinct.take(pick.row):
                yield pick
                column = next(turns)
        del queues  # before the next are made
        length = min(max(8 * length, _LOOKED_AT_ONCE), longest)


def at_random(values: Blocks, usable: np.ndarray, seed: int, distinct: DistinctRows | None) -> Iterator[Pick]:
    scores, rows = np.concatenate(list(values()))[:, 0], np.flatnonzero(usable)
    # Raw bits, since numpy promises the same stream in every version only for those.
    for row in map(int, rows[np.argsort(np.random.PCG64(seed).random_raw(len(scores))[rows], kind="stable")]):
        if distinct is None or distinct.take(row):
            yield Pick(row, 0, scores[row])


class _Queues:
    """Each column's best `length` rows among those that are `free`, which the caller goes on changing."""

    def __init__(self, values: Blocks, columns: int, free: np.ndarray, length: int, sign: int) -> None:
        leaders, start = TopRows(np.ones(columns, bool), length, sign, np.int32), 0
        for block in values():
            leaders.add(ScoreBlock(start, block, free[start : start + len(block)], block[:, :0]))
            start += len(block)
        self._rows, self._scores, self._free = leaders.rows, leaders.scores, free
        self._places = [0] * columns
        if not all(map(len, self._rows)):
            raise GradattrError("The scores are too large to average over a group. Scale them down.")

    def best_free(self, column: int) -> Pick | None:
        rows = self._rows[column]
        for start in range(self._places[column], len(rows), _LOOKED_AT_ONCE):
            at = start + int(self._free[rows[start : start + _LOOKED_AT_ONCE]].argmax())
            if self._free[rows[at]]:
                self._places[column] = at
                return Pick(int(rows[at]), column, self._scores[column][at])
        return None


def rows_in_fraction(total: int, fraction: float) -> int:
    # The fraction as it was typed: in binary, 0.29 of 100 is just under 29.
    return max(1, int(Fraction(str(fraction)) * total))
