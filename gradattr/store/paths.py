"""What a path holds. Every verb asks here before it opens one."""

import os
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from gradattr.config.score import TABLE_SUFFIXES
from gradattr.errors import GradattrError
from gradattr.store.array_record import Record, array_paths, is_npy, record_path, work_folder
from gradattr.store.arrays import features_in, is_foreign_folder
from gradattr.store.directory import (
    HEADER,
    NEXT_HEADER,
    files_in,
    generation_folders,
    holds_rows,
    is_ours,
    manifest_from_json,
)


class PathKind(Enum):
    MISSING = auto()
    STORE = auto()  # a store's folder, finished or not, or an empty folder
    RECORDED_ARRAY = auto()  # a .npy file with a record of its rows
    UNFINISHED_ARRAY = auto()  # a .npy file that is still to be exported from its work folder
    SCORES = auto()  # a .npy file with a record of scores
    BARE_ARRAY = auto()  # a .npy file without a record
    FOREIGN = auto()  # a .pt or .mmap file, or a folder of LESS or TRAK
    DATA = auto()  # a table or a text file
    OTHER = auto()


def kind_of(path: str | os.PathLike[str]) -> PathKind:
    """Goes by names and records, and reads no rows. A record that cannot be read is refused, as it could be either."""
    path = as_path(path)
    if not path.exists():
        return PathKind.UNFINISHED_ARRAY if work_folder(path).is_dir() else PathKind.MISSING
    if path.is_dir():
        if is_ours(path):
            return PathKind.STORE
        return PathKind.FOREIGN if is_foreign_folder(path) else PathKind.OTHER
    if not path.is_file():
        return PathKind.OTHER
    if record_path(path).exists():
        return PathKind.SCORES if Record(path).tensors.kind == "scores" else PathKind.RECORDED_ARRAY
    if is_npy(path):
        return PathKind.BARE_ARRAY
    if path.suffix.lower() in (".pt", ".mmap"):
        return PathKind.FOREIGN
    return PathKind.DATA if path.name.lower().endswith((*TABLE_SUFFIXES, ".txt")) else PathKind.OTHER


def files_of(path: Path) -> list[Path]:
    """All that a store's name stands for, without what the user keeps in its folder. Any other path as it is."""
    with suppress(GradattrError, OSError):
        kind = kind_of(path)
        if kind is PathKind.STORE:
            inner = (file for folder in generation_folders(path) for file in files_in(folder))
            return [path / HEADER, path / NEXT_HEADER, *inner]
        if kind is PathKind.RECORDED_ARRAY:
            tensors = Record(path).tensors
            header = manifest_from_json(tensors.content, tensors.path).header
            whole = tensors.content.get("series") or len(header.checkpoints) == 1
            first = tensors.content["shape"][1] == header.projection.dims[0]
            arrays = array_paths(path, header).values() if whole and first else [path]
            return [*arrays, *map(record_path, arrays)]
    return [path]


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in str(path):
        raise GradattrError(f"Expected the path of a store, not {path!r:.80}.")
    return Path(os.path.expanduser(path))


def features_path(path: Path) -> Path:
    """The file that another tool's folder stands for, and any other path as it is."""
    if path.is_dir() and kind_of(path) is PathKind.FOREIGN:
        return features_in(path) or path
    return path


def has_replacement(path: Path) -> bool:
    """Whether an unfinished run with --overwrite has rows that will replace this result."""
    if path.is_dir():
        return (path / NEXT_HEADER).exists() and holds_rows(generation_folders(path)[1:])
    return holds_rows(generation_folders(work_folder(path)))
