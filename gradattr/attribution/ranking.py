"""The highest and lowest training rows for each target, and how they are shown in a terminal or a notebook.

`Rankings` collects them while the scores are computed. Users get them from `Scores.top`, `bottom` and `ends`.
"""

import math
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradattr.attribution.from_stores.standard_errors import max_normal_bound
from gradattr.attribution.metric_labels import metric_labels
from gradattr.attribution.score_source import (
    ScoreBlock,
    ScoreSource,
    ScoringMethod,
    column_titles,
    error_legend,
    introduction,
    ranking_headings,
)
from gradattr.attribution.top_rows import Candidates, TopRows
from gradattr.store.frames import rows_frame
from gradattr.utils.console import format_count, printable
from gradattr.utils.text import one_line, render

if TYPE_CHECKING:
    import pandas

_TITLE_CHARACTERS = 400
_MAX_TABLE_ROWS = 100


class RankedRow(NamedTuple):
    """One training row in a ranking. Rows count from 0, and the rows of a plain array have no text."""

    row: int
    score: float
    text: str
    error: float | None  # the standard error; 0 for an exact score, and None where it is not known
    by_set: tuple[float, ...]  # with several aggregated target sets, each set's score before weighting


class Rankings:
    """The `top_k` highest and lowest rows of every column. Call `add` with each block of the source, then `finish`."""

    def __init__(self, source: ScoreSource, top_k: int) -> None:
        self.source, self.top_k = source, top_k
        self.ranked_rows = 0  # the number of rows with a gradient
        # The noise warning compares the best row with the second, so keep two even if only one is listed.
        self._highest = TopRows(source.usable_columns, 2 if top_k == 1 else top_k, 1)
        self._lowest = TopRows(source.usable_columns, top_k, -1)

    def add(self, block: ScoreBlock) -> None:
        self._highest.add(block)
        self._lowest.add(block)
        self.ranked_rows += int(block.usable.sum())

    def finish(self) -> None:
        """Read the listed rows' texts and errors now, so that the rankings still work if the stores are deleted."""
        columns = range(len(self.source.usable_columns))
        tops = [self._highest.best(column) for column in columns]
        bottoms = [self._lowest.best(column) for column in columns]
        listed = np.unique(np.concatenate([end.rows for end in tops + bottoms]))
        texts = dict(zip(listed.tolist(), self.source.train.texts(listed), strict=True))
        self._tops = [self._with_texts_and_errors(tops[column], column, texts) for column in columns]
        self._bottoms = [self._with_texts_and_errors(bottoms[column], column, texts) for column in columns]
        self._titles = column_titles(self.source)

    def end(self, target: int, *, is_top: bool) -> "Ranking":
        """Return the top or the bottom of one target's ranking."""
        kept = self._tops[target] if is_top else self._bottoms[target]
        return Ranking(kept[: self.top_k], _RankingContext(self.source, target, is_top, kept, self.ranked_rows))

    def listing(self) -> str:
        """Return all rankings as text for a terminal."""
        source, legends = self.source, []
        if any(item.error for top in self._tops for item in top):
            legends.append(error_legend(source))
        if len(source.method.weights) > 1:
            legends.append("The numbers in brackets are the scores against each TARGET, before weighting.")
        lines = introduction(source, source.train.count - self.ranked_rows, legends)
        if self.top_k:
            for title, top, bottom in zip(self._titles, self._tops, self._bottoms, strict=True):
                lines += ["", one_line(title, _TITLE_CHARACTERS)]
                lines += _ranking_lines(top[: self.top_k], bottom, source.method)
                lines += [f"  {sentence}" for sentence in _noise_warning(top, self.ranked_rows)]
        return printable("\n".join(lines), keep="\n")

    def _with_texts_and_errors(self, end: Candidates, column: int, texts: dict[int, str]) -> list[RankedRow]:
        rows, scores, by_sets = end
        errors: Any = [None] * len(rows)
        if self.source.errors:
            errors = self.source.errors(rows, np.array([column]), scores[:, None])[:, 0].tolist()
        cells = zip(rows.tolist(), scores.tolist(), errors, by_sets.tolist(), strict=True)
        return [RankedRow(row, score, texts[row], error, tuple(by_set)) for row, score, error, by_set in cells]


class _RankingContext(NamedTuple):
    """What a `Ranking`, or a slice of one, needs to know in order to display itself."""

    source: ScoreSource
    target: int
    is_top: bool
    kept: Sequence[RankedRow]  # every row that was kept at this end, including any that this slice leaves out
    ranked_rows: int


class Ranking(list[RankedRow]):
    """A list of `RankedRow` from one end of a ranking. A notebook shows it, and any slice of it, as a table."""

    def __init__(self, items: Iterable[RankedRow], context: _RankingContext) -> None:
        super().__init__(items)
        self._context = context

    def __getitem__(self, index: Any) -> Any:
        selected = super().__getitem__(index)
        return Ranking(selected, self._context) if isinstance(index, slice) else selected

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # open stores cannot be pickled

    def to_pandas(self, data: Any = None) -> "pandas.DataFrame":
        """Return these rows as a data frame.

        Args:
            data: Where the training data is now, if it has moved.

        Returns:
            A frame indexed by row number, with the scores, the text and the data's original columns.

        Example:
            scores.top(0)[:5].to_pandas()
        """
        source = self._context.source
        numbers = {"score": np.array([item.score for item in self], np.float32)}
        if source.errors:
            numbers["error"] = np.array([item.error for item in self], float)
        for number, scores in enumerate(zip(*(item.by_set for item in self), strict=True), 1):
            numbers[f"score_{number}"] = np.array(scores, np.float32)
        return rows_frame(source.train, np.array([item.row for item in self], int), numbers, data)

    def _repr_html_(self) -> str:
        return _rankings_html([self])


