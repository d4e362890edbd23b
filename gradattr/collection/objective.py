"""From the options of an objective to the objective itself: its reference or direction, checked and loaded."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from gradattr.collection.loaded_model import LoadedModel, open_model
from gradattr.collection.spec import GradientSpec, RecordedObjective, is_adapter
from gradattr.config.collect import BETA, GradientOptions, ObjectiveOptions
from gradattr.config.declare import flag
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward import Forward, find_forward
from gradattr.gradients.objectives import (
    PREFERENCE_LOSSES,
    CrossEntropy,
    CustomLoss,
    Direction,
    Dpo,
    Drift,
    Margin,
    Objective,
    SmoothedCrossEntropy,
    text_blocks,
)
from gradattr.gradients.reference import Reference
from gradattr.models import adapter_weights, language_model, load_config, resolve_names
from gradattr.models.adapters import changed_weights
from gradattr.models.fingerprint import combine_digests, tensor_digest
from gradattr.models.ranks import Ranks
from gradattr.models.sharded import with_plain_parameters
from gradattr.store.arrays import bare_file
from gradattr.training.record.run_record import RunRecord
from gradattr.utils.console import note


class LoadedObjective(NamedTuple):
    objective: Objective
    identity: dict[str, Any]  # for a header's `fixed`; empty for the usual loss, as in the first release


def recorded_objective(spec: GradientSpec, record: RunRecord) -> ObjectiveOptions:
    """The loss of a version 2 record. Flags may repeat it, or stand in for a loss that is not supported."""
    loss, given = record.loss, spec.objective
    types = loss.get("loss_type", ())
    unsupported = [f"DPO's loss_type {name}" for name in types if name not in (*PREFERENCE_LOSSES, "sft")]
    if loss["kind"] == "unknown" or unsupported or spec.loss_fn:
        if spec.like is None and "objective" not in spec.given and not spec.loss_fn:
            raise GradattrError(
                f"{record.run} was trained with {loss.get('name') or unsupported[0]}, which gradattr cannot "
                "differentiate. To follow it with another loss in its place, name that with --objective."
            )
        return given
    objective = RecordedObjective(label_smoothing=loss.get("label_smoothing") or 0.0)
    if loss["kind"] == "dpo":
        weighted = zip(types, loss.get("loss_weights") or [1.0] * len(types), strict=True)
        objective = replace(
            objective,
            objective="dpo",
            beta=loss["beta"],
            reference=str(record.reference) if record.reference else None,
            preference_losses=tuple((name, weight) for name, weight in weighted if name != "sft"),
        )
    for key in sorted(spec.given & {"objective", "beta"}):
        if getattr(given, key) != getattr(objective, key):
            raise GradattrError(
                f"{flag(key)} {getattr(given, key)} is not what {record.run} was trained with, which is "
                f"{getattr(objective, key)}. Leave it out. For the targets, use {flag('target_' + key)}."
            )
    if "reference" in spec.given:
        note(f"The rows are compared with the reference that {record.run} recorded, so --reference is not needed.")
    return objective


def supervised_weight(record: RunRecord) -> float:
    """The weight of the chosen reply's cross-entropy in a mix of DPO losses."""
    types = record.loss.get("loss_type", ())
    weighted = zip(types, record.loss.get("loss_weights") or [1.0] * len(types), strict=True)
    return sum(weight for name, weight in weighted if name == "sft")


def require_objective(spec: GradientSpec, options: ObjectiveOptions, examples: Examples, prefix: str) -> None:
    """All that can be refused before a model is loaded. `prefix` is that of the flags."""
    name, loading = f"{flag(prefix + 'objective')} {options.objective}", spec.loading
    if options.objective == "dpo" and (single := ~examples.is_pair & (examples.flags & int(EMPTY) == 0)).any():
        raise GradattrError(f"{name} needs preference pairs, and row {np.argmax(single)} is not one.")
    named = isinstance(loading.model, str)
    if options.reference is not None:
        load_config(_reference_loading(loading, options))
    elif options.objective in ("dpo", "drift"):
        with ExitStack() as stack:
            if not named:
                stack.enter_context(with_plain_parameters(loading.model))
            adapted = loading.adapter if named else adapter_weights(loading.model)
        # A fresh adapter changes nothing, which is where DPO starts, and leaves no drift.
        if not adapted and not (spec.gradient.params == "lora" and options.objective == "dpo"):
            raise GradattrError(
                f"{name} needs a reference, and the model has no trained adapter to switch off. "
                f"Name the model from before training with {flag(prefix + 'reference')}."
            )
    if options.direction is not None:
        config = (load_config(loading) if named else _config_of(loading.model)).get_text_config()
        _direction(options, config.num_hidden_layers, config.hidden_size, prefix)


