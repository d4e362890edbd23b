"""Scores stored training rows against stored targets, for `gradattr score`, sessions and exact reranking.

For each block of training rows, it applies the metric at every checkpoint, takes the weighted mean over the
checkpoints, and aggregates over the targets. Small stores, bare arrays and influence decode each block to floats.
scan.py scores large stores without doing so, and parallel.py divides the blocks among threads and ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradattr.attribution.aggregation import Groups, aggregate_scores, group_targets, scoring_method, target_data_paths
from gradattr.attribution.from_stores.kernels import MAX_PACKED_TARGETS
from gradattr.attribution.from_stores.open_stores import OpenedStores
from gradattr.attribution.from_stores.parallel import Workers, available_threads
from gradattr.attribution.from_stores.scan import StoreScan
from gradattr.attribution.from_stores.similarity import (
    TargetGradients,
    choose_device,
    choose_products,
    scale_products,
    target_blocks,
)
from gradattr.attribution.from_stores.standard_errors import KNOWN_PROJECTORS, StandardErrors
from gradattr.attribution.score_source import ScoreBlock, ScoreSource, ScoringMethod
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.number_formats import RowBlock, rescale_extreme_rows
from gradattr.store.reader import Store, quantized_format, read_block, read_quantization_errors, shard_rows_of
from gradattr.store.shard import spans
from gradattr.utils.console import Progress, note, progress

# If the targets take more memory than this, they are read again for each block of training rows.
MAX_TARGET_BYTES = 512_000_000
# A store with fewer numbers than this takes a moment anyway, so it is not worth threads or preparing a scan.
MIN_SCAN_NUMBERS = 1 << 24
# Each thread holds a block in memory. On a GPU, a few are enough to verify blocks while others are multiplied.
_MAX_THREADS, _MAX_GPU_THREADS = 32, 4

# Takes the start and stop of a range of training rows, and returns their float64 [rows, targets] scores and norms.
BlockMetric = Callable[[int, int], tuple[np.ndarray, np.ndarray]]


def score_stores(inputs: OpenedStores, options: ScoreOptions, workers: Workers | None = None) -> ScoreSource:
    """Return the scores of stored training rows against stored targets. They are computed as the source is read."""
    _check_quantization(inputs, options.metric)
    target_count = sum(targets.count for targets in inputs.targets)
    in_memory = 4 * target_count * inputs.dim * len(inputs.checkpoints) <= MAX_TARGET_BYTES
    target_sets, files = [], []  # `target_sets` is indexed by checkpoint, and then by set
    for checkpoint in inputs.checkpoints:
        target_sets.append([TargetGradients(store, inputs.dim, in_memory) for store in checkpoint.targets])
        files += [str(store.path) for store in (checkpoint.train, *checkpoint.targets)]

    # A target is usable if it has a gradient at every checkpoint.
    usable = [np.all([targets.norms > 0 for targets in series], axis=0) for series in zip(*target_sets, strict=True)]
    usable_targets = np.concatenate(usable) if usable else np.zeros(0, bool)
    groups = group_targets(options, inputs.targets, usable, target_data_paths(options.target_data, len(usable)))
    method = scoring_method(options, groups, inputs.dim, inputs.checkpoint_weights)

    errors = None
    # Errors are estimated from the spread between projected coordinates, which takes at least two of them.
    is_measurable = inputs.projector in KNOWN_PROJECTORS and (inputs.dim > 1 or inputs.projector == "none")
    if method.metric in ("cosine", "dot") and is_measurable:
        errors = StandardErrors(inputs, method.metric == "cosine", target_sets, groups, method.weights)
    # Scores that are added up may cancel, and then even a small error in each could exceed their sum's standard error.
    is_summed = len(inputs.checkpoints) > 1 or (method.aggregate and target_count > 1)
    listed = None if is_summed or errors is None else max(options.top_k, 2)
    scorer = _StoreScorer(inputs, method, target_sets, groups, usable_targets, in_memory, listed, workers or Workers())
    return ScoreSource(
        method=method,
        train=inputs.train,
        targets=inputs.targets,
        usable_targets=usable_targets,
        blocks=scorer.blocks,
        errors=errors,
        files=tuple(files),
        rounding=max(
            float(read_quantization_errors(checkpoint.train, inputs.dim).max()) for checkpoint in inputs.checkpoints
        ),
    )


@dataclass
class _StoreScorer:
    """Reads the training rows block by block, and scores each block against all targets."""

    inputs: OpenedStores
    method: ScoringMethod
    target_sets: list[list[TargetGradients]]
    groups: list[Groups]
    usable_targets: np.ndarray
    targets_in_memory: bool
    listed: int | None  # how many rows at each end of a ranking need their scores in full, or None if all do
    workers: Workers

    def blocks(self) -> Iterator[ScoreBlock]:
        ranges = list(spans(self.inputs.train.count, self._row_width()))
        target_norms = [f"{targets.norms.sum():.6g}" for sets in self.target_sets for targets in sets]
        self.workers.check_same((ranges, self.method, self.inputs.train.manifest_json, target_norms))
        self.workers.first_then_others(lambda: self._metrics)  # before the threads start
        max_threads = _MAX_GPU_THREADS if self._device else _MAX_THREADS
        threads = min(available_threads(), len(ranges), max_threads) if self._is_large else 1
        has_warned = False
        bar: Progress[None] = progress("Scoring", total=self.inputs.train.count)
        with bar:
            for block, has_underflow in self.workers.map(self._score_range, ranges, threads):
                if has_underflow and not has_warned:
                    note("Some scores are too small for float32 and became 0. --metric cosine avoids this.")
                    has_warned = True
                yield block
                bar.update(len(block.scores))

    @property
    def _is_large(self) -> bool:
        return self.inputs.train.count * self.inputs.dim >= MIN_SCAN_NUMBERS

    @property
    def _uses_scan(self) -> bool:
        has_shards = all(shard_rows_of(checkpoint.train) for checkpoint in self.inputs.checkpoints)
        return self._is_large and has_shards and self.targets_in_memory and self.method.damping is None

    @cached_property
    def _device(self) -> str | None:
        """The GPU for a scan. With few targets, the CPU has scored a row before it could be copied there."""
        count = len(self.usable_targets)
        if not self._uses_scan or count <= MAX_PACKED_TARGETS:
            return None
        return choose_device(self.inputs.train.count * self.inputs.dim * count)

    def _row_width(self) -> int:
        """Return the size of a training row in float32 numbers, which decides how many rows make a block."""
        dim = width = self.inputs.dim
        if self._uses_scan and (rows := shard_rows_of(self.inputs.checkpoints[0].train)):
            # A scan holds few rows at once, so its blocks only need to be of a good size for reading from each shard.
            width = rows.shards[0].vectors[dim].number_format.row_bytes(dim) // 4
            if len(self.usable_targets) > MAX_PACKED_TARGETS:  # rows take longer, so share them out in smaller blocks
                width = max(width, dim // 4)
            width = int(width / rows.interleaving)
        return max(width, 4 * len(self.usable_targets), 4)  # float64 scores and their copies may take more

    def _score_range(self, rows: tuple[int, int]) -> tuple[ScoreBlock, bool]:
        """Return the scores of a range of rows, and whether any of them was too small for float32."""
        start, stop = rows
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            by_target, usable = self._mean_over_checkpoints(start, stop)
            scores64, by_set, best_groups = aggregate_scores(by_target, self.groups, self.method.weights)
            scores, by_set = scores64.astype(np.float32), by_set.astype(np.float32)
        is_finite = np.isfinite(scores).all(axis=1) & np.isfinite(by_set).all(axis=1)
        if not is_finite.all():
            raise GradattrError(
                f"The score of row {start + np.argmin(is_finite)} is too large for float32. "
                "Use --metric cosine, or smaller --weights."
            )
        scores += np.float32(0)  # clears -0.0
        has_underflow = bool(scores64[scores == 0].any())
        return ScoreBlock(start, scores, usable, by_set, best_groups), has_underflow

    @cached_property
    def _metrics(self) -> list[BlockMetric]:
        """The metric at each checkpoint. Influence is slow to prepare, so this waits until --out has been checked."""
        pairs = zip(self.inputs.checkpoints, self.target_sets, strict=True)
        return [self._prepare_metric(checkpoint.train, target_sets) for checkpoint, target_sets in pairs]

    def _prepare_metric(self, train: Store, target_sets: Sequence[TargetGradients]) -> BlockMetric:
        """Return the function that scores blocks of `train`. This is where a metric's name selects its code."""
        dim, damping = self.method.dim, self.method.damping
        if damping is not None:  # influence or self-influence
            from gradattr.attribution.from_stores.influence import prepare_influence  # scipy is slow to import

            multiply = choose_products(len(train) * dim * min(len(train), dim))
            return _on_decoded_rows(train, dim, prepare_influence(target_sets, train, dim, damping, multiply))

        normalize = self.method.metric == "cosine"
        if self._uses_scan and (rows := shard_rows_of(train)):
            targets = RowBlock(*map(np.concatenate, zip(*target_blocks(target_sets), strict=True)))
            return StoreScan(rows, dim, targets, normalize, self._device, self.listed)

        multiply = choose_products(len(train) * dim * len(self.usable_targets))

        def score_block(start: int, block: RowBlock) -> np.ndarray:
            return np.hstack(
                [
                    scale_products(multiply(block.values, targets.values), block, targets, normalize)
                    for targets in target_blocks(target_sets)
                ]
            )

        return _on_decoded_rows(train, dim, score_block)

    def _mean_over_checkpoints(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean of the scores of these rows, and which rows have a gradient at every checkpoint.

        A row or target that lacks one at any checkpoint scores 0, because part of its mean is missing.
        """
        total = np.zeros((stop - start, len(self.usable_targets) or 1))
        usable = np.ones(stop - start, bool)
        for checkpoint, metric in zip(self.inputs.checkpoints, self._metrics, strict=True):
            scores, norms = metric(start, stop)
            total += checkpoint.weight * scores
            usable &= norms > 0
        total[~usable] = 0
        total[:, np.flatnonzero(~self.usable_targets)] = 0
        return total, usable


def _on_decoded_rows(train: Store, dim: int, score_block: Callable[[int, RowBlock], np.ndarray]) -> BlockMetric:
    """Make a metric from a function that takes the number of a block's first row, and the block in float32."""

    def metric(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        block = rescale_extreme_rows(read_block(train, dim, start, stop))
        return score_block(start, block), block.norms

    return metric


def _check_quantization(inputs: OpenedStores, metric: str) -> None:
    """Refuse low-bit stores where their rounding errors would bias the scores.

    The errors average out only in products with vectors that were not rounded the same way.
    """
    checkpoint, train = inputs.checkpoints[0], inputs.train.name
    if "influence" in metric and (number_format := quantized_format(checkpoint.train)):
        raise GradattrError(
            f"--metric {metric} multiplies training rows with each other, which is biased because {train} was "
            f"rounded to {number_format}. Use --metric cosine or dot, or collect it with --store-dtype float16."
        )
    for targets, store in zip(inputs.targets, checkpoint.targets, strict=True):
        if number_format := quantized_format(store):
            raise GradattrError(
                f"{targets.name} was rounded to {number_format}, which only training rows may be. Similar rows "
                "round the same way, which would inflate their scores. Collect the targets with: "
                f"gradattr collect --like {train} --data TARGETS --store-dtype float16 --out NEW.npy"
            )
