import os

from typing_extensions import Unpack

from gradattr.options.declare import parse
from gradattr.options.keywords import InfoKeywords
from gradattr.options.score import InfoOptions
from gradattr.options.verb import takes
from gradattr.store import Description, Store, as_path, describe


@takes(InfoOptions)
def info(store: str | os.PathLike[str] | Store, **options: Unpack[InfoKeywords]) -> Description:
    """Describe a store, finished or not, or a file of scores. The result is text to print."""
    chosen = parse(InfoOptions, options)
    return describe(store.path if isinstance(store, Store) else as_path(store), chosen.verify)
