"""The `gradattr evaluate` command."""

from typing_extensions import Unpack

from gradattr.config.keywords import EvaluateKeywords
from gradattr.config.recipes import with_recipe
from gradattr.config.train import EvaluateOptions
from gradattr.evaluation.measures import run_measure
from gradattr.evaluation.results import Evaluation, ProjectionAccuracy
from gradattr.workflows.command_wrapper import command


@command(EvaluateOptions)
def evaluate(measure: str, **options: Unpack[EvaluateKeywords]) -> Evaluation | ProjectionAccuracy:
    """Measure how good scores are by retraining, or check whether a fix worked.

    Args:
        measure: "lds" for how well scores predict training on random subsets, "selection" for training on the top
            rows, "removal" for training without them, "compare" for two models that you trained yourself, or
            "projection" for the error of a store's projection.
        scores: The score files or arrays to evaluate.
        out: The folder that caches the results of retraining. Running the same call again resumes it.

    Returns:
        The result. Print it for a table, or read its `estimates`, which have 95% intervals.

    Example:
        print(gradattr.evaluate("lds", model="base", data="train.jsonl", target="target.jsonl", out="lds"))
    """
    return run_measure(measure, with_recipe(EvaluateOptions, options))
