"""One forward-mode pass, which gives the slope of every labeled token's loss along some directions in weight space.

A direction is called a tangent. Token scores, `explain` and unrolling all call `token_slopes`. The model's blocks run
once for all tangents, and its head runs on a few positions at a time, so that the logits never exist all at once.

Shape suffixes: K tangents, S sequences, T positions, N the batch's labeled positions, L those of one part, F hidden
features, V vocabulary.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradattr.data import IGNORED, Batch
from gradattr.errors import GradattrError
from gradattr.gradients.forward import ForwardPass, LogitMask
from gradattr.gradients.forward_mode_rules import TangentRules
from gradattr.gradients.logits import LOGITS_AT_ONCE
from gradattr.gradients.parameters import SelectedParameters, substitute_parameters
from gradattr.models.memory import empty_float32, upload
from gradattr.models.names import named_weights
from gradattr.models.state import is_checkpointed, wrapped_forward

Tensors = dict[str, Tensor]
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
    if forward.sharded:
        raise GradattrError("Scoring tokens needs the whole model on each rank. Use --parallel ddp.")
    needs_backward = curvature_N is not None or loss_cotangents is not None
    with torch.set_grad_enabled(needs_backward), forward.attention_kernels(batch.ids_ST.shape[1]):
        run = _Pass(forward, batch, tangents, label_smoothing)
        results = [run.head_slopes(part, curvature_N) for part in run.parts]
        losses_N, slopes_KN = (torch.cat(tensors, -1) for tensors in zip(*results, strict=True))
        if loss_cotangents is not None:
            cotangents_KN = loss_cotangents(losses_N, slopes_KN).detach()
            for part in run.parts:
                run.head_gradients(part, cotangents_KN[:, part])
        return TokenSlopes(losses_N, slopes_KN, run.products() if needs_backward else None)


def _push_forward(function: Callable[[Tensors], Tensor], inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
    """Return the function's output, which autograd can differentiate, and its K tangents, which it cannot."""
    tangents = {name: tangents[name] for name in inputs}
    if len(next(iter(tangents.values()))) > 1:
        push = torch.func.vmap(lambda tangent: torch.func.jvp(function, (inputs,), (tangent,)), out_dims=(None, 0))
        output, tangents_K = push(tangents)
        return output, tangents_K.detach()
    with forward_ad.dual_level():  # the same for one tangent, without the overhead of torch.func
        duals = {name: forward_ad.make_dual(value, tangents[name][0]) for name, value in inputs.items()}
        output, tangent = forward_ad.unpack_dual(function(duals))
    return output, (torch.zeros_like(output) if tangent is None else tangent).detach()[None]


class _Layers:
    """What a pass needs to know about a model's layers. Finding it takes longer than a small batch."""

    def __init__(self, forward: ForwardPass, names: Sequence[str]) -> None:
        weights = named_weights(forward.model)
        self.selection = SelectedParameters.of(forward.model, {name: weights[name] for name in names})
        in_backbone = set((forward.backbone or forward.model).modules())
        self.head_names = {name for (layer, _), name in self.selection.locations.items() if layer not in in_backbone}
        self.checkpointed = any(map(is_checkpointed, in_backbone))
        self.rules = TangentRules(forward.model)


_LAYERS: WeakKeyDictionary[ForwardPass, _Layers] = WeakKeyDictionary()


class _BackboneFinished(Exception):
    """Ends a call of the model before its head runs."""


