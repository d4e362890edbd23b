"""Computes the rows of a followed run, with one pass over the rows for each snapshot of the run's weights.

    row = sqrt(r_final) * sum over its pieces and their snapshots of  learning rate * gradient(weights) / r

Here r is Adam's denominator at a snapshot, and a piece is a sequence that the model was trained on (see
`pieces.py`). In array names, S is snapshots, B is rows, and P is pieces, or in a gradient or scale the numbers of a
parameter.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.follow.snapshot_files import MIN_DENOMINATOR, read_denominators, read_weights
from gradattr.collection.loaded_model import LoadedModel, empty_transform
from gradattr.collection.output import Computed, Output, OutputThread
from gradattr.collection.spec import GradientSpec
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.pieces import Dense
from gradattr.gradients.reducers import ProjectionReducer, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.gradients.transforms.base import Arrays
from gradattr.models import named_weights
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import (
    fsdp1_units,
    full_shape,
    gather_weight,
    reshard,
    set_weight,
)
from gradattr.utils.console import format_bytes
from projectors import Whole

# Rows are summed in memory, a window at a time. A larger one swaps weights less often, but loses more if interrupted.
_WINDOW_BATCHES, _WINDOW_BYTES = 64, 1 << 28
_MAX_GRADIENT_BYTES = 1 << 31

RunRows = Callable[[Examples, np.ndarray, Transform | None, Reducer, Output], None]  # this is `Collector.run`


class Following(Transform):
    """The transform of the training rows under --follow. `final` is the ordinary one, at the final weights.

    The collector recognizes this class and hands its loop over to `run`, because the weights have to change on the
    way.
    """

    def __init__(self, spec: GradientSpec, model: LoadedModel, final: Transform | None, ranks: Ranks) -> None:
        if fsdp1_units(model.module):
            raise GradattrError("--follow cannot change the weights of a model under FSDP1. Pass its name or folder.")
        assert spec.followed
        self._spec, self._followed, self._model, self._final, self._ranks = spec, spec.followed, model, final, ranks
        self.pieces = spec.followed.pieces
        self.fingerprint = final.fingerprint if final else None
        self._loaded: tuple[int, Transform | None] | None = None
        self._originals: dict[str, Tensor] = {}

    def for_targets(self) -> Transform | None:
        return self._final

    def attachments(self, *, keep: bool) -> Arrays:
        return self._final.attachments(keep=keep) if self._final else {}

    def run(
        self,
        run_rows: RunRows,
        examples: Examples,
        rows: np.ndarray,
        reducer: Reducer,
        results: OutputThread,
        batch_tokens: int,
    ) -> None:
        """Compute the first rank's `rows` and put them into `results`. All ranks must call this."""
        ranks = self._ranks
        rows, batch_tokens = ranks.broadcast((rows, batch_tokens))
        rows = rows[examples.flags[rows] & int(EMPTY) == 0]
        numbers, row_indices = self.pieces.of(examples, rows)
        passes_per_row = np.bincount(row_indices, (~np.isnan(self.pieces.rates_PS[numbers])).sum(axis=1))
        # A projection of a sum is the sum of the projections. For a reducer that is not linear, such as one that
        # needs a gradient's norm, whole gradients are summed first, unless no row has more than one term.
        summable = reducer.summable()
        if summable is None and passes_per_row.max(initial=0) <= 1:
            summable = reducer
        pass_reducer = summable or self._whole_gradients()
        with self.weights_restored():
            for window in self._windows(examples, rows, batch_tokens, pass_reducer.result_bytes):
                ranks.run_on_first(lambda: results.wait(1))
                totals, losses = self._sum_pieces(run_rows, examples, window, pass_reducer)
                if ranks.first:
                    vectors = totals if summable else self._reduce(window, *totals.values(), reducer=reducer)
                    results.put([Computed(window, vectors, losses)])
        ranks.run_on_first(lambda: results.wait(0))

    def _windows(self, examples: Examples, rows: np.ndarray, batch_tokens: int, row_bytes: int) -> list[np.ndarray]:
        """Split the rows into windows. Rows with the same first snapshot go together, so weights are swapped less."""
        if not len(rows):
            return []
        numbers, row_indices = self.pieces.of(examples, rows)
        first_pieces = numbers[row_indices.searchsorted(np.arange(len(rows)))]
        first_snapshots = (~np.isnan(self.pieces.rates_PS[first_pieces])).argmax(axis=1)
        order = np.argsort(first_snapshots, kind="stable")
        tokens = np.bincount(row_indices, self.pieces.examples.tokens[numbers], len(rows))[order]
        window_tokens = _WINDOW_BATCHES * batch_tokens * self._ranks.count
        window_numbers = np.cumsum(np.maximum(tokens / window_tokens, row_bytes / _WINDOW_BYTES)).astype(int)
        boundaries = np.flatnonzero(np.diff(window_numbers)) + 1
        return [np.sort(window) for window in np.split(rows[order], boundaries)]

    def passes(self, pieces: np.ndarray) -> Iterator[tuple[Transform | None, np.ndarray, np.ndarray]]:
        """Load each snapshot at which any of the pieces counts, and yield its transform, those pieces and their rates.

        Call this inside `weights_restored`.
        """
        for snapshot, rates_P in enumerate(self.pieces.rates_PS[pieces].T):
            seen_P = ~np.isnan(rates_P)
            if seen_P.any():
                if self._loaded is None or self._loaded[0] != snapshot:
                    self._loaded = None  # frees the previous snapshot's scale first
                    self._load_weights(self._followed.snapshots[snapshot])
                    self._loaded = snapshot, self._scaling(snapshot)
                yield self._loaded[1], pieces[seen_P], rates_P[seen_P]

    def _sum_pieces(
        self, run_rows: RunRows, examples: Examples, rows: np.ndarray, reducer: Reducer
    ) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """Return the rows' summed vectors, keyed by width, and each row's mean loss over its snapshots."""
        pieces = self.pieces
        numbers, row_indices = pieces.of(examples, rows)
        row_of_piece = dict(zip(numbers.tolist(), row_indices.tolist(), strict=True))
        totals = {width: np.zeros((len(rows), width), np.float32) for width in reducer.result_widths}
        losses, counts = np.zeros(len(rows)), np.zeros(len(rows))
        for scaling, seen, rates in self.passes(np.sort(numbers)):
            output = Output("")
            run_rows(pieces.examples, seen, scaling, reducer, output)
            for computed in output.results:
                for index, piece in enumerate(computed.rows.tolist()):
                    row, rate = row_of_piece[piece], np.float32(rates[seen.searchsorted(piece)])
                    for width, total in totals.items():
                        total[row] += rate * computed.vectors[width][index]
                    losses[row] += pieces.loss_weights[piece] * computed.losses[index]
                    counts[row] += pieces.loss_counts[piece]
        return totals, losses / np.maximum(counts, 1)

    @contextmanager
    def weights_restored(self) -> Iterator[None]:
        """Put the final weights back into the model when the block ends."""
        try:
            yield
        finally:
            self._restore()
            self._originals, self._loaded = {}, None

    def _restore(self) -> None:
        reshard(self._model.module)
        weights = named_weights(self._model.module)
        for name, original in self._originals.items():
            set_weight(weights[name], original)

    def _load_weights(self, snapshot: Path) -> None:
        if snapshot == self._followed.snapshots[-1]:
            self._restore()
            return
        reshard(self._model.module)
        weights = named_weights(self._model.module)
        for name, value in read_weights(snapshot, self._model.module, self._spec.loading):
            if name not in weights or full_shape(weights[name]) != value.shape:
                raise GradattrError(f"{snapshot} has a weight that the run's final model does not have: {name}.")
            if name not in self._originals:
                self._originals[name] = gather_weight(weights[name]).to("cpu", copy=True)
            set_weight(weights[name], value)

    def _scaling(self, number: int) -> Transform | None:
        """Build a snapshot's transform: sqrt(r_final) / r, times each parameter's relative learning rate."""
        snapshot, relative = self._followed.snapshots[number], self._followed.relative_rates[number]
        if self._final is None and set(relative.values()) <= {1}:
            return None
        scaling = empty_transform(replace(self._spec.gradient, transform="adam-scale"), self._model, self._ranks)
        names = list(self._model.selection.shapes)
        denominator = read_denominators(snapshot, self._model.module, names) if self._final else None
        for name, size in self._model.selection.sizes.items():
            scale_1P = torch.ones(1, size)
            if self._final and denominator:
                scale_1P = self._final.state[name].cpu()
                # Where Adam had seen no gradient yet, dividing by its epsilon would let one weight outweigh all.
                if (snapshot_denominator := denominator(name)) is not None:
                    scale_1P = torch.where(
                        snapshot_denominator.view(1, -1) > MIN_DENOMINATOR,
                        1 / (scale_1P * snapshot_denominator.view(1, -1)),
                        scale_1P,
                    )
            scaling.state[name] = scale_1P * relative.get(name, 1)
        return scaling

    def _whole_gradients(self) -> Reducer:
        if (size := 4 * self._model.selection.numel) > _MAX_GRADIENT_BYTES:
            raise GradattrError(
                f"A followed row's exact norm needs its whole gradient, of {format_bytes(size)}, and the limit is "
                f"{format_bytes(_MAX_GRADIENT_BYTES)}. Use --metric dot, which needs no norm."
            )
        return ProjectionReducer([Whole(self._model.selection.shapes)])

    def _reduce(self, rows: np.ndarray, gradients_BP: np.ndarray, *, reducer: Reducer) -> dict[int, Any]:
        """Pass whole gradients, which were summed on the CPU, through the reducer."""
        selection, buffers = self._model.selection, reducer.buffers(len(rows), self._model.device)
        for name, part_BP in selection.split(torch.from_numpy(gradients_BP)).items():
            reducer.add(buffers, name, slice(0, len(rows)), Dense(part_BP.reshape(-1, *selection.shapes[name])))
        return reducer.finish(rows, buffers)()
