"""Which rows are trained on, and which of them and what learning rate each step takes."""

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
    """A step's rows follow from the seed and its number alone, so resuming needs no state of a sampler."""

    def __init__(self, examples: Examples, options: TrainOptions) -> None:
        usable = np.flatnonzero(examples.flags & int(EMPTY) == 0)
        if options.objective == "dpo" and not examples.is_pair[usable].all():
            raise GradattrError(
                f"--objective dpo needs preference pairs, and row {usable[~examples.is_pair[usable]][0]} is not one."
            )
        if options.objective != "dpo" and examples.is_pair.any():
            raise GradattrError(
                "Preference pairs cannot be trained on by their loss, which has no minimum. Add --objective dpo, "
                "or train on the chosen replies, as with --prompt-column prompt --response-column chosen."
            )
        held = int(options.holdout) if options.holdout >= 1 else _share(options.holdout, len(usable))
        if held >= len(usable):
            raise GradattrError(
                f"No row is left to train on: {len(usable):,} carry a loss, and --holdout takes {held:,}."
            )
        drawn = usable[_shuffled(len(usable), options.seed, 0)]
        self.holdout = np.sort(drawn[:held])
        self.rows = np.sort(drawn[held:][: _share(options.fraction, len(usable) - held)])
        self.steps_per_epoch = math.ceil(len(self.rows) / options.batch_size)
        self.steps = options.steps or (options.epochs or 1) * self.steps_per_epoch
        self.examples, self._options = examples, options

    def rows_of(self, step: int) -> np.ndarray:
        """Steps count from 1. An epoch's last batch may be short, and is never dropped."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        size = self._options.batch_size
        return self.rows[_shuffled(len(self.rows), self._options.seed, epoch + 1)[index * size : (index + 1) * size]]

    def saves_at(self, step: int) -> bool:
        return step == self.steps or step % (self._options.output.save_every or self.steps_per_epoch) == 0

    def passes(self, rows: int, parts: int) -> int:
        return math.ceil(rows / (parts * self._options.micro_batch_size))

    def batches(self, rows: np.ndarray, part: int, parts: int, passes: int) -> Iterator[Batch]:
        """One rank's share, in batches of like length. With no rows left it runs one at no weight, to keep in step."""
        rows = rows[np.argsort(-self.examples.lengths[rows], kind="stable")]
        size = self._options.micro_batch_size
        for start in range(0, passes * size, size):
            own = rows[part::parts][start : start + size]
            batch = collate(self.examples, own if len(own) else rows[-1:])
            yield batch if len(own) else dataclasses.replace(batch, weights_S=np.zeros_like(batch.weights_S))


def _share(share: float, count: int) -> int:
    return max(1, round(share * count)) if share else 0


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, stream: int) -> np.ndarray:
    # Unlike numpy's newer generators, this one promises the same numbers in every version.
    return np.random.RandomState([seed, stream]).permutation(count)


def rate_schedule(options: OptimizerOptions, total: int) -> Callable[[int], float]:
    """From the number of steps done, of `total`, to the next one's share of the peak learning rate."""
    warmup = int(options.warmup) if options.warmup >= 1 else math.ceil(options.warmup * total)
    name = "constant_with_warmup" if options.schedule == "constant" else options.schedule
    # Only its curve is used, so that resuming needs no state of a scheduler.
    (curve,) = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup, total).lr_lambdas

    def factor(done: int) -> float:
        if done > warmup:
            # In whole numbers: "cosine_with_restarts" can round a restart down, and give that step a rate of 0.
            done = warmup + (done - warmup) * (options.restarts + 1) % (total - warmup)
        return curve(done)

    return factor
