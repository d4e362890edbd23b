"""Resolves the user's data argument to a list of Sources: files, hub data sets, or one Python object."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.config.declare import flag
from gradattr.data.formats.hub import is_dataset_folder, load_dataset_source, pick_split
from gradattr.data.formats.python_objects import dataset_batches, object_reader
from gradattr.data.formats.readers import KINDS, file_source, kind_of
from gradattr.data.formats.source import Source
from gradattr.data.shapes.schema import format_list
from gradattr.errors import GradattrError, did_you_mean
from gradattr.utils import console

# What datasets keeps beside the shards that hold its rows.
_DATASETS_METADATA = re.compile(r"(dataset_info|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


# Given a source's index and name, returns its entry in --file-options, if it has one.
FileOptionsLookup = Callable[[int, str], dict[str, Any] | None]


def find_sources(
    data: Any, options: RowOptions, prefix: str, pinned: Mapping[str, str], options_for_file: FileOptionsLookup
) -> list[Source]:
    """Return the sources that `data` names, in reading order.

    `prefix` goes before the flags in error messages, as in "target_". `pinned` maps hub data sets to the commits at
    which an earlier run read them.
    """
    names = _split_names(data)
    if options.data_revision and not (names and all(map(_is_hub_name, names))):
        raise GradattrError(f"Only a hub data set has revisions. Drop {flag(prefix + 'data_revision')}.")
    if names is None:
        if options.subset or (options.split and not _has_splits(data)):
            raise _no_splits_error("Data passed in Python", prefix)
        data = pick_split(data, "The DatasetDict", options, prefix) if _has_splits(data) else data
        return [Source(f"<{type(data).__name__}>", None, object_reader(data), batches=dataset_batches(data))]
    sources: list[Source] = []
    for name in names:
        path = Path(os.path.expanduser(name))
        if _is_hub_name(name) or is_dataset_folder(path, options):
            local = str(path.absolute()) if path.is_dir() else None
            source = load_dataset_source(name, local, options, prefix, pinned.get(name) or options.data_revision)
            sources.append(replace(source, options=options_for_file(len(sources), name)))
            continue
        files = _find_files(name, path)
        if options.split or options.subset:
            raise _no_splits_error(name, prefix)
        if len(files) > 1:
            listing = format_list(display_name for display_name, _ in files)
            console.note(f"{name}: reading {len(files):,} files in turn: {listing}.")
        for display_name, file in files:
            file_options = options_for_file(len(sources), display_name)
            sources.append(file_source(display_name, file.absolute(), options, file_options, prefix))
    return sources


def _has_splits(data: Any) -> bool:
    return type(data).__name__.endswith("DatasetDict")


def _no_splits_error(name: str, prefix: str) -> GradattrError:
    return GradattrError(
        f"{name} has no splits or subsets. Drop {flag(prefix + 'split')} and {flag(prefix + 'subset')}."
    )


def _split_names(data: Any) -> list[str] | None:
    """Return the paths and hub names in `data`, or None if it contains the rows themselves."""
    if isinstance(data, (str, os.PathLike)):
        name = os.fspath(data)
        names = [name] if os.path.exists(name) else [part.strip() for part in name.split(",") if part.strip()]
        if not names:
            raise GradattrError("The data's name is empty. Give a file, a folder or a hub name.")
        return names
    if isinstance(data, (list, tuple)) and data and all(_looks_like_path(item) for item in data):
        return [os.fspath(item) for item in data]
    return None


def _looks_like_path(item: Any) -> bool:
    """Tell a path from a document in a list of strings. A mistyped path still counts, so that it is reported."""
    if isinstance(item, os.PathLike):
        return True
    if not isinstance(item, str) or not item or len(item) > 4096 or "\n" in item:
        return False
    return kind_of(Path(item)) is not None or os.path.exists(item) or ("/" in item and " " not in item)


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not kind_of(Path(name)) and not os.path.isdir(name.split("/")[0])


def _find_files(name: str, path: Path) -> list[tuple[str, Path]]:
    """Return the display name and path of each file that a file name, folder or glob pattern stands for."""
    if os.path.isfile(path):
        return [(name, path)]
    if os.path.isdir(path):
        inside = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()]
        visible = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
        if others := [str(file) for file in visible if not _is_data_file(path / file)]:
            console.note(f"{name}: skipped files of other types: {format_list(others)}.")
        if files := [(os.path.join(name, file), path / file) for file in visible if _is_data_file(path / file)]:
            return files
        raise GradattrError(f"The folder {name} holds no data file ({', '.join(KINDS)}).")
    if os.path.exists(path):
        raise GradattrError(f"{name} is not a regular file, and data is read more than once. Save it to a file.")
    if matches := [match for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]:
        return [(match, Path(match)) for match in matches]
    near = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    hint = did_you_mean(path.name, near) or " Give a file, a folder, a pattern, or a hub name such as owner/name."
    raise GradattrError(console.printable(f"{name[:200]} does not exist.{hint}"))


def _is_data_file(path: Path) -> bool:
    markers = (path.with_name(marker) for marker in ("dataset_info.json", "dataset_dict.json"))
    return bool(kind_of(path)) and not (_DATASETS_METADATA.fullmatch(path.name) and any(map(Path.exists, markers)))