class _Pass:
    """One batch on its way through the model. Creating it runs the blocks, and the methods then run the head."""

    def __init__(self, forward: ForwardPass, batch: Batch, tangents: Mapping[str, Tensor], smoothing: float) -> None:
        if forward not in _LAYERS or _LAYERS[forward].selection.parameters.keys() != tangents.keys():
            _LAYERS[forward] = _Layers(forward, list(tangents))
        self._forward, self._layers, self._smoothing = forward, _LAYERS[forward], smoothing
        self._ids_ST = upload(batch.ids_ST, forward.device)
        self._labeled_ST = LogitMask.of(batch.next_ST != IGNORED, forward.device)
        self._labels_N = upload(batch.next_ST[batch.next_ST != IGNORED], forward.device)
        self._count = len(next(iter(tangents.values())))
        step = max(1, LOGITS_AT_ONCE[forward.device.type] // (forward.vocabulary * self._count))
        self.parts = [slice(start, start + step) for start in range(0, len(self._labels_N), step)]

        self._weights = {
            name: parameter.detach().requires_grad_(torch.is_grad_enabled())
            for name, parameter in self._layers.selection.parameters.items()
        }
        self._scales_K = None
        if forward.dtype == torch.float16:  # its range is narrow, so the pass uses tangents of norm 1
            norms = [tangent.flatten(1).norm(dim=1).to(forward.device) for tangent in tangents.values()]
            self._scales_K = torch.stack(norms).norm(dim=0).clamp(min=1e-30)
            tangents = {name: _scale(tangent, 1 / self._scales_K) for name, tangent in tangents.items()}
        self._tangents = {name: tangents[name].to(weight) for name, weight in self._weights.items()}

        # A checkpointed block could not recompute its tangents, so its backward pass gets a forward pass of its own.
        separate_backward = torch.is_grad_enabled() and self._layers.checkpointed
        with torch.set_grad_enabled(torch.is_grad_enabled() and not separate_backward):
            self._hidden_NF, self._tangent_KNF = self._push(self._backbone, self._weights, self._tangents)
        if separate_backward:
            self._hidden_NF = self._backbone(self._weights)
        self._products: Tensors = {}
        if torch.is_grad_enabled():
            self._gradient_KNF = torch.zeros_like(self._tangent_KNF, dtype=torch.float32)

    def head_slopes(self, part: slice, curvature_N: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the losses and slopes of one part of the tokens, and start their Gauss-Newton product."""
        inputs = self._head_inputs(part)
        with torch.set_grad_enabled(curvature_N is not None):
            logits_LV, tangent_KLV = self._push(
                self._head, inputs, self._tangents | {_HIDDEN: self._tangent_KNF[:, part]}
            )
        labels_L = self._labels_N[part].to(logits_LV.device)
        probs_LV, losses_L = _softmax_and_losses(logits_LV.detach(), labels_L, self._smoothing)
        tangent_KLV = tangent_KLV.float()
        at_labels_KL = tangent_KLV.gather(2, labels_L.expand(self._count, -1)[..., None])
        # Subtracting first keeps the slope accurate for a token that the model is almost sure of.
        tangent_KLV.sub_(at_labels_KL)
        smoothing_KL = self._smoothing * tangent_KLV.mean(2) if self._smoothing else 0
        slopes_KL = tangent_KLV.mul_(probs_LV).sum(2)
        if curvature_N is not None:
            weights_KL = self._unscaled(curvature_N[part].to(slopes_KL).expand_as(slopes_KL))
            gradient_KLV = tangent_KLV.addcmul_(probs_LV, slopes_KL[..., None], value=-1)
            self._head_backward(inputs, logits_LV, gradient_KLV, weights_KL, part)
        return losses_L, self._unscaled(slopes_KL - smoothing_KL)

    def head_gradients(self, part: slice, weights_KL: Tensor) -> None:
        """Start K backward passes from the weighted losses of one part of the tokens."""
        inputs = self._head_inputs(part)
        logits_LV = self._head(inputs)
        labels_L = self._labels_N[part].to(logits_LV.device)
        gradient_LV, losses_L = _softmax_and_losses(logits_LV.detach(), labels_L, 0.0)
        gradient_LV.scatter_(1, labels_L[:, None], (torch.expm1(-losses_L) + self._smoothing)[:, None])
        gradient_LV.sub_(self._smoothing / gradient_LV.shape[1])
        self._head_backward(inputs, logits_LV, gradient_LV.repeat(self._count, 1, 1), weights_KL.to(gradient_LV), part)

    def products(self) -> Tensors:
        """Finish the backward passes that the head started, by running them through the blocks."""
        gradients = self._backward(self._hidden_NF, self._weights, self._gradient_KNF)
        self._accumulate(gradients)
        return {
            name: self._products[name] if name in self._products else torch.zeros_like(tangent, dtype=torch.float32)
            for name, tangent in self._tangents.items()
        }

    def _push(self, function: Callable[[Tensors], Tensor], inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
        def with_rules(duals: Tensors) -> Tensor:
            with self._layers.rules.applied():
                return function(duals)

        return _push_forward(with_rules, inputs, tangents)

    def _logits(self, weights: Tensors, ids_ST: Tensor, keep_ST: Tensor) -> Tensor:
        locations = self._layers.selection.locations
        with substitute_parameters({at: weights[name] for at, name in locations.items() if name in weights}):
            return self._forward.logits(ids_ST, keep_ST)

    def _backbone(self, weights: Tensors) -> Tensor:
        """Return the head's input at the labeled positions, or the logits if the model has no separate head."""
        if self._forward.backbone is None:
            return self._logits(weights, self._ids_ST, self._labeled_ST)

        def stop_after(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            self._output = run(*args, **kwargs)
            raise _BackboneFinished

        with wrapped_forward(self._forward.backbone, stop_after), suppress(_BackboneFinished):
            self._logits(weights, self._ids_ST, self._labeled_ST)
        return self._output.last_hidden_state[self._labeled_ST]

    def _head_inputs(self, part: slice) -> Tensors:
        hidden_LF = self._hidden_NF[part].detach().requires_grad_(torch.is_grad_enabled())
        return {_HIDDEN: hidden_LF} | {name: self._weights[name] for name in self._layers.head_names}

    def _head(self, inputs: Tensors) -> Tensor:
        """Return the logits of some hidden states, by calling the model with its blocks skipped."""
        if self._forward.backbone is None:
            return inputs[_HIDDEN].clone()
        self._output.last_hidden_state = inputs[_HIDDEN][None]
        ids_1L = self._ids_ST[:1, :1].repeat(1, len(inputs[_HIDDEN]))
        with wrapped_forward(self._forward.backbone, lambda *_, **__: self._output):
            return self._logits(inputs, ids_1L, LogitMask.of(np.ones(ids_1L.shape, bool), ids_1L.device))

    def _head_backward(
        self, inputs: Tensors, logits_LV: Tensor, gradient_KLV: Tensor, weights_KL: Tensor, part: slice
    ) -> None:
        gradients = self._backward(logits_LV, inputs, gradient_KLV.mul_(weights_KL[..., None]))
        self._gradient_KNF[:, part] += gradients.pop(_HIDDEN)
        self._accumulate(gradients)

    def _backward(self, output: Tensor, inputs: Tensors, gradients_K: Tensor) -> Tensors:
        """Run one backward pass for each of the output's K gradients, and stack each input's results in float32."""
        if not output.requires_grad:
            return {}
        scales_K = None
        if self._scales_K is not None:  # loss scaling for float16
            scales_K = gradients_K.flatten(1).abs().amax(1).clamp(min=1e-30)
            gradients_K = _scale(gradients_K, 1 / scales_K)
        # Checkpointed blocks read their weights again while they recompute.
        locations = self._layers.selection.locations
        with substitute_parameters({at: inputs[name] for at, name in locations.items() if name in inputs}):
            passes = [
                torch.autograd.grad(
                    output,
                    list(inputs.values()),
                    gradient.to(output),
                    retain_graph=k + 1 < self._count,
                    allow_unused=True,
                )
                for k, gradient in enumerate(gradients_K)
            ]
        by_name = zip(inputs, zip(*passes, strict=True), strict=True)
        stacked = {name: _stack(results).float() for name, results in by_name if results[0] is not None}
        return stacked if scales_K is None else {name: _scale(x, scales_K) for name, x in stacked.items()}

    def _accumulate(self, gradients: Tensors) -> None:
        for name, gradient in gradients.items():
            self._products[name] = self._products[name] + gradient if name in self._products else gradient

    def _unscaled(self, values_KL: Tensor) -> Tensor:
        return values_KL if self._scales_K is None else _scale(values_KL, self._scales_K)


def _softmax_and_losses(logits_LV: Tensor, labels_L: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Return the probabilities and each position's cross-entropy, in float32."""
    probs_LV = empty_float32(*logits_LV.shape, device=logits_LV.device)
    torch.softmax(logits_LV, -1, dtype=torch.float32, out=probs_LV)
    expected_L = logits_LV.gather(1, labels_L[:, None])[:, 0].float()
    if smoothing:
        expected_L = torch.lerp(expected_L, logits_LV.mean(1, dtype=torch.float32), smoothing)
    # The label's probability may have underflowed, so its loss is computed relative to the likeliest token.
    return probs_LV, logits_LV.amax(1).float() - expected_L - probs_LV.amax(1).log()


def _scale(x_K: Tensor, scales_K: Tensor) -> Tensor:
    return x_K * scales_K.to(x_K.device).view(-1, *[1] * (x_K.ndim - 1))


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))
