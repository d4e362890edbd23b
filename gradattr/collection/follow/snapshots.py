"""Rows of a followed run: a sum of passes, each with the weights and Adam's scale of one snapshot.

row = sqrt(r_final) * sum over its pieces and their snapshots of  rate * g(weights) / r
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.loaded_model import LoadedModel, empty_transform
from gradattr.collection.output import Computed
from gradattr.collection.spec import GradientSpec
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import load_moments
from gradattr.gradients.pieces import Dense
from gradattr.gradients.reducers import Project, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.gradients.transforms.base import Arrays
from gradattr.models import adapter_folder, named_weights
from gradattr.models.adapters import saved_adapter_values
from gradattr.models.ranks import Ranks
from gradattr.models.sharded import fsdp1_units, gather_weight, load_mapped, reshard, set_weight, shape_of
from gradattr.store.serialization import TensorFile
from gradattr.training.record.run_record import SCALE, WEIGHT
from gradattr.utils.console import format_bytes
from projectors import Whole

# Rows are summed in memory, a window at a time. Longer ones change the weights less often, and lose more when stopped.
_WINDOW_BATCHES, _WINDOW_BYTES = 64, 1 << 28
_MOST_WHOLE_BYTES = 1 << 31
_LEAST_SCALE = 1.001e-8  # at or below Adam's usual epsilon, it has yet to see a gradient

# One pass over some of the examples, whose results come to the first rank.
RunPass = Callable[[np.ndarray, Transform | None, Reducer, Examples], list[Computed]]


class Following(Transform):
    """The transform of training rows under --follow. `for_targets` is the plain one at the final weights."""

    def __init__(self, spec: GradientSpec, model: LoadedModel, final: Transform | None, ranks: Ranks) -> None:
        if fsdp1_units(model.module):
            raise GradattrError("--follow cannot change the weights of a model under FSDP1. Pass its name or folder.")
        assert spec.followed
        self._spec, self._rows, self._model, self._final, self._ranks = spec, spec.followed, model, final, ranks
        self.pieces = spec.followed.pieces
        self.fingerprint = final.fingerprint if final else None
        self._loaded: tuple[int, Transform | None] | None = None
        self._originals: dict[str, Tensor] = {}

    def for_targets(self) -> Transform | None:
        return self._final

    def attachments(self, *, keep: bool) -> Arrays:
        return self._final.attachments(keep=keep) if self._final else {}

    def results(
        self, examples: Examples, rows: np.ndarray, reducer: Reducer, batch_tokens: int, run_pass: RunPass
    ) -> Iterator[Computed]:
        """Within `weights_restored`, on all ranks with the same rows. A row's loss is its mean over its snapshots."""
        rows = rows[examples.flags[rows] & int(EMPTY) == 0]
        pieces = self.pieces
        numbers, owners = pieces.of(examples, rows)
        seen_PS = ~np.isnan(pieces.rates_PS[numbers])
        summed = reducer.summable()
        if summed is None and np.bincount(owners, seen_PS.sum(axis=1)).max(initial=0) <= 1:
            summed = reducer
        inner = summed or self._whole_gradients()
        # Rows that begin at the same snapshot share a window, so that the weights change seldom.
        order = np.argsort(seen_PS.argmax(axis=1)[owners.searchsorted(np.arange(len(rows)))], kind="stable")
        tokens = np.bincount(owners, pieces.examples.tokens[numbers], len(rows))[order]
        sizes = tokens / (_WINDOW_BATCHES * batch_tokens * self._ranks.count)
        places = np.cumsum(np.maximum(sizes, inner.result_bytes / _WINDOW_BYTES)).astype(int)
        for window in map(np.sort, np.split(rows[order], np.flatnonzero(np.diff(places)) + 1) if len(rows) else ()):
            totals, losses = self._sum_pieces(examples, window, inner, run_pass)
            if self._ranks.first:
                vectors = totals if summed else self._reduced(window, *totals.values(), reducer=reducer)
                yield Computed(window, vectors, losses)

    def passes(self, pieces: np.ndarray) -> Iterator[tuple[Transform | None, np.ndarray, np.ndarray]]:
        """Loads each snapshot that any of the pieces counts at. Gives its transform, those pieces, and their rates."""
        for snapshot, rates_P in enumerate(self.pieces.rates_PS[pieces].T):
            if (seen_P := ~np.isnan(rates_P)).any():
                if self._loaded is None or self._loaded[0] != snapshot:
                    self._loaded = None
                    self._load_weights(self._rows.snapshots[snapshot])
                    self._loaded = snapshot, self._scaling(snapshot)
                yield self._loaded[1], pieces[seen_P], rates_P[seen_P]

    def _sum_pieces(
        self, examples: Examples, rows: np.ndarray, reducer: Reducer, run_pass: RunPass
    ) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The rows' results by their width, and their losses."""
        pieces = self.pieces
        numbers, owners = pieces.of(examples, rows)
        owner_of = dict(zip(numbers.tolist(), owners.tolist(), strict=True))
        totals = {width: np.zeros((len(rows), width), np.float32) for width in reducer.result_widths}
        losses, counts = np.zeros(len(rows)), np.zeros(len(rows))
        for scaling, seen, rates in self.passes(np.sort(numbers)):
            for computed in run_pass(seen, scaling, reducer, pieces.examples):
                for index, piece in enumerate(computed.rows.tolist()):
                    row, rate = owner_of[piece], np.float32(rates[seen.searchsorted(piece)])
                    for width, total in totals.items():
                        total[row] += rate * computed.vectors[width][index]
                    losses[row] += pieces.loss_weights[piece] * computed.losses[index]
                    counts[row] += pieces.loss_counts[piece]
        return totals, losses / np.maximum(counts, 1)

    @contextmanager
    def weights_restored(self) -> Iterator[None]:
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
        if snapshot == self._rows.snapshots[-1]:
            self._restore()
            return
        reshard(self._model.module)
        weights = named_weights(self._model.module)
        for name, value in self._weights_of(snapshot):
            if name not in weights or shape_of(weights[name]) != value.shape:
                raise GradattrError(f"{snapshot} has a weight that the run's final model has not: {name}.")
            if name not in self._originals:
                self._originals[name] = gather_weight(weights[name]).to("cpu", copy=True)
            set_weight(weights[name], value)

    def _weights_of(self, snapshot: Path) -> Iterable[tuple[str, Tensor]]:
        if snapshot.is_file():
            file = TensorFile(snapshot, "snapshot")
            keys = [key for key in file.entries if key.startswith(WEIGHT)]
            return ((key.removeprefix(WEIGHT), torch.from_numpy(file.read(key))) for key in keys)
        if adapter := adapter_folder(snapshot):
            return saved_adapter_values(self._model.module, str(adapter)).items()
        return named_weights(load_mapped(replace(self._spec.loading, model=str(snapshot), revision=None))).items()

    def _scaling(self, number: int) -> Transform | None:
        """sqrt(r_final) / r, times the share of the run's rate that each parameter had."""
        snapshot, relative = self._rows.snapshots[number], self._rows.relative_rates[number]
        if self._final is None and set(relative.values()) <= {1}:
            return None
        scaling = empty_transform(replace(self._spec.gradient, transform="adam-scale"), self._model, self._ranks)
        denominator = self._denominators(snapshot) if self._final else None
        for name, size in self._model.selection.sizes.items():
            scale_1P = torch.ones(1, size)
            if self._final and denominator:
                scale_1P = self._final.state[name].cpu()
                # Where Adam had seen no gradient yet, dividing by its epsilon would let one weight outweigh all.
                if (own := denominator(name)) is not None:
                    scale_1P = torch.where(own.view(1, -1) > _LEAST_SCALE, 1 / (scale_1P * own.view(1, -1)), scale_1P)
            scaling.state[name] = scale_1P * relative.get(name, 1)
        return scaling

    def _denominators(self, snapshot: Path) -> Callable[[str], Tensor | None]:
        """By a parameter's name. A snapshot has none for a parameter that Adam had not stepped on."""
        if snapshot.is_dir():
            moments = load_moments(snapshot, self._model.module, list(self._model.selection.shapes))
            return lambda name: moments[name].denominator()
        file = TensorFile(snapshot, "snapshot")
        return lambda name: torch.from_numpy(file.read(SCALE + name)) if SCALE + name in file.entries else None

    def _whole_gradients(self) -> Reducer:
        if (size := 4 * self._model.selection.numel) > _MOST_WHOLE_BYTES:
            raise GradattrError(
                f"A followed row's exact length needs its whole gradient, of {format_bytes(size)}, and the limit is "
                f"{format_bytes(_MOST_WHOLE_BYTES)}. Use --metric dot, which needs no length."
            )
        return Project([Whole(self._model.selection.shapes)])

    def _reduced(self, rows: np.ndarray, gradients_BP: np.ndarray, *, reducer: Reducer) -> dict[int, Any]:
        selection, buffers = self._model.selection, reducer.buffers(len(rows), self._model.device)
        for name, part_BP in selection.split(torch.from_numpy(gradients_BP)).items():
            reducer.add(buffers, name, slice(0, len(rows)), Dense(part_BP.reshape(-1, *selection.shapes[name])))
        return reducer.finish(rows, buffers)()
