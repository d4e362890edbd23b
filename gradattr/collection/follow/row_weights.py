"""For `--follow`: the rows as the run trained on them, and the rate with which each counts at each snapshot."""

import json
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.collection.checkpoints import learning_rates
from gradattr.collection.follow.recorded_rows import StepRates, as_plain_rows, recorded_rows, version_1_rates
from gradattr.collection.objective import recorded_objective, supervised_weight
from gradattr.collection.spec import FollowedRows, GradientSpec, Pieces, RecordedObjective
from gradattr.config.data import TokenOptions
from gradattr.config.declare import flag
from gradattr.data import Examples, Rows
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import find_state
from gradattr.store.serialization import TensorFile, digest
from gradattr.training.record.identity import weights_digest
from gradattr.training.record.matching import RowMatches, match_rows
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
    """The spec and the training rows, which are as given unless a run's record is used.

    With a record, the rows have the run's tokens and labels, and the spec has its loss. Rows that no step saw are
    flagged.
    """
    if spec.uses_recorded_rows:
        return _at_final_weights(spec, rows, examples, tokenizer, cleanup, matches)
    if spec.follow is None:
        return spec, examples
    run = open_run(spec.follow)
    paths, record = tuple(run.snapshots().values()), run.record
    for path in paths if spec.gradient.transform != "none" else ():
        if path.is_dir() and find_state(path) is None:
            raise GradattrError(f"{path} has no optimizer state. Add --transform none to follow the run without it.")
    contents: list[Any] = [weights_digest(path) if path.is_dir() else _checksums(path, "snapshot") for path in paths]
    if record is None:
        contents.append(rates_S := _rates_of_checkpoints(run, paths))
    else:
        contents += [_checksums(file.path, "steps") for file in record.step_files(run.step)]
    identity = digest([contents, list(run.snapshots())])
    if (like := spec.like_header) and like.fixed.get("--follow") != identity:
        raise GradattrError(f"{run.folder} is not the run that {spec.like_name} followed. Name that one with --follow.")
    if record is None or record.version == 1:
        _require_objective_of_pairs(spec, run, examples)
    if record is None:
        if like is None:
            note(
                f"{run.folder} {run.remark}, so it is not known which step saw which row: every row counts at "
                f"every checkpoint, of which there {'is 1' if len(paths) == 1 else f'are {len(paths)}'}, in one vector."
            )
        pieces = Pieces.whole_rows(examples, np.tile(rates_S, (len(examples), 1)))
        return replace(spec, followed=FollowedRows(identity, paths, [{}] * len(paths), pieces)), examples

    if record.version > 1:
        spec = replace(spec, objective=recorded_objective(spec, record))
    matches = matches or match_rows(record, run.step, rows, examples, tokenizer)
    matches.require_same_data(run.folder)
    steps, relative_rates = _step_rates(record, list(run.snapshots()))
    if record.version == 1:
        rates_RS = version_1_rates(matches, examples, steps, check=like is None)
        is_unseen = (examples.flags & int(EMPTY) == 0) & np.isnan(rates_RS).all(axis=1)
        examples.flags[is_unseen] |= int(RowFlag.NOT_TRAINED)
        recorded, pieces = examples, Pieces.whole_rows(examples, rates_RS)
    else:
        is_runs_loss = isinstance(spec.objective, RecordedObjective)
        recorded, pieces = recorded_rows(
            matches,
            examples,
            steps,
            tokenizer,
            cleanup,
            with_unmatched=rows.options.limit is None,
            sft_weight=supervised_weight(record) if is_runs_loss else 0.0,
            row_weights=_row_weights(rows, examples, record),
        )
    if like is None:
        _report(spec, run, rows, examples, recorded)
    return replace(spec, followed=FollowedRows(identity, paths, relative_rates, pieces)), recorded


def _at_final_weights(
    spec: GradientSpec, rows: Rows, examples: Examples, tokenizer: Any, cleanup: ExitStack, matches: RowMatches | None
) -> tuple[GradientSpec, Examples]:
    """The run's tokens and loss, for one pass that does not follow it. The pieces of a split row are joined again."""
    home = spec.loading.model
    if not isinstance(home, str) and spec.like_header:  # a live model stands in for the store's
        home = spec.like_header.settings["model"]
    run = find_run(home)
    if run is None or run.record is None:
        raise GradattrError(
            f"The rows took their tokens from the record of a training run, which is not beside {home}. "
            "Give the checkpoint inside the run's folder as --model."
        )
    spec = replace(spec, objective=recorded_objective(spec, run.record))
    if isinstance(spec.objective, RecordedObjective) and supervised_weight(run.record):
        raise GradattrError(f"{run.folder} mixed DPO with the loss sft, which needs --follow {run.folder}.")
    matches = matches or match_rows(run.record, run.step, rows, examples, tokenizer)
    steps = StepRates(np.ones(run.step), np.zeros(run.step, int), 1)
    recorded, _ = recorded_rows(
        matches,
        examples,
        steps,
        tokenizer,
        cleanup,
        with_unmatched=rows.options.limit is None,
        sft_weight=0.0,
        row_weights=None,
    )
    return spec, cleanup.enter_context(as_plain_rows(recorded, examples, tokenizer))


