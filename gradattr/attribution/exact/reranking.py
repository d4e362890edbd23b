"""`gradattr score --exact` on stores: recomputes the scores at both ends of each ranking without the projection.

The stores' records say which model and data to use. All other rows keep their projected scores.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from gradattr.attribution.aggregation import (
    Groups,
    group_targets,
    one_group_per_target,
    split_by_set,
    target_data_paths,
)
from gradattr.attribution.exact.candidates import (
    REACH,
    Contenders,
    KnownScores,
    certain_cutoffs,
    find_contenders,
    listed_cutoffs,
    with_exact_scores,
)
from gradattr.attribution.exact.scorer import ExactScorer, model_differences, to_score_columns, work_folder
from gradattr.attribution.exact.target_gradients import TargetMean
from gradattr.attribution.exact.tokenized_rows import retokenize, retokenize_training_rows
from gradattr.attribution.from_stores.open_stores import OpenedStores
from gradattr.attribution.score_source import ScoreSource
from gradattr.attribution.score_tables import check_scores_output
from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.loaded_model import find_optimizer_state, identify
from gradattr.collection.spec import GradientSpec, objective_identity, objective_of
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import WorkOptions
from gradattr.config.declare import non_default_options
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.store.header import Header
from gradattr.store.reader import read_header
from gradattr.utils.console import format_count, note

_FIRST_ROUND_SHARE = 0.75  # of the rows that --exact-rows allows


def rerank(
    spec: GradientSpec,
    work: WorkOptions,
    inputs: OpenedStores,
    source: ScoreSource,
    options: ScoreOptions,
    out: Path | None,
    ranks: Ranks,
) -> ScoreSource:
    """Return `source`, the projected scores of `inputs`, with exact scores for every row that could be listed."""
    headers = [checkpoint.train.header for checkpoint in inputs.checkpoints if checkpoint.train.header]
    with ExitStack() as stack:
        with ranks.share_errors():  # everything that can be checked without loading the model
            if out and ranks.first:
                check_scores_output(source, out, options.overwrite)
            specs = specs_by_checkpoint(spec)
            for checkpoint_spec in specs:
                find_optimizer_state(checkpoint_spec)  # raises if it is missing
            row_tokenizer = ModelTokenizer(specs[0].loading)
            groups, means = _prepare_targets(row_tokenizer, inputs, source, options, stack)
            data = options.recomputing.data
            specs[0], train = retokenize_training_rows(specs[0], row_tokenizer, source.train, data, "--data", stack)
        specs = _match_checkpoints(specs, headers, source.train.name, ranks)
        weights = [checkpoint.weight for checkpoint in inputs.checkpoints]
        scorer = ExactScorer(
            specs=list(zip(weights, specs, strict=True)),
            work=work,
            ranks=ranks,
            train=train,
            means=means,
            unit=options.metric == "cosine",
            target_memory=options.recomputing.target_memory,
            folder=stack.enter_context(work_folder(out)),
            recorded=headers,
            store_name=source.train.name,
        )
        return _recompute_ends(scorer, source, groups, options.top_k, options.recomputing.exact_rows)


def _prepare_targets(
    row_tokenizer: ModelTokenizer, inputs: OpenedStores, source: ScoreSource, options: ScoreOptions, cleanup: ExitStack
) -> tuple[list[Groups], list[TargetMean]]:
    """Tokenize the targets again, and return the groups of each set and the means of all groups."""
    usable = split_by_set(source.usable_targets, [targets.count for targets in source.targets])
    data_paths = target_data_paths(options.target_data, len(usable))
    groups = group_targets(options, source.targets, usable, data_paths) or list(map(one_group_per_target, usable))
    overrides = non_default_options(options.recomputing.target_differentiated)
    means = []
    for index, targets in enumerate(source.targets):
        examples = retokenize(row_tokenizer, targets, data_paths[index], "--target-data", cleanup)
        header = read_header(inputs.checkpoints[0].targets[index])
        objective = replace(objective_of(header), **overrides)
        objective.check_objective_options("target_")
        recorded = objective_identity(header)
        means += [TargetMean(targets.name, examples, rows, objective, recorded) for rows in groups[index].members()]
    return groups, means


def _recompute_ends(
    scorer: ExactScorer, source: ScoreSource, groups: Sequence[Groups], top_k: int, budget: int | None
) -> ScoreSource:
    """Compute exact scores in two rounds, and return `source` with them filled in.

    The first round guesses which rows belong in the lists. The second takes every row that the first one's exact scores
    do not rule out. With a `budget` of rows, each round takes only the likeliest ones.
    """
    known: KnownScores | None = None
    rows_left = budget
    for share in (_FIRST_ROUND_SHARE, 1):
        contenders = scorer.ranks.run_on_first(partial(_next_contenders, source, known, top_k, budget))
        rows, wanted, _ = contenders.nearest(None if rows_left is None else math.ceil(share * rows_left))
        if not len(rows):
            break
        note(
            f"Computing the exact scores of {format_count(len(rows), 'more row' if known else 'row')}, out of "
            f"{source.train.count:,}, that could be among the {top_k:,} at either end. --exact-rows N sets a limit."
        )
        by_mean = scorer.score(rows, None if source.method.aggregate else wanted[:, source.usable_targets]).scores
        scores, by_set, _ = to_score_columns(by_mean, groups, source.method.weights, source.usable_targets)
        if failed := int((np.isnan(scores) & wanted).any(axis=1).sum()):
            note(f"Kept the projected score of {format_count(failed, 'row')} whose gradient is now zero or not finite.")
        new = KnownScores(rows, scores, by_set)
        known = known.merge(new) if known else new
        if rows_left is not None:
            rows_left -= len(rows)

    if known is None:
        return source
    result = with_exact_scores(source, known)
    if budget is None:
        return result
    remaining = scorer.ranks.run_on_first(partial(_next_contenders, source, known, top_k, budget))
    return replace(result, uncertainty_note=_describe_uncertainty(remaining, top_k))


def _next_contenders(source: ScoreSource, known: KnownScores | None, top_k: int, budget: int | None) -> Contenders:
    """Return the rows that could still belong in a list and have no exact score yet."""
    if budget is not None:
        # There may be too few exact scores to fill the lists, so use the lists as they stand.
        cutoffs = listed_cutoffs(with_exact_scores(source, known) if known else source, top_k)
    elif known:
        cutoffs = certain_cutoffs(source, known, top_k)
    else:
        cutoffs = listed_cutoffs(source, top_k, subtract_error=True)
    return find_contenders(source, cutoffs, known)


def _describe_uncertainty(remaining: Contenders, top_k: int) -> str:
    """Return a sentence about the contenders that --exact-rows left without an exact score."""
    if not len(remaining.rows):
        return f"--exact-rows was enough: no other row is within {REACH:g} standard errors of a list."
    parts = []
    if listed := int((remaining.distances <= 0).sum()):
        parts.append(f"{format_count(listed, 'listed row')} kept a projected score")
    unlisted = remaining.distances[remaining.distances > 0]
    if len(unlisted):
        parts.append(
            f"{format_count(len(unlisted), 'other row')} lie within {REACH:g} standard errors of the {top_k:,} at an "
            f"end, of which at most about {math.ceil(ndtr(-unlisted).sum()):,} belong there"
        )
    return f"Still uncertain after --exact-rows: {', and '.join(parts)}."


def _match_checkpoints(
    specs: list[GradientSpec], headers: Sequence[Header], name: str, ranks: Ranks
) -> list[GradientSpec]:
    """For each checkpoint of the store `name`, return the spec that loads the same weights and optimizer state."""
    if len(specs) == len(headers) == 1:
        return specs  # the scorer checks it when it loads the model
    matches = {}
    for spec in specs:
        checkpoint, shapes = identify(spec, ranks)
        for index, header in enumerate(headers):
            if not model_differences(checkpoint, shapes, header, name):
                matches[index] = spec
    for index, header in enumerate(headers):
        if index not in matches:
            raise GradattrError(
                f"{name} holds the checkpoint {header.checkpoints[0].name}, but no loaded checkpoint has its weights "
                "and optimizer state. Give their location with --checkpoints, and --model if the base model has moved."
            )
    return [matches[index] for index in range(len(headers))]
