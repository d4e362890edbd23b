"""What a model is, by content: the same wherever its files lie and whichever precision it computes in."""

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
from gradattr.models.checkpoint import checkpoint_files, holds, lost_values, main_dtype, saved_tensors
from gradattr.models.config import config_settings
from gradattr.models.load import load_base, load_config, load_model
from gradattr.models.names import adapter_weights, canonical_name, language_model, named_weights, text_config
from gradattr.models.quantization import is_dequantized
from gradattr.models.sharded import gather_weight

_TRANSFER = 1 << 24
_CHUNK = 1 << 19  # widened, it stays in a core's cache
# Those that leave no trace in an adapter's weights.
_ADAPTER_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "init_lora_weights")


def tensor_digest(tensor: Tensor) -> str:
    """Floats are hashed as float32, so that widening a half-precision checkpoint changes nothing."""
    digest = xxhash.xxh3_128(str(tuple(tensor.shape)).encode())
    for part in tensor.detach().reshape(-1).split(_TRANSFER):
        for chunk in part.cpu().split(_CHUNK):
            digest.update((chunk.float() if chunk.is_floating_point() else chunk).contiguous().numpy().data)
    return digest.hexdigest()


def combine_digests(digests: Mapping[str, object]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(f"{name} {digests[name]}" for name in sorted(digests)).encode())


def weights_fingerprint(model: nn.Module) -> str:
    """Of all but the adapter, as it is in memory."""
    return combine_digests(tensor_digests(base_weights(model)))


def adapter_fingerprint(model: nn.Module, values: Mapping[str, Tensor] | None = None) -> str | None:
    """`values` stand in for those in memory."""
    digests: dict[str, object] = {**tensor_digests(adapter_weights(model) | dict(values or {}))}
    for path, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer) and isinstance(getattr(layer, "scaling", None), dict):
            for name in layer.scaling.keys() & layer.active_adapters:
                # Named through a matrix, since only those keep the depth of wrappers that are nested.
                owner = canonical_name(f"{path}.lora_A").removesuffix(".lora_A")
                digests[f"{owner} scaling"] = float(layer.scaling[name])
    return combine_digests(digests) if digests else None


def variant(model: nn.Module, *, of_text: bool = True) -> dict[str, Any]:
    """What changes the model's function without changing its weights. The first release missed `text_config`."""
    config: Any = getattr(language_model(model), "config", None)
    text = text_config(model) if of_text else config
    rope = getattr(text, "rope_parameters", None) or {}
    found = {"model_type": getattr(config, "model_type", None)}
    found |= {f"rope_{key.removeprefix('rope_')}": rope.get(key) for key in ("rope_type", "rope_theta", "factor")}
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            found["quantize"] = getattr(module.weight, "quant_type", "int8")
            break
    return {key: value for key, value in found.items() if value is not None}


def files_identity(options: ModelOptions, *, weights: bool, from_scratch: bool = False) -> dict[str, str]:
    """What training would start from, by content, without loading it. The keys are worded for a message."""
    saved = saved_tensors(options) if weights and not from_scratch else None
    found = {"weights": combine_digests(tensor_digests(saved))} if saved else {}
    settings = config_settings(load_config(options).get_text_config(), training=True)
    if not from_scratch:
        settings.pop("initializer_range", None)
    found |= _by_key(settings, "config.json")
    if options.adapter is not None:
        adapter = read_adapter(options.adapter)
        found["adapter's weights"] = combine_digests(tensor_digests(adapter.weights))
        found |= _by_key({key: getattr(adapter.config, key, None) for key in _ADAPTER_SETTINGS}, "adapter_config.json")
    return found


def _by_key(settings: Mapping[str, Any], file: str) -> dict[str, str]:
    return {f"{key} in {file}": json.dumps(value, sort_keys=True, default=str) for key, value in settings.items()}


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    adapter = adapter_weights(model)
    return {name: weight for name, weight in named_weights(model).items() if name not in adapter}


