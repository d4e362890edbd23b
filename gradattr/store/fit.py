"""Finds the tensors that an earlier run computed for a transform, so that collection can reuse them.

Computing a K-FAC fit or Adam's scale again gives slightly different numbers, and a store's rows must share them.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.array_record import ArrayRecord, checkpoint_path, is_npy, record_path, shards_root
from gradattr.store.attachments import attachments_digest, load_attachments, read_attachments
from gradattr.store.compare import resume_key
from gradattr.store.header import Header
from gradattr.store.paths import as_path
from gradattr.store.reader import Store, open_store, read_header
from gradattr.store.resume import check_store_or_absent
from gradattr.store.serialization import Damaged, array_digest
from gradattr.store.shard_folder import HEADER, NEXT_HEADER, Manifest, read_header_file, shard_paths
from gradattr.store.write_plan import WritePlan


def read_fit(like: str | Store) -> dict[str, np.ndarray]:
    """Return the K-FAC or EK-FAC fit that a store was made with.

    Only the store of the training rows holds the fit. A store of targets records that store's path, and if the two
    have been moved together, the fit is found beside the targets.
    """
    store = open_store(like)
    header = read_header(store)
    recorded_path = Path(header.settings.get("fit") or store.path)
    for path in (recorded_path, store.path.with_name(recorded_path.name)):
        try:
            fit = open_store(path).checkpoint(0).attachments
        except GradattrError:
            if "fit" not in header.settings:
                raise
            continue
        if attachments_digest(fit) == header.checkpoints[0].optimizer:
            return fit
    raise GradattrError(
        f"{store.path} needs the fit of {header.transform} that was kept in {recorded_path}, and it is not there. "
        "Name the store of the training rows instead."
    )


def find_stored_fit(
    out: str | os.PathLike[str], header: Header, hashes: np.ndarray, overwrite: bool
) -> dict[str, np.ndarray] | None:
    """Return the fit that is stored at `out`, if a run with this header and these rows would resume that store.

    If the run would be refused, the error is raised here, before any time is spent on a new fit.
    """
    out, hashes = as_path(out), np.array(hashes, "<u8")
    for stored, attachments_path, has_rows in _existing_stores(out, 0, len(header.checkpoints)):
        fit_digest = stored.header.checkpoints[0].optimizer if stored.header.transform == header.transform else None
        checkpoints = tuple(replace(checkpoint, optimizer=fit_digest) for checkpoint in header.checkpoints)
        header_with_fit = replace(header, checkpoints=checkpoints)
        manifest = Manifest(header_with_fit, "", len(hashes), array_digest(hashes), stored.attachments)
        plan = WritePlan(out, manifest, hashes, overwrite, {}, stored.attachments)
        would_resume = plan.matches(stored) if overwrite else plan.continues(stored)
        if would_resume:
            with suppress(Damaged):
                return read_attachments(attachments_path, fit_digest)
        elif has_rows and not overwrite:
            plan.check_continues(stored, [])
    return None


def prefer_stored_attachments(
    out: Path, header: Header, checkpoint: int, attachments: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the attachments at `out` if they equal these apart from rounding, and otherwise these.

    Adam's scale needs this, because the last bit of torch's square root differs between CPUs.
    """
    for manifest, path, _ in _existing_stores(out, checkpoint, len(header.checkpoints)):
        if resume_key(manifest.header) != resume_key(header):
            continue
        with suppress(Damaged):
            stored = load_attachments(path)
            if stored.keys() == attachments.keys() and all(_is_close(stored[key], attachments[key]) for key in stored):
                return stored
    return attachments


def _is_close(left: np.ndarray, right: np.ndarray) -> bool:
    return left.shape == right.shape and left.dtype == right.dtype and np.allclose(left, right, rtol=1e-6, atol=0)


def _existing_stores(out: Path, checkpoint: int, checkpoint_count: int) -> Iterator[tuple[Manifest, Path, bool]]:
    """Yield the manifest and attachments file of each store at `out`, newest first, and whether it has rows to lose."""
    root = shards_root(out)
    check_store_or_absent(root)
    if root.is_dir():
        for name in (NEXT_HEADER, HEADER):
            if folder := read_header_file(root, name):
                has_rows = name == HEADER and bool(shard_paths(folder.path))
                yield folder.manifest, folder.attachments_path(checkpoint), has_rows
    if not is_npy(out):
        return
    array = checkpoint_path(out, checkpoint, checkpoint_count)
    if record_path(array).exists():
        with suppress(Damaged):
            record = ArrayRecord(array)
            if record.tensors.kind == "record":  # the writer reports scores
                yield record.manifest(), record.tensors.path, True
