"""Reads and writes a float32 NAME.npy file together with NAME.npy.record, which says what the array holds.

The record is a safetensors file with a checksum for every row. Exported stores and saved scores both have one.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError, OutputExists
from gradattr.store.header import Header
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.serialization import Damaged, TensorFile, bytes_of, parsing, read_array, write_tensors
from gradattr.store.shard import (
    FACT_TYPES,
    RowFacts,
    Shard,
    ShardRows,
    VectorLocation,
    pack_texts,
    row_checksums,
    spans,
)
from gradattr.store.shard_folder import Manifest, is_store_file, manifest_from_json
from gradattr.utils.files import (
    UnchangedFile,
    atomic_write,
    check_free_space,
    read_first_bytes,
    remove_temporary_files,
    sync,
    wrap_os_errors,
)
from gradattr.utils.outputs import (
    CHECKSUM,
    check_not_input,
    check_output,
    fill_checksum,
    matches_checksum,
    not_owned_error,
)

_NPY_HEADER_BYTES = 128
_NPY_HEADER_END = re.compile(rb", +\}( # \S+)? *\n")  # earlier releases put extra spaces before the brace


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def record_path(array: Path) -> Path:
    return array.with_name(array.name + ".record")


def work_folder(array: Path) -> Path:
    return array.with_name(array.name + ".work")


def shards_root(out: Path) -> Path:
    """Return the store folder into which a run with this --out writes its shards."""
    return work_folder(out) if is_npy(out) else out


def dimension_paths(array: Path, dims: tuple[int, ...]) -> dict[int, Path]:
    """Return the file of each dimension: NAME.npy for the first, and for example NAME.512.npy for the others."""
    return {dim: array if dim == dims[0] else array.with_suffix(f".{dim}{array.suffix}") for dim in dims}


def checkpoint_path(array: Path, checkpoint: int, count: int) -> Path:
    """Return the file of one of `count` checkpoints: NAME.npy for the last, and NAME.checkpoint-I.npy before it."""
    return array if checkpoint == count - 1 else array.with_suffix(f".checkpoint-{checkpoint}{array.suffix}")


def array_paths(array: Path, header: Header) -> dict[tuple[int, int], Path]:
    """Return every .npy file of a store by dimension and checkpoint, starting with `array` itself."""
    count = len(header.checkpoints)
    return {
        (dim, checkpoint): checkpoint_path(path, checkpoint, count)
        for dim, path in dimension_paths(array, header.projection.dims).items()
        for checkpoint in reversed(range(count))
    }


def output_paths(out: Path, dims: tuple[int, ...], count: int) -> list[Path]:
    """List every path that a collection at `count` checkpoints writes for this --out."""
    if not is_npy(out):
        return [out]
    arrays = []
    for path in dimension_paths(out, dims).values():
        arrays += [checkpoint_path(path, checkpoint, count) for checkpoint in range(count)]
    return [*arrays, *map(record_path, arrays), work_folder(out)]


def prepare_array(path: Path, shape: tuple[int, ...], overwrite: bool, manifest: Manifest | None = None) -> None:
    """Check that a .npy file may be written and that the disk has room, and create its folder.

    `manifest` describes the store that will be written, and is None for scores. Without `overwrite`, a store only
    replaces an unedited export of itself, and scores only replace unedited scores.
    """
    check_output(path, overwrite=True)  # refuses an input or a folder
    check_record_replaceable(path)
    if os.path.lexists(path) and not overwrite:
        is_replaceable = False
        with suppress(Damaged, FileNotFoundError):
            record = ArrayRecord(path)
            is_same_kind = record.describes(manifest) if manifest else record.tensors.kind == "scores"
            is_replaceable = is_same_kind and is_unchanged_array(path)
        if not is_replaceable:
            raise OutputExists(
                f"{path} was edited, or holds something else. Choose another --out, or pass --overwrite to replace it."
            )
    with wrap_os_errors(path):
        remove_temporary_files(path.parent)
        check_free_space(path, 4 * math.prod(shape), "Free some, or choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)


def check_record_replaceable(array: Path) -> None:
    path = record_path(array)
    check_not_input(path)
    if os.path.lexists(path) and not is_store_file(path):
        raise not_owned_error(path)


def row_tensors(facts: RowFacts, hashes: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns in which a record describes its rows."""
    columns = {name: np.asarray(getattr(facts, name), dtype) for name, dtype in FACT_TYPES.items()}
    columns["row"] = np.arange(len(hashes), dtype="<i8")
    columns["hash"] = hashes
    columns["preview"], columns["preview_end"] = pack_texts(facts.preview)
    return columns


