"""Decides how much memory exact scoring gives to target vectors, and whether they live on the GPU or the host.

Each vector has one float32 number for every parameter, so a large model may have room for only one at a time.
"""

import json
from pathlib import Path

import torch
from torch import Tensor

from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.memory import free_bytes, is_out_of_memory
from gradattr.utils.console import format_bytes, note

_HOST_BYTES = 4e9  # the budget without a GPU
_BUDGET_FILE = "target-memory.json"
# The share of free GPU memory to use. One vector of an 8B model then fits next to its 16-bit weights in 80 GB.
_GPU_SHARE = 0.6


def gpu_budget(device: torch.device) -> float | None:
    """Return how many bytes of this device target vectors may use, or None if it is not a GPU."""
    return _GPU_SHARE * free_bytes(device) if device.type == "cuda" else None


def default_budget(device: torch.device, folder: Path, ranks: Ranks) -> float:
    """Return how many bytes the target vectors of one pass may use, when --target-memory is not given.

    Finished work is saved in `folder` pass by pass, so a resumed run must divide the targets into the same passes. The
    first run therefore saves its budget there.
    """
    budget = _smallest_gpu_budget(device, ranks)

    def read_or_save() -> float:
        budget_file = folder / _BUDGET_FILE
        try:
            return float(int(json.loads(budget_file.read_bytes())))
        except (OSError, ValueError, TypeError, OverflowError, RecursionError):
            # Work that has no saved budget was planned with the budget for the host.
            if budget is None or any(path.is_dir() for path in folder.glob("*")):
                return _HOST_BYTES
        folder.mkdir(parents=True, exist_ok=True)
        budget_file.write_text(json.dumps(budget))
        return budget

    return ranks.run_on_first(read_or_save)


def allocate_vectors(count: int, size: int, device: torch.device, ranks: Ranks) -> Tensor:
    """Return [count, size] zeros on `device`, or on the host if they do not fit on every rank's GPU."""
    needed, budget = 4 * count * size, _smallest_gpu_budget(device, ranks)
    # Allow a margin, because free memory changes a little after the passes have been planned.
    if budget is not None and needed > 1.1 * budget:
        if count == 1:
            remedy = "Select fewer --params, or free the GPU with --parallel fsdp."
        else:
            remedy = "Lower --target-memory."
        note(
            f"The target vectors take {format_bytes(needed)}, but the GPU has room for {format_bytes(int(budget))}. "
            f"The targets stay on the host and are uploaded for each batch, which is much slower. {remedy}"
        )
        device = torch.device("cpu")
    with ranks.share_errors():
        try:
            return torch.zeros(count, size, dtype=torch.float32, device=device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GradattrError(
                f"Out of memory for {format_bytes(needed)} of target vectors. "
                "Lower --target-memory, or select fewer --params."
            ) from None


def _smallest_gpu_budget(device: torch.device, ranks: Ranks) -> float | None:
    return min((budget for budget in ranks.all_gather(gpu_budget(device)) if budget is not None), default=None)
