"""Stores, scores and rankings as a notebook shows them."""

from collections.abc import Sequence

import numpy as np

from gradattr.console import counted
from gradattr.explore.markup import folding, heading, panel, remark, table
from gradattr.explore.wording import column_titles, end_names, introduction, making, ranking_remarks, short_name
from gradattr.flags import EMPTY
from gradattr.scoring.ends import Ranking, origin_of
from gradattr.scoring.listing import error_legend, error_text, score_text
from gradattr.scoring.scores import Scores, source_of
from gradattr.scoring.source import side_of
from gradattr.store import Store

_STORE_ROWS = 5
_TARGETS = 10
_ROWS_AT_AN_END = 5
_RANKING_ROWS = 100


def store_html(store: Store) -> str:
    side = side_of(store, short_name(str(store.path)))
    title = heading(
        f"{side.name}: {counted(len(store), 'row')} × {' or '.join(f'{dim:,}' for dim in store.dims)} dimensions"
    )
    if not side.facts:
        return panel(title, remark("A bare array, with no record of how it was made."))
    facts = side.facts(np.arange(min(len(store), _STORE_ROWS)))
    losses = [
        "none" if flags & int(EMPTY) else f"{loss:.3f}" for loss, flags in zip(facts.loss, facts.flags, strict=True)
    ]
    rows = [
        [str(row), losses[row], str(facts.tokens[row]), str(facts.labelled[row]), text]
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
    titles = column_titles(source)
    sections = [
        folding(title, _tables([end[:_ROWS_AT_AN_END] for end in scores.ends(at)]), at == 0)
        for at, title in enumerate(titles[:_TARGETS])
    ]
    left_out = f"The first {_TARGETS} of {len(titles):,} targets. " * (len(titles) > _TARGETS)
    more = f"Up to {_ROWS_AT_AN_END} rows at each end; ends(target) lists top_k."
    opening = introduction(source, int(np.count_nonzero(~usable)))
    noise = f" {error_legend(source)}" if source.errors and source.exact is not True else ""
    return panel(remark(opening + noise), *sections, remark(left_out + more))


def rankings_html(*rankings: Ranking) -> str:
    """Of one target."""
    origin = origin_of(rankings[0])
    return panel(heading(column_titles(origin.source)[origin.target]), _tables(rankings))


def _tables(rankings: Sequence[Ranking]) -> str:
    nothing = "Nothing is listed: top_k is 0, or this target or every training row has no gradient."
    tables = "".join(_table(ranking) for ranking in rankings if ranking)
    return tables or remark("No rows." if any(origin_of(ranking).leaders[1:] for ranking in rankings) else nothing)


def _table(ranking: Ranking) -> str:
    origin, items = origin_of(ranking), ranking[:_RANKING_ROWS]
    metric = origin.source.method.metric
    names = ["row", metric, "error", *(f"TARGET {at}" for at in range(1, len(items[0].by_set) + 1))]
    rows = [
        [str(item.row), score_text(item.score, metric), error_text(item.error, metric)]
        + [*(score_text(score, metric) for score in item.by_set), item.text]
        for item in items
    ]
    lines = [[*names, end_names(origin.source)[not origin.is_top]], *rows]
    if items[0].error is None:
        lines = [line[:2] + line[3:] for line in lines]
    rest = f"The first {_RANKING_ROWS} of {len(ranking):,}; to_pandas() has all." * (len(ranking) > _RANKING_ROWS)
    return table(lines[0], lines[1:], len(lines[0]) - 1) + "".join(map(remark, [*ranking_remarks(items), rest]))
