"""The vectors that training rows are multiplied with: one for each group of targets, the mean of its gradients."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from gradattr.attribution.groups import Groups
from gradattr.collection.collector import Collector
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.declare import flag
from gradattr.data import Batch, Examples
from gradattr.errors import GradattrError
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import Piece
from gradattr.gradients.reducers import BUFFER_NUMBERS, SUMMED_AT_ONCE, PendingVectors, Products, Reducer, pending
from gradattr.models.memory import free_bytes, is_out_of_memory
from gradattr.models.ranks import Ranks
from gradattr.utils.console import format_bytes, note
from projectors import Whole

_SHORTEST = 1e-30  # float32 cannot scale a shorter gradient to length 1
_REDUCED_AT_ONCE = 1 << 28
_HOST_BYTES = 4e9
_RECORD = "target-memory.json"
# Of a GPU's free memory. One vector of an 8B model then fits beside its half-precision weights in 80 GB.
_SHARE = 0.6

# From a row and its gradient's length, the vector that it is added to and its weight there; None to leave it out.
Destination = Callable[[int, float], tuple[Tensor, float] | None]


class Mean(NamedTuple):
    """A group of one TARGET's rows. Without an aggregate, and for max, every row is a group."""

    name: str
    examples: Examples
    rows: np.ndarray
    objective: ObjectiveOptions = ObjectiveOptions()
    recorded: Mapping[str, Any] | None = None  # what a store says that the objective must be


def means_of(
    name: str,
    examples: Examples,
    groups: Groups,
    objective: ObjectiveOptions,
    recorded: Mapping[str, Any] | None = None,
) -> list[Mean]:
    members = (np.flatnonzero(groups.shares(np.array([at]))[0]) for at in range(len(groups.names)))
    return [Mean(name, examples, rows, objective, recorded) for rows in members]


def require_objective_as_recorded(
    identity: Mapping[str, Any], recorded: Mapping[str, Any], name: str, prefix: str
) -> None:
    for key in sorted(identity.keys() | recorded.keys()):
        if identity.get(key) != recorded.get(key):
            own = flag(prefix + key.removeprefix("--"))
            raise GradattrError(f"{name} was made with another {key[2:]}. If it has moved, name it with {own}.")


def require_targets_as_recorded(collector: Collector, means: Sequence[Mean]) -> None:
    for mean in means:
        if mean.recorded is not None:
            require_objective_as_recorded(
                collector.objective(mean.objective).identity, mean.recorded, mean.name, "target_"
            )


def one_for_each(usable: np.ndarray) -> Groups:
    return Groups(list(map(str, range(len(usable)))), usable)


def means_digest(means: Sequence[Mean]) -> str:
    return xxhash.xxh3_128_hexdigest(repr([mean.examples.hashes[mean.rows].tolist() for mean in means]).encode())


def mean_gradients(collector: Collector, means: Sequence[Mean], shares: Sequence[float], *, unit: bool) -> Tensor:
    """[means, parameters] on every rank, or with `shares` their weighted sum as [1, parameters].

    `unit` first scales each gradient to length 1.
    """
    ranks, selection = collector.ranks, collector.model.selection
    vectors_DP = _zero_vectors(1 if shares else len(means), selection.numel, collector.model.device, ranks)
    collector.fit_batches_again()
    places: dict[Examples, dict[int, int]] = {}
    for at, mean in enumerate(means):
        places.setdefault(mean.examples, {}).update(dict.fromkeys(mean.rows.tolist(), at))

    def destination(examples: Examples, row: int, length: float) -> tuple[Tensor, float] | None:
        if not _SHORTEST < length < np.inf:
            return None
        at = places[examples][row]
        vector_P, weight = (vectors_DP[0], shares[at]) if shares else (vectors_DP[at], 1.0)
        return vector_P, weight / (len(means[at].rows) * (length if unit else 1))

    for examples, own in places.items():
        with collector.differentiating(means[next(iter(own.values()))].objective):
            lengths = _add_gradients(collector, examples, sorted(own), partial(destination, examples))
        for row, length in lengths.items():
            if destination(examples, row, length) is None:
                raise GradattrError(_fault(means[own[row]].name, row, length))
    if ranks.count > 1:
        for part in vectors_DP.view(-1).split(_REDUCED_AT_ONCE):
            dist.all_reduce(part, group=None if part.is_cuda else ranks.control)
    return vectors_DP


