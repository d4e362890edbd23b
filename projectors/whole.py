"""The identity projector, for exact results.

Shape suffixes: B rows, T tokens, E experts, P weights, M and N a parameter's two sides.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Whole:
    """Keeps the full gradient: every parameter is flattened, and they are concatenated in the order of `shapes`.

    Its methods take the same arguments as those of `Sketch`.

    Args:
        shapes: The shape of each parameter, by name.

    Example:
        >>> whole = Whole({"weight": (6, 4), "bias": (6,)})
        >>> whole.finish(whole.zeros(2, "cpu")).shape
        torch.Size([2, 30])
    """

    KIND = "none"
    VERSION = 1
    layout = ""
    rows_to_share = 1

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._shapes = shapes
        self._spans: dict[str, slice] = {}
        offset = 0
        for name, shape in shapes.items():
            self._spans[name] = slice(offset, offset + math.prod(shape))
            offset += math.prod(shape)
        self.dim = self.buffer_width = offset

    def zeros(self, rows: int, device: torch.device | str) -> Tensor:
        return torch.zeros(rows, self.buffer_width, dtype=torch.float32, device=device)

    def add_dense(self, buffer_BP: Tensor, name: str, gradient_BMN: Tensor) -> None:
        buffer_BP[:, self._spans[name]].add_(gradient_BMN.reshape(len(buffer_BP), -1))

    def add_factors(self, buffer_BP: Tensor, name: str, left_BTM: Tensor, right_BTN: Tensor) -> None:
        for gradient_MN, left_TM, right_TN in zip(self._matrices(buffer_BP, name), left_BTM, right_BTN, strict=True):
            gradient_MN.addmm_(left_TM.T.float(), right_TN.float())

    def add_routed(self, buffer_BP: Tensor, name: str, left_BTM: Tensor, right_BTN: Tensor, experts_BT: Tensor) -> None:
        add_routed_products(self._matrices(buffer_BP, name), left_BTM, right_BTN, experts_BT)

    def add_lookup(self, buffer_BP: Tensor, name: str, ids_BT: Tensor, right_BTN: Tensor) -> None:
        self._matrices(buffer_BP, name).scatter_add_(1, ids_BT[..., None].expand_as(right_BTN), right_BTN)

    def finish(self, buffer_BP: Tensor) -> Tensor:
        return buffer_BP

    def _matrices(self, buffer_BP: Tensor, name: str) -> Tensor:
        return buffer_BP[:, self._spans[name]].unflatten(1, tuple(self._shapes[name]))


def add_routed_products(total_BEMN: Tensor, left_BTM: Tensor, right_BTN: Tensor, experts_BT: Tensor) -> Tensor:
    """Add outer(left[t], right[t]) to matrix experts[t] of `total_BEMN`, in place, for each row and token t."""
    for total_EMN, left_TM, right_TN, experts_T in zip(total_BEMN, left_BTM, right_BTN, experts_BT, strict=True):
        by_expert = experts_T.argsort(stable=True).split(experts_T.bincount(minlength=len(total_EMN)).tolist())
        for total_MN, tokens in zip(total_EMN, by_expert, strict=True):
            total_MN.addmm_(left_TM[tokens].T.float(), right_TN[tokens].float())
    return total_BEMN
