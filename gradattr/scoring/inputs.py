"""Opening what is to be scored, and checking that it can be compared."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.store import Store, open_store, require_comparable
from gradattr.store.reader import array_store, offered_dims, with_dimension


@dataclass(frozen=True)
class Inputs:
    """Stores that all hold the dimension `dim`."""

    train: Store
    targets: tuple[Store, ...]
    dim: int


def open_inputs(train: Any, targets: Sequence[Any], dim: int | None) -> Inputs:
    if not targets:
        raise GradattrError("There is nothing to score against. Give one target or more after the training rows.")
    names = [f"target array {number}" for number in range(1, len(targets) + 1)] if targets[1:] else ["the target array"]
    stores = [_open(train, "the training array"), *map(_open, targets, names)]
    first, *rest = stores
    for target in rest:
        if first.header and target.header:
            require_comparable(first.header, target.header, str(first.path), str(target.path))
    dim = dim or _shared_dimension(stores)
    first, *rest = (with_dimension(store, dim) for store in stores)
    if bare := list(dict.fromkeys(str(store.path) for store in stores if store.header is None)):
        note(
            f"No record says how {' or '.join(bare)} was made, so nothing could be checked: "
            "the scores mean something only if both sides share one model and one projection."
        )
    return Inputs(first, tuple(rest), dim)


def _open(source: Any, name: str) -> Store:
    return open_store(source) if isinstance(source, (str, os.PathLike, Store)) else array_store(source, name)


def _shared_dimension(stores: list[Store]) -> int:
    offers = [offered_dims(store) for store in stores]
    for dim in offers[0]:
        if all(dim in offer for offer in offers):
            return dim
    held = (f"{store.path} has {', '.join(map(str, offer))}" for store, offer in zip(stores, offers, strict=True))
    raise GradattrError(f"The dimensions differ: {'; '.join(held)}. Collect all with the same --proj-dim.")
