"""`evaluate removal --follow`: replays a recorded training run with each method's top rows masked out of the loss.

The user's final model serves as the one trained on all rows, and replays with random rows masked are the control.
"""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from torch import nn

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
    open_methods,
    reported_targets,
    row_count_option,
    run_name,
    validate_scores,
)
from gradattr.evaluation.outcomes import flagged_replies
from gradattr.evaluation.removal import ALL_ROWS, removal_result
from gradattr.evaluation.results import Evaluation
from gradattr.evaluation.sampling.judges import Judge, open_judge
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
    cache, methods = EvaluationFolder(Path(str(options.out)), "removal"), open_methods(options.scores)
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
        count = row_count_option(options, len(rows), 0)
        measurer = with_training_rows(measurer, train, measurable, options.seed, stack)
        assert measurer.targets is not None
        reported = reported_targets(options, has_loss(measurer.targets))
        data = {"data": train.record(), "target": measurer.targets.record() | {"rows": len(measurer.targets)}}

        masked = {}
        for name, method in methods.items():
            values = validate_scores(
                name, method, data, aggregated=True, any_targets=True, extra_rows=matches.unmatched
            )
            scored = np.intersect1d(rows, np.flatnonzero(method.usable))
            masked[name] = [best_rows(name, values, method.source.usable_columns, scored, count)]
        masked["random"] = [draw(rows, count, options.seed, number) for number in range(options.runs or 1)]
        kept = {name: [np.setdiff1d(rows, masked_rows) for masked_rows in draws] for name, draws in masked.items()}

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
        replays.measure_all(matches, rows, [remaining for draws in kept.values() for remaining in draws])

    names = {ALL_ROWS: ["all"]} | {
        name: [run_name(remaining, 0) for remaining in draws] for name, draws in kept.items()
    }
    ever_masked = np.concatenate([masked_rows for draws in masked.values() for masked_rows in draws])
    lines = [
        f'"{ALL_ROWS}" is your model, {run.final}. The others replay its {format_count(run.step, "step")} with each '
        f"method's {format_count(count, 'row')} of {len(rows):,} masked."
    ]
    return removal_result(options, cache, names, measurer, judge, reported, measurable, ever_masked, lines)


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

    def measure_all(self, matches: RowMatches, rows: np.ndarray, subsets: list[np.ndarray]) -> None:
        """Measure the starting weights. Then, for each subset of `rows`, replay with the other rows masked."""
        cache = self._cache
        named = {run_name(subset, 0): subset for subset in subsets}
        missing = {name: subset for name, subset in named.items() if not cache.has(name)}
        if missing:
            expected = _format_duration(len(missing) * cache.record.get("seconds_per_replay", 0))
            note(f"Replaying {self._run.folder}: {format_count(len(missing), 'training')}, in about {expected}.")
        if not cache.has("start"):
            cache.write("start", rows=rows[:0], **self._measure(self._load(self._record.start)))
        for name, subset in missing.items():
            masks = masks_for_rows(matches, np.setdiff1d(rows, subset))
            measurements = self._measure(replay(self._record, self._run.step, masks, self._options.loading))
            cache.write(name, rows=subset, **measurements)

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
