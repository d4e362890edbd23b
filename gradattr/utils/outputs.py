"""Writes commands' results without ever destroying the user's files.

The rule is that a command replaces or deletes a file only if gradattr wrote it, it is unchanged, and it is not one of
the command's inputs. `--overwrite` makes one exception, for the file that `--out` names. Writing the same bytes again
is always allowed. Use `output_file` for a single file, which can show that it is unchanged with a checksum inside it,
and `OutputFolder` for a folder, which lists its files' checksums in a manifest.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from gradattr.errors import GradattrError, OutputExists
from gradattr.utils.files import atomic_write, draft_folder, read_first_bytes, sync, sync_folder, wrap_os_errors

MANIFEST = ".gradattr-manifest"
# A file that is written with `checksum=True` has this text near its start, in a comment. The zeros are filled in.
CHECKSUM = "gradattr:0000000000000000"
_CHECKSUM = re.compile(rb"gradattr:([0-9a-f]{16})")
_HEAD_BYTES = 256
# Files up to this size are always hashed. A larger one counts as unchanged if its size and modification time are.
ALWAYS_HASHED_BYTES = 64_000_000

_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())


@contextmanager
def protect_inputs(paths: Iterable[str | Path]) -> Iterator[None]:
    """Mark these files and folders as inputs inside the block. Nested blocks add to the enclosing command's inputs."""
    token = _inputs.set((*_inputs.get(), *(Path(path).absolute() for path in paths if os.path.exists(path))))
    try:
        yield
    finally:
        _inputs.reset(token)


def is_input(path: Path, *, written_by_gradattr: bool = True) -> bool:
    """Return whether the path is an input or contains one. Files are compared by inode, so links do not matter.

    A path that gradattr did not write also counts as an input if it is inside an input folder.
    """
    inodes = _inodes(path, recursive=True)
    return bool(inodes) and any(inodes & _inodes(source, recursive=not written_by_gradattr) for source in _inputs.get())


def check_not_input(path: Path, *, written_by_gradattr: bool = True) -> None:
    if is_input(path, written_by_gradattr=written_by_gradattr):
        raise GradattrError(f"{path} {'holds' if path.is_dir() else 'is also'} an input. Choose another --out.")


def not_owned_error(path: Path) -> GradattrError:
    return GradattrError(
        f"{path} was edited or was not written by gradattr, so it is left alone, even with --overwrite. "
        "Move it away, or choose another --out."
    )


def check_output(path: Path, *, overwrite: bool = False) -> None:
    """Raise an error if the --out file exists and may not be replaced. Call this before doing any work."""
    with wrap_os_errors(path):
        if path.is_dir():
            raise GradattrError(f"{path} is a folder. --out must name a file.")
        unchanged = matches_checksum(path)
        check_not_input(path, written_by_gradattr=unchanged)
        if os.path.lexists(path) and not (unchanged or overwrite):
            raise OutputExists(
                f"{path} exists, and may hold your own work or edits. Choose another --out, or pass --overwrite."
            )


@contextmanager
def output_file(path: Path, *, overwrite: bool = False, checksum: bool = False) -> Iterator[BinaryIO]:
    """Write an --out file atomically. With `checksum`, its first 256 bytes must contain CHECKSUM."""
    with wrap_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            yield file
            if checksum:
                fill_checksum(file)
            check_output(path, overwrite=overwrite or _has_same_bytes(file, path))


def fill_checksum(file: BinaryIO) -> None:
    """Replace the `CHECKSUM` placeholder in a finished file by the checksum of the rest of the file."""
    file.flush()
    path = Path(file.name)
    match = _CHECKSUM.search(read_first_bytes(path, _HEAD_BYTES))
    assert match, "the file has no place for its checksum"
    file.seek(match.start(1))
    file.write(_hash_file(path, skip=match.span(1)).encode())


def matches_checksum(path: Path) -> bool:
    """Return whether the file contains a checksum of itself that is still correct."""
    match = _CHECKSUM.search(read_first_bytes(path, _HEAD_BYTES))
    return match is not None and match[1].decode() == _hash_file(path, skip=match.span(1))


