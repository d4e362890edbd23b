"""TRAK's projector behind autograd on one row at a time, which is how LESS collects."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from trak.projectors import BasicProjector, CudaProjector, ProjectionType

from benchmarks.peers.shared import NUMBERS, Rows, Scores, Task, cosine, layers_of, ridge_scores
from benchmarks.support.models import DEVICE, summed_row_losses

BUFFER_BYTES = 4 << 30  # the matrix is drawn again for each buffer of rows
Drawing = Callable[[], AbstractContextManager]


def _gradients(model: nn.Module, rows: Rows, pattern: str, into: Tensor) -> Tensor:
    model.requires_grad_(False)
    weights = [layer.weight.requires_grad_() for layer in layers_of(model, pattern).values()]
    for row, vector in zip(rows, into, strict=True):
        gradients = torch.autograd.grad(summed_row_losses(model, [row]), weights)
        torch.cat([gradient.flatten() for gradient in gradients], out=vector)
    return into


def _size(model: nn.Module, pattern: str) -> int:
    return sum(layer.weight.numel() for layer in layers_of(model, pattern).values())


def _projection(
    size: int, seed: int, kind: ProjectionType, drawing: Drawing = nullcontext
) -> Callable[[Tensor], Tensor]:
    if DEVICE.type == "cuda" and find_spec("fast_jl"):
        fused = CudaProjector(size, NUMBERS, seed, ProjectionType.rademacher, DEVICE, max_batch_size=16)
        return lambda gradients: torch.cat([fused.project(part, model_id=0) for part in gradients.split(16)])
    projector = BasicProjector(size, NUMBERS, seed, kind, DEVICE, block_size=128)
    projector.generate_sketch_matrix = lambda state: _draw(projector, state, drawing)
    return lambda gradients: projector.project(gradients, model_id=0)


def _draw(projector: BasicProjector, state: Tensor, drawing: Drawing) -> None:
    with drawing():
        BasicProjector.generate_sketch_matrix(projector, state)


def collect(model: nn.Module, rows: Rows, out: Path, pattern: str, seed: int, drawing: Drawing) -> None:
    size = _size(model, pattern)
    # TRAK's own defaults. On a CPU, Gaussian entries are drawn in a third of the time.
    kind = ProjectionType.normal if DEVICE.type == "cpu" else ProjectionType.rademacher
    project = _projection(size, seed, kind, drawing)
    buffer = torch.empty(min(len(rows), max(1, BUFFER_BYTES // (4 * size))), size, device=DEVICE)
    parts = (rows[start : start + len(buffer)] for start in range(0, len(rows), len(buffer)))
    vectors = [project(_gradients(model, part, pattern, buffer[: len(part)])).cpu() for part in parts]
    out.mkdir(parents=True)
    np.save(out / "vectors.npy", torch.cat(vectors).numpy())


def read(out: Path) -> np.ndarray:
    return np.load(out / "vectors.npy")


def trak_and_less(task: Task) -> Scores:
    """One recipe, since drawing the matrix is most of the cost of both."""
    counts, size = [len(task.train), len(task.targets), len(task.train)], _size(task.model, task.pattern)
    buffer = torch.empty(sum(counts), size, device=DEVICE)
    _gradients(task.model, task.train + task.targets, task.pattern, buffer[: -counts[-1]])
    adam = task.adam()
    states = [adam.state[layer.weight] for layer in layers_of(task.model, task.pattern).values()]
    first, second = (torch.cat([state[key].flatten() for state in states]) for key in ("exp_avg", "exp_avg_sq"))
    beta1, beta2 = adam.defaults["betas"]
    for gradient, step in zip(buffer[: counts[0]], buffer[-counts[-1] :], strict=True):
        step[:] = first.lerp(gradient, 1 - beta1) / (second.lerp(gradient**2, 1 - beta2) + 1e-8).sqrt()
    train, targets, steps = _projection(size, task.seed, ProjectionType.rademacher)(buffer).split(counts)
    yield from ((f"TRAK, {name}", scores) for name, scores in ridge_scores(train, targets))
    yield "LESS, Adam's steps", cosine(steps, targets)
    yield "LESS, plain gradients", cosine(train, targets)
