"""Resolves the model that a spec names into one spec for each checkpoint. This comes before any model is loaded."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gradattr.collection.follow.followed_model import spec_for_run
from gradattr.collection.learning_rates import mean_learning_rates
from gradattr.collection.spec import GradientSpec, with_checkpoint
from gradattr.config.data import TokenOptions
from gradattr.config.declare import as_flags
from gradattr.config.model import ModelOptions
from gradattr.models import choose_device, resolve_names
from gradattr.models.checkpoint import commit_of, is_hub_name, read_state
from gradattr.models.load import with_default_dtype
from gradattr.utils.console import note


def specs_by_checkpoint(spec: GradientSpec) -> list[GradientSpec]:
    """Return one spec for each checkpoint, with its model's name, revision and dtype filled in.

    Without --checkpoints the list has one entry. All checkpoints of a series use the dtype of the first.
    """
    choose_device(spec.loading.device)  # raises if the device does not exist
    if spec.follow and (spec.like is None or "follow" in spec.given):
        spec = spec_for_run(spec)
    folders = [Path(name) for name in spec.checkpoints or ()]
    loadings = [with_checkpoint(spec.loading, folder) for folder in folders] or [spec.loading]
    learning_rates = mean_learning_rates(folders) or [None]
    if len(folders) > 1 and None in learning_rates:
        note("Not every checkpoint shows its learning rate. To weight them, give score --checkpoint-weights.")
    existing = next(iter(spec.stores.values()), None)  # a store keeps the quantization that it was made with
    quantize_as_trained = (
        bool(existing.settings.get("quantize")) if existing else spec.gradient.params in (None, "lora")
    )
    specs: list[GradientSpec] = []
    for loading, learning_rate in zip(loadings, learning_rates, strict=True):
        loading = resolve_names(loading, quantize_as_trained=quantize_as_trained)
        if isinstance(loading.model, str):
            previous = specs[-1].loading if specs else ModelOptions()
            loading = _match_existing_store(replace(loading, dtype=loading.dtype or previous.dtype), spec)
            if is_hub_name(loading.model) and loading.revision is None:
                loading = replace(loading, revision=previous.revision or commit_of(loading.model, None))
            loading = with_default_dtype(loading)
        specs.append(replace(spec, loading=loading, learning_rate=learning_rate))
    return specs


def _match_existing_store(loading: ModelOptions, spec: GradientSpec) -> ModelOptions:
    """Use the dtype and model revision of the store that is resumed or matched, unless the user gave others."""
    if not spec.stores:
        return loading
    name, header = next(iter(spec.stores.items()))
    dtype = header.settings.get("dtype")
    if loading.dtype is None and dtype in ("float32", "bfloat16", "float16"):
        loading = replace(loading, dtype=dtype)
        if dtype != "float32" or choose_device(loading.device).type == "cuda":
            note(f"Computing in {dtype}, as for the rows that {name} already holds.")
    same_model = is_hub_name(loading.model) and header.settings.get("model") in (None, loading.model)
    if same_model and "revision" not in spec.given:
        # A store that records no revision was made from the main branch.
        loading = replace(loading, revision=header.settings.get("revision"))
    return loading


def trained_token_options(spec: GradientSpec) -> dict[str, Any]:
    """Return the token options that `gradattr train` saved with the model, except those that the user gave."""
    checkpoint = spec.loading.adapter or spec.loading.model
    state = read_state(Path(checkpoint, "checkpoint.json")) if isinstance(checkpoint, str) else {}
    trained = state["tokens"] if isinstance(state.get("tokens"), dict) else {}
    defaults = {key: value for key, value in trained.items() if key not in spec.given}
    if spec.stores:  # a store that is resumed keeps the options that it was started with
        stored = next(iter(spec.stores.values())).data.get("token_options", {})
        return {key: stored.get(key, value) for key, value in defaults.items()}
    if defaults:
        note(f"Using {as_flags(defaults)}, as {checkpoint} was trained.")
    return defaults


def with_token_defaults(
    tokens: TokenOptions, defaults: dict[str, Any], spec: GradientSpec, prefix: str
) -> TokenOptions:
    """Apply the defaults to options that the user did not give. `prefix` is "target_" for the targets' options."""
    return replace(tokens, **{key: value for key, value in defaults.items() if prefix + key not in spec.given})