class OutputFolder:
    """A folder in which a command writes several files. Names are relative to it, and may have subfolders.

    The manifest has a line for each file written. The line is added before the file is renamed, so a killed run
    leaves nothing that the next run would refuse. Folders of earlier releases have no manifest, so for a file that is
    not listed, `recognize(path)` decides whether gradattr wrote it.
    """

    def __init__(self, folder: Path, recognize: Callable[[Path], bool] = lambda path: False) -> None:
        self.folder = folder
        self._recognize_unlisted = recognize

    def check(self, *names: str) -> None:
        """Raise an error unless each of these files or subfolders is absent or may be replaced."""
        for name in names:
            check_not_input(self.folder / name)
            if changed := self.first_changed(name):
                raise not_owned_error(changed)

    def first_changed(self, name: str) -> Path | None:
        """Return the file, or the first file in the subfolder, that was edited or that gradattr did not write."""
        path = self.folder / name
        if not os.path.lexists(path):
            return None
        owner, paths = self, [path]
        if path.is_dir() and not path.is_symlink():
            paths = _files_in(path)
            if (path / MANIFEST).is_file():
                owner = OutputFolder(path)
            elif not paths:
                return path
        with wrap_os_errors(path):
            listed = owner.listed()
            return next((file for file in paths if not owner._is_unchanged(file, listed)), None)

    @contextmanager
    def write(self, name: str, *, overwrite: bool = False) -> Iterator[BinaryIO]:
        """Write a file atomically. With `overwrite`, an edited file is replaced too."""
        path = self.folder / name
        with wrap_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                yield file
                file.flush()
                check_not_input(path)
                if not (overwrite or _has_same_bytes(file, path)):
                    self.check(name)
                self._append([_manifest_entry(name, Path(file.name))])

    @contextmanager
    def write_folder(self, name: str) -> Iterator[Path]:
        """Yield an empty folder to fill, give it a manifest, and rename it to `name` once it is synced.

        That folder is always `draft_folder(path)`, so other ranks can write to it. The next attempt clears it.
        """
        self.check(name)
        path = self.folder / name
        draft = draft_folder(path)
        with wrap_os_errors(path):
            self.remove(name)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            yield draft
            files = _files_in(draft)
            OutputFolder(draft).add(*(file.relative_to(draft).as_posix() for file in files))
            for file in files:
                with open(file, "rb") as opened:
                    sync(opened)
            for folder in {draft, *(file.parent for file in files)}:
                sync_folder(folder)
            draft.rename(path)
            sync_folder(path.parent)

    def add(self, *names: str) -> None:
        """Add files that other code has just written to the manifest."""
        with wrap_os_errors(self.folder):
            self._append([_manifest_entry(name, self.folder / name) for name in names])

    def forget(self, name: str) -> None:
        """Remove from the manifest a file that is about to grow, such as a log, until `add` lists it again."""
        self._append([{"name": name}])

    def remove(self, name: str) -> bool:
        """Delete a file or subfolder, unless it is an input, edited or not gradattr's. Return whether it is gone."""
        path = self.folder / name
        if is_input(path) or self.first_changed(name):
            return False
        with wrap_os_errors(path):
            if path.is_dir():
                # It is renamed first, so that a crash never leaves half of it under its name.
                shutil.rmtree(draft_folder(path), ignore_errors=True)
                shutil.rmtree(path.rename(draft_folder(path)))
            else:
                path.unlink(missing_ok=True)
        return True

    def listed(self) -> dict[str, list[dict[str, Any]]]:
        """Read the manifest. Each name maps to the entries of every version of that file that was written."""
        versions: dict[str, list[dict[str, Any]]] = {}
        manifest = self.folder / MANIFEST
        if not manifest.is_file():
            return versions
        for line in manifest.read_bytes().splitlines():
            with suppress(ValueError, LookupError, AttributeError, TypeError, RecursionError):  # a truncated line
                entry = json.loads(line)
                if entry.keys() >= {"size", "mtime_ns", "xxh3"}:
                    versions.setdefault(entry["name"], []).append(entry)
                else:
                    del versions[entry["name"]]  # a line that `forget` wrote
        return versions

    def _is_unchanged(self, path: Path, listed: dict[str, list[dict[str, Any]]]) -> bool:
        if not path.is_file():
            return False
        versions = listed.get(path.relative_to(self.folder).as_posix())
        if not versions:
            return self._recognize_unlisted(path)
        status = path.stat()
        versions = [entry for entry in versions if entry["size"] == status.st_size]
        if status.st_size > ALWAYS_HASHED_BYTES and any(entry["mtime_ns"] == status.st_mtime_ns for entry in versions):
            return True
        return bool(versions) and _hash_file(path) in [entry["xxh3"] for entry in versions]

    def _append(self, entries: list[dict[str, Any]]) -> None:
        with open(self.folder / MANIFEST, "ab") as manifest:
            # Each line starts with its line break, so that it never continues one that was cut short.
            manifest.write("".join("\n" + json.dumps(entry) for entry in entries).encode())
            sync(manifest)


def _inodes(path: Path, *, recursive: bool) -> set[tuple[int, int]]:
    paths = [path]
    if recursive and os.path.isdir(path):
        paths += path.rglob("*")
    inodes = set()
    for entry in paths:
        with suppress(OSError):
            status = entry.stat()
            inodes.add((status.st_dev, status.st_ino))
    return inodes


def _manifest_entry(name: str, path: Path) -> dict[str, Any]:
    status = path.stat()
    return {"name": name, "size": status.st_size, "mtime_ns": status.st_mtime_ns, "xxh3": _hash_file(path)}


def _hash_file(path: Path, skip: tuple[int, int] = (0, 0)) -> str:
    """Hash a file, leaving out the bytes in the range `skip`."""
    with open(path, "rb") as file:
        digest = xxhash.xxh3_64(file.read(skip[0]))
        file.seek(skip[1])
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _has_same_bytes(file: BinaryIO, path: Path) -> bool:
    file.flush()
    return path.is_file() and filecmp.cmp(file.name, path, shallow=False)


def _files_in(folder: Path) -> list[Path]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path for path in paths if path != folder / MANIFEST)
