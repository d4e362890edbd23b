"""Tells the user which parts of a conversation a chat format leaves out.

It puts a numbered marker in each part that might be missing, renders the conversation again, and looks for the markers.
"""

import re
from collections.abc import Callable, Iterable

from gradattr.data.shapes.messages import REASONING, Message, extra_fields
from gradattr.data.validation import count_note

Render = Callable[[list[Message]], str | None]  # None if the template refuses

# A marker has only letters and digits, so that no Jinja filter escapes it.
_MARKER_PATTERN = re.compile(r"gradattr(\d+)x")
_END_OF_REASONING = re.compile(r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|<channel\|>")
_EMPTY_REASONING = re.compile(r"\s*([<\[][^<>\[\]]{1,20}[>\]])?\s*")

_NO_REASONING = "with reasoning that the chat format leaves out ({names}), so it is not learned"
_NO_FIELD = "with fields in messages that have no effect, since the chat format leaves them out ({names})"


def marker(number: int) -> str:
    return f"gradattr{number}x"


def find_markers(text: str | None) -> set[int]:
    return {int(number) for number in _MARKER_PATTERN.findall(text or "") if len(number) < 10}


def note_omitted_text(messages: list[Message], text: str, render: Render) -> None:
    """Count a note for each turn, part of a turn or tagged reasoning that is missing from `text`."""
    marked, pending_notes, position = list(messages), [], 0

    def add_marker(note_text: str, name: str) -> str:
        pending_notes.append((note_text, name))
        return marker(len(pending_notes) - 1)

    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        tag = _END_OF_REASONING.search(content) if role == "assistant" else None
        if tag and not _EMPTY_REASONING.fullmatch(content, 0, tag.start()):
            content = content[: tag.start()] + add_marker(_NO_REASONING, f"before {tag[0]}") + content[tag.start() :]
        elif tag:
            continue
        elif (start := text.find(content.strip(), position)) >= 0:
            position = start + len(content.strip())
            continue
        else:
            note_text = "of which the chat template leaves out some {names} turns or parts of them"
            content = add_marker(note_text, role) + content + add_marker(note_text, role)
        marked[index] = message | {"content": content}
    if pending_notes and (marked_text := render(marked)) is not None:
        rendered_markers = find_markers(marked_text)
        for number, (note_text, name) in enumerate(pending_notes):
            if number not in rendered_markers:
                count_note(note_text, name)


def note_omitted_fields(messages: list[Message], text: str, render: Render, source: str) -> None:
    """Count a note for each message field that does not affect `text`. `source` is the template's Jinja code."""
    fields = _all_extra_fields(messages)
    # transformers copies reasoning from one name to another, so its fields stand in for each other.
    groups = [[field for field in fields if field in REASONING]]
    named = [field for field in fields if field not in REASONING and re.search(rf"\b{re.escape(field)}\b", source)]
    groups += [[field] for field in named]
    # A template can show the others only by writing out whole messages.
    groups.append([field for field in fields if field not in REASONING and field not in named])
    for group in groups:
        if group:
            _note_if_omitted(set(group), messages, text, render)


def _note_if_omitted(fields: set[str], messages: list[Message], text: str, render: Render) -> None:
    """Count a note for these fields in the messages where the template neither renders nor depends on them."""
    marked = [dict(message) for message in messages]
    for index, message in enumerate(marked):
        for field in fields:
            if isinstance(message.get(field), str):
                message[field] += marker(index)
    rendered_markers = find_markers(render(marked))

    # A field may also change the text without appearing in it, so render once more without the hidden ones.
    hidden, stripped = [], list(messages)
    for index, message in enumerate(messages):
        if index not in rendered_markers and fields.intersection(extra_fields(message)):
            hidden.append(message)
            stripped[index] = {key: value for key, value in message.items() if key not in fields}
    if hidden and render(stripped) == text:
        _note_fields(field for field in _all_extra_fields(hidden) if field in fields)


def note_all_fields(messages: list[Message]) -> None:
    """Count a note for every extra field, because the built-in formats render only roles and contents."""
    _note_fields(_all_extra_fields(messages))


def _all_extra_fields(messages: list[Message]) -> list[str]:
    return list(dict.fromkeys(field for message in messages if len(message) > 2 for field in extra_fields(message)))


def _note_fields(fields: Iterable[str]) -> None:
    for field in fields:
        count_note(_NO_REASONING if field in REASONING else _NO_FIELD, field)
