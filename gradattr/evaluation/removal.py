"""`evaluate removal`: retrains without each method's top rows, to see whether a behaviour goes away.

The baselines leave out BM25's top rows and random rows. With --follow, replayed_removal.py is used instead.
"""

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
from gradattr.evaluation.experiment import Experiment, ExperimentData, open_experiment, read_experiment_data
from gradattr.evaluation.known_settings import describe_training
from gradattr.evaluation.measuring import Measurer, default_other_rows
from gradattr.evaluation.methods import (
    best_rows,
    open_methods,
    reported_targets,
    row_count_option,
    run_name,
    validate_scores,
)
from gradattr.evaluation.outcomes import Runs, behaviour_result, flagged_replies, other_losses
from gradattr.evaluation.results import Evaluation
from gradattr.store.source_rows import SourceRows
from gradattr.utils.console import format_count, note

_RUNS = 4
ALL_ROWS = "all rows"


def measure_removal(options: EvaluateOptions, keys_set: set[str]) -> Evaluation:
    """Train without each method's rows, and report the results. `keys_set` names the options that the user set."""
    cache, methods = EvaluationFolder(Path(str(options.out)), "removal"), open_methods(options.scores)
    repeats = range(options.runs or _RUNS)
    with read_experiment_data(options, keys_set, cache) as data:
        count = row_count_option(options, len(data.rows), 0)
        reported_targets(options, data.usable_targets())  # refuses a wrong --report-on before any training
        removed = {}
        for name, method in methods.items():
            values = validate_scores(name, method, data.records(), aggregated=True, any_targets=True)
            removed[name] = best_rows(
                name, values, method.source.usable_columns, data.rows[method.usable[data.rows]], count
            )
        with open_experiment(data, cache, {}, {}) as experiment:
            note(describe_training(data.options))
            experiment.measure_untrained()
            experiment.train_missing({run_name(data.rows, 0): (data.rows, 0)})
            bm25_scores, query = _bm25_baseline(options, experiment, methods)
            removed["bm25"] = best_rows("bm25", bm25_scores[:, None], np.ones(1, bool), data.rows, count)
            # For each method, the rows that each repeat leaves out.
            left_out = {ALL_ROWS: [data.rows[:0]] * len(repeats)}
            left_out |= {name: [rows] * len(repeats) for name, rows in removed.items()}
            left_out["random"] = [draw(data.rows, count, options.seed, repeat) for repeat in repeats]
            names = experiment.train_methods(
                {name: [np.setdiff1d(data.rows, rows) for rows in draws] for name, draws in left_out.items()}
            )
        del experiment  # a judge may need its model's memory
    ever_removed = np.concatenate([rows for draws in left_out.values() for rows in draws])
    lines = [
        f"Trained {len(repeats):,} times without each method's {format_count(count, 'row')} of {len(data.rows):,}. "
        f"BM25 uses {query} as queries.",
        describe_training(data.options),
    ]
    return removal_result(options, cache, names, data.measurer, data.rows, ever_removed, lines)


def removal_result(
    options: EvaluateOptions,
    cache: EvaluationFolder,
    names: Runs,
    measurer: Measurer,
    rows: np.ndarray,
    ever_removed: np.ndarray,
    lines: list[str],
) -> Evaluation:
    """Build the result from the cached models. `rows` are the training rows, and `lines` describe the training."""
    methods = [name for name in names if name != ALL_ROWS]
    scored = [name for name in methods if name not in ("bm25", "random")]
    names = {**names, "untrained": ["start"]}
    measured, description = np.isfinite(cache.read("start", "other")), "of --other"
    if options.other is None:
        never_removed = measured & ~np.isin(default_other_rows(rows, options.seed), ever_removed)
        if never_removed.any():
            measured, description = never_removed, "that all models were trained on"
        else:
            description = "of --data"
    against = [ALL_ROWS, "random", *(scored[:1] if len(scored) > 1 else [])]
    result = behaviour_result(options, cache.read, names, against, measurer)
    result.loss = other_losses(cache.read, names, ALL_ROWS, measured, description)
    result.lines += [*lines, _shares_undone(result, methods)]
    return result


def _shares_undone(result: Evaluation, methods: list[str]) -> str:
    """Return a sentence that says how much of the effect of training each method's removal undid."""
    change = result.difference(ALL_ROWS, "untrained")
    if change.low <= 0 <= change.high:
        return "The effect of training itself is not clearly different from 0. Add prompts or targets to measure it."
    shares = (f"{name} {-result.difference(name, ALL_ROWS).value / change.value:.0%}" for name in methods)
    return f"Share of training's effect that is undone: {', '.join(shares)}."


def _bm25_baseline(
    options: EvaluateOptions, experiment: Experiment, methods: Mapping[str, Scores]
) -> tuple[np.ndarray, str]:
    """Return each row's BM25 score, and a description of the queries.

    The queries are the targets of the first method's scores if those can still be read. Otherwise they are the rows of
    --target, or else the flagged replies of the model that was trained on all rows.
    """
    data = experiment.data
    name = next(iter(methods))
    source = methods[name].source
    if source.targets and all(row_set.data for row_set in source.targets):
        with suppress(GradattrError):
            queries = [SourceRows(row_set, None, "--target").rows for row_set in source.targets]
            weights = source.method.weights or [1.0] * len(queries)
            parts = [weight * _mean_bm25(data, rows, options) for weight, rows in zip(weights, queries, strict=True)]
            return np.sum(parts, axis=0), f"the targets of {name}"
    if options.target is not None:
        return bm25(data.train, data.targets)[:, data.usable_targets()].mean(axis=1), "the rows of --target"
    assert data.measurer.sampler
    prompts, run = data.measurer.sampler.prompts, run_name(data.rows, 0)
    flagged = flagged_replies(experiment.cache.read, [run], data.measurer)[run]
    replies = json.loads(str(experiment.cache.read(run, "replies")))
    if not flagged.any():
        note("The model trained on all rows gave no flagged reply, so BM25 uses all of its replies.")
        flagged = np.ones_like(flagged)
    rows = [prompts[index].with_reply(replies[index][sample]) for index, sample in np.argwhere(flagged)]
    return _mean_bm25(data, rows_from_objects(rows), options), "the flagged replies after training on all rows"


def _mean_bm25(data: ExperimentData, rows: Any, options: EvaluateOptions) -> np.ndarray:
    with capture_notes(), data.row_tokenizer(rows, options.target_tokens) as queries:
        return bm25(data.train, queries).mean(axis=1)
