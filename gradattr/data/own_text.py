"""A row's text without what unrelated rows share: roles, metadata, system prompts and the schemas of tools."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from gradattr.data.messages import REASONING, holds_messages, structured
from gradattr.data.rows import Row, Rows
from gradattr.data.schema import CHAT_SETTINGS, normalize_name
from gradattr.data.validation import BadRow, capture_notes

_SPEAKERS = ("role", "from")
# What a message says, as opposed to its ids, times and flags.
_SAID = {
    normalize_name(key) for key in ("content", "value", "text", "parts", "tool_calls", "function_call", *REASONING)
}
_MARKS = {normalize_name(key) for key in ("type", "id", "tool_use_id", "cache_control")}  # on its parts and calls


def own_text(rows: Rows, row: Row, collected: Collection[str]) -> str:
    """Of the columns that were `collected`, or of all if that is not known."""
    cells = [_parsed(row.values[column]) for column in sorted(_columns(rows, row, collected))]
    seen, texts = {cell for cell in cells if isinstance(cell, str)}, []
    for cell in cells:
        own = list(_texts(cell))
        if (
            isinstance(cell, (list, tuple)) and cell and isinstance(cell[0], dict)
        ):  # both sides of a pair may repeat its prompt
            own = [text for text in own if text not in seen]
            seen.update(own)
        texts += own
    return " ".join(texts)


def _columns(rows: Rows, row: Row, collected: Collection[str]) -> list[str]:
    if collected:
        with suppress(BadRow), capture_notes():
            shape = rows.shape(row)
            shared = [column for part, column in shape.extras.items() if part in CHAT_SETTINGS]
            return [column for column in shape.used if column not in shared]
    return [
        name
        for name in row.values
        if (name in collected or not collected) and normalize_name(name) not in CHAT_SETTINGS
    ]


def _parsed(cell: Any) -> Any:
    with suppress(BadRow):
        return structured(cell, "") if holds_messages(cell) else cell
    return cell


def _texts(value: Any, in_message: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        cells = {normalize_name(str(key)): cell for key, cell in value.items()}
        if any(normalize_name(str(cells.get(key))) in ("system", "developer") for key in _SPEAKERS):
            return
        if not in_message and cells.keys() & _SPEAKERS and cells.keys() & _SAID:
            yield from _texts([cell for key, cell in cells.items() if key in _SAID], in_message=True)
        else:
            skipped = {*_SPEAKERS, *CHAT_SETTINGS, *(_MARKS if in_message else ())}
            yield from _texts([cell for key, cell in cells.items() if key not in skipped], in_message)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _texts(item, in_message)
    elif value is not None:
        yield str(value)
