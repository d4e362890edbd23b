"""Implements `gradattr train --fp8`, which multiplies in 8-bit floating point with torchao's linear layers.

Such a layer rounds its input, its weight and its output's gradient to float8 just before each matrix product. The
weights keep their precision and their names, so checkpoints and optimizer state look like those of any other run.
"""

import torch
from torch import nn

from gradattr.errors import GradattrError
from gradattr.models import adapter_weights
from gradattr.models.distributed.parallelize import transformer_blocks
from gradattr.models.distributed.ranks import Ranks
from gradattr.utils.console import note

_ALIGNMENT = 16  # float8 kernels need both sides of a weight to be multiples of this
_ROUTER_NAMES = ("gate", "router")  # rounding in these layers would send tokens to other experts


def convert_to_fp8(model: nn.Module, ranks: Ranks) -> None:
    """Replace the linear layers in the model's blocks with float8 ones. Call this before sharding or compiling."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layers = _eligible_layers(model)
    if not layers:
        raise GradattrError(
            f"--fp8 found no layer to convert: it needs nn.Linear layers whose sizes are multiples of {_ALIGNMENT} in "
            "the model's blocks. Leave it out."
        )
    emulate = not _has_fp8_kernels(ranks.device)
    if emulate and ranks.first:
        note(f"Emulating --fp8, since {ranks.device} has no float8 kernels. It rounds the same way, but is slower.")
    # The inner dimension of a weight's gradient is the number of tokens, which the kernels also need to be aligned.
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    convert_to_float8_training(model, module_filter_fn=lambda layer, _: layer in layers, config=config)


def _eligible_layers(model: nn.Module) -> set[nn.Module]:
    """Return the layers to convert. The output head, the adapter and the routers of experts keep their precision."""
    adapter = set(adapter_weights(model).values())
    return {
        layer
        for block in transformer_blocks(model, required=False)
        for path, layer in block.named_modules()
        if type(layer) is nn.Linear  # a subclass has its own forward pass, which the replacement would lose
        and layer.weight not in adapter
        and not set(path.split(".")) & set(_ROUTER_NAMES)
        and layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0
    }


def _has_fp8_kernels(device: torch.device) -> bool:
    from torchao.utils import is_MI300, is_MI350, is_sm_at_least_89

    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(is_sm_at_least_89() or is_MI300() or is_MI350())
