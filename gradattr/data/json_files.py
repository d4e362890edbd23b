"""Rows out of JSON Lines, indented objects or one array."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from gradattr.data.compression import Allowance
from gradattr.data.text_files import RawRow, TextFile
from gradattr.data.validation import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRow, too_deep
from gradattr.errors import GradattrError

_JSON_BLOCK = 1 << 16
_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\s*\{\s*"(data|rows|records|examples|items|instances)"\s*:\s*(?=\[\s*\{)')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen: set[str] = set()
        for key, value in pairs:
            if key in seen or value != values[key]:
                raise BadRow(f"the key {key!r:.40} is given twice. Remove one")
            seen.add(key)
    return values


_STRICT = json.JSONDecoder(object_pairs_hook=_without_repeats)
_LENIENT = json.JSONDecoder()


def parse_json(text: str) -> Any:
    try:
        value = _STRICT.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg}: column {error.colno})") from None
    except ValueError:
        raise BadRow("a number has too many digits. Put it in quotes") from None
    if text.count("[") + text.count("{") > MAX_NESTING and too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def has_rows_on_own_lines(file: TextFile) -> bool:
    """Whether nothing stands around the rows, as an array's brackets do."""
    with file.open() as (stream, _):
        head = stream.read(_JSON_BLOCK)
    return not (head.lstrip().startswith("[") or (_WRAPPER.match(head) and _is_one_value(file)))


def read_json(file: TextFile) -> Iterator[RawRow]:
    """JSON Lines, indented objects or one array. The content tells which it is, not the name."""
    with file.open() as (stream, _):
        head = stream.read(_JSON_BLOCK)
    wrapper = _WRAPPER.match(head)
    if head.lstrip().startswith("["):
        return _read_json_array(file, None)
    if wrapper and _is_one_value(file):
        file.note(f"reading the rows under its key {wrapper[1]}.")
        return _read_json_array(file, wrapper.end())
    return _read_json_objects(file) if _is_indented(head) else _read_json_lines(file)


def _is_one_value(file: TextFile) -> bool:
    """As against JSON Lines whose rows happen to begin like a wrapper."""
    with file.open() as (stream, _):
        first = stream.readline(MAX_ROW_CHARACTERS)
        return not (first.rstrip().endswith("}") and stream.read(_JSON_BLOCK).lstrip().startswith("{"))


def _is_indented(head: str) -> bool:
    """Whether the first object goes on over several lines."""
    lines = list(islice((line for line in head.split("\n") if line.strip()), 2))
    return len(lines) == 2 and lines[0].rstrip().endswith(("{", "[", ",")) and not lines[1].startswith("{")


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except BadRow as fault:
        return fault


def _read_json_lines(file: TextFile) -> Iterator[RawRow]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, _parsed(line.rstrip())


def _read_json_objects(file: TextFile) -> Iterator[RawRow]:
    with file.open() as (stream, allowance):
        values = _JsonStream(file, stream, allowance)
        while values.peek():
            yield values.read_value()


def _read_json_array(file: TextFile, wrapper_length: int | None) -> Iterator[RawRow]:
    with file.open() as (stream, allowance):
        values = _JsonStream(file, stream, allowance)
        values.advance(wrapper_length or 0)
        values.expect("[")
        if values.peek() == "]":
            values.expect("]")
        else:
            yield values.read_value()
            while values.expect(",]") == ",":
                yield values.read_value()
        if wrapper_length is not None:
            values.expect("}", "the rows' key must be the only one. Save the rows as an array or as JSON Lines")
        if values.peek() not in ("", "\x1a"):
            raise file.error(values.line, "more follows the end of the array. Keep one array, or one object a line")


class _JsonStream:
    """Steps from value to value with `raw_decode`, with only the current one in memory.

    ijson gives no line numbers, refuses the NaN that Python writes, and turns a lone surrogate into "?".
    """

    def __init__(self, file: TextFile, stream: IO[str], allowance: Allowance) -> None:
        self._file, self._stream, self._allowance = file, stream, allowance
        self._text, self._at, self.line = stream.read(_JSON_BLOCK), 0, 1

    def advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        line, skipped = self.line, 0
        while True:
            space = _SPACE.match(self._text, self._at)
            end = space.end() if space else self._at
            skipped += end - self._at
            if skipped > MAX_ROW_CHARACTERS:
                raise self._file.error(line, f"over {MAX_ROW_CHARACTERS:,} characters of white space. Remove them")
            self.advance(end)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, allowed: str, cause: str = "") -> str:
        found = self.peek()
        if not found:
            raise self._file.error(self.line, "the JSON ends too early. Is the file whole? Write it again")
        if found not in allowed:
            raise self._file.error(self.line, cause or f"not valid JSON (expected {' or '.join(allowed)})")
        self._at += 1
        return found

    def read_value(self) -> RawRow:
        self._allowance.spend(lines=1)
        self.peek()
        line, end = self.line, self._find_end()
        text = self._text[self._at : end]
        self.advance(end)
        return line, _parsed(text)

    def _find_end(self) -> int:
        while True:
            try:
                end = _LENIENT.raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise self._file.error(self.line, TOO_DEEP) from None
            except ValueError as error:
                # Only a fault at the very end of the buffer can be cured by reading on.
                cut_short = "Unterminated" in str(error) or len(self._text) - getattr(error, "pos", 0) < 16
                if not (cut_short and self._read_more()):
                    raise self._invalid(error) from None
                continue
            if end - self._at > MAX_ROW_CHARACTERS:
                raise self._file.error(self.line, TOO_LONG)
            if end < len(self._text) or not self._read_more():
                return end

    def _invalid(self, error: ValueError) -> GradattrError:
        line = self.line + self._text.count("\n", self._at, getattr(error, "pos", self._at))
        return self._file.error(line, f"not valid JSON ({getattr(error, 'msg', 'a number has too many digits')})")

    def _read_more(self) -> bool:
        pending = len(self._text) - self._at
        if pending > MAX_ROW_CHARACTERS:
            raise self._file.error(self.line, TOO_LONG)
        more = self._stream.read(max(_JSON_BLOCK, pending))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
