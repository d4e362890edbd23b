"""Decides how `trace` scores the training rows: from the run's record, or with the checkpoint's saved settings."""

import io
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradattr.attribution.unroll.scoring import why_not_unrollable
from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.follow.saved_settings import SavedTraining, note_saved_options
from gradattr.collection.objective import check_objective
from gradattr.collection.request import read_request
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import keys, parse_subset
from gradattr.config.model import ModelOptions
from gradattr.config.trace import TraceCollectOptions, TraceOptions
from gradattr.data import Rows, open_rows, rows_from_objects
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.prompts import PLACEHOLDER
from gradattr.gradients.optimizer_state import has_adam_state
from gradattr.store.reader import read_existing_header
from gradattr.training.record.training_run import TrainingRun, find_run, open_run
from gradattr.workflows.trace.request import TraceRequest
from gradattr.workflows.trace.trace_folder import STORE

# Unrolling takes all of these from the record, so a user who sets one is asking for the other method.
_METHOD_OPTIONS = {"metric", "params", *keys(ObjectiveOptions)}
_STORE_OPTIONS = {"proj_dim", "store_dtype"}


@dataclass(frozen=True)
class Plan:
    """The model and rows of a trace, and how they are scored."""

    loading: ModelOptions  # the fine-tuned model, with its names resolved
    row_tokenizer: ModelTokenizer
    rows: Rows
    tokens: TokenOptions
    collect_options: dict[str, Any]  # what `collect` needs to give the rows the tokens and loss of their training
    model_keywords: dict[str, Any]  # the model's options that the user set
    target_objective: ObjectiveOptions
    start: str | None  # the adapter or whole model that training started from, if that is saved
    replayable_run: Path | None
    unrolls: bool
    needs_store: bool


def make_plan(request: TraceRequest) -> Plan:
    """Plan the scoring, or raise an error if it depends on a setting that was neither saved nor given."""
    options, user_options, first_row = request.options, request.keywords, request.first_row
    store = request.folder.folder / STORE
    passed_on = keys(ModelOptions, ObjectiveOptions, RowOptions, TokenOptions)
    values = {key: user_options[key] for key in passed_on if key in user_options} | {"data": options.data, "out": store}
    values |= {key: getattr(options.collecting, key) for key in keys(TraceCollectOptions)}
    # --beta and --reference are checked once the objective is known, and the choice of `auto` when it is used.
    early_values = {key: value for key, value in values.items() if key not in keys(ObjectiveOptions)}
    early_values |= {"transform": "none"} if options.collecting.transform == "auto" else {}
    spec = _resolve(early_values)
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
        loading = _resolve(early_values | {"follow": values["follow"]}).loading  # with the run's quantization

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
    names_method = options.collecting.transform != "auto" or user_options.keys() & _METHOD_OPTIONS
    unrolls = bool(run and by_record and replayable and not names_method and not why_not_unrollable(run))
    if run and unrolls and not has_adam_state(run.final):  # unrolling does without it, so the rest has to as well
        values["transform"] = "none"
    plan = Plan(
        loading=loading,
        row_tokenizer=row_tokenizer,
        rows=rows,
        tokens=parse_subset(TokenOptions, defaults | values),
        collect_options=defaults | values,
        model_keywords={key: user_options[key] for key in keys(ModelOptions) if key in user_options},
        target_objective=options.target_differentiated,
        start=saved.start,
        replayable_run=replayable,
        unrolls=unrolls,
        # A store that is already there is kept up to date, so that the folder never holds results of two models.
        needs_store=not unrolls or bool(user_options.keys() & _STORE_OPTIONS) or store.exists(),
    )
    return replace(plan, target_objective=_target_objective(options, plan))


def _resolve(collect_options: dict[str, Any]) -> GradientSpec:
    with redirect_stderr(io.StringIO()):  # scoring will print the same notes
        return specs_by_checkpoint(read_request(collect_options).spec)[0]


def _target_objective(options: TraceOptions, plan: Plan) -> ObjectiveOptions:
    """Return the objective of the replies. It is checked now, because it is first used after a lot of work."""
    objective = options.target_differentiated
    if objective.objective == "drift":
        initial_model = None if plan.loading.adapter else plan.start
        objective = replace(objective, reference=objective.reference or options.base or initial_model)
    if objective.objective != "loss":
        reply = rows_from_objects([{"prompt": "?", "completion": PLACEHOLDER}])
        with redirect_stderr(io.StringIO()), plan.row_tokenizer(reply, TokenOptions(chat_format="plain")) as example:
            check_objective(_resolve(plan.collect_options), objective, example, "target_")
    return objective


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
