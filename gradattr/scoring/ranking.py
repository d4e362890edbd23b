"""One end of each column's ranking, kept while the scores stream by."""

from typing import NamedTuple

import numpy as np

from gradattr.scoring.source import ScoreBlock


class Ranked(NamedTuple):
    """A training row in a ranking. Rows count from 0, and those of a bare array have no text."""

    row: int
    score: float
    text: str
    error: float | None  # the standard error; 0 for an exact score, and None where it is not known
    by_set: tuple[float, ...]  # with several aggregated TARGETs, each one's score before its weight


class Leaders:
    """The `count` highest scores of each column, or with `sign` -1 the lowest. Of equals, the earlier row leads."""

    def __init__(self, usable_columns: np.ndarray, count: int, sign: int) -> None:
        self.count, self._sign = count, np.float32(sign)
        self.rows = [np.empty(0, np.int64)] * len(usable_columns)
        self.scores = [np.empty(0, np.float32)] * len(usable_columns)
        self.by_set = [np.empty((0, 0), np.float32)] * len(usable_columns)
        self._to_beat = np.where(usable_columns & (count > 0), -np.inf, np.inf).astype(np.float32)

    def add(self, block: ScoreBlock) -> None:
        better = (block.scores * self._sign > self._to_beat) & block.usable[:, None]
        for column in np.flatnonzero(better.any(axis=0)):
            new = np.flatnonzero(better[:, column])
            rows = np.concatenate([self.rows[column], block.start + new])
            scores = np.concatenate([self.scores[column], block.scores[new, column]])
            by_set = (
                np.concatenate([self.by_set[column], block.by_set[new]])
                if len(self.rows[column])
                else block.by_set[new]
            )
            order = np.argsort(-self._sign * scores, kind="stable")[: self.count]
            self.rows[column], self.scores[column], self.by_set[column] = rows[order], scores[order], by_set[order]
            if len(order) == self.count:
                self._to_beat[column] = self._sign * scores[order[-1]]
