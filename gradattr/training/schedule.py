"""Decides which rows each training step takes, and at what learning rate."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch
from transformers import get_scheduler

from gradattr.config.train import OptimizerOptions, TrainOptions
from gradattr.data import Batch, Examples, collate
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError


class BatchSchedule:
    """Splits the data into training `rows` and `holdout` rows, and assigns the training rows to steps.

    A step's rows depend only on the seed and the step's number, so resuming needs no saved sampler state.
    """

    def __init__(self, examples: Examples, options: TrainOptions) -> None:
        usable = np.flatnonzero(examples.flags & int(EMPTY) == 0)
        not_pairs = usable[~examples.is_pair[usable]]
        if options.objective == "dpo" and len(not_pairs):
            raise GradattrError(f"--objective dpo needs preference pairs, and row {not_pairs[0]} is not one.")
        if options.objective != "dpo" and examples.is_pair.any():
            raise GradattrError(
                "Preference pairs cannot be trained on with the default loss. Add --objective dpo, "
                "or train on the chosen replies with --prompt-column prompt --response-column chosen."
            )
        held_out = int(options.holdout) if options.holdout >= 1 else _fraction_of(len(usable), options.holdout)
        if held_out >= len(usable):
            raise GradattrError(
                f"No row is left to train on: {len(usable):,} have a loss, and --holdout takes {held_out:,}."
            )
        shuffled = usable[_permutation(len(usable), options.seed, 0)]
        remaining = shuffled[held_out:]
        self.holdout = np.sort(shuffled[:held_out])
        self.rows = np.sort(remaining[: _fraction_of(len(remaining), options.fraction)])
        self.steps_per_epoch = math.ceil(len(self.rows) / options.batch_size)
        self.steps = options.steps or (options.epochs or 1) * self.steps_per_epoch
        self.examples = examples
        self._options = options

    def rows_of(self, step: int) -> np.ndarray:
        """Return the rows of a step, counted from 1. An epoch's last batch may be short, and is never dropped."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        order = _permutation(len(self.rows), self._options.seed, epoch + 1)
        start = index * self._options.batch_size
        return self.rows[order[start : start + self._options.batch_size]]

    def saves_at(self, step: int) -> bool:
        """Return whether a checkpoint is saved after this step."""
        return step == self.steps or step % (self._options.output.save_every or self.steps_per_epoch) == 0

    def passes(self, row_count: int, ranks: int) -> int:
        """Return how many micro-batches each rank needs when `ranks` data-parallel ranks share this many rows."""
        return math.ceil(row_count / (ranks * self._options.micro_batch_size))

    def batches(self, rows: np.ndarray, rank: int, ranks: int, passes: int) -> Iterator[Batch]:
        """Yield one rank's share of `rows` as `passes` micro-batches, each with rows of similar length."""
        rows = rows[np.argsort(-self.examples.lengths[rows], kind="stable")]
        size = self._options.micro_batch_size
        for start in range(0, passes * size, size):
            batch_rows = rows[rank::ranks][start : start + size]
            if len(batch_rows):
                yield collate(self.examples, batch_rows)
            else:  # all ranks must run the same number of passes, so this one runs a row at zero weight
                batch = collate(self.examples, rows[-1:])
                yield dataclasses.replace(batch, weights_S=np.zeros_like(batch.weights_S))


def _fraction_of(count: int, fraction: float) -> int:
    return max(1, round(fraction * count)) if fraction else 0


@lru_cache(maxsize=1)
def _permutation(count: int, seed: int, stream: int) -> np.ndarray:
    # Unlike numpy's newer generators, RandomState promises the same numbers in every version.
    return np.random.RandomState([seed, stream]).permutation(count)


def learning_rate_schedule(options: OptimizerOptions, total_steps: int) -> Callable[[int], float]:
    """Return a function from the number of finished steps to the next step's fraction of the peak learning rate."""
    warmup = int(options.warmup) if options.warmup >= 1 else math.ceil(options.warmup * total_steps)
    name = "constant_with_warmup" if options.schedule == "constant" else options.schedule
    # Only the scheduler's curve is used, so that resuming needs no saved scheduler state.
    (curve,) = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup, total_steps).lr_lambdas

    def factor(done: int) -> float:
        if done > warmup:
            # Restarts use integers here, because "cosine_with_restarts" can round one down to a learning rate of 0.
            done = warmup + (done - warmup) * (options.restarts + 1) % (total_steps - warmup)
        return curve(done)

    return factor
