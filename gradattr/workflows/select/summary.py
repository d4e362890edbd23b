"""Formats the report that `gradattr select` prints, which compares the selected rows with all of the data."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradattr.attribution.aggregation import DEFAULT_GROUP_COLUMNS, group_name_of
from gradattr.attribution.scores import Scores
from gradattr.config.score import SelectOptions
from gradattr.data.rows import Row
from gradattr.data.shapes.schema import format_list, is_missing, normalize_name
from gradattr.errors import GradattrError, did_you_mean
from gradattr.utils.console import format_count
from gradattr.utils.text import one_line

_MAX_TABLE_LINES = 20
_MAX_VALUES = 10_000  # distinct values counted in a column, which bounds the memory that a column of ids takes
_NAME_WIDTH = 40


class Table(NamedTuple):
    """A comparison of the chosen rows with all rows."""

    title: str
    cells: list[tuple[str, str, str]]  # a name, its value for the chosen rows, and its value for all rows

    def lines(self, heading: str) -> list[str]:
        """Format the table. `heading` says what happens to the chosen rows: "selected" or "dropped"."""
        lines = ["", f"{one_line(self.title, _NAME_WIDTH):{_NAME_WIDTH + 2}}{heading:>10}{'all':>10}"]
        for name, in_selection, in_all in self.cells:
            if len(name) > _NAME_WIDTH:
                name = "..." + name[3 - _NAME_WIDTH :]  # keep the end, where paths differ
            lines.append(f"  {one_line(name, _NAME_WIDTH):{_NAME_WIDTH}}{in_selection:>10}{in_all:>10}")
        return lines


def headline(
    rows: np.ndarray, scores: np.ndarray, total: int, tokens: np.ndarray | None, options: SelectOptions
) -> str:
    """Say how many of the `total` rows were chosen, how, and with which scores."""
    action = "Dropped" if options.drop else "Selected"
    how = "from the bottom" if options.bottom else "from the top"
    if options.random:
        how = f"at random (seed {options.seed or 0})"
    if tokens is not None:
        how += f", with {format_count(int(tokens[rows].sum()), 'token')}"
    return (
        f"{action} {len(rows):,} of {format_count(total, 'row')} ({len(rows) / total:.1%}) {how}. "
        f"Their scores run from {scores.max():.4g} to {scores.min():.4g}."
    )


def quota_line(groups: np.ndarray, names: list[str]) -> str:
    """Say how many rows each group picked under --quota. `groups` has the group of each selected row."""
    counts = Counter(groups.tolist())
    shares = ", ".join(f"{counts[group]:,} by {name}" for group, name in enumerate(names))
    return one_line(f"Rows picked by each of {format_count(len(names), 'group')}: {shares}.", 400)


class RowMix:
    """Counts the selected rows and all rows by file, and by their value in a column such as `source`.

    The column is the one that --mix-by names, or else the first of the usual ones that the data has.
    """

    def __init__(self, files: list[str], column: str | None) -> None:
        self._files, self._column = files, column
        self._candidates = [normalize_name(column)] if column else list(DEFAULT_GROUP_COLUMNS)
        self._columns_seen: set[str] = set()
        # For each column, or None for the file: the counts among the selected rows and among all rows.
        self._counts: dict[str | None, tuple[Counter, Counter]] = defaultdict(lambda: (Counter(), Counter()))

    def add(self, row: Row, selected: bool) -> None:
        if len(self._columns_seen) < _MAX_VALUES:
            self._columns_seen.update(row.values)
        values: dict[str | None, str] = {None: self._files[row.source]}
        for key, cell in row.values.items():
            column = normalize_name(key)
            if column in self._candidates and not is_missing(cell):
                values[column] = group_name_of(cell)[:200]
        for counted_by, value in values.items():
            selected_counts, all_counts = self._counts[counted_by]
            if value in all_counts or len(all_counts) < _MAX_VALUES:
                all_counts[value] += 1
                if selected:
                    selected_counts[value] += 1

    def tables(self, selected: int, total: int) -> list[Table]:
        """Return a table by file, if there are several files, and a table by the column."""
        column = next((name for name in self._candidates if name in self._counts), None)
        if self._column and not column:
            raise GradattrError(
                f"--mix-by names {self._column}, which no row has. Columns: {format_list(sorted(self._columns_seen))}."
                + did_you_mean(self._column, self._columns_seen)
            )
        tables = []
        if len(self._files) > 1:
            tables.append(_share_table("file", *self._counts[None], selected, total))
        if column:
            tables.append(_share_table(column, *self._counts[column], selected, total))
        return tables


def best_group_tables(scores: Scores, rows: np.ndarray, *, from_top: bool) -> list[str]:
    """For scores from --aggregate group-max, show how many rows owe their score to each group of targets."""
    source, method = scores.source, scores.source.method
    if not method.groups:
        return []
    best = np.concatenate([np.asarray(block.best_groups) for block in source.blocks()])[scores.usable]
    is_selected = np.isin(source.train.origins(), rows)[scores.usable]
    targets = source.with_short_names().targets
    lines = []
    for target, names, weight, groups in zip(targets, method.groups, method.weights, best.T, strict=True):
        selected_counts = Counter(names[group] for group in groups[is_selected] if group >= 0)
        all_counts = Counter(dict.fromkeys(names, 0))
        all_counts.update(names[group] for group in groups if group >= 0)
        title = f"best {method.group_by} in {target.name}"
        lines += _share_table(title, selected_counts, all_counts, int(is_selected.sum()), len(groups)).lines("selected")
        missed = [name for name in names if not selected_counts[name]]
        if missed and from_top and weight > 0:
            lines.append(
                f"No row was selected for {format_count(len(missed), 'group')}: {one_line(format_list(missed), 200)}. "
                "To let groups take turns, score without --aggregate, and select with --quota --group-by."
            )
    return lines


def length_table(tokens: np.ndarray, rows: np.ndarray) -> Table:
    """Compare the lengths of the selected rows with those of all rows, which shows a bias towards short rows."""
    statistics: dict[str, Callable] = {"mean": np.mean, "shortest": np.min, "median": np.median, "longest": np.max}
    cells = [(name, f"{compute(tokens[rows]):,.0f}", f"{compute(tokens):,.0f}") for name, compute in statistics.items()]
    return Table("tokens per row", cells)


def _share_table(title: str, selected_counts: Counter, all_counts: Counter, selected: int, total: int) -> Table:
    """Show the most common values' shares of the `selected` rows and of the `total` rows."""
    values = sorted(all_counts, key=lambda value: (-selected_counts[value], -all_counts[value]))[:_MAX_TABLE_LINES]
    counts = [(value, selected_counts[value], all_counts[value]) for value in values]
    other_rows = total - sum(all_counts[value] for value in values)
    if other_rows:
        counts.append(("(other or none)", selected - sum(selected_counts[value] for value in values), other_rows))
    cells = [
        (value, f"{in_selection / selected:.1%}", f"{in_all / total:.1%}") for value, in_selection, in_all in counts
    ]
    return Table(title, cells)
