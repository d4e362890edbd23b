"""A training run up to one of its checkpoints: its record, if it has one, and where its earlier weights lie."""

import re
from dataclasses import dataclass
from pathlib import Path

from gradattr.errors import GradattrError
from gradattr.following.record import RECORD_FOLDER, RunRecord, weights_digest

_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    final: Path  # the checkpoint at which targets are taken
    step: int  # of that checkpoint
    record: RunRecord | None
    remark: str | None  # why it has no record, or that it is unfinished, in words that follow its name

    def snapshots(self) -> dict[int, Path]:
        """By step, ascending. A file is one of the record's, and a folder is a checkpoint."""
        if self.record is None:
            found = numbered_checkpoints(self.folder)
        else:
            found = self.record.snapshots() or dict(_listed(self.record).values())
        return {step: found[step] for step in sorted(found) if step < self.step} | {self.step: self.final}


def open_run(place: str | Path, checkpoint: str | Path | None = None) -> TrainingRun:
    """`place` is a run's folder, or the checkpoint in it to end at. `checkpoint` may be a copy of one instead."""
    folder = Path(place).resolve()
    if not folder.is_dir():
        raise GradattrError(f"The training run {place} is not a folder. Give the trainer's output folder to --follow.")
    if not is_run(folder) and is_run(folder.parent) and _has_weights(folder):
        folder, checkpoint = folder.parent, checkpoint or folder
    record, wanted = RunRecord(folder), None if checkpoint is None else Path(checkpoint).resolve()
    listed = _listed(record)
    if found := _find(list(listed.values()), wanted, listed.get(record.index.get("final", ""))):
        step, final = found
        if (held := record.steps_held()) < step:
            return TrainingRun(folder, final, step, None, f"has no record of step {held + 1:,}")
        unfinished = wanted is None and record.index["final"] not in listed
        return TrainingRun(folder, final, step, record, "is unfinished" if unfinished else None)
    if found := _find(list(numbered_checkpoints(folder).items()), wanted, None):
        remark = "has a record of other checkpoints" if record.index else "has no record"
        return TrainingRun(folder, found[1], found[0], None, remark)
    if wanted is not None and is_run(folder):
        raise GradattrError(f"{checkpoint} is not among the checkpoints of {folder}. Name the run alone.")
    raise GradattrError(
        f"{folder} holds no checkpoint-N folder, and no finished record of gradattr.Recorder. "
        "For a final model alone, use --transform auto in place of --follow."
    )


def is_run(folder: Path) -> bool:
    return (folder / RECORD_FOLDER).is_dir() or bool(numbered_checkpoints(folder))


def numbered_checkpoints(run: Path) -> dict[int, Path]:
    matches = ((_NUMBERED.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return {int(match[1]): path for match, path in matches if match and _has_weights(path)}


def _has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()


def _listed(record: RunRecord) -> dict[str, tuple[int, Path]]:
    """The record's checkpoints that are still there. A later run in the same folder may have replaced them."""
    return {
        name: (own["step"], path)
        for name, own in record.index.get("checkpoints", {}).items()
        if _has_weights(path := record.run / name) and weights_digest(path) == own["weights"]
    }


def _find(
    checkpoints: list[tuple[int, Path]], wanted: Path | None, final: tuple[int, Path] | None
) -> tuple[int, Path] | None:
    if wanted is None:
        return final or max(checkpoints, default=None)
    if same := [own for own in checkpoints if own[1].resolve() == wanted]:
        return same[0]
    digest = weights_digest(wanted)
    copies = [own for own in checkpoints if any(wanted.glob("*.safetensors")) and weights_digest(own[1]) == digest]
    return final if final in copies else max(copies, default=None)
