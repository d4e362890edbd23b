"""What a run means to write, and what it does with what is there: it creates, resumes, appends or replaces."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import (
    ATTACHMENT_PREFIX,
    Record,
    attachments_fit,
    attachments_in,
    checkpoint_path,
    is_npy,
    read_attachments,
    record_path,
    shards_root,
)
from gradattr.store.compare import resume_differences, resume_key
from gradattr.store.directory import (
    HEADER,
    NEXT_HEADER,
    FolderState,
    Generation,
    Manifest,
    generation_folders,
    holds_rows,
    is_our_file,
    is_our_header,
    is_ours,
    manifest_from_json,
    new_generation_folder,
    read_generation,
    readable_generation,
    remove_generation,
    scan_folder,
    shard_paths,
    superseded_folders,
    write_append,
    write_header,
)
from gradattr.store.formats import NUMBER_FORMATS
from gradattr.store.header import Header
from gradattr.store.paths import as_path
from gradattr.store.serialization import Damaged, TensorFile, array_digest, write_tensors
from gradattr.utils.console import format_count, note
from gradattr.utils.files import atomic_write, remove_temporary_files, require_space, sync_folder
from gradattr.utils.outputs import not_owned_error

_FACT_BYTES = 500  # a row's columns and a typical preview


def bytes_needed(header: Header, rows: int, out: str | PathLike[str]) -> int:
    """The most disk that collecting takes at one time. For a .npy file, the shards and the array exist together."""
    row_bytes = shard_row_bytes(header) + (_array_row_bytes(header) if is_npy(Path(out)) else 0)
    return len(header.checkpoints) * rows * row_bytes


def shard_row_bytes(header: Header) -> int:
    return sum(map(NUMBER_FORMATS[header.number_format].row_bytes, header.projection.dims)) + _FACT_BYTES


def _array_row_bytes(header: Header) -> int:
    return sum(4 * dim + _FACT_BYTES for dim in header.projection.dims)


@dataclass(frozen=True)
class WritePlan:
    """What one writer means to write."""

    out: Path
    manifest: Manifest
    hashes: np.ndarray
    attachments: dict[str, np.ndarray]
    overwrite: bool
    part: tuple[int, int]
    checkpoint: int
    attached: str | None  # digest of `attachments`

    def shard_label(self, key: str) -> dict[str, Any]:
        number_format = self.manifest.header.number_format
        return {"key": key, "checkpoint": self.checkpoint, "attached": self.attached, "number_format": number_format}

    def rows_from_objects(self) -> np.ndarray:
        """A mask. Parts interleave, which balances them and keeps each row in its part when rows are appended."""
        mask = np.zeros(len(self.hashes), bool)
        mask[self.part[0] - 1 :: self.part[1]] = True
        return mask

    def is_same(self, stored: Manifest) -> bool:
        return stored.rows == self.manifest.rows and self.continues(stored)

    def continues(self, stored: Manifest) -> bool:
        """Whether the stored result is this one, or its first rows."""
        return (
            not resume_differences(stored, self.manifest, str(self.out))
            and array_digest(self.hashes[: stored.rows]) == stored.rows_digest
        )

    def require_continues(self, stored: Manifest, held: Sequence[TensorFile]) -> None:
        """Refuse, with both values, a stored result that this run cannot go on with. `held` are its shards."""
        lines = resume_differences(stored, self.manifest, str(self.out))
        own = (tensors for tensors in held if tensors.content.get("checkpoint", 0) == self.checkpoint)
        if not lines and (others := {stored.attached_to(tensors) for tensors in own} - {self.attached}):
            lines.append(f"  attachments: {others.pop()} in {self.out}, but {self.attached} in this run")
        changed = self.first_changed_row(held)
        if stored.rows > len(self.hashes) or changed is not None or not (lines or self.continues(stored)):
            lines.append(
                f"  data: {_rows_of(stored)} in {self.out}, but {_rows_of(self.manifest)} in this run"
                + ("" if changed is None else f"; row {changed} is the first stored one whose tokens or labels differ")
            )
        if lines:
            remedy = "Repeat its settings to go on with it, choose another --out, or replace it with --overwrite."
            raise OutputExists("\n".join([f"{self.out} was collected with other settings:", *lines, remedy]))

    def first_changed_row(self, held: Sequence[TensorFile]) -> int | None:
        changed = []
        for tensors in held:
            rows = tensors.read("row")
            known = rows < len(self.hashes)
            changed += rows[known][tensors.read("hash")[known] != self.hashes[rows[known]]][:1].tolist()
        return min(changed, default=None)

    def require_space(self, held: int = 0) -> None:
        """For the whole series, of which shards hold this many rows already."""
        header, attached = self.manifest.header, sum(array.nbytes for array in self.attachments.values())
        rows, attached = len(self.hashes) * len(header.checkpoints), attached * len(header.checkpoints)
        needed = (rows - held) * shard_row_bytes(header) + (0 if held else attached)
        if is_npy(self.out):
            needed += rows * _array_row_bytes(header) + attached * len(header.projection.dims)
        require_space(self.out, needed, "Free some, choose another --out, or store fewer rows or dimensions.")


def _rows_of(manifest: Manifest) -> str:
    return f"{format_count(manifest.rows, 'row')} (content {manifest.rows_digest})"


def require_ours(root: Path) -> None:
    if os.path.lexists(root) and not is_ours(root):
        raise OutputExists(
            f"{root} exists and is not a gradattr store, so it is left alone, even with --overwrite. "
            "Choose another --out, or remove it yourself."
        )


def is_finished(root: Path, plan: WritePlan) -> bool:
    """Whether the folder already holds this result, whole and with nothing to tidy. Changes nothing."""
    current = readable_generation(root, HEADER)
    if not current or not plan.is_same(current.manifest) or superseded_folders(root):
        return False
    found = scan_folder(current)
    if not has_attachments(found):
        return False
    if found.complete:
        found.verify(plan.rows_from_objects())
    return found.complete and plan.first_changed_row([shard.tensors for shard in found.shards]) is None


def join_folder(root: Path, plan: WritePlan, others_alive: bool) -> FolderState:
    """Under the folder's lock, make the folder ready for this run's shards, and say which it has."""
    found = _decide(root, plan, others_alive)
    for leftover in superseded_folders(root):
        remove_generation(leftover)
    remove_temporary_files(root, alone=not others_alive)
    remove_temporary_files(found.generation.folder, alone=not others_alive)
    plan.require_space(int(found.covered(len(plan.hashes)).sum()))
    found.generation.folder.mkdir(exist_ok=True)
    sync_folder(root)
    drop_damaged(found)
    if found.generation.manifest.rows < plan.manifest.rows:
        note(f"{plan.out}: appending {plan.manifest.rows - found.generation.manifest.rows:,} new rows.")
        found.generation = write_append(found.generation, replace(plan.manifest, key=found.generation.manifest.key))
    if not attachments_fit(place := found.generation.attachments_path(plan.checkpoint), plan.attached):
        if os.path.lexists(place) and not is_our_file(place):
            raise not_owned_error(place)
        with atomic_write(place) as file:
            tensors = {ATTACHMENT_PREFIX + name: array for name, array in plan.attachments.items()}
            write_tensors(file, "attachments", {}, tensors)
    return found


def drop_damaged(found: FolderState) -> None:
    for error in found.damaged:
        with suppress(FileNotFoundError):  # another writer may have dropped it
            if not is_our_file(error.path) and error.path.exists():
                raise not_owned_error(error.path)
        note(f"{error.path} is damaged ({error.cause}), so what it held will be collected again.")
        error.path.unlink(missing_ok=True)
    found.damaged.clear()


def has_attachments(found: FolderState) -> bool:
    path_of = found.generation.attachments_path
    return all(attachments_fit(path_of(at), found.attached(at)) for at in found.generation.manifest.checkpoints)


def promote(root: Path, generation: Generation) -> None:
    """Under the folder's lock, make a complete generation the store by one rename, so there is always a result."""
    staged = readable_generation(root, NEXT_HEADER)
    if staged and staged.folder == generation.folder:
        os.replace(root / NEXT_HEADER, root / HEADER)
        sync_folder(root)
    for leftover in superseded_folders(root):
        remove_generation(leftover)


