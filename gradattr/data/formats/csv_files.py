"""Reads rows from CSV and TSV files. Every cell stays text, and shapes/cells.py later parses any lists."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gradattr.data.formats.text_files import RawRow, TextFile
from gradattr.data.shapes.schema import normalize_name
from gradattr.data.validation import MAX_ROW_CHARACTERS, TOO_LONG, BadRow
from gradattr.utils import console

MAX_TITLE_LINES = 20
MAX_COLUMNS = 20_000
_SAMPLED_LINES = 1000
_SAMPLED_CHARACTERS = 100_000  # of each line that may be the header
_STRAY_QUOTE = (
    "a quotation mark here is closed on line {}, and the lines between could be one cell or separate rows. "
    'If they are rows, put the two cells in quotes and write each quote inside them as "". '
    "If they are one cell, put the header's names in quotes"
)


@dataclass(frozen=True)
class _TableHeader:
    """A line that may be the header, split at one possible delimiter."""

    line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def count_known(self, known_columns: Collection[str]) -> int:
        return sum(normalize_name(cell.strip(' "')) in known_columns for cell in self.cells)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        others = self.cells[1:]
        return bool(others) and all(re.match(r" \S", cell) for cell in others) and self.cells[0][:1] != " "


def read_table(file: TextFile, known_columns: Collection[str]) -> Iterator[RawRow]:
    """Yield the rows below the header. `known_columns` are names that tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = [line[:_SAMPLED_CHARACTERS] for line in islice(file.lines(), MAX_TITLE_LINES)]
    # A header of one column shows no delimiter, so the name decides.
    header = _find_header(head, known_columns, "\t,;|" if ".tsv" in file.path.name.lower() else ",\t;|")
    if header is None:
        if any(line.strip() for line in file.lines()):
            raise file.error(1, f"no header in the first {MAX_TITLE_LINES} lines. Put the column names at the top")
        return
    if any(line.strip() for line in head[: header.line - 1]):
        file.note(f"the header is on line {header.line}; the lines above it are skipped as a title.")
    dialect = _dialect(file, header)
    records = _Records(file, header.line, dialect)
    empty_rows, trust_quotes = 0, head[header.line - 1].startswith('"')
    try:
        header_cells = next(records)
        columns = _Columns(file, header.line, header_cells)
        for cells in records:
            if not trust_quotes and _may_be_merged(records.lines, header):
                # Tab-separated files are often written with no quoting, so there other quotes prove nothing.
                if header.delimiter == "\t" or not _has_necessary_quotes(_Records(file, header.line, dialect), header):
                    raise file.error(records.line, _STRAY_QUOTE.format(records.line + len(records.lines) - 1))
                trust_quotes = True
            if "".join(cells).strip():
                yield RawRow(records.line, columns.row(cells), "".join(records.lines))
            elif cells:
                empty_rows += 1
    except csv.Error as error:
        quotes = f'broken quoting ({error}). Put the cell in quotes, and write each quote inside it as ""'
        raise file.error(records.line, TOO_LONG if "limit" in str(error) else quotes) from None
    if empty_rows:
        file.note(f"skipped {console.format_count(empty_rows, 'row')} in which every cell is empty.")


class _Records:
    """A csv.reader that tracks the lines of each record and limits its length. csv itself limits only a cell."""

    def __init__(self, file: TextFile, first: int, dialect: dict[str, Any], last: int | None = None) -> None:
        self._file, self.first_line, self._length = file, first, 0
        self._reader = csv.reader(map(self._track_line, islice(file.lines(), first - 1, last)), **dialect)
        self.line = first
        self.lines: list[str] = []  # of the latest record

    def __iter__(self) -> "_Records":
        return self

    def __next__(self) -> list[str]:
        self.line, self.lines, self._length = self.first_line + self._reader.line_num, [], 0
        return next(self._reader)

    def _track_line(self, line: str) -> str:
        self.lines.append(line)
        self._length += len(line)
        if self._length > MAX_ROW_CHARACTERS:
            raise self._file.error(self.line, TOO_LONG)
        return line


