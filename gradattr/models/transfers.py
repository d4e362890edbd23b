"""Copies to and from a GPU that do not make the host wait for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from memory that is not pinned waits for all the work before it.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Download:
    """Starts copying tensors from one device. Any thread may wait for them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def arrays(self) -> list[np.ndarray]:
        if self._copied is not None:
            self._copied.synchronize()
        return [copy.numpy() for copy in self._copies]
