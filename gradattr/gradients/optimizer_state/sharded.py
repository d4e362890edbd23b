"""Reads optimizer state that several ranks saved in parts, in one process, for `load.py`.

There are two formats: torch's distributed checkpoints (from FSDP), and DeepSpeed's ZeRO shards. Both are parsed
here, because the libraries' readers unpickle arbitrary objects, and DeepSpeed may not be installed.
"""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.moments import Entry, LazyTensor, check_adam
from gradattr.gradients.optimizer_state.unpickle import InertUnpickler, load_tensors

METADATA = ".metadata"
SHARDS = "*zero_pp_rank_*_optim_states.pt"
_MAX_PADDING = 16  # elements that ZeRO may add for each rank, to align the partitions


def read_distributed(folder: Path) -> dict[str, Any]:
    """Return the optimizer state dict in a distributed checkpoint, with a `LazyTensor` for each tensor."""
    with (folder / METADATA).open("rb") as file:
        metadata = InertUnpickler(file).load()
    paths = metadata.planner_data or {}  # each flat key's path in the nested dict that was saved
    roots = {path[: path.index("param_groups")] for path in paths.values() if "param_groups" in path}
    if len(roots) != 1:
        raise GradattrError(
            f"this distributed checkpoint holds {len(roots)} optimizer state dicts. Save exactly one, "
            "from `get_optimizer_state_dict`, without flattening it."
        )
    (root,) = roots
    chunks = defaultdict(list)
    for index, location in metadata.storage_data.items():
        chunks[index.fqn].append((getattr(index, "offset", None), location))

    saved: dict[str, Any] = {"state": {}}
    for key, path in paths.items():
        if path[: len(root)] != root or path[len(root)] not in ("state", "param_groups"):
            continue
        for _, location in chunks[key]:
            _check_chunk_file(folder, location)
        shape = getattr(metadata.state_dict_metadata[key], "size", None)
        parent = saved
        for part in path[len(root) : -1]:
            parent = parent.setdefault(part, {})
        if shape is None:
            parent[path[-1]] = _load_chunk(folder, chunks[key][0][1])
        else:
            parent[path[-1]] = LazyTensor(shape, partial(_join_chunks, folder, key, shape, chunks[key]))
    if isinstance(saved["param_groups"], dict):
        saved["param_groups"] = list(saved["param_groups"].values())
    return saved


def _check_chunk_file(folder: Path, location: Any) -> None:
    path = folder / Path(location.relative_path).name
    if not path.is_file() or path.stat().st_size < location.offset + location.length:
        raise GradattrError(f"{path.name} is missing or truncated. Copy every rank's file into this folder.")
    if getattr(location, "transform_descriptors", None):
        raise GradattrError("compressed distributed checkpoints cannot be read. Save it without extensions.")


def _load_chunk(folder: Path, location: Any) -> Any:
    with (folder / Path(location.relative_path).name).open("rb") as file:
        file.seek(location.offset)
        return torch.load(io.BytesIO(file.read(location.length)), map_location="cpu", weights_only=True)


def _join_chunks(folder: Path, key: str, shape: tuple[int, ...], chunks: list[tuple[Any, Any]]) -> torch.Tensor:
    pieces = [(offsets, _load_chunk(folder, location)) for offsets, location in chunks]
    if sum(piece.numel() for _, piece in pieces) != math.prod(shape):
        raise GradattrError(f"the saved chunks of {key} do not cover it.")
    tensor = pieces[0][1].new_zeros(shape)
    for offsets, piece in pieces:
        tensor[tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))] = piece
    return tensor


