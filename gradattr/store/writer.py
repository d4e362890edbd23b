"""Taking rows in any order and committing them as shards."""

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
from gradattr.store.array_record import attachments_digest, is_npy, shards_root
from gradattr.store.compare import resume_digest
from gradattr.store.directory import (
    HEADER,
    MAX_ROWS,
    NEXT_HEADER,
    Generation,
    Manifest,
    generation_folders,
    readable_generation,
    scan_folder,
)
from gradattr.store.export import existing_arrays, export_work_folder, reuse_rows
from gradattr.store.formats import NUMBER_FORMATS, Coded, Vectors, finite_rows, require_storable, sliced
from gradattr.store.header import Header
from gradattr.store.locks import folder_lock, lock_part, remove_if_empty, remove_locks
from gradattr.store.paths import as_path
from gradattr.store.reader import Store, open_folder, open_store
from gradattr.store.resume import (
    WritePlan,
    drop_damaged,
    earlier_rounding,
    has_attachments,
    is_finished,
    join_folder,
    promote,
    require_ours,
    shard_row_bytes,
)
from gradattr.store.serialization import array_digest
from gradattr.store.shard import FACT_TYPES, EncodedRows, RowFacts, encode_rows, write_shard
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
    """Create, resume or append to the store at `out`, or refuse. `hashes` has one content hash for each row.

    A series is filled one checkpoint at a time, with the same header, which lists them all, and the same hashes,
    `overwrite` and `part`. `attachments` are those of `checkpoint`, an index into `header.checkpoints`:

        for index in range(len(header.checkpoints)):
            with open_writer(out, header, checkpoint=index, ...) as writer:
                ...  # load that model, unless nothing is pending, and add the pending rows
                if (store := writer.finish()) is not None:
                    break  # the whole series is complete; under `overwrite`, another writer would start it afresh

    `finish` gives None until then. Only one writer of the same `out` and `part` may be open at a time.
    """
    hashes = np.array(hashes, "<u8")
    if hashes.ndim != 1 or not 0 < len(hashes) <= MAX_ROWS:
        raise GradattrError(f"A store holds between 1 and {MAX_ROWS:,} rows, and the data has {hashes.size:,}.")
    if part and not 1 <= part[0] <= part[1]:
        raise GradattrError(f"There is no part {part[0]}/{part[1]}: parts are numbered from 1 up to their count.")
    if not 0 <= checkpoint < len(header.checkpoints):
        raise ValueError(f"The header lists no checkpoint {checkpoint}.")
    require_storable(header.number_format, header.projection.kind)
    attached = {name: np.asarray(array) for name, array in (attachments or {}).items()}
    if attached and header.transform in OPTIMIZER_TRANSFORMS:
        attached = earlier_rounding(as_path(out), header, checkpoint, attached) or attached
    own_digest = attachments_digest(attached)
    attached_digest = own_digest if len(header.checkpoints) == 1 else None
    manifest = Manifest(
        header, resume_digest(header, attached_digest), len(hashes), array_digest(hashes), attached_digest
    )
    plan = WritePlan(as_path(out), manifest, hashes, attached, overwrite, part or (1, 1), checkpoint, own_digest)
    return Writer(plan, shard_rows)


