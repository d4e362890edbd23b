"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.config.collect import BETA
from gradattr.config.declare import non_default_options
from gradattr.config.train import TrainOptions
from gradattr.data import IGNORED, Batch, Examples
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.models.parallel import bytes_held
from gradattr.models.ranks import Ranks
from gradattr.training.checkpoints import CHECKPOINT, new_checkpoint
from gradattr.training.metrics import FlopCounts, Metrics, peak_memory
from gradattr.training.optimizer import TorchEngine, set_rates
from gradattr.training.record.description import describe_optimizer
from gradattr.training.record.recorder import RunRecorder, clipping_factor
from gradattr.training.record.steps import RecordedBatch
from gradattr.training.schedule import BatchSchedule, rate_schedule
from gradattr.training.train_folder import prune_checkpoints
from gradattr.training.trainable_model import masks_logits, set_dropout, summed_dpo_loss, summed_loss
from gradattr.training.zero import ZeroEngine
from gradattr.utils.files import write_record
from gradattr.utils.run_folder import RunFolder

_MOST_TRIES = 24  # each halves float16's loss scale


@contextmanager
def training_context(device: torch.device, folder: RunFolder) -> Iterator[None]:
    """Leaves the caller's random state as it was, and gives running out of memory its remedy."""
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), cudnn_attention_disabled(device):
            yield
    except torch.OutOfMemoryError as error:
        remedy = "Lower --micro-batch-size or --max-length, or add --activation-checkpointing."
        if needed := folder.other_settings_need():
            remedy = (
                "Lower --micro-batch-size, or add --activation-checkpointing. "
                f"A lower --max-length changes the data, and so needs {needed}."
            )
        raise GradattrError(f"Out of memory. {remedy}") from error