def load_objective(
    spec: GradientSpec,
    options: ObjectiveOptions,
    model: LoadedModel,
    forward: Forward,
    ranks: Ranks,
    cleanup: ExitStack,
) -> LoadedObjective:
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
        vector_F, layer = _direction(options, len(text_blocks(forward)), width, "")
        identity |= {"--direction": tensor_digest(vector_F), "--direction-layer": layer}
        return LoadedObjective(Direction(vector_F.to(model.device), layer), identity)
    reference, identity["--reference"] = _reference(spec, options, model, forward, ranks, cleanup)
    if name == "drift":
        return LoadedObjective(Drift(reference), identity)
    dpo = Dpo(reference, options.beta or BETA, recorded.preference_losses, recorded.label_smoothing)
    return LoadedObjective(dpo, identity | {"--beta": dpo.beta})


def _config_of(model: Any) -> Any:
    return language_model(model).config


def _reference_loading(loading: ModelOptions, options: ObjectiveOptions) -> ModelOptions:
    reference = str(options.reference)
    if isinstance(options, RecordedObjective) and loading.adapter and is_adapter(Path(reference)):
        return resolve_names(replace(loading, adapter=reference))  # on the same base, wherever that now lies
    return resolve_names(replace(loading, model=reference, adapter=None, revision=None))


def _reference(
    spec: GradientSpec,
    options: ObjectiveOptions,
    model: LoadedModel,
    forward: Forward,
    ranks: Ranks,
    cleanup: ExitStack,
) -> tuple[Reference, str]:
    if options.reference is None:
        with with_plain_parameters(model.module):
            trained = adapter_weights(model.module)
            changes_base = changed_weights(model.module) or any(
                n.endswith("bias") and "lora_" not in n for n in trained
            )
        if changes_base or not trained:
            raise GradattrError(
                "Switching this adapter off does not give the model from before training. Give --reference."
            )
        return Reference(forward, without_adapter=True), "the adapter off"
    dtype: Any = model.dtype
    loading = _reference_loading(replace(spec.loading, dtype=dtype), options)
    if not ranks.sharded:
        loading = replace(loading, device=str(model.device))
    # As for hidden states, no parameter is selected.
    plain = {"gradient": GradientOptions(features="hidden"), "lora": LoraOptions(), "stores": {}, "like": None}
    plain["record"] = None
    other = cleanup.enter_context(open_model(replace(spec, loading=loading, **plain), ranks))  # type: ignore[arg-type]
    with cudnn_attention_disabled(other.device):
        theirs = find_forward(other.module, other.device, ranks)
    if theirs.vocabulary != forward.vocabulary:
        raise GradattrError(
            f"The reference {options.reference} predicts {theirs.vocabulary:,} tokens, and the model "
            f"{forward.vocabulary:,}. They must share a vocabulary."
        )
    own = other.checkpoint
    return Reference(theirs, without_adapter=False), combine_digests({"weights": own.weights, "adapter": own.adapter})


def _direction(options: ObjectiveOptions, blocks: int, width: int, prefix: str) -> tuple[torch.Tensor, int]:
    path, layer = Path(str(options.direction)), -1 if options.direction_layer is None else options.direction_layer
    if not -blocks - 1 <= layer <= blocks:
        raise GradattrError(
            f"{flag(prefix + 'direction_layer')} is {layer}, and hidden_states runs from 0 to {blocks}."
        )
    if not path.is_file():
        raise GradattrError(f"{flag(prefix + 'direction')} names {path}, which is not a file.")
    if path.suffix == ".safetensors":
        try:
            found = list(load_file(path).values())
        except SafetensorError as error:
            raise GradattrError(f"{path} is not a whole safetensors file: {error}") from None
    else:
        found = [torch.tensor(np.array(bare_file(path).as_given(), np.float32))]
    if len(found) != 1 or found[0].squeeze().shape != (width,):
        held = list(found[0].shape) if len(found) == 1 else f"{len(found)} tensors"
        raise GradattrError(f"{path} must hold one vector of the model's hidden size, {width:,}, and it has {held}.")
    if not ((vector_F := found[0].flatten().float()).isfinite().all() and vector_F.any()):
        raise GradattrError(f"The direction in {path} is zero, or holds NaN or infinity.")
    return vector_F, layer % (blocks + 1)
