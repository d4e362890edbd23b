"""Loads the model and the transform that a spec names, and prepares the model for computing gradients.

A "live" model is one that the caller passed as an object. It is restored to its previous state afterwards.
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from gradattr.collection.follow.followed_model import trained_params
from gradattr.collection.model_cache import load_or_reuse
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import (
    FITTED_TRANSFORMS,
    LINEAR_TRANSFORMS,
    OPTIMIZER_TRANSFORMS,
    TRANSFORMS,
    GradientOptions,
)
from gradattr.config.declare import flag
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import find_state, load_moments
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.transforms import Transform, TransformState
from gradattr.models import adapter_weights, choose_device, fresh_lora, language_model, select_parameters
from gradattr.models.distributed.ranks import ONE_PROCESS, Ranks, init_ranks
from gradattr.models.distributed.sharded import (
    load_memory_mapped,
    parallel_mode_of,
    reshard,
    shard,
    strip_wrappers,
    unflatten_fsdp1,
)
from gradattr.models.distributed.zero import zero_for_collection
from gradattr.models.fingerprint import CheckpointHasher, adapter_fingerprint, variant, weights_fingerprint
from gradattr.models.load import wrap_out_of_memory
from gradattr.models.multimodal import non_text_towers
from gradattr.models.names import input_embedding
from gradattr.models.quantization import check_passes_gradients
from gradattr.models.state import freeze_parameters
from gradattr.store.attachments import attachments_digest
from gradattr.store.compare import match_recorded_fingerprints
from gradattr.store.fit import read_fit
from gradattr.store.header import Checkpoint, Header, Probe
from gradattr.store.reader import open_store
from gradattr.utils.console import note


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready for collection, with its fingerprints and the parameters that are differentiated."""

    module: nn.Module  # frozen, with dropout off
    device: torch.device
    params: str
    selection: SelectedParameters
    checkpoint: Checkpoint  # the fingerprints of the weights, but not yet of the transform
    dtype: str
    fresh_adapter: bool
    revision: str | None
    live: bool

    def checkpoint_with(self, transform: Transform | None, probe: Probe | None = None) -> Checkpoint:
        """Describe this checkpoint for a store's header."""
        return replace(self.checkpoint, optimizer=transform.fingerprint if transform else None, probe=probe)


@contextmanager
def open_ranks(loading: ModelOptions, parallel: str | None) -> Iterator[Ranks]:
    """Start the ranks that --parallel asks for, or join those that a live model is already sharded over."""
    engine = parallel_mode_of(loading.model)
    if not isinstance(loading.model, (str, type(None))) and parallel not in (None, engine or "ddp"):
        state = f"is already under {engine}" if engine else "is never changed: shard it yourself, or pass its name"
        raise GradattrError(f"--parallel {parallel} cannot be applied, since a live model {state}.")
    mode = engine or parallel
    if mode is None and torch.distributed.is_initialized():
        yield ONE_PROCESS  # within a training script, one rank may well be collecting by itself
    else:
        with init_ranks(mode, loading.device) as ranks:
            yield ranks


