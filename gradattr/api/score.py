import os
from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.attribution.comparison import compare
from gradattr.attribution.inputs import holds_gradients, open_inputs
from gradattr.attribution.losses import stored_losses, with_one_score
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.attribution.source import ScoreSource
from gradattr.config.declare import parse, validate_options
from gradattr.config.keywords import ScoreKeywords
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import PathKind, as_path, kind_of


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
    chosen = parse(ScoreOptions, options)
    if not chosen.has_targets:
        if not all(_is_same(target, train) for target in targets):
            raise GradattrError(f"{chosen.metric.capitalize()} scores TRAIN by itself, so it takes no other TARGET.")
        targets = ()
    elif not targets:
        raise GradattrError("There is nothing to score against. Give one TARGET or more after the training rows.")
    if chosen.exact:
        from gradattr.attribution.exact.scoring import score_exactly

        return score_exactly(train, targets, chosen, validate_options(ScoreOptions, options))
    source = _of_words(train, targets, chosen) if chosen.metric == "bm25" else _of_stores(train, targets, chosen)
    return compute_scores(source, chosen.top_k, as_path(chosen.out) if chosen.out else None, chosen.overwrite)


def _of_words(train: Any, targets: Sequence[Any], chosen: ScoreOptions) -> ScoreSource:
    from gradattr.attribution.bm25 import match_words  # scipy is slow to import

    for side in filter(holds_gradients, (train, *targets)):
        name = side if isinstance(side, (str, os.PathLike)) else "One of these"
        raise GradattrError(f"{name} is not data, and --metric bm25 matches words. Name the data files.")
    return match_words(train, targets, chosen)


def _of_stores(train: Any, targets: Sequence[Any], chosen: ScoreOptions) -> ScoreSource:
    for item in (train, *targets):
        if isinstance(item, (str, os.PathLike)) and kind_of(item) is PathKind.DATA:
            other = ", or pass --exact and --model" if chosen.has_targets else ""
            raise GradattrError(f"{item} is data, not gradients. Collect it first{other}.")
    inputs = open_inputs(train, targets, chosen.proj_dim, chosen.checkpoint_weights)
    if chosen.metric == "loss":
        return with_one_score(inputs, "loss", *stored_losses(inputs))
    return compare(inputs, chosen)


def _is_same(target: Any, train: Any) -> bool:
    if isinstance(target, (str, os.PathLike)) and isinstance(train, (str, os.PathLike)):
        return os.path.realpath(as_path(target)) == os.path.realpath(as_path(train))
    return target is train
