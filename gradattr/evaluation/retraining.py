"""Trains one loaded model many times from the same starting weights, with the loop of `gradattr train`."""

import dataclasses
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from gradattr.config.train import TrainOptions
from gradattr.data import Batch, Examples, collate
from gradattr.evaluation.measuring import evaluating, iterate_batches, make_forward
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.models import language_model, select_parameters
from gradattr.models.distributed.ranks import Ranks
from gradattr.training.checkpoints import checkpoints, is_checkpoint_file
from gradattr.training.loop import Loop
from gradattr.training.metrics import FlopCounts
from gradattr.training.optimizer import TorchEngine
from gradattr.training.recording.recorder import make_recorder
from gradattr.training.schedule import BatchSchedule
from gradattr.training.trainable_model import build_model, set_dropout, weights_writer
from gradattr.utils.outputs import OutputFolder


class SubsetSchedule(BatchSchedule):
    """Batches a subset of the rows. They keep the order of training on all rows, so that order adds little noise."""

    def __init__(self, examples: Examples, options: TrainOptions, rows: np.ndarray, saves: bool) -> None:
        super().__init__(examples, options)
        self._batches: list[np.ndarray] = []
        for first in range(1, self.steps + 1, self.steps_per_epoch):
            order = np.concatenate([BatchSchedule.rows_of(self, first + step) for step in range(self.steps_per_epoch)])
            self._batches += np.split(
                order[np.isin(order, rows)], range(options.batch_size, len(rows), options.batch_size)
            )
        self.rows, self._saves = rows, saves
        self.steps, self.steps_per_epoch = len(self._batches), math.ceil(len(rows) / options.batch_size)

    def rows_of(self, step: int) -> np.ndarray:
        return self._batches[step - 1]

    def saves_at(self, step: int) -> bool:
        return self._saves and step == self.steps


class ZeroWeightSchedule(BatchSchedule):
    """Keeps the batches of training on all rows. A row outside the subset counts as a zero in its batch's mean."""

    def __init__(self, examples: Examples, options: TrainOptions, rows: np.ndarray) -> None:
        super().__init__(examples, options)
        self._kept = rows

    def saves_at(self, step: int) -> bool:
        return False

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
        if zero_weight:
            schedule: BatchSchedule = ZeroWeightSchedule(self._train, options, rows)
        else:
            schedule = SubsetSchedule(self._train, options, rows, saves=False)
        self._run(options, schedule, Path(), {}, None)

    @contextmanager
    def train_and_save(self, rows: np.ndarray, out: Path, settings: dict[str, Any], tokenizer: Any) -> Iterator[None]:
        """Train on these rows and save a checkpoint, which is renamed to `out` only when the `with` block ends."""
        files = OutputFolder(out.parent, is_checkpoint_file)
        files.check(out.name)
        temporary = out.with_name(".gradattr-training")
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        try:
            schedule = SubsetSchedule(self._train, self._options, rows, saves=True)
            self._run(self._options, schedule, temporary, settings, tokenizer, recorded_as=out)
            yield
            files.check(out.name)
            files.remove(out.name)
            checkpoints(temporary)[-1].rename(out)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def hidden_cosines(self) -> np.ndarray:
        """Return the cosines, as [rows, targets], of final hidden states averaged over the labelled tokens."""
        train, targets = (normalize(self._hidden_states(examples)) for examples in (self._train, self._targets))
        return (train @ targets.T).numpy()

    def _hidden_states(self, examples: Examples) -> torch.Tensor:
        width = language_model(self.model).get_input_embeddings().weight.shape[1]
        pooled = torch.zeros(len(examples), width)
        states = HiddenStates(make_forward(self.model), width, "hidden-mean")
        with evaluating(self.model, self._options.loading.dtype):
            for batch in iterate_batches(examples, self._ranks.device, "label"):
                pooled[batch.rows_B] = states.pooled(batch).cpu()
        return pooled

    def _run(
        self,
        options: TrainOptions,
        schedule: BatchSchedule,
        out: Path,
        settings: dict[str, Any],
        tokenizer: Any,
        recorded_as: Path | None = None,
    ) -> None:
        self.reset()
        set_dropout(self.model, True)
        write_weights = weights_writer(self.model, tokenizer, options, self._ranks)
        engine = TorchEngine(self.model, options, self._ranks)
        loop = Loop(
            options, settings, schedule, self.model, write_weights, engine, self._ranks, FlopCounts.of(self.model)
        )
        if recorded_as:
            recorder = make_recorder(
                options, recorded_as.parent, self.model, engine.optimizer, self._ranks, schedule.steps, 0
            )
            loop = dataclasses.replace(loop, recorder=recorder, name_of=lambda _: recorded_as.name)
        with torch.enable_grad():
            loop.run(out, 0, lambda step, metrics: None)
