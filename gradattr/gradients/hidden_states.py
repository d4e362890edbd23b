"""Final hidden states: the cheap baseline that gradients are compared with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradattr.data import IGNORED, Batch, Stop
from gradattr.gradients.forward import Forward
from gradattr.gradients.pieces import Dense
from gradattr.gradients.reducers import Reducer
from gradattr.models.memory import upload


@dataclass(frozen=True)
class HiddenStates:
    """A weighted mean of a row's states; for a pair, chosen minus rejected."""

    forward: Forward
    width: int
    features: str  # as in --features
    stop: ClassVar[Stop] = "label"
    fused: ClassVar[None] = None
    one_row_at_a_time: ClassVar[bool] = False

    def compute(self, batch: Batch, transform: object, reducer: Reducer, buffers: Sequence[Tensor]) -> Tensor:
        """The states take the place of a gradient. Returns NaN for the losses, which would need the output head."""
        pooled_BD = self.pooled(batch)
        reducer.add(buffers, "hidden", slice(len(pooled_BD)), Dense(pooled_BD))
        return buffers[0].new_full((len(pooled_BD),), torch.nan)

    def pooled(self, batch: Batch) -> Tensor:
        weights_ST = self._weights(np.roll(batch.next_ST != IGNORED, 1, axis=1))
        shares_ST = weights_ST / np.maximum(1, weights_ST.sum(1, keepdims=True)) * np.sign(batch.weights_S)[:, None]
        hidden_STD = self.states(self.forward, upload(batch.ids_ST, self.forward.device)).float()
        with torch.autocast(hidden_STD.device.type, enabled=False):
            pooled_SD = (upload(shares_ST.astype(np.float32), hidden_STD.device)[:, None] @ hidden_STD)[:, 0]
        return pooled_SD.unflatten(0, (len(batch.rows_B), -1)).sum(1)

    def _weights(self, labelled_ST: np.ndarray) -> np.ndarray:
        places_T = np.arange(1, labelled_ST.shape[1] + 1)
        last_S1 = (labelled_ST * places_T).max(axis=1, keepdims=True)
        if self.features == "hidden-weighted":
            return places_T * (places_T <= last_S1)
        return labelled_ST if self.features == "hidden-mean" else places_T == last_S1

    @staticmethod
    @torch.no_grad()
    def states(forward: Forward, ids_ST: Tensor) -> Tensor:
        few_logits = {"logits_to_keep": 1} if forward.masks_logits else {}
        ids_ST = ids_ST.to(forward.device)
        with forward.own_attention(ids_ST.shape[1]):
            output = forward.model(input_ids=ids_ST, use_cache=False, output_hidden_states=True, **few_logits)
        return output.hidden_states[-1]
