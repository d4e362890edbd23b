"""Some rows of a store: their numbers, hashes, facts and vectors, in one file that describes itself."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradattr.errors import GradattrError
from gradattr.store.codes import BITS, Coded, levels_of, packed_bytes, quantise
from gradattr.store.documents import Damaged, bytes_of
from gradattr.store.facts import FACT_TYPES, RowFacts, pack_texts
from gradattr.store.files import Unchanged, atomic
from gradattr.store.numbers import NUMBER_FORMATS, encode, row_norms, stored_width
from gradattr.store.tensors import TensorFile, read_array, write_tensors

BLOCK_BYTES = 32_000_000


class Vectors(NamedTuple):
    """Where a shard's values of one dimension lie: in the shard itself, or in the .npy file beside a record."""

    file: Unchanged
    offset: int
    dtype: np.dtype
    bits: int | None = None  # of each number, if they are packed codes

    def width(self, dim: int) -> int:
        return packed_bytes(dim, self.bits) if self.bits else dim

    def as_float32(self, stored: np.ndarray, dim: int) -> np.ndarray:
        return levels_of(stored, self.bits, dim) if self.bits else stored.astype(np.float32, copy=False)


class Shard:
    """A shard or a record whose columns have been checked. Vectors are checked row by row as they are read."""

    def __init__(self, tensors: TensorFile, vectors: Mapping[int, Vectors]) -> None:
        self.tensors, self.vectors = tensors, vectors
        self.checkpoint: int = tensors.content.get("checkpoint", 0)
        types = {"row": "<i8", "hash": "<u8", "preview_end": "<i8", **FACT_TYPES}
        for dim in vectors:
            types |= {f"scale.{dim}": "<f8", f"norm.{dim}": "<f8", f"checksum.{dim}": "<u8"}
            if vectors[dim].bits:
                types[f"rounding.{dim}"] = "<f8"
            elif f"rounding.{dim}" in tensors.entries:  # floats that were made from codes
                types |= {f"rounding.{dim}": "<f8", f"step.{dim}": "<f8"}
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
        with place.file.open() as file:
            offset = place.offset + start * place.width(dim) * place.dtype.itemsize
            values = read_array(file, offset, (stop - start, place.width(dim)), place.dtype)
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
    number_format = tensors.content["number_format"]
    dtype, vectors = NUMBER_FORMATS[number_format], {}
    for dim in tensors.content["dims"]:
        entry = tensors.entries[f"values.{dim}"]
        if entry.dtype != dtype or entry.shape != (*tensors.entries["row"].shape, stored_width(number_format, dim)):
            raise Damaged(tensors.path, f"its values.{dim} has the wrong shape or type")
        vectors[dim] = Vectors(tensors.file, entry.offset, dtype, BITS.get(number_format))
    return Shard(tensors, vectors)


class EncodedRows(NamedTuple):
    """Rows ready for a shard, sharing no memory with the caller's."""

    columns: dict[str, np.ndarray]
    values: dict[int, np.ndarray]
    previews: list[str]


def encode_rows(
    rows: np.ndarray, hashes: np.ndarray, vectors: Mapping[int, np.ndarray | Coded], facts: RowFacts, number_format: str
) -> EncodedRows:
    columns = {name: np.array(getattr(facts, name), dtype) for name, dtype in FACT_TYPES.items()}
    columns |= {"row": np.array(rows, "<i8"), "hash": np.array(hashes, "<u8")}
    stored = {}
    for dim, vector in vectors.items():
        if number_format in BITS or isinstance(vector, Coded):
            coded = vector if isinstance(vector, Coded) else quantise(vector, BITS[number_format])
            stored[dim], scales, norms, columns[f"rounding.{dim}"] = coded
        else:
            stored[dim], scales = encode(vector, number_format)
            norms = row_norms(stored[dim]) * scales
        columns[f"scale.{dim}"], columns[f"norm.{dim}"] = scales, norms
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
    with atomic(folder / f"shard-{tensors['row'][0]:010d}-{secrets.token_hex(4)}.safetensors") as file:
        write_tensors(file, "shard", content, tensors)


def row_checksums(values: np.ndarray) -> np.ndarray:
    data, size = bytes_of(values), values[:1].nbytes
    sums = (xxhash.xxh3_64_intdigest(data[at * size : (at + 1) * size]) for at in range(len(values)))
    return np.fromiter(sums, "<u8", len(values))


def spans(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that take about BLOCK_BYTES as float32, or one row where a row is larger."""
    step = max(1, BLOCK_BYTES // (4 * width))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
