"""The scores of a training store, streamed: the metric, the aggregate within each TARGET, then the weighted sum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from gradattr.console import counted, note
from gradattr.errors import GradattrError
from gradattr.scoring.inputs import Inputs
from gradattr.scoring.metrics import METRICS
from gradattr.scoring.targets import TargetSet
from gradattr.store.numbers import Block, safe_for_products
from gradattr.store.reader import read_block
from gradattr.store.shard import spans

# Targets that take more than this are read again for each block of training rows.
MAX_TARGET_BYTES = 512_000_000
_AGGREGATES: dict[str, Callable[..., np.ndarray]] = {"mean": np.mean, "max": np.max}


class ScoreBlock(NamedTuple):
    start: int
    scores: np.ndarray  # float32 [rows, columns]
    usable: np.ndarray  # for each row, whether it has a gradient and so may be ranked


class Comparison:
    """Has a column for each target row, or a single one when there is an aggregate."""

    def __init__(self, inputs: Inputs, metric: str, aggregate: str | None, weights: tuple[float, ...] | None) -> None:
        self.inputs, self.metric, self.aggregate = inputs, metric, aggregate
        self.weights = _checked_weights(weights, len(inputs.targets)) if aggregate else ()
        self._target_rows = sum(map(len, inputs.targets))
        in_memory = 4 * self._target_rows * inputs.dim <= MAX_TARGET_BYTES
        self.sets = [TargetSet(store, inputs.dim, in_memory) for store in inputs.targets]
        self.shape = (len(inputs.train),) if aggregate else (len(inputs.train), self._target_rows)
        self.usable_columns = np.ones(1, bool) if aggregate else np.concatenate([item.usable for item in self.sets])
        for item in self.sets if aggregate else ():
            _check_aggregable(item)

    def blocks(self) -> Iterator[ScoreBlock]:
        train, dim = self.inputs.train, self.inputs.dim
        warned = False
        with tqdm(total=len(train), desc="scoring", unit="row", delay=2, leave=False, disable=None) as progress:
            # A row costs its numbers, or its scores in float64 and their copies, whichever is more.
            for start, stop in spans(len(train), max(dim, 4 * self._target_rows)):
                block = safe_for_products(read_block(train, dim, start, stop))
                with np.errstate(over="ignore", under="ignore", invalid="ignore"):
                    exact = self._scores(block)
                    scores = exact.astype(np.float32)
                if not np.isfinite(scores).all():
                    row = start + np.flatnonzero(~np.isfinite(scores).all(axis=1))[0]
                    raise GradattrError(
                        f"The score of row {row} is too large for float32. Use --metric cosine, or smaller --weights."
                    )
                if not warned and np.count_nonzero(scores) < np.count_nonzero(exact):
                    note("Some scores are too small for float32 and became 0. --metric cosine is free of scale.")
                    warned = True
                yield ScoreBlock(start, scores + np.float32(0), block.norms > 0)  # adding zero clears -0.0
                progress.update(stop - start)

    def _scores(self, block: Block) -> np.ndarray:
        metric = METRICS[self.metric]
        by_set = [np.hstack([metric(block, targets) for targets in item.blocks()]) for item in self.sets]
        if not self.aggregate:
            return np.hstack(by_set)
        total = np.zeros((len(block.norms), 1))
        for scores, item, weight in zip(by_set, self.sets, self.weights, strict=True):
            total[:, 0] += weight * _AGGREGATES[self.aggregate](scores[:, item.usable], axis=1)
        return total


def _checked_weights(weights: tuple[float, ...] | None, sets: int) -> tuple[float, ...]:
    if weights is None and sets == 1:
        return (1.0,)
    if weights is None or len(weights) != sets:
        given = f", and {len(weights)} given" if weights else ""
        raise GradattrError(
            f"Aggregating needs one of --weights for each TARGET: there are {sets}{given}. "
            f"For their plain sum, pass --weights {','.join('1' * sets)}."
        )
    return weights


def _check_aggregable(targets: TargetSet) -> None:
    empty = int((~targets.usable).sum())
    if empty == len(targets.usable):
        raise GradattrError(
            f"No row of {targets.store.path} has a gradient, so there is nothing to aggregate. "
            "Check that its rows have labelled tokens."
        )
    if empty:
        note(f"Left out of the aggregate: {counted(empty, 'row')} of {targets.store.path} with no gradient.")
