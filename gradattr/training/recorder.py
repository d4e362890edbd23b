"""Writes a run's record as it trains, for `collect --follow`. It only reads the weights and the optimizer."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gradattr.console import byte_size, counted, note
from gradattr.errors import GradattrError
from gradattr.files import explained, require_space
from gradattr.following.record import RECORD_FOLDER, SCALE, WEIGHT, RunRecord, SeenSequence, weights_digest
from gradattr.gradients.optimizer_state.moments import Entry, is_adam, read_moments
from gradattr.models import named_weights
from gradattr.models.parallel import whole
from gradattr.models.ranks import Ranks
from gradattr.options.train import TrainOptions

SNAPSHOTS = 8
# Adam's scale from so few gradients is tiny in places, and would blow up the rows of the steps around it.
_FIRST_STEPS = 8
_MOST_STEPS_HELD = 1000  # before they are written


class RunRecorder:
    """All ranks make the same calls of it, apart from `add`, and the first writes.

    Without an `optimizer`, whose state some engines keep flattened, only the steps are recorded.
    """

    def __init__(
        self, run: Path, model: nn.Module, optimizer: Any, ranks: Ranks, *, snapshots: int, steps: int, done: int
    ) -> None:
        self._run, self._optimizer, self._ranks, self._written = run, optimizer, ranks, done
        self._done = done
        self._weights = {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}
        # Each in the middle of an equal share of the steps. The last step has a checkpoint.
        count = min(snapshots, steps - 1) if optimizer else 0
        skipped = max(0, min(_FIRST_STEPS, steps // 4, steps - 1 - count))
        places = (skipped + (2 * at + 1) * (steps - 1 - skipped) // (2 * count) + 1 for at in range(count))
        self._due = {step for step in places if step > done}
        self._added: list[tuple[int, np.ndarray]] = []
        self._seen: list[SeenSequence] = []
        self._snapshot: dict[str, np.ndarray] = {}
        self._record: RunRecord | None = None  # on the first rank

    def announce(self, *, with_final: bool) -> None:
        """Say how much disk is needed, or refuse. `with_final` counts a last checkpoint with Adam's moments.

        An earlier run's record is left alone until the first step has succeeded.
        """
        size = sum(weight.numel() for weight in self._weights.values()) if self._optimizer else 0
        needed, place = size * (8 * len(self._due) + 12 * with_final), self._run / RECORD_FOLDER
        with self._ranks.all_or_none():
            if self._ranks.first:
                RunRecord(self._run).require_ours()
                require_space(place, needed, "Free some, or record fewer snapshots.")
        what = f"{byte_size(needed)} for {counted(len(self._due), 'snapshot')}, and " if self._optimizer else ""
        note(f"Recording the run in {place}, which needs {what}4 bytes for each token trained on.")
        if not self._optimizer:
            note("No snapshots can be taken under DeepSpeed or FSDP1, so the run's checkpoints will stand for them.")

    @property
    def is_adam(self) -> bool:
        named = getattr(self._optimizer, "optimizer_name", "adam")  # by bitsandbytes, whose states all look alike
        return named == "adam" and all(map(is_adam, self._entries().values()))

    def before_step(self, step: int) -> None:
        self._added.clear()
        for name, weight in self._weights.items() if step in self._due else ():
            self._keep(WEIGHT + name, whole(weight))

    def add(self, ids: np.ndarray, labelled: int) -> None:
        self._added.append((labelled, ids.astype(np.int32)))

    def after_step(self, step: int, groups: list[dict[str, Any]], *, skipped: bool = False) -> None:
        """A snapshot has the weights that its step's gradient was taken at, and the scale that divided it."""
        if step == self._done + 1:
            self._begin()
        # ZeRO-3 empties every group between steps.
        rate = max(float(group["lr"]) for group in [own for own in groups if own["params"]] or groups)
        self._seen += [SeenSequence(step, 0.0 if skipped else rate, *own) for own in self._added]
        if self._record and rate and self._optimizer and not self._record.index["relative_rates"]:
            rates = {name: float(entry.group["lr"]) / rate for name, entry in self._entries().items()}
            self._record.index["relative_rates"] = rates
        if step in self._due:
            for name, entry in self._entries().items() if self.is_adam else ():
                if entry.shape is not None:
                    self._keep(SCALE + name, read_moments(name, entry).denominator())
            with self._ranks.all_or_none(), explained(self._run / RECORD_FOLDER):
                if self._record:
                    self._record.write_snapshot(step, self._snapshot)
            self._snapshot = {}
        if step - self._written >= _MOST_STEPS_HELD:
            self.write_steps(step)

    def write_steps(self, step: int) -> None:
        """Before a checkpoint is saved, so that a run which resumes from it finds all steps up to it."""
        if step > self._written:
            seen = [sequence for own in self._ranks.gather(self._seen) for sequence in own]
            seen.sort(key=lambda own: own.step)
            with self._ranks.all_or_none(), explained(self._run / RECORD_FOLDER):
                if self._record:
                    self._record.write_steps(self._written + 1, step, seen)
            self._seen, self._written = [], step

    def list_checkpoint(self, name: str, step: int, *, final: bool, draft: Path | None = None) -> None:
        """`name` is its path within the run. Until it has that, it lies in `draft`."""
        if self._record:
            own = {"step": step, "weights": weights_digest(draft or self._run / name)}
            with explained(self._record.folder):
                self._record.update(
                    checkpoints=self._record.index["checkpoints"] | {name: own}, final=name if final else None
                )

    def _begin(self) -> None:
        with self._ranks.all_or_none(), explained(self._run / RECORD_FOLDER):
            if self._ranks.first:
                self._record = record = RunRecord(self._run)
                record.begin(self._done)
                if (held := record.steps_held()) < self._done:
                    note(f"{record.folder} lacks steps {held + 1:,} to {self._done:,}, so --follow cannot use it.")

    def _keep(self, key: str, tensor: torch.Tensor) -> None:
        if self._ranks.first:
            self._snapshot[key] = tensor.to("cpu", torch.float32, copy=True).numpy()

    def _entries(self) -> dict[str, Entry]:
        groups = {weight: group for group in self._optimizer.param_groups for weight in group["params"]}
        return {
            name: Entry(self._optimizer.state.get(weight, {}), groups[weight])
            for name, weight in self._weights.items()
            if weight in groups
        }


def recorder_for(
    options: TrainOptions, run: Path, model: nn.Module, optimizer: Any, ranks: Ranks, steps: int, done: int
) -> RunRecorder | None:
    """An adapter's run is recorded unasked, unless there is no room for that."""
    asked, by_default = options.output.snapshots, SNAPSHOTS if options.trains_adapter else 0
    if not (snapshots := by_default if asked is None else asked):
        return None
    recorder = RunRecorder(run, model, optimizer, ranks, snapshots=snapshots, steps=steps, done=done)
    try:
        recorder.announce(with_final=False)
    except GradattrError as error:
        if asked:
            raise
        note(f"The run is not recorded for --follow. {error.message}")
        return None
    return recorder