def _step_rates(record: RunRecord, snapshots: list[int]) -> tuple[StepRates, list[dict[str, float]]]:
    """The rates of the fastest optimizer group, and for each snapshot every parameter's share of those."""
    rates_TG = effective_rates(record, snapshots[-1])
    # A step goes to its nearest snapshot, and of two to the earlier.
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
    """--weight-column can describe a loss that the record does not."""
    column = rows.options.weight_column
    if record.loss["kind"] == "unknown":
        return examples.weights
    if column and record.trainer["class"] != "gradattr":
        raise GradattrError(f"{record.run} did not weight its rows by a column. Leave out --weight-column.")
    if column:
        note(f"The rows keep the weights that {record.run} recorded, so --weight-column is not needed.")
    return None


def _require_objective_of_pairs(spec: GradientSpec, run: TrainingRun, examples: Examples) -> None:
    if spec.like is None and "objective" not in spec.given and spec.loss_fn is None and examples.is_pair.any():
        raise GradattrError(
            f"{run.folder} does not record which loss these pairs were trained with. Give --objective dpo with the "
            "run's --beta, or --objective loss for the loss of the chosen reply minus that of the rejected one."
        )


def _report(spec: GradientSpec, run: TrainingRun, rows: Rows, given: Examples, recorded: Examples) -> None:
    flags = recorded.flags[: len(given)]
    is_seen, unseen = flags & int(EMPTY) == 0, int(np.count_nonzero(flags & int(RowFlag.NOT_TRAINED)))
    seen = f"{is_seen.sum():,} of {format_count(int(is_seen.sum()) + unseen, 'row')}"
    snapshots = format_count(len(run.snapshots()), "snapshot")
    note(f"Following {run.folder}: {format_count(run.step, 'step')} saw {seen}, at {snapshots}.")
    if unseen:
        note(
            f"The run never saw {format_count(unseen, 'row')}. Such rows are flagged, stored as zeros and never ranked."
        )
    if unmatched := len(recorded) - len(given):
        note(
            f"The run also trained on {format_count(unmatched, 'sequence')} that no row matches. They are scored too, "
            f"as the rows from number {len(given):,} on."
        )
    keys = [item.name for item in fields(TokenOptions) if item.name in spec.given]
    keys += ["span_column"] if rows.options.span_column else []
    differing = (given.tokens != recorded.tokens[: len(given)]) | (given.labelled != recorded.labelled[: len(given)])
    if keys and (count := int((differing & is_seen).sum())):
        note(
            f"The run trained on other tokens or labels than {', '.join(map(flag, keys))} would give, in "
            f"{format_count(count, 'row')}. The rows keep the run's, and token options apply only to targets."
        )


def _checksums(path: Path, kind: str) -> list[str | None]:
    return [entry.checksum for _, entry in sorted(TensorFile(path, kind).entries.items())]


def _rates_of_checkpoints(run: TrainingRun, checkpoints: tuple[Path, ...]) -> list[float]:
    """The mean rate since the checkpoint before, times the epochs in between: what a row can expect to have had."""
    rates, epochs = learning_rates(list(checkpoints), of_series=False), list(map(_epoch, checkpoints))
    if None in rates or not any(rates):
        if len(checkpoints) == 1:
            return [1.0]
        raise GradattrError(
            f"{run.folder} {run.remark}, and its checkpoints do not show their learning rates, so they cannot be "
            "weighted. Use --checkpoints in place of --follow, and give score --checkpoint-weights."
        )
    spans = np.diff([0, *epochs]) if all(epochs) and epochs == sorted(set(epochs)) else np.ones(len(epochs))
    return (np.array(rates) * spans).tolist()


def _epoch(checkpoint: Path) -> float:
    for name in ("checkpoint.json", "trainer_state.json"):
        with suppress(OSError, LookupError, TypeError, ValueError):
            return float(json.loads((checkpoint / name).read_bytes())["epoch"])
    return 0
