"""The checkpoints that a spec names, ours or a Trainer's, and the mean learning rate that each stands for."""

import json
import math
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import get_scheduler

from gradattr.collection.spec import GradientSpec, is_adapter
from gradattr.config.data import TokenOptions
from gradattr.config.declare import as_flags
from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import has_adam_state
from gradattr.gradients.optimizer_state.unpickle import load_tensors
from gradattr.models import choose_device, resolve_names
from gradattr.models.checkpoint import commit_of, is_hub_name
from gradattr.models.load import with_default_dtype
from gradattr.training.record.rates import is_adam
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import find_run, open_run
from gradattr.utils.console import note

_OUR_RECORD, _TRAINER_RECORD = "checkpoint.json", "trainer_state.json"
_MOST_STEPS = 100_000  # a longer stretch is sampled evenly
# Of the peak rate. Steps that float16 skipped put a run a little behind its schedule.
_TOLERANCE = 0.01
_UNREADABLE = (GradattrError, OSError, pickle.UnpicklingError, RuntimeError, EOFError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Rates = dict[int, float]  # by step, from 1


def at_each_checkpoint(spec: GradientSpec) -> list[GradientSpec]:
    """One spec for each model, with names, revision and precision settled. A series runs in its first one's."""
    choose_device(spec.loading.device)
    if spec.follow and (spec.like is None or "follow" in spec.given):
        spec = following(spec)
    folders = list(map(Path, spec.checkpoints or ()))
    named = [_at_folder(spec.loading, folder) for folder in folders] or [spec.loading]
    stored = next(iter(spec.stores.values()), None)  # a store keeps the base that it was made on
    as_trained = bool(stored.settings.get("quantize")) if stored else spec.gradient.params in (None, "lora")
    specs: list[GradientSpec] = []
    for loading, rate in zip(named, learning_rates(folders) or [None], strict=True):
        loading = resolve_names(loading, quantize_as_trained=as_trained)
        if isinstance(loading.model, str):
            before = specs[-1].loading if specs else ModelOptions()
            loading = _as_recorded(replace(loading, dtype=loading.dtype or before.dtype), spec)
            if is_hub_name(loading.model) and loading.revision is None:
                loading = replace(loading, revision=before.revision or commit_of(loading.model, None))
            loading = with_default_dtype(loading)
        specs.append(replace(spec, loading=loading, learning_rate=rate))
    return specs


def following(spec: GradientSpec) -> GradientSpec:
    """At the final weights of the run in `follow`, which then names those for good."""
    loading, model = spec.loading, spec.loading.model
    chosen = loading.adapter if spec.like is None or "adapter" in spec.given else None
    if isinstance(model, str) and "model" in spec.given and not chosen:
        in_run = Path(model).resolve().is_relative_to(Path(str(spec.follow)).resolve())
        chosen = model if in_run or is_adapter(Path(model)) else None
    run = open_run(str(spec.follow), chosen)
    if run.record and run.remark:
        note(f"{run.folder} {run.remark}, so it is followed up to {run.final.name}.")
    if isinstance(model, (str, type(None))):
        keeps_base = model != chosen and (is_adapter(run.final) or "model" in spec.given)
        loading = _at_folder(replace(loading, model=model if keeps_base else None, adapter=None), run.final)
    record = run.record if run.record and run.record.version > 1 and spec.like is None else None
    if record:
        loading = _on_recorded_base(loading, record, spec.given)
    name = spec.gradient.transform
    if spec.like is None and (name == "auto" or "transform" not in spec.given):
        name = "adam-scale" if (is_adam(record) if record else has_adam_state(run.final)) else "none"
        if record and name != "none" and not has_adam_state(run.final):
            raise GradattrError(
                f"{run.folder} was trained with Adam, but {run.final} lacks its state. Follow a checkpoint that has "
                "it, or add --transform none to treat the steps as plain gradient steps."
            )
        if name == "none":
            note(f"{run.final} has no state of Adam's, so the run is followed as if it took plain gradient steps.")
    place = run.final if run.final.parent == run.folder else run.folder
    gradient = replace(spec.gradient, transform=name)
    return replace(spec, loading=loading, follow=str(place), record=record, gradient=gradient)


def _on_recorded_base(loading: ModelOptions, record: RunRecord, given: frozenset[str]) -> ModelOptions:
    """An adapter's base is quantized as in the run, and has the run's revision."""
    if loading.adapter is None:
        return loading
    keys = ["quantize"]
    if is_hub_name(record.model["name"]) and loading.model in (None, record.model["name"]):
        keys.append("revision")
    return replace(loading, **{key: record.model[key] for key in keys if key not in given and record.model.get(key)})


def _at_folder(loading: ModelOptions, folder: Path) -> ModelOptions:
    if is_adapter(folder):
        return replace(loading, adapter=str(folder))
    # A Trainer saves no tokenizer unless it was given one, so --model may stand in for that.
    return replace(loading, model=str(folder), tokenizer=loading.tokenizer or loading.model)


def _as_recorded(loading: ModelOptions, spec: GradientSpec) -> ModelOptions:
    """Unless flags say otherwise, a store that exists keeps its precision and its revision of the model."""
    name, header = next(iter(spec.stores.items()), (None, None))
    if header is None:
        return loading
    if loading.dtype is None and (dtype := header.settings.get("dtype")) in ("float32", "bfloat16", "float16"):
        loading = replace(loading, dtype=dtype)
        if dtype != "float32" or choose_device(loading.device).type == "cuda":
            note(f"Computing in {dtype}, as for the rows that {name} already holds.")
    same_model = is_hub_name(loading.model) and header.settings.get("model") in (None, loading.model)
    if same_model and "revision" not in spec.given:
        # A store that records none was made from the main branch.
        loading = replace(loading, revision=header.settings.get("revision"))
    return loading


def trained_token_options(spec: GradientSpec) -> dict[str, Any]:
    """The token options that `gradattr train` saved with the model, as defaults for those that were not given."""
    home = spec.loading.adapter or spec.loading.model
    try:
        trained = dict(json.loads(Path(home, _OUR_RECORD).read_bytes())["tokens"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    defaults = {key: value for key, value in trained.items() if key not in spec.given}
    # A store that has begun keeps its own.
    for header in list(spec.stores.values())[:1]:
        return {key: header.data.get("token_options", {}).get(key, value) for key, value in defaults.items()}
    if defaults:
        note(f"Using {as_flags(defaults)}, as {home} was trained.")
    return defaults


def with_token_defaults(
    tokens: TokenOptions, defaults: dict[str, Any], spec: GradientSpec, prefix: str
) -> TokenOptions:
    return replace(tokens, **{key: value for key, value in defaults.items() if prefix + key not in spec.given})


def learning_rates(folders: list[Path], *, of_series: bool = True) -> list[float | None]:
    """The mean over the steps since the checkpoint before, or None where the checkpoints leave it uncertain."""
    records = {folder: _record(folder) for folder in folders}
    rates: list[float | None] = []
    for folder, record in records.items():
        with _reading(folder):
            rate = _of_trainer(folder, records) if "global_step" in record else record.get("mean_lr")
            if rate is not None and not (math.isfinite(rate) and rate >= 0):
                raise ValueError(rate)
        rates.append(rate)
    unknown = [folder.name for folder, rate in zip(folders, rates, strict=True) if rate is None]
    if unknown and of_series and len(rates) > 1:
        note(f"Nothing records the learning rate of {', '.join(unknown)}. Give score --checkpoint-weights.")
    return rates


def _of_trainer(folder: Path, records: dict[Path, dict[str, Any]]) -> float | None:
    """From the log, the run's record, or a schedule that agrees with the rates that were logged."""
    record = records[folder]
    last = record["global_step"]
    first = min(_step_before(folder, last) + 1, last)
    steps = np.linspace(first, last, min(last - first + 1, _MOST_STEPS)).round().astype(int).tolist()
    known = _logged(record)
    if not known.keys() >= set(steps) and (run := find_run(folder)) and run.record:
        known |= {step.number: max(step.rates) for step in run.record.steps(last)}
    if known.keys() >= set(steps):
        return float(np.mean([known[step] for step in steps]))
    for other, theirs in records.items():
        same_run = other.parent == folder.parent and theirs.get("max_steps") == record.get("max_steps")
        if same_run and "global_step" in theirs:
            known = theirs["rates"] | known
    schedule = _schedule(folder, record.get("max_steps", 0))
    if known and schedule is not None and _agrees(schedule, known, max(map(schedule, steps))):
        return float(np.mean([schedule(step) for step in steps]))
    return None


def _agrees(schedule: Callable[[int], float], known: Rates, peak: float) -> bool:
    """Older Trainers logged the rate of the step after."""
    slack = _TOLERANCE * max([peak, *known.values()])
    return all(min(abs(schedule(step + lag) - rate) for lag in (0, 1)) <= slack for step, rate in known.items())


def _schedule(folder: Path, total: int) -> Callable[[int], float] | None:
    """As the Trainer's arguments describe it. The run may have been given another."""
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


def _logged(record: dict[str, Any]) -> Rates:
    return {
        entry["step"]: entry["learning_rate"] for entry in record.get("log_history", ()) if "learning_rate" in entry
    }


def _next_rate(folder: Path, step: int) -> Rates:
    try:
        return {step + 1: float(load_tensors(folder / "scheduler.pt")["_last_lr"][0])}
    except (*_UNREADABLE, *_MALFORMED):
        return {}


def _step_before(folder: Path, step: int) -> int:
    """That of the last earlier checkpoint that is still in the run's folder."""
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in folder.parent.iterdir())
    return max((int(name[1]) for name in names if name and int(name[1]) < step), default=0)


def _record_path(folder: Path) -> Path | None:
    return next((folder / name for name in (_OUR_RECORD, _TRAINER_RECORD) if (folder / name).is_file()), None)


def _record(folder: Path) -> dict[str, Any]:
    """A Trainer's gains `rates`: all that its folder says of single steps."""
    with _reading(folder):
        record = {**json.loads(path.read_bytes())} if (path := _record_path(folder)) else {}
        if "global_step" in record:
            record["rates"] = _next_rate(folder, record["global_step"]) | _logged(record)
        return record


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except _MALFORMED:
        raise GradattrError(
            f"{_record_path(folder)} is damaged. Remove it, and give score --checkpoint-weights."
        ) from None
