"""The two measures of scores that retrain the model: the linear datamodeling score, and the loss after selection."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from gradattr.console import counted
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.folder import CHECKPOINT, EvaluationFolder
from gradattr.evaluation.methods import checked_values, open_methods, reported_targets
from gradattr.evaluation.results import Estimate, Evaluation, Measurements, resamples
from gradattr.options.train import EvaluateOptions
from gradattr.scoring.scores import Scores
from gradattr.scoring.selection import rows_in_fraction
from gradattr.store.serialization import array_digest
from gradattr.store.shard import spans

_READING = {"out", "scores", "report_on", "runs"}  # with no other option, nothing is trained
_LDS_RUNS, _LDS_FRACTION, _LDS_REPEATS = 64, 0.5, 8
_SELECTION_RUNS, _SELECTION_FRACTION = 8, 0.05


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
        f"Linear datamodeling score on {counted(int(reported.sum()), 'target')}, over {runs:,} subsets of "
        f"{counted(len(subsets[0]), 'row')}. Higher is better; ± is a 95% interval.",
        f"Training on all rows takes their mean loss from {start[reported].mean():.4f} to {end[reported].mean():.4f}. "
        f"Between subsets, a target's loss varies by {losses_ST.std(axis=0, ddof=1).mean():.4f} (standard deviation).",
        f"The model trained on all rows is {truth.folder / CHECKPOINT}.",
    ]
    if still:
        lines.append(f"No subset moved the loss of {counted(still, 'target')}, for which every method scores 0.")
    if agreement := _agreement(truth, names, reported):
        value, margin = agreement.value, agreement.high - agreement.value
        lines.append(
            f"Two retrainings of a subset, with its rows in different orders, agree at {value:.4f} ± {margin:.4f}. "
            f"Scores that do not know the order can reach about its square root, {max(value, 0) ** 0.5:.2f}."
        )
    against = ["bm25", "hidden", *_reference_method(methods)]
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
    repeats = _LDS_REPEATS if options.repeats is None else options.repeats
    with read_sets(options, given, truth) as sets:
        if fraction:
            count = _subset_size(len(sets.rows), fraction)
        else:
            count = len(sets.rows) - _subset_size(len(sets.rows), options.drop_fraction or 0, "--drop-fraction")
        reported_targets(options, sets.usable_targets())
        for name, method in methods.items():
            checked_values(name, method, sets.records(), aggregated=False)
        with open_experiment(sets, truth, subsets, {"runs": len(names)}) as experiment:
            experiment.keep_baselines(trained=True)
            runs = {name: (draw(sets.rows, count, options.seed, at), 0) for at, name in enumerate(names)}
            runs |= {_repeat_of(name): (runs[name][0], 1) for name in names[:repeats]}
            experiment.keep_runs(runs, zero_weight=options.zero_weight)
            return experiment.truth


def measure_selections(options: EvaluateOptions, given: set[str]) -> Evaluation:
    """The targets' loss after training on the rows that each method scores highest."""
    options.require_sets("selection")
    truth, methods = EvaluationFolder(Path(str(options.out)), "selection"), open_methods(options.scores)
    # Imported late, so that a wrong file is refused without waiting for torch.
    from gradattr.evaluation.experiment import open_experiment, read_sets

    repeats = range(options.runs or _SELECTION_RUNS)
    with read_sets(options, given, truth) as sets:
        count, usable = _subset_size(len(sets.rows), options.fraction or _SELECTION_FRACTION), sets.usable_targets()
        reported = reported_targets(options, usable)
        held_out = (usable & ~reported).any()
        aimed_at = usable & ~reported if held_out else usable
        picks = {}
        for name, method in methods.items():
            values = checked_values(name, method, sets.records(), aggregated=True)
            picks[name] = _best(name, values, aimed_at, sets.rows[method.usable[sets.rows]], count)
        with open_experiment(sets, truth, {}, {}) as experiment:
            truth = experiment.truth
            experiment.keep_baselines(trained=False)
            for name in ("bm25", "hidden"):
                picks[name] = _best(name, truth.read("baselines", name), aimed_at, sets.rows, count)
            runs = {name: [(rows, repeat) for repeat in repeats] for name, rows in picks.items()}
            runs["random"] = [(draw(sets.rows, count, options.seed, repeat), repeat) for repeat in repeats]
            experiment.keep_runs({_name_of(*run): run for own in runs.values() for run in own})
    losses = {name: [truth.read(_name_of(*run), "losses") for run in own] for name, own in runs.items()}
    losses["untrained"] = [truth.read("start", "losses")] * len(repeats)
    lines = [
        f"Mean loss of {counted(int(reported.sum()), 'target')} after training on {count:,} of {len(sets.rows):,} "
        f"rows, {len(repeats):,} times for each method. Lower is better; ± is a 95% interval.",
        f"Scores for each target were averaged over the other {counted(int(aimed_at.sum()), 'target')}."
        if held_out
        else "Rows were selected for these very targets. To hold some out, use --report-on.",
    ]
    measurements = {name: mean_losses(np.stack(own)[:, reported]) for name, own in losses.items()}
    return Evaluation(measurements, "loss", ["random", "bm25", *_reference_method(methods)], lines)


def mean_losses(losses_RT: np.ndarray) -> Measurements:
    runs = len(losses_RT)
    shares_BR = (resamples(runs)[:, :, None] == np.arange(runs)).mean(axis=1)
    return Measurements(losses_RT.mean(axis=0), shares_BR @ losses_RT, runs)


def _best(name: str, values: np.ndarray, aimed_at: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    if len(rows) < count:
        raise GradattrError(f"{name} scores only {counted(len(rows), 'row')}, and --fraction takes {count:,}.")
    scores = (values if values.shape[1] == 1 else values[:, aimed_at]).mean(axis=1, dtype=np.float64)
    return np.sort(rows[np.argsort(-scores[rows], kind="stable")[:count]])


def _name_of(rows: np.ndarray, repeat: int) -> str:
    """By content, so that a selection is trained once whichever scores led to it."""
    return f"selection-{array_digest(rows.astype('<i8'))}-{repeat}"


def _repeat_of(name: str) -> str:
    return f"{name}-again"


def _subset_size(rows: int, fraction: float, flag: str = "--fraction") -> int:
    count = rows_in_fraction(rows, fraction)
    if count >= rows:
        raise GradattrError(f"{flag} {fraction:g} takes all {rows:,} of the rows, which leaves nothing to compare.")
    return count


def _reference_method(methods: Mapping[str, Scores]) -> list[str]:
    """Of several methods, each is also compared with the first."""
    return [next(iter(methods))] if len(methods) > 1 else []
