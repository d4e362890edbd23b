"""Copies rows of the data to an output file without changing them, for `select`.

Parsing loses the digits of a long decimal, a file's delimiter and a column's Arrow type, so rows are copied from the
source's text or record batches. Row numbers count from 0 over all sources, including bad rows and those past --limit.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

from gradattr.data.formats.compression import open_decompressed
from gradattr.data.formats.json_files import json_layout, split_json
from gradattr.data.formats.readers import kind_of, suffix_of
from gradattr.data.formats.source import Source
from gradattr.data.formats.text_files import TextFile
from gradattr.data.rows import Row, Rows
from gradattr.data.validation import BadRow
from gradattr.errors import GradattrError

_ROW_GROUP_BYTES = 64_000_000


def can_copy_text(rows: Rows, out: Path) -> bool:
    """Whether the data is one text file of the same type as `out`, or several that can be joined end to end."""
    if not all(source.file and suffix_of(source.file.path) == suffix_of(out) for source in rows.readers):
        return False
    if len(rows.readers) == 1:
        return True
    layouts = {_joinable_layout(rows, source) for source in rows.readers}
    return len(layouts) == 1 and None not in layouts


def copy_text(rows: Rows, dropped: Collection[int], file: BinaryIO) -> None:
    """Copy the files, byte for byte, except for the dropped rows. Tables after the first lose their header."""
    if (first := rows.readers[0]).kind == "json" and first.file and json_layout(first.file):
        writer = codecs.getwriter(first.file.encoding)(file, "surrogateescape")
        for piece in _json_without(first.file, dropped):
            writer.write(piece)
        return
    spans: list[dict[int, int]] = [{} for _ in rows.readers]  # of each source: first line -> number of lines
    for number, row in enumerate(islice(rows.unlimited(), max(dropped, default=-1) + 1)):
        if number in dropped:
            spans[row.source][row.line] = (row.text or "").removesuffix("\n").count("\n") + 1
    last_piece = "\n"
    for index, source in enumerate(rows.readers):
        assert source.file
        header = {1: len(header_lines(source))} if index and source.kind == "table" else {}
        pieces = _lines_without(source.file, spans[index] | header)
        writer = codecs.getwriter(source.file.encoding)(file, "surrogateescape")
        for position, piece in enumerate(pieces):
            if index and not position:
                by_paragraph = source.kind == "text" and _text_rows(rows, source) == "paragraph"
                separator = "" if last_piece.endswith(("\n", "\r")) else "\n"
                if by_paragraph:
                    separator += "\n"
                piece = separator + piece.removeprefix("\ufeff")
            writer.write(piece)
            last_piece = piece


def _joinable_layout(rows: Rows, source: Source) -> tuple[Any, ...] | None:
    """Return what files must have in common to be concatenated, or None if this file cannot be."""
    assert source.file
    if source.kind == "table":
        layout: Any = tuple(header_lines(source))
    elif source.kind == "json":
        layout = json_layout(source.file) is None
    else:
        unit = _text_rows(rows, source)
        layout = None if unit == "file" else unit
    return (source.kind, source.file.encoding, layout) if layout else None


def _text_rows(rows: Rows, source: Source) -> str:
    return rows.options.for_file(source.options).text_rows


def header_lines(source: Source) -> list[str]:
    """The lines of a table that come before its first row."""
    assert source.file
    first_row = next(source.read(), None)
    return list(islice(source.file.lines(), first_row.line - 1 if first_row else None))


def _lines_without(file: TextFile, spans: Mapping[int, int]) -> Iterator[str]:
    """Yield the file's lines except those in `spans` (first line -> count) and the blank lines that follow them."""
    with file.open(verbatim=True) as (stream, _):
        resume_at, dropping = 0, False
        for number, line in enumerate(stream, 1):
            if number == 1 and line.startswith("\ufeff"):
                yield "\ufeff"
                line = line[1:]
            if number in spans:
                resume_at = number + spans[number]
            dropping = number < resume_at or (dropping and not line.strip())
            if not dropping:
                yield line


def _json_without(file: TextFile, dropped: Collection[int]) -> Iterator[str]:
    """Yield the text of a JSON array or sequence of objects, without the dropped rows and their separators."""
    layout, any_kept = json_layout(file), False
    assert layout
    for number, (_, before, text) in enumerate(split_json(file, layout, verbatim=True)):
        is_kept = bool(text) and number not in dropped
        # The first row's gap is the opening, and the end's is the closing. The others are separators.
        if not number or not text or (is_kept and any_kept):
            yield before
        if is_kept:
            any_kept = True
            yield text


