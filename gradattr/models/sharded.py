"""Models whose weights are spread over ranks: making one for collection, and seeing through the caller's."""

import ctypes
import dataclasses
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.load import load_config, load_model, model_class
from gradattr.models.names import adapter_weights, language_model
from gradattr.models.parallel import blocks_of, cast_unsharded, full_tensor
from gradattr.models.ranks import Ranks
from gradattr.models.zero import check_zero, import_deepspeed, restore_after_deepspeed, zero_engine

_M_MMAP_THRESHOLD = -3  # from malloc.h


def engine_of(model: Any) -> str | None:
    """`ddp`, `fsdp` or `zero` for a model that is already spread over ranks. ZeRO-1 and 2 keep replicas."""
    if not isinstance(model, nn.Module):
        return None
    if any(isinstance(module, (FSDPModule, FullyShardedDataParallel)) for module in model.modules()):
        return "fsdp"
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        return "zero"
    return "ddp" if any(map(_is_replica_wrapper, model.modules())) else None


def callable_root(model: Any) -> nn.Module:
    """What to call: the model without wrappers that only average gradients or compile, which hooks cannot use."""
    while _is_replica_wrapper(model) or "_orig_mod" in model._modules:
        model = model._modules.get("_orig_mod") or model.module
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            # The backward pass keeps every weight that the forward pass fetched, so offloading would save nothing.
            raise GradattrError(
                f"{name} is offloaded or was never loaded (it is on the meta device), and a backward pass needs "
                "every weight. Give device_map room for the whole model, or use --parallel fsdp or --quantize."
            )
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        if mesh is not None and (engine_of(model) != "fsdp" or "tp" in (mesh.mesh_dim_names or ())):
            raise GradattrError("Collection under tensor parallelism is not supported. Use FSDP or ZeRO-3.")
    if fsdp1_units(model) and any(isinstance(module, ParamWrapper) for module in model.modules()):
        raise GradattrError("FSDP1 hides the experts' weights from their LoRA adapter. Use FSDP2 or ZeRO-3.")
    return model


def load_mapped(options: ModelOptions) -> nn.Module:
    """The model as saved. Its weights are views of the checkpoint's files, so they take no memory of this rank's."""
    if options.quantize:
        raise GradattrError("--quantize cannot be sharded. Use --parallel ddp, which gives each rank a quantized copy.")
    return load_model(dataclasses.replace(options, device="cpu"), as_saved=True)


def shard(model: nn.Module, options: ModelOptions, ranks: Ranks, cleanup: ExitStack) -> None:
    """Cast and split a mapped model a block at a time, so that at most one block is ever whole."""
    if ranks.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Left to raise this limit, malloc keeps the freed copies of gathered blocks, until a rank outgrows a replica.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
    dtype = getattr(torch, options.dtype or "float32")
    rebuild_buffers(model, options, dtype)
    model.requires_grad_(False)
    # peft keeps an adapter's matrices in float32, but not the layers that it saves whole.
    kept = {weight for name, weight in adapter_weights(model).items() if "lora_" in name}
    config = _zero_config(model)
    if ranks.mode == "zero":
        cleanup.enter_context(restore_after_deepspeed())
        check_zero(config, ranks.device)
    mesh = ranks.mesh() if ranks.mode == "fsdp" else None
    # The root takes what is left, so tied weights stay in one group.
    for unit in [*blocks_of(model), model]:
        cast_unsharded(unit, dtype, kept)
        if mesh is not None:
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        else:
            import_deepspeed().zero.Init(module=unit, config_dict_or_path=config, mem_efficient_linear=False)
    if ranks.mode == "zero":
        # Gathered whole, as under FSDP: that takes fewer calls, and leaves no hooks inside a block.
        import_deepspeed().utils.set_z3_leaf_modules(model, list({type(block) for block in blocks_of(model)}))
        zero_engine(model.to(ranks.device), config, cleanup)


def _zero_config(model: nn.Module) -> dict[str, Any]:
    """By default DeepSpeed keeps up to a billion weights gathered. Here it looks one block ahead."""
    block = sum(weight.numel() for weight in blocks_of(model)[0].parameters())
    limits = {"prefetch_bucket_size": block, "max_reuse_distance": 0, "param_persistence_threshold": 0}
    zero = {"stage": 3} | {f"stage3_{key}": value for key, value in limits.items()}
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}


