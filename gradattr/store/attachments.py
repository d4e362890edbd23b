"""Attachments are the tensors that a transform keeps with a store, such as Adam's scale or a K-FAC fit.

Targets that are collected later need the same tensors. A folder keeps them in a file beside its shards, and a .npy
file keeps them in its record.
"""

from pathlib import Path

import numpy as np

from gradattr.store.serialization import Damaged, TensorFile, array_digest, digest, write_tensors
from gradattr.utils.files import atomic_write

ATTACHMENT_PREFIX = "attachment."


def attachments_digest(attachments: dict[str, np.ndarray]) -> str | None:
    if not attachments:
        return None
    return digest({name: [array.dtype.str, array.shape, array_digest(array)] for name, array in attachments.items()})


def write_attachments(path: Path, attachments: dict[str, np.ndarray]) -> None:
    with atomic_write(path) as file:
        write_tensors(file, "attachments", {}, {ATTACHMENT_PREFIX + name: array for name, array in attachments.items()})


def load_attachments(path: Path) -> dict[str, np.ndarray]:
    if not path.exists():
        raise Damaged(path, "it is missing")
    tensors = TensorFile(path, "attachments", "record")
    names = [name for name in tensors.entries if name.startswith(ATTACHMENT_PREFIX)]
    return {name.removeprefix(ATTACHMENT_PREFIX): tensors.read(name) for name in names}


def read_attachments(path: Path, expected_digest: str | None) -> dict[str, np.ndarray]:
    """Load attachments and check them against the store's digest, which is None if the store has none."""
    if expected_digest is None:
        return {}
    attachments = load_attachments(path)
    if attachments_digest(attachments) != expected_digest:
        raise Damaged(path, "its attachments belong to another store")
    return attachments


def attachments_match(path: Path, expected_digest: str | None) -> bool:
    try:
        read_attachments(path, expected_digest)
    except Damaged:
        return False
    return True
