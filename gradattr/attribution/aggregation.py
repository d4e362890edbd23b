"""Aggregation: reducing a training row's scores against many targets to one score. Used by every way of scoring.

Each target set (one TARGET argument) is divided into groups, and its aggregate is the highest mean of any group. So
`mean` uses a single group, `max` one group for each target, and `group-max` the groups that a data column names.
The final score is the weighted sum of the sets' aggregates.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradattr.attribution.score_source import ScoringMethod
from gradattr.config.score import DAMPING, ScoreOptions
from gradattr.data import BadRow, is_missing, named_column
from gradattr.errors import GradattrError
from gradattr.store.source_rows import RowSet, SourceRows
from gradattr.utils.console import format_count, note

DEFAULT_GROUP_COLUMNS = ("source", "dataset", "category")  # tried in order when the user names no column to group by


class Groups:
    """A division of target rows into named groups, in order of first appearance.

    `names` has a group name for each row. Rows that are not `usable` belong to no group.
    """

    def __init__(self, names: Sequence[str], usable: np.ndarray) -> None:
        numbers: dict[str, int] = {}
        self._group_of_row = np.full(len(names), -1)
        for row in np.flatnonzero(usable).tolist():
            self._group_of_row[row] = numbers.setdefault(names[row], len(numbers))
        self.names = list(numbers)
        self.target_count = len(names)
        self._sizes = np.bincount(self._group_of_row[usable])
        self._rows_by_group = np.argsort(self._group_of_row, kind="stable")[np.count_nonzero(~usable) :]

    def means(self, scores: np.ndarray) -> np.ndarray:
        """Average [rows, targets] scores within each group, giving [rows, groups]."""
        if len(self._sizes) == len(self._rows_by_group):  # reduceat is slow when every group has one target
            return scores.take(self._rows_by_group, axis=1)
        starts = np.cumsum(self._sizes) - self._sizes
        return np.add.reduceat(scores[:, self._rows_by_group], starts, axis=1, dtype=np.float64) / self._sizes

    def members(self) -> list[np.ndarray]:
        """Return the target rows of each group."""
        return [np.flatnonzero(self._group_of_row == group) for group in range(len(self.names))]

    def mean_weights(self, groups: np.ndarray) -> np.ndarray:
        """Return the weight that the mean of each of `groups` gives to each target, as [groups, targets]."""
        return (self._group_of_row == groups[:, None]) / self._sizes[groups, None]


def one_group_per_target(usable: np.ndarray) -> Groups:
    return Groups([str(row) for row in range(len(usable))], usable)


def group_targets(
    options: ScoreOptions, target_sets: Sequence[RowSet], usable: Sequence[np.ndarray], data_paths: Sequence[Any]
) -> list[Groups]:
    """Return the groups of each target set for `options.aggregate`, or an empty list if there is no aggregate.

    `usable` says which rows of each set have a gradient. `data_paths` says where its data is, if it has moved.
    """
    if not options.aggregate:
        return []
    groups = []
    for targets, has_gradient, data_path in zip(target_sets, usable, data_paths, strict=True):
        if not has_gradient.any():
            raise GradattrError(
                f"No row of {targets.name} has a gradient, so there is nothing to aggregate. "
                "Check that its rows have labelled tokens."
            )
        if empty := int((~has_gradient).sum()):
            note(f"Left out of the aggregate: {format_count(empty, 'row')} of {targets.name} with no gradient.")
        if options.group_by:
            names = read_group_names(targets, targets.origins(), has_gradient, options.group_by, data_path)
            groups.append(Groups(names, has_gradient))
        elif options.aggregate == "max":
            groups.append(one_group_per_target(has_gradient))
        else:
            groups.append(Groups([""] * targets.count, has_gradient))
    return groups


def scoring_method(
    options: ScoreOptions, groups: Sequence[Groups], dim: int = 0, checkpoint_weights: tuple[float, ...] = (1.0,)
) -> ScoringMethod:
    """Describe how scores are computed with these options and the `groups` from `group_targets`."""
    return ScoringMethod(
        metric=options.metric,
        aggregate=options.aggregate,
        weights=target_set_weights(options.weights, len(groups)) if options.aggregate else (),
        dim=dim,
        checkpoint_weights=checkpoint_weights,
        damping=(options.damping or DAMPING) if "influence" in options.metric else None,
        group_by=options.group_by,
        groups=tuple(tuple(set_groups.names) for set_groups in groups) if options.group_by else (),
    )


def aggregate_scores(
    scores: np.ndarray, groups: Sequence[Groups], weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Turn [rows, targets] scores into the `scores`, `by_set` and `best_groups` of a `ScoreBlock`."""
    if not groups:
        return scores, scores[:, :0], None
    by_target = split_by_set(scores, [set_groups.target_count for set_groups in groups])
    means = [set_groups.means(part) for set_groups, part in zip(groups, by_target, strict=True)]
    return aggregate_group_means(means, weights)


