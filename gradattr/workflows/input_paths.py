"""Finds every file and folder that a command reads, so that the command can be kept from overwriting them.

An argument often leads to more than its own path: a store names the data file that it was made from, and an adapter
names its base model. The `command` decorator in command_wrapper.py passes all these paths to `protect_inputs`.
"""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from gradattr.attribution.scores import Scores
from gradattr.attribution.token_scores import is_token_file, read_description
from gradattr.config.declare import declared_options
from gradattr.config.recipes import with_recipe
from gradattr.store.array_record import ArrayRecord, record_path
from gradattr.store.bare_arrays import numbered_paths
from gradattr.store.paths import PathKind, files_of, kind_of
from gradattr.store.reader import Store, read_header

# These errors are ignored here, because the command itself gives a better message for a damaged or mistaken input.
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
# The settings of a store that name what is loaded when its gradients are computed again.
_MODEL_KEYS = ("model", "adapter", "tokenizer", "optimizer_state", "checkpoints", "follow", "reference", "direction")


def find_input_paths(options_class: type, arguments: dict[str, Any]) -> Iterator[Path]:
    """Yield the paths behind a command's positional arguments and behind its options that name inputs."""
    options = {option.key: option for option in declared_options(options_class)}
    with suppress(*_READ_ERRORS):
        arguments = arguments | with_recipe(options_class, {key: arguments[key] for key in arguments if key in options})
    loads_model = bool(arguments.get("exact")) or arguments.get("like") is not None
    for key, value in arguments.items():
        is_template_file = isinstance(value, str) and value.endswith(".jinja")  # --chat-format also takes names
        if key == "targets":
            for target in value:
                yield from _paths_of_value(target, loads_model)
        elif key != "measure" and (key not in options or options[key].is_input or is_template_file):
            yield from _paths_of_value(value, loads_model)


def _paths_of_value(value: Any, loads_model: bool) -> Iterator[Path]:
    if isinstance(value, Scores):
        yield from _paths_of_value(value.source.files, loads_model)
        for row_set in (value.source.train, *value.source.targets):
            yield from _data_files(row_set.data)
    elif isinstance(value, (list, tuple)):
        for item in takewhile(_looks_like_path, value):  # a list may also hold the rows themselves
            yield from _paths_of_value(item, loads_model)
    elif isinstance(value, Store):
        yield from _paths_of_value(value.path, loads_model)
    elif isinstance(value, (str, os.PathLike)):
        for path in _expand_name(os.fspath(value)):
            yield from files_of(path)
            with suppress(*_READ_ERRORS):
                yield from _referenced_paths(path, loads_model)
    elif isinstance(getattr(value, "filename", None), (str, os.PathLike)):  # a memory-mapped array
        yield Path(value.filename)


def _looks_like_path(item: Any) -> bool:
    if isinstance(item, str):
        return os.path.exists(item) or (len(item.split()) == 1 and ("/" in item or "." in item))
    return isinstance(item, (os.PathLike, Store, Scores))


def _expand_name(name: str) -> Iterator[Path]:
    """Yield the paths that a name stands for. It may be a glob pattern, or several names joined by commas."""
    is_one_path = os.path.exists(os.path.expanduser(name))
    parts = [name] if is_one_path else [part.strip() for part in name.split(",")]
    for part in map(os.path.expanduser, parts):
        with suppress(ValueError):
            matches = [part] if os.path.exists(part) else glob.glob(part, recursive=True)
            yield from map(Path, matches)
            yield from numbered_paths(part).values()


def _referenced_paths(path: Path, loads_model: bool) -> Iterator[Path]:
    """Yield what a folder's symlinks, an adapter's configuration, a store's header or a record of scores point to."""
    yield from (child for child in path.glob("*") if child.is_symlink() and child.is_file())
    for config in (path / "adapter_config.json", *path.glob("checkpoint-*/adapter_config.json")):
        if config.is_file():
            base_model = json.loads(config.read_bytes())["base_model_name_or_path"]
            if base_model:
                yield Path(base_model)
    kind = kind_of(path)
    if kind is PathKind.SCORES:
        yield record_path(path)
        content = ArrayRecord(path).tensors.content
        for row_set in (content["train"], *content["targets"]):
            yield from _data_files(row_set["data"])
    elif is_token_file(path) and (description := read_description(path)):
        for row_set in (description["train"], *description["targets"]):
            yield from _data_files(row_set["data"])
    elif kind in (PathKind.STORE, PathKind.RECORDED_ARRAY, PathKind.UNFINISHED_ARRAY):
        header = read_header(path)
        yield from _data_files(header.data)
        if loads_model:
            for key in _MODEL_KEYS:
                yield from _paths_of_value(header.settings.get(key), loads_model=False)


def _data_files(data_record: Mapping[str, Any] | None) -> Iterator[Path]:
    return (Path(source["path"]) for source in (data_record or {}).get("sources", ()) if source["path"])
