"""Checks layer rules against autograd on the probe batch, before `layer_map.py` relies on them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from gradattr.gradients.capture import GradientCapture, HookedLayer
from gradattr.gradients.forward import PROBE_SEQUENCES, TOLERANCE, ForwardPass, probe_batch, probe_logits
from gradattr.gradients.objectives import CrossEntropy
from gradattr.gradients.parameters import Location, substitute_parameters
from gradattr.gradients.pieces import GradientPiece, slice_rows
from gradattr.models.distributed.sharded import reshard
from gradattr.models.state import preserve_model_state, wrapped_forward

_NOISE = 1e-6  # some gradients, such as that of a key bias, are only rounding error


def find_disagreeing_layers(forward: ForwardPass, hooked_layers: list[HookedLayer]) -> list[HookedLayer]:
    """Return the layers whose rule gives a different gradient from autograd.

    Only the first row has a loss, so its gradient must equal autograd's, and the other rows' must be zero. Each
    layer computes with a detached substitute for its parameters. That gives autograd's gradient for this one use of
    a tied weight, and keeps sharding engines from averaging it.
    """
    if not hooked_layers:
        return []
    untied = [
        dataclasses.replace(hooked, names={key: f"{hooked.path}.{key}" for key in hooked.names})
        for hooked in hooked_layers
    ]
    pieces: dict[str, list[tuple[int, GradientPiece]]] = defaultdict(list)
    batch = probe_batch(forward.model)
    capture = GradientCapture(
        untied, {}, lambda name, *piece: pieces[name].append(piece), PROBE_SEQUENCES, batch.ids_ST.shape
    )
    substitutes: dict[str, Tensor] = {}

    def with_substitutes(hooked: HookedLayer, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for key, name in hooked.names.items():
            if name not in substitutes:
                # An engine frees a sharded weight's memory between the forward and the backward pass.
                weight = getattr(hooked.layer, key).detach()
                substitutes[name] = (weight.clone() if forward.sharded else weight).requires_grad_()
                capture.leaves.append(substitutes[name])
        with substitute_parameters({(hooked.layer, key): substitutes[name] for key, name in hooked.names.items()}):
            return run(*args, **kwargs)

    with preserve_model_state(forward.model):
        for hooked in untied:
            vars(hooked.layer)["forward"] = partial(with_substitutes, hooked, hooked.layer.forward)
        CrossEntropy().backward(forward, batch, np.eye(PROBE_SEQUENCES)[0], capture)
    return [
        hooked
        for hooked, renamed in zip(hooked_layers, untied, strict=True)
        if not all(
            matches_autograd(substitutes.pop(name), pieces.pop(name, []), forward.dtype)
            for name in renamed.names.values()
        )
    ]


def matches_autograd(parameter: Tensor, pieces: list[tuple[int, GradientPiece]], computed_in: torch.dtype) -> bool:
    """Return whether `pieces` add up to `parameter.grad` in the first row, and are zero in the others.

    Each piece comes with the first row that it covers. `parameter.grad` is cleared.
    """
    gradient, parameter.grad = parameter.grad, None
    difference = torch.zeros_like(parameter).float() if gradient is None else gradient.to_dense().float().neg_()
    size = difference.norm()
    if not size.isfinite():
        return True  # nothing can be compared, and rows that overflow like this are flagged later
    for first_row, piece in pieces:
        for offset in range(len(piece[0])):
            row_piece = slice_rows(piece, offset, offset + 1)
            if first_row + offset > 0:
                if all(tensor.any() for tensor in row_piece):
                    return False
                continue
            try:
                row_piece.add_to(difference[None])
            except RuntimeError:  # the rule's shape is not the parameter's
                return False
    # Autograd's own result is rounded to the parameter's precision, whose smallest step may be coarse.
    step = torch.finfo(parameter.dtype).tiny * torch.finfo(parameter.dtype).eps
    tolerance = max(TOLERANCE[parameter.dtype], TOLERANCE[computed_in])
    return bool(difference.norm() <= tolerance * size + step * parameter.numel() ** 0.5 + _NOISE)


class _UseRecorder(TorchFunctionMode):
    """Records each tensor that another is computed from, with the layers that were running at the time."""

    def __init__(self) -> None:
        self.running: list[nn.Module] = []
        self.uses: list[tuple[Tensor, tuple[nn.Module, ...]]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor):
            inputs = (leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor))
            self.uses += [(tensor, tuple(self.running)) for tensor in inputs]
        return result


def find_uses_outside_layers(forward: ForwardPass, locations: Mapping[Location, str]) -> set[str]:
    """Return the names of the parameters that the probe batch uses while none of their layers is running."""
    recorder = _UseRecorder()
    holders: dict[Tensor, set[nn.Module]] = defaultdict(set)
    names: dict[Tensor, str] = {}

    def run_layer(layer: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for (holder, key), name in locations.items():
            if holder is layer:
                holders[getattr(layer, key)].add(layer)
                names[getattr(layer, key)] = name
        recorder.running.append(layer)
        try:
            return run(*args, **kwargs)
        finally:
            recorder.running.pop()

    with ExitStack() as stack, torch.no_grad():
        for layer in {layer for layer, _ in locations}:
            stack.enter_context(wrapped_forward(layer, partial(run_layer, layer)))
        with recorder:
            probe_logits(forward)
    reshard(forward.model)
    return {
        names[tensor] for tensor, running in recorder.uses if tensor in names and holders[tensor].isdisjoint(running)
    }
