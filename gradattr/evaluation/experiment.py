"""Sets up the retraining that `evaluate lds`, `selection` and `removal` share.

`read_experiment_data` tokenizes the data without loading the model. `open_experiment` then loads the model, checks
that the output folder was made with the same settings, and returns an `Experiment`, which trains the missing models.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.train import EvaluateOptions, OutputOptions, TrainOptions
from gradattr.data import Examples, open_rows
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import bm25
from gradattr.evaluation.evaluation_folder import CHECKPOINT, SPECIAL_TOKENS_KEY, EvaluationFolder
from gradattr.evaluation.measuring import Measurer, has_loss
from gradattr.evaluation.methods import run_name
from gradattr.evaluation.retraining import Retrainer
from gradattr.models import choose_device
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.fingerprint import (
    adapter_fingerprint,
    combine_digests,
    files_identity,
    variant,
    weights_fingerprint,
)
from gradattr.models.load import with_default_dtype
from gradattr.training.checkpoints import first_damaged_model_file
from gradattr.training.loop import training_context
from gradattr.training.schedule import BatchSchedule
from gradattr.training.train import check_extras_installed, resolved, run_settings
from gradattr.utils.console import format_count, note, progress


@dataclass(frozen=True)
class ExperimentData:
    """The options and tokenized data of an experiment, which are read before the model is loaded."""

    options: TrainOptions
    pattern: str | None  # matches the trained parameters; None if the whole model or adapter is trained
    train: Examples
    targets: Examples
    rows: np.ndarray  # the numbers of the training rows that have a loss
    row_tokenizer: ModelTokenizer
    measurer: Measurer

    def records(self) -> dict[str, Any]:
        return {"data": self.train.record(), "target": self.targets.record() | {"rows": len(self.targets)}}

    def usable_targets(self) -> np.ndarray:
        return has_loss(self.targets)


@dataclass(frozen=True)
class Experiment:
    """A loaded model that is retrained on subsets of the rows, and the folder that caches the results."""

    data: ExperimentData
    retrainer: Retrainer
    cache: EvaluationFolder

    def measure_untrained(self) -> None:
        """Measure the model before any training, under the name "start"."""
        if not self.cache.has("start"):
            self.retrainer.reset()
            self._measure_and_save("start", self.data.rows[:0])

    def compute_baselines(self, *, trained: bool) -> None:
        """Save the scores of the BM25 and hidden-state baselines.

        With `trained`, the hidden states come from a model trained on all rows, which is also saved as a checkpoint.
        """
        data, retrainer, cache = self.data, self.retrainer, self.cache
        self.measure_untrained()
        if trained and (
            not cache.has("all") or not cache.has("baselines") or first_damaged_model_file(cache.folder / CHECKPOINT)
        ):
            cache.check("all.npz", "baselines.npz", CHECKPOINT)
            note(f"Training on all {format_count(len(data.rows), 'row')}, for {cache.folder / CHECKPOINT}.")
            settings = run_settings(data.options, data.train, None, 1)
            settings["params"] = data.pattern or settings["params"]
            retrainer.train_and_save(cache.folder / CHECKPOINT, settings, data.row_tokenizer.tokenizer)
            self._measure_and_save("all", data.rows)
            self._save_baseline_scores()
        elif not cache.has("baselines"):
            retrainer.reset()
            self._save_baseline_scores()

    def train_missing(self, runs: Mapping[str, tuple[np.ndarray, int]], *, zero_weight: bool = False) -> None:
        """Train and measure the models that are not cached. `runs` maps each name to its rows and repeat number."""
        missing = [name for name in runs if not self.cache.has(name)]
        self.cache.check(*(f"{name}.npz" for name in missing))
        if missing:
            cached = len(runs) - len(missing)
            note(f"Training {format_count(len(missing), 'model')} ({cached or 'none'} cached in {self.cache.folder}).")
        for name in progress("Retraining", missing, unit="models"):
            self.retrainer.train(*runs[name], zero_weight=zero_weight)
            self._measure_and_save(name, *runs[name])

    def train_methods(self, subsets: Mapping[str, Sequence[np.ndarray]]) -> dict[str, list[str]]:
        """Train on the rows that each method has for each repeat, and return the names of each method's models."""
        runs = {method: [(rows, repeat) for repeat, rows in enumerate(subsets[method])] for method in subsets}
        self.train_missing({run_name(*run): run for method_runs in runs.values() for run in method_runs})
        return {method: [run_name(*run) for run in method_runs] for method, method_runs in runs.items()}

    def _measure_and_save(self, name: str, rows: np.ndarray, repeat: int = 0) -> None:
        options = self.data.options
        measurements = self.data.measurer.measure(
            self.retrainer.model, options.loading.dtype, (options.seed + repeat) % 2**32
        )
        self.cache.save(name, rows=rows, **measurements)

    def _save_baseline_scores(self) -> None:
        self.cache.save(
            "baselines", bm25=bm25(self.data.train, self.data.targets), hidden=self.retrainer.hidden_cosines()
        )


