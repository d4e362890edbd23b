"""From a store to .npy files with their records, and from those back into shards when a run goes on with them."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import (
    ATTACHMENT_PREFIX,
    Record,
    array_paths,
    attachments_fit,
    is_unchanged_array,
    record_path,
    work_folder,
    write_array,
)
from gradattr.store.directory import (
    HEADER,
    NEXT_HEADER,
    FolderState,
    Generation,
    Manifest,
    generation_folders,
    holds_rows,
    is_our_file,
    manifest_from_json,
    readable_generation,
    remove_generation,
    shard_paths,
)
from gradattr.store.formats import NUMBER_FORMATS, NumberFormat, Vectors
from gradattr.store.locks import remove_locks
from gradattr.store.reader import Store, checkpoint_count, member_of, recorded_rows, shard_rows_of
from gradattr.store.resume import WritePlan
from gradattr.store.serialization import Damaged
from gradattr.store.shard import FACT_TYPES, RowFacts, ShardRows, encode_rows, pack_texts, spans, write_shard
from gradattr.utils.console import format_count, note
from gradattr.utils.files import remove_temporary_files, require_space, wrap_os_errors
from gradattr.utils.outputs import check_not_input, check_output, is_input, not_owned_error, protect_inputs


def export_dimension(store: Store, manifest: Manifest, dim: int, out: Path, scratch: Path | None = None) -> None:
    rows = shard_rows_of(store)
    assert rows is not None

    def tensors() -> dict[str, np.ndarray]:
        return {
            **row_tensors(store.facts(), rows.column("hash")),
            f"scale.{dim}": np.ones(len(store)),
            f"norm.{dim}": rows.column(f"norm.{dim}"),
            **_format_tensors(rows, dim, NUMBER_FORMATS[manifest.header.number_format]),
            **{ATTACHMENT_PREFIX + name: array for name, array in store.attachments.items()},
        }

    content = manifest.to_json() | {
        "checkpoint": rows.shards[0].checkpoint,
        "attached": manifest.attached_to(rows.shards[0].tensors),
        "series": checkpoint_count(store) > 1,
    }
    write_array(out, (len(store), dim), store.blocks(dim), "record", content, tensors, scratch)


def _format_tensors(rows: ShardRows, dim: int, number_format: NumberFormat) -> dict[str, np.ndarray]:
    """What exported floats need for their errors, and to become the same shards again."""
    exported = rows.shards[0].tensors.kind == "record"
    return {
        f"{name}.{dim}": rows.column(f"{name if exported else source}.{dim}")
        for name, source in number_format.record_columns.items()
    }


def row_tensors(facts: RowFacts, hashes: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that a record keeps about each row."""
    previews, ends = pack_texts(facts.preview)
    columns = {name: np.asarray(getattr(facts, name), dtype) for name, dtype in FACT_TYPES.items()}
    return columns | {
        "row": np.arange(len(hashes), dtype="<i8"),
        "hash": hashes,
        "preview": previews,
        "preview_end": ends,
    }


