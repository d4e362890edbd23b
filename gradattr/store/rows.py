"""Shards, in whatever order they were written, read as one run of rows."""

from collections.abc import Sequence

import numpy as np

from gradattr.store.facts import FACT_TYPES, RowFacts, unpack_texts
from gradattr.store.numbers import Block
from gradattr.store.shard import Shard


class ShardRows:
    """The shards must cover all `count` rows. Where two hold a row, the later one is read."""

    def __init__(self, shards: Sequence[Shard], count: int) -> None:
        self.shards, self.count, self.checkpoint = shards, count, shards[0].checkpoint
        self._first = np.array([shard.rows[0] for shard in shards])
        self._last = np.array([shard.rows[-1] for shard in shards])

    def block(self, dim: int, start: int, stop: int) -> Block:
        block = Block(np.empty((stop - start, dim), np.float32), np.empty(stop - start), np.empty(stop - start))
        near = np.flatnonzero((self._first < stop) & (self._last >= start))
        for shard in (self.shards[at] for at in near.tolist()):
            first, last = shard.span(start, stop)
            if first == last:
                continue
            values, scales, norms = shard.read(dim, first, last)
            values = shard.vectors[dim].as_float32(values, dim)
            if len(near) == 1:
                return Block(values, scales, norms)
            places = shard.rows[first:last] - start
            block.values[places], block.scales[places], block.norms[places] = values, scales, norms
        return block

    def column(self, name: str) -> np.ndarray:
        result = np.empty(self.count, self.shards[0].tensors.entries[name].dtype)
        for shard in self.shards:
            result[shard.rows] = shard.tensors.read(name)
        return result

    def facts(self, rows: np.ndarray) -> RowFacts:
        columns = {name: np.empty(len(rows), dtype) for name, dtype in FACT_TYPES.items()}
        previews = np.empty(len(rows), object)
        for shard in self.shards:
            positions = np.minimum(shard.rows.searchsorted(rows), len(shard.rows) - 1)
            held = shard.rows[positions] == rows
            if held.any():
                read = shard.tensors.read
                for name, column in columns.items():
                    column[held] = read(name)[positions[held]]
                previews[held] = np.array(unpack_texts(read("preview"), read("preview_end"), positions[held]), object)
        return RowFacts(**columns, preview=previews.tolist())
