"""Forward-mode derivatives for the operations where torch has none, or a slow one. `dual_weights.py` applies them.

A rule takes a dual tensor apart into its value and its tangent. It computes the output's value with the usual kernel,
which autograd records, and the output's tangent by hand, which autograd does not record. A name that starts with `d` is
a tangent, and is None where it would be zero.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, linalg, nn
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.nn.functional import gelu, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from gradattr.gradients.forward_mode.chunked_attention import eager_attention_in_chunks, fused_attention
from gradattr.gradients.fused_llama.block import adapters
from gradattr.gradients.parameters import substitute_parameters
from gradattr.models.state import has_hooks, is_library_code, wrapped_forward


def _unpack(x: Any) -> tuple[Any, Tensor | None]:
    return unpack_dual(x) if isinstance(x, Tensor) and x.is_floating_point() else (x, None)


def _pack(x: Tensor, dx: Tensor | None) -> Tensor:
    return x if dx is None else make_dual(x, dx)


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return left if right is None else right if left is None else left + right


def _product_tangent(
    function: Callable[..., Tensor], x: Any, dx: Tensor | None, y: Any, dy: Tensor | None
) -> Tensor | None:
    return _add(None if dx is None else function(dx, y), None if dy is None else function(x, dy))


def _product(function: Callable[..., Tensor], left: Any, right: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The rule for any product. torch's own is slow if one factor has no tangent, and missing for experts."""
    (x, dx), (y, dy) = _unpack(left), _unpack(right)
    output = function(x, y, *args, **kwargs)
    with torch.no_grad():
        doutput = _product_tangent(lambda x, y: function(x, y, *args, **kwargs), x, dx, y, dy)
    return _pack(output, doutput)