def aggregate_group_means(
    means: Sequence[np.ndarray], weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do what `aggregate_scores` does, starting from the [rows, groups] means of each target set."""
    by_set = np.stack([set_means.max(axis=1) for set_means in means], axis=1)
    total = (by_set * np.array(weights)).sum(axis=1, keepdims=True)
    best_groups = np.empty(by_set.shape, np.int32)
    for index, set_means in enumerate(means):
        # -1 marks a tie, as when a row matches no group at all.
        is_tied = np.count_nonzero(set_means == by_set[:, index, None], axis=1) != 1
        best_groups[:, index] = np.where(is_tied, -1, set_means.argmax(axis=1))
    return total, (by_set if len(means) > 1 else by_set[:, :0]), best_groups


def split_by_set(values: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Split the last axis of `values` into consecutive parts of these sizes, one for each target set."""
    return np.split(values, np.cumsum(sizes[:-1], dtype=int), axis=-1)


def read_group_names(
    targets: RowSet, origins: np.ndarray, usable: np.ndarray, column: str, data_path: Any
) -> list[str]:
    """Read each usable target's value of `column` from the original data, as text.

    `origins` gives the number of each target's row in that data.
    """
    data_rows = SourceRows(targets, data_path, "--target-data")
    wanted = set(origins[usable].tolist())
    names = {}
    error = None
    # Read to the end even after a bad row. That checks the file's identity, and a wrong file is the likelier cause.
    for number, row in enumerate(data_rows):
        if number in wanted and error is None:
            try:
                filled = tuple(key for key, value in row.values.items() if not is_missing(value))
                names[number] = group_name_of(row.values[named_column(filled, column, "--group-by")])
            except BadRow as bad_row:
                error = data_rows.rows.refusal(row, bad_row, " Every target needs a group.")
    if error is not None:
        raise error
    return [names[origin] if is_usable else "" for origin, is_usable in zip(origins.tolist(), usable, strict=True)]


def group_name_of(value: Any) -> str:
    """Return the group name for a cell of the data: the text itself, or any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def target_data_paths(target_data: Any, set_count: int) -> list[Any]:
    """Split the value of --target-data into one entry for each target set."""
    if target_data is None or set_count == 1:
        return [target_data] * set_count
    paths = target_data.split(",") if isinstance(target_data, str) else target_data
    if not isinstance(paths, (list, tuple)) or len(paths) != set_count:
        raise GradattrError(f"--target-data needs one file, folder or pattern for each of the {set_count} TARGETs.")
    return list(paths)


def target_set_weights(weights: tuple[float, ...] | None, set_count: int) -> tuple[float, ...]:
    """Check that --weights has one weight for each target set, and return them. A single set needs none."""
    if weights is None and set_count == 1:
        return (1.0,)
    if weights is None or len(weights) != set_count:
        raise GradattrError(
            f"--weights needs one weight for each TARGET, but got {len(weights or ())} for "
            f"{format_count(set_count, 'TARGET')}. For a plain sum, pass --weights {','.join('1' * set_count)}."
        )
    return weights
