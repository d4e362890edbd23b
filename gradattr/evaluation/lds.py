"""The linear datamodeling score: how well scores predict retraining on random subsets."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from gradattr.attribution.scores import Scores
from gradattr.config.train import EvaluateOptions
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import CHECKPOINT, EvaluationFolder
from gradattr.evaluation.methods import checked_values, open_methods, reference_method, reported_targets, subset_size
from gradattr.evaluation.results import Estimate, Evaluation, Measurements, resamples
from gradattr.store.shard import spans
from gradattr.utils.console import format_count

_READING = {"out", "scores", "report_on", "runs"}  # with no other option, nothing is trained
_LDS_RUNS, _LDS_FRACTION, _LDS_REPEATS = 64, 0.5, 8


def measure_lds(options: EvaluateOptions, given: set[str]) -> Evaluation:
    """How well summed scores rank the models that were retrained on random subsets."""
    truth, methods = EvaluationFolder(Path(str(options.out)), "lds"), open_methods(options.scores)
    runs = options.runs or truth.record.get("runs", _LDS_RUNS)
    names = [f"subset-{number}" for number in range(runs)]
    if given - _READING:
        truth = _retrain_subsets(options, given, truth, names, methods)
    elif not truth.record:
        raise GradattrError(f"{truth.folder} holds no retraining yet. Give --model, --data and --target to make it.")
    elif (done := next((at for at, name in enumerate(names) if not truth.has(name)), runs)) < runs:
        raise GradattrError(
            f"{truth.folder} holds {done} of {runs} subsets. Go on with --model, --data, --target and the training "
            "options as before" + (f", or use these alone with --runs {done}." if done > 1 else ".")
        )
    scores = {name: checked_values(name, method, truth.record, aggregated=False) for name, method in methods.items()}
    scores |= {name: truth.read("baselines", name) for name in ("bm25", "hidden")}
    scores["random"] = np.random.RandomState(truth.record["settings"]["seed"]).standard_normal(scores["bm25"].shape)
    start, end = truth.read("start", "losses"), truth.read("all", "losses")
    reported = reported_targets(options, np.isfinite(start))
    subsets = [truth.read(name, "rows") for name in names]
    losses_ST = np.stack([truth.read(name, "losses")[reported] for name in names])
    if (still := int((np.ptp(losses_ST, axis=0) == 0).sum())) == reported.sum():
        raise GradattrError("Every subset gave the same losses, so there is nothing to predict. Raise --lr.")
    predicted = {
        name: np.stack([values[rows][:, reported].sum(axis=0, dtype=np.float64) for rows in subsets])
        for name, values in scores.items()
    }
    lines = [
        f"Linear datamodeling score on {format_count(int(reported.sum()), 'target')}, over {runs:,} subsets of "
        f"{format_count(len(subsets[0]), 'row')}. Higher is better; ± is a 95% interval.",
        f"Training on all rows takes their mean loss from {start[reported].mean():.4f} to {end[reported].mean():.4f}. "
        f"Between subsets, a target's loss varies by {losses_ST.std(axis=0, ddof=1).mean():.4f} (standard deviation).",
        f"The model trained on all rows is {truth.folder / CHECKPOINT}.",
    ]
    if still:
        lines.append(f"No subset moved the loss of {format_count(still, 'target')}, for which every method scores 0.")
    if agreement := _agreement(truth, names, reported):
        value, margin = agreement.value, agreement.high - agreement.value
        lines.append(
            f"Two retrainings of a subset, with its rows in different orders, agree at {value:.4f} ± {margin:.4f}. "
            f"Scores that do not know the order can reach about its square root, {max(value, 0) ** 0.5:.2f}."
        )
    against = ["bm25", "hidden", *reference_method(methods)]
    return Evaluation(rank_correlations(predicted, -losses_ST), "LDS", against, lines, agreement)


def _agreement(truth: EvaluationFolder, names: list[str], reported: np.ndarray) -> Estimate | None:
    """The LDS that a second retraining would get as a method, over the subsets that have one."""
    twice = [name for name in names if truth.has(_repeat_of(name))]
    if len(twice) < 2:
        return None
    first_ST = np.stack([truth.read(name, "losses")[reported] for name in twice])
    second_ST = np.stack([truth.read(_repeat_of(name), "losses")[reported] for name in twice])
    return rank_correlations({"second": second_ST}, first_ST)["second"].estimate()


def rank_correlations(predicted: Mapping[str, np.ndarray], actual_ST: np.ndarray) -> dict[str, Measurements]:
    """Spearman's correlation over S subsets for each of T targets. It is 0 where either side is constant."""
    runs = len(actual_ST)
    found: dict[str, list[np.ndarray]] = {name: [] for name in predicted}
    picks_BS = np.vstack([np.arange(runs), resamples(runs)])
    for start, stop in spans(len(picks_BS), 8 * actual_ST.size):
        ranks_BTS = _unit_ranks(actual_ST, picks_BS[start:stop])
        for name, own_ST in predicted.items():
            found[name].append((ranks_BTS * _unit_ranks(own_ST, picks_BS[start:stop])).sum(axis=2))
    joined = {name: np.concatenate(own) for name, own in found.items()}
    return {name: Measurements(own_BT[0], own_BT[1:], runs) for name, own_BT in joined.items()}


def _unit_ranks(values_ST: np.ndarray, picks_BS: np.ndarray) -> np.ndarray:
    ranks_BTS = rankdata(values_ST[picks_BS].swapaxes(1, 2), axis=2) - (len(values_ST) + 1) / 2
    lengths = np.linalg.norm(ranks_BTS, axis=2, keepdims=True)
    return ranks_BTS / np.where(lengths > 0, lengths, 1)


def _retrain_subsets(
    options: EvaluateOptions, given: set[str], truth: EvaluationFolder, names: list[str], methods: Mapping[str, Scores]
) -> EvaluationFolder:
    options.require_sets("lds")
    # Imported late, so that a finished folder is read without waiting for torch.
    from gradattr.evaluation.experiment import open_experiment, read_sets

    fraction = None if options.drop_fraction else options.fraction or _LDS_FRACTION
    # None where unused, which is how earlier releases' folders read.
    subsets = {"drop_fraction": options.drop_fraction, "fraction": fraction, "zero_weight": options.zero_weight or None}
    # A folder that has begun is given no repeats that it did not ask for.
    repeats = min(truth.record.get("repeats", 0) if truth.record else _LDS_REPEATS, len(names))
    repeats = repeats if options.repeats is None else options.repeats
    with read_sets(options, given, truth) as sets:
        if fraction:
            count = subset_size(len(sets.rows), fraction)
        else:
            count = len(sets.rows) - subset_size(len(sets.rows), options.drop_fraction or 0, "--drop-fraction")
        reported_targets(options, sets.usable_targets())
        for name, method in methods.items():
            checked_values(name, method, sets.records(), aggregated=False)
        with open_experiment(sets, truth, subsets, {"runs": len(names), "repeats": repeats}) as experiment:
            experiment.keep_baselines(trained=True)
            runs = {name: (draw(sets.rows, count, options.seed, at), 0) for at, name in enumerate(names)}
            runs |= {_repeat_of(name): (runs[name][0], 1) for name in names[:repeats]}
            experiment.keep_runs(runs, zero_weight=options.zero_weight)
            return experiment.truth


def _repeat_of(name: str) -> str:
    return f"{name}-again"
