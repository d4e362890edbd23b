"""What a Trainer's micro-batch means for the record: its inputs, and what its summed loss was divided by."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gradattr.data import IGNORED
from gradattr.training.record.description import to_json

_MISMATCH = 0.02  # between two computations of one loss, which may be in half precision


def recordable_inputs(inputs: Any) -> dict[str, Any]:
    """Copies, as numpy arrays and JSON values. Images and the like are left out."""
    if not isinstance(inputs, Mapping):
        return {}
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    if (mask := tensors.get("attention_mask")) is not None and mask.ndim == 4:
        # A block-diagonal mask for packed rows is too large to keep, and positions that restart say the same.
        visible = mask[:, 0] == 0 if mask.is_floating_point() and mask.min() < 0 else mask[:, 0].bool()
        tensors["position_ids"] = (visible.sum(-1) - 1).clamp(min=0)
    arrays = {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy().copy()
        for name, tensor in tensors.items()
        if tensor.ndim <= 2
    }
    return arrays | to_json({name: value for name, value in inputs.items() if name not in tensors})


def unrecorded_input(inputs: Any) -> str | None:
    """The name of an input that the loss depends on, and that the record cannot hold."""
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return "batches without input_ids"
    large = (name for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim > 2)
    return next((f"batches with {name}" for name in large if name != "attention_mask"), None)


def possible_normalizers(trainer: Any, inputs: dict[str, Any], num_items_in_batch: Any) -> list[float]:
    """What the batch's summed loss is divided by in the step's loss. The first is the library's own choice.

    The others are what a user's `compute_loss` gives if it ignores `num_items_in_batch`.
    """
    processes, accumulation = trainer.accelerator.num_processes, trainer.current_gradient_accumulation_steps
    if "labels" in inputs:
        count = max(1, int((inputs["labels"][..., 1:] != IGNORED).sum()))
    else:
        count = max(1, len(inputs.get("input_ids", ())) // 2)  # preference pairs
    by_batch = [float(count * processes * accumulation), float(count * processes)]
    if num_items_in_batch is None:
        return by_batch
    args, items = trainer.args, max(1.0, float(torch.as_tensor(num_items_in_batch).flatten()[0]))
    if args.average_tokens_across_devices:
        # Ranks that split one model between them all receive the batch, and so all record it.
        return [items * trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size(), *by_batch]
    return [items * processes * max(1, args.n_gpu), *by_batch]


def measured_normalizer(candidates: list[float], summed: float | None, loss: float) -> float | None:
    """The candidate that turns the summed cross-entropy into the loss that was trained on, if there is one."""
    if summed is None:
        return None
    best = min(candidates, key=lambda normalizer: abs(summed / normalizer - loss))
    return None if abs(summed / best - loss) > _MISMATCH * abs(loss) + 1e-6 else best


@contextmanager
def watching_cross_entropy(model: torch.nn.Module, labels: Tensor) -> Iterator[Callable[[], float | None]]:
    """Gives a function for the summed cross-entropy of the model's first forward pass within this context."""
    found: list[float] = []
    targets = labels[..., 1:].clone()

    @torch.compiler.disable
    def watch(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if found:
            return
        is_labelled = targets != IGNORED
        with torch.no_grad():
            if (log_probs := getattr(output, "log_probs", None)) is not None:  # from TRL's fused head
                found.append(-float(log_probs.sum()))
            elif (loss := getattr(output, "loss", None)) is not None:
                items = kwargs.get("num_items_in_batch")
                found.append(float(loss * (is_labelled.sum() if items is None else items)))
            elif (logits := getattr(output, "logits", None)) is not None and logits.shape[:2] == labels.shape:
                lines = zip(logits[:, :-1], targets.to(logits.device), strict=True)
                found.append(float(sum(cross_entropy(z.float(), y, reduction="sum") for z, y in lines)))

    with model.register_forward_hook(watch, with_kwargs=True):
        yield lambda: found[0] if found else None
