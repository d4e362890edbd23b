"""Scores stored training rows against stored targets, for `gradattr score`, sessions and exact reranking.

For each block of training rows, it applies the metric at every checkpoint, takes the weighted mean over the
checkpoints, and aggregates over the targets.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from gradattr.attribution.aggregation import Groups, aggregate_scores, group_targets, scoring_method, target_data_paths
from gradattr.attribution.from_stores.open_stores import OpenedStores
from gradattr.attribution.from_stores.similarity import TargetGradients, choose_products, cosine, dot, target_blocks
from gradattr.attribution.from_stores.standard_errors import KNOWN_PROJECTORS, StandardErrors
from gradattr.attribution.score_source import ScoreBlock, ScoreSource, ScoringMethod
from gradattr.config.score import ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store.number_formats import RowBlock, rescale_extreme_rows
from gradattr.store.reader import Store, quantized_format, read_block, read_quantization_errors
from gradattr.store.shard import spans
from gradattr.utils.console import Progress, note, progress

# If the targets take more memory than this, they are read again for each block of training rows.
MAX_TARGET_BYTES = 512_000_000

# Takes the number of a block's first training row and the block, and returns its float64 [rows, targets] scores.
BlockMetric = Callable[[int, RowBlock], np.ndarray]


def score_stores(inputs: OpenedStores, options: ScoreOptions) -> ScoreSource:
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
    return ScoreSource(
        method=method,
        train=inputs.train,
        targets=inputs.targets,
        usable_targets=usable_targets,
        blocks=_StoreScorer(inputs, method, target_sets, groups, usable_targets).blocks,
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

    def blocks(self) -> Iterator[ScoreBlock]:
        inputs, metrics = self.inputs, self._metrics
        # A row takes memory for its coordinates, or for its float64 scores and their copies, whichever is more.
        ranges = list(spans(inputs.train.count, max(inputs.dim, 4 * len(self.usable_targets))))
        train_blocks = _prefetch(
            partial(read_block, checkpoint.train, inputs.dim, start, stop)
            for start, stop in ranges
            for checkpoint in inputs.checkpoints
        )
        has_warned = False
        bar: Progress[None] = progress("Scoring", total=inputs.train.count)
        with bar:
            for start, stop in ranges:
                with np.errstate(over="ignore", under="ignore", invalid="ignore"):
                    by_target, usable = self._mean_over_checkpoints(start, stop, train_blocks, metrics)
                    scores64, by_set, best_groups = aggregate_scores(by_target, self.groups, self.method.weights)
                    scores, by_set = scores64.astype(np.float32), by_set.astype(np.float32)
                is_finite = np.isfinite(scores).all(axis=1) & np.isfinite(by_set).all(axis=1)
                if not is_finite.all():
                    raise GradattrError(
                        f"The score of row {start + np.argmin(is_finite)} is too large for float32. "
                        "Use --metric cosine, or smaller --weights."
                    )
                if not has_warned and np.count_nonzero(scores) < np.count_nonzero(scores64):
                    note("Some scores are too small for float32 and became 0. --metric cosine avoids this.")
                    has_warned = True
                yield ScoreBlock(start, scores + np.float32(0), usable, by_set, best_groups)  # adding 0 clears -0.0
                bar.update(stop - start)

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
            return prepare_influence(target_sets, train, dim, damping, multiply)

        similarity = {"cosine": cosine, "dot": dot}[self.method.metric]
        multiply = choose_products(len(train) * dim * len(self.usable_targets))

        def score_block(start: int, block: RowBlock) -> np.ndarray:
            return np.hstack([similarity(block, targets, multiply) for targets in target_blocks(target_sets)])

        return score_block

    def _mean_over_checkpoints(
        self, start: int, stop: int, train_blocks: Iterator[RowBlock], metrics: Sequence[BlockMetric]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean of the scores of these rows, and which rows have a gradient at every checkpoint.

        A row or target that lacks one at any checkpoint scores 0, because part of its mean is missing.
        """
        total = np.zeros((stop - start, len(self.usable_targets) or 1))
        usable = np.ones(stop - start, bool)
        for checkpoint, metric in zip(self.inputs.checkpoints, metrics, strict=True):
            block = rescale_extreme_rows(next(train_blocks))
            total += checkpoint.weight * metric(start, block)
            usable &= block.norms > 0
        total[~usable] = 0
        total[:, np.flatnonzero(~self.usable_targets)] = 0
        return total, usable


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


def _prefetch(reads: Iterator[Callable[[], RowBlock]]) -> Iterator[RowBlock]:
    """Read each block in a thread while the previous one is being scored, which hides the time spent on the disk."""
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(next(reads))
        for read in reads:
            block, pending = pending.result(), reader.submit(read)
            yield block
        yield pending.result()
