"""Manages the output folder of `gradattr train`: where a run resumes, and which files it may replace."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gradattr.errors import GradattrError
from gradattr.training.checkpoints import (
    CHECKPOINT,
    NUMBERED,
    check_optimizer_state,
    checkpoints,
    first_damaged_model_file,
    is_checkpoint_file,
    read_checkpoint,
)
from gradattr.training.recording.writer import RecordWriter
from gradattr.training.schedule import BatchSchedule
from gradattr.utils.console import note
from gradattr.utils.files import read_first_bytes
from gradattr.utils.outputs import OutputFolder
from gradattr.utils.run_folder import RunFolder
from gradattr.version import __version__

RUN = "run.json"
METRICS = "metrics.jsonl"
ROWS = "rows.json"
TENSORBOARD = "tensorboard"
LAST = "last"  # a link to the latest checkpoint
_ROWS_FILE_START = b'{\n "version": 1,\n "train": ['
_IDENTIFYING_METRIC = b"weight_memory"  # other trainers do not log this, so it identifies our log files
_METRICS_LINE = re.compile(rb'\{"step": \d+, .*"%b": .*\}\n' % _IDENTIFYING_METRIC)


class TrainingFolder(RunFolder):
    """The output folder of a run. The base class locks it, and keeps a manifest of the files that gradattr wrote."""

    RECORD = RUN
    OUTPUTS = "|".join([NUMBERED.pattern, METRICS, ROWS, TENSORBOARD, LAST, "_?gradattr-record"])
    SETTING_NAMES = {"data": "the tokenized data", "zero": "ZeRO's layout"}
    REMEDY = "Give another --out, or add --overwrite to start again."
    FIELDS = {"gradattr": lambda version: isinstance(version, str), "settings": lambda value: isinstance(value, dict)}

    def check_writable(self, overwrite: bool) -> None:
        """Raise, before any work, if the run cannot resume or would delete or change one of the user's files."""
        saved = checkpoints(self.folder)
        if saved and not overwrite:
            record = read_checkpoint(saved[-1])
            if missing := first_damaged_model_file(saved[-1]):
                raise GradattrError(
                    f"{missing} is missing or has changed since it was saved. "
                    f"Put it back, or move {saved[-1]} away to train those steps again."
                )
            if record["step"] == record.get("total_steps"):
                return
            if not record["settings"].get("zero"):
                check_optimizer_state(saved[-1])
        else:
            self.check(*(checkpoint.name for checkpoint in saved), RUN, ROWS)
            run_record = RecordWriter(self.folder)
            if run_record.index:
                run_record.check_replaceable()
        self.check(METRICS)
        if not (self.folder / TENSORBOARD).is_dir():
            self.check(TENSORBOARD)
        if not _is_checkpoint_link(self.folder / LAST):
            self.check(LAST)

    def resume_point(self, settings: dict[str, Any]) -> Path | None:
        """Return the latest checkpoint, if there is one. Raise if it was made with other settings."""
        saved = checkpoints(self.folder)
        last = self.folder / LAST
        if not last.is_symlink() and (last / CHECKPOINT).is_file():  # scp and zip turn the link into a folder
            name = f"checkpoint-{read_checkpoint(last)['step']}"
            if self.folder / name not in saved:
                raise GradattrError(f"{last} is the only copy of {name}. Rename it to that, to resume from it.")
        if not saved:
            return None
        self.check_settings(read_checkpoint(saved[-1])["settings"], settings, saved[-1] / CHECKPOINT)
        return saved[-1]

    def start_run(self, settings: dict[str, Any], schedule: BatchSchedule) -> None:
        """Write the new run's settings and its split of the rows, and delete what an earlier run wrote."""
        self.write_record({"gradattr": __version__, "settings": settings, "data": schedule.examples.record()})
        names = [checkpoint.name for checkpoint in checkpoints(self.folder)]
        self.check(*names, METRICS)
        for name in (*names, METRICS, *self._event_files()):
            self.remove(name)
        with suppress(OSError):
            (self.folder / TENSORBOARD).rmdir()
        _remove_last(self)
        RecordWriter(self.folder).remove()
        self.write_record({"train": schedule.rows.tolist(), "holdout": schedule.holdout.tolist()}, ROWS)

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Keep the log files out of the manifest while they grow, and add them when this context ends."""
        earlier = self._event_files()
        self.forget(METRICS)
        try:
            yield
        finally:
            with suppress(GradattrError):  # if the disk is full, that error is already being raised
                self.add(METRICS, *self._event_files() - earlier)

    def _event_files(self) -> set[str]:
        return {f"{TENSORBOARD}/{path.name}" for path in (self.folder / TENSORBOARD).glob("events.out.tfevents.*")}

    def _recognize(self, path: Path) -> bool:
        """Return whether gradattr wrote this file, which the manifest does not list, judging by its content."""
        if path == self.folder / METRICS:
            with path.open("rb") as file:
                return all(map(_is_metrics_line, file))
        if path == self.folder / ROWS:
            return read_first_bytes(path, len(_ROWS_FILE_START)) == _ROWS_FILE_START
        if path.parent == self.folder / TENSORBOARD:
            return _IDENTIFYING_METRIC in read_first_bytes(path, 4096)
        return is_checkpoint_file(path)


def prune_checkpoints(out: Path, keep: int | None) -> None:
    """Point `last` at the latest checkpoint, and delete all but the latest `keep` checkpoints."""
    saved = checkpoints(out)
    files = OutputFolder(out, is_checkpoint_file)
    with suppress(OSError):  # not every file system has links
        _remove_last(files)
        (out / LAST).symlink_to(saved[-1].name, target_is_directory=True)
    if not keep:
        return
    for checkpoint in saved[:-keep]:
        if not files.remove(checkpoint.name):
            changed = files.first_changed(checkpoint.name)
            reason = f"{changed} was edited or added" if changed else "this command reads from it"
            note(f"{checkpoint} is kept in spite of --keep, since {reason}.")


def _is_metrics_line(line: bytes) -> bool:
    """Return whether this is a line of our log. A crash may have truncated the last one, or left zeros in it."""
    if line.endswith(b"\n"):
        return bool(_METRICS_LINE.fullmatch(line))
    return b'{"step": '.startswith(line.rstrip(b"\0")[:9])


def _is_checkpoint_link(last: Path) -> bool:
    """Return whether `last` links to a checkpoint. Some archives turn a link into a file that holds its target."""
    target = os.path.basename(os.readlink(last)) if last.is_symlink() else read_first_bytes(last, 64).decode("latin-1")
    return bool(NUMBERED.fullmatch(target))


def _remove_last(files: OutputFolder) -> None:
    if _is_checkpoint_link(files.folder / LAST):
        (files.folder / LAST).unlink()
    else:
        files.remove(LAST)
