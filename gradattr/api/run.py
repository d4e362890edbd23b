from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from gradattr.api.collect import collect
from gradattr.api.score import score
from gradattr.api.select import select
from gradattr.api.train import train
from gradattr.attribution.groups import read_column
from gradattr.collection.request import read_request
from gradattr.config.collect import OPTIMIZER_TRANSFORMS, CollectOptions
from gradattr.config.command import accepts_options
from gradattr.config.declare import parse
from gradattr.config.keywords import RunKeywords
from gradattr.config.pipeline import RunOptions, Steps, read_steps
from gradattr.config.train import TrainOptions
from gradattr.data import Rows, open_rows
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError, OutputExists
from gradattr.store import is_unchanged_array
from gradattr.utils.console import note, quiet_libraries
from gradattr.utils.outputs import check_output
from gradattr.workflows.select.selection import Selection


@accepts_options(RunOptions)
@quiet_libraries()
def run(recipe: Any, **options: Unpack[RunKeywords]) -> Selection:
    """Warm up, collect at each checkpoint, score and select, as the recipe says. Returns the selection."""
    steps = read_steps(recipe, options)
    chosen, values = steps.options, steps.values
    # The checkpoints do not exist yet, so the model stands in for them.
    early = values["collect"] | {"checkpoints": None, "model": chosen.loading.model or chosen.loading.adapter}
    collecting = read_request(early).options
    scores, selection = Path(values["score"]["out"]), Path(values["select"]["out"])
    with _without_overwrite():
        check_output(scores, overwrite=is_unchanged_array(scores))
        # An earlier selection is compared with the new one in step 3. Without gradients, there cannot be one.
        check_output(selection, overwrite=Path(values["collect"]["target_out"]).exists())
    open_rows(chosen.data, chosen.rows)
    target = open_rows(chosen.target, chosen.target_rows, prefix="target_")
    # Only now is torch imported, which takes seconds.
    from gradattr.models.ranks import init_ranks

    _require_runnable(steps, collecting, target)
    # One process group serves all steps. Inside one, a verb works alone unless it is given a mode.
    with init_ranks(collecting.work.parallel, chosen.loading.device) as ranks:
        mode: dict[str, Any] = {"parallel": "ddp"} if ranks.count > 1 else {}
        with _step(1, "train", values):
            train(**mode | values["train"])
        with _step(2, "collect", values):
            collect(**mode | values["collect"])
        stores = values["collect"]["out"], values["collect"]["target_out"]
        is_exact = values["score"].get("exact")  # only exact scores are computed on all ranks
        scoring = values["score"] | (mode if is_exact else {})
        with _step(3, "score", values):
            if ranks.run_on_first(selection.exists):
                # Scores that lead to another selection are refused here, before they replace the saved ones.
                unsaved = partial(score, *stores, **scoring | {"out": None})
                trial = unsaved() if is_exact else None
                ranks.run_on_first(lambda: len(select(trial if is_exact else unsaved(), **values["select"])))
            if is_exact:
                score(*stores, **scoring)
            else:
                ranks.run_on_first(lambda: score(*stores, **scoring).shape)
        with _step(4, "select", values):
            return ranks.run_on_first(lambda: select(scores, **values["select"]))


def _require_runnable(steps: Steps, collecting: CollectOptions, target: Rows) -> None:
    """The checks of later steps that need the model's tokenizer or kind, though not its weights."""
    from gradattr.attribution.exact.examples import row_set_of_examples
    from gradattr.collection.tokenizer import ModelTokenizer
    from gradattr.config.model import LoraOptions
    from gradattr.training.train import resolved

    training = resolved(parse(TrainOptions, steps.values["train"]))
    fresh = collecting.gradient.params == "lora" and not training.trains_adapter
    if fresh and collecting.gradient.transform in OPTIMIZER_TRANSFORMS:
        raise GradattrError("collect's params: lora has no optimizer state unless train has params: lora too.")
    if not fresh and collecting.lora != LoraOptions():
        raise GradattrError("The lora_* options shape the adapter that is warmed up. Move them from collect to train.")
    with ModelTokenizer(training.loading)(target, collecting.target_tokens) as examples:
        usable = examples.flags & int(EMPTY) == 0
        if not usable.any():
            raise GradattrError("No row of --target has a token that carries a loss. Check its columns and lengths.")
        for name in ("score", "select"):
            if column := steps.values[name].get("group_by"):
                read_column(row_set_of_examples(examples), examples.origin, usable, column, steps.options.target)


@contextmanager
def _step(number: int, name: str, values: dict[str, dict[str, Any]]) -> Iterator[None]:
    note(f"Step {number} of {len(values)}: {name}")
    with _without_overwrite():
        yield


@contextmanager
def _without_overwrite() -> Iterator[None]:
    try:
        yield
    except OutputExists as error:
        raise GradattrError(
            f"{error.message}\ngradattr run has no --overwrite: delete what is named above to do it again. "
            "For other targets or another selection, give another --name."
        ) from None
