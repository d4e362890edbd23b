"""Each training row's loss, which every store of gradients records."""

from collections.abc import Iterator

import numpy as np

from gradattr.attribution.inputs import Inputs, row_set_of
from gradattr.attribution.source import Method, ScoreBlock, ScoreSource
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError


def stored_losses(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean over the checkpoints, and for each row whether it has one."""
    name, total = inputs.train.name, np.zeros(inputs.train.count)
    usable = np.ones(len(total), bool)
    for checkpoint in inputs.checkpoints:
        side, header = row_set_of(checkpoint.train, name), checkpoint.train.header
        losses, flags = side.fact("loss"), side.fact("flags")
        if header is None or losses is None or flags is None:
            raise GradattrError(
                f"{name} has no record, so its rows' losses are unknown. Use a store that collect wrote."
            )
        if header.features != "gradient":
            raise GradattrError(f"{name} holds hidden states, for which no loss is computed. Collect gradients.")
        usable &= flags & int(EMPTY) == 0
        total += checkpoint.weight * np.where(usable, losses, 0)
    return np.where(usable, total, 0).astype(np.float32), usable


def with_one_score(inputs: Inputs, metric: str, scores: np.ndarray, usable: np.ndarray) -> ScoreSource:
    """For scores that need no target."""

    def blocks() -> Iterator[ScoreBlock]:
        yield ScoreBlock(0, scores[:, None], usable, np.empty((len(scores), 0), np.float32))

    return ScoreSource(
        method=Method(metric=metric, aggregate=None, weights=(), dim=0, checkpoint_weights=inputs.checkpoint_weights),
        train=inputs.train,
        targets=(),
        usable_targets=np.zeros(0, bool),
        blocks=blocks,
        errors=None,
        files=tuple(str(checkpoint.train.path) for checkpoint in inputs.checkpoints),
    )
