"""Computes cosine and dot scores of a large store at about the speed at which its bytes can be read.

Rows are read, checked against their checksums and multiplied with the targets in chunks that fit in the CPU's cache.
All scores have the precision of float32, with one exception. A 1-bit store is first multiplied with targets that were
rounded to about 8 bits, which changes a score by about a fiftieth of its standard error. The rows for which even that
could matter are then multiplied again in full.
"""

import numpy as np

from gradattr.attribution.from_stores.kernels import (
    FULL_BITS,
    MAX_PACKED_TARGETS,
    Kernel,
    choose_kernel,
    integer_kernel,
)
from gradattr.attribution.from_stores.similarity import row_scales, scale_products
from gradattr.store.number_formats import Float32, Int1, RowBlock, rescale_extreme_rows, row_norms
from gradattr.store.shard import Shard, ShardRows

_MAX_ROUNDING = 0.02  # the largest rounding error of a target, relative to its norm
_MARGIN = 7  # a rounded score is taken to be within this many standard deviations of the full one
# A standard error shrinks to 0 as the cosine nears 1, so rows that are more like a target than this are scored in full.
_MAX_ROUNDED_COSINE = 0.5


class StoreScan:
    """Scores ranges of a store's rows against fixed targets. Several threads may call it at once.

    Args:
        targets: All targets, after `rescale_extreme_rows`.
        normalize: True for cosines, and false for dot products.
        device: The torch device to multiply on, or None to use the CPU without torch.
        listed: How many rows at each end of a target's ranking must be scored in full, or None for all rows.
    """

    def __init__(
        self, rows: ShardRows, dim: int, targets: RowBlock, normalize: bool, device: str | None, listed: int | None
    ) -> None:
        self._rows, self._dim, self._targets, self._normalize = rows, dim, targets, normalize
        self._listed = listed or 1
        self._format = rows.shards[0].vectors[dim].number_format
        self._kernel = choose_kernel(self._format, targets.values, device)
        self._rounded_kernel = None
        is_packed = not device and len(targets.values) <= MAX_PACKED_TARGETS
        if listed is not None and is_packed and isinstance(self._format, Int1):
            self._rounded_kernel = _rounded_kernel(self._format, targets.values)

    def __call__(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the float64 [rows, targets] scores of these rows, and the rows' norms."""
        scores, norms = np.empty((stop - start, len(self._targets.norms))), np.empty(stop - start)
        for shard, first, last in self._rows.pieces(start, stop):
            positions = shard.rows[first:last] - start
            scores[positions], norms[positions] = self._score_piece(shard, first, last)
        return scores, norms

    def _score_piece(self, shard: Shard, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        # Rounding saves nothing if a good part of the rows would have to be scored again.
        rounded_kernel = self._rounded_kernel if last - first > 16 * self._listed else None
        kernel = rounded_kernel or self._kernel
        chunks = [(start, min(start + kernel.chunk_rows, last)) for start in range(first, last, kernel.chunk_rows)]
        block = self._multiply(shard, chunks, kernel)
        products = block.values
        if rounded_kernel and len(rows := self._rows_to_score_in_full(block, rounded_kernel)):
            single_rows = [(row, row + 1) for row in (first + rows).tolist()]
            products[rows] = self._multiply(shard, single_rows, self._kernel).values
        return scale_products(products, block, self._targets, self._normalize), block.norms

    def _multiply(self, shard: Shard, ranges: list[tuple[int, int]], kernel: Kernel) -> RowBlock:
        """Return the rows in these ranges of a shard, with their products in place of their values."""
        blocks = shard.read(self._dim, ranges)
        if isinstance(self._format, Float32):  # the other formats store values of a safe size
            blocks = map(rescale_extreme_rows, blocks)
        results = [(kernel.multiply(values), scales, norms) for values, scales, norms in blocks]
        return RowBlock(*map(np.concatenate, zip(*results, strict=True)))

    def _rows_to_score_in_full(self, block: RowBlock, kernel: Kernel) -> np.ndarray:
        """Return the rows that are very like or unlike a target, or that may be listed. `block` is from `_multiply`.

        A row can be at an end of the whole ranking only if it is at that end of its own block.
        """
        assert kernel.errors is not None
        rows = np.flatnonzero(block.norms > 0)
        if len(rows) <= 2 * self._listed:
            return rows
        columns = self._targets.norms > 0
        products, factors = block.values[rows][:, columns], row_scales(block, self._normalize)[rows, None]
        cosines = products * row_scales(block, unit=True)[rows, None] * row_scales(self._targets, unit=True)[columns]
        needed = np.abs(cosines) > _MAX_ROUNDED_COSINE
        margins = _MARGIN * factors * kernel.errors[columns] / 2  # every stored number is 1/2 or -1/2
        for scores in (products * factors, -products * factors):
            cutoffs = np.partition(scores - margins, -self._listed, axis=0)[-self._listed]
            needed |= scores + margins >= cutoffs
        return rows[needed.any(axis=1)]


def _rounded_kernel(number_format: Int1, targets: np.ndarray) -> Kernel | None:
    """Return a kernel with few enough bits to be fast, and enough for `_MAX_ROUNDING`, if there is such a kernel."""
    limits = _MAX_ROUNDING * row_norms(targets)
    for bits in range(8, FULL_BITS - 4, 3):
        kernel = integer_kernel(number_format, targets, bits)
        if np.all(kernel.errors <= limits):
            return kernel
    return None