@dataclass(frozen=True)
class Loop:
    """Takes the steps of a plan, and saves checkpoints on the way."""

    options: TrainOptions
    settings: dict[str, Any]
    plan: BatchSchedule
    model: nn.Module
    write_weights: Callable[[Path], None]
    engine: TorchEngine | ZeroEngine
    ranks: Ranks
    work: FlopCounts
    recorder: RunRecorder | None = None
    name_of: Callable[[int], str] = "checkpoint-{}".format  # a checkpoint, within the recorder's run
    tokenizer: Any = None  # saved with the record's starting weights

    def run(self, out: Path, done: int, report: Callable[[int, Metrics], None]) -> None:
        saved = done
        if self.recorder:
            self._describe(self.recorder)
        for step in range(done + 1, self.plan.steps + 1):
            if self.recorder:
                self.recorder.before_step(step)
            metrics = self._step(step)
            saves = self.plan.saves_at(step)
            if saves and len(self.plan.holdout):
                metrics["holdout_loss"] = self._holdout_loss()
            report(step, metrics)
            if self.recorder:
                self._record_step(self.recorder, step, metrics["grad_norm"])
            if saves:
                self._save(out, saved, step)
                saved = step

    def _describe(self, recorder: RunRecorder) -> None:
        loss: dict[str, Any] = {"kind": "cross_entropy", "label_smoothing": 0.0, "average": "row"}
        if self.options.objective == "dpo":
            loss = {"kind": "dpo", "loss_type": ["sigmoid"], "loss_weights": [1.0], "label_smoothing": 0.0}
            loss["beta"] = self.options.beta or BETA
        arguments = self.settings | {"micro_batch_size": self.options.micro_batch_size}
        arguments["activation_checkpointing"] = self.options.loading.activation_checkpointing
        trainer = {"class": "gradattr", "arguments": arguments, "ranks": self.ranks.count, "steps": self.plan.steps}
        optimizer = describe_optimizer(self.engine.optimizer, self.model)
        recorder.describe(self.tokenizer, trainer=trainer, loss=loss, optimizer=optimizer)

    def _record_step(self, recorder: RunRecorder, step: int, grad_norm: float) -> None:
        """The first rank records all of the step's rows, each as a batch of its own, which needs no padding."""
        rows = self.plan.rows_of(step) if self.ranks.first else ()
        batches = [RecordedBatch(0, _row_inputs(self.plan.examples, row), len(rows)) for row in rows]
        rates = [float(group["lr"]) for group in self.engine.optimizer.param_groups]
        recorder.after_step(step, batches, rates, clip=clipping_factor(grad_norm, self.options.optim.max_grad_norm))

    def _step(self, step: int) -> Metrics:
        started = time.perf_counter()
        rows = self.plan.rows_of(step)
        part, parts = self.ranks.data_part
        passes = self.plan.passes(self.options.batch_size if self.ranks.mode == "zero" else len(rows), parts)
        set_rates(self.engine.optimizer, self._rate_factor(step - 1))
        total = torch.zeros((), device=self.ranks.device)

        def share_of_mean(batch: Batch) -> Tensor:
            loss = self._loss(batch) / len(rows)
            total.add_(loss.detach())
            return loss

        for _ in range(_MOST_TRIES):
            total.zero_()
            # Dropout needs no saved state, and ranks that split one row's work draw the same masks.
            torch.manual_seed(int(np.random.SeedSequence([self.options.seed, step, part]).generate_state(1)[0]))
            norm = self.engine.step([partial(share_of_mean, b) for b in self.plan.batches(rows, part, parts, passes)])
            loss = self._over_ranks(total)
            if norm is not None or not math.isfinite(loss):
                break
        if norm is None or not math.isfinite(norm + loss):
            remedy = "Lower --lr" + (", or use --dtype bfloat16" if self.options.loading.dtype == "float16" else "")
            raise GradattrError(f"Training diverged at step {step}: the loss or its gradient is not finite. {remedy}.")

        lengths = self.plan.examples.lengths[rows].astype(np.float64)
        labels = float(self.plan.examples.labelled[rows].sum())
        work = self.work
        operations = (
            work.per_token * lengths.sum() + work.per_label * labels + work.per_token_pair * (lengths @ lengths)
        )
        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize(self.ranks.device)
        seconds = time.perf_counter() - started
        return {
            "epoch": step / self.plan.steps_per_epoch,
            "loss": loss,
            "lr": self._rate(step),
            "grad_norm": norm,
            "seconds": seconds,
            "tokens_per_second": float(lengths.sum()) / seconds,
            "tflops": float(operations) / seconds / 1e12,
            "peak_memory": peak_memory(self.ranks.device),
            "weight_memory": bytes_held(self.model),
        }

    def _holdout_loss(self) -> float:
        rows = self.plan.holdout
        part, parts = self.ranks.data_part
        total = torch.zeros((), device=self.ranks.device)
        set_dropout(self.model, False)
        with torch.no_grad():
            for batch in self.plan.batches(rows, part, parts, self.plan.passes(len(rows), parts)):
                total += self._loss(batch) / len(rows)
        set_dropout(self.model, True)
        return self._over_ranks(total)

    def _save(self, out: Path, previous: int, step: int) -> None:
        rates = [self._rate(number) for number in range(previous + 1, step + 1)]
        if self.recorder:
            self.recorder.write_steps()
        with new_checkpoint(out, step, self.ranks) as draft:
            self.write_weights(draft)
            self.ranks.wait()
            engine = self.engine.save(draft)
            if self.ranks.first:
                record = {"step": step, "previous_step": previous, "total_steps": self.plan.steps}
                facts = {"epoch": step / self.plan.steps_per_epoch, "mean_lr": math.fsum(rates) / len(rates)}
                how = {"settings": self.settings, "tokens": non_default_options(self.options.tokens), "engine": engine}
                write_record(draft / CHECKPOINT, record | facts | how)
            if self.recorder:
                self.recorder.add_checkpoint(self.name_of(step), step, final=step == self.plan.steps, draft=draft)
        if self.ranks.first:
            prune_checkpoints(out, self.options.output.keep)
        self.ranks.wait()

    def _loss(self, batch: Batch) -> Tensor:
        device, masked = self.ranks.device, masks_logits(self.model)
        if self.options.objective == "dpo":
            return summed_dpo_loss(self.engine, self.model, batch, device, self.options.beta or BETA, masked=masked)
        return summed_loss(self.engine, batch, device, masked=masked)

    def _over_ranks(self, total: Tensor) -> float:
        return self.ranks.sum(total.clone()).item() * self.ranks.data_part[1] / self.ranks.count

    @cached_property
    def _rate_factor(self) -> Callable[[int], float]:
        return rate_schedule(self.options.optim, self.plan.steps)

    def _rate(self, step: int) -> float:
        optim = self.options.optim
        return (optim.lr if optim.lora_lr is None else optim.lora_lr) * self._rate_factor(step - 1)


def _row_inputs(examples: Examples, row: int) -> dict[str, np.ndarray]:
    """One row in the form of a Trainer's batch, or for a pair a DPOTrainer's, with its number and its weight."""
    sequences = examples.sequences(row)
    width = max(len(sequence.ids) for sequence in sequences)
    ids, mask = np.zeros((2, len(sequences), width), np.int64)
    labels = np.full_like(ids, IGNORED)
    for line, sequence in enumerate(sequences):
        length = len(sequence.ids)
        ids[line, :length], labels[line, :length], mask[line, :length] = sequence.ids, sequence.labels, 1
    inputs = {"input_ids": ids, "attention_mask": mask, "rows": np.array([row])}
    if len(sequences) == 2:
        return inputs | {"completion_mask": labels != IGNORED, "weights": np.array([sequences[0].weight])}
    return inputs | {"labels": labels, "weights": np.array([sequences[0].weight * examples.labelled[row]])}
