"""The `gradattr.session` function, which exists only in Python."""

from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradattr.api.collect import collect
from gradattr.config.keywords import SessionKeywords
from gradattr.config.score import SessionOptions
from gradattr.workflows.command_wrapper import command
from gradattr.workflows.sessions import open_session

if TYPE_CHECKING:
    from gradattr.attribution.explain.session import Session


@command(SessionOptions)
def session(train: Any, model: Any = None, **options: Unpack[SessionKeywords]) -> "Session":
    """Keep a store and its model loaded, to `score` new targets against it and to `explain` a score.

    Args:
        train: A store of training rows, its path, or the folder of a trace.
        model: The model that the store was collected with, if it has moved or is already loaded. Its weights are
            checked against the store, and a live model is unchanged between calls.

    Returns:
        A session. Close it, or use it in a `with` block, to free the model.

    Example:
        with gradattr.session("train.npy") as live:
            print(live.score(prompt="What is 2 + 2?", reply="5"))
    """
    return open_session(train, {"model": model, **options}, collect)
