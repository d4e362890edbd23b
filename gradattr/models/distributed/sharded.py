"""Works with models whose weights are sharded over ranks by FSDP1, FSDP2 or DeepSpeed's ZeRO-3.

Collection uses this module to shard a model that it loads, and to read and set the weights of any sharded model,
including one that the user sharded. A ZeRO-3 weight is recognized by its `ds_*` attributes.
"""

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
from gradattr.models.distributed.parallelize import cast_unsharded, transformer_blocks
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.zero import check_zero, import_deepspeed, restore_after_deepspeed, zero_engine
from gradattr.models.load import load_config, load_model, model_class
from gradattr.models.names import adapter_weights, language_model
from gradattr.models.saved_weights import compute_dtype

_M_MMAP_THRESHOLD = -3  # from malloc.h


def parallel_mode_of(model: Any) -> str | None:
    """Return `ddp`, `fsdp` or `zero` if the model is already distributed, else None. ZeRO-1 and 2 count as `ddp`."""
    if not isinstance(model, nn.Module):
        return None
    if any(isinstance(module, (FSDPModule, FullyShardedDataParallel)) for module in model.modules()):
        return "fsdp"
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        return "zero"
    return "ddp" if any(map(_is_replica_wrapper, model.modules())) else None


def strip_wrappers(model: Any) -> nn.Module:
    """Strip DDP, DeepSpeed engine and torch.compile wrappers, and refuse setups that collection cannot handle."""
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
        if mesh is not None and (parallel_mode_of(model) != "fsdp" or "tp" in (mesh.mesh_dim_names or ())):
            raise GradattrError("Collection under tensor parallelism is not supported. Use FSDP or ZeRO-3.")
    if fsdp1_units(model) and any(isinstance(module, ParamWrapper) for module in model.modules()):
        raise GradattrError("FSDP1 hides the experts' weights from their LoRA adapter. Use FSDP2 or ZeRO-3.")
    return model


def load_memory_mapped(options: ModelOptions) -> nn.Module:
    """Load the model on the CPU with its weights memory-mapped from the checkpoint, so that ranks share the memory."""
    if options.quantize:
        raise GradattrError("--quantize cannot be sharded. Use --parallel ddp, which gives each rank a quantized copy.")
    return load_model(dataclasses.replace(options, device="cpu"), as_saved=True)


def shard(model: nn.Module, options: ModelOptions, ranks: Ranks, cleanup: ExitStack) -> None:
    """Cast and shard a model from `load_memory_mapped`, a block at a time, so that only one is ever whole."""
    if ranks.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Otherwise malloc raises this threshold and keeps freed blocks, until a rank uses more than the full model.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
    dtype = compute_dtype(options)
    rebuild_buffers(model, options, dtype)
    model.requires_grad_(False)
    # Like peft, keep LoRA matrices in float32, but cast the layers in `modules_to_save`.
    kept = {weight for name, weight in adapter_weights(model).items() if "lora_" in name}
    config = _zero_config(model)
    if ranks.mode == "zero":
        cleanup.enter_context(restore_after_deepspeed())
        check_zero(config, ranks.device)
    mesh = ranks.mesh() if ranks.mode == "fsdp" else None
    # The root gets all remaining weights, so that tied weights stay in one group.
    for unit in [*transformer_blocks(model), model]:
        cast_unsharded(unit, dtype, kept)
        if mesh is not None:
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        else:
            import_deepspeed().zero.Init(module=unit, config_dict_or_path=config, mem_efficient_linear=False)
    if ranks.mode == "zero":
        # Gather a block at a time, as FSDP does. That needs fewer collectives, and no hooks inside a block.
        import_deepspeed().utils.set_z3_leaf_modules(model, list({type(block) for block in transformer_blocks(model)}))
        zero_engine(model.to(ranks.device), config, cleanup)


def _zero_config(model: nn.Module) -> dict[str, Any]:
    """Return a ZeRO-3 config that prefetches one block. By default DeepSpeed keeps a billion weights gathered."""
    block = sum(weight.numel() for weight in transformer_blocks(model)[0].parameters())
    limits = {"prefetch_bucket_size": block, "max_reuse_distance": 0, "param_persistence_threshold": 0}
    zero = {"stage": 3} | {f"stage3_{key}": value for key, value in limits.items()}
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}


