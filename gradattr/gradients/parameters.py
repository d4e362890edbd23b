"""Describes the parameters that are selected for collection, and substitutes other tensors for them during a pass."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from gradattr.models.distributed.sharded import full_shape

Location = tuple[nn.Module, str]  # a layer, and the attribute under which it holds a parameter

# Tensor methods that read metadata, such as the shape, and do not compute with the values.
METADATA_METHODS = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point"}


@contextmanager
def substitute_parameters(tensors: Mapping[Location, Tensor]) -> Iterator[None]:
    """Make layers compute with these tensors instead of their parameters, within this context.

    The tensors go into the layer's `__dict__`, where the forward pass finds them first. A sharding engine reads
    `_parameters`, so it still sees the real ones.
    """
    hidden = {(layer, key): vars(layer)[key] for layer, key in tensors if key in vars(layer)}
    for (layer, key), tensor in tensors.items():
        vars(layer)[key] = tensor
    try:
        yield
    finally:
        for layer, key in tensors:
            del vars(layer)[key]
        for (layer, key), tensor in hidden.items():
            vars(layer)[key] = tensor


def watch_parameters(locations: Mapping[Location, str], on_use: Callable[[str], None]) -> AbstractContextManager[None]:
    """Return a context that calls `on_use(name)` whenever the model computes with one of these parameters."""
    watched = {}
    for location, name in locations.items():
        watched[location] = substitute = torch.empty(0).as_subclass(_Watched)
        substitute.location, substitute.on_use = location, partial(on_use, name)
    return substitute_parameters(watched)


class _Watched(Tensor):
    """A placeholder that forwards every operation to the real parameter, and reports that it was used."""

    location: Location
    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watched = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, cls)]
        args, kwargs = tree_map_only(
            cls, lambda tensor: tensor.location[0]._parameters[tensor.location[1]], (args, kwargs or {})
        )
        result = function(*args, **kwargs)
        if function.__name__ not in METADATA_METHODS or isinstance(result, Tensor):
            for substitute in watched:
                substitute.on_use()
        return result


@dataclass(frozen=True)
class SelectedParameters:
    """The parameters whose gradients are collected, by name, in the order in which they are flattened."""

    parameters: Mapping[str, nn.Parameter]
    shapes: dict[str, tuple[int, ...]]
    # Sharding engines swap a layer's tensors in and out, so a parameter is identified by its location.
    locations: dict[Location, str]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.shapes.items()}

    @property
    def numel(self) -> int:
        return sum(self.sizes.values())

    def split(self, vectors_DP: Tensor) -> dict[str, Tensor]:
        """Split D flattened vectors over all P selected weights into one [D, size] slice for each parameter."""
        return dict(zip(self.shapes, vectors_DP.split(list(self.sizes.values()), -1), strict=True))

    @classmethod
    def of(cls, model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> "SelectedParameters":
        """Find every layer of `model` that holds one of `parameters`. A tied weight has several."""
        names = {parameter: name for name, parameter in parameters.items()}
        locations = {
            (layer, attribute): names[parameter]
            for layer in model.modules()
            for attribute, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in names
        }
        return cls(parameters, {name: full_shape(parameter) for name, parameter in parameters.items()}, locations)
