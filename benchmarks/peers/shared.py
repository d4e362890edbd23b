"""What the peers' adapters have in common. It runs in their environment, so it uses no gradattr code."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks.support.models import DEVICE

Rows = list[dict[str, list[int]]]
Scores = Iterator[tuple[str, Tensor]]  # each setting's name, with its scores as [train, target]
NUMBERS = 8192
DAMPINGS = (1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)  # times the mean eigenvalue


def read_rows(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]


def layers_of(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The layers whose weight's name matches."""
    weighted = {
        name: layer for name, layer in model.named_modules() if "weight" in dict(layer.named_parameters(recurse=False))
    }
    return {name: layer for name, layer in weighted.items() if re.search(pattern, f"{name}.weight")}


def side_for(numbers: int, layers: int) -> int:
    """Of the square block that each layer gets: rounded up, unless that is more than a tenth too much."""
    side = int(np.ceil((numbers / layers) ** 0.5))
    return side if side**2 * layers <= 1.1 * numbers else side - 1


def frozen(model: nn.Module) -> torch.utils.hooks.RemovableHandle:
    """As in the frozen pass: gradients reach every layer, and autograd computes none for a weight."""
    model.requires_grad_(False)
    model.config.use_cache = False
    return model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())


def cosine(train: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.normalize(train) @ nn.functional.normalize(targets).T


def ridge_scores(train: Tensor, targets: Tensor) -> Scores:
    """X (X'X + lambda I)^-1 q, computed as (XX' + lambda I)^-1 X q: the same numbers, from a far smaller inverse."""
    train, targets = train.double(), targets.double()
    kernel, products = train @ train.T, train @ targets.T
    for damping in (*DAMPINGS, 1e3):
        ridge = damping * kernel.trace() / train.shape[1] * torch.eye(len(train), device=train.device)
        yield f"damping {damping:g}", torch.linalg.solve(kernel + ridge, products)


@dataclass
class Task:
    """A ground truth of `retraining`. Peers' stores go to `scratch`."""

    folder: Path
    pattern: str
    scratch: Path
    seed: int

    def __post_init__(self) -> None:
        self.checkpoint = self.folder / "truth/checkpoint"
        self.data = self.folder / "train.tokens.jsonl"
        self.train, self.targets = read_rows(self.data), read_rows(self.folder / "targets.tokens.jsonl")
        is_adapter = (self.checkpoint / "adapter_config.json").exists()
        kind = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
        # torch's fused attention gives wrong gradients on pythia-14m.
        model = kind.from_pretrained(self.checkpoint, dtype=torch.float32, attn_implementation="eager")
        self.model = model.to(DEVICE).eval()

    def adam(self) -> torch.optim.Adam:
        """The optimizer as training left it."""
        folder = self.checkpoint / "optimizer"
        record = json.loads((folder / "moments.json").read_text())
        moments = {key: value for file in record["files"] for key, value in load_file(folder / file).items()}
        named = self.model.named_parameters()
        plain = {name.removeprefix("base_model.model.").replace(".default", ""): weight for name, weight in named}
        weights = {name: plain[name] for name in record["parameters"]}
        facts = next(iter(record["parameters"].values()))
        optimizer = torch.optim.Adam(weights.values(), betas=tuple(facts["betas"]), eps=facts["eps"])
        for name, weight in weights.items():
            state = {key: moments[f"{name}:{key}"].to(DEVICE) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = state | {"step": torch.tensor(float(facts["step"]))}
        return optimizer
