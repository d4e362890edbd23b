"""The rows that a session works on: a typed target, one training row read again, and the store in memory."""

import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradattr.collection.tokenizer import tokenize_some
from gradattr.config.data import RowOptions
from gradattr.data import Examples, Rows, open_rows, rows_from_objects
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.store import (
    CheckpointRows,
    PathKind,
    RowBlock,
    ShardRows,
    Store,
    kind_of,
    manifest_of,
    shard_rows_of,
    spans,
)
from gradattr.store.source_rows import RowSet, SourceRows

# A larger store is read from disk for each question.
MAX_KEPT_BYTES = 2_000_000_000


def target_rows(target: Any, prompt: str | None, reply: str | None, weight_column: str | None) -> Rows:
    if target is None and isinstance(prompt, str) and isinstance(reply, str):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        return rows_from_objects([{"messages": turns}])
    if target is None or prompt is not None or reply is not None:
        raise GradattrError("Give either prompt= and reply=, both as text, or a target: one row, a list or a file.")
    if isinstance(target, Store):
        raise GradattrError("A session computes its targets' gradients itself. Give the rows, not their store.")
    one_row = isinstance(target, Mapping) and not type(target).__name__.endswith("DatasetDict")
    return open_rows(
        [dict(target)] if one_row else target,
        RowOptions(weight_column=weight_column),
        prefix="target_" if weight_column else "",
    )


def is_store(given: Any) -> bool:
    if isinstance(given, (str, os.PathLike)):
        return kind_of(given) in (PathKind.STORE, PathKind.RECORDED_ARRAY)
    return isinstance(given, Store)


def row_number(train: RowSet, row: Any) -> int:
    """Takes an item of `Scores.top` too."""
    try:
        number = operator.index(getattr(row, "row", row))
    except TypeError:
        number = -1
    if isinstance(row, bool) or not 0 <= number < train.count:
        raise GradattrError(
            f"The rows of {train.name} are numbered 0 to {train.count - 1}, and {row!r:.60} is not one."
        )
    return number


def require_gradient(train: RowSet, row: int) -> None:
    assert train.facts
    if train.facts(np.array([row])).flags[0] & int(EMPTY):
        raise GradattrError(f"Row {row} of {train.name} has no gradient, so it has no score to explain.")


def training_row(train: RowSet, row: int, data: Any, tokenized: Callable[[Rows], Examples]) -> Examples:
    """Only this row is tokenized, and it must come out with the very tokens and labels that were collected."""
    assert train.facts and train.hashes
    facts = train.facts(np.array([row]))
    rows = SourceRows(train, data, "data= when the session starts").rows
    if (found := tokenize_some(rows, facts.origin, train.hashes()[[row]], tokenized)) is not None:
        return found
    raise GradattrError(
        f"Row {row} of the data does not have the tokens and labels that {train.name} was collected from. "
        "Start the session with the data= and tokenizer= of that time."
    )


class _KeptRows(ShardRows):
    def __init__(self, rows: ShardRows, dim: int) -> None:
        super().__init__(rows.shards, rows.count)
        self._kept = RowBlock(np.empty((rows.count, dim), np.float32), np.empty(rows.count), np.empty(rows.count))
        for start, stop in spans(rows.count, dim):
            for whole, part in zip(self._kept, rows.block(dim, start, stop), strict=True):
                whole[start:stop] = part

    def block(self, dim: int, start: int, stop: int) -> RowBlock:
        # Copies, since a reader may take a block for its own.
        return RowBlock(*(whole[start:stop].copy() for whole in self._kept))


def in_memory(store: Store, dim: int) -> Store:
    """The same store, for reading this dimension alone."""
    rows = shard_rows_of(store)
    if rows is None or 4 * len(store) * dim > MAX_KEPT_BYTES:
        return store
    return Store(store.path, [CheckpointRows(_KeptRows(rows, dim))], manifest_of(store))
