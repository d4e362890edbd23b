"""Decides whether `stack.py` may use the fused blocks for a model.

They reimplement specific classes of transformers and peft, so every part of the model must be one of those classes,
unpatched and without hooks.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from gradattr.gradients.forward import ForwardPass
from gradattr.models.state import has_global_hooks, has_hooks, is_checkpointed, is_library_code

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_PROJECTIONS = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward")


def find_obstacle(forward: ForwardPass) -> str | None:
    """Return why the fused blocks cannot be used, or None. It runs before every batch, as a live model can change."""
    return next(_find_obstacles(forward), None)


def _find_obstacles(forward: ForwardPass) -> Iterator[str]:
    """Yield the reasons. Only the first is ever read, so each check may assume that the earlier ones passed."""
    backbone: Any = forward.backbone
    family = _transformers_class_name(backbone).removesuffix("Model")
    if family not in _FAMILIES:
        yield f"its blocks are not those of {', '.join(_FAMILIES[:-1])} or {_FAMILIES[-1]}"
    if backbone.config._attn_implementation not in ("sdpa", "eager"):
        yield f"its attention is {backbone.config._attn_implementation}"
    if torch.is_autocast_enabled(forward.device.type):
        yield "autocast is on"
    if not len(set(backbone.layers)) == len(backbone.layers) == backbone.config.num_hidden_layers:
        yield "it repeats or skips a block"
    # A hook with keyword arguments could replace the attention mask. FSDP's hooks only gather weights.
    with_kwargs = not forward.sharded and any(
        module._forward_pre_hooks_with_kwargs for module in forward.model.modules()
    )
    if with_kwargs or has_global_hooks():
        yield "a hook may change what its blocks are given"
    for index, block in enumerate(backbone.layers):
        yield from (f"block {index}{obstacle}" for obstacle in _find_block_obstacles(block, family))
    source = sys.modules[_class_without_fsdp(backbone).__module__]
    code = {name: getattr(source, name, None) for name in _FUNCTIONS} | {"sdpa": ALL_ATTENTION_FUNCTIONS["sdpa"]}
    code |= {f"{type(part).__name__}.forward": type(part).forward for part in backbone.layers.modules()}
    code[f"{family}Model.forward"] = vars(backbone).get("forward", type(backbone).forward)
    yield from (f"{name} is patched" for name, function in code.items() if not is_library_code(function))


def _find_block_obstacles(block: Any, family: str) -> Iterator[str]:
    """Yield the reasons for one block, each worded to follow "block 3"."""
    if _transformers_class_name(block) != f"{family}DecoderLayer":
        yield f" is a {type(block).__name__}"
    if "forward" in vars(block) and not is_checkpointed(block):
        yield " has a replaced forward method"
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family == "Qwen3":
        norms += ["self_attn.q_norm", "self_attn.k_norm"]
    expected = {"self_attn": f"{family}Attention", "mlp": f"{family}MLP", "mlp.act_fn": "SiLUActivation"}
    expected |= dict.fromkeys(norms, f"{family}RMSNorm")
    parts = dict(block.named_modules(remove_duplicate=False))
    for path in [*expected, *_PROJECTIONS]:
        part = parts.get(path)
        fits = _is_plain_linear(part) if path in _PROJECTIONS else _transformers_class_name(part) == expected[path]
        if not fits and not (path == "mlp.act_fn" and type(part) is nn.SiLU):
            yield f"'s {path} is missing, quantized or replaced"
    for path, part in list(parts.items())[1:]:
        if path not in expected and ".".join(path.split(".")[:2]) not in _PROJECTIONS and list(part.parameters()):
            yield f" has an added {path}"
        if has_hooks(part) or "forward" in vars(part):
            yield f"'s {path} has a hook or a replaced forward method"
    base = [weight for name, weight in block.named_parameters() if "lora_" not in name]
    if len({(weight.dtype, weight.device) for weight in base}) > 1 or base[0].dtype == torch.float64:
        yield " has weights in float64, in mixed precisions or on several devices"


def _is_plain_linear(layer: Any) -> bool:
    """Return whether a layer is an `nn.Linear`, or one with ordinary, unmerged LoRA adapters."""
    if type(layer) is not LoraLinear:
        return type(layer) is nn.Linear
    matrices = [*layer.lora_A.values(), *layer.lora_B.values()]
    return (
        type(layer.base_layer) is nn.Linear
        and not (layer.lora_variant or layer.merged or layer.disable_adapters)
        and all(type(matrix) is nn.Linear and matrix.bias is None for matrix in matrices)
        and all(type(dropout) in (nn.Dropout, nn.Identity) for dropout in layer.lora_dropout.values())
    )


def _class_without_fsdp(module: Any) -> type:
    """Return a module's class, skipping the subclass that FSDP2 creates."""
    return next(cls for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))


def _transformers_class_name(module: Any) -> str:
    """Return the name of a module's class if transformers defines it, and otherwise an empty string."""
    kind = _class_without_fsdp(module)
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""
