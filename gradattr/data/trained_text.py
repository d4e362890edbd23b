"""Splits a row into the passages that training reads. Reports show only these, so unused columns stay private."""

from collections.abc import Iterator
from typing import NamedTuple

from gradattr.data.rows import Row, Rows
from gradattr.data.shapes.cells import as_json
from gradattr.data.shapes.content import Content, Document, Tokens, read_content
from gradattr.data.shapes.messages import REASONING, Message
from gradattr.data.validation import BadRow, capture_notes

SETUP_ROLES = ("system", "developer", "tools")  # what comes before a conversation, and is usually shared
REPLY_ROLES = ("assistant", "chosen", "rejected")


class Passage(NamedTuple):
    role: str  # who speaks, or "text", "input_ids", "tools", "chosen" or "rejected"
    text: str


def row_contents(rows: Rows, row: Row) -> list[Content]:
    """Return the row as the tokenizer gets it: one item, two for a preference pair, or none for a bad row."""
    try:
        with capture_notes():
            return read_content(row.values, rows.shape(row), row.options or rows.options)
    except BadRow:
        return []


def trained_passages(rows: Rows, row: Row) -> list[Passage]:
    """The row's texts in order, without unused columns and without metadata on messages or their parts."""
    sides = [list(_passages(content)) for content in row_contents(rows, row)]
    if len(sides) < 2:
        return sides[0] if sides else []
    shared = next((index for index, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)))
    return sides[0][:shared] + [
        Passage(name if role in ("assistant", "text") else role, text)
        for name, side in zip(("chosen", "rejected"), sides, strict=True)
        for role, text in side[shared:]
    ]


def _passages(content: Content) -> Iterator[Passage]:
    if isinstance(content, Tokens):
        yield Passage("input_ids", " ".join(map(str, content.ids.tolist())))
    elif isinstance(content, Document):
        yield Passage("text", content.text)
    else:
        if content.tools:
            yield Passage("tools", as_json([tool["function"] for tool in content.tools if "function" in tool]))
        for message in content.messages:
            yield Passage(message["role"], _message_text(message))


def _message_text(message: Message) -> str:
    # The same reasoning may be under several names.
    reasoning = dict.fromkeys(message[key] for key in REASONING if isinstance(message.get(key), str))
    texts = [*reasoning, message["content"]]
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    texts += [f"{call['name']}({as_json(call['arguments'])})" for call in calls]
    return "\n".join(filter(None, texts))
