"""Decides whether a writer creates, resumes, appends to or replaces the store in a folder, and prepares the folder.

`Writer` calls these functions. Those that change the folder need the folder's lock (see locks.py).
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import is_npy
from gradattr.store.attachments import attachments_match, write_attachments
from gradattr.store.shard_folder import (
    HEADER,
    NEXT_HEADER,
    ShardFolder,
    has_shards,
    is_store_file,
    is_store_folder,
    missing_header_error,
    next_shard_folder,
    read_header_file,
    remove_shard_folder,
    replaced_shard_folders,
    shard_paths,
)
from gradattr.store.write_plan import WritePlan
from gradattr.utils.console import note
from gradattr.utils.files import remove_temporary_files, sync_folder
from gradattr.utils.outputs import not_owned_error


def check_store_or_absent(root: Path) -> None:
    if os.path.lexists(root) and not is_store_folder(root):
        raise OutputExists(
            f"{root} exists and is not a gradattr store, so it is left alone, even with --overwrite. "
            "Choose another --out, or remove it yourself."
        )


def is_finished(root: Path, plan: WritePlan) -> bool:
    """Return whether the folder already holds the planned store, intact and with nothing left to clean up."""
    folder = read_header_file(root)
    if folder is None or not plan.matches(folder.manifest) or replaced_shard_folders(root):
        return False
    folder.open_shards()
    if not (folder.is_complete and has_attachments(folder)):
        return False
    folder.verify(plan.part_mask())
    return folder.is_complete and plan.first_changed_row([shard.tensors for shard in folder.shards]) is None


def has_attachments(folder: ShardFolder) -> bool:
    return all(
        attachments_match(folder.attachments_path(checkpoint), folder.attachments_digest(checkpoint))
        for checkpoint in folder.manifest.checkpoints
    )


def prepare_shard_folder(root: Path, plan: WritePlan, other_writers: bool) -> ShardFolder:
    """Return the folder for this run's shards, with the shards that it already has. Needs the folder's lock."""
    folder = _choose_shard_folder(root, plan, other_writers)
    for path in replaced_shard_folders(root):
        remove_shard_folder(path)
    remove_temporary_files(root, alone=not other_writers)
    remove_temporary_files(folder.path, alone=not other_writers)
    plan.check_disk_space(int(folder.stored_mask(len(plan.hashes)).sum()))
    folder.path.mkdir(exist_ok=True)
    sync_folder(root)
    delete_damaged_files(folder)
    if folder.manifest.rows < plan.manifest.rows:
        note(f"{plan.out}: appending {plan.manifest.rows - folder.manifest.rows:,} new rows.")
        folder.manifest = replace(plan.manifest, key=folder.manifest.key)
        folder.write_header(HEADER)
    attachments_path = folder.attachments_path(plan.checkpoint)
    if not attachments_match(attachments_path, plan.attachments_digest):
        if os.path.lexists(attachments_path) and not is_store_file(attachments_path):
            raise not_owned_error(attachments_path)
        write_attachments(attachments_path, plan.attachments)
    return folder


def delete_damaged_files(folder: ShardFolder) -> None:
    for error in folder.damaged:
        with suppress(FileNotFoundError):  # another writer may have deleted it
            if not is_store_file(error.path) and error.path.exists():
                raise not_owned_error(error.path)
        note(f"{error.path} is damaged ({error.cause}), so its content will be collected again.")
        error.path.unlink(missing_ok=True)
    folder.damaged.clear()


def make_current(root: Path, folder: ShardFolder) -> None:
    """Switch the store to a complete folder of shards, and delete the older ones. Needs the folder's lock."""
    replacement = read_header_file(root, NEXT_HEADER)
    if replacement and replacement.path == folder.path:
        os.replace(root / NEXT_HEADER, root / HEADER)
        sync_folder(root)
    for path in replaced_shard_folders(root):
        remove_shard_folder(path)


def _choose_shard_folder(root: Path, plan: WritePlan, other_writers: bool) -> ShardFolder:
    """Return an existing folder of shards to continue, or start a new one."""
    current = read_header_file(root)
    if not plan.overwrite:
        if current and (other_writers or plan.continues(current.manifest) or shard_paths(current.path)):
            return _open_to_continue(current, plan)
        if not current and has_shards(root):
            raise missing_header_error(root)
        return _start_shard_folder(root, plan, HEADER, current)  # no rows are stored, so nothing is lost

    # Even with --overwrite, an unfinished run with the same settings is resumed. Otherwise the parts of one run, or
    # a restarted job, would delete each other's work.
    replacement = read_header_file(root, NEXT_HEADER)
    for folder in (replacement, current):
        if folder and plan.matches(folder.manifest):
            with suppress(GradattrError):  # if its shards do not match, start a new folder
                _open_to_continue(folder, plan)
                if folder is replacement or is_npy(plan.out) or not folder.is_complete:
                    return folder
    if other_writers and (replacement or not current or not plan.matches(current.manifest)):
        raise GradattrError(
            f"{plan.out} is in use by a run with other settings. Wait for it or stop it, or choose another --out."
        )
    if not (current and has_shards(root)):
        return _start_shard_folder(root, plan, HEADER, current)
    folder = _start_shard_folder(root, plan, NEXT_HEADER, replacement)
    if replacement:
        remove_shard_folder(replacement.path)
    return folder


def _open_to_continue(folder: ShardFolder, plan: WritePlan) -> ShardFolder:
    stored = folder.open_shards().manifest
    if folder.row_count > len(plan.hashes):
        stored = replace(stored, rows=folder.row_count)
    plan.check_continues(stored, [shard.tensors for shard in folder.shards])
    return folder


def _start_shard_folder(root: Path, plan: WritePlan, header_name: str, previous: ShardFolder | None) -> ShardFolder:
    """Write a header that names a new folder of shards. `previous` is what that header has named so far."""
    plan.check_disk_space()
    folder = ShardFolder(next_shard_folder(root), plan.manifest)
    try:
        # NFS may not yet show a header that another machine has just written, and that header must not be replaced.
        folder.write_header(header_name, new=previous is None)
    except FileExistsError:
        raise GradattrError(f"Another part has just started to write {root}. Rerun this command in a minute.") from None
    return folder
