"""Forward-mode derivatives for the operations where torch has none, or a slow one. `forward_mode.py` applies them.

A rule takes a dual tensor apart into its value and its tangent. It computes the output's value with the usual kernel,
which autograd records, and the output's tangent by hand, which autograd does not record. A name that starts with `d` is
a tangent, and is None where it would be zero.

Shape suffixes: S sequences, H heads, T positions, Q the queries of one chunk, D head size.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.nn.functional import gelu, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from gradattr.gradients.parameters import substitute_parameters
from gradattr.models.state import wrapped_forward

# The largest number of attention weights that exist at a time, by device type.
ATTENTION_WEIGHTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 25}
_FEWEST_QUERIES = 16


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The rule for `scaled_dot_product_attention`, whose fused kernels have no forward-mode derivative."""
    (q, dq), (k, dk), (v, dv) = map(unpack_dual, (query, key, value))
    mask, dmask = (None, None) if attn_mask is None else unpack_dual(attn_mask)
    output = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if dq is None and dk is None and dv is None and dmask is None:
        return output
    sequences, heads, positions, _ = q.shape
    step = max(_FEWEST_QUERIES, ATTENTION_WEIGHTS_AT_ONCE[q.device.type] // (sequences * heads * k.shape[2]))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        # The logits need float32. In bfloat16, one of size 30 would be off by 0.1, and its weight by 10%.
        dtype = torch.promote_types(q.dtype, torch.float32)
        q, k, v, dq, dk, dv = (
            torch.zeros_like(like, dtype=dtype) if x is None else x.to(dtype)
            for x, like in zip((q, k, v, dq, dk, dv), (q, k, v) * 2, strict=True)
        )
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        q = q * scale
        queries_SHTD, keys_SHTD = torch.cat([dq * scale, q], -1), torch.cat([k, dk], -1)
        chunks = []
        for start in range(0, positions, step):
            rows = slice(start, start + step)
            seen = slice(start + step if is_causal else None)
            logits_SHQT = _grouped_product(q[:, :, rows], k[:, :, seen].mT)
            dlogits_SHQT = _grouped_product(queries_SHTD[:, :, rows], keys_SHTD[:, :, seen].mT)
            if is_causal:
                future_QT = logits_SHQT.new_full(logits_SHQT.shape[2:], -torch.inf).triu_(start + 1)
                logits_SHQT += future_QT
            elif mask is not None:
                mask_QT = _query_rows(mask, rows)
                is_boolean = mask.dtype == torch.bool
                logits_SHQT = logits_SHQT.masked_fill_(~mask_QT, -torch.inf) if is_boolean else logits_SHQT + mask_QT
                if dmask is not None:
                    dlogits_SHQT = dlogits_SHQT + _query_rows(dmask, rows)
            weights_SHQT = logits_SHQT.softmax(-1)
            dlogits_SHQT *= weights_SHQT
            dweights_SHQT = torch.addcmul(dlogits_SHQT, weights_SHQT, dlogits_SHQT.sum(-1, keepdim=True), value=-1)
            chunks.append(
                _grouped_product(dweights_SHQT, v[:, :, seen]) + _grouped_product(weights_SHQT, dv[:, :, seen])
            )
        doutput = torch.cat(chunks, 2).to(output.dtype)
    return make_dual(output, doutput)


def _query_rows(mask: Tensor, rows: slice) -> Tensor:
    return mask if mask.shape[-2] == 1 else mask[..., rows, :]


def _grouped_product(left_SHQA: Tensor, right_SHAB: Tensor) -> Tensor:
    """Multiply matrices head by head, where several heads on the left may share one on the right."""
    sequences, heads, queries, size = left_SHQA.shape
    product = left_SHQA.reshape(sequences, right_SHAB.shape[1], -1, size) @ right_SHAB
    return product.view(sequences, heads, queries, -1)


def _bilinear(function: Callable[..., Tensor], left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The rule for a product that has no forward-mode derivative, such as the grouped product of experts."""
    (left, dleft), (right, dright) = unpack_dual(left), unpack_dual(right)
    output = function(left, right, *args, **kwargs)
    with torch.no_grad():
        pairs = [(x, y) for x, y in ((dleft, right), (left, dright)) if x is not None and y is not None]
        terms = [function(x, y, *args, **kwargs) for x, y in pairs]
    return make_dual(output, sum(terms[1:], terms[0])) if terms else output


class _QuantizedLinear(torch.autograd.Function):
    """A bitsandbytes layer, differentiated as the linear map of its dequantized weight, which is never kept."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, run: Callable[[Tensor], Tensor], layer: nn.Module) -> Tensor:
        return run(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layer, ctx.output_dtype = inputs[2], output.dtype

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Tensor:
        return linear(dx.detach(), dequantize_module_weight(ctx.layer).to(dx)).to(ctx.output_dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ dequantize_module_weight(ctx.layer).to(gradient), None, None


def _quantized_linear(layer: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _QuantizedLinear.apply(x, run, layer)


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
    scaled_dot_product_attention: _attention,
    torch._grouped_mm: partial(_bilinear, torch._grouped_mm),
}


def _layer_rule(layer: nn.Module) -> Callable[..., Tensor] | None:
    if isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes"):
        return _quantized_linear
    if isinstance(layer, ParamWrapper):
        return _adapted_experts
    if type(layer).__name__ == "BloomGelu":
        return _bloom_gelu
    return None


class TangentRules(TorchFunctionMode):
    """Replaces functions and layers of one model by their rules."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._layers = {layer: partial(rule, layer) for layer in model.modules() if (rule := _layer_rule(layer))}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, rule in self._layers.items():
                stack.enter_context(wrapped_forward(layer, rule))
            with self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTION_RULES.get(function, function)(*args, **kwargs or {})
