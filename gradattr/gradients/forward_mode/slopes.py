"""`token_slopes`, which differentiates every labeled token's cross-entropy along K tangents in one forward pass.

The model's blocks run once for all tangents. Its head runs on a few positions at a time, so that the logits never exist
all at once.

Shape suffixes: K tangents, S sequences, T positions, N the batch's labeled positions, L those of one part, F hidden
features, V vocabulary.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradattr.data import IGNORED, Batch
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward import ForwardPass, LogitMask
from gradattr.gradients.forward_mode.chunked_attention import without_external_kernels
from gradattr.gradients.forward_mode.dual_weights import DualWeights, Tensors
from gradattr.gradients.logits import LOGITS_AT_ONCE
from gradattr.models.memory import empty_float32, upload
from gradattr.models.state import wrapped_forward

_HIDDEN = "hidden states"  # the key of the head's input, beside the names of the head's parameters


class TokenSlopes(NamedTuple):
    """The result of `token_slopes`, in float32. Tokens are in the order of the flattened batch."""

    losses_N: Tensor  # each labeled token's cross-entropy
    slopes_KN: Tensor  # its derivative along each tangent
    products: Tensors | None  # [K, *shape] for each parameter, if a backward pass was asked for


def token_slopes(
    forward: ForwardPass,
    batch: Batch,
    tangents: Mapping[str, Tensor],
    *,
    curvature_N: Tensor | None = None,
    loss_cotangents: Callable[[Tensor, Tensor], Tensor] | None = None,
    label_smoothing: float = 0.0,
) -> TokenSlopes:
    """Differentiate each labeled token's cross-entropy along K tangents. The batch's weights are not applied.

    torch's forward mode has global state, so only one thread at a time may call this.

    Args:
        tangents: A float32 [K, *shape] tensor for each parameter that changes, by its canonical name.
        curvature_N: If given, `products` holds the Gauss-Newton matrix of the tokens' losses, weighted by this, times
            each tangent. With the logits' Jacobian J, tangent dz and softmax p, a token adds J' (p * (dz - p.dz)).
        loss_cotangents: A function from `losses_N` and `slopes_KN` to [K, N] weights. If given, `products` holds the
            sum of the tokens' gradients with these weights. With `curvature_N` too, it holds the sum of both.
    """
    needs_backward = curvature_N is not None or loss_cotangents is not None
    with forward_mode(forward, batch, backward=needs_backward):
        run = ForwardModePass(forward, batch, tangents)
        results = [run.head_slopes(part, curvature_N, label_smoothing) for part in run.parts]
        losses_N, slopes_KN = (torch.cat(tensors, -1) for tensors in zip(*results, strict=True))
        if loss_cotangents is not None:
            cotangents_KN = loss_cotangents(losses_N, slopes_KN).detach()
            for part in run.parts:
                run.head_gradients(part, cotangents_KN[:, part], label_smoothing)
        return TokenSlopes(losses_N, slopes_KN, run.products() if needs_backward else None)


@contextmanager
def forward_mode(forward: ForwardPass, batch: Batch, *, backward: bool = False) -> Iterator[None]:
    """Select the attention kernels and the gradient mode for a forward-mode pass, with or without a backward pass."""
    if not backward:
        forward = replace(forward, fragile=())  # only the fused kernel's backward pass is inaccurate
    with (
        torch.set_grad_enabled(backward),
        cudnn_attention_disabled(forward.device),
        without_external_kernels(forward.model),
        forward.attention_kernels(batch.ids_ST.shape[1]),
    ):
        yield


class _BackboneFinished(Exception):
    """Ends a call of the model before its head runs."""


class ForwardModePass:
    """One batch on its way through the model. Creating it runs the blocks, and the methods then run the head.

    Use it inside `forward_mode`.
    """

    def __init__(self, forward: ForwardPass, batch: Batch, tangents: Mapping[str, Tensor]) -> None:
        self._forward, self._weights = forward, DualWeights(forward, tangents)
        self._ids_ST = upload(batch.ids_ST, forward.device)
        self._labeled_ST = LogitMask.of(batch.next_ST != IGNORED, forward.device)
        self._labels_N = upload(batch.next_ST[batch.next_ST != IGNORED], forward.device)
        step = max(1, LOGITS_AT_ONCE[forward.device.type] // (forward.vocabulary * self._weights.count))
        self.parts = [slice(start, start + step) for start in range(0, len(self._labels_N), step)]

        # A checkpointed block could not recompute its tangents, so its backward pass gets a forward pass of its own.
        weights, needs_backward = self._weights, torch.is_grad_enabled()
        with torch.set_grad_enabled(needs_backward and not weights.checkpointed):
            self._hidden_NF, self._tangent_KNF = weights.push(self._backbone, weights.values)
        if needs_backward and weights.checkpointed:
            self._hidden_NF = weights.call(self._backbone, weights.values)
        if needs_backward:
            self._gradient_KNF = torch.zeros_like(self._tangent_KNF, dtype=torch.float32)
        self._products: Tensors = {}

    def logits(self, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of one part of the tokens, their [K, L, V] tangents in float32, and their labels."""
        return self._push_head(self._head_inputs(part), part)

    def head_slopes(self, part: slice, curvature_N: Tensor | None, smoothing: float) -> tuple[Tensor, Tensor]:
        """Return the losses and slopes of one part of the tokens, and start their Gauss-Newton product."""
        with torch.set_grad_enabled(curvature_N is not None):
            inputs = self._head_inputs(part)
            logits_LV, tangent_KLV, labels_L = self._push_head(inputs, part)
        probs_LV, losses_L = _softmax_and_losses(logits_LV.detach(), labels_L, smoothing)
        # Subtracting first keeps the slope accurate for a token that the model is almost sure of.
        tangent_KLV.sub_(tangent_KLV.gather(2, labels_L.expand(len(tangent_KLV), -1)[..., None]))
        smoothing_KL = smoothing * tangent_KLV.mean(2) if smoothing else 0
        slopes_KL = tangent_KLV.mul_(probs_LV).sum(2)
        if curvature_N is not None:
            gradient_KLV = tangent_KLV.addcmul_(probs_LV, slopes_KL[..., None], value=-1)
            self._head_backward(inputs, logits_LV, gradient_KLV.mul_(curvature_N[part, None].to(probs_LV)), part)
        return losses_L, slopes_KL - smoothing_KL

    def head_gradients(self, part: slice, weights_KL: Tensor, smoothing: float) -> None:
        """Start K backward passes from the weighted losses of one part of the tokens."""
        inputs = self._head_inputs(part)
        logits_LV = self._weights.call(self._head, inputs)
        labels_L = self._labels_N[part].to(logits_LV.device)
        gradient_LV, losses_L = _softmax_and_losses(logits_LV.detach(), labels_L, 0.0)
        gradient_LV.scatter_(1, labels_L[:, None], (torch.expm1(-losses_L) + smoothing)[:, None])
        gradient_LV.sub_(smoothing / gradient_LV.shape[1])
        self._head_backward(inputs, logits_LV, gradient_LV * weights_KL[..., None].to(gradient_LV), part)

    def products(self) -> Tensors:
        """Finish the backward passes that the head started, by running them through the blocks."""
        weights = self._weights
        self._accumulate(weights.pull(self._hidden_NF, weights.values, self._gradient_KNF))
        for name, value in weights.values.items():
            if name not in self._products:  # the batch does not reach it
                self._products[name] = value.new_zeros(weights.count, *value.shape, dtype=torch.float32)
        return {name: self._products[name] for name in weights.values}

    def _backbone(self, _: Tensors) -> Tensor:
        """Return the head's input at the labeled positions, or the logits if the model has no separate head."""
        if self._forward.backbone is None:
            return self._forward.logits(self._ids_ST, self._labeled_ST)

        def stop_after(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            self._output = run(*args, **kwargs)
            raise _BackboneFinished

        with wrapped_forward(self._forward.backbone, stop_after), suppress(_BackboneFinished):
            self._forward.logits(self._ids_ST, self._labeled_ST)
        return self._output.last_hidden_state[self._labeled_ST]

    def _head_inputs(self, part: slice) -> Tensors:
        hidden_LF = self._hidden_NF[part].detach().requires_grad_(torch.is_grad_enabled())
        return {_HIDDEN: hidden_LF} | self._weights.in_head

    def _push_head(self, inputs: Tensors, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        logits_LV, tangent_KLV = self._weights.push(self._head, inputs, {_HIDDEN: self._tangent_KNF[:, part]})
        return logits_LV, self._weights.unscaled(tangent_KLV), self._labels_N[part].to(logits_LV.device)

    def _head(self, inputs: Tensors) -> Tensor:
        """Return the logits of some hidden states, by calling the model with its blocks skipped."""
        if self._forward.backbone is None:
            return inputs[_HIDDEN].clone()
        self._output.last_hidden_state = inputs[_HIDDEN][None]
        ids_1L = self._ids_ST[:1, :1].repeat(1, len(inputs[_HIDDEN]))
        with wrapped_forward(self._forward.backbone, lambda *_, **__: self._output):
            return self._forward.logits(ids_1L, LogitMask.of(np.ones(ids_1L.shape, bool), ids_1L.device))

    def _head_backward(self, inputs: Tensors, logits_LV: Tensor, gradient_KLV: Tensor, part: slice) -> None:
        gradients = self._weights.pull(logits_LV, inputs, gradient_KLV)
        self._gradient_KNF[:, part] += gradients.pop(_HIDDEN)
        self._accumulate(gradients)

    def _accumulate(self, gradients: Tensors) -> None:
        for name, gradient in gradients.items():
            self._products[name] = self._products[name] + gradient if name in self._products else gradient


def _softmax_and_losses(logits_LV: Tensor, labels_L: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Return the probabilities and each position's cross-entropy, in float32."""
    probs_LV = empty_float32(*logits_LV.shape, device=logits_LV.device)
    torch.softmax(logits_LV, -1, dtype=torch.float32, out=probs_LV)
    expected_L = logits_LV.gather(1, labels_L[:, None])[:, 0].float()
    if smoothing:
        expected_L = torch.lerp(expected_L, logits_LV.mean(1, dtype=torch.float32), smoothing)
    # The label's probability may have underflowed, so its loss is computed relative to the likeliest token.
    return probs_LV, logits_LV.amax(1).float() - expected_L - probs_LV.amax(1).log()
