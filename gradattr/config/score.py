"""The options of the verbs that read stores: score, select, audit, report, session, info and export."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from gradattr.config.collect import (
    FITTED_TRANSFORMS,
    TRANSFORMS,
    CollectOptions,
    GradientOptions,
    ObjectiveOptions,
    WorkOptions,
)
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import group, option, option_of
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError


@dataclass(frozen=True, kw_only=True)
class DataFileOptions:
    """What a store would have recorded, for when TRAIN is a data file."""

    params: str | None = option_of(GradientOptions, "params")
    transform: str = option(
        "none",
        "Applied to each training gradient, as in collect.",
        choices=[name for name in TRANSFORMS if name not in FITTED_TRANSFORMS],
    )
    seed: int = option(0, "Seed of a fresh adapter.", minimum=0, maximum=2**63 - 1)
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of every TARGET", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of every TARGET, where they differ", prefix="target_", inherits="tokens"
    )


@dataclass(frozen=True, kw_only=True)
class ExactOptions:
    """All but `data`, `exact_rows` and `target_memory` mean what they do in collect."""

    data: Any = option(None, "Where the data of the store TRAIN is now, if it has moved.")
    checkpoints: tuple[str, ...] | None = option(
        None, "A training run or its folders, to score at each checkpoint.", path=True
    )
    follow: str | None = option(None, "A training run to follow, or where that of the store TRAIN is now.", path=True)
    optimizer_state: Any = option_of(CollectOptions, "optimizer_state")
    exact_rows: int | None = option(
        None, "On stores, compute at most N rows: those likeliest to be listed (default: all in doubt).", minimum=1
    )
    target_memory: float | None = option(
        None,
        "GB for the targets' whole gradients (default: 4, or what a GPU has room for). More take more passes.",
        minimum=0,
    )
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    plain_autograd: bool = option_of(WorkOptions, "plain_autograd")
    parallel: Literal["ddp", "fsdp", "zero"] | None = option_of(WorkOptions, "parallel")
    loading: ModelOptions = group(ModelOptions, "Model, for --exact (default: as the store records it)")
    differentiated: ObjectiveOptions = group(
        ObjectiveOptions, "Objective, for --exact (default: as the store records it)"
    )
    target_differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective of every TARGET", prefix="target_")
    files: DataFileOptions = group(DataFileOptions, "With --exact on data files, as in collect")


Metric = Literal["cosine", "dot", "influence", "self-influence", "bm25", "loss"]
DAMPING = 0.1
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")


def _require_score_file(out: str | None) -> None:
    if out and not out.lower().endswith((".npy", *TABLE_SUFFIXES)):
        raise GradattrError(f"--out must end in .npy, {', '.join(TABLE_SUFFIXES)}, and {out} does not.")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Score every training row against every target, and list the most and least similar.

    TRAIN and each TARGET are what `gradattr collect` wrote, a folder or a .npy file, or a .npy file from anywhere,
    or the features that LESS or TRAK saved. A higher score means that training on the row lowers the target's loss
    more.

    With --exact, the rows at both ends are computed again with no projection. TRAIN and each TARGET may then also be
    data files, with --model: every row is scored exactly, and no store is needed. With --metric bm25 they are data
    files, and no model is needed.
    """

    metric: Metric = option(
        "cosine",
        "cosine compares directions, dot also lengths, and influence discounts what many training rows share. "
        "bm25 matches the words of data files. loss and self-influence take no TARGET, and find hard or odd rows.",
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
        if self.aggregate == "group-max" and not self.group_by:
            raise GradattrError("--aggregate group-max needs groups of targets. Name their column with --group-by.")
        _require_score_file(self.out)
        if (
            self.has_targets
            and not self.aggregate
            and not self.top_k
            and self.out
            and self.out.lower().endswith(TABLE_SUFFIXES)
        ):
            raise GradattrError(
                f"{self.out} would hold the --top-k rows of each target, and so be empty. "
                "For every score, write a .npy file, or pass --aggregate."
            )

    @property
    def has_targets(self) -> bool:
        return self.metric not in ("self-influence", "loss")


@dataclass(frozen=True, kw_only=True)
class SelectOptions:
    """Write the best rows of the data, every column intact, with their scores beside them.

    SCORES is the .npy file that `gradattr score --out` wrote. Give one of --fraction, --count, --tokens, --ranks
    and --threshold. With --drop, the chosen rows are the ones that are left out.
    """

    data: Any = option(None, "The data that was collected (default: where it was then). Checked by content.")
    out: str | None = option(None, "The .jsonl, .json, .csv or .parquet file to write. Without it, only the report.")
    fraction: float | None = option(None, "Take this share of the rows, rounded down.", minimum=0, maximum=1)
    count: int | None = option(None, "Take N rows.", minimum=1)
    tokens: int | None = option(None, "Take rows until the next would pass N tokens in all.", minimum=1)
    ranks: str | None = option(None, "Take a range of ranks, counted from 1, such as 101-200.")
    threshold: float | None = option(None, "Take the rows that score at least X, or with --bottom at most X.")
    drop: bool = option(False, "Write all rows but the chosen ones, unchanged and in order.")
    bottom: bool = option(False, "Start from the lowest score.")
    random: bool = option(False, "Ignore the scores and draw at random, as a baseline.")
    seed: int | None = option(None, "Seed of --random (default: 0).", minimum=0)
    dedupe: float | None = option(
        None,
        "Pass over a row whose text is at least this similar to one already taken, apart from templates; try 0.8.",
        minimum=0.5,
        maximum=1,
    )
    quota: bool = option(False, "Let the targets take turns to pick. Needs scores saved without --aggregate.")
    group_by: str | None = option(None, "With --quota, groups of targets take turns: those alike in this column.")
    target_data: Any = option(None, "For --group-by, where each TARGET's data is now, if it has moved.")
    mix_by: str | None = option(None, "Report the mix of this column (default: source, dataset or category).")
    overwrite: bool = option(False, "Let --out replace a file that holds something else.")

    def __post_init__(self) -> None:
        if sum(own is not None for own in (self.fraction, self.count, self.tokens, self.ranks, self.threshold)) != 1:
            raise GradattrError(
                "Say how much to select with exactly one of --fraction, --count, --tokens, --ranks and --threshold."
            )
        if self.threshold is not None and (self.random or self.quota):
            raise GradattrError("--threshold needs one ranking, so it goes with neither --random nor --quota.")
        if self.drop and self.dedupe:
            raise GradattrError("--dedupe would keep the near-copies of the rows that --drop removes. Leave it out.")
        if self.fraction == 0:
            raise GradattrError("--fraction must be above 0.")
        if self.ranks:
            self.rank_range()
        unpacked = re.sub(r"\.(gz|bz2|xz|zst)$", "", (self.out or "").lower())
        if self.out and not unpacked.endswith(TABLE_SUFFIXES) and not self.drop:
            raise GradattrError(f"--out must end in one of {', '.join(TABLE_SUFFIXES)}, and {self.out} does not.")

    def rank_range(self) -> tuple[int, int]:
        match = re.fullmatch(r"([0-9]{1,12})-([0-9]{1,12})", self.ranks or "")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise GradattrError(f"--ranks must be FIRST-LAST, counted from 1, such as 101-200, not {self.ranks!r:.40}.")
        return int(match[1]), int(match[2])


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """List likely wrong labels, near-copies, and rows whose gradients oppose their neighbours'. Needs no target.

    STORE is what `gradattr collect` wrote for the rows, best at a model that was fine-tuned on them.
    """

    top_k: int = option(10, "How many rows to list of each kind.", minimum=0)
    neighbours: int = option(10, "How many of its nearest rows each row is compared with.", minimum=1, maximum=100)
    sample: int = option(10_000, "Seek neighbours among at most N random rows. Time grows with it.", minimum=2)
    dedupe: float = option(0.8, "How similar a row's text must be to count as a near-copy.", minimum=0.5, maximum=1)
    data: Any = option(None, "Where the store's data is now, if it has moved. Checked by content.")
    proj_dim: int | None = option(None, "Dimension to use (default: the store's first).", minimum=1)
    out: str | None = option(
        None, "Write the wrong-label scores to a .npy file, or all findings to a .csv, .jsonl, .json or .parquet file."
    )
    overwrite: bool = option_of(ScoreOptions, "overwrite")

    def __post_init__(self) -> None:
        _require_score_file(self.out)


MAX_TOP_K = 500


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """Write one HTML file in which to choose a target and read its proponents and opponents, with plots.

    TRAIN and each TARGET are as for `gradattr score`, or TRAIN alone is a .npy file of scores. The report needs no
    network and stays under 10 MB. Of the rows that it lists, it holds the text that was trained on and the group.
    """

    out: str = option("report.html", "The .html file to write.")
    top_k: int = option(20, "How many rows to list at each end of a ranking.", minimum=1, maximum=MAX_TOP_K)
    by: str | None = option(
        None, "The column that groups training rows in plots (default: source, dataset, category or the file)."
    )
    target_by: str | None = option(None, "The column that groups targets in the map (default: as for --by).")
    data: Any = option(None, "Where TRAIN's data is now, if it has moved. Checked by content.")
    target_data: Any = option(None, "Where each TARGET's data is now, if it has moved.")
    metric: Metric = option_of(ScoreOptions, "metric")
    damping: float | None = option_of(ScoreOptions, "damping")
    checkpoint_weights: tuple[float, ...] | None = option_of(ScoreOptions, "checkpoint_weights")
    aggregate: Literal["mean", "max", "group-max"] | None = option_of(ScoreOptions, "aggregate")
    group_by: str | None = option_of(ScoreOptions, "group_by")
    weights: tuple[float, ...] | None = option_of(ScoreOptions, "weights")
    proj_dim: int | None = option_of(ScoreOptions, "proj_dim")
    overwrite: bool = option(False, "Let --out replace a file that is not an unchanged earlier report.")

    def __post_init__(self) -> None:
        if not self.out.lower().endswith((".html", ".htm")):
            raise GradattrError(f"--out must end in .html, and {self.out} does not.")


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    data: Any = option(None, "For explain, the store's data, if it has moved or was passed in Python.")
    optimizer_state: Any = option(None, "For explain under adam and less, the checkpoint with the moments, if moved.")
    follow: str | None = option(None, "For explain, where the run that the store followed is now.", path=True)
    proj_dim: int | None = option(None, "Dimension to score in (default: the store's first).", minimum=1)
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    plain_autograd: bool = option_of(WorkOptions, "plain_autograd")
    reference: str | None = option(None, "For explain, where the store's reference is now.", path=True)
    direction: str | None = option(None, "For explain, where the store's direction is now.", path=True)
    target_weight_column: str | None = option(None, "Column that weights each target, as --weight-column does.")
    loading: ModelOptions = group(ModelOptions, "Model (default: as the store records it)")
    target_differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective of the targets", prefix="target_")


@dataclass(frozen=True, kw_only=True)
class AskOptions:
    metric: Literal["cosine", "dot", "influence"] = option(
        "cosine", "cosine compares directions, dot also lengths, and influence discounts what many training rows share."
    )
    damping: float | None = option_of(ScoreOptions, "damping")
    aggregate: Literal["mean", "max"] | None = option(None, "Give each training row one score, over all the targets.")
    top_k: int = option_of(ScoreOptions, "top_k")


@dataclass(frozen=True, kw_only=True)
class InfoOptions:
    """Say how a store was made and what it holds, or what it still lacks."""

    verify: bool = option(False, "Read every row, and fail unless the store is complete and fits its checksums.")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a store as one float32 [rows, dimensions] file for numpy.load, with its record beside it."""

    out: str = option(None, "The .npy file to write. Required.")
    proj_dim: int | None = option(None, "Dimension to write (default: the store's first).", minimum=1)
    overwrite: bool = option(False, "Let --out replace a file that holds something else.")

    def __post_init__(self) -> None:
        if self.out is None:
            raise GradattrError("--out is missing. Name the file to write, such as --out train.npy.")
        if not self.out.lower().endswith(".npy"):
            raise GradattrError(f"--out must end in .npy, and {self.out} does not.")
