"""Matches the training rows with a followed run, and finds the learning rate that each had at each snapshot.

A version 2 record also supplies the rows' tokens, labels and loss. Without any record, every row counts at every
checkpoint. In array names, R is rows, S is snapshots, T is steps and G is the optimizer's parameter groups.
"""

from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.collection.follow.pieces import FollowedRows, Pieces
from gradattr.collection.follow.recorded_loss import RecordedObjective, recorded_objective, supervised_weight
from gradattr.collection.follow.recorded_rows import StepRates, as_plain_rows, recorded_rows
from gradattr.collection.follow.version_1 import version_1_rates
from gradattr.collection.learning_rates import checkpoint_state, mean_learning_rates
from gradattr.collection.spec import GradientSpec
from gradattr.config.data import TokenOptions
from gradattr.config.declare import flag
from gradattr.data import Examples, Rows
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import find_state
from gradattr.store.serialization import TensorFile, digest
from gradattr.training.matching.rows import RowMatches, match_rows
from gradattr.training.record.identity import weights_digest
from gradattr.training.record.rates import effective_rates
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import TrainingRun, find_run, open_run
from gradattr.utils.console import format_count, note


def with_followed_rows(
    spec: GradientSpec,
    rows: Rows,
    examples: Examples,
    tokenizer: Any,
    cleanup: ExitStack,
    matches: RowMatches | None = None,
) -> tuple[GradientSpec, Examples]:
    """Return the spec with `followed` filled in, and the training rows as the run saw them.

    Rows that no step saw are flagged. If the spec uses no run, it and `examples` are returned unchanged.
    """
    if spec.uses_recorded_rows:
        return _at_final_weights(spec, rows, examples, tokenizer, cleanup, matches)
    if spec.follow is None:
        return spec, examples
    run = open_run(spec.follow)
    snapshots, record = tuple(run.snapshots().values()), run.record
    for path in snapshots:
        if spec.gradient.transform != "none" and path.is_dir() and find_state(path) is None:
            raise GradattrError(f"{path} has no optimizer state. Add --transform none to follow the run without it.")
    if record is None:
        return _without_record(spec, run, snapshots, examples), examples

    identity = _identify_run(spec, run, [_checksums(file.path, "steps") for file in record.step_files(run.step)])
    is_new_store = spec.like_header is None
    if record.version == 1:
        _check_objective_of_pairs(spec, run, examples)
    else:
        spec = replace(spec, objective=recorded_objective(spec, record))
    matches = matches or match_rows(record, run.step, rows, examples, tokenizer)
    matches.check_same_data(run.folder)
    steps, relative_rates = _step_rates(record, list(run.snapshots()))
    if record.version == 1:
        rates_RS = version_1_rates(matches, examples, steps, check=is_new_store)
        is_unseen = (examples.flags & int(EMPTY) == 0) & np.isnan(rates_RS).all(axis=1)
        examples.flags[is_unseen] |= int(RowFlag.NOT_TRAINED)
        recorded, pieces = examples, Pieces.whole_rows(examples, rates_RS)
    else:
        recorded, pieces = recorded_rows(
            matches,
            examples,
            steps,
            tokenizer,
            cleanup,
            with_unmatched=rows.options.limit is None,
            sft_weight=supervised_weight(record) if isinstance(spec.objective, RecordedObjective) else 0.0,
            row_weights=_row_weights(rows, examples, record),
        )
    if is_new_store:
        _report(spec, run, rows, examples, recorded)
    return replace(spec, followed=FollowedRows(identity, snapshots, relative_rates, pieces)), recorded


def _without_record(
    spec: GradientSpec, run: TrainingRun, checkpoints: tuple[Path, ...], examples: Examples
) -> GradientSpec:
    rates_S = _rates_of_checkpoints(run, checkpoints)
    identity = _identify_run(spec, run, [rates_S])
    _check_objective_of_pairs(spec, run, examples)
    if spec.like is None:
        note(
            f"{run.folder} {run.remark}, so it is not known which step saw which row. A row's vector is the sum of "
            f"its gradients at {format_count(len(checkpoints), 'checkpoint')}."
        )
    pieces = Pieces.whole_rows(examples, np.tile(rates_S, (len(examples), 1)))
    return replace(spec, followed=FollowedRows(identity, checkpoints, [{}] * len(checkpoints), pieces))


def _identify_run(spec: GradientSpec, run: TrainingRun, steps: list[Any]) -> str:
    """Return a digest of the run's snapshots and `steps`, after checking that it is the run of any --like store."""
    snapshots = run.snapshots()
    weights = [weights_digest(path) if path.is_dir() else _checksums(path, "snapshot") for path in snapshots.values()]
    identity = digest([[*weights, *steps], list(snapshots)])
    if spec.like_header and spec.like_header.fixed.get("--follow") != identity:
        raise GradattrError(f"{run.folder} is not the run that {spec.like_name} followed. Name that one with --follow.")
    return identity


def _at_final_weights(
    spec: GradientSpec, rows: Rows, examples: Examples, tokenizer: Any, cleanup: ExitStack, matches: RowMatches | None
) -> tuple[GradientSpec, Examples]:
    """Give the rows the run's tokens and loss, for an ordinary pass at its final weights."""
    model_path = spec.loading.model
    if not isinstance(model_path, str) and spec.like_header:  # a live model stands in for the store's
        model_path = spec.like_header.settings["model"]
    run = find_run(model_path)
    if run is None or run.record is None:
        raise GradattrError(
            f"The rows took their tokens from the record of a training run, which is not beside {model_path}. "
            "Give the checkpoint inside the run's folder as --model."
        )
    spec = replace(spec, objective=recorded_objective(spec, run.record))
    if isinstance(spec.objective, RecordedObjective) and supervised_weight(run.record):
        raise GradattrError(f"{run.folder} mixed DPO with the loss sft, which needs --follow {run.folder}.")
    matches = matches or match_rows(run.record, run.step, rows, examples, tokenizer)
    steps = StepRates(np.ones(run.step), np.zeros(run.step, int), 1)
    recorded, _ = recorded_rows(matches, examples, steps, tokenizer, cleanup, with_unmatched=rows.options.limit is None)
    return spec, cleanup.enter_context(as_plain_rows(recorded, examples, tokenizer))


