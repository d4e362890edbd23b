"""Which rows could belong at either end of a ranking, given the standard errors of their projected scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradattr.attribution.ranking import TopRows
from gradattr.attribution.source import ScoreBlock, ScoreSource
from gradattr.attribution.standard_errors import largest_of

# A row is passed over only if it falls short by more standard errors than this. For a row that truly belongs,
# normal noise does that 0.13% of the time at most.
REACH = 3.0
_SIGNS = (1, -1)


@dataclass(frozen=True)
class Known:
    """The exact scores so far."""

    rows: np.ndarray  # ascending
    scores: np.ndarray  # [rows, columns]; NaN where only the projected score is known
    by_set: np.ndarray

    def joined(self, later: "Known") -> "Known":
        rows = np.union1d(self.rows, later.rows)
        tables = []
        for old, new in ((self.scores, later.scores), (self.by_set, later.by_set)):
            table = np.full((len(rows), new.shape[1]), np.nan, np.float32)
            table[rows.searchsorted(self.rows)] = old
            at = rows.searchsorted(later.rows)
            table[at] = np.where(np.isnan(new), table[at], new)
            tables.append(table)
        return Known(rows, *tables)

    def has(self, rows: np.ndarray) -> np.ndarray:
        """[rows, columns]"""
        at = self.rows.searchsorted(rows).clip(max=len(self.rows) - 1)
        return (self.rows[at] == rows)[:, None] & ~np.isnan(self.scores[at])


class Contenders(NamedTuple):
    rows: np.ndarray  # ascending
    wanted: np.ndarray  # [rows, columns]: where each is within reach
    distances: np.ndarray  # from the nearest bar, in standard errors; at most 0 for a row that is past one

    def nearest(self, count: int | None) -> "Contenders":
        kept = np.sort(np.argsort(self.distances, kind="stable")[:count])
        return Contenders(*(column[kept] for column in self))


def likely_bars(source: ScoreSource, top_k: int) -> np.ndarray:
    """[ends, columns]: a guess at the exact score, times its end's sign, that the last listed row will have.

    The rows that lead have had luck, so the guess is a standard error short of their projected scores.
    """
    assert source.errors
    ends = [TopRows(source.usable_columns, top_k, sign) for sign in _SIGNS]
    for block in source.blocks():
        for end in ends:
            end.add(block)
    bars = np.full((2, len(source.usable_columns)), np.inf)
    for at, (sign, end) in enumerate(zip(_SIGNS, ends, strict=True)):
        for column, (rows, scores) in enumerate(zip(end.rows, end.scores, strict=True)):
            if len(rows):
                bars[at, column] = (
                    sign * scores - source.errors(rows, np.array([column]), scores[:, None])[:, 0]
                ).min()
    return bars


def listed_bars(source: ScoreSource, top_k: int) -> np.ndarray:
    """The same from the scores as they stand."""
    return likely_bars(replace(source, errors=lambda rows, columns, scores: np.zeros(scores.shape)), top_k)


def certain_bars(source: ScoreSource, known: Known, top_k: int) -> np.ndarray:
    """The same from exact scores alone. Further ones can only raise it, so no row that is then passed over returns."""
    if len(known.rows) < top_k:
        bars = np.full((2, known.scores.shape[1]), -np.inf)
    else:
        bars = np.stack([np.sort(np.nan_to_num(sign * known.scores, nan=-np.inf), axis=0)[-top_k] for sign in _SIGNS])
    return np.where(source.usable_columns, bars, np.inf)


def contenders(source: ScoreSource, bars: np.ndarray, known: Known | None) -> Contenders:
    """Rows within reach of a bar, leaving out what is known."""
    assert source.errors
    found, widest = [], REACH * _largest_error(source)
    for block in source.blocks():
        rows = block.start + np.arange(len(block.scores))
        shortfalls = np.minimum(bars[0] - block.scores, bars[1] + block.scores)
        near = (shortfalls <= widest) & block.usable[:, None] & source.usable_columns
        if known:
            near &= ~known.has(rows)
        # Standard errors cost far more than scores, so they are taken only where they decide.
        doubtful, distances = near & (shortfalls > 0), np.zeros(near.shape, np.float32)
        for column in np.flatnonzero(doubtful.any(axis=0)):
            own = np.flatnonzero(doubtful[:, column])
            errors = source.errors(rows[own], np.array([column]), block.scores[own, column, None])[:, 0]
            near[own, column] = shortfalls[own, column] <= REACH * errors
            distances[own, column] = shortfalls[own, column] / np.maximum(errors, np.finfo(np.float32).tiny)
        # Among rows that are past a bar, those that are furthest past it come first.
        distances = np.where(near, np.where(doubtful, distances, np.minimum(shortfalls, 0)), np.inf)
        found.append((rows[near.any(axis=1)], near[near.any(axis=1)], distances[near.any(axis=1)].min(axis=1)))
    return Contenders(*map(np.concatenate, zip(*found, strict=True)))


def with_exact(source: ScoreSource, known: Known) -> ScoreSource:
    """The same scores, with the known ones put in."""

    def blocks() -> Iterator[ScoreBlock]:
        for block in source.blocks():
            own = slice(*known.rows.searchsorted([block.start, block.start + len(block.scores)]))
            at, scores, by_set = known.rows[own] - block.start, block.scores.copy(), block.by_set.copy()
            missing = np.isnan(known.scores[own])
            scores[at] = np.where(missing, scores[at], known.scores[own] + np.float32(0))
            by_set[at] = np.where(missing[:, :1], by_set[at], known.by_set[own])
            yield block._replace(scores=scores, by_set=by_set)

    def errors(rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> np.ndarray:
        assert source.errors
        return np.where(known.has(rows)[:, columns], 0, source.errors(rows, columns, scores))

    cells = np.argwhere(~np.isnan(known.scores) & source.usable_columns)
    cells[:, 0] = known.rows[cells[:, 0]]
    return replace(source, blocks=blocks, errors=errors, exact=cells)


def _largest_error(source: ScoreSource) -> float:
    """Twice the most that theory gives a cosine, or the largest of many. Dot products have no such bound."""
    method = source.method
    if method.metric != "cosine":
        return np.inf
    widening = max(1, largest_of(len(source.usable_targets)) / 2) * np.hypot(1, source.rounding)
    return 2 * widening * sum(map(abs, method.weights or [1])) / method.dim**0.5
