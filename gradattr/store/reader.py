"""Opening a finished store, in any of its forms, and reading it in row order."""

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
    Record,
    checkpoint_path,
    dimension_paths,
    is_npy,
    read_attachments,
    record_path,
    shards_root,
    work_folder,
)
from gradattr.store.arrays import BareRows, bare_file
from gradattr.store.directory import (
    FolderState,
    Manifest,
    generation_of,
    manifest_from_json,
    read_generation,
    scan_folder,
    shard_paths,
)
from gradattr.store.formats import NUMBER_FORMATS, RowBlock
from gradattr.store.header import Header
from gradattr.store.paths import PathKind, as_path, features_path, has_replacement, kind_of
from gradattr.store.serialization import Damaged, array_digest, parsing
from gradattr.store.shard import RowFacts, Shard, ShardRows, misfit, spans
from gradattr.utils.console import format_count, note

if TYPE_CHECKING:
    import pandas

RESUME = "Rerun the collect command that started it, which keeps what is there."


class CheckpointRows(NamedTuple):
    """The rows of one checkpoint, and the file of its attachments."""

    rows: ShardRows | BareRows
    attached: Path | None = None


class Store:
    """One vector for each row of the data, in the data's order. `np.asarray(store)` loads the first dimension.

    `header` says how the vectors were made, and is None for a bare array. `dims` are the dimensions held.
    Rows of 8, 4 or 1 bits read as floats, scaled so that their products with other vectors are unbiased.
    A series of checkpoints reads as its last one; `checkpoint` gives the others.
    """

    def __init__(
        self, path: Path, held: Sequence[CheckpointRows], manifest: Manifest | None = None, series: bool = False
    ):
        # A folder's series holds every checkpoint. That of a .npy file finds the earlier ones in files beside it.
        rows, attached = held[-1]
        self.path, self._held = path, held
        self.header: Header | None = manifest.header if manifest else None
        if self.header and isinstance(rows, ShardRows) and not series:
            self.header = replace(self.header, checkpoints=(self.header.checkpoints[rows.shards[0].checkpoint],))
        self.dims: tuple[int, ...] = (rows.dim,) if isinstance(rows, BareRows) else tuple(rows.shards[0].vectors)
        self._rows, self._manifest, self._attached = rows, manifest, attached

    def __len__(self) -> int:
        return self._rows.count

    def __repr__(self) -> str:
        series = f", at {checkpoint_count(self)} checkpoints" if checkpoint_count(self) > 1 else ""
        return (
            f"<Store {str(self.path)!r}: {format_count(len(self), 'row')} x {', '.join(map(str, self.dims))}{series}>"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A store is read from disk, so it cannot become an array without a copy.")
        array = np.empty((len(self), self.dims[0]), dtype or np.float32)
        for start, stop in spans(*array.shape):
            array[start:stop] = read_block(self, self.dims[0], start, stop).plain()
        return array

    @flags_as_keywords
    def blocks(self, dim: int | None = None) -> Iterator[np.ndarray]:
        """Every row in order, as float32 arrays of about 32 MB, each checked against its checksums."""
        dim = dim or self.dims[0]
        store = with_dimension(self, dim)
        return (read_block(store, dim, start, stop).plain() for start, stop in spans(len(self), dim))

    def facts(self, rows: Sequence[int] | np.ndarray | None = None) -> RowFacts:
        """Loss, token counts, flags, place in the data and text, of every row or of the given ones."""
        if isinstance(self._rows, BareRows):
            raise GradattrError(f"{self.path} is a bare array, so nothing is known about its rows.")
        wanted = np.arange(len(self)) if rows is None else np.asarray(rows).reshape(-1)
        if len(wanted) and (wanted.dtype.kind not in "iu" or wanted.min() < 0 or wanted.max() >= len(self)):
            raise GradattrError(f"The rows of {self.path} are numbered 0 to {len(self) - 1}.")
        return self._rows.facts(wanted)

    @flags_as_keywords
    def to_pandas(self, data: Any = None) -> "pandas.DataFrame":
        """Each row's text, facts and original columns. `data` says where the data is, if it has moved."""
        from gradattr.store.frames import store_frame

        return store_frame(self, data)

    def _repr_html_(self) -> str:
        from gradattr.store.frames import store_html

        return store_html(self)

    @property
    def attachments(self) -> dict[str, np.ndarray]:
        """What the transform needs for later targets. Read from disk on each use."""
        if not (self._attached and self._manifest and isinstance(self._rows, ShardRows)):
            return {}
        return read_attachments(self._attached, self._manifest.attached_to(self._rows.shards[0].tensors))

    def checkpoint(self, index: int) -> "Store":
        """The rows at `header.checkpoints[index]`, as a store of that checkpoint alone."""
        count = checkpoint_count(self)
        if not -count <= operator.index(index) < count:
            raise GradattrError(f"The checkpoints of {self.path} are numbered 0 to {count - 1}.")
        index %= count
        if index >= count - len(self._held):
            return Store(self.path, [self._held[index - count]], self._manifest)
        path = checkpoint_path(self.path, index, count)
        if not path.is_file():
            raise GradattrError(f"{path}, a checkpoint of {self.path}, is missing. Put it back. Or: {RESUME}")
        beside = open_store(path)
        rows = shard_rows_of(beside)
        if beside._manifest != self._manifest or beside.dims != self.dims or not rows or rows.checkpoint != index:
            raise GradattrError(f"{path} was not collected together with {self.path}. Collect both again.")
        return beside


@flags_as_keywords
def open_store(path: str | os.PathLike[str] | Store) -> Store:
    """Open a store's folder, a .npy file with its record, a bare .npy file, or features of LESS or TRAK."""
    if isinstance(path, Store):
        return path
    path = features_path(as_path(path))
    kind = kind_of(path)
    if kind is PathKind.UNFINISHED_ARRAY:
        raise GradattrError(f"{path} is unfinished: its rows so far are in {work_folder(path)}. {RESUME}")
    if kind is PathKind.SCORES:
        raise GradattrError(f"{path} holds scores, not gradients. Name what `gradattr collect` wrote.")
    if kind is PathKind.RECORDED_ARRAY:
        store = _open_recorded(path)
    elif path.is_dir():
        store = open_folder(path, scan_folder(generation_of(path)))
    elif path.is_file():  # whatever it is called, its content may be an array
        store = Store(path, [CheckpointRows(bare_file(path))])
    else:
        raise GradattrError(f"{path} does not exist. Make it with `gradattr collect`, or check the path.")
    if has_replacement(path):
        note(f"{path} is an earlier result: the run that will replace it is unfinished.")
    return store


def read_header(path: str | os.PathLike[str] | Store) -> Header:
    """How a store, finished or not, was made."""
    if not isinstance(path, Store):
        path = as_path(path)
        if path.is_dir():
            return generation_of(path).manifest.header
        if kind_of(path) is PathKind.UNFINISHED_ARRAY:
            return generation_of(work_folder(path)).manifest.header
    store = open_store(path)
    if store.header is None:
        name = record_path(store.path).name
        raise GradattrError(f"{store.path} has no record of how it was made. If it had one, put {name} beside it.")
    return store.header


def read_existing_header(out: str | os.PathLike[str]) -> Header | None:
    """The header of a store that has rows. Whatever else is at `out` is for the writer to explain."""
    with suppress(GradattrError, OSError):
        path = as_path(out)
        if is_npy(path) and path.is_file():
            return read_header(path)
        generation = read_generation(shards_root(path))
        if generation and shard_paths(generation.folder):
            return generation.manifest.header
    return None


def finished_hashes(out: str | os.PathLike[str]) -> tuple[Header, np.ndarray] | None:
    """The header and row hashes of a finished store that no run is replacing."""
    with suppress(GradattrError, OSError, ValueError):  # the writer will mend it, or say what is wrong
        path = as_path(out)
        if kind_of(path) in (PathKind.STORE, PathKind.RECORDED_ARRAY) and not has_replacement(path):
            store = open_store(path)
            if store.header and (rows := shard_rows_of(store)):
                return store.header, rows.column("hash")
    return None


def open_folder(path: Path, found: FolderState) -> Store:
    manifest = found.generation.manifest
    if found.damaged:
        raise found.damaged[0]
    if not found.complete:
        counts = found.covered(found.rows).sum(axis=1)
        at = int(np.argmax(counts < found.rows))
        cause = f"it holds {counts[at]:,} of {format_count(found.rows, 'row')}"
        if counts[at] == found.rows:
            cause = "a file is missing"
        elif len(counts) > 1:
            cause += f" of checkpoint {manifest.header.checkpoints[at].name}"
        raise GradattrError(f"{path} is unfinished: {cause}. {RESUME}")
    held = []
    for checkpoint in manifest.checkpoints:
        rows = ShardRows(found.shards_of(checkpoint), manifest.rows)
        if array_digest(rows.column("hash")) != manifest.rows_digest:
            raise GradattrError(f"{path} holds shards of other data than its own. Collect it again with --overwrite.")
        held.append(CheckpointRows(rows, found.generation.attachments_path(checkpoint).absolute()))
    return Store(path, held, manifest, series=True)


def recorded_rows(record: Record) -> tuple[Manifest, ShardRows]:
    with parsing(record.tensors.path):
        manifest = manifest_from_json(record.tensors.content, record.tensors.path)
        more_columns = NUMBER_FORMATS[manifest.header.number_format].record_columns
        shard = Shard(record.tensors, {record.width: record.vectors()}, more_columns)
        if not len(shard.rows) == shard.rows[-1] + 1 == manifest.rows == record.shape[0]:
            raise Damaged(record.tensors.path, "it does not cover its rows")
        if shard.checkpoint not in manifest.checkpoints:
            raise Damaged(record.tensors.path, "its checkpoint is not in its header")
    return manifest, ShardRows([shard], manifest.rows)


def _open_recorded(path: Path) -> Store:
    record = Record(path)
    if not record.has_recorded_layout():
        raise misfit(path, record.tensors.path, f"it is not a whole float32 array of {list(record.shape)}")
    manifest, rows = recorded_rows(record)
    return Store(
        path,
        [CheckpointRows(rows, record.tensors.path.absolute())],
        manifest,
        record.tensors.content.get("series", False),
    )


# The rest is for gradattr's own packages, and is kept off Store so that its public face stays small.


def array_store(array: Any, name: str) -> Store:
    return Store(Path(name), [CheckpointRows(BareRows(array, name))])


def manifest_of(store: Store) -> Manifest | None:
    return store._manifest


def checkpoint_count(store: Store) -> int:
    return len(store.header.checkpoints) if store.header else 1


def member_of(store: Store, checkpoint: int) -> Store:
    """What the .npy file of this checkpoint is written from: the last one stands for the series."""
    return store if checkpoint == checkpoint_count(store) - 1 else store.checkpoint(checkpoint)


def shard_rows_of(store: Store) -> ShardRows | None:
    return store._rows if isinstance(store._rows, ShardRows) else None


def read_block(store: Store, dim: int, start: int, stop: int) -> RowBlock:
    rows = store._rows
    return rows.block(start, stop) if isinstance(rows, BareRows) else rows.block(dim, start, stop)


def read_rows(store: Store, dim: int, rows: np.ndarray) -> RowBlock:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    blocks = [read_block(store, dim, int(run[0]), int(run[-1]) + 1) for run in runs]
    return RowBlock(*map(np.concatenate, zip(*blocks, strict=True)))


def read_norms(store: Store, dim: int) -> np.ndarray:
    if rows := shard_rows_of(store):
        return rows.column(f"norm.{dim}")
    return np.concatenate([read_block(store, dim, start, stop).norms for start, stop in spans(len(store), dim)])


def coded_format(store: Store) -> str | None:
    """The number format, if the rows were rounded to codes. An export holds floats, but of those codes."""
    if store.header and NUMBER_FORMATS[store.header.number_format].low_bit:
        return store.header.number_format
    return None


def read_roundings(store: Store, dim: int) -> np.ndarray:
    """The length of each row's rounding error, over its norm. That of floats counts as 0."""
    rows = shard_rows_of(store)
    if not (rows and store.header):
        return np.zeros(len(store))
    return NUMBER_FORMATS[store.header.number_format].errors(lambda name: rows.column(f"{name}.{dim}"), len(store))


def is_on_disk(store: Store) -> bool:
    return not isinstance(store._rows, BareRows) or store._rows.on_disk


def offered_dims(store: Store) -> dict[int, Path]:
    """The store's dimensions, and those that were collected with it and lie in .npy files beside it."""
    offered = dict.fromkeys(store.dims, store.path)
    whole = store._manifest and store.header == store._manifest.header  # not one checkpoint out of a series
    if whole and store.header and store.dims == store.header.projection.dims[:1]:
        beside = dimension_paths(store.path, store.header.projection.dims)
        offered |= {dim: path for dim, path in beside.items() if path.is_file()}
    return offered


def with_dimension(store: Store, dim: int) -> Store:
    """The store, or the file beside it, that holds this dimension."""
    offered = offered_dims(store)
    if dim not in offered:
        held = ", ".join(map(str, offered))
        raise GradattrError(f"{store.path} has dimension {held}, not {dim}. Use --proj-dim {store.dims[0]}.")
    if dim in store.dims:
        return store
    beside = open_store(offered[dim])
    if (beside._manifest, beside.header) != (store._manifest, store.header) or dim not in beside.dims:
        raise GradattrError(f"{beside.path} was not collected together with {store.path}. Name it directly.")
    return beside