def _add_gradients(collector: Collector, examples: Examples, rows: list[int], to: Destination) -> dict[int, float]:
    """Each rank adds the rows that it computes. Gives every row's length."""
    selection = collector.model.selection

    def run(reducer: Reducer) -> dict[int, float]:
        computed = collector.compute(examples, np.array(rows), collector.target_transform, reducer, "targets")
        return dict(zip(rows, computed.vectors[1][:, 0].tolist(), strict=True))

    # float16 may throw a pass away and repeat it at another scale, so nothing can be added before its end.
    if selection.numel <= BUFFER_NUMBERS or collector.gradients.float16:
        return run(_AddWhole(selection, to))
    lengths = run(Products(selection, torch.zeros(0, selection.numel, device=collector.model.device)))
    run(_AddByParameter(selection, {row: found for row, length in lengths.items() if (found := to(row, length))}))
    return lengths


class _AddWhole(Reducer):
    """Holds a batch's whole gradients until their lengths, which are its results, are known."""

    linear = True
    result_widths = (1,)

    def __init__(self, selection: SelectedParameters, destination: Destination) -> None:
        self.width, self._whole, self._destination = selection.numel, Whole(selection.shapes), destination

    def buffers(self, rows: int, device: torch.device) -> list[Tensor]:
        return [self._whole.zeros(rows, device)]

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        piece.project(self._whole, buffers[0][rows], name)

    def finish(self, rows: np.ndarray, buffers: Sequence[Tensor]) -> PendingVectors:
        parts = buffers[0].split(SUMMED_AT_ONCE[buffers[0].device.type], 1)
        lengths_BS = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=torch.float64) for part in parts], 1)
        lengths_B = torch.linalg.vector_norm(lengths_BS, dim=1)
        for row, gradient_P, length in zip(rows.tolist(), buffers[0], lengths_B.tolist(), strict=True):
            if found := self._destination(row, length):
                vector_P, weight = found
                vector_P.add_(gradient_P.to(vector_P.device), alpha=weight)
        return pending(lengths_B[:, None])


class _AddByParameter(Reducer):
    """For gradients too large to hold, whose lengths an earlier pass has found."""

    dense = True

    def __init__(self, selection: SelectedParameters, destinations: dict[int, tuple[Tensor, float]]) -> None:
        self._parts = {row: (selection.split(vector_P), weight) for row, (vector_P, weight) in destinations.items()}

    def start(self, batch: Batch) -> None:
        self._rows = batch.rows_B.tolist()

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        for row, gradient in zip(self._rows[rows], piece[0], strict=True):
            parts, weight = self._parts.get(row, ({}, 0.0))
            # Popped, so that a batch which is run again adds nothing twice.
            if (part := parts.pop(name, None)) is not None:
                part.add_(gradient.flatten().to(part.device), alpha=weight)


def _fault(name: str, row: int, length: float) -> str:
    if np.isfinite(length):
        return f"Row {row} of {name} has a gradient of zero, so nothing can be scored against it. Leave it out."
    return f"Row {row} of {name} has a gradient that is not finite. Leave it out, or try --dtype bfloat16 or float32."


def gpu_room(device: torch.device) -> float | None:
    return _SHARE * free_bytes(device) if device.type == "cuda" else None


def default_memory(device: torch.device, folder: Path, ranks: Ranks) -> float:
    """Bytes for the vectors of one pass. Work in `folder` is kept by pass, so a rerun must cut the same passes."""
    room = _least_room(device, ranks)

    def settled() -> float:
        record = folder / _RECORD
        try:
            return float(int(json.loads(record.read_bytes())))
        except (OSError, ValueError, TypeError, OverflowError, RecursionError):
            if room is None or any(path.is_dir() for path in folder.glob("*")):
                return _HOST_BYTES
        folder.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(room))
        return room

    return ranks.run_on_first(settled)


def _zero_vectors(count: int, size: int, device: torch.device, ranks: Ranks) -> Tensor:
    """On the device, unless some rank's has no room for them."""
    needed, room = 4 * count * size, _least_room(device, ranks)
    # Free memory drifts a little after the passes were cut to it.
    if room is not None and needed > 1.1 * room:
        what = "One target vector takes" if count == 1 else f"{count:,} target vectors take"
        remedy = (
            "Select fewer --params, or free the GPU with --parallel fsdp" if count == 1 else "Lower --target-memory"
        )
        note(
            f"{what} {format_bytes(needed)}, and the GPU has room for {format_bytes(int(room))}. So the targets stay on the "
            f"host and are uploaded for each batch, which is much slower. {remedy}."
        )
        device = torch.device("cpu")
    with ranks.all_or_none():
        try:
            return torch.zeros(count, size, dtype=torch.float32, device=device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GradattrError(
                f"Out of memory for {format_bytes(needed)} of target vectors. "
                "Lower --target-memory, or select fewer --params."
            ) from None


def _least_room(device: torch.device, ranks: Ranks) -> float | None:
    return min((room for room in ranks.all_gather(gpu_room(device)) if room is not None), default=None)
