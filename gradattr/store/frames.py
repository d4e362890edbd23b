"""A store as a notebook shows it, and any rows as a pandas frame. `Store` calls this, so nothing here may import it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gradattr.config.command import flags_as_keywords
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.store.header import Header, header_lines
from gradattr.store.shard import RowFacts
from gradattr.store.source_rows import RowSet, SourceRows, from_data, source_names
from gradattr.utils.console import format_count
from gradattr.utils.text import render, short_name, short_names

if TYPE_CHECKING:
    import pandas

_SHOWN_ROWS = 5


class _Store(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def header(self) -> Header | None: ...
    @property
    def dims(self) -> tuple[int, ...]: ...
    def facts(self, rows: np.ndarray) -> RowFacts: ...
    def __len__(self) -> int: ...


def store_html(store: _Store) -> str:
    dims = " or ".join(f"{dim:,}" for dim in store.dims)
    title = f"{short_name(str(store.path))}: {format_count(len(store), 'row')} × {dims} dimensions"
    rows = []
    if store.header:
        facts = store.facts(np.arange(min(len(store), _SHOWN_ROWS)))
        for row, text in enumerate(facts.preview):
            loss = "none" if facts.flags[row] & int(EMPTY) else f"{facts.loss[row]:.3f}"
            rows.append([str(row), loss, str(facts.tokens[row]), str(facts.labelled[row]), text])
    return render("store.html", title=title, count=len(store), rows=rows, provenance=provenance(store.header))


def provenance(header: Header | None) -> list[tuple[str, str]]:
    """How a store was made, as named lines that leave out the maker's folders."""
    if header is None:
        return [("record", "none says how these rows were made")]
    names = short_names([item.name for item in header.checkpoints])
    checkpoints = tuple(replace(item, name=name) for item, name in zip(header.checkpoints, names, strict=True))
    sources = [{"name": name} for name in source_names(header.data)]
    lines = header_lines(replace(header, checkpoints=checkpoints, data={"sources": sources}))
    if settings := [f"{key} {value}" for key, value in header.fixed.items() if value not in (None, False)]:
        lines.append(("settings", ", ".join(settings)))
    return lines


def store_frame(store: _Store, data: Any) -> "pandas.DataFrame":
    side = RowSet(str(store.path), len(store))
    if store.header:
        side = replace(side, data=store.header.data, facts=store.facts)
    return rows_frame(side, np.arange(len(store)), {}, data)


@flags_as_keywords
def rows_frame(side: RowSet, rows: np.ndarray, numbers: dict[str, np.ndarray], data: Any) -> "pandas.DataFrame":
    """Indexed by row number: the given `numbers`, the rows' facts, and their original columns if those are found."""
    import pandas

    columns: dict[str, Any] = dict(numbers)
    if side.facts:
        facts = side.facts(rows)
        columns |= {
            "text": facts.preview,
            "loss": np.where(facts.flags & int(EMPTY), np.nan, facts.loss),
            "tokens": facts.tokens,
            "labelled": facts.labelled,
            "truncated": facts.flags & int(RowFlag.TRUNCATED) > 0,
        }
    records = from_data(side, data, "data=", lambda originals: _records(originals, side.origins(rows))) or []
    theirs = dict.fromkeys(name for record in records for name in record)
    ours = {"row", *columns}
    for name in theirs:
        free = name
        while free in ours or (free != name and (free in theirs or free in columns)):
            free = f"data_{free}"
        cells = [record.get(name) for record in records]
        columns[free] = pandas.Series(cells, dtype=object if _would_be_rounded(cells) else None)
    return pandas.DataFrame(columns, index=pandas.RangeIndex(len(rows))).set_axis(pandas.Index(rows, name="row"))


def _records(originals: SourceRows, origins: np.ndarray) -> list[dict[str, Any]]:
    wanted = set(origins.tolist())
    found = {at: row.values for at, row in enumerate(originals) if at in wanted}
    return [found.get(origin, {}) for origin in origins.tolist()]


def _would_be_rounded(cells: list[Any]) -> bool:
    """Left to itself, pandas turns long ids into floats wherever one is missing."""
    kinds = set(map(type, cells))
    return int in kinds and len(kinds) > 1 and any(type(cell) is int and abs(cell) > 2**53 for cell in cells)
