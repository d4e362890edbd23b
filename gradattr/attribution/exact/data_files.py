"""Every row of a data file scored exactly, with no store of gradients."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.exact.examples import row_set_of_examples
from gradattr.attribution.exact.scorer import ExactScorer, combine, work_folder
from gradattr.attribution.exact.targets import means_of, one_for_each
from gradattr.attribution.groups import aggregate_groups, best_groups, group_names, set_weights
from gradattr.attribution.inputs import normalize_checkpoint_weights
from gradattr.attribution.score_files import require_free
from gradattr.attribution.source import Method, ScoreBlock, ScoreSource
from gradattr.collection.checkpoints import at_each_checkpoint, trained_token_options, with_token_defaults
from gradattr.collection.follow.row_weights import with_followed_rows
from gradattr.collection.loaded_model import optimizer_state_of
from gradattr.collection.objective import require_objective
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import WorkOptions
from gradattr.config.score import ScoreOptions
from gradattr.data import Rows
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.models.ranks import Ranks
from gradattr.store import spans
from gradattr.utils.console import note


def score_files(
    spec: GradientSpec,
    work: WorkOptions,
    sets: Sequence[Rows],
    places: Sequence[Any],
    options: ScoreOptions,
    out: Path | None,
    ranks: Ranks,
) -> ScoreSource:
    """`sets` are TRAIN and then each TARGET, and `places` what the user gave for the latter."""
    with ExitStack() as stack:
        with ranks.all_or_none():
            specs = at_each_checkpoint(spec)
            rates = [own.learning_rate for own in specs]
            shares = normalize_checkpoint_weights("the model", rates, options.checkpoint_weights)
            weighted = [(share, own) for share, own in zip(shares, specs, strict=True) if share]
            for _, own_spec in weighted:
                optimizer_state_of(own_spec)
            row_tokenizer, defaults = ModelTokenizer(specs[0].loading), trained_token_options(specs[0])
            target_tokens = with_token_defaults(options.recomputing.files.target_tokens, defaults, spec, "target_")
            targets = [stack.enter_context(row_tokenizer(rows, target_tokens)) for rows in sets[1:]]
            objective = options.recomputing.target_differentiated
            for examples in targets:
                require_objective(specs[0], objective, examples, "target_")
            sides, usable = list(map(row_set_of_examples, targets)), [own.flags & int(EMPTY) == 0 for own in targets]
            groups = [
                aggregate_groups(options.aggregate, side, own, options.group_by, place)
                if options.aggregate
                else one_for_each(own)
                for side, own, place in zip(sides, usable, places, strict=True)
            ]
            means = [
                mean
                for side, examples, own in zip(sides, targets, groups, strict=True)
                for mean in means_of(side.name, examples, own, objective)
            ]
            if not means:
                raise GradattrError("No target has a token that carries a loss, so there is nothing to score against.")
            train = stack.enter_context(row_tokenizer(sets[0], with_token_defaults(spec.tokens, defaults, spec, "")))
            if spec.follow:
                specs[0], train = with_followed_rows(specs[0], sets[0], train, row_tokenizer.tokenizer, stack)
                weighted = [(shares[0], specs[0])]
            require_objective(specs[0], specs[0].objective, train, "")
            method = Method(
                metric=options.metric,
                aggregate=options.aggregate,
                weights=set_weights(options.weights, len(targets)) if options.aggregate else (),
                dim=0,
                checkpoint_weights=shares,
                group_by=options.group_by,
                groups=group_names(options.group_by, groups),
            )
            source = ScoreSource(
                method=method,
                train=row_set_of_examples(train),
                targets=tuple(sides),
                usable_targets=np.concatenate(usable),
                blocks=lambda: iter(()),
                errors=lambda rows, columns, scores: np.zeros(scores.shape),
                exact=True,
            )
            if out and ranks.first:
                require_free(source, out, options.overwrite)
        if out is None:
            note("Without --out, nothing is kept if this run is stopped.")
        scorer = ExactScorer(
            specs=weighted,
            work=work,
            ranks=ranks,
            train=train,
            means=means,
            unit=options.metric == "cosine",
            target_memory=options.recomputing.target_memory,
            folder=stack.enter_context(work_folder(out)),
        )
        scale = sum(map(abs, method.weights)) or 1.0
        set_shares = [weight / scale for weight in method.weights] if options.aggregate == "mean" else []
        measured = scorer.score(np.arange(len(train)), shares=set_shares)
        side = row_set_of_examples(train, measured.losses, measured.flags)
        weights, by_set = method.weights, None
        if measured.scores.shape[1] < len(means):
            groups, weights = groups[:1], (scale,)
            totals = combine(measured.scores, groups, weights, source.usable_targets)[0]
            by_set = _by_set_at_the_ends(scorer, totals[:, 0], options.top_k)

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(len(measured.scores), len(source.usable_targets)):
            known = ~np.isnan(measured.scores[start:stop]).any(axis=1)
            own = np.where(known[:, None], measured.scores[start:stop], np.float32(0))
            scores, own_sets = combine(own, groups, weights, source.usable_targets)
            best = (
                best_groups(np.split(own, np.cumsum(list(map(len, method.groups)))[:-1], 1)) if method.groups else None
            )
            own_sets = own_sets if by_set is None else by_set[start:stop]
            yield ScoreBlock(start, scores + np.float32(0), known, own_sets, best)  # adding zero clears -0.0

    return replace(source, method=replace(method, dim=measured.parameters), train=side, blocks=blocks)


def _by_set_at_the_ends(scorer: ExactScorer, totals: np.ndarray, top_k: int) -> np.ndarray:
    """Each TARGET's own score for the rows that will be listed, and NaN for the others."""
    note(
        "The TARGETs' vectors did not fit in --target-memory together, so one pass took their weighted sum. "
        "Each one's own score is computed only for the rows that are listed."
    )
    scored = np.flatnonzero(~np.isnan(totals))
    listed = np.unique([scored[np.argsort(sign * totals[scored], kind="stable")[:top_k]] for sign in (1, -1)])
    by_set = np.full((len(totals), len(scorer.means)), np.nan, np.float32)
    if len(listed):
        by_set[listed] = scorer.score(listed).scores
    return by_set
