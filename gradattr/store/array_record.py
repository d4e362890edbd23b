"""A float32 .npy file and the record beside it, which is a shard whose vectors lie in that file, with attachments."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.formats import NUMBER_FORMATS
from gradattr.store.header import Header
from gradattr.store.serialization import (
    Damaged,
    TensorFile,
    array_digest,
    bytes_of,
    digest,
    parsing,
    read_array,
    write_tensors,
)
from gradattr.store.shard import VectorLocation, row_checksums, spans
from gradattr.utils.files import UnchangedFile, atomic_write, read_first_bytes, sync
from gradattr.utils.outputs import CHECKSUM, fill_checksum, matches_checksum

FLOAT32 = np.dtype("<f4")
ATTACHMENT_PREFIX = "attachment."
_HEADER_END = re.compile(rb", +\}( # \S+)? *\n")  # earlier releases put extra spaces before the brace


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def record_path(array: Path) -> Path:
    return array.with_name(array.name + ".record")


def work_folder(array: Path) -> Path:
    return array.with_name(array.name + ".work")


def shards_root(out: Path) -> Path:
    """The folder in which the shards of a run with this --out are written."""
    return work_folder(out) if is_npy(out) else out


def dimension_paths(array: Path, dims: tuple[int, ...]) -> dict[int, Path]:
    return {dim: array.with_suffix(f".{dim}{array.suffix}") if dim != dims[0] else array for dim in dims}


def checkpoint_path(array: Path, checkpoint: int, count: int) -> Path:
    """The last checkpoint of a series has the name itself."""
    return array if checkpoint == count - 1 else array.with_suffix(f".checkpoint-{checkpoint}{array.suffix}")


def array_paths(array: Path, header: Header) -> dict[tuple[int, int], Path]:
    """Every file of a result by dimension and checkpoint, starting with `array` itself."""
    count = len(header.checkpoints)
    return {
        (dim, checkpoint): checkpoint_path(path, checkpoint, count)
        for dim, path in dimension_paths(array, header.projection.dims).items()
        for checkpoint in reversed(range(count))
    }


def names_used(out: Path, dims: tuple[int, ...], count: int) -> list[Path]:
    """All that collecting writes under this --out, at `count` checkpoints."""
    if not is_npy(out):
        return [out]
    arrays = [checkpoint_path(path, at, count) for path in dimension_paths(out, dims).values() for at in range(count)]
    return [*arrays, *map(record_path, arrays), work_folder(out)]


def write_array(
    path: Path,
    shape: tuple[int, ...],
    blocks: Iterable[np.ndarray],
    kind: str,
    content: dict[str, Any],
    tensors: Callable[[], Mapping[str, np.ndarray]],
    scratch: Path | None = None,
) -> None:
    """Stream rows into `path`, then write its record. `tensors` is asked for once the rows are written."""
    with atomic_write(path, scratch) as file:
        file.write(_preamble(shape, f" # {CHECKSUM}" if kind == "scores" else ""))
        sums = []
        for block in blocks:
            file.write(bytes_of(block))
            sums.append(row_checksums(block))
        if kind == "scores":
            fill_checksum(file)
        sync(file)
        # The record takes its name first. After a crash in between, the path is then still known to be ours.
        with atomic_write(record_path(path), scratch) as record:
            checksums = {_checksum_name(shape): np.concatenate(sums)}
            write_tensors(record, kind, content | {"shape": list(shape)}, {**tensors(), **checksums})
            if scratch is None and not matches_checksum(path):
                # Beside the new record, nothing would show that this array may go. For collect, its work folder does.
                sync(record)
                path.unlink(missing_ok=True)


def is_unchanged_array(array: Path) -> bool:
    """Whether gradattr wrote this .npy file, and it is as it was written or only cut short."""
    with suppress(GradattrError, OSError):
        # Scores are checked by themselves, since a kill between two renames leaves them beside a later record.
        return matches_checksum(array) or not (record := Record(array)).was_edited(record.intact())
    return False


class Record:
    """The record of an array of vectors (kind "record") or of scores (kind "scores")."""

    def __init__(self, array: Path) -> None:
        self.array = array
        self.tensors = TensorFile(record_path(array), "record", "scores")
        with parsing(self.tensors.path):
            self.shape = tuple(map(int, self.tensors.content["shape"]))
            self.width = self.shape[1] if len(self.shape) > 1 else 1
            if self.width < 1 or self.tensors.entries[_checksum_name(self.shape)].shape != self.shape[:1]:
                raise Damaged(self.tensors.path, "its checksums do not fit its shape")

    def vectors(self) -> VectorLocation:
        return VectorLocation(UnchangedFile(self.array), len(_preamble(self.shape)), NUMBER_FORMATS["float32"])

    def has_recorded_layout(self) -> bool:
        """Whether the file has the shape, type and length on record."""
        place = self.vectors()
        return self._starts_right() and place.file.size == place.offset + 4 * self.shape[0] * self.width

    def intact(self) -> np.ndarray:
        """For each row, whether the file holds it as it was written."""
        sums = self.tensors.read(_checksum_name(self.shape))
        result = np.zeros(len(sums), bool)
        if self.array.is_file():
            place = self.vectors()
            present = min(len(sums), max(0, place.file.size - place.offset) // (4 * self.width))
            with place.file.open() as file:
                for start, stop in spans(present, self.width):
                    rows = read_array(file, place.offset + 4 * start * self.width, (stop - start, self.width), FLOAT32)
                    result[start:stop] = row_checksums(rows) == sums[start:stop]
        return result

    def was_edited(self, intact: np.ndarray) -> bool:
        """Whether the file holds anything that was not written, as opposed to being whole, cut short or missing."""
        if not self.array.is_file():
            return self.array.exists()
        place = self.vectors()
        data_bytes = max(0, place.file.size - place.offset)
        is_longer = data_bytes > 4 * self.shape[0] * self.width
        return is_longer or not self._starts_right() or not intact[: data_bytes // (4 * self.width)].all()

    def _starts_right(self) -> bool:
        expected = _preamble(self.shape)
        head, end = read_first_bytes(self.array, len(expected)), expected.index(b", }")
        return expected.startswith(head) or (head[:end] == expected[:end] and bool(_HEADER_END.fullmatch(head[end:])))


def _checksum_name(shape: tuple[int, ...]) -> str:
    return f"checksum.{shape[1] if len(shape) > 1 else 1}"


def _preamble(shape: tuple[int, ...], comment: str = "") -> bytes:
    """The .npy header, spelled out here so that its bytes never depend on numpy's version."""
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {tuple(map(int, shape))}, }}{comment}"
    return b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(117).encode() + b"\n"


def read_attachments(path: Path, expected_digest: str | None) -> dict[str, np.ndarray]:
    if expected_digest is None:
        return {}
    if not path.exists():
        raise Damaged(path, "it is missing")
    attachments = attachments_in(path)
    if attachments_digest(attachments) != expected_digest:
        raise Damaged(path, "its attachments are not this store's")
    return attachments


def attachments_in(path: Path) -> dict[str, np.ndarray]:
    tensors = TensorFile(path, "attachments", "record")
    names = [name for name in tensors.entries if name.startswith(ATTACHMENT_PREFIX)]
    return {name.removeprefix(ATTACHMENT_PREFIX): tensors.read(name) for name in names}


def attachments_fit(path: Path, expected_digest: str | None) -> bool:
    try:
        read_attachments(path, expected_digest)
    except Damaged:
        return False
    return True


def attachments_digest(attachments: dict[str, np.ndarray]) -> str | None:
    listed = {name: [array.dtype.str, array.shape, array_digest(array)] for name, array in attachments.items()}
    return digest(listed) if listed else None
