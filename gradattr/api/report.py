import os
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.api.score import score
from gradattr.attribution.scores import Scores, open_scores
from gradattr.config.declare import declared_options, flag, parse, validate_options
from gradattr.config.keywords import ReportKeywords
from gradattr.config.score import ReportOptions, ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import PathKind, as_path, kind_of
from gradattr.ui.report import write_report
from gradattr.utils.outputs import check_output


@command(ReportOptions)
def report(train: Any, *targets: Any, **options: Unpack[ReportKeywords]) -> Path:
    """Write an HTML report of training rows against targets, or of what `score` returned or saved. Gives its path."""
    chosen = parse(ReportOptions, options)
    out = as_path(chosen.out)
    check_output(out, overwrite=chosen.overwrite)
    shared = {item.key for item in declared_options(ScoreOptions) if not item.title} - {
        "out",
        "overwrite",
        "target_data",
    }
    scoring = {key: value for key, value in validate_options(ReportOptions, options).items() if key in shared}
    if isinstance(train, (str, os.PathLike)) and _holds_scores(kind_of(train), targets, scoring):
        train = open_scores(train, chosen.top_k)
        scoring.pop("top_k", None)
    if not isinstance(train, Scores):
        if chosen.metric == "bm25":
            raise GradattrError(
                "For BM25, save the scores first: gradattr score TRAIN TARGET --metric bm25 --out F.npy"
            )
        place = chosen.target_data if chosen.group_by else None
        train = score(train, *targets, **{"top_k": chosen.top_k, "target_data": place, **scoring})
    elif targets or scoring:
        extra = "A TARGET" if targets else flag(next(iter(scoring)))
        raise GradattrError(f"{extra} cannot change scores that are already computed. Give it to score.")
    write_report(train, chosen)
    return out


def _holds_scores(kind: PathKind, targets: tuple[Any, ...], scoring: dict[str, Any]) -> bool:
    """Bare numbers are taken for scores only where nothing is given to score them with."""
    return kind is PathKind.SCORES or (kind is PathKind.BARE_ARRAY and not targets and "metric" not in scoring)
