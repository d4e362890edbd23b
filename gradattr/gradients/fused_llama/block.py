"""The forward and backward pass of one Llama block, written out as a single node of autograd's graph.

`stack.py` runs a `FusedBlock` in place of each of the model's blocks. A name that starts with `g` is the loss's
gradient with respect to an activation. Shape suffixes: T positions, S sequences, F hidden features, I the MLP's
inner features, H heads, D head size, R LoRA rank, M and N a linear layer's outputs and inputs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.fused_llama.attention import Attention, attend
from gradattr.gradients.parameters import Location
from gradattr.gradients.pieces import Dense, Factors

# Output gradients and weights, whose products sum to the gradient of an input.
Terms = list[tuple[Tensor, Tensor]]
# The tensors that a block's forward pass saves for its backward pass, keyed by layer.
Activations = dict[object, Tensor]


@dataclass(frozen=True)
class BlockCapture:
    """Passes the gradients of a block's selected parameters to the batch's `GradientCapture`."""

    batch: GradientCapture
    locations: Mapping[Location, str]

    def has_selected(self, module: nn.Module) -> bool:
        return any((layer, key) in self.locations for layer in module.modules() for key in ("weight", "bias"))

    def linear(self, layer: nn.Module, x_TSN: Tensor, g_TSM: Tensor) -> None:
        """Deliver the gradients of a linear layer's weight and bias, if they are selected."""
        name = self.locations.get((layer, "weight"))
        if name:
            self.batch.take(name, Factors(self._by_row(g_TSM), self._by_row(x_TSN)))
        self.summed(layer, "bias", g_TSM)

    def summed(self, layer: nn.Module, key: str, terms: Tensor) -> None:
        """Deliver the sum of `terms` over each row's tokens as the gradient of `layer`'s parameter `key`."""
        name = self.locations.get((layer, key))
        if name:
            sums = terms.sum(0, dtype=torch.float32)
            self.batch.take(name, Dense(sums.view(self.batch.rows, -1, terms.shape[-1]).sum(1)))

    def _by_row(self, x_TSN: Tensor) -> Tensor:
        return x_TSN.transpose(0, 1).reshape(self.batch.rows, -1, x_TSN.shape[-1])


