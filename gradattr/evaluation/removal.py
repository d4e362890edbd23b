"""Retraining without the rows that lead, beside retraining without BM25's and without random ones."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.scores import Scores
from gradattr.config.train import EvaluateOptions
from gradattr.data import rows_from_objects
from gradattr.data.validation import capture_notes
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import bm25, draw
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.experiment import Experiment, ExperimentData, open_experiment, read_sets, rows_for_other
from gradattr.evaluation.known_settings import describe_training
from gradattr.evaluation.measuring import Measurer
from gradattr.evaluation.methods import (
    best_rows,
    checked_values,
    open_methods,
    reported_targets,
    rows_taken,
    run_name,
)
from gradattr.evaluation.outcomes import Runs, behaviour_of, flagged_replies, other_losses
from gradattr.evaluation.results import Evaluation
from gradattr.evaluation.sampling.judges import Judge, open_judge
from gradattr.store.source_rows import SourceRows
from gradattr.utils.console import format_count, note

_RUNS = 4
ALL_ROWS = "all rows"


def measure_removal(options: EvaluateOptions, given: set[str]) -> Evaluation:
    truth, methods = EvaluationFolder(Path(str(options.out)), "removal"), open_methods(options.scores)
    repeats = range(options.runs or _RUNS)
    judge = open_judge(options.judging, options.loading) if options.judging.given else None
    with read_sets(options, given, truth) as sets:
        count, reported = rows_taken(options, len(sets.rows), 0), reported_targets(options, sets.usable_targets())
        removed = {}
        for name, method in methods.items():
            values = checked_values(name, method, sets.records(), aggregated=True, any_targets=True)
            removed[name] = best_rows(
                name, values, method.source.usable_columns, sets.rows[method.usable[sets.rows]], count
            )
        with open_experiment(sets, truth, {}, {}) as experiment:
            note(describe_training(sets.options))
            experiment.keep_untrained()
            experiment.keep_runs({run_name(sets.rows, 0): (sets.rows, 0)})
            words, query = _word_matches(options, experiment, methods, judge)
            removed["bm25"] = best_rows("bm25", words[:, None], np.ones(1, bool), sets.rows, count)
            left_out = {ALL_ROWS: [sets.rows[:0]] * len(repeats)} | {
                name: [own] * len(repeats) for name, own in removed.items()
            }
            left_out["random"] = [draw(sets.rows, count, options.seed, repeat) for repeat in repeats]
            runs = {
                name: [(np.setdiff1d(sets.rows, rows), at) for at, rows in enumerate(own)]
                for name, own in left_out.items()
            }
            experiment.keep_runs({run_name(*run): run for own in runs.values() for run in own})
        del experiment  # a judge may need its model's memory
    names = {method: [run_name(*run) for run in own] for method, own in runs.items()}
    ever_removed = np.concatenate([rows for draws in left_out.values() for rows in draws])
    lines = [
        f"Trained {len(repeats):,} times without each method's {format_count(count, 'row')} of {len(sets.rows):,}. "
        f"BM25 looks for {query}.",
        describe_training(sets.options),
    ]
    return removal_result(options, truth, names, sets.measurer, judge, reported, sets.rows, ever_removed, lines)


def removal_result(
    options: EvaluateOptions,
    truth: EvaluationFolder,
    names: Runs,
    measurer: Measurer,
    judge: Judge | None,
    reported: np.ndarray,
    rows: np.ndarray,
    ever_removed: np.ndarray,
    lines: list[str],
) -> Evaluation:
    """The report on the models in `truth`. `rows` were trained on, and `lines` say how."""
    methods = [name for name in names if name != ALL_ROWS]
    scored = [name for name in methods if name not in ("bm25", "random")]
    names = {**names, "untrained": ["start"]}
    kept, which = np.isfinite(truth.read("start", "other")), "of --other"
    if options.other is None:
        spared = kept & ~np.isin(rows_for_other(rows, options.seed), ever_removed)
        kept, which = (spared, "that all models were trained on") if spared.any() else (kept, "of --data")
    other = other_losses(truth.read, names, ALL_ROWS, kept, which)
    against = [ALL_ROWS, "random", *(scored[:1] if len(scored) > 1 else [])]
    result = behaviour_of(truth.read, names, against, measurer.sampler, judge, reported, other)
    result.lines += [*lines, _shares_undone(result, methods)]
    return result


def _shares_undone(result: Evaluation, methods: list[str]) -> str:
    change = result.difference(ALL_ROWS, "untrained")
    if change.low <= 0 <= change.high:
        return "The interval of training's own effect includes 0. More prompts or targets would narrow it."
    shares = (f"{name} {-result.difference(name, ALL_ROWS).value / change.value:.0%}" for name in methods)
    return f"Share of training's effect that is undone: {', '.join(shares)}."


def _word_matches(
    options: EvaluateOptions, experiment: Experiment, methods: Mapping[str, Scores], judge: Judge | None
) -> tuple[np.ndarray, str]:
    """Each row's BM25 score, and what for. Where they can be found, it gets the very targets that the scores had."""
    sets, (name, first) = experiment.sets, next(iter(methods.items()))
    source = first.source
    if source.targets and all(side.data for side in source.targets):
        with suppress(GradattrError):
            queries = [SourceRows(side, None, "--target").rows for side in source.targets]
            weights = source.method.weights or [1.0] * len(queries)
            return sum(
                weight * _mean_bm25(sets, rows, options) for weight, rows in zip(weights, queries, strict=True)
            ), f"the targets of {name}"  # type: ignore[return-value]
    if options.target is not None:
        return bm25(sets.train, sets.targets)[:, sets.usable_targets()].mean(axis=1), "the rows of --target"
    assert judge and sets.measurer.sampler
    prompts, run = sets.measurer.sampler.prompts, run_name(sets.rows, 0)
    flagged = flagged_replies(experiment.truth.read, [run], prompts, judge)[run]
    replies = json.loads(str(experiment.truth.read(run, "replies")))
    if not flagged.any():
        note("The model trained on all rows gave no flagged reply, so BM25 looks for all of its replies.")
    rows = [prompts[at].with_reply(replies[at][sample]) for at, sample in np.argwhere(flagged | (not flagged.any()))]
    return _mean_bm25(sets, rows_from_objects(rows), options), "the flagged replies after training on all rows"


def _mean_bm25(sets: ExperimentData, rows: Any, options: EvaluateOptions) -> np.ndarray:
    with capture_notes(), sets.row_tokenizer(rows, options.target_tokens) as queries:
        return bm25(sets.train, queries).mean(axis=1)
