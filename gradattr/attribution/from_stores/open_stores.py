"""Opens the stores that are to be scored, checks that they can be compared, and pairs their checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy
from gradattr.store.bare_arrays import numbered_paths
from gradattr.store.compare import check_comparable, comparison_notes
from gradattr.store.paths import PathKind, as_path, kind_of
from gradattr.store.reader import (
    Store,
    array_store,
    available_dims,
    checkpoint_count,
    manifest_of,
    open_store,
    shard_rows_of,
    with_dimension,
)
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count, note


class CheckpointStores(NamedTuple):
    """The stores of the training rows and of every target set at one checkpoint."""

    weight: float
    train: Store
    targets: tuple[Store, ...]


@dataclass(frozen=True)
class OpenedStores:
    """Everything that is to be scored, opened at the projection dimension `dim`.

    `checkpoints` leaves out the checkpoints whose weight is 0.
    """

    train: RowSet
    targets: tuple[RowSet, ...]
    dim: int
    checkpoint_weights: tuple[float, ...]  # they sum to 1
    checkpoints: tuple[CheckpointStores, ...]
    projector: str | None  # the kind of projection, if any input records it


class _OpenedInput(NamedTuple):
    name: str
    store: Store
    numbered: dict[int, Store]  # if the path has {} for a checkpoint number, the store for each number


def holds_gradients(item: Any) -> bool:
    """Return whether an argument is a store, an array or a path to either, as opposed to data."""
    if isinstance(item, (str, os.PathLike)):
        return is_npy(as_path(item)) or kind_of(item) not in (PathKind.DATA, PathKind.OTHER, PathKind.MISSING)
    return isinstance(item, (Store, np.ndarray))


def open_stores(
    train: Any, targets: Sequence[Any], dim: int | None, weights: Sequence[float] | None = None
) -> OpenedStores:
    """Open the training rows and the target sets, each of which is a path, a store or an array.

    Args:
        dim: The projection dimension to use. By default, the first of the training store's that all inputs have.
        weights: One weight for each checkpoint. By default, their learning rates.
    """
    opened = [_open_input(train, "the training array")]
    for number, target in enumerate(targets, 1):
        opened.append(_open_input(target, "the target array" if len(targets) == 1 else f"target array {number}"))
    orders = [_pair_checkpoints(opened[0], item) for item in opened]
    dim = dim or _shared_dimension([item.store for item in opened])

    row_sets, series = [], []  # `series` has each input's stores, in the order of the training checkpoints
    for item, order in zip(opened, orders, strict=True):
        stores = _stores_by_checkpoint(item, dim)
        row_sets.append(row_set_of(stores[-1], item.name))
        series.append([stores[index] for index in order])

    unrecorded = dict.fromkeys(item.name for item in opened if item.store.header is None)
    if targets and unrecorded:
        note(
            f"No record says how {' or '.join(unrecorded)} was made, so nothing could be checked. The scores are "
            "meaningful only if the training rows and the targets come from the same model and projection."
        )

    header = opened[0].store.header
    rates = [checkpoint.learning_rate for checkpoint in header.checkpoints] if header else [None] * len(series[0])
    weights = normalize_checkpoint_weights(opened[0].name, rates, weights)
    checkpoints = []
    for weight, train_store, *target_stores in zip(weights, *series, strict=True):
        if weight:
            checkpoints.append(CheckpointStores(weight, train_store, tuple(target_stores)))
    projector = next((item.store.header.projection.kind for item in opened if item.store.header), None)
    return OpenedStores(row_sets[0], tuple(row_sets[1:]), dim, weights, tuple(checkpoints), projector)


def row_set_of(store: Store, name: str) -> RowSet:
    """Describe a store's rows: their number and, if the store has a record, their texts and origin."""
    manifest, rows = manifest_of(store), shard_rows_of(store)
    if not manifest or not rows:
        return RowSet(name, len(store))
    return RowSet(
        name,
        len(store),
        data=manifest.header.data,
        facts=store.facts,
        hashes=lambda: rows.column("hash"),
        manifest_json=manifest.to_json(),
        read_fact=rows.column,
    )


