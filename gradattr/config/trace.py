"""The options of trace and explain."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.config.collect import TRANSFORMS, CollectOptions, GradientOptions, ObjectiveOptions, WorkOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, group, option, option_of
from gradattr.config.judging import JudgeOptions, SamplingOptions
from gradattr.config.model import ModelOptions
from gradattr.config.score import MAX_TOP_K, SessionOptions
from gradattr.errors import GradattrError

MAX_EXPLAINED = 200


@dataclass(frozen=True, kw_only=True)
class TraceCollectOptions:
    follow: str | None = option_of(CollectOptions, "follow")
    params: str | None = option_of(GradientOptions, "params")
    transform: str = option(
        "auto",
        "How each gradient is rescaled. auto unrolls a recorded run, or else chooses the best that your files allow.",
        choices=[*TRANSFORMS, "auto"],
    )
    proj_dim: int = option(131072, "How many numbers the store has for each row.", minimum=1)
    store_dtype: Literal["float16", "float32", "int8", "int4", "int1"] = option(
        "int1", "The number format of the training rows' gradients on disk."
    )
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")


@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    """Find and repair the training data behind a behaviour, given prompts that draw it out and a judge.

    It samples replies, judges them, scores every token of --data, and names the phrases or rows that taught the
    behaviour. --out gets the repaired data, the scores and report.html. A rerun resumes.
    """

    data: Any = option(None, "The rows that the model was fine-tuned on, in any format that collect accepts.")
    out: str | None = option(None, "The folder for the replies, scores, repairs and report.", path=True, output=True)
    judged: Any = option(
        None,
        "Replies that you have already judged, as rows with the columns prompt, reply and flagged. They replace "
        "--prompts and the judge. A column named span can give the phrase of a flagged reply that shows the behaviour.",
    )
    base: str | None = option(
        None,
        "The model from before fine-tuning. The default is the start of the model's training run, or the model with "
        "its adapter switched off.",
        path=True,
    )
    metric: Literal["cosine", "dot"] | None = option(
        None,
        "Compare gradients by their directions (cosine) or also by their norms (dot). By default a recorded run is "
        "unrolled instead, and any other model is scored by cosine.",
    )
    by: str | None = option(
        None, "The column by which the effect is split, such as a vendor. The default is source, dataset or category."
    )
    top_k: int = option(20, "The number of rows to list.", minimum=1, maximum=MAX_TOP_K)
    explain: int = option(50, "The most rows whose tokens the report highlights.", minimum=0, maximum=MAX_EXPLAINED)
    seed: int = option(0, "The random seed for sampling replies.", minimum=0, maximum=2**32 - 1)
    overwrite: bool = option(
        False,
        "Replace the gradients in --out if they come from another model, and replace replies that you have edited.",
    )
    sampling: SamplingOptions = group(SamplingOptions, "Replies")
    judging: JudgeOptions = group(JudgeOptions, "Judge")
    loading: ModelOptions = group(ModelOptions, "Model")
    collecting: TraceCollectOptions = group(TraceCollectOptions, "Gradients")
    differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective (default: as the model was trained)")
    target_differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective of the replies", prefix="target_")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens (default: as the model was trained)")
    target_rows: RowOptions = group(
        RowOptions,
        "Rows and columns of --prompts",
        prefix="target_",
        without=(
            *("response_column", "response_template", "span_column", "weight_column"),
            *("chunk_length", "keep_bad_rows", "file_options"),
        ),
    )

    def __post_init__(self) -> None:
        model = self.loading.model or self.loading.adapter or self.collecting.follow
        needed = {"model": model, "data": self.data, "out": self.out}
        if missing := [flag(key) for key, value in needed.items() if value is None]:
            raise GradattrError(f"trace needs {' and '.join(missing)}.")
        if self.judged is not None and self.judging.given:
            raise GradattrError(f"--judged and {flag(self.judging.given[0])} are two judges. Give one.")
        if self.judged is None and (self.sampling.prompts is None or not self.judging.given):
            raise GradattrError(
                "trace needs --prompts and a judge: --judge-pattern, --judge-model or --answer-column. "
                "For replies that are already judged, give --judged."
            )


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """Split training rows' exact scores over their tokens, and over the model's layers.

    TRAIN is a store, and each TARGET a store or a data file. Or give the --out of a trace alone.
    """

    row: tuple[int, ...] | None = option(
        None,
        "The numbers of the rows to explain, counting from 0. The default is the three rows that score highest.",
        minimum=0,
    )
    prompt: str | None = option(None, "A prompt that, together with --reply, is used as the target instead of TARGET.")
    reply: str | None = option(None, "The reply to --prompt.")
    weights: tuple[float, ...] | None = option(
        None,
        "One weight for each TARGET. For example, 1,-1 favours rows that are like the first and unlike the second.",
    )
    metric: Literal["cosine", "dot"] | None = option(
        None,
        "cosine compares only the gradients' directions, and dot also their norms. The default is the metric that a "
        "trace used, or else cosine.",
    )
    by: Literal["predicted", "read"] = option(
        "predicted",
        "Whether each share of the score is shown on the token that the model predicts, or on the token that it reads.",
    )
    out: str | None = option(None, "An .html file to write the highlighted text to.", path=True, output=True)
    overwrite: bool = option(False, "Allow --out to replace an existing file.")
    session: SessionOptions = group(SessionOptions, "Where things are, if they have moved")

    def __post_init__(self) -> None:
        if self.out and not self.out.lower().endswith((".html", ".htm")):
            raise GradattrError(f"--out must end in .html, and {self.out} does not.")
