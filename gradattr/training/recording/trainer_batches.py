"""Copies a Trainer's micro-batch for the record, and works out the normalizer that its summed loss was divided by."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gradattr.data import IGNORED
from gradattr.training.recording.description import to_json

_LOSS_TOLERANCE = 0.02  # relative, between two computations of one loss, which may be in half precision


def recordable_inputs(inputs: Any) -> dict[str, Any]:
    """Copy a batch as numpy arrays and JSON values. Tensors with more than two dimensions are left out."""
    if not isinstance(inputs, Mapping):
        return {}
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    mask = tensors.get("attention_mask")
    if mask is not None and mask.ndim == 4:
        # A block-diagonal mask for packed rows is too large to keep, and restarting positions mean the same.
        visible = mask[:, 0] == 0 if mask.is_floating_point() and mask.min() < 0 else mask[:, 0].bool()
        tensors["position_ids"] = (visible.sum(-1) - 1).clamp(min=0)
    arrays = {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy().copy()
        for name, tensor in tensors.items()
        if tensor.ndim <= 2
    }
    return arrays | to_json({name: value for name, value in inputs.items() if name not in tensors})


def unrecorded_input(inputs: Any) -> str | None:
    """If the record cannot hold an input that the loss depends on, describe that input for an error message."""
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return "batches without input_ids"
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.ndim > 2 and name != "attention_mask":
            return f"batches with {name}"
    return None


def possible_normalizers(trainer: Any, inputs: dict[str, Any], num_items_in_batch: Any) -> list[float]:
    """Return the numbers that the batch's summed loss may have been divided by in the step's loss.

    The first is what the library does. The others result from a `compute_loss` that ignores `num_items_in_batch`.
    """
    processes = trainer.accelerator.num_processes
    accumulation = trainer.current_gradient_accumulation_steps
    if "labels" in inputs:
        count = max(1, int((inputs["labels"][..., 1:] != IGNORED).sum()))
    else:
        count = max(1, len(inputs.get("input_ids", ())) // 2)  # preference pairs
    by_batch = [float(count * processes * accumulation), float(count * processes)]
    if num_items_in_batch is None:
        return by_batch
    items = max(1.0, float(torch.as_tensor(num_items_in_batch).flatten()[0]))
    if trainer.args.average_tokens_across_devices:
        # Ranks that split one model between them all receive the batch, and so all record it.
        return [items * trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size(), *by_batch]
    return [items * processes * max(1, trainer.args.n_gpu), *by_batch]


def measured_normalizer(candidates: list[float], summed: float | None, loss: float) -> float | None:
    """Return the candidate that turns the summed cross-entropy into the loss that was trained on, if there is one."""
    if summed is None:
        return None
    best = min(candidates, key=lambda normalizer: abs(summed / normalizer - loss))
    return None if abs(summed / best - loss) > _LOSS_TOLERANCE * abs(loss) + 1e-6 else best


@contextmanager
def capture_cross_entropy(model: torch.nn.Module, labels: Tensor) -> Iterator[Callable[[], float | None]]:
    """Yield a function that returns the summed cross-entropy of the model's first forward pass within this context."""
    captured: list[float] = []
    targets = labels[..., 1:].clone()

    @torch.compiler.disable
    def watch(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if captured:
            return
        is_labelled = targets != IGNORED
        with torch.no_grad():
            if (log_probs := getattr(output, "log_probs", None)) is not None:  # from TRL's fused head
                captured.append(-float(log_probs.sum()))
            elif (loss := getattr(output, "loss", None)) is not None:
                items = kwargs.get("num_items_in_batch")
                captured.append(float(loss * (is_labelled.sum() if items is None else items)))
            elif (logits := getattr(output, "logits", None)) is not None and logits.shape[:2] == labels.shape:
                lines = zip(logits[:, :-1], targets.to(logits.device), strict=True)  # one at a time, to save memory
                losses = [cross_entropy(line.float(), line_targets, reduction="sum") for line, line_targets in lines]
                captured.append(float(sum(losses)))

    with model.register_forward_hook(watch, with_kwargs=True):
        yield lambda: captured[0] if captured else None
