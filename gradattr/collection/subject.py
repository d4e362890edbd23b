"""The model under study, from a name or from the caller, made ready for collection."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from gradattr.collection.request import Request
from gradattr.collection.series import Stage, stages_of
from gradattr.collection.team import Team
from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.gradients.selection import Selection
from gradattr.models import (
    adapter_weights,
    choose_device,
    fresh_lora,
    language_model,
    load_config,
    load_model,
    resolve_names,
    select_parameters,
)
from gradattr.models.fingerprint import adapter_fingerprint, variant, weights_fingerprint
from gradattr.models.linears import faster_linears
from gradattr.models.load import saved_vocabulary
from gradattr.models.names import input_embedding
from gradattr.models.sharded import callable_root, load_mapped, release, shard, with_plain_parameters
from gradattr.models.state import frozen
from gradattr.options.collect import CollectOptions
from gradattr.options.declare import flag
from gradattr.options.model import LoraOptions, ModelOptions
from gradattr.store import Checkpoint


@dataclass(frozen=True)
class Subject:
    model: nn.Module  # frozen, with dropout off
    device: torch.device
    params: str
    selection: Selection
    checkpoint: Checkpoint
    dtype: str
    fresh_adapter: bool


def resolved_stages(request: Request) -> list[Stage]:
    choose_device(request.options.loading.device)
    return [
        replace(stage, options=replace(stage.options, loading=resolve_names(stage.options.loading)))
        for stage in stages_of(request.options)
    ]


def token_limits(loading: ModelOptions) -> tuple[int, int | None]:
    """The embedding's size and the context length, without loading weights where the config settles them."""
    if not isinstance(loading.model, str):
        _require_usable(loading)
        config = getattr(language_model(loading.model), "config", None)
        vocabulary = input_embedding(loading.model).num_embeddings
    else:
        config = load_config(loading).get_text_config()
        vocabulary = saved_vocabulary(loading.adapter) or config.vocab_size
    return vocabulary, getattr(config, "max_position_embeddings", None)


@contextmanager
def open_subject(options: CollectOptions, team: Team) -> Iterator[Subject]:
    loading, gradient = options.loading, options.gradient
    to_shard = team.in_step and isinstance(loading.model, str)
    with team.together():
        if isinstance(loading.model, str):
            model = load_mapped(loading) if to_shard else load_model(loading)
        else:
            model = callable_root(loading.model)
    release(model)
    with with_plain_parameters(model):
        weights = weights_fingerprint(model, None if to_shard else loading)
        adapted = bool(adapter_weights(model))
    params = gradient.params or ("lora" if adapted else "full")
    fresh = params == "lora" and not adapted and gradient.features == "gradient"
    if not fresh and options.lora != LoraOptions() and options.like is None:
        raise GradattrError("The --lora-* options shape a fresh adapter, which needs --params lora and no --adapter.")
    if fresh and team.in_step and not to_shard:
        raise GradattrError("A fresh adapter cannot join a model that is already sharded. Attach it before sharding.")
    with ExitStack() as stack:
        if fresh:
            model = stack.enter_context(fresh_lora(model, options.lora, gradient.seed))
            note(f"Attached a fresh adapter of rank {options.lora.lora_rank}, drawn from seed {gradient.seed}.")
        if to_shard:
            shard(model, loading, team.ranks, stack)
        with with_plain_parameters(model):
            selection = Selection.of(model, select_parameters(model, params) if gradient.features == "gradient" else {})
            name = loading.adapter or str(getattr(language_model(model), "name_or_path", "") or "a live model")
            checkpoint = Checkpoint(weights, adapter_fingerprint(model), None, variant(model), name, None)
        stack.enter_context(frozen(model, checkpointing=loading.activation_checkpointing))
        if not (team.in_step or options.work.plain_autograd or options.loss_fn):
            stack.enter_context(faster_linears(model))
        stack.callback(release, model)
        device = team.ranks.device if team.in_step else input_embedding(model).weight.device
        yield Subject(model, device, params, selection, checkpoint, _precision(model), fresh)


def _precision(model: nn.Module) -> str:
    weight = next(model.parameters())
    autocast = torch.is_autocast_enabled(weight.device.type)
    return str(torch.get_autocast_dtype(weight.device.type) if autocast else weight.dtype).removeprefix("torch.")


def _require_usable(loading: ModelOptions) -> None:
    """A live model is taken as it is, so options that would change it are refused rather than ignored."""
    model: Any = loading.model
    if not isinstance(model, nn.Module) or not hasattr(language_model(model), "get_input_embeddings"):
        raise GradattrError(f"model must be a name, a folder or a transformers model, not {type(model).__name__}.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise GradattrError("The model has a prompt-learning adapter, which gradattr does not support.")
    if torch.is_inference_mode_enabled():
        raise GradattrError("Gradients cannot be taken inside torch.inference_mode(). Call collect outside it.")
    device = next(callable_root(model).parameters()).device
    conflicts = [key for key in ("adapter", "quantize", "attention", "rope_scaling") if getattr(loading, key)]
    conflicts += ["dtype"] * (loading.dtype not in (None, _precision(model)))
    conflicts += ["device"] * (loading.device is not None and choose_device(loading.device).type != device.type)
    if conflicts:
        raise GradattrError(f"{flag(conflicts[0])} cannot change a live model. Apply it yourself, or pass a name.")
