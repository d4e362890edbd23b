"""Fits a preconditioner (K-FAC or EK-FAC) for `collect`, or loads the one that an interrupted run saved.

The result is called a fit. All ranks and all parts of a store must use exactly the same one.
"""

from collections.abc import Sequence
from contextlib import nullcontext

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
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.names import input_embedding
from gradattr.store.fit import find_stored_fit
from gradattr.store.header import Header


def load_or_fit(collector: Collector, sets: Sequence[tuple[str, Examples, Header]], *, overwrite: bool) -> Arrays:
    """Return the fit that is saved with the first set, which has the training rows, or else fit one on those rows.

    Each set is given as its output path, its rows and its header.
    """
    ranks, (_, training_rows, training_header) = collector.ranks, sets[0]

    def load_saved(out: str, examples: Examples, header: Header) -> Arrays | None:
        with ranks.share_errors():
            return find_stored_fit(out, header, examples.hashes, overwrite) if ranks.first else None

    saved = load_saved(*sets[0])
    for targets in sets[1:]:
        load_saved(*targets)  # if their output path cannot be used, say so before the slow fit
    if ranks.broadcast(saved is None):
        fit = _fit(collector, training_rows)
        return _broadcast(load_saved(*sets[0]) or fit, ranks)  # another part may have saved one meanwhile
    # A series is fitted at its last checkpoint, but a changed loss_fn is only detected later, at its first.
    if overwrite and collector.spec.loss_fn and len(training_header.checkpoints) > 1:
        del saved
        return _broadcast(_fit(collector, training_rows), ranks)
    return _broadcast(saved or {}, ranks)


def _fit(collector: Collector, examples: Examples) -> Arrays:
    """Fit on the first rank. Sharded ranks run the same rows alongside, because it needs their weights."""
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
    with nullcontext() if ranks.sharded else ranks.share_errors():
        return Transform.by_name[options.transform].fit(inputs) if ranks.sharded or ranks.first else {}


def _broadcast(arrays: Arrays, ranks: Ranks) -> Arrays:
    """Send the first rank's arrays to all ranks. They go as tensors, because they are too large to pickle."""
    if ranks.count == 1:
        return arrays
    shared = {}
    layout = ranks.broadcast({key: (array.shape, array.dtype) for key, array in arrays.items()})
    for key, (shape, dtype) in layout.items():
        tensor = torch.tensor(arrays[key]) if ranks.first else torch.from_numpy(np.empty(shape, dtype))
        dist.broadcast(tensor, 0, group=ranks.control)
        shared[key] = tensor.numpy()
    return shared
