"""The `gradattr explain` command."""

from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradattr.api.collect import collect
from gradattr.config.declare import validate_options
from gradattr.config.keywords import ExplainKeywords
from gradattr.config.trace import ExplainOptions
from gradattr.workflows.command_wrapper import command
from gradattr.workflows.sessions import explain_in_session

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
    return explain_in_session(train, targets, validate_options(ExplainOptions, options), collect)
