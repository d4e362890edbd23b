"""The base class of all transforms, and the container for their per-parameter tensors.

Shape suffixes: B rows, P a flattened parameter, C the values that a transform keeps for each weight.
"""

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
from gradattr.gradients.pieces import GradientPiece
from gradattr.gradients.reducers import Reducer
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.fingerprint import combine_digests, tensor_digest

Arrays = dict[str, np.ndarray]


def storage_device(device: torch.device, elements: int) -> torch.device:
    """Return where to keep this many floats: on `device`, unless they need over a quarter of a GPU's free memory."""
    fits = device.type != "cuda" or 4 * elements < torch.cuda.mem_get_info(device)[0] // 4
    return device if fits else torch.device("cpu")


class TransformState:
    """Maps each parameter's name to a [C, P] tensor that a transform needs, such as Adam's moments.

    If they do not fit on the GPU, they are kept on the host and uploaded one at a time. With `ranks`, each rank
    keeps one shard, and all ranks must read the same parameters in the same order.
    """

    def __init__(self, device: torch.device, elements: int, ranks: Ranks | None) -> None:
        self.device = device
        self._storage = storage_device(device, elements)
        self._ranks = ranks
        self._tensors: dict[str, tuple[Tensor, int]] = {}  # with the size before sharding
        self._cached: dict[str, Tensor] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __setitem__(self, name: str, values_CP: Tensor) -> None:
        size = values_CP.shape[1]
        if self._ranks:
            width = -(-size // self._ranks.count)
            shard_CP = values_CP[:, self._ranks.rank * width :][:, :width]
            values_CP = pad(shard_CP, (0, width - shard_CP.shape[1]))
        self._tensors[name] = values_CP.to(self._storage), size

    def __getitem__(self, name: str) -> Tensor:
        if not self._ranks and self._storage == self.device:
            return self._tensors[name][0].to(self.device)
        # Ranks have different numbers of rows, so only the first of repeated reads may call a collective.
        if name not in self._cached:
            self._cached.clear()
            values_CP, size = self._tensors[name]
            values_CP = values_CP.to(self.device)
            if self._ranks:
                whole_CP = values_CP.new_empty(len(values_CP), self._ranks.count * values_CP.shape[1])
                for whole_P, shard_P in zip(whole_CP, values_CP, strict=True):
                    dist.all_gather(list(whole_P.chunk(self._ranks.count)), shard_P)
                values_CP = whole_CP[:, :size]
            self._cached[name] = values_CP
        return self._cached[name]


@dataclass(frozen=True)
class FitInputs:
    """What `Transform.fit` needs to estimate statistics from the training rows."""

    selection: SelectedParameters
    vocabulary_sizes: Collection[int]
    device: torch.device
    rows: np.ndarray  # the training rows that have a gradient
    options: GradientOptions
    # run(rows, transform, reducer, progress bar title) sends those rows' gradients to the reducer.
    run: Callable[[np.ndarray, "Transform | None", Reducer, str], object]


class Transform:
    """A function that is applied to each row's gradient, one parameter at a time.

    A subclass registers itself with `name=`, which must be a key of `gradattr.config.collect.TRANSFORMS`. It
    implements `apply`, `before_sum` or both, and as needed:

        use_moments                     if it is made from optimizer state
        fit                             if it is estimated from the training rows
        transposed                      if it is linear
        attachments, load_attachments   if it is linear, so that the store can apply it to later targets
    """

    by_name: ClassVar[dict[str, type["Transform"]]] = {}
    name: ClassVar[str]
    dense = True  # whether it needs each parameter's full gradient; if not, only `before_sum` is called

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
        """Return the transform for target gradients. Only linear transforms apply to them."""
        return self if self.linear else None

    def before_sum(self, name: str, piece: GradientPiece) -> GradientPiece:
        """Apply a linear step to one piece of a parameter's gradient, before the pieces are summed."""
        return piece

    def apply(self, name: str, gradient_BP: Tensor) -> None:
        """Transform a parameter's full gradient in place. Keep non-finite values, so that their row is flagged."""

    def keeps_zero(self, name: str) -> bool:
        """Return whether a zero gradient of this parameter stays zero."""
        return True

    def transposed(self, name: str, vector: Tensor) -> Tensor:
        """Apply the transpose of a linear transform T: return the v with T(g) . vector = g . v for every g.

        Both vectors have the parameter's shape.
        """
        raise NotImplementedError

    def load_moments(self, moments: Mapping[str, Moments]) -> None:
        """Call `use_moments` for each parameter, and fingerprint the optimizer state."""
        digests: dict[str, Any] = {}
        for name, state in moments.items():
            first, second = state.first.flatten(), state.second.flatten()
            digests[name] = (tensor_digest(first), tensor_digest(second), state.step, state.betas, state.eps)
            self.use_moments(name, state)
        self.fingerprint = combine_digests(digests)

    def use_moments(self, name: str, moments: Moments) -> None:
        """Compute `state[name]` from one parameter's optimizer state."""
        raise NotImplementedError

    @classmethod
    def fit(cls, inputs: FitInputs) -> Arrays:
        """Estimate the transform from training rows, and return the arrays for `load_attachments`."""
        raise NotImplementedError

    def attachments(self, *, keep: bool) -> Arrays:
        """Return the arrays that a store saves in order to transform later targets.

        Every sharded rank must call this. One that passes `keep=False` only helps to gather them.
        """
        return {}

    def load_attachments(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        """Restore the transform for these parameters from the arrays that `attachments` or `fit` returned."""


class Scaling(Transform):
    """A transform that multiplies the gradient elementwise by the scales in `state`."""

    @property
    def prefix(self) -> str:
        """The prefix of the scales' keys in the attachments."""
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
            scale_P = arrays.get(f"{self.prefix}/{name}")
            if scale_P is not None:  # other parameters are refused later
                self.state[name] = torch.tensor(scale_P)[None]
