"""`Scores`, the object that `gradattr.score` returns and that `select`, `report`, `plot` and `evaluate` take.

`compute_scores` makes one from any `ScoreSource`, and `open_scores` makes one from a saved file or an array.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradattr.attribution.ranking import Ranking, Rankings, TopAndBottom, ranking_tables
from gradattr.attribution.score_arrays import load_scores, save_array
from gradattr.attribution.score_source import ScoreBlock, ScoreSource, column_titles, error_legend, introduction
from gradattr.attribution.score_tables import check_scores_output, save_every_row, save_rankings
from gradattr.attribution.token_scores import TokenScoreFile
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy
from gradattr.store.frames import rows_frame
from gradattr.store.shard import spans
from gradattr.utils.console import note
from gradattr.utils.text import render

if TYPE_CHECKING:
    import pandas

# A larger matrix of scores is not kept, so that ranking needs the same memory for any amount of data.
MAX_KEPT_BYTES = 64_000_000
# `Scores.columns` reads at most this much in one pass over the scores.
MAX_FETCHED_BYTES = 256_000_000
_SHOWN_TARGETS = 10
_SHOWN_ROWS = 5


class Scores:
    """The scores of training rows against targets. A higher score means that the row helps the target more.

    Print it, or show it in a notebook, to read the rankings. `np.asarray(scores)` gives every score as float32, with
    the shape [training rows, targets], or [training rows] if the scores are aggregated or have no targets. Rows and
    targets count from 0, and the targets of several files are numbered consecutively.

    Attributes:
        shape: The shape of that array.
        usable: For each training row, whether it has a gradient. Rows without one score 0 and are not ranked.

    Example:
        scores = gradattr.score("train.npy", "target.npy", top_k=5)
        for item in scores.top(0):
            print(item.row, item.score, item.text)
    """

    def __init__(
        self,
        source: ScoreSource,
        usable: np.ndarray,
        matrix: np.ndarray | None,
        top_k: int,
        rankings: Rankings | None = None,
    ) -> None:
        """If `matrix` or `rankings` is None, it is computed from `source` when first needed."""
        self.source = source
        self.usable = usable  # for each training row, whether it has a gradient
        self.shape: tuple[int, ...] = source.shape
        self._matrix, self._top_k, self._rankings = matrix, top_k, rankings

    def top(self, target: int = 0) -> Ranking:
        """Return the `top_k` training rows with the highest scores for a target, highest first.

        Args:
            target: The number of the target. Aggregated scores have only target 0.

        Returns:
            A list whose items have `row`, `score`, `error`, `text` and `by_set`. It also has `to_pandas()`.

        Example:
            best = scores.top(0)[0]
        """
        return self._get_rankings().end(check_target(self, target), is_top=True)

    def bottom(self, target: int = 0) -> Ranking:
        """Return the `top_k` training rows with the lowest scores for a target, lowest first.

        Args:
            target: The number of the target.

        Returns:
            A list like that of `top`.

        Example:
            worst = scores.bottom(0)[0]
        """
        return self._get_rankings().end(check_target(self, target), is_top=False)

    def ends(self, target: int = 0) -> TopAndBottom:
        """Return both ends of a target's ranking, shortened if necessary so that no row is in both.

        Args:
            target: The number of the target.

        Returns:
            A named tuple of `proponents` (from `top`) and `opponents` (from `bottom`).

        Example:
            proponents, opponents = scores.ends(0)
        """
        top, bottom = self.top(target)[: (self._get_rankings().ranked_rows + 1) // 2], self.bottom(target)
        listed = {item.row for item in top}
        bottom[:] = [item for item in bottom if item.row not in listed]
        return TopAndBottom(top, bottom)

    def errors(self) -> np.ndarray:
        """Return the standard error that the random projection adds to each score.

        Returns:
            An array of the same shape as the scores. It is 0 for exact scores, and NaN for rows and targets that have
                no gradient.

        Raises:
            GradattrError: If the errors are unknown, as they are for influence and for scores read from a file.

        Example:
            clearly_positive = np.asarray(scores) > 2 * scores.errors()
        """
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
        """Return every training row with its scores, as a data frame.

        Args:
            target: The number of one target. By default, all targets are included.
            data: Where the training data is now, if it has moved.

        Returns:
            A frame indexed by row number, with the text and the data's original columns. For one target it has `score`
                and `error`, and for several `target_0`, `target_1` and so on. A row with no gradient has NaN.

        Example:
            scores.to_pandas(0).groupby("source")["score"].mean()
        """
        source, rows = self.source, np.arange(self.shape[0])
        if target is None and len(source.usable_columns) > 1:
            matrix = np.where(self.usable[:, None] & source.usable_columns, self.matrix(), np.nan)
            return rows_frame(
                source.train, rows, {f"target_{index}": column for index, column in enumerate(matrix.T)}, data
            )
        target = check_target(self, target)
        [column] = self.columns([target])
        has_score = self.usable & source.usable_columns[target]
        numbers = {"score": np.where(has_score, column, np.nan)}
        if source.errors:
            numbers["error"] = np.where(
                has_score, source.errors(rows, np.array([target]), column[:, None])[:, 0], np.nan
            )
        return rows_frame(source.train, rows, numbers, data)

    def tokens(self) -> "pandas.DataFrame":
        """Return the score of every labelled token, as a data frame. A row's token scores add up to its score.

        Returns:
            A frame with the columns `row`, `position` (the token's index in the row's input_ids), `text` and `score`.
                For preference pairs it also has `side`, which is 0 in the chosen reply and 1 in the rejected one.

        Raises:
            GradattrError: If these scores were not computed with `token_scores=FILE`.

        Example:
            scores.tokens().nlargest(20, "score")
        """
        import pandas

        if self.source.token_file is None:
            raise GradattrError("These scores are not split by token. Score again with token_scores='tokens.parquet'.")
        file = TokenScoreFile(self.source.token_file)
        if len(file.row_scores) != self.shape[0] or not _are_close(file.row_scores, self.matrix()[:, 0]):
            raise GradattrError(f"{file.path} has been replaced by other scores since these were computed.")
        frame = pandas.DataFrame(file.read()._asdict())
        return frame.drop(columns=["label"] if file.has_pairs else ["label", "side"])

    def matrix(self) -> np.ndarray:
        """Return every score as a [rows, columns] matrix, which then stays in memory."""
        if self._matrix is None:
            matrix = _empty_matrix(self.source)
            for rows, block in self.blocks():
                matrix[rows] = block
            self._matrix = matrix
        return self._matrix

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield ranges of training rows with their [rows, columns] scores, recomputing any that are not in memory."""
        if self._matrix is None:
            for block in self.source.blocks():
                yield block.rows, block.scores
        else:
            for start, stop in spans(*self._matrix.shape):
                yield slice(start, stop), self._matrix[start:stop]

    def columns(self, targets: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield each of these targets' scores for all training rows, without building the whole matrix."""
        step = max(1, MAX_FETCHED_BYTES // (4 * self.shape[0]))
        for first in range(0, len(targets), step):
            batch = list(targets[first : first + step])
            columns = np.empty((len(batch), self.shape[0]), np.float32)
            for rows, block in self.blocks():
                columns[:, rows] = block[:, batch].T
            yield from columns

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.matrix().reshape(self.shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Scores: {self.source.method.metric} {list(self.shape)}; print it to read the rankings>"

    def __str__(self) -> str:
        return self._get_rankings().listing()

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

    def _get_rankings(self) -> Rankings:
        if self._rankings is None:
            rankings = Rankings(self.source, self._top_k)
            for block in self.source.blocks():
                rankings.add(block)
            rankings.finish()
            self._rankings = rankings
        return self._rankings


def compute_scores(source: ScoreSource, top_k: int, out: Path | None, overwrite: bool) -> Scores:
    """Read a source once, ranking its rows and, if `out` is given, writing them to that array or table."""
    if out:
        check_scores_output(source, out, overwrite)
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
    """Return `Scores` for a saved file or an array of numbers. A `Scores` object is returned unchanged.

    A saved file has no standard errors and no target texts. In a plain array, each column counts as one target.
    """
    if not isinstance(scores, Scores):
        source, usable, matrix = load_scores(scores)
        scores = Scores(source, usable, matrix, top_k)
    if scores.source.train.data is None:
        name = scores.source.train.name
        note(f"No record says which rows {name} stands for, so only their number is checked against the data.")
    return scores


def check_target(scores: Scores, target: Any) -> int:
    """Check that `target` is the number of a column of these scores, and return it. None means 0."""
    count = len(scores.source.usable_columns)
    if target is None:
        return 0
    if not isinstance(target, (int, np.integer)) or not 0 <= target < count:
        raise GradattrError(f"There is no target {target!r:.40}: these scores have 0 to {count - 1}.")
    return int(target)


def _are_close(scores: np.ndarray, others: np.ndarray) -> bool:
    return np.allclose(scores, others, rtol=0, atol=0.01 * np.abs(others).max())


def _empty_matrix(source: ScoreSource) -> np.ndarray:
    return np.empty((source.train.count, len(source.usable_columns)), np.float32)