def reshard(model: nn.Module) -> None:
    """Free the full weights that FSDP keeps after a forward pass that had no backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for unit in fsdp1_units(model):
        if unit._is_root is not None and not unit._handle.is_sharded(unit._handle.flat_param):
            from torch.distributed.fsdp._runtime_utils import _reshard  # private, so only for such a model

            _reshard(unit, unit._handle, free_unsharded_flat_param=True)


def fsdp1_units(model: nn.Module) -> list[Any]:
    """Return the FSDP1 wrappers in the model that manage parameters."""
    return [unit for unit in model.modules() if isinstance(unit, FullyShardedDataParallel) and unit._handle]


def full_shape(weight: Tensor) -> tuple[int, ...]:
    """Return a weight's full shape. A partitioned ZeRO-3 weight's own `shape` is empty."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def gather_weight(weight: Any) -> Tensor:
    """Return the full value of a weight or other tensor, however it is sharded. The result may be a view of it.

    This is a collective operation: every rank must ask for the same tensors in the same order.
    """
    if isinstance(weight, DTensor):
        return weight.full_tensor().detach()
    if hasattr(weight, "gather_from_fsdp1"):
        return weight.gather_from_fsdp1()
    # ZeRO-3 keeps small weights gathered, and may refuse to partition one again if it is gathered a second time.
    if hasattr(weight, "ds_id") and weight.ds_status.name != "AVAILABLE":
        with import_deepspeed().zero.GatheredParameters(weight):
            return weight.detach().clone()
    return weight.detach()


@torch.no_grad()
def set_weight(weight: Any, value: Tensor) -> None:
    """Set a weight from its full `value`, of which each rank keeps its shard. Under FSDP2, call `reshard` first."""
    if isinstance(weight, DTensor):
        value = value.to(weight.device, weight.dtype)
        weight.copy_(distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None))
    elif hasattr(weight, "ds_id"):
        size, rank = weight.ds_tensor.numel(), torch.distributed.get_rank(weight.ds_process_group)
        local = value.flatten()[rank * size :][:size]
        weight.ds_tensor[: len(local)] = local
        if weight.ds_status.name == "AVAILABLE":
            weight.data.copy_(value)
    else:
        weight.copy_(value)


@contextmanager
def unflatten_fsdp1(model: nn.Module) -> Iterator[None]:
    """Temporarily replace FSDP1's flat parameters by placeholders with the original names and shapes.

    The placeholders hold no data, but `gather_weight` can read their values.
    """
    units = fsdp1_units(model)
    saved = [(module, module._parameters) for module in model.modules()] if units else []
    for module, parameters in saved:
        module._parameters = {key: value for key, value in parameters.items() if key != "_flat_param"}
    try:
        for unit in units:
            _add_placeholders(unit)
        yield
    finally:
        for module, parameters in saved:
            module._parameters = parameters


def _add_placeholders(unit: Any) -> None:
    flat, offset = unit._handle.flat_param, 0
    infos_and_shapes = iter(zip(flat._param_infos, flat._shapes, strict=True))
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            info, shape = next(infos_and_shapes)
            placeholder: Any = nn.Parameter(torch.empty(shape, dtype=flat.dtype, device="meta"))
            placeholder.gather_from_fsdp1 = lambda start=offset, shape=shape: _gather_flat_slice(unit, start, shape)
            info.module._parameters[info.param_name] = placeholder
        offset += size
    for info in flat._shared_param_infos:
        info.module._parameters[info.param_name] = info.prim_module._parameters[info.prim_param_name]


def _gather_flat_slice(unit: Any, start: int, shape: torch.Size) -> Tensor:
    """Gather one weight from an FSDP1 flat parameter. Each rank fills in its part, and an all-reduce joins them."""
    flat, size = unit._handle.flat_param, shape.numel()
    local = getattr(flat, "_local_shard", flat.data)  # `_local_shard` exists after the first forward pass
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
        cls.__name__ == "DeepSpeedEngine" for cls in type(model).__mro__
    )


def rebuild_buffers(model: nn.Module, options: ModelOptions, dtype: torch.dtype) -> None:
    """Recompute buffers, such as Gemma's embedding scale, that `load_memory_mapped` rounded to the saved dtype."""
    config = load_config(options)
    with init_empty_weights(include_buffers=False):
        empty_model = model_class(options, config).from_config(
            config, dtype=dtype, trust_remote_code=options.trust_remote_code
        )
    computed = {name: value for name, value in empty_model.named_buffers() if name not in empty_model.state_dict()}
    for name, buffer in language_model(model).named_buffers():
        plain = name.replace(".base_layer", "").replace(".original_module", "")
        if plain in computed:
            buffer.data = computed[plain]
