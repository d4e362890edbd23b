"""Some rows of a store: their numbers, hashes, facts and vectors, in one file that describes itself."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradattr.errors import GradattrError
from gradattr.store.formats import NUMBER_FORMATS, NumberFormat, RowBlock, Vectors
from gradattr.store.serialization import Damaged, TensorFile, bytes_of, read_array, write_tensors
from gradattr.utils.files import UnchangedFile, atomic_write

BLOCK_BYTES = 32_000_000
MAX_PREVIEW_CHARACTERS = 4096
FACT_TYPES = {
    "loss": "<f4",
    "tokens": "<i4",
    "labelled": "<i4",
    "flags": "<u4",
    "source": "<i4",
    "line": "<i8",
    "origin": "<i8",
}


@dataclass(frozen=True)
class RowFacts:
    """What is known about each row beside its vector, as columns of equal length."""

    loss: np.ndarray
    tokens: np.ndarray
    labelled: np.ndarray  # how many of the tokens carry a loss
    flags: np.ndarray  # bits of RowFlag
    source: np.ndarray  # index into the header's data["sources"]
    line: np.ndarray  # where in that source the row stands
    origin: np.ndarray  # the input record that the row came from
    preview: list[str]


def pack_texts(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """UTF-8 bytes end to end, and where each text ends."""
    encoded = [text[:MAX_PREVIEW_CHARACTERS].encode("utf-8", "backslashreplace") for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([len(text) for text in encoded], dtype="<i8")


def unpack_texts(data: np.ndarray, ends: np.ndarray, wanted: np.ndarray) -> list[str]:
    starts = np.concatenate([[0], ends[:-1]])
    return [data[starts[at] : ends[at]].tobytes().decode("utf-8", "replace") for at in wanted]


class VectorLocation(NamedTuple):
    """Where a shard's values of one dimension lie: in the shard itself, or in the .npy file beside a record."""

    file: UnchangedFile
    offset: int
    number_format: NumberFormat


