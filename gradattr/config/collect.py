"""The options of `gradattr collect` and `gradattr doctor`, and the list of gradient transforms."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, group, option, option_of, parse_range
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError

MAX_DIM = 1 << 24
BETA = 0.1  # the default of --beta, for DPO
LOW_BIT_FORMATS = ("int8", "int4", "int1")


class TransformKind(NamedTuple):
    """What is known about a transform without importing torch. Its implementation is in gradients/transforms."""

    made_from: Literal["optimizer state", "fit"] | None = None  # "fit": statistics of a sample of training rows
    linear: bool = False  # a linear transform is also applied to targets, from state that the store keeps
    options: tuple[str, ...] = ()  # the options that only this transform uses
    shares_fit: bool = False  # if so, only the first checkpoint of the training store holds the fitted arrays


TRANSFORMS = {
    "none": TransformKind(),
    "sign": TransformKind(),
    "adam": TransformKind("optimizer state"),
    "less": TransformKind("optimizer state"),
    "rms": TransformKind("optimizer state", linear=True),
    "adam-scale": TransformKind("optimizer state", linear=True),
    "ekfac": TransformKind("fit", linear=True, options=("ekfac_rows", "ekfac_damping")),
    "kfac": TransformKind("fit", linear=True, options=("kfac_rows", "kfac_damping"), shares_fit=True),
}
LINEAR_TRANSFORMS = [name for name, kind in TRANSFORMS.items() if kind.linear]
OPTIMIZER_TRANSFORMS = [name for name, kind in TRANSFORMS.items() if kind.made_from == "optimizer state"]
FITTED_TRANSFORMS = [name for name, kind in TRANSFORMS.items() if kind.made_from == "fit"]


def target_transform(name: str) -> str:
    """Return the transform that targets get when the training rows have the transform `name`."""
    return name if name in LINEAR_TRANSFORMS else "none"


@dataclass(frozen=True, kw_only=True)
class GradientOptions:
    """These options define the vector that is stored for a row. `--like` takes them from its store."""

    params: str | None = option(
        None,
        "The parameters to differentiate: full, lora, or a regular expression that matches their names. The default "
        "is lora if there is an adapter, and full otherwise.",
    )
    projector: Literal["sketch", "rademacher", "none"] = option(
        "sketch",
        "How gradients are compressed. sketch is a fast sparse projection, rademacher is the classical dense "
        "projection, and none stores whole gradients.",
    )
    proj_dim: tuple[int, ...] = option(
        (8192,),
        "How many numbers are stored for each row. If you give several sizes, all are collected in one pass.",
        minimum=1,
        maximum=MAX_DIM,
    )
    seed: int = option(0, "The random seed of the projection and of a fresh adapter.", minimum=0, maximum=2**63 - 1)
    transform: str = option(
        "none",
        "How each gradient is rescaled before it is projected. auto chooses the best transform that your files "
        f"allow. These need saved optimizer state: {', '.join(OPTIMIZER_TRANSFORMS)}.",
        choices=[*TRANSFORMS, "auto"],
    )
    ekfac_rows: int = option(256, "The number of training rows that --transform ekfac is fitted on.", minimum=1)
    ekfac_damping: float = option(
        1.0,
        "The damping that ekfac adds to each variance, as a fraction of the mean variance of that parameter.",
        minimum=1e-9,
    )
    kfac_rows: int = option(256, "The number of training rows that --transform kfac is fitted on.", minimum=1)
    kfac_damping: float = option(
        0.1,
        "The damping that kfac adds to the eigenvalues of each covariance matrix, as a fraction of their mean.",
        minimum=1e-4,
    )
    features: Literal["gradient", "hidden", "hidden-mean", "hidden-weighted"] = option(
        "gradient",
        "What is stored for each row. gradient is its gradient, and hidden is the final hidden state at its last "
        "labelled token. hidden-mean averages that state over the labelled tokens. hidden-weighted averages it over "
        "all tokens up to the last labelled one, with more weight on later tokens (RDS+).",
    )
    store_dtype: Literal["float16", "float32", "int8", "int4", "int1"] | None = option(
        None,
        "The number format on disk. The default is float16, or float32 if nothing is projected. Targets are always "
        "stored as floats.",
    )

    def __post_init__(self) -> None:
        if len(set(self.proj_dim)) < len(self.proj_dim):
            raise GradattrError("--proj-dim names a size twice.")
        if self.features != "gradient" and self.transform != "none":
            raise GradattrError(f"--transform {self.transform} works on gradients, not on --features {self.features}.")
        try:
            re.compile(self.params or "")
        except re.error as error:
            raise GradattrError(f"--params must be full, lora or a regular expression: {error}.") from None


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions:
    """These options choose the quantity that is differentiated. Targets never inherit them."""

    objective: Literal["loss", "margin", "dpo", "drift", "direction"] = option(
        "loss",
        "The quantity whose gradient is taken. loss is the row's cross-entropy, margin is the log-odds against its "
        "labels, and dpo is the DPO loss. drift is the negative KL divergence from --reference. direction is the "
        "negative dot product of the hidden states with --direction.",
    )
    beta: float | None = option(None, f"The beta of the DPO loss. The default is {BETA}.", minimum=1e-9)
    reference: str | None = option(
        None,
        "The model or adapter that the dpo and drift objectives compare with. The default is the model with its "
        "adapter switched off.",
        path=True,
    )
    direction: str | None = option(
        None,
        "A .npy or .safetensors file for the direction objective. It holds one vector of the model's hidden size.",
        path=True,
    )
    direction_layer: int | None = option(
        None,
        "The index into the model's hidden_states at which the direction applies. 0 is the embeddings, and the "
        "default, -1, is the last layer.",
    )

    def check_objective_options(self, prefix: str) -> None:
        """Refuse options that the objective does not use. `prefix` is "target_" for the targets' objective."""
        objectives_by_option = {
            "beta": ["dpo"],
            "reference": ["dpo", "drift"],
            "direction": ["direction"],
            "direction_layer": ["direction"],
        }
        for key, names in objectives_by_option.items():
            if getattr(self, key) is not None and self.objective not in names:
                raise GradattrError(
                    f"{flag(prefix + key)} is used only by {flag(prefix + 'objective')} {' and '.join(names)}."
                )
        if self.objective == "direction" and self.direction is None:
            raise GradattrError(f"{flag(prefix + 'objective')} direction needs {flag(prefix + 'direction')}.")


