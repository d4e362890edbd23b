"""The base class of the --out folders of `train`, `trace` and `evaluate`, which resume when they are run again.

It adds two things to an `OutputFolder`: a JSON file with the run's settings, and a lock that keeps a second run out.
"""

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
    check_fields,
    encode_record,
    read_record,
    remove_temporary_files,
    try_lock,
    wrap_os_errors,
)
from gradattr.utils.outputs import OutputFolder

_LOCK = ".gradattr-lock"


class RunFolder:
    """A folder that holds one run. Creating the object changes nothing, and refuses another program's folder.

    `record` is the content of the settings file, and is empty until a run has begun. Write and delete everything else
    through `files`. A subclass sets the three constants, and may override the methods that return a default.
    """

    COMMAND: str  # the command that writes the folder
    RECORD: str  # the name of the settings file
    FIELDS: ClassVar[Fields]  # checks that distinguish that file from another program's file of the same name

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = OutputFolder(folder, lambda path: path == folder / self.RECORD or self._recognize(path))
        self.record = self._read_record()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, creating it if needed. A new folder that is still empty at the end is removed again."""
        is_new = not self.folder.exists()
        with wrap_os_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = try_lock(self.folder / _LOCK)
        if lock is None:
            raise GradattrError(f"Another run is writing to {self.folder}. Wait for it, or give another --out.")
        try:
            self.record = self._read_record()  # another run may have started before we had the lock
            remove_temporary_files(self.folder, alone=True)
            yield
        finally:
            try:
                (self.folder / _LOCK).unlink(missing_ok=True)
            finally:
                lock.release()
            if is_new and not any(self.folder.iterdir()):
                self.folder.rmdir()

    def check(self, *names: str) -> None:
        self.files.check(*names)

    def write_record(self, record: Mapping[str, Any], name: str | None = None) -> None:
        """Write the settings file or, with `name`, another versioned JSON file."""
        with self.files.write(name or self.RECORD) as file:
            file.write(encode_record(record))
        if name is None:
            self.record = {"version": RECORD_VERSION, **record}

    def check_settings(self, saved: Mapping[str, Any], settings: Mapping[str, Any], path: Path | None = None) -> None:
        """Raise an error for the first setting that differs from those saved in `path`, by default the settings file.

        The setting `identity` holds fingerprints of the inputs. Earlier releases saved fewer, so a missing one matches.
        """
        for key, value in settings.items():
            if key != "identity" and saved.get(key) != value:
                change = self._describe_change(key, saved.get(key), value)
                source = path or self.folder / self.RECORD
                raise self._refusal(f"{self.folder} holds a run with other settings: {change} (see {source}).")
        for key, value in settings.get("identity", {}).items():
            before = saved.get("identity", {}).get(key, value)
            if before != value:
                raise self._refusal(
                    f"Since the run in {self.folder} began, the content of the {key} has changed from {before!s:.200} "
                    f"to {value!s:.200}, although the path is the same."
                )

    def remedy_for_changed_settings(self) -> str | None:
        """Say what the user must pass to rerun with other settings, such as "another --out", or None if nothing."""
        return None

    def _conflicting_files(self) -> list[Path]:
        """List the existing files that keep a run from starting in a folder that has no settings file."""
        return []

    def _recognize(self, path: Path) -> bool:
        """Return whether gradattr wrote a file that the manifest does not list, as in an earlier release's folder."""
        return False

    def _describe_change(self, key: str, before: Any, now: Any) -> str:
        return f"{flag(key)} was {json.dumps(before)} and is now {json.dumps(now)}"

    def _refusal(self, message: str) -> GradattrError:
        """Make the error for changed settings, with this command's remedy."""
        return GradattrError(f"{message} Give another --out.")

    def _read_record(self) -> dict[str, Any]:
        if self.folder.exists() and not self.folder.is_dir():
            raise GradattrError(f"--out {self.folder} is a file. Name a folder.")
        # List the files first. A run that starts meanwhile writes its settings file before any other.
        clashes = self._conflicting_files()
        path = self.folder / self.RECORD
        if os.path.lexists(path):
            record = read_record(path)
            check_fields(path, record, self.FIELDS)
            return record
        if clashes:
            raise GradattrError(
                f"{self.folder} holds {clashes[0].name}, which gradattr {self.COMMAND} did not write. "
                "Give another --out."
            )
        return {}
