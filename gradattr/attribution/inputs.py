"""Opening what is to be scored, checking that it can be compared, and pairing its checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store import PathKind, Store, as_path, comparison_notes, is_npy, kind_of, open_store, require_comparable
from gradattr.store.arrays import numbered_paths
from gradattr.store.reader import (
    array_store,
    checkpoint_count,
    manifest_of,
    offered_dims,
    shard_rows_of,
    with_dimension,
)
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count, note


class CheckpointStores(NamedTuple):
    """The training rows and every TARGET at one checkpoint."""

    weight: float
    train: Store
    targets: tuple[Store, ...]


@dataclass(frozen=True)
class Inputs:
    """Stores that all hold the dimension `dim`. `checkpoints` has those of each checkpoint, unless its weight is 0."""

    train: RowSet
    targets: tuple[RowSet, ...]
    dim: int
    checkpoint_weights: tuple[float, ...]  # they sum to 1
    checkpoints: tuple[CheckpointStores, ...]
    projector: str | None  # its kind, if any record says


class _Opened(NamedTuple):
    name: str
    store: Store
    numbered: dict[int, Store]  # for a path with {} in it, what each checkpoint number gives


def holds_gradients(item: Any) -> bool:
    if isinstance(item, (str, os.PathLike)):
        return is_npy(as_path(item)) or kind_of(item) not in (PathKind.DATA, PathKind.OTHER, PathKind.MISSING)
    return isinstance(item, (Store, np.ndarray))


def open_inputs(
    train: Any, targets: Sequence[Any], dim: int | None, weights: Sequence[float] | None = None, *, strict: bool = True
) -> Inputs:
    """Unless `strict`, checkpoints get equal weights where the learning rate of one is unknown."""
    opened = [_open(train, "the training array")]
    for number, target in enumerate(targets, 1):
        opened.append(_open(target, "the target array" if len(targets) == 1 else f"target array {number}"))
    first = opened[0]
    partners = [_partners(first, other) for other in opened]
    dim = dim or _shared_dimension([item.store for item in opened])
    members = [_members(item, dim) for item in opened]
    if bare := list(dict.fromkeys(item.name for item in opened if targets and item.store.header is None)):
        note(
            f"No record says how {' or '.join(bare)} was made, so nothing could be checked: "
            "the scores mean something only if both sides share one model and one projection."
        )
    header = first.store.header
    rates = [item.learning_rate for item in header.checkpoints] if header else [None] * len(members[0])
    if None in rates and not strict:
        weights = [1.0] * len(rates)
    shares = checkpoint_shares(first.name, rates, weights)
    paired = zip(*([own[at] for at in order] for own, order in zip(members, partners, strict=True)), strict=True)
    checkpoints = [
        CheckpointStores(share, stores[0], stores[1:]) for share, stores in zip(shares, paired, strict=True) if share
    ]
    sides = [row_set_of(own[-1], item.name) for own, item in zip(members, opened, strict=True)]
    projector = next((item.store.header.projection.kind for item in opened if item.store.header), None)
    return Inputs(sides[0], tuple(sides[1:]), dim, shares, tuple(checkpoints), projector)


def row_set_of(store: Store, name: str) -> RowSet:
    identity, rows = manifest_of(store), shard_rows_of(store)
    if not identity or not rows:
        return RowSet(name, len(store))
    return RowSet(
        name,
        len(store),
        data=identity.header.data,
        facts=store.facts,
        hashes=lambda: rows.column("hash"),
        made_by=identity.to_json(),
        read_fact=rows.column,
    )


def _open(source: Any, name: str) -> _Opened:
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
        return _Opened(str(source), first, numbered)
    store = open_store(source) if isinstance(source, (str, os.PathLike, Store)) else array_store(source, name)
    return _Opened(str(store.path), store, {})


def _partners(train: _Opened, other: _Opened) -> list[int]:
    """For each of TRAIN's checkpoints, which of the other's it is."""
    counts = [len(item.numbered) or checkpoint_count(item.store) for item in (train, other)]
    if other is train:
        return list(range(counts[0]))
    if train.store.header and other.store.header:
        sides = train.store.header, other.store.header, train.name, other.name
        partners = require_comparable(*sides)
        for message in comparison_notes(*sides):
            note(message)
        return partners
    if train.numbered.keys() == other.numbered.keys() and (train.numbered or counts == [1, 1]):
        return list(range(counts[0]))
    held = [
        f"{item.name} has "
        + (f"checkpoints {list(item.numbered)}" if item.numbered else format_count(count, "checkpoint"))
        for item, count in zip((train, other), counts, strict=True)
    ]
    raise GradattrError(
        f"The checkpoints cannot be paired: {held[0]}, but {held[1]}. Both sides need the same ones, "
        "known from their records or from the number that {} stands for in both paths."
    )


def _members(opened: _Opened, dim: int) -> list[Store]:
    if opened.numbered:
        return [with_dimension(store, dim) for store in opened.numbered.values()]
    store = with_dimension(opened.store, dim)
    return [store.checkpoint(at) for at in range(checkpoint_count(store))]


def checkpoint_shares(name: str, rates: Sequence[float | None], given: Sequence[float] | None) -> tuple[float, ...]:
    count = len(rates)
    if given and (len(given) != count or not any(given)):
        raise GradattrError(
            f"--checkpoint-weights needs one weight for each checkpoint, not all 0, and {name} has {count}. "
            "`gradattr info` lists them in order."
        )
    weights = list(given or [rate for rate in rates if rate is not None])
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
    offers = [offered_dims(store) for store in stores]
    for dim in offers[0]:
        if all(dim in offer for offer in offers):
            return dim
    held = (f"{store.path} has {', '.join(map(str, offer))}" for store, offer in zip(stores, offers, strict=True))
    raise GradattrError(f"The dimensions differ: {'; '.join(held)}. Collect all with the same --proj-dim.")
