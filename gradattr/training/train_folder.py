"""The --out of `train`: where a run resumes, its logs, and the link to its latest checkpoint."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gradattr.config.declare import flag
from gradattr.errors import GradattrError, OutputExists
from gradattr.training.checkpoints import (
    CHECKPOINT,
    NUMBERED,
    checkpoints,
    is_checkpoint_file,
    lost_weights,
    read_checkpoint,
    require_moments,
)
from gradattr.training.record.run_record import RunRecord, record_folder
from gradattr.utils.console import note
from gradattr.utils.files import read_first_bytes
from gradattr.utils.outputs import OutputFolder
from gradattr.utils.run_folder import RunFolder

RUN = "run.json"
METRICS = "metrics.jsonl"
ROWS = "rows.json"
TENSORBOARD = "tensorboard"
LAST = "last"
_ROWS_OPENING = b'{\n "version": 1,\n "train": ['
_OUR_METRIC = b"weight_memory"  # tells our logs from those of other trainers
_METRICS_LINE = re.compile(rb'\{"step": \d+, .*"%b": .*\}\n' % _OUR_METRIC)


class TrainingFolder(RunFolder):
    VERB, RECORD = "train", RUN
    FIELDS = {"gradattr": lambda version: isinstance(version, str), "settings": lambda value: isinstance(value, dict)}

    def require_writable(self, overwrite: bool) -> None:
        """Refuse, before any work, a run that cannot resume or that would have to delete or change a user's file."""
        found = checkpoints(self.folder)
        if found and not overwrite:
            record = read_checkpoint(found[-1])
            if lost := lost_weights(found[-1]):
                raise GradattrError(
                    f"{lost} is missing or has changed since it was saved. "
                    f"Put it back, or move {found[-1]} away to train those steps again."
                )
            if record["step"] == record.get("total_steps"):
                return
            if not record["settings"].get("zero"):
                require_moments(found[-1])
        else:
            self.files.check(*(checkpoint.name for checkpoint in found), RUN, ROWS)
            if (earlier := RunRecord(self.folder)).index:
                earlier.check_replaceable()
        self.files.check(METRICS)
        if not (self.folder / TENSORBOARD).is_dir():
            self.files.check(TENSORBOARD)
        if not _is_checkpoint_link(self.folder / LAST):
            self.files.check(LAST)

    def resume_point(self, settings: dict[str, Any]) -> Path | None:
        """The latest checkpoint, if there is one. It must have been made with these settings."""
        found, last = checkpoints(self.folder), self.folder / LAST
        if not last.is_symlink() and (last / CHECKPOINT).is_file():  # scp and zip turn the link into a folder
            name = f"checkpoint-{read_checkpoint(last)['step']}"
            if self.folder / name not in found:
                raise GradattrError(f"{last} is the only copy of {name}. Rename it to that, to resume from it.")
        if not found:
            return None
        self.require_settings(read_checkpoint(found[-1])["settings"], settings, found[-1] / CHECKPOINT)
        return found[-1]

    def clear(self) -> None:
        """Delete what an earlier run wrote."""
        names = [checkpoint.name for checkpoint in checkpoints(self.folder)]
        self.files.check(*names, METRICS)
        for name in (*names, METRICS, *self._event_files()):
            self.files.remove(name)
        with suppress(OSError):
            (self.folder / TENSORBOARD).rmdir()
        _remove_last(self.files)
        RunRecord(self.folder).remove()

    @contextmanager
    def logging(self) -> Iterator[None]:
        """The logs grow with every step, so the manifest lists them only once they are closed."""
        earlier = self._event_files()
        self.files.forget(METRICS)
        try:
            yield
        finally:
            with suppress(GradattrError):  # a full disk has its own error already
                self.files.add(METRICS, *self._event_files() - earlier)

    def other_settings_need(self) -> str | None:
        return "--overwrite, which starts again" if checkpoints(self.folder) else None

    def _event_files(self) -> set[str]:
        return {f"{TENSORBOARD}/{path.name}" for path in (self.folder / TENSORBOARD).glob("events.out.tfevents.*")}

    def _recognize(self, path: Path) -> bool:
        if path == self.folder / METRICS:
            with path.open("rb") as file:
                return all(map(_is_metrics_line, file))
        if path == self.folder / ROWS:
            return read_first_bytes(path, len(_ROWS_OPENING)) == _ROWS_OPENING
        if path.parent == self.folder / TENSORBOARD:
            return _OUR_METRIC in read_first_bytes(path, 4096)
        return is_checkpoint_file(path)

    def _clashes(self) -> list[Path]:
        named = (self.folder / name for name in (METRICS, ROWS, TENSORBOARD, LAST, record_folder(self.folder).name))
        return [*checkpoints(self.folder), *(path for path in named if os.path.lexists(path))]

    def _describe_change(self, key: str, before: Any, now: Any) -> str:
        name = {"data": "the tokenized data", "zero": "ZeRO's layout"}.get(key, flag(key))
        return f"{name} was {json.dumps(before)} and is now {json.dumps(now)}"

    def _refusal(self, message: str) -> GradattrError:
        return OutputExists(f"{message} Give another --out, or add --overwrite to start again.")


def prune_checkpoints(out: Path, keep: int | None) -> None:
    """Point `last` at the latest checkpoint, and delete those past the limit."""
    found, files = checkpoints(out), OutputFolder(out, is_checkpoint_file)
    with suppress(OSError):  # not every file system has links
        _remove_last(files)
        (out / LAST).symlink_to(found[-1].name, target_is_directory=True)
    for checkpoint in found[:-keep] if keep else []:
        if not files.remove(checkpoint.name):
            changed = files.first_changed(checkpoint.name)
            reason = f"{changed} was edited or added" if changed else "this command reads from it"
            note(f"{checkpoint} is kept in spite of --keep, since {reason}.")


def _is_metrics_line(line: bytes) -> bool:
    """A crash may have cut the last line short, or left zeros at its end."""
    if line.endswith(b"\n"):
        return bool(_METRICS_LINE.fullmatch(line))
    return b'{"step": '.startswith(line.rstrip(b"\0")[:9])


def _is_checkpoint_link(last: Path) -> bool:
    """Some archives turn a link into a file that holds its target."""
    target = os.path.basename(os.readlink(last)) if last.is_symlink() else read_first_bytes(last, 64).decode("latin-1")
    return bool(NUMBERED.fullmatch(target))


def _remove_last(files: OutputFolder) -> None:
    if _is_checkpoint_link(files.folder / LAST):
        (files.folder / LAST).unlink()
    else:
        files.remove(LAST)
