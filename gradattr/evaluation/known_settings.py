"""The training that `evaluate removal` repeats when it has no --follow, and a sentence that says which it is."""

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


def with_known_settings(options: EvaluateOptions, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, completed from the training that made the model behind the scores, where that is certain.

    A folder that has begun keeps its own settings.
    """
    begun = EvaluationFolder(Path(str(options.out)), "removal").record.get("settings", {})
    checkpoint, saved = _checkpoint_behind(options), begun
    if checkpoint is None:
        return given
    if (checkpoint / CHECKPOINT).is_file():
        trained = read_record(checkpoint / CHECKPOINT).get("settings", {})
        if not _starts_from(options, trained.get("model"), trained.get("adapter")):
            return given
        saved = begun or trained
        if lost := [flag(key) for key, unused in _NOT_REPEATED.items() if trained.get(key, unused) != unused]:
            note(f"{checkpoint} was trained with {', '.join(lost)}, which only --follow can repeat.")
        return _training_flags(saved, given) | given

    run = find_run(checkpoint)
    gave_settings = given.keys() & set(keys(RetrainingOptions)) - {"params", "objective"}
    if run is None or run.record is None or run.record.version < 2 or gave_settings or (begun and "run" not in begun):
        return given
    if not _starts_from(options, run.record.model["name"], None):
        return given
    note(f"No training options were given, so the recorded run behind the scores is replayed: --follow {run.final}")
    return given | {"follow": str(run.final)}


def describe_training(options: TrainOptions) -> str:
    shown = {"params": "lora" if options.trains_adapter else "full", "epochs": options.epochs or 1}
    shown |= {"batch_size": options.batch_size} | flatten(options.optim)
    if options.trains_adapter and not options.loading.adapter:
        shown |= flatten(options.lora)
    flags = as_flags({key: value for key, value in shown.items() if value is not None})
    return f"Training settings: {flags}. If your own training had others, give them, or replay it with --follow."


def _checkpoint_behind(options: EvaluateOptions) -> Path | None:
    """The folder of the model that the first scores were computed with, if they name one."""
    scores = next(iter(open_methods(options.scores).values()))
    settings = ((scores.source.train.made_by or {}).get("header") or {}).get("settings", {})
    name = settings.get("adapter") or settings.get("model")
    return Path(name) if isinstance(name, str) and Path(name).is_dir() else None


def _starts_from(options: EvaluateOptions, model: str | None, adapter: str | None) -> bool:
    def full(name: str | None) -> str | None:
        return str(Path(name).resolve()) if name and Path(name).is_dir() else name

    return (full(options.loading.model), full(options.loading.adapter)) == (full(model), full(adapter))


def _training_flags(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that are options of the retraining, and fit the options that were given."""
    names = {"params", "objective", "epochs", "batch_size", *keys(OptimizerOptions)}
    chosen = saved | given
    if chosen.get("params") != "lora":
        names.discard("lora_lr")
    elif not given.get("adapter"):
        names |= set(keys(LoraOptions))
    if chosen.get("objective") == "dpo":
        names.add("beta")
    if chosen.get("schedule") != "cosine":
        names.discard("restarts")
    return {key: saved[key] for key in names if saved.get(key) is not None}
