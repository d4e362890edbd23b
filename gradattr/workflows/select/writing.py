"""Writes the output file of `gradattr select`: the chosen rows or, with --drop, all the others.

Rows are copied unchanged (by data/copying.py) if the output has the data's format. Otherwise they are converted, and
a row that the conversion would alter is refused.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from gradattr.attribution.score_tables import check_no_formulas, write_table
from gradattr.config.data import COLUMN_OPTIONS
from gradattr.config.score import TABLE_SUFFIXES
from gradattr.data import BadRow, Row, Rows, copying
from gradattr.data.formats.compression import compressing, without_compression
from gradattr.data.formats.readers import suffix_of
from gradattr.data.standard_columns import in_standard_columns
from gradattr.errors import GradattrError
from gradattr.store.source_rows import SourceRows

# The kinds of data file that --drop can copy without converting the rows.
COPIED_KINDS = ("parquet", "json", "table", "text")

# A function that yields each row to write, with the columns to add to it. It may be called more than once.
RowsToWrite = Callable[[], Iterable[tuple[Row, dict[str, Any]]]]


def write_remaining(file: BinaryIO, out: Path, data: SourceRows, dropped: set[int]) -> int:
    """Write every row of the data but the dropped ones, including those past --limit, and return their number."""
    rows = data.rows
    if not dropped:
        # Reading the data checks that it is what was scored. If rows were dropped, it has already been read.
        sum(1 for _ in data)

    def remaining() -> Iterator[tuple[Row, dict[str, Any]]]:
        return ((row, {}) for number, row in enumerate(rows.unlimited()) if number not in dropped)

    count = sum(1 for _ in remaining()) if rows.options.limit else data.count - len(dropped)
    with compressing(file, out) as stream:
        if not _has_mixed_column_options(rows) and copying.can_copy_text(rows, out):
            if rows.readers[0].kind == "table":
                check_no_formulas(_table_cells(rows, (row for row, _ in remaining())), out)
            copying.copy_text(rows, dropped, stream)
        elif not _has_mixed_column_options(rows) and copying.can_copy_arrow(rows, out):
            copying.copy_arrow(rows, dropped, stream, out)
        else:
            _write_converted(stream, out, rows, remaining)
    return count


def write_selected(
    file: BinaryIO, out: Path, rows: Rows, chosen: Mapping[int, Row], added: Mapping[str, list[Any]]
) -> None:
    """Write the `chosen` rows, which are keyed by number. `added` has further columns, with one cell for each row."""

    def selected() -> Iterator[tuple[Row, dict[str, Any]]]:
        for index, row in enumerate(chosen.values()):
            yield row, {name: cells[index] for name, cells in added.items()}

    with compressing(file, out) as stream:
        if not _has_mixed_column_options(rows) and copying.can_copy_arrow(rows, out):
            copying.copy_arrow_rows(rows, list(chosen), added, stream, out)
        else:
            _write_converted(stream, out, rows, selected)


def _table_cells(rows: Rows, kept: Iterable[Row]) -> Iterator[str]:
    """Yield every cell that a copy of a CSV file will have, including those of its header and of unreadable rows."""

    def split(text: str) -> list[str]:
        return [cell.strip('"') for cell in re.split(r"[,;|\t\n]", text)]

    yield from split("".join(copying.header_lines(rows.readers[0])))
    for row in kept:
        if row.fault:
            yield from split(row.text or "")
        else:
            yield from row.values.values()


def _has_mixed_column_options(rows: Rows) -> bool:
    """Return whether --file-options maps the files' columns differently, so that the output needs standard ones."""
    options = [rows.options.for_file(source.options) for source in rows.readers]
    return any(getattr(other, key) != getattr(options[0], key) for other in options for key in COLUMN_OPTIONS)


def _write_converted(file: BinaryIO, out: Path, rows: Rows, to_write: RowsToWrite) -> None:
    """Write the rows in the format that the suffix of `out` names."""
    suffix, standardize = suffix_of(out), _has_mixed_column_options(rows)
    if suffix not in TABLE_SUFFIXES:
        raise GradattrError(f"These rows cannot be written as {out.name}. Give an --out that ends in .jsonl.")

    def with_standard_columns(row: Row, values: dict[str, Any]) -> dict[str, Any]:
        standard = in_standard_columns(rows, row) if standardize else None
        return standard or values

    def record(row: Row, added: dict[str, Any]) -> dict[str, Any]:
        try:
            values = copying.exact_values(rows, row)
        except BadRow as fault:
            remedy = f" {out} cannot hold this row as it is. Correct it, or give an --out of the data's own file type."
            raise rows.refusal(row, fault, remedy) from None
        return with_standard_columns(row, values) | added

    def json_line(row: Row, added: dict[str, Any]) -> bytes:
        values = with_standard_columns(row, row.values)
        is_unchanged = values is row.values or all(values.get(key) is cell for key, cell in row.values.items())
        # Copy the original text if possible. A malformed row may stay in JSON Lines, but would break a JSON array.
        if is_unchanged and (suffix == ".jsonl" or not row.fault):
            new_columns = {key: cell for key, cell in values.items() if key not in row.values}
            line = copying.json_line(rows, row, new_columns | added)
            if line:
                return line
        buffer = io.BytesIO()
        write_table(buffer, without_compression(out).with_suffix(".jsonl"), [], [record(row, added)])
        return buffer.getvalue().removesuffix(b"\n")

    if suffix == ".jsonl":
        for item in to_write():
            file.write(json_line(*item) + b"\n")
    elif suffix == ".json":
        file.write(b"[")
        for index, item in enumerate(to_write()):
            file.write((b",\n" if index else b"\n") + json_line(*item))
        file.write(b"\n]\n")
    else:
        names = dict.fromkeys(column for item in to_write() for column in record(*item))
        columns = sorted(names, key=lambda column: column.startswith("gradattr_"))
        write_table(file, without_compression(out), columns, (record(*item) for item in to_write()))
