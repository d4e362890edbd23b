"""Both ends of each column's ranking: gathered while the scores stream by, and shown as text or as tables."""

import math
import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradattr.attribution.source import ScoreBlock, ScoreSource, column_titles, end_names, error_legend, introduction
from gradattr.attribution.standard_errors import largest_of
from gradattr.errors import GradattrError
from gradattr.store.frames import rows_frame
from gradattr.utils.console import format_count, printable
from gradattr.utils.text import one_line, render

if TYPE_CHECKING:
    import pandas

_TITLE_CHARACTERS = 400
_MOST_TABLE_ROWS = 100
_ROWS_PER_PART = 32  # three empty arrays take about as much memory as this many rows in them


class RankedRow(NamedTuple):
    """A training row in a ranking. Rows count from 0, and those of a bare array have no text."""

    row: int
    score: float
    text: str
    error: float | None  # the standard error; 0 for an exact score, and None where it is not known
    by_set: tuple[float, ...]  # with several aggregated TARGETs, each one's score before its weight


class TopRows:
    """The `count` highest scores of each column, or with `sign` -1 the lowest. Of equals, the earlier row leads.

    `add` every block, in order, before reading `rows`, `scores` or `by_set`.
    """

    def __init__(self, usable_columns: np.ndarray, count: int, sign: int, row_type: type = np.int64) -> None:
        self.count, self._sign, self._row_type = count, np.float32(sign), row_type
        self._to_beat = np.where(usable_columns & (count > 0), -np.inf, np.inf)
        # Candidates pile up to twice the count before they are cut, so the work for each does not grow with it.
        self._parts: list[list[tuple[np.ndarray, ...]]] = [[] for _ in usable_columns]
        self._held = [0] * len(usable_columns)

    def add(self, block: ScoreBlock) -> None:
        better = (block.scores * self._sign > self._to_beat.astype(block.scores.dtype)) & block.usable[:, None]
        for column in np.flatnonzero(better.any(axis=0)).tolist():
            new = better[:, column].nonzero()[0]
            rows = (block.start + new).astype(self._row_type)
            self._parts[column].append((rows, block.scores[:, column][new], block.by_set.take(new, axis=0)))
            self._held[column] += len(new) + _ROWS_PER_PART
            if self._held[column] >= 2 * self.count:
                self._cut(column)

    @cached_property
    def _ranked(self) -> list[tuple[np.ndarray, ...]]:
        ranked: list[tuple[np.ndarray, ...]] = []
        for column, parts in enumerate(self._parts):
            if parts:
                self._cut(column)
            kept = parts.pop() if parts else (np.empty(0, self._row_type), np.empty(0, np.float32), np.empty((0, 0)))
            order = np.argsort(-self._sign * kept[1], kind="stable")
            ranked.append(tuple(values.take(order, axis=0) for values in kept))
        return ranked

    @cached_property
    def rows(self) -> list[np.ndarray]:
        return [rows for rows, _, _ in self._ranked]

    @cached_property
    def scores(self) -> list[np.ndarray]:
        return [scores for _, scores, _ in self._ranked]

    @cached_property
    def by_set(self) -> list[np.ndarray]:
        return [by_set for _, _, by_set in self._ranked]

    def _cut(self, column: int) -> None:
        """To one part of at most `count` rows, which stay in their order."""
        parts = self._parts[column]
        joined = tuple(map(np.concatenate, zip(*parts, strict=True)))
        signed = self._sign * joined[1]
        if len(signed) >= self.count:
            self._to_beat[column] = last = np.partition(signed, -self.count)[-self.count]
            keep = signed > last
            keep[(signed == last).nonzero()[0][: self.count - np.count_nonzero(keep)]] = True
            joined = tuple(values.compress(keep, axis=0) for values in joined)
        parts[:], self._held[column] = [joined], len(joined[0])


