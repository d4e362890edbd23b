"""Splits a row's score by the token that is predicted, for score_split.py.

A row's objective is a weighted sum over its labelled tokens, so its score is linear in those weights. A token's share
is the derivative of the score with respect to its weight, which takes a backward pass through the backward pass.

Tensor names end in their shape: S is sequences, T is positions and L is labelled tokens.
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
from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.parameters import SelectedParameters

_FLOAT16_SCALE = 64.0  # loss scaling for the first backward pass, against underflow


def shares_by_prediction(collector: Collector, row: Examples, vector: Callable[[str], Tensor]) -> np.ndarray:
    """Return [sequences, positions + 1] shares, which are NaN if the model cannot be differentiated twice.

    `vector` returns the part of the target's vector for a parameter's name.
    """
    gradients, batch = collector.gradients, collector.make_batch(row, np.zeros(1, int))
    # Use the model's plain forward pass, so that all logits come from one call and it builds its own attention mask.
    forward, objective = replace(gradients.forward, backbone=None, window=None), gradients.objective
    capture = _SharesByWeight(collector.model.selection, batch.ids_ST.shape, vector)
    scale = _FLOAT16_SCALE if gradients.float16 else 1.0
    try:
        with sdpa_kernel(SDPBackend.MATH):
            objective.for_batch(forward, batch).backward(forward, batch, np.full(len(batch.ids_ST), scale), capture)
    except RuntimeError:  # a kernel has no second derivative, or memory ran out
        return np.full_like(capture.shares_ST, np.nan)
    return capture.shares_ST / scale


class _SharesByWeight(GradientCapture):
    """Multiplies each token's loss weight by a 1 that requires a gradient, and differentiates the score by those."""

    def __init__(
        self, selection: SelectedParameters, shape_ST: tuple[int, ...], vector: Callable[[str], Tensor]
    ) -> None:
        super().__init__([], selection.parameters, lambda *_: None, 1, shape_ST)
        self._parameters, self._vector = selection.parameters, vector
        self.shares_ST = np.zeros((self.sequences, self.positions + 1))

    def weights(self, weights_L: np.ndarray, positions_L: np.ndarray, device: torch.device) -> Tensor:
        self._ones_L = torch.ones(len(weights_L), device=device, requires_grad=True)
        self._sequences_L, self._positions_L = np.divmod(positions_L - 1, self.positions)
        return super().weights(weights_L, positions_L, device) * self._ones_L

    def backward(self, output: Any, gradient: Tensor) -> None:
        gradients = torch.autograd.grad(
            [output], list(self._parameters.values()), [gradient], create_graph=True, allow_unused=True
        )
        differentiable = {
            name: tensor
            for name, tensor in zip(self._parameters, gradients, strict=True)
            if tensor is not None and tensor.requires_grad
        }
        # Half precision needs the vector to have a norm near 1, so scale it here and undo that below.
        norm = sum(float(self._vector(name).norm()) ** 2 for name in differentiable) ** 0.5 or 1.0
        vectors = [(self._vector(name) / norm).to(tensor) for name, tensor in differentiable.items()]
        (shares_L,) = torch.autograd.grad(list(differentiable.values()), self._ones_L, vectors)
        self.shares_ST[self._sequences_L, self._positions_L + 1] = shares_L.cpu().double().numpy() * norm
