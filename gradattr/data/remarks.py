"""What rows hold that would change what a trainer learns, but not their gradients here. It is counted, and said."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gradattr.data.messages import as_boolean, is_blank
from gradattr.data.schema import IDS, Shape, format_list, meaning, normalize_name, words_in
from gradattr.data.validation import Remark, remark
from gradattr.utils.console import format_count

_UNUSED = {
    "label": "with a label that has no effect ({names}): an unwanted reply, as for KTO, is learnt like any other",
    "weight": "with a reward or weight that has no effect ({names}): every row is learnt in full",
    "mask": "with a mask or flag for training that has no effect ({names})",
    "reasoning": "with reasoning in a column that is not read ({names}), so it is not learnt",
    "rejected": "with a side of a preference pair that is not read ({names})",
    "prompt": "with input that the model does not see ({names})",
    "packing": "with a sign of packing that has no effect ({names}): a row is one sequence",
    "tokens": "with numbers about its tokens that are not read ({names}): the loss follows labels, or else is on all",
}
_SIDES = {"prompt", "prefix", "source", "context", "answer", "response", "completion", "target", "reply"}
_NUMBERS = re.compile(r"\s*\[\s*-?\d")
_MOST_NAMES = 13  # one more than `format_list` shows


def remark_on_columns(values: dict[str, Any], shape: Shape) -> None:
    for column, value in values.items():
        kind = "tokens" if shape.kind == IDS and _describes_tokens(column, value) else meaning(column)
        if not kind or is_blank(value) or column in shape.used or _is_usual(column, kind, value):
            continue
        if not (kind == "prompt" and isinstance(value, str) and _holds([values[c] for c in shape.used], value.strip())):
            remark(_UNUSED[kind], column)


def _describes_tokens(column: str, value: Any) -> bool:
    """A list of numbers, or where a prompt ends."""
    if isinstance(value, str):
        return bool(_NUMBERS.match(value)) or (value.isdigit() and _names_a_place(column))
    if isinstance(value, (list, tuple)):
        return bool(value) and isinstance(value[0], (int, float))
    return isinstance(value, (int, float)) and _names_a_place(column)


def _names_a_place(column: str) -> bool:
    words = words_in(column)
    return bool(words & _SIDES and words & {"len", "length", "start", "end", "idx", "index", "offset", "tokens"})


def _holds(cell: Any, text: str) -> bool:
    if isinstance(cell, (dict, list, tuple)):
        return any(_holds(item, text) for item in (cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, str) and text in cell


def _is_usual(column: str, kind: str, value: Any) -> bool:
    """Whether the value asks for what happens anyway."""
    if normalize_name(column) == "mask" and isinstance(value, str):  # NeMo names the roles that have no loss
        return {normalize_name(role) for role in value.split(",")} <= {"user", "human", "system"}
    if kind == "prompt":
        return isinstance(value, (int, float))  # a count, such as context_length
    words = words_in(column)
    asks_for_less = bool(words & {"masked", "ignore", "undesirable"})
    asks_for_more = "train" in words and bool(words & {"input", "inputs", "prompt", "prompts"})
    usual = not (asks_for_less or asks_for_more)
    return kind in ("label", "weight", "mask") and as_boolean(value) is usual


@dataclass
class _Count:
    first: str
    rows: int = 0
    names: dict[str, None] = field(default_factory=dict)


class RemarkCounter:
    def __init__(self) -> None:
        self._counts: dict[str, _Count] = {}

    def add(self, remarks: Iterable[Remark], place: str) -> None:
        """Those of one row."""
        texts = set()
        for text, name in remarks:
            count = self._counts.setdefault(text, _Count(place))
            texts.add(text)
            if len(count.names) < _MOST_NAMES:
                count.names[name] = None
        for text in texts:
            self._counts[text].rows += 1

    def notes(self) -> Iterator[str]:
        for text, count in self._counts.items():
            yield f"{format_count(count.rows, 'row')} {text.format(names=format_list(count.names))} (first: {count.first})."
