"""Standard errors of cosine and dot scores: how much they would change with another seed for the projection.

To first order, a score's error is a sum of independent terms, one for each projected coordinate, so its variance is the
sum of their squares. This holds for any weighted sum of scores, however its targets and checkpoints are correlated. For
one row and one target at one checkpoint, there is a closed form.

A row in a low-bit store also has a quantization error, which is orthogonal to the row and points in a random direction.
It therefore affects a score only through the part of the target that is orthogonal to the row.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gradattr.attribution.aggregation import Groups, one_group_per_target
from gradattr.attribution.from_stores.open_stores import OpenedStores
from gradattr.attribution.from_stores.similarity import TargetGradients, as_float64
from gradattr.store.number_formats import NUMBER_FORMATS, LowBit, RowBlock, row_norms
from gradattr.store.reader import Store, read_norms, read_quantization_errors, read_rows
from gradattr.store.shard import spans

# The projectors that these formulas hold for. `python -m benchmarks standard-errors` checks them for the sketch.
KNOWN_PROJECTORS = ("sketch", "rademacher", "none")
# A group whose mean is within this many errors of the best one's may be the true best.
_CLOSE_ERRORS = 3

_BlockReader = Callable[[], Iterator[RowBlock]]  # each call reads the targets from the start


class _TrainRows(NamedTuple):
    """Some training rows at one checkpoint."""

    vectors: np.ndarray
    norms: np.ndarray  # [rows, 1], before quantization
    quant_errors: np.ndarray  # [rows, 1]: the quantization error, relative to the norm


def max_normal_bound(draws: int) -> float:
    """Return the value that the largest of this many standard normal draws stays below 95% of the time."""
    return NormalDist().inv_cdf(0.95 ** (1 / draws))


class StandardErrors:
    """Computes the standard errors of scores between stores. An instance is called as `ScoreSource.errors`.

    `normalize` is true for cosines. A target set is one store of targets, and `target_sets` is indexed by checkpoint
    and then by set. `groups` and `weights` have one entry for each set, and are empty without --aggregate.
    """

    def __init__(
        self,
        inputs: OpenedStores,
        normalize: bool,
        target_sets: Sequence[Sequence[TargetGradients]],
        groups: Sequence[Groups],
        weights: Sequence[float],
    ) -> None:
        self._checkpoints, self._dim, self._projected = inputs.checkpoints, inputs.dim, inputs.projector != "none"
        self._normalize, self._target_sets, self._groups, self._weights = normalize, target_sets, groups, weights
        self._set_starts = np.cumsum([0, *(targets.count for targets in inputs.targets)])

    def __call__(self, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the standard errors of `scores`, which belong to these training rows and columns."""
        errors = np.zeros(scores.shape)
        if not self._projected:
            return errors
        if len(self._checkpoints) == 1 and not self._groups:
            return self._closed_form_errors(rows, columns, scores.astype(np.float64))
        width = max(self._dim, self._set_starts[-1] if self._groups else 0)
        for start, stop in spans(len(rows), 8 * width * len(self._checkpoints)):
            train_rows = [self._read_rows(index, rows[start:stop]) for index in range(len(self._checkpoints))]
            for index, column in enumerate(columns):
                if self._groups:
                    errors[start:stop, index] = self._aggregate_errors(train_rows)
                else:
                    errors[start:stop, index] = self._column_errors(train_rows, column)
        return errors

    @cached_property
    def _norms(self) -> tuple[np.ndarray, np.ndarray]:
        """The norms of all training rows and of all targets, at the first checkpoint."""
        target_norms = np.concatenate([targets.norms for targets in self._target_sets[0]])
        return read_norms(self._checkpoints[0].train, self._dim), target_norms

    @cached_property
    def _quant_errors(self) -> list[np.ndarray]:
        return [read_quantization_errors(checkpoint.train, self._dim) for checkpoint in self._checkpoints]

    @cached_property
    def _gaussian_draws(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self._dim) / np.sqrt(self._dim)

    def _read_rows(self, checkpoint: int, rows: np.ndarray) -> _TrainRows:
        block = read_rows(self._checkpoints[checkpoint].train, self._dim, rows)
        norms = np.ones(len(rows)) if self._normalize else block.norms
        return _TrainRows(
            as_float64(block, self._normalize), norms[:, None], self._quant_errors[checkpoint][rows, None]
        )

    def _sine_squared(self, cosines: np.ndarray, quant_errors: np.ndarray) -> np.ndarray:
        """Return 1 - cos^2, plus a margin, because quantization can push a cosine that is near 1 all the way to 1."""
        return np.maximum(1 - cosines**2, 0) + 4 * quant_errors**2 / self._dim

    def _closed_form_errors(self, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the errors of scores that each compare one row with one target at one checkpoint."""
        norms = np.ones(1) if self._normalize else np.outer(self._norms[0][rows], self._norms[1][columns])
        errors = 1 - scores**2 if self._normalize else np.hypot(norms, scores)
        quant_errors = self._quant_errors[0][rows, None]
        if quant_errors.any():
            sines = np.sqrt(self._sine_squared(_divide_or_zero(scores, norms), quant_errors))
            errors = np.hypot(errors, norms * quant_errors * sines)
        return errors / np.sqrt(self._dim)

    def _column_errors(self, train_rows: list[_TrainRows], column: int) -> np.ndarray:
        """Return the errors of one target's scores, which are averaged over checkpoints."""
        index = int(self._set_starts.searchsorted(column, "right")) - 1
        row = np.array([column - self._set_starts[index]])
        blocks = [read_rows(checkpoint.targets[index], self._dim, row) for checkpoint in self._checkpoints]
        readers = [partial(iter, [block]) for block in blocks]  # each yields only this target
        terms, _ = self._error_terms(train_rows, readers, one_group_per_target(np.ones(1, bool)))
        return row_norms(terms)

    def _aggregate_errors(self, train_rows: list[_TrainRows]) -> np.ndarray:
        """Return the errors of scores that are aggregated over targets."""
        total, extra_variance = np.zeros(train_rows[0].vectors.shape), np.zeros(len(train_rows[0].vectors))
        for index, (groups, weight) in enumerate(zip(self._groups, self._weights, strict=True)):
            readers = [target_sets[index].blocks for target_sets in self._target_sets]
            terms, means = self._error_terms(train_rows, readers, groups)
            total += weight * terms
            # The maximum of several noisy means is biased upwards, and the bias grows with the number of close ones.
            errors = row_norms(terms)
            close_counts = (means >= (means.max(axis=1) - _CLOSE_ERRORS * errors)[:, None]).sum(axis=1)
            factors = np.array([max(1, max_normal_bound(count) / 2) for count in close_counts.tolist()])
            extra_variance += (weight * errors) ** 2 * (factors**2 - 1)
        return np.sqrt(row_norms(total) ** 2 + extra_variance)

    def _error_terms(
        self, train_rows: list[_TrainRows], targets: Sequence[_BlockReader], groups: Groups
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's term in the error of the best group's mean, and the means of all groups.

        `train_rows` and `targets` have one entry for each checkpoint.
        """
        by_checkpoint = [
            np.hstack([rows.vectors @ as_float64(block, self._normalize).T for block in blocks()])
            for rows, blocks in zip(train_rows, targets, strict=True)
        ]
        means = groups.means(np.tensordot([checkpoint.weight for checkpoint in self._checkpoints], by_checkpoint, 1))
        target_weights = groups.mean_weights(means.argmax(axis=1))
        terms = np.zeros(train_rows[0].vectors.shape)
        for checkpoint, rows, blocks, scores in zip(self._checkpoints, train_rows, targets, by_checkpoint, strict=True):
            weights = checkpoint.weight * target_weights
            parts = weights * scores  # what each target adds to the row's score
            target = np.zeros(terms.shape)  # for each row, the weighted sum of its targets
            start = 0
            for block in blocks():
                target_vectors, columns = as_float64(block, self._normalize), slice(start, start + len(block.norms))
                start = columns.stop
                target += weights[:, columns] @ target_vectors
                if self._normalize:  # both norms are projected too, which cancels part of the product's error
                    terms -= (parts[:, columns] / 2) @ target_vectors**2
            terms += rows.vectors * target
            score, row_vectors = parts.sum(axis=1, keepdims=True), rows.vectors
            if _holds_only_signs(checkpoint.train):  # with more bits, the stored row is close enough to the true one
                signs = _divide_or_zero(rows.vectors, rows.norms)
                row_vectors = self._impute_magnitudes(signs, rows.quant_errors, target)
                terms += score * row_vectors * (row_vectors - signs)  # the error of the row's scale
            if self._normalize:
                terms -= score / 2 * row_vectors**2
        return terms - terms.mean(axis=1, keepdims=True), means

    def _impute_magnitudes(self, signs: np.ndarray, quant_errors: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return plausible unit rows for a 1-bit store, which kept only the signs of their coordinates.

        The magnitudes are those of Gaussian vectors with the same cosine to the target. They matter only to the extent
        that a row resembles its target, and then the target's coordinates are a good guide to them.
        """
        direction = _divide_or_zero(target, np.linalg.norm(target, axis=1, keepdims=True))
        cosines = np.einsum("nk,nk->n", signs, direction)[:, None]
        sines = np.sqrt(self._sine_squared(cosines, quant_errors))
        return np.copysign(cosines * direction + sines * self._gaussian_draws, signs)


def _holds_only_signs(store: Store) -> bool:
    number_format = NUMBER_FORMATS[store.header.number_format] if store.header else None
    return isinstance(number_format, LowBit) and number_format.bits == 1


def _divide_or_zero(values: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Divide rows by their norms, leaving rows of zeros as they are."""
    return values / np.where(norms > 0, norms, 1)
