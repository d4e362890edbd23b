"""The targets' loss, or a task's accuracy, after training on the rows that each method scores highest."""

from pathlib import Path

import numpy as np

from gradattr.config.train import EvaluateOptions
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.methods import (
    best_rows,
    checked_values,
    open_methods,
    reference_method,
    reported_targets,
    rows_taken,
    run_name,
)
from gradattr.evaluation.results import Evaluation
from gradattr.utils.console import format_count

_RUNS, _FRACTION = 8, 0.05


def measure_selections(options: EvaluateOptions, given: set[str]) -> Evaluation:
    options.require_sets("selection")
    truth, methods = EvaluationFolder(Path(str(options.out)), "selection"), open_methods(options.scores)
    # Imported late, so that a wrong file is refused without waiting for torch.
    from gradattr.evaluation.experiment import open_experiment, read_sets
    from gradattr.evaluation.outcomes import mean_losses, mean_rates
    from gradattr.evaluation.sampling.judges import open_judge

    repeats = range(options.runs or _RUNS)
    judge = open_judge(options.judging, options.loading) if options.judging.given else None
    with read_sets(options, given, truth) as sets:
        count, usable = rows_taken(options, len(sets.rows), _FRACTION), sets.usable_targets()
        reported = reported_targets(options, usable)
        held_out = (usable & ~reported).any()
        aimed_at = usable & ~reported if held_out else usable
        picks = {}
        for name, method in methods.items():
            own_targets = options.quota and not held_out
            values = checked_values(name, method, sets.records(), aggregated=True, any_targets=own_targets)
            pickers, rows = (
                method.source.usable_columns if own_targets else aimed_at,
                sets.rows[method.usable[sets.rows]],
            )
            picks[name] = best_rows(name, values, pickers, rows, count, quota=options.quota)
        with open_experiment(sets, truth, {}, {}) as experiment:
            experiment.keep_baselines(trained=False)
            for name in ("bm25", "hidden"):
                picks[name] = best_rows(
                    name, truth.read("baselines", name), aimed_at, sets.rows, count, quota=options.quota
                )
            runs = {name: [(rows, repeat) for repeat in repeats] for name, rows in picks.items()}
            runs["random"] = [(draw(sets.rows, count, options.seed, repeat), repeat) for repeat in repeats]
            experiment.keep_runs({run_name(*run): run for own in runs.values() for run in own})
        del experiment  # a judge may need its model's memory
    names = {method: [run_name(*run) for run in own] for method, own in runs.items()}
    names["untrained"] = ["start"] * len(repeats)
    how = f"after training on {count:,} of {len(sets.rows):,} rows, {len(repeats):,} times for each method"
    lines = [
        f"Mean loss of {format_count(int(reported.sum()), 'target')} {how}. Lower is better; ± is a 95% interval.",
        _chosen_for(format_count(int(aimed_at.sum()), "target") if held_out else None, options.quota),
    ]
    against = ["random", "bm25", *reference_method(methods)]
    losses = Evaluation(mean_losses(truth.read, names, "losses", reported), "loss", against, lines)
    if not (judge and sets.measurer.sampler):
        return losses
    prompts, accuracy = sets.measurer.sampler.prompts, options.judging.answer_column is not None
    asked = (
        reported if options.sampling.prompts is None and len(prompts) == len(reported) else np.ones(len(prompts), bool)
    )
    what = "Accuracy" if accuracy else "Share of flagged replies"
    lines = [f"{what} on {format_count(int(asked.sum()), 'prompt')} {how}, with 95% intervals in brackets."]
    rates = mean_rates(truth.read, names, prompts, judge, asked, accuracy=accuracy)
    return Evaluation(rates, "accuracy" if accuracy else "rate", against, lines, loss=losses)


def _chosen_for(others: str | None, quota: bool) -> str:
    if others:
        return (
            f"The other {others} took turns."
            if quota
            else f"Scores for each target were averaged over the other {others}."
        )
    if quota:
        return (
            "The scores' own targets took turns. bm25 and hidden selected for these very targets, which favours them."
        )
    return "Rows were selected for these very targets. To hold some out, use --report-on."