def write_array(
    path: Path,
    shape: tuple[int, ...],
    blocks: Iterable[np.ndarray],
    kind: str,
    content: dict[str, Any],
    tensors: Callable[[], Mapping[str, np.ndarray]],
    scratch: Path | None = None,
) -> None:
    """Stream blocks of rows into a .npy file, and then write its record, of the kind "record" or "scores".

    `content` is the record's JSON. `tensors` returns its tensors, and is called after the last block.
    `scratch` is the work folder of `collect`. It takes the temporary files, and shows a rerun that it was interrupted.
    """
    with atomic_write(path, scratch) as file:
        file.write(_npy_header(shape, f" # {CHECKSUM}" if kind == "scores" else ""))
        checksums = []
        for block in blocks:
            file.write(bytes_of(block))
            checksums.append(row_checksums(block))
        if kind == "scores":
            fill_checksum(file)
        sync(file)
        # The record is renamed into place first, so that a crash never leaves an array without a record.
        with atomic_write(record_path(path), scratch) as record:
            record_tensors = {**tensors(), f"checksum.{_row_width(shape)}": np.concatenate(checksums)}
            write_tensors(record, kind, content | {"shape": list(shape)}, record_tensors)
            if scratch is None and not matches_checksum(path):
                # After a crash, the old array would not match the new record, and would look like the user's edit.
                sync(record)
                path.unlink(missing_ok=True)


def is_unchanged_array(array: Path) -> bool:
    """Return whether gradattr wrote this .npy file, and it is unchanged or only truncated."""
    try:
        if matches_checksum(array):  # scores also carry a checksum in the array's header
            return True
        record = ArrayRecord(array)
        return not record.was_edited(record.intact())
    except (GradattrError, OSError):
        return False


class ArrayRecord:
    """The record of a .npy file. `tensors.kind` is "record" for a store's vectors, and "scores" for scores."""

    def __init__(self, array: Path) -> None:
        self.array = array
        self.tensors = TensorFile(record_path(array), "record", "scores")
        with parsing(self.tensors.path):
            self.shape = tuple(map(int, self.tensors.content["shape"]))
            self.width = _row_width(self.shape)
            if self.width < 1 or self.tensors.entries[f"checksum.{self.width}"].shape != self.shape[:1]:
                raise Damaged(self.tensors.path, "its checksums do not match its shape")
        self._row_bytes = 4 * self.width

    def manifest(self) -> Manifest:
        return manifest_from_json(self.tensors.content, self.tensors.path)

    def describes(self, manifest: Manifest) -> bool:
        """Return whether this is the record of a store with the same settings and rows."""
        content = self.tensors.content
        return content.get("key") == manifest.key and content.get("rows_digest") == manifest.rows_digest

    def shard_rows(self) -> ShardRows:
        """Open the record as a single shard whose vectors are in the .npy file."""
        manifest = self.manifest()
        location = VectorLocation(UnchangedFile(self.array), _NPY_HEADER_BYTES, NUMBER_FORMATS["float32"])
        with parsing(self.tensors.path):
            extra_columns = NUMBER_FORMATS[manifest.header.number_format].record_columns
            shard = Shard(self.tensors, {self.width: location}, extra_columns)
            if not len(shard.rows) == shard.rows[-1] + 1 == manifest.rows == self.shape[0]:
                raise Damaged(self.tensors.path, "it does not cover its rows")
            if shard.checkpoint not in manifest.checkpoints:
                raise Damaged(self.tensors.path, "its checkpoint is not in its header")
        return ShardRows([shard], manifest.rows)

    def has_recorded_layout(self) -> bool:
        """Return whether the array has the shape, type and file size that the record says."""
        return self._header_matches() and self._data_bytes() == self.shape[0] * self._row_bytes

    def intact(self) -> np.ndarray:
        """Return a mask of the rows that are still in the array and match their checksums."""
        checksums = self.tensors.read(f"checksum.{self.width}")
        mask = np.zeros(len(checksums), bool)
        if not self.array.is_file():
            return mask
        rows_present = min(len(checksums), self._data_bytes() // self._row_bytes)
        with open(self.array, "rb") as file:
            for start, stop in spans(rows_present, self.width):
                offset = _NPY_HEADER_BYTES + start * self._row_bytes
                rows = read_array(file, offset, (stop - start, self.width), np.dtype("<f4"))
                mask[start:stop] = row_checksums(rows) == checksums[start:stop]
        return mask

    def was_edited(self, intact: np.ndarray) -> bool:
        """Return whether the array holds bytes that gradattr did not write. Truncation and deletion are not edits."""
        if not self.array.is_file():
            return self.array.exists()
        if self._data_bytes() > self.shape[0] * self._row_bytes or not self._header_matches():
            return True
        return not intact[: self._data_bytes() // self._row_bytes].all()

    def _data_bytes(self) -> int:
        return max(0, self.array.stat().st_size - _NPY_HEADER_BYTES)

    def _header_matches(self) -> bool:
        expected, actual = _npy_header(self.shape), read_first_bytes(self.array, _NPY_HEADER_BYTES)
        if expected.startswith(actual):
            return True
        end = expected.index(b", }")
        return actual[:end] == expected[:end] and bool(_NPY_HEADER_END.fullmatch(actual[end:]))


def _row_width(shape: tuple[int, ...]) -> int:
    return shape[1] if len(shape) > 1 else 1


def _npy_header(shape: tuple[int, ...], comment: str = "") -> bytes:
    """Build the 128-byte .npy header by hand, so that its bytes do not depend on numpy's version."""
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {tuple(map(int, shape))}, }}{comment}"
    return b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(117).encode() + b"\n"
