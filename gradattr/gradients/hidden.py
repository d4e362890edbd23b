"""Final hidden states: the cheap baseline that gradients are compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradattr.data.batch import IGNORED, Batch
from gradattr.gradients.backward import Forward


@dataclass(frozen=True)
class HiddenStates:
    forward: Forward
    mean: bool

    def add(self, batch: Batch, buffers: Sequence[Tensor]) -> np.ndarray:
        """Store the state at the last labelled token, or the mean over them; for a pair, chosen minus rejected.

        `batch` must have the last labelled token as an input too. Returns NaN for the losses,
        which would need the output head.
        """
        labelled_ST = np.roll(batch.next_ST != IGNORED, 1, axis=1)
        if not self.mean:
            labelled_ST &= labelled_ST.cumsum(1) == labelled_ST.sum(1, keepdims=True)
        shares_ST = labelled_ST / np.maximum(1, labelled_ST.sum(1, keepdims=True)) * np.sign(batch.weights_S)[:, None]
        hidden_STD = self.states(torch.from_numpy(batch.ids_ST)).to(buffers[0].device, torch.float32)
        pooled_SD = (torch.from_numpy(shares_ST).to(hidden_STD)[:, None] @ hidden_STD)[:, 0]
        buffers[0].add_(pooled_SD.unflatten(0, (len(batch.rows_B), -1)).sum(1))
        return np.full(len(batch.rows_B), np.nan)

    @torch.no_grad()
    def states(self, ids_ST: Tensor) -> Tensor:
        few_logits = {"logits_to_keep": 1} if self.forward.masks_logits else {}
        ids_ST = ids_ST.to(self.forward.device)
        output = self.forward.model(input_ids=ids_ST, use_cache=False, output_hidden_states=True, **few_logits)
        return output.hidden_states[-1]
