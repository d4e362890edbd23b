"""Reads a model's weights as its checkpoint files store them, before any cast or quantization.

Fingerprints use these values so that they do not depend on --dtype, and sharded loading uses them to save memory.
"""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from gradattr.config.model import ModelOptions
from gradattr.models.checkpoint import find_file, wrap_load_errors
from gradattr.models.names import base_weights, canonical_name, language_model

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def checkpoint_files(options: ModelOptions) -> list[Path]:
    """Return the weight files that transformers would load. If there are none, loading reports why."""
    with wrap_load_errors("model", options.model):
        config = find_file(options.model, "config.json", options.revision)
        custom_file = json.loads(config.read_bytes()).get("transformers_weights") if config else None
        for name in [custom_file] if custom_file else _WEIGHT_FILES:
            path = find_file(options.model, name, options.revision)
            if path is None:
                continue
            if not name.endswith(".index.json"):
                return [path]
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return [find_file(options.model, shard, options.revision) or path.with_name(shard) for shard in shards]
    return []


def saved_tensors(options: ModelOptions) -> dict[str, Tensor]:
    """Return the checkpoint's tensors by their keys in the files. They are memory-mapped, so nothing is read yet."""
    with wrap_load_errors("model", options.model):
        return {key: value for file in checkpoint_files(options) for key, value in load_state_dict(file).items()}


def main_dtype(options: ModelOptions) -> torch.dtype:
    """Return the dtype of most of the saved weights, not counting quantized ones."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in saved_tensors(options).values():
        if tensor.dtype in (torch.float32, torch.bfloat16, torch.float16):
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def compute_dtype(options: ModelOptions) -> torch.dtype:
    """Return the dtype that the saved weights are cast to when they are loaded."""
    return getattr(torch, options.dtype or "float32")


def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether a cast from `source` to `target` keeps the float32 values, which is what a fingerprint hashes."""
    return target in (source, torch.float32, torch.float64) or not source.is_floating_point


def original_values(model: nn.Module, options: ModelOptions, changed: Collection[str] = ()) -> dict[str, Tensor | None]:
    """Return the saved value of each base weight that loading rounded or quantized, and of each weight in `changed`.

    The value is None for a weight that transformers assembles from several saved tensors, such as fused experts.
    """
    saved = saved_tensors(options)
    all_dtypes = {tensor.dtype for tensor in saved.values()}
    if not changed and all(is_lossless(dtype, weight.dtype) for weight in model.parameters() for dtype in all_dtypes):
        return {}
    weights = base_weights(model)
    # A tied weight may be saved under any of its names, so map each name to the one that `weights` uses.
    name_of = {weight: name for name, weight in weights.items()}
    primary_names = {
        canonical_name(name): name_of[weight]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight in name_of
    }
    inner = language_model(model)
    mapping = get_model_conversion_mapping(inner)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    values: dict[str, Tensor] = {}
    saved_dtypes: dict[str, set[torch.dtype]] = {}
    for key, tensor in saved.items():
        name, converter = rename_source_key(key, renamings, converters, inner.base_model_prefix, primary_names)
        if name not in primary_names and key in primary_names:
            name, converter = key, None
        if name in primary_names:
            saved_dtypes.setdefault(primary_names[name], set()).add(tensor.dtype)
            if converter is None:
                values[primary_names[name]] = tensor
    return {
        name: values.get(name)
        for name, weight in weights.items()
        if name in changed or not all(is_lossless(dtype, weight.dtype) for dtype in saved_dtypes.get(name, all_dtypes))
    }
