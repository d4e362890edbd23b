"""Options of `gradattr score`."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.errors import GradattrError
from gradattr.options.declare import group, option
from gradattr.options.exact import ExactOptions

DAMPING = 0.1
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Score every training row against every target, and list the most and least similar.

    TRAIN and each TARGET are what `gradattr collect` wrote, a folder or a .npy file, or a .npy file from anywhere,
    or the features that LESS or TRAK saved. A higher score means that training on the row lowers the target's loss
    more.

    With --exact, the rows at both ends are computed again with no projection. TRAIN and each TARGET may then also be
    data files, with --model: every row is scored exactly, and no store is needed.
    """

    metric: Literal["cosine", "dot", "influence", "self-influence"] = option(
        "cosine",
        "cosine compares directions, dot also lengths, and influence discounts what many training rows share. "
        "self-influence takes no TARGET: it scores each training row against itself, to find odd and mislabelled ones.",
    )
    damping: float | None = option(
        None, f"For influence, as a share of the mean curvature (default: {DAMPING}).", minimum=1e-8, maximum=10**8
    )
    checkpoint_weights: tuple[float, ...] | None = option(
        None, "One weight for each of TRAIN's checkpoints (default: their learning rates).", minimum=0
    )
    aggregate: Literal["mean", "max", "group-max"] | None = option(
        None, "Give each training row one score, over a TARGET's rows. group-max is the best group's mean."
    )
    group_by: str | None = option(None, "For group-max, the column of the targets' data that names each row's group.")
    target_data: Any = option(None, "For --group-by and --exact, where each TARGET's data is now, if it has moved.")
    weights: tuple[float, ...] | None = option(
        None, "With --aggregate, one weight for each TARGET: 1,-1 means like the first and unlike the second."
    )
    exact: bool = option(False, "Use the model to compute the listed rows, or all of a data file, unprojected.")
    top_k: int = option(10, "How many rows to list at each end of a ranking.", minimum=0)
    proj_dim: int | None = option(None, "Dimension to use (default: TRAIN's first that the targets have).", minimum=1)
    out: str | None = option(
        None, "Write every score to a .npy file, or a table with text to a .csv, .jsonl, .json or .parquet file."
    )
    overwrite: bool = option(False, "Let --out replace a table, or a .npy file that does not hold earlier scores.")
    recomputing: ExactOptions = group(ExactOptions, "With --exact")

    def __post_init__(self) -> None:
        if self.weights and not self.aggregate:
            raise GradattrError("--weights combines aggregates, so it needs --aggregate mean, max or group-max.")
        if (self.aggregate == "group-max") != bool(self.group_by):
            raise GradattrError("--aggregate group-max and --group-by COLUMN go together. Give both or neither.")
        if self.target_data is not None and not (self.group_by or self.exact):
            raise GradattrError("--target-data is read only for --group-by and --exact. Drop it, or add one of them.")
        if self.exact and "influence" in self.metric:
            raise GradattrError(
                f"--metric {self.metric} inverts the curvature of the projected rows, which has no unprojected "
                "counterpart that could be computed. Drop --exact, or use cosine or dot."
            )
        if self.damping and "influence" not in self.metric:
            raise GradattrError("--damping is used only by --metric influence and self-influence.")
        if self.aggregate and self.metric == "self-influence":
            raise GradattrError("Self-influence gives each row one score already. Drop --aggregate.")
        if self.out and not self.out.lower().endswith((".npy", *TABLE_SUFFIXES)):
            raise GradattrError(f"--out must end in .npy, {', '.join(TABLE_SUFFIXES)}, and {self.out} does not.")
        per_target = not self.aggregate and self.metric != "self-influence"
        if per_target and not self.top_k and self.out and self.out.lower().endswith(TABLE_SUFFIXES):
            raise GradattrError(
                f"{self.out} would hold the --top-k rows of each target, and so be empty. "
                "For every score, write a .npy file, or pass --aggregate."
            )
