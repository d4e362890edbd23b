"""Element-wise transforms of a gradient, applied before the projection."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradattr.gradients.optimizer_state import Moments
from gradattr.models.fingerprint import combine_digests, tensor_digest

NEEDS_STATE = ("adam", "less", "rms")
_LESS_EPSILON = 1e-8
# On a CPU, all of a transform's passes over this many numbers stay within the cache.
_CACHED_NUMBERS = 1 << 17


class _Step(NamedTuple):
    """Both Adam forms, rearranged as (gain * g + momentum) / (sqrt(variance + g^2) + epsilon)."""

    momentum: Tensor
    variance: Tensor
    gain: float
    epsilon: float


@dataclass
class Transform:
    name: str
    fingerprint: str | None = None  # of the optimizer state
    steps: dict[str, _Step] = field(default_factory=dict)
    scales: dict[str, Tensor] = field(default_factory=dict)

    def apply(self, name: str, gradient_BP: Tensor) -> None:
        """In place. A non-finite number stays non-finite, so that its row is flagged."""
        for columns in _blocks(gradient_BP):
            g = gradient_BP[:, columns]
            if self.name == "sign":
                torch.add(g.sign(), g * 0, out=g)
            elif self.name == "rms":
                g.mul_(self.scales[name][columns].to(g.device))
            else:
                momentum, variance, gain, epsilon = self.steps[name]
                root = torch.addcmul(variance[columns].to(g.device), g, g).sqrt_().add_(epsilon)
                torch.add(momentum[columns].to(g.device), g, alpha=gain, out=g).div_(root)

    def attachments(self) -> dict[str, np.ndarray]:
        """What later targets need, to be kept with the store."""
        return {f"rms/{name}": scale.cpu().numpy() for name, scale in self.scales.items()}


def transform_from_moments(kind: str, moments: Mapping[str, Moments], device: torch.device, size: int) -> Transform:
    """`size` is the number of selected weights. State too large to stay on a GPU visits it a layer at a time."""
    if device.type == "cuda" and 8 * size > torch.cuda.mem_get_info(device)[0] // 4:
        device = torch.device("cpu")
    transform, digests = Transform(kind), {}
    for name, state in moments.items():
        (beta1, beta2), first, second = state.betas, state.first.flatten(), state.second.flatten()
        digests[name] = (tensor_digest(first), tensor_digest(second), state.step, state.betas, state.eps)
        if kind == "rms":
            transform.scales[name] = (1 / ((second / (1 - beta2**state.step)).sqrt() + state.eps)).to(device)
            continue
        corrections = (1 - beta1 ** (state.step + 1), 1 - beta2 ** (state.step + 1)) if kind == "adam" else (1, 1)
        root = ((1 - beta2) / corrections[1]) ** 0.5
        variance = (beta2 * second + (_LESS_EPSILON if kind == "less" else 0)) / (1 - beta2)
        transform.steps[name] = _Step(
            momentum=(first * (beta1 / corrections[0] / root)).to(device),
            variance=variance.to(device),
            gain=(1 - beta1) / corrections[0] / root,
            epsilon=state.eps / root if kind == "adam" else 0.0,
        )
    transform.fingerprint = combine_digests(digests)
    return transform


def rms_from_attachments(attachments: Mapping[str, np.ndarray], fingerprint: str | None) -> Transform:
    names = [key.removeprefix("rms/") for key in attachments if key.startswith("rms/")]
    return Transform("rms", fingerprint, scales={name: torch.tensor(attachments[f"rms/{name}"]) for name in names})


def _blocks(gradient_BP: Tensor) -> Iterator[slice]:
    rows, size = gradient_BP.shape
    step = max(1, _CACHED_NUMBERS // rows) if gradient_BP.device.type == "cpu" else size
    return (slice(start, start + step) for start in range(0, size, step))
