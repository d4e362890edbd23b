"""Collects the stores of a trace: the gradients of the training rows, and those of the replies.

A trace that unrolls its run needs none. It saves their options, so that a session can collect them when it needs them.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradattr.config.declare import declared_options, keys
from gradattr.config.model import ModelOptions
from gradattr.config.trace import TraceOptions
from gradattr.errors import GradattrError, OutputExists
from gradattr.store.reader import open_store
from gradattr.utils.console import note
from gradattr.workflows.trace.trace_folder import SIDES, STORE, TraceFolder

# The public `collect` command. It is passed in, because this package does not import the API.
Collect = Callable[..., Any]


def collect_rows(collect: Collect, folder: Path, keywords: dict[str, Any], *, overwrite: bool) -> None:
    _collect_or_resume(collect, keywords | {"out": folder / STORE}, overwrite)


def collect_replies(collect: Collect, folder: Path, keywords: dict[str, Any], target_sets: int) -> None:
    sides = SIDES[:target_sets]
    files = {"target": [folder / f"{side}.jsonl" for side in sides], "target_out": [folder / side for side in sides]}
    _collect_or_resume(collect, keywords | files | {"like": folder / STORE}, overwrite=True)


def collect_missing_stores(collect: Collect, folder: TraceFolder, moved: dict[str, Any]) -> None:
    """Collect the stores of a trace that unrolled its run, if it lacks them. `moved` are the options of a session."""
    if "stores" not in folder.record:
        return
    sides = [side for side in SIDES if (folder.folder / f"{side}.jsonl").exists()]
    with suppress(GradattrError):
        for name in (STORE, *sides):
            open_store(folder.folder / name)
        return
    note(f"This needs the rows' gradients, which unrolling did not. They are collected once, into {folder.folder}.")
    # A live model cannot follow the run. The session checks it against the store afterwards.
    model = {key: moved[key] for key in keys(ModelOptions) if moved.get(key) is not None}
    model = {key: value for key, value in model.items() if key != "model" or isinstance(value, (str, os.PathLike))}
    rows = {key: moved[key] for key in ("data", "follow") if moved.get(key) is not None}
    with folder.claimed():
        collect_rows(collect, folder.folder, folder.record["stores"]["rows"] | model | rows, overwrite=False)
        collect_replies(collect, folder.folder, folder.record["stores"]["replies"] | model, len(sides))


def as_saved(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the options to save, with absolute paths. Rows and tokenizers that are objects are left out.

    Permission to run a model's own code is left out too, since a folder may come from someone else.
    """
    path_keys = {option.key for option in declared_options(TraceOptions) if option.is_input} | {"chat_format"}
    saved = {}
    for key, value in keywords.items():
        if key in path_keys and key != "file_options":
            value = _saved_path(value)
        if value is not None and key not in ("out", "trust_remote_code"):
            saved[key] = value
    return saved


def _saved_path(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        are_files = all(isinstance(item, (str, os.PathLike)) and os.path.exists(item) for item in value)
        return list(map(os.path.abspath, value)) if are_files else None
    if not isinstance(value, (str, os.PathLike)):
        return None
    return os.path.abspath(value) if os.path.exists(value) else os.fspath(value)


def _collect_or_resume(collect: Collect, keywords: dict[str, Any], overwrite: bool) -> None:
    """Collect a store. Even with `overwrite`, an existing store is replaced only if it cannot be reused."""
    try:
        collect(**keywords)
    except OutputExists:
        if not overwrite:
            raise
        collect(**keywords, overwrite=True)