def add_product(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Add x @ weight to a contiguous tensor, in place."""
    if total.dtype != x.dtype:
        return total.add_(x @ weight)
    total.view(-1, total.shape[-1]).addmm_(x.flatten(0, -2), weight)
    return total


def adapters(layer: Any) -> Iterator[tuple[nn.Linear, nn.Linear, float]]:
    """Yield the matrices A and B and the scaling of each of a layer's active LoRA adapters."""
    if not isinstance(layer, nn.Linear):
        for name in layer.active_adapters:
            if name in layer.lora_A:
                yield layer.lora_A[name], layer.lora_B[name], layer.scaling[name]


def linear(layer: Any, x_TSN: Tensor, saved: Activations, residual_TSM: Tensor | None = None) -> Tensor:
    """Return the output of a linear layer with its LoRA adapters, added in place to `residual_TSM` if it is given."""
    base = getattr(layer, "base_layer", layer)
    out_TSM = x_TSN @ base.weight.T if residual_TSM is None else add_product(residual_TSM, x_TSN, base.weight.T)
    if base.bias is not None:
        out_TSM += base.bias
    for down, up, scaling in adapters(layer):
        saved[down] = x_TSN.contiguous().to(down.weight.dtype) @ down.weight.T
        add_product(out_TSM, saved[down] * scaling, up.weight.T)
    return out_TSM


def linear_gradients(layer: Any, x_TSN: Tensor, g_TSM: Tensor, saved: Activations, capture: BlockCapture) -> Terms:
    """Deliver a linear layer's parameter gradients, and return the terms of its input's gradient."""
    base = getattr(layer, "base_layer", layer)
    capture.linear(base, x_TSN, g_TSM)
    terms = [(g_TSM, base.weight)]
    for down, up, scaling in adapters(layer):
        g_up_TSM = g_TSM.to(up.weight.dtype)
        capture.linear(up, saved[down] * scaling, g_up_TSM)
        g_low_TSR = (g_up_TSM @ up.weight).mul_(scaling)
        capture.linear(down, x_TSN, g_low_TSR)
        terms.append((g_low_TSR, down.weight))
    return terms


def input_gradient(terms: Terms) -> Tensor:
    """Multiply each output gradient by its weight, and add up the products."""
    total_TSN = torch.matmul(*terms[0])
    for g_TSM, weight_MN in terms[1:]:
        add_product(total_TSN, g_TSM, weight_MN)
    return total_TSN


def norm(layer: Any, x: Tensor, saved: Activations) -> Tensor:
    """Apply an RMSNorm, and save its normalized input and its scale factor."""
    factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    saved[layer, "factor"] = factor.square_().div_(x.shape[-1]).add_(layer.variance_epsilon).rsqrt_()
    saved[layer] = torch.mul(x, factor, out=x.new_empty(x.shape))
    return norm_output(layer, saved)


def norm_output(layer: Any, saved: Activations) -> Tensor:
    """Compute an RMSNorm's output from what `norm` saved."""
    return saved[layer] * layer.weight


def norm_backward(
    layer: Any, g: Tensor, saved: Activations, capture: BlockCapture, residual: Tensor | None = None
) -> Tensor:
    """Deliver an RMSNorm's weight gradient, and overwrite `g` with its input's gradient plus `residual`."""
    normalized, factor, weight = saved[layer], saved[layer, "factor"], layer.weight.float()
    g_float32 = g.float()
    terms = g_float32 * normalized
    capture.summed(layer, "weight", terms)
    g_float32.mul_(weight).addcmul_(normalized, (terms @ weight)[..., None], value=-1 / g.shape[-1])
    return (
        torch.mul(g_float32, factor, out=g) if residual is None else torch.addcmul(residual, g_float32, factor, out=g)
    )


def rotate(x_TSHD: Tensor, cos_T11D: Tensor, sin_T11D: Tensor, sign: int = 1) -> Tensor:
    """Apply the rotary position embedding (RoPE). With `sign=-1`, this is its backward pass."""
    (first, second), (sin_first, sin_second) = x_TSHD.chunk(2, -1), sin_T11D.chunk(2, -1)[::sign]
    out_TSHD = torch.mul(x_TSHD, cos_T11D, out=x_TSHD.new_empty(x_TSHD.shape))
    out_first, out_second = out_TSHD.chunk(2, -1)
    out_first.addcmul_(second, sin_first, value=-sign)
    out_second.addcmul_(first, sin_second, value=sign)
    return out_TSHD


@dataclass(frozen=True)
class BlockInputs:
    """What a block needs for one batch, besides the hidden states."""

    capture: BlockCapture
    window: int | None
    cos_T11D: Tensor
    sin_T11D: Tensor

    @classmethod
    def of(cls, capture: BlockCapture, window: int | None, cos_and_sin: tuple[Tensor, Tensor]) -> "BlockInputs":
        return cls(capture, window, *(x.transpose(0, 1)[:, :, None] for x in cos_and_sin))


class FusedBlock:
    """Computes what the decoder layer `module` computes, from its weights and without calling it."""

    def __init__(self, module: Any, *, fused_attention: bool) -> None:
        self.module, self._fused_attention = module, fused_attention

    @property
    def _qkv(self) -> list[tuple[Any, Any, bool]]:
        """List the q, k and v projections, each with its head norm (or None) and whether RoPE applies to it."""
        attention = self.module.self_attn
        return [
            (getattr(attention, f"{part}_proj"), getattr(attention, f"{part}_norm", None), part != "v")
            for part in "qkv"
        ]

    def __call__(self, inputs: BlockInputs, hidden_STF: Tensor, *, recompute: bool = False) -> Tensor:
        """Run the block under autograd. With `recompute`, the backward pass recomputes the activations."""
        anchor = inputs.capture.batch.anchor if inputs.capture.has_selected(self.module) else None
        return _BlockFunction.apply(hidden_STF, anchor, self, inputs, recompute)

    def forward(self, x_TSF: Tensor, inputs: BlockInputs) -> tuple[Tensor, Activations, Attention]:
        """Return the block's output, and the two objects that `backward` needs."""
        block, mlp, saved = self.module, self.module.mlp, Activations()

        normed_TSF, qkv = norm(block.input_layernorm, x_TSF, saved), []
        for layer, head_norm, rotary in self._qkv:
            heads_TSHD = linear(layer, normed_TSF, saved).unflatten(-1, (-1, block.self_attn.head_dim))
            if head_norm is not None:
                heads_TSHD = norm(head_norm, heads_TSHD, saved)
            qkv.append(rotate(heads_TSHD, inputs.cos_T11D, inputs.sin_T11D) if rotary else heads_TSHD)
        attention = attend(qkv, block.self_attn.scaling, inputs.window, fused=self._fused_attention)
        y_TSF = x_TSF.clone(memory_format=torch.contiguous_format)
        linear(block.self_attn.o_proj, attention.output(), saved, y_TSF)

        normed_TSF = norm(block.post_attention_layernorm, y_TSF, saved)
        for layer in (mlp.gate_proj, mlp.up_proj):
            saved[layer] = linear(layer, normed_TSF, saved)
        linear(mlp.down_proj, silu(saved[mlp.gate_proj]).mul_(saved[mlp.up_proj]), saved, y_TSF)
        return y_TSF, saved, attention

    def backward(
        self, g_TSF: Tensor, saved: Activations, attention: Attention, inputs: BlockInputs, *, needs_input_grad: bool
    ) -> Tensor | None:
        """Deliver the gradients of the block's parameters, and return its input's gradient if that is needed."""
        block, capture = self.module, inputs.capture
        g_TSF = self._mlp_backward(g_TSF, saved, capture)
        g_qkv = attention.backward(
            input_gradient(linear_gradients(block.self_attn.o_proj, attention.output(), g_TSF, saved, capture))
        )
        normed_TSF, terms = norm_output(block.input_layernorm, saved), []
        for (layer, head_norm, rotary), g_TSHD in zip(self._qkv, g_qkv, strict=True):
            if rotary:
                g_TSHD = rotate(g_TSHD, inputs.cos_T11D, inputs.sin_T11D, -1)
            if head_norm is not None:
                g_TSHD = norm_backward(head_norm, g_TSHD, saved, capture)
            terms += linear_gradients(layer, normed_TSF, g_TSHD.contiguous().flatten(2), saved, capture)
        if not (needs_input_grad or capture.has_selected(block.input_layernorm)):
            return None
        return norm_backward(block.input_layernorm, input_gradient(terms), saved, capture, g_TSF)

    def _mlp_backward(self, g_TSF: Tensor, saved: Activations, capture: BlockCapture) -> Tensor:
        mlp, layer_norm = self.module.mlp, self.module.post_attention_layernorm
        gate_TSI, up_TSI = saved[mlp.gate_proj], saved[mlp.up_proj]
        gated_TSI = silu(gate_TSI)
        # The input of down_proj is needed only for the gradients of its parameters.
        inner_TSI = gated_TSI * up_TSI if capture.has_selected(mlp.down_proj) else gated_TSI
        g_TSI = input_gradient(linear_gradients(mlp.down_proj, inner_TSI, g_TSF, saved, capture))
        g_up_TSI = gated_TSI.mul_(g_TSI)
        g_gate_TSI = torch.ops.aten.silu_backward(g_TSI.mul_(up_TSI), gate_TSI, grad_input=g_TSI)
        normed_TSF = norm_output(layer_norm, saved)
        terms = linear_gradients(mlp.gate_proj, normed_TSF, g_gate_TSI, saved, capture)
        terms += linear_gradients(mlp.up_proj, normed_TSF, g_up_TSI, saved, capture)
        return norm_backward(layer_norm, input_gradient(terms), saved, capture, g_TSF)


class _BlockFunction(torch.autograd.Function):
    """Connects a `FusedBlock` to autograd. `anchor` is a dummy leaf that makes the backward pass reach the block."""

    @staticmethod
    def forward(
        ctx: Any, x_STF: Tensor, anchor: Tensor | None, block: FusedBlock, inputs: BlockInputs, recompute: bool
    ) -> Tensor:
        y_TSF, saved, attention = block.forward(x_STF.transpose(0, 1), inputs)
        ctx.block, ctx.inputs = block, inputs
        if recompute:
            ctx.state = None
            ctx.save_for_backward(x_STF)
        else:
            ctx.state = saved, attention
        return y_TSF.transpose(0, 1).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, g_STF: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        state, ctx.state = ctx.state, None  # so that the activations are freed when this returns
        if state is None:
            state = ctx.block.forward(ctx.saved_tensors[0].transpose(0, 1), ctx.inputs)[1:]
        g_TSF = g_STF.transpose(0, 1).contiguous()
        g_TSF = ctx.block.backward(g_TSF, *state, ctx.inputs, needs_input_grad=ctx.needs_input_grad[0])
        return None if g_TSF is None else g_TSF.transpose(0, 1), None, None, None, None
