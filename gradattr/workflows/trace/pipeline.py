"""The steps of `gradattr trace`, in order.

1. Sample the model's replies to the prompts and judge them, or read replies that are already judged.
2. Collect the gradients of the training rows.
3. Collect the gradients of the flagged replies and of the unflagged ones.
4. Score each row by its similarity to the flagged replies minus its similarity to the unflagged ones.
5. Explain the top rows, and write the report.

Modules that import torch are imported inside functions, so that a mistake in the options is reported at once.
"""

import io
import os
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradattr.attribution.scores import Scores
from gradattr.collection.request import read_request
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import TokenOptions, is_jinja
from gradattr.config.declare import flatten, keys, parse, parse_subset
from gradattr.config.model import ModelOptions
from gradattr.config.score import ReportOptions
from gradattr.config.trace import TraceOptions
from gradattr.data import reopen_rows, rows_from_objects
from gradattr.errors import GradattrError, OutputExists
from gradattr.evaluation.sampling.prompts import PLACEHOLDER, Prompt, read_prompts
from gradattr.ui.report import write_report
from gradattr.utils.console import note
from gradattr.workflows.sessions import open_session
from gradattr.workflows.trace.next_steps import next_steps
from gradattr.workflows.trace.trace_folder import REPORT, SCORES, SIDES, STORE, TraceFolder

if TYPE_CHECKING:
    from gradattr.workflows.trace.plan import Plan
    from gradattr.workflows.trace.replies import JudgedReplies
    from gradattr.workflows.trace.result import Trace


def run_trace(keywords: dict[str, Any], *, collect: Callable[..., Any], score: Callable[..., Scores]) -> "Trace":
    """Run a trace with the options that the user set.

    `collect` and `score` are the public commands. They are passed in, because this package does not import the API.
    """
    options = parse(TraceOptions, keywords)
    folder = _open_folder(options)
    first_row = next((row.values for row in reopen_rows(options.data, options.rows, {}) if not row.fault), {})
    prompts = _read_prompts(options)

    from gradattr.workflows.trace.plan import make_plan
    from gradattr.workflows.trace.result import Trace, count_outliers, rate_lines, top_row_lines

    plan = make_plan(options, keywords, first_row, folder.folder / STORE)
    tokens = parse_subset(TokenOptions, plan.collect_options)
    model_keywords = {key: keywords[key] for key in keys(ModelOptions) if key in keywords}
    target_keywords = model_keywords | flatten(_target_objective(options, plan), "target_")
    with folder.claimed():
        replies, base_replies = _judged_replies(options, plan, tokens, prompts, folder)
        # collect may refuse the existing store. If there are earlier results, find that out before replacing them.
        collects_first = replies.flagged.any() and (folder.folder / SCORES).exists()
        if collects_first:
            _collect_or_resume(collect, plan.collect_options, options.overwrite)
        folder.write_replies(replies.rows())
        lines = rate_lines(replies, base_replies)
        rate = float(replies.flagged.mean())
        base_rate = None if base_replies is None else float(base_replies.flagged.mean())
        if not replies.flagged.any():
            return Trace(rate, base_rate, replies.rows(), None, None, "\n".join(lines))
        note("\n".join(lines))
        if not collects_first:
            _collect_or_resume(collect, plan.collect_options, options.overwrite)

        max_reply_tokens = options.sampling.max_new_tokens
        if options.judged is not None and "max_new_tokens" not in keywords:
            max_reply_tokens = min(max_reply_tokens, max(len(reply.ids) for reply in replies.replies))
        target_keywords |= _write_targets(plan, folder, replies, base_replies, max_reply_tokens)
        _collect_or_resume(collect, target_keywords, overwrite=True)

        store, targets = folder.folder / STORE, target_keywords["target_out"]
        scores = score(
            store,
            *targets,
            metric=options.metric,
            aggregate="mean",
            weights=(1.0, -1.0)[: len(targets)],
            top_k=options.top_k,
            out=folder.folder / SCORES,
        )
        explanations = _explain_top_rows(options, scores, store, targets, model_keywords)
        report_options = ReportOptions(out=str(folder.folder / REPORT), top_k=options.top_k, data=options.data)
        write_report(scores, report_options, lines, explanations)
        chat_format = folder.write_template(tokens.chat_format) if is_jinja(tokens.chat_format) else tokens.chat_format
    lines += top_row_lines(scores)
    lines += next_steps(
        options,
        plan.rows,
        count_outliers(scores),
        model=plan.loading.adapter or plan.loading.model,
        chat_format=chat_format,
        recorded_run=plan.replayable_run,
    )
    return Trace(rate, base_rate, replies.rows(), scores, folder.folder / REPORT, "\n".join(lines))


