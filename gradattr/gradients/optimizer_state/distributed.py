"""torch's distributed checkpoints: `.metadata`, which lists every tensor's chunks, and the `.distcp` files."""

import io
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.moments import Unread
from gradattr.gradients.optimizer_state.unpickle import InertUnpickler

METADATA = ".metadata"


def read_distributed(folder: Path) -> dict[str, Any]:
    """The optimizer's state dict, with its tensors unread."""
    with (folder / METADATA).open("rb") as file:
        metadata = InertUnpickler(file).load()
    paths = metadata.planner_data or {}  # each flat key's place in the nested dict that was saved
    roots = {path[: path.index("param_groups")] for path in paths.values() if "param_groups" in path}
    if len(roots) != 1:
        raise GradattrError(
            f"this distributed checkpoint holds {len(roots)} optimizer state dicts, where one is needed, "
            "as `get_optimizer_state_dict` gives it without flattening."
        )
    (root,) = roots
    chunks = defaultdict(list)
    for index, place in metadata.storage_data.items():
        chunks[index.fqn].append((getattr(index, "offset", None), place))

    saved: dict[str, Any] = {"state": {}}
    for key, path in paths.items():
        if path[: len(root)] != root or path[len(root)] not in ("state", "param_groups"):
            continue
        for _, place in chunks[key]:
            _check_present(folder, place)
        shape = getattr(metadata.state_dict_metadata[key], "size", None)
        parent = saved
        for part in path[len(root) : -1]:
            parent = parent.setdefault(part, {})
        if shape is None:
            parent[path[-1]] = _load(folder, chunks[key][0][1])
        else:
            parent[path[-1]] = Unread(shape, partial(_assemble, folder, key, shape, chunks[key]))
    if isinstance(saved["param_groups"], dict):
        saved["param_groups"] = list(saved["param_groups"].values())
    return saved


def _check_present(folder: Path, place: Any) -> None:
    path = folder / Path(place.relative_path).name
    if not path.is_file() or path.stat().st_size < place.offset + place.length:
        raise GradattrError(f"{path.name} is missing or cut short. Copy every rank's file into this folder.")
    if getattr(place, "transform_descriptors", None):
        raise GradattrError("compressed distributed checkpoints cannot be read. Save it without extensions.")


def _load(folder: Path, place: Any) -> Any:
    with (folder / Path(place.relative_path).name).open("rb") as file:
        file.seek(place.offset)
        return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)


def _assemble(folder: Path, key: str, shape: tuple[int, ...], chunks: list[tuple[Any, Any]]) -> torch.Tensor:
    pieces = [(offsets, _load(folder, place)) for offsets, place in chunks]
    if sum(piece.numel() for _, piece in pieces) != math.prod(shape):
        raise GradattrError(f"the saved chunks of {key} do not cover it.")
    whole = pieces[0][1].new_zeros(shape)
    for offsets, piece in pieces:
        whole[tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))] = piece
    return whole
