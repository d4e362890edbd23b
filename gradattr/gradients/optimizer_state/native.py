"""Writes and reads the optimizer state that `gradattr train` saves.

The format is a folder of safetensors files with keys like `PARAMETER:exp_avg`, and a JSON index that lists the files
and each parameter's step count and Adam settings.
"""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.moments import Entry, LazyTensor

FOLDER = "optimizer"
INDEX = "moments.json"
VERSION = 1


def write_native(folder: Path, entries: Iterable[tuple[str, Entry]], file_bytes: int = 2**31) -> None:
    """Write named entries of unsharded tensors, keeping only about `file_bytes` of them in memory at a time."""
    folder.mkdir()
    parameters: dict[str, Any] = {}
    files: list[str] = []
    pending: dict[str, torch.Tensor] = {}

    def flush() -> None:
        files.append(f"moments-{len(files):05}.safetensors")
        save_file(pending, folder / files[-1])
        pending.clear()

    for name, entry in entries:
        parameters[name] = {"step": int(entry.state["step"]), "betas": entry.group["betas"], "eps": entry.group["eps"]}
        for key in entry.state.keys() - {"step"}:
            pending[f"{name}:{key}"] = entry.state[key].to("cpu", copy=True).contiguous()
        if sum(tensor.nbytes for tensor in pending.values()) >= file_bytes:
            flush()
    if pending:
        flush()
    (folder / INDEX).write_text(json.dumps({"version": VERSION, "files": files, "parameters": parameters}, indent=1))


def read_native(folder: Path) -> dict[str, Entry]:
    """Return the entries by parameter name. Their tensors stay on disk until they are used."""
    index = json.loads((folder / INDEX).read_bytes())
    if index["version"] != VERSION:
        raise GradattrError(
            f"its format is version {index['version']}, and this gradattr reads {VERSION}. Upgrade gradattr."
        )
    states = {name: {"step": settings["step"]} for name, settings in index["parameters"].items()}
    for file in index["files"]:
        path = folder / Path(file).name
        with safe_open(path, "pt") as tensors:
            for key in tensors.offset_keys():
                name, _, state_key = key.rpartition(":")
                states[name][state_key] = LazyTensor(
                    tuple(tensors.get_slice(key).get_shape()), partial(_read_tensor, path, key)
                )
    return {name: Entry(state, index["parameters"][name]) for name, state in states.items()}


def _read_tensor(path: Path, key: str) -> torch.Tensor:
    with safe_open(path, "pt") as tensors:
        return tensors.get_tensor(key)
