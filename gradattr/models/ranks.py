"""The processes that torchrun started, and how they share values and errors. One process is a group of one."""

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
# The others wait while the first rank saves or exports. A rank that dies is noticed at once all the same.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    """This process among the others. With no mode it is alone, and there is no process group."""

    mode: str | None
    rank: int
    count: int
    device: torch.device
    control: Any = None  # a gloo group for plans, results and waiting, apart from the model's own traffic

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def sharded(self) -> bool:
        """Whether the model is sharded, so that every rank must make the same calls of it."""
        return self.mode in ("fsdp", "zero")

    @property
    def data_part(self) -> tuple[int, int]:
        """Which of how many parts of the rows is this rank's. Under tensor parallelism all see the same rows."""
        return (0, 1) if self.mode == "tp" else (self.rank, self.count)

    def sum(self, values: Tensor) -> Tensor:
        if self.mode:
            dist.all_reduce(values)
        return values

    def wait(self) -> None:
        """For as long as it takes, where a collective of the model's would time out after minutes."""
        if self.mode:
            dist.all_reduce(torch.zeros(1), group=self.control)

    def mesh(self) -> DeviceMesh:
        return init_device_mesh(self.device.type, (self.count,))

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and none on the others."""
        values: list[Any] = [value] * self.count if self.first else []
        if self.count > 1:
            dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        return self.all_gather(value if self.first else None)[0]  # type: ignore[return-value]

    def max_if_sharded(self, number: int) -> int:
        return max(self.all_gather(number)) if self.sharded else number

    def run_on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and all get its result or its error."""
        with self.all_or_none():
            result: Any = work() if self.first else None
        return self.broadcast(result)

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """For work with no collective in it: if it fails on one rank, it fails on all, with that error."""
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
    """Join torchrun's process group, or use the caller's. Several ranks with no mode are replicas."""
    own_group = not dist.is_initialized()
    count = int(os.environ.get("WORLD_SIZE", 1)) if own_group else dist.get_world_size()
    device = choose_device(device_name)
    if mode is None and count == 1:
        yield Ranks(None, 0, 1, device)
        return
    if own_group and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise GradattrError(f"--parallel {mode or 'ddp'} needs a launcher: torchrun --nproc-per-node N -m gradattr ...")
    if device.type == "cuda" and device_name not in (None, "cuda"):
        raise GradattrError(f"Each rank takes its own GPU, so --device {device_name} cannot be used with torchrun.")
    with ExitStack() as stack:
        if device.type == "cuda":
            device = stack.enter_context(_own_gpu())
        if own_group:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        control = dist.new_group(backend="gloo", timeout=_PATIENCE)
        if device.type == "cuda":
            _require_a_gpu_each(device, count, control)
        try:
            yield Ranks(mode or "ddp", dist.get_rank(), count, device, control)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _LOST_PEER):
                raise
            raise GradattrError("Another rank stopped; its message says why. Rerun the command to resume.") from error
        # Not after an error: shutting down would wait for ranks that are inside a collective.
        dist.destroy_process_group(control)
        if own_group:
            dist.destroy_process_group()


def tell_other_ranks(error: Exception) -> None:
    """Join only to pass on an error that came first. Other nodes would wait half an hour for this one."""
    if not dist.is_initialized():
        with suppress(Exception), init_ranks(None, None) as ranks, ranks.all_or_none():
            raise error


@contextmanager
def _own_gpu() -> Iterator[torch.device]:
    """A scheduler shows a task either all of its node's GPUs, or only its own."""
    before = os.environ.get("LOCAL_RANK")
    index = int(before or os.environ.get("SLURM_LOCALID") or torch.cuda.current_device()) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes this for the device's index
    try:
        with torch.cuda.device(index):
            yield torch.device("cuda", index)
    finally:
        os.environ.pop("LOCAL_RANK")
        if before is not None:
            os.environ["LOCAL_RANK"] = before


def _require_a_gpu_each(device: torch.device, count: int, control: Any) -> None:
    """Indices say nothing where each rank sees other GPUs, so the ranks compare the GPUs themselves."""
    own = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
    taken: list[Any] = [own] * count
    dist.all_gather_object(taken, own, group=control)
    for rank, gpu in enumerate(taken):
        if taken.index(gpu) < rank:
            raise GradattrError(
                f"Ranks {taken.index(gpu)} and {rank} would share a GPU, since {gpu[0]} has more ranks than GPUs. "
                "Start fewer processes on it, or give each task a GPU."
            )
