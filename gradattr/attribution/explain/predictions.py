"""One row's exact score, split by the token that is predicted.

A row's objective is a weighted sum over its labelled tokens, so its score is linear in those weights, and a token's
share is the derivative with respect to its weight. That takes a backward pass through the backward pass.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradattr.collection.collector import Collector
from gradattr.data import Examples
from gradattr.gradients.capture import Capture
from gradattr.gradients.parameters import SelectedParameters

_FLOAT16_SCALE = 64.0  # of the first backward pass


def shares_by_prediction(collector: Collector, row: Examples, vector: Callable[[str], Tensor]) -> np.ndarray | None:
    """[sequences, positions + 1], or None where one of the model's kernels cannot be differentiated twice."""
    gradients, batch = collector.gradients, collector.batch_of(row, np.zeros(1, int))
    # Without a backbone, all logits come in one call. A window would take the place of a mask that the model builds.
    forward, objective = replace(gradients.forward, backbone=None, window=None), gradients.objective
    capture = _SharesByWeight(collector.model.selection, batch.ids_ST.shape, vector)
    scale = _FLOAT16_SCALE if gradients.float16 else 1.0
    try:
        with sdpa_kernel(SDPBackend.MATH):
            objective.for_batch(forward, batch).backward(forward, batch, np.full(len(batch.ids_ST), scale), capture)
    except RuntimeError:  # which running out of memory is too
        return None
    return capture.shares_ST / scale


class _SharesByWeight(Capture):
    def __init__(
        self, selection: SelectedParameters, shape_ST: tuple[int, ...], vector: Callable[[str], Tensor]
    ) -> None:
        super().__init__([], selection.parameters, lambda *_: None, 1, shape_ST)
        self._parameters, self._vector = selection.parameters, vector
        self.shares_ST = np.zeros((self.sequences, self.positions + 1))

    def weights(self, weights_L: np.ndarray, positions_L: np.ndarray, device: torch.device) -> Tensor:
        self._ones_L = torch.ones(len(weights_L), device=device, requires_grad=True)
        self._sequences_L, self._before_L = np.divmod(positions_L - 1, self.positions)
        return super().weights(weights_L, positions_L, device) * self._ones_L

    def backward(self, output: Any, gradient: Tensor) -> None:
        found = torch.autograd.grad(
            [output], list(self._parameters.values()), [gradient], create_graph=True, allow_unused=True
        )
        reached = {
            name: own
            for name, own in zip(self._parameters, found, strict=True)
            if own is not None and own.requires_grad
        }
        # Half precision needs the vector near a length of 1, whatever the target's is.
        length = sum(float(self._vector(name).norm()) ** 2 for name in reached) ** 0.5 or 1.0
        vectors = [(self._vector(name) / length).to(own) for name, own in reached.items()]
        (shares_L,) = torch.autograd.grad(list(reached.values()), self._ones_L, vectors)
        self.shares_ST[self._sequences_L, self._before_L + 1] = shares_L.cpu().double().numpy() * length
