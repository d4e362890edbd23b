"""Collects what a run record needs while a model trains. Both `gradattr.Recorder` and `gradattr train` call it.

It only reads the weights and the optimizer, so recording never changes a run.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gradattr.gradients.optimizer_state.moments import Entry, is_adam, read_moments
from gradattr.models import named_weights
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import full_shape, gather_weight
from gradattr.training.record.identity import run_id_of, sample_weights, weights_digest
from gradattr.training.record.run_record import RECORD_FOLDER, SCALE, START, WEIGHT, RunRecord
from gradattr.training.record.steps import RecordedBatch, RecordedStep
from gradattr.training.recording.description import describe_model
from gradattr.training.recording.writer import RecordWriter
from gradattr.training.saving import copy_weights, save_weights
from gradattr.utils.console import format_bytes, format_count, note
from gradattr.utils.files import check_free_space

DEFAULT_SNAPSHOTS = 8
# After so few gradients Adam's scale is tiny for some weights, and dividing by it would inflate those steps' rows.
_STEPS_BEFORE_FIRST_SNAPSHOT = 8
_STEPS_PER_FILE = 100


class RunRecorder:
    """Records the steps after the first `done` of `steps`. All ranks make the same calls, and the first one writes.

    Call `resume_from` if `done` is not 0, then `check_disk` and `describe`, and then `before_step` and `after_step`
    around each step. An earlier record in the folder is left alone until the first step has succeeded.

    `optimizer` is None under an engine that keeps its state flattened, and then no snapshots are taken.
    """

    def __init__(
        self, run: Path, model: nn.Module, optimizer: Any, ranks: Ranks, *, snapshots: int, steps: int, done: int
    ) -> None:
        self.writer: RecordWriter | None = None  # set on the first rank, once the first step has succeeded
        self.save_embeddings: bool | None = None  # whether the starting adapter is saved with the embeddings
        self._run = run
        self._model = model
        self._optimizer = optimizer
        self._ranks = ranks
        self._done = done
        self._weights = {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}
        self._trainable_count = sum(math.prod(full_shape(weight)) for weight in self._weights.values())
        self._snapshot_steps = {step for step in _snapshot_steps(snapshots if optimizer else 0, steps) if step > done}
        self._resumed_from: Path | None = None
        # These are held in memory until they can be written.
        self._description: dict[str, Any] = {}
        self._frozen_samples: dict[str, np.ndarray] = {}
        self._model_savers: dict[str, Callable[[Path], None]] = {}
        self._unwritten_steps: list[RecordedStep] = []
        self._snapshot: dict[str, np.ndarray] = {}

    def resume_from(self, checkpoint: Path) -> bool:
        """Continue the record of this checkpoint. If its steps were not recorded, tell the user and return False."""

        def is_recorded() -> bool:
            record = RunRecord(checkpoint.parent)
            entry = record.index.get("checkpoints", {}).get(checkpoint.name, {})
            is_listed = entry.get("weights") == weights_digest(checkpoint)
            if is_listed and record.version > 1:
                is_listed = run_id_of(checkpoint) == record.run_id
            # A run that was killed just after saving has not listed the checkpoint yet.
            was_saving = record.index.get("saving") == checkpoint.name
            return (is_listed or was_saving) and record.step_count() >= self._done

        if not self._ranks.run_on_first(is_recorded):
            note(f"This run is not recorded, because it resumes from {checkpoint}, whose steps were not recorded.")
            return False
        self._resumed_from = checkpoint
        return True

    def check_disk(self, *, with_final: bool) -> None:
        """Raise if the record cannot be written, and otherwise say how much space it needs.

        `with_final` adds a last checkpoint with Adam's moments.
        """
        bytes_per_weight = 4 * (self._done == 0) + 8 * len(self._snapshot_steps) + 12 * with_final
        needed = self._trainable_count * bytes_per_weight
        folder = self._run / RECORD_FOLDER
        with self._ranks.share_errors():
            if self._ranks.first:
                RecordWriter(self._run).check_replaceable(self._done if self._resumes_in_place else 0)
                check_free_space(folder, needed, "Free some, or record fewer snapshots.")
        snapshots = format_count(len(self._snapshot_steps), "snapshot")
        note(f"Recording in {folder}, which needs {format_bytes(needed)} for {snapshots}, and a copy of the tokens.")
        if not self._optimizer:
            note("No snapshots can be taken under DeepSpeed or FSDP1, so the run's checkpoints will be used instead.")

    def describe(self, tokenizer: Any, trainer: dict, loss: dict, optimizer: dict) -> None:
        """Take these fields of record.json, and copy the starting weights. Call this before the first step."""
        self._description = {
            "model": describe_model(self._model),
            "trainable": list(self._weights),
            "trainer": trainer,
            "loss": loss,
            "optimizer": optimizer,
            "reference": None,
        }
        if self._done == 0:
            frozen = named_weights(self._model).keys() - self._weights.keys()
            self._frozen_samples = sample_weights(self._model, frozen)
            self.add_model(START, self._model, tokenizer)

    def add_model(self, name: str, model: nn.Module, tokenizer: Any) -> None:
        """Copy the model's weights now, and save them in the record once the first step has succeeded."""
        weights = copy_weights(model, self._ranks)
        self._model_savers[name] = partial(
            save_weights, model=model, weights=weights, tokenizer=tokenizer, save_embeddings=self.save_embeddings
        )

    def update_description(self, **fields: Any) -> None:
        """Change fields of record.json after `describe`."""
        self._description |= fields
        if self.writer and self.writer.version > 1:
            self.writer.update(**fields)

    @property
    def is_adam(self) -> bool:
        """Whether the optimizer's state holds Adam's moments."""
        name = getattr(self._optimizer, "optimizer_name", "adam")  # bitsandbytes' optimizers all have the same state
        return name == "adam" and all(map(is_adam, self._optimizer_entries().values()))

    def before_step(self, step: int) -> None:
        """Copy the weights if this step has a snapshot."""
        if step in self._snapshot_steps:
            for name, weight in self._weights.items():
                self._add_to_snapshot(WEIGHT + name, gather_weight(weight))

    def after_step(
        self, step: int, batches: list[RecordedBatch], rates: Sequence[float], *, clip: float, skipped: bool = False
    ) -> None:
        """Record this rank's batches, each parameter group's learning rate, and the clipping factor."""
        if step == self._done + 1:
            self.open_record()
        self._unwritten_steps.append(RecordedStep(step, batches, tuple(rates), clip, skipped))
        if self.writer and max(rates) and not self.writer.index["relative_rates"]:
            groups = zip(self._description["optimizer"]["groups"], rates, strict=False)
            relative = {name: rate / max(rates) for group, rate in groups for name in group["names"]}
            self.writer.index["relative_rates"] = relative
        if step in self._snapshot_steps:
            self._write_snapshot(step)
        if len(self._unwritten_steps) >= _STEPS_PER_FILE:
            self.flush_steps()

    def flush_steps(self) -> None:
        """Write the buffered steps of all ranks. Call this before saving a checkpoint, so that a run can resume it."""
        if not self._unwritten_steps:
            return
        steps = []
        for by_rank in zip(*self._ranks.gather(self._unwritten_steps), strict=True):
            steps.append(dataclasses.replace(by_rank[0], batches=[batch for step in by_rank for batch in step.batches]))
        with self._ranks.share_errors():
            if self.writer:
                self.writer.write_steps(steps)
        self._unwritten_steps = []

    def add_checkpoint(self, name: str, step: int, *, final: bool, draft: Path | None = None) -> None:
        """List a checkpoint in the record. See `RecordWriter.add_checkpoint`."""
        if self.writer:
            self.writer.add_checkpoint(name, step, final=final, draft=draft)

    def open_record(self) -> None:
        """Replace or continue the record in the output folder."""
        with self._ranks.share_errors():
            if self._ranks.first:
                self.writer = self._continue_record(self._resumed_from) if self._resumed_from else self._start_record()
        self._model_savers.clear()
        self._frozen_samples.clear()

    def _start_record(self) -> RecordWriter:
        writer = RecordWriter(self._run)
        writer.begin(self._description, self._frozen_samples)
        for name, save in self._model_savers.items():
            with writer.write_model(name) as draft:
                save(draft)
        return writer

    def _continue_record(self, checkpoint: Path) -> RecordWriter:
        writer = RecordWriter(self._run)
        writer.rename_version_1_folder()
        writer.resume(self._done, RunRecord(checkpoint.parent))
        if writer.version > 1:
            writer.update(trainer=self._description["trainer"])  # the run may now be planned for more steps
        if self._resumes_in_place and checkpoint.name not in writer.index["checkpoints"] and checkpoint.is_dir():
            writer.add_checkpoint(checkpoint.name, self._done, final=False)
        return writer

    @property
    def _resumes_in_place(self) -> bool:
        return self._resumed_from is not None and self._resumed_from.parent.resolve() == self._run.resolve()

    def _write_snapshot(self, step: int) -> None:
        """Write the weights from before this step, with the scale by which Adam divided in it."""
        if self.is_adam:
            for name, entry in self._optimizer_entries().items():
                if entry.shape is not None:
                    self._add_to_snapshot(SCALE + name, read_moments(name, entry).denominator())
        with self._ranks.share_errors():
            if self.writer:
                self.writer.write_snapshot(step, self._snapshot)
        self._snapshot = {}

    def _add_to_snapshot(self, key: str, tensor: torch.Tensor) -> None:
        if self._ranks.first:
            self._snapshot[key] = tensor.to("cpu", torch.float32, copy=True).numpy()

    def _optimizer_entries(self) -> dict[str, Entry]:
        groups = {weight: group for group in self._optimizer.param_groups for weight in group["params"]}
        return {
            name: Entry(self._optimizer.state.get(weight, {}), groups[weight])
            for name, weight in self._weights.items()
            if weight in groups
        }


def _snapshot_steps(snapshots: int, steps: int) -> list[int]:
    """Divide the run into equal intervals, and return the middle step of each. The last step has a checkpoint."""
    count = min(snapshots, steps - 1)
    skipped = max(0, min(_STEPS_BEFORE_FIRST_SNAPSHOT, steps // 4, steps - 1 - count))
    length = steps - 1 - skipped
    return [skipped + (2 * index + 1) * length // (2 * count) + 1 for index in range(count)]
