"""gradattr trace"""

import io
import os
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradattr.collection.request import read_request
from gradattr.console import note
from gradattr.data import Rows, open_rows, own_rows
from gradattr.data.readers import KINDS
from gradattr.data.schema import PAIR
from gradattr.errors import GradattrError, OutputExists
from gradattr.explore.report import write_report
from gradattr.options.collect import ObjectiveOptions
from gradattr.options.data import RowOptions, TokenOptions
from gradattr.options.declare import as_flags, changed, checked, declared, flatten, parse, pick
from gradattr.options.model import ModelOptions
from gradattr.options.score import TABLE_SUFFIXES, ReportOptions
from gradattr.options.trace import TraceOptions
from gradattr.sampling.prompts import PLACEHOLDER, read_prompts
from gradattr.scoring.dropping import COPIED_KINDS
from gradattr.scoring.scores import Scores
from gradattr.tracing import settings
from gradattr.tracing.folder import REPORT, SCORES, SIDES, STORE, TraceFolder
from gradattr.verbs.collect import collect
from gradattr.verbs.inputs import command
from gradattr.verbs.score import score
from gradattr.verbs.session import session

if TYPE_CHECKING:
    from gradattr.collection.tokeniser import Tokeniser
    from gradattr.tracing.result import Trace


@command(TraceOptions)
def trace(model: Any = None, data: Any = None, **options: Any) -> "Trace":
    """Find the training rows behind a behaviour. Print the result, or read its `rate`, `replies` and `scores`."""
    given = checked(TraceOptions, {"model": model, "data": data, **options})
    chosen = parse(TraceOptions, given)
    place = chosen.loading.adapter or chosen.loading.model or chosen.collecting.follow
    recorded = settings.recorded_rows(Path(place)) if isinstance(place, str) else {}
    if columns := {key: value for key, value in recorded.items() if key not in given}:
        note(f"Using {as_flags(columns)}, as {place} was trained.")
        chosen = parse(TraceOptions, given := given | columns)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise GradattrError("trace runs in one process. Under torchrun, collect the rows first, into OUT/store.")
    if "," in str(chosen.out):
        raise GradattrError("--out cannot have a comma in it, which joins the names of stores.")
    folder, rows = TraceFolder(Path(str(chosen.out))), open_rows(chosen.data, chosen.rows)
    if not chosen.overwrite:
        folder.require_unedited()
    answers = {column: "--answer-column"} if (column := chosen.judging.answer_column) else {}
    prompts = [] if chosen.judged is not None else read_prompts(chosen.sampling.prompts, chosen.target_rows, answers)

    # Only now is torch imported, which takes seconds.
    from gradattr.collection.tokeniser import Tokeniser
    from gradattr.sampling.judges import open_judge
    from gradattr.sampling.replies import Sampler
    from gradattr.tracing.replies import read_judged, sample_and_judge
    from gradattr.tracing.result import Trace, leading_lines, rate_lines

    loading, collecting = _collecting(chosen, given, rows, folder.folder / STORE)
    tokeniser = Tokeniser(loading)
    tokens, context = pick(TokenOptions, collecting), tokeniser.context
    objective = _target_objective(chosen, collecting, tokeniser)
    with folder.claimed():
        if chosen.judged is not None:
            after, before = read_judged(chosen.judged), None
            if chosen.sampling.prompts is not None:
                note("--judged has its replies already, so nothing is sampled for --prompts.")
            folder.begin()
        else:
            judge = open_judge(chosen.judging, loading)
            sampler = Sampler(prompts, tokeniser, tokens, chosen.sampling)
            folder.begin()
            after, before = sample_and_judge(loading, chosen.base, sampler, judge, folder, chosen.seed)
        # Earlier results stay until it is known that their store is not refused.
        if has_results := after.flagged.any() and (folder.folder / SCORES).exists():
            _collect(collecting, chosen.overwrite)
        folder.write_replies(after.rows())
        lines = rate_lines(after, before)
        rates = float(after.flagged.mean()), before and float(before.flagged.mean())
        if not after.flagged.any():
            return Trace(*rates, after.rows(), None, None, "\n".join(lines))
        note("\n".join(lines))

        if not has_results:
            _collect(collecting, chosen.overwrite)
        limit = chosen.sampling.max_new_tokens
        if chosen.judged is not None and "max_new_tokens" not in given:
            limit = min(limit, max(after.lengths(tokeniser.tokenizer)))
        cutting = tokeniser.tokenizer, limit
        contrast = after.targets(*cutting, flagged=False) or (before.targets(*cutting, flagged=False) if before else [])
        flagged = after.targets(*cutting, flagged=True)
        sides = {side: own for side, own in zip(SIDES, (flagged, contrast), strict=True) if own}
        files = [folder.write_targets(side, own) for side, own in sides.items()]
        stores, weights = [folder.folder / side for side in sides], (1.0, -1.0)[: len(sides)]
        where = {key: value for key, value in given.items() if key in flatten(ModelOptions())}
        targets = {"like": collecting["out"], "target": files, "target_out": stores, "target_loss_on": "last", **where}
        # Whatever cut the training rows short must not cut these.
        targets |= dict.fromkeys(["target_max_length", "target_max_response_length"], context or 2**30)
        _collect(targets | flatten(objective, "target_"), overwrite=True)
        scoring = {"metric": chosen.metric, "aggregate": "mean", "weights": weights, "top_k": chosen.top_k}
        scores = score(collecting["out"], *stores, **scoring, out=folder.folder / SCORES)

        found = {"data": chosen.data, **where}
        explanations = _explanations(chosen, scores, [collecting["out"], *stores], found)
        report = ReportOptions(out=str(folder.folder / REPORT), top_k=chosen.top_k, data=chosen.data)
        write_report(scores, report, lines, explanations)
    lines += [*leading_lines(scores), *_next_steps(chosen, given, loading, collecting, scores, rows)]
    return Trace(*rates, after.rows(), scores, folder.folder / REPORT, "\n".join(lines))