class TopAndBottom(NamedTuple):
    """Both ends of one target's ranking, which a notebook shows together."""

    proponents: Ranking
    opponents: Ranking

    def _repr_html_(self) -> str | None:
        # Copying and pickling leave plain lists.
        return _rankings_html(self) if all(isinstance(end, Ranking) for end in self) else None


def format_score(score: float, metric: str) -> str:
    """Format a score with the precision that suits its metric."""
    return format(score, metric_labels(metric).number_format)


def format_standard_error(error: float | None, metric: str) -> str:
    """Format a standard error, which is 0 for an exact score and None if it is unknown."""
    if error is None:
        return ""
    if error == 0:
        return "exact"
    return "±" + format(error, ".4f" if metric == "cosine" else ".1e")


def ranking_remarks(ranking: Ranking) -> list[str]:
    """Return warnings that the order of these rows is within the noise, or that their scores have the wrong sign."""
    context, remarks = ranking._context, []
    if context.is_top and (warning := _noise_warning(context.kept, context.ranked_rows)):
        remarks.append(" ".join(warning))
    sign, direction, end = (1, "above", "highest") if context.is_top else (-1, "below", "lowest")
    if context.source.targets and any(sign * item.score <= 0 for item in ranking):
        if count := sum(sign * item.score > 0 for item in context.kept):
            rows = "1 row scores" if count == 1 else f"{count:,} rows score"
            remarks.append(f"Only {rows} {direction} 0. The others here are merely the next {end}.")
        else:
            remarks.append(f"No row scores {direction} 0. These are merely the {end}.")
    return remarks


def _noise_warning(top: Sequence[RankedRow], ranked_rows: int) -> list[str]:
    """Return the lines of a warning, if the projection's noise could explain the best score or its lead."""
    if not top or top[0].error is None:
        return []
    first, error = top[0], top[0].error
    if abs(first.score) < max_normal_bound(2 * ranked_rows) * error:
        return [
            f"The top is within the noise: among {format_count(ranked_rows, 'row')}, "
            "noise alone can give such a score.",
            "--exact, or a larger --proj-dim, would show whether any row stands out.",
        ]
    if any(first.score - item.score < 2 * math.hypot(error, item.error or 0) for item in top[1:]):
        return ["The first place is within the noise: another seed of the projection could put another row there."]
    return []


def _ranking_lines(top: Sequence[RankedRow], bottom: Sequence[RankedRow], method: ScoringMethod) -> list[str]:
    """Return the lines that list both ends of one ranking in a terminal."""
    if not top:
        return [f"  Nothing to rank: this target, or every training row, has no {method.needs}."]
    digits = len(str(max(item.row for item in (*top, *bottom))))
    top_rows = {item.row for item in top}
    bottom = [item for item in bottom if item.row not in top_rows]
    width = max(80, shutil.get_terminal_size((140, 24)).columns)
    lines = []
    for heading, items in zip(metric_labels(method.metric).listing_headings, (top, bottom), strict=True):
        if items:
            lines.append(f"  {heading}")
        for item in items:
            prefix = f"    {_format_numbers(item, method.metric)}  row {item.row:<{digits}}  "
            lines.append((prefix + one_line(item.text, max(20, width - len(prefix) - 1))).rstrip())
    return lines


def _format_numbers(item: RankedRow, metric: str) -> str:
    text = format_score(item.score, metric)
    if item.error is not None:
        text += " " + format_standard_error(item.error, metric).ljust(len(format_standard_error(1, metric)))
    if item.by_set:
        text += f"  [{' '.join(format_score(score, metric) for score in item.by_set)}]"
    return text


class RankingTable(NamedTuple):
    """One end of a ranking as the HTML templates take it: column names, rows of cells, and remarks."""

    names: list[str]
    rows: list[list[str]]
    remarks: list[str]


def ranking_tables(rankings: Sequence[Ranking]) -> list[RankingTable]:
    """Return a table for each of these rankings that has rows. If none has, return one that only says why."""
    if any(rankings):
        return [_ranking_table(ranking) for ranking in rankings if ranking]
    reason = "Nothing is listed: the slice is empty, top_k is 0, or this target or every training row has no gradient."
    return [RankingTable([], [], [reason])]


def _ranking_table(ranking: Ranking) -> RankingTable:
    source, items = ranking._context.source, ranking[:_MAX_TABLE_ROWS]
    metric, (top_name, bottom_name) = source.method.metric, ranking_headings(source)
    columns = {
        "row": [str(item.row) for item in items],
        metric: [format_score(item.score, metric) for item in items],
    }
    if source.errors:
        columns["error"] = [format_standard_error(item.error, metric) for item in items]
    for index in range(len(items[0].by_set)):
        columns[f"TARGET {index + 1}"] = [format_score(item.by_set[index], metric) for item in items]
    columns[top_name if ranking._context.is_top else bottom_name] = [item.text for item in items]
    remarks = ranking_remarks(items)
    if len(ranking) > len(items):
        remarks.append(f"The first {len(items)} of {len(ranking):,}; to_pandas() has all.")
    return RankingTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], remarks)


def _rankings_html(rankings: Sequence[Ranking]) -> str:
    context = rankings[0]._context
    title = column_titles(context.source.with_short_names())[context.target]
    return render("rankings.html", title=title, tables=ranking_tables(rankings))