class Shard:
    """A shard or a record whose columns have been checked. Vectors are checked row by row as they are read."""

    def __init__(
        self, tensors: TensorFile, vectors: Mapping[int, VectorLocation], more_columns: Iterable[str] = ()
    ) -> None:
        self.tensors, self.vectors = tensors, vectors
        self.checkpoint: int = tensors.content.get("checkpoint", 0)
        types = {"row": "<i8", "hash": "<u8", "preview_end": "<i8", **FACT_TYPES}
        for dim, place in vectors.items():
            types[f"checksum.{dim}"] = "<u8"
            types |= {f"{name}.{dim}": "<f8" for name in (*place.number_format.columns, *more_columns)}
        self.rows = tensors.read("row")
        if self.rows.ndim != 1 or not len(self.rows) or self.rows[0] < 0 or (np.diff(self.rows) <= 0).any():
            raise Damaged(tensors.path, "its row numbers do not ascend")
        for name, dtype in types.items():
            column = tensors.read(name)
            if column.shape != self.rows.shape or column.dtype != dtype:
                raise Damaged(tensors.path, f"its column {name} has the wrong shape or type")
        tensors.read("preview")

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The positions in this shard of the store's rows from `start` up to `stop`."""
        first, last = self.rows.searchsorted((start, stop))
        return int(first), int(last)

    def read(self, dim: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Stored values, scales and norms at these positions."""
        place = self.vectors[dim]
        number_format = place.number_format
        with place.file.open() as file:
            offset = place.offset + start * number_format.row_bytes(dim)
            values = read_array(file, offset, (stop - start, number_format.width(dim)), number_format.dtype)
        scales, norms, sums = self.tensors.read_spans([f"scale.{dim}", f"norm.{dim}", f"checksum.{dim}"], start, stop)
        wrong = np.flatnonzero(row_checksums(values) != sums)
        if len(wrong):
            path, row = place.file.path, self.rows[start + wrong[0]]
            if path != self.tensors.path:
                raise misfit(path, self.tensors.path, f"row {row} has changed")
            raise Damaged(path, f"row {row} fails its checksum")
        return values, scales, norms

    def verify(self) -> None:
        for dim in self.vectors:
            for start, stop in spans(len(self.rows), dim):
                self.read(dim, start, stop)


def misfit(array: Path, record: Path, cause: str) -> GradattrError:
    return GradattrError(
        f"{array} no longer fits its record: {cause}. Rerun the command that made it, which redoes only what is "
        f"lost. If you changed the file on purpose, delete {record} to use it as a bare array."
    )


def open_shard(tensors: TensorFile) -> Shard:
    number_format, vectors = NUMBER_FORMATS[tensors.content["number_format"]], {}
    for dim in tensors.content["dims"]:
        entry = tensors.entries[f"values.{dim}"]
        shape = (*tensors.entries["row"].shape, number_format.width(dim))
        if entry.dtype != number_format.dtype or entry.shape != shape:
            raise Damaged(tensors.path, f"its values.{dim} has the wrong shape or type")
        vectors[dim] = VectorLocation(tensors.file, entry.offset, number_format)
    return Shard(tensors, vectors)


class EncodedRows(NamedTuple):
    """Rows ready for a shard, sharing no memory with the caller's."""

    columns: dict[str, np.ndarray]
    values: dict[int, np.ndarray]
    previews: list[str]


def encode_rows(
    rows: np.ndarray, hashes: np.ndarray, vectors: Mapping[int, Vectors], facts: RowFacts, number_format: NumberFormat
) -> EncodedRows:
    columns = {name: np.array(getattr(facts, name), dtype) for name, dtype in FACT_TYPES.items()}
    columns |= {"row": np.array(rows, "<i8"), "hash": np.array(hashes, "<u8")}
    stored = {}
    for dim, vector in vectors.items():
        stored[dim], own = number_format.encode(vector)
        columns |= {f"{name}.{dim}": column for name, column in own.items()}
        columns[f"checksum.{dim}"] = row_checksums(stored[dim])
    return EncodedRows(columns, stored, list(facts.preview))


def write_shard(folder: Path, label: dict[str, Any], batches: Sequence[EncodedRows]) -> None:
    columns = {name: np.concatenate([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    order = np.argsort(columns["row"])
    tensors: dict[str, Any] = {name: column[order] for name, column in columns.items()}
    previews = [text for batch in batches for text in batch.previews]
    tensors["preview"], tensors["preview_end"] = pack_texts([previews[at] for at in order])
    for dim in batches[0].values:
        rows = [row for batch in batches for row in batch.values[dim]]
        tensors[f"values.{dim}"] = [rows[at] for at in order]
    content = label | {"dims": list(batches[0].values)}
    # The random part means that removing a damaged shard can never hit its replacement.
    with atomic_write(folder / f"shard-{tensors['row'][0]:010d}-{secrets.token_hex(4)}.safetensors") as file:
        write_tensors(file, "shard", content, tensors)


def row_checksums(values: np.ndarray) -> np.ndarray:
    data, size = bytes_of(values), values[:1].nbytes
    sums = (xxhash.xxh3_64_intdigest(data[at * size : (at + 1) * size]) for at in range(len(values)))
    return np.fromiter(sums, "<u8", len(values))


def spans(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that take about BLOCK_BYTES as float32, or one row where a row is larger."""
    step = max(1, BLOCK_BYTES // (4 * width))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


class ShardRows:
    """Shards, in whatever order they were written, read as one run of rows.

    They must cover all `count` rows. Where two hold a row, the later one is read.
    """

    def __init__(self, shards: Sequence[Shard], count: int) -> None:
        self.shards, self.count, self.checkpoint = shards, count, shards[0].checkpoint
        self._first = np.array([shard.rows[0] for shard in shards])
        self._last = np.array([shard.rows[-1] for shard in shards])

    def block(self, dim: int, start: int, stop: int) -> RowBlock:
        block = RowBlock(np.empty((stop - start, dim), np.float32), np.empty(stop - start), np.empty(stop - start))
        near = np.flatnonzero((self._first < stop) & (self._last >= start))
        for shard in (self.shards[at] for at in near.tolist()):
            first, last = shard.span(start, stop)
            if first == last:
                continue
            values, scales, norms = shard.read(dim, first, last)
            values = shard.vectors[dim].number_format.decode(values, dim)
            if len(near) == 1:
                return RowBlock(values, scales, norms)
            places = shard.rows[first:last] - start
            block.values[places], block.scales[places], block.norms[places] = values, scales, norms
        return block

    def column(self, name: str) -> np.ndarray:
        result = np.empty(self.count, self.shards[0].tensors.entries[name].dtype)
        for shard in self.shards:
            result[shard.rows] = shard.tensors.read(name)
        return result

    def facts(self, rows: np.ndarray) -> RowFacts:
        columns = {name: np.empty(len(rows), dtype) for name, dtype in FACT_TYPES.items()}
        previews = np.empty(len(rows), object)
        for shard in self.shards:
            positions = np.minimum(shard.rows.searchsorted(rows), len(shard.rows) - 1)
            held = shard.rows[positions] == rows
            if held.any():
                read = shard.tensors.read
                for name, column in columns.items():
                    column[held] = read(name)[positions[held]]
                previews[held] = np.array(unpack_texts(read("preview"), read("preview_end"), positions[held]), object)
        return RowFacts(**columns, preview=previews.tolist())
