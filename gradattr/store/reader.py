"""Opens a finished store and reads it in row order.

`Store` and `open_store` are public. The functions after them give gradattr's other packages lower-level access.
"""

import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradattr.config.command import flags_as_keywords
from gradattr.errors import GradattrError
from gradattr.store.array_record import (
    ArrayRecord,
    checkpoint_path,
    dimension_paths,
    is_npy,
    record_path,
    shards_root,
    work_folder,
)
from gradattr.store.attachments import read_attachments
from gradattr.store.bare_arrays import BareRows, open_bare_array
from gradattr.store.frames import rows_frame, store_html
from gradattr.store.header import Header
from gradattr.store.number_formats import NUMBER_FORMATS, LowBit, RowBlock
from gradattr.store.paths import PathKind, as_path, features_path, has_replacement, kind_of
from gradattr.store.serialization import array_digest
from gradattr.store.shard import RowFacts, ShardRows, record_mismatch_error, spans
from gradattr.store.shard_folder import Manifest, ShardFolder, current_shard_folder, read_header_file, shard_paths
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count, note

if TYPE_CHECKING:
    import pandas

RESUME_ADVICE = "Rerun the collect command that started it, which keeps the rows that are already stored."


class CheckpointRows(NamedTuple):
    """The rows of one checkpoint, and the file that holds its attachments."""

    rows: ShardRows | BareRows
    attachments_path: Path | None = None


class Store:
    """One vector for each row of the data, in the data's order. `gradattr.collect` and `open_store` return one.

    Vectors stay on disk until you read them. Rows stored in 8, 4 or 1 bits are read as floats, scaled so that their
    inner products are unbiased. A store with several checkpoints reads as its last one.

    Attributes:
        path: Where the store is.
        dims: The projection dimensions that it holds.
        header: How the vectors were made, or None for a bare array.

    Example:
        store = gradattr.open_store("train.npy")
        vectors = np.asarray(store)  # float32 [len(store), store.dims[0]]
    """

    def __init__(
        self, path: Path, checkpoints: Sequence[CheckpointRows], manifest: Manifest | None = None, series: bool = False
    ):
        # `series` says that the store stands for all checkpoints in the manifest. A folder passes them all. A .npy
        # file passes only the last, and `checkpoint` finds the earlier ones in the files beside it.
        self.path, self._checkpoints, self._manifest = path, checkpoints, manifest
        self._rows, self._attachments_path = checkpoints[-1]
        self.header: Header | None = manifest.header if manifest else None
        if isinstance(self._rows, BareRows):
            self.dims: tuple[int, ...] = (self._rows.dim,)
        else:
            self.dims = tuple(self._rows.shards[0].vectors)
            if self.header and not series:
                self.header = replace(self.header, checkpoints=(self.header.checkpoints[self._rows.checkpoint],))

    def __len__(self) -> int:
        return self._rows.count

    def __repr__(self) -> str:
        shape = f"{format_count(len(self), 'row')} x {', '.join(map(str, self.dims))}"
        series = f", at {checkpoint_count(self)} checkpoints" if checkpoint_count(self) > 1 else ""
        return f"<Store {str(self.path)!r}: {shape}{series}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A store is read from disk, so it cannot become an array without a copy.")
        array = np.empty((len(self), self.dims[0]), dtype or np.float32)
        for start, stop in spans(*array.shape):
            array[start:stop] = read_block(self, self.dims[0], start, stop).plain()
        return array

    @flags_as_keywords
    def blocks(self, dim: int | None = None) -> Iterator[np.ndarray]:
        """Read the vectors in order, about 32 MB at a time, and check them against their checksums.

        Args:
            dim: The projection dimension to read. The default is the first of `dims`.

        Returns:
            An iterator over float32 arrays of shape [rows, dim].

        Example:
            total = sum(block.sum(axis=0) for block in store.blocks())
        """
        dim = dim or self.dims[0]
        store = with_dimension(self, dim)
        return (read_block(store, dim, start, stop).plain() for start, stop in spans(len(self), dim))

    def facts(self, rows: Sequence[int] | np.ndarray | None = None) -> RowFacts:
        """Read what was recorded about the rows besides their vectors.

        Args:
            rows: Row numbers, counted from 0. The default is every row.

        Returns:
            The columns `loss`, `tokens`, `labelled`, `flags`, `source`, `line`, `origin` and `preview`.

        Example:
            hardest_row = store.facts().loss.argmax()
        """
        if isinstance(self._rows, BareRows):
            raise GradattrError(f"{self.path} is a bare array, so nothing is known about its rows.")
        rows = np.arange(len(self)) if rows is None else np.asarray(rows).reshape(-1)
        if len(rows) and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(self)):
            raise GradattrError(f"The rows of {self.path} are numbered 0 to {len(self) - 1}.")
        return self._rows.facts(rows)

    @flags_as_keywords
    def to_pandas(self, data: Any = None) -> "pandas.DataFrame":
        """Describe every row in a DataFrame.

        Args:
            data: The data that the store was collected from, if it has moved or was passed as Python objects.

        Returns:
            A frame, indexed by row number, with each row's text, loss, token counts and original columns.

        Example:
            store.to_pandas().nlargest(10, "loss")
        """
        return rows_frame(self._row_set(), np.arange(len(self)), {}, data)

    @property
    def attachments(self) -> dict[str, np.ndarray]:
        """The named arrays that the store's transform needs for later targets. Each use reads them from disk."""
        if not (self._attachments_path and self._manifest and isinstance(self._rows, ShardRows)):
            return {}
        expected_digest = self._manifest.attachments_digest_for(self._rows.shards[0].tensors)
        return read_attachments(self._attachments_path, expected_digest)

    def checkpoint(self, index: int) -> "Store":
        """Select one of the store's checkpoints.

        Args:
            index: An index into `header.checkpoints`. Negative numbers count from the end.

        Returns:
            A store with only that checkpoint's vectors.

        Example:
            earliest = np.asarray(store.checkpoint(0))
        """
        count = checkpoint_count(self)
        if not -count <= operator.index(index) < count:
            raise GradattrError(f"The checkpoints of {self.path} are numbered 0 to {count - 1}.")
        index %= count
        if index >= count - len(self._checkpoints):
            return Store(self.path, [self._checkpoints[index - count]], self._manifest)
        path = checkpoint_path(self.path, index, count)
        if not path.is_file():
            raise GradattrError(f"{path}, a checkpoint of {self.path}, is missing. Put it back, or rerun collect.")
        sibling = open_store(path)
        rows = shard_rows_of(sibling)
        if sibling._manifest != self._manifest or sibling.dims != self.dims or not rows or rows.checkpoint != index:
            raise GradattrError(f"{path} was not collected together with {self.path}. Collect both again.")
        return sibling

    def _repr_html_(self) -> str:
        return store_html(self._row_set(), self.dims, self.header)

    def _row_set(self) -> RowSet:
        if self.header is None:
            return RowSet(str(self.path), len(self))
        return RowSet(str(self.path), len(self), self.header.data, self.facts)


