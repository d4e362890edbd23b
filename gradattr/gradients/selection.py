"""The selected parameters, and the layers that hold them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from gradattr.models.sharded import shape_of


@dataclass(frozen=True)
class Selection:
    parameters: Mapping[str, nn.Parameter]
    shapes: dict[str, tuple[int, ...]]
    # Sharding engines swap a layer's tensors in and out, so only the place of a parameter can be relied on.
    places: dict[tuple[nn.Module, str], str]

    @classmethod
    def of(cls, model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> "Selection":
        names = {parameter: name for name, parameter in parameters.items()}
        places = {
            (layer, attribute): names[parameter]
            for layer in model.modules()
            for attribute, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in names
        }
        return cls(parameters, {name: shape_of(parameter) for name, parameter in parameters.items()}, places)
