"""The --out of a command that resumes: a record of its settings, and a lock that keeps a second run out."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from gradattr.config.declare import flag
from gradattr.errors import GradattrError
from gradattr.utils.files import (
    RECORD_VERSION,
    Fields,
    read_record,
    remove_temporary_files,
    require_fields,
    try_lock,
    wrap_os_errors,
)
from gradattr.utils.outputs import OutputFolder

_LOCK = ".gradattr-lock"


class RunFolder:
    """Opening it refuses another program's folder, and changes nothing. `record` is empty until a run has begun.

    Everything in it is written and deleted through `files`.
    """

    VERB: str
    RECORD: str  # the record's file name
    FIELDS: ClassVar[Fields]  # what that record has, and another program's file of the same name has not

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = OutputFolder(folder, lambda path: path == folder / self.RECORD or self._recognize(path))
        self.record = self._read_record()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against a second run. It is removed again if it was made for a run that did not start."""
        made = not self.folder.exists()
        with wrap_os_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (lock := try_lock(self.folder / _LOCK)):
                raise GradattrError(f"Another run is writing to {self.folder}. Wait for it, or give another --out.")
        try:
            self.record = self._read_record()  # another run may have begun it before we had the lock
            remove_temporary_files(self.folder, alone=True)
            yield
        finally:
            try:
                (self.folder / _LOCK).unlink(missing_ok=True)
            finally:
                lock.release()
            if made and not any(self.folder.iterdir()):
                self.folder.rmdir()

    def write_record(self, record: Mapping[str, Any], name: str | None = None) -> None:
        """Write the folder's record, or another JSON file with a version."""
        record = {"version": RECORD_VERSION, **record}
        with self.files.write(name or self.RECORD) as file:
            file.write(json.dumps(record, indent=1).encode() + b"\n")
        if name is None:
            self.record = record

    def require_settings(self, saved: Mapping[str, Any], settings: Mapping[str, Any], path: Path | None = None) -> None:
        """Refuse the first setting that differs from what was saved, in the folder's record or in `path`.

        `identity` holds fingerprints of what paths lead to. Earlier releases saved fewer, so only shared ones count.
        """
        for key, value in settings.items():
            if key != "identity" and saved.get(key) != value:
                cause = self._describe_change(key, saved.get(key), value)
                where = path or self.folder / self.RECORD
                raise self._refusal(f"{self.folder} holds a run with other settings: {cause} (see {where}).")
        for key, value in settings.get("identity", {}).items():
            if (before := saved.get("identity", {}).get(key, value)) != value:
                raise self._refusal(
                    f"Since the run in {self.folder} began, the content of the {key} has changed from {before!s:.200} "
                    f"to {value!s:.200}, although the path is the same."
                )

    def other_settings_need(self) -> str | None:
        """What a run with other settings must be given, in words, or None while the folder would take one."""
        return None

    def _clashes(self) -> list[Path]:
        """In a folder without our record, what keeps a run from starting there."""
        return []

    def _recognize(self, path: Path) -> bool:
        """Whether gradattr wrote this file, which the manifest does not list."""
        return False

    def _describe_change(self, key: str, before: Any, now: Any) -> str:
        return f"{flag(key)} was {json.dumps(before)} and is now {json.dumps(now)}"

    def _refusal(self, message: str) -> GradattrError:
        return GradattrError(f"{message} Give another --out.")

    def _read_record(self) -> dict[str, Any]:
        if self.folder.exists() and not self.folder.is_dir():
            raise GradattrError(f"--out {self.folder} is a file. Name a folder.")
        clashes = self._clashes()  # listed first: a run that starts meanwhile writes its record before the rest
        if os.path.lexists(path := self.folder / self.RECORD):
            require_fields(path, record := read_record(path), self.FIELDS)
            return record
        if clashes:
            raise GradattrError(
                f"{self.folder} holds {clashes[0].name}, which gradattr {self.VERB} did not write. Give another --out."
            )
        return {}