@contextmanager
def open_model(spec: GradientSpec, ranks: Ranks) -> Iterator[LoadedModel]:
    """Load one checkpoint, fingerprint it, shard it if asked, and freeze it for the duration of the block."""
    if spec.checkpoints:
        gc.collect()  # frees the previous checkpoint's model
    loading, gradient = spec.loading, spec.gradient
    is_path = isinstance(loading.model, str)
    to_shard = ranks.sharded and is_path
    # Other nodes may not see the first rank's disk, so it sends them the headers of the existing stores.
    headers = ranks.broadcast(list(spec.stores.values()))
    if is_path and headers:
        inherited = {key: getattr(loading, key) for key in ("dtype", "revision") if key not in spec.given}
        loading = replace(loading, **ranks.broadcast(inherited))
    stored_fingerprints = {checkpoint.weights for header in headers for checkpoint in header.checkpoints}
    aliases = spec.cache.aliases
    with ranks.share_errors():
        if is_path:
            saved = CheckpointHasher(loading, spec.cache.digests, sharded=to_shard)
            model = load_memory_mapped(loading) if to_shard else load_or_reuse(loading)
            with wrap_out_of_memory(loading):
                weights, adapter, older_fingerprints = saved.fingerprints(model, stored_fingerprints)
            aliases |= older_fingerprints
        else:
            model = strip_wrappers(loading.model)
    if spec.record:
        with ranks.share_errors():
            spec.record.check_base_model(model)
    reshard(model)
    with unflatten_fsdp1(model):
        if not is_path:
            weights = weights_fingerprint(model)
        has_adapter = bool(adapter_weights(model))
    params = gradient.params or ("lora" if has_adapter else "full")
    if spec.record:
        params = trained_params(model, gradient.params, params, spec.record)
    fresh_adapter = params == "lora" and not has_adapter and gradient.features == "gradient"
    if not fresh_adapter and spec.lora != LoraOptions() and spec.like is None:
        raise GradattrError("The --lora-* options are for a fresh adapter, which needs --params lora and no --adapter.")
    if fresh_adapter and ranks.sharded and not to_shard:
        raise GradattrError(
            "A fresh adapter cannot be added to a model that is already sharded. Attach it before sharding."
        )
    with ExitStack() as stack:
        if fresh_adapter:
            include_towers = _adapts_other_towers(model, is_path, headers)
            model = stack.enter_context(fresh_lora(model, spec.lora, gradient.seed, include_towers))
            note(f"Attached a fresh adapter of rank {spec.lora.lora_rank}, drawn from seed {gradient.seed}.")
        if to_shard:
            with wrap_out_of_memory(loading):
                shard(model, loading, ranks, stack)
        with unflatten_fsdp1(model):
            selection = SelectedParameters.of(
                model, select_parameters(model, params) if gradient.features == "gradient" else {}
            )
            name = loading.adapter or str(getattr(language_model(model), "name_or_path", "") or "a live model")
            if fresh_adapter or not is_path:
                adapter = adapter_fingerprint(model)
            checkpoint = Checkpoint(weights, adapter, None, variant(model), name, spec.learning_rate)
        if loading.rope_scaling is None and checkpoint.variant != variant(model, use_text_config=False):
            aliases["variant"] = variant(model, use_text_config=False)
        checkpoint = match_recorded_fingerprints(checkpoint, aliases, headers)
        stack.enter_context(zero_for_collection(model))
        stack.enter_context(freeze_parameters(model, checkpointing=loading.activation_checkpointing))
        stack.callback(reshard, model)
        device = ranks.device if ranks.sharded else input_embedding(model).weight.device
        dtype = _compute_dtype(model)
        yield LoadedModel(
            model, device, params, selection, checkpoint, dtype, fresh_adapter, loading.revision, not is_path
        )


def find_optimizer_state(spec: GradientSpec) -> Any:
    """Return where to read the optimizer state from, or None if none is needed or the --like store has it."""
    name = spec.gradient.transform
    if name not in OPTIMIZER_TRANSFORMS:
        return None
    if spec.optimizer_state is not None or (name in LINEAR_TRANSFORMS and spec.like is not None):
        return spec.optimizer_state
    model_path = spec.loading.adapter or spec.loading.model
    if not isinstance(model_path, str) or find_state(model_path) is None:
        where = f"{model_path} holds none" if isinstance(model_path, str) else "a live model has none"
        raise GradattrError(
            f"--transform {name} needs optimizer state, and {where}. "
            "Name a checkpoint with --optimizer-state, or warm up with `gradattr train`."
        )
    return model_path


