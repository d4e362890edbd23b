"""Creates, extends and deletes the files of a run record. `RunRecorder` uses it on the first rank."""

import json
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.serialization import write_tensors
from gradattr.training.record.identity import RUN_ID_FILE, weights_digest
from gradattr.training.record.run_record import (
    FINAL,
    FROZEN_WEIGHTS_FILE,
    INDEX_FILE,
    RECORD_FOLDER,
    REFERENCE,
    SNAPSHOT_FILE,
    START,
    STEPS_FILE,
    VERSION,
    RunRecord,
)
from gradattr.training.record.steps import RecordedStep, write_steps
from gradattr.utils.files import TEMPORARY_NAME, atomic_write, remove_temporary_files, wrap_os_errors
from gradattr.utils.outputs import MANIFEST, OutputFolder

_GITIGNORE = ".gitignore"


class RecordWriter(RunRecord):
    """A record that can be changed. It never replaces or deletes a file that the user has added or edited."""

    def check_replaceable(self, done: int = 0) -> None:
        """Raise if a run that starts after `done` steps would replace one of the user's files."""
        if not self.index:
            for path in self.folder.glob("*"):
                if path.name not in (MANIFEST, _GITIGNORE) and not TEMPORARY_NAME.fullmatch(path.name):
                    raise GradattrError(f"{self.folder} holds files that gradattr did not write. Move it away.")
        self._files.check(INDEX_FILE, *self._names_after(done))

    def rename_version_1_folder(self) -> None:
        """Give a version 1 record the current folder name, which a Trainer does not upload."""
        if self.folder.name != RECORD_FOLDER:
            self.folder = self.folder.rename(self.run / RECORD_FOLDER)
            self._write_gitignore()

    def begin(self, description: Mapping[str, Any], frozen_samples: Mapping[str, np.ndarray]) -> None:
        """Start the record of a new run, replacing any that is here. `description` holds fields of record.json."""
        self.remove()
        self.folder = self.run / RECORD_FOLDER
        self._write_gitignore()
        self.index = {"version": VERSION, "run_id": secrets.token_hex(16), **description}
        self.update(checkpoints={}, final=None, relative_rates={}, earlier_weights=self._digests_in_run())
        with self._files.write(FROZEN_WEIGHTS_FILE) as file:
            write_tensors(file, "weight-samples", {}, frozen_samples)

    def resume(self, done: int, source: RunRecord) -> None:
        """Keep the first `done` steps of `source`, which is this record or that of another output folder."""
        if source.folder.resolve() != self.folder.resolve():
            self.remove()
            self.folder = self.run / RECORD_FOLDER
            shutil.copytree(source.folder, self.folder, ignore=shutil.ignore_patterns(FINAL), dirs_exist_ok=True)
            self.index = source.index | {"checkpoints": {}, "earlier_weights": self._digests_in_run()}
        listed = self.index["checkpoints"]
        kept = {name: entry for name, entry in listed.items() if entry["step"] <= done and Path(name).name != FINAL}
        # Checkpoints of the abandoned steps may stay on disk.
        abandoned = [entry["weights"] for name, entry in listed.items() if name not in kept]
        self.update(checkpoints=kept, final=None, earlier_weights=self.index.get("earlier_weights", []) + abandoned)
        self._write_gitignore()
        remove_temporary_files(self.folder, alone=True)
        for name in self._names_after(done):
            self._files.remove(name)

    def remove(self) -> None:
        """Delete the record, but nothing else that the user keeps in its folder."""
        if not self.index:
            return
        self.check_replaceable()
        self.update(checkpoints={}, final=None)  # so that a half-deleted record is never followed
        remove_temporary_files(self.folder, alone=True)
        for name in (*self._names_after(0), INDEX_FILE, _GITIGNORE):
            self._files.remove(name)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        self.index = {}
        with suppress(OSError):
            self.folder.rmdir()

    def update(self, **fields: Any) -> None:
        """Set these fields of record.json, and write it."""
        self.index |= fields
        with self._files.write(INDEX_FILE) as file:
            file.write(json.dumps(self.index, indent=1).encode() + b"\n")

    def write_steps(self, steps: Sequence[RecordedStep]) -> None:
        """Write consecutive steps as one file."""
        with self._files.write(f"steps-{steps[0].number}-{steps[-1].number}.safetensors") as file:
            write_steps(file, steps)

    def write_snapshot(self, step: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Write the trainable weights and Adam's scale at one step."""
        with self._files.write(f"snapshot-{step}.safetensors") as file:
            write_tensors(file, "snapshot", {}, tensors)

    def write_model(self, name: str) -> AbstractContextManager[Path]:
        """Return a context with a temporary folder to fill, which then becomes START, REFERENCE or FINAL."""
        return self._files.write_folder(name)

    def add_checkpoint(self, name: str, step: int, *, final: bool, draft: Path | None = None) -> None:
        """List a checkpoint in the index, and write the run id into it.

        `name` is its path within the run. `draft` is its temporary folder, if it has not been renamed yet.
        """
        path = draft or self.checkpoint_path(name)
        entry = {"step": step, "weights": weights_digest(path), "rounded": weights_digest(path, rounded=True)}
        if self.version > 1:
            with wrap_os_errors(path), atomic_write(path / RUN_ID_FILE) as file:
                file.write(json.dumps({"run_id": self.run_id, "weights": entry["weights"]}).encode())
        self.update(checkpoints=self.index["checkpoints"] | {name: entry}, final=name if final else None, saving=None)

    @property
    def _files(self) -> OutputFolder:
        return OutputFolder(self.folder, self._is_version_1_file)

    def _is_version_1_file(self, path: Path) -> bool:
        """Return whether gradattr wrote this file. Version 1 kept no manifest, but wrote record.json last."""
        if self.version > 1:
            return False
        is_final = path.is_relative_to(self.folder / FINAL)
        return not is_final or path.stat().st_mtime <= (self.folder / INDEX_FILE).stat().st_mtime

    def _digests_in_run(self) -> list[str]:
        """Identify the weights that the output folder already holds, so that they are not blamed on a later run."""
        return [weights_digest(path) for path in (self.run, *self.run.glob("checkpoint-*"))]

    def _names_after(self, done: int) -> list[str]:
        """Return the names that a run which starts after `done` steps will write again."""
        files = [*self._numbered_files(STEPS_FILE), *self._numbered_files(SNAPSHOT_FILE)]
        names = [FINAL, *(path.name for numbers, path in files if numbers[-1] > done)]
        return names if done else [*names, START, REFERENCE, FROZEN_WEIGHTS_FILE]

    def _write_gitignore(self) -> None:
        if not os.path.lexists(self.folder / _GITIGNORE):
            with self._files.write(_GITIGNORE) as file:
                file.write(b"# This folder holds the training data.\n*\n")
