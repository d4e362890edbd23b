"""The files and folders that a verb's arguments stand for. While the verb runs, none is replaced or deleted."""

import glob
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from gradattr.attribution.scores import Scores
from gradattr.config.command import Function, accepts_options
from gradattr.config.declare import declared_options
from gradattr.config.recipes import with_recipe
from gradattr.store import PathKind, Record, Store, kind_of, numbered_paths, read_header, record_path
from gradattr.store.paths import files_of
from gradattr.utils.console import quiet_libraries
from gradattr.utils.outputs import protect_inputs

# A damaged or mistaken input is for the verb itself to explain.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_MODEL_KEYS = ("model", "adapter", "tokenizer", "optimizer_state", "checkpoints", "follow", "reference", "direction")


def command(kind: type) -> Callable[[Function], Function]:
    """Makes a function a verb with these options. Its inputs are its arguments, and the options that are `is_input`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            given |= given.pop("options", {})
            with protect_inputs(_inputs(kind, given)), quiet_libraries():
                return function(*args, **kwargs)

        return accepts_options(kind)(cast(Function, call))

    return decorate


def _inputs(kind: type, given: dict[str, Any]) -> Iterator[Path]:
    options = {item.key: item for item in declared_options(kind)}
    with suppress(*_UNREADABLE):
        given |= with_recipe(kind, {key: value for key, value in given.items() if key in options})
    loads_model = bool(given.get("exact")) or given.get("like") is not None
    for key, value in given.items():
        is_template = isinstance(value, str) and value.endswith(".jinja")  # --chat-format takes names too
        if key == "targets":
            for target in value:
                yield from _places(target, loads_model)
        elif key != "measure" and (key not in options or options[key].is_input or is_template):
            yield from _places(value, loads_model)


def _places(value: Any, loads_model: bool) -> Iterator[Path]:
    if isinstance(value, Scores):
        yield from _places(value.source.files, loads_model)
        for side in (value.source.train, *value.source.targets):
            yield from _sources(side.data)
    elif isinstance(value, (list, tuple)):
        for item in takewhile(_is_place, value):  # a list may also hold the rows themselves
            yield from _places(item, loads_model)
    elif isinstance(value, Store):
        yield from _places(value.path, loads_model)
    elif isinstance(value, (str, os.PathLike)):
        for path in _matches(os.fspath(value)):
            yield from files_of(path)
            with suppress(*_UNREADABLE):
                yield from _named_by(path, loads_model)
    elif isinstance(name := getattr(value, "filename", None), (str, os.PathLike)):  # a mapped array
        yield Path(name)


def _is_place(item: Any) -> bool:
    if isinstance(item, str):
        return os.path.exists(item) or (len(item.split()) == 1 and ("/" in item or "." in item))
    return isinstance(item, (os.PathLike, Store, Scores))


def _matches(name: str) -> Iterator[Path]:
    for part in [name] if os.path.exists(os.path.expanduser(name)) else name.split(","):
        part = os.path.expanduser(part if part == name else part.strip())
        with suppress(ValueError):
            yield from map(Path, [part] if os.path.exists(part) else glob.glob(part, recursive=True))
            yield from numbered_paths(part).values()


def _named_by(path: Path, loads_model: bool) -> Iterator[Path]:
    """What is found through a store's header, a record of scores, an adapter's configuration or a folder's links."""
    yield from (inner for inner in path.glob("*") if inner.is_symlink() and inner.is_file())
    for config in (path / "adapter_config.json", *path.glob("checkpoint-*/adapter_config.json")):
        if config.is_file() and (base := json.loads(config.read_bytes())["base_model_name_or_path"]):
            yield Path(base)
    kind = kind_of(path)
    if kind is PathKind.SCORES:
        yield record_path(path)
        content = Record(path).tensors.content
        for side in (content["train"], *content["targets"]):
            yield from _sources(side["data"])
    elif kind in (PathKind.STORE, PathKind.RECORDED_ARRAY, PathKind.UNFINISHED_ARRAY):
        header = read_header(path)
        yield from _sources(header.data)
        for key in _MODEL_KEYS if loads_model else ():
            yield from _places(header.settings.get(key), False)


def _sources(data: Mapping[str, Any] | None) -> Iterator[Path]:
    return (Path(source["path"]) for source in (data or {}).get("sources", ()) if source["path"])
