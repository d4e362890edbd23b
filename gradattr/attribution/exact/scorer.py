"""`ExactScorer`, which multiplies the whole gradients of training rows with the mean gradients of targets.

It makes one pass over the rows at each checkpoint, or several if the target vectors do not fit in memory together. Each
pass saves its results as it goes, so an interrupted run resumes.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradattr.attribution.aggregation import Groups, aggregate_group_means, split_by_set
from gradattr.attribution.exact.target_gradients import (
    TargetMean,
    check_objective_matches,
    mean_gradients,
    means_digest,
)
from gradattr.attribution.exact.target_memory import default_budget
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.header import check_same_on_all_ranks, make_header
from gradattr.collection.probe import take_probe, with_probed_rows
from gradattr.collection.spec import GradientSpec, objective_identity
from gradattr.config.collect import WorkOptions
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.gradients.reducers import DotProductReducer
from gradattr.models.distributed.ranks import Ranks
from gradattr.store.compare import differences, header_probe_differences, probe_differences, resume_key
from gradattr.store.header import Checkpoint, Header, Probe, Projection
from gradattr.store.reader import read_existing_header
from gradattr.store.serialization import array_digest, digest
from gradattr.store.writer import Writer, open_writer
from gradattr.utils.console import format_bytes, format_count, note


class ExactScores(NamedTuple):
    """The result of `ExactScorer.score`."""

    scores: np.ndarray  # float32 [rows, means]; NaN where not asked for, or where the row has no gradient
    losses: np.ndarray  # at the last checkpoint
    flags: np.ndarray  # the row flags that any checkpoint set
    parameters: int  # the length of a gradient


@dataclass(frozen=True, kw_only=True)
class ExactScorer:
    """Computes exact scores of the rows in `train` against `means`, averaged over checkpoints."""

    specs: Sequence[tuple[float, GradientSpec]]  # each checkpoint's weight, and how to compute its gradients
    work: WorkOptions
    ranks: Ranks
    train: Examples
    means: Sequence[TargetMean]
    unit: bool  # True for cosines, and False for dot products
    target_memory: float | None  # gigabytes for the target vectors of one pass
    folder: Path  # where finished work is saved
    recorded: Sequence[Header] = ()  # when reranking a store, the header that each checkpoint must match
    store_name: str = ""

    def score(
        self, rows: np.ndarray, wanted: np.ndarray | None = None, sum_weights: Sequence[float] = ()
    ) -> ExactScores:
        """Score these training rows against every mean.

        Args:
            wanted: A [rows, means] mask of the scores that are needed. Others may be computed along with them.
            sum_weights: One weight for each mean, with absolute values that sum to at most 1. If the means do not fit
                in memory together, their weighted sum is scored instead, and the result has a single column.
        """
        if wanted is None:
            wanted = np.ones((len(rows), len(self.means)), bool)
        scores = np.zeros(wanted.shape, np.float32)
        losses, flags = np.zeros(len(rows), np.float32), np.zeros(len(rows), np.uint32)
        for index, (weight, spec) in enumerate(self.specs):
            with open_collector(spec, self.work, self.ranks) as collector:
                checkpoint = self._start_checkpoint(collector, index)
                parameters, per_pass = collector.model.selection.numel, self._vectors_per_pass(collector)
                passes = [slice(start, start + per_pass) for start in range(0, len(self.means), per_pass)]
                used_weights: Sequence[float] = ()
                if len(passes) > 1 and sum_weights:
                    used_weights, passes = sum_weights, [slice(None)]
                elif len(passes) > 1 and index == 0:
                    note(
                        f"The {len(self.means):,} target vectors take {format_bytes(4 * parameters)} each, and only "
                        f"{per_pass:,} fit in --target-memory, so there will be {len(passes):,} passes at each "
                        "checkpoint. --aggregate mean needs only one vector for each TARGET."
                    )

                for columns in passes:
                    needed = wanted[:, columns].any(axis=1)
                    scores[~needed, columns] = np.nan
                    if not needed.any():
                        continue
                    pass_scores, pass_losses, pass_flags = self._run_pass(
                        collector, checkpoint, rows[needed], self.means[columns], used_weights
                    )
                    scores[needed, columns] += weight * pass_scores
                    losses[needed] = pass_losses
                    flags[needed] |= pass_flags
            del collector  # free this checkpoint's model before the next one is loaded
        return ExactScores(scores[:, :1] if used_weights else scores, losses, flags, parameters)

    def _start_checkpoint(self, collector: Collector, index: int) -> Checkpoint:
        """Identify the loaded checkpoint, and check it against the store if there is one."""
        probe = take_probe(collector.model, collector.backend.forward)
        if self.recorded:
            check_model_matches_store(collector, probe, self.recorded[index], self.store_name)
        if len(self.specs) > 1:
            note(f"Checkpoint {index + 1} of {len(self.specs)}: {collector.model.checkpoint.name}")
        return collector.model.checkpoint_with(collector.transform, probe)

    def _vectors_per_pass(self, collector: Collector) -> int:
        model, gigabytes = collector.model, self.target_memory
        budget = default_budget(model.device, self.ranks) if gigabytes is None else gigabytes * 1e9
        return max(1, int(budget // (4 * model.selection.numel)))

    def _run_pass(
        self,
        collector: Collector,
        checkpoint: Checkpoint,
        rows: np.ndarray,
        means: Sequence[TargetMean],
        sum_weights: Sequence[float],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Score `rows` against `means` at one checkpoint, and return their scores, losses and flags.

        The products are written to a small store, so that the pass resumes in the same way as a collection.
        """
        ranks = self.ranks
        with ExitStack() as stack:
            examples = self.train if len(rows) == len(self.train) else stack.enter_context(self.train.take(rows))
            header = self._pass_header(collector, checkpoint, examples, means, sum_weights)
            check_same_on_all_ranks(ranks, header, examples)
            writer = None
            with ranks.share_errors():
                if ranks.first:
                    path = self._store_path(header, examples)
                    # Nothing shows whether a model's hooks have changed, so such work is never resumed.
                    if checkpoint.probe and checkpoint.probe.config["hooks"]:
                        path = stack.enter_context(work_folder(None)) / path.name
                    writer = open_writer(path, header, hashes=examples.hashes, overwrite=False, shard_rows=None)
                    stack.enter_context(writer)
            if ranks.run_on_first(lambda: writer and len(writer.pending())):
                vectors_DP = mean_gradients(collector, means, sum_weights, unit=self.unit)
                products = DotProductReducer(collector.model.selection, vectors_DP, exact_norm=self.unit)
                collector.write(examples, collector.transform, products, writer, "Exact scores")
            else:
                note(f"The exact scores of {format_count(len(rows), 'row')} are already in {self.folder}.")
            return ranks.run_on_first(lambda: self._read_scores(writer))

    def _store_path(self, header: Header, examples: Examples) -> Path:
        """Name a pass's store by everything that affects its scores, so other work is neither reused nor replaced."""
        name = digest([resume_key(header), array_digest(examples.hashes)])
        path, attempt = self.folder / name, 0
        while not _can_resume(read_existing_header(path), header):
            attempt += 1
            path = self.folder / digest([name, attempt])
        return path

    def _pass_header(
        self,
        collector: Collector,
        checkpoint: Checkpoint,
        examples: Examples,
        means: Sequence[TargetMean],
        sum_weights: Sequence[float],
    ) -> Header:
        """Describe a pass's store, whose rows hold one product for each target vector and then the gradient norm."""
        objectives = [collector.objective(mean.objective).identity for mean in means]
        vectors = 1 if sum_weights else len(means)
        key = [means_digest(means), self.unit, *sum_weights]
        if any(objectives):
            key += objectives
        projection = Projection("products", 1, 0, (vectors + 1,), (digest(key),))
        header = make_header(
            collector.spec, collector.model, [checkpoint], projection, examples.record(), {}, collector.identity
        )
        header = with_probed_rows(header, collector, examples)
        return replace(header, features="products", number_format="float32")

    def _read_scores(self, writer: Writer | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        store = writer.finish() if writer else None
        assert store is not None
        numbers, row_info = np.asarray(store), store.facts()
        scores, norms = numbers[:, :-1], numbers[:, -1:]
        if self.unit:
            scores = (scores / np.where(norms > 0, norms, 1)).clip(-1, 1)
        return np.where(norms > 0, scores, np.float32("nan")), row_info.loss, row_info.flags


@contextmanager
def work_folder(out: Path | None) -> Iterator[Path]:
    """Yield the folder for saved passes: one next to `out`, which stays for later runs, or else a temporary one."""
    if out:
        yield out.with_name(out.name + ".exact")
    else:
        with tempfile.TemporaryDirectory(prefix="gradattr-") as folder:
            yield Path(folder)


def _can_resume(saved: Header | None, header: Header) -> bool:
    """Return whether a path is free, or holds work from a model whose probe gave the same results."""
    if saved is None:
        return True
    return not probe_differences(saved.checkpoints[0].probe, header.checkpoints[0].probe, "", "", resuming=True)


def model_differences(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], header: Header, name: str
) -> list[str]:
    """Return lines that say how a loaded checkpoint differs from the one in `header`, of the store `name`."""
    current = replace(header, checkpoints=(checkpoint,), parameters=tuple(shapes.items()))
    lines = differences(resume_key(header), resume_key(current), name, "this run", (header, current))
    return lines or header_probe_differences(header, current, name, "this run")


