"""The two file formats that stores use: JSON documents with a version and a checksum, and safetensors files that
carry such a document as their metadata.

This module reads and writes safetensors itself, because the library can neither write a tensor in pieces nor read one
without memory-mapping the whole file.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from gradattr.errors import GradattrError
from gradattr.utils.files import UnchangedFile

VERSION = 1
MAX_DOCUMENT_BYTES = 64_000_000
MAX_NESTING = 32
# Rows are written this many bytes at a time. Linux then caches them in large pages, which read twice as fast.
_WRITE_BYTES = 1 << 22
_TYPES = {
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "BOOL": np.dtype(bool),
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class Damaged(GradattrError):
    """A file's content is not what was written. This is never raised for an I/O error."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}. Rerun the command that made it, which redoes only what is lost.")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return Damaged, (self.path, self.cause)


def unsupported_version_error(path: Path, what: str) -> GradattrError:
    return GradattrError(f"{path} uses {what}, which this version of gradattr cannot read. Upgrade gradattr.")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Raise `Damaged` for the exceptions that come from reading JSON with an unexpected structure."""
    try:
        yield
    except GradattrError:
        raise
    except (AttributeError, IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise Damaged(path, "its description cannot be read") from None


def digest(value: Any) -> str:
    """Hash any JSON value."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def array_digest(array: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(bytes_of(array))


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encode_document(kind: str, content: dict[str, Any]) -> str:
    """Wrap `content` in a JSON document that states its kind, version and checksum."""
    document = {"format": f"gradattr-{kind}", "version": VERSION, "checksum": digest(content), "content": content}
    text = json.dumps(document)
    # Half the limit, since a safetensors file escapes this text once more.
    if len(text) > MAX_DOCUMENT_BYTES // 2 or _is_too_deep(document):
        raise GradattrError(
            f"A store's description may take {MAX_DOCUMENT_BYTES // 2:,} bytes and nest {MAX_NESTING} deep, "
            "and this one is past that. Select fewer parameters or data files."
        )
    return text


def decode_document(text: str | bytes, path: Path, *kinds: str) -> tuple[str, dict[str, Any]]:
    """Check a document that was read from `path` and must be of one of `kinds`. Returns its kind and content."""
    with parsing(path):
        document = json.loads(text)
        kind = {f"gradattr-{kind}": kind for kind in kinds}[document["format"]]
        if document["version"] > VERSION:
            raise unsupported_version_error(path, f"format version {document['version']}")
        if _is_too_deep(document):
            raise Damaged(path, f"its description nests more than {MAX_NESTING} deep")
        if document["version"] != VERSION or digest(document["content"]) != document["checksum"]:
            raise Damaged(path, "its description fails its checksum")
        return kind, dict(document["content"])


def read_document(path: Path, kind: str) -> dict[str, Any]:
    if path.is_dir():
        raise Damaged(path, "it is a folder")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise Damaged(path, f"it is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    return decode_document(path.read_bytes(), path, kind)[1]


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, (dict, list, tuple))]
    return bool(level)


class TensorEntry(NamedTuple):
    """Describes one tensor of a file. `offset` counts from the start of the file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    checksum: str | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(
    file: BinaryIO, kind: str, content: dict[str, Any], tensors: Mapping[str, np.ndarray | Sequence[np.ndarray]]
) -> None:
    """Write a safetensors file whose metadata holds `content` and a checksum of each tensor.

    A tensor may be a list of rows. These are written without all being stacked in memory, and get no checksum here.
    """
    table: dict[str, Any] = {}
    checked_table = {}  # a copy of the table that goes inside the checksummed document
    pieces = {name: [tensor] if isinstance(tensor, np.ndarray) else tensor for name, tensor in tensors.items()}
    names = sorted(tensors, key=lambda name: -pieces[name][0].itemsize)  # widest type first, to keep all aligned
    offset = 0
    for name in names:
        tensor, first = tensors[name], pieces[name][0]
        shape = list(first.shape) if isinstance(tensor, np.ndarray) else [len(tensor), *first.shape]
        end = offset + math.prod(shape) * first.itemsize
        table[name] = {"dtype": _TYPE_NAMES[first.dtype], "shape": shape, "data_offsets": [offset, end]}
        checksum = array_digest(tensor) if isinstance(tensor, np.ndarray) else None
        checked_table[name] = table[name] | {"checksum": checksum}
        offset = end
    document = encode_document(kind, content | {"tensors": checked_table})
    head = json.dumps({"__metadata__": {"gradattr": document}, **table}).encode()
    head += b" " * (-len(head) % 8)
    file.write(len(head).to_bytes(8, "little") + head)
    for name in names:
        step = max(1, _WRITE_BYTES // max(1, pieces[name][0].nbytes))
        for start in range(0, len(pieces[name]), step):
            group = pieces[name][start : start + step]
            file.write(bytes_of(np.stack(group) if len(group) > 1 else group[0]))


class TensorFile:
    """A file from `write_tensors`, of one of `kinds`. Opening it reads and checks `kind`, `content` and `entries`."""

    def __init__(self, path: Path, *kinds: str) -> None:
        if path.is_dir():
            raise Damaged(path, "it is a folder")
        self.path, self.file = path, UnchangedFile(path)
        with self.file.open() as file:
            length = int.from_bytes(file.read(8), "little")
            if 8 + length > self.file.size:
                raise Damaged(path, "it is cut short, or is not a safetensors file")
            if length > MAX_DOCUMENT_BYTES:
                raise Damaged(path, f"its description is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
            head = file.read(length)
        with parsing(path):
            table = json.loads(head)
            self.kind, self.content = decode_document(table.pop("__metadata__")["gradattr"], path, *kinds)
            self.entries: dict[str, TensorEntry] = {}
            end = 8 + length
            for name, item in sorted(self.content.pop("tensors").items(), key=lambda pair: pair[1]["data_offsets"]):
                entry = TensorEntry(_TYPES[item["dtype"]], tuple(item["shape"]), end, item.pop("checksum"))
                end += entry.nbytes
                offsets = [entry.offset - 8 - length, end - 8 - length]
                if table.pop(name) != item or item["data_offsets"] != offsets or min(entry.shape, default=0) < 0:
                    raise Damaged(path, f"its entry for {name} was altered")
                self.entries[name] = entry
        if end != self.file.size:
            raise Damaged(path, f"it has {self.file.size:,} bytes, not {end:,}")

    def read(self, name: str) -> np.ndarray:
        """Read a whole tensor, and check it against its checksum."""
        entry = self.entries[name]
        with self.file.open() as file:
            array = read_array(file, entry.offset, entry.shape, entry.dtype)
        if array_digest(array) != entry.checksum:
            raise Damaged(self.path, f"{name} fails its checksum")
        return array

    def read_spans(self, names: Sequence[str], start: int, stop: int) -> list[np.ndarray]:
        """Read the same slice of several one-dimensional tensors, without checking it."""
        with self.file.open() as file:
            return [
                read_array(file, entry.offset + start * entry.dtype.itemsize, (stop - start,), entry.dtype)
                for entry in (self.entries[name] for name in names)
            ]


def read_array(file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = np.empty(shape, dtype)
    file.seek(offset)
    if file.readinto(bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
        raise Damaged(Path(file.name), "it is cut short")
    return array
