"""Computes the vectors that training gradients are multiplied with: the mean gradient of each group of targets.

Exact scores and explanations both use them. Tensor names end in their shape: P is parameters, D is target vectors, B is
the rows of a batch, and S is slices of the parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from gradattr.attribution.exact.target_memory import allocate_vectors
from gradattr.collection.collector import Collector
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.declare import flag
from gradattr.data import Batch, Examples
from gradattr.errors import GradattrError
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import GradientPiece
from gradattr.gradients.reducers import (
    BUFFER_NUMBERS,
    SUMMED_AT_ONCE,
    DotProductReducer,
    PendingVectors,
    Reducer,
    pending,
)
from projectors import Whole

_MIN_NORM = 1e-30  # float32 cannot normalize a smaller gradient
_ALL_REDUCE_NUMBERS = 1 << 28

# Takes a row's number and its gradient norm. Returns the vector to add the gradient to and the weight to give it, or
# None to leave the row out.
Destination = Callable[[int, float], tuple[Tensor, float] | None]


class TargetMean(NamedTuple):
    """A group of rows from one target set, whose gradients are averaged into one vector.

    Without an aggregate, and for `max`, every target is a group of its own.
    """

    name: str
    examples: Examples
    rows: np.ndarray
    objective: ObjectiveOptions = ObjectiveOptions()
    recorded: Mapping[str, Any] | None = None  # the objective that the targets' store recorded, if they have a store


def check_objective_matches(identity: Mapping[str, Any], recorded: Mapping[str, Any], name: str, prefix: str) -> None:
    """Raise if the objective's `identity`, such as its reference model, is not the one that the store `name` recorded.

    `prefix` is "target_" for a store of targets, so that the error names the right option.
    """
    for key in sorted(identity.keys() | recorded.keys()):
        if identity.get(key) != recorded.get(key):
            option = flag(prefix + key.removeprefix("--"))
            raise GradattrError(f"{name} was made with a different {key[2:]}. If it has moved, name it with {option}.")


def means_digest(means: Sequence[TargetMean]) -> str:
    """Return a hash of the tokens and labels in each mean, for use as a cache key."""
    return xxhash.xxh3_128_hexdigest(repr([mean.examples.hashes[mean.rows].tolist() for mean in means]).encode())


def mean_gradients(
    collector: Collector, means: Sequence[TargetMean], weights: Sequence[float], *, unit: bool
) -> Tensor:
    """Compute the mean gradients as [means, parameters], with the same result on every rank.

    If `weights` is not empty, return their weighted sum as [1, parameters] instead. If `unit` is set, each target's
    gradient is normalized before it is averaged.
    """
    ranks, selection = collector.ranks, collector.model.selection
    vectors_DP = allocate_vectors(1 if weights else len(means), selection.numel, collector.model.device, ranks)
    collector.refit_batch_size()
    mean_of_row: dict[Examples, dict[int, int]] = {}  # for each target set, the index in `means` of each of its rows
    for index, mean in enumerate(means):
        mean_of_row.setdefault(mean.examples, {}).update(dict.fromkeys(mean.rows.tolist(), index))
    # A vector that holds a single gradient can be normalized afterwards, so its norm need not be known beforehand.
    is_one_row_each = len(means) == len(vectors_DP) and all(len(mean.rows) == 1 for mean in means)
    needs_norms = unit and not is_one_row_each

    def destination(indices: dict[int, int], row: int, norm: float) -> tuple[Tensor, float] | None:
        if not _MIN_NORM < norm < np.inf:
            return None
        index = indices[row]
        vector_P, weight = (vectors_DP[0], weights[index]) if weights else (vectors_DP[index], 1.0)
        return vector_P, weight / (len(means[index].rows) * (norm if needs_norms else 1))

    for examples, indices in mean_of_row.items():
        first = means[min(indices.values())]  # all means of a set have the same name and objective
        with collector.using_objective(first.objective):
            if first.recorded is not None:
                check_objective_matches(collector.identity, first.recorded, first.name, "target_")
            norms = _add_gradients(collector, examples, sorted(indices), partial(destination, indices), needs_norms)
        for row, norm in norms.items():
            if not _MIN_NORM < norm < np.inf:
                raise GradattrError(
                    f"Row {row} of {first.name} has a gradient that is zero or not finite, so nothing can be scored "
                    "against it. Leave it out, or in half precision, try --dtype float32."
                )
            if unit and is_one_row_each:
                vectors_DP[indices[row]] /= norm
    if ranks.count > 1:
        for part in vectors_DP.view(-1).split(_ALL_REDUCE_NUMBERS):
            dist.all_reduce(part, group=None if part.is_cuda else ranks.control)
    return vectors_DP


def _add_gradients(
    collector: Collector, examples: Examples, rows: list[int], destination: Destination, needs_norms: bool
) -> dict[int, float]:
    """Add these rows' gradients to their destinations, and return their norms. Each rank adds its share of the rows.

    `needs_norms` says whether the weight that `destination` returns depends on the norm.
    """
    selection = collector.model.selection

    def run(reducer: Reducer) -> dict[int, float]:
        computed = collector.compute(examples, np.array(rows), collector.target_transform, reducer, "targets")
        return dict(zip(rows, computed.vectors[1][:, 0].tolist(), strict=True))

    # float16 may throw a pass away and repeat it at another scale, so nothing can be added before its end.
    if selection.numel <= BUFFER_NUMBERS or collector.gradients.float16:
        return run(_AddWholeGradients(selection, destination))
    no_vectors_DP = torch.zeros(0, selection.numel, device=collector.model.device)
    norms = run(DotProductReducer(selection, no_vectors_DP)) if needs_norms else dict.fromkeys(rows, 1.0)
    return run(_AddByParameter(selection, no_vectors_DP, destination, norms))


class _AddWholeGradients(Reducer):
    """Holds a batch's whole gradients until their norms are known, then adds them. Its results are the norms."""

    linear = True
    result_widths = (1,)

    def __init__(self, selection: SelectedParameters, destination: Destination) -> None:
        self.width, self._whole, self._destination = selection.numel, Whole(selection.shapes), destination

    def buffers(self, rows: int, device: torch.device) -> list[Tensor]:
        return [self._whole.zeros(rows, device)]

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        piece.project(self._whole, buffers[0][rows], name)

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        parts = buffers[0].split(SUMMED_AT_ONCE[buffers[0].device.type], 1)
        part_norms_BS = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=torch.float64) for part in parts], 1)
        norms_B = torch.linalg.vector_norm(part_norms_BS, dim=1)
        for row, gradient_P, norm in zip(rows.tolist(), buffers[0], norms_B.tolist(), strict=True):
            if vector_and_weight := self._destination(row, norm):
                vector_P, weight = vector_and_weight
                vector_P.add_(gradient_P.to(vector_P.device), alpha=weight)
        return pending(norms_B[:, None])


class _AddByParameter(DotProductReducer):
    """Adds gradients one parameter at a time, when they are too large to hold. Its results are the norms.

    The weights are fixed before the pass, from `norms`.
    """

    def __init__(
        self, selection: SelectedParameters, no_vectors_DP: Tensor, destination: Destination, norms: dict[int, float]
    ) -> None:
        super().__init__(selection, no_vectors_DP)
        self._parts = {}  # for each row, its destination vector split by parameter, and its weight
        for row, norm in norms.items():
            if vector_and_weight := destination(row, norm):
                vector_P, weight = vector_and_weight
                self._parts[row] = selection.split(vector_P), weight

    def start(self, batch: Batch) -> None:
        self._rows = batch.rows_B.tolist()

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        super().add(buffers, name, rows, piece)
        for row, gradient in zip(self._rows[rows], piece[0], strict=True):
            parts, weight = self._parts.get(row, ({}, 0.0))
            # Remove the part, so that a batch that is retried does not add its gradient twice.
            part = parts.pop(name, None)
            if part is not None:
                part.add_(gradient.flatten().to(part.device), alpha=weight)