def prepare_output(
    out: Path,
    shape: tuple[int, ...],
    inputs: Sequence[str | Path],
    overwrite: bool,
    manifest: Manifest | None,
    *,
    named: bool = True,
) -> None:
    """Make ready to write the rows of `manifest`, or scores if it is None, unless something would be lost.

    `overwrite` gives up only the file that the user has `named`. One that goes beside it must be ours.
    """
    with protect_inputs(inputs):
        check_output(out, overwrite=True)
    _require_our_record(out)
    unchanged = not os.path.lexists(out) or is_unchanged_array(out)
    if not (named or unchanged):
        raise not_owned_error(out)
    if not overwrite and not (unchanged and _is_same_kind(out, manifest)):
        raise OutputExists(
            f"{out} was edited, or holds something else. Choose another --out, or pass --overwrite to replace it."
        )
    with wrap_os_errors(out):
        remove_temporary_files(out.parent)
        require_space(out, 4 * math.prod(shape), "Free some, or choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)


def _is_same_kind(out: Path, manifest: Manifest | None) -> bool:
    """Scores may replace scores, and an export an earlier export of the same rows."""
    if not record_path(out).exists():
        return not out.exists()
    try:
        record = Record(out)
    except Damaged:
        return False
    if not out.exists():
        return True
    return _holds(record, manifest) if manifest else record.tensors.kind == "scores"


def _holds(record: Record, manifest: Manifest) -> bool:
    content = record.tensors.content
    return (content.get("key"), content.get("rows_digest")) == (manifest.key, manifest.rows_digest)


def _require_our_record(array: Path) -> None:
    check_not_input(path := record_path(array))
    if os.path.lexists(path) and not is_our_file(path):
        raise not_owned_error(path)


@dataclass
class ExistingArrays:
    """What this run can keep of the .npy files under its name."""

    usable: np.ndarray  # for each row, whether every dimension holds it intact at the run's checkpoint
    finished: bool = True
    lost: int = 0  # rows on record that the files no longer hold
    rows: dict[int, ShardRows] = field(default_factory=dict)


def existing_arrays(plan: WritePlan) -> ExistingArrays:
    """Refuse files that this run may not replace, and find the rows that it need not compute. Changes nothing."""
    root = work_folder(plan.out)
    working = readable_generation(root, HEADER)
    begun = working.manifest if working and plan.is_same(working.manifest) and shard_paths(working.folder) else None
    found = ExistingArrays(np.ones(len(plan.hashes), bool))
    for (dim, checkpoint), path in array_paths(plan.out, plan.manifest.header).items():
        own = checkpoint == plan.checkpoint
        intact = np.zeros(len(plan.hashes), bool)
        record = _our_record(path, plan.overwrite)
        # An export that was cut off leaves this run's record beside the old array, and all rows in the work folder.
        exporting = bool(begun and record and _holds(record, begun))
        if plan.overwrite and path != plan.out and not exporting and path.exists() and not is_unchanged_array(path):
            raise not_owned_error(path)
        whole = False
        if record and not plan.overwrite:
            stored = manifest_from_json(record.tensors.content, record.tensors.path)
            plan.require_continues(stored, [record.tensors])
            held = record.intact()
            in_place = (record.width, record.tensors.content.get("checkpoint", 0)) == (dim, checkpoint)
            if not in_place or (record.was_edited(held) and not exporting):
                raise OutputExists(
                    f"{path} was edited or damaged: it is no longer the array that its record describes. "
                    "Choose another --out, or replace it with --overwrite."
                )
            intact[: len(held)] = held
            if own and held.any():
                found.rows[dim] = recorded_rows(record)[1]
            if own:
                found.lost = max(found.lost, int((~held).sum()))
            whole = bool(intact.all()) and record.has_recorded_layout()
            whole = whole and attachments_fit(record.tensors.path, stored.attached_to(record.tensors))
        found.usable &= intact | (not own)
        found.finished &= whole
    others = holds_rows(generation_folders(root)) and working is None
    if found.finished and root.exists() and not others and (working is None or plan.is_same(working.manifest)):
        found.finished = False  # going through the motions again clears the folder away
    return found


def reuse_rows(plan: WritePlan, existing: ExistingArrays, found: FolderState) -> bool:
    """Under the folder's lock, copy usable rows into the work folder. Says whether there were any."""
    wanted = existing.usable & ~found.covered(len(plan.hashes))[plan.checkpoint]
    if existing.lost:
        note(
            f"{plan.out} no longer holds {format_count(existing.lost, 'row')} of its record, which will be made again."
        )
    if not wanted.any():
        return False
    header, any_rows = plan.manifest.header, next(iter(existing.rows.values()))
    number_format = NUMBER_FORMATS[header.number_format]
    facts = any_rows.facts(np.arange(any_rows.count))
    for start, stop in spans(len(wanted), sum(header.projection.dims)):
        batches = []
        edges = start + np.flatnonzero(np.diff(wanted[start:stop], prepend=False, append=False))
        for first, last in edges.reshape(-1, 2).tolist():
            vectors = {dim: _restored(rows, dim, first, last, number_format) for dim, rows in existing.rows.items()}
            run = RowFacts(**{name: getattr(facts, name)[first:last] for name in (*FACT_TYPES, "preview")})
            batches.append(encode_rows(np.arange(first, last), plan.hashes[first:last], vectors, run, number_format))
        if batches:
            write_shard(found.generation.folder, plan.shard_label(found.generation.manifest.key), batches)
    return True


def _restored(rows: ShardRows, dim: int, start: int, stop: int, number_format: NumberFormat) -> Vectors:
    names = list(number_format.record_columns)
    columns = rows.shards[0].tensors.read_spans([f"{name}.{dim}" for name in names], start, stop)
    return number_format.restored(rows.block(dim, start, stop), dict(zip(names, columns, strict=True)))


def export_work_folder(store: Store, generation: Generation) -> None:
    """Under the folder's lock, export a complete work folder and empty it."""
    out, root, manifest = store.path, work_folder(store.path), generation.manifest
    paths = array_paths(out, manifest.header)
    # First, since only the old record of NAME.npy names them.
    for path in _collected_with(out):
        if path not in paths.values() and not is_input(path):
            path.unlink(missing_ok=True)
            record_path(path).unlink()
    # NAME.npy comes last, so that its presence means that the others are there.
    for (dim, checkpoint), path in reversed(paths.items()):
        export_dimension(member_of(store, checkpoint), manifest, dim, path, scratch=root)
    for folder in generation_folders(root):
        remove_generation(folder)
    for name in (NEXT_HEADER, HEADER):
        (root / name).unlink(missing_ok=True)
    remove_temporary_files(root, alone=True)
    remove_locks(root)


def _our_record(path: Path, overwrite: bool) -> Record | None:
    if not os.path.lexists(path) and not os.path.lexists(record_path(path)):
        return None
    if path.is_dir() or not record_path(path).is_file():
        raise OutputExists(
            f"{path} exists with no record of being gradattr's, so it is left alone, even with --overwrite. "
            "Choose another --out, or remove it yourself."
        )
    check_not_input(path)
    _require_our_record(path)
    try:
        record = Record(path)
        if record.tensors.kind == "record" and path.exists():
            recorded_rows(record)
    except Damaged as error:
        if overwrite:
            return None
        raise OutputExists(
            f"{error.path} is damaged ({error.cause}), so {path} cannot be checked. Collect it again with --overwrite."
        ) from None
    if not path.exists():
        return None  # the user deleted the result, and its record alone protects nothing
    if record.tensors.kind == "scores" and not overwrite:
        raise OutputExists(f"{path} holds scores. Choose another --out, or replace it with --overwrite.")
    return record


def _collected_with(out: Path) -> list[Path]:
    """The files of the other dimensions and checkpoints of the result that `out` holds now."""
    try:
        record = Record(out)
        stored = manifest_from_json(record.tensors.content, record.tensors.path)
    except (GradattrError, FileNotFoundError):
        return []
    paths = []
    for path in list(array_paths(out, stored.header).values())[1:]:
        with suppress(GradattrError, FileNotFoundError):
            beside = Record(path)
            same = manifest_from_json(beside.tensors.content, beside.tensors.path) == stored
            if same and not beside.was_edited(beside.intact()):
                paths.append(path)
    return paths
