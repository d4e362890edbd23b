"""Writes a store. Collection adds rows in any order, and the writer saves them as shards."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from types import TracebackType

import numpy as np
from filelock import BaseFileLock

from gradattr.config.collect import OPTIMIZER_TRANSFORMS
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy, shards_root
from gradattr.store.attachments import attachments_digest
from gradattr.store.compare import resume_digest
from gradattr.store.fit import prefer_stored_attachments
from gradattr.store.header import Header
from gradattr.store.locks import folder_lock, lock_part, remove_if_empty, remove_locks
from gradattr.store.npy_output import copy_reusable_rows, export_work_folder, inspect_arrays
from gradattr.store.number_formats import NUMBER_FORMATS, Quantized, Vectors, check_storable, finite_rows, slice_vectors
from gradattr.store.paths import as_path
from gradattr.store.reader import Store, open_store, store_from_shards
from gradattr.store.resume import (
    check_store_or_absent,
    delete_damaged_files,
    has_attachments,
    is_finished,
    make_current,
    prepare_shard_folder,
)
from gradattr.store.serialization import array_digest
from gradattr.store.shard import EncodedRows, RowFacts, encode_rows, slice_facts, write_shard
from gradattr.store.shard_folder import (
    HEADER,
    MAX_ROWS,
    NEXT_HEADER,
    Manifest,
    ShardFolder,
    read_header_file,
    shard_folders,
)
from gradattr.store.write_plan import WritePlan, shard_row_bytes
from gradattr.utils.console import note
from gradattr.utils.files import wrap_os_errors

SHARD_BYTES = 256_000_000
COMMIT_SECONDS = 60.0


def open_writer(
    out: str | os.PathLike[str],
    header: Header,
    *,
    hashes: np.ndarray,
    overwrite: bool,
    shard_rows: int | None,
    part: tuple[int, int] | None = None,
    attachments: Mapping[str, np.ndarray] | None = None,
    checkpoint: int = 0,
) -> "Writer":
    """Create, resume or append to the store at `out`. Only one writer of each `part` may be open at a time.

    `hashes` has a content hash for every row of the data. `checkpoint` is an index into `header.checkpoints`, and
    `attachments` are the transform's tensors at that checkpoint. Several checkpoints are filled one after another:

        for index in range(len(header.checkpoints)):
            with open_writer(out, header, checkpoint=index, ...) as writer:
                ...  # compute the rows in writer.pending(), and pass them to writer.add()
                if writer.finish() is not None:
                    break  # all checkpoints are complete; with `overwrite`, another writer would start over
    """
    out, hashes = as_path(out), np.array(hashes, "<u8")
    if hashes.ndim != 1 or not 0 < len(hashes) <= MAX_ROWS:
        raise GradattrError(f"A store holds between 1 and {MAX_ROWS:,} rows, and the data has {hashes.size:,}.")
    check_storable(header.number_format, header.projection.kind)
    tensors = {name: np.asarray(array) for name, array in (attachments or {}).items()}
    if tensors and header.transform in OPTIMIZER_TRANSFORMS:
        tensors = prefer_stored_attachments(out, header, checkpoint, tensors)
    tensors_digest = attachments_digest(tensors)
    store_digest = tensors_digest if len(header.checkpoints) == 1 else None
    manifest = Manifest(header, resume_digest(header, store_digest), len(hashes), array_digest(hashes), store_digest)
    plan = WritePlan(out, manifest, hashes, overwrite, tensors, tensors_digest, part or (1, 1), checkpoint)
    return Writer(plan, shard_rows)


class Writer:
    """Buffers rows and writes them as shards. As a context manager, it saves the buffer even after an exception."""

    def __init__(self, plan: WritePlan, shard_rows: int | None) -> None:
        self._plan, self._header = plan, plan.manifest.header
        self._format = NUMBER_FORMATS[self._header.number_format]
        self._root = shards_root(plan.out)
        self._shard_rows = shard_rows or max(1, SHARD_BYTES // shard_row_bytes(self._header))
        self.non_finite_rows = 0  # how many of the added rows held NaN or infinity, and were stored as zeros
        self._buffer: list[EncodedRows] = []
        self._buffered_rows = 0
        self._pending = np.zeros(len(plan.hashes), bool)
        self._folder: ShardFolder | None = None  # None when the store is finished
        self._lock: BaseFileLock | None = None
        try:
            with wrap_os_errors(plan.out):
                if not self._is_finished():
                    self._open_folder()
        except BaseException:
            self._release_lock()
            raise
        self._last_commit = time.monotonic()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.commit()
        except GradattrError as commit_error:
            if error is None:
                raise
            if str(commit_error) != str(error):  # report it without hiding the original exception
                note(str(commit_error))
        finally:
            self._release_lock()

    def pending(self) -> np.ndarray:
        """Return the numbers of the rows that still have to be added."""
        return np.flatnonzero(self._pending)

    def add(self, rows: np.ndarray, vectors: Mapping[int, Vectors], facts: RowFacts) -> None:
        """Add pending rows. `vectors` maps each dimension to float32 [rows, dim], or to rows already quantized."""
        rows = np.asarray(rows, np.int64)
        vectors, facts = self._zero_bad_rows(vectors, facts)
        start = 0
        while start < len(rows):
            piece = slice(start, start + max(1, self._shard_rows - self._buffered_rows))
            piece_vectors = {dim: slice_vectors(batch, piece) for dim, batch in vectors.items()}
            piece_facts = slice_facts(facts, piece)
            self._buffer.append(encode_rows(rows[piece], self._plan.hashes, piece_vectors, piece_facts, self._format))
            self._pending[rows[piece]] = False
            self._buffered_rows += len(rows[piece])
            start = piece.stop
            if self._buffered_rows >= self._shard_rows:
                self.commit()
        if time.monotonic() - self._last_commit >= COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Write the buffered rows as a shard."""
        if self._buffer and self._folder:
            with wrap_os_errors(self._plan.out):
                write_shard(self._folder.path, self._plan.shard_metadata(self._folder.manifest.key), self._buffer)
            self._buffer, self._buffered_rows = [], 0
            self._last_commit = time.monotonic()

    def finish(self) -> Store | None:
        """Return the complete store, or None while other parts or checkpoints are unfinished."""
        self.commit()
        if self._folder:
            with wrap_os_errors(self._plan.out), folder_lock(self._root):
                if not self._try_to_complete(self._folder):
                    return None
            self._folder = None
            self._release_lock()
        return open_store(self._plan.out)

    def _is_finished(self) -> bool:
        check_store_or_absent(self._root)
        if is_npy(self._plan.out):
            return inspect_arrays(self._plan).finished
        return not self._plan.overwrite and is_finished(self._root, self._plan)

    def _open_folder(self) -> None:
        """Lock this writer's part, prepare the folder of shards, and find the pending rows."""
        plan = self._plan
        if not self._root.exists():
            plan.check_disk_space()
        with folder_lock(self._root):
            self._lock, other_writers = lock_part(self._root, plan.part, plan.out)
            # Inspect the arrays again, because another part may have exported them before we got the lock.
            existing = inspect_arrays(plan) if is_npy(plan.out) else None
            folder = prepare_shard_folder(self._root, plan, other_writers)
            if existing:
                copy_reusable_rows(plan, existing, folder)
        # This runs without the folder's lock, so that parts verify their shards in parallel.
        folder.verify(plan.part_mask(), first_checkpoint=plan.checkpoint)
        delete_damaged_files(folder)
        self._folder = ShardFolder(folder.path, folder.manifest)
        self._pending = plan.part_mask() & ~folder.stored_mask(len(plan.hashes))[plan.checkpoint]

    def _try_to_complete(self, folder: ShardFolder) -> bool:
        """Publish the store if all its rows are there, and return whether they are. Needs the folder's lock."""
        if is_npy(self._plan.out) and not (folder.path.exists() or (self._root / HEADER).exists()):
            # Another part has exported the store, and taking the lock has created the work folder again.
            if not shard_folders(self._root):
                remove_locks(self._root)
            return True
        for name in (NEXT_HEADER, HEADER):  # read the manifest again, because another writer may have appended rows
            latest = read_header_file(self._root, name)
            if latest and latest.path == folder.path:
                folder = latest
        folder.open_shards()
        if not folder.is_complete and self._plan.part != (1, 1):
            return False
        is_series = len(folder.manifest.checkpoints) > 1
        if is_series and not self._pending.any() and not (folder.is_complete and has_attachments(folder)):
            return False
        store = store_from_shards(self._plan.out, folder)  # raises an error if rows are missing
        make_current(self._root, folder)
        if is_npy(self._plan.out):
            inspect_arrays(self._plan)  # refuses a file that was saved or edited while the rows were computed
            export_work_folder(store, folder.manifest)
        return True

    def _zero_bad_rows(self, vectors: Mapping[int, Vectors], facts: RowFacts) -> tuple[dict[int, Vectors], RowFacts]:
        """Flag the rows that are not finite, and set to zero every row whose flags say that it has no gradient."""
        batches: dict[int, Vectors] = {}
        for dim in self._header.projection.dims:
            batch = vectors[dim]
            batches[dim] = batch if isinstance(batch, Quantized) else np.asarray(batch, np.float32)
        is_finite = np.logical_and.reduce([finite_rows(batch) for batch in batches.values()])
        self.non_finite_rows += int((~is_finite).sum())
        flags = facts.flags | np.where(is_finite, 0, RowFlag.NON_FINITE)
        is_empty = (flags & int(EMPTY)) != 0
        if is_empty.any():
            batches = {dim: self._format.zero_rows(batch, is_empty, dim) for dim, batch in batches.items()}
        return batches, replace(facts, flags=flags, loss=np.where(is_finite, facts.loss, 0))

    def _release_lock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None
        if is_npy(self._plan.out):
            remove_if_empty(self._root)
