"""Training under DeepSpeed's ZeRO: its configuration and its optimizer steps."""

import json
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradattr.config.recipes import find_recipe
from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError
from gradattr.models.parallel import blocks_of, cast_unsharded
from gradattr.models.ranks import Ranks
from gradattr.models.zero import import_deepspeed, zero_engine
from gradattr.training.optimizer import make_optimizer
from gradattr.utils.console import note

_AUTO = "auto"
_CLASSES_IN_SHARDS = {
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
}
_IMPLEMENTATION_KEYS = ("torch_adam",)
# These would split the model or the step in ways that the loop does not know of.
_UNSUPPORTED = (
    "tensor_parallel",
    "expert_parallel",
    "pipeline",
    "sequence_parallel_size",
    "elasticity",
    "torch_autocast",
)

_TAG = "zero"


def zero_config(options: TrainOptions, ranks: int, passes: int, hidden_size: int) -> dict[str, Any]:
    """The user's DeepSpeed JSON, completed from the flags. Where the two disagree, the run is refused."""
    with _named(options) as path:
        return _completed(_read(path), options, ranks, passes, hidden_size)


def rules_out(options: TrainOptions, dtype: str) -> bool:
    """Whether the JSON turns this half precision off."""
    with _named(options) as path:
        return _read(path).get("bf16" if dtype == "bfloat16" else "fp16", {}).get("enabled") is False


