"""AdamW over a model's trained weights: its steps under torch's own parallelism, and its state in a checkpoint."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from gradattr.config.train import OptimizerOptions, TrainOptions
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import native
from gradattr.gradients.optimizer_state.moments import Entry, tensor_of
from gradattr.gradients.optimizer_state.numbered import undecayed_names
from gradattr.models import named_weights
from gradattr.models.parallel import full_tensor, parallelize
from gradattr.models.ranks import Ranks

_FIRST_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 1000


class TorchEngine:
    """Optimizer steps in one process, and under DDP, FSDP2 or tensor parallelism."""

    def __init__(self, model: nn.Module, options: TrainOptions, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._module = parallelize(model, ranks, None if options.trains_adapter else torch.float32)
        self.optimizer = make_optimizer(model, options.optim)
        self._dtype = getattr(torch, options.loading.dtype or "float32")
        self._max_norm = options.optim.max_grad_norm
        # float16 gradients underflow unless the loss is scaled up.
        self._scale = _FIRST_SCALE if self._dtype == torch.float16 else 1.0
        self._steps_at_scale = 0

    def __call__(self, **inputs: Any) -> Any:
        with torch.autocast(self._ranks.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self._module(**inputs)

    def step(self, passes: Sequence[Callable[[], Tensor]]) -> float | None:
        """Step on the sum of these losses over all ranks, and give the gradient's length before clipping.

        None means that float16 overflowed: nothing was changed, and the same passes should be tried again.
        """
        for number, loss_of in enumerate(passes, 1):
            module = self._module
            waits = isinstance(module, DistributedDataParallel) and number < len(passes)
            with module.no_sync() if waits else nullcontext():  # type: ignore[operator]
                # The engines average over ranks.
                (loss_of() * (self._scale * self._ranks.data_part[1])).backward()
        gradients = [w.grad for group in self.optimizer.param_groups for w in group["params"] if w.grad is not None]
        norm = self._length(gradients) / self._scale
        if math.isfinite(norm):
            clipping = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
            if clipping != self._scale:
                torch._foreach_mul_([_local(gradient) for gradient in gradients], clipping / self._scale)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return self._rescale(norm) if self._dtype == torch.float16 else norm

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """Write the optimizer's state, and give what else `load` needs."""
        save_state(self.optimizer, self._model, self._ranks, checkpoint)
        return {"loss_scale": self._scale, "steps_at_scale": self._steps_at_scale}

    def load(self, checkpoint: Path, saved: dict[str, Any]) -> None:
        load_state(self.optimizer, self._model, checkpoint)
        self._scale, self._steps_at_scale = saved["loss_scale"], saved["steps_at_scale"]

    def _length(self, gradients: list[Tensor]) -> float:
        """Shards count on every rank, and what all ranks hold alike counts on the first."""
        lengths = [
            torch.linalg.vector_norm(_local(gradient))
            for gradient in gradients
            if self._ranks.first or (isinstance(gradient, DTensor) and gradient.placements[0].is_shard())
        ]
        squares = torch.stack([torch.zeros((), device=self._ranks.device), *lengths]).double().square()
        return math.sqrt(self._ranks.sum(squares.sum()).item())

    def _rescale(self, norm: float) -> float | None:
        if not math.isfinite(norm):
            self._scale, self._steps_at_scale = self._scale / 2, 0
            return None
        self._steps_at_scale += 1
        if self._steps_at_scale == _STEPS_TO_DOUBLE:
            self._scale, self._steps_at_scale = self._scale * 2, 0
        return norm


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def require_optimizer(options: OptimizerOptions) -> None:
    if options.optimizer == "adamw-8bit" and importlib.util.find_spec("bitsandbytes") is None:
        raise GradattrError("--optimizer adamw-8bit needs bitsandbytes: pip install bitsandbytes")


def make_optimizer(model: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """Each group keeps its highest rate as `peak_lr`, for `set_rates`."""
    undecayed = undecayed_names(model)
    kinds: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for name, weight in named_weights(model).items():
        if weight.requires_grad:
            rate = options.lora_lr if ".lora_" in name and options.lora_lr is not None else options.lr
            decay = 0.0 if name in undecayed else options.weight_decay
            # On a GPU one kernel updates a whole group, and it cannot mix sharded and whole tensors.
            kinds.setdefault((rate, decay, isinstance(weight, DTensor)), []).append(weight)
    groups = [
        {"params": ws, "lr": rate, "peak_lr": rate, "weight_decay": decay} for (rate, decay, _), ws in kinds.items()
    ]
    settings: dict[str, Any] = {"betas": options.betas, "eps": options.eps}
    if options.optimizer == "adamw":
        return torch.optim.AdamW(groups, **settings)

    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(groups, **settings)
    # As in Trainer, embeddings keep 32 bits: rare tokens' moments would vanish beside common ones in a block.
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            optimizer.state[layer.weight] = {"step": 0} | {
                k: torch.zeros_like(layer.weight) for k in ("state1", "state2")
            }
    return optimizer


def set_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor


def save_state(optimizer: torch.optim.Optimizer, model: nn.Module, ranks: Ranks, checkpoint: Path) -> None:
    """Whole tensors by name, so that any mode and number of ranks can read them. Every rank takes part."""
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}

    def entries() -> Iterator[tuple[str, Entry]]:
        for name, weight in named_weights(model).items():
            if state := optimizer.state.get(weight):
                ranks.wait()  # for the first, which may be writing a file
                yield (
                    name,
                    Entry({key: full_tensor(torch.as_tensor(state[key])) for key in sorted(state)}, groups[weight]),
                )

    if ranks.first:
        native.write_native(checkpoint / native.FOLDER, entries())
    else:
        for _ in entries():
            pass


def load_state(optimizer: torch.optim.Optimizer, model: nn.Module, checkpoint: Path) -> None:
    weights = named_weights(model)
    for name, entry in native.read_native(checkpoint / native.FOLDER).items():
        weight, step = weights[name], entry.state["step"]
        state = {"step": torch.tensor(float(step)) if "exp_avg" in entry.state else step}
        for key in entry.state.keys() - {"step"}:
            tensor = tensor_of(entry.state[key]).to(weight.device, copy=True)
            if isinstance(weight, DTensor):
                tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
            state[key] = tensor
        optimizer.state[weight] = state
