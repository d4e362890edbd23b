"""The model of a store, checked by content and ready for one call after another."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from gradattr.attribution.exact.examples import training_rows_again
from gradattr.attribution.explain.rows import require_gradient, training_row
from gradattr.collection.checkpoints import at_each_checkpoint
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.follow.snapshots import Following
from gradattr.collection.header import make_header, projection_of
from gradattr.collection.loaded_model import LoadedModel, load_transform, open_model
from gradattr.collection.objective import require_objective
from gradattr.collection.probe import take_probe
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import ObjectiveOptions, WorkOptions
from gradattr.data import Examples, Rows
from gradattr.data.fingerprints import tokenizer_fingerprint
from gradattr.errors import GradattrError
from gradattr.gradients.transforms import Transform
from gradattr.models.ranks import ONE_PROCESS
from gradattr.models.sharded import engine_of
from gradattr.store import probe_differences
from gradattr.store.source_rows import RowSet


class SessionModel:
    """A model loaded by name stays frozen. The caller's is theirs between calls, so each call checks it again."""

    def __init__(self, spec: GradientSpec, work: WorkOptions, name: str, target_objective: ObjectiveOptions) -> None:
        assert spec.like_header
        _require_gradients()
        if engine_of(spec.loading.model) in ("fsdp", "zero"):
            raise GradattrError("A session runs in one process, and this model is sharded. Pass its name or folder.")
        (self._spec,) = at_each_checkpoint(spec)
        self.header, self.name = spec.like_header, name
        self.row_tokenizer = ModelTokenizer(self._spec.loading)
        self._live = not isinstance(self._spec.loading.model, str)
        self.row_objective, self.target_objective = spec.objective, target_objective
        target_objective.require_consistent("target_")
        self._row_transform: Transform | None = None
        self._followed_rows: Examples | None = None
        with ExitStack() as stack:
            self._collector = own = stack.enter_context(open_collector(self._spec.for_targets(target_objective), work))
            record = self.header.data | {"tokenizer": tokenizer_fingerprint(self.row_tokenizer.tokenizer)}
            record["vocabulary"] = self.row_tokenizer.vocabulary_record
            self._probe = take_probe(own.model, own.backend.forward)
            checkpoints = [own.model.checkpoint_with(own.transform, self._probe)]
            projection = projection_of(own.projectors, spec.gradient.seed)
            own.spec.require_like(make_header(own.spec, own.model, checkpoints, projection, record, {}, {}))
            # A session that is never closed must be unwound before Python, on exit, takes its modules apart.
            self._cleanup = ExitStack() if self._live else stack.pop_all()
            self.close = weakref.finalize(self, self._cleanup.close)

    def tokenized(self, rows: Rows) -> Examples:
        return self.row_tokenizer(rows, self._spec.tokens)

    def tokenized_targets(self, rows: Rows) -> Examples:
        with ExitStack() as on_failure:
            targets = on_failure.enter_context(self.tokenized(rows))
            require_objective(self._spec, self.target_objective, targets, "target_")
            on_failure.pop_all()
        return targets

    @contextmanager
    def collector(self) -> Iterator[Collector]:
        _require_gradients()
        before = self._collector
        if not self._live:
            # The caller's autocast would change the precision that was checked.
            with torch.autocast(before.model.device.type, enabled=False):
                yield before
            return
        with open_model(before.spec, ONE_PROCESS) as model:
            if model.checkpoint != before.model.checkpoint:
                raise GradattrError(
                    f"The model's weights or adapter have changed since the session began, so it no longer fits "
                    f"{self.name}. Restore them, or collect the training rows again."
                )
            if _layout(model) != _layout(before.model):
                self._collector = Collector(before.spec, model, before.transform, before.work, ONE_PROCESS)
            self._require_same_probe(model)
            if fused := self._collector.backend.fused:
                fused.forget()
            yield self._collector

    def _require_same_probe(self, model: LoadedModel) -> None:
        """The probe from the start of the session was checked against the store's, and is from this machine."""
        probe = take_probe(model, self._collector.backend.forward)
        if lines := probe_differences(self._probe, probe, self.name, "this call"):
            remedy = "Undo that, or collect the training rows again."
            raise GradattrError("\n".join(["The model has changed since the session began:", *lines, remedy]))

    def training_row(self, train: RowSet, row: int, data: Any) -> Examples:
        """Only this row is tokenized, unless a run's record supplies the tokens and must be matched with all rows."""
        require_gradient(train, row)
        if not (self._spec.follow or self._spec.uses_recorded_rows):
            return training_row(train, row, data, self.tokenized)
        if self._followed_rows is None:
            self._spec, self._followed_rows = training_rows_again(
                self._spec, self.row_tokenizer, train, data, "data= when the session starts", self._cleanup
            )
            self.row_objective = self._spec.objective
        return self._followed_rows.take(np.array([row]))

    def row_transform(self) -> Transform | None:
        """After `training_row`. Scoring never needs Adam's moments or a run, so they are loaded on first use."""
        if self._spec.followed:
            return Following(self._spec, self._collector.model, self._collector.transform, ONE_PROCESS)
        if self._spec.gradient.transform == self._collector.spec.gradient.transform:
            return self._collector.transform
        if self._row_transform is None:
            transform = load_transform(self._spec, self._collector.model, ONE_PROCESS)
            if transform and transform.fingerprint != self.header.checkpoints[0].optimizer:
                raise GradattrError(
                    f"This is not the optimizer state that {self.name} was made with. "
                    "Start the session with optimizer_state= naming that checkpoint."
                )
            self._row_transform = transform
        return self._row_transform


def _layout(model: LoadedModel) -> tuple[Any, ...]:
    """What a collector is built on. A fresh adapter has new layers each time that it is attached."""
    return model.selection.places, list(map(id, model.selection.parameters.values())), model.device, model.dtype


def _require_gradients() -> None:
    if torch.is_inference_mode_enabled():
        raise GradattrError("Gradients cannot be taken inside torch.inference_mode(). Use the session outside it.")
