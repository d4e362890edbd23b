"""Opens the folder that `--follow` names, with or without a record, and makes sure that it holds a single run."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gradattr.errors import GradattrError
from gradattr.training.record.identity import NO_WEIGHTS, run_id_of, weights_digest
from gradattr.training.record.run_record import RunRecord, record_folder

_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


class _Checkpoint(NamedTuple):
    step: int
    path: Path


@dataclass(frozen=True)
class TrainingRun:
    """A training run up to one of its checkpoints."""

    folder: Path
    final: Path  # the checkpoint at which the run is taken to end
    step: int  # the step of that checkpoint
    record: RunRecord | None
    remark: str | None  # words to print after the folder's name, such as "has no record" or "is unfinished"

    def snapshots(self) -> dict[int, Path]:
        """Return the run's saved weights by step, ascending. A file is a snapshot, and a folder is a checkpoint."""
        if self.record is None:
            paths = numbered_checkpoints(self.folder, self.step)
        else:
            paths = self.record.snapshots() or dict(_recorded_checkpoints(self.record).values())
        return {step: paths[step] for step in sorted(paths) if step < self.step} | {self.step: self.final}


def open_run(path: str | Path, checkpoint: str | Path | None = None, *, flag: str = "--follow") -> TrainingRun:
    """Open the run at `path`, which is its output folder or one of its checkpoints.

    The run ends at `checkpoint`, which may be a copy of one of its checkpoints. By default it ends at the checkpoint
    that `path` names, or else at the final one. `flag` is the option that gave `path`, for errors.
    """
    folder = Path(path).resolve()
    if not folder.is_dir():
        raise GradattrError(f"The training run {path} is not a folder. Give the trainer's output folder to {flag}.")
    if not _is_run(folder) and _has_weights(folder):
        enclosing_run = next(filter(_is_run, folder.parents[:2]), None)
        if enclosing_run:
            checkpoint = checkpoint or folder
            folder = enclosing_run
    wanted = None if checkpoint is None else Path(checkpoint).resolve()

    record = RunRecord(folder)
    recorded = _recorded_checkpoints(record)
    final = recorded.get(record.index.get("final", ""))
    if end := _choose_checkpoint(list(recorded.values()), wanted, final):
        if wanted is None:
            _check_no_later_run(record, end.path, flag)
        if record.step_count() < end.step:
            return TrainingRun(folder, end.path, end.step, None, f"has no record of step {record.step_count() + 1:,}")
        is_unfinished = wanted is None and final is None
        return TrainingRun(folder, end.path, end.step, record, "is unfinished" if is_unfinished else None)

    # Without a record, the latest checkpoint can be trusted only if all of them come from one run.
    unrecorded = numbered_checkpoints(folder) if wanted is None else _all_checkpoints(folder)
    if end := _choose_checkpoint([_Checkpoint(*item) for item in unrecorded.items()], wanted, None):
        remark = "has a record of other checkpoints" if record.index else "has no record"
        return TrainingRun(folder, end.path, end.step, None, remark)
    if wanted is not None and _is_run(folder):
        raise GradattrError(f"{checkpoint} is not among the checkpoints of {folder}. Name the run alone.")
    alternative = "--transform auto" if flag == "--follow" else "--exact and --model"
    raise GradattrError(
        f"{folder} holds no checkpoint-N folder, and no finished record of gradattr.Recorder. "
        f"For a final model alone, use {alternative} in place of {flag}."
    )


def find_run(checkpoint: str | Path) -> TrainingRun | None:
    """Look for a run in a folder of weights or in its parents, and open it up to the checkpoint with those weights."""
    path = Path(checkpoint).resolve()
    for folder in filter(_is_run, [path, *path.parents[:2]]):
        with suppress(GradattrError):
            return open_run(folder, path)
    return None


def numbered_checkpoints(run: Path, last: int | None = None) -> dict[int, Path]:
    """Return the `checkpoint-N` folders by step, up to step `last`. Raise if they come from more than one run."""
    checkpoints = {step: path for step, path in _all_checkpoints(run).items() if last is None or step <= last}
    for earlier, later in pairwise(checkpoints.values()):
        if cause := _why_different_runs(earlier, later):
            raise GradattrError(
                f"{earlier} and {later.name} come from different training runs: {cause}. "
                "Move the checkpoints of the other run away, or list those of one run with --checkpoints."
            )
    return checkpoints