@dataclass(frozen=True, kw_only=True)
class WorkOptions:
    """These options affect only speed and memory, so an interrupted run can be resumed with other values."""

    batch_tokens: int | None = option(
        None,
        "The most tokens in a batch, including padding. The default is 400 or 512 on a CPU, and depends on the free "
        "memory on a GPU.",
        minimum=1,
    )
    batch_size: int | None = option(None, "The most rows in a batch.", minimum=1)
    block_size: int = option(
        512, "How many weights --projector rademacher handles in each block of its random matrix.", minimum=1
    )
    shard_rows: int | None = option(
        None, "The most rows in one shard of a store. By default, a shard is about 256 MB.", minimum=1
    )
    plain_autograd: bool = option(
        False,
        "Compute each row's gradient with ordinary autograd, one row at a time, instead of with the faster batched "
        "code.",
    )
    parallel: Literal["ddp", "fsdp", "zero"] | None = option(
        None,
        "How the ranks share the model under torchrun. ddp loads a copy on each rank, fsdp shards it with FSDP2, "
        "and zero shards it with DeepSpeed ZeRO-3.",
    )
    part: str | None = option(
        None, "Collect only one part of the rows, such as 3/16, so that independent jobs can fill one store."
    )

    def __post_init__(self) -> None:
        self.part_numbers()

    def part_numbers(self) -> tuple[int, int] | None:
        """Return the two numbers of --part, or None if it is not set."""
        return parse_range("part", self.part, "3/16") if self.part else None


@dataclass(frozen=True, kw_only=True)
class CollectOptions:
    """Project each row's gradient into a store.

    With no model and no data, this runs a bundled sample. Rerun an unfinished command to resume it.
    """

    data: Any = option(
        None,
        "The rows to collect: one or more files, a folder, or a data set on the hub. In Python, it can also be a "
        "Dataset, a list or a DataLoader.",
    )
    target: Any = option(
        None, "The rows to score --data against. They are collected with matching settings, into a store of their own."
    )
    out: str | None = option(
        None,
        "Where the store is written: a .npy file, or a folder of shards. The default is train.npy, or target.npy "
        "with --like.",
        path=True,
        output=True,
    )
    target_out: Any = option(
        "target.npy",
        "Where the store of --target is written. To keep several target files apart, give one name for each.",
        path=True,
        output=True,
    )
    like: Any = option(
        None,
        "An existing store of training rows. --data is collected as targets for it, with the settings that it records.",
        path=True,
    )
    checkpoints: tuple[str, ...] | None = option(
        None,
        "Collect at several checkpoints. Give the output folder of gradattr train or of a Trainer, or a list of "
        "checkpoint folders.",
        path=True,
    )
    follow: str | None = option(
        None,
        "The output folder of a training run. Each row's gradient is taken near the step that trained on it.",
        path=True,
    )
    config: str | None = option(
        None,
        "A YAML file of options, or the name of a recipe that ships with gradattr. Flags override its values.",
        path=True,
    )
    optimizer_state: Any = option(
        None,
        "The checkpoint that holds Adam's moments. The default is the folder of the adapter or model. In Python, it "
        "can also be a live optimizer.",
        path=True,
    )
    loss_fn: Any = option(
        None, "A function that takes the model and a batch of one row, and returns that row's loss.", python_only=True
    )
    bytes_per_row: int | None = option(
        None,
        "Choose the settings from a disk budget for each row, such as 16384. This uses --transform ekfac, and "
        "stores 8 one-bit dimensions in each byte.",
        minimum=1,
        maximum=MAX_DIM // 8,
    )
    dry_run: bool = option(
        False,
        "Show sample rows, counts, the selected parameters and the disk space needed, without collecting anything.",
    )
    overwrite: bool = option(False, "Replace an existing store.")
    loading: ModelOptions = group(ModelOptions, "Model")
    gradient: GradientOptions = group(GradientOptions, "Gradients")
    differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective")
    target_differentiated: ObjectiveOptions = group(
        ObjectiveOptions, "Objective of --target (never inherited from --data)", prefix="target_"
    )
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(
        RowOptions, "Rows and columns of --target (never inherited from --data)", prefix="target_"
    )
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target (by default, as for --data)", prefix="target_", inherits="tokens"
    )
    work: WorkOptions = group(WorkOptions, "Work")


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """Print versions and devices, and check the fast paths against autograd on tiny random models.

    It needs no network, and fails on a mismatch. With --model, it also runs that model on random tokens, and
    reports which gradient code it uses, how much memory it needs, and how many rows it processes each second.
    """

    row_tokens: int = option(192, "The length in tokens of the random rows on which --model is timed.", minimum=4)
    params: str | None = option_of(GradientOptions, "params")
    proj_dim: tuple[int, ...] = option_of(GradientOptions, "proj_dim")
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    loading: ModelOptions = group(ModelOptions, "Model, as in collect", without=["tokenizer"])
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
