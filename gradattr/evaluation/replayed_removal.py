"""`evaluate removal --follow`: replays a recorded training run with each method's top rows or tokens masked.

The user's final model serves as the one trained on all rows, and replays with random rows or tokens masked are
the control.
"""

import math
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from torch import nn

from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.model import ModelOptions
from gradattr.config.train import EvaluateOptions
from gradattr.data import Examples, open_rows
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.measuring import Measurer, evaluating, has_loss, row_losses
from gradattr.evaluation.methods import reported_targets
from gradattr.evaluation.outcomes import flagged_replies
from gradattr.evaluation.removal import ALL_ROWS, removal_result
from gradattr.evaluation.results import Evaluation
from gradattr.evaluation.token_removal import choose_removals
from gradattr.models import load_model, load_tokenizer
from gradattr.store.serialization import array_digest
from gradattr.training.matching.rows import match_rows
from gradattr.training.record.identity import weights_digest
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import open_run
from gradattr.training.replay import check_replayable, recorded_loading, replay
from gradattr.utils.console import format_count, note

_TIMED_ROWS = 16


def measure_replayed_removal(options: EvaluateOptions) -> Evaluation:
    """Replay the run once for each method and each random control, and report the results."""
    cache = EvaluationFolder(Path(str(options.out)), "removal")
    run = open_run(str(options.follow))
    record = run.record
    if record is None:
        raise GradattrError(
            f"--follow {options.follow} {run.remark}, so it cannot be replayed. Train with gradattr.Recorder, or give "
            "--model and the training options in place of --follow."
        )
    check_replayable(record)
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
        measurer = measurer.with_default_rows(train, measurable, options.seed, stack)
        assert measurer.targets is not None
        reported_targets(options, has_loss(measurer.targets))  # refuses a wrong --report-on before any training
        data = {"data": train.record(), "target": measurer.targets.record() | {"rows": len(measurer.targets)}}
        recorded = stack.enter_context(RecordedTokens(matches, train, tokenizer.tokenizer))
        removals = choose_removals(options, recorded.rows, rows, data)

        stack.enter_context(cache.claimed())
        cache.check(cache.RECORD)
        settings = {"run": [record.run_id, run.step, weights_digest(run.final)], "seed": options.seed}
        settings |= {"dtype": record.model["dtype"], "data": array_digest(train.hashes)} | measurer.identity()
        if cache.record:
            cache.check_settings(cache.record["settings"], settings)
        else:
            cache.write_record({"measure": "removal", "settings": settings} | data)

        def measure(model: nn.Module) -> dict[str, np.ndarray]:
            return measurer.measure(model, record.model["dtype"], options.seed)

        if not cache.has("all"):
            model, started = _load(record, run.final, options.loading), time.perf_counter()
            cache.save("all", rows=measurable, **measure(model))
            seconds = time.perf_counter() - started + _training_seconds(model, record, run.step, train, measurable)
            cache.write_record(cache.record | {"seconds_per_replay": seconds})
            del model  # only one model is in memory at a time
        if measurer.judge and not flagged_replies(cache.read, ["all"], measurer)["all"].any():
            raise GradattrError(
                f"The judge flagged none of the replies of {run.final}, so there is nothing to remove, and no replay "
                "was started. Check the judge, or give --prompts that bring out the behaviour, with another --out."
            )
        missing = {each.name: each for draws in removals.values() for each in draws if not cache.has(each.name)}
        if missing:
            minutes = format_count(math.ceil(len(missing) * cache.record.get("seconds_per_replay", 1) / 60), "minute")
            note(f"Replaying {run.folder}: {format_count(len(missing), 'training')}, in about {minutes}.")
        if not cache.has("start"):
            cache.save("start", rows=rows[:0], **measure(_load(record, record.start, options.loading)))
        for name, removal in missing.items():
            measurements = measure(replay(record, run.step, removal.masks(matches, recorded), options.loading))
            cache.save(name, rows=np.setdiff1d(rows, removal.rows), **measurements)

    names = {ALL_ROWS: ["all"]} | {name: [removal.name for removal in draws] for name, draws in removals.items()}
    ever_masked = np.concatenate([removal.rows for draws in removals.values() for removal in draws])
    final = run.final.relative_to(Path.cwd()) if run.final.is_relative_to(Path.cwd()) else run.final
    amounts = ", ".join(f"{draws[0]} for {name}" for name, draws in removals.items())
    lines = [
        f'"{ALL_ROWS}" is your model, {final}, and "untrained" is the model that its run started from.',
        f"The other lines replay the run's {format_count(run.step, 'step')} with these masked: {amounts}.",
    ]
    return removal_result(options, cache, names, measurer, measurable, ever_masked, lines)


def _load(record: RunRecord, weights: Path, loading: ModelOptions) -> nn.Module:
    model = load_model(recorded_loading(record, weights, loading))
    record.check_base_model(model)
    return model


def _training_seconds(model: nn.Module, record: RunRecord, last_step: int, train: Examples, rows: np.ndarray) -> float:
    """Estimate how long one replay takes, from the time of a forward pass over a few of the training `rows`."""
    with train.take(draw(rows, _TIMED_ROWS, 0, 0)) as sample, evaluating(model, record.model["dtype"]):
        started = time.perf_counter()
        row_losses(model, sample)
        seconds_per_token = (time.perf_counter() - started) / max(1, int(sample.tokens.sum()))
    tokens = sum(batch.inputs["input_ids"].size for step in record.steps(last_step) for batch in step.batches)
    is_adapter = (record.start / "adapter_config.json").is_file()
    backward = 1 if is_adapter else 2  # frozen weights need no gradient
    recomputed = bool(record.trainer["arguments"].get("gradient_checkpointing"))
    return seconds_per_token * tokens * (1 + backward + recomputed + (record.loss["kind"] == "dpo"))
