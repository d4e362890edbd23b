"""What a step cost, and where that is reported: the terminal, a JSON Lines file, TensorBoard, Weights & Biases."""

import importlib.util
import json
import math
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradattr.config.train import OutputOptions
from gradattr.errors import GradattrError
from gradattr.models import language_model
from gradattr.training.train_folder import METRICS, TENSORBOARD, TrainingFolder
from gradattr.utils.console import format_bytes, note

Metrics = dict[str, float]


@dataclass(frozen=True)
class FlopCounts:
    """Floating-point operations of a forward and backward pass, leaving out padding and recomputation."""

    per_token: int
    per_label: int
    per_token_pair: int

    @classmethod
    def of(cls, model: nn.Module) -> "FlopCounts":
        """A matrix costs 2 operations an entry forward, 2 backward, and 2 more if it is trained."""
        inner = language_model(model)
        head = set(inner.get_output_embeddings().modules())
        costs = {False: 0, True: 0}
        for layer in model.modules():
            for weight in layer.parameters(recurse=False):
                if weight.ndim >= 2 and not isinstance(layer, nn.Embedding):
                    shape = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
                    costs[layer in head] += math.prod(shape) * (6 if weight.requires_grad else 4)
        config = inner.config.get_text_config()
        return cls(costs[False], costs[True], 6 * config.num_hidden_layers * config.hidden_size)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def require_loggers(options: OutputOptions) -> None:
    if options.wandb and importlib.util.find_spec("wandb") is None:
        raise GradattrError("--wandb needs its package: pip install wandb")


@contextmanager
def reporter(
    folder: TrainingFolder,
    options: OutputOptions,
    settings: dict[str, Any],
    done: int,
    total: int,
    begin: Callable[[], None],
) -> Iterator[Callable[[int, Metrics], None]]:
    """A function that reports one step. Steps after `done` that an interrupted run had logged are dropped.

    No log file is touched until the first step has succeeded. `begin` is called just before that.
    """
    out = folder.folder
    with ExitStack() as stack:
        remote = stack.enter_context(_wandb_run(options.wandb, out, settings)) if options.wandb else None
        board = None

        def report(step: int, metrics: Metrics) -> None:
            nonlocal board
            if step == done + 1:
                begin()
                stack.enter_context(folder.logging())
                _cut_after(out / METRICS, done)
                if importlib.util.find_spec("tensorboard") is not None:
                    from torch.utils.tensorboard import SummaryWriter

                    board = stack.enter_context(SummaryWriter(str(out / TENSORBOARD), purge_step=step))
            with (out / METRICS).open("a") as log:
                log.write(json.dumps({"step": step} | metrics) + "\n")
            if board is not None:
                for name, value in metrics.items():
                    board.add_scalar(name, value, step)
            if remote is not None:
                remote.log(metrics, step=step, commit=True)
            if step % options.log_every == 0 or step == total or "holdout_loss" in metrics:
                note(_line(step, total, metrics))

        yield report


def _wandb_run(project: str, out: Path, settings: dict[str, Any]) -> Any:
    import wandb

    try:
        return wandb.init(project=project, group=out.resolve().name, dir=out, config=settings)
    except wandb.Error as error:
        raise GradattrError(f"Weights & Biases did not start: {error} Log in, or set WANDB_MODE=offline.") from error


def _line(step: int, total: int, metrics: Metrics) -> str:
    held_out = f"  held-out {metrics['holdout_loss']:.4f}" if "holdout_loss" in metrics else ""
    return (
        f"step {step:>{len(str(total))}}/{total}  loss {metrics['loss']:.4f}  lr {metrics['lr']:.2e}  "
        f"{metrics['seconds']:.2f} s  {metrics['tokens_per_second']:,.0f} tokens/s  {metrics['tflops']:.3g} TFLOP/s  "
        f"{format_bytes(metrics['peak_memory'])}{held_out}"
    )


def _cut_after(path: Path, done: int) -> None:
    if not path.exists():
        return
    with path.open("rb+") as file:
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > done:
                    break
            except ValueError:
                break
            size += len(line)
        file.truncate(size)