def _is_run(folder: Path) -> bool:
    return record_folder(folder).is_dir() or bool(_all_checkpoints(folder))


def _all_checkpoints(run: Path) -> dict[int, Path]:
    matches = ((_NUMBERED.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match and _has_weights(path)))


def _why_different_runs(earlier: Path, later: Path) -> str | None:
    """Return the evidence that two checkpoints come from different runs, or None if there is none."""
    ids = [run_id_of(path) for path in (earlier, later)]
    if all(ids):
        return "their run ids differ" if ids[0] != ids[1] else None
    first, second = _trainer_state(earlier), _trainer_state(later)
    if not (first and second):
        return None
    losses, later_losses = _logged_losses(first), _logged_losses(second)
    if any(later_losses.get(step) != loss for step, loss in losses.items()):
        return "they logged different losses for the same step"
    # Resuming may change the arguments too, and copying a folder may reorder the times, so both must show it.
    arguments = [path / "training_args.bin" for path in (earlier, later)]
    if all(path.is_file() for path in arguments):
        differ = arguments[0].read_bytes() != arguments[1].read_bytes() or first["max_steps"] != second["max_steps"]
        if differ and arguments[0].stat().st_mtime > arguments[1].stat().st_mtime:
            return "the first was saved later, with other training arguments"
    return None


def _trainer_state(checkpoint: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        return {"max_steps": state.get("max_steps"), "log_history": [{**line} for line in state["log_history"]]}
    return {}


def _logged_losses(state: dict[str, Any]) -> dict[str, str]:
    """Return the logged loss by step, as text so that NaN equals itself."""
    return {str(line.get("step")): str(line["loss"]) for line in state["log_history"] if "loss" in line}


def _check_no_later_run(record: RunRecord, final: Path, flag: str) -> None:
    """Raise if the folder holds weights that neither the recorded run nor an earlier one saved."""
    listed = record.index["checkpoints"]
    known = {*record.index.get("earlier_weights", ()), *(entry["weights"] for entry in listed.values())}
    rounded = {entry.get("rounded") for entry in listed.values()}
    saved = [path for path in _all_checkpoints(record.run).values() if path.name != record.index.get("saving")]
    # A merged copy of the model is not a sign of another run.
    is_same_kind = (record.run / "config.json").is_file() == (final / "config.json").is_file()
    if is_same_kind and _has_weights(record.run) and (record.run / "training_args.bin").is_file():
        saved.append(record.run)
    for path in reversed(saved):
        if weights_digest(path) in known or weights_digest(path, rounded=True) in rounded:
            continue
        # Version 1 did not list what the folder held before the run.
        if record.version > 1 or _saved_at(path) > _saved_at(final):
            raise GradattrError(
                f"{path} holds weights of a later run, which was not recorded, so {record.run} holds two runs. "
                f"For the recorded one, use {flag} {final}. For the later one, give its folder as --model."
            )


def _saved_at(checkpoint: Path) -> float:
    return max((path.stat().st_mtime for path in checkpoint.glob("*.safetensors")), default=0)


def _has_weights(folder: Path) -> bool:
    if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
        return True
    return weights_digest(folder) != NO_WEIGHTS  # a named adapter is in a subfolder


def _recorded_checkpoints(record: RunRecord) -> dict[str, _Checkpoint]:
    """Return the record's checkpoints by name, without those that a later run has deleted or replaced."""
    checkpoints = {}
    for name, entry in record.index.get("checkpoints", {}).items():
        path = record.checkpoint_path(name)
        if _has_weights(path) and weights_digest(path) == entry["weights"]:
            checkpoints[name] = _Checkpoint(entry["step"], path)
    return checkpoints


def _choose_checkpoint(
    checkpoints: list[_Checkpoint], wanted: Path | None, final: _Checkpoint | None
) -> _Checkpoint | None:
    """Return the checkpoint that is `wanted` or has the same weights. Prefer `final`, and then the latest."""
    if wanted is not None:
        for checkpoint in checkpoints:
            if checkpoint.path.resolve() == wanted:
                return checkpoint
        digest = weights_digest(wanted)
        if digest == NO_WEIGHTS:
            return None
        checkpoints = [checkpoint for checkpoint in checkpoints if weights_digest(checkpoint.path) == digest]
    return final if final in checkpoints else max(checkpoints, default=None)
