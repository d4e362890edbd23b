"""The `gradattr train` command."""

from pathlib import Path

from typing_extensions import Unpack

from gradattr.config.declare import parse
from gradattr.config.keywords import TrainKeywords
from gradattr.config.recipes import with_recipe
from gradattr.config.train import TrainOptions
from gradattr.workflows.command_wrapper import command


@command(TrainOptions)
def train(**options: Unpack[TrainKeywords]) -> list[Path]:
    """Fine-tune a model, and save its optimizer state with each checkpoint so that `collect` can use it.

    Args:
        model: The hub name or folder of the model to start from.
        data: The rows to train on.
        out: The folder for the checkpoints and logs. Running the same call again resumes it.
        params: "lora" to train an adapter, or "full" to train all weights.

    Returns:
        The folders of the checkpoints, earliest first.

    Example:
        checkpoints = gradattr.train(model="my-model", data="train.jsonl", params="lora", out="run")
    """
    keywords = with_recipe(TrainOptions, options)
    parsed = parse(TrainOptions, keywords)

    # torch takes seconds to import, so that waits until the options have been checked.
    from gradattr.models.distributed.ranks import init_ranks
    from gradattr.training.train import resolved, run
    from gradattr.training.train_folder import TrainingFolder

    parsed = resolved(parsed)
    parsed.check_lora_options(set(keywords))
    TrainingFolder(Path(str(parsed.out))).check_writable(parsed.output.overwrite)
    with init_ranks(parsed.parallel, parsed.loading.device) as ranks:
        return run(parsed, ranks)
