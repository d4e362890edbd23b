"""Builds AdamW, saves and loads its state, and steps it under PyTorch's parallelism (DDP, FSDP2, tensor parallel)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from gradattr.config.train import OptimizerOptions, TrainOptions
from gradattr.gradients.optimizer_state import native
from gradattr.gradients.optimizer_state.moments import Entry, read_state_value
from gradattr.gradients.optimizer_state.numbered import undecayed_names
from gradattr.models import named_weights
from gradattr.models.distributed.parallelize import parallelize
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import gather_weight

# float16 gradients underflow unless the loss is scaled up. The scale halves on overflow, and doubles after a while.
_INITIAL_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 1000


class TorchEngine:
    """Runs the model and AdamW for the training loop, in one process or under DDP, FSDP2 or tensor parallelism."""

    def __init__(self, model: nn.Module, options: TrainOptions, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._wrapped = parallelize(model, ranks, None if options.trains_adapter else torch.float32)
        self.optimizer = make_optimizer(model, options.optim)
        self._dtype = getattr(torch, options.loading.dtype or "float32")
        self._max_grad_norm = options.optim.max_grad_norm
        self._loss_scale = _INITIAL_LOSS_SCALE if self._dtype == torch.float16 else 1.0
        self._steps_at_scale = 0

    def __call__(self, **inputs: Any) -> Any:
        """Run a forward pass."""
        with torch.autocast(self._ranks.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self._wrapped(**inputs)

    def step(self, micro_batches: Sequence[Callable[[], Tensor]]) -> float | None:
        """Take one step on the sum of these losses over all ranks, and return the gradient norm before clipping.

        None means that float16 overflowed. Nothing was changed, and the caller should try the same step again.
        """
        _, data_ranks = self._ranks.data_part
        for number, compute_loss in enumerate(micro_batches, 1):
            defer_sync = isinstance(self._wrapped, DistributedDataParallel) and number < len(micro_batches)
            with self._wrapped.no_sync() if defer_sync else nullcontext():  # type: ignore[operator]
                # DDP and FSDP average the gradient over ranks, and we want the sum.
                (compute_loss() * (self._loss_scale * data_ranks)).backward()
        weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        grad_norm = self._global_norm(gradients) / self._loss_scale
        if math.isfinite(grad_norm):
            factor = clipping_factor(grad_norm, self._max_grad_norm) / self._loss_scale
            if factor != 1:
                torch._foreach_mul_([_local_shard(gradient) for gradient in gradients], factor)
            self.optimizer.step()
        self.optimizer.zero_grad()

        if self._dtype == torch.float16:
            if not math.isfinite(grad_norm):
                self._loss_scale /= 2
                self._steps_at_scale = 0
                return None
            self._steps_at_scale += 1
            if self._steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
                self._loss_scale *= 2
                self._steps_at_scale = 0
        return grad_norm

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """Write the optimizer's state, and return the JSON values that `load` also needs."""
        save_optimizer_state(self.optimizer, self._model, self._ranks, checkpoint)
        return {"loss_scale": self._loss_scale, "steps_at_scale": self._steps_at_scale}

    def load(self, checkpoint: Path, state: dict[str, Any]) -> None:
        """Restore what `save` wrote and returned."""
        load_optimizer_state(self.optimizer, self._model, checkpoint)
        self._loss_scale = state["loss_scale"]
        self._steps_at_scale = state["steps_at_scale"]

    def _global_norm(self, gradients: list[Tensor]) -> float:
        """Return the norm over all ranks. Every rank adds its shards, and only the first adds replicated tensors."""
        norms = [torch.zeros((), device=self._ranks.device)]
        for gradient in gradients:
            if self._ranks.first or (isinstance(gradient, DTensor) and gradient.placements[0].is_shard()):
                norms.append(torch.linalg.vector_norm(_local_shard(gradient)))
        return math.sqrt(self._ranks.sum(torch.stack(norms).double().square().sum()).item())


def _local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def clipping_factor(grad_norm: float, max_norm: float | None) -> float:
    """Return the factor by which `torch.nn.utils.clip_grad_norm_` multiplies a gradient with this norm."""
    return min(1.0, max_norm / (grad_norm + 1e-6)) if max_norm and max_norm > 0 else 1.0


def make_optimizer(model: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """Return AdamW over the trainable weights. Each group has a `peak_lr`, which `set_learning_rates` scales."""
    undecayed = undecayed_names(model)
    grouped: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, weight in named_weights(model).items():
        if weight.requires_grad:
            rate = options.lora_lr if ".lora_" in name and options.lora_lr is not None else options.lr
            decay = 0.0 if name in undecayed else options.weight_decay
            # On a GPU one kernel updates a whole group, and it cannot mix sharded and unsharded tensors.
            grouped[rate, decay, isinstance(weight, DTensor)].append(weight)
    groups = [
        {"params": weights, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay, _), weights in grouped.items()
    ]
    settings: dict[str, Any] = {"betas": options.betas, "eps": options.eps}
    if options.optimizer == "adamw":
        return torch.optim.AdamW(groups, **settings)

    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(groups, **settings)
    # As in Trainer, embeddings keep 32-bit moments. Quantized beside common tokens, those of rare tokens would vanish.
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            zeros = torch.zeros_like(layer.weight)
            optimizer.state[layer.weight] = {"step": 0, "state1": zeros, "state2": zeros.clone()}
    return optimizer


def set_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each group's learning rate to this fraction of its peak."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor


def save_optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module, ranks: Ranks, checkpoint: Path) -> None:
    """Save unsharded tensors by parameter name, so that any number of ranks can load them. All ranks must call this."""
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}

    def gather_entries() -> Iterator[tuple[str, Entry]]:
        for name, weight in named_weights(model).items():
            if state := optimizer.state.get(weight):
                ranks.wait()  # the first rank may still be writing a file
                tensors = {key: gather_weight(torch.as_tensor(state[key])) for key in sorted(state)}
                yield name, Entry(tensors, groups[weight])

    if ranks.first:
        native.write_native(checkpoint / native.FOLDER, gather_entries())
    else:
        for _ in gather_entries():
            pass


def load_optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module, checkpoint: Path) -> None:
    """Load what `save_optimizer_state` wrote, and shard it like the model's weights."""
    weights = named_weights(model)
    for name, entry in native.read_native(checkpoint / native.FOLDER).items():
        weight, step = weights[name], entry.state["step"]
        # torch keeps the step in a tensor, and bitsandbytes in an int.
        state = {"step": torch.tensor(float(step)) if "exp_avg" in entry.state else step}
        for key in entry.state.keys() - {"step"}:
            tensor = read_state_value(entry.state[key]).to(weight.device, copy=True)
            if isinstance(weight, DTensor):
                tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
            state[key] = tensor
        optimizer.state[weight] = state
