"""The options of `gradattr train`, and of `gradattr evaluate`, which retrains a model many times."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.config.collect import CollectOptions, GradientOptions, ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, group, option, option_of, parse_range
from gradattr.config.judging import JudgeOptions, SamplingOptions
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    optimizer: Literal["adamw", "adamw-8bit"] = option(
        "adamw", "The optimizer to train with. adamw-8bit needs the bitsandbytes extra."
    )
    lr: float = option(2e-5, "The peak learning rate.", minimum=0)
    lora_lr: float | None = option(None, "The peak learning rate of the LoRA matrices. The default is --lr.", minimum=0)
    betas: tuple[float, ...] = option((0.9, 0.999), "The decay rates of Adam's first and second moments.", minimum=0)
    eps: float = option(1e-8, "The epsilon that Adam adds to its denominator.", minimum=1e-30)
    weight_decay: float = option(
        0.0, "The decoupled weight decay. It applies to all weights except biases and normalization layers.", minimum=0
    )
    max_grad_norm: float = option(1.0, "Clip each step's gradient to this norm. 0 switches clipping off.", minimum=0)
    schedule: Literal["cosine", "linear", "constant"] = option(
        "cosine", "How the learning rate changes after the warm-up."
    )
    restarts: int = option(
        0, "The number of times that the cosine schedule jumps back to the peak learning rate.", minimum=0
    )
    warmup: float = option(
        0.0,
        "The number of steps over which the learning rate rises from 0. A value below 1 is a fraction of all steps.",
        minimum=0,
    )

    def __post_init__(self) -> None:
        if len(self.betas) != 2 or max(self.betas) >= 1:
            raise GradattrError("--betas must be two numbers below 1, such as 0.9,0.999.")
        _check_fraction_or_count("warmup", self.warmup)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """These options do not affect the weights, so an interrupted run can be resumed with other values."""

    save_every: int | None = option(
        None, "Save a checkpoint every N steps, and at the end. The default is to save after each epoch.", minimum=1
    )
    keep: int | None = option(None, "Keep only the last N checkpoints.", minimum=1)
    snapshots: int | None = option(
        None,
        "The number of snapshots of the weights to record for collect --follow. 0 records nothing. The default is 8 "
        "for LoRA, and 0 otherwise.",
        minimum=0,
    )
    log_every: int | None = option(
        None,
        "Print a line of metrics every N steps. The default is to print one at each checkpoint. The log files get "
        "every step.",
        minimum=1,
    )
    wandb: str | None = option(None, "Also log to this Weights & Biases project. This needs the wandb extra.")
    overwrite: bool = option(False, "Delete the run that is in --out, and start again.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Fine-tune a causal language model, whole or by LoRA, in one process or under torchrun.

    Each checkpoint in --out holds the weights, tokenizer and optimizer state, ready for `collect --transform adam`.
    Running an unfinished command again resumes it from its last checkpoint.
    """

    config: str | None = option_of(CollectOptions, "config")
    data: Any = option(None, "The rows to train on, in any format that collect accepts.")
    out: str | None = option(None, "The folder for the checkpoints and logs.", path=True, output=True)
    params: Literal["full", "lora"] | None = option(
        None,
        "Whether all weights or a LoRA adapter are trained. The default is lora with --adapter, and full otherwise.",
    )
    objective: Literal["loss", "dpo"] = option(
        "loss",
        "The training loss. loss is cross-entropy. dpo trains an adapter on preference pairs, and uses the model "
        "without the adapter as the reference.",
    )
    beta: float | None = option_of(ObjectiveOptions, "beta")
    from_scratch: bool = option(False, "Start from random weights, and take only the configuration from --model.")
    modules_to_save: tuple[str, ...] | None = option(
        None, "The layers that are trained in full beside a fresh adapter, at the learning rate --lr."
    )
    fraction: float = option(1.0, "Train on this fraction of the rows, chosen at random.", minimum=1e-9, maximum=1)
    holdout: float = option(
        0.0,
        "The number of rows to hold out for a validation loss at each checkpoint. A value below 1 is a fraction of "
        "all rows.",
        minimum=0,
    )
    seed: int = option(
        0,
        "The random seed for the choice and order of rows, for fresh weights and for dropout.",
        minimum=0,
        maximum=2**32 - 1,
    )
    epochs: int | None = option(None, "The number of passes over the rows. The default is 1.", minimum=1)
    steps: int | None = option(None, "Train for N optimizer steps. This overrides --epochs.", minimum=1)
    batch_size: int = option(32, "The number of rows in one optimizer step, summed over all ranks.", minimum=1)
    micro_batch_size: int = option(
        4,
        "The number of rows in one forward pass on each rank. Gradients are accumulated up to --batch-size.",
        minimum=1,
    )
    lora_dropout: float = option(0.0, "The dropout rate on the input of a fresh adapter.", minimum=0, maximum=0.99)
    residual_dropout: float = option(
        0.0, "The dropout rate on the outputs of each block's attention and MLP.", minimum=0, maximum=0.99
    )
    dropout_by_depth: bool = option(
        False, "Raise the dropout rate from 0 in the first block to --residual-dropout in the last."
    )
    fp8: bool = option(
        False,
        "Multiply in 8-bit floating point in the blocks' linear layers. This needs the fp8 extra, and is emulated on "
        "a device without float8 kernels.",
    )
    compile: bool = option(False, "Compile each block with torch.compile.")
    parallel: Literal["ddp", "fsdp", "zero", "tp"] | None = option(
        None,
        "How the ranks share the model under torchrun. ddp, the default, keeps a copy on each rank. fsdp uses "
        "FSDP2, zero uses DeepSpeed ZeRO, and tp uses tensor parallelism.",
    )
    deepspeed: str | None = option(
        None,
        "The DeepSpeed JSON file for --parallel zero. The default is deepspeed/zero3.json, which ships with gradattr.",
        path=True,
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
        _check_fraction_or_count("holdout", self.holdout)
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
        if self.fp8 and self.loading.quantize:
            raise GradattrError("--fp8 needs unquantized weights. Leave out --quantize or --fp8.")
        if self.fp8 and self.parallel in ("zero", "tp"):
            raise GradattrError(f"--fp8 cannot be used with --parallel {self.parallel}. Use --parallel fsdp.")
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

    def check_lora_options(self, keys_set: set[str]) -> None:
        """Refuse what only LoRA can use. This waits until it is known whether --model is itself an adapter."""
        if self.loading.quantize and not self.trains_adapter:
            raise GradattrError("Quantized weights cannot be trained. Add --params lora, or leave out --quantize.")
        if self.objective == "dpo" and not self.trains_adapter:
            raise GradattrError(
                "--objective dpo takes the model without its adapter as the reference. Add --params lora."
            )
        for key in sorted(key for key in keys_set if key.startswith("lora_") or key == "modules_to_save"):
            if not self.trains_adapter:
                raise GradattrError(f"{flag(key)} needs --params lora.")
            if self.loading.adapter and key != "lora_lr":
                raise GradattrError(
                    f"{flag(key)} is for a fresh adapter, and {self.loading.adapter} has its own settings."
                )


def _check_fraction_or_count(key: str, value: float) -> None:
    if value >= 1 and value != int(value):
        raise GradattrError(f"{flag(key)} must be a share below 1 or a whole number, not {value}.")


@dataclass(frozen=True, kw_only=True)
class RetrainingOptions:
    """These options mean what they do in `train`, but `params` can also be a regular expression, as in `collect`."""

    params: str | None = option_of(GradientOptions, "params")
    objective: Literal["loss", "dpo"] = option_of(TrainOptions, "objective")
    beta: float | None = option_of(TrainOptions, "beta")
    epochs: int | None = option_of(TrainOptions, "epochs")
    batch_size: int = option(32, "The number of rows in one optimizer step.", minimum=1)
    micro_batch_size: int = option(
        4, "The number of rows in one forward pass. Gradients are accumulated up to --batch-size.", minimum=1
    )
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

    config: str | None = option(None, "A YAML file of options. Flags override its values.", path=True)
    data: Any = option(None, "The training rows, in any format that collect accepts.")
    target: Any = option(None, "The rows whose losses are measured.")
    out: str | None = option(None, "The folder that caches the results of retraining.", path=True, output=True)
    scores: Any = option(
        None,
        "The files from `score --out` to evaluate, joined by commas. In Python, they can also be arrays, or a dict "
        "from names to either. For removal with --follow, they can also be token scores, or the masked data that "
        "select or trace wrote.",
    )
    follow: str | None = option(
        None, "For removal, a recorded training run to replay. It replaces --model and the training options.", path=True
    )
    fixed: str | None = option(None, "For compare, the model or adapter that was trained after the fix.", path=True)
    report_on: str | None = option(
        None,
        "Report only on this range of targets, counting from 1, such as 31-130. Rows are then selected for the "
        "other targets.",
    )
    runs: int | None = option(
        None,
        "The number of models to train. For lds it is the number of subsets, 64 by default. For selection and "
        "removal it is the number of repeats, 8 and 4 by default. With --follow it is the number of random "
        "controls, 1 by default.",
        minimum=1,
    )
    fraction: float | None = option(
        None,
        "The fraction of the rows that each model is trained on, or that removal leaves out. The default is 0.5 for "
        "lds, and 0.05 for selection.",
        minimum=1e-9,
        maximum=1,
    )
    count: int | None = option(
        None,
        "The number of rows that removal leaves out, or that selection trains on. For token scores, it is the number "
        "of tokens that removal masks.",
        minimum=1,
    )
    quota: bool = option(
        False,
        "For selection, let the targets take turns to choose rows, as in select. These are the targets that the "
        "scores were computed for, which may differ from --target.",
    )
    other: Any = option(
        None,
        "For removal and compare, rows whose loss should not rise. The default for removal is a sample of the "
        "training rows.",
    )
    drop_fraction: float | None = option(
        None,
        "For lds, the fraction of the rows that each subset leaves out. It replaces --fraction.",
        minimum=1e-9,
        maximum=1,
    )
    zero_weight: bool = option(
        False, "For lds, keep the rows that are left out in their batches, with a weight of zero."
    )
    repeats: int | None = option(
        None,
        "For lds, the number of subsets that are trained a second time with their rows in another order. The "
        "default is 8.",
        minimum=0,
    )
    seed: int = option(
        0, "The random seed for subsets, samples, the order of rows and a fresh adapter.", minimum=0, maximum=2**32 - 1
    )
    store: Any = option(None, "For projection, the store to measure.", path=True)
    sample: int = option(32, "For projection, the number of rows whose unprojected gradients are compared.", minimum=4)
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
        TokenOptions, "Tokens of --target (by default, as for --data)", prefix="target_", inherits="tokens"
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

    def check_required_inputs(self, measure: str) -> None:
        """Raise an error unless the model and the data sets that this measure needs are all set."""
        model = self.loading.model or self.loading.adapter
        behaviour = {
            "--target, or --prompts with a judge": self.sampling.prompts if self.target is None else self.target
        }
        needed = {"--model": model, "--data": self.data, "--target": self.target}
        if measure == "removal":
            needed = {"--model or --follow": model or self.follow, "--data": self.data, "--scores": self.scores}
            needed |= behaviour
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
        """Return the first and the last target of --report-on, counting from 1."""
        return parse_range("report_on", self.report_on, "31-130") if self.report_on else None