def read_zero(folder: Path) -> dict[str, Entry]:
    """Return the entries of a ZeRO checkpoint by parameter name.

    Each rank saved one flat tensor for each parameter group and moment, so a parameter is a slice of each rank's
    tensor.
    """
    shards = _load_shards(folder)
    model_files = sorted(folder.glob("*mp_rank_00_model_states.pt"))
    if not model_files:
        raise GradattrError("*_model_states.pt, which names the parameters, is missing. Copy it beside the shards.")
    group_shapes = load_tensors(model_files[0])["param_shapes"]
    stage3 = "fp32_flat_groups" in shards[0]
    optimizers: list[Any] = [
        shard.get("optimizer_state_dict" if stage3 else "base_optimizer_state") for shard in shards
    ]
    if not isinstance(optimizers[0], dict) or shards[0].get("ds_zero_partition_groups"):
        raise GradattrError("elastic and expert-parallel ZeRO checkpoints cannot be read.")
    flat_tensors = [(number, group) for group in optimizers[0]["param_groups"] for number in group["params"]]

    entries = {}
    for position, ((number, group), shapes) in enumerate(zip(flat_tensors, group_shapes, strict=True)):
        states = [optimizer["state"].get(number, {}) for optimizer in optimizers]
        check_adam(Entry(states[0], group))
        if not all("exp_avg" in state for state in states):
            raise GradattrError("the shards hold no moments: no step was taken, or they were offloaded to NVMe.")
        if len({int(state.get("step", 0)) for state in states}) > 1:
            raise GradattrError("the ranks' shards are from different steps. Copy them from one checkpoint.")
        paddings = shards[0].get("param_alignment_paddings")
        gaps = paddings[position] if paddings else [0] * len(shapes)
        sizes, parts = [math.prod(shape) for shape in shapes.values()], [state["exp_avg"].numel() for state in states]
        layout = _stage_3_slices(sizes, parts) if stage3 else _stage_1_2_slices(sizes, gaps, parts)
        for (name, shape), slices in zip(shapes.items(), layout, strict=True):
            moments = {
                key: LazyTensor(tuple(shape), partial(_join_slices, [state[key] for state in states], slices, shape))
                for key in ("exp_avg", "exp_avg_sq")
            }
            entries[name] = Entry(states[0] | moments, group)
    return entries


def _load_shards(folder: Path) -> list[dict[str, Any]]:
    """Load every rank's optimizer file, in rank order, and check that none is missing."""
    paths: dict[int, Path] = {}
    for path in folder.glob(SHARDS):
        match = re.search(r"zero_pp_rank_(\d+)_mp_rank_00_optim_states", path.name)
        if match is None or int(match[1]) in paths:
            raise GradattrError(
                f"{path.name} is from a model-parallel run, or from a second checkpoint in this folder."
            )
        paths[int(match[1])] = path
    shards = [load_tensors(paths[rank])["optimizer_state_dict"] for rank in sorted(paths)]
    counts = shards[0]["partition_count"]
    ranks = max(counts) if isinstance(counts, list) else counts
    if sorted(paths) != list(range(ranks)):
        raise GradattrError(
            f"the run had {ranks} ranks, and the shards here are of ranks {sorted(paths)}. "
            "Copy every rank's *_optim_states.pt into this folder."
        )
    return shards


def _stage_1_2_slices(sizes: list[int], gaps: list[int], parts: list[int]) -> Iterator[list[slice]]:
    """Locate each parameter under stages 1 and 2, which concatenate the parameters and split the result equally.

    DeepSpeed's record of this, `param_slice_mappings`, is wrong when `round_robin_gradients` has reordered them.
    """
    start, part, ranks = 0, parts[0], len(parts)
    for size, gap in zip(sizes, gaps, strict=True):
        yield [slice(max(start - rank * part, 0), max(start + size - rank * part, 0)) for rank in range(ranks)]
        start += size + gap
    if not 0 <= part * ranks - start < _MAX_PADDING * ranks:
        raise GradattrError("the shards' sizes do not fit the parameters that the model file names.")


def _stage_3_slices(sizes: list[int], parts: list[int]) -> Iterator[list[slice]]:
    """Locate each parameter under stage 3, which pads it at the end and gives every rank an equal share."""
    start, ranks = 0, len(parts)
    for size in sizes:
        share = math.ceil(size / ranks)
        yield [slice(start, start + share)] * ranks
        start += share
    if any(part != start for part in parts):
        raise GradattrError("the shards' sizes do not fit the parameters that the model file names.")


def _join_slices(flat_tensors: list[torch.Tensor], slices: list[slice], shape: tuple[int, ...]) -> torch.Tensor:
    padded = torch.cat([flat[part] for flat, part in zip(flat_tensors, slices, strict=True)])
    return padded[: math.prod(shape)].view(shape)