class Writer:
    """A context manager. However it is left, the rows that it was given are committed."""

    def __init__(self, plan: WritePlan, shard_rows: int | None) -> None:
        self._plan, self._header = plan, plan.manifest.header
        self._format = NUMBER_FORMATS[self._header.number_format]
        self._root = shards_root(plan.out)
        self._shard_rows = shard_rows or max(1, SHARD_BYTES // shard_row_bytes(self._header))
        self._buffer: list[EncodedRows] = []
        self._buffered_rows = 0
        self._pending = np.zeros(len(plan.hashes), bool)
        self._generation: Generation | None = None  # None when the store is finished
        self._lock: BaseFileLock | None = None
        try:
            with wrap_os_errors(plan.out):
                if not self._is_finished():
                    self._join()
        except BaseException:
            self._release()
            raise
        self._committed_at = time.monotonic()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.commit()
        except GradattrError as failure:
            if error is None:
                raise
            if str(failure) != str(error):
                note(str(failure))
        finally:
            self._release()

    def pending(self) -> np.ndarray:
        """The numbers of the rows that this writer has yet to be given."""
        return np.flatnonzero(self._pending)

    def add(self, rows: np.ndarray, vectors: Mapping[int, Vectors], facts: RowFacts) -> None:
        """Take pending rows, with float32 [rows, k] for each dimension k, or with their codes in the store's format."""
        rows = np.asarray(rows, np.int64)
        self._require_valid(rows, vectors, facts)
        vectors, facts = self._without_bad_rows(vectors, facts)
        start = 0
        while start < len(rows):
            taken = slice(start, start + max(1, self._shard_rows - self._buffered_rows))
            encoded = encode_rows(
                rows[taken],
                self._plan.hashes[rows[taken]],
                {dim: sliced(vector, taken) for dim, vector in vectors.items()},
                RowFacts(**{name: column[taken] for name, column in vars(facts).items()}),
                self._format,
            )
            self._buffer.append(encoded)
            self._pending[rows[taken]] = False
            self._buffered_rows += len(encoded.previews)
            start = taken.stop
            if self._buffered_rows >= self._shard_rows:
                self.commit()
        if time.monotonic() - self._committed_at >= COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        if self._buffer and self._generation:
            with wrap_os_errors(self._plan.out):
                place, key = self._generation.folder, self._generation.manifest.key
                write_shard(place, self._plan.shard_label(key), self._buffer)
            self._buffer, self._buffered_rows = [], 0
            self._committed_at = time.monotonic()

    def finish(self) -> Store | None:
        """The complete store, or None while other parts or checkpoints are unfinished."""
        self.commit()
        if self._generation:
            with wrap_os_errors(self._plan.out), folder_lock(self._root):
                if not self._complete(self._generation):
                    return None
            self._generation = None
            self._release()
        return open_store(self._plan.out)

    def _is_finished(self) -> bool:
        require_ours(self._root)
        if is_npy(self._plan.out):
            return existing_arrays(self._plan).finished
        return not self._plan.overwrite and is_finished(self._root, self._plan)

    def _join(self) -> None:
        plan = self._plan
        if not self._root.exists():
            plan.require_space()
        with folder_lock(self._root):
            self._lock, others_alive = lock_part(self._root, plan.part, plan.out)
            # Looked at again, since another part may have exported before this one got the lock.
            existing = existing_arrays(plan) if is_npy(plan.out) else None
            found = join_folder(self._root, plan, others_alive)
            if existing and reuse_rows(plan, existing, found):
                found.shards = scan_folder(found.generation).shards
        # Without the folder's lock, so that parts check their shards side by side.
        found.verify(plan.rows_from_objects(), plan.checkpoint)  # earlier checkpoints had their turn
        drop_damaged(found)
        self._generation = found.generation
        self._pending = plan.rows_from_objects() & ~found.covered(len(plan.hashes))[plan.checkpoint]

    def _complete(self, own: Generation) -> bool:
        if is_npy(self._plan.out) and not (own.folder.exists() or (self._root / HEADER).exists()):
            # Another part has exported it, and taking the lock has made the folder again.
            if not generation_folders(self._root):
                remove_locks(self._root)
            return True
        named = (readable_generation(self._root, name) for name in (HEADER, NEXT_HEADER))
        # Read again, since another writer may have appended rows.
        generation = next((item for item in named if item and item.folder == own.folder), own)
        found = scan_folder(generation)
        if not found.complete and self._plan.part != (1, 1):
            return False
        series = len(generation.manifest.checkpoints) > 1
        if series and not self._pending.any() and not (found.complete and has_attachments(found)):
            return False
        store = open_folder(self._plan.out, found)  # refuses unless it is whole
        promote(self._root, generation)
        if is_npy(self._plan.out):
            existing_arrays(self._plan)  # refuses a file that was saved or edited while the rows were computed
            export_work_folder(store, generation)
        return True

    def _require_valid(self, rows: np.ndarray, vectors: Mapping[int, Vectors], facts: RowFacts) -> None:
        inside = rows.ndim == 1 and ((rows >= 0) & (rows < len(self._pending))).all()
        if not inside or not self._pending[rows].all() or len(np.unique(rows)) != len(rows):
            raise ValueError(f"Rows {rows} are not all pending, once each.")
        dims = self._header.projection.dims
        if set(vectors) != set(dims) or not all(self._format.fits(vectors[dim], len(rows), dim) for dim in dims):
            raise ValueError(f"The vectors do not fit {len(rows)} rows of {dims} in {self._format.name}.")
        if any(len(getattr(facts, name)) != len(rows) for name in (*FACT_TYPES, "preview")):
            raise ValueError(f"Every column of facts must have {len(rows)} entries.")

    def _without_bad_rows(self, given: Mapping[int, Vectors], facts: RowFacts) -> tuple[dict[int, Vectors], RowFacts]:
        """Flag rows that are not finite, and zero every row whose flags say that it is empty."""
        flags = np.array(facts.flags, FACT_TYPES["flags"])
        vectors: dict[int, Vectors] = {}
        for dim in self._header.projection.dims:
            own = given[dim]
            vectors[dim] = own if isinstance(own, Coded) else np.asarray(own, np.float32)
            flags[~finite_rows(vectors[dim])] |= int(RowFlag.NON_FINITE)
        empty = (flags & int(EMPTY)) != 0
        if empty.any():
            vectors = {dim: self._format.zeroed(own, empty, dim) for dim, own in vectors.items()}
        return vectors, replace(facts, flags=flags)

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None
        if is_npy(self._plan.out):
            remove_if_empty(self._root)
