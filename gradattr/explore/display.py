"""Stores, scores and rankings as a notebook shows them."""

from collections.abc import Sequence

import numpy as np

from gradattr.console import counted
from gradattr.explore.markup import folding, heading, panel, remark, table
from gradattr.explore.wording import (
    column_titles,
    end_names,
    error_text,
    introduction,
    making,
    ranking_remarks,
    score_text,
    short_name,
)
from gradattr.scoring.ranking import Ranked
from gradattr.scoring.scores import Scores, source_of
from gradattr.scoring.source import ScoreSource, side_of
from gradattr.store import Store

_STORE_ROWS = 5
_TARGETS = 10
_ROWS_AT_AN_END = 5
_RANKING_ROWS = 100


def store_html(store: Store) -> str:
    side = side_of(store, short_name(str(store.path)))
    title = heading(f"{side.name}: {counted(len(store), 'row')} × {', '.join(f'{dim:,}' for dim in store.dims)}")
    if not side.facts:
        return panel(title, remark("A bare array, with no record of how it was made."))
    facts = side.facts(np.arange(min(len(store), _STORE_ROWS)))
    rows = [
        [str(row), f"{facts.loss[row]:.3f}", str(facts.tokens[row]), str(facts.labelled[row]), text]
        for row, text in enumerate(facts.preview)
    ]
    return panel(
        title,
        table(["row", "loss", "tokens", "labelled", "text"], rows, 4),
        remark(f"The first {len(rows)} rows; to_pandas() has all." * (len(store) > len(rows))),
        folding("How it was made", table([], making(side), 1), False),
    )


def scores_html(scores: Scores) -> str:
    source, usable = source_of(scores)
    titles, ranked = column_titles(source), int(usable.sum())
    sections = [_section(scores, at, title, ranked) for at, title in enumerate(titles[:_TARGETS])]
    left_out = f"The first {_TARGETS} of {len(titles):,} targets. " * (len(titles) > _TARGETS)
    more = f"Up to {_ROWS_AT_AN_END} rows at each end; top(target) and bottom(target) list top_k."
    noise = " After ± stands the standard error that the projection adds." * bool(source.errors)
    return panel(remark(introduction(source, len(usable) - ranked) + noise), *sections, remark(left_out + more))


def ranking_html(source: ScoreSource, target: int, is_top: bool, items: Sequence[Ranked]) -> str:
    return panel(
        heading(column_titles(source)[target]),
        _ranking_table(source, is_top, items[:_RANKING_ROWS]) if items else remark("No rows."),
        remark(f"The first {_RANKING_ROWS} of {len(items):,}; to_pandas() has all." * (len(items) > _RANKING_ROWS)),
    )


def _section(scores: Scores, target: int, title: str, ranked: int) -> str:
    source, top, bottom = source_of(scores)[0], scores.top(target), scores.bottom(target)
    if not top:
        nothing = "Nothing is listed: top_k is 0, or this target or every training row has no gradient."
        return folding(title, remark(nothing), target == 0)
    ends = top[: min(_ROWS_AT_AN_END, ranked - ranked // 2)], bottom[: min(_ROWS_AT_AN_END, ranked // 2)]
    tables = [_ranking_table(source, end is ends[0], end) for end in ends if end]
    remarks = map(remark, ranking_remarks(source, top, bottom, ranked))
    return folding(title, "".join([*tables, *remarks]), target == 0)


def _ranking_table(source: ScoreSource, is_top: bool, items: Sequence[Ranked]) -> str:
    metric = source.method.metric
    names = ["row", metric, "error", *(f"TARGET {at}" for at in range(1, len(items[0].by_set) + 1))]
    rows = [
        [str(item.row), score_text(item.score, metric), error_text(item.error, metric)]
        + [*(score_text(score, metric) for score in item.by_set), item.text]
        for item in items
    ]
    lines = [[*names, end_names(source)[not is_top]], *rows]
    if items[0].error is None:
        lines = [line[:2] + line[3:] for line in lines]
    return table(lines[0], lines[1:], len(lines[0]) - 1)
