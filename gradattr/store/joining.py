"""How a writer joins a folder: it creates, resumes, appends to or replaces what is there, or is refused."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.store import folder
from gradattr.store.documents import Damaged
from gradattr.store.files import atomic, sweep, sync_folder
from gradattr.store.folder import HEADER, NEXT_HEADER, Generation, Survey
from gradattr.store.plan import Plan
from gradattr.store.reader import attachments_fit
from gradattr.store.record import ATTACHMENT_PREFIX, is_npy
from gradattr.store.tensors import write_tensors


def require_ours(root: Path) -> None:
    if os.path.lexists(root) and not folder.is_ours(root):
        raise GradattrError(
            f"{root} exists and is not a gradattr store, so it is left alone, even with --overwrite. "
            "Choose another --out, or remove it yourself."
        )


def is_finished(root: Path, plan: Plan) -> bool:
    """Whether the folder already holds this result, whole and with nothing to tidy. Changes nothing."""
    current = readable_generation(root, HEADER)
    if not current or not plan.is_same(current.identity) or _leftovers(root):
        return False
    found = folder.survey(current)
    if not has_attachments(found):
        return False
    if found.complete:
        found.verify(plan.own_rows())
    return found.complete and plan.first_changed_row([shard.tensors for shard in found.shards]) is None


def join(root: Path, plan: Plan, others_alive: bool) -> Survey:
    """Inside the gate, make the folder ready for this run's shards, and say which it has."""
    current = readable_generation(root, HEADER)
    found = (
        _replace(root, plan, current, others_alive) if plan.overwrite else _resume(root, plan, current, others_alive)
    )
    for leftover in _leftovers(root):
        folder.remove_generation(leftover)
    sweep(root, alone=not others_alive)
    sweep(found.generation.folder, alone=not others_alive)
    plan.require_space(int(found.covered(len(plan.hashes)).sum()))
    found.generation.folder.mkdir(exist_ok=True)
    sync_folder(root)
    drop_damaged(found)
    if found.generation.identity.rows < plan.identity.rows:
        note(f"{plan.out}: appending {plan.identity.rows - found.generation.identity.rows:,} new rows.")
        found.generation = folder.write_append(
            found.generation, replace(plan.identity, key=found.generation.identity.key)
        )
    if not attachments_fit(place := found.generation.attachments_path(plan.checkpoint), plan.attached):
        with atomic(place) as file:
            tensors = {ATTACHMENT_PREFIX + name: array for name, array in plan.attachments.items()}
            write_tensors(file, "attachments", {}, tensors)
    return found


def drop_damaged(found: Survey) -> None:
    for error in found.damaged:
        note(f"{error.path} is damaged ({error.cause}), so what it held will be collected again.")
        error.path.unlink(missing_ok=True)
    found.damaged.clear()


def has_attachments(found: Survey) -> bool:
    path_of = found.generation.attachments_path
    return all(attachments_fit(path_of(at), found.attached(at)) for at in found.generation.identity.checkpoints)


def promote(root: Path, generation: Generation) -> None:
    """Inside the gate, make a complete generation the store. One rename does it, so there is always a result."""
    staged = readable_generation(root, NEXT_HEADER)
    if staged and staged.folder == generation.folder:
        os.replace(root / NEXT_HEADER, root / HEADER)
        sync_folder(root)
    for leftover in _leftovers(root):
        folder.remove_generation(leftover)


def readable_generation(root: Path, name: str) -> Generation | None:
    with suppress(Damaged):
        return folder.read_generation(root, name)
    return None


def _resume(root: Path, plan: Plan, current: Generation | None, others_alive: bool) -> Survey:
    if current is None:
        return _restore_header(root, plan) or _start(root, plan, HEADER)
    if not plan.continues(current.identity) and not others_alive and not _holds_rows([current.folder]):
        return _start(root, plan, HEADER)  # a run that never got going leaves nothing to protect
    found = folder.survey(current)
    _require_continues(plan, found)
    return found


def _replace(root: Path, plan: Plan, current: Generation | None, others_alive: bool) -> Survey:
    # An unfinished run of the same settings is resumed, or parts and restarted jobs would wipe each other's work.
    for generation in (readable_generation(root, NEXT_HEADER), current):
        if generation and plan.is_same(generation.identity):
            with suppress(GradattrError):  # shards that do not belong are one more reason to start afresh
                found = folder.survey(generation)
                _require_continues(plan, found)
                if generation is not current or is_npy(plan.out) or not found.complete:
                    return found
    if others_alive and (current is None or not plan.is_same(current.identity) or (root / NEXT_HEADER).exists()):
        raise GradattrError(
            f"{plan.out} is in use by a run with other settings. Wait for it or stop it, or choose another --out."
        )
    return _start(root, plan, NEXT_HEADER if _holds_rows(folder.generation_folders(root)) else HEADER)


def _start(root: Path, plan: Plan, name: str) -> Survey:
    plan.require_space()
    named = [readable_generation(root, name) for name in (HEADER, NEXT_HEADER)]
    generation = Generation(plan.identity, folder.new_generation_folder(root, *named))
    folder.write_header(generation, name)
    return Survey(generation)


def _restore_header(root: Path, plan: Plan) -> Survey | None:
    """Shards repeat the key of their settings, so a lost header can be written again by the run that made them."""
    held = [path for path in folder.generation_folders(root) if folder.shard_paths(path)]
    if not held:
        return None
    try:
        found = folder.survey(Generation(plan.identity, held[0]))
        _require_continues(plan, found)
    except GradattrError:
        found = None
    if not found or not found.shards or len(held) > 1:
        raise GradattrError(
            f"{root / HEADER} is missing or damaged, and the shards beside it are not this run's. "
            "Repeat the command that made them, choose another --out, or replace them with --overwrite."
        )
    note(f"{root / HEADER} was missing or damaged, and has been written again.")
    folder.write_header(found.generation, HEADER)
    return found


def _require_continues(plan: Plan, found: Survey) -> None:
    stored = found.generation.identity
    if found.rows > len(plan.hashes):
        stored = replace(stored, rows=found.rows)
    plan.require_continues(stored, [shard.tensors for shard in found.shards])


def _leftovers(root: Path) -> list[Path]:
    """Folders of shards that no header names. Without a readable header, nothing can be called left over."""
    named = [readable_generation(root, name) for name in (HEADER, NEXT_HEADER)]
    kept = {generation.folder for generation in named if generation}
    return [path for path in folder.generation_folders(root) if named[0] and path not in kept]


def _holds_rows(folders: Iterable[Path]) -> bool:
    return any(map(folder.shard_paths, folders))
