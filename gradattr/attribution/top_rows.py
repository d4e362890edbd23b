"""Keeps the best rows of each column while blocks of scores stream past, in memory that does not grow with the data.

Rankings, exact reranking and `select` all use it.
"""

from typing import NamedTuple

import numpy as np

from gradattr.attribution.score_source import ScoreBlock

_PART_OVERHEAD = 32  # the three array objects of a part take about as much memory as this many rows


class Candidates(NamedTuple):
    """Some training rows with their scores in one column, and their `ScoreBlock.by_set` values."""

    rows: np.ndarray
    scores: np.ndarray
    by_set: np.ndarray

    def take(self, indices: np.ndarray) -> "Candidates":
        return Candidates(self.rows[indices], self.scores[indices], self.by_set.take(indices, axis=0))


class TopRows:
    """The `count` highest scores of each column, or the lowest if `sign` is -1. Ties go to the earlier row.

    Call `add` with every block in order, and then read the result with `best`.
    """

    def __init__(self, usable_columns: np.ndarray, count: int, sign: int, row_type: type = np.int64) -> None:
        self._count, self._sign, self._row_type = count, np.float32(sign), row_type
        # A score times the sign must exceed its column's threshold to become a candidate.
        self._thresholds = np.where(usable_columns & (count > 0), -np.inf, np.inf)
        # Candidates are pruned only when there are twice as many as needed, which keeps the cost per row constant.
        self._parts: list[list[Candidates]] = [[] for _ in usable_columns]
        self._sizes = [0] * len(usable_columns)

    def add(self, block: ScoreBlock) -> None:
        is_better = (block.scores * self._sign > self._thresholds.astype(block.scores.dtype)) & block.usable[:, None]
        for column in np.flatnonzero(is_better.any(axis=0)).tolist():
            new = is_better[:, column].nonzero()[0]
            rows = (block.start + new).astype(self._row_type)
            self._parts[column].append(Candidates(rows, block.scores[:, column][new], block.by_set.take(new, axis=0)))
            self._sizes[column] += len(new) + _PART_OVERHEAD
            if self._sizes[column] >= 2 * self._count:
                self._prune(column)

    def best(self, column: int) -> Candidates:
        """Return a column's best rows, with the very best first."""
        if not self._parts[column]:
            return Candidates(np.empty(0, self._row_type), np.empty(0, np.float32), np.empty((0, 0)))
        kept = self._prune(column)
        ranked = kept.take(np.argsort(-self._sign * kept.scores, kind="stable"))
        self._parts[column] = [ranked]  # so that only one copy stays in memory
        return ranked

    def _prune(self, column: int) -> Candidates:
        """Merge a column's parts into one that has its best `count` rows, without changing their order."""
        merged = Candidates(*map(np.concatenate, zip(*self._parts[column], strict=True)))
        signed = self._sign * merged.scores
        if len(signed) >= self._count:
            threshold = np.partition(signed, -self._count)[-self._count]
            self._thresholds[column] = threshold
            keep = signed > threshold
            ties = (signed == threshold).nonzero()[0]
            keep[ties[: self._count - np.count_nonzero(keep)]] = True
            merged = merged.take(keep.nonzero()[0])
        self._parts[column], self._sizes[column] = [merged], len(merged.rows)
        return merged
