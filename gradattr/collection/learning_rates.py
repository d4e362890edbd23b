"""Finds the mean learning rate of the steps that lead up to each checkpoint.

Scores over several checkpoints are weighted by these rates. `gradattr train` saves the mean with each checkpoint.
For a Trainer it is worked out from the log, the run's record or the schedule.
"""

import json
import math
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import get_scheduler

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.unpickle import load_tensors
from gradattr.training.record.training_run import find_run
from gradattr.utils.console import note

_GRADATTR_STATE, _TRAINER_STATE = "checkpoint.json", "trainer_state.json"
_MAX_STEPS = 100_000  # a longer stretch is sampled evenly
# As a fraction of the peak rate. Steps that were skipped in float16 put a run slightly behind its schedule.
_TOLERANCE = 0.01
_UNREADABLE = (GradattrError, OSError, pickle.UnpicklingError, RuntimeError, EOFError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Rates = dict[int, float]  # the learning rate of each step, counted from 1


def mean_learning_rates(folders: list[Path], *, of_series: bool = True) -> list[float | None]:
    """Return each checkpoint's mean rate over the steps since the previous one, or None if it is not known.

    With `of_series`, the user is told how to supply the rates that are missing.
    """
    states = {folder: _read_state(folder) for folder in folders}
    rates: list[float | None] = []
    for folder, state in states.items():
        with _wrap_parse_errors(folder):
            rate = _trainer_mean_rate(folder, states) if "global_step" in state else state.get("mean_lr")
            if rate is not None and not (math.isfinite(rate) and rate >= 0):
                raise ValueError(rate)
        rates.append(rate)
    unknown = [folder.name for folder, rate in zip(folders, rates, strict=True) if rate is None]
    if unknown and of_series and len(rates) > 1:
        note(f"Nothing records the learning rate of {', '.join(unknown)}. Give score --checkpoint-weights.")
    return rates


def _trainer_mean_rate(folder: Path, states: dict[Path, dict[str, Any]]) -> float | None:
    """Take the rates from the log or the record, or else from the schedule if it agrees with the logged rates."""
    state = states[folder]
    last = state["global_step"]
    first = min(_previous_checkpoint_step(folder, last) + 1, last)
    steps = np.linspace(first, last, min(last - first + 1, _MAX_STEPS)).round().astype(int).tolist()
    known = _logged_rates(state)
    if not known.keys() >= set(steps) and (run := find_run(folder)) and run.record:
        known |= {step.number: max(step.rates) for step in run.record.steps(last)}
    if known.keys() >= set(steps):
        return float(np.mean([known[step] for step in steps]))
    for other, other_state in states.items():
        same_run = other.parent == folder.parent and other_state.get("max_steps") == state.get("max_steps")
        if same_run and "global_step" in other_state:
            known = other_state["rates"] | known
    schedule = _load_schedule(folder, state.get("max_steps", 0))
    if known and schedule is not None and _matches_log(schedule, known, max(map(schedule, steps))):
        return float(np.mean([schedule(step) for step in steps]))
    return None


def _matches_log(schedule: Callable[[int], float], known: Rates, peak: float) -> bool:
    """Check the schedule against the logged rates. Older Trainers logged the rate of the following step."""
    slack = _TOLERANCE * max([peak, *known.values()])
    return all(min(abs(schedule(step + lag) - rate) for lag in (0, 1)) <= slack for step, rate in known.items())


def _load_schedule(folder: Path, total: int) -> Callable[[int], float] | None:
    """Build the schedule that the Trainer's arguments describe. The run may have used a custom one instead."""
    try:
        arguments = load_tensors(folder / "training_args.bin")
        # The pickle makes this enum from its value, or looks it up by its name.
        kind = getattr(arguments.lr_scheduler_type, "arguments", [arguments.lr_scheduler_type])[-1].lower()
        warmup = arguments.warmup_steps or getattr(arguments, "warmup_ratio", 0) or 0
        scheduler = get_scheduler(
            kind,
            torch.optim.SGD([torch.zeros(1)], lr=arguments.learning_rate),
            num_warmup_steps=int(warmup) if warmup >= 1 else math.ceil(warmup * total),
            num_training_steps=total,
            scheduler_specific_kwargs=getattr(arguments, "lr_scheduler_kwargs", None),
        )
        (factor,) = scheduler.lr_lambdas
    except (*_UNREADABLE, *_MALFORMED):
        return None
    return lambda step: arguments.learning_rate * factor(step - 1)


def _logged_rates(state: dict[str, Any]) -> Rates:
    return {entry["step"]: entry["learning_rate"] for entry in state.get("log_history", ()) if "learning_rate" in entry}


def _next_rate(folder: Path, step: int) -> Rates:
    """Read the rate of the step after the checkpoint from the saved scheduler."""
    try:
        return {step + 1: float(load_tensors(folder / "scheduler.pt")["_last_lr"][0])}
    except (*_UNREADABLE, *_MALFORMED):
        return {}


def _previous_checkpoint_step(folder: Path, step: int) -> int:
    """Return the step of the latest earlier checkpoint that is still in the run's folder, or 0."""
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in folder.parent.iterdir())
    return max((int(name[1]) for name in names if name and int(name[1]) < step), default=0)


def _state_path(folder: Path) -> Path | None:
    return next((folder / name for name in (_GRADATTR_STATE, _TRAINER_STATE) if (folder / name).is_file()), None)


def _read_state(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's JSON state. For a Trainer, add `rates`, the rates of all steps that the folder shows."""
    with _wrap_parse_errors(folder):
        path = _state_path(folder)
        state = {**json.loads(path.read_bytes())} if path else {}
        if "global_step" in state:
            state["rates"] = _next_rate(folder, state["global_step"]) | _logged_rates(state)
        return state


@contextmanager
def _wrap_parse_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except _MALFORMED:
        raise GradattrError(
            f"{_state_path(folder)} is damaged. Remove it, and give score --checkpoint-weights."
        ) from None
