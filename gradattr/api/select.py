"""The `gradattr select` command."""

from typing import Any

from typing_extensions import Unpack

from gradattr.attribution.scores import open_scores
from gradattr.attribution.token_scores import is_token_file
from gradattr.config.declare import parse
from gradattr.config.keywords import SelectKeywords
from gradattr.config.score import SelectOptions
from gradattr.workflows.command_wrapper import command
from gradattr.workflows.select.masking import mask_tokens
from gradattr.workflows.select.selection import Selection, select_rows


@command(SelectOptions)
def select(scores: Any, data: Any = None, **options: Unpack[SelectKeywords]) -> Selection:
    """Choose rows of the data by their scores.

    Args:
        scores: What `score` returned, the .npy file that it saved, or an array with one score for each row. Given
            the path of a token score file and `drop=True`, tokens are chosen, and `out` gets the data with them masked.
        data: The data that was scored. By default it is read from where it was collected.
        fraction: The share of the rows to choose. `count`, `tokens`, `ranks` and `threshold` are alternatives.
        out: The file to write the chosen rows to, or with `drop=True` all the other rows.

    Returns:
        The selection. Print it to read how it differs from the whole data set.

    Example:
        print(gradattr.select("scores.npy", fraction=0.05, out="chosen.jsonl"))
    """
    parsed = parse(SelectOptions, {"data": data, **options})
    if parsed.drop and is_token_file(scores):
        return mask_tokens(scores, parsed)
    return select_rows(open_scores(scores), parsed)
