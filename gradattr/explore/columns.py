"""Some targets' scores over all training rows, without holding those of every target."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.scoring.scores import Scores, kept_matrix, source_of
from gradattr.store.shard import spans

# Columns that take more than this together are fetched in several passes.
MAX_FETCHED_BYTES = 256_000_000


def checked_target(scores: Scores, target: Any) -> int:
    count = math.prod(scores.shape[1:])
    if not isinstance(target, (int, np.integer)) or not 0 <= target < count:
        raise GradattrError(f"There is no target {target!r:.40}: these scores have 0 to {count - 1}.")
    return int(target)


def score_blocks(scores: Scores) -> Iterator[tuple[slice, np.ndarray]]:
    """Training rows in order, with their [rows, columns] scores. Large ones are computed again."""
    if (matrix := kept_matrix(scores)) is not None:
        return ((slice(start, stop), matrix[start:stop]) for start, stop in spans(*matrix.shape))
    blocks = source_of(scores)[0].blocks()
    return ((slice(block.start, block.start + len(block.scores)), block.scores) for block in blocks)


def score_columns(scores: Scores, targets: list[int]) -> Iterator[np.ndarray]:
    step = max(1, MAX_FETCHED_BYTES // (4 * scores.shape[0]))
    for first in range(0, len(targets), step):
        wanted = targets[first : first + step]
        columns = np.empty((len(wanted), scores.shape[0]), np.float32)
        for rows, block in score_blocks(scores):
            columns[:, rows] = block[:, wanted].T
        yield from columns
