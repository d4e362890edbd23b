"""Notes about columns that another trainer might use but that do not affect a gradient here, such as a reward.

`NoteCounter` gathers these notes, and those about chat formats, so that each is printed once with a count of rows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from gradattr.data.shapes.cells import as_boolean, is_blank
from gradattr.data.shapes.schema import IDS, Shape, format_list, meaning, normalize_name, split_words
from gradattr.data.validation import CountedNote, count_note
from gradattr.utils.console import format_count

_UNUSED_COLUMN_NOTES = {
    "label": "with a label that has no effect ({names}): an unwanted reply, as for KTO, is learned like any other",
    "weight": "with a reward or weight that has no effect ({names}): every row is learned in full",
    "mask": "with a mask or flag for training that has no effect ({names})",
    "reasoning": "with reasoning in a column that is not read ({names}), so it is not learned",
    "rejected": "with a side of a preference pair that is not read ({names})",
    "prompt": "with input that the model does not see ({names})",
    "packing": "with a sign of packing that has no effect ({names}): a row is one sequence",
    "tokens": "with numbers about its tokens that are not read ({names}): the loss follows labels, or else is on all",
}
_SEGMENT_WORDS = {"prompt", "prefix", "source", "context", "answer", "response", "completion", "target", "reply"}
_NUMBERS = re.compile(r"\s*\[\s*-?\d")
_MAX_NAMES = 13  # one more than `format_list` shows


def note_unused_columns(values: dict[str, Any], shape: Shape) -> None:
    for column, value in values.items():
        kind = "tokens" if shape.kind == IDS and _describes_tokens(column, value) else meaning(column)
        if not kind or is_blank(value) or column in shape.used or _is_default_value(column, kind, value):
            continue
        if not (
            kind == "prompt"
            and isinstance(value, str)
            and _contains_text([values[c] for c in shape.used], value.strip())
        ):
            count_note(_UNUSED_COLUMN_NOTES[kind], column)


def _describes_tokens(column: str, value: Any) -> bool:
    """Return whether a cell is a list of numbers, or a position such as prompt_length."""
    if isinstance(value, str):
        return bool(_NUMBERS.match(value)) or (value.isdigit() and _names_a_position(column))
    if isinstance(value, (list, tuple)):
        return bool(value) and isinstance(value[0], (int, float))
    return isinstance(value, (int, float)) and _names_a_position(column)


def _names_a_position(column: str) -> bool:
    words = split_words(column)
    return bool(
        words & _SEGMENT_WORDS and words & {"len", "length", "start", "end", "idx", "index", "offset", "tokens"}
    )


def _contains_text(cell: Any, text: str) -> bool:
    if isinstance(cell, (dict, list, tuple)):
        return any(_contains_text(item, text) for item in (cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, str) and text in cell


def _is_default_value(column: str, kind: str, value: Any) -> bool:
    """Return whether the value asks for what happens anyway, such as a weight of 1."""
    if normalize_name(column) == "mask" and isinstance(value, str):  # NeMo names the roles that have no loss
        return {normalize_name(role) for role in value.split(",")} <= {"user", "human", "system"}
    if kind == "prompt":
        return isinstance(value, (int, float))  # a count, such as context_length
    words = split_words(column)
    asks_for_less = bool(words & {"masked", "ignore", "undesirable"})
    asks_for_more = "train" in words and bool(words & {"input", "inputs", "prompt", "prompts"})
    default = not (asks_for_less or asks_for_more)
    return kind in ("label", "weight", "mask") and as_boolean(value) is default


class NoteCounter:
    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, notes: list[CountedNote], location: str) -> None:
        """Count the notes of one row. `location` is its file and line."""
        self._rows.update({text for text, _ in notes})
        for text, name in notes:
            self._first.setdefault(text, location)
            if name not in self._names[text] and len(self._names[text]) < _MAX_NAMES:
                self._names[text].append(name)

    def notes(self) -> Iterator[str]:
        for text, location in self._first.items():
            description = text.format(names=format_list(self._names[text]))
            yield f"{format_count(self._rows[text], 'row')} {description} (first: {location})."
