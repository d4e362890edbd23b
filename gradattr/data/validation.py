"""The limits on a row, the error for a bad one, and notes about rows."""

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


class Remark(NamedTuple):
    """A note that counts rows. `text` follows "3 rows", and its {names} lists the `name` of each."""

    text: str
    name: str


Notes = list[str | Remark]

_held: ContextVar[Notes | None] = ContextVar("held", default=None)


class BadRow(Exception):
    """The cause of a fault in one row. Whoever catches it adds the file and the line."""


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def note(message: str) -> None:
    """As console.note, except inside `capture_notes`."""
    held = _held.get()
    if held is None:
        console.note(message)
    else:
        held.append(message)


def remark(text: str, name: str = "") -> None:
    """About the row whose notes are being held."""
    held = _held.get()
    if held is not None:
        held.append(Remark(text, name))


@contextmanager
def capture_notes() -> Iterator[Notes]:
    """Rows are read ahead and tokenized in other processes, so their notes are held until their turn comes."""
    held: Notes = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
