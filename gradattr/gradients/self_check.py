"""Checks the rules against autograd on the probe batch."""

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

from gradattr.gradients.capture import Capture, HookedLayer
from gradattr.gradients.forward import SEQUENCES, TOLERANCE, Forward, probe_batch, probe_logits
from gradattr.gradients.objectives import CrossEntropy
from gradattr.gradients.parameters import Place, standing_in
from gradattr.gradients.pieces import Piece, rows_of
from gradattr.models.sharded import reshard
from gradattr.models.state import preserve_model_state, wrapped_forward

_NOISE = 1e-6  # some gradients, such as a key bias's, are zero but for rounding


def disagreeing(forward: Forward, hooked_layers: list[HookedLayer]) -> list[HookedLayer]:
    """Only the first row has a loss, so autograd's gradient is that row's, and the other rows' must be zero.

    Each layer computes with a stand-in for its parameters, which gives autograd's gradient for that one use, and
    keeps sharding engines from averaging it.
    """
    if not hooked_layers:
        return []
    apart = [
        dataclasses.replace(hooked, names={key: f"{hooked.path}.{key}" for key in hooked.names})
        for hooked in hooked_layers
    ]
    pieces: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
    batch = probe_batch(forward.model)
    capture = Capture(apart, {}, lambda name, *piece: pieces[name].append(piece), SEQUENCES, batch.ids_ST.shape)
    stand_ins: dict[str, Tensor] = {}

    def with_stand_ins(hooked: HookedLayer, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for key, name in hooked.names.items():
            if name not in stand_ins:
                # An engine frees a sharded weight's memory between the forward and the backward pass.
                weight = getattr(hooked.layer, key).detach()
                stand_ins[name] = (weight.clone() if forward.sharded else weight).requires_grad_()
                capture.leaves.append(stand_ins[name])
        with standing_in({(hooked.layer, key): stand_ins[name] for key, name in hooked.names.items()}):
            return run(*args, **kwargs)

    with preserve_model_state(forward.model):
        for hooked in apart:
            vars(hooked.layer)["forward"] = partial(with_stand_ins, hooked, hooked.layer.forward)
        CrossEntropy().backward(forward, batch, np.eye(SEQUENCES)[0], capture)
    return [
        hooked
        for hooked, own in zip(hooked_layers, apart, strict=True)
        if not all(agrees(stand_ins.pop(name), pieces.pop(name, []), forward.dtype) for name in own.names.values())
    ]


def agrees(parameter: Tensor, pieces: list[tuple[int, Piece]], computed_in: torch.dtype) -> bool:
    gradient, parameter.grad = parameter.grad, None
    difference = torch.zeros_like(parameter).float() if gradient is None else gradient.to_dense().float().neg_()
    size = difference.norm()
    if not size.isfinite():
        return True  # nothing can be learnt; rows that overflow like this are flagged later
    for first_row, piece in pieces:
        for offset in range(len(piece[0])):
            own = rows_of(piece, offset, offset + 1)
            if first_row + offset > 0:
                if all(tensor.any() for tensor in own):
                    return False
                continue
            try:
                own.add_to(difference[None])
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


def used_outside_their_layers(forward: Forward, places: Mapping[Place, str]) -> set[str]:
    """The parameters that the probe batch computes with while no layer that holds them is running."""
    recorder = _UseRecorder()
    holders: dict[Tensor, set[nn.Module]] = defaultdict(set)
    names: dict[Tensor, str] = {}

    def run_layer(layer: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for (holder, key), name in places.items():
            if holder is layer:
                holders[getattr(layer, key)].add(layer)
                names[getattr(layer, key)] = name
        recorder.running.append(layer)
        try:
            return run(*args, **kwargs)
        finally:
            recorder.running.pop()

    with ExitStack() as stack, torch.no_grad():
        for layer in {layer for layer, _ in places}:
            stack.enter_context(wrapped_forward(layer, partial(run_layer, layer)))
        with recorder:
            probe_logits(forward)
    reshard(forward.model)
    return {
        names[tensor] for tensor, running in recorder.uses if tensor in names and holders[tensor].isdisjoint(running)
    }
