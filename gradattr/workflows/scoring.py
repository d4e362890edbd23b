"""Chooses how `gradattr score` computes its scores: from stores, with the model, along a run, or by words."""

import os
from collections.abc import Sequence
from typing import Any

from gradattr.attribution.aggregation import target_set_weights
from gradattr.attribution.from_stores.losses import source_from_row_scores, stored_losses
from gradattr.attribution.from_stores.open_stores import holds_gradients, open_stores
from gradattr.attribution.from_stores.parallel import Workers, join_workers
from gradattr.attribution.from_stores.scoring import score_stores
from gradattr.attribution.score_source import ScoreSource
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.config.declare import parse
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import PathKind, as_path, kind_of


def score_by_metric(train: Any, targets: Sequence[Any], keywords: dict[str, Any]) -> Scores:
    """Score `train` against `targets`. `keywords` holds only the options that the user set."""
    options = parse(ScoreOptions, keywords)
    if targets and not options.has_targets:
        raise GradattrError(f"--metric {options.metric} scores TRAIN by itself, so it takes no TARGET. Remove it.")
    if options.has_targets and not targets:
        raise GradattrError("There is nothing to score against. Give one TARGET or more after the training rows.")
    if options.aggregate:
        target_set_weights(options.weights, len(targets))  # refuse wrong weights before any work

    if options.unroll:
        from gradattr.attribution.unroll.scoring import score_by_unrolling  # imports torch, which is slow

        return score_by_unrolling(train, targets, keywords)
    if options.exact:
        from gradattr.attribution.exact.scoring import score_exactly  # imports torch, which is slow

        return score_exactly(train, targets, options, keywords)
    with join_workers(options.recomputing.parallel is not None) as workers:
        if options.metric == "bm25":
            source = _match_words(train, targets, options)
        else:
            source = _compare_stores(train, targets, options, workers)
        out = as_path(options.out) if options.out and workers.first else None
        return compute_scores(source, options.top_k, out, options.overwrite)


def _match_words(train: Any, targets: Sequence[Any], options: ScoreOptions) -> ScoreSource:
    from gradattr.attribution.bm25 import score_with_bm25  # imports scipy, which is slow

    for item in (train, *targets):
        if holds_gradients(item):
            name = item if isinstance(item, (str, os.PathLike)) else "One of these"
            raise GradattrError(f"{name} is not data, and --metric bm25 matches words. Name the data files.")
    return score_with_bm25(train, targets, options)


def _compare_stores(train: Any, targets: Sequence[Any], options: ScoreOptions, workers: Workers) -> ScoreSource:
    for item in (train, *targets):
        if isinstance(item, (str, os.PathLike)) and kind_of(item) is PathKind.DATA:
            alternative = ", or pass --exact and --model" if options.has_targets else ""
            raise GradattrError(f"{item} is data, not gradients. Collect it first{alternative}.")
    inputs = open_stores(train, targets, options.proj_dim, options.checkpoint_weights)
    if options.metric == "loss":
        return source_from_row_scores(inputs, "loss", *stored_losses(inputs))
    return score_stores(inputs, options, workers)
