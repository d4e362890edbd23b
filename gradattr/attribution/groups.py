"""Groups of target rows. Every aggregate is the largest group mean: one group gives mean, one a row gives max."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradattr.data import BadRow, is_missing, named_column
from gradattr.errors import GradattrError
from gradattr.store.source_rows import RowSet, SourceRows
from gradattr.utils.console import format_count, note

USUAL_COLUMNS = ("source", "dataset", "category")  # that name the groups of rows, where none is given


class Groups:
    """From a name for each row. Rows that are not usable belong to no group. Groups are in order of appearance."""

    def __init__(self, names: Sequence[str], usable: np.ndarray) -> None:
        numbers: dict[str, int] = {}
        pairs = zip(names, usable, strict=True)
        self._labels = np.array([numbers.setdefault(name, len(numbers)) if used else -1 for name, used in pairs])
        self.names, self.targets = list(numbers), len(names)
        self._sizes = np.bincount(self._labels[usable])
        self._order = np.argsort(self._labels, kind="stable")[np.count_nonzero(~usable) :]

    def means(self, scores: np.ndarray) -> np.ndarray:
        """From [rows, targets] to [rows, groups]."""
        if len(self._sizes) == len(self._order):  # one target in each, where reduceat is slow
            return scores.take(self._order, axis=1).astype(np.float64)
        starts = np.cumsum(self._sizes) - self._sizes
        return np.add.reduceat(scores[:, self._order], starts, axis=1, dtype=np.float64) / self._sizes

    def shares(self, groups: np.ndarray) -> np.ndarray:
        """For each of these groups, the weight that its mean gives to each target."""
        return (self._labels == groups[:, None]) / self._sizes[groups, None]


def aggregate_groups(aggregate: str, side: RowSet, usable: np.ndarray, column: str | None, place: Any) -> Groups:
    if not usable.any():
        raise GradattrError(
            f"No row of {side.name} has a gradient, so there is nothing to aggregate. "
            "Check that its rows have labelled tokens."
        )
    if empty := int((~usable).sum()):
        note(f"Left out of the aggregate: {format_count(empty, 'row')} of {side.name} with no gradient.")
    if column:
        return Groups(read_column(side, side.origins(), usable, column, place), usable)
    return Groups([str(row) if aggregate == "max" else "" for row in range(side.count)], usable)


def aggregated(
    scores: np.ndarray, groups: Sequence[Groups], weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """From [rows, targets] to a `ScoreBlock`'s scores, by_set and best_groups. No groups means no aggregate."""
    if not groups:
        return scores, scores[:, :0], None
    parts = np.split(scores, np.cumsum([own.targets for own in groups[:-1]], dtype=int), axis=1)
    means = [own.means(part) for own, part in zip(groups, parts, strict=True)]
    by_set = np.stack([own.max(axis=1) for own in means], 1)
    total = (by_set * weights).sum(axis=1, keepdims=True)
    return total, (by_set if len(parts) > 1 else by_set[:, :0]), best_groups(means)


def best_groups(means: Sequence[np.ndarray]) -> np.ndarray:
    """-1 where several are best, as when a row matches none."""
    alone = [np.count_nonzero(own == own.max(axis=1, keepdims=True), axis=1) == 1 for own in means]
    return np.where(np.stack(alone, 1), np.stack([own.argmax(axis=1) for own in means], 1), -1).astype(np.int32)


def group_names(column: str | None, groups: Sequence[Groups]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(own.names) for own in groups) if column else ()


def read_column(side: RowSet, origins: np.ndarray, usable: np.ndarray, column: str, place: Any) -> list[str]:
    """For each row of a TARGET, its cell of this column in the data, as text."""
    originals = SourceRows(side, place, "--target-data")
    wanted, names = set(origins[usable].tolist()), {}
    refusal = None
    for number, row in enumerate(originals):  # to the end, since the wrong data is the likelier cause of a fault
        if number in wanted and refusal is None:
            try:
                filled = tuple(key for key, value in row.values.items() if not is_missing(value))
                names[number] = cell_name(row.values[named_column(filled, column, "--group-by")])
            except BadRow as fault:
                refusal = originals.rows.refusal(row, fault, " Every target needs a group.")
    if refusal is not None:
        raise refusal
    return [names[origin] if used else "" for origin, used in zip(origins.tolist(), usable, strict=True)]


def cell_name(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def target_places(given: Any, sets: int) -> list[Any]:
    """--target-data as one entry for each TARGET."""
    if given is None or sets == 1:
        return [given] * sets
    places = given.split(",") if isinstance(given, str) else given
    if not isinstance(places, (list, tuple)) or len(places) != sets:
        raise GradattrError(f"--target-data needs one file, folder or pattern for each of the {sets} TARGETs.")
    return list(places)


def set_weights(weights: tuple[float, ...] | None, sets: int) -> tuple[float, ...]:
    if weights is None and sets == 1:
        return (1.0,)
    if weights is None or len(weights) != sets:
        given = f", and {len(weights)} given" if weights else ""
        raise GradattrError(
            f"Aggregating needs one of --weights for each TARGET: there are {sets}{given}. "
            f"For their plain sum, pass --weights {','.join('1' * sets)}."
        )
    return weights
