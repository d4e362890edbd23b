"""Decides how `trace` collects the training rows: from the run's record, or with the checkpoint's saved settings."""

import io
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.follow.saved_settings import SavedTraining, note_saved_options
from gradattr.collection.request import read_request
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import keys, parse_subset
from gradattr.config.model import ModelOptions
from gradattr.config.trace import TraceCollectOptions, TraceOptions
from gradattr.data import Rows, open_rows
from gradattr.errors import GradattrError
from gradattr.store.reader import read_existing_header
from gradattr.training.record.training_run import TrainingRun, find_run, open_run


@dataclass(frozen=True)
class Plan:
    """The model and rows of a trace, and the options with which `collect` is called for them."""

    loading: ModelOptions  # the fine-tuned model, with its names resolved
    row_tokenizer: ModelTokenizer
    rows: Rows
    collect_options: dict[str, Any]
    start: str | None  # the adapter or whole model that training started from, if that is saved
    replayable_run: Path | None


def make_plan(options: TraceOptions, user_options: dict[str, Any], first_row: dict[str, Any], store: Path) -> Plan:
    """Plan the collection, or raise an error if it depends on a setting that was neither saved nor given."""
    passed_on = keys(ModelOptions, ObjectiveOptions, RowOptions, TokenOptions)
    values = {key: user_options[key] for key in passed_on if key in user_options} | {"data": options.data, "out": store}
    values |= {key: getattr(options.collecting, key) for key in keys(TraceCollectOptions)}
    # --beta and --reference are checked once the objective is known.
    without_objective = {key: value for key, value in values.items() if key not in keys(ObjectiveOptions)}
    with redirect_stderr(io.StringIO()):  # collect will say the same
        spec = specs_by_checkpoint(read_request(without_objective).spec)[0]
    loading, row_tokenizer = spec.loading, ModelTokenizer(spec.loading)
    checkpoint = (loading.adapter or loading.model) if isinstance(loading.model, str) else None
    run = None
    if spec.follow:
        run = open_run(spec.follow, checkpoint)
    elif checkpoint and Path(checkpoint).is_dir():
        run = find_run(Path(checkpoint))
    saved = SavedTraining(checkpoint, run, "--base")
    if run and run.record and not spec.follow and not saved.is_kto and _can_follow(options, store):
        values["follow"] = str(run.folder)

    columns = saved.default_columns(first_row, user_options.keys())
    rows = open_rows(options.data, parse_subset(RowOptions, columns | values))
    settings = saved.settings(rows, first_row, row_tokenizer, is_adapter=loading.adapter is not None)
    by_record = saved.record is not None and bool(values["follow"])
    if by_record:  # the record has the rows' tokens and loss, so these options only shape the targets
        defaults = columns | settings.token_options(user_options.keys())
    else:
        defaults = columns | settings.resolve(user_options.keys(), user_options.get("objective"), options.base)
    drift_from_base = options.target_differentiated.objective == "drift" and "target_reference" not in user_options
    if options.base and options.judged is not None and not ("reference" in defaults or drift_from_base):
        raise GradattrError("--base has no effect here: --judged samples no replies, and no objective needs it.")
    if not by_record:
        note_saved_options(defaults, checkpoint)
    replayable = _follow_argument(run) if run and saved.record and not saved.is_kto else None
    return Plan(loading, row_tokenizer, rows, defaults | values, saved.start, replayable)


def _follow_argument(run: TrainingRun) -> Path:
    """Return what to pass to --follow: the run's folder, or its checkpoint if the folder would mean another one."""
    path = run.final
    with suppress(GradattrError):
        if open_run(run.folder).final == run.final:
            path = run.folder
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _can_follow(options: TraceOptions, store: Path) -> bool:
    """Tell whether the transform allows following, and any existing store was started that way."""
    existing = None if options.overwrite else read_existing_header(store)
    return options.collecting.transform in ("auto", "adam-scale", "none") and (
        not existing or "--follow" in existing.fixed
    )
