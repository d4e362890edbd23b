"""Sorts rows into named groups for plots and the report, by a column of their data or by their file."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gradattr.attribution.aggregation import DEFAULT_GROUP_COLUMNS, group_name_of
from gradattr.data import Row, format_list, is_missing, normalize_name
from gradattr.errors import GradattrError, did_you_mean
from gradattr.store.source_rows import RowSet, source_names

_MAX_GROUPS = 15


@dataclass(frozen=True)
class Grouping:
    """The group of each row."""

    by: str  # what the groups come from, such as the name of a column
    names: list[str]
    labels: np.ndarray  # for each row, an index into names

    def largest(self, usable: np.ndarray) -> "Grouping":
        """Keep the largest groups, sorted by name, and merge the rest into one. Unusable rows get the label -1."""
        sizes = np.bincount(self.labels[usable], minlength=len(self.names))
        nonempty = int(np.count_nonzero(sizes))
        largest = np.argsort(-sizes, kind="stable")[: nonempty if nonempty <= _MAX_GROUPS else _MAX_GROUPS - 1]
        kept = sorted(largest.tolist(), key=lambda index: _natural_key(self.names[index]))
        numbers = np.full(len(self.names), len(kept))
        numbers[kept] = np.arange(len(kept))
        names = [self.names[index] for index in kept]
        if nonempty > len(kept):
            names.append(f"{nonempty - len(kept):,} others")
        return Grouping(self.by, names, np.where(usable, numbers[self.labels], -1))

    def members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.labels == index) for index in range(len(self.names))]


def _natural_key(name: str) -> str:
    """Return a sort key that puts 'part 2' before 'Part 10'."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name[:1000].casefold())


class _Column:
    """The values of one column, gathered while the data is read."""

    def __init__(self) -> None:
        self.label_of_name: dict[str, int] = {}
        self.rows, self.labels = array("q"), array("q")  # the rows that have a value, and their labels

    def grouping(self, name: str, count: int) -> Grouping:
        labels = np.full(count, len(self.label_of_name))
        labels[np.asarray(self.rows)] = self.labels
        return Grouping(name, [*self.label_of_name, "(none)"], labels)


def read_groupings(
    row_set: RowSet, records: Iterable[Row], wanted: str | None, optional: str | None = None
) -> dict[str, Grouping]:
    """Group the rows by the `wanted` column, or else by each of the usual columns and `optional` that exists.

    The result is keyed by normalized column name. No other column is read, because group names end up in reports and
    plots that get shared.
    """
    requested_key = normalize_name(wanted or optional or "") or None
    keys = {requested_key} if wanted else {requested_key, *DEFAULT_GROUP_COLUMNS}
    columns: dict[str, _Column | None] = {}
    for number, record in enumerate(records):
        for name, cell in record.values.items():
            if name not in columns:
                columns[name] = _Column() if normalize_name(name) in keys else None
            column = columns[name]
            if column is None or is_missing(cell):
                continue
            if not isinstance(cell, (str, int, float)) and normalize_name(name) != requested_key:
                columns[name] = None  # an object called `source` is metadata, not the name of a group
                continue
            column.rows.append(number)
            column.labels.append(column.label_of_name.setdefault(group_name_of(cell), len(column.label_of_name)))
    origins = row_set.origins()
    count = max(row_set.original_rows, int(origins.max(initial=0)) + 1)
    groupings = {
        name: column.grouping(name, count) for name, column in columns.items() if column and column.label_of_name
    }
    if wanted and not groupings:
        raise GradattrError(
            f"No row of the data behind {row_set.name} has the column {wanted!r:.80} to group by. "
            f"Columns: {format_list(columns)}.{did_you_mean(wanted, columns)}"
        )
    if wanted and len(groupings) > 1 and wanted not in groupings:
        raise GradattrError(
            f"The columns {format_list(map(repr, groupings))} differ only in case or spaces. Name one exactly."
        )
    # Of columns that differ only in case, the one that was named exactly comes last, and so is kept.
    ordered = sorted(groupings.values(), key=lambda item: item.by == (wanted or optional))
    return {normalize_name(item.by): Grouping(item.by, item.names, item.labels[origins]) for item in ordered}


def choose_grouping(row_set: RowSet, groupings: dict[str, Grouping], wanted: str | None) -> Grouping | None:
    """Choose the wanted column, or else the first usual column that has several values, or else the files."""
    if wanted:
        return groupings[normalize_name(wanted)]
    usual = [groupings[name] for name in DEFAULT_GROUP_COLUMNS if name in groupings]
    files, by_file = source_names(row_set.data), []
    if len(files) > 1 and (sources := row_set.fact("source")) is not None:
        by_file.append(Grouping("file", files, sources))
    return next((item for item in (*usual, *by_file) if np.ptp(item.labels)), None)


def target_grouping(
    row_sets: Sequence[RowSet], groupings: Sequence[dict[str, Grouping]], column: str | None
) -> Grouping:
    """Group the targets for a map.

    They are grouped by `column` if every target set has it, and otherwise by target set. A single set is grouped as
    `choose_grouping` decides, or else has one group for each target.
    """
    if column and all(normalize_name(column) in by_column for by_column in groupings):
        parts = [by_column[normalize_name(column)] for by_column in groupings]
        numbers: dict[str, int] = {}
        labels = []
        for part in parts:
            new_labels = np.array([numbers.setdefault(name, len(numbers)) for name in part.names])
            labels.append(new_labels[part.labels])
        return Grouping(parts[0].by, list(numbers), np.concatenate(labels))
    if len(row_sets) > 1:
        labels_by_set = np.repeat(np.arange(len(row_sets)), [row_set.count for row_set in row_sets])
        return Grouping("set", [row_set.name for row_set in row_sets], labels_by_set)
    count = row_sets[0].count
    one_each = Grouping("number", [f"target {index}" for index in range(count)], np.arange(count))
    return choose_grouping(row_sets[0], groupings[0], None) or one_each
