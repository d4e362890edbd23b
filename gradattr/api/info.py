"""The `gradattr info` command."""

import os

from typing_extensions import Unpack

from gradattr.config.declare import parse
from gradattr.config.keywords import InfoKeywords
from gradattr.config.score import InfoOptions
from gradattr.store.paths import as_path
from gradattr.store.reader import Store
from gradattr.store.summary import Description, describe
from gradattr.workflows.command_wrapper import command


@command(InfoOptions)
def info(store: str | os.PathLike[str] | Store, **options: Unpack[InfoKeywords]) -> Description:
    """Describe how a store or a file of scores was made, and what it holds.

    Args:
        store: A store, finished or not, or the path of a store or of saved scores.
        verify: Also read every row, and raise GradattrError if the store is incomplete or damaged.

    Returns:
        The description, as text to print.

    Example:
        print(gradattr.info("train.npy", verify=True))
    """
    path = store.path if isinstance(store, Store) else as_path(store)
    return describe(path, parse(InfoOptions, options).verify)