@flags_as_keywords
def open_store(path: str | os.PathLike[str] | Store) -> Store:
    """Open a finished store without loading its vectors.

    Args:
        path: A store's folder, a .npy file with or without a record, or features that LESS or TRAK saved.

    Returns:
        The store. An unfinished or damaged one raises `GradattrError`.

    Example:
        vectors = np.asarray(gradattr.open_store("train"))
    """
    if isinstance(path, Store):
        return path
    path = features_path(as_path(path))
    kind = kind_of(path)
    if kind is PathKind.UNFINISHED_ARRAY:
        raise GradattrError(f"{path} is unfinished: its rows so far are in {work_folder(path)}. {RESUME_ADVICE}")
    if kind is PathKind.SCORES:
        raise GradattrError(f"{path} holds scores, not gradients. Name what `gradattr collect` wrote.")
    if kind is PathKind.RECORDED_ARRAY:
        store = _store_from_record(ArrayRecord(path))
    elif path.is_dir():
        store = store_from_shards(path, current_shard_folder(path).open_shards())
    elif path.is_file():  # it may hold an array, whatever its suffix
        store = Store(path, [CheckpointRows(open_bare_array(path))])
    else:
        raise GradattrError(f"{path} does not exist. Make it with `gradattr collect`, or check the path.")
    if has_replacement(path):
        note(f"{path} is an earlier result: the run that will replace it is unfinished.")
    return store


def store_from_shards(path: Path, folder: ShardFolder) -> Store:
    """Make a store from a folder whose shards are open, or raise an error that says what is missing."""
    manifest = folder.manifest
    if folder.damaged:
        raise folder.damaged[0]
    if missing := folder.describe_missing():
        raise GradattrError(f"{path} is unfinished: it lacks {missing[0]}. {RESUME_ADVICE}")
    checkpoints = []
    for index in manifest.checkpoints:
        rows = ShardRows(folder.shards_of(index), manifest.rows)
        if array_digest(rows.column("hash")) != manifest.rows_digest:
            raise GradattrError(
                f"{path} holds shards that were made from other data. Collect it again with --overwrite."
            )
        checkpoints.append(CheckpointRows(rows, folder.attachments_path(index).absolute()))
    return Store(path, checkpoints, manifest, series=True)


def _store_from_record(record: ArrayRecord) -> Store:
    if not record.has_recorded_layout():
        cause = f"it is not a whole float32 array of {list(record.shape)}"
        raise record_mismatch_error(record.array, record.tensors.path, cause)
    checkpoint = CheckpointRows(record.shard_rows(), record.tensors.path.absolute())
    return Store(record.array, [checkpoint], record.manifest(), record.tensors.content.get("series", False))


