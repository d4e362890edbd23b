"""Computes fingerprints: hashes that identify a model by its weights, whatever its path or --dtype.

Stores record them, so that gradients from different models are never compared or appended to each other. Because
they are stored, no change to this module may change a fingerprint.

The first release hashed weights after rounding them to the run's precision. Those "legacy" fingerprints are computed
too, so that its stores still match their models.
"""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from gradattr.config.model import ModelOptions
from gradattr.models.adapters import changed_weights, read_adapter, saved_adapter_values
from gradattr.models.distributed.sharded import gather_weight
from gradattr.models.load import load_base, load_config, load_model
from gradattr.models.names import (
    adapter_weights,
    base_weights,
    canonical_name,
    language_model,
    text_config,
)
from gradattr.models.quantization import is_dequantized
from gradattr.models.saved_weights import (
    checkpoint_files,
    compute_dtype,
    is_lossless,
    main_dtype,
    original_values,
    saved_tensors,
)
from gradattr.models.settings import config_settings

_TRANSFER_SIZE = 1 << 24  # elements copied from a GPU at a time
_CHUNK_SIZE = 1 << 19  # elements converted to float32 at a time, few enough to stay in the CPU's cache
# Settings that affect training but cannot be seen in an adapter's weights.
_ADAPTER_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "init_lora_weights")


def tensor_digest(tensor: Tensor) -> str:
    """Hash a tensor's shape and values. Floats are hashed as float32, so an exact upcast keeps the digest."""
    digest = xxhash.xxh3_128(str(tuple(tensor.shape)).encode())
    for part in tensor.detach().reshape(-1).split(_TRANSFER_SIZE):
        for chunk in part.cpu().split(_CHUNK_SIZE):
            digest.update((chunk.float() if chunk.is_floating_point() else chunk).contiguous().numpy().data)
    return digest.hexdigest()


def combine_digests(digests: Mapping[str, object]) -> str:
    """Hash a mapping of names to digests or other values, regardless of its order."""
    return xxhash.xxh3_128_hexdigest("\n".join(f"{name} {digests[name]}" for name in sorted(digests)).encode())


def weights_fingerprint(model: nn.Module) -> str:
    """Hash the base model's weights as they are in memory."""
    return combine_digests(_tensor_digests(base_weights(model)))


def adapter_fingerprint(model: nn.Module, values: Mapping[str, Tensor] | None = None) -> str | None:
    """Hash the active adapter's weights and scaling, or return None if there is no adapter.

    `values` replace the weights of the same names.
    """
    digests: dict[str, object] = {**_tensor_digests(adapter_weights(model) | dict(values or {}))}
    for path, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer) and isinstance(getattr(layer, "scaling", None), dict):
            for name in layer.scaling.keys() & layer.active_adapters:
                # `canonical_name` tells nested LoRA wrappers apart only in the names of their matrices.
                owner = canonical_name(f"{path}.lora_A").removesuffix(".lora_A")
                digests[f"{owner} scaling"] = float(layer.scaling[name])
    return combine_digests(digests) if digests else None


def variant(model: nn.Module, *, use_text_config: bool = True) -> dict[str, Any]:
    """Return the settings that change the model's outputs without changing its weights, such as RoPE scaling.

    `use_text_config=False` ignores a multimodal model's `text_config`, as the stores of the first release did.
    """
    config: Any = getattr(language_model(model), "config", None)
    text = text_config(model) if use_text_config else config
    rope = getattr(text, "rope_parameters", None) or {}
    settings = {"model_type": getattr(config, "model_type", None)}
    settings |= {f"rope_{key.removeprefix('rope_')}": rope.get(key) for key in ("rope_type", "rope_theta", "factor")}
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            settings["quantize"] = getattr(module.weight, "quant_type", "int8")
            break
    return {key: value for key, value in settings.items() if value is not None}


