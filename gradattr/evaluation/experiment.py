"""The model, the data and the folder, checked against each other and ready for retraining."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from gradattr.collection.tokeniser import Tokeniser
from gradattr.console import counted, note
from gradattr.data import Examples, open_rows
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import bm25, draw
from gradattr.evaluation.folder import CHECKPOINT, EvaluationFolder
from gradattr.evaluation.retraining import Retrainer
from gradattr.flags import EMPTY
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
from gradattr.options.train import EvaluateOptions, OutputOptions, TrainOptions
from gradattr.sampling.prompts import read_prompts
from gradattr.sampling.replies import Sampler
from gradattr.store import array_digest
from gradattr.training.loop import training_on
from gradattr.training.optimizer import require_optimizer
from gradattr.training.run import resolved, settings_of
from gradattr.training.schedule import BatchSchedule

_OTHER_ROWS = 128


@dataclass(frozen=True)
class ExperimentData:
    """All that is read before the model is loaded."""

    options: TrainOptions
    pattern: str | None  # of the parameters that are trained, unless they are all or the adapter's
    train: Examples
    targets: Examples
    rows: np.ndarray  # those that carry a loss
    tokeniser: Tokeniser
    sampler: Sampler | None  # with a judge
    other: Examples | None  # for removal; it stands for the targets too, if there are none

    def records(self) -> dict[str, Any]:
        return {"data": self.train.record(), "target": self.targets.record() | {"rows": len(self.targets)}}

    def usable_targets(self) -> np.ndarray:
        return self.targets.flags & int(EMPTY) == 0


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
        if trained and not (truth.has("all") and truth.has("baselines") and (truth.folder / CHECKPOINT).is_dir()):
            note(f"Training on all {counted(len(sets.rows), 'row')}, for {truth.folder / CHECKPOINT}.")
            settings = settings_of(sets.options, sets.train, None, 1)
            settings["params"] = sets.pattern or settings["params"]
            with retrainer.trained_and_saved(sets.rows, truth.folder / CHECKPOINT, settings, sets.tokeniser.tokenizer):
                self._keep("all", sets.rows)
                self._keep_scores()
        elif not truth.has("baselines"):
            retrainer.reset()
            self._keep_scores()

    def keep_runs(self, runs: Mapping[str, tuple[np.ndarray, int]], *, zero_weight: bool = False) -> None:
        """Train those that are missing. Each has its rows, and the number of its repeat."""
        missing = [name for name in runs if not self.truth.has(name)]
        if missing:
            note(f"Training {counted(len(missing), 'model')}; {len(runs) - len(missing):,} are in {self.truth.folder}.")
        for name in tqdm(missing, "retraining", unit=" models", delay=2, leave=False):
            self.retrainer.train(*runs[name], zero_weight=zero_weight)
            self._keep(name, *runs[name])

    def _keep(self, name: str, rows: np.ndarray, repeat: int = 0) -> None:
        sets, more = self.sets, dict[str, Any]()
        losses = self.retrainer.losses(sets.targets)
        if not np.isfinite(losses[self.sets.usable_targets()]).all():
            raise GradattrError("A target's loss is not finite. Lower --lr, or use --dtype float32.")
        if sets.other is not None:
            more["other"] = losses if sets.other is sets.targets else self.retrainer.losses(sets.other)
        if sets.sampler:
            more["replies"] = np.array(json.dumps(self.retrainer.replies(sets.sampler, repeat)))
        self.truth.write(name, rows=rows, losses=losses, **more)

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
    target_rows = None if options.target is None else open_rows(options.target, options.target_rows, prefix="target_")
    tokeniser, sampler, other = Tokeniser(chosen.loading), None, None
    if options.judging.given:
        column, sampling = options.judging.answer_column, options.sampling
        source = options.target if sampling.prompts is None else sampling.prompts
        prompts = read_prompts(source, options.target_rows, {column: "--answer-column"} if column else {})
        sampler = Sampler(prompts, tokeniser, options.target_tokens, sampling, greedy=bool(column))
    with ExitStack() as stack:
        train = stack.enter_context(tokeniser(rows, options.tokens))
        usable = BatchSchedule(train, chosen).rows
        if options.other is not None:
            other = stack.enter_context(
                tokeniser(open_rows(options.other, dataclasses.replace(options.rows, limit=None)), options.tokens)
            )
        elif truth.measure == "removal":
            other = stack.enter_context(train.take(rows_for_other(usable, options.seed)))
        targets = other if target_rows is None else stack.enter_context(tokeniser(target_rows, options.target_tokens))
        assert targets is not None
        yield ExperimentData(chosen, pattern, train, targets, usable, tokeniser, sampler, other)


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
    settings |= {"target": array_digest(sets.targets.hashes)} | json.loads(json.dumps(extra))
    settings |= {"replies": sets.sampler and sets.sampler.identity}
    settings |= {"other": None if sets.other is None else array_digest(sets.other.hashes)}
    settings["identity"] = files_identity(options.loading, weights=False)
    with ExitStack() as stack:
        stack.enter_context(truth.claimed())
        saved = truth.record.get("settings")
        if saved:  # before the model is loaded in vain
            truth.require_settings(saved, settings)
        stack.enter_context(training_on(ranks.device, truth))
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
