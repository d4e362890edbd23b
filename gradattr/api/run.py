"""The `gradattr run` command."""

from typing import Any

from typing_extensions import Unpack

from gradattr.api.collect import collect
from gradattr.api.score import score
from gradattr.api.select import select
from gradattr.api.train import train
from gradattr.config.keywords import RunKeywords
from gradattr.config.pipeline import RunOptions, read_steps
from gradattr.workflows.command_wrapper import command
from gradattr.workflows.recipes import RecipeCommands, run_recipe
from gradattr.workflows.select.selection import Selection


@command(RunOptions)
def run(recipe: Any, **options: Unpack[RunKeywords]) -> Selection:
    """Select training data for a task in one call: warm up, collect at each checkpoint, score and select.

    Args:
        recipe: A YAML file, or the name of a recipe that ships with gradattr, such as "run/turns".
        model: The model to warm up.
        data: The rows to choose from.
        target: Examples of the task.
        out: The folder for all results. Running the same call again resumes it.

    Returns:
        The selection, as `select` returns it.

    Example:
        gradattr.run("run/turns", model="my-model", data="pool.jsonl", target="task.jsonl", out="work")
    """
    return run_recipe(read_steps(recipe, options), RecipeCommands(train, collect, score, select))
