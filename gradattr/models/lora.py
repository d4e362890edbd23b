"""Attaches a new LoRA adapter whose weights depend only on the seed.

`gradattr train` trains such an adapter, and `collect --params lora` uses one when the model has none.
"""

import math
import re
from collections.abc import Iterable, Iterator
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
from gradattr.models.multimodal import is_within, non_text_towers
from gradattr.models.names import adapter_weights
from gradattr.models.state import preserve_model_state
from gradattr.utils.console import note
from projectors.randomness import random_integers, stream_key

_LEVELS = 1 << 24  # distinct random values, as many as float32 represents exactly
_ATTENTION_CLASS = re.compile(r"attention|attn|mla$|mixer|deltanet", re.IGNORECASE)
# Latent attention projects in two steps. This matches the second (q_b_proj, kv_b_proj) but not the first (q_a_proj).
_QUERY_OR_VALUE = re.compile(r"(.*_)?w?(q|v|qv|kv|qkv|qkvz|query|value)(_(?!a_|a$).*)?|c_attn|in_proj", re.IGNORECASE)
# What experts' layers were called before transformers fused them. peft still takes these names for some families.
_FUSED_AS = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "w1": "gate_up_proj", "w3": "gate_up_proj"}
_FUSED_AS |= {"w2": "down_proj"}


def attach_lora(
    model: Any, options: LoraOptions, seed: int, dropout: float = 0.0, include_towers: bool | None = None
) -> Any:
    """Wrap the model in a new trainable adapter. As in peft, B is zero and A is uniform within 1 / sqrt(inputs).

    `include_towers` says whether a vision tower's layers with the target names are adapted too. By default they are if
    the causal class includes the tower, as Gemma 3's does, because existing stores were collected that way.
    """
    towers = non_text_towers(model)
    layers = dict(model.named_modules())
    text_layers = {path: layer for path, layer in layers.items() if not any(is_within(path, tower) for tower in towers)}
    targets = options.lora_targets or _default_targets(model, text_layers)
    if include_towers is None:
        include_towers = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model)
    excluded = []
    # peft cannot wrap a layer that only contains other layers, as those in Gemma 4's towers do.
    tower_targets = [layers[path] for path in layers.keys() - text_layers.keys() if _matches(path, targets)]
    if not include_towers or any(layer._modules for layer in tower_targets):
        layers = text_layers
        excluded += [rf"{re.escape(tower)}(\..*)?" for tower in towers]
    # Nor can it wrap a router that subclasses nn.Linear but returns several tensors, as Llama 4's does.
    for path, layer in layers.items():
        if isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Router"):
            excluded.append(re.escape(path))

    # A target that names no layer must name a fused parameter, which holds one matrix for each expert.
    fused = [f"{path}.{name}" for path, layer in layers.items() for name in _fused_parameters(layer)]
    not_layers = [name for name in targets if name != "all-linear" and not _occurs(name, layers)]
    for name in not_layers:
        if not _occurs(name, fused) and not _occurs(_FUSED_AS.get(name, name), fused):
            raise GradattrError(f"--lora-targets names {name}, but this model has no such layer.")
    parameters = []
    if any(_occurs(name, fused) for name in not_layers):
        # A name that both fused experts and a shared expert's layer have then means both.
        parameters = [name for name in targets if _occurs(name, fused)]
    modules = [name for name in targets if name not in parameters or name not in not_layers]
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
    # peft's initialization would advance the caller's random state.
    with torch.random.fork_rng(devices=[]):
        try:
            adapted = get_peft_model(model, config)
        except ValueError as error:
            raise GradattrError(f"Cannot attach an adapter: {' '.join(str(error).split())[:300]}") from error

    adapted_parameters = {getattr(layer, "parameter_name", None) for layer in adapted.modules()} - {None}
    for name in set(not_layers) - set(parameters):
        if _FUSED_AS[name] not in adapted_parameters:
            adapted.unload()
            raise GradattrError(f"This model's experts have no {name}. Name {_FUSED_AS[name]} in --lora-targets.")
    experts = sorted({path.rpartition(".")[2] for path in fused if ".experts." in path})
    if experts and not adapted_parameters and {"all-linear", "down_proj", *_FUSED_AS} & set(targets):
        note(f"The fused experts get no adapter. To adapt them, list the layers and add {','.join(experts)}.")
    _initialize_from_seed(adapted, seed)
    return adapted


@contextmanager
def fresh_lora(
    model: nn.Module, options: LoraOptions, seed: int, include_towers: bool | None = None
) -> Iterator[nn.Module]:
    """Attach a new adapter and remove it on exit, since the model may be the user's live one."""
    with preserve_model_state(model):
        adapted = attach_lora(model, options, seed, include_towers=include_towers)
        try:
            yield adapted
        finally:
            adapted.unload()


def _initialize_from_seed(model: nn.Module, seed: int) -> None:
    """Draw each random matrix from the seed and its name, so that it is the same with any device or torch version."""
    for name, weight in adapter_weights(model).items():
        if name.endswith(("lora_A.weight", "lora_embedding_B")):
            levels = random_integers(stream_key(seed, "lora", name), weight.numel(), _LEVELS)
            uniform = (levels.double() * 2 / _LEVELS - 1) / math.sqrt(weight.shape[1])
            weight.data.copy_(uniform.view(weight.shape))


def _matches(path: str, targets: Iterable[str]) -> bool:
    """Return whether the dotted path ends in one of the targets, which is how peft matches them."""
    return any(f".{path}".endswith(f".{target}") for target in targets)


def _occurs(target: str, paths: Iterable[str]) -> bool:
    return any(_matches(path, [target]) for path in paths)


def _fused_parameters(layer: nn.Module) -> list[str]:
    return [name for name, weight in layer.named_parameters(recurse=False) if weight.ndim == 3 and name != "weight"]


def _default_targets(model: Any, layers: dict[str, nn.Module]) -> tuple[str, ...]:
    """Return the names of the attention's query and value projections, or of the fused layer that contains them."""
    names = {path.rpartition(".")[2] for path in layers}
    if {"q_proj", "v_proj"} <= names:
        return ("q_proj", "v_proj")
    family = model.config.model_type
    peft_targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family, ())
    if peft_targets and set(peft_targets) <= names:
        return tuple(peft_targets)
    candidates = [
        (type(layer).__name__, name)
        for layer in layers.values()
        for name, child in layer.named_children()
        if isinstance(child, (nn.Linear, Conv1D)) and _QUERY_OR_VALUE.fullmatch(name)
    ]
    # Prefer the attention module's layers: the indexer of sparse attention has queries too, but they get no gradient.
    targets = {name for parent, name in candidates if _ATTENTION_CLASS.search(parent)} or {
        name for _, name in candidates
    }
    if not targets:
        raise GradattrError(
            f"Found no query and value projections in this {family} model. Name its layers with --lora-targets, "
            "or give --lora-targets all-linear."
        )
    return tuple(sorted(targets))
