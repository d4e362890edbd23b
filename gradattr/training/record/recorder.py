"""Writes a run's record as it trains. It only reads the weights and the optimizer."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.moments import Entry, is_adam, read_moments
from gradattr.models import named_weights
from gradattr.models.parallel import full_tensor
from gradattr.models.ranks import Ranks
from gradattr.models.sharded import shape_of
from gradattr.training.record.description import describe_model
from gradattr.training.record.identity import run_id_of, sample_weights, weights_digest
from gradattr.training.record.run_record import RECORD_FOLDER, SCALE, START, WEIGHT, RunRecord
from gradattr.training.record.steps import RecordedBatch, RecordedStep
from gradattr.training.saving import copy_weights, save_weights
from gradattr.utils.console import format_bytes, format_count, note
from gradattr.utils.files import require_space

SNAPSHOTS = 8
# Adam's scale from so few gradients is tiny in places, and would blow up the rows of the steps around it.
_FIRST_STEPS = 8
_STEPS_PER_FILE = 100


class RunRecorder:
    """Records the steps after the first `done` of `steps`. All ranks make the same calls, and the first one writes.

    Without an `optimizer`, whose state some engines keep flattened, no snapshots are taken.
    An earlier record in the folder is left alone until the first step has succeeded.
    """

    def __init__(
        self, run: Path, model: nn.Module, optimizer: Any, ranks: Ranks, *, snapshots: int, steps: int, done: int
    ) -> None:
        self._run, self._model, self._optimizer, self._ranks, self._done = run, model, optimizer, ranks, done
        self._weights = {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}
        self._trainable_count = sum(int(np.prod(shape_of(weight))) for weight in self._weights.values())
        self._snapshot_steps = {step for step in _snapshot_steps(snapshots if optimizer else 0, steps) if step > done}
        self._unwritten: list[RecordedStep] = []
        self._snapshot: dict[str, np.ndarray] = {}
        self._description: dict[str, Any] = {}
        self._frozen_samples: dict[str, np.ndarray] = {}
        self._models: dict[str, tuple[Any, dict[str, torch.Tensor], Any]] = {}  # waiting for the first step
        self._resumed: Path | None = None
        self.record: RunRecord | None = None  # on the first rank, once the first step has succeeded

    def continues(self, checkpoint: Path) -> bool:
        """Whether the checkpoint that the run resumes from has a record to go on with. Says so if it has none."""

        def is_recorded() -> bool:
            record = RunRecord(checkpoint.parent)
            entry = record.index.get("checkpoints", {}).get(checkpoint.name, {})
            is_listed = entry.get("weights") == weights_digest(checkpoint)
            if is_listed and record.version > 1:
                is_listed = run_id_of(checkpoint) == record.run_id
            # A run that was killed just after saving has not listed the checkpoint yet.
            was_saving = record.index.get("saving") == checkpoint.name
            return (is_listed or was_saving) and record.steps_held() >= self._done

        if self._ranks.run_on_first(is_recorded):
            self._resumed = checkpoint
        else:
            note(f"This run is not recorded, because it resumes from {checkpoint}, whose steps were not recorded.")
        return self._resumed is not None

    def announce(self, *, with_final: bool) -> None:
        """Say how much disk is needed, or refuse. `with_final` counts a last checkpoint with Adam's moments."""
        per_weight = 4 * (self._done == 0) + 8 * len(self._snapshot_steps) + 12 * with_final
        needed, place = self._trainable_count * per_weight, self._run / RECORD_FOLDER
        with self._ranks.all_or_none():
            if self._ranks.first:
                RunRecord(self._run).check_replaceable(self._done if self._resumes_in_place else 0)
                require_space(place, needed, "Free some, or record fewer snapshots.")
        snapshots = format_count(len(self._snapshot_steps), "snapshot")
        note(
            f"Recording the run in {place}, which needs {format_bytes(needed)} for {snapshots}, and a copy of the tokens."
        )
        if not self._optimizer:
            note("No snapshots can be taken under DeepSpeed or FSDP1, so the run's checkpoints will stand for them.")

    def describe(self, tokenizer: Any, **description: Any) -> None:
        """Before the first step. Takes the starting weights, and the record's `trainer`, `loss` and `optimizer`."""
        self._description = {"reference": None, "model": describe_model(self._model), **description}
        self._description["trainable"] = list(self._weights)
        if self._done == 0:
            frozen = named_weights(self._model).keys() - self._weights.keys()
            self._frozen_samples = sample_weights(self._model, frozen)
            self.keep_model(START, self._model, tokenizer)

    def keep_model(self, name: str, model: nn.Module, tokenizer: Any) -> None:
        """Take the model's weights now, and save them in the record once the first step has succeeded."""
        self._models[name] = model, copy_weights(model, self._ranks), tokenizer

    def amend(self, **description: Any) -> None:
        self._description |= description
        if self.record and self.record.version > 1:
            self.record.update(**description)

    @property
    def is_adam(self) -> bool:
        name = getattr(self._optimizer, "optimizer_name", "adam")  # of bitsandbytes, whose states all look alike
        return name == "adam" and all(map(is_adam, self._entries().values()))

    def before_step(self, step: int) -> None:
        for name, weight in self._weights.items() if step in self._snapshot_steps else ():
            self._add_to_snapshot(WEIGHT + name, full_tensor(weight))

    def after_step(
        self, step: int, batches: list[RecordedBatch], rates: Sequence[float], *, clip: float, skipped: bool = False
    ) -> None:
        """`batches` are this rank's. A snapshot has the weights before its step, and Adam's scale in that step."""
        if step == self._done + 1:
            self.begin()
        self._unwritten.append(RecordedStep(step, batches, tuple(rates), clip, skipped))
        if self.record and max(rates) and not self.record.index["relative_rates"]:
            groups = zip(self._description["optimizer"]["groups"], rates, strict=False)
            relative = {name: rate / max(rates) for group, rate in groups for name in group["names"]}
            self.record.index["relative_rates"] = relative
        if step in self._snapshot_steps:
            for name, entry in self._entries().items() if self.is_adam else ():
                if entry.shape is not None:
                    self._add_to_snapshot(SCALE + name, read_moments(name, entry).denominator())
            with self._ranks.all_or_none():
                if self.record:
                    self.record.write_snapshot(step, self._snapshot)
            self._snapshot = {}
        if len(self._unwritten) >= _STEPS_PER_FILE:
            self.write_steps()

    def write_steps(self) -> None:
        """Also before a checkpoint is saved, so that a run which resumes from it finds all steps up to it."""
        if not self._unwritten:
            return
        by_rank = self._ranks.gather(self._unwritten)
        steps = [
            dataclasses.replace(parts[0], batches=[batch for part in parts for batch in part.batches])
            for parts in zip(*by_rank, strict=True)
        ]
        with self._ranks.all_or_none():
            if self.record:
                self.record.write_steps(steps)
        self._unwritten = []

    def add_checkpoint(self, name: str, step: int, *, final: bool, draft: Path | None = None) -> None:
        if self.record:
            self.record.add_checkpoint(name, step, final=final, draft=draft)

    def begin(self) -> None:
        """Replace or continue the record in the folder."""
        with self._ranks.all_or_none():
            if self._ranks.first:
                self.record = self._continued() if self._resumed else self._started()
        self._models, self._frozen_samples = {}, {}

    def _started(self) -> RunRecord:
        record = RunRecord(self._run)
        record.begin(self._description, self._frozen_samples)
        for name, (model, weights, tokenizer) in self._models.items():
            with record.write_model(name) as draft:
                save_weights(draft, model, weights, tokenizer)
        return record

    def _continued(self) -> RunRecord:
        assert self._resumed
        record = RunRecord(self._run)
        record.hide()
        record.resume(self._done, RunRecord(self._resumed.parent))
        if record.version > 1:
            record.update(trainer=self._description["trainer"])  # it may now be planned for more steps
        if self._resumes_in_place and self._resumed.name not in record.index["checkpoints"] and self._resumed.is_dir():
            record.add_checkpoint(self._resumed.name, self._done, final=False)
        return record

    @property
    def _resumes_in_place(self) -> bool:
        return self._resumed is not None and self._resumed.parent.resolve() == self._run.resolve()

    def _add_to_snapshot(self, key: str, tensor: torch.Tensor) -> None:
        if self._ranks.first:
            self._snapshot[key] = tensor.to("cpu", torch.float32, copy=True).numpy()

    def _entries(self) -> dict[str, Entry]:
        groups = {weight: group for group in self._optimizer.param_groups for weight in group["params"]}
        return {
            name: Entry(self._optimizer.state.get(weight, {}), groups[weight])
            for name, weight in self._weights.items()
            if weight in groups
        }


