"""Summarizes scores as histograms, percentiles and group means, which both matplotlib and the report draw."""

from typing import NamedTuple

import numpy as np

from gradattr.attribution.from_stores.standard_errors import max_normal_bound
from gradattr.attribution.score_source import ScoreSource
from gradattr.attribution.scores import Scores
from gradattr.ui.groupings import Grouping
from gradattr.utils.console import format_count

_MAX_BINS = 60
_MAX_LENGTH_BINS = 12
_ROWS_FOR_NOISE = 200


class Distribution(NamedTuple):
    """A histogram of scores, and the size of the projection's noise in them."""

    edges: np.ndarray
    counts: np.ndarray
    band: float | None  # twice the median standard error
    noise_limit: float | None  # how far noise alone can move the most extreme row, if all rows' errors are similar
    caption: str  # what the band is, or why there is none


class Spread(NamedTuple):
    """The mean and percentiles of the scores, with one entry for each group of rows."""

    mean: np.ndarray
    low: np.ndarray  # the 10th percentile
    median: np.ndarray
    high: np.ndarray  # the 90th percentile


def evenly_spaced(items: np.ndarray, limit: int) -> np.ndarray:
    """Return at most `limit` evenly spaced items."""
    return items[np.linspace(0, len(items) - 1, min(limit, len(items))).round().astype(int)]


def distribution(source: ScoreSource, target: int, column: np.ndarray, rows: np.ndarray) -> Distribution:
    """Build the histogram of one target's scores, `column`, over these rows."""
    values = column[rows].astype(np.float64)
    padding = 0 if np.ptp(values) else abs(values[0]) / 10 or 1
    bins = int(np.clip(2 * np.sqrt(len(rows)), 10, _MAX_BINS))
    counts, edges = np.histogram(values, bins, (values.min() - padding, values.max() + padding))
    if source.errors is None:
        return Distribution(edges, counts, None, None, "No noise band: these scores have no known standard errors.")
    sample = evenly_spaced(rows, _ROWS_FOR_NOISE)
    errors = source.errors(sample, np.array([target]), column[sample, None])[:, 0]
    errors = errors[errors > 0]
    if not errors.size:
        return Distribution(edges, counts, None, None, "No noise band: these scores are exact.")
    error = float(np.median(errors))
    errors_are_equal = source.method.metric == "cosine" and not source.method.aggregate
    cause = "the projection's and the rounding's" if source.rounding else "the projection's"
    caption = f"Grey: {cause} noise, ±2 standard errors (the median of {format_count(len(errors), 'row')})."
    noise_limit = None
    if errors_are_equal:
        noise_limit = max_normal_bound(2 * len(rows)) * error
        caption += " Dashed: how far noise alone can move the most extreme row, 19 times in 20."
    # If the scores are far from 0, an axis that includes the band would squeeze them together.
    if max(edges[0], -edges[-1]) - (noise_limit or 2 * error) > np.ptp(edges):
        caption = f"The axis leaves out 0. Two standard errors are {2 * error:.2g}."
        return Distribution(edges, counts, None, None, caption)
    return Distribution(edges, counts, 2 * error, noise_limit, caption)


def spread(column: np.ndarray, members: list[np.ndarray]) -> Spread:
    """Summarize one target's scores within each group. `members` has the row numbers of each group."""
    parts = [column[rows].astype(np.float64) for rows in members]
    low, median, high = np.array([np.quantile(part, [0.1, 0.5, 0.9]) for part in parts]).T
    return Spread(np.array([part.mean() for part in parts]), low, median, high)


class Lengths:
    """The given rows' counts of labelled tokens, in bins of about equally many rows."""

    def __init__(self, labelled: np.ndarray, rows: np.ndarray) -> None:
        self.rows, self.lengths = rows, labelled[rows]
        bins = int(np.clip(len(rows) // 8, 1, _MAX_LENGTH_BINS))
        labels = np.quantile(self.lengths, np.arange(1, bins) / bins).searchsorted(self.lengths)
        self.members = [rows[labels == index] for index in np.unique(labels)]
        self.centres = np.array([np.median(labelled[members]) for members in self.members])
        self.needs_log_scale = bool(self.lengths.max() > 20 * self.lengths.min() > 0)
        self._ranks = _ranks(self.lengths)

    def correlation(self, column: np.ndarray) -> str:
        """Return a sentence that gives the rank correlation between these scores and the lengths."""
        ranks = _ranks(column[self.rows])
        if not np.ptp(ranks) or not np.ptp(self._ranks):
            return "No rank correlation: the lengths or the scores are all equal."
        return f"Rank correlation {np.corrcoef(ranks, self._ranks)[0, 1]:+.2f}."


def group_means(scores: Scores, train: Grouping, targets: Grouping) -> np.ndarray:
    """Return the mean score of all pairs, as [train groups, target groups]."""
    rows, columns = np.arange(len(train.names))[:, None], np.arange(len(targets.names))
    target_membership = (targets.labels[:, None] == columns).astype(np.float64)
    sums = sum((train.labels[span] == rows) @ (block @ target_membership) for span, block in scores.blocks())
    return sums / np.outer(list(map(len, train.members())), target_membership.sum(axis=0))


def mean_texts(means: np.ndarray) -> list[list[str]]:
    """Format the cells of a map, all with the same number of digits."""
    largest = np.abs(means).max()
    if not 0.01 <= largest < 1e5:
        style = ".1e"
    elif largest < 10:
        style = ".3f"
    else:
        style = ".1f" if largest < 1000 else ",.0f"
    return [[format(mean, style) for mean in row] for row in means.tolist()]


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, ties = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(ties) - ties / 2)[inverse]
