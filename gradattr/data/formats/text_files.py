"""Decodes text files for the JSON and CSV readers, and reads the rows of plain text files."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import charset_normalizer

from gradattr.data.formats.compression import SizeLimit, open_decompressed
from gradattr.data.validation import MAX_ROW_CHARACTERS, TOO_LONG, note
from gradattr.errors import GradattrError
from gradattr.utils import console

_SNIFFED_BYTES = 4 << 20


class RawRow(NamedTuple):
    """One row as a reader yields it, before its columns are interpreted."""

    line: int  # where the row starts in a text file, else its record number
    value: Any  # the row, or the BadRow that says why there is none
    text: str | None = None  # the row's original text, if it comes from a text file


@dataclass
class TextFile:
    """A text file that may be compressed. `name` is how messages refer to it."""

    name: str
    path: Path
    _printed_notes: set[str] = field(default_factory=set)

    def note(self, message: str) -> None:
        """Print a note about this file once, however often the file is read."""
        if message not in self._printed_notes:
            self._printed_notes.add(message)
            note(f"{self.name}: {message}")

    def error(self, line: int, cause: str) -> GradattrError:
        return GradattrError(console.printable(f"{self.name}, line {line}: {cause}."))

    @contextmanager
    def open(self, verbatim: bool = False) -> Iterator[tuple[IO[str], SizeLimit]]:
        """Yield the decoded text and its SizeLimit. Line ends become \\n unless `verbatim` is set.

        A byte-order mark is read as a character. Undecodable bytes become lone surrogates, so that only the row that
        contains them is refused.
        """
        with open_decompressed(self.name, self.path) as (stream, limit):
            yield io.TextIOWrapper(stream, self.encoding, "surrogateescape", "" if verbatim else None), limit

    def lines(self) -> Iterator[str]:
        with self.open() as (stream, limit):
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.error(number, TOO_LONG)
                limit.add(lines=1)
                # Joining files leaves a byte-order mark inside; DOS tools leave an end-of-file mark.
                if line != "\x1a":
                    yield line.removeprefix("\ufeff")

    @cached_property
    def encoding(self) -> str:
        """The file's codec. It never adds or removes a byte-order mark, so text can be written back exactly."""
        with open_decompressed(self.name, self.path) as (stream, _):
            head = stream.read(_SNIFFED_BYTES)
        encoding = json.detect_encoding(head).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):
            return encoding + ("-le" if head[0] == 0xFF else "-be")
        if encoding != "utf-8":
            return encoding
        if head.count(0, 0, 200) > 3:
            raise GradattrError(f"{self.name} is not a text file. Unpack it, or save it as CSV or JSON Lines.")
        # One damaged row must not change how the rest of a UTF-8 file is read.
        if head[: _SNIFFED_BYTES - 3].isascii() or not head.decode(errors="ignore").isascii():
            return "utf-8"
        # charset_normalizer samples the text, and so accepts a few Cyrillic or Japanese words among English ones.
        is_other_script = re.search(rb"[\x80-\xff]{4}", head)
        if is_other_script or not charset_normalizer.from_bytes(head, cp_isolation=["cp1252"], threshold=0.8):
            raise GradattrError(f"{self.name} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
        self.note("not UTF-8, so read as Windows-1252. If it is something else, save it as UTF-8.")
        return "cp1252"


def read_text(file: TextFile, unit: str) -> Iterator[RawRow]:
    """Yield a row for each "line", each "paragraph" or the whole "file", as `unit` says."""
    numbered = enumerate(file.lines(), 1)
    if unit == "file":
        yield _join_lines(file, numbered)
        return
    blanks = 0
    for has_text, lines in groupby(numbered, key=lambda item: bool(item[1].strip())):
        if not has_text:
            blanks += sum(1 for _ in lines)
        elif unit == "paragraph":
            yield _join_lines(file, lines)
        else:
            yield from (RawRow(number, line.removesuffix("\n"), line) for number, line in lines)
    if blanks and unit == "line":
        file.note(f"skipped {console.format_count(blanks, 'blank line')}.")


def _join_lines(file: TextFile, lines: Iterator[tuple[int, str]]) -> RawRow:
    text, first = io.StringIO(), 0
    for number, line in lines:
        first = first or number
        text.write(line)
        if text.tell() > MAX_ROW_CHARACTERS:
            raise file.error(first, TOO_LONG)
    return RawRow(first or 1, text.getvalue().removesuffix("\n"), text.getvalue())
