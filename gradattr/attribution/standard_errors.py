"""Standard errors of cosine and dot scores: how far another seed of the projection would move them.

To first order, a score's error is a sum of one independent term for each projected coordinate, so the sum of those
terms' squares is its variance. That holds for any weighted sum of scores, however its targets and checkpoints are
correlated. For one pair at one checkpoint, the expected value has a closed form.

A row kept as codes is off by an error at a right angle to itself, in a direction that the seed decides. So only the
part of a target that is unlike the row meets it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gradattr.attribution.groups import Groups
from gradattr.attribution.inputs import Inputs
from gradattr.attribution.metrics import TargetSet, as_float64
from gradattr.store import Store
from gradattr.store.formats import NUMBER_FORMATS, LowBit, RowBlock
from gradattr.store.reader import read_norms, read_roundings, read_rows
from gradattr.store.shard import spans

# The sketch's errors are those of a dense random map, as benchmarks/standard_errors.py checks.
KNOWN_PROJECTORS = ("sketch", "rademacher", "none")
# A group whose mean is within this many errors of the best one's may be the true best.
_CONTENDING = 3

_Blocks = Callable[[], Iterator[RowBlock]]


class _TrainRows(NamedTuple):
    """Some training rows at one checkpoint."""

    vectors: np.ndarray
    norms: np.ndarray  # [rows, 1], before rounding
    roundings: np.ndarray  # [rows, 1]


def largest_of(draws: int) -> float:
    """What the largest of this many standard normal numbers stays below, 95% of the time."""
    return NormalDist().inv_cdf(0.95 ** (1 / draws))


class StandardErrors:
    """`sets` has the TARGETs of each checkpoint. `groups` and `weights` are empty unless there is an aggregate."""

    def __init__(
        self,
        inputs: Inputs,
        unit: bool,
        sets: Sequence[Sequence[TargetSet]],
        groups: Sequence[Groups],
        weights: Sequence[float],
    ) -> None:
        self._checkpoints, self._dim, self._projected = inputs.checkpoints, inputs.dim, inputs.projector != "none"
        self._unit, self._sets, self._groups, self._weights = unit, sets, groups, weights
        self._starts = np.cumsum([0, *(side.count for side in inputs.targets)])

    def __call__(self, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> np.ndarray:
        errors = np.zeros(scores.shape)
        if not self._projected:
            return errors
        if len(self._checkpoints) == 1 and not self._groups:
            return self._of_pairs(rows, columns, scores.astype(np.float64))
        width = max(self._dim, self._starts[-1] if self._groups else 0)
        for start, stop in spans(len(rows), 8 * width * len(self._checkpoints)):
            vectors = [self._read(at, rows[start:stop]) for at in range(len(self._checkpoints))]
            for at, column in enumerate(columns):
                errors[start:stop, at] = self._of_total(vectors) if self._groups else self._of_column(vectors, column)
        return errors

    @cached_property
    def _norms(self) -> tuple[np.ndarray, np.ndarray]:
        return read_norms(self._checkpoints[0].train, self._dim), np.concatenate([item.norms for item in self._sets[0]])

    @cached_property
    def _roundings(self) -> list[np.ndarray]:
        return [read_roundings(checkpoint.train, self._dim) for checkpoint in self._checkpoints]

    @cached_property
    def _draws(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self._dim) / np.sqrt(self._dim)

    def _read(self, checkpoint: int, rows: np.ndarray) -> _TrainRows:
        block = read_rows(self._checkpoints[checkpoint].train, self._dim, rows)
        norms = np.ones(len(rows)) if self._unit else block.norms
        return _TrainRows(as_float64(block, self._unit), norms[:, None], self._roundings[checkpoint][rows, None])

    def _unlike(self, cosines: np.ndarray, roundings: np.ndarray) -> np.ndarray:
        """The squared sine, and a little more: two errors of rounding can carry a cosine this near all the way to 1."""
        return np.maximum(1 - cosines**2, 0) + 4 * roundings**2 / self._dim

    def _of_pairs(self, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> np.ndarray:
        sizes = np.ones(1) if self._unit else np.outer(self._norms[0][rows], self._norms[1][columns])
        errors = 1 - scores**2 if self._unit else np.hypot(sizes, scores)
        if (roundings := self._roundings[0][rows, None]).any():
            errors = np.hypot(errors, sizes * roundings * np.sqrt(self._unlike(_over(scores, sizes), roundings)))
        return errors / np.sqrt(self._dim)

    def _of_column(self, vectors: list[_TrainRows], column: int) -> np.ndarray:
        at = int(self._starts.searchsorted(column, "right")) - 1
        row = np.array([column - self._starts[at]])
        targets = [
            partial(iter, [read_rows(checkpoint.targets[at], self._dim, row)]) for checkpoint in self._checkpoints
        ]
        return _spread(self._terms(vectors, targets, Groups([""], np.ones(1, bool)))[0])

    def _of_total(self, vectors: list[_TrainRows]) -> np.ndarray:
        total, widening = np.zeros(vectors[0].vectors.shape), np.zeros(len(vectors[0].vectors))
        for at, (groups, weight) in enumerate(zip(self._groups, self._weights, strict=True)):
            terms, means = self._terms(vectors, [sets[at].blocks for sets in self._sets], groups)
            total += weight * terms
            # The largest of several noisy means is too large on average, the more so the more of them are close.
            spread = _spread(terms)
            contenders = (means >= (means.max(axis=1) - _CONTENDING * spread)[:, None]).sum(axis=1)
            factors = np.array([max(1, largest_of(count) / 2) for count in contenders.tolist()])
            widening += (weight * spread) ** 2 * (factors**2 - 1)
        return np.sqrt(_spread(total) ** 2 + widening)

    def _terms(
        self, vectors: list[_TrainRows], targets: Sequence[_Blocks], groups: Groups
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's part in the error of the best group's mean, and the means of all groups."""
        by_checkpoint = [
            np.hstack([rows.vectors @ as_float64(block, self._unit).T for block in blocks()])
            for rows, blocks in zip(vectors, targets, strict=True)
        ]
        means = groups.means(np.tensordot([checkpoint.weight for checkpoint in self._checkpoints], by_checkpoint, 1))
        shares = groups.shares(means.argmax(axis=1))
        terms = np.zeros(vectors[0].vectors.shape)
        for checkpoint, rows, blocks, scores in zip(self._checkpoints, vectors, targets, by_checkpoint, strict=True):
            done, weights, target = 0, checkpoint.weight * shares, np.zeros(terms.shape)
            parts = weights * scores
            for block in blocks():
                others, columns = as_float64(block, self._unit), slice(done, done + len(block.norms))
                done = columns.stop
                target += weights[:, columns] @ others
                if self._unit:  # both lengths are projected too, which cancels part of the product's error
                    terms -= (parts[:, columns] / 2) @ others**2
            terms += rows.vectors * target
            score, unit = parts.sum(axis=1, keepdims=True), rows.vectors
            if _holds_only_signs(checkpoint.train):  # finer codes are near enough to stand for the row itself
                signs = _over(rows.vectors, rows.norms)
                unit = self._with_sizes(signs, rows.roundings, target)
                terms += score * unit * (unit - signs)  # the error of the row's scale
            if self._unit:
                terms -= score / 2 * unit**2
        return terms - terms.mean(axis=1, keepdims=True), means

    def _with_sizes(self, signs: np.ndarray, roundings: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Unit rows with these signs, and with the sizes of Gaussian numbers at the same cosine to the target.

        The true sizes are gone. They matter only as far as a row is like its target, which then tells of them.
        """
        direction = _over(target, np.linalg.norm(target, axis=1, keepdims=True))
        cosines = np.einsum("nk,nk->n", signs, direction)[:, None]
        return np.copysign(cosines * direction + np.sqrt(self._unlike(cosines, roundings)) * self._draws, signs)


def _holds_only_signs(store: Store) -> bool:
    number_format = NUMBER_FORMATS[store.header.number_format] if store.header else None
    return isinstance(number_format, LowBit) and number_format.bits == 1


def _spread(terms: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nk,nk->n", terms, terms))


def _over(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What has no size is all zeros, and stays so."""
    return values / np.where(sizes > 0, sizes, 1)
