"""Allocates large tensors, recognizes out-of-memory errors, and copies to and from a GPU without blocking.

The gradient code uses these in its inner loops.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# Both are numbers of float32 elements. malloc reuses freed memory for anything smaller than the first.
_LARGE_ALLOCATION = 1 << 22
_CACHE_LINE = 16


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error means that the GPU or the host ran out of memory."""
    # Only torch's CUDA allocator has a class for it. The CPU allocator, mmap and the CUDA driver only have a message.
    phrases = ("can't allocate memory", "Cannot allocate memory", "CUDA out of memory", "CUDA error: out of memory")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(phrase in str(error) for phrase in phrases)


def empty_float32(*shape: int, device: torch.device) -> Tensor:
    """Allocate an uninitialized float32 tensor.

    A large CPU tensor comes from numpy, which asks the kernel for huge pages. With torch's small pages, the page
    faults cost more than most computations on the tensor.
    """
    count = math.prod(shape)
    if device.type != "cpu" or count < _LARGE_ALLOCATION:
        return torch.empty(shape, dtype=torch.float32, device=device)
    buffer = np.empty(count + _CACHE_LINE, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % _CACHE_LINE
    return torch.from_numpy(buffer[start : start + count].reshape(shape))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting for the GPU."""
    tensor = torch.from_numpy(array)
    # A copy from unpinned memory would wait for all queued GPU work.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(*tensors: Tensor) -> Callable[[], list[np.ndarray]]:
    """Start copying tensors from one device to the CPU, and return a function that waits for them as arrays.

    Any thread may call that function.
    """
    device = tensors[0].device
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def arrays() -> list[np.ndarray]:
        if copied is not None:
            copied.synchronize()
        return [copy.numpy() for copy in copies]

    return arrays


def free_bytes(device: torch.device) -> int:
    """Return the GPU memory that is available, including what torch has cached but is not using."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