def _decide(root: Path, plan: WritePlan, others_alive: bool) -> FolderState:
    """Continue the shards that are there, or start a new folder of them."""
    headers = _read_headers(root)
    current, staged = headers.get(HEADER), headers.get(NEXT_HEADER)
    has_rows = holds_rows(generation_folders(root))
    if not plan.overwrite:
        if current and (others_alive or plan.continues(current.manifest) or holds_rows([current.folder])):
            _require_continues(plan, found := scan_folder(current))
            return found
        if not current and has_rows:
            raise OutputExists(
                f"{root / HEADER} is missing or damaged. Put it back, or collect the store again with --overwrite. "
                "On a shared disk, if another part has only just started, rerun this command in a minute."
            )
        return _start(root, plan, HEADER, headers)  # a run that stored nothing leaves nothing to protect
    # An unfinished run of the same settings is resumed, or parts and restarted jobs would wipe each other's work.
    for generation in (staged, current):
        if generation and plan.is_same(generation.manifest):
            with suppress(GradattrError):  # shards that do not belong are one more reason to start afresh
                _require_continues(plan, found := scan_folder(generation))
                if generation is staged or is_npy(plan.out) or not found.complete:
                    return found
    if others_alive and (staged or not current or not plan.is_same(current.manifest)):
        raise GradattrError(
            f"{plan.out} is in use by a run with other settings. Wait for it or stop it, or choose another --out."
        )
    return _start(root, plan, NEXT_HEADER if current and has_rows else HEADER, headers)


