"""Tells the user which parts of a conversation a chat format leaves out.

It puts a numbered marker in each part that might be missing, renders the conversation again, and looks for the markers.
"""

import re
from collections.abc import Callable

from gradattr.data.shapes.messages import REASONING, Message, extra_fields
from gradattr.data.validation import count_note

Render = Callable[[list[Message]], str | None]  # None if the template refuses

# A marker has only letters and digits, so that no Jinja filter escapes it.
_MARKER_PATTERN = re.compile(r"gradattr(\d+)x")
_END_OF_REASONING = re.compile(r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|<channel\|>")
_EMPTY_REASONING = re.compile(r"\s*([<\[][^<>\[\]]{1,20}[>\]])?\s*")

_NO_REASONING = "with reasoning that the chat format leaves out ({names}), so it is not learned"
_NO_FIELD = "with fields in messages that the chat format leaves out ({names})"
_NO_TURN = "of which the chat template leaves out some {names} turns or parts of them"


def marker(number: int) -> str:
    return f"gradattr{number}x"


def find_markers(text: str | None) -> set[int]:
    return {int(number) for number in _MARKER_PATTERN.findall(text or "") if len(number) < 10}


def note_omissions(messages: list[Message], text: str, render: Render, source: str) -> None:
    """Count a note for each turn, reasoning or field that is missing from `text`. `source` is the template's code."""
    pending_notes: list[tuple[str, str]] = []  # for each marker, the note to count if it is not rendered

    def new_marker(note_text: str, name: str) -> str:
        pending_notes.append((note_text, name))
        return marker(len(pending_notes) - 1)

    marked, position = [dict(message) for message in messages], 0
    for message in marked:
        role, content = message["role"], message["content"]
        if role == "assistant" and (tag := _END_OF_REASONING.search(content)):
            if not _EMPTY_REASONING.fullmatch(content, 0, tag.start()):
                inserted = new_marker(_NO_REASONING, f"before {tag[0]}")
                message["content"] = content[: tag.start()] + inserted + content[tag.start() :]
        elif (start := text.find(content.strip(), position)) >= 0:
            position = start + len(content.strip())
        else:
            message["content"] = new_marker(_NO_TURN, role) + content + new_marker(_NO_TURN, role)
        reasoning_marker = ""
        for field in extra_fields(message):
            if not isinstance(message[field], str):
                if field not in source:  # a list or a number cannot hold a marker
                    count_note(_note_for(field), field)
            elif field in REASONING:
                # The same reasoning may be under several names, of which a template shows one.
                reasoning_marker = reasoning_marker or new_marker(_NO_REASONING, field)
                message[field] += reasoning_marker
            else:
                message[field] += new_marker(_NO_FIELD, field)
    if pending_notes and (marked_text := render(marked)) is not None:
        rendered = find_markers(marked_text)
        for number, note in enumerate(pending_notes):
            if number not in rendered:
                count_note(*note)


def note_all_fields(messages: list[Message]) -> None:
    """Count a note for every extra field, because the built-in formats render only roles and contents."""
    for message in messages:
        for field in extra_fields(message):
            count_note(_note_for(field), field)


def _note_for(field: str) -> str:
    return _NO_REASONING if field in REASONING else _NO_FIELD
