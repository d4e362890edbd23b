"""Where a transform's per-weight numbers are kept between uses."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from gradattr.models.parallel import Ranks


def home_for(device: torch.device, numbers: int) -> torch.device:
    """A GPU keeps only what takes less than a quarter of its free memory."""
    fits = device.type != "cuda" or 4 * numbers < torch.cuda.mem_get_info(device)[0] // 4
    return device if fits else torch.device("cpu")


class HeldState:
    """A [C, P] tensor for each parameter. What does not fit on a GPU visits it a parameter at a time.

    With `ranks`, each keeps a slice, and all must ask for the same parameters in the same order.
    """

    def __init__(self, device: torch.device, numbers: int, ranks: Ranks | None) -> None:
        self._device, self._home, self._ranks = device, home_for(device, numbers), ranks
        self._kept: dict[str, tuple[Tensor, int]] = {}
        self._last: dict[str, Tensor] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __contains__(self, name: str) -> bool:
        return name in self._kept

    def __setitem__(self, name: str, values_CP: Tensor) -> None:
        size = values_CP.shape[1]
        if self._ranks:
            width = -(-size // self._ranks.count)
            own = values_CP[:, self._ranks.rank * width :][:, :width]
            values_CP = pad(own, (0, width - own.shape[1]))
        self._kept[name] = values_CP.to(self._home), size

    def __getitem__(self, name: str) -> Tensor:
        if not self._ranks and self._home == self._device:
            return self._kept[name][0].to(self._device)
        # Ranks have different numbers of rows, so repeated requests must not each be a collective.
        if name not in self._last:
            self._last.clear()
            values_CP, size = self._kept[name]
            values_CP = values_CP.to(self._device)
            if self._ranks:
                whole_CP = values_CP.new_empty(len(values_CP), self._ranks.count * values_CP.shape[1])
                for whole_P, own in zip(whole_CP, values_CP, strict=True):
                    dist.all_gather(list(whole_P.chunk(self._ranks.count)), own)
                values_CP = whole_CP[:, :size]
            self._last[name] = values_CP
        return self._last[name]
