"""Finds the mean learning rate of the steps that lead up to each checkpoint.

Scores over several checkpoints are weighted by these rates. `gradattr train` saves the mean with each checkpoint.
For a Trainer it is worked out from the log, the run's record or the schedule.
"""

import math
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import get_scheduler

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.unpickle import load_tensors
from gradattr.models.checkpoint import read_state
from gradattr.training.record.training_run import find_run

_MAX_STEPS = 100_000  # a longer stretch is sampled evenly
# As a fraction of the peak rate. Steps that were skipped in float16 put a run slightly behind its schedule.
_TOLERANCE = 0.01
_UNREADABLE = (GradattrError, OSError, pickle.UnpicklingError, RuntimeError, EOFError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def mean_learning_rates(folders: list[Path]) -> list[float | None]:
    """Return each checkpoint's mean rate over the steps since the previous one, or None if it is not known."""
    states = {folder: checkpoint_state(folder) for folder in folders}
    rates = []
    for folder, state in states.items():
        try:
            rate = _trainer_mean_rate(folder, states) if "global_step" in state else state.get("mean_lr")
            if rate is not None and not (math.isfinite(rate) and rate >= 0):
                raise ValueError(rate)
        except _MALFORMED:
            raise GradattrError(
                f"The trainer_state.json or checkpoint.json of {folder} has damaged learning rates. Remove that file, "
                "and give score --checkpoint-weights."
            ) from None
        rates.append(rate)
    return rates


def checkpoint_state(folder: Path) -> dict[str, Any]:
    """Return the state that `gradattr train` or a Trainer saved as JSON, which is empty if there is none."""
    return read_state(folder / "checkpoint.json") or read_state(folder / "trainer_state.json")


def read_trainer_arguments(path: Path) -> dict[str, Any]:
    """Read a `training_args.bin` without running any of its code. The result is empty if that is not possible."""
    try:
        arguments = vars(load_tensors(path))
    except (*_UNREADABLE, TypeError):
        return {}
    # An enum is loaded as an inert object, whose last argument is its value or its name.
    return {name: (getattr(value, "arguments", None) or [value])[-1] for name, value in arguments.items()}


def _trainer_mean_rate(folder: Path, states: dict[Path, dict[str, Any]]) -> float | None:
    """Take the rates from the log or the record, or else from the schedule if it agrees with all that are known."""
    state = states[folder]
    last = state["global_step"]
    first = min(_previous_checkpoint_step(folder, last) + 1, last)
    steps = np.linspace(first, last, min(last - first + 1, _MAX_STEPS)).round().astype(int).tolist()
    known = _saved_rates(folder, state)
    if not known.keys() >= set(steps) and (run := find_run(folder)) and run.record:
        known |= {step.number: max(step.rates) for step in run.record.steps(last)}
    if known.keys() >= set(steps):
        return float(np.mean([known[step] for step in steps]))
    for other, other_state in states.items():
        same_run = other.parent == folder.parent and other_state.get("max_steps") == state.get("max_steps")
        if same_run and "global_step" in other_state:
            known = _saved_rates(other, other_state) | known
    schedule = _load_schedule(folder, state.get("max_steps", 0))
    if not known or schedule is None:
        return None
    scheduled = [schedule(step) for step in steps]
    slack = _TOLERANCE * max([*scheduled, *known.values()])
    # Older Trainers logged the rate of the following step.
    agrees = all(min(abs(schedule(step + lag) - rate) for lag in (0, 1)) <= slack for step, rate in known.items())
    return float(np.mean(scheduled)) if agrees else None


def _load_schedule(folder: Path, total: int) -> Callable[[int], float] | None:
    """Build the schedule that the Trainer's arguments describe. The run may have used a custom one instead."""
    arguments = read_trainer_arguments(folder / "training_args.bin")
    try:
        warmup = arguments["warmup_steps"] or arguments.get("warmup_ratio") or 0
        scheduler = get_scheduler(
            arguments["lr_scheduler_type"].lower(),
            torch.optim.SGD([torch.zeros(1)], lr=arguments["learning_rate"]),
            num_warmup_steps=int(warmup) if warmup >= 1 else math.ceil(warmup * total),
            num_training_steps=total,
            scheduler_specific_kwargs=arguments.get("lr_scheduler_kwargs"),
        )
        (factor,) = scheduler.lr_lambdas
    except _MALFORMED:
        return None
    return lambda step: arguments["learning_rate"] * factor(step - 1)


def _saved_rates(folder: Path, state: dict[str, Any]) -> dict[int, float]:
    """Return the rates of the steps that a Trainer logged, and that of the next step, which its scheduler holds."""
    rates = {line["step"]: line["learning_rate"] for line in state.get("log_history", ()) if "learning_rate" in line}
    with suppress(*_UNREADABLE, *_MALFORMED):
        rates.setdefault(state["global_step"] + 1, float(load_tensors(folder / "scheduler.pt")["_last_lr"][0]))
    return rates


def _previous_checkpoint_step(folder: Path, step: int) -> int:
    """Return the step of the latest earlier checkpoint that is still in the run's folder, or 0."""
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in folder.parent.iterdir())
    return max((int(name[1]) for name in names if name and int(name[1]) < step), default=0)
