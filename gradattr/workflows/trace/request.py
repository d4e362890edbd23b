"""Checks the options and inputs of `trace`. This does not import torch, so that a mistake is reported at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradattr.config.declare import parse
from gradattr.config.trace import TraceOptions
from gradattr.data import normalize_name, reopen_rows
from gradattr.errors import GradattrError, did_you_mean
from gradattr.evaluation.sampling.prompts import Prompt, read_prompts
from gradattr.workflows.trace.trace_folder import TraceFolder


@dataclass(frozen=True)
class TraceRequest:
    options: TraceOptions
    keywords: dict[str, Any]  # only the options that the user set
    folder: TraceFolder
    first_row: dict[str, Any]  # of the training data
    prompts: list[Prompt]  # empty with --judged


def read_trace_request(keywords: dict[str, Any]) -> TraceRequest:
    options = parse(TraceOptions, keywords)
    if "," in str(options.out):
        raise GradattrError("--out cannot contain a comma, because commas separate the names of stores.")
    folder = TraceFolder(Path(str(options.out)))
    if not options.overwrite:
        folder.check_unedited()

    rows = reopen_rows(options.data, options.rows, {})
    first_row = next((row.values for row in rows if not row.fault), {})
    if options.by and not any(normalize_name(options.by) in map(normalize_name, row.values) for row in rows):
        raise GradattrError(f"--by names {options.by!r:.80}, which no row has.{did_you_mean(options.by, first_row)}")

    prompts = []
    if options.judged is None:
        columns = {options.judging.answer_column: "--answer-column"} if options.judging.answer_column else {}
        prompts = read_prompts(options.sampling.prompts, options.target_rows, columns)
    return TraceRequest(options, keywords, folder, first_row, prompts)
