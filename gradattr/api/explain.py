"""gradattr explain"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.api.session import session
from gradattr.attribution.groups import set_weights
from gradattr.attribution.inputs import holds_gradients
from gradattr.attribution.scores import open_scores
from gradattr.config.declare import declared_options, flag, parse, validate_options
from gradattr.config.keywords import ExplainKeywords
from gradattr.config.score import SessionOptions
from gradattr.config.trace import ExplainOptions
from gradattr.errors import GradattrError
from gradattr.store import as_path
from gradattr.utils.console import note
from gradattr.utils.outputs import check_output, output_file
from gradattr.workflows.trace.trace_folder import SCORES, SIDES, STORE, TraceFolder

if TYPE_CHECKING:
    from gradattr.attribution.explain.explanation import Explanations


@command(ExplainOptions)
def explain(train: Any, *targets: Any, **options: Unpack[ExplainKeywords]) -> "Explanations":
    """Split training rows' exact scores over their tokens and the model's layers.

    Args:
        train: A store, or the folder of a trace.
        targets: Stores or data files. A trace has its own, and `prompt` with `reply` can replace them.
        row: The rows to explain. By default, the three that score highest.

    Returns:
        A printable list with one explanation for each row.

    Example:
        print(gradattr.explain("train.npy", "target.npy", row=6))
    """
    chosen, given = parse(ExplainOptions, options), validate_options(ExplainOptions, options)
    sets, weights = list(targets), chosen.weights
    metric: str | None = chosen.metric
    if chosen.prompt is not None or chosen.reply is not None:
        if chosen.prompt is None or chosen.reply is None or targets:
            raise GradattrError("Give either --prompt and --reply, or a TARGET.")
        sets = [{"prompt": chosen.prompt, "completion": chosen.reply}]
    if isinstance(train, (str, Path)) and (folder := as_path(train)).joinpath(TraceFolder.RECORD).is_file():
        train = folder / STORE
        if not sets:
            if not (folder / SCORES).exists():
                raise GradattrError(f"The trace in {folder} has no scores, since it flagged no reply or was stopped.")
            method = open_scores(folder / SCORES).source.method
            sets = [folder / side for side in SIDES[: len(method.weights)]]
            weights, metric = weights or method.weights, metric or method.metric
    if not sets:
        raise GradattrError("There is nothing to explain a row against. Give a TARGET, or --prompt and --reply.")
    if all(map(holds_gradients, sets)):
        for key in sorted(key for key in given if key.startswith("target_")):
            raise GradattrError(
                f"{flag(key)} is used only for a TARGET that is data. A store records its own. Remove it."
            )
    weights = set_weights(weights, len(sets))
    if out := chosen.out and as_path(chosen.out):
        check_output(out, overwrite=chosen.overwrite)
    with session(train, **{item.key: given.get(item.key) for item in declared_options(SessionOptions)}) as live:
        found = live.explain_rows(chosen.row, sets, weights, metric or "cosine", chosen.by)
    if out:
        with output_file(out, overwrite=chosen.overwrite) as file:
            file.write(f'<!doctype html>\n<meta charset="utf-8">\n{found._repr_html_()}'.encode())
        note(f"Wrote {out}.")
    return found