def _may_be_merged(lines: list[str], header: _TableHeader) -> bool:
    """Whether one record could as well be several rows, of which the first opens a quote and the last closes one."""
    if len(lines) < 2:
        return False
    delimiter = header.delimiter
    # In a single column, trust the quotes of a CSV file, and those around a list that numpy printed on several lines.
    if header.width < 2 and (delimiter != "\t" or lines[0].startswith('"[')):
        return False

    def has_all_cells(line: str) -> bool:
        return header.width <= line.count(delimiter) + 1 <= len(header.cells)

    def is_prose_or_code(line: str) -> bool:
        return line.startswith(delimiter) or (delimiter != "\t" and not header.is_spaced and f"{delimiter} " in line)

    later_rows = (line for line in lines[1:] if has_all_cells(line) and not is_prose_or_code(line))
    return has_all_cells(lines[0]) and has_all_cells(lines[-1]) and any(later_rows)


def _has_necessary_quotes(records: _Records, header: _TableHeader) -> bool:
    """Whether some record is only a valid row because of its quotes, which shows that the file's writer quotes."""
    with suppress(csv.Error):
        for cells in records:
            is_quoted = len(records.lines) > 1 or any(header.delimiter in cell for cell in cells)
            if is_quoted and not _may_be_merged(records.lines, header):
                return True
    return False


def _find_header(lines: list[str], known_columns: Collection[str], delimiters: str) -> _TableHeader | None:
    """Return the first line that names a known column and has only title lines above it.

    If there is none, return the first line that has several cells, or the first line of a one-column table.
    """
    above: list[_TableHeader] = []
    for number, line in enumerate(lines, 1):
        if re.fullmatch(r'"?sep=."?\s*', line):
            continue
        candidates = [
            _TableHeader(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
            for delimiter in delimiters
        ]
        best = max(candidates, key=lambda header: (header.count_known(known_columns), len(header.cells)))
        known_count = best.count_known(known_columns)
        if known_count > 1 or (known_count and all(title.width < max(best.width, 2) for title in above)):
            return best
        if best.width:
            above.append(best)
    if not above:
        return None
    common_width = Counter(candidate.width for candidate in above).most_common(1)[0][0]
    return next(candidate for candidate in above if candidate.width >= min(common_width, 2))


def _dialect(file: TextFile, header: _TableHeader) -> dict[str, Any]:
    """Return the arguments for csv.reader."""
    dialect = {"delimiter": header.delimiter, "strict": True, "skipinitialspace": header.is_spaced}
    if header.delimiter != "\t":
        return dialect
    # Tab-separated files come both with quoting and without it.
    try:
        for _ in _Records(file, header.line, {"delimiter": "\t", "strict": True}, header.line + _SAMPLED_LINES):
            pass
    except csv.Error as error:
        if "expected after" in str(error):
            file.note("its cells are not quoted, so quotation marks are read as text.")
            return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


class _Columns:
    """The header's column names, which turn each record's cells into a row."""

    def __init__(self, file: TextFile, line: int, header: list[str]) -> None:
        if len(header) > MAX_COLUMNS:
            raise file.error(line, f"a table may have at most {MAX_COLUMNS:,} columns. Remove some")
        self._header, self._names = header, [cell.strip() for cell in header]
        for name, count in Counter(self._names).items():
            if name and count > 1:
                raise file.error(line, f"the header names {name!r:.40} more than once. Rename one")
        self._needed = max((number for number, name in enumerate(self._names, 1) if name), default=0)

    def row(self, cells: list[str]) -> dict[str, str] | BadRow:
        """Pair the cells with their names. An unnamed column, such as the index that pandas writes, is numbered."""
        width = len(self._names)
        if cells == self._header and width > 1:
            return BadRow("the header is repeated. Remove it, or give the joined files separately")
        if len(cells) < self._needed or "".join(cells[width:]).strip():
            cell_count = console.format_count(len(cells), "cell")
            return BadRow(
                f"{cell_count} where the header has {width}. Quote cells that hold the delimiter or a line end"
            )
        pairs = enumerate(zip(self._names, cells, strict=False), 1)
        return {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell}