def reshard(model: nn.Module) -> None:
    """Free the weights that FSDP leaves gathered after a forward pass with no backward one."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for unit in fsdp1_units(model):
        if unit._is_root is not None and not unit._handle.is_sharded(unit._handle.flat_param):
            from torch.distributed.fsdp._runtime_utils import _reshard  # private, so only for such a model

            _reshard(unit, unit._handle, free_unsharded_flat_param=True)


def fsdp1_units(model: nn.Module) -> list[Any]:
    return [unit for unit in model.modules() if isinstance(unit, FullyShardedDataParallel) and unit._handle]


def shape_of(weight: Tensor) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def gather_weight(weight: Tensor) -> Tensor:
    """A weight's values. Every rank must ask for the same weights in the same order."""
    if hasattr(weight, "ds_status") and weight.ds_status.name == "AVAILABLE":
        # ZeRO-3 keeps small weights whole, and may refuse to split them again after a gather of ours.
        return weight.detach()
    return weight.gather_from_fsdp1() if hasattr(weight, "gather_from_fsdp1") else full_tensor(weight)


@torch.no_grad()
def set_weight(weight: Any, value: Tensor) -> None:
    """Each rank takes its share of the whole `value`. Under FSDP2, `reshard` the model first."""
    if isinstance(weight, DTensor):
        value = value.to(weight.device, weight.dtype)
        weight.copy_(distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None))
    elif hasattr(weight, "ds_id"):
        size, rank = weight.ds_tensor.numel(), torch.distributed.get_rank(weight.ds_process_group)
        own = value.flatten()[rank * size :][:size]
        weight.ds_tensor[: len(own)] = own
        if weight.ds_status.name == "AVAILABLE":
            weight.data.copy_(value)
    else:
        weight.copy_(value)


@contextmanager
def with_plain_parameters(model: nn.Module) -> Iterator[None]:
    """Show FSDP1's flattened weights under their own names and shapes, as stand-ins that `gather_weight` can read."""
    units = fsdp1_units(model)
    saved = [(module, module._parameters) for module in model.modules()] if units else []
    for module, parameters in saved:
        module._parameters = {key: value for key, value in parameters.items() if key != "_flat_param"}
    try:
        for unit in units:
            _add_stand_ins(unit)
        yield
    finally:
        for module, parameters in saved:
            module._parameters = parameters


def _add_stand_ins(unit: Any) -> None:
    flat, offset = unit._handle.flat_param, 0
    described = iter(zip(flat._param_infos, flat._shapes, strict=True))
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            info, shape = next(described)
            stand_in: Any = nn.Parameter(torch.empty(shape, dtype=flat.dtype, device="meta"))
            stand_in.gather_from_fsdp1 = lambda start=offset, shape=shape: _slice_of(unit, start, shape)
            info.module._parameters[info.param_name] = stand_in
        offset += size
    for info in flat._shared_param_infos:
        info.module._parameters[info.param_name] = info.prim_module._parameters[info.prim_param_name]


def _slice_of(unit: Any, start: int, shape: torch.Size) -> Tensor:
    """Each rank fills in what it holds of the weight, and a sum joins the parts."""
    flat, size = unit._handle.flat_param, shape.numel()
    local = getattr(flat, "_local_shard", flat.data)  # the former is set by the first forward pass
    if not unit._handle.uses_sharded_strategy:
        return local[start : start + size].view(shape)
    values = torch.zeros(size, dtype=local.dtype, device=unit.compute_device)
    first = unit._handle.rank * len(local)
    low, high = max(start, first), min(start + size, first + len(local))
    if low < high:
        values[low - start : high - start] = local[low - first : high - first]
    torch.distributed.all_reduce(values, group=unit._handle.process_group)
    return values.view(shape)


def _is_replica_wrapper(model: nn.Module) -> bool:
    return isinstance(model, DistributedDataParallel) or any(
        c.__name__ == "DeepSpeedEngine" for c in type(model).__mro__
    )


def rebuild_buffers(model: nn.Module, options: ModelOptions, dtype: torch.dtype) -> None:
    """Constants such as Gemma's embedding scale were rounded to the checkpoint's precision, not the run's."""
    config = load_config(options)
    with init_empty_weights(include_buffers=False):
        twin = model_class(options, config).from_config(
            config, dtype=dtype, trust_remote_code=options.trust_remote_code
        )
    computed = {name: value for name, value in twin.named_buffers() if name not in twin.state_dict()}
    for name, buffer in language_model(model).named_buffers():
        if (plain := name.replace(".base_layer", "").replace(".original_module", "")) in computed:
            buffer.data = computed[plain]