def files_identity(options: ModelOptions, *, weights: bool, from_scratch: bool = False) -> dict[str, str]:
    """Identify a model's files by content, without loading the model. The keys are worded for use in messages."""
    saved = saved_tensors(options) if weights and not from_scratch else None
    identity = {"weights": combine_digests(_tensor_digests(saved))} if saved else {}
    settings = config_settings(load_config(options).get_text_config(), training=True)
    if not from_scratch:
        settings.pop("initializer_range", None)
    identity |= _describe_settings(settings, "config.json")
    if options.adapter is not None:
        adapter = read_adapter(options.adapter)
        identity["adapter's weights"] = combine_digests(_tensor_digests(adapter.weights))
        identity |= _describe_settings(
            {key: getattr(adapter.config, key, None) for key in _ADAPTER_SETTINGS}, "adapter_config.json"
        )
    return identity


def _describe_settings(settings: Mapping[str, Any], file: str) -> dict[str, str]:
    return {f"{key} in {file}": json.dumps(value, sort_keys=True, default=str) for key, value in settings.items()}


def _tensor_digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Hash each tensor. If they are sharded, every rank must pass the same tensors in the same order."""
    return {name: tensor_digest(gather_weight(tensor)) for name, tensor in tensors.items()}


class Fingerprints(NamedTuple):
    """The fingerprints of a base model and its adapter. `legacy` maps each to its legacy form, where that differs."""

    weights: str
    adapter: str | None
    legacy: dict[str, str]


class _Digests(NamedTuple):
    """The digests of one weight: as it is saved, and as the first release rounded it."""

    saved: str
    legacy: str


class CheckpointHasher:
    """Computes the fingerprints of a model that is loaded from files, from the values in those files.

    `cache` is shared by a whole command, so a base model is hashed once however many adapters use it. Create this
    object before loading the model, so that files which are replaced meanwhile cannot leave a stale cache entry.
    """

    def __init__(self, options: ModelOptions, cache: dict[Any, Any], *, sharded: bool) -> None:
        self._options, self._cache = options, cache
        self._cpu_options = dataclasses.replace(options, device="cpu", quantize=None, attention=None)
        config = load_config(options)
        self._dequantized = is_dequantized(config)
        self._dtype = compute_dtype(options)
        # The first release hashed a plain float32 model as loaded, and any other in the dtype that config.json names.
        plain = not (options.quantize or sharded)
        if plain and self._dtype == torch.float32:
            self._legacy_dtype = torch.float32
        else:
            self._legacy_dtype = config.dtype or main_dtype(options)
        self._loaded_as_legacy = plain and self._dtype == self._legacy_dtype
        self._base_key = _file_stamps([*checkpoint_files(options), Path(options.model, "config.json")])
        self._adapter_key = _file_stamps(Path(options.adapter or options.model).glob("adapter_*"))

    def fingerprints(self, model: nn.Module, recorded: Collection[str] = ()) -> Fingerprints:
        """Fingerprint the loaded model. `recorded` are the weights' fingerprints in stores that it should match."""
        key = (self._base_key, self._adapter_key, self._options.adapter)
        if key not in self._cache:
            result = self._cache[key] = self._compute(model)
            legacy = result.legacy.get(result.weights)
            if legacy and recorded and result.weights not in recorded and legacy not in recorded:
                # In a few settings, only loading the model as the first release did reproduces its rounding.
                dtype: Any = str(self._legacy_dtype).removeprefix("torch.")
                reloaded = load_model(dataclasses.replace(self._cpu_options, dtype=dtype))
                result.legacy[result.weights] = weights_fingerprint(reloaded)
        return self._cache[key]

    def _compute(self, model: nn.Module) -> Fingerprints:
        adapter_values = saved_adapter_values(model, self._options.adapter)
        digests = self._base_digests(model, adapter_values)
        weights = combine_digests({name: digest.saved for name, digest in digests.items()})
        legacy = {weights: combine_digests({name: digest.legacy for name, digest in digests.items()})}

        unrounded, saved_layers = {}, {}
        for name, weight in adapter_weights(model).items():
            if name not in adapter_values:
                continue
            if not is_lossless(adapter_values[name].dtype, weight.dtype):
                unrounded[name] = adapter_values[name]
            # peft keeps LoRA matrices in float32, but rounds the layers in `modules_to_save`.
            if "lora_" not in name:
                saved_layers[name] = weight.detach().to(self._dtype)
        adapter = adapter_fingerprint(model, unrounded)
        if adapter and saved_layers:
            legacy[adapter] = str(adapter_fingerprint(model, saved_layers))
        return Fingerprints(weights, adapter, {new: old for new, old in legacy.items() if new != old})

    def _base_digests(self, model: nn.Module, adapter_values: Mapping[str, Tensor]) -> dict[str, _Digests]:
        """Hash each base weight. The adapter's file replaces some of them, such as a resized embedding."""
        weights, changes = base_weights(model), changed_weights(model)
        from_checkpoint = {name: weight for name, weight in weights.items() if name not in adapter_values}
        from_adapter = {name: value for name, value in adapter_values.items() if name in weights}
        digests = self._checkpoint_digests(model, from_checkpoint, changes) | self._hash_values(weights, from_adapter)
        for name, weight in from_checkpoint.items():
            if name in changes:
                # What PiSSA leaves of a weight depends on the machine, so the original and the method identify it.
                digests[name] = _Digests(f"{digests[name].saved} {changes[name]}", tensor_digest(self._round(weight)))
        return digests

    def _checkpoint_digests(
        self, model: nn.Module, weights: Mapping[str, Tensor], changed: Collection[str]
    ) -> dict[str, _Digests]:
        """Hash these weights as the base model's files store them, unless the cache already has them."""
        cache = self._cache.setdefault((self._base_key, type(language_model(model))), {})
        missing = {name: weight for name, weight in weights.items() if (name, weight.shape) not in cache}
        if missing and self._dequantized:
            # Dequantized values depend on the precision, so a hash of the quantized files identifies each weight.
            if "files" not in cache:
                cache["files"] = combine_digests(_tensor_digests(saved_tensors(self._options)))
            for name, digest in _tensor_digests(missing).items():
                cache[name, missing[name].shape] = _Digests(cache["files"], digest)
        elif missing:
            values = dict(missing)
            reloaded = None
            for name, value in original_values(model, self._options, changed).items():
                if name not in missing:
                    continue
                if value is None:  # transformers assembles this weight, so it must load the model again, unrounded
                    if reloaded is None:
                        base = load_base(self._cpu_options, as_saved=True)
                        reloaded = dict(base.named_parameters(remove_duplicate=False))
                    value = reloaded[name]
                values[name] = value
            for name, digests in self._hash_values(weights, values).items():
                cache[name, missing[name].shape] = digests
        return {name: cache[name, weight.shape] for name, weight in weights.items()}

    def _hash_values(self, weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> dict[str, _Digests]:
        """Hash the saved `values` of the loaded `weights`."""
        digests = {}
        for name, value in values.items():
            value = _resize_like(value, weights[name])
            saved = legacy = tensor_digest(value)
            if not is_lossless(value.dtype, self._legacy_dtype):
                # Prefer the loaded weight, since transformers keeps some weights in float32 whatever the dtype.
                legacy = tensor_digest(weights[name] if self._loaded_as_legacy else self._round(value))
            digests[name] = _Digests(saved, legacy)
        return digests

    def _round(self, value: Tensor) -> Tensor:
        return value if is_lossless(value.dtype, self._legacy_dtype) else value.detach().to(self._legacy_dtype)


def _resize_like(value: Tensor, weight: Tensor) -> Tensor:
    """Truncate or zero-pad a saved embedding to the vocabulary size of the loaded weight."""
    if value.shape == weight.shape or not weight.is_floating_point():
        return value
    return torch.cat([value[: len(weight)], value.new_zeros(max(0, len(weight) - len(value)), *value.shape[1:])])


def _file_stamps(paths: Iterable[Path]) -> tuple[Any, ...]:
    """Return a cache key that changes whenever one of the files is written or replaced."""
    stats = [(str(path), path.stat()) for path in sorted(paths) if path.is_file()]
    return tuple((name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
