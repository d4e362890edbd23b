"""Optimizer steps under DeepSpeed's ZeRO."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gradattr.errors import GradattrError
from gradattr.models.parallel import Ranks, zero_engine
from gradattr.options.train import TrainOptions
from gradattr.training.optimizer import make_optimizer

_TAG = "zero"


class ZeroEngine:
    """Has the methods of TorchEngine. Every step must have the configuration's number of passes."""

    def __init__(self, model: nn.Module, options: TrainOptions, ranks: Ranks, config: dict[str, Any]) -> None:
        self._ranks = ranks
        self.optimizer = make_optimizer(model, options.optim)
        self._engine = zero_engine(model, config, self.optimizer)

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
        if self._engine.load_checkpoint(checkpoint, _TAG, load_module_strict=False)[0] is None:
            raise GradattrError(f"DeepSpeed could not load {checkpoint / _TAG}.")
