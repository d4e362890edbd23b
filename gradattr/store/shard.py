"""Reads and writes shards. A shard is a safetensors file with the vectors and metadata of some of a store's rows.

Rows arrive in any order, so a shard lists its row numbers. `ShardRows` reads a set of shards in row order.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradattr.errors import GradattrError
from gradattr.store.number_formats import NUMBER_FORMATS, NumberFormat, RowBlock, Vectors
from gradattr.store.serialization import Damaged, TensorFile, read_array, write_tensors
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
    """What a store records about each row besides its vector, as columns of equal length.

    `Store.facts()` returns one.
    """

    loss: np.ndarray
    tokens: np.ndarray
    labelled: np.ndarray  # how many of the tokens carry a loss
    flags: np.ndarray  # bits of RowFlag
    source: np.ndarray  # index into the header's data["sources"]
    line: np.ndarray  # the row's line in that source
    origin: np.ndarray  # the index of the input record that the row came from
    preview: list[str]  # the start of the row's text


def slice_facts(facts: RowFacts, rows: slice) -> RowFacts:
    return RowFacts(**{name: column[rows] for name, column in vars(facts).items()})


def pack_texts(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the texts as concatenated UTF-8 bytes, and the offset at which each one ends."""
    encoded = [text[:MAX_PREVIEW_CHARACTERS].encode("utf-8", "backslashreplace") for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([len(text) for text in encoded], dtype="<i8")


def unpack_texts(data: np.ndarray, ends: np.ndarray, indices: np.ndarray) -> list[str]:
    """Decode the texts at these indices from the result of `pack_texts`."""
    starts = np.concatenate([[0], ends[:-1]])
    return [data[starts[index] : ends[index]].tobytes().decode("utf-8", "replace") for index in indices]


class VectorLocation(NamedTuple):
    """Where a shard's vectors of one dimension are: in the shard itself, or in the .npy file beside a record."""

    file: UnchangedFile
    offset: int
    number_format: NumberFormat


class Shard:
    """An open shard or record. Its columns are checked now, and its vectors row by row when they are read."""

    def __init__(
        self, tensors: TensorFile, vectors: Mapping[int, VectorLocation], extra_columns: Iterable[str] = ()
    ) -> None:
        self.tensors, self.vectors = tensors, vectors
        self.checkpoint: int = tensors.content.get("checkpoint", 0)
        types = {"row": "<i8", "hash": "<u8", "preview_end": "<i8", **FACT_TYPES}
        for dim, location in vectors.items():
            types[f"checksum.{dim}"] = "<u8"
            types |= {f"{name}.{dim}": "<f8" for name in (*location.number_format.columns, *extra_columns)}
        self.rows = tensors.read("row")
        if self.rows.ndim != 1 or not len(self.rows) or self.rows[0] < 0 or (np.diff(self.rows) <= 0).any():
            raise Damaged(tensors.path, "its row numbers do not ascend")
        for name, dtype in types.items():
            column = tensors.read(name)
            if column.shape != self.rows.shape or column.dtype != dtype:
                raise Damaged(tensors.path, f"its column {name} has the wrong shape or type")
        tensors.read("preview")

    def read(self, dim: int, ranges: Sequence[tuple[int, int]]) -> Iterator[RowBlock]:
        """Yield the rows at each of these ascending (start, stop) positions in this shard, checked but not decoded."""
        location, first = self.vectors[dim], ranges[0][0]
        number_format = location.number_format
        columns = self.tensors.read_spans([f"scale.{dim}", f"norm.{dim}", f"checksum.{dim}"], first, ranges[-1][1])
        with location.file.open() as file:
            for start, stop in ranges:
                offset = location.offset + start * number_format.row_bytes(dim)
                values = read_array(file, offset, (stop - start, number_format.width(dim)), number_format.dtype)
                scales, norms, checksums = (column[start - first : stop - first] for column in columns)
                if (is_wrong := row_checksums(values) != checksums).any():
                    path, row = location.file.path, self.rows[start + is_wrong.argmax()]
                    if path != self.tensors.path:
                        raise record_mismatch_error(path, self.tensors.path, f"row {row} has changed")
                    raise Damaged(path, f"row {row} fails its checksum")
                yield RowBlock(values, scales, norms)

    def verify(self) -> None:
        for dim in self.vectors:
            for _ in self.read(dim, list(spans(len(self.rows), dim))):
                pass


def record_mismatch_error(array: Path, record: Path, cause: str) -> GradattrError:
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
    """A batch of rows that is ready for `write_shard`."""

    columns: dict[str, np.ndarray]
    values: dict[int, np.ndarray]  # by dimension
    previews: list[str]


def encode_rows(
    rows: np.ndarray,
    all_hashes: np.ndarray,
    vectors: Mapping[int, Vectors],
    facts: RowFacts,
    number_format: NumberFormat,
) -> EncodedRows:
    """Encode a copy of the rows with these numbers. `all_hashes` has the hash of every row of the store."""
    columns = {name: np.array(getattr(facts, name), dtype) for name, dtype in FACT_TYPES.items()}
    columns |= {"row": np.array(rows, "<i8"), "hash": all_hashes[rows]}
    stored = {}
    for dim, vector in vectors.items():
        stored[dim], format_columns = number_format.encode(vector)
        columns |= {f"{name}.{dim}": column for name, column in format_columns.items()}
        columns[f"checksum.{dim}"] = row_checksums(stored[dim])
    return EncodedRows(columns, stored, list(facts.preview))


def write_shard(folder: Path, metadata: dict[str, Any], batches: Sequence[EncodedRows]) -> None:
    """Write the batches to a new shard in `folder`, sorted by row number."""
    columns = {name: np.concatenate([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    order = np.argsort(columns["row"])
    tensors: dict[str, Any] = {name: column[order] for name, column in columns.items()}
    previews = [text for batch in batches for text in batch.previews]
    tensors["preview"], tensors["preview_end"] = pack_texts([previews[index] for index in order])
    for dim in batches[0].values:
        rows = [row for batch in batches for row in batch.values[dim]]
        tensors[f"values.{dim}"] = [rows[index] for index in order]
    content = metadata | {"dims": list(batches[0].values)}
    # The name has a random part, so that a writer that deletes a damaged shard can never delete its replacement.
    with atomic_write(folder / f"shard-{tensors['row'][0]:010d}-{secrets.token_hex(4)}.safetensors") as file:
        write_tensors(file, "shard", content, tensors)


def row_checksums(values: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(values).reshape(len(values), values[:1].size)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8", len(values))  # type: ignore[arg-type]


def spans(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Split rows into (start, stop) ranges of about `BLOCK_BYTES` in float32, with at least one row in each."""
    step = max(1, BLOCK_BYTES // (4 * width))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


class ShardRows:
    """Reads shards in row order. Together they must hold all `count` rows, and a row may be in several."""

    def __init__(self, shards: Sequence[Shard], count: int) -> None:
        self.shards, self.count, self.checkpoint = shards, count, shards[0].checkpoint
        self._first_rows = np.array([shard.rows[0] for shard in shards])
        self._last_rows = np.array([shard.rows[-1] for shard in shards])

    @property
    def interleaving(self) -> float:
        """How many shards hold the rows around a typical row. It is n for a store that was collected in n parts."""
        return float((self._last_rows - self._first_rows + 1).sum() / self.count)

    def pieces(self, start: int, stop: int) -> list[tuple[Shard, int, int]]:
        """Return each shard that has some of these rows, with the positions in it where they start and stop."""
        overlapping = np.flatnonzero((self._first_rows < stop) & (self._last_rows >= start))
        shards = [self.shards[index] for index in overlapping.tolist()]
        ranges = [shard.rows.searchsorted((start, stop)).tolist() for shard in shards]
        return [(shard, first, last) for shard, (first, last) in zip(shards, ranges, strict=True) if first < last]

    def block(self, dim: int, start: int, stop: int) -> RowBlock:
        block = RowBlock(np.empty((stop - start, dim), np.float32), np.empty(stop - start), np.empty(stop - start))
        pieces = self.pieces(start, stop)
        for shard, first, last in pieces:
            [(values, scales, norms)] = shard.read(dim, [(first, last)])
            values = shard.vectors[dim].number_format.decode(values, dim)
            if len(pieces) == 1:  # no copy is needed
                return RowBlock(values, scales, norms)
            positions = shard.rows[first:last] - start
            block.values[positions], block.scales[positions], block.norms[positions] = values, scales, norms
        return block

    def column(self, name: str) -> np.ndarray:
        """Read one column, such as "loss", for every row."""
        result = np.empty(self.count, self.shards[0].tensors.entries[name].dtype)
        for shard in self.shards:
            result[shard.rows] = shard.tensors.read(name)
        return result

    def facts(self, rows: np.ndarray) -> RowFacts:
        columns = {name: np.empty(len(rows), dtype) for name, dtype in FACT_TYPES.items()}
        previews = np.empty(len(rows), object)
        for shard in self.shards:
            positions = np.minimum(shard.rows.searchsorted(rows), len(shard.rows) - 1)
            in_shard = shard.rows[positions] == rows
            if in_shard.any():
                read = shard.tensors.read
                for name, column in columns.items():
                    column[in_shard] = read(name)[positions[in_shard]]
                previews[in_shard] = np.array(
                    unpack_texts(read("preview"), read("preview_end"), positions[in_shard]), object
                )
        return RowFacts(**columns, preview=previews.tolist())
