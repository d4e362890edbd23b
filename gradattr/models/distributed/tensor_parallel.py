"""Applies torch's tensor parallelism for `gradattr train --parallel tp`.

The plan in the model's transformers config (`base_model_tp_plan`) says how each layer is split.
"""

from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from peft.tuners import lora
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gradattr.errors import GradattrError

# For each style: whether a linear layer's outputs are split (or else its inputs), and their placement outside it.
_LINEAR_STYLES = {
    "colwise": (True, Shard(-1)),
    "colwise_gather_output": (True, Replicate()),
    "rowwise": (False, Shard(-1)),
    "rowwise_split_input": (False, Replicate()),
}
_PER_HEAD = "replicated_with_grad_allreduce"  # a norm that each rank applies to its own heads
_NOT_SPLIT = "embedding_rowwise"


def check_plan(config: Any, count: int) -> dict[str, str]:
    """Return the config's tensor-parallel plan, or raise if it cannot be applied on `count` ranks."""
    plan = getattr(config, "base_model_tp_plan", None)
    if not plan:
        raise _unsupported(f"a {config.model_type} model has no tensor-parallel plan")
    unknown = sorted(set(plan.values()) - {*_LINEAR_STYLES, _PER_HEAD, _NOT_SPLIT})
    if unknown:
        raise _unsupported(
            f"a {config.model_type} model needs parallel styles that gradattr does not support ({', '.join(unknown)})"
        )
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (getattr(config, key, None) or 0) % count:
            raise _unsupported(f"{count} ranks do not divide {key}, which is {getattr(config, key)}")
    return plan


def split_layers(model: Any, mesh: DeviceMesh) -> None:
    """Give each rank a slice of every attention and MLP layer. Embeddings, norms and the head stay whole."""
    plan = check_plan(model.config, mesh.size())
    for path, layer in list(model.base_model.named_modules()):
        style = next((style for pattern, style in plan.items() if fnmatchcase(path, pattern)), None)
        if style == _PER_HEAD:
            for weight in layer.parameters():
                if weight.requires_grad:
                    weight.register_hook(_sum_over_ranks)
        elif style in _LINEAR_STYLES:
            for linear in _layers_to_split(path, layer, by_output=_LINEAR_STYLES[style][0]):
                _split_linear(path, linear, mesh, *_LINEAR_STYLES[style])


def _layers_to_split(path: str, layer: Any, *, by_output: bool) -> list[nn.Linear]:
    """Return the linear layers to split. Under LoRA, the matrix on the split dimension is split with the base layer."""
    if type(layer) is nn.Linear:
        return [layer]
    if type(layer) is lora.Linear and not layer.lora_variant:
        return [layer.base_layer, *(layer.lora_B if by_output else layer.lora_A).values()]
    raise _unsupported(f"{path} is neither a linear layer nor one under plain LoRA")


def _split_linear(path: str, linear: nn.Linear, mesh: DeviceMesh, by_output: bool, layout: Any) -> None:
    width = linear.out_features if by_output else linear.in_features
    if width % mesh.size():
        raise _unsupported(f"{mesh.size()} ranks do not divide the width of {path}, which is {width}")
    trainable = [weight.requires_grad for weight in linear.parameters()]
    style = ColwiseParallel(output_layouts=layout) if by_output else RowwiseParallel(input_layouts=layout)
    parallelize_module(linear, mesh, style, src_data_rank=None)
    for weight, requires_grad in zip(linear.parameters(), trainable, strict=True):
        weight.requires_grad_(requires_grad)


def _sum_over_ranks(gradient: Tensor) -> Tensor:
    total = gradient.clone()
    dist.all_reduce(total)
    return total


def _unsupported(cause: str) -> GradattrError:
    return GradattrError(f"--parallel tp cannot be used: {cause}. Use --parallel fsdp.")
