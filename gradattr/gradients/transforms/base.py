"""What every transform has, and where it keeps its numbers."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from gradattr.config.collect import TRANSFORMS, GradientOptions
from gradattr.gradients.optimizer_state import Moments
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import Piece
from gradattr.gradients.reducers import Reducer
from gradattr.models.fingerprint import combine_digests, tensor_digest
from gradattr.models.ranks import Ranks

Arrays = dict[str, np.ndarray]


def home_for(device: torch.device, numbers: int) -> torch.device:
    """A GPU keeps only what takes less than a quarter of its free memory."""
    fits = device.type != "cuda" or 4 * numbers < torch.cuda.mem_get_info(device)[0] // 4
    return device if fits else torch.device("cpu")


class TransformState:
    """A [C, P] tensor for each parameter. What does not fit on a GPU visits it a parameter at a time.

    With `ranks`, each keeps a slice, and all must ask for the same parameters in the same order.
    """

    def __init__(self, device: torch.device, numbers: int, ranks: Ranks | None) -> None:
        self.device, self._home, self._ranks = device, home_for(device, numbers), ranks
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
        if not self._ranks and self._home == self.device:
            return self._kept[name][0].to(self.device)
        # Ranks have different numbers of rows, so repeated requests must not each be a collective.
        if name not in self._last:
            self._last.clear()
            values_CP, size = self._kept[name]
            values_CP = values_CP.to(self.device)
            if self._ranks:
                whole_CP = values_CP.new_empty(len(values_CP), self._ranks.count * values_CP.shape[1])
                for whole_P, own in zip(whole_CP, values_CP, strict=True):
                    dist.all_gather(list(whole_P.chunk(self._ranks.count)), own)
                values_CP = whole_CP[:, :size]
            self._last[name] = values_CP
        return self._last[name]


@dataclass(frozen=True)
class FitInputs:
    selection: SelectedParameters
    vocabulary_sizes: Collection[int]
    device: torch.device
    rows: np.ndarray  # the training rows that have a gradient
    options: GradientOptions
    run: Callable[[np.ndarray, "Transform | None", Reducer, str], object]  # the last argument titles a progress bar


class Transform:
    """A subclass names its line in `options.collect.TRANSFORMS`, which says where its numbers come from.

    One made from optimizer state has `use_moments`, and a fitted one `fit`. A linear one goes on targets too, so it
    gives the store `attachments` and can be loaded from them.
    """

    by_name: ClassVar[dict[str, type["Transform"]]] = {}
    name: ClassVar[str]
    dense = True  # whether it needs each parameter's whole gradient; if not, `before_sum` is all of it

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name, Transform.by_name[name] = name, cls

    def __init__(self, state: TransformState, options: GradientOptions) -> None:
        self.state, self.options = state, options
        self.fingerprint: str | None = None  # of the optimizer state or the fit

    @property
    def linear(self) -> bool:
        return TRANSFORMS[self.name].linear

    def for_targets(self) -> "Transform | None":
        return self if self.linear else None

    def before_sum(self, name: str, piece: Piece) -> Piece:
        """A linear step on each of a parameter's pieces."""
        return piece

    def apply(self, name: str, gradient_BP: Tensor) -> None:
        """On their sum, in place. A non-finite number must stay non-finite, so that its row is flagged."""

    def keeps_zero(self, name: str) -> bool:
        """Whether a gradient of zero stays zero."""
        return True

    def transposed(self, name: str, vector: Tensor) -> Tensor:
        """For a linear transform T, the v with T(g) . vector = g . v. Both have the parameter's shape."""
        raise NotImplementedError

    def load_moments(self, moments: Mapping[str, Moments]) -> None:
        digests: dict[str, Any] = {}
        for name, own in moments.items():
            first, second = own.first.flatten(), own.second.flatten()
            digests[name] = (tensor_digest(first), tensor_digest(second), own.step, own.betas, own.eps)
            self.use_moments(name, own)
        self.fingerprint = combine_digests(digests)

    def use_moments(self, name: str, moments: Moments) -> None:
        raise NotImplementedError

    @classmethod
    def fit(cls, inputs: FitInputs) -> Arrays:
        """Gives the attachments."""
        raise NotImplementedError

    def attachments(self, *, keep: bool) -> Arrays:
        """What later targets need. Every rank must help to gather it, though only one need keep it."""
        return {}

    def load_attachments(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        """The inverse of `attachments`, for the parameters with these names."""


class Scaling(Transform):
    """Multiplies each weight's gradient by a number of its own, which `state` holds."""

    @property
    def prefix(self) -> str:
        """Of the scales' keys among the attachments."""
        return self.name

    def apply(self, name: str, gradient_BP: Tensor) -> None:
        gradient_BP.mul_(self.state[name].to(gradient_BP.device))

    def transposed(self, name: str, vector: Tensor) -> Tensor:
        return vector * self.state[name].to(vector.device).view_as(vector)

    def attachments(self, *, keep: bool) -> Arrays:
        scales = {}
        for name in self.state:
            scale_P = self.state[name][0]
            if keep:
                scales[f"{self.prefix}/{name}"] = scale_P.cpu().numpy()
        return scales

    def load_attachments(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        for name in names:
            if (scale_P := arrays.get(f"{self.prefix}/{name}")) is not None:  # other parameters are refused later
                self.state[name] = torch.tensor(scale_P)[None]