@contextmanager
def read_experiment_data(
    options: EvaluateOptions, keys_set: set[str], cache: EvaluationFolder
) -> Iterator[ExperimentData]:
    """Work out the training options, and tokenize the data. `keys_set` names the options that the user set."""
    training = options.training
    pattern = None if training.params in (None, "full", "lora") else training.params
    train_fields = {item.name: getattr(training, item.name) for item in dataclasses.fields(training)}
    train_fields |= {key: getattr(options, key) for key in ("data", "out", "seed", "loading", "rows", "tokens")}
    train_fields["output"] = OutputOptions(snapshots=train_fields.pop("snapshots"))
    train_fields["params"] = None if pattern else training.params
    # A resumed evaluation keeps the precision that it was started with.
    saved_settings = cache.record.get("settings", {})
    train_fields["loading"] = dataclasses.replace(
        options.loading, dtype=options.loading.dtype or saved_settings.get("dtype")
    )
    train_options = resolved(TrainOptions(**train_fields))
    train_options = dataclasses.replace(train_options, loading=with_default_dtype(train_options.loading))
    if pattern and train_options.trains_adapter:
        raise GradattrError("Under an adapter, the whole adapter is trained. Drop --params, or merge the adapter.")
    train_options.check_lora_options(keys_set)
    check_extras_installed(train_options)
    rows = open_rows(options.data, options.rows)
    row_tokenizer = ModelTokenizer(train_options.loading)
    with ExitStack() as stack:
        measurer = Measurer.open(options, row_tokenizer, stack)
        if measurer.sampler and cache.has_plain_text_replies():
            # New replies must be decoded like the cached ones, or the judge would treat the models differently.
            measurer.sampler.plain_text = True
            note(
                f"The replies in {cache.folder} were saved without special tokens, so new ones are too. "
                "To let the judge see special tokens, give another --out."
            )
        train = stack.enter_context(row_tokenizer(rows, options.tokens))
        usable = BatchSchedule(train, train_options).rows
        if cache.measure == "removal":
            measurer = measurer.with_default_rows(train, usable, options.seed, stack)
        assert measurer.targets is not None
        yield ExperimentData(train_options, pattern, train, measurer.targets, usable, row_tokenizer, measurer)


@contextmanager
def open_experiment(
    data: ExperimentData, cache: EvaluationFolder, extra_settings: dict[str, Any], extra_record: dict[str, Any]
) -> Iterator[Experiment]:
    """Lock the folder, load the model, and check or write the folder's record.

    `extra_settings` must not change when the evaluation is resumed. `extra_record` is only recorded.
    """
    options = data.options
    ranks = Ranks(None, 0, 1, choose_device(options.loading.device))
    by_content = ("model", "revision", "adapter")
    settings = {
        key: value for key, value in run_settings(options, data.train, None, 1).items() if key not in by_content
    }
    settings |= {"params": data.pattern or settings["params"], "attention": options.loading.attention}
    settings |= data.measurer.identity() | json.loads(json.dumps(extra_settings))
    settings["identity"] = files_identity(options.loading, weights=False)
    with ExitStack() as stack:
        stack.enter_context(cache.claimed())
        cache.check(cache.RECORD)
        saved = cache.record.get("settings")
        if saved:  # check what can be checked before the slow loading of the model
            cache.check_settings(saved, settings)
        stack.enter_context(training_context(ranks.device))
        retrainer = Retrainer(options, data.pattern, ranks, data.train, data.targets)
        model = retrainer.model
        weights = {"weights": weights_fingerprint(model)}
        settings["model"] = combine_digests(variant(model) | weights)
        # Folders from earlier releases ignored the `text_config` of a multimodal model.
        older_digest = combine_digests(variant(model, use_text_config=False) | weights)
        if saved and saved.get("model") == older_digest:
            settings["model"] = older_digest
        settings["adapter"] = adapter_fingerprint(model)
        if saved:
            cache.check_settings(saved, settings)
        record = {"measure": cache.measure, "settings": settings} | data.records() | extra_record
        if not cache.has_plain_text_replies():
            record[SPECIAL_TOKENS_KEY] = True
        cache.write_record(record)
        yield Experiment(data, retrainer, cache)
