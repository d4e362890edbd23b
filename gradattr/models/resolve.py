"""Works out which base model, adapter and revision the user's --model, --adapter and --revision refer to.

Every command calls `resolve_names` before it loads a model or records where the model came from.
"""

import dataclasses
from pathlib import Path
from typing import Any

from peft import PeftConfig

from gradattr.config.declare import flag, validate_options
from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.checkpoint import adapter_folder, commit_of, find_file, is_hub_name, read_state, wrap_load_errors
from gradattr.utils.console import note


def resolve_names(options: ModelOptions, *, quantize_as_trained: bool = False) -> ModelOptions:
    """Return options in which `model` is the base model, `adapter` is the adapter, and any `revision` is a commit.

    The user may give an adapter alone or as --model; its config then names the base. An adapter from `gradattr train`
    also brings the --rope-scaling that it was trained with and, with `quantize_as_trained`, its --quantize.
    """
    model, adapter, revision = _adapter_subfolder(options.model), _adapter_subfolder(options.adapter), options.revision
    if isinstance(model, str) and find_file(model, "adapter_config.json") and not find_file(model, "config.json"):
        if adapter is not None:
            raise GradattrError(f"--model {model} is itself an adapter. Name its base model instead.")
        model, adapter = None, model
    if adapter is not None and (model is None or is_hub_name(model)):
        with wrap_load_errors("adapter", adapter):
            config = PeftConfig.from_pretrained(adapter)
        if model is None:
            model = config.base_model_name_or_path
            if not model:
                raise GradattrError(f"The adapter {adapter} does not name its base model. Give it with --model.")
            note(f"Using the adapter {adapter} on its base model, {model}.")
        has_revision = config.revision and config.revision != "unsloth"  # Unsloth writes its name in that field
        if revision is None and has_revision and is_hub_name(model) and model == config.base_model_name_or_path:
            if not find_file(model, "config.json", config.revision):
                raise GradattrError(
                    f"{adapter} was trained on the revision {config.revision} of {model}, which was not found. "
                    "Choose the version of the base model with --revision."
                )
            revision = config.revision
    if revision is not None:
        if not is_hub_name(model):
            raise GradattrError("--revision chooses a version of a model on the hub, but --model is not a hub name.")
        revision = commit_of(model, revision)
    options = dataclasses.replace(options, model=model, adapter=adapter, revision=revision)
    return _inherit_settings(options, ("rope_scaling", "quantize") if quantize_as_trained else ("rope_scaling",))


def training_settings(folder: str) -> dict[str, Any]:
    """Return the loading options that `gradattr train` recorded in a checkpoint folder. Other folders have none."""
    path = Path(folder, "checkpoint.json")
    try:
        settings = read_state(path).get("settings", {})
        return validate_options(ModelOptions, {key: settings.get(key) for key in ("rope_scaling", "quantize", "dtype")})
    except (ValueError, AttributeError):
        raise GradattrError(f"{path} is damaged. Remove it, and give the model's options yourself.") from None


def _adapter_subfolder(name: Any) -> Any:
    """Return the subfolder in which the checkpoint `name` keeps its adapter, or else `name` unchanged."""
    folder = adapter_folder(name) if isinstance(name, str) else None
    return name if folder is None or folder == Path(name) else str(folder)


def _inherit_settings(options: ModelOptions, inherited: tuple[str, ...]) -> ModelOptions:
    """Fill in the `inherited` options from the adapter's training, and mention those that differ from it."""
    if options.adapter is None or not isinstance(options.model, str):
        return options
    for key, value in training_settings(options.adapter).items():
        if key in inherited and getattr(options, key) is None:
            note(f"Using {flag(key)} {value}, as when {options.adapter} was trained.")
            options = dataclasses.replace(options, **{key: value})
        elif key != "dtype" and getattr(options, key) != value:
            note(f"{options.adapter} was trained with {flag(key)} {value}, which this run does not use.")
    return options