def load_transform(spec: GradientSpec, model: LoadedModel, ranks: Ranks) -> Transform | None:
    """Load the spec's transform. Return None if there is none, or if it still has to be fitted."""
    name, names = spec.gradient.transform, list(model.selection.shapes)
    state, like = find_optimizer_state(spec), spec.like_header
    if spec.fit is not None:
        return transform_from_fit(spec, model, ranks, spec.fit)
    if name == "none" or (name in FITTED_TRANSFORMS and like is None):
        return None
    if TRANSFORMS[name].shares_fit:
        return transform_from_fit(spec, model, ranks, read_fit(spec.like))
    transform = empty_transform(spec.gradient, model, ranks)
    if state is not None:
        if model.fresh_adapter:
            raise GradattrError("A fresh adapter has no optimizer state. Name the trained one with --adapter.")
        with unflatten_fsdp1(model.module):
            moments = load_moments(state, model.module, names)
        transform.load_moments(moments)
    elif transform.linear and like is not None:
        stored_weights = [(checkpoint.weights, checkpoint.adapter) for checkpoint in like.checkpoints]
        loaded_weights = (model.checkpoint.weights, model.checkpoint.adapter)
        index = (
            stored_weights.index(loaded_weights) if loaded_weights in stored_weights else 0
        )  # a mismatch is reported later
        transform.load_attachments(open_store(spec.like).checkpoint(index).attachments, names)
        transform.fingerprint = like.checkpoints[index].optimizer
    return transform


def transform_from_fit(
    spec: GradientSpec, model: LoadedModel, ranks: Ranks, fit: Mapping[str, np.ndarray]
) -> Transform:
    """Build a K-FAC or EK-FAC transform from its fitted arrays."""
    transform = empty_transform(spec.gradient, model, ranks)
    transform.load_attachments(fit, list(model.selection.shapes))
    transform.fingerprint = attachments_digest(dict(fit))
    return transform


def empty_transform(options: GradientOptions, model: LoadedModel, ranks: Ranks) -> Transform:
    """Create a transform that has no state loaded yet."""
    numbers = 2 * model.selection.numel // (ranks.count if ranks.sharded else 1)
    state = TransformState(model.device, numbers, ranks if ranks.sharded else None)
    return Transform.by_name[options.transform](state, options)


def identify(spec: GradientSpec, ranks: Ranks) -> tuple[Checkpoint, dict[str, tuple[int, ...]]]:
    """Load a checkpoint only to return its fingerprints and the shapes of its selected parameters."""
    with open_model(spec, ranks) as model:
        return model.checkpoint_with(load_transform(spec, model, ranks)), model.selection.shapes


def check_live_model(loading: ModelOptions) -> None:
    """Raise an error if a live model cannot be used, or if an option would have to change it."""
    model: Any = loading.model
    if not isinstance(model, nn.Module) or not hasattr(language_model(model), "get_input_embeddings"):
        raise GradattrError(f"model must be a name, a folder or a transformers model, not {type(model).__name__}.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise GradattrError("The model has a prompt-learning adapter, which gradattr does not support.")
    if torch.is_inference_mode_enabled():
        raise GradattrError("Gradients cannot be taken inside torch.inference_mode(). Call collect outside it.")
    check_passes_gradients(language_model(model), "The model")
    device = next(strip_wrappers(model).parameters()).device
    conflicts = [key for key in ("adapter", "quantize", "attention", "rope_scaling") if getattr(loading, key)]
    if loading.dtype not in (None, _compute_dtype(model)):
        conflicts.append("dtype")
    if loading.device is not None and choose_device(loading.device).type != device.type:
        conflicts.append("device")
    if conflicts:
        raise GradattrError(f"{flag(conflicts[0])} cannot change a live model. Apply it yourself, or pass a name.")


def _adapts_other_towers(model: nn.Module, is_path: bool, headers: list[Header]) -> bool | None:
    """Decide whether a fresh adapter also goes on a multimodal model's other towers, such as vision.

    It must match an existing store. Otherwise it does so on a live model, and None leaves the choice to
    `fresh_lora`.
    """
    if headers:
        towers = tuple(f"{path}." for path in non_text_towers(model))
        return any(name.startswith(towers) for name, _ in headers[0].parameters)
    return None if is_path else True


def _compute_dtype(model: nn.Module) -> str:
    weight = next(model.parameters())
    autocast = torch.is_autocast_enabled(weight.device.type)
    return str(torch.get_autocast_dtype(weight.device.type) if autocast else weight.dtype).removeprefix("torch.")
