"""The model that dpo and drift compare with: another one, or the same with its adapter off."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.data import Batch
from gradattr.gradients.forward import Forward, LogitMask
from gradattr.models.memory import upload
from gradattr.models.state import adapter_off, wrapped_forward


@dataclass(frozen=True)
class Reference:
    forward: Forward
    without_adapter: bool

    def logits(self, batch: Batch, parts: Sequence[np.ndarray]) -> Iterator[Tensor]:
        """For each array of flat positions. Only the first runs the blocks, so later ones may be taken amid a pass."""
        forward, outputs = self.forward, list[Any]()
        ids_ST = upload(batch.ids_ST, forward.device)

        def once(run: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not outputs:
                outputs.append(run(*args, **kwargs))
            return outputs[0]

        @contextmanager
        def running() -> Iterator[None]:
            with torch.no_grad(), ExitStack() as stack:
                if self.without_adapter:
                    stack.enter_context(adapter_off(forward.model))
                if not outputs:
                    stack.enter_context(forward.own_attention(ids_ST.shape[1]))
                if forward.backbone and len(parts) > 1:
                    stack.enter_context(wrapped_forward(forward.backbone, once))
                yield

        for positions in parts:
            with running():
                logits_LV = forward.logits(ids_ST, LogitMask.at(positions, ids_ST))
            yield logits_LV
            del logits_LV
