"""The linear datamodeling score: how well summed scores rank the models retrained on random subsets."""

from pathlib import Path

from gradattr.evaluation.drawing import draw, share_of
from gradattr.evaluation.truth import Truth
from gradattr.options.evaluate import EvaluateOptions

_RUNS, _FRACTION = 64, 0.5


def measure_lds(options: EvaluateOptions, given: set[str]) -> None:
    _retrain(options, given, Truth(Path(str(options.out)), "lds"))


def _retrain(options: EvaluateOptions, given: set[str], truth: Truth) -> None:
    from gradattr.evaluation.experiment import open_experiment, read_sets

    fraction, runs = options.fraction or _FRACTION, options.runs or truth.record.get("runs", _RUNS)
    with read_sets(options, given) as sets:
        count = share_of(len(sets.rows), fraction)
        with open_experiment(sets, truth, {"fraction": fraction}, {"runs": runs}) as experiment:
            experiment.keep_baselines(trained=True)
            experiment.keep_runs({f"subset-{at}": (draw(sets.rows, count, options.seed, at), 0) for at in range(runs)})