def _open_folder(options: TraceOptions) -> TraceFolder:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise GradattrError("trace runs in one process. Under torchrun, collect the rows first, into OUT/store.")
    if "," in str(options.out):
        raise GradattrError("--out cannot contain a comma, because commas separate the names of stores.")
    folder = TraceFolder(Path(str(options.out)))
    if not options.overwrite:
        folder.check_unedited()
    return folder


def _read_prompts(options: TraceOptions) -> list[Prompt]:
    if options.judged is not None:
        return []
    column = options.judging.answer_column
    return read_prompts(options.sampling.prompts, options.target_rows, {column: "--answer-column"} if column else {})


def _target_objective(options: TraceOptions, plan: "Plan") -> ObjectiveOptions:
    """Return the objective of the replies. It is checked now, because their gradients are collected last."""
    from gradattr.collection.checkpoints import specs_by_checkpoint
    from gradattr.collection.objective import check_objective

    objective = options.target_differentiated
    if objective.objective == "drift":
        initial_model = None if plan.loading.adapter else plan.start
        objective = replace(objective, reference=objective.reference or options.base or initial_model)
    if objective.objective != "loss":
        reply = rows_from_objects([{"prompt": "?", "completion": PLACEHOLDER}])
        with redirect_stderr(io.StringIO()), plan.row_tokenizer(reply, TokenOptions(chat_format="plain")) as example:
            spec = specs_by_checkpoint(read_request(plan.collect_options).spec)[0]
            check_objective(spec, objective, example, "target_")
    return objective


def _judged_replies(
    options: TraceOptions, plan: "Plan", tokens: TokenOptions, prompts: list[Prompt], folder: TraceFolder
) -> tuple["JudgedReplies", "JudgedReplies | None"]:
    """Return the replies of the fine-tuned model, and those of the model before fine-tuning if it is known."""
    from gradattr.evaluation.sampling.judges import open_judge
    from gradattr.evaluation.sampling.replies import Sampler
    from gradattr.workflows.trace.replies import model_before, read_judged, sample_and_judge

    if options.judged is not None:
        replies = read_judged(options.judged, plan.row_tokenizer, tokens.chat_format)
        folder.begin()
        return replies, None
    judge = open_judge(options.judging, plan.loading)
    sampler = Sampler(prompts, plan.row_tokenizer, tokens, options.sampling)
    base_model = model_before(plan.loading, options.base, plan.start)
    folder.begin()
    return sample_and_judge(plan.loading, base_model, sampler, judge, folder, options.seed)


def _write_targets(
    plan: "Plan",
    folder: TraceFolder,
    replies: "JudgedReplies",
    base_replies: "JudgedReplies | None",
    max_reply_tokens: int,
) -> dict[str, Any]:
    """Write the flagged and the unflagged replies to files, and return the options that collect their gradients."""
    from gradattr.workflows.trace.replies import stop_tokens

    stops = stop_tokens(plan.loading)
    flagged = replies.targets(max_reply_tokens, stops, flagged=True)
    unflagged = replies.targets(max_reply_tokens, stops, flagged=False)
    if not unflagged and base_replies is not None:
        unflagged = base_replies.targets(max_reply_tokens, stops, flagged=False)
    target_sets = {name: rows for name, rows in zip(SIDES, (flagged, unflagged), strict=True) if rows}
    # The replies have their own labels, and the limits that truncated the training rows must not truncate them.
    context_length = plan.row_tokenizer.context or 2**30
    return {
        "like": folder.folder / STORE,
        "target": [folder.write_targets(name, rows) for name, rows in target_sets.items()],
        "target_out": [folder.folder / name for name in target_sets],
        "target_loss_on": "assistant",
        "target_max_length": context_length,
        "target_max_response_length": context_length,
    }


def _collect_or_resume(collect: Callable[..., Any], keywords: dict[str, Any], overwrite: bool) -> None:
    """Collect a store. Even with `overwrite`, an existing store is replaced only if it cannot be reused."""
    try:
        collect(**keywords)
    except OutputExists:
        if not overwrite:
            raise
        collect(**keywords, overwrite=True)


def _explain_top_rows(
    options: TraceOptions, scores: Scores, store: Path, targets: list[Path], model_keywords: dict[str, Any]
) -> dict[int, Any]:
    """Return the report's explanations by row number. A failure here costs only the explanations, not the trace."""
    from gradattr.attribution.explain.report_highlights import report_highlights
    from gradattr.models.memory import is_out_of_memory

    rows = [item.row for item in scores.top()[: options.explain]]
    if not rows:
        return {}
    note(f"Explaining the first {len(rows)} rows. --explain 0 skips that.")
    try:
        with open_session(store, {"data": options.data, **model_keywords}) as session:
            explanations = session.explain_rows(rows, targets, scores.source.method.weights, options.metric)
            return {explanation.row: report_highlights(explanation) for explanation in explanations}
    except (GradattrError, RuntimeError, MemoryError) as error:
        if not (isinstance(error, GradattrError) or is_out_of_memory(error)):
            raise
        note(f"The report has no explanations. {error}")
        return {}
