"""The training loop's engine for DeepSpeed ZeRO. zero_config.py prepares its configuration."""

import math
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError
from gradattr.models.distributed.parallelize import cast_unsharded, transformer_blocks
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.zero import import_deepspeed, zero_engine
from gradattr.training.optimizer import make_optimizer

_SHARDS_FOLDER = "zero"  # in a checkpoint; DeepSpeed calls this name the tag
_CLASSES_IN_SHARDS = {
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
}


class ZeroEngine:
    """Runs the model and AdamW under ZeRO. It has the same methods as `TorchEngine`."""

    def __init__(
        self, model: nn.Module, options: TrainOptions, ranks: Ranks, config: dict[str, Any], cleanup: ExitStack
    ) -> None:
        self._ranks = ranks
        # Go one block at a time, because DeepSpeed would cast the whole model on the host and then move all of it.
        for unit in [*transformer_blocks(model, required=False), model]:
            cast_unsharded(unit, getattr(torch, options.loading.dtype or "float32"))
            if config["zero_optimization"]["stage"] == 3:
                import_deepspeed().zero.Init(module=unit, config_dict_or_path=config)
            else:
                unit.to(ranks.device)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(ranks.device)
        self._engine = zero_engine(model, config, cleanup, make_optimizer(model, options.optim))
        # DeepSpeed flattens each group's weights, and only its wrapper still knows which weights those were.
        self.optimizer = self._engine.optimizer
        write_shard = self._engine._save_zero_checkpoint

        def write_shard_and_wait(*arguments: Any) -> None:
            # Otherwise the ranks would wait for the slowest disk in DeepSpeed's next collective, which times out.
            write_shard(*arguments)
            ranks.wait()

        self._engine._save_zero_checkpoint = write_shard_and_wait

    def __call__(self, **inputs: Any) -> Any:
        """Run a forward pass."""
        return self._engine(**inputs)

    def step(self, micro_batches: Sequence[Callable[[], Tensor]]) -> float | None:
        """Take one step on the sum of these losses over all ranks, and return the gradient norm before clipping.

        There must be `gradient_accumulation_steps` losses. None means that float16 overflowed and nothing changed.
        """
        for compute_loss in micro_batches:
            # DeepSpeed averages over ranks and micro-batches, and updates the weights after the last micro-batch.
            self._engine.backward(compute_loss() * (self._ranks.count * len(micro_batches)))
            self._engine.step()
        if not self._engine.was_step_applied():
            return None if self._engine.fp16_enabled() else math.nan
        grad_norm = float(self._engine.get_global_grad_norm())
        return math.nan if grad_norm < 0 else grad_norm  # DeepSpeed reports -1 for a gradient that is not finite

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """Write each rank's shard of the optimizer state. `load` needs nothing else, so the result is empty."""
        self._engine.save_checkpoint(checkpoint, _SHARDS_FOLDER, save_latest=False, exclude_frozen_parameters=True)
        return {}

    def load(self, checkpoint: Path, state: dict[str, Any]) -> None:
        """Restore what `save` wrote."""
        folder = checkpoint / _SHARDS_FOLDER
        # Without its shards DeepSpeed would only warn, and continue with an empty optimizer.
        if not any(folder.glob(f"*zero_pp_rank_{self._ranks.rank}_*optim_states.pt")):
            raise GradattrError(f"{folder} has no optimizer state for rank {self._ranks.rank}.")
        for path in folder.glob("*.pt"):
            check_safe_to_unpickle(path)
        loaded_path, _ = self._engine.load_checkpoint(checkpoint, _SHARDS_FOLDER, load_module_strict=False)
        if loaded_path is None:
            raise GradattrError(f"DeepSpeed could not load {folder}.")


def check_safe_to_unpickle(path: Path) -> None:
    """Raise if a shard refers to an unknown class or function, which DeepSpeed's plain pickle would run."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise GradattrError(f"{path} is damaged, or is not a DeepSpeed shard: {error}") from None
    if unknown := sorted(set(names) - _CLASSES_IN_SHARDS):
        raise GradattrError(
            f"{path} refers to {unknown[0]}, and loading that could run code. Resume from another checkpoint."
        )
