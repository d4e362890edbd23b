"""The `loss` metric, which ranks training rows by the loss that their store recorded. `audit` uses it too."""

from collections.abc import Iterator

import numpy as np

from gradattr.attribution.from_stores.open_stores import OpenedStores, row_set_of
from gradattr.attribution.score_source import ScoreBlock, ScoreSource, ScoringMethod
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError


def stored_losses(inputs: OpenedStores) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's loss, as a weighted mean over the checkpoints, and whether the row has a loss at all."""
    name, total = inputs.train.name, np.zeros(inputs.train.count)
    usable = np.ones(len(total), bool)
    for checkpoint in inputs.checkpoints:
        rows, header = row_set_of(checkpoint.train, name), checkpoint.train.header
        losses, flags = rows.fact("loss"), rows.fact("flags")
        if header is None or losses is None or flags is None:
            raise GradattrError(
                f"{name} has no record, so its rows' losses are unknown. Use a store that collect wrote."
            )
        if header.features != "gradient":
            raise GradattrError(f"{name} holds hidden states, for which no loss is computed. Collect gradients.")
        usable &= flags & int(EMPTY) == 0
        total += checkpoint.weight * np.where(usable, losses, 0)
    return np.where(usable, total, 0).astype(np.float32), usable


def source_from_row_scores(inputs: OpenedStores, metric: str, scores: np.ndarray, usable: np.ndarray) -> ScoreSource:
    """Wrap an array with one score for each training row as a `ScoreSource` that has no targets."""

    def blocks() -> Iterator[ScoreBlock]:
        yield ScoreBlock(0, scores[:, None], usable, np.empty((len(scores), 0), np.float32))

    return ScoreSource(
        method=ScoringMethod(
            metric=metric, aggregate=None, weights=(), dim=0, checkpoint_weights=inputs.checkpoint_weights
        ),
        train=inputs.train,
        targets=(),
        usable_targets=np.zeros(0, bool),
        blocks=blocks,
        errors=None,
        files=tuple(str(checkpoint.train.path) for checkpoint in inputs.checkpoints),
    )
