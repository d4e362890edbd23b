"""The `gradattr.plot` function, which exists only in Python."""

import os
from typing import TYPE_CHECKING, Any, Literal

from gradattr.attribution.scores import Scores
from gradattr.config.command import flags_as_keywords
from gradattr.ui.score_plots import plot_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@flags_as_keywords
def plot(
    scores: Scores | str | os.PathLike,
    kind: Literal["distribution", "groups", "map", "length"] = "distribution",
    *,
    target: int | None = None,
    by: str | None = None,
    target_by: str | None = None,
    data: Any = None,
    target_data: Any = None,
) -> "Figure":
    """Plot scores with matplotlib.

    Args:
        scores: What `score` returned, or the .npy file that it saved.
        kind: "distribution" is a histogram of one target's scores, with the projection's noise. "groups" shows the
            scores of groups of training rows, "map" those groups against groups of targets, and "length" the scores
            against the rows' lengths.
        target: The number of the target to plot, 0 by default. For all at once, score with `aggregate="mean"`.
        by: The column that groups the training rows. The default is source, dataset or category, or else the file.
        target_by: The column that groups the targets in a map.
        data: Where the training data is now, if it has moved.
        target_data: Where the targets' data is now, if it has moved.

    Returns:
        A figure. A notebook shows it, and its `savefig` method writes it to a file.

    Example:
        gradattr.plot("scores.npy", "groups", by="source").savefig("groups.png")
    """
    return plot_scores(scores, kind, target=target, by=by, target_by=target_by, data=data, target_data=target_data)