def _step_rates(record: RunRecord, snapshots: list[int]) -> tuple[StepRates, list[dict[str, float]]]:
    """Return each step's highest learning rate, and for each snapshot every parameter's rate relative to that."""
    rates_TG = effective_rates(record, snapshots[-1])
    # A step belongs to its nearest snapshot, or to the earlier one in a tie.
    middles = (np.array(snapshots[:-1]) + np.array(snapshots[1:])) / 2
    steps = StepRates(rates_TG.max(axis=1), middles.searchsorted(np.arange(len(rates_TG)) + 1), len(snapshots))
    if record.version == 1:
        return steps, [record.index["relative_rates"]] * len(snapshots)
    relative = []
    for snapshot in range(len(snapshots)):
        is_near = steps.snapshots == snapshot
        shares = rates_TG[is_near].sum(axis=0) / (steps.rates[is_near].sum() or 1)
        groups = zip(record.optimizer["groups"], shares.round(9).tolist(), strict=True)
        # A weight that needs a gradient but is in no group never moves.
        unmoved = dict.fromkeys(record.trainable, 0.0)
        relative.append(unmoved | {name: share for group, share in groups for name in group["names"]})
    return steps, relative


def _row_weights(rows: Rows, examples: Examples, record: RunRecord) -> np.ndarray | None:
    """Return the weights from --weight-column, which apply only if the record does not describe the loss."""
    column = rows.options.weight_column
    if record.loss["kind"] == "unknown":
        return examples.weights
    if column and record.trainer["class"] != "gradattr":
        raise GradattrError(f"{record.run} did not weight its rows by a column. Leave out --weight-column.")
    if column:
        note(f"The rows keep the weights that {record.run} recorded, so --weight-column is not needed.")
    return None


def _check_objective_of_pairs(spec: GradientSpec, run: TrainingRun, examples: Examples) -> None:
    is_chosen = "objective" in spec.given or spec.objective.objective != "loss" or spec.loss_fn is not None
    if spec.like is None and not is_chosen and examples.is_pair.any():
        raise GradattrError(
            f"{run.folder} does not record which loss these pairs were trained with. Give --objective dpo with the "
            "run's --beta, or --objective loss for the loss of the chosen reply minus that of the rejected one."
        )


def _report(spec: GradientSpec, run: TrainingRun, rows: Rows, original: Examples, recorded: Examples) -> None:
    """Tell the user how many rows the run saw, and where the record differs from their data and options."""
    flags = recorded.flags[: len(original)]
    is_seen, unseen = flags & int(EMPTY) == 0, int(np.count_nonzero(flags & int(RowFlag.NOT_TRAINED)))
    seen = f"{is_seen.sum():,} of {format_count(int(is_seen.sum()) + unseen, 'row')}"
    snapshots = format_count(len(run.snapshots()), "snapshot")
    note(f"Following {run.folder}: {format_count(run.step, 'step')} saw {seen}, at {snapshots}.")
    if unseen:
        note(
            f"The run never saw {format_count(unseen, 'row')}. Such rows are flagged, stored as zeros and never ranked."
        )
    if unmatched := len(recorded) - len(original):
        note(
            f"The run also trained on {format_count(unmatched, 'sequence')} that no row matches. They are scored too, "
            f"as the rows from number {len(original):,} on."
        )
    keys = [item.name for item in fields(TokenOptions) if item.name in spec.given]
    keys += ["span_column"] if rows.options.span_column else []
    differing = (original.tokens != recorded.tokens[: len(original)]) | (
        original.labelled != recorded.labelled[: len(original)]
    )
    if keys and (count := int((differing & is_seen).sum())):
        note(
            f"The run trained on other tokens or labels than {', '.join(map(flag, keys))} would give, in "
            f"{format_count(count, 'row')}. The rows keep the run's, and token options apply only to targets."
        )


def _checksums(path: Path, kind: str) -> list[str | None]:
    return [entry.checksum for _, entry in sorted(TensorFile(path, kind).entries.items())]


def _rates_of_checkpoints(run: TrainingRun, checkpoints: tuple[Path, ...]) -> list[float]:
    """Return the total rate that a row can expect at each checkpoint: the mean rate times the epochs since the last."""
    rates = mean_learning_rates(list(checkpoints))
    epochs: list[Any] = [checkpoint_state(checkpoint).get("epoch") for checkpoint in checkpoints]
    if None in rates or not any(rates):
        if len(checkpoints) == 1:
            return [1.0]
        raise GradattrError(
            f"{run.folder} {run.remark}, and its checkpoints do not show their learning rates, so they cannot be "
            "weighted. Use --checkpoints in place of --follow, and give score --checkpoint-weights."
        )
    has_epochs = all(isinstance(epoch, (int, float)) and epoch for epoch in epochs) and epochs == sorted(set(epochs))
    spans = np.diff([0, *epochs]) if has_epochs else np.ones(len(epochs))
    return (np.array(rates) * spans).tolist()
