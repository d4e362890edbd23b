"""Turns scores into a `Selection` of rows from the original data, for `gradattr select` and `gradattr run`.

`ranking.py` decides which rows to take, `summary.py` describes them, and `writing.py` writes the output file.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.picking.near_duplicates import duplicate_filter_for
from gradattr.attribution.scores import Scores
from gradattr.config.score import SelectOptions
from gradattr.data import Row
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.source_rows import SourceRows
from gradattr.utils.console import format_count, note, printable
from gradattr.utils.outputs import check_output, output_file
from gradattr.workflows.select import summary
from gradattr.workflows.select.ranking import average_over_chunks, pick_rows, values_to_rank
from gradattr.workflows.select.writing import write_remaining, write_selected


@dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """The rows that `gradattr.select` chose, in order of rank. With `drop=True`, these are the rows to leave out.

    Printing a selection shows a report that compares it with all of the data. With `drop=True` on a token score file,
    it has one entry for each masked token, and `records` has each token's `row`, `position`, `text` and `score`.

    Attributes:
        rows: The row numbers in the data, counted from 0.
        scores: The score of each of those rows.
        records: Each row as a dict of its columns, followed by `gradattr_row` and `gradattr_score`.

    Example:
        selection = gradattr.select("scores.npy", count=100)
        print(selection.records[0])
    """

    rows: np.ndarray
    scores: np.ndarray
    records: list[dict[str, Any]]
    _report: str

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return self._report


def select_rows(scores: Scores, options: SelectOptions) -> Selection:
    """Choose the rows that the options ask for, read them from the data, describe them, and write --out."""
    values, group_names = values_to_rank(scores, options)
    train, usable = scores.source.train, scores.usable
    tokens = train.fact("tokens")
    if options.tokens and tokens is None:
        raise GradattrError(
            f"--tokens needs token counts, which {scores.source.name} does not record. Use --count or --fraction."
        )
    is_chunked = not np.array_equal(train.origins(), np.arange(train.count))
    if is_chunked:
        values, usable, tokens = average_over_chunks(values, usable, train)

    data = SourceRows(train, options.data, "--data")
    out = as_path(options.out) if options.out else None
    if out:
        check_output(out, overwrite=True)
    distinct = duplicate_filter_for(data, options.dedupe) if options.dedupe else None
    picks = pick_rows(values, len(group_names) or 1, usable, tokens, distinct, options)

    # A recorded run may have scored sequences that match no row of the data. They are numbered after its last row.
    in_data = [pick for pick in picks if pick.row < data.count]
    if len(in_data) < len(picks):
        unmatched = format_count(len(picks) - len(in_data), "recorded sequence")
        note(f"The selection leaves out {unmatched} of the run that cannot be found in the data.")
    if not in_data:
        reason = "No row of the data was chosen" if picks else f"No row reaches --threshold {options.threshold:g}"
        if not options.drop:
            raise GradattrError(f"{reason}, so there is nothing to select.")
        if out:
            _save_remaining(data, set(), out, options.overwrite)
        return Selection(np.zeros(0, int), np.zeros(0), [], f"{reason}, so none is dropped.")
    rows, groups, row_scores = map(np.array, zip(*in_data, strict=True))
    usable = usable[: data.count]

    added = {"row": rows.tolist(), "score": row_scores.tolist()}
    if group_names:
        added["group"] = [group_names[group] for group in groups]
    mix = summary.RowMix([str(source["name"]) for source in data.rows.sources], options.mix_by)
    chosen = _read_chosen(data, rows.tolist(), mix)
    added = _name_added_columns(added, {column for row in chosen.values() for column in row.values})
    records = [
        row.values | {name: cells[index] for name, cells in added.items()} for index, row in enumerate(chosen.values())
    ]

    lines = [summary.headline(rows, row_scores, len(usable), tokens, options)]
    if not usable.all():
        unusable = f"{format_count(int((~usable).sum()), 'row')} with no {scores.source.method.needs}"
        lines.append(f"{'Kept' if options.drop else 'Never selected'}: {unusable}.")
    if distinct:
        lines.append(f"Passed over: {format_count(distinct.refused, 'near-duplicate')}.")
    if group_names:
        lines.append(summary.quota_line(groups, group_names))
    if not options.drop:
        lines += summary.best_group_tables(scores, rows, from_top=not (options.random or options.bottom))
    tables = mix.tables(len(rows), len(usable))
    if tokens is not None:
        tables.append(summary.length_table(tokens[: data.count], rows))
    for table in tables:
        lines += table.lines("dropped" if options.drop else "selected")

    if out and options.drop:
        _save_remaining(data, set(chosen), out, options.overwrite)
    elif out:
        _save_selected(data, chosen, added, out, options.overwrite)
    return Selection(rows, row_scores, records, printable("\n".join(lines), keep="\n"))


def _save_remaining(data: SourceRows, dropped: set[int], out: Path, overwrite: bool) -> None:
    with output_file(out, overwrite=overwrite) as file:
        kept = write_remaining(file, out, data, dropped)
    note(f"Wrote the other {format_count(kept, 'row')} to {out}.")


def _save_selected(
    data: SourceRows, chosen: dict[int, Row], added: dict[str, list[Any]], out: Path, overwrite: bool
) -> None:
    with output_file(out, overwrite=overwrite) as file:
        write_selected(file, out, data.rows, chosen, added)
    note(f"Wrote {format_count(len(chosen), 'row')} to {out}.")
    cells = (cell for row in chosen.values() for cell in row.values.values())
    if out.suffix.lower() == ".csv" and any(isinstance(cell, (dict, list)) for cell in cells):
        note(f"{out} holds lists and objects as JSON text. A .jsonl or .parquet file would keep them as they are.")


def _read_chosen(data: SourceRows, numbers: list[int], mix: summary.RowMix) -> dict[int, Row]:
    """Return the rows with these numbers, in that order. The same pass over the data counts every row in `mix`."""
    wanted, found = set(numbers), {}
    for number, row in enumerate(data):
        mix.add(row, number in wanted)
        if number in wanted:
            found[number] = row
    return {number: found[number] for number in numbers}


def _name_added_columns(added: dict[str, list[Any]], present: set[str]) -> dict[str, list[Any]]:
    """Prefix the names with `gradattr_`, and number them if the data is an earlier selection that already has them."""
    number, suffix = 1, ""
    while any(f"gradattr_{name}{suffix}" in present for name in added):
        number += 1
        suffix = f"_{number}"
    return {f"gradattr_{name}{suffix}": cells for name, cells in added.items()}
