"""Options of `gradattr report`."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.errors import GradattrError
from gradattr.options.declare import option, option_of
from gradattr.options.score import ScoreOptions

MAX_TOP_K = 500


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """Write one HTML file in which to choose a target and read its proponents and opponents, with plots.

    TRAIN and each TARGET are as for `gradattr score`. The file needs no network and stays under 10 MB. It holds the
    text and columns of the rows that it lists.
    """

    out: str = option("report.html", "The .html file to write.")
    top_k: int = option(20, "How many rows to list at each end of a ranking.", minimum=1, maximum=MAX_TOP_K)
    by: str | None = option(
        None, "The column that groups training rows in plots (default: source, dataset, category, the file or a guess)."
    )
    target_by: str | None = option(None, "The column that groups targets in the map (default: as --by, or a guess).")
    data: Any = option(None, "Where TRAIN's data is now, if it has moved. Checked by content.")
    target_data: Any = option(None, "Where each TARGET's data is now, if it has moved.")
    metric: Literal["cosine", "dot", "influence", "self-influence"] = option_of(ScoreOptions, "metric")
    damping: float | None = option_of(ScoreOptions, "damping")
    checkpoint_weights: tuple[float, ...] | None = option_of(ScoreOptions, "checkpoint_weights")
    aggregate: Literal["mean", "max", "group-max"] | None = option_of(ScoreOptions, "aggregate")
    group_by: str | None = option_of(ScoreOptions, "group_by")
    weights: tuple[float, ...] | None = option_of(ScoreOptions, "weights")
    proj_dim: int | None = option_of(ScoreOptions, "proj_dim")
    overwrite: bool = option(False, "Let --out replace a file that is not an earlier report.")

    def __post_init__(self) -> None:
        if not self.out.lower().endswith((".html", ".htm")):
            raise GradattrError(f"--out must end in .html, and {self.out} does not.")
