"""File locks that let several processes (--part 1/4, 2/4 and so on) fill one store at the same time.

A writer holds its part's lock while it runs, which keeps other writers off the same rows. It also takes the folder's
lock briefly when it starts and when it finishes.
"""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock

from gradattr.errors import GradattrError
from gradattr.store.shard_folder import LOCKS, files_in
from gradattr.utils.files import try_lock

_FOLDER_LOCK = "gate"
_MAX_ATTEMPTS = 1000
_PART_LOCK = re.compile(r"[1-9][0-9]*-of-[1-9][0-9]*")


@contextmanager
def folder_lock(root: Path) -> Iterator[None]:
    """Hold the lock of a store folder, creating the folder if needed. Writing a shard does not need this lock."""
    for attempt in itertools.count(1):
        try:
            lock = _wait_for(root / LOCKS / _FOLDER_LOCK)
            break
        except OSError:  # once the work is done, each part that leaves removes the folder, even while we wait for it
            if attempt == _MAX_ATTEMPTS:
                raise
    try:
        yield
    finally:
        lock.release()


def lock_part(root: Path, part: tuple[int, int], out: Path) -> tuple[BaseFileLock, bool]:
    """Lock a part of the store `out`. Returns the lock, and whether other writers run. Needs the folder's lock."""
    running_parts = [path.name for path in files_in(root / LOCKS, _PART_LOCK) if _is_locked(path)]
    for name in running_parts:
        index, count = map(int, name.split("-of-"))
        # Part i of n has the rows r with r % n == i - 1, so this tests whether two parts share a row.
        if (index - part[0]) % math.gcd(count, part[1]) == 0:
            what = "it" if count == 1 else f"part {index}/{count} of it"
            raise GradattrError(
                f"{out} is in use: another process is collecting {what}, which has rows in common with this run. "
                "Wait for that process or stop it, or choose another --out."
            )
    return _wait_for(root / LOCKS / f"{part[0]}-of-{part[1]}"), bool(running_parts)


def remove_locks(root: Path) -> None:
    """Delete the lock files of a finished work folder. Needs the folder's lock."""
    for path in files_in(root / LOCKS, _PART_LOCK):
        path.unlink()
    (root / LOCKS / _FOLDER_LOCK).unlink(missing_ok=True)


def remove_if_empty(root: Path) -> None:
    """Delete an empty work folder. Release the locks first, because NFS keeps a deleted file while it is open."""
    with suppress(OSError):  # it is in use, or the user has put something there
        (root / LOCKS).rmdir()
        root.rmdir()


def _wait_for(path: Path) -> BaseFileLock:
    lock = try_lock(path, wait=True)
    assert lock is not None
    return lock


def _is_locked(path: Path) -> bool:
    lock = try_lock(path)
    if lock is not None:
        lock.release()
    return lock is None
