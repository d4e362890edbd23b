"""Wraps a model in DDP, FSDP2 or tensor parallelism for `gradattr train`, and finds the blocks to shard."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.tensor_parallel import split_layers
from gradattr.models.multimodal import non_text_towers
from gradattr.models.names import language_model


def parallelize(model: nn.Module, ranks: Ranks, dtype: torch.dtype | None = None) -> nn.Module:
    """Apply the parallelism that `ranks.mode` names, and return the module to call. ZeRO is set up elsewhere.

    FSDP2 and tensor parallelism replace the model's parameters. They take a model on the CPU, cast it to `dtype`,
    and move only this rank's shards to its device.
    """
    if ranks.mode == "fsdp":
        mesh = ranks.mesh()
        for block in transformer_blocks(model):
            fully_shard(cast_unsharded(block, dtype), mesh=mesh)
        # The root gets all remaining weights, so that tied weights stay in one group.
        fully_shard(cast_unsharded(model, dtype), mesh=mesh, reshard_after_forward=True)
    elif ranks.mode == "tp":
        split_layers(language_model(model), ranks.mesh())
        model.to(ranks.device, dtype)
    elif ranks.mode == "ddp" and any(weight.requires_grad for weight in model.parameters()):
        has_towers = bool(non_text_towers(language_model(model)))  # they get no gradient from text
        return DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=has_towers)
    return model


def cast_unsharded(module: nn.Module, dtype: torch.dtype | None, kept: Container[Tensor] = frozenset()) -> nn.Module:
    """Cast the module's weights in place, except those that are already sharded or are in `kept`."""
    if dtype is None:
        return module
    for weight in module.parameters():
        if weight not in kept and not isinstance(weight, DTensor) and not hasattr(weight, "ds_id"):
            weight.data = weight.data.to(dtype)
    return module


def transformer_blocks(model: nn.Module, *, required: bool = True) -> list[nn.Module]:
    """Return the model's transformer blocks, in order."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if blocks:
        return list(blocks)
    names = getattr(language_model(model), "_no_split_modules", None) or ()
    unsplittable = [module for module in model.modules() if type(module).__name__ in names]
    if required and not unsplittable:
        raise GradattrError("This model does not mark its blocks, which FSDP, --compile and --residual-dropout need.")
    return unsplittable


def local_weight_bytes(model: nn.Module) -> int:
    """Return the number of bytes of weights that this rank currently holds."""
    parts = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in model.parameters()]
    parts += [part.ds_tensor for part in parts if hasattr(part, "ds_tensor")]
    return sum(part.nbytes for part in parts)
