"""Spreading an unchanged model over the ranks that torchrun started."""

import copy
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.errors import GradattrError
from gradattr.models.load import choose_device
from gradattr.models.names import language_model
from gradattr.models.tensor_parallel import split_layers


@dataclass(frozen=True)
class Ranks:
    """This process among the others. With no mode it is alone, and there is no process group."""

    mode: str | None
    rank: int
    count: int
    device: torch.device

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def data_part(self) -> tuple[int, int]:
        """Which of how many parts of the rows is this rank's. Under tensor parallelism all see the same rows."""
        return (0, 1) if self.mode == "tp" else (self.rank, self.count)

    def sum(self, values: Tensor) -> Tensor:
        if self.mode:
            dist.all_reduce(values)
        return values

    def wait(self) -> None:
        self.sum(torch.zeros(1, device=self.device)).item()

    def mesh(self) -> DeviceMesh:
        return init_device_mesh(self.device.type, (self.count,))


@contextmanager
def joined(mode: str | None, device_name: str | None) -> Iterator[Ranks]:
    """Join torchrun's process group, or use the caller's. Several ranks with no mode are replicas."""
    own_group = not dist.is_initialized()
    count = int(os.environ.get("WORLD_SIZE", 1)) if own_group else dist.get_world_size()
    device = choose_device(device_name)
    if mode is None and count == 1:
        yield Ranks(None, 0, 1, device)
        return
    if own_group and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise GradattrError(f"--parallel {mode or 'ddp'} needs a launcher: torchrun --nproc-per-node N -m gradattr ...")
    if device.type == "cuda":
        if device_name not in (None, "cuda"):
            raise GradattrError(f"Each rank takes its own GPU, so --device {device_name} cannot be used with torchrun.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        if device.index >= torch.cuda.device_count():
            raise GradattrError(
                f"This node has {torch.cuda.device_count()} GPUs and more ranks. Lower --nproc-per-node."
            )
        torch.cuda.set_device(device)
    if own_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Ranks(mode or "ddp", dist.get_rank(), count, device)
    # Not after an error: shutting down would wait for ranks that are inside a collective.
    if own_group:
        dist.destroy_process_group()


def parallelize(model: nn.Module, ranks: Ranks) -> nn.Module:
    """The module to call under torch's own engines. FSDP2 and tensor parallelism replace the model's parameters.

    Those two take a model on the CPU, and move only this rank's share to its device.
    """
    if ranks.mode == "fsdp":
        mesh = ranks.mesh()
        for block in blocks_of(model):
            fully_shard(block, mesh=mesh)
        # The root takes what is left, so tied weights stay in one group.
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    elif ranks.mode == "tp":
        split_layers(language_model(model), ranks.mesh())
        model.to(ranks.device)
    elif ranks.mode == "ddp" and any(weight.requires_grad for weight in model.parameters()):
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model


def import_deepspeed() -> Any:
    if importlib.util.find_spec("deepspeed") is None:
        raise GradattrError("--parallel zero needs DeepSpeed: pip install deepspeed")
    import deepspeed

    # On a CPU this operator takes over a minute to compile, and with it a failed rank can hang the others.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def check_zero(config: dict[str, Any], ranks: Ranks) -> None:
    """Have DeepSpeed read its configuration, which needs no model."""
    deepspeed = import_deepspeed()
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != ranks.device.type:
        raise GradattrError(
            f"DeepSpeed would run on {accelerator.device_name()}. Set DS_ACCELERATOR={ranks.device.type}."
        )
    if config.get("fp16", {}).get("enabled") and not accelerator.is_fp16_supported():
        raise GradattrError("DeepSpeed does not support float16 on this device. Use --dtype bfloat16.")
    deepspeed.init_distributed()
    try:
        deepspeed.DeepSpeedConfig(copy.deepcopy(config))
    except (AssertionError, TypeError, ValueError, deepspeed.DeepSpeedConfigError) as error:
        raise GradattrError(f"DeepSpeed refuses its configuration: {' '.join(str(error).split()):.400}") from error


def zero_engine(model: nn.Module, config: dict[str, Any], optimizer: torch.optim.Optimizer | None = None) -> Any:
    """DeepSpeed's engine around a model on the CPU, for a configuration that passed `check_zero`."""
    return import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks, from the first to the last."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if blocks:
        return list(blocks)
    names = getattr(language_model(model), "_no_split_modules", None) or ()
    found = [module for module in model.modules() if type(module).__name__ in names]
    if not found:
        raise GradattrError("This model does not mark its blocks, which FSDP, --compile and --residual-dropout need.")
    return found


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask for the same tensors in the same order."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor().detach()
    if hasattr(tensor, "ds_id"):
        with import_deepspeed().zero.GatheredParameters(tensor):
            return tensor.detach().clone()
    return tensor.detach()


def bytes_held(model: nn.Module) -> int:
    """The size of the weights that this rank holds just now."""
    parts = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in model.parameters()]
    parts += [part.ds_tensor for part in parts if hasattr(part, "ds_tensor")]
    return sum(part.nbytes for part in parts)
