"""Options of `gradattr score`."""

from dataclasses import dataclass
from typing import Literal

from gradattr.errors import GradattrError
from gradattr.options.declare import option


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Score every training row against every target, and list the most and least similar.

    TRAIN and each TARGET are what `gradattr collect` wrote, a folder or a .npy file, or a .npy file from anywhere.
    A higher score means that training on the row lowers the target's loss more.
    """

    metric: Literal["cosine", "dot"] = option("cosine", "Compare directions alone, or directions and lengths.")
    aggregate: Literal["mean", "max"] | None = option(None, "Give each training row one score, over a TARGET's rows.")
    weights: tuple[float, ...] | None = option(
        None, "With --aggregate, one weight for each TARGET: 1,-1 means like the first and unlike the second."
    )
    top_k: int = option(10, "How many rows to list at each end of a ranking.", minimum=0)
    proj_dim: int | None = option(None, "Dimension to use (default: TRAIN's first that the targets have).", minimum=1)
    out: str | None = option(None, "Write every score to this .npy file, with a record beside it.")
    overwrite: bool = option(False, "Let --out replace a file that does not hold earlier scores.")

    def __post_init__(self) -> None:
        if self.weights and not self.aggregate:
            raise GradattrError("--weights combines aggregates, so it needs --aggregate mean or --aggregate max.")
        if self.out and not self.out.lower().endswith(".npy"):
            raise GradattrError(f"--out must end in .npy, and {self.out} does not.")
