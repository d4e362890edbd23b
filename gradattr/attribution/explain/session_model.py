"""`SessionModel`, which keeps the model of a `Session` loaded and checks that it is the one that made the store."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from gradattr.attribution.exact.tokenized_rows import retokenize_training_rows
from gradattr.attribution.explain.session_rows import check_has_gradient, read_training_row
from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.follow.snapshots import Following
from gradattr.collection.header import make_header, projection_of
from gradattr.collection.loaded_model import LoadedModel, load_transform, open_model
from gradattr.collection.objective import check_objective
from gradattr.collection.probe import take_probe
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import ObjectiveOptions, WorkOptions
from gradattr.data import Examples, Rows
from gradattr.data.fingerprints import tokenizer_fingerprint
from gradattr.errors import GradattrError
from gradattr.gradients.transforms import Transform
from gradattr.models.distributed.ranks import ONE_PROCESS
from gradattr.models.distributed.sharded import parallel_mode_of
from gradattr.store.compare import probe_differences
from gradattr.store.source_rows import RowSet


class SessionModel:
    """A store's model and tokenizer, ready to compute gradients for one call after another.

    A model that was loaded by name stays open until `close`. A model object belongs to the caller, who may use it
    between calls, so each call opens it, checks it again and restores it afterwards.
    """

    def __init__(self, spec: GradientSpec, work: WorkOptions, name: str, target_objective: ObjectiveOptions) -> None:
        assert spec.like_header
        _check_autograd_enabled()
        if parallel_mode_of(spec.loading.model) in ("fsdp", "zero"):
            raise GradattrError("A session runs in one process, and this model is sharded. Pass its name or folder.")
        (self._spec,) = specs_by_checkpoint(spec)
        self.header, self.name = spec.like_header, name
        self.row_tokenizer = ModelTokenizer(self._spec.loading)
        self._is_callers_model = not isinstance(self._spec.loading.model, str)
        self.row_objective, self.target_objective = spec.objective, target_objective
        target_objective.check_objective_options("target_")
        self._row_transform: Transform | None = None
        self._followed_rows: Examples | None = None
        with ExitStack() as stack:
            self._collector = stack.enter_context(open_collector(self._spec.for_targets(target_objective), work))
            self._probe = take_probe(self._collector.model, self._collector.backend.forward)
            self._check_matches_store(spec.gradient.seed)
            # A model that was loaded by name stays open. The caller's model is restored now and reopened per call.
            self._cleanup = ExitStack() if self._is_callers_model else stack.pop_all()
            # `finalize` also runs at exit, before Python tears down the modules that the cleanup needs.
            self.close = weakref.finalize(self, self._cleanup.close)

    def _check_matches_store(self, seed: int) -> None:
        """Raise unless gradients from this model, tokenizer and projection are comparable with the store's."""
        collector = self._collector
        data = self.header.data | {
            "tokenizer": tokenizer_fingerprint(self.row_tokenizer.tokenizer),
            "vocabulary": self.row_tokenizer.vocabulary_record,
        }
        checkpoint = collector.model.checkpoint_with(collector.transform, self._probe)
        projection = projection_of(collector.projectors, seed)
        header = make_header(collector.spec, collector.model, [checkpoint], projection, data, {}, {})
        collector.spec.check_like(header)

    def tokenize(self, rows: Rows) -> Examples:
        return self.row_tokenizer(rows, self._spec.tokens)

    def tokenize_targets(self, rows: Rows, cleanup: ExitStack) -> Examples:
        """Tokenize targets, and check that they suit the target objective. `cleanup` closes the result."""
        targets = cleanup.enter_context(self.tokenize(rows))
        check_objective(self._spec, self.target_objective, targets, "target_")
        return targets

    @contextmanager
    def collector(self) -> Iterator[Collector]:
        """Yield the collector to use for one call."""
        _check_autograd_enabled()
        previous = self._collector
        if not self._is_callers_model:
            # The caller's autocast would change the precision that was checked.
            with torch.autocast(previous.model.device.type, enabled=False):
                yield previous
            return
        with open_model(previous.spec, ONE_PROCESS) as model:
            if model.checkpoint != previous.model.checkpoint:
                raise GradattrError(
                    f"The model's weights or adapter have changed since the session began, so it no longer fits "
                    f"{self.name}. Restore them, or collect the training rows again."
                )
            if _model_structure(model) != _model_structure(previous.model):
                self._collector = Collector(previous.spec, model, previous.transform, previous.work, ONE_PROCESS)
            self._check_probe(model)
            if fused := self._collector.backend.fused:
                fused.forget()
            yield self._collector

    def _check_probe(self, model: LoadedModel) -> None:
        """Raise if the model's outputs on a fixed input differ from those at the start of the session."""
        probe = take_probe(model, self._collector.backend.forward)
        if lines := probe_differences(self._probe, probe, self.name, "this call"):
            remedy = "Undo that, or collect the training rows again."
            raise GradattrError("\n".join(["The model has changed since the session began:", *lines, remedy]))

    def training_row(self, train: RowSet, row: int, data: Any) -> Examples:
        """Return one training row, tokenized.

        If its tokens come from a recorded run, the first call tokenizes all rows in order to match them with that run.
        """
        check_has_gradient(train, row)
        if not (self._spec.follow or self._spec.uses_recorded_rows):
            return read_training_row(train, row, data, self.tokenize)
        if self._followed_rows is None:
            self._spec, self._followed_rows = retokenize_training_rows(
                self._spec, self.row_tokenizer, train, data, "data= when the session starts", self._cleanup
            )
            self.row_objective = self._spec.objective
        return self._followed_rows.take(np.array([row]))

    def row_transform(self) -> Transform | None:
        """Return the transform for training rows. Call `training_row` first.

        Only explanations need the optimizer's moments or the recorded run, so those are loaded here on first use.
        """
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


def _model_structure(model: LoadedModel) -> tuple[Any, ...]:
    """Return what a collector depends on, so that it can be rebuilt when that changes.

    For example, a fresh LoRA adapter gets new layers each time it is attached.
    """
    parameter_ids = [id(parameter) for parameter in model.selection.parameters.values()]
    return model.selection.locations, parameter_ids, model.device, model.dtype


def _check_autograd_enabled() -> None:
    if torch.is_inference_mode_enabled():
        raise GradattrError("Gradients cannot be taken inside torch.inference_mode(). Use the session outside it.")
