"""Small parameters with no rule, such as routers and attention sinks, on the batched path.

Each sequence computes with a copy of its own, so that autograd keeps the rows' gradients apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.errors import GradattrError
from gradattr.gradients.capture import Capture
from gradattr.gradients.forward import SEQUENCES, TOLERANCE, Forward, probe_batch
from gradattr.gradients.objectives import CrossEntropy
from gradattr.gradients.parameters import DESCRIBING, Place, SelectedParameters, standing_in
from gradattr.gradients.pieces import Dense, Piece
from gradattr.gradients.rules import is_routed
from gradattr.gradients.self_check import agrees
from gradattr.models.sharded import gather_weight, reshard

_MOST_NUMBERS = 1 << 22


@dataclass(frozen=True)
class RowCopies:
    places: Mapping[Place, str] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # whole, on every rank
    # Their inputs are made to need a gradient, which is how a copy tells activations from constants.
    blocks: Sequence[nn.Module] = ()

    @contextmanager
    def attached(self, capture: Capture, *, checked: bool = False) -> Iterator[None]:
        kind = _CheckedPerRowTensor if checked else _PerRowTensor

        def deliver(name: str, _: Tensor, g_S: Tensor) -> None:
            capture.take(name, Dense(g_S.unflatten(0, (capture.rows, -1)).sum(1, dtype=torch.float32)))

        def enter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            x = args[0] if args else None
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.requires_grad:
                return None
            return capture.tap(x, x, lambda *_: None), *args[1:]

        with torch.enable_grad():
            copies = {
                name: kind.of(capture.tap(w.expand(capture.sequences, *w.shape), w, partial(deliver, name)))
                for name, w in self.weights.items()
            }
        with standing_in({place: copies[name] for place, name in self.places.items()}), ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_pre_hook(enter))
            yield


def find_copies(forward: Forward, places: Mapping[Place, str], selection: SelectedParameters) -> RowCopies:
    """All of these parameters, or none: one that needs plain autograd makes the rows run singly anyway."""
    # The head sees the labelled positions of all rows together, so only what comes before it can be split by row.
    inside = set(forward.backbone.modules()) if forward.backbone else set()
    for (layer, _), name in places.items():
        if layer not in inside or is_routed(name) or math.prod(selection.shapes[name]) > _MOST_NUMBERS:
            return RowCopies()
    if not places:
        return RowCopies()
    layers = {layer for layer, _ in places}
    blocks = [
        block for block in inside if isinstance(block, GradientCheckpointingLayer) and layers & set(block.modules())
    ]
    weights = {name: gather_weight(selection.parameters[name]) for name in places.values()}
    copies = RowCopies(places, weights, [*blocks, *layers.difference(*(block.modules() for block in blocks))])
    return RowCopies() if forward.max_over_ranks(int(not _agree_with_autograd(forward, copies))) else copies


def _agree_with_autograd(forward: Forward, copies: RowCopies) -> bool:
    """Only the first row has a loss, so autograd's gradient is that row's, and the other rows' must be zero."""
    batch, weights_S = probe_batch(forward.model), np.eye(SEQUENCES)[0]
    pieces: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
    capture = Capture([], {}, lambda name, *piece: pieces[name].append(piece), SEQUENCES, batch.ids_ST.shape)
    leaves = {name: weight.detach().requires_grad_() for name, weight in copies.weights.items()}
    capture.leaves += leaves.values()
    with standing_in({place: leaves[name] for place, name in copies.places.items()}):
        CrossEntropy().backward(forward, batch, weights_S, capture)
    try:
        with copies.attached(capture, checked=True):
            CrossEntropy().backward(forward, batch, weights_S, capture)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model may do anything with a parameter, and vmap cannot follow all of it
        return False
    finally:
        reshard(forward.model)
    return all(agrees(leaf, pieces[name], forward.dtype) for name, leaf in leaves.items())


class _PerRowTensor(Tensor):
    """Looks like one tensor, and holds one for each sequence. Whatever is done with it is done through `vmap`."""

    copies_S: Tensor

    @classmethod
    def of(cls, copies_S: Tensor) -> "_PerRowTensor":
        stand_in = copies_S.detach()[0].as_subclass(cls)
        stand_in.copies_S = copies_S
        return stand_in

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ in DESCRIBING and not isinstance(result := function(*args, **kwargs or {}), Tensor):
                return result
            leaves, layout = tree_flatten((args, kwargs or {}))
            sequences = next(len(leaf.copies_S) for leaf in leaves if isinstance(leaf, cls))
            activations = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
            if not torch.is_grad_enabled() or any(len(leaves[at]) % sequences for at in activations):
                raise GradattrError("A parameter is used in a way that cannot be split by row. Add --plain-autograd.")
            sizes = tree_flatten(args[1:])[0] if function is Tensor.expand else []
            if sizes and len(sizes) == args[0].ndim and (args[0].shape[0], sizes[0]) == (1, sequences):
                return args[0].copies_S[:, 0].expand(*sizes)  # the model itself makes one for each sequence
            split = {at: leaf.copies_S for at, leaf in enumerate(leaves) if isinstance(leaf, cls)}
            split |= {at: leaves[at].unflatten(0, (sequences, -1)) for at in activations}

            def for_one_sequence(own: dict[int, Tensor]) -> Any:
                args, kwargs = tree_unflatten([own.get(at, leaf) for at, leaf in enumerate(leaves)], layout)
                return function(*args, **kwargs)

            joined = partial(Tensor.flatten, start_dim=0, end_dim=1) if activations else cls.of
            return tree_map_only(Tensor, joined, torch.vmap(for_one_sequence)(split))


class _CheckedPerRowTensor(_PerRowTensor):
    """Passes on the plain operation's numbers. In half precision, other rounding could choose other experts."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if type(result) is Tensor and function is not Tensor.expand:
            with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
                plain = function(*args, **kwargs or {})
                error, size = (result - plain).float().norm(), plain.float().norm()
                if result.shape != plain.shape or error > TOLERANCE[plain.dtype] * size:
                    raise ValueError(f"{function.__name__} gives other numbers when it is split by row.")
                result.data.copy_(plain)
        return result
