"""The extra steps that `Writer` takes when --out is a .npy file.

Rows are first collected into an ordinary store in NAME.npy.work/, which is exported and deleted when it is complete.
To append to an existing NAME.npy, or to complete a truncated one, its intact rows are copied back into that store.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import (
    ArrayRecord,
    array_paths,
    check_record_replaceable,
    is_unchanged_array,
    record_path,
    work_folder,
)
from gradattr.store.attachments import attachments_match
from gradattr.store.export import export_array
from gradattr.store.locks import remove_locks
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.reader import Store
from gradattr.store.serialization import Damaged
from gradattr.store.shard import ShardRows, encode_rows, slice_facts, spans, write_shard
from gradattr.store.shard_folder import (
    HEADER,
    NEXT_HEADER,
    Manifest,
    ShardFolder,
    has_shards,
    read_header_file,
    remove_shard_folder,
    shard_folders,
    shard_paths,
)
from gradattr.store.write_plan import WritePlan
from gradattr.utils.files import remove_temporary_files
from gradattr.utils.outputs import check_not_input, is_input, not_owned_error


@dataclass
class ExistingArrays:
    """What a run can keep from the .npy files that are already at its --out."""

    intact_rows: int  # how many of the first rows are intact in every dimension, at the run's checkpoint
    finished: bool = True  # whether nothing is left to do
    rows_by_dim: dict[int, ShardRows] = field(default_factory=dict)


def inspect_arrays(plan: WritePlan) -> ExistingArrays:
    """Find the rows that need not be computed again, and raise an error for any file that may not be replaced."""
    root = work_folder(plan.out)
    work = read_header_file(root)
    resumed = work.manifest if work and plan.matches(work.manifest) else None
    has_resumed_rows = bool(work and resumed and shard_paths(work.path))
    existing = ExistingArrays(len(plan.hashes))

    for (dim, checkpoint), path in array_paths(plan.out, plan.manifest.header).items():
        record = _open_existing_record(path, plan.overwrite)
        # An interrupted export leaves this run's record beside the old array, and all rows in the work folder.
        interrupted = bool(has_resumed_rows and resumed and record and record.describes(resumed))
        # --overwrite gives up only the file that --out names.
        if plan.overwrite and path != plan.out and not interrupted and path.exists() and not is_unchanged_array(path):
            raise not_owned_error(path)
        if record is None or plan.overwrite:
            existing.finished = False
            if checkpoint == plan.checkpoint:
                existing.intact_rows = 0
            continue

        stored = record.manifest()
        plan.check_continues(stored, [record.tensors])
        intact = record.intact()
        is_misplaced = (record.width, record.tensors.content.get("checkpoint", 0)) != (dim, checkpoint)
        if is_misplaced or (record.was_edited(intact) and not interrupted):
            raise OutputExists(
                f"{path} was edited or damaged: it is no longer the array that its record describes. "
                "Choose another --out, or replace it with --overwrite."
            )
        intact_rows = len(intact) if intact.all() else int(intact.argmin())
        if checkpoint == plan.checkpoint:
            existing.intact_rows = min(existing.intact_rows, intact_rows)
            existing.rows_by_dim[dim] = record.shard_rows()
        is_whole = intact_rows == len(plan.hashes) and record.has_recorded_layout()
        if not (is_whole and attachments_match(record.tensors.path, stored.attachments_digest_for(record.tensors))):
            existing.finished = False

    # A run that was killed while it deleted its work folder is not finished. Exporting again deletes the rest.
    if resumed or (work is None and root.exists() and not has_shards(root)):
        existing.finished = False
    return existing


def copy_reusable_rows(plan: WritePlan, existing: ExistingArrays, folder: ShardFolder) -> None:
    """Copy intact rows from the existing arrays into shards of the work folder. Needs the folder's lock."""
    in_shards = folder.stored_mask(existing.intact_rows)[plan.checkpoint]
    if in_shards.all():
        return
    dims, number_format = plan.manifest.header.projection.dims, NUMBER_FORMATS[plan.manifest.header.number_format]
    facts = existing.rows_by_dim[dims[0]].facts(np.arange(existing.intact_rows))
    for start, stop in spans(existing.intact_rows, sum(dims)):
        if in_shards[start:stop].all():
            continue
        vectors = {}
        for dim, rows in existing.rows_by_dim.items():
            names = list(number_format.record_columns)
            columns = rows.shards[0].tensors.read_spans([f"{name}.{dim}" for name in names], start, stop)
            block = rows.block(dim, start, stop)
            vectors[dim] = number_format.from_export(block, dict(zip(names, columns, strict=True)))
        batch_facts = slice_facts(facts, slice(start, stop))
        batch = encode_rows(np.arange(start, stop), plan.hashes, vectors, batch_facts, number_format)
        write_shard(folder.path, plan.shard_metadata(folder.manifest.key), [batch])
    folder.open_shards()


def export_work_folder(store: Store, manifest: Manifest) -> None:
    """Export a complete work folder to `store.path`, and empty the folder. Needs the folder's lock."""
    out, root = store.path, work_folder(store.path)
    paths = array_paths(out, manifest.header)
    # The old result's extra files go first, because only the old record of NAME.npy says which they are.
    for path in _unchanged_siblings(out):
        if path not in paths.values() and not is_input(path):
            path.unlink(missing_ok=True)
            record_path(path).unlink()
    # NAME.npy is written last, so that if it exists, so do the others.
    for (dim, checkpoint), path in reversed(paths.items()):
        export_array(store, dim, checkpoint, path, scratch=root)
    for path in shard_folders(root):
        remove_shard_folder(path)
    for name in (NEXT_HEADER, HEADER):
        (root / name).unlink(missing_ok=True)
    remove_temporary_files(root, alone=True)
    remove_locks(root)


def _open_existing_record(path: Path, overwrite: bool) -> ArrayRecord | None:
    """Return the record of the array at `path`, or None if there is nothing to keep. Refuses other people's files."""
    if not os.path.lexists(path) and not os.path.lexists(record_path(path)):
        return None
    if path.is_dir() or not record_path(path).is_file():
        raise OutputExists(
            f"{path} exists with no record that gradattr wrote it, so it is left alone, even with --overwrite. "
            "Choose another --out, or remove it yourself."
        )
    check_not_input(path)
    check_record_replaceable(path)
    try:
        record = ArrayRecord(path)
        if not path.exists():
            return None  # the user deleted the array
        if record.tensors.kind == "record":
            record.shard_rows()  # checks the record's columns
    except Damaged as error:
        if overwrite:
            return None
        raise OutputExists(
            f"{error.path} is damaged ({error.cause}), so {path} cannot be checked. Collect it again with --overwrite."
        ) from None
    if record.tensors.kind == "scores" and not overwrite:
        raise OutputExists(f"{path} holds scores. Choose another --out, or replace it with --overwrite.")
    return record


def _unchanged_siblings(out: Path) -> list[Path]:
    """List the unedited files with the other dimensions and checkpoints of the store that is now at `out`."""
    try:
        manifest = ArrayRecord(out).manifest()
    except (GradattrError, FileNotFoundError):
        return []
    siblings = []
    for path in array_paths(out, manifest.header).values():
        with suppress(GradattrError, FileNotFoundError):
            record = ArrayRecord(path)
            if path != out and record.manifest() == manifest and not record.was_edited(record.intact()):
                siblings.append(path)
    return siblings