def array_store(array: Any, name: str) -> Store:
    """Wrap an array that is in memory as a store. `name` stands for it in messages."""
    return Store(Path(name), [CheckpointRows(BareRows(array, name))])


def read_header(path: str | os.PathLike[str] | Store) -> Header:
    """Return the header of a store, which may be unfinished."""
    if not isinstance(path, Store):
        path = as_path(path)
        if path.is_dir():
            return current_shard_folder(path).manifest.header
        if kind_of(path) is PathKind.UNFINISHED_ARRAY:
            return current_shard_folder(work_folder(path)).manifest.header
    store = open_store(path)
    if store.header is None:
        name = record_path(store.path).name
        raise GradattrError(f"{store.path} has no record of how it was made. If it had one, put {name} beside it.")
    return store.header


def read_existing_header(out: str | os.PathLike[str]) -> Header | None:
    """Return the header at `out` if a store with some rows is there. The writer reports any problem later."""
    with suppress(GradattrError, OSError):
        path = as_path(out)
        if is_npy(path) and path.is_file():
            return read_header(path)
        folder = read_header_file(shards_root(path))
        if folder and shard_paths(folder.path):
            return folder.manifest.header
    return None


def finished_hashes(out: str | os.PathLike[str]) -> tuple[Header, np.ndarray] | None:
    """Return the header and row hashes at `out`, if a finished store is there and no run is replacing it."""
    with suppress(GradattrError, OSError, ValueError):  # the writer repairs or reports any problem later
        path = as_path(out)
        if kind_of(path) in (PathKind.STORE, PathKind.RECORDED_ARRAY) and not has_replacement(path):
            store = open_store(path)
            rows = shard_rows_of(store)
            if store.header and rows:
                return store.header, rows.column("hash")
    return None


def manifest_of(store: Store) -> Manifest | None:
    return store._manifest


def checkpoint_count(store: Store) -> int:
    return len(store.header.checkpoints) if store.header else 1


def shard_rows_of(store: Store) -> ShardRows | None:
    """Return the store's shards, or None for a bare array."""
    return store._rows if isinstance(store._rows, ShardRows) else None


def is_on_disk(store: Store) -> bool:
    return not isinstance(store._rows, BareRows) or store._rows.on_disk


def quantized_format(store: Store) -> str | None:
    """Return the store's number format if it is a quantized one. An export keeps the format of its source."""
    if store.header and isinstance(NUMBER_FORMATS[store.header.number_format], LowBit):
        return store.header.number_format
    return None


def read_block(store: Store, dim: int, start: int, stop: int) -> RowBlock:
    rows = store._rows
    return rows.block(start, stop) if isinstance(rows, BareRows) else rows.block(dim, start, stop)


def read_rows(store: Store, dim: int, rows: np.ndarray) -> RowBlock:
    """Read the rows with these numbers, with one read for each run of consecutive numbers."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    blocks = [read_block(store, dim, int(run[0]), int(run[-1]) + 1) for run in runs]
    return RowBlock(*map(np.concatenate, zip(*blocks, strict=True)))


def read_norms(store: Store, dim: int) -> np.ndarray:
    if rows := shard_rows_of(store):
        return rows.column(f"norm.{dim}")
    return np.concatenate([read_block(store, dim, start, stop).norms for start, stop in spans(len(store), dim)])


def read_quantization_errors(store: Store, dim: int) -> np.ndarray:
    """Return each row's relative quantization error. It counts as 0 for rows that are stored as floats."""
    rows = shard_rows_of(store)
    return rows.column(f"rounding.{dim}") if rows and quantized_format(store) else np.zeros(len(store))


def available_dims(store: Store) -> dict[int, Path]:
    """Return the path of each available dimension: those in the store, and those in .npy files beside it."""
    paths = dict.fromkeys(store.dims, store.path)
    has_all_checkpoints = store._manifest and store.header == store._manifest.header
    if has_all_checkpoints and store.header and store.dims == store.header.projection.dims[:1]:
        siblings = dimension_paths(store.path, store.header.projection.dims)
        paths |= {dim: path for dim, path in siblings.items() if path.is_file()}
    return paths


def with_dimension(store: Store, dim: int) -> Store:
    """Return the store itself if it holds this dimension, and otherwise open the file beside it that does."""
    if dim in store.dims:
        return store
    paths = available_dims(store)
    if dim not in paths:
        available = ", ".join(map(str, paths))
        raise GradattrError(f"{store.path} has dimension {available}, not {dim}. Use --proj-dim {store.dims[0]}.")
    sibling = open_store(paths[dim])
    if sibling._manifest != store._manifest or sibling.header != store.header or dim not in sibling.dims:
        raise GradattrError(f"{sibling.path} was not collected together with {store.path}. Name it directly.")
    return sibling
