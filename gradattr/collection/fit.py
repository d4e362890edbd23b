"""The fit of a transform: taken from the run that is resumed, or made, and the same on every rank."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from gradattr.collection.collector import Collector, PassFailed
from gradattr.collection.output import Output
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.reducers import Reducer
from gradattr.gradients.transforms import FitInputs, Transform
from gradattr.gradients.transforms.base import Arrays
from gradattr.models.names import input_embedding
from gradattr.models.ranks import Ranks
from gradattr.store import Header, earlier_fit


class FittedSet(NamedTuple):
    out: str
    examples: Examples
    header: Callable[[str | None], Header]  # from the fit's fingerprint


def fit_for(collector: Collector, sets: Sequence[FittedSet], *, overwrite: bool) -> Arrays:
    """As an earlier run of the first set or another of its parts fitted it, or else fitted now."""
    ranks, first = collector.ranks, sets[0]

    def earlier(own: FittedSet) -> Arrays | None:
        header = own.header(None)
        with ranks.all_or_none():
            return earlier_fit(own.out, header, own.examples.hashes, overwrite) if ranks.first else None

    # The targets' place is looked at too, so that it is not refused only once the fit is made.
    found, *_ = map(earlier, sets)
    if ranks.broadcast(found is None):
        made = _fit(collector, first.examples)
        return _broadcast(earlier(first) or made, ranks)  # another part may have been quicker
    # A series probes its loss_fn at the first checkpoint, and is fitted at the last, before any change has shown.
    if overwrite and collector.spec.loss_fn and len(first.header(None).checkpoints) > 1:
        del found
        return _broadcast(_fit(collector, first.examples), ranks)
    return _broadcast(found or {}, ranks)


def _fit(collector: Collector, examples: Examples) -> Arrays:
    """The first rank's fit. Sharded ranks run the same rows beside it, since it needs their weights."""
    ranks, model, options = collector.ranks, collector.model, collector.spec.gradient
    usable = np.flatnonzero(examples.flags & int(EMPTY) == 0)
    if not len(usable):
        raise GradattrError(
            f"--transform {options.transform} cannot be fitted: no row has a token that carries a loss."
        )

    def run(rows: np.ndarray, transform: Transform | None, reducer: Reducer, title: str) -> None:
        while True:
            try:
                return collector.run(examples, rows, transform, reducer, Output(title), split=False)
            except PassFailed:
                reducer.reset()

    vocabulary_sizes = {collector.backend.forward.vocabulary, input_embedding(model.module).num_embeddings}
    inputs = FitInputs(model.selection, vocabulary_sizes, model.device, usable, options, run)
    with nullcontext() if ranks.sharded else ranks.all_or_none():
        return Transform.by_name[options.transform].fit(inputs) if ranks.sharded or ranks.first else {}


def _broadcast(arrays: Arrays, ranks: Ranks) -> Arrays:
    """A fit differs with rounding, so every rank must have the very same. It is too large to pickle."""
    if ranks.count == 1:
        return arrays
    shared = {}
    for key, (shape, dtype) in ranks.broadcast({key: (own.shape, own.dtype) for key, own in arrays.items()}).items():
        tensor = torch.tensor(arrays[key]) if ranks.first else torch.from_numpy(np.empty(shape, dtype))
        dist.broadcast(tensor, 0, group=ranks.control)
        shared[key] = tensor.numpy()
    return shared