def _unpacked_linear(x: Tensor, dx: Tensor | None, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    (weight, dweight), (bias, dbias) = _unpack(weight), _unpack(bias)
    y = linear(x, weight, bias)
    with torch.no_grad():
        dy = _product_tangent(linear, x, dx, weight, dweight)
        return y, dy if dbias is None else (torch.zeros_like(y) if dy is None else dy) + dbias.to(y.dtype)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _pack(*_unpacked_linear(*_unpack(input), weight, bias))


def _lora_linear(layer: Any, _: Any, input: Tensor) -> Tensor:
    """The rule for a LoRA layer. It adds the adapter's tangent with one product, where torch would need five passes."""
    (x, dx), base = _unpack(input), layer.base_layer
    is_plain = type(base) is nn.Linear and not has_hooks(base) and "forward" not in vars(base)
    y, dy = _unpacked_linear(x, dx, base.weight, base.bias) if is_plain else _unpack(base(input))
    shape, dtype = y.shape, y.dtype
    x, y = x.flatten(0, -2), y.flatten(0, -2)
    for down, up, scaling in adapters(layer):
        (a, da), (b, db) = _unpack(down.weight), _unpack(up.weight)
        x = x.to(a.dtype)
        low = linear(x, a) * scaling
        y = torch.addmm(y.to(low.dtype), low, b.T)
        with torch.no_grad():
            dlow = _product_tangent(linear, x, None if dx is None else dx.flatten(0, -2).to(a.dtype), a, da)
            terms = [] if dlow is None else [(dlow * scaling, b)]
            terms += [] if db is None else [(low, db)]
            if terms:
                lows, ups = (torch.cat(factors, 1) for factors in zip(*terms, strict=True))
                dy = linear(lows, ups) if dy is None else torch.addmm(dy.flatten(0, -2).to(low.dtype), lows, ups.T)
    return _pack(y.to(dtype).view(shape), None if dy is None else dy.to(dtype).view(shape))


def _rms_norm(layer: Any, _: Any, input: Tensor) -> Tensor:
    """The rule for Llama's RMSNorm, in half as many passes over the activations as torch would make."""
    (x, dx), (weight, dweight) = _unpack(input), _unpack(layer.weight)
    x_float = x.float()
    factor = (linalg.vector_norm(x_float, dim=-1, keepdim=True).square() / x.shape[-1] + layer.variance_epsilon).rsqrt()
    unit = x_float * factor
    rounded = unit.to(x.dtype)
    with torch.no_grad():
        if dx is not None:
            dx = torch.addcmul(dx, unit, (unit * dx).mean(-1, keepdim=True), value=-1).mul_(factor).to(x.dtype)
        dy = _product_tangent(torch.mul, rounded, dx, weight, dweight)
    return _pack(weight * rounded, dy)


def _dequantized(layer: nn.Module) -> Tensor:
    with torch._C._DisableFuncTorch():  # bitsandbytes assigns to `.data`, which torch.func forbids
        return dequantize_module_weight(layer)


class _QuantizedProduct(torch.autograd.Function):
    """Multiplies by a bitsandbytes layer's weight, which is dequantized for each use and never kept."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, layer: nn.Module) -> Tensor:
        return linear(x, _dequantized(layer).to(x))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layer = inputs[1]

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, _: None) -> Tensor:
        return _QuantizedProduct.forward(dx.detach(), ctx.layer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ _dequantized(ctx.layer).to(gradient), None


def _quantized_linear(layer: Any, _: Any, x: Tensor) -> Tensor:
    """The rule for a bitsandbytes layer, whose kernels have no forward-mode derivative."""
    y = _QuantizedProduct.apply(x, layer)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _adapted_experts(layer: Any, _: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run fused experts with their LoRA adapter added. peft adds it in a way that torch.func does not allow."""
    experts = layer.get_base_layer()
    weight = getattr(experts, layer.parameter_name)
    changes = [layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.lora_A]
    with substitute_parameters({(experts, layer.parameter_name): sum(changes, weight).to(weight.dtype)}):
        return layer.base_layer(*args, **kwargs)


def _bloom_gelu(layer: nn.Module, _: Any, x: Tensor) -> Tensor:
    """Bloom has this function with a hand-written backward pass, and no forward-mode derivative."""
    return gelu(x, approximate="tanh")


_FUNCTION_RULES: dict[Any, Callable[..., Tensor]] = {
    scaled_dot_product_attention: fused_attention,
    linear: _linear,
    Tensor.mul: partial(_product, Tensor.mul),
    torch._grouped_mm: partial(_product, torch._grouped_mm),
}


def _layer_rule(layer: nn.Module) -> Callable[..., Tensor] | None:
    if isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes"):
        return _quantized_linear
    if "forward" in vars(layer):  # patched, so it may compute something else
        return None
    if _is_plain_lora(layer):
        return _without_function_rules(_lora_linear)
    if _has_same_code(type(layer).forward, LlamaRMSNorm.forward):  # transformers copies it to many families
        return _without_function_rules(_rms_norm)
    if isinstance(layer, ParamWrapper):
        return _adapted_experts
    if type(layer).__name__ == "BloomGelu":
        return _bloom_gelu
    return None


def _is_plain_lora(layer: Any) -> bool:
    if type(layer) is not LoraLinear or not is_library_code(LoraLinear.forward) or layer.lora_variant:
        return False
    matrices = [*layer.lora_A.values(), *layer.lora_B.values()]
    return not any(type(x) is not nn.Linear or x.bias is not None or has_hooks(x) for x in matrices)


def _has_same_code(function: Any, other: Any) -> bool:
    code = getattr(function, "__code__", None)
    return all(getattr(code, key, None) == getattr(other.__code__, key) for key in ("co_code", "co_names", "co_consts"))


def _without_function_rules(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A rule that has unpacked its inputs has no use for the rules of functions, and checking for them takes time."""

    def run(*args: Any, **kwargs: Any) -> Tensor:
        with torch._C.DisableTorchFunction():
            return rule(*args, **kwargs)

    return run


class TangentRules(TorchFunctionMode):
    """Replaces functions and layers of one model by their rules."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._sources = {type(layer).__module__ for layer in model.modules()}
        self._layers = {layer: partial(rule, layer) for layer in model.modules() if (rule := _layer_rule(layer))}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, rule in self._layers.items():
                stack.enter_context(wrapped_forward(layer, rule))
            with eager_attention_in_chunks(self._sources), self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTION_RULES.get(function, function)(*args, **kwargs or {})
