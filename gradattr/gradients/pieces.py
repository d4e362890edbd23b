"""The four forms that a parameter's per-example gradients can take on their way to a reducer.

A "piece" is the gradient from one use of one parameter, for several rows. Keeping it as factors lets a projector
skip the full matrix. Each form has `project`, which adds it to a projector's buffer, and `add_to`, which adds it to
a full gradient.

Shape suffixes: B rows, T tokens, E experts, M and N the parameter's two sides. Factors may be in half precision, and
other floats are float32.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from projectors import Projector
from projectors.whole import add_routed_products


class Dense(NamedTuple):
    """The full gradient of each row."""

    gradient_BMN: Tensor

    def project(self, projector: Projector, buffer: Tensor, name: str) -> None:
        projector.add_dense(buffer, name, self.gradient_BMN.to(buffer.device))

    def add_to(self, total_BMN: Tensor) -> Tensor:
        return total_BMN.add_(self.gradient_BMN.to(total_BMN.device))


class Factors(NamedTuple):
    """A matrix's gradient as the sum over tokens of outer(left[t], right[t]), as in a linear layer."""

    left_BTM: Tensor
    right_BTN: Tensor

    def project(self, projector: Projector, buffer: Tensor, name: str) -> None:
        projector.add_factors(buffer, name, self.left_BTM.to(buffer.device), self.right_BTN.to(buffer.device))

    def add_to(self, total_BMN: Tensor) -> Tensor:
        return total_BMN.baddbmm_(self.left_BTM.to(total_BMN).mT, self.right_BTN.to(total_BMN))


class RoutedFactors(NamedTuple):
    """The gradient of a stack of expert matrices: token t adds outer(left[t], right[t]) to matrix experts[t]."""

    left_BTM: Tensor
    right_BTN: Tensor
    experts_BT: Tensor

    def project(self, projector: Projector, buffer: Tensor, name: str) -> None:
        projector.add_routed(buffer, name, *(tensor.to(buffer.device) for tensor in self))

    def add_to(self, total_BEMN: Tensor) -> Tensor:
        return add_routed_products(total_BEMN, *(tensor.to(total_BEMN.device) for tensor in self))


class Lookup(NamedTuple):
    """The gradient of an embedding table: token t adds right[t] to row ids[t]."""

    ids_BT: Tensor
    right_BTN: Tensor

    def project(self, projector: Projector, buffer: Tensor, name: str) -> None:
        projector.add_lookup(buffer, name, self.ids_BT.to(buffer.device), self.right_BTN.to(buffer.device))

    def add_to(self, total_BMN: Tensor) -> Tensor:
        right_BTN = self.right_BTN.to(total_BMN.device)
        return total_BMN.scatter_add_(1, self.ids_BT.to(total_BMN.device)[..., None].expand_as(right_BTN), right_BTN)


GradientPiece = Dense | Factors | RoutedFactors | Lookup

# A function that receives gradients: sink(parameter name, first row of the batch that the piece covers, piece).
Sink = Callable[[str, int, GradientPiece], None]


def slice_rows(piece: GradientPiece, start: int, stop: int) -> GradientPiece:
    """Slice a piece along its rows."""
    return type(piece)(*(tensor[start:stop] for tensor in piece))
