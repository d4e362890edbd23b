"""The model, the data and the folder, checked against each other and ready for retraining."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.train import EvaluateOptions, OutputOptions, TrainOptions
from gradattr.data import Examples, open_rows
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import bm25, draw
from gradattr.evaluation.evaluation_folder import CHECKPOINT, EvaluationFolder
from gradattr.evaluation.measuring import Measurer, has_loss
from gradattr.evaluation.retraining import Retrainer
from gradattr.models import choose_device
from gradattr.models.fingerprint import (
    adapter_fingerprint,
    combine_digests,
    files_identity,
    variant,
    weights_fingerprint,
)
from gradattr.models.load import with_default_dtype
from gradattr.models.ranks import Ranks
from gradattr.training.checkpoints import lost_weights
from gradattr.training.loop import training_context
from gradattr.training.optimizer import require_optimizer
from gradattr.training.schedule import BatchSchedule
from gradattr.training.train import resolved, settings_of
from gradattr.utils.console import format_count, note

_OTHER_ROWS = 128


@dataclass(frozen=True)
class ExperimentData:
    """All that is read before the model is loaded."""

    options: TrainOptions
    pattern: str | None  # of the parameters that are trained, unless they are all or the adapter's
    train: Examples
    targets: Examples
    rows: np.ndarray  # those that carry a loss
    row_tokenizer: ModelTokenizer
    measurer: Measurer

    def records(self) -> dict[str, Any]:
        return {"data": self.train.record(), "target": self.targets.record() | {"rows": len(self.targets)}}

    def usable_targets(self) -> np.ndarray:
        return has_loss(self.targets)


@dataclass(frozen=True)
class Experiment:
    sets: ExperimentData
    retrainer: Retrainer
    truth: EvaluationFolder

    def keep_untrained(self) -> None:
        if not self.truth.has("start"):
            self.retrainer.reset()
            self._keep("start", self.sets.rows[:0])

    def keep_baselines(self, *, trained: bool) -> None:
        """With `trained`, hidden states are those of the model trained on all rows, which is kept as a checkpoint."""
        sets, retrainer, truth = self.sets, self.retrainer, self.truth
        self.keep_untrained()
        if trained and (not truth.has("all") or not truth.has("baselines") or lost_weights(truth.folder / CHECKPOINT)):
            truth.files.check("all.npz", "baselines.npz")
            note(f"Training on all {format_count(len(sets.rows), 'row')}, for {truth.folder / CHECKPOINT}.")
            settings = settings_of(sets.options, sets.train, None, 1)
            settings["params"] = sets.pattern or settings["params"]
            with retrainer.trained_and_saved(
                sets.rows, truth.folder / CHECKPOINT, settings, sets.row_tokenizer.tokenizer
            ):
                self._keep("all", sets.rows)
                self._keep_scores()
        elif not truth.has("baselines"):
            retrainer.reset()
            self._keep_scores()

    def keep_runs(self, runs: Mapping[str, tuple[np.ndarray, int]], *, zero_weight: bool = False) -> None:
        """Train those that are missing. Each has its rows, and the number of its repeat."""
        missing = [name for name in runs if not self.truth.has(name)]
        self.truth.files.check(*(f"{name}.npz" for name in missing))
        if missing:
            note(
                f"Training {format_count(len(missing), 'model')}; {len(runs) - len(missing):,} are in {self.truth.folder}."
            )
        for name in tqdm(missing, "retraining", unit=" models", delay=2, leave=False):
            self.retrainer.train(*runs[name], zero_weight=zero_weight)
            self._keep(name, *runs[name])

    def _keep(self, name: str, rows: np.ndarray, repeat: int = 0) -> None:
        options = self.sets.options
        results = self.sets.measurer.measure(
            self.retrainer.model, options.loading.dtype, (options.seed + repeat) % 2**32
        )
        self.truth.write(name, rows=rows, **results)

    def _keep_scores(self) -> None:
        self.truth.write(
            "baselines", bm25=bm25(self.sets.train, self.sets.targets), hidden=self.retrainer.hidden_cosines()
        )


@contextmanager
def read_sets(options: EvaluateOptions, given: set[str], truth: EvaluationFolder) -> Iterator[ExperimentData]:
    training = options.training
    pattern = None if training.params in (None, "full", "lora") else training.params
    passed_on = {item.name: getattr(training, item.name) for item in dataclasses.fields(training)}
    passed_on |= {key: getattr(options, key) for key in ("data", "out", "seed", "loading", "rows", "tokens")}
    passed_on["output"] = OutputOptions(snapshots=passed_on.pop("snapshots"))
    passed_on["params"] = None if pattern else training.params
    # A folder that exists keeps its precision.
    begun = truth.record.get("settings", {})
    passed_on["loading"] = dataclasses.replace(options.loading, dtype=options.loading.dtype or begun.get("dtype"))
    chosen = resolved(TrainOptions(**passed_on))
    chosen = dataclasses.replace(chosen, loading=with_default_dtype(chosen.loading))
    if pattern and chosen.trains_adapter:
        raise GradattrError("Under an adapter, the whole adapter is trained. Drop --params, or merge the adapter.")
    chosen.require_used(given)
    require_optimizer(chosen.optim)
    rows = open_rows(options.data, options.rows)
    row_tokenizer = ModelTokenizer(chosen.loading)
    with ExitStack() as stack:
        measurer = Measurer.open(options, row_tokenizer, stack)
        train = stack.enter_context(row_tokenizer(rows, options.tokens))
        usable = BatchSchedule(train, chosen).rows
        if truth.measure == "removal":
            measurer = with_training_rows(measurer, train, usable, options.seed, stack)
        assert measurer.targets is not None
        yield ExperimentData(chosen, pattern, train, measurer.targets, usable, row_tokenizer, measurer)


def with_training_rows(measurer: Measurer, train: Examples, rows: np.ndarray, seed: int, stack: ExitStack) -> Measurer:
    """Some of these training `rows` stand in for a missing --other, which stands in for a missing --target."""
    other = stack.enter_context(train.take(rows_for_other(rows, seed))) if measurer.other is None else measurer.other
    return Measurer(other if measurer.targets is None else measurer.targets, other, measurer.sampler)


def rows_for_other(rows: np.ndarray, seed: int) -> np.ndarray:
    """The training rows whose loss is measured where no --other is given."""
    return draw(rows, _OTHER_ROWS, seed, 2**31)


@contextmanager
def open_experiment(
    sets: ExperimentData, truth: EvaluationFolder, extra: dict[str, Any], facts: dict[str, Any]
) -> Iterator[Experiment]:
    """`extra` joins the settings that must not change, and `facts` is only recorded."""
    options = sets.options
    ranks = Ranks(None, 0, 1, choose_device(options.loading.device))
    by_content = ("model", "revision", "adapter")
    settings = {k: v for k, v in settings_of(options, sets.train, None, 1).items() if k not in by_content}
    settings |= {"params": sets.pattern or settings["params"], "attention": options.loading.attention}
    settings |= sets.measurer.identity() | json.loads(json.dumps(extra))
    settings["identity"] = files_identity(options.loading, weights=False)
    with ExitStack() as stack:
        stack.enter_context(truth.claimed())
        truth.files.check(truth.RECORD)
        saved = truth.record.get("settings")
        if saved:  # before the model is loaded in vain
            truth.require_settings(saved, settings)
        stack.enter_context(training_context(ranks.device, truth))
        retrainer = Retrainer(options, sets.pattern, ranks, sets.train, sets.targets)
        model = retrainer.model
        weights = {"weights": weights_fingerprint(model)}
        settings["model"] = combine_digests(variant(model) | weights)
        earlier = combine_digests(variant(model, of_text=False) | weights)
        if saved and saved.get("model") == earlier:
            settings["model"] = earlier
        settings["adapter"] = adapter_fingerprint(model)
        if saved:
            truth.require_settings(saved, settings)
        truth.write_record({"measure": truth.measure, "settings": settings} | sets.records() | facts)
        yield Experiment(sets, retrainer, truth)
