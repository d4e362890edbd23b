"""`evaluate lds`: the linear datamodeling score, which is how well scores predict the results of retraining.

One model is trained on each of many random subsets of the rows. For each target, a method predicts how well a model
does by summing its scores over that model's subset. The LDS is the rank correlation between those predictions and the
negated losses, averaged over the targets. In array names, S counts subsets, T targets, and B bootstrap resamples.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from gradattr.attribution.scores import Scores
from gradattr.config.train import EvaluateOptions
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import CHECKPOINT, EvaluationFolder
from gradattr.evaluation.methods import open_methods, reference_method, reported_targets, subset_size, validate_scores
from gradattr.evaluation.results import Estimate, Evaluation, Measurements, resamples
from gradattr.store.shard import spans
from gradattr.utils.console import format_count

_READ_ONLY_OPTIONS = {"out", "scores", "report_on", "runs"}  # with no other option, nothing is trained
_LDS_RUNS, _LDS_FRACTION, _LDS_REPEATS = 64, 0.5, 8


def measure_lds(options: EvaluateOptions, keys_set: set[str]) -> Evaluation:
    """Train the missing subsets, and compute the LDS of each method. `keys_set` names the options that were set."""
    cache, methods = EvaluationFolder(Path(str(options.out)), "lds"), open_methods(options.scores)
    runs = options.runs or cache.record.get("runs", _LDS_RUNS)
    names = [f"subset-{number}" for number in range(runs)]
    if keys_set - _READ_ONLY_OPTIONS:
        cache = _retrain_subsets(options, keys_set, cache, names, methods)
    elif not cache.record:
        raise GradattrError(f"{cache.folder} has no trained subsets yet. Give --model, --data and --target.")
    elif not all(map(cache.has, names)):
        done = [cache.has(name) for name in names].index(False)
        raise GradattrError(
            f"{cache.folder} holds {done} of {runs} subsets. Resume with --model, --data, --target and the training "
            "options as before" + (f", or use only the finished ones with --runs {done}." if done > 1 else ".")
        )
    scores = {name: validate_scores(name, method, cache.record, aggregated=False) for name, method in methods.items()}
    scores |= {name: cache.read("baselines", name) for name in ("bm25", "hidden")}
    scores["random"] = np.random.RandomState(cache.record["settings"]["seed"]).standard_normal(scores["bm25"].shape)
    start, end = cache.read("start", "losses"), cache.read("all", "losses")
    reported = reported_targets(options, np.isfinite(start))
    subsets = [cache.read(name, "rows") for name in names]
    losses_ST = np.stack([cache.read(name, "losses")[reported] for name in names])
    constant_targets = int((np.ptp(losses_ST, axis=0) == 0).sum())
    if constant_targets == reported.sum():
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
        f"The model trained on all rows is {cache.folder / CHECKPOINT}.",
    ]
    if constant_targets:
        lines.append(
            f"No subset moved the loss of {format_count(constant_targets, 'target')}, for which every method scores 0."
        )
    agreement = _agreement(cache, names, reported)
    if agreement:
        value, margin = agreement.value, agreement.high - agreement.value
        lines.append(
            f"Two retrainings of a subset, with its rows in different orders, agree at {value:.4f} ± {margin:.4f}. "
            f"A method that ignores the order can reach about the square root of that, {max(value, 0) ** 0.5:.2f}."
        )
    against = ["bm25", "hidden", *reference_method(methods)]
    return Evaluation(rank_correlations(predicted, -losses_ST), "LDS", against, lines, agreement)


def _agreement(cache: EvaluationFolder, names: list[str], reported: np.ndarray) -> Estimate | None:
    """Return how well two trainings on the same subsets agree, which limits the LDS that any method can reach."""
    repeated = [name for name in names if cache.has(_repeat_of(name))]
    if len(repeated) < 2:
        return None
    first_ST = np.stack([cache.read(name, "losses")[reported] for name in repeated])
    second_ST = np.stack([cache.read(_repeat_of(name), "losses")[reported] for name in repeated])
    return rank_correlations({"second": second_ST}, first_ST)["second"].estimate()


def rank_correlations(predicted: Mapping[str, np.ndarray], actual_ST: np.ndarray) -> dict[str, Measurements]:
    """Compute Spearman's correlation over the subsets for each target. It is 0 where either input is constant."""
    runs = len(actual_ST)
    correlations: dict[str, list[np.ndarray]] = {name: [] for name in predicted}
    # The first "resample" is the subsets as they are.
    picks_BS = np.vstack([np.arange(runs), resamples(runs)])
    for start, stop in spans(len(picks_BS), 8 * actual_ST.size):
        ranks_BTS = _unit_ranks(actual_ST, picks_BS[start:stop])
        for name, predicted_ST in predicted.items():
            correlations[name].append((ranks_BTS * _unit_ranks(predicted_ST, picks_BS[start:stop])).sum(axis=2))
    joined = {name: np.concatenate(blocks) for name, blocks in correlations.items()}
    return {name: Measurements(values_BT[0], values_BT[1:], runs) for name, values_BT in joined.items()}


def _unit_ranks(values_ST: np.ndarray, picks_BS: np.ndarray) -> np.ndarray:
    """Return centred ranks with norm 1, so that the dot product of two is their rank correlation."""
    ranks_BTS = rankdata(values_ST[picks_BS].swapaxes(1, 2), axis=2) - (len(values_ST) + 1) / 2
    norms = np.linalg.norm(ranks_BTS, axis=2, keepdims=True)
    return ranks_BTS / np.where(norms > 0, norms, 1)


def _retrain_subsets(
    options: EvaluateOptions,
    keys_set: set[str],
    cache: EvaluationFolder,
    names: list[str],
    methods: Mapping[str, Scores],
) -> EvaluationFolder:
    options.check_required_inputs("lds")
    # Imported late, so that a finished folder is read without waiting for torch.
    from gradattr.evaluation.experiment import open_experiment, read_experiment_data

    fraction = None if options.drop_fraction else options.fraction or _LDS_FRACTION
    # An unused setting is None, so that it equals the missing key in a folder from an earlier release.
    subsets = {"drop_fraction": options.drop_fraction, "fraction": fraction, "zero_weight": options.zero_weight or None}
    # A resumed evaluation keeps its number of repeats, unless --repeats is set.
    repeats = min(cache.record.get("repeats", 0) if cache.record else _LDS_REPEATS, len(names))
    repeats = repeats if options.repeats is None else options.repeats
    with read_experiment_data(options, keys_set, cache) as data:
        if fraction:
            count = subset_size(len(data.rows), fraction)
        else:
            count = len(data.rows) - subset_size(len(data.rows), options.drop_fraction or 0, "--drop-fraction")
        reported_targets(options, data.usable_targets())
        for name, method in methods.items():
            validate_scores(name, method, data.records(), aggregated=False)
        with open_experiment(data, cache, subsets, {"runs": len(names), "repeats": repeats}) as experiment:
            experiment.compute_baselines(trained=True)
            runs = {name: (draw(data.rows, count, options.seed, number), 0) for number, name in enumerate(names)}
            runs |= {_repeat_of(name): (runs[name][0], 1) for name in names[:repeats]}
            experiment.train_missing(runs, zero_weight=options.zero_weight)
            return experiment.cache


def _repeat_of(name: str) -> str:
    return f"{name}-again"
