"""Finds the rows that could belong at either end of a ranking, given the standard errors of their projected scores.

reranking.py computes exact scores for those rows. A "cutoff" is the score of the last row in a list. Cutoffs are kept
as [2, columns], for the top and the bottom, and those of the bottom are negated so that higher is always better.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradattr.attribution.from_stores.standard_errors import max_normal_bound
from gradattr.attribution.score_source import ScoreBlock, ScoreSource
from gradattr.attribution.top_rows import TopRows

# A row is ruled out only if it misses a cutoff by more than this many standard errors. With normal noise, that happens
# to at most 0.13% of the rows that truly belong in the list.
REACH = 3.0
_SIGNS = (1, -1)


@dataclass(frozen=True)
class KnownScores:
    """The exact scores that have been computed so far."""

    rows: np.ndarray  # ascending
    scores: np.ndarray  # [rows, columns]; NaN where only the projected score is known
    by_set: np.ndarray

    def merge(self, newer: "KnownScores") -> "KnownScores":
        """Return these scores together with `newer` ones, which take precedence."""
        rows = np.union1d(self.rows, newer.rows)
        tables = []
        for old, new in ((self.scores, newer.scores), (self.by_set, newer.by_set)):
            table = np.full((len(rows), new.shape[1]), np.nan, np.float32)
            table[rows.searchsorted(self.rows)] = old
            positions = rows.searchsorted(newer.rows)
            table[positions] = np.where(np.isnan(new), table[positions], new)
            tables.append(table)
        return KnownScores(rows, *tables)

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Return a [rows, columns] mask of which of these rows' scores are known."""
        positions = self.rows.searchsorted(rows).clip(max=len(self.rows) - 1)
        return (self.rows[positions] == rows)[:, None] & ~np.isnan(self.scores[positions])


class Contenders(NamedTuple):
    """Rows whose exact score might reach a cutoff."""

    rows: np.ndarray  # ascending
    wanted: np.ndarray  # [rows, columns]: the columns in which each row is within reach
    distances: np.ndarray  # from the nearest cutoff, in standard errors; at most 0 for a row that is past one

    def nearest(self, count: int | None) -> "Contenders":
        """Keep the `count` rows that are most likely to be listed, or all of them if `count` is None."""
        kept = np.sort(np.argsort(self.distances, kind="stable")[:count])
        return Contenders(*(column[kept] for column in self))


def listed_cutoffs(source: ScoreSource, top_k: int, *, subtract_error: bool = False) -> np.ndarray:
    """Return the cutoffs of the rankings as they stand.

    With `subtract_error`, lower each listed score by one standard error first. That is a better guess at the exact
    cutoffs, because the rows that lead a noisy ranking have been lucky.
    """
    assert source.errors
    ends = [TopRows(source.usable_columns, top_k, sign) for sign in _SIGNS]
    for block in source.blocks():
        for end in ends:
            end.add(block)
    cutoffs = np.full((2, len(source.usable_columns)), np.inf)
    for index, column in np.ndindex(cutoffs.shape):
        rows, scores, _ = ends[index].best(column)
        if len(rows):
            margin = source.errors(rows, np.array([column]), scores[:, None])[:, 0] if subtract_error else 0
            cutoffs[index, column] = (_SIGNS[index] * scores - margin).min()
    return cutoffs


def certain_cutoffs(source: ScoreSource, known: KnownScores, top_k: int) -> np.ndarray:
    """Return cutoffs from exact scores alone. More scores can only raise them, so a row they rule out stays out."""
    if len(known.rows) < top_k:
        cutoffs = np.full((2, known.scores.shape[1]), -np.inf)
    else:
        cutoffs = np.stack(
            [np.sort(np.nan_to_num(sign * known.scores, nan=-np.inf), axis=0)[-top_k] for sign in _SIGNS]
        )
    return np.where(source.usable_columns, cutoffs, np.inf)


def find_contenders(source: ScoreSource, cutoffs: np.ndarray, known: KnownScores | None) -> Contenders:
    """Return the rows within `REACH` standard errors of a cutoff, leaving out scores that are already known."""
    assert source.errors
    parts, max_reach = [], REACH * _largest_error(source)
    for block in source.blocks():
        rows = block.start + np.arange(len(block.scores))
        shortfalls = np.minimum(cutoffs[0] - block.scores, cutoffs[1] + block.scores)
        near = (shortfalls <= max_reach) & block.usable[:, None] & source.usable_columns
        if known:
            near &= ~known.contains(rows)
        # Standard errors cost far more than scores, so compute them only where they matter.
        is_short, distances = near & (shortfalls > 0), np.zeros(near.shape, np.float32)
        for column in np.flatnonzero(is_short.any(axis=0)):
            short_rows = np.flatnonzero(is_short[:, column])
            errors = source.errors(rows[short_rows], np.array([column]), block.scores[short_rows, column, None])[:, 0]
            near[short_rows, column] = shortfalls[short_rows, column] <= REACH * errors
            distances[short_rows, column] = shortfalls[short_rows, column] / np.maximum(
                errors, np.finfo(np.float32).tiny
            )
        # Among rows that are past a cutoff, those that are furthest past it come first.
        distances = np.where(is_short, distances, np.minimum(shortfalls, 0))
        distances[~near] = np.inf
        keep = near.any(axis=1)
        parts.append((rows[keep], near[keep], distances[keep].min(axis=1)))
    return Contenders(*map(np.concatenate, zip(*parts, strict=True)))


def with_exact_scores(source: ScoreSource, known: KnownScores) -> ScoreSource:
    """Return a source in which the known exact scores replace the projected ones."""

    def blocks() -> Iterator[ScoreBlock]:
        for block in source.blocks():
            in_block = slice(*known.rows.searchsorted([block.start, block.start + len(block.scores)]))
            positions, scores, by_set = known.rows[in_block] - block.start, block.scores.copy(), block.by_set.copy()
            missing = np.isnan(known.scores[in_block])
            scores[positions] = np.where(missing, scores[positions], known.scores[in_block] + np.float32(0))
            by_set[positions] = np.where(missing[:, :1], by_set[positions], known.by_set[in_block])
            yield block._replace(scores=scores, by_set=by_set)

    def errors(rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> np.ndarray:
        assert source.errors
        return np.where(known.contains(rows)[:, columns], 0, source.errors(rows, columns, scores))

    cells = np.argwhere(~np.isnan(known.scores) & source.usable_columns)
    cells[:, 0] = known.rows[cells[:, 0]]
    return replace(source, blocks=blocks, errors=errors, exact=cells)


def _largest_error(source: ScoreSource) -> float:
    """Return a safe upper bound on any standard error: twice the theoretical one for cosines, and infinity for dot."""
    method = source.method
    if method.metric != "cosine":
        return np.inf
    factor = max(1, max_normal_bound(len(source.usable_targets)) / 2) * np.hypot(1, source.rounding)
    return 2 * factor * sum(map(abs, method.weights or [1])) / method.dim**0.5
