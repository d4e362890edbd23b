"""Trains one loaded model many times from the same starting weights, with the loop of `gradattr train`."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from gradattr.config.train import TrainOptions
from gradattr.data import Batch, Examples, collate
from gradattr.evaluation.measuring import evaluating, iterate_batches
from gradattr.gradients.forward import ForwardPass
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.models import language_model, select_parameters
from gradattr.models.distributed.ranks import Ranks
from gradattr.training.loop import Loop
from gradattr.training.schedule import BatchSchedule
from gradattr.training.trainable_model import accepts_logit_mask, build_model, set_dropout


class SubsetSchedule(BatchSchedule):
    """Batches a subset of the rows. They keep the order of training on all rows, so that order adds little noise."""

    def __init__(self, examples: Examples, options: TrainOptions, rows: np.ndarray) -> None:
        super().__init__(examples, options)
        self._batches: list[np.ndarray] = []
        for first in range(1, self.steps + 1, self.steps_per_epoch):
            order = np.concatenate([BatchSchedule.rows_of(self, first + step) for step in range(self.steps_per_epoch)])
            self._batches += np.split(
                order[np.isin(order, rows)], range(options.batch_size, len(rows), options.batch_size)
            )
        self.rows = rows
        self.steps, self.steps_per_epoch = len(self._batches), math.ceil(len(rows) / options.batch_size)

    def rows_of(self, step: int) -> np.ndarray:
        return self._batches[step - 1]


class ZeroWeightSchedule(BatchSchedule):
    """Keeps the batches of training on all rows. A row outside the subset counts as a zero in its batch's mean."""

    def __init__(self, examples: Examples, options: TrainOptions, rows: np.ndarray) -> None:
        super().__init__(examples, options)
        self._kept = rows

    def batches(self, rows: np.ndarray, part: int, parts: int, passes: int) -> Iterator[Batch]:
        kept = rows[np.isin(rows, self._kept)]
        if len(kept):
            yield from super().batches(kept, part, parts, self.passes(len(kept), parts))
        else:  # Adam still takes its step, on a gradient of zeros
            batch = collate(self.examples, rows[:1])
            yield dataclasses.replace(batch, weights_S=np.zeros_like(batch.weights_S))


class Retrainer:
    """Holds the model and a copy of its starting weights, and resets it before each training."""

    def __init__(
        self, options: TrainOptions, pattern: str | None, ranks: Ranks, train: Examples, targets: Examples
    ) -> None:
        self._options, self._ranks, self._train, self._targets = options, ranks, train, targets
        self.model = build_model(options, ranks, None)
        if pattern:
            self.model.requires_grad_(False)
            for weight in select_parameters(self.model, pattern).values():
                weight.requires_grad_()
        self._start = [
            (weight, weight.detach().to("cpu", copy=True)) for weight in self.model.parameters() if weight.requires_grad
        ]

    def reset(self) -> None:
        for weight, start in self._start:
            weight.data.copy_(start)

    def train(self, rows: np.ndarray, repeat: int = 0, *, zero_weight: bool = False) -> None:
        """Train on these rows from the starting weights. Each `repeat` shuffles the rows differently."""
        options = dataclasses.replace(self._options, seed=(self._options.seed + repeat) % 2**32)
        schedule_type = ZeroWeightSchedule if zero_weight else SubsetSchedule
        loop = self._new_loop(options, schedule_type(self._train, options, rows))
        with torch.enable_grad():
            for step in range(1, loop.schedule.steps + 1):
                loop.take_step(step)

    def train_and_save(self, checkpoint: Path, settings: dict[str, Any], tokenizer: Any) -> None:
        """Train on all rows from the starting weights, and save `checkpoint`. The run's record goes beside it."""
        loop = self._new_loop(self._options, BatchSchedule(self._train, self._options))
        with torch.enable_grad():
            loop.run(checkpoint.parent, settings, tokenizer, only_checkpoint=checkpoint.name)

    def hidden_cosines(self) -> np.ndarray:
        """Return the cosines, as [rows, targets], of final hidden states averaged over the labelled tokens."""
        train, targets = (normalize(self._hidden_states(examples)) for examples in (self._train, self._targets))
        return (train @ targets.T).numpy()

    def _hidden_states(self, examples: Examples) -> torch.Tensor:
        width = language_model(self.model).get_input_embeddings().weight.shape[1]
        pooled = torch.zeros(len(examples), width)
        forward = ForwardPass(self.model, self._ranks.device, False, int, accepts_logit_mask(self.model))
        states = HiddenStates(forward, width, "hidden-mean")
        with evaluating(self.model, self._options.loading.dtype):
            for batch in iterate_batches(examples, self._ranks.device, "label"):
                pooled[batch.rows_B] = states.pooled(batch).cpu()
        return pooled

    def _new_loop(self, options: TrainOptions, schedule: BatchSchedule) -> Loop:
        self.reset()
        set_dropout(self.model, True)
        return Loop(options, schedule, self.model, self._ranks)
