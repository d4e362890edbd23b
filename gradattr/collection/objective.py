"""Checks and loads the objective, which is the quantity whose gradient is collected.

Some objectives need more than the model: dpo and drift need a reference model, and direction needs a vector.
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from gradattr.collection.follow.recorded_loss import RecordedObjective
from gradattr.collection.loaded_model import LoadedModel, open_model
from gradattr.collection.spec import GradientSpec, is_adapter
from gradattr.config.collect import BETA, GradientOptions, ObjectiveOptions
from gradattr.config.declare import flag
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward import ForwardPass, find_forward
from gradattr.gradients.objectives import (
    CrossEntropy,
    CustomLoss,
    Direction,
    Dpo,
    Drift,
    Margin,
    Objective,
    SmoothedCrossEntropy,
    decoder_blocks,
)
from gradattr.gradients.reference import Reference
from gradattr.models import adapter_weights, language_model, load_config, resolve_names
from gradattr.models.adapters import changed_weights
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import unflatten_fsdp1
from gradattr.models.fingerprint import combine_digests, tensor_digest
from gradattr.store.bare_arrays import open_bare_array


class LoadedObjective(NamedTuple):
    objective: Objective
    identity: dict[str, Any]  # identifies it in a store's header; empty for the default loss


def check_objective(spec: GradientSpec, options: ObjectiveOptions, examples: Examples, prefix: str) -> None:
    """Check an objective as far as possible before the model is loaded. `prefix` is "target_" for targets."""
    name, loading = f"{flag(prefix + 'objective')} {options.objective}", spec.loading
    if options.objective == "dpo":
        is_single = ~examples.is_pair & (examples.flags & int(EMPTY) == 0)
        if is_single.any():
            raise GradattrError(f"{name} needs preference pairs, and row {np.argmax(is_single)} is not one.")
    is_path = isinstance(loading.model, str)
    if options.reference is not None:
        load_config(_reference_options(loading, options))
    elif options.objective in ("dpo", "drift"):
        adapted = bool(loading.adapter)
        if not is_path:
            with unflatten_fsdp1(loading.model):
                adapted = bool(adapter_weights(loading.model))
        # With a fresh adapter the model equals its reference. DPO starts from there, but drift would be zero.
        if not adapted and not (spec.gradient.params == "lora" and options.objective == "dpo"):
            raise GradattrError(
                f"{name} needs a reference, and the model has no trained adapter to switch off. "
                f"Name the model from before training with {flag(prefix + 'reference')}."
            )
    if options.direction is not None:
        config = (load_config(loading) if is_path else _config_of(loading.model)).get_text_config()
        _load_direction(options, config.num_hidden_layers, config.hidden_size, prefix)


def load_objective(
    spec: GradientSpec,
    options: ObjectiveOptions,
    model: LoadedModel,
    forward: ForwardPass,
    ranks: Ranks,
    cleanup: ExitStack,
) -> LoadedObjective:
    """Build the objective. A reference model that this loads is released with `cleanup`."""
    name = options.objective
    recorded = options if isinstance(options, RecordedObjective) else RecordedObjective()
    if name == "loss" and recorded.label_smoothing:
        return LoadedObjective(SmoothedCrossEntropy(recorded.label_smoothing), {})
    if name == "loss":
        return LoadedObjective(CrossEntropy() if spec.loss_fn is None else CustomLoss(spec.loss_fn), {})
    identity: dict[str, Any] = {"--objective": name}
    if name == "margin":
        return LoadedObjective(Margin(), identity)
    if name == "direction":
        width = _config_of(model.module).get_text_config().hidden_size
        vector, layer = _load_direction(options, len(decoder_blocks(forward)), width, "")
        identity |= {"--direction": tensor_digest(vector), "--direction-layer": layer}
        return LoadedObjective(Direction(vector.to(model.device), layer), identity)
    reference, identity["--reference"] = _load_reference(spec, options, model, forward, ranks, cleanup)
    if name == "drift":
        return LoadedObjective(Drift(reference), identity)
    dpo = Dpo(reference, options.beta or BETA, recorded.preference_losses, recorded.label_smoothing)
    return LoadedObjective(dpo, identity | {"--beta": dpo.beta})


def _config_of(model: Any) -> Any:
    return language_model(model).config


def _reference_options(loading: ModelOptions, options: ObjectiveOptions) -> ModelOptions:
    reference = str(options.reference)
    if isinstance(options, RecordedObjective) and loading.adapter and is_adapter(Path(reference)):
        return resolve_names(replace(loading, adapter=reference))  # on the same base model as the trained adapter
    return resolve_names(replace(loading, model=reference, adapter=None, revision=None))


def _load_reference(
    spec: GradientSpec,
    options: ObjectiveOptions,
    model: LoadedModel,
    forward: ForwardPass,
    ranks: Ranks,
    cleanup: ExitStack,
) -> tuple[Reference, str]:
    """Return the reference and its fingerprint. Without --reference, it is the model with its adapter disabled."""
    if options.reference is None:
        with unflatten_fsdp1(model.module):
            trained = adapter_weights(model.module)
            trains_biases = any(name.endswith("bias") and "lora_" not in name for name in trained)
            changes_base = changed_weights(model.module) or trains_biases
        if changes_base or not trained:
            raise GradattrError(
                "Switching this adapter off does not give the model from before training. Give --reference."
            )
        return Reference(forward, without_adapter=True), "the adapter off"
    dtype: Any = model.dtype
    loading = _reference_options(replace(spec.loading, dtype=dtype), options)
    if not ranks.sharded:
        loading = replace(loading, device=str(model.device))
    no_gradients = GradientOptions(features="hidden")  # selects no parameters
    reference_spec = replace(
        spec, loading=loading, gradient=no_gradients, lora=LoraOptions(), stores={}, like=None, record=None
    )
    reference = cleanup.enter_context(open_model(reference_spec, ranks))
    with cudnn_attention_disabled(reference.device):
        reference_forward = find_forward(reference.module, reference.device, ranks)
    if reference_forward.vocabulary != forward.vocabulary:
        raise GradattrError(
            f"The reference {options.reference} predicts {reference_forward.vocabulary:,} tokens, and the model "
            f"{forward.vocabulary:,}. They must share a vocabulary."
        )
    fingerprint = combine_digests({"weights": reference.checkpoint.weights, "adapter": reference.checkpoint.adapter})
    return Reference(reference_forward, without_adapter=False), fingerprint


def _load_direction(options: ObjectiveOptions, blocks: int, width: int, prefix: str) -> tuple[torch.Tensor, int]:
    """Read and check the vector of --direction. Return it with the index of its layer in `hidden_states`."""
    path = Path(str(options.direction))
    layer = -1 if options.direction_layer is None else options.direction_layer
    if not -blocks - 1 <= layer <= blocks:
        raise GradattrError(
            f"{flag(prefix + 'direction_layer')} is {layer}, and hidden_states runs from 0 to {blocks}."
        )
    if not path.is_file():
        raise GradattrError(f"{flag(prefix + 'direction')} names {path}, which is not a file.")
    if path.suffix == ".safetensors":
        try:
            tensors = list(load_file(path).values())
        except SafetensorError as error:
            raise GradattrError(f"{path} is not a whole safetensors file: {error}") from None
    else:
        tensors = [torch.tensor(np.array(open_bare_array(path).as_original_array(), np.float32))]
    if len(tensors) != 1 or tensors[0].squeeze().shape != (width,):
        contents = list(tensors[0].shape) if len(tensors) == 1 else f"{len(tensors)} tensors"
        raise GradattrError(
            f"{path} must hold one vector of the model's hidden size, {width:,}, and it has {contents}."
        )
    vector = tensors[0].flatten().float()
    if not vector.isfinite().all() or not vector.any():
        raise GradattrError(f"The direction in {path} is zero, or holds NaN or infinity.")
    return vector, layer % (blocks + 1)
