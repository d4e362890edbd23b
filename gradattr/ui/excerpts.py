"""Reads the text of the rows that a report shows, and truncates it to a byte budget that bounds the page's size."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from gradattr.data.rows import Row
from gradattr.data.trained_text import Passage, trained_passages
from gradattr.store.source_rows import RowSet, SourceRows, read_source_data
from gradattr.ui.groupings import Grouping, read_groupings
from gradattr.utils.console import printable

_MAX_FIELDS = 40
_NAME_BYTES = 60
_PREVIEW_BYTES = 300
_PREVIEW_SOURCE_BYTES = 2000  # the passages are first fitted into this, so that a huge row is not joined whole
_SMALLEST_FIELD = 24
_FIELD_PUNCTUATION = len('["",""],')


class Excerpts(NamedTuple):
    """What a report shows of the training rows or of one target set. It is read in one pass over the data."""

    rows: list[dict[str, Any]]  # for each wanted row, its preview and the texts that training read
    groupings: dict[str, Grouping]
    has_data: bool


def read_excerpts(
    row_set: RowSet,
    rows: np.ndarray,
    max_bytes: int,
    data_path: Any,
    data_flag: str,
    group_column: str | None = None,
    optional_column: str | None = None,
) -> Excerpts:
    """Read the text of these rows, at most `max_bytes` of each, and the groupings of all rows.

    `data_path` is where the data is now, as set by the option `data_flag`. The rows are grouped by `group_column`,
    which must exist. Without one, they are grouped by `optional_column` and the usual columns, where those exist.
    """
    entries: list[dict[str, Any]] = [{"text": truncate(text, max_bytes)} for text in row_set.texts(rows)]
    indices_by_origin: dict[int, list[int]] = {}
    for index, origin in enumerate(row_set.origins(rows).tolist()):
        indices_by_origin.setdefault(origin, []).append(index)

    def read(source_rows: SourceRows) -> Excerpts:
        # Fill in copies, because the data's fingerprint is checked only after it has all been read.
        filled = [dict(row) for row in entries]

        def records() -> Iterator[Row]:
            for origin, record in enumerate(source_rows):
                for row in (filled[index] for index in indices_by_origin.get(origin, ())):
                    passages = trained_passages(source_rows.rows, record)
                    # The rows of a bare array, and the targets of saved scores, have no stored preview.
                    row["text"] = truncate(row["text"], max_bytes // 2) or _preview(passages, max_bytes // 2)
                    row["fields"], row["cut"] = _fit_fields(passages, max_bytes - _page_bytes(row["text"]))
                yield record

        groupings = read_groupings(row_set, records(), group_column, optional_column)
        return Excerpts(filled, groupings, True)

    return read_source_data(row_set, data_path, data_flag, read, bool(group_column)) or Excerpts(entries, {}, False)


def _preview(passages: list[Passage], max_bytes: int) -> str:
    fields, _ = _fit_fields(passages, _PREVIEW_SOURCE_BYTES)
    return truncate(" · ".join(text for _, text in fields), min(max_bytes, _PREVIEW_BYTES))


def script_json(value: Any) -> str:
    """Return JSON that is safe inside a <script> element, because it cannot contain a closing tag."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _page_bytes(text: str) -> int:
    """Return the bytes that the text takes as JSON in the page, without its quotes."""
    return len(script_json(text).encode()) - 2


def truncate(text: str, max_bytes: int) -> str:
    """Truncate the text so that it takes at most `max_bytes` in the page."""
    if len(text) > max_bytes + 1:
        text = text[: max_bytes + 1] + "…"
    text = printable(text.replace("\r\n", "\n"), keep="\n\t")
    while _page_bytes(text) > max_bytes:
        text = text[: min(len(text) - 2, len(text) * (max_bytes - 3) // _page_bytes(text))] + "…"
    return text


def truncate_distinct(names: Sequence[str], max_bytes: int) -> list[str]:
    """Truncate names but keep them distinct, by showing where they differ or else by numbering them."""
    short, indices_by_name = [truncate(name, max_bytes) for name in names], defaultdict(list)
    for index, name in enumerate(short):
        indices_by_name[name].append(index)
    head_bytes = max_bytes // 3
    for colliding in (indices for indices in indices_by_name.values() if len(indices) > 1):
        start = max(0, len(commonprefix([names[index] for index in colliding])) - 4)
        for index in colliding:
            short[index] = truncate(names[index], head_bytes) + truncate(names[index][start:], max_bytes - head_bytes)
    repeats = Counter(short)
    return [name if repeats[name] == 1 else f"{name} ({index + 1})" for index, name in enumerate(short)]


def _fit_fields(passages: list[Passage], max_bytes: int) -> tuple[list[list[str]], bool]:
    """Return [role, text] pairs that fit, and whether any was cut. Long texts get the space that short ones leave."""
    kept = passages[: min(_MAX_FIELDS, max_bytes // (_NAME_BYTES + _FIELD_PUNCTUATION + _SMALLEST_FIELD))]
    entries = [[truncate(name, _NAME_BYTES), text] for name, text in kept]
    max_bytes -= sum(_page_bytes(name) + _FIELD_PUNCTUATION for name, _ in entries)
    is_cut = len(kept) < len(passages)
    for done, field in enumerate(sorted(entries, key=lambda field: len(field[1]))):
        whole = field[1]
        field[1] = truncate(whole, max_bytes // (len(entries) - done))
        max_bytes -= _page_bytes(field[1])
        is_cut |= field[1] != whole and field[1].endswith("…")
    return entries, is_cut
