"""`Scores`, the one type that later verbs take: just computed, read back from a file, or made from a bare array."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradattr.attribution.ranking import Ranking, Rankings, TopAndBottom, ranking_tables
from gradattr.attribution.score_files import load_scores, require_free, save_array, save_every_row, save_rankings
from gradattr.attribution.source import ScoreBlock, ScoreSource, column_titles, error_legend, introduction
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy
from gradattr.store.frames import rows_frame
from gradattr.store.shard import spans
from gradattr.utils.console import note
from gradattr.utils.text import render

if TYPE_CHECKING:
    import pandas

# More scores than fit in this are not kept, so that ranking takes the same memory at any size.
MAX_KEPT_BYTES = 64_000_000
# Columns that take more than this together are fetched in several passes.
MAX_FETCHED_BYTES = 256_000_000
_SHOWN_TARGETS = 10
_SHOWN_ROWS = 5


class Scores:
    """`str()` lists the rankings. `np.asarray` gives float32 [train, target], or [train] if aggregated."""

    def __init__(
        self,
        source: ScoreSource,
        usable: np.ndarray,
        matrix: np.ndarray | None,
        top_k: int,
        rankings: Rankings | None = None,
    ) -> None:
        """The [rows, columns] `matrix` and the `rankings`, if not given, are taken from `source` on first use."""
        self.source = source
        self.usable = usable  # for each training row, whether it has a gradient
        self.shape: tuple[int, ...] = source.shape
        self._matrix, self._top_k, self._rankings = matrix, top_k, rankings

    def top(self, target: int = 0) -> Ranking:
        """A target's `top_k` highest rows, highest first. Several TARGETs count on as one."""
        return self._ranked().end(target, is_top=True)

    def bottom(self, target: int = 0) -> Ranking:
        """A target's `top_k` lowest rows, lowest first."""
        return self._ranked().end(target, is_top=False)

    def ends(self, target: int = 0) -> TopAndBottom:
        """A target's proponents and opponents: `top` and `bottom`, except that no row is in both."""
        top, bottom = self.top(target)[: (self._ranked().ranked_rows + 1) // 2], self.bottom(target)
        listed = {item.row for item in top}
        bottom[:] = [item for item in bottom if item.row not in listed]
        return TopAndBottom(top, bottom)

    def errors(self) -> np.ndarray:
        """The standard error of every score, in the same shape. NaN for rows and targets with no gradient."""
        source = self.source
        if source.errors is None:
            raise GradattrError("Standard errors are known only for cosine and dot scores of stores with a record.")
        scores = self.matrix()
        errors, columns = np.empty(scores.shape, np.float32), np.arange(scores.shape[1])
        for start, stop in spans(len(scores), 8 * len(columns)):
            errors[start:stop] = source.errors(np.arange(start, stop), columns, scores[start:stop])
        errors[~self.usable] = errors[:, ~source.usable_columns] = np.nan
        return errors.reshape(self.shape)

    def to_pandas(self, target: int | None = None, data: Any = None) -> "pandas.DataFrame":
        """Every training row with its text and original columns, and its scores for one target or for all.

        `data` says where the data is, if it has moved. A row with no gradient has NaN for a score.
        """
        source, rows = self.source, np.arange(self.shape[0])
        if target is None and len(source.usable_columns) > 1:
            matrix = np.where(self.usable[:, None] & source.usable_columns, self.matrix(), np.nan)
            return rows_frame(source.train, rows, {f"target_{at}": column for at, column in enumerate(matrix.T)}, data)
        target = checked_target(self, target)
        [column] = self.columns([target])
        known = self.usable & source.usable_columns[target]
        numbers = {"score": np.where(known, column, np.nan)}
        if source.errors:
            numbers["error"] = np.where(known, source.errors(rows, np.array([target]), column[:, None])[:, 0], np.nan)
        return rows_frame(source.train, rows, numbers, data)

    def matrix(self) -> np.ndarray:
        """Every score as [rows, columns], which is kept from now on."""
        if self._matrix is None:
            matrix = _empty_matrix(self.source)
            for rows, block in self.blocks():
                matrix[rows] = block
            self._matrix = matrix
        return self._matrix

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Training rows in order, with their [rows, columns] scores. Those too many to keep are computed again."""
        if self._matrix is None:
            for block in self.source.blocks():
                yield block.rows, block.scores
        else:
            for start, stop in spans(*self._matrix.shape):
                yield slice(start, stop), self._matrix[start:stop]

    def columns(self, targets: Sequence[int]) -> Iterator[np.ndarray]:
        """These targets' scores over all training rows, without holding those of every target."""
        step = max(1, MAX_FETCHED_BYTES // (4 * self.shape[0]))
        for first in range(0, len(targets), step):
            wanted = list(targets[first : first + step])
            columns = np.empty((len(wanted), self.shape[0]), np.float32)
            for rows, block in self.blocks():
                columns[:, rows] = block[:, wanted].T
            yield from columns

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.matrix().reshape(self.shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Scores: {self.source.method.metric} {list(self.shape)}; print it to read the rankings>"

    def __str__(self) -> str:
        return self._ranked().listing()

    def _repr_html_(self) -> str:
        source, titles = self.source, column_titles(self.source.with_short_names())
        sentences = introduction(source, int(np.count_nonzero(~self.usable)))
        if source.errors and source.exact is not True:
            sentences.append(error_legend(source))
        targets = [
            (title, ranking_tables([end[:_SHOWN_ROWS] for end in self.ends(target)]))
            for target, title in enumerate(titles[:_SHOWN_TARGETS])
        ]
        limits = f"Up to {_SHOWN_ROWS} rows at each end; ends(target) lists top_k."
        if len(titles) > _SHOWN_TARGETS:
            limits = f"The first {_SHOWN_TARGETS} of {len(titles):,} targets. {limits}"
        return render("scores.html", introduction=" ".join(sentences), targets=targets, limits=limits)

    def _ranked(self) -> Rankings:
        if self._rankings is None:
            rankings = Rankings(self.source, self._top_k)
            for block in self.source.blocks():
                rankings.add(block)
            rankings.finish()
            self._rankings = rankings
        return self._rankings


def compute_scores(source: ScoreSource, top_k: int, out: Path | None, overwrite: bool) -> Scores:
    """One pass over the training rows ranks them and writes `out`."""
    if out:
        require_free(source, out, overwrite)
    rankings, usable = Rankings(source, top_k), np.zeros(source.train.count, bool)
    matrix = _empty_matrix(source) if 4 * math.prod(source.shape) <= MAX_KEPT_BYTES else None

    def blocks() -> Iterator[ScoreBlock]:
        for block in source.blocks():
            rankings.add(block)
            usable[block.rows] = block.usable
            if matrix is not None:
                matrix[block.rows] = block.scores
            yield block

    if out and is_npy(out):
        save_array(source, blocks(), out)
    elif out and not source.per_target:
        save_every_row(source, blocks(), out)
    else:
        for _ in blocks():
            pass
    rankings.finish()
    if out and not is_npy(out) and source.per_target:
        save_rankings(rankings, out)
    return Scores(source, usable, matrix, top_k, rankings)


def open_scores(scores: Any, top_k: int = ScoreOptions.top_k) -> Scores:
    """What `score` returned, as it is; or the file that it wrote, another file of numbers, or an array.

    A file keeps no standard errors and no texts of targets. Bare numbers are held as float64, a column a target.
    """
    if not isinstance(scores, Scores):
        source, usable, matrix = load_scores(scores)
        scores = Scores(source, usable, matrix, top_k)
    if scores.source.train.data is None:
        name = scores.source.train.name
        note(f"No record says which rows {name} stands for, so only their number is checked against the data.")
    return scores


def checked_target(scores: Scores, target: Any) -> int:
    """The number of a column, which is the first unless one is given."""
    count = len(scores.source.usable_columns)
    if target is None:
        return 0
    if not isinstance(target, (int, np.integer)) or not 0 <= target < count:
        raise GradattrError(f"There is no target {target!r:.40}: these scores have 0 to {count - 1}.")
    return int(target)


def _empty_matrix(source: ScoreSource) -> np.ndarray:
    return np.empty((source.train.count, len(source.usable_columns)), np.float32)
