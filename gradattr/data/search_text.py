"""Extracts the text that distinguishes a row from others, for BM25 and for finding duplicates.

It leaves out what unrelated rows share: roles, metadata, system prompts and tool schemas.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from gradattr.data.rows import Row, Rows
from gradattr.data.shapes.cells import parse_structured
from gradattr.data.shapes.messages import REASONING, holds_messages
from gradattr.data.shapes.schema import CHAT_SETTINGS, normalize_name
from gradattr.data.validation import BadRow, capture_notes

_ROLE_KEYS = ("role", "from")
# The content of a message, as opposed to its ids, times and flags.
_CONTENT_KEYS = {
    normalize_name(key) for key in ("content", "value", "text", "parts", "tool_calls", "function_call", *REASONING)
}
# The keys of a message's parts and tool calls that hold no content.
_METADATA_KEYS = {normalize_name(key) for key in ("type", "id", "tool_use_id", "cache_control")}


def search_text_of(rows: Rows, row: Row, store_columns: Collection[str]) -> str:
    """Return a row's text. `store_columns` names those that a store was made from; if empty, all are used."""
    cells = [_parse_messages(row.values[column]) for column in sorted(_text_columns(rows, row, store_columns))]
    seen = {cell for cell in cells if isinstance(cell, str)}
    texts = []
    for cell in cells:
        cell_texts = list(_texts(cell))
        # In a preference pair, both lists of messages may repeat the prompt, which should count once.
        if isinstance(cell, (list, tuple)) and cell and isinstance(cell[0], dict):
            cell_texts = [text for text in cell_texts if text not in seen]
            seen.update(cell_texts)
        texts += cell_texts
    return " ".join(texts)


def _text_columns(rows: Rows, row: Row, store_columns: Collection[str]) -> list[str]:
    if store_columns:
        with suppress(BadRow), capture_notes():  # a row that cannot be parsed falls back to the column names
            shape = rows.shape(row)
            settings = [column for purpose, column in shape.extras.items() if purpose in CHAT_SETTINGS]
            return [column for column in shape.used if column not in settings]
    return [
        name
        for name in row.values
        if (not store_columns or name in store_columns) and normalize_name(name) not in CHAT_SETTINGS
    ]


def _parse_messages(cell: Any) -> Any:
    """Decode messages that are stored as a string, as in a CSV file. Any other cell is returned as it is."""
    with suppress(BadRow):
        return parse_structured(cell, "") if holds_messages(cell) else cell
    return cell


def _texts(value: Any, in_message: bool = False) -> Iterator[str]:
    """Yield the texts in a nested value, skipping system messages, roles and metadata."""
    if isinstance(value, dict):
        cells = {normalize_name(str(key)): cell for key, cell in value.items()}
        if any(normalize_name(str(cells.get(key))) in ("system", "developer") for key in _ROLE_KEYS):
            return
        if not in_message and cells.keys() & _ROLE_KEYS and cells.keys() & _CONTENT_KEYS:
            yield from _texts([cell for key, cell in cells.items() if key in _CONTENT_KEYS], in_message=True)
        else:
            skipped = {*_ROLE_KEYS, *CHAT_SETTINGS, *(_METADATA_KEYS if in_message else ())}
            yield from _texts([cell for key, cell in cells.items() if key not in skipped], in_message)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _texts(item, in_message)
    elif value is not None:
        yield str(value)
