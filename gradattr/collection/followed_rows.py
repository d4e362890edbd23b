"""For `--follow`: the rate with which each row counts at each snapshot of the run."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.collection.checkpoints import learning_rates
from gradattr.collection.spec import FollowedRows, GradientSpec
from gradattr.console import counted, note
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.flags import EMPTY, RowFlag
from gradattr.following.matching import Matches, match_rows
from gradattr.following.record import weights_digest
from gradattr.following.run import TrainingRun, open_run
from gradattr.gradients.optimizer_state import find_state
from gradattr.store.serialization import TensorFile, digest

_REMEDY = (
    "Give the run's own data, with its --chat-format, --max-length and tokenizer; --dry-run shows the tokens. "
    "TRL's plain prompts and completions need --chat-format raw --loss-on completion."
)


def with_followed_rows(
    spec: GradientSpec, examples: Examples, tokenizer: Any, matches: Matches | None = None
) -> GradientSpec:
    """The spec for these training rows, if it follows a run. Those that no step saw are flagged in `examples`."""
    if spec.follow is None:
        return spec
    run, usable = open_run(spec.follow), examples.flags & int(EMPTY) == 0
    snapshots = run.snapshots()
    paths = tuple(snapshots.values())
    for path in paths if spec.gradient.transform != "none" else ():
        if path.is_dir() and find_state(path) is None:
            raise GradattrError(f"{path} has no optimizer state. Add --transform none to follow the run without it.")
    contents: list[Any] = [weights_digest(path) if path.is_dir() else _checksums(path, "snapshot") for path in paths]
    if run.record is None:
        contents.append(rates_S := _rates_of_checkpoints(paths))
        rates_RS = np.tile(rates_S, (len(examples), 1))
    else:
        contents += [_checksums(file.path, "steps") for file in run.record.step_files(run.step)]
        matches = matches or match_rows(run.record, list(snapshots), examples)
        rates_RS = matches.rates_RS
    identity = digest([contents, list(snapshots)])
    if (like := spec.like_header) and like.fixed.get("--follow") != identity:
        raise GradattrError(f"{run.folder} is not the run that {spec.like_name} followed. Name that one with --follow.")
    if like is None:
        _report(run, len(paths), matches, tokenizer)
        if spec.objective.objective == "loss" and len(examples.sequences(int(usable.argmax()))) == 2:
            note("These pairs get the plain loss of chosen minus rejected. For a run of DPO, add --objective dpo.")
    examples.flags[usable & np.isnan(rates_RS).all(axis=1)] |= int(RowFlag.NOT_TRAINED)
    relative = run.record.index["relative_rates"] if run.record else {}
    order = examples.hashes.argsort()
    return replace(spec, followed=FollowedRows(identity, paths, relative, examples.hashes[order], rates_RS[order]))


def _report(run: TrainingRun, snapshots: int, matches: Matches | None, tokenizer: Any) -> None:
    if matches is None:
        note(
            f"{run.folder} {run.remark}, so it is not known which step saw which row: every row counts at "
            f"every checkpoint, of which there {'is 1' if snapshots == 1 else f'are {snapshots}'}, in one vector."
        )
        return
    seen = f"{matches.matched:,} of {counted(matches.usable, 'row')}"
    if matches.too_few:
        lines = [f"Only {seen} have the tokens of a sequence that {run.folder} was trained on."]
        raise GradattrError("\n".join(filter(None, [*lines, matches.difference(tokenizer), _REMEDY])))
    note(f"Following {run.folder}: {counted(run.step, 'step')} saw {seen}, at {counted(snapshots, 'snapshot')}.")
    if unseen := matches.usable - matches.matched:
        note(f"The run never saw {counted(unseen, 'row')}. Such rows are flagged, stored as zeros and never ranked.")
        if difference := matches.difference(tokenizer):
            note(f"It also saw sequences that are not among these rows. {difference}")
    if matches.other_labels:
        note(
            f"The run put the loss on other tokens than this command does, in {counted(matches.other_labels, 'row')}. "
            "Match it with --loss-on; --dry-run shows the labelled tokens."
        )


def _checksums(path: Path, kind: str) -> list[str | None]:
    return [entry.checksum for _, entry in sorted(TensorFile(path, kind).entries.items())]


def _rates_of_checkpoints(checkpoints: tuple[Path, ...]) -> list[float]:
    """The mean rate since the checkpoint before, times the epochs in between: what a row can expect to have had."""
    rates, epochs = learning_rates(list(checkpoints), of_series=False), list(map(_epoch, checkpoints))
    if None in rates or not any(rates):
        note("Nothing records the learning rate of every checkpoint, so all count alike.")
        return [1.0] * len(checkpoints)
    spans = np.diff([0, *epochs]) if all(epochs) and epochs == sorted(set(epochs)) else np.ones(len(epochs))
    return (np.array(rates) * spans).tolist()


def _epoch(checkpoint: Path) -> float:
    for name in ("checkpoint.json", "trainer_state.json"):
        with suppress(OSError, LookupError, TypeError, ValueError):
            return float(json.loads((checkpoint / name).read_bytes())["epoch"])
    return 0
