"""Differentiates one step of Adam, AdamW or SGD, from the weights after it back to the step's gradient.

Adam's denominator and the clipping factor are treated as constants. Shape suffixes: K is targets, P is all trained
weights, flattened, and G is the optimizer's parameter groups.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradattr.training.record.rates import is_adam
from gradattr.training.record.run_record import RunRecord

# The classes of torch, bitsandbytes, DeepSpeed, apex and torchao whose update is that of Adam or of SGD.
_SUPPORTED = re.compile(r"(Paged|Fused|DeepSpeedCPU)?AdamW?(8bit|32bit)?|SGD")


class Adjoint(NamedTuple):
    """The derivatives of the targets' final objectives with respect to the run's state between two steps."""

    weights_KP: Tensor
    momentum_KP: Tensor  # negated, so that a positive number means that the objective falls


class ReversedStep(NamedTuple):
    """The result of `ReverseOptimizer.step`."""

    adjoint: Adjoint  # before the step, but still without the weights' effect on the step's gradient
    direction_KP: Tensor  # adding g to the step's gradient lowers an objective by its direction times g
    step_size_P: Tensor  # the learning rate over Adam's denominator


class _Coefficients(NamedTuple):
    """One group's update: `m = momentum * m + intake * g`, and then `w = keep * w - (rate * m + direct * g) / r`."""

    momentum: float
    intake: float
    rate: float
    direct: float
    keep: float
    l2: float  # the factor on the weights that is added to the clipped gradient, which gives g


def unsupported_optimizer(record: RunRecord) -> str | None:
    """Return a name for the run's optimizer if it cannot be unrolled, and otherwise None."""
    name = record.optimizer["class"].rpartition(".")[2]
    if not _SUPPORTED.fullmatch(name):
        return name
    for group in record.optimizer["groups"]:
        for setting in ("amsgrad", "maximize"):
            if group.get(setting):
                return f"{name} with {setting}=True"
    return None


class ReverseOptimizer:
    """A recorded optimizer, run backwards. `sizes` has the size of each trained parameter, in the flattened order."""

    def __init__(self, record: RunRecord, sizes: Mapping[str, int], device: torch.device) -> None:
        self._groups: list[dict[str, Any]] = record.optimizer["groups"]
        self._is_adam = is_adam(record)
        # Only torch's own Adam adds weight decay to the gradient. Those of other libraries work like AdamW.
        self._adds_decay_to_gradient = not self._is_adam or record.optimizer["class"] == "torch.optim.adam.Adam"
        numbers = {name: number for number, group in enumerate(self._groups) for name in group["names"]}
        # A weight that is in no group never moves. It gets an extra group, whose rate is 0.
        group_of = [numbers.get(name, len(self._groups)) for name in sizes]
        self._used_groups, self._device = set(group_of), device
        counts = torch.tensor(list(sizes.values()), device=device)
        self._group_P = torch.tensor(group_of, dtype=torch.int32, device=device).repeat_interleave(counts)

    def step(self, after: Adjoint, rates: Sequence[float], clip: float, count: int, scale_P: Tensor) -> ReversedStep:
        """Go back through the optimizer's update number `count`, from 1. `scale_P` is 1 over Adam's denominator."""
        by_group = [self._coefficients(group, rate, count) for group, rate in zip(self._groups, rates, strict=True)]
        by_group.append(_Coefficients(0, 0, 0, 0, 1, 0))
        momentum, intake, rate, direct, keep, l2 = map(self._by_weight, zip(*by_group, strict=True))

        momentum_KP = torch.addcmul(after.momentum_KP, after.weights_KP, rate * scale_P)
        direction_KP = momentum_KP * intake
        if any(group.direct for group in by_group):
            direction_KP.addcmul_(after.weights_KP, direct * scale_P)
        weights_KP = after.weights_KP * keep
        if any(group.l2 for group in by_group):
            weights_KP -= direction_KP * l2
        before = Adjoint(weights_KP, momentum_KP.mul_(momentum))
        return ReversedStep(before, direction_KP.mul_(clip), scale_P * (rate + direct))

    def _coefficients(self, group: Mapping[str, Any], rate: float, count: int) -> _Coefficients:
        decay = float(group.get("weight_decay") or 0)
        is_l2 = self._adds_decay_to_gradient and not group.get("decoupled_weight_decay")
        keep, l2 = (1.0, decay) if is_l2 else (1 - rate * decay, 0.0)
        if self._is_adam:
            beta = float(group["betas"][0])
            return _Coefficients(beta, 1 - beta, rate / (1 - beta**count), 0, keep, l2)
        momentum = float(group.get("momentum") or 0)
        # torch starts the buffer with the whole gradient.
        intake = 1 - float(group.get("dampening") or 0) if momentum and count > 1 else 1.0
        if group.get("nesterov"):
            return _Coefficients(momentum, intake, rate * momentum, rate, keep, l2)
        return _Coefficients(momentum, intake, rate, 0, keep, l2)

    def _by_weight(self, values_G: Sequence[float]) -> Tensor | float:
        """Give each weight the value of its group. If they are all the same, return that number."""
        distinct = {values_G[group] for group in self._used_groups}
        if len(distinct) == 1:
            return distinct.pop()
        return torch.tensor(values_G, dtype=torch.float32, device=self._device).index_select(0, self._group_P)
