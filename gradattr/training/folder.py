"""A run's folder: its record, where it resumes, and which of the files in it are the run's own."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradattr.console import note
from gradattr.errors import GradattrError, OutputExists
from gradattr.files import RunFolder, head_of, remove_folder
from gradattr.following.record import RECORD_FOLDER, RunRecord
from gradattr.options.declare import flag
from gradattr.ownership import is_input, not_ours, refuse_input
from gradattr.training.checkpoints import (
    CHECKPOINT,
    NUMBERED,
    checkpoints,
    foreign_file,
    read_checkpoint,
    remove_old_draft,
    require_moments,
    require_removable,
)

RUN = "run.json"
METRICS = "metrics.jsonl"
ROWS = "rows.json"
TENSORBOARD = "tensorboard"
LAST = "last"
_OLD_DRAFT = ".partial"
_OPENINGS = {METRICS: b'{"step": ', ROWS: b'{\n "version": 1,\n "train": ['}
_OWN_METRIC = "weight_memory"  # tells our logs from those of other trainers


class TrainingFolder(RunFolder):
    VERB, RECORD = "train", RUN
    FIELDS = {"gradattr": lambda version: isinstance(version, str), "settings": lambda value: isinstance(value, dict)}

    def require_writable(self, overwrite: bool) -> None:
        """Refuse, before any work, a run that would have to delete or write into what is not its own."""
        found, last = checkpoints(self.folder), self.folder / LAST
        if found and not overwrite:
            record = read_checkpoint(found[-1])
            if record["step"] == record.get("total_steps"):
                return
            if not record["settings"].get("zero"):
                require_moments(found[-1])
            names = [METRICS]
        else:
            for checkpoint in found:
                require_removable(checkpoint)
            names = [METRICS, ROWS]
        for path in (self.folder / name for name in names):
            refuse_input(path)
            if os.path.lexists(path) and not _is_own_file(path):
                raise not_ours(path)
        if _last_is_a_copy(self.folder):
            require_removable(last)
        elif os.path.lexists(last) and not _is_own_link(last):
            raise not_ours(last)

    def resume_point(self, settings: dict[str, Any]) -> Path | None:
        """The latest checkpoint, if there is one. It must have been made with these settings."""
        found, last = checkpoints(self.folder), self.folder / LAST
        if _last_is_a_copy(self.folder):
            name = f"checkpoint-{read_checkpoint(last)['step']}"
            if self.folder / name not in found:
                raise GradattrError(f"{last} is the only copy of {name}. Rename it to that, to resume from it.")
        if not found:
            return None
        self.require_settings(read_checkpoint(found[-1])["settings"], settings, found[-1] / CHECKPOINT)
        return found[-1]

    def other_settings_need(self) -> str | None:
        return "--overwrite, which starts again" if checkpoints(self.folder) else None

    def _clashes(self) -> list[Path]:
        named = (self.folder / name for name in (METRICS, ROWS, TENSORBOARD, LAST, RECORD_FOLDER, _OLD_DRAFT))
        return [*checkpoints(self.folder), *(path for path in named if os.path.lexists(path))]

    def _describe_change(self, key: str, before: Any, now: Any) -> str:
        name = {"data": "the tokenised data", "zero": "ZeRO's layout"}.get(key, flag(key))
        return f"{name} was {json.dumps(before)} and is now {json.dumps(now)}"

    def _refusal(self, message: str) -> GradattrError:
        return OutputExists(f"{message} Give another --out, or add --overwrite to start again.")


def clear_run(out: Path) -> None:
    """Delete what a run wrote, and nothing else."""
    for checkpoint in checkpoints(out):
        require_removable(checkpoint)
        remove_folder(checkpoint)
    for path in (out / METRICS, out / ROWS, *(out / TENSORBOARD).glob("events.out.tfevents.*")):
        if _is_own_file(path) and not is_input(path):
            path.unlink()
    with suppress(OSError):
        (out / TENSORBOARD).rmdir()
    _remove_last(out)
    with suppress(GradattrError):  # it is not ours, or is an input
        RunRecord(out).remove()


def prune_checkpoints(out: Path, keep: int | None) -> None:
    """Point `last` at the latest checkpoint, and delete those past the limit."""
    found = checkpoints(out)
    with suppress(OSError):  # not every file system has links
        _remove_last(out)
        (out / LAST).symlink_to(found[-1].name, target_is_directory=True)
    remove_old_draft(out / _OLD_DRAFT)
    for checkpoint in found[:-keep] if keep else []:
        if foreign := foreign_file(checkpoint):
            note(f"{checkpoint} is kept in spite of --keep, since gradattr did not write {foreign}.")
        elif is_input(checkpoint):
            note(f"{checkpoint} is kept in spite of --keep, since this command reads from it.")
        else:
            remove_folder(checkpoint)


def _is_own_file(path: Path) -> bool:
    """Of a log or the list of rows. A crash may have cut it short, or left zeros at its end."""
    if not path.is_file():
        return False
    if path.name not in _OPENINGS:
        return _OWN_METRIC.encode() in head_of(path, 4096)
    opening = _OPENINGS[path.name]
    if not opening.startswith(head_of(path, len(opening)).rstrip(b"\0")):
        return False
    return path.name == ROWS or all(
        isinstance(line, dict) and type(line.get("step")) is int and _OWN_METRIC in line for line in _lines(path)
    )


def _lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue
            except RecursionError:
                yield None


def _is_own_link(last: Path) -> bool:
    """Some archives turn a link into a file that holds its target."""
    target = os.path.basename(os.readlink(last)) if last.is_symlink() else head_of(last, 64).decode("latin-1")
    return bool(NUMBERED.fullmatch(target))


def _last_is_a_copy(out: Path) -> bool:
    """scp, zip and cloud storage turn the link into a folder."""
    return not (out / LAST).is_symlink() and (out / LAST / CHECKPOINT).is_file()


def _remove_last(out: Path) -> None:
    last = out / LAST
    if _is_own_link(last):
        last.unlink()
    elif _last_is_a_copy(out) and not foreign_file(last) and not is_input(last):
        remove_folder(last)
