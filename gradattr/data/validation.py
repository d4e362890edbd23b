"""Size limits for a row, the exception for a row that cannot be read, and notes to the user about rows.

Every part of the data package reports problems through this module.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from gradattr.utils import console

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 1_000
MAX_UNBROKEN_CHARACTERS = 500_000

TOO_LONG = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters. Split it"
TOO_DEEP = f"lists and objects may be nested at most {MAX_NESTING} deep"


class CountedNote(NamedTuple):
    """A note that is printed once for all the rows that it applies to, with their number.

    `text` continues a sentence that starts like "3 rows", and its {names} field lists the `name` from each row.
    """

    text: str
    name: str


Notes = list[CountedNote]

_captured_notes: ContextVar[Notes | None] = ContextVar("captured_notes", default=None)


class BadRow(Exception):
    """One row cannot be read. The message gives the cause, and whoever catches it adds the file and the line."""


def is_too_deep(value: Any) -> bool:
    """Return whether lists and dicts are nested more than MAX_NESTING levels deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def note(message: str) -> None:
    """Print a note about a file, unless `capture_notes` is active."""
    if _captured_notes.get() is None:
        console.note(message)


def count_note(text: str, name: str = "") -> None:
    """Record a CountedNote about the current row. It is discarded unless `capture_notes` is active."""
    captured = _captured_notes.get()
    if captured is not None:
        captured.append(CountedNote(text, name))


@contextmanager
def capture_notes() -> Iterator[Notes]:
    """Collect the CountedNotes of the block in a list, and silence its other notes."""
    captured: Notes = []
    token = _captured_notes.set(captured)
    try:
        yield captured
    finally:
        _captured_notes.reset(token)
