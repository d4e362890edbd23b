"""Writes the commands that `trace` prints at the end: one to drop the top rows, and one to check that this helps."""

import os
import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from gradattr.attribution.score_tables import check_no_formulas
from gradattr.config.declare import as_flags, non_default_options
from gradattr.config.trace import TraceOptions
from gradattr.data import Rows
from gradattr.data.formats.readers import kind_of, suffix_of
from gradattr.errors import GradattrError
from gradattr.workflows.select.writing import COPIED_KINDS
from gradattr.workflows.trace.trace_folder import SCORES, SIDES

_MODEL_OPTIONS = ("tokenizer", "device", "trust_remote_code")


def next_steps(
    options: TraceOptions, rows: Rows, drop_count: int, *, model: Any, chat_format: str, recorded_run: Path | None
) -> list[str]:
    """Return the lines to print. `recorded_run` is the training run, if it can be replayed."""
    if not drop_count:
        return ["", "No row scores above 0, so none of these seems to have taught it. Look at earlier training."]
    out, data = Path(str(options.out)), _command_argument(options.data, "DATA")
    clean = _unused_path(out, "clean", _output_suffix(rows, out))
    select = as_flags({"data": data, "count": drop_count, "drop": True, "out": clean})
    top_rows = "The first row stands" if drop_count == 1 else f"The first {drop_count:,} rows stand"
    lines = [
        "",
        f"{top_rows} out most. The report lists the rows after them. To write the data without them:",
        f"  gradattr select {shlex.quote(str(out / SCORES))} {select}",
    ]
    measure = _measurement_options(options, chat_format)
    if recorded_run is not None:
        replay = {"follow": recorded_run, "data": data, **non_default_options(rows.options), "scores": out / SCORES}
        replay |= {"count": drop_count, **measure, "out": _unused_path(out, "removal")}
        lines += [
            "To check that, replay the recorded run without them, with its own batches, optimizer and schedule:",
            f"  gradattr evaluate removal {as_flags(replay)}",
        ]
    else:
        compare = {"model": _command_argument(model, "MODEL"), "fixed": "RETRAINED", **measure}
        lines += [
            "This model has no record of its batches, optimizer and schedule, which evaluate removal needs to replay "
            f"its training. To check the fix, retrain on {clean} as you did before, and name that as RETRAINED:",
            f"  gradattr evaluate compare {as_flags(compare)}",
        ]
    return [*lines, f"For a fair check, give it other {'--prompts' if 'prompts' in measure else '--target rows'}."]


def _measurement_options(options: TraceOptions, chat_format: str) -> dict[str, Any]:
    """Return the options with which `evaluate` measures the traced behaviour."""
    loading = {key: value for key, value in non_default_options(options.loading).items() if key in _MODEL_OPTIONS}
    if "tokenizer" in loading:
        loading["tokenizer"] = _command_argument(loading["tokenizer"], "TOKENIZER")
    if options.judged is not None or options.judging.judge is not None:
        return {"target": Path(str(options.out), f"{SIDES[0]}.jsonl"), **loading}
    sampling = replace(options.sampling, prompts=_command_argument(options.sampling.prompts, "PROMPTS"))
    measure = non_default_options(sampling) | non_default_options(options.judging) | loading
    measure |= {f"target_{key}": value for key, value in non_default_options(options.target_rows).items()}
    return measure | ({} if chat_format == "auto" else {"chat_format": chat_format})


def _command_argument(value: Any, placeholder: str) -> Any:
    """Return a path as it is. For a Python object, return a placeholder that the user has to replace."""
    is_files = isinstance(value, (list, tuple)) and all(
        isinstance(item, (str, os.PathLike)) and os.path.exists(item) for item in value
    )
    return value if isinstance(value, (str, os.PathLike)) or is_files else placeholder


def _unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    """Return a path that does not exist yet, since the commands of an earlier trace may have used the first."""
    paths = (folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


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
