"""Runs the reference model that the `dpo` and `drift` objectives compare with.

Shape suffixes: S sequences, T positions, L labeled positions, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.data import Batch
from gradattr.gradients.forward import ForwardPass, LogitMask
from gradattr.models.memory import upload
from gradattr.models.state import adapter_disabled, wrapped_forward


@dataclass(frozen=True)
class Reference:
    """A reference model: either a separate model, or the trained one with its adapter switched off."""

    forward: ForwardPass
    without_adapter: bool

    def logits(self, batch: Batch, parts: Sequence[np.ndarray]) -> Iterator[Tensor]:
        """Yield the logits for each array of positions in the flattened batch.

        Only the first part runs the blocks, so later ones may be requested while the trained model's pass is under
        way.
        """
        forward, outputs = self.forward, list[Any]()
        ids_ST = upload(batch.ids_ST, forward.device)

        def cached_backbone(run: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not outputs:
                outputs.append(run(*args, **kwargs))
            return outputs[0]

        @contextmanager
        def reference_mode() -> Iterator[None]:
            with torch.no_grad(), ExitStack() as stack:
                if self.without_adapter:
                    stack.enter_context(adapter_disabled(forward.model))
                if not outputs:
                    stack.enter_context(forward.attention_kernels(ids_ST.shape[1]))
                if forward.backbone and len(parts) > 1:
                    stack.enter_context(wrapped_forward(forward.backbone, cached_backbone))
                yield

        for positions in parts:
            with reference_mode():
                logits_LV = forward.logits(ids_ST, LogitMask.at(positions, ids_ST))
            yield logits_LV
            del logits_LV
