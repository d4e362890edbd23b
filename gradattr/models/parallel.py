"""Spreading an unchanged model over the ranks that torchrun started."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.errors import GradattrError
from gradattr.models.multimodal import other_towers
from gradattr.models.names import language_model
from gradattr.models.ranks import Ranks
from gradattr.models.tensor_parallel import split_layers
from gradattr.models.zero import import_deepspeed


def parallelize(model: nn.Module, ranks: Ranks, dtype: torch.dtype | None = None) -> nn.Module:
    """The module to call under torch's own engines. FSDP2 and tensor parallelism replace the model's parameters.

    Those two take a model on the CPU, move only this rank's share to its device, and cast it to `dtype` on the way.
    """
    if ranks.mode == "fsdp":
        mesh = ranks.mesh()
        for block in blocks_of(model):
            fully_shard(cast_unsharded(block, dtype), mesh=mesh)
        # The root takes what is left, so tied weights stay in one group.
        fully_shard(cast_unsharded(model, dtype), mesh=mesh, reshard_after_forward=True)
    elif ranks.mode == "tp":
        split_layers(language_model(model), ranks.mesh())
        model.to(ranks.device, dtype)
    elif ranks.mode == "ddp" and any(weight.requires_grad for weight in model.parameters()):
        has_towers = bool(other_towers(language_model(model)))  # which text never reaches
        return DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=has_towers)
    return model


def cast_unsharded(module: nn.Module, dtype: torch.dtype | None, kept: Container[Tensor] = frozenset()) -> nn.Module:
    for weight in module.parameters() if dtype else ():
        if weight not in kept and not isinstance(weight, DTensor) and not hasattr(weight, "ds_id"):
            weight.data = weight.data.to(dtype)
    return module


def blocks_of(model: nn.Module, *, required: bool = True) -> list[nn.Module]:
    """The transformer blocks, from the first to the last."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if blocks:
        return list(blocks)
    names = getattr(language_model(model), "_no_split_modules", None) or ()
    found = [module for module in model.modules() if type(module).__name__ in names]
    if required and not found:
        raise GradattrError("This model does not mark its blocks, which FSDP, --compile and --residual-dropout need.")
    return found


def full_tensor(tensor: Tensor) -> Tensor:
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
