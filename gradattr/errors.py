"""The exceptions that gradattr raises for bad input. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class GradattrError(ValueError):
    """The input is invalid, or the request would lose data. The message says what happened and what to do.

    Messages name options as flags, such as --proj-dim. The Python functions rewrite them as keywords before the
    exception reaches their caller, and `message` keeps the original text.

    Example:
        try:
            gradattr.open_store("train")
        except gradattr.GradattrError as error:
            print(error)
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class OutputExists(GradattrError):
    """The output path already holds something else."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known word, or an empty string if none is close."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
