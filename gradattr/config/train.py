"""The options of train, and of evaluate, which trains again and again."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from gradattr.config.collect import GradientOptions, ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, group, option, option_of
from gradattr.config.judging import JudgeOptions, SamplingOptions
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    optimizer: Literal["adamw", "adamw-8bit"] = option("adamw", "The 8-bit one needs the bitsandbytes extra.")
    lr: float = option(2e-5, "Peak learning rate.", minimum=0)
    lora_lr: float | None = option(None, "Peak learning rate of LoRA's own matrices (default: --lr).", minimum=0)
    betas: tuple[float, ...] = option((0.9, 0.999), "Adam's two decay rates.", minimum=0)
    eps: float = option(1e-8, "Adam's epsilon.", minimum=1e-30)
    weight_decay: float = option(0.0, "Decoupled weight decay, on all but biases and norms.", minimum=0)
    max_grad_norm: float = option(1.0, "Clip each step's gradient to this length; 0 never clips.", minimum=0)
    schedule: Literal["cosine", "linear", "constant"] = option("cosine", "How the rate falls after the warm-up.")
    restarts: int = option(0, "Times that the cosine schedule jumps back to the peak.", minimum=0)
    warmup: float = option(0.0, "Steps over which the rate rises from 0; below 1, a share of all steps.", minimum=0)

    def __post_init__(self) -> None:
        if len(self.betas) != 2 or max(self.betas) >= 1:
            raise GradattrError("--betas must be two numbers below 1, such as 0.9,0.999.")
        _require_share_or_count("warmup", self.warmup)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """None of these changes the weights, so a resumed run may have others."""

    save_every: int | None = option(None, "Save every N steps and at the end (default: every epoch).", minimum=1)
    keep: int | None = option(None, "Keep only the last N checkpoints.", minimum=1)
    snapshots: int | None = option(
        None, "Snapshots recorded for collect --follow; 0 records nothing (default: 8 for LoRA, else 0).", minimum=0
    )
    log_every: int = option(1, "Print every N steps. The log files get every step.", minimum=1)
    wandb: str | None = option(None, "Also log to this Weights & Biases project. Needs the wandb extra.")
    overwrite: bool = option(False, "Start again, deleting the run that is in --out.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Fine-tune a causal language model, whole or by LoRA, in one process or under torchrun.

    Each checkpoint in --out holds the weights, tokenizer and optimizer state, ready for `collect --transform adam`.
    Running an unfinished command again resumes it from its last checkpoint.
    """

    config: str | None = option(None, "YAML file of options, or a shipped recipe's name. Flags override it.", path=True)
    data: Any = option(None, "The rows to train on, in any form that collect takes.")
    out: str | None = option(None, "Folder for the checkpoints and logs.", path=True, output=True)
    params: Literal["full", "lora"] | None = option(None, "What is trained (default: lora with --adapter, else full).")
    objective: Literal["loss", "dpo"] = option("loss", "dpo trains an adapter on pairs, against the model without it.")
    beta: float | None = option_of(ObjectiveOptions, "beta")
    from_scratch: bool = option(False, "Take only the configuration from --model, and start from random weights.")
    modules_to_save: tuple[str, ...] | None = option(None, "Layers trained whole beside a fresh adapter, at --lr.")
    fraction: float = option(1.0, "Train on this random share of the rows.", minimum=1e-9, maximum=1)
    holdout: float = option(0.0, "Rows set aside for a loss at each checkpoint; below 1, a share of all.", minimum=0)
    seed: int = option(0, "Decides the rows, their order, fresh weights and dropout.", minimum=0, maximum=2**32 - 1)
    epochs: int | None = option(None, "Passes over the rows (default: 1).", minimum=1)
    steps: int | None = option(None, "Take N optimizer steps, whatever --epochs says.", minimum=1)
    batch_size: int = option(32, "Rows in an optimizer step, over all ranks.", minimum=1)
    micro_batch_size: int = option(4, "Rows that a rank runs at once. Gradients add up to --batch-size.", minimum=1)
    lora_dropout: float = option(0.0, "Dropout on the input of a fresh adapter.", minimum=0, maximum=0.99)
    residual_dropout: float = option(
        0.0, "Dropout on what attention and MLP add in each block.", minimum=0, maximum=0.99
    )
    dropout_by_depth: bool = option(
        False, "Let --residual-dropout rise from 0 in the first block to its value in the last."
    )
    compile: bool = option(False, "Compile each block with torch.compile.")
    parallel: Literal["ddp", "fsdp", "zero", "tp"] | None = option(
        None, "Under torchrun: replicas (the default), FSDP2, DeepSpeed ZeRO, or tensor parallelism."
    )
    deepspeed: str | None = option(
        None, "DeepSpeed JSON for --parallel zero (default: deepspeed/zero3.json).", path=True
    )

    loading: ModelOptions = group(ModelOptions, "Model")
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
    rows: RowOptions = group(RowOptions, "Rows")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    optim: OptimizerOptions = group(OptimizerOptions, "Optimizer")
    output: OutputOptions = group(OutputOptions, "Checkpoints and logs")

    def __post_init__(self) -> None:
        needed = {"model": self.loading.model or self.loading.adapter, "data": self.data, "out": self.out}
        if missing := [flag(key) for key, value in needed.items() if value is None]:
            raise GradattrError(f"train needs {' and '.join(missing)}.")
        if not isinstance(self.loading.model, (str, type(None))):
            raise GradattrError("train takes a model's name or folder, not a live model. Use save_pretrained first.")
        _require_share_or_count("holdout", self.holdout)
        if self.compile and self.parallel == "tp":
            raise GradattrError(
                "--compile fails on split layers when lengths vary. Leave it out, or use --parallel fsdp."
            )
        quantized = {"--quantize": self.loading.quantize, "--optimizer adamw-8bit": self.optim.optimizer != "adamw"}
        for setting, used in quantized.items():
            if used and self.parallel not in (None, "ddp"):
                raise GradattrError(
                    f"{setting} cannot be used with --parallel {self.parallel}, which would cut through its blocks of "
                    "numbers. Use --parallel ddp."
                )
        self._check_what_is_trained()

    @property
    def trains_adapter(self) -> bool:
        return self.params == "lora" or self.loading.adapter is not None

    def _check_what_is_trained(self) -> None:
        adapter = self.loading.adapter
        if adapter and self.params == "full":
            raise GradattrError("--params full cannot train a model under an adapter. Merge the adapter into it first.")
        if self.from_scratch and self.trains_adapter:
            raise GradattrError("--from-scratch needs --params full: an adapter is of no use on random weights.")

    def require_used(self, given: set[str]) -> None:
        """Refuse what only LoRA can use. This waits until it is known whether --model is itself an adapter."""
        if self.loading.quantize and not self.trains_adapter:
            raise GradattrError("Quantized weights cannot be trained. Add --params lora, or leave out --quantize.")
        if self.objective == "dpo" and not self.trains_adapter:
            raise GradattrError(
                "--objective dpo takes the model without its adapter as the reference. Add --params lora."
            )
        for key in sorted(key for key in given if key.startswith("lora_") or key == "modules_to_save"):
            if not self.trains_adapter:
                raise GradattrError(f"{flag(key)} needs --params lora.")
            if self.loading.adapter and key != "lora_lr":
                raise GradattrError(
                    f"{flag(key)} is for a fresh adapter, and {self.loading.adapter} has its own settings."
                )


