"""Gives each parameter a canonical name, which stays the same under peft, DDP, FSDP and torch.compile.

Stores, --params and optimizer state all refer to parameters by these names.
"""

import re
from collections.abc import Iterator
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from gradattr.errors import GradattrError

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "original_module", "token_adapter"}
# peft nests one LoRA wrapper in another for each fused parameter, and only their depth tells their matrices apart.
_BASE_LAYER = re.compile(r"\.base_layer\b(?!(\.base_layer)*\.lora_[AB]\b)")
_OUTER_PREFIX = re.compile(r"^(module\.)*(base_model\.model\.)?")
_ADAPTER_NAME = re.compile(
    r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)\.(?!weight$|bias$)[^.]+"
)
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+")


def canonical_name(name: str) -> str:
    """Remove wrappers and the adapter's name, leaving a name like `model.layers.0.self_attn.q_proj.lora_A.weight`."""
    name = _BASE_LAYER.sub("", ".".join(part for part in name.split(".") if part not in _WRAPPERS))
    return _SAVED_COPY.sub("", _ADAPTER_NAME.sub(r".\1", _OUTER_PREFIX.sub("", name)))


def language_model(model: nn.Module) -> Any:
    """Return the transformers model inside any peft, DDP, FSDP, DeepSpeed or torch.compile wrappers."""
    while True:
        inner = model._modules.keys() & {"module", "_orig_mod", "_fsdp_wrapped_module"}
        if inner:
            model = getattr(model, inner.pop())
        elif isinstance(model, PeftModel):
            model = model.get_base_model()
        else:
            return model


def text_config(model: nn.Module) -> Any:
    """Return the model's config or, for a multimodal model, the config of its language model."""
    config: Any = getattr(language_model(model), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def input_embedding(model: nn.Module) -> Any:
    """Return the token embedding layer, without any wrappers."""
    embedding = language_model(model).get_input_embeddings()
    embedding = getattr(embedding, "_fsdp_wrapped_module", embedding)
    embedding = getattr(embedding, "token_adapter", embedding)
    return embedding.get_base_layer() if isinstance(embedding, BaseTunerLayer) else embedding


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters in use by canonical name, in the model's order. A tied weight appears once."""
    weights: dict[str, nn.Parameter] = {}
    seen: set[nn.Parameter] = set()
    for name, parameter in _parameters_in_use(model):
        if parameter not in seen and weights.setdefault(name, parameter) is not parameter:
            raise GradattrError(f"Several adapters are active on {name}. Activate one, or combine them into one.")
        seen.add(parameter)
    return weights


def adapter_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that the active adapter trains: its matrices, its `modules_to_save` and any biases."""
    trained = {parameter for _, parameter, active in _adapter_parameters(model) if active}
    configs = getattr(language_model(model), "peft_config", {})
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            biases = {getattr(configs.get(name), "bias", "none") for name in layer.active_adapters}
            if "all" in biases:
                trained.update(parameter for name, parameter in model.named_parameters() if name.endswith("bias"))
                break
            if biases != {"none"} and getattr(layer.get_base_layer(), "bias", None) is not None:
                trained.add(layer.get_base_layer().bias)
    return {name: parameter for name, parameter in named_weights(model).items() if parameter in trained}


def base_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that are not the active adapter's, by canonical name."""
    adapter = adapter_weights(model)
    return {name: weight for name, weight in named_weights(model).items() if name not in adapter}


def select_parameters(model: nn.Module, params: str) -> dict[str, nn.Parameter]:
    """Return the parameters that --params selects: `full`, `lora`, or those that match a regular expression."""
    weights = named_weights(model)
    if params == "full":
        selected = weights
    elif params == "lora":
        selected = adapter_weights(model)
    else:
        # A tied weight is selected if any of its names matches.
        matched = {parameter for name, parameter in _parameters_in_use(model) if re.search(params, name)}
        selected = {name: parameter for name, parameter in weights.items() if parameter in matched}
    if not selected:
        examples = ", ".join(list(weights)[:: max(1, len(weights) // 3)][:3])
        raise GradattrError(f"--params {params} selects no parameter. This model's names look like: {examples}.")
    for name, parameter in selected.items():
        if not parameter.is_floating_point() or hasattr(parameter, "quant_state"):
            raise GradattrError(f"{name} is quantized, so it has no gradient. Use --params lora with a quantized base.")
    return selected


def _parameters_in_use(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield each parameter under all its canonical names, except inactive adapters and layers that a copy replaces."""
    unused = {name for name, _, active in _adapter_parameters(model) if not active}
    for path, layer in model.named_modules():
        if not isinstance(layer, AuxiliaryTrainingWrapper):
            continue
        if any(adapter in getattr(layer, "modules_to_save", ()) for adapter in layer.active_adapters):
            unused.update(name for name, _ in layer.original_module.named_parameters(f"{path}.original_module"))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in unused:
            yield canonical_name(name), parameter


def _adapter_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, bool]]:
    """Yield each adapter parameter with its full name and whether its adapter is active."""
    for path, layer in model.named_modules():
        if isinstance(layer, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
            for name, parameter in layer.named_parameters(remove_duplicate=False):
                attribute, _, rest = name.partition(".")
                if attribute in layer.adapter_layer_names:
                    yield f"{path}.{name}", parameter, rest.partition(".")[0] in layer.active_adapters
