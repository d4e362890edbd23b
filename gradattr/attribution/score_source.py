"""`ScoreSource`, the interface between a way of scoring and the code that ranks, shows and saves scores.

A source knows nothing of stores or models. A "target set" is one TARGET argument, such as a file of target rows. The
functions at the end describe a source in words, for listings, plots and reports.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradattr.attribution.metric_labels import metric_labels
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count
from gradattr.utils.text import short_names


class ScoreBlock(NamedTuple):
    """The scores of consecutive training rows."""

    start: int  # the number of the first row
    scores: np.ndarray  # float32 [rows, columns]
    usable: np.ndarray  # for each row, whether it has a gradient and so may be ranked
    by_set: np.ndarray  # float32 [rows, target sets]: each set's aggregate; no columns unless there are several sets
    best_groups: np.ndarray | None = None  # [rows, target sets]: the group of targets that gave each set's aggregate

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.scores))


@dataclass(frozen=True, kw_only=True)
class ScoringMethod:
    """The settings that produced a set of scores. They are saved with the scores, under these field names."""

    metric: str
    aggregate: str | None
    weights: tuple[float, ...]  # one for each target set; empty without an aggregate
    dim: int  # the length of the vectors that were compared, or 0 if none were
    checkpoint_weights: tuple[float, ...] = (1.0,)
    damping: float | None = None
    group_by: str | None = None
    groups: tuple[tuple[str, ...], ...] = ()  # for group-max, the names of each target set's groups

    @property
    def needs(self) -> str:
        """What a row must have to be ranked, as a word for messages."""
        return "words" if self.metric == "bm25" else "gradient"


@dataclass(frozen=True, kw_only=True)
class ScoreSource:
    """A matrix of scores that is produced block by block, with a description of its rows and columns.

    There is one row for each training row, and one column for each target row. With an aggregate, or for a metric that
    takes no targets, there is a single column.
    """

    method: ScoringMethod
    train: RowSet
    targets: tuple[RowSet, ...]
    usable_targets: np.ndarray  # for each row of all target sets, whether it has a gradient
    blocks: Callable[[], Iterator[ScoreBlock]]  # yields every training row in order, and may be called again
    # errors(rows, columns, scores) gives the standard errors of those [rows, columns] scores. 0 means exact.
    errors: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None
    files: tuple[str, ...] = ()  # the input files, which --out must never replace
    exact: np.ndarray | bool = False  # True if all scores are exact, or the [n, 2] rows and columns of those that are
    uncertainty_note: str | None = None  # says which rankings --exact-rows left uncertain
    rounding: float = 0.0  # the largest quantization error of a training row, relative to its norm
    name: str = "the scores"  # how messages refer to these scores
    token_file: Path | None = None  # the file that splits these scores by token

    @property
    def per_target(self) -> bool:
        """Whether each target row has a column of its own."""
        return bool(self.targets) and not self.method.aggregate

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.train.count, len(self.usable_targets)) if self.per_target else (self.train.count,)

    @property
    def usable_columns(self) -> np.ndarray:
        """For each column, whether its scores can be ranked."""
        return self.usable_targets if self.per_target else np.ones(1, bool)

    def to_json(self) -> dict[str, Any]:
        """Return the description that is saved with the scores."""
        return asdict(self.method) | {
            "train": _row_set_to_json(self.train),
            "targets": [_row_set_to_json(row_set) for row_set in self.targets],
            "all_exact": self.exact is True,
        }

    def with_short_names(self) -> "ScoreSource":
        """Return a copy in which the training rows and target sets have short names in place of paths."""
        row_sets = (self.train, *self.targets)
        names = short_names([row_set.name for row_set in row_sets])
        train, *targets = (replace(row_set, name=name) for row_set, name in zip(row_sets, names, strict=True))
        return replace(self, train=train, targets=tuple(targets))


def _row_set_to_json(row_set: RowSet) -> dict[str, Any]:
    return {
        "header": None,
        **(row_set.manifest_json or {}),
        "name": row_set.name,
        "rows": row_set.count,
        "data": row_set.data,
    }


def introduction(source: ScoreSource, unranked: int, legends: Sequence[str] = ()) -> list[str]:
    """Return the sentences that introduce a ranking, including `legends` and the count of `unranked` rows."""
    method, labels = source.method, metric_labels(source.method.metric)
    summary = f"{labels.title} of {format_count(source.train.count, 'training row')}"
    if source.targets:
        summary += f" against {format_count(len(source.usable_targets), 'target')}"
    if method.dim:
        summary += f", from {format_count(method.dim, 'dimension')}"
    if len(method.checkpoint_weights) > 1:
        weights = ", ".join(f"{weight:.3g}" for weight in method.checkpoint_weights)
        used = sum(weight > 0 for weight in method.checkpoint_weights)
        summary += f" at {format_count(used, 'checkpoint')} (weights {weights})"

    lines = [f"{summary}.", f"Higher means that {labels.meaning}. Rows count from 0."]
    if source.exact is not False:
        subject = "All scores" if source.exact is True else "Scores marked exact"
        lines.append(f"{subject} come from the whole gradients, with no projection.")
    if source.uncertainty_note:
        lines.append(source.uncertainty_note)
    lines += legends
    if unranked:
        lines.append(f"Not ranked: {format_count(unranked, 'training row')} with no {method.needs}.")
    return lines


def error_legend(source: ScoreSource) -> str:
    """Return the sentence that explains the ± in a ranking."""
    cause = "the projection and the store's rounding add" if source.rounding else "the projection adds"
    return f"The number after ± is the standard error that {cause}."


def column_titles(source: ScoreSource) -> list[str]:
    """Return a title for each column: a target's name and text, or a description of the aggregate."""
    method, row_sets = source.method, source.targets
    if not row_sets:
        return [f"All rows of {source.train.name}"]
    if method.aggregate:
        by = f" by {method.group_by}" if method.group_by else ""
        terms = [f"{method.aggregate} over {row_set.name}{by}" for row_set in row_sets]
        if method.weights != (1.0,):
            terms = [f"{weight:+g} x {term}" for weight, term in zip(method.weights, terms, strict=True)]
        return ["All targets: " + " ".join(terms)]
    texts = [text for row_set in row_sets for text in row_set.texts(np.arange(row_set.count))]
    return [f"{name}: {text}" if text else name for name, text in zip(target_names(source), texts, strict=True)]


def target_names(source: ScoreSource) -> list[str]:
    """Return a name for each target row, such as "Target 3"."""
    if len(source.targets) == 1:
        return [f"Target {row}" for row in range(source.targets[0].count)]
    return [f"Target {row} of {row_set.name}" for row_set in source.targets for row in range(row_set.count)]


def ranking_headings(source: ScoreSource) -> tuple[str, str]:
    """Return the table headings for the top and the bottom of a ranking."""
    return metric_labels(source.method.metric).table_headings