def _require_share_or_count(key: str, value: float) -> None:
    if value >= 1 and value != int(value):
        raise GradattrError(f"{flag(key)} must be a share below 1 or a whole number, not {value}.")


@dataclass(frozen=True, kw_only=True)
class RetrainingOptions:
    """Each means what it does in `train`, and `params` may also be a pattern, as in `collect`."""

    params: str | None = option_of(GradientOptions, "params")
    objective: Literal["loss", "dpo"] = option_of(TrainOptions, "objective")
    beta: float | None = option_of(TrainOptions, "beta")
    epochs: int | None = option_of(TrainOptions, "epochs")
    batch_size: int = option(32, "Rows in an optimizer step.", minimum=1)
    micro_batch_size: int = option(4, "Rows that run at once. Gradients add up to --batch-size.", minimum=1)
    snapshots: int | None = option_of(OutputOptions, "snapshots")
    optim: OptimizerOptions = group(OptimizerOptions, "Optimizer")
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")

    def __post_init__(self) -> None:
        GradientOptions(params=self.params)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    """Measure how good scores are, on your own model and data. MEASURE is one of:

    lds         How well scores predict the targets' losses after retraining on random subsets.
    selection   The targets' loss, or with a judge the accuracy, after training on the rows that score highest.
    removal     A behaviour's rate, or the targets' loss, after training without the rows that score highest.
    compare     The same figures for --model and for --fixed, which you trained again after a fix of your own.
    projection  How far a store's cosines are from unprojected ones.

    The retraining is kept in --out, resumes there, and serves any number of score files.
    """

    config: str | None = option(None, "YAML file of options. Flags override it.", path=True)
    data: Any = option(None, "The training rows, in any form that collect takes.")
    target: Any = option(None, "The rows whose losses are measured.")
    out: str | None = option(None, "Folder that keeps the results of retraining.", path=True, output=True)
    scores: Any = option(None, "Files from `score --out`, joined by commas; in Python also arrays, or a dict by name.")
    follow: str | None = option(
        None, "For removal: a recorded run to replay, in place of a model and training options.", path=True
    )
    fixed: str | None = option(None, "For compare: the model or adapter that was trained after the fix.", path=True)
    report_on: str | None = option(
        None, "Report on these targets alone, such as 31-130, counting from 1. Selections are made for the others."
    )
    runs: int | None = option(
        None,
        "Models to train: subsets for lds (default: 64), repeats of a selection (8) or of a removal (4), "
        "or random controls with --follow (1).",
        minimum=1,
    )
    fraction: float | None = option(
        None, "Share of the rows that each is trained on (default: 0.5 for lds, else 0.05).", minimum=1e-9, maximum=1
    )
    count: int | None = option(None, "Rows that removal leaves out, or that selection takes.", minimum=1)
    quota: bool = option(
        False, "For selection: the scores' own targets, which need not be --target, take turns to pick, as in select."
    )
    other: Any = option(
        None, "For removal and compare: rows whose loss should not rise (default for removal: training rows)."
    )
    drop_fraction: float | None = option(
        None, "For lds, in place of --fraction: share of the rows that each leaves out.", minimum=1e-9, maximum=1
    )
    zero_weight: bool = option(
        False, "For lds: rows that are left out keep their places in the batches, at zero weight."
    )
    repeats: int | None = option(
        None, "For lds: subsets that are trained again, with rows in another order (default: 8).", minimum=0
    )
    seed: int = option(
        0, "Decides subsets, samples, the order of rows and a fresh adapter.", minimum=0, maximum=2**32 - 1
    )
    store: Any = option(None, "For projection: the store to measure.", path=True)
    sample: int = option(32, "For projection: rows whose whole gradients are compared.", minimum=4)
    loading: ModelOptions = group(
        ModelOptions, "Model, before training (for compare: before the fix; for projection: only if it has moved)"
    )
    sampling: SamplingOptions = group(
        SamplingOptions, "Replies, for selection, removal and compare (default: to --target's prompts)"
    )
    judging: JudgeOptions = group(JudgeOptions, "Judge")
    training: RetrainingOptions = group(RetrainingOptions, "Training")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of --target and --prompts", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target, where they differ", prefix="target_", inherits="tokens"
    )

    def __post_init__(self) -> None:
        self.reported()
        if self.fraction and self.count:
            raise GradattrError("--fraction and --count say the same thing. Give one of them.")
        if self.fraction and self.drop_fraction:
            raise GradattrError("--fraction and --drop-fraction say the same thing. Give one of them.")
        if self.runs == 1 and not self.follow:
            raise GradattrError("--runs must be at least 2, unless a run is replayed with --follow.")
        if self.repeats == 1:
            raise GradattrError("--repeats must be 0 or at least 2, since a correlation needs two subsets.")

    def require_sets(self, measure: str) -> None:
        model = self.loading.model or self.loading.adapter
        behaviour = {
            "--target, or --prompts with a judge": self.sampling.prompts if self.target is None else self.target
        }
        needed = {"--model": model, "--data": self.data, "--target": self.target}
        if measure == "removal":
            needed = {"--model or --follow": model or self.follow, "--data": self.data, "--scores": self.scores}
            needed |= {"--count": self.count or self.fraction} | behaviour
        elif measure == "compare":
            needed = {"--model": model, "--fixed": self.fixed} | behaviour
        if missing := [name for name, value in needed.items() if value is None]:
            message = f"evaluate {measure} needs {' and '.join(missing)}."
            if measure == "lds":
                message += " To read a finished --out, give only --scores, --report-on and --runs."
            raise GradattrError(message)
        if not isinstance(self.loading.model, (str, type(None))):
            raise GradattrError("evaluate takes a model's name or folder, not a live model. Use save_pretrained.")

    def reported(self) -> tuple[int, int] | None:
        """The first and the last target of --report-on, counting from 1."""
        if self.report_on is None:
            return None
        match = re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", self.report_on)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise GradattrError(f"--report-on must look like 31-130, counting from 1, not {self.report_on!r:.40}.")
        return int(match[1]), int(match[2])
