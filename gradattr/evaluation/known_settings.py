"""Finds the training settings for `evaluate removal` when the user gives no --follow.

Scores name the checkpoint that they were computed with. If `gradattr train` wrote it, its settings are reused. If it
belongs to a recorded run, that run is replayed.
"""

from pathlib import Path
from typing import Any

from gradattr.config.declare import as_flags, flag, flatten, keys
from gradattr.config.model import LoraOptions
from gradattr.config.train import EvaluateOptions, OptimizerOptions, RetrainingOptions, TrainOptions
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.methods import open_methods
from gradattr.training.checkpoints import CHECKPOINT
from gradattr.training.record.training_run import find_run
from gradattr.utils.console import note
from gradattr.utils.files import read_record

# Settings of `train` that retraining lacks, with the values that mean "not used".
_NOT_REPEATED = {"steps": None, "fraction": 1, "holdout": 0, "from_scratch": False, "modules_to_save": None}
_NOT_REPEATED |= {"lora_dropout": 0, "residual_dropout": 0}


def with_known_settings(options: EvaluateOptions, keywords: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that trained the scored model to `keywords`, where those are known for certain.

    A resumed evaluation keeps the settings that it was started with.
    """
    resumed_settings = EvaluationFolder(Path(str(options.out)), "removal").record.get("settings", {})
    checkpoint = _scored_checkpoint(options)
    if checkpoint is None:
        return keywords
    if (checkpoint / CHECKPOINT).is_file():
        train_settings = read_record(checkpoint / CHECKPOINT).get("settings", {})
        if not _starts_from(options, train_settings.get("model"), train_settings.get("adapter")):
            return keywords
        unsupported = [flag(key) for key, unused in _NOT_REPEATED.items() if train_settings.get(key, unused) != unused]
        if unsupported:
            note(f"{checkpoint} was trained with {', '.join(unsupported)}, which only --follow can repeat.")
        return _training_flags(resumed_settings or train_settings, keywords) | keywords

    run = find_run(checkpoint)
    gave_settings = keywords.keys() & set(keys(RetrainingOptions)) - {"params", "objective"}
    if (
        run is None
        or run.record is None
        or run.record.version < 2
        or gave_settings
        or (resumed_settings and "run" not in resumed_settings)
    ):
        return keywords
    if not _starts_from(options, run.record.model["name"], None):
        return keywords
    note(f"No training options were given, so the recorded run behind the scores is replayed: --follow {run.final}")
    return keywords | {"follow": str(run.final)}


def describe_training(options: TrainOptions) -> str:
    """Return a sentence that lists the training settings in use, as flags."""
    shown = {"params": "lora" if options.trains_adapter else "full", "epochs": options.epochs or 1}
    shown |= {"batch_size": options.batch_size} | flatten(options.optim)
    if options.trains_adapter and not options.loading.adapter:
        shown |= flatten(options.lora)
    flags = as_flags({key: value for key, value in shown.items() if value is not None})
    return f"Training settings: {flags}. If you trained with other settings, give those, or replay with --follow."


def _scored_checkpoint(options: EvaluateOptions) -> Path | None:
    """Return the folder of the model that the first scores were computed with, if they name one."""
    scores = next(iter(open_methods(options.scores).values()))
    settings = ((scores.source.train.manifest_json or {}).get("header") or {}).get("settings", {})
    name = settings.get("adapter") or settings.get("model")
    return Path(name) if isinstance(name, str) and Path(name).is_dir() else None


def _starts_from(options: EvaluateOptions, model: str | None, adapter: str | None) -> bool:
    def resolve(name: str | None) -> str | None:
        return str(Path(name).resolve()) if name and Path(name).is_dir() else name

    return (resolve(options.loading.model), resolve(options.loading.adapter)) == (resolve(model), resolve(adapter))


def _training_flags(saved: dict[str, Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return those saved settings that retraining accepts and that do not conflict with the user's options."""
    names = {"params", "objective", "epochs", "batch_size", *keys(OptimizerOptions)}
    merged = saved | keywords
    if merged.get("params") != "lora":
        names.discard("lora_lr")
    elif not keywords.get("adapter"):
        names |= set(keys(LoraOptions))
    if merged.get("objective") == "dpo":
        names.add("beta")
    if merged.get("schedule") != "cosine":
        names.discard("restarts")
    return {key: saved[key] for key in names if saved.get(key) is not None}
