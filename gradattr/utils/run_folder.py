"""The base class of the --out folders of `train`, `trace` and `evaluate`, which resume when they are run again.

It adds two things to an `OutputFolder`: a JSON file with the run's settings, and a lock that keeps a second run out.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from gradattr.config.declare import flag
from gradattr.errors import GradattrError, OutputExists
from gradattr.utils.files import (
    RECORD_VERSION,
    TEMPORARY_NAME,
    Fields,
    check_fields,
    encode_record,
    read_record,
    remove_temporary_files,
    try_lock,
    wrap_os_errors,
)
from gradattr.utils.outputs import OutputFolder, is_input

_LOCK = ".gradattr-lock"


class RunFolder(OutputFolder):
    """A folder that holds one run. Creating the object changes nothing, and refuses another program's folder.

    `record` is the content of the settings file, and is empty until a run has begun. A command describes its folder
    by setting these constants in a subclass.
    """

    RECORD: str  # the name of the settings file
    FIELDS: ClassVar[Fields]  # checks that distinguish that file from another program's file of the same name
    OUTPUTS: str  # a regular expression for the other names that the command writes
    SETTING_NAMES: ClassVar[Mapping[str, str]] = {}  # what errors call the settings that are not simply a flag
    REMEDY = "Give another --out."  # for a run with other settings

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, lambda path: path == folder / self.RECORD or self._recognize(path))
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

    def write_record(self, record: Mapping[str, Any], name: str | None = None) -> None:
        """Write the settings file or, with `name`, another versioned JSON file."""
        with self.write(name or self.RECORD) as file:
            file.write(encode_record(record))
        if name is None:
            self.record = {"version": RECORD_VERSION, **record}

    def check_settings(self, saved: Mapping[str, Any], settings: Mapping[str, Any], path: Path | None = None) -> None:
        """Raise an error for the first setting that differs from those saved in `path`, by default the settings file.

        The setting `identity` holds fingerprints of the inputs. Earlier releases saved fewer, so a missing one matches.
        """
        for key, value in settings.items():
            if key != "identity" and saved.get(key) != value:
                raise OutputExists(
                    f"{self.folder} holds a run with other settings: {self.SETTING_NAMES.get(key, flag(key))} was "
                    f"{json.dumps(saved.get(key)):.200} and is now {json.dumps(value):.200} "
                    f"(see {path or self.folder / self.RECORD}). {self.REMEDY}"
                )
        for key, value in settings.get("identity", {}).items():
            before = saved.get("identity", {}).get(key, value)
            if before != value:
                raise OutputExists(
                    f"Since the run in {self.folder} began, the content of the {key} has changed from {before!s:.200} "
                    f"to {value!s:.200}, although the path is the same. {self.REMEDY}"
                )

    def _recognize(self, path: Path) -> bool:
        """Return whether gradattr wrote a file that the manifest does not list, as in an earlier release's folder."""
        return False

    def _read_record(self) -> dict[str, Any]:
        if self.folder.exists() and not self.folder.is_dir():
            raise GradattrError(f"--out {self.folder} is a file. Name a folder.")
        # List the files first. A run that starts meanwhile writes its settings file before any other.
        clashes = [path for path in sorted(self.folder.glob("*")) if re.fullmatch(self.OUTPUTS, path.name)]
        path = self.folder / self.RECORD
        if os.path.lexists(path):
            record = read_record(path)
            check_fields(path, record, self.FIELDS)
            return record
        for clash in clashes:
            # An input may have such a name, as the replies that `trace --judged` reads do. It is never replaced.
            if not (TEMPORARY_NAME.fullmatch(clash.name) or (clash.is_file() and is_input(clash))):
                raise OutputExists(
                    f"{self.folder} holds {clash.name} but no {self.RECORD}, so this command did not write it. "
                    "Give another --out."
                )
        return {}
