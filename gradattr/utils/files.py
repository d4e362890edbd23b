"""Low-level file operations that are safe against crashes and concurrent runs: atomic writes, locks and versioned JSON.

These do not check whether a file may be replaced. To write a command's result, use outputs.py, which does.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from gradattr.errors import GradattrError
from gradattr.utils.console import format_bytes

TEMPORARY_NAME = re.compile(r"gradattr-[0-9a-f]{16}\.tmp")
RECORD_VERSION = 1
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

Fields = Mapping[str, Callable[[Any], object]]  # maps a dotted key, such as "settings.lr", to a test of its value


@contextmanager
def wrap_os_errors(path: Path) -> Iterator[None]:
    """Turn an OSError from writing under `path` into a GradattrError that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and rerun the command."
        else:
            remedy = "Make that location writable, or choose another --out."
        raise GradattrError(f"Cannot write {path}: {error.strerror or error}. {remedy} Saved work is kept.") from None


@contextmanager
def atomic_write(path: Path, scratch: Path | None = None, *, new: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file in `scratch` or beside `path`, and rename it to `path` once it is complete and synced.

    With `new`, an existing `path` raises FileExistsError, even if this machine's NFS cache does not show it yet.
    """
    temporary = (scratch or path.parent) / f"gradattr-{secrets.token_hex(8)}.tmp"
    try:
        with open(temporary, "xb") as file:
            # The lock tells `remove_temporary_files` that the file is in use. Not every file system has locks.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            sync(file)
            if new:
                _link_new(temporary, path)
            else:
                os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    sync_folder(path.parent)


def _link_new(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:  # not every file system has hard links
        os.replace(temporary, path)


def draft_folder(path: Path) -> Path:
    """Return the temporary name that the folder `path` has while it is being written or deleted."""
    return path.with_name(".gradattr-draft")


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_temporary_files(folder: Path, *, alone: bool = False) -> None:
    """Delete the temporary files that killed writers left. `alone` says that no other writer is running."""
    for path in folder.glob("gradattr-*.tmp"):
        # An empty file may belong to a live writer that has not locked it yet.
        with suppress(OSError):
            if TEMPORARY_NAME.fullmatch(path.name) and (alone or path.stat().st_size):
                with open(path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def check_free_space(path: Path, needed: int, remedy: str) -> None:
    """Raise an error, ending in `remedy`, unless the disk that `path` will be on has `needed` bytes free."""
    existing_folder = next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())
    free = shutil.disk_usage(existing_folder).free
    if needed > free:
        raise GradattrError(
            f"{path} needs {format_bytes(needed)} of disk, and only {format_bytes(free)} is free. {remedy}"
        )


def read_first_bytes(path: Path, size: int) -> bytes:
    """Read the start of a file. A path that is missing or is not a regular file gives no bytes."""
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(size)


class UnchangedFile:
    """A file that is opened many times. Opening it raises an error if its size or modification time has changed."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        status = path.stat()
        self.size, self._stamp = status.st_size, (status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with open(self._absolute, "rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self._stamp:
                raise GradattrError(f"{self.path} has changed since it was opened. Open it again.")
            yield file


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file that `write_record` wrote, and check its version."""
    try:
        record = json.loads(path.read_bytes())
        version = record["version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise _invalid_record_error(path, "") from None
    check_fields(path, record, {"version": lambda version: type(version) is int and version > 0})
    if version != RECORD_VERSION:
        raise GradattrError(f"{path} has version {version}, but only {RECORD_VERSION} can be read. Upgrade gradattr.")
    return record


def check_fields(path: Path, record: dict[str, Any], fields: Fields) -> None:
    """Raise an error that names `path` if one of the fields is missing from its record, or fails its test."""
    for key, is_valid in fields.items():
        try:
            passes = is_valid(reduce(getitem, key.split("."), record))
        except (LookupError, TypeError, AttributeError):
            passes = False
        if not passes:
            raise _invalid_record_error(path, f": it has no valid {key}")


def _invalid_record_error(path: Path, cause: str) -> GradattrError:
    return GradattrError(
        f"{path} is missing or damaged, or is another program's{cause}. Move {path.parent} away, or give another --out."
    )


def encode_record(record: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": RECORD_VERSION, **record}, indent=1).encode() + b"\n"


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(encode_record(record))


def try_lock(path: Path, *, wait: bool = False) -> BaseFileLock | None:
    """Lock a file until `release()` or the end of this process. Returns None if another process holds the lock."""
    # A soft lock would outlive a killed run, so on a file system without locks we continue unlocked.
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        return None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return lock