def _read_headers(root: Path) -> dict[str, Generation | None]:
    """Those that exist, by name. A damaged one is None."""
    headers: dict[str, Generation | None] = {}
    for name in (HEADER, NEXT_HEADER):
        try:
            if generation := read_generation(root, name):
                headers[name] = generation
        except Damaged:
            if not is_our_header(root / name):
                raise not_owned_error(root / name) from None
            headers[name] = None
    return headers


def _start(root: Path, plan: WritePlan, name: str, headers: dict[str, Generation | None]) -> FolderState:
    plan.require_space()
    generation = Generation(plan.manifest, new_generation_folder(root, *headers.values()))
    try:
        # NFS may not show a header that another machine has just written, and that one must not be replaced.
        write_header(generation, name, new=name not in headers)
    except FileExistsError:
        raise GradattrError(f"Another part has just started to write {root}. Rerun this command in a minute.") from None
    if name == NEXT_HEADER and (abandoned := headers.get(name)):
        remove_generation(abandoned.folder)
    return FolderState(generation)


def _require_continues(plan: WritePlan, found: FolderState) -> None:
    stored = found.generation.manifest
    if found.rows > len(plan.hashes):
        stored = replace(stored, rows=found.rows)
    plan.require_continues(stored, [shard.tensors for shard in found.shards])


def earlier_fit(
    out: str | os.PathLike[str], header: Header, hashes: np.ndarray, overwrite: bool
) -> dict[str, np.ndarray] | None:
    """The attachments at `out`, if a run with this header and these rows would go on with them.

    That is a transform that an earlier run fitted, from which a new fit would differ by rounding.
    A result that such a run could not go on with is refused here, before anything is fitted in vain.
    """
    out, hashes = as_path(out), np.array(hashes, "<u8")
    for stored, attachments, has_rows in _results(out, 0, len(header.checkpoints)):
        fitted = stored.header.checkpoints[0].optimizer if stored.header.transform == header.transform else None
        own = replace(header, checkpoints=tuple(replace(item, optimizer=fitted) for item in header.checkpoints))
        manifest = Manifest(own, "", len(hashes), array_digest(hashes), stored.attachments)
        plan = WritePlan(out, manifest, hashes, {}, overwrite, (1, 1), 0, stored.attachments)
        if plan.is_same(stored) if overwrite else plan.continues(stored):
            with suppress(Damaged):
                return read_attachments(attachments, fitted)
        elif has_rows and not overwrite:
            plan.require_continues(stored, [])
    return None


def earlier_rounding(
    out: Path, header: Header, checkpoint: int, attachments: dict[str, np.ndarray]
) -> dict[str, np.ndarray] | None:
    """The attachments at `out`, if they are these but for rounding. torch's square root differs from CPU to CPU."""
    for stored, path, _ in _results(out, checkpoint, len(header.checkpoints)):
        if resume_key(stored.header) == resume_key(header) and path.is_file():
            with suppress(Damaged):
                kept = attachments_in(path)
                if kept.keys() == attachments.keys() and all(_is_close(kept[key], attachments[key]) for key in kept):
                    return kept
    return None


def _is_close(left: np.ndarray, right: np.ndarray) -> bool:
    return left.shape == right.shape and left.dtype == right.dtype and np.allclose(left, right, rtol=1e-6, atol=0)


def _results(out: Path, checkpoint: int = 0, count: int = 1) -> Iterator[tuple[Manifest, Path, bool]]:
    """Each with the file of its attachments, and whether it has rows yet. The newest comes first."""
    root = shards_root(out)
    require_ours(root)
    for name in (NEXT_HEADER, HEADER) if root.is_dir() else ():
        if generation := readable_generation(root, name):
            has_rows = name == HEADER and bool(shard_paths(generation.folder))
            yield generation.manifest, generation.attachments_path(checkpoint), has_rows
    if is_npy(out) and record_path(array := checkpoint_path(out, checkpoint, count)).exists():
        with suppress(Damaged):
            tensors = Record(array).tensors
            if "header" in tensors.content:  # a record of scores has none, and the writer refuses it
                yield manifest_from_json(tensors.content, tensors.path), tensors.path, True
