"""The training loop, shared by `gradattr train`, the retraining in `gradattr evaluate`, and replay."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.config.collect import BETA
from gradattr.config.declare import non_default_options
from gradattr.config.train import TrainOptions
from gradattr.data import Batch
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.models.distributed.parallelize import local_weight_bytes
from gradattr.models.distributed.ranks import Ranks
from gradattr.training.checkpoints import CHECKPOINT, new_checkpoint
from gradattr.training.losses import summed_dpo_loss, summed_loss
from gradattr.training.metrics import FlopCounts, Metrics, peak_memory
from gradattr.training.optimizer import TorchEngine, clipping_factor, set_learning_rates
from gradattr.training.record.steps import RecordedBatch, row_as_inputs
from gradattr.training.recording.description import describe_optimizer
from gradattr.training.recording.recorder import DEFAULT_SNAPSHOTS, RunRecorder
from gradattr.training.saving import adapter_has_embeddings, copy_weights, save_weights
from gradattr.training.schedule import BatchSchedule, learning_rate_schedule
from gradattr.training.train_folder import prune_checkpoints
from gradattr.training.trainable_model import accepts_logit_mask, set_dropout
from gradattr.training.zero import ZeroEngine
from gradattr.utils.console import note
from gradattr.utils.files import write_record

_MAX_OVERFLOW_RETRIES = 24  # each retry of a step halves float16's loss scale
_MEMORY_ADVICE = "Lower --micro-batch-size, add --activation-checkpointing, or lower --max-length and use a new --out."


@contextmanager
def training_context(device: torch.device, advice: str = _MEMORY_ADVICE) -> Iterator[None]:
    """Restore the caller's random state afterwards, and turn running out of memory into an error with advice."""
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), cudnn_attention_disabled(device):
            yield
    except torch.OutOfMemoryError as error:
        raise GradattrError(f"Out of memory. {advice}") from error


