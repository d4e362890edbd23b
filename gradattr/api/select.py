from typing import Any

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.attribution.scores import open_scores
from gradattr.config.declare import parse
from gradattr.config.keywords import SelectKeywords
from gradattr.config.score import SelectOptions
from gradattr.store.paths import as_path
from gradattr.workflows.select.selection import Selection, save_selection, select_rows


@command(SelectOptions)
def select(scores: Any, data: Any = None, **options: Unpack[SelectKeywords]) -> Selection:
    """Choose rows of the data by their scores: a file that `score` wrote, what it returned, or an array.

    Print the result to read how the selection differs from the whole set.
    """
    chosen = parse(SelectOptions, {"data": data, **options})
    selection = select_rows(open_scores(scores), chosen)
    if chosen.out:
        save_selection(selection, as_path(chosen.out), chosen.overwrite)
    return selection
