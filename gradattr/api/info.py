import os

from typing_extensions import Unpack

from gradattr.config.command import accepts_options
from gradattr.config.declare import parse
from gradattr.config.keywords import InfoKeywords
from gradattr.config.score import InfoOptions
from gradattr.store import Description, Store, as_path, describe


@accepts_options(InfoOptions)
def info(store: str | os.PathLike[str] | Store, **options: Unpack[InfoKeywords]) -> Description:
    """Describe a store, finished or not, or a file of scores. The result is text to print."""
    chosen = parse(InfoOptions, options)
    return describe(store.path if isinstance(store, Store) else as_path(store), chosen.verify)
