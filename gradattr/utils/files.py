"""Files that survive crashes and second runs: atomic writes, locks and JSON records."""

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

TEMPORARY = re.compile(r"gradattr-[0-9a-f]{16}\.tmp")
RECORD_VERSION = 1
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

Fields = Mapping[str, Callable[[Any], object]]  # dotted keys of a record, each with a test of its value


@contextmanager
def wrap_os_errors(path: Path) -> Iterator[None]:
    """Give a failure to write under `path` its cause and remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and rerun the command; what was already saved is whole."
        else:
            remedy = "Make that place writable or choose another --out; what was already saved is whole."
        raise GradattrError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


@contextmanager
def atomic_write(path: Path, scratch: Path | None = None, *, new: bool = False) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole and on disk. Until then it lies in `scratch`.

    With `new`, a name that is taken raises FileExistsError. On NFS the server decides that, and no client's cache.
    """
    temporary = (scratch or path.parent) / f"gradattr-{secrets.token_hex(8)}.tmp"
    try:
        with open(temporary, "xb") as file:
            with suppress(
                OSError
            ):  # the lock only keeps `remove_temporary_files` away, and not every file system has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            sync(file)
            (_name_new if new else os.replace)(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    sync_folder(path.parent)


def _name_new(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:  # not every file system has hard links
        os.replace(temporary, path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes its name only once it is whole and on disk.

    It is `draft_folder(path)`, so other processes can help to fill it. The next attempt removes one that failed.
    """
    draft = draft_folder(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    for inner in (*draft.rglob("*"), draft):
        if inner.is_dir():
            sync_folder(inner)
        else:
            with open(inner, "rb") as file:
                os.fsync(file.fileno())
    draft.rename(path)
    sync_folder(path.parent)


def draft_folder(path: Path) -> Path:
    return path.with_name(".gradattr-draft")


def remove_folder(path: Path) -> None:
    """Renames it first, so that half of it is never taken for the whole."""
    doomed = draft_folder(path)
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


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
    """Remove the temporary files of killed writers."""
    for path in folder.glob("gradattr-*.tmp"):
        # An empty one may belong to a writer that has yet to lock it.
        with suppress(OSError):
            if TEMPORARY.fullmatch(path.name) and (alone or path.stat().st_size):
                with open(path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def require_space(path: Path, needed: int, remedy: str) -> None:
    free = shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if place.is_dir())).free
    if needed > free:
        raise GradattrError(
            f"{path} needs {format_bytes(needed)} of disk, and only {format_bytes(free)} is free. {remedy}"
        )


def read_first_bytes(path: Path, size: int) -> bytes:
    """The first bytes of a regular file, and none of anything else."""
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(size)


class UnchangedFile:
    """A file that is read in many visits, and must be the same one on each."""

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
    try:
        record = json.loads(path.read_bytes())
        version = record["version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise _unreadable(path, "") from None
    require_fields(path, record, {"version": lambda version: type(version) is int and version > 0})
    if version != RECORD_VERSION:
        raise GradattrError(f"{path} is of version {version}, and this gradattr reads {RECORD_VERSION}. Upgrade it.")
    return record


def require_fields(path: Path, record: dict[str, Any], fields: Fields) -> None:
    for key, is_right in fields.items():
        with suppress(LookupError, TypeError, AttributeError):
            if is_right(reduce(getitem, key.split("."), record)):
                continue
        raise _unreadable(path, f": it has no valid {key}")


def _unreadable(path: Path, cause: str) -> GradattrError:
    return GradattrError(
        f"{path} is missing or damaged, or is another program's{cause}. Move {path.parent} away, or give another --out."
    )


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps({"version": RECORD_VERSION, **record}, indent=1).encode() + b"\n")


def try_lock(path: Path, *, wait: bool = False) -> BaseFileLock | None:
    """Lock a file until `release()` or the end of this process. Returns None if another holds it."""
    # A soft lock would outlive a killed run, so on a file system without locks we go on without one.
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        return None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return lock
