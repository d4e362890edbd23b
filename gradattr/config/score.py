"""The options of the commands that read stores: score, select, audit, report, session, info and export."""

import os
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
from gradattr.config.declare import group, option, option_of, parse_range
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError


@dataclass(frozen=True, kw_only=True)
class DataFileOptions:
    """These options stand in for the settings that a store records, when TRAIN is a data file."""

    params: str | None = option_of(GradientOptions, "params")
    transform: str = option(
        "none",
        "How each training row's gradient is rescaled, as in collect.",
        choices=[name for name in TRANSFORMS if name not in FITTED_TRANSFORMS],
    )
    seed: int = option(0, "The random seed of a fresh adapter.", minimum=0, maximum=2**63 - 1)
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of every TARGET", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of every TARGET, where they differ", prefix="target_", inherits="tokens"
    )


@dataclass(frozen=True, kw_only=True)
class ExactOptions:
    """These options apply to `score --exact`, and some to `--unroll`. Most of them mean what they do in collect."""

    data: Any = option(None, "Where the data of the store TRAIN is now, if it has moved.")
    checkpoints: tuple[str, ...] | None = option(
        None,
        "Score at several checkpoints. Give the output folder of a training run, or a list of checkpoint folders.",
        path=True,
    )
    follow: str | None = option(
        None,
        "The output folder of a training run to follow, as in collect. For a store, this is where its run is now, "
        "if it has moved.",
        path=True,
    )
    optimizer_state: Any = option_of(CollectOptions, "optimizer_state")
    exact_rows: int | None = option(
        None,
        "When TRAIN is a store, recompute at most N rows, starting with those most likely to be listed. By default, "
        "every row that might be listed is recomputed.",
        minimum=1,
    )
    target_memory: float | None = option(
        None,
        "The memory in GB for the targets' unprojected gradients. If they need more, the rows are read in several "
        "passes. The default is 4, or what a GPU has free.",
        minimum=0,
    )
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    plain_autograd: bool = option_of(WorkOptions, "plain_autograd")
    parallel: Literal["ddp", "fsdp", "zero"] | None = option(
        None,
        "How ranks under torchrun share the work. ddp divides the rows among them, and is the default on the command "
        "line. With --exact, fsdp and zero also shard the model.",
    )
    loading: ModelOptions = group(ModelOptions, "Model, for --exact (default: as the store records it)")
    differentiated: ObjectiveOptions = group(
        ObjectiveOptions, "Objective, for --exact (default: as the store records it)"
    )
    target_differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective of every TARGET", prefix="target_")
    files: DataFileOptions = group(DataFileOptions, "With --exact on data files, as in collect")


