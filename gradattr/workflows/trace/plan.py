"""How `trace` collects the training rows: by the run's record, or else by what the checkpoint makes certain."""

import io
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradattr.collection.checkpoints import at_each_checkpoint
from gradattr.collection.request import read_request
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions, is_jinja
from gradattr.config.declare import as_flags, keys, non_default_options, parse_subset
from gradattr.config.model import ModelOptions
from gradattr.config.trace import TraceCollectOptions, TraceOptions
from gradattr.data import Rows, open_rows
from gradattr.errors import GradattrError
from gradattr.store import read_existing_header
from gradattr.training.record.training_run import TrainingRun, find_run, open_run
from gradattr.utils.console import note
from gradattr.workflows.trace.settings import COLUMN_OPTIONS, SavedTraining


@dataclass(frozen=True)
class Plan:
    loading: ModelOptions  # the fine-tuned model, with its names resolved
    row_tokenizer: ModelTokenizer
    rows: Rows
    collect_options: dict[str, Any]
    start: str | None  # the adapter or whole model that training started from, if that is saved
    replayable_run: Path | None


def make_plan(options: TraceOptions, given: dict[str, Any], first_row: dict[str, Any], store: Path) -> Plan:
    """Raises if the scores would depend on a setting that is neither saved nor among the `given` options."""
    passed_on = keys(ModelOptions, ObjectiveOptions, RowOptions, TokenOptions)
    values = {key: given[key] for key in passed_on if key in given} | {"data": options.data, "out": store}
    values |= {key: getattr(options.collecting, key) for key in keys(TraceCollectOptions)}
    # --beta and --reference are checked once the objective is known.
    without_objective = {key: value for key, value in values.items() if key not in keys(ObjectiveOptions)}
    with redirect_stderr(io.StringIO()):  # collect will say the same
        spec = at_each_checkpoint(read_request(without_objective).spec)[0]
    loading, row_tokenizer = spec.loading, ModelTokenizer(spec.loading)
    checkpoint = (loading.adapter or loading.model) if isinstance(loading.model, str) else None
    run = None
    if spec.follow:
        run = open_run(spec.follow, checkpoint)
    elif checkpoint and Path(checkpoint).is_dir():
        run = find_run(Path(checkpoint))
    saved = SavedTraining(checkpoint, run)
    if run and run.record and not spec.follow and not saved.is_kto and _can_follow(options, store):
        values["follow"] = str(run.folder)

    columns = saved.columns(first_row)
    if given.keys() & COLUMN_OPTIONS:
        columns = {key: value for key, value in columns.items() if key not in COLUMN_OPTIONS}
    rows = open_rows(options.data, parse_subset(RowOptions, columns | values))
    settings = saved.settings(rows, first_row, row_tokenizer, is_adapter=loading.adapter is not None)
    certain = non_default_options(parse_subset(TokenOptions, settings.certain))
    by_record = saved.record is not None and bool(values["follow"])
    if not by_record:
        objective = given.get("objective", settings.certain.get("objective"))
        if objective == settings.certain.get("objective"):
            certain |= {key: settings.certain.get(key) for key in keys(ObjectiveOptions)}
        if objective in ("dpo", "drift") and options.base:
            certain["reference"] = options.base
        settings.require_given({*given, *(["reference"] if options.base or objective != "dpo" else [])})
    taken = {key: value for key, value in (columns | certain).items() if key not in given and value is not None}
    drift_from_base = options.target_differentiated.objective == "drift" and "target_reference" not in given
    if options.base and options.judged is not None and not ("reference" in taken or drift_from_base):
        raise GradattrError("--base has no effect here: --judged samples no replies, and no objective needs it.")
    if taken and not by_record:
        shown = {key: "TEMPLATE" if is_jinja(str(value)) else value for key, value in taken.items()}
        note(f"Using {as_flags(shown)}, as {checkpoint} was trained.")
    replayable = _name_of(run) if run and saved.record and not saved.is_kto else None
    return Plan(loading, row_tokenizer, rows, taken | values, saved.start, replayable)


def _name_of(run: TrainingRun) -> Path:
    """For --follow: the run's folder, unless that stands for another of its checkpoints."""
    path = run.final
    with suppress(GradattrError):
        if open_run(run.folder).final == run.final:
            path = run.folder
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _can_follow(options: TraceOptions, store: Path) -> bool:
    """Not with a transform that excludes it, nor into a store that was begun by another method."""
    begun = None if options.overwrite else read_existing_header(store)
    return options.collecting.transform in ("auto", "adam-scale", "none") and (not begun or "--follow" in begun.fixed)
