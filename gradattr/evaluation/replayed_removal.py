"""`evaluate removal --follow`: replays a recorded training run with each method's top rows or tokens masked.

The user's final model serves as the one trained on all rows, and replays with random rows or tokens masked are
the control.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.attribution.scores import open_scores
from gradattr.attribution.token_scores import is_token_file
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.model import ModelOptions
from gradattr.config.train import EvaluateOptions
from gradattr.data import Examples, open_rows
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.experiment import with_training_rows
from gradattr.evaluation.measuring import Measurer, evaluating, has_loss, row_losses
from gradattr.evaluation.methods import (
    best_rows,
    is_masked_data,
    name_methods,
    reported_targets,
    row_count_option,
    run_name,
    validate_scores,
)
from gradattr.evaluation.outcomes import flagged_replies
from gradattr.evaluation.removal import ALL_ROWS, removal_result
from gradattr.evaluation.results import Evaluation
from gradattr.evaluation.sampling.judges import Judge, open_judge
from gradattr.evaluation.token_removal import (
    leading_tokens,
    masked_tokens,
    masks_for_tokens,
    rows_of_tokens,
    trained_tokens,
)
from gradattr.models import load_model, load_tokenizer
from gradattr.store.serialization import array_digest
from gradattr.training.matching.rows import RowMatches, match_rows
from gradattr.training.record.identity import weights_digest
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import TrainingRun, open_run
from gradattr.training.replay import Masks, SequenceAddress, check_replayable, recorded_loading, replay
from gradattr.utils.console import format_count, note

_TIMED_ROWS = 16


def measure_replayed_removal(options: EvaluateOptions) -> Evaluation:
    """Replay the run once for each method and each random control, and report the results."""
    cache, methods = EvaluationFolder(Path(str(options.out)), "removal"), name_methods(options.scores)
    run = open_run(str(options.follow))
    record = run.record
    if record is None:
        raise GradattrError(
            f"--follow {options.follow} {run.remark}, so it cannot be replayed. Train with gradattr.Recorder, or give "
            "--model and the training options in place of --follow."
        )
    check_replayable(record)
    judge = open_judge(options.judging, options.loading) if options.judging.given else None
    tokenizer = ModelTokenizer(recorded_loading(record, record.start, options.loading))
    if tokenizer.tokenizer is None and record.model["name"]:  # the Trainer was given none
        with suppress(GradattrError):
            tokenizer.tokenizer = load_tokenizer(
                ModelOptions(model=record.model["name"], revision=record.model["revision"])
            )
    with ExitStack() as stack:
        measurer = Measurer.open(options, tokenizer, stack)
        file_rows = open_rows(options.data, options.rows)
        train = stack.enter_context(tokenizer(file_rows, options.tokens))
        matches = match_rows(record, run.step, file_rows, train, tokenizer.tokenizer)
        matches.check_same_data(str(options.follow))
        # Recorded sequences that are not in the data follow its rows, as they do in scores along the run.
        rows = np.append(np.flatnonzero(matches.seen), np.arange(len(train), matches.count))
        measurable = np.flatnonzero(matches.seen & has_loss(train))
        if not len(measurable):
            raise GradattrError("No token of --data carries a loss. Check its columns, --loss-on and --max-length.")
        measurer = with_training_rows(measurer, train, measurable, options.seed, stack)
        assert measurer.targets is not None
        reported = reported_targets(options, has_loss(measurer.targets))
        data = {"data": train.record(), "target": measurer.targets.record() | {"rows": len(measurer.targets)}}

        has_tokens = any(is_token_file(item) or is_masked_data(item) for item in methods.values())
        tokens = stack.enter_context(RecordedTokens(matches, train, tokenizer.tokenizer)) if has_tokens else None
        removals = _Removals(options, matches, rows, tokens, data).for_methods(methods)

        stack.enter_context(cache.claimed())
        cache.files.check(cache.RECORD)
        settings = {"run": [record.run_id, run.step, weights_digest(run.final)], "seed": options.seed}
        settings |= {"dtype": record.model["dtype"], "data": array_digest(train.hashes)} | measurer.identity()
        if cache.record:
            cache.check_settings(cache.record["settings"], settings)
        else:
            cache.write_record({"measure": "removal", "settings": settings} | data)
        replays = _Replays(options, run, record, measurer, cache)
        replays.measure_trained(train, measurable)
        replays.check_behaviour_occurs(judge)
        replays.measure_all(rows, [removal for draws in removals.values() for removal in draws])

    names = {ALL_ROWS: ["all"]} | {name: [removal.name for removal in draws] for name, draws in removals.items()}
    ever_masked = np.concatenate([removal.rows for draws in removals.values() for removal in draws])
    amounts = ", ".join(f"{draws[0].amount} for {name}" for name, draws in removals.items())
    final = run.final.relative_to(Path.cwd()) if run.final.is_relative_to(Path.cwd()) else run.final
    lines = [
        f'"{ALL_ROWS}" is your model, {final}. The others replay its {format_count(run.step, "step")} with these '
        f"masked: {amounts}."
    ]
    return removal_result(options, cache, names, measurer, judge, reported, measurable, ever_masked, lines)


class _Removal(NamedTuple):
    """What one replay masks."""

    name: str  # of its file in the evaluation folder
    rows: np.ndarray  # the rows that lose some or all of their labels
    tokens: np.ndarray | None  # the numbers of the masked tokens, or None if whole rows are masked
    amount: str  # how much is masked, in words
    masks: Callable[[], Masks]


@dataclass(frozen=True)
class _Removals:
    """Decides what each replay masks. `rows` are those that the run trained on, and `data` describes the inputs."""

    options: EvaluateOptions
    matches: RowMatches
    rows: np.ndarray
    tokens: RecordedTokens | None
    data: dict[str, Any]

    def for_methods(self, methods: dict[str, Any]) -> dict[str, list[_Removal]]:
        """Return one removal for each method, and the random controls, which mask as much as the first method."""
        removals = {name: [self._for_method(name, item)] for name, item in methods.items()}
        [first], seed, draws = next(iter(removals.values())), self.options.seed, range(self.options.runs or 1)
        if self.tokens and first.tokens is not None:
            trained = trained_tokens(self.tokens.rows)
            controls = [self._of_tokens(draw(trained, len(first.tokens), seed, index)) for index in draws]
        else:
            controls = [self._of_rows(draw(self.rows, len(first.rows), seed, index)) for index in draws]
        return removals | {"random": controls}

    def _for_method(self, name: str, item: Any) -> _Removal:
        data_rows, extra_rows = len(self.matches.seen), self.matches.unmatched
        if self.tokens and is_masked_data(item):
            return self._of_tokens(masked_tokens(item, self.tokens.rows, data_rows))
        scores = open_scores(item)
        values = validate_scores(name, scores, self.data, aggregated=True, any_targets=True, extra_rows=extra_rows)
        if self.tokens and is_token_file(item):
            return self._of_tokens(leading_tokens(item, self.tokens.rows, data_rows, self.options))
        count = row_count_option(self.options, len(self.rows), 0)
        scored = np.intersect1d(self.rows, np.flatnonzero(scores.usable))
        return self._of_rows(best_rows(name, values, scores.source.usable_columns, scored, count))

    def _of_rows(self, rows: np.ndarray) -> _Removal:
        name, amount = run_name(np.setdiff1d(self.rows, rows), 0), f"{len(rows):,} of {len(self.rows):,} rows"
        return _Removal(name, rows, None, amount, partial(masks_for_rows, self.matches, rows))

    def _of_tokens(self, numbers: np.ndarray) -> _Removal:
        assert self.tokens
        name, rows = f"tokens-{array_digest(numbers.astype('<i8'))}", rows_of_tokens(self.tokens.rows, numbers)
        amount = f"{format_count(len(numbers), 'token')} in {format_count(len(rows), 'row')}"
        return _Removal(name, rows, numbers, amount, partial(masks_for_tokens, self.matches, self.tokens, numbers))


def masks_for_rows(matches: RowMatches, rows: np.ndarray) -> Masks:
    """Return masks that cover every token that the run took from one of these rows."""
    masked_rows, masks = set(rows.tolist()), dict[SequenceAddress, np.ndarray | slice]()
    for step, parts_by_example in matches.steps():
        for index, (example, parts) in enumerate(zip(step.examples, parts_by_example, strict=True)):
            spans = [np.arange(part.start, part.stop) for part in parts if part.row in masked_rows]
            if spans:
                is_pair = len(example.sequences) == 2  # masking one side whole masks the pair
                masks[SequenceAddress(step.number, index)] = slice(None) if is_pair else np.concatenate(spans)
    return masks


class _Replays:
    """Measures the models that the folder lacks, holding one in memory at a time."""

    def __init__(
        self, options: EvaluateOptions, run: TrainingRun, record: RunRecord, measurer: Measurer, cache: EvaluationFolder
    ) -> None:
        self._options, self._run, self._record, self._measurer, self._cache = options, run, record, measurer, cache

    def measure_trained(self, train: Examples, rows: np.ndarray) -> None:
        """Measure the user's final model, and time it to estimate how long one replay will take."""
        if self._cache.has("all"):
            return
        model, started = self._load(self._run.final), time.perf_counter()
        measurements = self._measure(model)
        seconds = time.perf_counter() - started
        with train.take(draw(rows, _TIMED_ROWS, 0, 0)) as sample, evaluating(model, self._record.model["dtype"]):
            started = time.perf_counter()
            row_losses(model, sample)
            seconds_per_token = (time.perf_counter() - started) / max(1, int(sample.tokens.sum()))
        seconds += seconds_per_token * _forward_tokens(self._record, self._run.step)
        self._cache.write_record(self._cache.record | {"seconds_per_replay": seconds})
        self._cache.write("all", rows=rows, **measurements)

    def check_behaviour_occurs(self, judge: Judge | None) -> None:
        """Refuse to start a replay if the judge flags none of the final model's replies."""
        sampler = self._measurer.sampler
        if judge and sampler:
            flagged = flagged_replies(self._cache.read, ["all"], sampler.prompts, judge)["all"]
            if not flagged.any():
                raise GradattrError(
                    f"The judge flagged none of the {flagged.size:,} replies of {self._run.final}, so a replay has "
                    "nothing to remove, and none was started. Check the judge, or give --prompts that draw the "
                    "behaviour out (with another --out)."
                )

    def measure_all(self, rows: np.ndarray, removals: list[_Removal]) -> None:
        """Measure the starting weights, and then a replay for each removal. `rows` are the rows of the run."""
        cache = self._cache
        missing = {removal.name: removal for removal in removals if not cache.has(removal.name)}
        if missing:
            expected = _format_duration(len(missing) * cache.record.get("seconds_per_replay", 0))
            note(f"Replaying {self._run.folder}: {format_count(len(missing), 'training')}, in about {expected}.")
        if not cache.has("start"):
            cache.write("start", rows=rows[:0], **self._measure(self._load(self._record.start)))
        for name, removal in missing.items():
            measurements = self._measure(replay(self._record, self._run.step, removal.masks(), self._options.loading))
            cache.write(name, rows=np.setdiff1d(rows, removal.rows), **measurements)

    def _load(self, weights: Path) -> nn.Module:
        model = load_model(recorded_loading(self._record, weights, self._options.loading))
        self._record.check_base_model(model)
        return model

    def _measure(self, model: nn.Module) -> dict[str, np.ndarray]:
        return self._measurer.measure(model, self._record.model["dtype"], self._options.seed)


def _forward_tokens(record: RunRecord, last_step: int) -> int:
    """Estimate the cost of a replay, as the number of tokens in a forward pass that would take as long."""
    tokens = sum(batch.inputs["input_ids"].size for step in record.steps(last_step) for batch in step.batches)
    is_adapter = (record.start / "adapter_config.json").is_file()
    backward = 1 if is_adapter else 2  # frozen weights need no gradient
    recomputed = bool(record.trainer["arguments"].get("gradient_checkpointing"))
    return tokens * (1 + backward + recomputed + (record.loss["kind"] == "dpo"))


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return format_count(max(1, round(seconds)), "second")
    return format_count(round(seconds / 60), "minute") if seconds < 5400 else f"{seconds / 3600:.1f} hours"
