"""Measures the cost of a training step, and logs metrics to the terminal, metrics.jsonl, TensorBoard and wandb."""

import importlib.util
import json
import math
import resource
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gradattr.config.train import OutputOptions
from gradattr.errors import GradattrError
from gradattr.models import language_model
from gradattr.training.schedule import BatchSchedule
from gradattr.training.train_folder import METRICS, TENSORBOARD, TrainingFolder
from gradattr.utils.console import Progress, format_bytes, note, progress

Metrics = dict[str, float]


@dataclass(frozen=True)
class FlopCounts:
    """The floating-point operations of a forward and backward pass, without padding and recomputation."""

    per_token: int  # in the blocks' matrices
    per_label: int  # in the output head
    per_token_pair: int  # in attention

    @classmethod
    def of(cls, model: nn.Module) -> "FlopCounts":
        """Count for this model. A matrix entry costs 2 operations forward, 2 backward, and 2 more if it is trained."""
        base = language_model(model)
        head = set(base.get_output_embeddings().modules())
        costs = {"blocks": 0, "head": 0}
        for layer in model.modules():
            for weight in layer.parameters(recurse=False):
                if weight.ndim >= 2 and not isinstance(layer, nn.Embedding):
                    shape = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
                    per_entry = 6 if weight.requires_grad else 4
                    costs["head" if layer in head else "blocks"] += math.prod(shape) * per_entry
        config = base.config.get_text_config()
        return cls(costs["blocks"], costs["head"], 6 * config.num_hidden_layers * config.hidden_size)

    def total(self, lengths: np.ndarray, label_counts: np.ndarray) -> float:
        """Return the operations for rows with these numbers of tokens and of labels."""
        lengths = lengths.astype(np.float64)
        in_matrices = self.per_token * lengths.sum() + self.per_label * float(label_counts.sum())
        return float(in_matrices + self.per_token_pair * (lengths @ lengths))


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has used on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class MetricsLogger(ExitStack):
    """Logs the steps after the first `done`. The first rank uses it as a context manager around the loop.

    It changes nothing in the folder until the first step has succeeded, so a run that cannot start destroys nothing.
    """

    def __init__(
        self,
        folder: TrainingFolder,
        options: OutputOptions,
        settings: dict[str, Any],
        schedule: BatchSchedule,
        done: int,
    ) -> None:
        super().__init__()
        self._folder = folder
        self._settings = settings
        self._schedule = schedule
        self._done = done
        self._log_every = options.log_every
        self._tensorboard: Any = None
        self._wandb: Any = None
        if options.wandb:
            self._wandb = self.enter_context(_start_wandb(options.wandb, folder.folder, settings))
        self._bar: Progress[None] = self.enter_context(progress("Training", total=schedule.steps - done, unit="steps"))

    def log(self, step: int, metrics: Metrics) -> None:
        """Write one step to every log. The terminal gets a line at each checkpoint, and every --log-every steps."""
        if step == self._done + 1:
            self._open_logs()
        with (self._folder.folder / METRICS).open("a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        if self._tensorboard is not None:
            for name, value in metrics.items():
                self._tensorboard.add_scalar(name, value, step)
        if self._wandb is not None:
            self._wandb.log(metrics, step=step, commit=True)
        self._bar.update()
        if self._schedule.saves_at(step) or (self._log_every and step % self._log_every == 0):
            note(_format_step(step, self._schedule.steps, metrics))

    def _open_logs(self) -> None:
        """Start the logs of a new run, or drop the steps that an interrupted run logged after its last checkpoint."""
        out = self._folder.folder
        if self._done == 0:
            self._folder.start_run(self._settings, self._schedule)
        self.enter_context(self._folder.logging())
        _truncate_log(out / METRICS, self._done)
        if importlib.util.find_spec("tensorboard") is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = self.enter_context(SummaryWriter(str(out / TENSORBOARD), purge_step=self._done + 1))


def _start_wandb(project: str, out: Path, settings: dict[str, Any]) -> Any:
    import wandb

    try:
        return wandb.init(project=project, group=out.resolve().name, dir=out, config=settings)
    except wandb.Error as error:
        raise GradattrError(f"Weights & Biases did not start: {error} Log in, or set WANDB_MODE=offline.") from error


def _format_step(step: int, total: int, metrics: Metrics) -> str:
    held_out = f"  held-out {metrics['holdout_loss']:.4f}" if "holdout_loss" in metrics else ""
    return (
        f"step {step:>{len(str(total))}}/{total}  loss {metrics['loss']:.4f}  lr {metrics['lr']:.2e}  "
        f"{metrics['seconds']:.2f} s  {metrics['tokens_per_second']:,.0f} tokens/s  {metrics['tflops']:.3g} TFLOP/s  "
        f"{format_bytes(metrics['peak_memory'])}{held_out}"
    )


def _truncate_log(path: Path, last_step: int) -> None:
    """Remove everything from the first line that is after `last_step`, or that a crash left incomplete."""
    if not path.exists():
        return
    with path.open("rb+") as file:
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > last_step:
                    break
            except ValueError:
                break
            size += len(line)
        file.truncate(size)
