"""Writes the repaired data, and the commands that `trace` prints to check the repair or to make another."""

import math
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradattr.attribution.score_tables import check_no_formulas
from gradattr.attribution.scores import Scores
from gradattr.attribution.token_masks import write_masked
from gradattr.attribution.token_scores import TokenScoreFile
from gradattr.config.data import is_jinja
from gradattr.config.declare import as_flags, non_default_options
from gradattr.config.trace import TraceOptions
from gradattr.data import Rows
from gradattr.data.formats.readers import kind_of, suffix_of
from gradattr.errors import GradattrError
from gradattr.store.source_rows import SourceRows
from gradattr.ui.trace_findings import Step
from gradattr.utils.console import format_count
from gradattr.workflows.select.writing import COPIED_KINDS, write_remaining
from gradattr.workflows.trace.phrases import Cause
from gradattr.workflows.trace.plan import Plan
from gradattr.workflows.trace.trace_folder import SCORES, SIDES, TraceFolder, unused_path

_MODEL_OPTIONS = ("tokenizer", "device", "trust_remote_code")


@dataclass(frozen=True)
class Repair:
    masked: Path | None = None  # every row, with the cause's tokens masked. Preference pairs cannot be masked
    clean: Path | None = None  # the data without the cause's rows
    steps: tuple[Step, ...] = ()


def write_repair(
    options: TraceOptions,
    plan: Plan,
    folder: TraceFolder,
    scores: Scores,
    tokens: TokenScoreFile,
    cause: Cause,
    check_seconds: float | None,
) -> Repair:
    """Write both repairs. The first step proposes masking if phrases are the cause, and otherwise dropping rows."""
    if not len(cause.rows):
        return Repair()
    out, train, masked = folder.folder, scores.source.train, None
    if not tokens.has_pairs:
        with folder.write_repair("masked", ".jsonl") as (masked, file):
            write_masked(file, masked, tokens, cause.tokens, options.data)
    dropped = {row for row in train.origins(cause.rows).tolist() if row < train.original_rows}
    suffix = _output_suffix(plan.rows, out)
    with folder.write_repair("clean", suffix) as (clean, file):
        write_remaining(file, clean, SourceRows(train, options.data, "--data"), dropped)

    without_rows = f"{clean} is the data with {format_count(len(dropped), 'row')} dropped."
    kept = "the rows within --limit" if options.rows.limit else "every row"
    fix: dict[str, Any]
    if masked and cause.kind == "phrases":
        proposed, fix = masked, {"scores": masked}
        proposal, alternatives = (
            f"{masked} masks those tokens and keeps {kept}.",
            [Step(f"As an alternative, {without_rows}")],
        )
    else:
        proposed, fix, proposal = clean, {"scores": out / SCORES, "count": len(cause.rows)}, without_rows
        alternatives = [Step(f"As an alternative, {masked} keeps {kept} and masks those tokens.")] if masked else []
    check = _check_step(options, plan, folder, proposed, fix, check_seconds)
    select = {"data": _command_argument(options.data, "DATA"), "count": len(cause.rows), "drop": True}
    select["out"] = unused_path(out, "dropped", suffix)
    other_count = Step(
        "To drop another number of the leading rows, change --count in:",
        f"gradattr select {shlex.quote(str(out / SCORES))} {as_flags(select)}",
    )
    advice = f"For a fair check, give it other {'--prompts' if _can_sample_again(options) else '--target rows'}."
    if plan.replayable_run:
        advice = f"The check replays the run with its own batches, optimizer and schedule. {advice}"
    steps = (Step(f"{proposal} {check.text}", check.command), Step(advice), *alternatives, other_count)
    return Repair(masked, clean, steps)


def _check_step(
    options: TraceOptions, plan: Plan, folder: TraceFolder, proposed: Path, fix: dict[str, Any], seconds: float | None
) -> Step:
    """Return the command that checks the fix. `fix` has the options with which `evaluate removal` applies it."""
    chat_format = plan.tokens.chat_format
    measure = _measurement_options(
        options, folder.write_template(chat_format) if is_jinja(chat_format) else chat_format
    )
    if plan.replayable_run is None:
        compare = {"model": _command_argument(plan.loading.adapter or plan.loading.model, "MODEL")}
        return Step(
            "No record has this run's batches, optimizer and schedule, so evaluate removal cannot replay it. "
            f"To check the fix, train on {proposed} as you did before, and give that model as RETRAINED:",
            f"gradattr evaluate compare {as_flags(compare | {'fixed': 'RETRAINED'} | measure)}",
        )
    replay = {"follow": plan.replayable_run, "data": _command_argument(options.data, "DATA")}
    replay |= non_default_options(plan.rows.options) | fix | measure | {"out": unused_path(folder.folder, "removal")}
    cost = "this trains twice" if seconds is None else f"about {format_count(math.ceil(seconds / 60), 'minute')}"
    return Step(f"To check it ({cost}):", f"gradattr evaluate removal {as_flags(replay)}")


def _measurement_options(options: TraceOptions, chat_format: str) -> dict[str, Any]:
    """Return the options with which `evaluate` measures the traced behaviour."""
    loading = {key: value for key, value in non_default_options(options.loading).items() if key in _MODEL_OPTIONS}
    if "tokenizer" in loading:
        loading["tokenizer"] = _command_argument(loading["tokenizer"], "TOKENIZER")
    if not _can_sample_again(options):
        return {"target": Path(str(options.out), f"{SIDES[0]}.jsonl"), **loading}
    sampling = replace(options.sampling, prompts=_command_argument(options.sampling.prompts, "PROMPTS"))
    measure = non_default_options(sampling) | non_default_options(options.judging) | loading
    measure |= {f"target_{key}": value for key, value in non_default_options(options.target_rows).items()}
    return measure | ({} if chat_format == "auto" else {"chat_format": chat_format})


def _can_sample_again(options: TraceOptions) -> bool:
    """Return whether a command line can name the judge, which it cannot for a file of verdicts or a function."""
    return options.judged is None and options.judging.judge is None


def _command_argument(value: Any, placeholder: str) -> Any:
    """Return a path as it is. For a Python object, return a placeholder that the user has to replace."""
    is_files = isinstance(value, (list, tuple)) and all(
        isinstance(item, (str, os.PathLike)) and os.path.exists(item) for item in value
    )
    return value if isinstance(value, (str, os.PathLike)) or is_files else placeholder


def _output_suffix(rows: Rows, out: Path) -> str:
    """Return the data's file type if `select` can copy its rows, and otherwise .jsonl."""
    path = Path(str(rows.sources[0]["name"]))
    if len(rows.sources) > 1 or kind_of(path) not in COPIED_KINDS:
        return ".parquet" if suffix_of(path) == ".parquet" else ".jsonl"
    if kind_of(path) == "table":
        try:
            check_no_formulas((cell for row in rows.unlimited() for item in row.values.items() for cell in item), out)
        except GradattrError:
            return ".jsonl"
    return suffix_of(path)
