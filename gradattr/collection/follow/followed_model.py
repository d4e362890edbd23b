"""Chooses the model, transform and parameters with which a training run is followed."""

import re
from dataclasses import replace
from pathlib import Path

from torch import nn

from gradattr.collection.spec import GradientSpec, is_adapter, with_checkpoint
from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import has_adam_state
from gradattr.models import named_weights, select_parameters
from gradattr.models.checkpoint import is_hub_name
from gradattr.training.record.rates import is_adam
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import TrainingRun, open_run
from gradattr.utils.console import note


def spec_for_run(spec: GradientSpec) -> GradientSpec:
    """Return the spec with the final weights of the run in `spec.follow`, and the transform that fits its optimizer."""
    loading, model = spec.loading, spec.loading.model
    last_checkpoint = _requested_checkpoint(spec)
    run = open_run(str(spec.follow), last_checkpoint)
    if run.record and run.remark:
        note(f"{run.folder} {run.remark}, so it is followed up to {run.final.name}.")
    if model is None or isinstance(model, str):
        keeps_base = model != last_checkpoint and (is_adapter(run.final) or "model" in spec.given)
        loading = with_checkpoint(replace(loading, model=model if keeps_base else None, adapter=None), run.final)
    record = run.record if run.record and run.record.version > 1 and spec.like is None else None
    if record:
        loading = _with_recorded_base(loading, record, spec.given)
    gradient = spec.gradient
    if spec.like is None and (gradient.transform == "auto" or "transform" not in spec.given):
        gradient = replace(gradient, transform=_default_transform(run, record))
    # Naming the checkpoint keeps a store valid if the run later saves more checkpoints.
    follow = run.final if run.final.parent == run.folder else run.folder
    return replace(spec, loading=loading, follow=str(follow), record=record, gradient=gradient)


def trained_params(model: nn.Module, requested: str | None, params: str, record: RunRecord) -> str:
    """Return a value of --params that leaves out the weights which the run kept frozen.

    `requested` is what the user gave, if anything, and `params` is that or its default.
    """
    selected, trainable = list(select_parameters(model, params)), set(record.trainable)
    candidates = selected if requested else list(named_weights(model))
    trained = [name for name in candidates if name in trainable]
    if not trained:
        raise GradattrError(f"--params {params} selects no weight that {record.run} trained. Leave it out.")
    return params if trained == selected else f"^({'|'.join(map(re.escape, trained))})$"


def _requested_checkpoint(spec: GradientSpec) -> str | None:
    """Return the checkpoint that --adapter or --model names as the end of the run. --model may also be its base."""
    model, adapter = spec.loading.model, spec.loading.adapter
    if adapter and (spec.like is None or "adapter" in spec.given):
        return adapter
    if isinstance(model, str) and "model" in spec.given:
        is_in_run = Path(model).resolve().is_relative_to(Path(str(spec.follow)).resolve())
        if is_in_run or is_adapter(Path(model)):
            return model
    return None


def _default_transform(run: TrainingRun, record: RunRecord | None) -> str:
    used_adam = is_adam(record) if record else has_adam_state(run.final)
    if not used_adam:
        note(f"{run.final} has no Adam state, so the run is followed as if it took plain gradient steps.")
        return "none"
    if not has_adam_state(run.final):
        raise GradattrError(
            f"{run.folder} was trained with Adam, but {run.final} lacks its state. Follow a checkpoint that has "
            "it, or add --transform none to treat the steps as plain gradient steps."
        )
    return "adam-scale"


def _with_recorded_base(loading: ModelOptions, record: RunRecord, user_options: frozenset[str]) -> ModelOptions:
    """Give an adapter's base model the quantization and revision that it had in the run."""
    if loading.adapter is None:
        return loading
    keys = ["quantize"]
    if is_hub_name(record.model["name"]) and loading.model in (None, record.model["name"]):
        keys.append("revision")
    recorded = {key: record.model[key] for key in keys if key not in user_options and record.model.get(key)}
    return replace(loading, **recorded)
