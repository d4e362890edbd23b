"""Text out of a file in any usual encoding, and the rows of plain text."""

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

from gradattr.data.compression import Allowance, unpacked
from gradattr.data.validation import MAX_ROW_CHARACTERS, TOO_LONG, note
from gradattr.errors import GradattrError
from gradattr.utils import console

_SNIFFED_BYTES = 4 << 20


class RawRow(NamedTuple):
    line: int  # where the row starts in a text file, else its record number
    value: Any  # the row, or the BadRow that says why there is none
    text: str | None = None  # as a text file spells it


@dataclass
class TextFile:
    name: str
    path: Path
    _said: set[str] = field(default_factory=set)

    def note(self, message: str) -> None:
        """Say it once, however often the file is read."""
        if message not in self._said:
            self._said.add(message)
            note(f"{self.name}: {message}")

    def error(self, line: int, cause: str) -> GradattrError:
        return GradattrError(console.printable(f"{self.name}, line {line}: {cause}."))

    @contextmanager
    def open(self, verbatim: bool = False) -> Iterator[tuple[IO[str], Allowance]]:
        """Line ends become \\n unless `verbatim` is set, and a byte-order mark is read as a character.

        Undecodable bytes become lone surrogates, so that only the row that holds them is refused.
        """
        with unpacked(self.name, self.path) as (stream, allowance):
            yield io.TextIOWrapper(stream, self.encoding, "surrogateescape", "" if verbatim else None), allowance

    def lines(self) -> Iterator[str]:
        with self.open() as (stream, allowance):
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.error(number, TOO_LONG)
                allowance.spend(lines=1)
                # Joining files leaves a byte-order mark inside; DOS tools leave an end-of-file mark.
                if line != "\x1a":
                    yield line.removeprefix("\ufeff")

    @cached_property
    def encoding(self) -> str:
        """A codec that neither adds nor removes a byte-order mark, so that text can be written back exactly."""
        with unpacked(self.name, self.path) as (stream, _):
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
    """A row for each line, for each run of lines between blank ones, or for the whole file."""
    numbered = enumerate(file.lines(), 1)
    if unit == "file":
        yield _joined_lines(file, numbered)
        return
    blanks = 0
    for filled, lines in groupby(numbered, key=lambda item: bool(item[1].strip())):
        if not filled:
            blanks += sum(1 for _ in lines)
        elif unit == "paragraph":
            yield _joined_lines(file, lines)
        else:
            yield from (RawRow(number, line.removesuffix("\n"), line) for number, line in lines)
    if blanks and unit == "line":
        file.note(f"passed over {console.format_count(blanks, 'blank line')}.")


def _joined_lines(file: TextFile, lines: Iterator[tuple[int, str]]) -> RawRow:
    text, first = io.StringIO(), 0
    for number, line in lines:
        first = first or number
        text.write(line)
        if text.tell() > MAX_ROW_CHARACTERS:
            raise file.error(first, TOO_LONG)
    return RawRow(first or 1, text.getvalue().removesuffix("\n"), text.getvalue())
