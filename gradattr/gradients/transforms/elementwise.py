"""Transforms that act on each weight separately: the sign, and several forms of Adam's scaling.

Shape suffixes: B rows, P a flattened parameter, C the values kept for each weight.
"""

import torch
from torch import Tensor

from gradattr.config.collect import GradientOptions
from gradattr.gradients.optimizer_state import Moments
from gradattr.gradients.transforms.base import Scaling, Transform, TransformState
from gradattr.models.memory import empty_float32

# On a CPU, all of a transform's passes over this many numbers stay within the cache.
_CACHED_NUMBERS = 1 << 20


class Sign(Transform, name="sign"):
    """Replaces each element of the gradient with its sign."""

    def apply(self, name: str, gradient_BP: Tensor) -> None:
        # Adding gradient * 0 keeps infinite and NaN elements non-finite.
        torch.add(gradient_BP.sign(), gradient_BP * 0, out=gradient_BP)


class Rms(Scaling, name="rms"):
    """Divides the gradient by Adam's denominator, sqrt(second moment) + eps."""

    def use_moments(self, name: str, moments: Moments) -> None:
        self.state[name] = 1 / moments.denominator().reshape(1, -1)


class AdamScale(Scaling, name="adam-scale"):
    """Divides by the square root of Adam's denominator, so that a row times a target is divided by it once."""

    def use_moments(self, name: str, moments: Moments) -> None:
        self.state[name] = moments.denominator().reshape(1, -1).rsqrt()


class Adam(Transform, name="adam"):
    """Replaces the gradient g with the step that Adam would take on it.

    The step is rearranged as (gain * g + momentum) / (sqrt(variance + g^2) + eps). `state` holds the rescaled
    momentum and variance.
    """

    def __init__(self, state: TransformState, options: GradientOptions) -> None:
        super().__init__(state, options)
        self._gains_and_epsilons: dict[str, tuple[float, float]] = {}
        self._with_momentum: set[str] = set()

    def bias_corrections(self, moments: Moments) -> tuple[float, float]:
        beta1, beta2 = moments.betas
        return 1 - beta1 ** (moments.step + 1), 1 - beta2 ** (moments.step + 1)

    def epsilons(self, moments: Moments) -> tuple[float, float]:
        """Return the epsilon inside the square root, and the one outside it."""
        return 0.0, moments.eps

    def use_moments(self, name: str, moments: Moments) -> None:
        (beta1, beta2), first, second = moments.betas, moments.first.flatten(), moments.second.flatten()
        corrections, (inside, outside) = self.bias_corrections(moments), self.epsilons(moments)
        root = ((1 - beta2) / corrections[1]) ** 0.5
        state_CP = torch.stack([first, second], out=empty_float32(2, len(first), device=first.device))
        state_CP[0].mul_(beta1 / corrections[0] / root)
        state_CP[1].mul_(beta2).add_(inside).div_(1 - beta2)
        self.state[name] = state_CP
        self._gains_and_epsilons[name] = (1 - beta1) / corrections[0] / root, outside / root
        if first.any():
            self._with_momentum.add(name)

    def apply(self, name: str, gradient_BP: Tensor) -> None:
        (rows, size), (gain, epsilon) = gradient_BP.shape, self._gains_and_epsilons[name]
        state_CP = self.state[name].to(gradient_BP.device)
        step = max(1, _CACHED_NUMBERS // rows) if gradient_BP.is_cpu else size
        for g, (momentum, variance) in zip(gradient_BP.split(step, 1), state_CP.split(step, 1), strict=True):
            root = torch.addcmul(variance, g, g).sqrt_().add_(epsilon)
            torch.add(momentum, g, alpha=gain, out=g).div_(root)

    def keeps_zero(self, name: str) -> bool:
        return name not in self._with_momentum


class Less(Adam, name="less"):
    """Adam's step as the LESS paper computes it: without bias correction, and with a fixed epsilon inside the root."""

    def bias_corrections(self, moments: Moments) -> tuple[float, float]:
        return 1, 1

    def epsilons(self, moments: Moments) -> tuple[float, float]:
        return 1e-8, 0.0