def check_model_matches_store(collector: Collector, probe: Probe, header: Header, name: str) -> None:
    """Raise unless the collector has the model and the objective that the store `name` was made with."""
    checkpoint = collector.model.checkpoint_with(collector.transform, probe)
    if lines := model_differences(checkpoint, collector.model.selection.shapes, header, name):
        remedy = f"Point --model, --adapter or --checkpoints, and --optimizer-state, at what {name} was made with."
        raise GradattrError("\n".join([f"This is not the model of {name}:", *lines, remedy]))
    check_objective_matches(collector.identity, objective_identity(header), name, "")


def to_score_columns(
    scores: np.ndarray, groups: Sequence[Groups], weights: Sequence[float], usable_targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Turn [rows, means] scores into the `scores`, `by_set` and `best_groups` of a `ScoreBlock`.

    Empty `weights` mean that there is no aggregate, and so one mean for each usable target.
    """
    if not weights:
        columns = np.zeros((len(scores), len(usable_targets)), np.float32)
        columns[:, usable_targets] = scores
        return columns, columns[:, :0], None
    means = split_by_set(scores, [len(set_groups.names) for set_groups in groups])
    with np.errstate(over="ignore"):
        total, by_set, best_groups = aggregate_group_means(means, weights)
        total = total.astype(np.float32)
    if np.isinf(total).any():
        raise GradattrError("A score is too large for float32. Use --metric cosine, or smaller --weights.")
    return total, by_set, best_groups