def _open_input(source: Any, name: str) -> _OpenedInput:
    if isinstance(source, (str, os.PathLike)) and (paths := numbered_paths(source)):
        numbered = {number: open_store(path) for number, path in paths.items()}
        first = next(iter(numbered.values()))
        for store in numbered.values():
            if store.header:
                raise GradattrError(
                    f"{{}} is for other tools' files, and {store.path} is a gradattr store. "
                    "Collect a series with: gradattr collect --checkpoints RUN"
                )
            if len(store) != len(first):
                raise GradattrError(
                    f"{first.path} has {len(first):,} rows, but {store.path} has {len(store):,}. "
                    "Every checkpoint must hold the same rows."
                )
        return _OpenedInput(str(source), first, numbered)
    store = open_store(source) if isinstance(source, (str, os.PathLike, Store)) else array_store(source, name)
    return _OpenedInput(str(store.path), store, {})


def _pair_checkpoints(train: _OpenedInput, other: _OpenedInput) -> list[int]:
    """For each checkpoint of the training rows, return the index of the same checkpoint in `other`."""
    counts = [len(item.numbered) or checkpoint_count(item.store) for item in (train, other)]
    if other is train:
        return list(range(counts[0]))
    if train.store.header and other.store.header:
        headers_and_names = train.store.header, other.store.header, train.name, other.name
        partners = check_comparable(*headers_and_names)
        for message in comparison_notes(*headers_and_names):
            note(message)
        return partners
    if train.numbered.keys() == other.numbered.keys() and (train.numbered or counts == [1, 1]):
        return list(range(counts[0]))
    contents = []
    for item, count in zip((train, other), counts, strict=True):
        listed = f"checkpoints {list(item.numbered)}" if item.numbered else format_count(count, "checkpoint")
        contents.append(f"{item.name} has {listed}")
    raise GradattrError(
        f"The checkpoints cannot be paired: {contents[0]}, but {contents[1]}. Collect both at the same "
        "checkpoints. For other tools' files, write {} in both paths where the checkpoint's number goes."
    )


def _stores_by_checkpoint(opened: _OpenedInput, dim: int) -> list[Store]:
    if opened.numbered:
        return [with_dimension(store, dim) for store in opened.numbered.values()]
    store = with_dimension(opened.store, dim)
    return [store.checkpoint(index) for index in range(checkpoint_count(store))]


def normalize_checkpoint_weights(
    name: str, rates: Sequence[float | None], requested: Sequence[float] | None
) -> tuple[float, ...]:
    """Return checkpoint weights that sum to 1: the `requested` ones, else the learning rates, else equal ones."""
    count = len(rates)
    if requested and (len(requested) != count or not any(requested)):
        raise GradattrError(
            f"--checkpoint-weights needs one weight for each checkpoint, not all 0, and {name} has {count}. "
            "`gradattr info` lists them in order."
        )
    weights = list(requested or [rate for rate in rates if rate is not None])
    if len(weights) < count and any(weights):
        raise GradattrError(
            f"The learning rate is unknown for {count - len(weights)} of the {count} checkpoints of {name}, so they "
            f"cannot be weighted. Give --checkpoint-weights, such as {','.join('1' * count)} for equal weights."
        )
    if not any(weights):
        weights = [1.0] * count
        if count > 1:
            note(
                f"The learning rates of {name} are unknown, so its {count} checkpoints get equal weights. "
                "Give others with --checkpoint-weights."
            )
    relative = [weight / max(weights) for weight in weights]
    return tuple(weight / sum(relative) for weight in relative)


def _shared_dimension(stores: list[Store]) -> int:
    """Return the first projection dimension of the first store that all the others have too."""
    dims_by_store = [available_dims(store) for store in stores]
    for dim in dims_by_store[0]:
        if all(dim in dims for dims in dims_by_store):
            return dim
    contents = (
        f"{store.path} has {', '.join(map(str, dims))}" for store, dims in zip(stores, dims_by_store, strict=True)
    )
    raise GradattrError(f"The dimensions differ: {'; '.join(contents)}. Collect all with the same --proj-dim.")
