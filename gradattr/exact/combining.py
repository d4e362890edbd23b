"""From the scores against each mean of targets to the columns that are ranked."""

from collections.abc import Sequence

import numpy as np

from gradattr.errors import GradattrError
from gradattr.scoring.groups import Groups


def combine(
    scores: np.ndarray, groups: Sequence[Groups], weights: Sequence[float], usable_targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The columns, and each TARGET's own aggregate if there are several. No weights means no aggregate."""
    if not weights:
        columns = np.zeros((len(scores), len(usable_targets)), np.float32)
        columns[:, usable_targets] = scores
        return columns, columns[:, :0]
    parts = np.split(scores, np.cumsum([len(item.names) for item in groups[:-1]], dtype=int), axis=1)
    by_set = np.stack([part.max(axis=1) for part in parts], axis=1)
    with np.errstate(over="ignore"):
        total = (by_set * np.array(weights)).sum(axis=1, keepdims=True).astype(np.float32)
    if np.isinf(total).any():
        raise GradattrError("A score is too large for float32. Use --metric cosine, or smaller --weights.")
    return total, by_set if len(parts) > 1 else by_set[:, :0]
