"""gradattr train"""

from pathlib import Path

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.config.declare import parse
from gradattr.config.keywords import TrainKeywords
from gradattr.config.recipes import with_recipe
from gradattr.config.train import TrainOptions


@command(TrainOptions)
def train(**options: Unpack[TrainKeywords]) -> list[Path]:
    """Fine-tune a model into the folder `out`, or resume there. Returns its checkpoints, earliest first."""
    given = with_recipe(TrainOptions, options)
    chosen = parse(TrainOptions, given)

    # Imported late, so that a wrong option is refused without waiting for torch.
    from gradattr.models.ranks import init_ranks
    from gradattr.training.train import resolved, run
    from gradattr.training.train_folder import TrainingFolder

    chosen = resolved(chosen)
    chosen.require_used(set(given))
    TrainingFolder(Path(str(chosen.out))).require_writable(chosen.output.overwrite)
    with init_ranks(chosen.parallel, chosen.loading.device) as ranks:
        return run(chosen, ranks)
