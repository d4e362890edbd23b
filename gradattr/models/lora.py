"""Fresh LoRA adapters that depend on the seed alone."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from gradattr.config.model import LoraOptions
from gradattr.errors import GradattrError
from gradattr.models.multimodal import other_towers
from gradattr.models.names import adapter_weights
from gradattr.models.state import preserve_model_state
from gradattr.utils.console import note
from projectors.randomness import random_integers, stream_key

_LEVELS = 1 << 24  # as many as float32 holds exactly
_MIXES_TOKENS = re.compile(r"attention|attn|mla$|mixer|deltanet", re.IGNORECASE)
# Of latent attention's two steps, the second, as q_b_proj and kv_b_proj: it gives the heads their queries and values.
_QUERY_OR_VALUE = re.compile(r"(.*_)?w?(q|v|qv|kv|qkv|qkvz|query|value)(_(?!a_|a$).*)?|c_attn|in_proj", re.IGNORECASE)
# What experts' layers were called before transformers fused them. peft still takes these names for some families.
_FUSED_AS = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "w1": "gate_up_proj", "w3": "gate_up_proj"}
_FUSED_AS |= {"w2": "down_proj"}


def attach_lora(
    model: Any, options: LoraOptions, seed: int, dropout: float = 0.0, beyond_text: bool | None = None
) -> Any:
    """Wrap the model in a trainable adapter. As in peft, B is zero and A is uniform within 1 / sqrt(inputs).

    With `beyond_text`, a vision tower's layers of the same names are wrapped too. By default that is so where the
    causal class has the tower, as Gemma 3's does, since a seed must keep giving the same rows.
    """
    towers = tuple(f"{path}." for path in other_towers(model))
    layers = dict(model.named_modules())
    text = {path: layer for path, layer in layers.items() if not f"{path}.".startswith(towers)}
    targets = options.lora_targets or _default_targets(model, text)
    if beyond_text is None:
        beyond_text = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model)
    # peft cannot wrap a layer that only holds others, as those of Gemma 4's towers do.
    if not beyond_text or any(_named(path, targets) and layers[path]._modules for path in layers.keys() - text.keys()):
        layers, excluded = text, [rf"{re.escape(tower[:-1])}(\..*)?" for tower in towers]
    else:
        excluded = []
    # Nor a router that passes for a linear layer but returns several tensors, as Llama 4's does.
    excluded += [re.escape(path) for path, layer in layers.items() if _is_linear_router(layer)]
    fused = [f"{path}.{name}" for path, layer in layers.items() for name in _fused_parameters(layer)]
    no_layer = [name for name in targets if name != "all-linear" and not any(_named(path, [name]) for path in layers)]
    parameters = [name for name in no_layer if any(_named(path, [name]) for path in fused)]
    for name in no_layer:
        if not any(_named(path, [name, _FUSED_AS.get(name, name)]) for path in fused):
            raise GradattrError(f"--lora-targets names {name}, but this model has no such layer.")
    # Where some names are of fused experts, one that shared experts have too means both.
    if parameters:
        parameters = [name for name in targets if any(_named(path, [name]) for path in fused)]
    modules = [name for name in targets if name not in parameters or name not in no_layer]
    config = LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=dropout,
        target_modules="all-linear" if modules == ["all-linear"] else modules,
        target_parameters=parameters or None,
        exclude_modules="|".join(excluded) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    # peft's own initialization would advance the caller's random state.
    with torch.random.fork_rng(devices=[]):
        try:
            adapted = get_peft_model(model, config)
        except ValueError as error:
            raise GradattrError(f"Cannot attach an adapter: {' '.join(str(error).split())[:300]}") from error
    wrapped = {getattr(layer, "parameter_name", None) for layer in adapted.modules()}
    for name in set(no_layer) - set(parameters):
        if _FUSED_AS[name] not in wrapped:
            adapted.unload()
            raise GradattrError(f"This model's experts have no {name}. Name {_FUSED_AS[name]} in --lora-targets.")
    experts = sorted({path.rpartition(".")[2] for path in fused if ".experts." in path})
    if experts and wrapped == {None} and {"all-linear", "down_proj", *_FUSED_AS} & set(targets):
        note(f"The fused experts get no adapter. For that, list the layers and add {','.join(experts)}.")
    for name, weight in adapter_weights(adapted).items():
        if name.endswith(("lora_A.weight", "lora_embedding_B")):
            levels = random_integers(stream_key(seed, "lora", name), weight.numel(), _LEVELS)
            uniform = (levels.double() * 2 / _LEVELS - 1) / math.sqrt(weight.shape[1])
            weight.data.copy_(uniform.view(weight.shape))
    return adapted


@contextmanager
def fresh_lora(
    model: nn.Module, options: LoraOptions, seed: int, beyond_text: bool | None = None
) -> Iterator[nn.Module]:
    """An adapter that is taken off again, since the model may be the caller's."""
    orders = [(module._parameters, list(module._parameters)) for module in model.modules()]
    with preserve_model_state(model):
        adapted = attach_lora(model, options, seed, beyond_text=beyond_text)
        try:
            yield adapted
        finally:
            adapted.unload()
            # Each forward pass under peft moves a fused parameter to the end of its module.
            for parameters, names in orders:
                parameters.update({name: parameters.pop(name) for name in names})


def _named(path: str, names: Any) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _is_linear_router(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Router")


def _fused_parameters(layer: nn.Module) -> list[str]:
    return [name for name, weight in layer.named_parameters(recurse=False) if weight.ndim == 3 and name != "weight"]


def _default_targets(model: Any, layers: dict[str, nn.Module]) -> tuple[str, ...]:
    """The attention's query and value projections, or the fused layer that holds them."""
    names = {path.rpartition(".")[2] for path in layers}
    if {"q_proj", "v_proj"} <= names:
        return ("q_proj", "v_proj")
    family = model.config.model_type
    listed = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family, ())
    if listed and set(listed) <= names:
        return tuple(listed)
    fitting = [
        (type(layer).__name__, name)
        for layer in layers.values()
        for name, child in layer.named_children()
        if isinstance(child, (nn.Linear, Conv1D)) and _QUERY_OR_VALUE.fullmatch(name)
    ]
    # Those of the attention itself come first: a sparse attention's indexer has queries too, with no gradient.
    found = {name for holder, name in fitting if _MIXES_TOKENS.search(holder)} or {name for _, name in fitting}
    if not found:
        raise GradattrError(
            f"Found no query and value projections in this {family} model. Name its layers with --lora-targets, "
            "or give --lora-targets all-linear."
        )
    return tuple(sorted(found))
