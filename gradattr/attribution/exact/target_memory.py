"""Decides how much memory exact scoring gives to target vectors, and whether they live on the GPU or the host.

Each vector has one float32 number for every parameter, so a large model may have room for only one at a time.
"""

import torch
from torch import Tensor

from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.memory import free_bytes, is_out_of_memory
from gradattr.utils.console import format_bytes, note

_HOST_BYTES = 4e9  # the budget without a GPU
# The share of free GPU memory to use. One vector of an 8B model then fits next to its 16-bit weights in 80 GB.
_GPU_SHARE = 0.6
_REMEDY = "Lower --target-memory, select fewer --params, or shard the model with --parallel fsdp."


def gpu_budget(device: torch.device) -> float | None:
    """Return how many bytes of this device target vectors may use, or None if it is not a GPU."""
    return _GPU_SHARE * free_bytes(device) if device.type == "cuda" else None


def default_budget(device: torch.device, ranks: Ranks) -> float:
    """Return how many bytes the target vectors of one pass may use, when --target-memory is not given."""
    budget = _smallest_gpu_budget(device, ranks)
    # A run resumes only if it divides the targets into the same passes, so small changes in free memory are ignored.
    return _HOST_BYTES if budget is None else float(f"{budget:.2g}")


def allocate_vectors(count: int, size: int, device: torch.device, ranks: Ranks) -> Tensor:
    """Return [count, size] zeros on `device`, or on the host if they do not fit on every rank's GPU."""
    needed, budget = 4 * count * size, _smallest_gpu_budget(device, ranks)
    # Allow a margin, because free memory changes a little after the passes have been planned.
    if budget is not None and needed > 1.1 * budget:
        note(
            f"The target vectors take {format_bytes(needed)}, but the GPU has room for {format_bytes(int(budget))}. "
            f"The targets stay on the host and are uploaded for each batch, which is much slower. {_REMEDY}"
        )
        device = torch.device("cpu")
    with ranks.share_errors():
        try:
            return torch.zeros(count, size, dtype=torch.float32, device=device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GradattrError(f"Out of memory for {format_bytes(needed)} of target vectors. {_REMEDY}") from None


def _smallest_gpu_budget(device: torch.device, ranks: Ranks) -> float | None:
    return min((budget for budget in ranks.all_gather(gpu_budget(device)) if budget is not None), default=None)