class Rankings:
    """The `top_k` highest and lowest rows of every column. `add` each block of the source, and then `finish`."""

    def __init__(self, source: ScoreSource, top_k: int) -> None:
        self.source, self.top_k = source, top_k
        self.ranked_rows = 0  # how many have a gradient
        # Whether the first place is safe depends on the second, listed or not.
        self._highest = TopRows(source.usable_columns, 2 if top_k == 1 else top_k, 1)
        self._lowest = TopRows(source.usable_columns, top_k, -1)

    def add(self, block: ScoreBlock) -> None:
        self._highest.add(block)
        self._lowest.add(block)
        self.ranked_rows += int(block.usable.sum())

    def finish(self) -> None:
        """Read the texts and errors now, so that the rankings outlive the stores."""
        listed = np.unique(np.concatenate([*self._highest.rows, *self._lowest.rows]))
        texts = dict(zip(listed.tolist(), self.source.train.texts(listed), strict=True))
        columns = range(len(self.source.usable_columns))
        self._tops = [self._rows_of(self._highest, column, texts) for column in columns]
        self._bottoms = [self._rows_of(self._lowest, column, texts) for column in columns]
        self._titles = column_titles(self.source)

    def end(self, target: int, *, is_top: bool) -> "Ranking":
        if not isinstance(target, (int, np.integer)) or not 0 <= target < len(self._tops):
            raise GradattrError(f"There is no ranking {target!r:.40}: these scores have 0 to {len(self._tops) - 1}.")
        kept = self._tops[target] if is_top else self._bottoms[target]
        return Ranking(kept[: self.top_k], _Context(self.source, target, is_top, kept, self.ranked_rows))

    def listing(self) -> str:
        """For a terminal."""
        source, legends = self.source, []
        if any(item.error for top in self._tops for item in top):
            legends.append(error_legend(source))
        if len(source.method.weights) > 1:
            legends.append("In brackets stands each TARGET's own score, before its weight.")
        lines = introduction(source, source.train.count - self.ranked_rows, legends)
        if self.top_k:
            for title, top, bottom in zip(self._titles, self._tops, self._bottoms, strict=True):
                lines += ["", one_line(title, _TITLE_CHARACTERS)]
                lines += _ranking_lines(top[: self.top_k], bottom, source.method.metric)
                lines += [f"  {sentence}" for sentence in _noise_warning(top, self.ranked_rows)]
        return printable("\n".join(lines), keep="\n")

    def _rows_of(self, leaders: TopRows, column: int, texts: dict[int, str]) -> list[RankedRow]:
        rows, scores = leaders.rows[column], leaders.scores[column]
        errors: Any = [None] * len(rows)
        if self.source.errors:
            errors = self.source.errors(rows, np.array([column]), scores[:, None])[:, 0].tolist()
        cells = zip(rows.tolist(), scores.tolist(), errors, leaders.by_set[column].tolist(), strict=True)
        return [RankedRow(row, score, texts[row], error, tuple(by_set)) for row, score, error, by_set in cells]


class _Context(NamedTuple):
    """What a ranking, or a slice of one, needs to show itself."""

    source: ScoreSource
    target: int
    is_top: bool
    kept: Sequence[RankedRow]  # all that were kept of this end, listed or not
    ranked_rows: int


class Ranking(list[RankedRow]):
    """A list of ranked rows, which a notebook shows as a table."""

    def __init__(self, items: Iterable[RankedRow], context: _Context) -> None:
        super().__init__(items)
        self._context = context

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Ranking(found, self._context) if isinstance(index, slice) else found

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # open stores cannot be pickled

    def to_pandas(self, data: Any = None) -> "pandas.DataFrame":
        """These rows with their scores, text and original columns. `data` says where the data is, if it has moved."""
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
    """Of one target's ranking. A notebook shows them together."""

    proponents: Ranking
    opponents: Ranking

    def _repr_html_(self) -> str | None:
        # Copying and pickling leave plain lists.
        return _rankings_html(self) if all(isinstance(end, Ranking) for end in self) else None


def score_text(score: float, metric: str) -> str:
    return format(score, "+.4f" if metric in ("cosine", "bm25", "loss", "audit") else "+.3e")


def error_text(error: float | None, metric: str) -> str:
    if not error:
        return "" if error is None else "exact"
    return "±" + format(error, ".4f" if metric == "cosine" else ".1e")


