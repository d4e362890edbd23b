"""Rows of a followed run: a sum of passes, each with the weights and Adam's scale of one snapshot.

row = sqrt(r_final) * sum over snapshots of  rate * g(weights) / r
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.model import LoadedModel, empty_transform
from gradattr.collection.output import Computed
from gradattr.collection.spec import GradientSpec, is_adapter
from gradattr.console import byte_size
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.flags import EMPTY
from gradattr.following.record import SCALE, WEIGHT
from gradattr.gradients.optimizer_state import load_moments
from gradattr.gradients.pieces import Dense
from gradattr.gradients.reducers import Project, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.gradients.transforms.base import Arrays
from gradattr.models import named_weights
from gradattr.models.adapters import brought_values
from gradattr.models.ranks import Ranks
from gradattr.models.sharded import fsdp1_units, gathered, load_mapped, release, set_weight, shape_of
from gradattr.store.serialization import TensorFile
from projectors import Whole

# Rows are summed in memory, a window at a time. Longer ones change the weights less often, and lose more when stopped.
_WINDOW_BATCHES, _WINDOW_BYTES = 64, 1 << 28
_MOST_WHOLE_BYTES = 1 << 31
_LEAST_SCALE = 1.001e-8  # at or below Adam's usual epsilon, it has yet to see a gradient

# One pass over some rows, whose results come to the first rank.
RunPass = Callable[[np.ndarray, Transform | None, Reducer], list[Computed]]


class Following(Transform):
    """The transform of training rows under --follow. `for_targets` is the plain one at the final weights."""

    def __init__(self, spec: GradientSpec, model: LoadedModel, final: Transform | None, ranks: Ranks) -> None:
        if fsdp1_units(model.module):
            raise GradattrError("--follow cannot change the weights of a model under FSDP1. Pass its name or folder.")
        assert spec.followed
        self._spec, self._rows, self._model, self._final, self._ranks = spec, spec.followed, model, final, ranks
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
        seen_RS = ~np.isnan(self._rows.rates_of(examples.hashes[rows]))
        summed = reducer.summable()
        if summed is None and seen_RS.sum(axis=1).max(initial=0) <= 1:
            summed = reducer
        inner = summed or self._whole_gradients()
        rows = rows[np.argsort(seen_RS.argmax(axis=1), kind="stable")]
        sizes = examples.tokens[rows] / (_WINDOW_BATCHES * batch_tokens * self._ranks.count)
        places = np.cumsum(np.maximum(sizes, inner.result_bytes / _WINDOW_BYTES)).astype(int)
        for window in map(np.sort, np.split(rows, np.flatnonzero(np.diff(places)) + 1) if len(rows) else ()):
            totals = {width: np.zeros((len(window), width), np.float32) for width in inner.result_widths}
            losses, counts = np.zeros(len(window)), np.zeros(len(window))
            for scaling, own, rates in self.passes(examples, window):
                for computed in run_pass(own, scaling, inner):
                    at, rates_B1 = window.searchsorted(computed.rows), rates[own.searchsorted(computed.rows), None]
                    for width, total in totals.items():
                        total[at] += rates_B1.astype(np.float32) * computed.vectors[width]
                    losses[at] += computed.losses
                    counts[at] += 1
            if self._ranks.first:
                vectors = totals if summed else self._reduced(window, *totals.values(), reducer=reducer)
                yield Computed(window, vectors, losses / counts)

    def passes(self, examples: Examples, rows: np.ndarray) -> Iterator[tuple[Transform | None, np.ndarray, np.ndarray]]:
        """Loads each snapshot that any of the rows counts at. Gives its transform, those rows, and their rates."""
        for at, rates_R in enumerate(self._rows.rates_of(examples.hashes[rows]).T):
            if (seen_R := ~np.isnan(rates_R)).any():
                if self._loaded is None or self._loaded[0] != at:
                    self._loaded = None
                    self._load_weights(self._rows.snapshots[at])
                    self._loaded = at, self._scaling(self._rows.snapshots[at])
                yield self._loaded[1], rows[seen_R], rates_R[seen_R]

    @contextmanager
    def weights_restored(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._restore()
            self._originals, self._loaded = {}, None

    def _restore(self) -> None:
        release(self._model.module)
        weights = named_weights(self._model.module)
        for name, original in self._originals.items():
            set_weight(weights[name], original)

    def _load_weights(self, snapshot: Path) -> None:
        if snapshot == self._rows.snapshots[-1]:
            self._restore()
            return
        release(self._model.module)
        weights = named_weights(self._model.module)
        for name, value in self._weights_of(snapshot):
            if name not in weights or shape_of(weights[name]) != value.shape:
                raise GradattrError(f"{snapshot} has a weight that the run's final model has not: {name}.")
            if name not in self._originals:
                self._originals[name] = gathered(weights[name]).to("cpu", copy=True)
            set_weight(weights[name], value)

    def _weights_of(self, snapshot: Path) -> Iterable[tuple[str, Tensor]]:
        if snapshot.is_file():
            file = TensorFile(snapshot, "snapshot")
            keys = [key for key in file.entries if key.startswith(WEIGHT)]
            return ((key.removeprefix(WEIGHT), torch.from_numpy(file.read(key))) for key in keys)
        if is_adapter(snapshot):
            return brought_values(self._model.module, str(snapshot)).items()
        return named_weights(load_mapped(replace(self._spec.loading, model=str(snapshot), revision=None))).items()

    def _scaling(self, snapshot: Path) -> Transform | None:
        """sqrt(r_final) / r, times the share of the run's rate that each parameter had."""
        relative = self._rows.relative_rates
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
                f"A followed row's exact length needs its whole gradient, of {byte_size(size)}, and the limit is "
                f"{byte_size(_MOST_WHOLE_BYTES)}. Use --metric dot, which needs no length."
            )
        return Project([Whole(self._model.selection.shapes)])

    def _reduced(self, rows: np.ndarray, gradients_BP: np.ndarray, *, reducer: Reducer) -> dict[int, Any]:
        selection, buffers = self._model.selection, reducer.buffers(len(rows), self._model.device)
        for name, part_BP in selection.split(torch.from_numpy(gradients_BP)).items():
            reducer.add(buffers, name, slice(0, len(rows)), Dense(part_BP.reshape(-1, *selection.shapes[name])))
        return reducer.finish(rows, buffers)()
