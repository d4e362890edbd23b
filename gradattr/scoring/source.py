"""What a way of scoring hands on to be ranked, listed and saved. Nothing after this knows of stores or models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradattr.store import RowFacts, Store
from gradattr.store.reader import identity_of, shard_rows_of


class ScoreBlock(NamedTuple):
    start: int
    scores: np.ndarray  # float32 [rows, columns]
    usable: np.ndarray  # for each row, whether it has a gradient and so may be ranked
    by_set: np.ndarray  # float32 [rows, sets]: each TARGET's aggregate, if there are several, else no columns


@dataclass(frozen=True)
class Side:
    """The training rows, or one TARGET. Of a bare array, only the name and the count are known."""

    name: str
    count: int
    data: dict[str, Any] | None = None  # the record of the data, as in a header
    facts: Callable[[np.ndarray], RowFacts] | None = None
    hashes: Callable[[], np.ndarray] | None = None
    made_by: dict[str, Any] | None = None  # its store's identity, for records and reports

    def texts(self, rows: np.ndarray) -> list[str]:
        return self.facts(rows).preview if self.facts else [""] * len(rows)

    def origins(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Which record of the data each row, or each of these, came from. The chunks of a document share one."""
        rows = np.arange(self.count) if rows is None else rows
        return self.facts(rows).origin if self.facts else rows


@dataclass(frozen=True, kw_only=True)
class Method:
    metric: str
    aggregate: str | None
    weights: tuple[float, ...]  # one for each TARGET, if there is an aggregate
    dim: int
    checkpoint_weights: tuple[float, ...] = (1.0,)
    damping: float | None = None
    group_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreSource:
    """Has a column for each target row, or a single one with an aggregate or with no targets."""

    method: Method
    train: Side
    targets: tuple[Side, ...]
    usable_targets: np.ndarray  # for each row of all TARGETs, whether it has a gradient
    blocks: Callable[[], Iterator[ScoreBlock]]  # every training row in order; may be called again
    # From row numbers, column numbers and those [rows, columns] scores to their standard errors. 0 means exact.
    errors: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None
    files: tuple[str, ...] = ()  # that were read, and that --out must never replace
    exact: np.ndarray | bool = False  # whether the model gave all scores, or the [n, 2] rows and columns that it gave
    rounding: float = 0.0  # the largest error of a training row kept as codes, over its norm

    @property
    def shape(self) -> tuple[int, ...]:
        per_target = self.targets and not self.method.aggregate
        return (self.train.count, len(self.usable_targets)) if per_target else (self.train.count,)

    @property
    def usable_columns(self) -> np.ndarray:
        return self.usable_targets if len(self.shape) == 2 else np.ones(1, bool)


def side_of(store: Store, name: str) -> Side:
    identity, rows = identity_of(store), shard_rows_of(store)
    if not identity or not rows:
        return Side(name, len(store))
    return Side(name, len(store), identity.header.data, store.facts, lambda: rows.column("hash"), identity.to_json())
