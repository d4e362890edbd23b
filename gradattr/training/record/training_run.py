"""A training run up to one of its checkpoints: its record, if it has one, and where its earlier weights are."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from gradattr.errors import GradattrError
from gradattr.training.record.identity import NO_WEIGHTS, run_id_of, weights_digest
from gradattr.training.record.run_record import RunRecord, record_folder

_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    final: Path  # the checkpoint at which targets are taken
    step: int  # of that checkpoint
    record: RunRecord | None
    remark: str | None  # why it has no record, or that it is unfinished, in words that follow its name

    def snapshots(self) -> dict[int, Path]:
        """By step, ascending. A file is one of the record's snapshots, and a folder is a checkpoint."""
        if self.record is None:
            found = numbered_checkpoints(self.folder, self.step)
        else:
            found = self.record.snapshots() or dict(_recorded_checkpoints(self.record).values())
        return {step: found[step] for step in sorted(found) if step < self.step} | {self.step: self.final}


def open_run(place: str | Path, checkpoint: str | Path | None = None) -> TrainingRun:
    """`place` is a run's folder, or the checkpoint in it to end at. `checkpoint` may be a copy of one instead."""
    folder = Path(place).resolve()
    if not folder.is_dir():
        raise GradattrError(f"The training run {place} is not a folder. Give the trainer's output folder to --follow.")
    if not is_run(folder) and _has_weights(folder) and (run := next(filter(is_run, folder.parents[:2]), None)):
        folder, checkpoint = run, checkpoint or folder
    record, wanted = RunRecord(folder), None if checkpoint is None else Path(checkpoint).resolve()
    recorded = _recorded_checkpoints(record)
    if found := _find(list(recorded.values()), wanted, recorded.get(record.index.get("final", ""))):
        step, final = found
        if wanted is None:
            _check_no_later_run(record, final)
        if (held := record.steps_held()) < step:
            return TrainingRun(folder, final, step, None, f"has no record of step {held + 1:,}")
        unfinished = wanted is None and record.index["final"] not in recorded
        return TrainingRun(folder, final, step, record, "is unfinished" if unfinished else None)
    # The latest checkpoint stands for the folder only if no other run has left one behind.
    checkpoints = numbered_checkpoints(folder) if wanted is None else _all_checkpoints(folder)
    if found := _find(list(checkpoints.items()), wanted, None):
        remark = "has a record of other checkpoints" if record.index else "has no record"
        return TrainingRun(folder, found[1], found[0], None, remark)
    if wanted is not None and is_run(folder):
        raise GradattrError(f"{checkpoint} is not among the checkpoints of {folder}. Name the run alone.")
    raise GradattrError(
        f"{folder} holds no checkpoint-N folder, and no finished record of gradattr.Recorder. "
        "For a final model alone, use --transform auto in place of --follow."
    )


def find_run(checkpoint: str | Path) -> TrainingRun | None:
    """The run in or around a folder of weights, up to the checkpoint that has the same weights."""
    path = Path(checkpoint).resolve()
    for folder in filter(is_run, [path, *path.parents[:2]]):
        with suppress(GradattrError):
            return open_run(folder, path)
    return None


def is_run(folder: Path) -> bool:
    return record_folder(folder).is_dir() or bool(_all_checkpoints(folder))


def numbered_checkpoints(run: Path, last: int | None = None) -> dict[int, Path]:
    """The folder's `checkpoint-N` by step, up to step `last`. Refuses if they come from more than one run."""
    found = {step: path for step, path in _all_checkpoints(run).items() if last is None or step <= last}
    for earlier, later in pairwise(found.values()):
        if cause := _why_different_runs(earlier, later):
            raise GradattrError(
                f"{earlier} and {later.name} come from different training runs: {cause}. "
                "Move the checkpoints of the other run away, or list those of one run with --checkpoints."
            )
    return found


def _all_checkpoints(run: Path) -> dict[int, Path]:
    matches = ((_NUMBERED.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match and _has_weights(path)))


def _why_different_runs(earlier: Path, later: Path) -> str | None:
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
    """As text, so that NaN equals itself."""
    return {str(line.get("step")): str(line["loss"]) for line in state["log_history"] if "loss" in line}


def _check_no_later_run(record: RunRecord, final: Path) -> None:
    """Refuse a folder that holds weights which neither the recorded run nor one before it saved."""
    listed = record.index["checkpoints"]
    known = {*record.index.get("earlier_weights", ()), *(entry["weights"] for entry in listed.values())}
    rounded = {entry.get("rounded") for entry in listed.values()}
    saved = [path for path in _all_checkpoints(record.run).values() if path.name != record.index.get("saving")]
    # A merged copy of the model is no sign of another run.
    is_same_kind = (record.run / "config.json").is_file() == (final / "config.json").is_file()
    if is_same_kind and _has_weights(record.run) and (record.run / "training_args.bin").is_file():
        saved.append(record.run)
    for path in reversed(saved):
        if weights_digest(path) in known or weights_digest(path, rounded=True) in rounded:
            continue
        # Version 1 did not list what the folder held before the run.
        if record.version > 1 or _saved_at(path) > _saved_at(final):
            raise GradattrError(
                f"{path} holds weights of a later run, which was not recorded, so {record.run} stands for two runs. "
                f"For the recorded one, use --follow {final}. For the later one, give its folder as --model."
            )


def _saved_at(checkpoint: Path) -> float:
    return max((path.stat().st_mtime for path in checkpoint.glob("*.safetensors")), default=0)


def _has_weights(folder: Path) -> bool:
    if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
        return True
    return weights_digest(folder) != NO_WEIGHTS  # of a named adapter, in its subfolder


def _recorded_checkpoints(record: RunRecord) -> dict[str, tuple[int, Path]]:
    """The record's checkpoints that are still there. A later run in the same folder may have replaced them."""
    return {
        name: (entry["step"], path)
        for name, entry in record.index.get("checkpoints", {}).items()
        if _has_weights(path := record.checkpoint_path(name)) and weights_digest(path) == entry["weights"]
    }


def _find(
    checkpoints: list[tuple[int, Path]], wanted: Path | None, final: tuple[int, Path] | None
) -> tuple[int, Path] | None:
    """The checkpoint that is `wanted` or has its weights. Without `wanted`, the final or the latest one."""
    if wanted is None:
        return final or max(checkpoints, default=None)
    if same := [checkpoint for checkpoint in checkpoints if checkpoint[1].resolve() == wanted]:
        return same[0]
    if (digest := weights_digest(wanted)) == NO_WEIGHTS:
        return None
    copies = [checkpoint for checkpoint in checkpoints if weights_digest(checkpoint[1]) == digest]
    return final if final in copies else max(copies, default=None)