def json_line(rows: Rows, row: Row, added: Mapping[str, Any]) -> bytes | None:
    """Return the original text of a JSON row on one line, with the added columns. Returns None for any other row."""
    if rows.readers[row.source].kind != "json" or not row.text or (added and not row.text.endswith("}")):
        return None
    text = " ".join(line.strip(" \t") for line in row.text.split("\n"))  # a JSON string holds no line break
    if added:
        text = text[:-1] + (", " if row.values else "") + json.dumps(added, ensure_ascii=False)[1:]
    return text.encode(errors="surrogateescape")


def exact_values(rows: Rows, row: Row) -> dict[str, Any]:
    """Return the row's values for writing in another format. Raises BadRow if parsing lost information."""
    if row.fault:
        raise BadRow(row.fault)
    if rows.readers[row.source].kind == "json" and row.text and re.search(r"\d[.eE]", row.text):
        json.loads(row.text, parse_float=_check_not_rounded)
    return row.values


def _check_not_rounded(text: str) -> None:
    if Decimal(text) not in (Decimal(repr(float(text))), Decimal(f"{float(text):.17g}")):
        raise BadRow(f"the number {text:.60} would be rounded")


def can_copy_arrow(rows: Rows, out: Path) -> bool:
    return kind_of(out) in ("parquet", "arrow") and all(source.batches for source in rows.readers)


def copy_arrow(rows: Rows, dropped: Collection[int], file: BinaryIO, out: Path) -> None:
    """Write all rows but the dropped ones as Parquet or Arrow, in the data's own schema."""

    def kept_batches() -> Iterator[Any]:
        for start, batch in _numbered_batches(rows):
            # Slices, because pyarrow cannot filter every type.
            cuts = [-1, *(position for position in range(len(batch)) if start + position in dropped), len(batch)]
            yield from (batch[before + 1 : after] for before, after in pairwise(cuts) if after > before + 1)

    _write_batches(rows, kept_batches(), {}, file, out)


def copy_arrow_rows(
    rows: Rows, numbers: Sequence[int], added: Mapping[str, list[Any]], file: BinaryIO, out: Path
) -> None:
    """Write these rows in this order, in the data's own schema followed by the added columns."""
    import pyarrow

    chosen: dict[int, Any] = dict.fromkeys(numbers)
    for start, batch in _numbered_batches(rows):
        if positions := [position for position in range(len(batch)) if start + position in chosen]:
            copy = pyarrow.concat_batches(
                [batch.slice(position, 1) for position in positions]
            )  # so that `batch` can be freed
            chosen.update((start + position, copy.slice(index, 1)) for index, position in enumerate(positions))
    _write_batches(rows, chosen.values(), added, file, out)


def _numbered_batches(rows: Rows) -> Iterator[tuple[int, Any]]:
    start = 0
    for source in rows.readers:
        assert source.batches
        for batch in source.batches():
            yield start, batch
            start += len(batch)


def _write_batches(
    rows: Rows, batches: Iterable[Any], added: Mapping[str, list[Any]], file: BinaryIO, out: Path
) -> None:
    import pyarrow

    try:
        first_batches = (batch for source in rows.readers if source.batches for batch in islice(source.batches(), 1))
        empty = pyarrow.unify_schemas([batch.schema for batch in first_batches]).empty_table()
        columns = {name: pyarrow.array(cells) for name, cells in added.items()}

        def with_all_columns(group: list[Any], start: int) -> Any:
            """A column that only other files have is filled with nulls."""
            tables = [pyarrow.Table.from_batches(same) for _, same in groupby(group, lambda batch: batch.schema)]
            table = pyarrow.concat_tables([empty, *tables], promote_options="default").combine_chunks()
            for name, cells in columns.items():
                table = table.append_column(name, cells[start : start + len(table)])
            return table

        with _writer_class(rows.readers[0], out)(file, with_all_columns([], 0).schema) as writer:
            written = 0
            for group in _row_groups(batches):
                table = with_all_columns(group, written)
                writer.write_table(table)
                written += len(table)
    except pyarrow.ArrowException as error:
        raise GradattrError(
            f"{out} cannot hold these rows in their own types ({str(error)[:300]}). Give an --out that ends in .jsonl."
        ) from None


def _writer_class(source: Source, out: Path) -> Any:
    """Return the pyarrow writer for `out`. The suffix .arrow allows either layout, so the source's is kept."""
    import pyarrow.parquet

    if kind_of(out) == "parquet":
        return pyarrow.parquet.ParquetWriter
    is_file_layout = suffix_of(out) == ".feather"
    if suffix_of(out) == ".arrow" and source.kind == "arrow" and source.path:
        with open_decompressed(source.name, Path(source.path)) as (stream, _):
            is_file_layout = stream.read(6) == b"ARROW1"
    return pyarrow.ipc.new_file if is_file_layout else pyarrow.ipc.new_stream


def _row_groups(batches: Iterable[Any]) -> Iterator[list[Any]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
