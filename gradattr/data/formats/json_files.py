"""Reads rows from JSON Lines, a sequence of indented objects, or one JSON array, without loading the whole file."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gradattr.data.formats.text_files import RawRow, TextFile
from gradattr.data.validation import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRow, is_too_deep

_HEAD_CHARACTERS = 1 << 16
_SPACE = r"[\s\ufeff]*"
_WRAPPER = re.compile(rf'{_SPACE}\{{\s*"(data|rows|records|examples|items|instances)"\s*:\s*\[\s*(?=\{{)')


@dataclass(frozen=True)
class JsonLayout:
    """Patterns for the text before the first row, between two rows, and after the last."""

    opening: str
    separator: str
    closing: str


_OBJECTS = JsonLayout(_SPACE, _SPACE, "")
_ARRAY = JsonLayout(rf"{_SPACE}\[\s*", r"\s*,\s*", r"\s*\]")
_WRAPPED_ARRAY = JsonLayout(_WRAPPER.pattern, _ARRAY.separator, r"\s*\]\s*\}")


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen: set[str] = set()
        for key, value in pairs:
            if key in seen or value != values[key]:
                raise BadRow(f"the key {key!r:.40} is given twice. Remove one")
            seen.add(key)
    return values


_STRICT = json.JSONDecoder(object_pairs_hook=_dict_with_unique_keys)
_LENIENT = json.JSONDecoder()


def parse_json(text: str) -> Any:
    """Parse one JSON value. Raises BadRow for invalid JSON, a repeated key or too much nesting."""
    try:
        value = _STRICT.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg}: column {error.colno})") from None
    except ValueError:
        raise BadRow("a number has too many digits. Put it in quotes") from None
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def read_json(file: TextFile) -> Iterator[RawRow]:
    layout = json_layout(file)
    if layout is None:
        texts = ((line, text.rstrip()) for line, text in enumerate(file.lines(), 1))
    else:
        texts = ((line, text) for line, _, text in split_json(file, layout))
    for line, text in texts:
        if text:
            try:
                value = parse_json(text)
            except BadRow as fault:
                value = fault
            yield RawRow(line, value, text)


def json_layout(file: TextFile) -> JsonLayout | None:
    """Detect the layout from the file's content, whatever its suffix. Returns None for JSON Lines."""
    with file.open() as (stream, _):
        head = stream.read(_HEAD_CHARACTERS)
    if re.match(_ARRAY.opening, head):
        return _ARRAY
    with file.open() as (stream, _):
        lines = islice(iter(lambda: stream.readline(MAX_ROW_CHARACTERS), ""), 1000)
        nonblank = (line.rstrip() for line in lines if line.strip())
        first, second = next(nonblank, ""), next(nonblank, "")
    if (wrapper := _WRAPPER.match(head)) and not (first.endswith("}") and second.lstrip().startswith("{")):
        file.note(f"reading the rows under its key {wrapper[1]}.")
        return _WRAPPED_ARRAY
    first_row_continues = first.endswith(("{", "[", ",")) and not second.startswith("{")
    return _OBJECTS if second and first_row_continues else None


def split_json(file: TextFile, layout: JsonLayout, verbatim: bool = False) -> Iterator[tuple[int, str, str]]:
    """Yield each row's line number, the text before it and the row's text, then the file's end with an empty row.

    `select --drop` needs this exact text. ijson gives no positions, and refuses the NaN that Python writes.
    """
    gap_pattern = re.compile(layout.opening)
    separator, closing = re.compile(layout.separator), re.compile(rf"{layout.closing}[\s\x1a]*\Z")
    with file.open(verbatim) as (stream, limit):
        text, position, line, block = "", 0, 1, "?"
        while True:
            # With the longest allowed row always in the buffer, the decoder never sees half of one.
            while block and len(text) - position <= MAX_ROW_CHARACTERS:
                block = stream.read(2 * MAX_ROW_CHARACTERS)
                text, position = text[position:] + block, 0
            gap = gap_pattern.match(text, position)
            # The opening may come directly before the closing, as in [], but a separator may not.
            rest = gap.end() if gap and gap_pattern is not separator else position
            if not block and closing.match(text, rest):
                yield line, text[position:], ""
                return
            if not gap:
                raise file.error(line, "expected a comma, or the end of the array and of the file, after this row")
            start = gap.end()
            line += text.count("\n", position, start)
            try:
                end = _LENIENT.raw_decode(text, start)[1]
            except RecursionError:
                raise file.error(line, TOO_DEEP) from None
            except ValueError as error:
                end = len(text) if "Unterminated" in str(error) else getattr(error, "pos", start)
                if end - position <= MAX_ROW_CHARACTERS:
                    cause = f"not valid JSON ({getattr(error, 'msg', 'a number has too many digits')})"
                    raise file.error(line + text.count("\n", start, end), cause) from None
            if end - position > MAX_ROW_CHARACTERS:
                raise file.error(line, TOO_LONG)
            limit.add(lines=1)
            yield line, gap[0], text[start:end]
            position, line, gap_pattern = end, line + text.count("\n", start, end), separator