@contextmanager
def _named(options: TrainOptions) -> Iterator[Path]:
    path = find_recipe(options.deepspeed or "deepspeed/zero3.json")
    try:
        yield path
    except GradattrError as error:
        raise GradattrError(f"{path}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GradattrError(f"not valid JSON: {error}") from None
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise GradattrError("zero_optimization.stage must be 1, 2 or 3. For plain replicas use --parallel ddp.")
    for key in ("optimizer", "scheduler", "fp16", "bf16"):
        if not isinstance(config.get(key, {}), dict):
            raise GradattrError(f"{key} must be a JSON object.")
    for key in _UNSUPPORTED:
        if key in config:
            raise GradattrError(f"{key} is not supported. Remove it.")
    offload = zero.get("offload_optimizer")
    if isinstance(offload, dict) and offload.get("device") == "nvme":
        raise GradattrError("optimizer state on NVMe is saved in a form that collect cannot read. Offload to cpu.")
    return config


def _completed(
    config: dict[str, Any], options: TrainOptions, ranks: int, passes: int, hidden_size: int
) -> dict[str, Any]:
    for key in ("optimizer", "scheduler"):
        if key in config:
            _drop_section(config, key)
    micro = min(options.micro_batch_size, -(-options.batch_size // ranks))
    dtype = options.loading.dtype
    _decide(config, "train_batch_size", options.batch_size, "--batch-size")
    _decide(config, "train_micro_batch_size_per_gpu", micro, "--micro-batch-size")
    _decide(config, "gradient_accumulation_steps", passes, "--batch-size")
    _decide(config, "gradient_clipping", options.optim.max_grad_norm, "--max-grad-norm")
    _decide(config, "managed_gradient_accumulation", True, "gradattr")
    _decide(config.setdefault("bf16", {}), "enabled", dtype == "bfloat16", "--dtype", "bf16.")
    _decide(config.setdefault("fp16", {}), "enabled", dtype == "float16", "--dtype", "fp16.")
    # DeepSpeed wants the product, but the loop's batches need not divide evenly.
    del config["train_batch_size"]
    config["zero_force_ds_cpu_optimizer"] = False

    zero = config["zero_optimization"]
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero |= {key: size for key, size in sizes.items() if zero.get(key) == _AUTO}
    if options.compile and zero["stage"] == 3:
        raise GradattrError("--compile cannot trace stage 3, which swaps weights in and out. Use stage 2 or FSDP.")
    return config


def _decide(section: dict[str, Any], key: str, value: Any, source: str, path: str = "") -> None:
    if section.get(key, _AUTO) not in (_AUTO, value):
        raise GradattrError(
            f'{path}{key} is {json.dumps(section[key])}, but {source} makes it {json.dumps(value)}. Set it to "auto".'
        )
    section[key] = value


def _drop_section(config: dict[str, Any], key: str) -> None:
    section = config.pop(key)
    params = section.get("params", {})
    fixed = [name for name in params if params[name] != _AUTO and name not in _IMPLEMENTATION_KEYS]
    if key == "optimizer" and str(section.get("type")).lower() not in ("adam", "adamw"):
        fixed.insert(0, "type")
    if fixed:
        raise GradattrError(f"the {key} is set by flags, so its {fixed[0]} would be ignored. Remove the {key} section.")
    note(f"The {key} section of the DeepSpeed configuration is not used: the flags decide the {key}.")


class ZeroEngine:
    """Has the methods of TorchEngine. Every step must have the configuration's number of passes."""

    def __init__(
        self, model: nn.Module, options: TrainOptions, ranks: Ranks, config: dict[str, Any], cleanup: ExitStack
    ) -> None:
        self._ranks = ranks
        # A block at a time, since DeepSpeed would cast the whole model on the host, and then move all of it.
        for unit in [*blocks_of(model, required=False), model]:
            cast_unsharded(unit, getattr(torch, options.loading.dtype or "float32"))
            if config["zero_optimization"]["stage"] == 3:
                import_deepspeed().zero.Init(module=unit, config_dict_or_path=config)
            else:
                unit.to(ranks.device)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(ranks.device)
        self.optimizer = make_optimizer(model, options.optim)
        self._engine = zero_engine(model, config, cleanup, self.optimizer)
        write = self._engine._save_zero_checkpoint

        def write_and_wait(*arguments: Any) -> None:
            # Or the ranks would wait for the slowest writer in DeepSpeed's next collective, which times out.
            write(*arguments)
            ranks.wait()

        self._engine._save_zero_checkpoint = write_and_wait

    def __call__(self, **inputs: Any) -> Any:
        return self._engine(**inputs)

    def step(self, passes: Sequence[Callable[[], Tensor]]) -> float | None:
        for loss_of in passes:
            # DeepSpeed averages over ranks and passes, and steps after the last pass.
            self._engine.backward(loss_of() * (self._ranks.count * len(passes)))
            self._engine.step()
        if not self._engine.was_step_applied():
            return None if self._engine.fp16_enabled() else math.nan
        norm = float(self._engine.get_global_grad_norm())
        return math.nan if norm < 0 else norm  # its mark for a gradient that is not finite

    def save(self, checkpoint: Path) -> dict[str, Any]:
        self._engine.save_checkpoint(checkpoint, _TAG, save_latest=False, exclude_frozen_parameters=True)
        return {}

    def load(self, checkpoint: Path, saved: dict[str, Any]) -> None:
        # Without its shards DeepSpeed would only warn, and go on with an empty optimizer.
        if not any((checkpoint / _TAG).glob(f"*zero_pp_rank_{self._ranks.rank}_*optim_states.pt")):
            raise GradattrError(f"{checkpoint / _TAG} has no optimizer state for rank {self._ranks.rank}.")
        for path in (checkpoint / _TAG).glob("*.pt"):
            check_safe_to_unpickle(path)
        if self._engine.load_checkpoint(checkpoint, _TAG, load_module_strict=False)[0] is None:
            raise GradattrError(f"DeepSpeed could not load {checkpoint / _TAG}.")


def check_safe_to_unpickle(path: Path) -> None:
    """DeepSpeed reads its shards with plain pickle, which runs whatever they name."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise GradattrError(f"{path} is damaged, or is not a shard of DeepSpeed's: {error}") from None
    if unknown := sorted(set(names) - _CLASSES_IN_SHARDS):
        raise GradattrError(
            f"{path} holds {unknown[0]}, and loading that could run code. Resume from another checkpoint."
        )
