"""Locks that let several parts fill one store side by side, and keep two writers off the same rows."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock

from gradattr.errors import GradattrError
from gradattr.store.directory import LOCKS, files_in
from gradattr.utils.files import try_lock

_FOLDER_LOCK = "gate"
_PART_LOCK = re.compile(r"([1-9][0-9]*)-of-([1-9][0-9]*)")


@contextmanager
def folder_lock(root: Path) -> Iterator[None]:
    """Held while a writer joins or completes a folder, which it creates if needed. Shards are written without it."""
    try:
        lock = _wait_for(root / LOCKS / _FOLDER_LOCK)
    except OSError:  # the last holder may have finished the work, and removed the folder while we waited
        lock = _wait_for(root / LOCKS / _FOLDER_LOCK)
    try:
        yield
    finally:
        lock.release()


def lock_part(root: Path, part: tuple[int, int], shown: Path) -> tuple[BaseFileLock, bool]:
    """Under the folder's lock, lock a part. Returns the lock, and whether other writers are running."""
    others = [other for path in files_in(root / LOCKS) if (other := _running_part(path))]
    for index, count in others:
        # Part i of n has the rows that leave i - 1 when divided by n.
        if (index - part[0]) % math.gcd(count, part[1]) == 0:
            what = "it" if count == 1 else f"part {index}/{count} of it"
            raise GradattrError(
                f"{shown} is in use: another process is collecting {what}, which has rows in common with this run. "
                "Wait for that process or stop it, or choose another --out."
            )
    return _wait_for(root / LOCKS / f"{part[0]}-of-{part[1]}"), bool(others)


def remove_locks(root: Path) -> None:
    """Under the folder's lock, once its work is done. `remove_if_empty` follows."""
    for path in files_in(root / LOCKS):
        if _PART_LOCK.fullmatch(path.name):
            path.unlink()
    (root / LOCKS / _FOLDER_LOCK).unlink(missing_ok=True)


def remove_if_empty(root: Path) -> None:
    """Only once the locks are released, because NFS keeps a deleted file for as long as it is open."""
    with suppress(OSError):  # it is in use, or the user has put something there
        (root / LOCKS).rmdir()
        root.rmdir()


def _wait_for(path: Path) -> BaseFileLock:
    lock = try_lock(path, wait=True)
    assert lock is not None
    return lock


def _running_part(path: Path) -> tuple[int, int] | None:
    if not (match := _PART_LOCK.fullmatch(path.name)):
        return None
    if lock := try_lock(path):
        lock.release()
        return None
    return int(match[1]), int(match[2])
