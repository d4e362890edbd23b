"""The options of `gradattr evaluate`."""

import re
from dataclasses import dataclass
from typing import Any

from gradattr.errors import GradattrError
from gradattr.options.collect import GradientOptions
from gradattr.options.data import RowOptions, TokenOptions
from gradattr.options.declare import group, option, option_of
from gradattr.options.model import LoraOptions, ModelOptions
from gradattr.options.train import OptimizerOptions, TrainOptions


@dataclass(frozen=True, kw_only=True)
class RetrainingOptions:
    """Each means what it does in `train`, and `params` may also be a pattern, as in `collect`."""

    params: str | None = option_of(GradientOptions, "params")
    epochs: int | None = option_of(TrainOptions, "epochs")
    batch_size: int = option(32, "Rows in an optimizer step.", minimum=1)
    micro_batch_size: int = option(4, "Rows that run at once. Gradients add up to --batch-size.", minimum=1)
    optim: OptimizerOptions = group(OptimizerOptions, "Optimizer")
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")

    def __post_init__(self) -> None:
        GradientOptions(params=self.params)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    """Measure how good scores are, on your own model and data. MEASURE is one of:

    lds         How well scores predict the targets' losses after retraining on random subsets.
    selection   The targets' loss after training on the rows that score highest.
    projection  How far a store's cosines are from unprojected ones.

    The retraining is kept in --out, resumes there, and serves any number of score files.

        gradattr evaluate lds --model M --data rows.jsonl --target targets.jsonl --params lora --out truth
        gradattr evaluate lds --out truth --scores cosine.npy,influence.npy
    """

    config: str | None = option(None, "YAML file of options. Flags override it.", path=True)
    data: Any = option(None, "The training rows, in any form that collect takes.")
    target: Any = option(None, "The rows whose losses are measured.")
    out: str | None = option(None, "Folder that keeps the results of retraining.", path=True)
    scores: Any = option(None, "Files from `score --out`, joined by commas; in Python also arrays, or a dict by name.")
    report_on: str | None = option(
        None, "Report on these targets alone, such as 31-130, counting from 1. Selections are made for the others."
    )
    runs: int | None = option(
        None, "Models to train: subsets for lds (default: 64), repeats of each selection (default: 8).", minimum=2
    )
    fraction: float | None = option(
        None, "Share of the rows that each is trained on (default: 0.5 for lds, else 0.05).", minimum=1e-9, maximum=1
    )
    seed: int = option(
        0, "Decides subsets, samples, the order of rows and a fresh adapter.", minimum=0, maximum=2**32 - 1
    )
    store: Any = option(None, "For projection: the store to measure.", path=True)
    sample: int = option(32, "For projection: rows whose whole gradients are compared.", minimum=4)
    loading: ModelOptions = group(
        ModelOptions, "Model, as it is before training (for projection: only if it has moved)"
    )
    training: RetrainingOptions = group(RetrainingOptions, "Training")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of --target, which inherits none", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target, where they differ", prefix="target_", inherits="tokens"
    )

    def __post_init__(self) -> None:
        self.reported()

    def require_sets(self, measure: str) -> None:
        needed = {"--model": self.loading.model or self.loading.adapter, "--data": self.data, "--target": self.target}
        if missing := [name for name, value in needed.items() if value is None]:
            reading = " To read a finished --out, give only --scores, --report-on and --runs." * (measure == "lds")
            raise GradattrError(f"evaluate {measure} needs {' and '.join(missing)}.{reading}")
        if not isinstance(self.loading.model, (str, type(None))):
            raise GradattrError("Retraining takes a model's name or folder, not a live model. Use save_pretrained.")

    def reported(self) -> tuple[int, int] | None:
        """The first and the last target of --report-on, counting from 1."""
        if self.report_on is None:
            return None
        match = re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", self.report_on)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise GradattrError(f"--report-on must look like 31-130, counting from 1, not {self.report_on!r:.40}.")
        return int(match[1]), int(match[2])
