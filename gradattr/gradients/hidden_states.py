"""Represents a row by its final hidden states, a cheap baseline for gradients (`--features hidden`).

The collector uses `HiddenStates` in place of `PerExampleGradients`. Shape suffixes: B rows, S sequences, T
positions, D hidden features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradattr.data import IGNORED, Batch, Stop
from gradattr.gradients.forward import ForwardPass
from gradattr.gradients.pieces import Dense
from gradattr.gradients.reducers import Reducer
from gradattr.models.memory import upload


@dataclass(frozen=True)
class HiddenStates:
    """Computes a weighted mean of each row's final hidden states. For a pair, it is chosen minus rejected."""

    forward: ForwardPass
    width: int
    features: str  # as in --features
    # The collector reads these attributes of `PerExampleGradients` too.
    stop: ClassVar[Stop] = "label"
    fused: ClassVar[None] = None
    one_row_at_a_time: ClassVar[bool] = False

    def compute(self, batch: Batch, transform: object, reducer: Reducer, buffers: Sequence[Tensor]) -> Tensor:
        """Pass the pooled states to `reducer` like a gradient. The losses returned are NaN, as none is computed."""
        pooled_BD = self.pooled(batch)
        reducer.add(buffers, "hidden", slice(len(pooled_BD)), Dense(pooled_BD))
        return buffers[0].new_full((len(pooled_BD),), torch.nan)

    def pooled(self, batch: Batch) -> Tensor:
        """Return one vector for each row of the batch."""
        weights_ST = self._position_weights(np.roll(batch.next_ST != IGNORED, 1, axis=1))
        normalized_ST = weights_ST / np.maximum(1, weights_ST.sum(1, keepdims=True)) * np.sign(batch.weights_S)[:, None]
        hidden_STD = self.states(self.forward, upload(batch.ids_ST, self.forward.device)).float()
        with torch.autocast(hidden_STD.device.type, enabled=False):
            pooled_SD = (upload(normalized_ST.astype(np.float32), hidden_STD.device)[:, None] @ hidden_STD)[:, 0]
        return pooled_SD.unflatten(0, (len(batch.rows_B), -1)).sum(1)

    def _position_weights(self, labeled_ST: np.ndarray) -> np.ndarray:
        """Weight the last labeled position, all labeled positions, or each position by its index."""
        positions_T = np.arange(1, labeled_ST.shape[1] + 1)
        last_S1 = (labeled_ST * positions_T).max(axis=1, keepdims=True)
        if self.features == "hidden-weighted":
            return positions_T * (positions_T <= last_S1)
        return labeled_ST if self.features == "hidden-mean" else positions_T == last_S1

    @staticmethod
    @torch.no_grad()
    def states(forward: ForwardPass, ids_ST: Tensor) -> Tensor:
        """Return the [S, T, D] final hidden states."""
        few_logits = {"logits_to_keep": 1} if forward.masks_logits else {}
        ids_ST = ids_ST.to(forward.device)
        with forward.attention_kernels(ids_ST.shape[1]):
            output = forward.model(input_ids=ids_ST, use_cache=False, output_hidden_states=True, **few_logits)
        return output.hidden_states[-1]
