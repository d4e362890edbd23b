"""Fresh LoRA adapters that depend on the seed alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers.pytorch_utils import Conv1D

from gradattr.errors import GradattrError
from gradattr.models.names import adapter_weights
from gradattr.models.state import restored
from gradattr.options.model import LoraOptions
from projectors.randomness import random_integers, stream_key

_LEVELS = 1 << 24  # as many as float32 holds exactly


def attach_lora(model: Any, options: LoraOptions, seed: int, dropout: float = 0.0) -> Any:
    """Wrap the model in a trainable adapter. As in peft, B is zero and A is uniform within 1 / sqrt(inputs)."""
    targets = options.lora_targets or _default_targets(model)
    config = LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=dropout,
        target_modules="all-linear" if targets == ("all-linear",) else list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    paths = [f".{path}" for path, _ in model.named_modules()]
    for target in set(targets) - {"all-linear"}:
        if not any(path.endswith(f".{target}") for path in paths):
            raise GradattrError(f"--lora-targets names {target}, but this model has no such layer.")
    # peft's own initialisation would advance the caller's random state.
    with torch.random.fork_rng(devices=[]):
        try:
            adapted = get_peft_model(model, config)
        except ValueError as error:
            raise GradattrError(f"Cannot attach an adapter: {' '.join(str(error).split())[:300]}") from error
    for name, weight in adapter_weights(adapted).items():
        if name.endswith(("lora_A.weight", "lora_embedding_B")):
            levels = random_integers(stream_key(seed, "lora", name), weight.numel(), _LEVELS)
            uniform = (levels.double() * 2 / _LEVELS - 1) / math.sqrt(weight.shape[1])
            weight.data.copy_(uniform.view(weight.shape))
    return adapted


@contextmanager
def fresh_lora(model: nn.Module, options: LoraOptions, seed: int) -> Iterator[nn.Module]:
    """An adapter that is taken off again, since the model may be the caller's."""
    with restored(model):
        adapted = attach_lora(model, options, seed)
        try:
            yield adapted
        finally:
            adapted.unload()


def _default_targets(model: Any) -> tuple[str, ...]:
    if {"q_proj", "v_proj"} <= {path.rpartition(".")[2] for path, _ in model.named_modules()}:
        return ("q_proj", "v_proj")
    family = model.config.model_type
    if family not in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        raise GradattrError(f"A {family} model has no q_proj and v_proj. Name its layers with --lora-targets.")
    return tuple(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[family])
