"""The checkpoints of a training run, ours or a Trainer's, and the learning rate that each stands for."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.options.collect import CollectOptions
from gradattr.options.declare import as_flags
from gradattr.options.model import ModelOptions

_OUR_RECORD, _TRAINER_RECORD = "checkpoint.json", "trainer_state.json"


@dataclass(frozen=True)
class Stage:
    """`options` are those that would collect at this checkpoint alone."""

    options: CollectOptions
    learning_rate: float | None


def find_checkpoints(names: tuple[str, ...]) -> list[Path]:
    """Each name is a checkpoint, or a run whose checkpoint-N folders are taken from the earliest on."""
    found = []
    for folder in map(Path, names):
        if not folder.is_dir():
            raise GradattrError(f"The checkpoint or run {folder} is not a folder. Give its place with --checkpoints.")
        numbered = [path for path in folder.iterdir() if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        for path in sorted(numbered, key=lambda path: int(path.name.rpartition("-")[2])) or [folder]:
            if not (path / "config.json").is_file() and not _is_adapter(path):
                raise GradattrError(f"{path} holds no model or adapter, and no checkpoint-N folders.")
            found.append(path.resolve())
    if len(set(found)) < len(found):
        raise GradattrError("--checkpoints names a checkpoint twice.")
    if len(set(map(_is_adapter, found))) > 1:
        raise GradattrError("--checkpoints mixes adapters and whole models.")
    return found


def stages_of(options: CollectOptions) -> list[Stage]:
    if options.checkpoints is None:
        return [Stage(options, None)]
    folders, loading = list(map(Path, options.checkpoints)), options.loading
    stages = []
    for folder, rate in zip(folders, _learning_rates(folders), strict=True):
        if _is_adapter(folder):
            own = replace(loading, adapter=str(folder))
        else:
            # A Trainer saves no tokenizer unless it was given one, so --model may stand in for that.
            own = replace(loading, model=str(folder), tokenizer=loading.tokenizer or loading.model)
        stages.append(Stage(replace(options, loading=own), rate))
    return stages


def is_adapter_alone(model: object) -> bool:
    return isinstance(model, str) and _is_adapter(Path(model)) and not Path(model, "config.json").is_file()


def note_trained_tokens(loading: ModelOptions, given: Collection[str]) -> None:
    """Rows should be tokenised as in training, and `train` records how that was. A flag that is given stands."""
    home = loading.adapter or loading.model
    try:
        trained = dict(json.loads(Path(home, _OUR_RECORD).read_bytes())["tokens"])
    except (OSError, ValueError, LookupError, TypeError):
        return
    if flags := as_flags({key: value for key, value in trained.items() if key not in given}):
        note(f"{home} was trained with {flags}, which this run does not use. Add that to collect on the same tokens.")


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def _learning_rates(folders: list[Path]) -> list[float | None]:
    """The mean over the steps since the checkpoint before."""
    rates: list[float | None] = []
    interpolated = False
    for folder in folders:
        path = next((folder / name for name in (_OUR_RECORD, _TRAINER_RECORD) if (folder / name).is_file()), None)
        try:
            record = json.loads(path.read_bytes()) if path else {}
            rate = record.get("mean_lr")
            if logged := {e["step"]: e["learning_rate"] for e in record.get("log_history", ()) if "learning_rate" in e}:
                step = record["global_step"]
                steps = np.arange(_trainer_step_before(folder, step) + 1, step + 1)
                rate = float(np.interp(steps, list(logged), list(logged.values())).mean())
                interpolated |= not logged.keys() >= set(steps.tolist())
            if rate is not None and not (math.isfinite(rate) and rate >= 0):
                raise ValueError(rate)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise GradattrError(f"{path} is damaged. Remove it, and give score --checkpoint-weights.") from None
        rates.append(rate)
    if interpolated:
        note("The Trainer did not log every step, so the learning rates in between are interpolated.")
    return rates


def _trainer_step_before(folder: Path, step: int) -> int:
    """That of the last earlier checkpoint that is still in the run's folder."""
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in folder.parent.iterdir())
    return max((int(name[1]) for name in names if name and int(name[1]) < step), default=0)
