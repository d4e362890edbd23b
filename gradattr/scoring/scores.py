"""The result of scoring: both ends of each ranking, and every score on request."""

import math
import operator
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.console import counted, printable
from gradattr.errors import GradattrError
from gradattr.scoring.comparison import Comparison, ScoreBlock
from gradattr.scoring.listing import Ranked, ranking_lines
from gradattr.scoring.ranking import Leaders
from gradattr.scoring.saving import save_scores
from gradattr.store import Store

# More scores than fit in this are not kept, so that ranking takes the same memory at any size.
MAX_KEPT_BYTES = 64_000_000


class Scores:
    """`str()` lists the rankings. `np.asarray` gives float32 [train, target], or [train] if aggregated."""

    def __init__(self, comparison: Comparison, ends: tuple[Leaders, Leaders], matrix: np.ndarray | None, empty: int):
        self.shape: tuple[int, ...] = comparison.shape
        self._comparison, self._ends, self._matrix, self._empty = comparison, ends, matrix, empty
        listed = np.unique(np.concatenate([rows for end in ends for rows in end.rows]))
        self._texts = dict(zip(listed.tolist(), _texts(comparison.inputs.train, listed), strict=True))
        self._titles = _titles(comparison)

    def top(self, target: int = 0) -> list[Ranked]:
        """A target's `top_k` highest rows, highest first, as (row, score, text). Several TARGETs count on as one."""
        return self._end(self._ends[0], target)

    def bottom(self, target: int = 0) -> list[Ranked]:
        """A target's `top_k` lowest rows, lowest first."""
        return self._end(self._ends[1], target)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._matrix is None:
            matrix = np.empty((self.shape[0], math.prod(self.shape[1:])), np.float32)
            for block in self._comparison.blocks():
                matrix[block.start : block.start + len(block.scores)] = block.scores
            self._matrix = matrix
        return np.array(self._matrix.reshape(self.shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Scores: {self._comparison.metric} {list(self.shape)}; print it to read the rankings>"

    def __str__(self) -> str:
        comparison, inputs = self._comparison, self._comparison.inputs
        lines = [
            f"{comparison.metric.title()} scores of {counted(len(inputs.train), 'training row')} against "
            f"{counted(sum(map(len, inputs.targets)), 'target')}, from {counted(inputs.dim, 'dimension')}.",
            "Higher means that training on the row lowers the target's loss more. Rows count from 0.",
        ]
        if self._empty:
            lines.append(f"Not ranked: {counted(self._empty, 'training row')} with no gradient.")
        for column, title in enumerate(self._titles if self._ends[0].count else ()):
            lines += ["", *ranking_lines(title, self.top(column), self.bottom(column), comparison.metric)]
        return printable("\n".join(lines), keep="\n")

    def _end(self, end: Leaders, target: int) -> list[Ranked]:
        if not 0 <= operator.index(target) < len(end.rows):
            raise GradattrError(f"There is no ranking {target}: these scores have 0 to {len(end.rows) - 1}.")
        pairs = zip(end.rows[target].tolist(), end.scores[target].tolist(), strict=True)
        return [Ranked(row, score, self._texts[row]) for row, score in pairs]


def compute_scores(comparison: Comparison, top_k: int, out: Path | None, overwrite: bool) -> Scores:
    """One pass over the training rows ranks them and writes `out`."""
    columns = comparison.usable_columns
    ends = Leaders(columns, top_k, 1), Leaders(columns, top_k, -1)
    small = 4 * math.prod(comparison.shape) <= MAX_KEPT_BYTES
    matrix = np.empty((comparison.shape[0], len(columns)), np.float32) if small else None
    empty = 0

    def observed() -> Iterator[ScoreBlock]:
        nonlocal empty
        for block in comparison.blocks():
            for end in ends:
                end.add(block)
            if matrix is not None:
                matrix[block.start : block.start + len(block.scores)] = block.scores
            empty += int((~block.usable).sum())
            yield block

    if out:
        save_scores(comparison, observed(), out, overwrite)
    else:
        deque(observed(), maxlen=0)
    return Scores(comparison, ends, matrix, empty)


def _titles(comparison: Comparison) -> list[str]:
    stores = comparison.inputs.targets
    if comparison.aggregate:
        terms = [f"{comparison.aggregate} over {store.path}" for store in stores]
        if comparison.weights != (1.0,):
            terms = [f"{weight:+g} x {term}" for weight, term in zip(comparison.weights, terms, strict=True)]
        return ["All targets: " + " ".join(terms)]
    return [
        f"Target {row}" + (f" of {store.path}" if len(stores) > 1 else "") + (f": {text}" if text else "")
        for store in stores
        for row, text in enumerate(_texts(store, np.arange(len(store))))
    ]


def _texts(store: Store, rows: np.ndarray) -> list[str]:
    return store.facts(rows).preview if store.header else [""] * len(rows)
