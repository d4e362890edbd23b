"""Stores, scores and rankings as pandas frames, indexed by row number."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas

from gradattr.explore.cells import cells_of, from_data
from gradattr.explore.columns import checked_target, score_columns
from gradattr.flags import EMPTY, RowFlag
from gradattr.scoring.ranking import Ranked
from gradattr.scoring.scores import Scores, source_of
from gradattr.scoring.source import ScoreSource, Side, side_of
from gradattr.store import Store


def store_frame(store: Store, data: Any) -> pandas.DataFrame:
    return _frame(side_of(store, str(store.path)), np.arange(len(store)), {}, data)


def scores_frame(scores: Scores, target: int | None, data: Any) -> pandas.DataFrame:
    source, usable = source_of(scores)
    rows = np.arange(len(usable))
    if target is None and len(source.usable_columns) > 1:
        matrix = np.where(usable[:, None] & source.usable_columns, np.asarray(scores), np.nan)
        return _frame(source.train, rows, {f"target_{at}": column for at, column in enumerate(matrix.T)}, data)
    target = checked_target(scores, 0 if target is None else target)
    [column] = score_columns(scores, [target])
    numbers = {"score": column}
    if source.errors:
        numbers["error"] = source.errors(rows, np.array([target]), column[:, None])[:, 0]
    known = usable & source.usable_columns[target]
    return _frame(source.train, rows, {name: np.where(known, own, np.nan) for name, own in numbers.items()}, data)


def ranking_frame(source: ScoreSource, items: Sequence[Ranked], data: Any) -> pandas.DataFrame:
    numbers = {"score": np.array([item.score for item in items], np.float32)}
    if source.errors:
        numbers["error"] = np.array([item.error for item in items], float)
    for at, own in enumerate(zip(*(item.by_set for item in items), strict=True), 1):
        numbers[f"score_{at}"] = np.array(own, np.float32)
    return _frame(source.train, np.array([item.row for item in items], int), numbers, data)


def _frame(side: Side, rows: np.ndarray, numbers: dict[str, np.ndarray], data: Any) -> pandas.DataFrame:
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
    cells = from_data(side, data, "data=", lambda originals: cells_of(originals, side.origins(rows))) or []
    names = dict.fromkeys(name for row in cells for name in row)
    ours = {"row", *columns}
    for name in names:
        free = name
        while free in ours or (free != name and (free in names or free in columns)):
            free = f"data_{free}"
        columns[free] = _series([row.get(name) for row in cells])
    return pandas.DataFrame(columns, index=pandas.RangeIndex(len(rows))).set_axis(pandas.Index(rows, name="row"))


def _series(cells: list[Any]) -> pandas.Series:
    """Left to itself, pandas would round long ids to floats wherever one is missing."""
    kinds = set(map(type, cells))
    return pandas.Series(cells, dtype=object if int in kinds and len(kinds) > 1 and _has_long(cells) else None)


def _has_long(cells: list[Any]) -> bool:
    return any(type(cell) is int and abs(cell) > 2**53 for cell in cells)
