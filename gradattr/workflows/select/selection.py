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
    _data: SourceRows | None
    _added: dict[str, list[Any]] | None = None  # the columns that gradattr adds, or None with `drop`

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return self._report

    def __getstate__(self) -> dict[str, Any]:
        # `run` sends its selection to the other ranks. The open data is needed only to write the file.
        return vars(self) | {"_data": None}


def select_rows(scores: Scores, options: SelectOptions) -> Selection:
    """Choose the rows that the options ask for, read them from the data, and describe them."""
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
    if options.out:
        check_output(as_path(options.out), overwrite=True)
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
        return Selection(np.zeros(0, int), np.zeros(0), [], f"{reason}, so none is dropped.", data)
    rows, groups, row_scores = map(np.array, zip(*in_data, strict=True))
    usable = usable[: data.count]

    added = {"row": rows.tolist(), "score": row_scores.tolist()}
    if group_names:
        added["group"] = [group_names[group] for group in groups]
    mix = summary.RowMix([str(source["name"]) for source in data.rows.sources], options.mix_by)
    records = _read_records(data, rows, mix)
    added = _name_added_columns(added, records)
    for index, record in enumerate(records):
        records[index] = record | {name: cells[index] for name, cells in added.items()}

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
    report = printable("\n".join(lines), keep="\n")
    return Selection(rows, row_scores, records, report, data, None if options.drop else added)


def save_selection(selection: Selection, out: Path, overwrite: bool) -> None:
    """Write the selected rows to `out` or, with --drop, all the other rows."""
    assert selection._data
    with output_file(out, overwrite=overwrite) as file:
        if selection._added is None:
            kept = write_remaining(file, out, selection._data, set(selection.rows.tolist()))
        else:
            write_selected(file, out, selection._data, selection.rows.tolist(), selection._added)
    if selection._added is None:
        note(f"Wrote the other {format_count(kept, 'row')} to {out}.")
        return
    note(f"Wrote {format_count(len(selection), 'row')} to {out}.")
    if out.suffix.lower() == ".csv":
        cells = [cell for record in selection.records for cell in record.values()]
        if any(isinstance(cell, (dict, list)) for cell in cells):
            note(f"{out} holds lists and objects as JSON text. A .jsonl or .parquet file would keep them as they are.")


def _read_records(data: SourceRows, rows: np.ndarray, mix: summary.RowMix) -> list[dict[str, Any]]:
    """Return the columns of `rows`, in that order. The same pass over the data counts every row in `mix`."""
    chosen: dict[int, dict[str, Any]] = {row: {} for row in rows.tolist()}
    for number, row in enumerate(data):
        mix.add(row, number in chosen)
        if number in chosen:
            chosen[number] = row.values
    return list(chosen.values())


def _name_added_columns(added: dict[str, list[Any]], records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Prefix the names with `gradattr_`, and number them if the data is an earlier selection that already has them."""
    present = {column for record in records for column in record}
    number, suffix = 1, ""
    while any(f"gradattr_{name}{suffix}" in present for name in added):
        number += 1
        suffix = f"_{number}"
    return {f"gradattr_{name}{suffix}": cells for name, cells in added.items()}
