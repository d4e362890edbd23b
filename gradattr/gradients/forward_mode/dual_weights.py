"""`DualWeights`, which runs a model with tangents attached to its weights. `slopes.py` is built on it.

Shape suffix: K tangents.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradattr.errors import GradattrError
from gradattr.gradients.forward import ForwardPass
from gradattr.gradients.forward_mode.tangent_rules import TangentRules
from gradattr.gradients.parameters import SelectedParameters, substitute_parameters
from gradattr.models.names import named_weights
from gradattr.models.state import is_checkpointed

Tensors = dict[str, Tensor]
# A function that calls the model. It receives the weights, which are already in the model, and any other inputs.
ModelFunction = Callable[[Tensors], Tensor]
# torch has no class of errors for a missing forward-mode derivative, only messages.
_NO_DERIVATIVE = ("forward AD", "forward mode AD", "functorch transforms", "vmap", "(vjp, jvp, grad, etc)")


class NoForwardMode(GradattrError):
    """The model uses an operation that cannot be differentiated in forward mode."""


class _Layers:
    """What is known about the layers of one model. It is kept, since finding it takes longer than a small batch."""

    def __init__(self, forward: ForwardPass, names: Sequence[str]) -> None:
        weights = named_weights(forward.model)
        self.selection = SelectedParameters.of(forward.model, {name: weights[name] for name in names})
        in_backbone = set((forward.backbone or forward.model).modules())
        self.head_names = {name for (layer, _), name in self.selection.locations.items() if layer not in in_backbone}
        self.checkpointed = any(map(is_checkpointed, in_backbone))
        self.rules = TangentRules(forward.model)


_LAYERS: dict[int, _Layers] = {}  # by the id of a ForwardPass, since an equal one may come after the model has changed


def _layers_of(forward: ForwardPass, names: Sequence[str]) -> _Layers:
    key = id(forward)
    if key not in _LAYERS or list(_LAYERS[key].selection.parameters) != names:
        _LAYERS[key] = _Layers(forward, names)
        weakref.finalize(forward, _LAYERS.pop, key, None)
    return _LAYERS[key]


class DualWeights:
    """The current values of some of a model's parameters, each with K tangents."""

    def __init__(self, forward: ForwardPass, tangents: Mapping[str, Tensor]) -> None:
        if forward.sharded:
            raise GradattrError("Scoring tokens needs the whole model on each rank. Use --parallel ddp.")
        self._layers = _layers_of(forward, list(tangents))
        self.checkpointed = self._layers.checkpointed
        self.count = len(next(iter(tangents.values())))
        self.values = {
            name: self._layers.selection.parameters[name].detach().requires_grad_(torch.is_grad_enabled())
            for name in tangents
        }
        self.in_head = {name: self.values[name] for name in self._layers.head_names}  # used after the blocks
        self._norms_K = None
        if forward.dtype == torch.float16:  # its range is narrow, so the pass uses tangents of norm 1
            norms = [tangent.reshape(self.count, -1).norm(dim=1).to(forward.device) for tangent in tangents.values()]
            self._norms_K = torch.stack(norms).norm(dim=0).clamp(min=1e-30)
            tangents = {name: _scale(tangent, 1 / self._norms_K) for name, tangent in tangents.items()}
        self._tangents = {name: tangents[name].to(value) for name, value in self.values.items()}

    def call(self, function: ModelFunction, inputs: Tensors) -> Tensor:
        """Call the function, with the weights among `inputs` in the model."""
        with self._in_model(inputs):
            return function(inputs)

    def push(
        self, function: ModelFunction, inputs: Tensors, other_tangents: Tensors | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the function's output, which autograd can differentiate, and its K tangents, which it cannot.

        `other_tangents` are those of the inputs that are not weights. Pass a final result through `unscaled`.
        """
        known = self._tangents | (other_tangents or {})

        def with_rules(duals: Tensors) -> Tensor:
            with self._in_model(duals), self._layers.rules.applied():
                return function(duals)

        try:
            return _push_forward(with_rules, inputs, {name: known[name] for name in inputs})
        except RuntimeError as error:
            if not any(phrase in str(error) for phrase in _NO_DERIVATIVE):
                raise
            raise NoForwardMode(
                f"This model's tokens cannot be scored, because it uses a kernel with no forward-mode derivative "
                f"({error!s:.120}). Load the model without custom kernels, and with --attention sdpa or eager."
            ) from error

    def unscaled(self, tangent_K: Tensor) -> Tensor:
        """Convert a tangent to float32, and undo the scaling for float16."""
        return tangent_K.float() if self._norms_K is None else _scale(tangent_K.float(), self._norms_K)

    def pull(self, output: Tensor, inputs: Tensors, gradients_K: Tensor) -> Tensors:
        """Run a backward pass for each of the output's K gradients, and stack each input's results in float32."""
        if not output.requires_grad:
            return {}
        largest_K = None
        if self._norms_K is not None:  # loss scaling for float16
            largest_K = gradients_K.flatten(1).abs().amax(1).clamp(min=1e-30)
            gradients_K = _scale(gradients_K, 1 / largest_K)
        leaves, last = list(inputs.values()), self.count - 1
        with self._in_model(inputs):  # checkpointed blocks read their weights again
            passes = [
                torch.autograd.grad(output, leaves, gradient.to(output), retain_graph=k < last, allow_unused=True)
                for k, gradient in enumerate(gradients_K)
            ]
        by_name = zip(inputs, zip(*passes, strict=True), strict=True)
        stacked = {name: _stack(results).float() for name, results in by_name if results[0] is not None}
        return stacked if largest_K is None else {name: _scale(x_K, largest_K) for name, x_K in stacked.items()}

    def _in_model(self, inputs: Tensors) -> AbstractContextManager[None]:
        locations = self._layers.selection.locations
        return substitute_parameters({location: inputs[name] for location, name in locations.items() if name in inputs})


def _push_forward(function: ModelFunction, inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
    if len(next(iter(tangents.values()))) > 1:
        # Under vmap, whatever does not depend on the tangent is computed only once.
        out_dims: Any = (None, 0)
        push = torch.func.vmap(lambda tangent: torch.func.jvp(function, (inputs,), (tangent,)), out_dims=out_dims)
        with warnings.catch_warnings():
            # vmap loops over the tangents for the experts' grouped product, and a user can do nothing about that.
            warnings.filterwarnings("ignore", "There is a performance drop")
            output, tangents_K = push(tangents)[:2]
        return output, tangents_K.detach().contiguous()
    with forward_ad.dual_level():  # the same for one tangent, without the overhead of torch.func
        duals = {name: forward_ad.make_dual(value, tangents[name][0]) for name, value in inputs.items()}
        dual = forward_ad.unpack_dual(function(duals))
    return dual.primal, (torch.zeros_like(dual.primal) if dual.tangent is None else dual.tangent).detach()[None]


def _scale(x_K: Tensor, scales_K: Tensor) -> Tensor:
    return x_K * scales_K.to(x_K.device).view(-1, *[1] * (x_K.ndim - 1))


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))