def ranking_remarks(ranking: Ranking) -> list[str]:
    """What would mislead a reader of these rows, if it went unsaid."""
    context, remarks = ranking._context, []
    if context.is_top and (warning := _noise_warning(context.kept, context.ranked_rows)):
        remarks.append(" ".join(warning))
    sign, side, end = (1, "above", "highest") if context.is_top else (-1, "below", "lowest")
    if context.source.targets and any(sign * item.score <= 0 for item in ranking):
        if count := sum(sign * item.score > 0 for item in context.kept):
            rows = "1 row scores" if count == 1 else f"{count:,} rows score"
            remarks.append(f"Only {rows} {side} 0. The others here are merely the next {end}.")
        else:
            remarks.append(f"No row scores {side} 0. These are merely the {end}.")
    return remarks


def _noise_warning(top: Sequence[RankedRow], ranked_rows: int) -> list[str]:
    """What the noise means for the top of a ranking among this many rows, if anything."""
    if not top or top[0].error is None:
        return []
    first, error = top[0], top[0].error
    if abs(first.score) < largest_of(2 * ranked_rows) * error:
        return [
            f"The top is within the noise: among {format_count(ranked_rows, 'row')}, noise alone can give such a score.",
            "--exact, or a larger --proj-dim, would show whether any row stands out.",
        ]
    if any(first.score - item.score < 2 * math.hypot(error, item.error or 0) for item in top[1:]):
        return ["The first place is within the noise: another seed of the projection could put another row there."]
    return []


def _ranking_lines(top: Sequence[RankedRow], bottom: Sequence[RankedRow], metric: str) -> list[str]:
    if not top:
        needed = "words" if metric == "bm25" else "gradient"
        return [f"  Nothing to rank: this target, or every training row, has no {needed}."]
    shown = {item.row for item in top}
    headings = (
        ("highest", "lowest")
        if "influence" in metric or metric in ("loss", "audit")
        else ("most similar", "least similar")
    )
    digits = len(str(max(item.row for item in (*top, *bottom))))
    width = max(80, shutil.get_terminal_size((140, 24)).columns)
    lines = []
    for heading, items in zip(headings, (top, [item for item in bottom if item.row not in shown]), strict=True):
        if items:
            lines.append(f"  {heading}")
        for item in items:
            start = f"    {_numbers_text(item, metric)}  row {item.row:<{digits}}  "
            lines.append((start + one_line(item.text, max(20, width - len(start) - 1))).rstrip())
    return lines


def _numbers_text(item: RankedRow, metric: str) -> str:
    text = score_text(item.score, metric)
    if item.error is not None:
        text += " " + error_text(item.error, metric).ljust(len(error_text(1, metric)))
    if item.by_set:
        text += f"  [{' '.join(score_text(score, metric) for score in item.by_set)}]"
    return text


class RankingTable(NamedTuple):
    names: list[str]
    rows: list[list[str]]
    remarks: list[str]


def ranking_tables(rankings: Sequence[Ranking]) -> list[RankingTable]:
    """For the templates: a table for each of one target's rankings that lists any row, or else why none does."""
    if any(rankings):
        return [_ranking_table(ranking) for ranking in rankings if ranking]
    reason = "Nothing is listed: top_k is 0, or this target or every training row has no gradient."
    if any(len(ranking._context.kept) > 1 for ranking in rankings):
        reason = "No rows."  # an empty slice
    return [RankingTable([], [], [reason])]


def _ranking_table(ranking: Ranking) -> RankingTable:
    source, items = ranking._context.source, ranking[:_MOST_TABLE_ROWS]
    metric, (top_name, bottom_name) = source.method.metric, end_names(source)
    columns = {
        "row": [str(item.row) for item in items],
        metric: [score_text(item.score, metric) for item in items],
    }
    if source.errors:
        columns["error"] = [error_text(item.error, metric) for item in items]
    for at in range(len(items[0].by_set)):
        columns[f"TARGET {at + 1}"] = [score_text(item.by_set[at], metric) for item in items]
    columns[top_name if ranking._context.is_top else bottom_name] = [item.text for item in items]
    remarks = ranking_remarks(items)
    if len(ranking) > len(items):
        remarks.append(f"The first {len(items)} of {len(ranking):,}; to_pandas() has all.")
    return RankingTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], remarks)


def _rankings_html(rankings: Sequence[Ranking]) -> str:
    context = rankings[0]._context
    title = column_titles(context.source.with_short_names())[context.target]
    return render("rankings.html", title=title, tables=ranking_tables(rankings))
