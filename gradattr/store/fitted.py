"""A transform that an earlier run fitted for the same result. A new fit would differ from it by rounding."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradattr.store import folder, joining
from gradattr.store.documents import Damaged, array_digest
from gradattr.store.folder import HEADER, NEXT_HEADER, Identity
from gradattr.store.header import Header
from gradattr.store.plan import Plan
from gradattr.store.reader import as_path, read_attachments
from gradattr.store.record import Record, is_npy, record_path, work_folder


def earlier_fit(
    out: str | os.PathLike[str], header: Header, hashes: np.ndarray, overwrite: bool
) -> dict[str, np.ndarray] | None:
    """The attachments at `out`, if a run with this header and these rows would go on with them.

    A result that such a run could not go on with is refused here, before anything is fitted in vain.
    """
    out, hashes = as_path(out), np.array(hashes, "<u8")
    for stored, attachments, holds_rows in _results(out):
        fitted = stored.header.checkpoints[0].optimizer if stored.header.transform == header.transform else None
        own = replace(header, checkpoints=(replace(header.checkpoints[0], optimizer=fitted),))
        identity = Identity(own, "", len(hashes), array_digest(hashes), stored.attachments)
        plan = Plan(out, identity, hashes, {}, overwrite, (1, 1), 0, stored.attachments)
        if plan.is_same(stored) if overwrite else plan.continues(stored):
            with suppress(Damaged):
                return read_attachments(attachments, stored.attachments)
        elif holds_rows and not overwrite:
            plan.require_continues(stored, [])
    return None


def _results(out: Path) -> Iterator[tuple[Identity, Path, bool]]:
    """Each with the file of its attachments, and whether it has rows yet. The newest comes first."""
    root = work_folder(out) if is_npy(out) else out
    joining.require_ours(root)
    for name in (NEXT_HEADER, HEADER) if root.is_dir() else ():
        if generation := joining.readable_generation(root, name):
            holds_rows = name == HEADER and bool(folder.shard_paths(generation.folder))
            yield generation.identity, generation.attachments_path(0), holds_rows
    if is_npy(out) and record_path(out).exists():
        with suppress(Damaged):
            tensors = Record(out).tensors
            if "header" in tensors.content:  # a record of scores has none, and the writer refuses it
                yield folder.identity_from_json(tensors.content, tensors.path), tensors.path, True