Metric = Literal["cosine", "dot", "influence", "self-influence", "bm25", "loss"]
DAMPING = 0.1
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Score every training row against every target, and list the most and least similar.

    TRAIN and each TARGET are what `gradattr collect` wrote, a folder or a .npy file, or a .npy file from anywhere,
    or the features that LESS or TRAK saved. A higher score means that training on the row lowers the target's loss
    more.

    With --exact, the rows at both ends are computed again with no projection. TRAIN and each TARGET may then also be
    data files, with --model: every row is scored exactly, and no store is needed. With --metric bm25 they are data
    files, and no model is needed. With --unroll they are data files, and the model is that of a recorded run.
    """

    metric: Metric = option(
        "cosine",
        "How rows are scored. cosine compares the gradients' directions, and dot also their norms. influence "
        "discounts what many training rows have in common. bm25 matches words in data files. loss and "
        "self-influence take no TARGET, and find difficult or unusual rows. With --unroll, it is always dot.",
    )
    damping: float | None = option(
        None,
        f"The damping of the influence metrics, as a fraction of the mean curvature. The default is {DAMPING}.",
        minimum=1e-8,
        maximum=10**8,
    )
    checkpoint_weights: tuple[float, ...] | None = option(
        None, "One weight for each checkpoint in TRAIN. The default is their learning rates.", minimum=0
    )
    aggregate: Literal["mean", "max", "group-max"] | None = option(
        None,
        "Combine each training row's scores over the rows of a TARGET into one. group-max takes the mean within "
        "each group of targets, and then the highest of those means.",
    )
    group_by: str | None = option(
        None, "The column of the targets' data that names each target's group, for --aggregate group-max."
    )
    target_data: Any = option(
        None, "Where the data of each TARGET is now, if it has moved. --group-by and --exact read it."
    )
    weights: tuple[float, ...] | None = option(
        None,
        "One weight for each TARGET, used with --aggregate. For example, 1,-1 favours rows that are like the first "
        "and unlike the second.",
    )
    exact: bool = option(
        False,
        "Use the model to compute scores without a projection. This covers the listed rows of a store, or every row "
        "of a data file.",
    )
    unroll: str | None = option(
        None,
        "The output folder of a recorded training run on TRAIN. A score then predicts how much the target's objective "
        "would have risen if that run had not trained on the row.",
        path=True,
    )
    token_scores: str | None = option(
        None,
        "Also write a score for every labelled token to this .parquet file. A row's token scores add up to its score. "
        "This needs --aggregate mean, and --unroll or --exact on data files.",
        suffixes=(".parquet",),
    )
    top_k: int = option(10, "The number of rows to list at each end of a ranking.", minimum=0)
    proj_dim: int | None = option(
        None,
        "The dimension to use, if the stores hold several. The default is the first one in TRAIN that the targets "
        "also have.",
        minimum=1,
    )
    out: str | None = option(
        None,
        "The file to write. A .npy file gets every score. A .csv, .jsonl, .json or .parquet file gets a table with "
        "the rows' text.",
        suffixes=(".npy", *TABLE_SUFFIXES),
    )
    overwrite: bool = option(
        False, "Allow an output to replace a table, or a .npy file that holds something other than earlier scores."
    )
    recomputing: ExactOptions = group(ExactOptions, "With --exact")

    def __post_init__(self) -> None:
        if self.aggregate == "group-max" and not self.group_by:
            raise GradattrError("--aggregate group-max needs groups of targets. Name their column with --group-by.")
        if self.token_scores and self.aggregate != "mean":
            raise GradattrError("--token-scores gives each token one score, so it needs --aggregate mean.")
        outputs = [os.path.realpath(os.path.expanduser(path)) for path in (self.out, self.token_scores) if path]
        if len(set(outputs)) < len(outputs):
            raise GradattrError(f"--out and --token-scores both name {self.out}. Give each its own file.")
        writes_table = (self.out or "").lower().endswith(TABLE_SUFFIXES)
        if writes_table and self.has_targets and not self.aggregate and not self.top_k:
            raise GradattrError(
                f"{self.out} would hold the --top-k rows of each target, and so be empty. "
                "For every score, write a .npy file, or pass --aggregate."
            )

    @property
    def has_targets(self) -> bool:
        return self.metric not in ("self-influence", "loss")


@dataclass(frozen=True, kw_only=True)
class SelectOptions:
    """Write the best rows of the data, with all their columns and their scores.

    SCORES is the .npy file that `gradattr score --out` wrote. Give one of --fraction, --count, --tokens, --ranks
    and --threshold. With --drop, the chosen rows are the ones that are left out.

    SCORES can also be the file of `--token-scores`. With --drop, tokens are then chosen instead of rows, and --out gets
    every row as input_ids and labels, with the chosen tokens masked.
    """

    data: Any = option(
        None, "The data that was scored. By default, it is read from where it was collected. Its content is checked."
    )
    out: str | None = option(
        None, "The .jsonl, .json, .csv or .parquet file to write. Without it, only a summary is printed."
    )
    fraction: float | None = option(None, "Choose this fraction of the rows, rounded down.", minimum=0, maximum=1)
    count: int | None = option(None, "Choose N rows.", minimum=1)
    tokens: int | None = option(None, "Choose rows until one more would bring their total above N tokens.", minimum=1)
    ranks: str | None = option(None, "Choose a range of ranks, counting from 1, such as 101-200.")
    threshold: float | None = option(None, "Choose the rows that score at least X, or with --bottom at most X.")
    drop: bool = option(False, "Write every row except the chosen ones, unchanged and in the original order.")
    bottom: bool = option(False, "Choose from the lowest score upwards.")
    random: bool = option(False, "Ignore the scores and choose at random, as a baseline.")
    seed: int | None = option(None, "The random seed of --random. The default is 0.", minimum=0)
    dedupe: float | None = option(
        None,
        "Skip a row whose text is at least this similar to a row that is already chosen. Text that comes from a "
        "shared template does not count. Try 0.8.",
        minimum=0.5,
        maximum=1,
    )
    quota: bool = option(
        False,
        "Let the targets take turns to choose their best remaining row. This needs scores that were saved without "
        "--aggregate.",
    )
    group_by: str | None = option(
        None, "With --quota, targets that have the same value in this column form a group, and the groups take turns."
    )
    target_data: Any = option(None, "Where the data of each TARGET is now, if it has moved. --group-by reads it.")
    mix_by: str | None = option(
        None, "The column whose values are counted in the summary. The default is source, dataset or category."
    )
    overwrite: bool = option(False, "Allow --out to replace a file that holds something else.")

    def __post_init__(self) -> None:
        amounts = (self.fraction, self.count, self.tokens, self.ranks, self.threshold)
        if sum(amount is not None for amount in amounts) != 1:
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
        uncompressed_name = re.sub(r"\.(gz|bz2|xz|zst)$", "", (self.out or "").lower())
        if self.out and not uncompressed_name.endswith(TABLE_SUFFIXES) and not self.drop:
            raise GradattrError(f"--out must end in one of {', '.join(TABLE_SUFFIXES)}, and {self.out} does not.")

    def rank_range(self) -> tuple[int, int]:
        return parse_range("ranks", self.ranks or "", "101-200")


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """List likely wrong labels, near-copies, and rows whose gradients oppose their neighbours'. Needs no target.

    STORE is what `gradattr collect` wrote for the rows, best at a model that was fine-tuned on them.
    """

    top_k: int = option(10, "The number of rows to list for each kind of finding.", minimum=0)
    neighbours: int = option(10, "The number of nearest rows that each row is compared with.", minimum=1, maximum=100)
    sample: int = option(
        10_000, "Search for neighbours among at most N randomly chosen rows. A larger sample takes longer.", minimum=2
    )
    dedupe: float = option(0.8, "How similar two rows' texts must be to count as near-copies.", minimum=0.5, maximum=1)
    data: Any = option(None, "Where the store's data is now, if it has moved. Its content is checked.")
    proj_dim: int | None = option(
        None, "The dimension to use, if the store holds several. The default is its first.", minimum=1
    )
    checkpoint_weights: tuple[float, ...] | None = option(
        None,
        "One weight for each checkpoint in STORE, for the mean loss. The default is their learning rates.",
        minimum=0,
    )
    out: str | None = option(
        None,
        "The file to write. A .html file gets a report to read in a browser, a .npy file the wrong-label scores, and "
        "a .csv, .jsonl, .json or .parquet file all findings.",
        suffixes=(".html", ".npy", *TABLE_SUFFIXES),
    )
    overwrite: bool = option_of(ScoreOptions, "overwrite")


MAX_TOP_K = 500


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """Write one HTML file in which to choose a target and read its highest and lowest scoring rows, with plots.

    TRAIN and each TARGET are as for `gradattr score`, or TRAIN alone is a .npy file of scores. The report needs no
    network and stays under 10 MB. Of the rows that it lists, it holds the text that was trained on and the group.
    """

    out: str = option("report.html", "The .html file to write.", suffixes=(".html", ".htm"))
    top_k: int = option(20, "The number of rows to list at each end of a ranking.", minimum=1, maximum=MAX_TOP_K)
    by: str | None = option(
        None,
        "The column that groups the training rows in plots. The default is source, dataset or category, or else the "
        "file.",
    )
    target_by: str | None = option(
        None, "The column that groups the targets in the map. The default is the same as for --by."
    )
    data: Any = option(None, "Where the data of TRAIN is now, if it has moved. Its content is checked.")
    target_data: Any = option(None, "Where the data of each TARGET is now, if it has moved.")
    metric: Metric = option_of(ScoreOptions, "metric")
    damping: float | None = option_of(ScoreOptions, "damping")
    checkpoint_weights: tuple[float, ...] | None = option_of(ScoreOptions, "checkpoint_weights")
    aggregate: Literal["mean", "max", "group-max"] | None = option_of(ScoreOptions, "aggregate")
    group_by: str | None = option_of(ScoreOptions, "group_by")
    weights: tuple[float, ...] | None = option_of(ScoreOptions, "weights")
    proj_dim: int | None = option_of(ScoreOptions, "proj_dim")
    overwrite: bool = option(
        False,
        "Allow --out to replace any file. Without this, it replaces only an earlier report that has not been edited.",
    )


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """The options of `gradattr.session`. Most say where a file that the store refers to is now."""

    data: Any = option(
        None, "The store's data, if it has moved or was passed as a Python object. It is needed to explain a row."
    )
    optimizer_state: Any = option(
        None,
        "The checkpoint with Adam's moments, if it has moved. It is needed to explain a row under --transform adam "
        "or less.",
    )
    follow: str | None = option(
        None, "Where the training run that the store followed is now, if it has moved.", path=True
    )
    proj_dim: int | None = option_of(AuditOptions, "proj_dim")
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    plain_autograd: bool = option_of(WorkOptions, "plain_autograd")
    reference: str | None = option(None, "Where the store's reference model is now, if it has moved.", path=True)
    direction: str | None = option(None, "Where the store's direction file is now, if it has moved.", path=True)
    target_weight_column: str | None = option(
        None, "A column of numbers by which each target's objective is multiplied."
    )
    loading: ModelOptions = group(ModelOptions, "Model (default: as the store records it)")
    target_differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective of the targets", prefix="target_")


@dataclass(frozen=True, kw_only=True)
class AskOptions:
    """The options of a session's `score` method."""

    metric: Literal["cosine", "dot", "influence"] = option(
        "cosine",
        "How rows are scored. cosine compares the gradients' directions, and dot also their norms. influence "
        "discounts what many training rows have in common.",
    )
    damping: float | None = option_of(ScoreOptions, "damping")
    aggregate: Literal["mean", "max"] | None = option(
        None, "Combine each training row's scores over all the targets into one."
    )
    top_k: int = option_of(ScoreOptions, "top_k")


@dataclass(frozen=True, kw_only=True)
class InfoOptions:
    """Say how a store was made and what it holds, or what it still lacks."""

    verify: bool = option(False, "Read every row, and fail unless the store is complete and matches its checksums.")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a store as one float32 [rows, dimensions] file for numpy.load, with its record beside it."""

    out: str = option(None, "The .npy file to write. This option is required.", suffixes=(".npy",))
    proj_dim: int | None = option_of(AuditOptions, "proj_dim")
    overwrite: bool = option(False, "Allow --out to replace a file that holds something else.")

    def __post_init__(self) -> None:
        if self.out is None:
            raise GradattrError("--out is missing. Name the file to write, such as --out train.npy.")
