"""The file that `select` writes: the chosen rows or, with --drop, all the others.

Rows are copied by data/copying.py if the output's format allows. Otherwise they are converted, or refused if that would
lose something.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from gradattr.attribution.score_files import refuse_formulas, write_table
from gradattr.config.data import COLUMN_OPTIONS
from gradattr.config.score import TABLE_SUFFIXES
from gradattr.data import BadRow, Row, Rows, copying
from gradattr.data.compression import compressing, without_compression
from gradattr.data.readers import suffix_of
from gradattr.data.standard_columns import in_standard_columns
from gradattr.errors import GradattrError
from gradattr.store.source_rows import SourceRows

COPIED_KINDS = ("parquet", "json", "table", "text")

# Each row to write, with the columns that are added to it. It may be called more than once.
RowsToWrite = Callable[[], Iterable[tuple[Row, dict[str, Any]]]]


def write_remaining(file: BinaryIO, out: Path, originals: SourceRows, dropped: set[int]) -> int:
    """Write every row of the data but the dropped ones, including those past --limit, and return their number."""
    rows = originals.rows
    if not dropped:  # otherwise, reading the dropped rows has already shown that this is the data that was scored
        sum(1 for _ in originals)

    def remaining() -> Iterator[tuple[Row, dict[str, Any]]]:
        return ((row, {}) for number, row in enumerate(rows.unlimited()) if number not in dropped)

    count = sum(1 for _ in remaining()) if rows.options.limit else originals.count - len(dropped)
    with compressing(file, out) as stream:
        if not _files_differ(rows) and copying.can_copy_text(rows, out):
            if rows.readers[0].kind == "table":
                refuse_formulas(_table_cells(rows, (row for row, _ in remaining())), out)
            copying.copy_text(rows, dropped, stream)
        elif not _files_differ(rows) and copying.can_copy_arrow(rows, out):
            copying.copy_arrow(rows, dropped, stream, out)
        else:
            _convert(stream, out, rows, remaining)
    return count


def write_selected(
    file: BinaryIO, out: Path, originals: SourceRows, numbers: Sequence[int], added: Mapping[str, list[Any]]
) -> None:
    """Write these rows in this order. `added` has further columns, with one cell for each of them."""
    rows, wanted = originals.rows, set(numbers)
    found = {number: row for number, row in enumerate(islice(rows, max(wanted) + 1)) if number in wanted}
    chosen = [(found[number], {name: cells[at] for name, cells in added.items()}) for at, number in enumerate(numbers)]
    with compressing(file, out) as stream:
        if not _files_differ(rows) and copying.can_copy_arrow(rows, out):
            copying.copy_arrow_rows(rows, numbers, added, stream, out)
        else:
            _convert(stream, out, rows, lambda: chosen)


def _table_cells(rows: Rows, kept: Iterable[Row]) -> Iterator[str]:
    """Every cell that a copy will have, including those of the title, the header and unreadable rows."""

    def split(text: str) -> list[str]:
        return [cell.strip('"') for cell in re.split(r"[,;|\t\n]", text)]

    yield from split("".join(copying.header_lines(rows.readers[0])))
    for row in kept:
        yield from split(row.text or "") if row.fault else row.values.values()


def _files_differ(rows: Rows) -> bool:
    """Whether --file-options reads the files' columns in different ways, which it cannot do for one joined file."""
    options = [rows.options.for_file(source.options) for source in rows.readers]
    return any(getattr(other, key) != getattr(options[0], key) for other in options for key in COLUMN_OPTIONS)


def _convert(file: BinaryIO, out: Path, rows: Rows, to_write: RowsToWrite) -> None:
    suffix, standardize = suffix_of(out), _files_differ(rows)
    if suffix not in TABLE_SUFFIXES:
        raise GradattrError(f"These rows cannot be written as {out.name}. Give an --out that ends in .jsonl.")

    def record(row: Row, added: dict[str, Any]) -> dict[str, Any]:
        try:
            values = copying.exact_values(rows, row)
        except BadRow as fault:
            remedy = f" {out} cannot hold this row as it is. Correct it, or give an --out of the data's own file type."
            raise rows.refusal(row, fault, remedy) from None
        return (standardize and in_standard_columns(rows, row) or values) | added

    def json_line(row: Row, added: dict[str, Any]) -> bytes:
        values = standardize and in_standard_columns(rows, row) or row.values
        is_unchanged = values is row.values or all(values.get(key) is cell for key, cell in row.values.items())
        # A line of JSON Lines may be unreadable, but an array must be valid as a whole.
        if is_unchanged and (suffix == ".jsonl" or not row.fault):
            new_columns = {key: cell for key, cell in values.items() if key not in row.values}
            if line := copying.json_line(rows, row, new_columns | added):
                return line
        write_table(buffer := io.BytesIO(), without_compression(out).with_suffix(".jsonl"), [], [record(row, added)])
        return buffer.getvalue().removesuffix(b"\n")

    if suffix == ".jsonl":
        for item in to_write():
            file.write(json_line(*item) + b"\n")
    elif suffix == ".json":
        file.write(b"[")
        for at, item in enumerate(to_write()):
            file.write((b",\n" if at else b"\n") + json_line(*item))
        file.write(b"\n]\n")
    else:
        names = dict.fromkeys(column for item in to_write() for column in record(*item))
        columns = sorted(names, key=lambda column: column.startswith("gradattr_"))
        write_table(file, without_compression(out), columns, (record(*item) for item in to_write()))
