"""Works out what kind of thing is at a path. Commands use this to decide how to open their arguments."""

import os
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from gradattr.config.score import TABLE_SUFFIXES
from gradattr.errors import GradattrError
from gradattr.store.array_record import ArrayRecord, array_paths, is_npy, record_path, work_folder
from gradattr.store.less_and_trak import find_features_file, is_foreign_folder
from gradattr.store.shard_folder import (
    HEADER,
    NEXT_HEADER,
    files_in,
    has_shards,
    is_store_folder,
    shard_folders,
    shard_paths,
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
    """Classify a path by its name and record, without reading any rows. A damaged record raises an error."""
    path = as_path(path)
    if not path.exists():
        return PathKind.UNFINISHED_ARRAY if work_folder(path).is_dir() else PathKind.MISSING
    if path.is_dir():
        if is_store_folder(path):
            return PathKind.STORE
        return PathKind.FOREIGN if is_foreign_folder(path) else PathKind.OTHER
    if not path.is_file():
        return PathKind.OTHER
    if record_path(path).exists():
        return PathKind.SCORES if ArrayRecord(path).tensors.kind == "scores" else PathKind.RECORDED_ARRAY
    if is_npy(path):
        return PathKind.BARE_ARRAY
    if path.suffix.lower() in (".pt", ".mmap"):
        return PathKind.FOREIGN
    return PathKind.DATA if path.name.lower().endswith((*TABLE_SUFFIXES, ".txt")) else PathKind.OTHER


def files_of(path: Path) -> list[Path]:
    """List the files that make up a store, without the user's files in its folder. Any other path lists itself."""
    with suppress(GradattrError, OSError):
        kind = kind_of(path)
        if kind is PathKind.STORE:
            shard_files = [file for folder in shard_folders(path) for file in files_in(folder)]
            return [path / HEADER, path / NEXT_HEADER, *shard_files]
        if kind is PathKind.RECORDED_ARRAY:
            record = ArrayRecord(path)
            header = record.manifest().header
            has_all_checkpoints = record.tensors.content.get("series") or len(header.checkpoints) == 1
            is_main_file = has_all_checkpoints and record.width == header.projection.dims[0]
            arrays = array_paths(path, header).values() if is_main_file else [path]
            return [*arrays, *map(record_path, arrays)]
    return [path]


def as_path(path: Any) -> Path:
    """Check that a user's argument is a path, and expand ~ in it."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in str(path):
        raise GradattrError(f"Expected the path of a store, not {path!r:.80}.")
    return Path(os.path.expanduser(path))


def features_path(path: Path) -> Path:
    """Return the file of features if the path is a folder of LESS, and otherwise the path itself."""
    if path.is_dir() and kind_of(path) is PathKind.FOREIGN:
        return find_features_file(path) or path
    return path


def has_replacement(path: Path) -> bool:
    """Return whether an unfinished run has already stored rows that will replace this store."""
    if path.is_dir():
        return (path / NEXT_HEADER).exists() and any(map(shard_paths, shard_folders(path)[1:]))
    return has_shards(work_folder(path))
