"""Which models the lean blocks may stand in for."""

from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from torch.nn.modules import module as torch_modules

from gradattr.gradients.backward import Forward
from gradattr.models.linears import is_faster_linear
from gradattr.models.names import language_model
from gradattr.models.state import is_checkpointed

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_PARTS = {family + part for family in _FAMILIES for part in ("Attention", "MLP", "RMSNorm")} | {"SiLUActivation"}
_PLAIN = (nn.Linear, nn.SiLU, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_known(backbone: Any) -> bool:
    """Whether it is built of nothing but the classes that the lean blocks follow."""
    return (
        _name(backbone) in {f"{family}Model" for family in _FAMILIES}
        and backbone.config._attn_implementation in ("sdpa", "eager")
        and len(set(backbone.layers)) == len(backbone.layers) == backbone.config.num_hidden_layers
        and len({type(block) for block in backbone.layers}) == 1
        and all(map(_is_known_block, backbone.layers))
    )


def is_untouched(forward: Forward) -> bool:
    """The layers inside a lean block are never called, so no hook or replaced `forward` may be waiting for that."""
    backbone: Any = forward.backbone
    around = [language_model(forward.model), backbone, *backbone.layers]
    inner = [module for block in backbone.layers for module in _inside(block)]
    return not (
        torch.is_autocast_enabled(forward.device.type)
        or any(getattr(torch_modules, f"_global{hooks}") for hooks in _HOOKS)
        or any(map(has_hooks, inner))
        # Such a hook could pass on a mask or positions of its own. FSDP's only gather weights.
        or (not forward.sharded and any(module._forward_pre_hooks_with_kwargs for module in around))
        or any("forward" in vars(module) and not is_faster_linear(module) for module in inner)
        or any("forward" in vars(block) and not is_checkpointed(block) for block in [backbone, *backbone.layers])
    )


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS)


def _is_known_block(block: Any) -> bool:
    if _name(block) not in {f"{family}DecoderLayer" for family in _FAMILIES}:
        return False
    for module in _inside(block):
        if type(module) is LoraLinear:
            if module.lora_variant or any(up.bias is not None for up in module.lora_B.values()):
                return False
        elif type(module) not in _PLAIN and _name(module) not in _PARTS:
            return False
    base = [weight for name, weight in block.named_parameters() if "lora_" not in name]
    return len({(weight.dtype, weight.device) for weight in base}) == 1 and base[0].dtype != torch.float64


def _inside(block: nn.Module) -> list[Any]:
    return list(block.modules())[1:]


def _name(module: nn.Module) -> str | None:
    """Of its class, if that is one of transformers' own. FSDP2 derives a class of its own from it."""
    kind = next(cls for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))
    return kind.__name__ if kind.__module__.startswith("transformers.") else None
