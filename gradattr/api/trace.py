"""gradattr trace"""

import io
import os
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradattr.api.collect import collect
from gradattr.api.inputs import command
from gradattr.api.score import score
from gradattr.api.session import session
from gradattr.attribution.scores import Scores
from gradattr.collection.request import read_request
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import TokenOptions, is_jinja
from gradattr.config.declare import flatten, keys, parse, parse_subset, validate_options
from gradattr.config.keywords import TraceKeywords
from gradattr.config.model import ModelOptions
from gradattr.config.score import ReportOptions
from gradattr.config.trace import TraceOptions
from gradattr.data import reopen_rows, rows_from_objects
from gradattr.errors import GradattrError, OutputExists
from gradattr.evaluation.sampling.prompts import PLACEHOLDER, read_prompts
from gradattr.ui.report import write_report
from gradattr.utils.console import note
from gradattr.workflows.trace.next_steps import next_steps
from gradattr.workflows.trace.trace_folder import REPORT, SCORES, SIDES, STORE, TraceFolder

if TYPE_CHECKING:
    from gradattr.workflows.trace.plan import Plan
    from gradattr.workflows.trace.replies import JudgedReplies
    from gradattr.workflows.trace.result import Trace


@command(TraceOptions)
def trace(model: Any = None, data: Any = None, **options: Unpack[TraceKeywords]) -> "Trace":
    """Find the training rows behind a behaviour. Print the result, or read its `rate`, `replies` and `scores`."""
    given = validate_options(TraceOptions, {"model": model, "data": data, **options})
    chosen = parse(TraceOptions, given)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise GradattrError("trace runs in one process. Under torchrun, collect the rows first, into OUT/store.")
    if "," in str(chosen.out):
        raise GradattrError("--out cannot have a comma in it, which joins the names of stores.")
    folder = TraceFolder(Path(str(chosen.out)))
    if not chosen.overwrite:
        folder.require_unedited()
    first_row = next((row.values for row in reopen_rows(chosen.data, chosen.rows, {}) if not row.fault), {})
    answers = {column: "--answer-column"} if (column := chosen.judging.answer_column) else {}
    prompts = [] if chosen.judged is not None else read_prompts(chosen.sampling.prompts, chosen.target_rows, answers)

    # Only now is torch imported, which takes seconds.
    from gradattr.evaluation.sampling.judges import open_judge
    from gradattr.evaluation.sampling.replies import Sampler
    from gradattr.workflows.trace.plan import make_plan
    from gradattr.workflows.trace.replies import model_before, read_judged, sample_and_judge
    from gradattr.workflows.trace.result import Trace, count_outliers, leading_lines, rate_lines

    plan = make_plan(chosen, given, first_row, folder.folder / STORE)
    tokens, objective = parse_subset(TokenOptions, plan.collect_options), _target_objective(chosen, plan)
    model_options = {key: given[key] for key in keys(ModelOptions) if key in given}
    with folder.claimed():
        if chosen.judged is not None:
            after, before = read_judged(chosen.judged, plan.row_tokenizer, tokens.chat_format), None
            folder.begin()
        else:
            judge = open_judge(chosen.judging, plan.loading)
            sampler = Sampler(prompts, plan.row_tokenizer, tokens, chosen.sampling)
            earlier = model_before(plan.loading, chosen.base, plan.start)
            folder.begin()
            after, before = sample_and_judge(plan.loading, earlier, sampler, judge, folder, chosen.seed)
        # Earlier results stay until it is known that their store is not refused.
        if has_results := after.flagged.any() and (folder.folder / SCORES).exists():
            _collect(plan.collect_options, chosen.overwrite)
        folder.write_replies(after.rows())
        lines = rate_lines(after, before)
        rates = float(after.flagged.mean()), before and float(before.flagged.mean())
        if not after.flagged.any():
            return Trace(*rates, after.rows(), None, None, "\n".join(lines))
        note("\n".join(lines))
        if not has_results:
            _collect(plan.collect_options, chosen.overwrite)

        limit = chosen.sampling.max_new_tokens
        if chosen.judged is not None and "max_new_tokens" not in given:
            limit = min(limit, max(len(reply.ids) for reply in after.replies))
        targets = _collect_targets(plan, folder, after, before, limit, model_options | flatten(objective, "target_"))
        stores, weights = [folder.folder / STORE, *targets], (1.0, -1.0)[: len(targets)]
        scoring: dict[str, Any] = {
            "metric": chosen.metric,
            "aggregate": "mean",
            "weights": weights,
            "top_k": chosen.top_k,
        }
        scores = score(*stores, **scoring, out=folder.folder / SCORES)

        explanations = _explanations(chosen, scores, stores, {"data": chosen.data, **model_options})
        report = ReportOptions(out=str(folder.folder / REPORT), top_k=chosen.top_k, data=chosen.data)
        write_report(scores, report, lines, explanations)
        chat_format = folder.write_template(tokens.chat_format) if is_jinja(tokens.chat_format) else tokens.chat_format
    lines += leading_lines(scores)
    lines += next_steps(
        chosen,
        plan.rows,
        count_outliers(scores),
        model=plan.loading.adapter or plan.loading.model,
        chat_format=chat_format,
        recorded_run=plan.replayable_run,
    )
    return Trace(*rates, after.rows(), scores, folder.folder / REPORT, "\n".join(lines))


