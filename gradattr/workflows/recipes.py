"""Runs a recipe for `gradattr run`: a warm-up training, then collect, score and select.

gradattr/config/pipeline.py turns the recipe into the options of each step. Every step resumes, so running a recipe
again only does what is missing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradattr.attribution.aggregation import read_group_names
from gradattr.attribution.scores import Scores
from gradattr.collection.request import read_request
from gradattr.config.collect import OPTIMIZER_TRANSFORMS, CollectOptions
from gradattr.config.declare import parse
from gradattr.config.model import LoraOptions
from gradattr.config.pipeline import Steps
from gradattr.config.train import TrainOptions
from gradattr.data import Rows, open_rows
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import is_unchanged_array
from gradattr.utils.console import note
from gradattr.utils.outputs import check_output
from gradattr.workflows.select.selection import Selection

if TYPE_CHECKING:
    from gradattr.models.distributed.ranks import Ranks


class RecipeCommands(NamedTuple):
    """The public commands that a recipe calls. They are passed in, because this package does not import the API."""

    train: Callable[..., Any]
    collect: Callable[..., Any]
    score: Callable[..., Scores]
    select: Callable[..., Selection]


def run_recipe(steps: Steps, commands: RecipeCommands) -> Selection:
    """Check all that can be checked before any training, then run the four steps and return the selection."""
    options, step_options = steps.options, steps.values
    # The checkpoints do not exist yet, so collect's options are checked with the model in their place.
    model = options.loading.model or options.loading.adapter
    collect_options = read_request(step_options["collect"] | {"checkpoints": None, "model": model}).options
    scores_path = Path(step_options["score"]["out"])
    with _explain_existing_output():
        check_output(scores_path, overwrite=is_unchanged_array(scores_path))
        # Step 3 compares an earlier selection with the new one. Without the targets' gradients, a file that is
        # already there cannot be an earlier selection.
        has_target_store = Path(step_options["collect"]["target_out"]).exists()
        check_output(Path(step_options["select"]["out"]), overwrite=has_target_store)
    open_rows(options.data, options.rows)
    target_rows = open_rows(options.target, options.target_rows, prefix="target_")

    # torch takes seconds to import, so that waits until the options and files have been checked.
    from gradattr.models.distributed.ranks import init_ranks

    _check_later_steps(steps, collect_options, target_rows)
    # One process group serves all steps. Inside a group, a command uses all ranks only if `parallel` is set.
    with init_ranks(collect_options.work.parallel, options.loading.device) as ranks:
        parallel: dict[str, Any] = {"parallel": "ddp"} if ranks.count > 1 else {}
        with _step(1, "train"):
            commands.train(**(parallel | step_options["train"]))
        with _step(2, "collect"):
            commands.collect(**(parallel | step_options["collect"]))
        with _step(3, "score"):
            _score(step_options, commands, ranks, parallel)
        with _step(4, "select"):
            return ranks.run_on_first(lambda: commands.select(scores_path, **step_options["select"]))


def _score(
    step_options: dict[str, dict[str, Any]], commands: RecipeCommands, ranks: "Ranks", parallel: dict[str, Any]
) -> None:
    """Save the scores, unless they lead to another selection than the one that an earlier run saved."""
    stores = step_options["collect"]["out"], step_options["collect"]["target_out"]
    is_exact = step_options["score"].get("exact")
    score_options = step_options["score"] | (parallel if is_exact else {})

    def score_and_pass_to(use: Callable[[Scores], int], out: Path | None) -> None:
        """Exact scores are computed by all ranks, and other scores by rank 0 alone. `use` runs on rank 0."""
        options = score_options | {"out": out}
        if is_exact:
            scores = commands.score(*stores, **options)
            ranks.run_on_first(lambda: use(scores))
        else:
            ranks.run_on_first(lambda: use(commands.score(*stores, **options)))

    if ranks.run_on_first(Path(step_options["select"]["out"]).exists):
        # select raises an error if its result differs from the saved file, before the saved scores are replaced.
        score_and_pass_to(lambda scores: len(commands.select(scores, **step_options["select"])), out=None)
    score_and_pass_to(lambda scores: scores.shape[0], out=score_options["out"])


def _check_later_steps(steps: Steps, collect_options: CollectOptions, target_rows: Rows) -> None:
    """Make those checks of later steps that need the model's tokenizer or configuration, but not its weights."""
    from gradattr.attribution.exact.tokenized_rows import row_set_of_examples
    from gradattr.collection.tokenizer import ModelTokenizer
    from gradattr.training.train import resolved

    train_options = resolved(parse(TrainOptions, steps.values["train"]))
    collects_fresh_adapter = collect_options.gradient.params == "lora" and not train_options.trains_adapter
    if collects_fresh_adapter and collect_options.gradient.transform in OPTIMIZER_TRANSFORMS:
        raise GradattrError("collect's params: lora has no optimizer state unless train has params: lora too.")
    if not collects_fresh_adapter and collect_options.lora != LoraOptions():
        raise GradattrError("The lora_* options shape the adapter that is warmed up. Move them from collect to train.")
    with ModelTokenizer(train_options.loading)(target_rows, collect_options.target_tokens) as examples:
        has_loss = examples.flags & int(EMPTY) == 0
        if not has_loss.any():
            raise GradattrError("No row of --target has a token that carries a loss. Check its columns and lengths.")
        for step in ("score", "select"):
            column = steps.values[step].get("group_by")
            if column:
                read_group_names(row_set_of_examples(examples), examples.origin, has_loss, column, steps.options.target)


@contextmanager
def _step(number: int, name: str) -> Iterator[None]:
    note(f"Step {number} of 4: {name}")
    with _explain_existing_output():
        yield


@contextmanager
def _explain_existing_output() -> Iterator[None]:
    """A step's own error suggests --overwrite, which `run` does not have, so add what to do instead."""
    try:
        yield
    except OutputExists as error:
        raise GradattrError(
            f"{error.message}\ngradattr run has no --overwrite: delete what is named above to do it again. "
            "For other targets or another selection, give another --name."
        ) from None