def tensor_digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Of a sharded model, every rank must ask for the same weights in the same order."""
    return {name: tensor_digest(gather_weight(tensor)) for name, tensor in tensors.items()}


class Fingerprints(NamedTuple):
    weights: str
    adapter: str | None
    # For each of the two, where it differs: the hash of its rounded values, which the first release recorded.
    earlier: dict[str, str]


class _Digests(NamedTuple):
    saved: str
    rounded: str


class SavedModel:
    """Hashes each checkpoint once for each `cache`, which lasts for a run.

    Make it before the model is loaded, so that files which are replaced meanwhile cannot leave a stale entry.
    """

    def __init__(self, options: ModelOptions, cache: dict[Any, Any], *, sharded: bool) -> None:
        self._options, self._cache, self._sharded = options, cache, sharded
        self._on_cpu = dataclasses.replace(options, device="cpu", quantize=None, attention=None)
        config = load_config(options)
        self._dequantized = is_dequantized(config)
        self._dtype = getattr(torch, options.dtype or "float32")
        # The first release hashed a float32 run as loaded, and any other in the precision that config.json names.
        widened = self._dtype == torch.float32 and not (options.quantize or sharded)
        self._earlier_dtype = torch.float32 if widened else config.dtype or main_dtype(options)
        self._base_stamp = _stamp([*checkpoint_files(options), Path(options.model, "config.json")])
        self._stamp = self._base_stamp + _stamp(Path(options.adapter or options.model).glob("adapter_*"))

    def fingerprints(self, model: nn.Module, recorded: Collection[str] = ()) -> Fingerprints:
        """`recorded` are the weights' fingerprints in the stores that this model should match."""
        key = (self._stamp, self._options.adapter)
        if key not in self._cache:
            found = self._cache[key] = self._compute(model)
            earlier = found.earlier.get(found.weights)
            if earlier and recorded and found.weights not in recorded and earlier not in recorded:
                # In a few settings, only loading as the first release did gives its rounded values.
                dtype: Any = str(self._earlier_dtype).removeprefix("torch.")
                again = load_model(dataclasses.replace(self._on_cpu, dtype=dtype))
                found.earlier[found.weights] = weights_fingerprint(again)
        return self._cache[key]

    def _compute(self, model: nn.Module) -> Fingerprints:
        weights, changes = base_weights(model), changed_weights(model)
        brought = saved_adapter_values(model, self._options.adapter)
        digests = self._of_checkpoint(model, {name: weights[name] for name in weights.keys() - brought.keys()}, changes)
        digests |= self._of_values(weights, {name: brought[name] for name in weights.keys() & brought.keys()})
        # A residual depends on the machine and the precision, so its recipe stands for it.
        residuals = {name: weights[name] for name in weights.keys() & changes.keys() - brought.keys()}
        for name, own in tensor_digests({name: self._rounded(value) for name, value in residuals.items()}).items():
            digests[name] = _Digests(f"{digests[name].saved} {changes[name]}", own)
        saved = combine_digests({name: own.saved for name, own in digests.items()})
        rounded = combine_digests({name: own.rounded for name, own in digests.items()})
        trained = {name: weight for name, weight in adapter_weights(model).items() if name in brought}
        unrounded = {name: brought[name] for name in trained if not holds(trained[name].dtype, brought[name].dtype)}
        adapter = adapter_fingerprint(model, unrounded)
        earlier = {saved: rounded}
        # peft keeps an adapter's own matrices in float32, but not the layers that it trains whole.
        whole = {name: weight for name, weight in trained.items() if "lora_" not in name}
        if adapter and whole:
            earlier[adapter] = str(
                adapter_fingerprint(model, {n: w.detach().to(self._dtype) for n, w in whole.items()})
            )
        return Fingerprints(saved, adapter, {new: old for new, old in earlier.items() if new != old})

    def _of_checkpoint(
        self, model: nn.Module, weights: Mapping[str, Tensor], changed: Mapping[str, str]
    ) -> dict[str, _Digests]:
        """Each adapter of a series finds the digests of their base here."""
        known = self._cache.setdefault((self._base_stamp, type(language_model(model))), {})
        new = {name: weight for name, weight in weights.items() if (name, weight.shape) not in known}
        if new and self._dequantized:
            # Dequantized values depend on the precision, so the quantized files stand for them.
            if "files" not in known:
                known["files"] = combine_digests(tensor_digests(saved_tensors(self._options)))
            found = {name: _Digests(known["files"], own) for name, own in tensor_digests(new).items()}
            known |= {(name, new[name].shape): own for name, own in found.items()}
        elif new:
            lost = {name: value for name, value in lost_values(model, self._options, changed).items() if name in new}
            again: dict[str, Any] = {}
            if any(value is None for value in lost.values()):
                again = dict(load_base(self._on_cpu, as_saved=True).named_parameters(remove_duplicate=False))
            values = new | {name: again[name] if value is None else value for name, value in lost.items()}
            known |= {(name, new[name].shape): own for name, own in self._of_values(weights, values).items()}
        return {name: known[name, weight.shape] for name, weight in weights.items()}

    def _of_values(self, weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> dict[str, _Digests]:
        values = {name: _resized(value, weights[name]) for name, value in values.items()}
        saved = tensor_digests(values)
        wide = [name for name, value in values.items() if not holds(self._earlier_dtype, value.dtype)]
        # In its own precision the loaded model shows which weights transformers keeps in float32.
        loaded = self._dtype == self._earlier_dtype and not self._options.quantize and not self._sharded
        rounded = tensor_digests({name: weights[name] if loaded else self._rounded(values[name]) for name in wide})
        return {name: _Digests(own, rounded.get(name, own)) for name, own in saved.items()}

    def _rounded(self, value: Tensor) -> Tensor:
        return value if holds(self._earlier_dtype, value.dtype) else value.detach().to(self._earlier_dtype)


def _resized(value: Tensor, weight: Tensor) -> Tensor:
    """As an embedding is cut or padded for an adapter's vocabulary."""
    if value.shape == weight.shape or not weight.is_floating_point():
        return value
    return torch.cat([value[: len(weight)], value.new_zeros(max(0, len(weight) - len(value)), *value.shape[1:])])


def _stamp(paths: Iterable[Path]) -> tuple[Any, ...]:
    """Changes whenever one of the files is written or replaced."""
    found = [(str(path), path.stat()) for path in sorted(paths) if path.is_file()]
    return tuple((name, own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for name, own in found)