def _snapshot_steps(snapshots: int, steps: int) -> list[int]:
    """Each is in the middle of an equal share of the steps. The last step has a checkpoint instead."""
    count = min(snapshots, steps - 1)
    skipped = max(0, min(_FIRST_STEPS, steps // 4, steps - 1 - count))
    return [skipped + (2 * index + 1) * (steps - 1 - skipped) // (2 * count) + 1 for index in range(count)]


def clipping_factor(grad_norm: float, max_norm: float | None) -> float:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradient by."""
    return min(1.0, max_norm / (grad_norm + 1e-6)) if max_norm and max_norm > 0 else 1.0


def recorder_for(
    options: TrainOptions, run: Path, model: nn.Module, optimizer: Any, ranks: Ranks, steps: int, done: int
) -> RunRecorder | None:
    """For `gradattr train`, which records an adapter's run by default, unless there is no room for that."""
    asked, by_default = options.output.snapshots, SNAPSHOTS if options.trains_adapter else 0
    if not (snapshots := by_default if asked is None else asked):
        return None
    recorder = RunRecorder(run, model, optimizer, ranks, snapshots=snapshots, steps=steps, done=done)
    if done and not recorder.continues(run / f"checkpoint-{done}"):
        return None
    try:
        recorder.announce(with_final=False)
    except GradattrError as error:
        if asked:
            raise
        note(f"The run is not recorded for --follow. {error.message}")
        return None
    return recorder