class Loop:
    """Takes the optimizer steps of a schedule. Every rank runs one.

    `run` takes all steps and saves checkpoints. A caller that saves nothing calls `take_step` itself. The engine runs
    the model and the optimizer under the chosen parallelism.
    """

    def __init__(
        self,
        options: TrainOptions,
        schedule: BatchSchedule,
        model: nn.Module,
        ranks: Ranks,
        make_engine: Callable[[nn.Module, TrainOptions, Ranks], TorchEngine | ZeroEngine] = TorchEngine,
    ) -> None:
        self.options, self.schedule, self.model, self.ranks = options, schedule, model, ranks
        self._rate_factor = learning_rate_schedule(options.optim, schedule.steps)
        # These two look at the weights before the engine shards them.
        self._flops = FlopCounts.of(model)
        self._save_embeddings = adapter_has_embeddings(model, options.loading.adapter)
        self.engine = make_engine(model, options, ranks)

    def run(
        self,
        out: Path,
        settings: dict[str, Any],
        tokenizer: Any,
        *,
        done: int = 0,
        report: Callable[[int, Metrics], None] | None = None,
        only_checkpoint: str | None = None,
    ) -> None:
        """Take the steps after the first `done`, and write the checkpoints and the run's record in `out`.

        `settings` are stored in each checkpoint, to be compared on resuming. `report` is called after each step. With
        `only_checkpoint`, only the last step is saved, under that name.
        """
        recorder = self._start_recording(out, settings, tokenizer, done)
        last_saved = done
        for step in range(done + 1, self.schedule.steps + 1):
            if recorder:
                recorder.before_step(step)
            metrics = self.take_step(step)
            should_save = step == self.schedule.steps if only_checkpoint else self.schedule.saves_at(step)
            if should_save and len(self.schedule.holdout):
                metrics["holdout_loss"] = self._holdout_loss()
            if report:
                report(step, metrics)
            if recorder:
                self._record_step(recorder, step, metrics["grad_norm"])
            if should_save:
                state = self._checkpoint_state(last_saved, step, settings)
                self._save_checkpoint(out / (only_checkpoint or f"checkpoint-{step}"), state, tokenizer, recorder)
                if self.ranks.first and not only_checkpoint:
                    prune_checkpoints(out, self.options.output.keep)
                self.ranks.wait()
                last_saved = step

    def take_step(self, step: int) -> Metrics:
        """Take the optimizer step with this number, counted from 1."""
        started = time.perf_counter()
        rows = self.schedule.rows_of(step)
        data_rank, data_ranks = self.ranks.data_part
        # DeepSpeed needs the same number of micro-batches in every step, even in an epoch's short last one.
        passes = self.schedule.passes(self.options.batch_size if self.ranks.mode == "zero" else len(rows), data_ranks)
        set_learning_rates(self.engine.optimizer, self._rate_factor(step - 1))
        # Seeding each step means that resuming needs no saved random state, and that tensor-parallel ranks draw the
        # same dropout masks.
        seed = int(np.random.SeedSequence([self.options.seed, step, data_rank]).generate_state(1)[0])
        local_loss = torch.zeros((), device=self.ranks.device)

        def micro_batch_loss(batch: Batch) -> Tensor:
            loss = self._summed_loss(batch) / len(rows)
            local_loss.add_(loss.detach())
            return loss

        for _ in range(_MAX_OVERFLOW_RETRIES):
            local_loss.zero_()
            torch.manual_seed(seed)
            batches = self.schedule.batches(rows, data_rank, data_ranks, passes)
            grad_norm = self.engine.step([partial(micro_batch_loss, batch) for batch in batches])
            loss = self._sum_over_data_ranks(local_loss)
            if grad_norm is not None or not math.isfinite(loss):
                break
        if grad_norm is None or not math.isfinite(grad_norm + loss):
            advice = "Lower --lr, or use --dtype bfloat16" if self.options.loading.dtype == "float16" else "Lower --lr"
            raise GradattrError(f"Training diverged at step {step}: the loss or its gradient is not finite. {advice}.")

        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize(self.ranks.device)
        seconds = time.perf_counter() - started
        lengths = self.schedule.examples.lengths[rows]
        return {
            "epoch": step / self.schedule.steps_per_epoch,
            "loss": loss,
            "lr": self._learning_rate(step),
            "grad_norm": grad_norm,
            "seconds": seconds,
            "tokens_per_second": float(lengths.sum()) / seconds,
            "tflops": self._flops.total(lengths, self.schedule.examples.labelled[rows]) / seconds / 1e12,
            "peak_memory": peak_memory(self.ranks.device),
            "weight_memory": local_weight_bytes(self.model),
        }

    def _holdout_loss(self) -> float:
        rows = self.schedule.holdout
        data_rank, data_ranks = self.ranks.data_part
        passes = self.schedule.passes(len(rows), data_ranks)
        local_loss = torch.zeros((), device=self.ranks.device)
        set_dropout(self.model, False)
        with torch.no_grad():
            for batch in self.schedule.batches(rows, data_rank, data_ranks, passes):
                local_loss += self._summed_loss(batch) / len(rows)
        set_dropout(self.model, True)
        return self._sum_over_data_ranks(local_loss)

    def _checkpoint_state(self, previous_step: int, step: int, settings: dict[str, Any]) -> dict[str, Any]:
        rates = [self._learning_rate(number) for number in range(previous_step + 1, step + 1)]
        return {
            "step": step,
            "previous_step": previous_step,
            "total_steps": self.schedule.steps,
            "epoch": step / self.schedule.steps_per_epoch,
            "mean_lr": math.fsum(rates) / len(rates),
            "settings": settings,
            "tokens": non_default_options(self.options.tokens),
        }

    def _save_checkpoint(self, path: Path, state: dict[str, Any], tokenizer: Any, recorder: RunRecorder | None) -> None:
        if recorder:
            recorder.flush_steps()
        with new_checkpoint(path, self.ranks) as draft:
            weights = copy_weights(self.model, self.ranks)
            if self.ranks.first:
                save_weights(draft, self.model, weights, tokenizer, self._save_embeddings)
            del weights  # the optimizer's state needs the host's memory next
            self.ranks.wait()
            state["engine"] = self.engine.save(draft)
            if self.ranks.first:
                write_record(draft / CHECKPOINT, state)
            if recorder:
                is_last = state["step"] == self.schedule.steps
                recorder.add_checkpoint(path.name, state["step"], final=is_last, draft=draft)

    def _start_recording(self, out: Path, settings: dict[str, Any], tokenizer: Any, done: int) -> RunRecorder | None:
        """Return the run's recorder, or None if the run is not recorded.

        An adapter's run is recorded by default. If that is impossible, it is an error only when --snapshots was given.
        """
        options, steps = self.options, self.schedule.steps
        snapshots = options.output.snapshots
        if snapshots is None and options.trains_adapter:
            snapshots = DEFAULT_SNAPSHOTS
        if not snapshots:
            return None
        optimizer = None if self.ranks.mode == "zero" else self.engine.optimizer
        recorder = RunRecorder(out, self.model, optimizer, self.ranks, snapshots=snapshots, steps=steps, done=done)
        recorder.save_embeddings = self._save_embeddings
        if done and not recorder.resume_from(out / f"checkpoint-{done}"):
            return None
        try:
            recorder.check_disk(with_final=False)
        except GradattrError as error:
            if options.output.snapshots:
                raise
            note(f"The run is not recorded for --follow. {error.message}")
            return None

        loss: dict[str, Any] = {"kind": "cross_entropy", "label_smoothing": 0.0, "average": "row"}
        if options.objective == "dpo":
            loss = {"kind": "dpo", "loss_type": ["sigmoid"], "loss_weights": [1.0], "label_smoothing": 0.0}
            loss["beta"] = options.beta or BETA
        arguments = settings | {
            "micro_batch_size": options.micro_batch_size,
            "activation_checkpointing": options.loading.activation_checkpointing,
        }
        trainer = {"class": "gradattr", "arguments": arguments, "ranks": self.ranks.count, "steps": steps}
        recorder.describe(tokenizer, trainer, loss, describe_optimizer(self.engine.optimizer, self.model))
        return recorder

    def _record_step(self, recorder: RunRecorder, step: int, grad_norm: float) -> None:
        batches = []
        if self.ranks.first:
            # The first rank records the rows of all ranks. Each row is a separate batch, which needs no padding.
            rows = self.schedule.rows_of(step)
            batches = [RecordedBatch(0, row_as_inputs(self.schedule.examples, row), len(rows)) for row in rows]
        rates = [float(group["lr"]) for group in self.engine.optimizer.param_groups]
        recorder.after_step(step, batches, rates, clip=clipping_factor(grad_norm, self.options.optim.max_grad_norm))

    def _summed_loss(self, batch: Batch) -> Tensor:
        device, mask_logits = self.ranks.device, accepts_logit_mask(self.model)
        if self.options.objective == "dpo":
            return summed_dpo_loss(self.engine, self.model, batch, device, self.options.beta or BETA, mask_logits)
        return summed_loss(self.engine, batch, device, mask_logits)

    def _sum_over_data_ranks(self, value: Tensor) -> float:
        """Sum over the ranks that have different rows. Tensor-parallel ranks all hold the same value."""
        _, data_ranks = self.ranks.data_part
        return self.ranks.sum(value.clone()).item() * data_ranks / self.ranks.count

    def _learning_rate(self, step: int) -> float:
        optim = self.options.optim
        peak = optim.lr if optim.lora_lr is None else optim.lora_lr
        return peak * self._rate_factor(step - 1)
