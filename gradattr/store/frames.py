"""Shows a store in a notebook, and puts rows into a pandas DataFrame for the `to_pandas` of stores and scores."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gradattr.config.command import flags_as_keywords
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.store.header import Header, header_lines
from gradattr.store.source_rows import RowSet, SourceRows, read_source_data, source_names
from gradattr.utils.console import format_count
from gradattr.utils.text import render, short_name, short_names

if TYPE_CHECKING:
    import pandas

_SHOWN_ROWS = 5


def store_html(row_set: RowSet, dims: tuple[int, ...], header: Header | None) -> str:
    """Render a store's size, its first rows and how it was made."""
    dims_text = " or ".join(f"{dim:,}" for dim in dims)
    title = f"{short_name(row_set.name)}: {format_count(row_set.count, 'row')} × {dims_text} dimensions"
    table = []
    if row_set.facts:
        facts = row_set.facts(np.arange(min(row_set.count, _SHOWN_ROWS)))
        for row, text in enumerate(facts.preview):
            loss = "none" if facts.flags[row] & int(EMPTY) else f"{facts.loss[row]:.3f}"
            table.append([str(row), loss, str(facts.tokens[row]), str(facts.labelled[row]), text])
    return render("store.html", title=title, count=row_set.count, rows=table, provenance=provenance(header))


def provenance(header: Header | None) -> list[tuple[str, str]]:
    """Describe how a store was made, as (label, text) pairs. Paths are shortened, because pages get shared."""
    if header is None:
        return [("record", "none says how these rows were made")]
    names = short_names([checkpoint.name for checkpoint in header.checkpoints])
    checkpoints = tuple(replace(item, name=name) for item, name in zip(header.checkpoints, names, strict=True))
    sources = [{"name": name} for name in source_names(header.data)]
    lines = header_lines(replace(header, checkpoints=checkpoints, data={"sources": sources}))
    settings = [f"{key} {value}" for key, value in header.fixed.items() if value not in (None, False)]
    if settings:
        lines.append(("settings", ", ".join(settings)))
    return lines


@flags_as_keywords
def rows_frame(row_set: RowSet, rows: np.ndarray, scores: dict[str, np.ndarray], data: Any) -> "pandas.DataFrame":
    """Build a frame, indexed by row number, of the score columns, the rows' recorded facts and their original columns.

    `data` says where the original data is, if it has moved. If it cannot be found, its columns are left out.
    """
    import pandas

    columns: dict[str, Any] = dict(scores)
    if row_set.facts:
        facts = row_set.facts(rows)
        columns["text"] = facts.preview
        columns["loss"] = np.where(facts.flags & int(EMPTY), np.nan, facts.loss)
        columns["tokens"] = facts.tokens
        columns["labelled"] = facts.labelled
        columns["truncated"] = facts.flags & int(RowFlag.TRUNCATED) > 0
    records = (
        read_source_data(row_set, data, "data=", lambda source: _read_records(source, row_set.origins(rows))) or []
    )
    original_names = dict.fromkeys(name for record in records for name in record)
    for name in original_names:
        new_name = name
        if name == "row" or name in columns:
            while new_name in columns or new_name in original_names:
                new_name = f"data_{new_name}"
        cells = [record.get(name) for record in records]
        columns[new_name] = pandas.Series(cells, dtype=object if _would_be_rounded(cells) else None)
    return pandas.DataFrame(columns, index=pandas.RangeIndex(len(rows))).set_axis(pandas.Index(rows, name="row"))


def _read_records(source: SourceRows, origins: np.ndarray) -> list[dict[str, Any]]:
    needed = set(origins.tolist())
    records = {index: row.values for index, row in enumerate(source) if index in needed}
    return [records.get(origin, {}) for origin in origins.tolist()]


def _would_be_rounded(cells: list[Any]) -> bool:
    """Return whether pandas would lose digits. It converts integers to floats if a column also has other values."""
    is_mixed = len(set(map(type, cells))) > 1
    return is_mixed and any(type(cell) is int and abs(cell) > 2**53 for cell in cells)
