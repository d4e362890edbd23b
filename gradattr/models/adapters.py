"""Loads a saved peft adapter onto its base model, so that the result equals the model that was trained.

That can take more than peft does: the vocabulary may have been resized, and initializations such as PiSSA change the
base weights. `load_model` and the fingerprints use this module.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.checkpoint import wrap_load_errors
from gradattr.models.multimodal import portable_name, rename_adapter_for
from gradattr.models.names import adapter_weights, canonical_name, named_weights
from gradattr.models.saved_weights import compute_dtype, is_lossless, original_values
from gradattr.utils.console import note

_VOCABULARY_WEIGHT = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
# Values of `init_lora_weights` that do not change the base model.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Values that change the base model in a way that depends only on its weights, so that loading can repeat it.
_REPEATABLE_INITS = ("pissa", "olora", "loftq")
_CONVERT_ADVICE = (
    "Pass the live model, convert the adapter to plain LoRA (peft's save_pretrained takes "
    "path_initial_model_for_weight_conversion), or save the residual base, name it with --model, and set "
    "init_lora_weights to true in adapter_config.json."
)


@dataclass(frozen=True)
class SavedAdapter:
    config: Any
    weights: dict[str, Tensor]


def read_adapter(name: str) -> SavedAdapter:
    """Read an adapter's config and weights from a folder or the Hub, and refuse kinds that cannot be loaded."""
    with wrap_load_errors("adapter", name):
        config = PeftConfig.from_pretrained(name)
        if config.is_prompt_learning:
            raise GradattrError(f"{name} is a prompt-learning adapter, which gradattr does not support.")
        init = _init_method(config)
        if init not in (*_PLAIN_INITS, *_REPEATABLE_INITS):
            raise GradattrError(
                f"{name} was initialized by {init}, which changed its base in a way that loading cannot repeat. "
                + _CONVERT_ADVICE
            )
        return SavedAdapter(config, load_peft_weights(name, device="cpu"))


def saved_vocabulary(adapter: str | None) -> int | None:
    """Return the number of tokens in an embedding saved with the adapter. peft saves one if it was resized."""
    if adapter:
        for key, tensor in read_adapter(adapter).weights.items():
            if _VOCABULARY_WEIGHT.search(key):
                return len(tensor)
    return None


def _describe_base_change(config: Any) -> str | None:
    """Describe how an adapter with this config changes the base weights, or return None if it does not.

    The text is part of the model's fingerprint, so it must stay the same.
    """
    init = _init_method(config)
    changes = [init] if init in _REPEATABLE_INITS else []
    if init == "loftq":
        changes += [f"{key}={value}" for key, value in sorted(dict(config.loftq_config).items())]
    if getattr(config, "kasa_config", None):
        changes.append("kasa")
    return " ".join(changes) or None


def changed_weights(model: nn.Module) -> dict[str, str]:
    """Map the name of each base weight that the adapter's initialization changed to a description of the change."""
    change = _describe_base_change(model.active_peft_config) if isinstance(model, PeftModel) else None
    return dict.fromkeys(_adapted_weight_names(adapter_weights(model)), change) if change else {}


def saved_adapter_values(model: nn.Module, adapter: str | None) -> dict[str, Tensor]:
    """Return the values in the adapter's file, keyed by the canonical names of the model's weights that they set."""
    if adapter is None:
        return {}
    saved = {portable_name(canonical_name(key)): value for key, value in read_adapter(adapter).weights.items()}
    # Keyed by parameter, since a tied weight may be saved under either of its names.
    values = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        key = portable_name(canonical_name(name))
        if key in saved and ".original_module." not in name:
            values[weight] = saved[key]
    return {name: values[weight] for name, weight in named_weights(model).items() if weight in values}


