"""The rows that a report shows, cut to a number of bytes in the page, which is what bounds its size."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from gradattr.data.rows import Row
from gradattr.data.trained_text import Passage, trained_passages
from gradattr.store.source_rows import RowSet, SourceRows, from_data
from gradattr.ui.groupings import Grouping, read_groupings
from gradattr.utils.console import printable

_MOST_FIELDS = 40
_NAME_BYTES = 60
_SMALLEST_FIELD = 24
_FIELD_PUNCTUATION = len('["",""],')


class Excerpts(NamedTuple):
    """All that the report needs of the training rows or of a TARGET, from one pass over the data."""

    rows: list[dict[str, Any]]  # for each wanted row, its preview and the texts that training read
    groupings: dict[str, Grouping]
    has_data: bool


def read_excerpts(
    side: RowSet, rows: np.ndarray, room: int, column: str | None, place: Any, flag: str, optional: str | None = None
) -> Excerpts:
    """Each row takes at most `room` bytes of text. `column` and `optional` are as for `read_groupings`."""
    shown: list[dict[str, Any]] = [{"text": cut(text, room)} for text in side.texts(rows)]
    wanted: dict[int, list[int]] = {}
    for at, origin in enumerate(side.origins(rows).tolist()):
        wanted.setdefault(origin, []).append(at)

    def read(originals: SourceRows) -> Excerpts:
        # Copies, since the data may turn out at its end to be other data.
        filled = [dict(row) for row in shown]

        def records() -> Iterator[Row]:
            for origin, record in enumerate(originals):
                for row in (filled[at] for at in wanted.get(origin, ())):
                    passages = trained_passages(originals.rows, record)
                    # The rows of a bare array, and the targets of saved scores, have no preview of their own.
                    row["text"] = cut(row["text"], room // 2) or _preview(passages, room // 2)
                    row["fields"], row["cut"] = _fields(passages, room - _size(row["text"]))
                yield record

        groupings = read_groupings(side, records(), column, optional)
        return Excerpts(filled, groupings, True)

    return from_data(side, place, flag, read, bool(column)) or Excerpts(shown, {}, False)


def _preview(passages: list[Passage], room: int) -> str:
    return cut(" · ".join(text for _, text in _fields(passages, 2000)[0]), min(room, 300))


def embedded(value: Any) -> str:
    """JSON that cannot end the script element it stands in."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _size(text: str) -> int:
    return len(embedded(text).encode()) - 2


def cut(text: str, room: int) -> str:
    if len(text) > room + 1:
        text = text[: room + 1] + "…"
    text = printable(text.replace("\r\n", "\n"), keep="\n\t")
    while (taken := _size(text)) > room:
        text = text[: min(len(text) - 2, len(text) * (room - 3) // taken)] + "…"
    return text


def cut_apart(names: Sequence[str], room: int) -> list[str]:
    """Names that would be cut to the same text show where they differ instead, or else get a number."""
    short, alike = [cut(name, room) for name in names], defaultdict(list)
    for at, name in enumerate(short):
        alike[name].append(at)
    for clash in (own for own in alike.values() if len(own) > 1):
        start = max(0, len(commonprefix([names[at] for at in clash])) - 4)
        for at in clash:
            short[at] = cut(names[at], room // 3) + cut(names[at][start:], room - room // 3)
    repeats = Counter(short)
    return [name if repeats[name] == 1 else f"{name} ({at + 1})" for at, name in enumerate(short)]


def _fields(passages: list[Passage], room: int) -> tuple[list[list[str]], bool]:
    """Roles and texts that fit in `room`, and whether anything was cut. Short texts leave their room to long ones."""
    kept = passages[: min(_MOST_FIELDS, room // (_NAME_BYTES + _FIELD_PUNCTUATION + _SMALLEST_FIELD))]
    shown = [[cut(name, _NAME_BYTES), text] for name, text in kept]
    room -= sum(_size(name) + _FIELD_PUNCTUATION for name, _ in shown)
    is_cut = len(kept) < len(passages)
    for done, field in enumerate(sorted(shown, key=lambda field: len(field[1]))):
        whole, field[1] = field[1], cut(field[1], room // (len(shown) - done))
        room -= _size(field[1])
        is_cut |= field[1] != whole and field[1].endswith("…")
    return shown, is_cut
