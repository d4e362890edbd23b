"""The `gradattr report` command."""

import os
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from gradattr.api.score import score
from gradattr.attribution.scores import Scores, open_scores
from gradattr.attribution.token_scores import is_token_file
from gradattr.config.declare import declared_options, flag, parse, validate_options
from gradattr.config.keywords import ReportKeywords
from gradattr.config.score import ReportOptions, ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import PathKind, as_path, kind_of
from gradattr.ui.report import write_report
from gradattr.utils.outputs import check_output
from gradattr.workflows.command_wrapper import command

# The options that report passes on to score.
_SCORE_KEYS = {option.key for option in declared_options(ScoreOptions) if not option.title}
_SCORE_KEYS -= {"out", "overwrite", "target_data"}


@command(ReportOptions)
def report(train: Any, *targets: Any, **options: Unpack[ReportKeywords]) -> Path:
    """Write one HTML file for reading each target's highest and lowest scoring rows, with plots.

    Args:
        train: A store of training rows. Without `targets`, it is what `score` returned or saved.
        targets: One or more stores to score the training rows against.
        out: The .html file to write.

    Returns:
        The path of the report.

    Example:
        gradattr.report("train.npy", "target.npy", by="source", out="report.html")
    """
    parsed = parse(ReportOptions, options)
    out = as_path(parsed.out)
    check_output(out, overwrite=parsed.overwrite)
    keywords = {key: value for key, value in validate_options(ReportOptions, options).items() if key in _SCORE_KEYS}
    if isinstance(train, (str, os.PathLike)):
        kind = kind_of(train)
        # A bare array could hold gradients or scores. It is read as scores if there is nothing to score it with.
        is_bare_scores = kind is PathKind.BARE_ARRAY and not targets and "metric" not in keywords
        if kind is PathKind.SCORES or is_bare_scores or is_token_file(train):
            train = open_scores(train, parsed.top_k)
            keywords.pop("top_k", None)

    if isinstance(train, Scores):
        if targets or keywords:
            extra = "A TARGET" if targets else flag(next(iter(keywords)))
            raise GradattrError(f"{extra} cannot change scores that are already computed. Give it to score.")
        scores = train
    elif parsed.metric == "bm25":
        raise GradattrError("For BM25, save the scores first: gradattr score TRAIN TARGET --metric bm25 --out F.npy")
    else:
        keywords |= {"top_k": parsed.top_k, "target_data": parsed.target_data if parsed.group_by else None}
        scores = score(train, *targets, **keywords)
    write_report(scores, parsed)
    return out
