"""Saved peft adapters: putting one on its base, so that the two are the model that was trained."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.checkpoint import holds, lost_values, wrap_load_errors
from gradattr.models.multimodal import in_layout_of, portable_name
from gradattr.models.names import adapter_weights, canonical_name, named_weights
from gradattr.utils.console import note

_VOCABULARY_WEIGHT = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
# LoRA's initializations that leave the base alone, and those whose change to it follows from its weights alone.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE_INITS = ("pissa", "olora", "loftq")
_CONVERT = (
    "Pass the live model, convert the adapter to plain LoRA (peft's save_pretrained takes "
    "path_initial_model_for_weight_conversion), or save the residual base, name it with --model, and set "
    "init_lora_weights to true in adapter_config.json."
)


@dataclass(frozen=True)
class SavedAdapter:
    config: Any
    weights: dict[str, Tensor]


def read_adapter(name: str) -> SavedAdapter:
    with wrap_load_errors("adapter", name):
        config = PeftConfig.from_pretrained(name)
        if config.is_prompt_learning:
            raise GradattrError(f"{name} is a prompt-learning adapter, which gradattr does not support.")
        init = _init_of(config)
        if init not in (*_PLAIN_INITS, *_REPEATABLE_INITS):
            raise GradattrError(
                f"{name} was initialized by {init}, which changed its base in a way that loading cannot repeat. "
                + _CONVERT
            )
        return SavedAdapter(config, load_peft_weights(name, device="cpu"))


def saved_vocabulary(adapter: str | None) -> int | None:
    """The size of an embedding or head that peft saved with the adapter, as it does once the vocabulary is resized."""
    weights = read_adapter(adapter).weights if adapter else {}
    return next((len(tensor) for key, tensor in weights.items() if _VOCABULARY_WEIGHT.search(key)), None)


def base_change(config: Any) -> str | None:
    """How attaching this adapter changes the weights under it, if it does."""
    init = _init_of(config)
    changes = [init] if init in _REPEATABLE_INITS else []
    if init == "loftq":
        changes += [f"{key}={value}" for key, value in sorted(dict(config.loftq_config).items())]
    if getattr(config, "kasa_config", None):
        changes.append("kasa")
    return " ".join(changes) or None


def changed_weights(model: nn.Module) -> dict[str, str]:
    """The base weights that attaching the adapter changed, each with how."""
    change = base_change(model.active_peft_config) if isinstance(model, PeftModel) else None
    return dict.fromkeys(_weights_under(adapter_weights(model)), change) if change else {}


def saved_adapter_values(model: nn.Module, adapter: str | None) -> dict[str, Tensor]:
    """The model's weights that the adapter's file sets, by canonical name, with the file's values."""
    if adapter is None:
        return {}
    saved = {portable_name(canonical_name(key)): value for key, value in read_adapter(adapter).weights.items()}
    # By identity, since a tied weight may be saved under either of its names.
    values = {
        weight: saved[key]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if ".original_module." not in name and (key := portable_name(canonical_name(name))) in saved
    }
    return {name: values[weight] for name, weight in named_weights(model).items() if weight in values}


def attach_saved(model: Any, options: ModelOptions, *, as_saved: bool) -> nn.Module:
    assert options.adapter is not None
    saved = read_adapter(options.adapter)
    with wrap_load_errors("adapter", options.adapter):
        config, weights = in_layout_of(model, saved.config, saved.weights)
        config.inference_mode = True
        change = base_change(config)
        widened = _prepare_change(model, options, change, weights) if change else []
        _resize(model, saved_vocabulary(options.adapter))
        device = model.get_input_embeddings().weight.device
        adapted = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(model, config)
        for weight in widened:
            weight.data = weight.data.to(device, getattr(torch, options.dtype or "float32"))
        if widened:
            adapted.to(device)
        set_adapter_weights(adapted, weights, options.adapter)
    if as_saved:
        parameters = named_weights(adapted)
        for name, value in saved_adapter_values(adapted, options.adapter).items():
            if not holds(parameters[name].dtype, value.dtype):
                parameters[name].data = value
    return adapted


def _init_of(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", True)).lower()


def _weights_under(names: Any) -> list[str]:
    return [name.replace(".lora_A.", ".") for name in names if name.endswith(".lora_A.weight")]


def _prepare_change(model: Any, options: ModelOptions, change: str, saved: dict[str, Tensor]) -> list[nn.Parameter]:
    """Give peft the unrounded weights to decompose, since rounding can move their leading subspace far."""
    note(f"{options.adapter} was initialized by {change}, which is repeated: --model must be the original base.")
    if getattr(model, "is_quantized", False):
        if change == "olora":  # the only one that peft applies to quantized weights
            return []
        raise GradattrError(
            f"{options.adapter} was initialized by {change}, which cannot be repeated on a quantized base. {_CONVERT}"
        )
    weights, lost = named_weights(model), lost_values(model, options)
    dtype, widened = getattr(torch, options.dtype or "float32"), []
    for name in weights.keys() & _weights_under(map(canonical_name, saved)):
        value = lost.get(name)
        if value is not None or weights[name].dtype != dtype:
            weights[name].data = (weights[name].data if value is None else value).float()
            widened.append(weights[name])
    return widened


def _resize(model: Any, wanted: int | None) -> None:
    known = model.get_input_embeddings().num_embeddings
    if wanted not in (None, known):
        note(f"Resizing the vocabulary from {known:,} to the adapter's {wanted:,} tokens.")
        model.resize_token_embeddings(wanted, mean_resizing=False)
        # Whatever the adapter does not overwrite must not be random.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[known:] = 0


def set_adapter_weights(model: Any, weights: dict[str, Tensor], adapter: str) -> None:
    """Before version 0.22, peft's own loading lets missing and unplaced weights pass."""
    try:
        result = set_peft_model_state_dict(model, dict(weights))
    except KeyError as error:  # one of its modules_to_save
        raise GradattrError(f"The adapter {adapter} has no weights for {error.args[0]}.") from error
    # Older versions of peft save what all layers share, such as VeRA's projections, under a name that they cannot load.
    shared = {f"{key}.{model.active_adapter}": weights[key] for key in result.unexpected_keys if key in weights}
    placed = shared.keys() - set(model.load_state_dict(shared, strict=False).unexpected_keys)
    unexpected = [key for key in result.unexpected_keys if f"{key}.{model.active_adapter}" not in placed]
    unset, parameters = set(result.missing_keys), list(model.named_parameters(remove_duplicate=False))
    unloaded = set(adapter_weights(model).values()) - {weight for name, weight in parameters if name not in unset}
    missing = [name for name, weight in parameters if weight in unloaded and model.active_adapter in name.split(".")]
    faults = [
        f"{kind} adapter keys ({len(names):,}, such as {canonical_name(names[0])})"
        for kind, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    if faults:
        raise GradattrError(
            f"The adapter {adapter} does not fit this model: it has {' and '.join(faults)}. "
            "Name the base that it was trained on with --model, and check that its file is whole."
        )
