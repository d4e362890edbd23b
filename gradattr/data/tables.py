"""Rows out of CSV and TSV files. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gradattr import console
from gradattr.data.columns import folded
from gradattr.data.records import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Record
from gradattr.data.text_files import TextFile

MAX_TITLE_LINES = 20
_DELIMITERS = ",\t;|"
_SAMPLED_LINES = 1000


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_table(file: TextFile, known_columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(islice(file.lines(), MAX_TITLE_LINES))
    header = _find_header(head, known_columns)
    if header is None:
        if any(line.strip() for line in file.lines()):
            raise file.error(1, f"no header in the first {MAX_TITLE_LINES} lines. Put the column names at the top")
        return
    if any(line.strip() for line in head[: header.line - 1]):
        file.note(f"the header is on line {header.line}; the lines above it are taken for a title.")
    reader = csv.reader(islice(file.lines(), header.line - 1, None), **_dialect(file, header))
    line = header.line
    try:
        written = next(reader)
        names = _names(file, header.line, written)
        line = header.line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _row(names, written, cells)
            line = header.line + reader.line_num
    except csv.Error as error:
        quotes = f'broken quoting ({error}). Put the cell in quotes, and write each quote inside it as ""'
        raise file.error(line, TOO_LONG if "limit" in str(error) else quotes) from None


def _find_header(lines: list[str], known_columns: Collection[str]) -> _Header | None:
    """The first line that names a known column, if what lies above looks like a title; else the first line."""
    above: list[_Header] = []
    for number, line in enumerate(lines, 1):
        if re.fullmatch(r'"?sep=."?\s*', line):
            continue
        readings = [_Header(number, d, next(csv.reader([line], delimiter=d), [])) for d in _DELIMITERS]
        known = {r.delimiter: sum(folded(cell.strip(' "')) in known_columns for cell in r.cells) for r in readings}
        best = max(readings, key=lambda reading: (known[reading.delimiter], len(reading.cells)))
        named = known[best.delimiter]
        if named > 1 or (named and all(title.width < max(best.width, 2) for title in above)):
            return best
        if best.width:
            above.append(best)
    if not above:
        return None
    usual = Counter(reading.width for reading in above).most_common(1)[0][0]
    return next(reading for reading in above if reading.width >= min(usual, 2))


def _dialect(file: TextFile, header: _Header) -> dict[str, Any]:
    spaced = len(header.cells) > 1 and all(re.match(r" \S", cell) for cell in header.cells[1:])
    dialect = {"delimiter": header.delimiter, "strict": True, "skipinitialspace": spaced and header.cells[0][:1] != " "}
    if header.delimiter != "\t":
        return dialect
    # Tab-separated files come both with quoting and without it.
    sample = islice(file.lines(), header.line - 1, header.line + _SAMPLED_LINES)
    reader = csv.reader(sample, delimiter="\t", strict=True)
    try:
        for _ in reader:
            pass
    except csv.Error as error:
        if "expected after" in str(error):
            file.note("its cells are not quoted, so quotation marks are read as text.")
            return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _names(file: TextFile, line: int, cells: list[str]) -> list[str | None]:
    names = [cell.strip() or None for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise file.error(line, f"the header names {name!r:.40} more than once. Rename one")
    return names


def _row(names: list[str | None], header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if cells == header and len(header) > 1:
        return BadRow("the header is repeated. Remove it, or give the joined files separately")
    if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
        found = console.counted(len(cells), "cell")
        return BadRow(f"{found} where the header has {len(names)}. Quote cells that hold the delimiter or a line end")
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell}
