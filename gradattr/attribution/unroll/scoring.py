"""The entry point of `gradattr score --unroll`. It reads the run, runs the sweeps and saves the scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.aggregation import scoring_method, target_set_weights
from gradattr.attribution.exact.data_files import Targets, prepare_targets
from gradattr.attribution.exact.scorer import to_score_columns
from gradattr.attribution.exact.target_gradients import TargetMean, mean_gradients, means_digest
from gradattr.attribution.exact.target_memory import gpu_budget
from gradattr.attribution.exact.tokenized_rows import row_set_of_examples
from gradattr.attribution.from_stores.open_stores import holds_gradients
from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.attribution.score_source import ScoreBlock, ScoreSource
from gradattr.attribution.score_tables import check_scores_output
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.attribution.token_scores import save_token_scores
from gradattr.attribution.unroll.optimizer import ReverseOptimizer, unsupported_optimizer
from gradattr.attribution.unroll.step_loss import StepLoss, averages_tokens
from gradattr.attribution.unroll.sweep import Sweep, SweepState
from gradattr.attribution.unroll.totals import TrainingRows
from gradattr.attribution.unroll.trajectory import Trajectory
from gradattr.collection.checkpoints import specs_by_checkpoint, trained_token_options, with_token_defaults
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.follow.recorded_loss import recorded_objective, unsupported_loss
from gradattr.collection.loaded_model import open_ranks
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import CollectOptions, WorkOptions
from gradattr.config.declare import keys, parse, parse_subset
from gradattr.config.score import ExactOptions, ScoreOptions
from gradattr.data import open_rows
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.serialization import array_digest, digest
from gradattr.store.shard import spans
from gradattr.training.matching.rows import match_rows
from gradattr.training.record.rates import is_adam
from gradattr.training.record.training_run import TrainingRun, open_run
from gradattr.utils.console import format_count, note
from gradattr.utils.outputs import check_output

_VECTORS_PER_TARGET = 7  # the adjoint's two parts before and after a step, the direction, and the product with a copy
_HOST_BYTES = 4e9  # the default of --target-memory without a GPU
_MAX_TARGETS_PER_SWEEP = 32  # more would hardly save time, and need more memory
_UNSTABLE_SHARE = 0.1  # if damping removes more of the curvature than this, the scores no longer predict sizes
_MEASUREMENTS = 6  # how many evenly spaced steps `over_whole_run` averages


def why_not_unrollable(run: TrainingRun) -> str | None:
    """Return the reason that a run cannot be unrolled, as a clause, or None if it can be. This loads no model."""
    if run.record is None:
        return f"it {run.remark}"
    if run.record.version < 2:
        return "its record has version 1, which holds neither the labels nor the starting weights"
    if name := unsupported_loss(run.record):
        return f"it was trained with {name}, which gradattr cannot differentiate"
    if name := unsupported_optimizer(run.record):
        return f"its optimizer is {name}, and only Adam, AdamW and SGD are supported"
    return None


def score_by_unrolling(
    train: Any, targets: Sequence[Any], explicit: Mapping[str, Any], *, over_whole_run: bool = False
) -> Scores:
    """Score the rows of the run `explicit["unroll"]`. `explicit` holds the options of `score` that the user gave.

    `explicit["model"]` may be a loaded model. Its trained weights are changed during the work, and then restored.

    Args:
        over_whole_run: Predict the targets' mean objective over the course of the run, and not their final one. When
            many rows teach the same thing, the final model hardly needs any one of them, but each sped up the learning.
    """
    options = parse(ScoreOptions, {"metric": "dot", **explicit})
    if any(map(holds_gradients, (train, *targets))):
        raise GradattrError("--unroll computes its own gradients, so TRAIN and each TARGET must be data, not stores.")
    if options.aggregate:
        target_set_weights(options.weights, len(targets))  # refuse wrong weights before any work
    out, token_file = (as_path(path) if path else None for path in (options.out, options.token_scores))
    given = {key: value for key, value in explicit.items() if key in keys(ExactOptions) and key != "target_memory"}
    run, spec = _open_run(str(options.unroll), given)
    assert run.record
    files = options.recomputing.files

    with ExitStack() as stack:
        ranks = stack.enter_context(open_ranks(spec.loading, options.recomputing.parallel))
        if ranks.sharded:
            raise GradattrError("--unroll needs the whole model on each rank. Pass the run's folder, not a live model.")
        with ranks.share_errors():  # everything that can be checked without loading the model
            tokenizer, defaults = ModelTokenizer(spec.loading), trained_token_options(spec)
            target_tokens = with_token_defaults(files.target_tokens, defaults, spec, "target_")
            target_rows = [open_rows(target, files.target_rows, prefix="target_") for target in targets]
            target_sets = [stack.enter_context(tokenizer(rows, target_tokens)) for rows in target_rows]
            prepared = prepare_targets(spec, target_sets, targets, options)

            train_rows = open_rows(train, files.rows)
            examples = stack.enter_context(tokenizer(train_rows, with_token_defaults(spec.tokens, defaults, spec, "")))
            matches = match_rows(run.record, run.step, train_rows, examples, tokenizer.tokenizer)
            matches.check_same_data(run.folder)
            rows = TrainingRows(matches, stack.enter_context(RecordedTokens(matches, examples, tokenizer.tokenizer)))
            source = ScoreSource(
                method=replace(scoring_method(options, prepared.groups), metric="unroll"),
                train=row_set_of_examples(rows.tokens.rows),
                targets=tuple(prepared.row_sets),
                usable_targets=prepared.usable,
                blocks=lambda: iter(()),  # replaced once there are scores
                errors=None,
            )
            if out and ranks.first:
                check_scores_output(source, out, options.overwrite)
            if token_file and ranks.first:
                check_output(token_file, overwrite=options.overwrite)
        _describe_work(run, rows, is_kept=bool(out or token_file))

        collector = stack.enter_context(open_collector(spec, parse_subset(WorkOptions, given), ranks))
        folder = next((path.with_name(path.name + ".unroll") for path in (out, token_file) if path), None)
        count = _MEASUREMENTS if over_whole_run else 1
        steps = sorted({math.ceil(run.step * part / count) for part in range(1, count + 1)})
        sweeps = _run_sweeps(run, collector, rows, prepared.means, source.method.weights, options, folder, steps)
        source = _with_scores(source, sweeps, prepared, rows, over_whole_run)
        with ranks.share_errors():
            if token_file and ranks.first:
                values, recorded = sweeps[0].totals["tokens"], rows.tokens.rows
                save_token_scores(
                    token_file, source, recorded, values, tokenizer.tokenizer, overwrite=options.overwrite
                )
            source = replace(source, token_file=token_file)
            return compute_scores(source, options.top_k, out if ranks.first else None, options.overwrite)


def _open_run(path: str, given: Mapping[str, Any]) -> tuple[TrainingRun, GradientSpec]:
    """Return the run, and the spec of plain gradients of its loss at its final weights."""
    run = open_run(path, flag="--unroll")
    if cause := why_not_unrollable(run):
        raise GradattrError(
            f"The run in {run.folder} cannot be used with --unroll: {cause}. Use --exact --follow in its place, "
            "or train again with gradattr.Recorder."
        )
    # The run's model is found in the same way as for --follow, which may take the name of a base model but no object.
    is_live = not isinstance(given.get("model", ""), str)
    given = {**given, "transform": "none"}
    spec = GradientSpec.from_options(parse(CollectOptions, given if is_live else given | {"follow": path}), given)
    (spec,) = specs_by_checkpoint(replace(spec, follow=path))
    run = open_run(str(spec.follow))  # --adapter or --model may have named an earlier checkpoint
    assert run.record
    return run, replace(spec, follow=None, objective=recorded_objective(spec, run.record))


def _describe_work(run: TrainingRun, rows: TrainingRows, *, is_kept: bool) -> None:
    matches = rows.matches
    seen = f"{matches.seen.sum():,} of {format_count(len(matches.seen), 'row')}"
    note(f"Unrolling {run.folder}: {format_count(run.step, 'step')} saw {seen}.")
    if matches.unmatched:
        note(
            f"The run also trained on {format_count(matches.unmatched, 'sequence')} that no row matches. They are "
            f"scored too, as the rows from number {len(matches.seen):,} on."
        )
    if not is_kept:
        note("Without --out, nothing is kept if this run is stopped.")


def _run_sweeps(
    run: TrainingRun,
    collector: Collector,
    rows: TrainingRows,
    means: Sequence[TargetMean],
    set_weights: Sequence[float],
    options: ScoreOptions,
    folder: Path | None,
    measured_steps: Sequence[int],
) -> list[SweepState]:
    """Unroll the run for every mean of targets, as many at a time as fit. Saved work goes into `folder`."""
    assert run.record
    model, ranks = collector.model, collector.ranks
    if options.aggregate == "mean":  # the recursion is linear, so the weighted sum of the sets is a single target
        shares, sum_weights = [means], list(set_weights)
    else:
        count = _targets_per_sweep(collector, options.recomputing.target_memory)
        shares, sum_weights = [means[start : start + count] for start in range(0, len(means), count)], []
        if len(shares) > 1:
            note(f"The {len(means):,} targets need {len(shares):,} sweeps. With --aggregate mean, they need only one.")
    with ranks.share_errors():
        trajectory = Trajectory(run, model, collector.spec.loading)
    optimizer = ReverseOptimizer(run.record, model.selection.sizes, model.device)
    identity: list[Any] = [run.record.run_id, measured_steps, model.checkpoint.weights, model.checkpoint.adapter]
    identity += [model.dtype, model.checkpoint.variant, array_digest(rows.tokens.rows.hashes)]
    identity.append(bool(options.token_scores))
    states = []
    with trajectory.at_final_weights():
        for share in shares:
            gradients = partial(mean_gradients, collector, share, sum_weights, unit=False)
            key = [*identity, means_digest(share), sum_weights, collector.objective(share[0].objective).identity]
            if model.live:  # its weights do not say what it computes, since it may have hooks or be in autocast
                trajectory.set_weights(run.step + 1)
                key.append(array_digest(gradients().cpu().numpy()))
            sweep = Sweep(
                record=run.record,
                trajectory=trajectory,
                optimizer=optimizer,
                loss=StepLoss(collector, run.record),
                rows=rows,
                ranks=ranks,
                device=model.device,
                target_gradients=gradients,
                measured_steps=measured_steps,
                with_tokens=bool(options.token_scores),
                file=folder and folder / f"{digest(key)}.safetensors",
            )
            states.append(sweep.run(1 if sum_weights else len(share), model.selection.numel))
            if is_adam(run.record) and not averages_tokens(run.record):
                rows.allow_for_adam(states[-1].totals)
    return states


def _targets_per_sweep(collector: Collector, gigabytes: float | None) -> int:
    budget = (gpu_budget(collector.model.device) or _HOST_BYTES) if gigabytes is None else gigabytes * 1e9
    budget = min(collector.ranks.all_gather(budget))
    fitting = int(budget // (4 * _VECTORS_PER_TARGET * collector.model.selection.numel))
    # A power of two seldom changes with the free memory, so a rerun finds the same sweeps and can resume them.
    return 2 ** (min(max(fitting, 1), _MAX_TARGETS_PER_SWEEP).bit_length() - 1)


def _with_scores(
    source: ScoreSource, sweeps: Sequence[SweepState], targets: Targets, rows: TrainingRows, over_whole_run: bool
) -> ScoreSource:
    """Return `source` with the scores of the finished sweeps filled in."""
    by_mean = np.concatenate([sweep.totals["rows"] for sweep in sweeps], axis=1)
    usable, method = rows.tokens.rows.flags & int(EMPTY) == 0, source.method

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(len(by_mean), len(targets.usable)):
            if method.aggregate == "mean":
                scores, by_set, best_groups = by_mean[start:stop], by_mean[start:stop, :0], None
            else:
                scores, by_set, best_groups = to_score_columns(
                    by_mean[start:stop], targets.groups, method.weights, targets.usable
                )
            yield ScoreBlock(start, scores, usable[start:stop], by_set, best_groups)

    if over_whole_run:
        method = replace(method, metric="unroll-whole-run")
    elif (share := max(sweep.damped_share for sweep in sweeps)) > _UNSTABLE_SHARE:
        note(
            f"Training was unstable, so up to {share:.0%} of the curvature was left out to keep the recursion from "
            "diverging. The scores give only a rough ranking, and do not predict the size of an effect. Check a "
            "conclusion with `gradattr evaluate removal --follow`."
        )
        method = replace(method, metric="unroll-damped")
    return replace(source, method=method, blocks=blocks)
