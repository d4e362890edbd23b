"""Coordinates the processes (ranks) that torchrun starts: joining the group, and sharing values and errors.

Commands are written against `Ranks`, and run unchanged in a single process, which is a group of one.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradattr.errors import GradattrError
from gradattr.models.load import choose_device

T = TypeVar("T")

# gloo raises a plain RuntimeError when another rank is gone.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
# Long, because the other ranks wait while rank 0 saves or exports. A rank that dies is still noticed at once.
_CONTROL_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    """This process's position in its group, with the collective operations on that group.

    `mode` is the value of --parallel. It is None for a single process, which has no torch process group.
    """

    mode: str | None
    rank: int
    count: int
    device: torch.device
    control: Any = None  # a gloo group for Python objects and barriers, separate from the model's collectives

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def sharded(self) -> bool:
        """Whether the model is sharded, in which case every rank must run the same number of passes."""
        return self.mode in ("fsdp", "zero")

    @property
    def data_part(self) -> tuple[int, int]:
        """The index of this rank's part of the data, and the number of parts. Tensor-parallel ranks share all rows."""
        return (0, 1) if self.mode == "tp" else (self.rank, self.count)

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.mode:
            dist.all_reduce(values)
        return values

    def wait(self) -> None:
        """Wait for all ranks. Unlike the model's collectives, this does not time out after a few minutes."""
        if self.mode:
            dist.all_reduce(torch.zeros(1), group=self.control)

    def mesh(self) -> DeviceMesh:
        return init_device_mesh(self.device.type, (self.count,))

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        values: list[Any] = [value] * self.count if self.first else []
        if self.count > 1:
            dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        return self.all_gather(value if self.first else None)[0]  # type: ignore[return-value]

    def max_if_sharded(self, number: int) -> int:
        return max(self.all_gather(number)) if self.sharded else number

    def run_on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only, and give every rank its result or its error."""
        with self.share_errors():
            result: Any = work() if self.first else None
        return self.broadcast(result)

    @contextmanager
    def share_errors(self) -> Iterator[None]:
        """Raise on every rank if the body raises on any. The body must not contain collective operations."""
        try:
            yield
        except Exception as error:
            self.all_gather(error.message if isinstance(error, GradattrError) else f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.all_gather(None)):
            if failure is not None:
                raise GradattrError(f"Rank {rank} failed: {failure}")


ONE_PROCESS = Ranks(None, 0, 1, torch.device("cpu"))


@contextmanager
def init_ranks(mode: str | None, device_name: str | None) -> Iterator[Ranks]:
    """Join torchrun's process group, or use the one that the caller set up. Several ranks default to `ddp`."""
    creates_group = not dist.is_initialized()
    count = int(os.environ.get("WORLD_SIZE", 1)) if creates_group else dist.get_world_size()
    device = choose_device(device_name)
    if mode is None and count == 1:
        yield Ranks(None, 0, 1, device)
        return
    if creates_group and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise GradattrError(f"--parallel {mode or 'ddp'} needs a launcher: torchrun --nproc-per-node N -m gradattr ...")
    if device.type == "cuda" and device_name not in (None, "cuda"):
        raise GradattrError(
            f"Each rank chooses its GPU itself, so --device {device_name} cannot be used with torchrun."
        )
    with ExitStack() as stack:
        if device.type == "cuda":
            device = stack.enter_context(_use_local_gpu())
        if creates_group:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
        if device.type == "cuda":
            _check_distinct_gpus(device, count, control)
        try:
            yield Ranks(mode or "ddp", dist.get_rank(), count, device, control)
        except RuntimeError as error:
            if not any(phrase in str(error) for phrase in _LOST_PEER):
                raise
            raise GradattrError("Another rank stopped; its message says why. Rerun the command to resume.") from error
        # Not after an error: shutting down would wait for ranks that are inside a collective.
        dist.destroy_process_group(control)
        if creates_group:
            dist.destroy_process_group()


def report_early_error(error: Exception) -> None:
    """Report an error that occurred before this rank joined the group, so that the others do not wait for it."""
    if not dist.is_initialized():
        with suppress(Exception), init_ranks(None, None) as ranks, ranks.share_errors():
            raise error


@contextmanager
def _use_local_gpu() -> Iterator[torch.device]:
    """Make this rank's GPU the current device. A scheduler may show a task all of the node's GPUs, or only one."""
    previous = os.environ.get("LOCAL_RANK")
    index = int(previous or os.environ.get("SLURM_LOCALID") or torch.cuda.current_device()) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes this for the device's index
    try:
        with torch.cuda.device(index):
            yield torch.device("cuda", index)
    finally:
        os.environ.pop("LOCAL_RANK")
        if previous is not None:
            os.environ["LOCAL_RANK"] = previous


def _check_distinct_gpus(device: torch.device, count: int, control: Any) -> None:
    """Raise if two ranks share a GPU. They compare UUIDs, since the same index can mean different GPUs."""
    this_gpu = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
    gpus: list[Any] = [this_gpu] * count
    dist.all_gather_object(gpus, this_gpu, group=control)
    for rank, gpu in enumerate(gpus):
        if gpus.index(gpu) < rank:
            raise GradattrError(
                f"Ranks {gpus.index(gpu)} and {rank} would share a GPU, since {gpu[0]} has more ranks than GPUs. "
                "Start fewer processes on it, or give each task a GPU."
            )
