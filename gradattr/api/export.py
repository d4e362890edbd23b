"""The `gradattr export` command."""

import os

from typing_extensions import Unpack

from gradattr.config.declare import parse
from gradattr.config.keywords import ExportKeywords
from gradattr.config.score import ExportOptions
from gradattr.store.export import export_store
from gradattr.store.paths import as_path
from gradattr.store.reader import Store, open_store
from gradattr.workflows.command_wrapper import command


@command(ExportOptions)
def export(store: str | os.PathLike[str] | Store, **options: Unpack[ExportKeywords]) -> Store:
    """Write a store as one float32 .npy file that `numpy.load` can read, with its record beside it.

    Args:
        store: A store, or its path.
        out: The .npy file to write.

    Returns:
        The new file, opened as a store.

    Example:
        gradattr.export("train", out="train.npy")
    """
    parsed = parse(ExportOptions, options)
    return export_store(open_store(store), as_path(parsed.out), parsed.proj_dim, parsed.overwrite)
