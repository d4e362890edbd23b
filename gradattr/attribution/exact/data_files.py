"""`gradattr score --exact` on data files: every training row is scored with the model, and no gradients are stored."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradattr.attribution.aggregation import Groups, group_targets, one_group_per_target, scoring_method
from gradattr.attribution.exact.scorer import ExactScorer, ExactScores, to_score_columns, work_folder
from gradattr.attribution.exact.target_gradients import TargetMean
from gradattr.attribution.exact.tokenized_rows import row_set_of_examples
from gradattr.attribution.exact.tokens import score_tokens_at_checkpoints
from gradattr.attribution.from_stores.open_stores import normalize_checkpoint_weights
from gradattr.attribution.score_source import ScoreBlock, ScoreSource
from gradattr.attribution.score_tables import check_scores_output
from gradattr.attribution.token_scores import save_token_scores
from gradattr.collection.checkpoints import specs_by_checkpoint, trained_token_options, with_token_defaults
from gradattr.collection.follow.row_weights import with_followed_rows
from gradattr.collection.follow.saved_settings import with_saved_settings
from gradattr.collection.loaded_model import find_optimizer_state
from gradattr.collection.objective import check_objective
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import LINEAR_TRANSFORMS, WorkOptions
from gradattr.config.score import ScoreOptions
from gradattr.data import Examples, Rows
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.store.paths import as_path
from gradattr.store.shard import spans
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import note
from gradattr.utils.outputs import check_output


class Targets(NamedTuple):
    """The tokenized target sets, divided into the means that rows are scored against."""

    row_sets: list[RowSet]
    usable: np.ndarray  # for each target of all sets, whether it has a labelled token
    groups: list[Groups]  # for each set
    means: list[TargetMean]  # for each group of all sets


def score_data_files(
    spec: GradientSpec,
    work: WorkOptions,
    train_rows: Rows,
    target_rows: Sequence[Rows],
    target_paths: Sequence[Any],
    options: ScoreOptions,
    out: Path | None,
    ranks: Ranks,
) -> ScoreSource:
    """Compute the exact score of every training row. `target_paths` are the arguments that `target_rows` came from."""
    with ExitStack() as stack:
        with ranks.share_errors():  # everything that can be checked without loading the model
            specs = specs_by_checkpoint(spec)
            rates = [checkpoint.learning_rate for checkpoint in specs]
            weights = normalize_checkpoint_weights("the model", rates, options.checkpoint_weights)
            weighted_specs = [(weight, checkpoint) for weight, checkpoint in zip(weights, specs, strict=True) if weight]
            for _, checkpoint in weighted_specs:
                find_optimizer_state(checkpoint)  # raises if it is missing

            tokenizer = ModelTokenizer(specs[0].loading)
            first, train_rows, defaults = with_saved_settings(specs[0], train_rows, tokenizer)
            defaults |= trained_token_options(first)
            target_tokens = with_token_defaults(options.recomputing.files.target_tokens, defaults, spec, "target_")
            target_sets = [stack.enter_context(tokenizer(rows, target_tokens)) for rows in target_rows]
            targets = prepare_targets(first, target_sets, target_paths, options)
            train = stack.enter_context(tokenizer(train_rows, with_token_defaults(spec.tokens, defaults, spec, "")))
            if spec.follow:
                first, train = with_followed_rows(first, train_rows, train, tokenizer.tokenizer, stack)
                weighted_specs = [(weights[0], first)]
            check_objective(first, first.objective, train, "")
            if options.token_scores and first.gradient.transform not in ("none", *LINEAR_TRANSFORMS):
                raise GradattrError(
                    f"--transform {first.gradient.transform} is not linear, so --token-scores would not add up to the "
                    "rows' scores. Use --transform none, adam-scale or rms."
                )

            source = ScoreSource(
                method=scoring_method(options, targets.groups, checkpoint_weights=weights),
                train=row_set_of_examples(train),
                targets=tuple(targets.row_sets),
                usable_targets=targets.usable,
                blocks=lambda: iter(()),  # replaced once there are scores
                errors=lambda rows, columns, scores: np.zeros(scores.shape),
                exact=True,
            )
            if out and ranks.first:
                check_scores_output(source, out, options.overwrite)
            if options.token_scores and ranks.first:
                check_output(as_path(options.token_scores), overwrite=options.overwrite)
        if out is None and not options.token_scores:
            note("Without --out, nothing is kept if this run is stopped.")
        scorer = ExactScorer(
            specs=weighted_specs,
            work=work,
            ranks=ranks,
            train=train,
            means=targets.means,
            unit=options.metric == "cosine",
            target_memory=options.recomputing.target_memory,
            folder=stack.enter_context(work_folder(out)),
        )
        if not options.token_scores:
            return _score_all_rows(scorer, source, targets.groups, options.top_k)
        tokens, result = score_tokens_at_checkpoints(scorer, source.method.weights)
        source = _with_scores(scorer, source, result, targets.groups, options.top_k, 1.0)
        path = as_path(options.token_scores)
        with ranks.share_errors():
            if ranks.first:
                save_token_scores(path, source, train, tokens.values, tokenizer.tokenizer, overwrite=options.overwrite)
        return replace(source, token_file=path)


def prepare_targets(
    spec: GradientSpec, target_sets: Sequence[Examples], target_paths: Sequence[Any], options: ScoreOptions
) -> Targets:
    """Check the target sets, and divide them into means as --aggregate asks."""
    objective = options.recomputing.target_differentiated
    for examples in target_sets:
        check_objective(spec, objective, examples, "target_")
    row_sets = [row_set_of_examples(examples) for examples in target_sets]
    usable = [examples.flags & int(EMPTY) == 0 for examples in target_sets]
    groups = group_targets(options, row_sets, usable, target_paths) or list(map(one_group_per_target, usable))
    means = []
    for row_set, examples, set_groups in zip(row_sets, target_sets, groups, strict=True):
        means += [TargetMean(row_set.name, examples, rows, objective) for rows in set_groups.members()]
    if not means:
        raise GradattrError("No target has a token that carries a loss, so there is nothing to score against.")
    return Targets(row_sets, np.concatenate(usable), groups, means)


def _score_all_rows(scorer: ExactScorer, source: ScoreSource, groups: list[Groups], top_k: int) -> ScoreSource:
    """Run the scorer, and return `source` with the scores filled in."""
    weights = source.method.weights
    scale = sum(map(abs, weights)) or 1.0
    # Only the mean is linear in the targets, so only then can the sets' vectors be summed before scoring.
    sum_weights = [weight / scale for weight in weights] if source.method.aggregate == "mean" else []
    result = scorer.score(np.arange(len(scorer.train)), sum_weights=sum_weights)
    summed = result.scores.shape[1] < len(scorer.means)
    if summed:
        note(
            "The TARGETs' vectors did not fit in --target-memory together, so one pass took their weighted sum. "
            "The score against each TARGET is computed only for the rows that are listed."
        )
    return _with_scores(scorer, source, result, groups, top_k, scale if summed else None)


def _with_scores(
    scorer: ExactScorer, source: ScoreSource, result: ExactScores, groups: list[Groups], top_k: int, scale: float | None
) -> ScoreSource:
    """Fill in `source`. With a `scale`, the result times that is the weighted sum over the target sets."""
    weights, listed_by_set = source.method.weights, None
    if scale is not None:  # treat the sum as one set
        groups, weights = groups[:1], (scale,)
    if len(groups) < len(source.targets):
        totals, _, _ = to_score_columns(result.scores, groups, weights, source.usable_targets)
        listed_by_set = _score_listed_rows_by_set(scorer, totals[:, 0], top_k)
    usable_targets = source.usable_targets

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(len(result.scores), len(usable_targets)):
            usable = ~np.isnan(result.scores[start:stop]).any(axis=1)
            by_mean = np.where(usable[:, None], result.scores[start:stop], np.float32(0))
            scores, by_set, best_groups = to_score_columns(by_mean, groups, weights, usable_targets)
            if listed_by_set is not None:
                by_set = listed_by_set[start:stop]
            yield ScoreBlock(start, scores + np.float32(0), usable, by_set, best_groups)  # adding 0 clears -0.0

    train = row_set_of_examples(scorer.train, result.losses, result.flags)
    return replace(source, method=replace(source.method, dim=result.parameters), train=train, blocks=blocks)


def _score_listed_rows_by_set(scorer: ExactScorer, totals: np.ndarray, top_k: int) -> np.ndarray:
    """Return [rows, target sets] scores for the `top_k` rows at each end of the ranking, with NaN for other rows."""
    scored = np.flatnonzero(~np.isnan(totals))
    listed = np.unique([scored[np.argsort(sign * totals[scored], kind="stable")[:top_k]] for sign in (1, -1)])
    by_set = np.full((len(totals), len(scorer.means)), np.nan, np.float32)
    if len(listed):
        by_set[listed] = scorer.score(listed).scores
    return by_set
