"""Keeps the best rows of each column while blocks of scores stream past, in memory that does not grow with the data.

Rankings, exact reranking and `select` all use it.
"""

from typing import NamedTuple

import numpy as np

from gradattr.attribution.score_source import ScoreBlock
from gradattr.store.shard import spans

_PRUNED_SHARE = 64  # pruning takes 1/64 of a block of candidates at a time, which fits in the cache


class Candidates(NamedTuple):
    """Some training rows with their scores in one column, and their `ScoreBlock.by_set` values."""

    rows: np.ndarray
    scores: np.ndarray
    by_set: np.ndarray


class TopRows:
    """The `count` highest scores of each column, or the lowest if `sign` is -1. Ties go to the earlier row.

    Call `add` with every block in order, and then read the result with `best`.
    """

    def __init__(self, usable_columns: np.ndarray, count: int, sign: int, row_type: type = np.int64) -> None:
        self._count, self._sign, self._row_type = count, np.float32(sign), row_type
        # A score times the sign must exceed its column's threshold to become a candidate.
        self._thresholds = np.where(usable_columns & (count > 0), -np.inf, np.inf)
        # A part has the candidates of all columns, as [columns, width] arrays in row order, so that no step loops over
        # the columns. Its scores are multiplied by the sign, and -inf pads the columns that have fewer candidates.
        self._parts: list[Candidates] = []
        self._width = 0

    def add(self, block: ScoreBlock) -> None:
        signed = block.scores * self._sign
        is_better = (signed > self._thresholds.astype(signed.dtype)) & block.usable[:, None]
        columns, indices = np.divmod(np.flatnonzero(is_better.T), len(signed))
        if not len(columns):
            return
        sizes = np.bincount(columns, minlength=len(self._thresholds))
        is_filled = np.arange(sizes.max()) < sizes[:, None]
        part = Candidates(
            np.zeros(is_filled.shape, self._row_type),
            np.full(is_filled.shape, -np.inf, signed.dtype),
            np.zeros((*is_filled.shape, block.by_set.shape[1]), block.by_set.dtype),
        )
        part.rows[is_filled], part.scores[is_filled] = block.start + indices, signed[indices, columns]
        if block.by_set.size:
            part.by_set[is_filled] = block.by_set[indices]
        self._parts.append(part)
        self._width += is_filled.shape[1]
        # Pruning only when there are twice as many candidates as needed keeps the cost per row constant.
        if self._width >= 2 * self._count:
            self._prune()

    def best(self, column: int) -> Candidates:
        """Return a column's best rows, with the very best first."""
        if not self._parts:
            return Candidates(np.empty(0, self._row_type), np.empty(0, np.float32), np.empty((0, 0)))
        if len(self._parts) > 1 or self._width > self._count:
            self._prune()
        rows, signed, by_set = (array[column] for array in self._parts[0])
        order = np.argsort(-signed, kind="stable")[: np.count_nonzero(signed > -np.inf)]
        return Candidates(rows[order], self._sign * signed[order], by_set.take(order, axis=0))

    def _prune(self) -> None:
        """Merge the parts into one that has each column's best `count` rows, without changing their order."""
        columns, width = len(self._thresholds), min(self._width, self._count)
        kept = Candidates(*(np.empty((columns, width, *array.shape[2:]), array.dtype) for array in self._parts[0]))
        for start, stop in spans(columns, _PRUNED_SHARE * self._width):
            by_field = zip(*self._parts, strict=True)
            rows, signed, by_set = (np.hstack([array[start:stop] for array in arrays]) for arrays in by_field)
            thresholds = np.partition(signed, -width, axis=1)[:, -width, None]
            keep = signed >= thresholds
            if np.count_nonzero(keep) > len(keep) * width:  # drop the last of the rows that are tied
                is_tied = signed == thresholds
                room = width - np.count_nonzero(signed > thresholds, axis=1, keepdims=True)
                keep &= ~is_tied | (is_tied.cumsum(axis=1) <= room)
            indices = np.flatnonzero(keep).reshape(-1, width)
            kept.rows[start:stop], kept.scores[start:stop] = rows.take(indices), signed.take(indices)
            if by_set.size:
                kept.by_set[start:stop] = by_set.reshape(keep.size, -1)[indices]
            if width == self._count:
                self._thresholds[start:stop] = np.maximum(self._thresholds[start:stop], thresholds[:, 0])
        self._parts, self._width = [kept], width
