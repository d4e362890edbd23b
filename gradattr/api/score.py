"""The `gradattr score` command."""

from typing import Any

from typing_extensions import Unpack

from gradattr.attribution.scores import Scores
from gradattr.config.declare import validate_options
from gradattr.config.keywords import ScoreKeywords
from gradattr.config.score import ScoreOptions
from gradattr.workflows.command_wrapper import command
from gradattr.workflows.scoring import score_by_metric


@command(ScoreOptions)
def score(train: Any, *targets: Any, **options: Unpack[ScoreKeywords]) -> Scores:
    """Score every training row against every target. A higher score means that the row helps the target more.

    Args:
        train: A store, its path, or an array of shape [rows, dimensions].
        targets: One or more of the same. With `exact=True` or `metric="bm25"`, these and `train` may be data instead.
        aggregate: Give each training row one score, such as its "mean" over the targets.

    Returns:
        Scores. Print them to read the rankings, or use `np.asarray` for every score.

    Example:
        best = gradattr.score("train.npy", "target.npy").top(0)[0]
    """
    return score_by_metric(train, targets, validate_options(ScoreOptions, options))
