"""Rows sorted into a few named groups, by a column of their data or by their file."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gradattr.attribution.groups import USUAL_COLUMNS, cell_name
from gradattr.data import Row, format_list, is_missing, normalize_name
from gradattr.errors import GradattrError, did_you_mean
from gradattr.store.source_rows import RowSet, source_names

MOST_GROUPS = 15


@dataclass(frozen=True)
class Grouping:
    by: str
    names: list[str]
    labels: np.ndarray  # for each row, an index into names

    def largest(self, usable: np.ndarray) -> "Grouping":
        """The largest groups of the usable rows in order of name, then the rest as one. Other rows get the label -1."""
        sizes = np.bincount(self.labels[usable], minlength=len(self.names))
        held = int(np.count_nonzero(sizes))
        largest = np.argsort(-sizes, kind="stable")[: held if held <= MOST_GROUPS else MOST_GROUPS - 1]
        kept = sorted(largest.tolist(), key=lambda at: _natural(self.names[at]))
        numbers = np.full(len(self.names), len(kept))
        numbers[kept] = np.arange(len(kept))
        names = [self.names[at] for at in kept]
        if held > len(kept):
            names.append(f"{held - len(kept):,} others")
        return Grouping(self.by, names, np.where(usable, numbers[self.labels], -1))

    def members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.labels == at) for at in range(len(self.names))]


def _natural(name: str) -> str:
    """Puts 'part 2' before 'Part 10'."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name[:1000].casefold())


class _Column:
    def __init__(self) -> None:
        self.kinds: dict[str, int] = {}
        self.records, self.labels = array("q"), array("q")

    def grouping(self, name: str, count: int) -> Grouping:
        labels = np.full(count, len(self.kinds))
        labels[np.asarray(self.records)] = self.labels
        return Grouping(name, [*self.kinds, "(none)"], labels)


def read_groupings(
    side: RowSet, records: Iterable[Row], wanted: str | None, optional: str | None = None
) -> dict[str, Grouping]:
    """Groupings by folded column name: the `wanted` column, or else the usual ones and `optional`, where present.

    No other column is read, because group names end up in reports and plots that get shared.
    """
    named = normalize_name(wanted or optional or "") or None
    keys = {named} if wanted else {named, *USUAL_COLUMNS}
    columns: dict[str, _Column | None] = {}
    for number, record in enumerate(records):
        for name, cell in record.values.items():
            if name not in columns:
                columns[name] = _Column() if normalize_name(name) in keys else None
            if (column := columns[name]) is None or is_missing(cell):
                continue
            if not isinstance(cell, (str, int, float)) and normalize_name(name) != named:
                columns[name] = None  # an object called `source` is metadata, not the name of a group
                continue
            column.records.append(number)
            column.labels.append(column.kinds.setdefault(cell_name(cell), len(column.kinds)))
    origins = side.origins()
    count = max(side.original_rows, int(origins.max(initial=0)) + 1)
    found = {name: column.grouping(name, count) for name, column in columns.items() if column and column.kinds}
    if wanted and not found:
        raise GradattrError(
            f"No row of the data behind {side.name} has the column {wanted!r:.80} to group by. "
            f"Columns: {format_list(columns)}.{did_you_mean(wanted, columns)}"
        )
    if wanted and len(found) > 1 and wanted not in found:
        raise GradattrError(
            f"The columns {format_list(map(repr, found))} differ only in case or spaces. Name one exactly."
        )
    # Of columns that differ only in case, the one that was named exactly comes last, and so is kept.
    ordered = sorted(found.values(), key=lambda item: item.by == (wanted or optional))
    return {normalize_name(item.by): Grouping(item.by, item.names, item.labels[origins]) for item in ordered}


def choose_grouping(side: RowSet, found: dict[str, Grouping], wanted: str | None) -> Grouping | None:
    """The wanted column, else the first usual column that has several values, else the files."""
    if wanted:
        return found[normalize_name(wanted)]
    usual = [found[name] for name in USUAL_COLUMNS if name in found]
    files, by_file = source_names(side.data), []
    if len(files) > 1 and (sources := side.fact("source")) is not None:
        by_file.append(Grouping("file", files, sources))
    return next((item for item in (*usual, *by_file) if np.ptp(item.labels)), None)


def target_grouping(sides: Sequence[RowSet], found: Sequence[dict[str, Grouping]], like: str | None) -> Grouping:
    """By the column `like` if every TARGET has it, else by TARGET, else as `choose_grouping` does, else one by one."""
    if like and all(normalize_name(like) in own for own in found):
        parts = [own[normalize_name(like)] for own in found]
        numbers: dict[str, int] = {}
        labels = [np.array([numbers.setdefault(x, len(numbers)) for x in item.names])[item.labels] for item in parts]
        return Grouping(parts[0].by, list(numbers), np.concatenate(labels))
    if len(sides) > 1:
        labels_by_set = np.repeat(np.arange(len(sides)), [side.count for side in sides])
        return Grouping("set", [side.name for side in sides], labels_by_set)
    alone = Grouping("number", [f"target {at}" for at in range(sides[0].count)], np.arange(sides[0].count))
    return choose_grouping(sides[0], found[0], None) or alone
