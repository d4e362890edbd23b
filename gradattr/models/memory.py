"""Large tensors that are written once and soon dropped."""

import math

import numpy as np
import torch
from torch import Tensor

_MAPPED_AFRESH = 1 << 23  # numbers; malloc recycles anything smaller


def empty_float32(*shape: int, device: torch.device) -> Tensor:
    """On a CPU, numpy asks the kernel for huge pages. Faulting in small ones costs more than most passes over them."""
    if device.type == "cpu" and math.prod(shape) >= _MAPPED_AFRESH:
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=torch.float32, device=device)