def load_adapter(model: Any, options: ModelOptions, *, as_saved: bool) -> nn.Module:
    """Wrap the model in the adapter `options.adapter`. With `as_saved`, its weights are never rounded by a cast."""
    assert options.adapter is not None
    saved = read_adapter(options.adapter)
    with wrap_load_errors("adapter", options.adapter):
        config, weights = rename_adapter_for(model, saved.config, saved.weights)
        config.inference_mode = True
        change = _describe_base_change(config)
        widened = _restore_full_precision(model, options, change, weights) if change else []
        _resize_vocabulary(model, saved_vocabulary(options.adapter))
        device = model.get_input_embeddings().weight.device
        adapted = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(model, config)
        for weight in widened:
            weight.data = weight.data.to(device, compute_dtype(options))
        if widened:
            adapted.to(device)
        set_adapter_weights(adapted, weights, options.adapter)
    if as_saved:
        parameters = named_weights(adapted)
        for name, value in saved_adapter_values(adapted, options.adapter).items():
            if not is_lossless(value.dtype, parameters[name].dtype):
                parameters[name].data = value
    return adapted


def _init_method(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", True)).lower()


def _adapted_weight_names(names: Iterable[str]) -> list[str]:
    """Return the names of the base weights that the LoRA matrices among `names` adapt."""
    return [name.replace(".lora_A.", ".") for name in names if name.endswith(".lora_A.weight")]


def _restore_full_precision(
    model: Any, options: ModelOptions, change: str, saved: dict[str, Tensor]
) -> list[nn.Parameter]:
    """Put unrounded float32 values in the weights that peft will decompose, and return those weights.

    Rounding can move a matrix's leading singular vectors far, and the adapter would then not fit its base.
    """
    note(
        f"{options.adapter} was initialized by {change}, which changes the base model. Applying that change again, so "
        f"--model must be the original base."
    )
    if getattr(model, "is_quantized", False):
        if change == "olora":  # the only one that peft applies to quantized weights
            return []
        raise GradattrError(
            f"{options.adapter} was initialized by {change}, which cannot be repeated on a quantized base. "
            + _CONVERT_ADVICE
        )
    weights, originals = named_weights(model), original_values(model, options)
    widened = []
    for name in weights.keys() & _adapted_weight_names(map(canonical_name, saved)):
        value = originals.get(name)
        if value is not None or weights[name].dtype != compute_dtype(options):
            weights[name].data = (weights[name].data if value is None else value).float()
            widened.append(weights[name])
    return widened


def _resize_vocabulary(model: Any, size: int | None) -> None:
    old_size = model.get_input_embeddings().num_embeddings
    if size not in (None, old_size):
        note(f"Resizing the vocabulary from {old_size:,} to the adapter's {size:,} tokens.")
        model.resize_token_embeddings(size, mean_resizing=False)
        # Whatever the adapter does not overwrite must not be random.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[old_size:] = 0


def set_adapter_weights(model: Any, weights: dict[str, Tensor], adapter: str) -> None:
    """Load `weights` into the active adapter, and refuse missing or unexpected keys, which peft before 0.22 ignores."""
    try:
        result = set_peft_model_state_dict(model, dict(weights))
    except KeyError as error:  # one of its modules_to_save
        raise GradattrError(f"The adapter {adapter} has no weights for {error.args[0]}.") from error
    # Older versions of peft save what all layers share, such as VeRA's projections, under a name that they cannot load.
    shared = {f"{key}.{model.active_adapter}": weights[key] for key in result.unexpected_keys if key in weights}
    placed = shared.keys() - set(model.load_state_dict(shared, strict=False).unexpected_keys)
    unexpected = [key for key in result.unexpected_keys if f"{key}.{model.active_adapter}" not in placed]
    # A tied weight is loaded if any one of its names is.
    missing_keys = set(result.missing_keys)
    parameters = list(model.named_parameters(remove_duplicate=False))
    loaded = {weight for name, weight in parameters if name not in missing_keys}
    unloaded = set(adapter_weights(model).values()) - loaded
    missing = [name for name, weight in parameters if weight in unloaded and model.active_adapter in name.split(".")]
    problems = [
        f"{kind} adapter keys ({len(names):,}, such as {canonical_name(names[0])})"
        for kind, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    if problems:
        raise GradattrError(
            f"The adapter {adapter} does not fit this model: it has {' and '.join(problems)}. "
            "Name the base that it was trained on with --model, and check that its file is complete."
        )
