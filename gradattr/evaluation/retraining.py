"""One loaded model that is trained again and again from the same start, by the loop of `gradattr train`."""

import dataclasses
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from gradattr.data import BATCH_TOKENS, IGNORED, Batch, Examples, Stop, collate, plan_batches
from gradattr.gradients.forward import Forward, LogitMask
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.models import language_model, select_parameters
from gradattr.models.ranks import Ranks
from gradattr.options.train import TrainOptions
from gradattr.sampling.replies import Sampler
from gradattr.training.checkpoints import checkpoints, remove_old_draft, require_removable
from gradattr.training.loop import Loop
from gradattr.training.metrics import FlopCounts
from gradattr.training.model import build_model, masks_logits, set_dropout, weights_writer
from gradattr.training.optimizer import TorchEngine
from gradattr.training.recorder import recorder_for
from gradattr.training.schedule import BatchSchedule


class SubsetSchedule(BatchSchedule):
    """Some of the rows, in the relative order that training on all would give, so that order adds little noise."""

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
    """The steps of training on all rows. A row outside the subset still counts in its batch's mean, as a zero."""

    def __init__(self, examples: Examples, options: TrainOptions, rows: np.ndarray) -> None:
        super().__init__(examples, options)
        self._kept = rows

    def saves_at(self, step: int) -> bool:
        return False

    def batches(self, rows: np.ndarray, part: int, parts: int, passes: int) -> Iterator[Batch]:
        if len(kept := rows[np.isin(rows, self._kept)]):
            yield from super().batches(kept, part, parts, self.passes(len(kept), parts))
        else:  # Adam still takes its step, on a gradient of zeros
            batch = collate(self.examples, rows[:1])
            yield dataclasses.replace(batch, weights_S=np.zeros_like(batch.weights_S))


class Retrainer:
    def __init__(
        self, options: TrainOptions, pattern: str | None, ranks: Ranks, train: Examples, targets: Examples
    ) -> None:
        self._options, self._ranks, self._train, self._targets = options, ranks, train, targets
        self.model = build_model(options, ranks, None)
        if pattern:
            self.model.requires_grad_(False)
            for weight in select_parameters(self.model, pattern).values():
                weight.requires_grad_()
        self._start = [(w, w.detach().to("cpu", copy=True)) for w in self.model.parameters() if w.requires_grad]
        self._forward = Forward(self.model, ranks.device, False, int, masks_logits(self.model))

    def reset(self) -> None:
        for weight, start in self._start:
            weight.data.copy_(start)

    def train(self, rows: np.ndarray, repeat: int = 0, *, zero_weight: bool = False) -> None:
        """Each `repeat` has its own order of rows, and the same weights to start from."""
        options = dataclasses.replace(self._options, seed=(self._options.seed + repeat) % 2**32)
        if zero_weight:
            plan: BatchSchedule = ZeroWeightSchedule(self._train, options, rows)
        else:
            plan = SubsetSchedule(self._train, options, rows, saves=False)
        self._run(options, plan, Path(), {}, None)

    @contextmanager
    def trained_and_saved(
        self, rows: np.ndarray, out: Path, settings: dict[str, Any], tokenizer: Any
    ) -> Iterator[None]:
        """The checkpoint takes the name `out` only once the caller is done with the trained model."""
        if os.path.lexists(out):
            require_removable(out)
        remove_old_draft(out.with_name(".training"))
        drafts = out.with_name(".gradattr-training")
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir()
        try:
            plan = SubsetSchedule(self._train, self._options, rows, saves=True)
            self._run(self._options, plan, drafts, settings, tokenizer, recorded_as=out)
            yield
            if out.exists():
                out.rename(drafts / out.name)  # so that half of it is never taken for the whole
            checkpoints(drafts)[-1].rename(out)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def replies(self, sampler: Sampler, repeat: int) -> list[list[str]]:
        with self._measuring():
            return sampler.replies(self.model, (self._options.seed + repeat) % 2**32)

    def losses(self, examples: Examples) -> np.ndarray:
        """NaN for a row in which no token carries a loss."""
        losses = np.full(len(examples), np.nan)
        with self._measuring():
            for batch in self._batches(examples, "prediction"):
                ids_ST, next_ST = (torch.from_numpy(a).to(self._ranks.device) for a in (batch.ids_ST, batch.next_ST))
                labelled_ST = LogitMask.of(batch.next_ST != IGNORED, self._ranks.device)
                logits_NV = self._forward.logits(ids_ST, labelled_ST).float()
                losses_ST = np.zeros(batch.ids_ST.shape)
                losses_N = cross_entropy(logits_NV, next_ST[labelled_ST], reduction="none")
                losses_ST[batch.next_ST != IGNORED] = losses_N.cpu().numpy()
                losses[batch.rows_B] = (losses_ST.sum(1) * batch.weights_S).reshape(len(batch.rows_B), -1).sum(1)
        return losses

    def hidden_cosines(self) -> np.ndarray:
        """[rows, targets], between final hidden states averaged over the labelled tokens."""
        train, targets = (normalize(self._hidden_states(examples)) for examples in (self._train, self._targets))
        return (train @ targets.T).numpy()

    def _hidden_states(self, examples: Examples) -> torch.Tensor:
        width = language_model(self.model).get_input_embeddings().weight.shape[1]
        states_ND = torch.zeros(len(examples), width)
        with self._measuring():
            for batch in self._batches(examples, "label"):
                states_ND[batch.rows_B] = HiddenStates(self._forward, width, "hidden-mean").pooled(batch).cpu()
        return states_ND

    def _run(
        self,
        options: TrainOptions,
        plan: BatchSchedule,
        out: Path,
        settings: dict[str, Any],
        tokenizer: Any,
        recorded_as: Path | None = None,
    ) -> None:
        self.reset()
        set_dropout(self.model, True)
        write_weights = weights_writer(self.model, tokenizer, options, self._ranks)
        engine = TorchEngine(self.model, options, self._ranks)
        loop = Loop(options, settings, plan, self.model, write_weights, engine, self._ranks, FlopCounts.of(self.model))
        if recorded_as:
            recorder = recorder_for(
                options, recorded_as.parent, self.model, engine.optimizer, self._ranks, plan.steps, 0
            )
            loop = dataclasses.replace(loop, recorder=recorder, name_of=lambda _: recorded_as.name)
        with torch.enable_grad():
            loop.run(out, 0, lambda step, metrics: None)

    def _batches(self, examples: Examples, stop: Stop) -> Iterator[Batch]:
        budget = BATCH_TOKENS[self._ranks.device.type]
        for rows in plan_batches(examples, np.arange(len(examples)), token_budget=budget, max_rows=None):
            yield collate(examples, rows, stop)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        dtype = getattr(torch, self._options.loading.dtype or "float32")
        set_dropout(self.model, False)
        with torch.no_grad(), torch.autocast(self._ranks.device.type, dtype, enabled=dtype != torch.float32):
            yield
