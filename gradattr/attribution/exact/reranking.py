"""The ends of a store's rankings computed again, from the model and data that its record names."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from gradattr.attribution.exact.candidates import (
    REACH,
    Contenders,
    Known,
    certain_bars,
    contenders,
    likely_bars,
    listed_bars,
    with_exact,
)
from gradattr.attribution.exact.examples import tokenize_again, training_rows_again
from gradattr.attribution.exact.scorer import ExactScorer, combine, model_differences, work_folder
from gradattr.attribution.exact.targets import means_of, one_for_each
from gradattr.attribution.groups import Groups, aggregate_groups, target_places
from gradattr.attribution.inputs import Inputs
from gradattr.attribution.score_files import require_free
from gradattr.attribution.source import ScoreSource
from gradattr.collection.checkpoints import at_each_checkpoint
from gradattr.collection.loaded_model import identify, optimizer_state_of
from gradattr.collection.spec import GradientSpec, objective_identity, objective_of
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import WorkOptions
from gradattr.config.declare import non_default_options
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.models.ranks import Ranks
from gradattr.store import Header, read_header
from gradattr.utils.console import format_count, note

_FIRST_SHARE = 0.75


def rerank(
    spec: GradientSpec,
    work: WorkOptions,
    inputs: Inputs,
    source: ScoreSource,
    options: ScoreOptions,
    out: Path | None,
    ranks: Ranks,
) -> ScoreSource:
    headers = [checkpoint.train.header for checkpoint in inputs.checkpoints if checkpoint.train.header]
    with ExitStack() as stack:
        with ranks.all_or_none():
            if out and ranks.first:
                require_free(source, out, options.overwrite)
            specs = at_each_checkpoint(spec)
            for own_spec in specs:
                optimizer_state_of(own_spec)
            row_tokenizer, means, groups = ModelTokenizer(specs[0].loading), [], []
            usable = np.split(source.usable_targets, np.cumsum([side.count for side in source.targets[:-1]], dtype=int))
            places = target_places(options.target_data, len(usable))
            stores = inputs.checkpoints[0].targets
            moved = non_default_options(options.recomputing.target_differentiated)
            for side, store, own, place in zip(source.targets, stores, usable, places, strict=True):
                examples = tokenize_again(row_tokenizer, side, place, "--target-data", stack)
                groups.append(
                    aggregate_groups(options.aggregate, side, own, options.group_by, place)
                    if options.aggregate
                    else one_for_each(own)
                )
                header = read_header(store)
                objective = replace(objective_of(header), **moved)
                objective.require_consistent("target_")
                means += means_of(side.name, examples, groups[-1], objective, objective_identity(header))
            data = options.recomputing.data
            specs[0], train = training_rows_again(specs[0], row_tokenizer, source.train, data, "--data", stack)
        paired = _paired(specs, headers, source.train.name, ranks)
        scorer = ExactScorer(
            specs=[(recorded.weight, own_spec) for recorded, own_spec in zip(inputs.checkpoints, paired, strict=True)],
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
        return recompute(scorer, source, groups, options.top_k, options.recomputing.exact_rows)


def recompute(
    scorer: ExactScorer, source: ScoreSource, groups: Sequence[Groups], top_k: int, budget: int | None
) -> ScoreSource:
    """The first round is a guess. The second takes every row that the first one's exact scores leave in doubt.

    With a `budget` of rows, each takes the likeliest, and the first leaves some of it for the second.
    """
    known, ranks, left = None, scorer.ranks, budget
    for share in (_FIRST_SHARE, 1):
        near = ranks.run_on_first(lambda: _contenders(source, known, top_k, budget))  # noqa: B023
        rows, wanted, _ = near.nearest(None if left is None else math.ceil(share * left))
        if not len(rows):
            break
        which = "that could be" if len(rows) == len(near.rows) else f"the likeliest of {len(near.rows):,} that could be"
        note(
            f"Computing the exact scores of {format_count(len(rows), 'more row' if known else 'row')}, out of "
            f"{source.train.count:,}, {which} among the {top_k:,} at either end."
            + (" --exact-rows N sets a limit." if budget is None and known is None else "")
        )
        scores = scorer.score(rows, None if source.method.aggregate else wanted[:, source.usable_targets]).scores
        found = Known(rows, *combine(scores, groups, source.method.weights, source.usable_targets))
        if lost := int((np.isnan(found.scores) & wanted).any(axis=1).sum()):
            note(f"The gradient of {format_count(lost, 'row')} was zero or not finite this time. Those stay projected.")
        known, left = known.joined(found) if known else found, left and left - len(rows)
    if known is None:
        return source
    result = with_exact(source, known)
    if budget is None:
        return result
    return replace(result, doubt=ranks.run_on_first(lambda: _doubt(_contenders(source, known, top_k, budget), top_k)))


def _contenders(source: ScoreSource, known: Known | None, top_k: int, budget: int | None) -> Contenders:
    """A budget may leave too few exact scores to fill the lists, so it goes by the lists as they stand."""
    if budget is not None:
        return contenders(source, listed_bars(with_exact(source, known) if known else source, top_k), known)
    return contenders(source, certain_bars(source, known, top_k) if known else likely_bars(source, top_k), known)


def _doubt(left: Contenders, top_k: int) -> str:
    if not len(left.rows):
        return f"--exact-rows was enough: no other row is within {REACH:g} standard errors of a list."
    listed, outside = int((left.distances <= 0).sum()), left.distances[left.distances > 0]
    parts = [f"{format_count(listed, 'listed row')} kept a projected score"] if listed else []
    if len(outside):
        parts.append(
            f"{format_count(len(outside), 'other row')} lie within {REACH:g} standard errors of the {top_k:,} at an end, of "
            f"which at most about {math.ceil(ndtr(-outside).sum()):,} belong there"
        )
    return f"Still uncertain after --exact-rows: {', and '.join(parts)}."


def _paired(specs: list[GradientSpec], headers: Sequence[Header], name: str, ranks: Ranks) -> list[GradientSpec]:
    """The spec for each recorded checkpoint, found by content before anything is computed."""
    if len(specs) == len(headers) == 1:
        return specs
    found: dict[int, GradientSpec] = {}
    for spec in specs:
        loaded = identify(spec, ranks)
        found |= {at: spec for at, header in enumerate(headers) if not model_differences(*loaded, header, name)}
    for at, header in enumerate(headers):
        if at not in found:
            raise GradattrError(
                f"{name} holds the checkpoint {header.checkpoints[0].name}, but none of those loaded has its weights "
                "and optimizer state. Point --checkpoints, and --model for a base that has moved, at them."
            )
    return [found[at] for at in range(len(headers))]