def _target_objective(chosen: TraceOptions, plan: "Plan") -> ObjectiveOptions:
    """Checked now, since the replies' gradients come last."""
    from gradattr.collection.checkpoints import at_each_checkpoint
    from gradattr.collection.objective import require_objective

    objective = chosen.target_differentiated
    if objective.objective == "drift":
        start = None if plan.loading.adapter else plan.start
        objective = replace(objective, reference=objective.reference or chosen.base or start)
    if objective.objective != "loss":
        reply = rows_from_objects([{"prompt": "?", "completion": PLACEHOLDER}])
        with redirect_stderr(io.StringIO()), plan.row_tokenizer(reply, TokenOptions(chat_format="plain")) as example:
            spec = at_each_checkpoint(read_request(plan.collect_options).spec)[0]
            require_objective(spec, objective, example, "target_")
    return objective


def _collect_targets(
    plan: "Plan",
    folder: TraceFolder,
    after: "JudgedReplies",
    before: "JudgedReplies | None",
    limit: int,
    options: dict[str, Any],
) -> list[Path]:
    """The stores of the flagged replies and, if there are any, of the others. `limit` is the longest reply allowed."""
    from gradattr.workflows.trace.replies import stop_tokens

    stops = stop_tokens(plan.loading)
    contrast = after.targets(limit, stops, flagged=False)
    if not contrast and before is not None:
        contrast = before.targets(limit, stops, flagged=False)
    flagged = after.targets(limit, stops, flagged=True)
    sides = {side: rows for side, rows in zip(SIDES, (flagged, contrast), strict=True) if rows}
    files = [folder.write_targets(side, rows) for side, rows in sides.items()]
    stores = [folder.folder / side for side in sides]
    # The replies have their own labels, and the limits that cut the training rows short must not cut them.
    longest = plan.row_tokenizer.context or 2**30
    tokens = {"target_loss_on": "assistant", "target_max_length": longest, "target_max_response_length": longest}
    _collect({"like": folder.folder / STORE, "target": files, "target_out": stores} | tokens | options, overwrite=True)
    return stores


def _collect(options: dict[str, Any], overwrite: bool) -> None:
    """What fits is kept even with `overwrite`."""
    try:
        collect(**options)
    except OutputExists:
        if not overwrite:
            raise
        collect(**options, overwrite=True)


def _explanations(chosen: TraceOptions, scores: Scores, stores: list[Path], found: dict[str, Any]) -> dict[int, Any]:
    from gradattr.attribution.explain.display import as_words
    from gradattr.models.memory import is_out_of_memory

    if not (rows := [item.row for item in scores.top()[: chosen.explain]]):
        return {}
    note(f"Explaining the first {len(rows)} rows. --explain 0 skips that.")
    try:
        with session(stores[0], **found) as live:
            weights = scores.source.method.weights
            return {why.row: as_words(why) for why in live.explain_rows(rows, stores[1:], weights, chosen.metric)}
    except (GradattrError, RuntimeError, MemoryError) as error:
        if not (isinstance(error, GradattrError) or is_out_of_memory(error)):
            raise
        note(f"The report goes without explanations. {error}")
        return {}