def _collecting(
    chosen: TraceOptions, given: dict[str, Any], rows: Rows, out: Path
) -> tuple[ModelOptions, dict[str, Any]]:
    """The model with its names settled, and the options that collect its training rows as it was trained on them."""
    from gradattr.collection.checkpoints import at_each_checkpoint

    passed_on = {
        item.key for kind in (ModelOptions, ObjectiveOptions, RowOptions, TokenOptions) for item in declared(kind)
    }
    values = {key: given[key] for key in passed_on & given.keys()} | flatten(chosen.collecting)
    values |= {"data": chosen.data, "out": out}
    with redirect_stderr(io.StringIO()):  # collect will say the same
        loading = at_each_checkpoint(read_request(values).spec)[0].loading
    if isinstance(loading.model, str):
        checkpoint = settings.in_its_run(Path(loading.adapter or loading.model))
        recorded = settings.recorded_tokens(checkpoint, rows)
        objective = {} if "objective" in given else settings.recorded_objective(checkpoint, rows)
        if "objective" not in objective:
            recorded |= objective
        elif loading.adapter or chosen.base:
            recorded |= objective | {"reference": chosen.base}
        else:
            note("DPO's loss needs the model from before it, as --base. Without that, a pair's plain loss is used.")
        if taken := {key: value for key, value in recorded.items() if key not in given and value is not None}:
            note(f"Using {as_flags(taken)}, as {checkpoint} was trained.")
            values |= taken
    return loading, values


def _target_objective(chosen: TraceOptions, collecting: dict[str, Any], tokeniser: "Tokeniser") -> ObjectiveOptions:
    """Checked now, since the replies' gradients come last."""
    from gradattr.collection.checkpoints import at_each_checkpoint
    from gradattr.collection.objective import require_objective

    objective = chosen.target_differentiated
    if objective.objective == "drift":
        objective = replace(objective, reference=objective.reference or chosen.base)
    if objective.objective != "loss":
        reply = own_rows([{"prompt": "?", "completion": PLACEHOLDER}])
        with redirect_stderr(io.StringIO()), tokeniser(reply, TokenOptions(chat_format="plain")) as example:
            require_objective(at_each_checkpoint(read_request(collecting).spec)[0], objective, example, "target_")
    return objective


def _collect(options: dict[str, Any], overwrite: bool) -> None:
    """What fits is kept even with `overwrite`."""
    try:
        collect(**options)
    except OutputExists:
        if not overwrite:
            raise
        collect(**options, overwrite=True)


def _explanations(chosen: TraceOptions, scores: Scores, stores: list[Path], found: dict[str, Any]) -> dict[int, Any]:
    from gradattr.explaining.display import as_words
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


def _next_steps(
    chosen: TraceOptions,
    given: dict[str, Any],
    loading: ModelOptions,
    collecting: dict[str, Any],
    scores: Scores,
    rows: Rows,
) -> list[str]:
    from gradattr.tracing.result import next_lines, standing_out

    def typed(value: Any, placeholder: str) -> Any:
        is_text = isinstance(value, (str, os.PathLike))
        is_files = isinstance(value, (list, tuple)) and all(
            isinstance(own, (str, os.PathLike)) and os.path.exists(own) for own in value
        )
        return value if is_text or is_files else placeholder

    out, checkpoint = Path(str(chosen.out)), settings.in_its_run(Path(typed(loading.adapter or loading.model, "MODEL")))
    base = loading.model if loading.adapter else chosen.base or settings.recorded_base(checkpoint)
    removal = {"model": typed(base, "BASE")} | settings.retraining_options(checkpoint)
    if start := settings.recorded_start(checkpoint):
        removal["adapter"] = start
    removal |= {key: typed(given[key], "TOKENIZER") for key in given.keys() & {"tokenizer"}}
    removal |= {key: given[key] for key in ("revision", "trust_remote_code") if key in given}
    if collecting.get("objective") == "dpo":
        removal |= {key: collecting[key] for key in ("objective", "beta") if key in collecting}
    removal |= changed(pick(TokenOptions, collecting)) | changed(pick(RowOptions, collecting))
    if chosen.judged is not None or chosen.judging.judge is not None:
        removal["target"] = out / f"{SIDES[0]}.jsonl"
    else:
        sampling = replace(chosen.sampling, prompts=typed(chosen.sampling.prompts, "PROMPTS"))
        removal |= changed(sampling) | changed(chosen.judging)
        removal |= {f"target_{key}": value for key, value in changed(chosen.target_rows).items()}
    suffix = Path(str(rows.sources[0]["name"])).suffix.lower()
    is_copied = len(rows.sources) == 1 and KINDS.get(suffix) in COPIED_KINDS
    suffix = suffix if is_copied or suffix in TABLE_SUFFIXES else ".jsonl"
    can_retrain = loading.adapter is not None or rows.shapes[0].kind != PAIR
    data, missing = {"data": typed(chosen.data, "DATA")}, settings.not_repeated(checkpoint)
    return next_lines(out / SCORES, standing_out(scores), data, removal if can_retrain else None, missing, suffix)
