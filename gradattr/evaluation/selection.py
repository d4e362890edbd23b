"""`evaluate selection`: the targets' loss, or accuracy, after training on the rows that each method scores highest."""

from pathlib import Path

import numpy as np

from gradattr.config.train import EvaluateOptions
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.methods import (
    best_rows,
    open_methods,
    reference_method,
    reported_targets,
    row_count_option,
    validate_scores,
)
from gradattr.evaluation.results import Evaluation
from gradattr.utils.console import format_count

_RUNS, _FRACTION = 8, 0.05


def measure_selections(options: EvaluateOptions, keys_set: set[str]) -> Evaluation:
    """Train on each method's top rows and on baselines' rows. `keys_set` names the options that the user set."""
    options.check_required_inputs("selection")
    cache, methods = EvaluationFolder(Path(str(options.out)), "selection"), open_methods(options.scores)
    # Imported late, so that a wrong file is refused without waiting for torch.
    from gradattr.evaluation.experiment import open_experiment, read_experiment_data
    from gradattr.evaluation.outcomes import mean_losses, mean_rates

    repeats = range(options.runs or _RUNS)
    with read_experiment_data(options, keys_set, cache) as data:
        count, usable = row_count_option(options, len(data.rows), _FRACTION), data.usable_targets()
        reported = reported_targets(options, usable)
        # With --report-on, rows are selected for the targets that are not reported on.
        held_out = (usable & ~reported).any()
        selecting_targets = usable & ~reported if held_out else usable
        selections = {}
        for name, method in methods.items():
            uses_scored_targets = options.quota and not held_out
            values = validate_scores(name, method, data.records(), aggregated=True, any_targets=uses_scored_targets)
            columns = method.source.usable_columns if uses_scored_targets else selecting_targets
            rows = data.rows[method.usable[data.rows]]
            selections[name] = best_rows(name, values, columns, rows, count, quota=options.quota)
        with open_experiment(data, cache, {}, {}) as experiment:
            experiment.compute_baselines(trained=False)
            for name in ("bm25", "hidden"):
                selections[name] = best_rows(
                    name, cache.read("baselines", name), selecting_targets, data.rows, count, quota=options.quota
                )
            subsets = {name: [rows] * len(repeats) for name, rows in selections.items()}
            subsets["random"] = [draw(data.rows, count, options.seed, repeat) for repeat in repeats]
            names = experiment.train_methods(subsets)
        del experiment  # a judge may need its model's memory
    names["untrained"] = ["start"] * len(repeats)
    how = f"after training on {count:,} of {len(data.rows):,} rows, {len(repeats):,} times for each method"
    lines = [
        f"Mean loss of {format_count(int(reported.sum()), 'target')} {how}. Lower is better; ± is a 95% interval.",
        _describe_targets(format_count(int(selecting_targets.sum()), "target") if held_out else None, options.quota),
    ]
    against = ["random", "bm25", *reference_method(methods)]
    losses = Evaluation(mean_losses(cache.read, names, "losses", reported), "loss", against, lines)
    if not data.measurer.sampler:
        return losses
    prompts, accuracy = data.measurer.sampler.prompts, options.judging.answer_column is not None
    prompts_are_targets = options.sampling.prompts is None and len(prompts) == len(reported)
    reported_prompts = reported if prompts_are_targets else np.ones(len(prompts), bool)
    what = "Accuracy" if accuracy else "Share of flagged replies"
    lines = [f"{what} on {format_count(int(reported_prompts.sum()), 'prompt')} {how}, with 95% intervals in brackets."]
    rates = mean_rates(cache.read, names, data.measurer, reported_prompts, accuracy=accuracy)
    return Evaluation(rates, "accuracy" if accuracy else "rate", against, lines, loss=losses)


def _describe_targets(others: str | None, quota: bool) -> str:
    """Return a sentence that says which targets the rows were selected for."""
    if others and quota:
        return f"The other {others} took turns to choose rows."
    if others:
        return f"Scores for each target were averaged over the other {others}."
    if quota:
        return (
            "The targets of each score file took turns to choose rows. bm25 and hidden chose rows for the reported "
            "targets, which favours them."
        )
    return "Rows were selected for the same targets that are reported. To hold some out, use --report-on."
