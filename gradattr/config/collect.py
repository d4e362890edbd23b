"""The options of collect, and of doctor, which tries some of them out."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, group, option, option_of
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.errors import GradattrError

MAX_DIM = 1 << 24
BETA = 0.1
LOW_BIT_FORMATS = ("int8", "int4", "int1")


class TransformKind(NamedTuple):
    """What is known of a transform without torch. Its class is in gradients/transforms."""

    made_from: Literal["optimizer state", "fit"] | None = None
    linear: bool = False  # if so, targets get it too, from numbers that the store keeps
    options: tuple[str, ...] = ()  # that it alone uses
    kept_once: bool = False  # whether its fit lies only with the training rows, at their first checkpoint


TRANSFORMS = {
    "none": TransformKind(),
    "sign": TransformKind(),
    "adam": TransformKind("optimizer state"),
    "less": TransformKind("optimizer state"),
    "rms": TransformKind("optimizer state", linear=True),
    "adam-scale": TransformKind("optimizer state", linear=True),
    "ekfac": TransformKind("fit", linear=True, options=("ekfac_rows", "ekfac_damping")),
    "kfac": TransformKind("fit", linear=True, options=("kfac_rows", "kfac_damping"), kept_once=True),
}
LINEAR_TRANSFORMS = [name for name, kind in TRANSFORMS.items() if kind.linear]
OPTIMIZER_TRANSFORMS = [name for name, kind in TRANSFORMS.items() if kind.made_from == "optimizer state"]
FITTED_TRANSFORMS = [name for name, kind in TRANSFORMS.items() if kind.made_from == "fit"]


def target_transform(name: str) -> str:
    """The transform of the targets that go with training rows of this one."""
    return name if name in LINEAR_TRANSFORMS else "none"


@dataclass(frozen=True, kw_only=True)
class GradientOptions:
    """What a row's vector is. `--like` takes these from its store."""

    params: str | None = option(
        None, "full, lora, or a regular expression over parameter names (default: lora with an adapter, else full)."
    )
    projector: Literal["sketch", "rademacher", "none"] = option(
        "sketch", "The fast sketch, the classical dense map, or none to store whole gradients."
    )
    proj_dim: tuple[int, ...] = option(
        (8192,), "Numbers kept for each row; several sizes are collected in one pass.", minimum=1, maximum=MAX_DIM
    )
    seed: int = option(0, "Seed of the projection and of a fresh adapter.", minimum=0, maximum=2**63 - 1)
    transform: str = option(
        "none",
        "Applied to each gradient before the projection; auto takes the best that your files allow. "
        f"Optimizer state serves {', '.join(OPTIMIZER_TRANSFORMS)}.",
        choices=[*TRANSFORMS, "auto"],
    )
    ekfac_rows: int = option(256, "How many training rows ekfac is fitted on.", minimum=1)
    ekfac_damping: float = option(
        1.0, "Added to each of ekfac's variances, as a fraction of their mean in that parameter.", minimum=1e-9
    )
    kfac_rows: int = option(256, "How many training rows kfac is fitted on.", minimum=1)
    kfac_damping: float = option(
        0.1, "Added to the eigenvalues of each of kfac's covariances, as a fraction of their mean.", minimum=1e-4
    )
    features: Literal["gradient", "hidden", "hidden-mean", "hidden-weighted"] = option(
        "gradient",
        "Store gradients, or the final hidden state: at the last labelled token, averaged over the labelled ones, "
        "or averaged over all up to there with weights that rise with position (RDS+).",
    )
    store_dtype: Literal["float16", "float32", "int8", "int4", "int1"] | None = option(
        None, "Precision on disk (default: float16; float32 where nothing is projected). Targets keep a float."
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
    """What is differentiated. Targets never inherit these."""

    objective: Literal["loss", "margin", "dpo", "drift", "direction"] = option(
        "loss",
        "A row's cross-entropy; its log-odds against the labels; DPO's loss; minus its KL divergence from the "
        "reference; or minus its hidden states' product with a direction.",
    )
    beta: float | None = option(None, f"Of dpo (default: {BETA}).", minimum=1e-9)
    reference: str | None = option(
        None, "Model or adapter that dpo and drift compare with (default: the model with its adapter off).", path=True
    )
    direction: str | None = option(None, "A .npy or .safetensors file with one vector of the hidden size.", path=True)
    direction_layer: int | None = option(
        None, "Which of hidden_states it is in: 0 is the embeddings, and -1 the last (default: -1)."
    )

    def require_consistent(self, prefix: str) -> None:
        uses = {"beta": ["dpo"], "reference": ["dpo", "drift"], "direction": ["direction"]}
        for key, names in (uses | {"direction_layer": ["direction"]}).items():
            if getattr(self, key) is not None and self.objective not in names:
                raise GradattrError(
                    f"{flag(prefix + key)} is used only by {flag(prefix + 'objective')} {' and '.join(names)}."
                )
        if self.objective == "direction" and self.direction is None:
            raise GradattrError(f"{flag(prefix + 'objective')} direction needs {flag(prefix + 'direction')}.")


@dataclass(frozen=True, kw_only=True)
class WorkOptions:
    """How the work is done. None of these changes a row, so a run may resume with others."""

    batch_tokens: int | None = option(
        None,
        "Tokens in a batch, padding included (default: 400 or 512 on a CPU; on a GPU, by its free memory).",
        minimum=1,
    )
    batch_size: int | None = option(None, "The most rows in a batch.", minimum=1)
    block_size: int = option(512, "Weights in each generated block of --projector rademacher.", minimum=1)
    shard_rows: int | None = option(None, "The most rows in a shard (default: about 256 MB).", minimum=1)
    plain_autograd: bool = option(False, "Skip the batched path, and take every gradient from autograd, row by row.")
    parallel: Literal["ddp", "fsdp", "zero"] | None = option(
        None, "Under torchrun: a replica on each rank, or one model sharded by FSDP2 or DeepSpeed ZeRO-3."
    )
    part: str | None = option(None, "Collect one part of the rows, such as 3/16, beside independent jobs.")

    def __post_init__(self) -> None:
        self.part_numbers()

    def part_numbers(self) -> tuple[int, int] | None:
        if self.part is None:
            return None
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", self.part)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise GradattrError(f"--part must look like 3/16, with parts numbered from 1, not {self.part!r}.")
        return int(match[1]), int(match[2])


@dataclass(frozen=True, kw_only=True)
class CollectOptions:
    """Project each row's gradient into a store.

    With no model and no data, this runs a bundled sample. Rerun an unfinished command to resume it.
    """

    data: Any = option(None, "File, files, folder or hub data set; in Python also a Dataset, list or DataLoader.")
    target: Any = option(None, "A second set, collected so that it can be compared with the first.")
    out: str | None = option(
        None, "NAME.npy, or a folder for shards (default: train.npy; with --like, target.npy).", path=True, output=True
    )
    target_out: Any = option(
        "target.npy",
        "Where --target goes. Several names, one for each of its files, keep those apart.",
        path=True,
        output=True,
    )
    like: Any = option(None, "Collect --data as targets for this store, with the settings in its record.", path=True)
    checkpoints: tuple[str, ...] | None = option(
        None,
        "Collect at each checkpoint of this training run, ours or a Trainer's, or at each of these folders.",
        path=True,
    )
    follow: str | None = option(
        None, "A trainer's output folder: take each row's gradient near the step that trained on it.", path=True
    )
    config: str | None = option(
        None, "YAML file of options, or the name of a shipped recipe. Flags override it.", path=True
    )
    optimizer_state: Any = option(
        None,
        "Checkpoint with Adam's moments (default: the adapter's or model's); in Python also a live optimizer.",
        path=True,
    )
    loss_fn: Any = option(None, "A function (model, batch) that returns one row's loss.", python_only=True)
    bytes_per_row: int | None = option(
        None,
        "The preset for a budget, such as 16384: --transform ekfac, with 8 dimensions of one bit for each byte.",
        minimum=1,
        maximum=MAX_DIM // 8,
    )
    dry_run: bool = option(False, "Show rows, counts, parameters and the disk needed, and collect nothing.")
    overwrite: bool = option(False, "Replace a store that is already there.")
    loading: ModelOptions = group(ModelOptions, "Model")
    gradient: GradientOptions = group(GradientOptions, "Gradients")
    differentiated: ObjectiveOptions = group(ObjectiveOptions, "Objective")
    target_differentiated: ObjectiveOptions = group(
        ObjectiveOptions, "Objective of --target, which inherits none", prefix="target_"
    )
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of --target, which inherits none", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target, where they differ", prefix="target_", inherits="tokens"
    )
    work: WorkOptions = group(WorkOptions, "Work")


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """Print versions and devices, and check the fast paths against autograd on tiny random models.

    It needs no network, and fails on a mismatch. With --model, it also runs that model on random tokens, and says
    which path it takes, its memory and its rows a second.
    """

    row_tokens: int = option(192, "Length of the rows that --model is timed on.", minimum=4)
    params: str | None = option_of(GradientOptions, "params")
    proj_dim: tuple[int, ...] = option_of(GradientOptions, "proj_dim")
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    loading: ModelOptions = group(ModelOptions, "Model, as in collect", without=["tokenizer"])
    lora: LoraOptions = group(LoraOptions, "Fresh adapter")
