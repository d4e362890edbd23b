"""Per-example gradients of small parameters that have no layer rule, such as routers and attention sinks.

Each sequence of the batch computes with its own copy of the parameter, so autograd keeps the rows' gradients apart
and the rows can still be batched. `layer_map.py` decides where this is used. The suffix S is the axis of sequences.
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
from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.forward import PROBE_SEQUENCES, TOLERANCE, ForwardPass, probe_batch
from gradattr.gradients.objectives import CrossEntropy
from gradattr.gradients.parameters import METADATA_METHODS, Location, SelectedParameters, substitute_parameters
from gradattr.gradients.pieces import Dense, GradientPiece
from gradattr.gradients.rules import is_routed
from gradattr.gradients.self_check import matches_autograd
from gradattr.models.distributed.sharded import gather_weight, reshard

_MAX_PARAMETER_SIZE = 1 << 22


@dataclass(frozen=True)
class RowCopies:
    """The parameters that are copied for each sequence. It is empty if there are none."""

    locations: Mapping[Location, str] = field(default_factory=dict)  # the parameters' names
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # by name, and not sharded
    # The inputs of these modules are made to require a gradient, which is how a copy tells activations from constants.
    blocks: Sequence[nn.Module] = ()

    @contextmanager
    def attached(self, capture: GradientCapture, *, checked: bool = False) -> Iterator[None]:
        """Replace the parameters with their copies, and send the copies' gradients to `capture`.

        With `checked`, every operation on a copy is also compared with the same operation on the plain parameter.
        """
        tensor_class = _CheckedPerRowTensor if checked else _PerRowTensor

        def deliver(name: str, _: Tensor, g_S: Tensor) -> None:
            capture.take(name, Dense(g_S.unflatten(0, (capture.rows, -1)).sum(1, dtype=torch.float32)))

        def require_input_gradient(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            x = args[0] if args else None
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.requires_grad:
                return None
            return capture.tap(x, x, lambda *_: None), *args[1:]

        with torch.enable_grad():
            copies = {
                name: tensor_class.of(
                    capture.tap(weight.expand(capture.sequences, *weight.shape), weight, partial(deliver, name))
                )
                for name, weight in self.weights.items()
            }
        with (
            substitute_parameters({location: copies[name] for location, name in self.locations.items()}),
            ExitStack() as hooks,
        ):
            for block in self.blocks:
                hooks.enter_context(block.register_forward_pre_hook(require_input_gradient))
            yield


def find_copies(forward: ForwardPass, locations: Mapping[Location, str], selection: SelectedParameters) -> RowCopies:
    """Return copies for all of these parameters, or for none if that fails for any of them.

    One parameter that needs plain autograd makes the rows run one at a time anyway.
    """
    # The head sees the labeled positions of all rows together, so only what comes before it can be split by row.
    backbone_modules = set(forward.backbone.modules()) if forward.backbone else set()
    for (layer, _), name in locations.items():
        if layer not in backbone_modules or is_routed(name) or math.prod(selection.shapes[name]) > _MAX_PARAMETER_SIZE:
            return RowCopies()
    if not locations:
        return RowCopies()
    layers = {layer for layer, _ in locations}
    blocks = [
        block
        for block in backbone_modules
        if isinstance(block, GradientCheckpointingLayer) and layers & set(block.modules())
    ]
    weights = {name: gather_weight(selection.parameters[name]) for name in locations.values()}
    copies = RowCopies(locations, weights, [*blocks, *layers.difference(*(block.modules() for block in blocks))])
    if forward.max_over_ranks(int(not _agree_with_autograd(forward, copies))):
        return RowCopies()
    return copies


def _agree_with_autograd(forward: ForwardPass, copies: RowCopies) -> bool:
    """Check the copies on the probe batch.

    Only the first row has a loss, so its gradient must equal autograd's, and the other rows' must be zero.
    """
    batch, weights_S = probe_batch(forward.model), np.eye(PROBE_SEQUENCES)[0]
    pieces: dict[str, list[tuple[int, GradientPiece]]] = defaultdict(list)
    capture = GradientCapture(
        [], {}, lambda name, *piece: pieces[name].append(piece), PROBE_SEQUENCES, batch.ids_ST.shape
    )
    leaves = {name: weight.detach().requires_grad_() for name, weight in copies.weights.items()}
    capture.leaves += leaves.values()
    with substitute_parameters({location: leaves[name] for location, name in copies.locations.items()}):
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
    return all(matches_autograd(leaf, pieces[name], forward.dtype) for name, leaf in leaves.items())


class _PerRowTensor(Tensor):
    """A tensor that looks like one parameter but holds a copy for each sequence.

    Every operation on it runs under `vmap`, which pairs each copy with its sequence's slice of the activations.
    """

    copies_S: Tensor

    @classmethod
    def of(cls, copies_S: Tensor) -> "_PerRowTensor":
        substitute = copies_S.detach()[0].as_subclass(cls)
        substitute.copies_S = copies_S
        return substitute

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ in METADATA_METHODS:
                result = function(*args, **kwargs or {})
                if not isinstance(result, Tensor):
                    return result
            leaves, layout = tree_flatten((args, kwargs or {}))
            sequences = next(len(leaf.copies_S) for leaf in leaves if isinstance(leaf, cls))
            activations = [
                index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad
            ]
            if not torch.is_grad_enabled() or any(len(leaves[index]) % sequences for index in activations):
                raise GradattrError("A parameter is used in a way that cannot be split by row. Add --plain-autograd.")
            sizes = tree_flatten(args[1:])[0] if function is Tensor.expand else []
            if sizes and len(sizes) == args[0].ndim and (args[0].shape[0], sizes[0]) == (1, sequences):
                return args[0].copies_S[:, 0].expand(*sizes)  # the model itself makes one for each sequence
            per_sequence = {index: leaf.copies_S for index, leaf in enumerate(leaves) if isinstance(leaf, cls)}
            per_sequence |= {index: leaves[index].unflatten(0, (sequences, -1)) for index in activations}

            def for_one_sequence(tensors: dict[int, Tensor]) -> Any:
                args, kwargs = tree_unflatten([tensors.get(index, leaf) for index, leaf in enumerate(leaves)], layout)
                return function(*args, **kwargs)

            join = partial(Tensor.flatten, start_dim=0, end_dim=1) if activations else cls.of
            return tree_map_only(Tensor, join, torch.vmap(for_one_sequence)(per_sequence))


class _CheckedPerRowTensor(_PerRowTensor):
    """Compares each result with that of the plain operation, and continues with the plain values.

    In half precision, a different rounding could otherwise route a token to other experts and fail the check.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if type(result) is Tensor and function is not Tensor.expand:
            with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
                plain = function(*args, **kwargs or {})
                error, size = (result - plain).float().norm(), plain.float().norm()
                if result.shape != plain.shape or error > TOLERANCE[plain.dtype] * size:
                    raise ValueError(f"{function.__name__} gives a different result when it is split by row.")
                result.data.copy_(plain)
        return result
