"""Scoring stores: the metric at each checkpoint, their weighted mean, each TARGET's aggregate, the weighted sum."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from tqdm import tqdm

from gradattr.attribution.groups import Groups, aggregate_groups, aggregated, group_names, set_weights, target_places
from gradattr.attribution.inputs import Inputs
from gradattr.attribution.metrics import TargetSet, choose_products, cosine, dot
from gradattr.attribution.source import Method, ScoreBlock, ScoreSource
from gradattr.attribution.standard_errors import KNOWN_PROJECTORS, StandardErrors
from gradattr.config.score import DAMPING, ScoreOptions
from gradattr.errors import GradattrError
from gradattr.store import Store
from gradattr.store.formats import RowBlock, safe_for_products
from gradattr.store.reader import coded_format, read_block, read_roundings
from gradattr.store.shard import spans
from gradattr.utils.console import note

# Targets that take more than this are read again for each block of training rows.
MAX_TARGET_BYTES = 512_000_000


def compare(inputs: Inputs, options: ScoreOptions) -> ScoreSource:
    _require_unbiased(inputs, options.metric)
    method = Method(
        metric=options.metric,
        aggregate=options.aggregate,
        weights=set_weights(options.weights, len(inputs.targets)) if options.aggregate else (),
        dim=inputs.dim,
        checkpoint_weights=inputs.checkpoint_weights,
        damping=(options.damping or DAMPING) if "influence" in options.metric else None,
        group_by=options.group_by,
    )
    in_memory = (
        4 * sum(side.count for side in inputs.targets) * inputs.dim * len(inputs.checkpoints) <= MAX_TARGET_BYTES
    )
    sets = [
        [TargetSet(store, inputs.dim, in_memory) for store in checkpoint.targets] for checkpoint in inputs.checkpoints
    ]
    usable = [np.all([item.norms > 0 for item in checkpoints], axis=0) for checkpoints in zip(*sets, strict=True)]
    groups = [
        aggregate_groups(options.aggregate, side, own, options.group_by, place)
        for side, own, place in zip(
            inputs.targets, usable, target_places(options.target_data, len(usable)), strict=True
        )
        if options.aggregate
    ]
    method = replace(method, groups=group_names(options.group_by, groups))
    usable_targets = np.concatenate([np.zeros(0, bool), *usable])
    # One projected number has no spread to measure, and every score would pass for exact.
    measurable = inputs.projector in KNOWN_PROJECTORS and (inputs.dim > 1 or inputs.projector == "none")
    errors = None
    if method.damping is None and measurable:
        errors = StandardErrors(inputs, method.metric == "cosine", sets, groups, method.weights)
    return ScoreSource(
        method=method,
        train=inputs.train,
        targets=inputs.targets,
        usable_targets=usable_targets,
        blocks=_Comparison(inputs, method, sets, groups, usable_targets).blocks,
        errors=errors,
        files=tuple(
            str(store.path) for checkpoint in inputs.checkpoints for store in (checkpoint.train, *checkpoint.targets)
        ),
        rounding=max(float(read_roundings(checkpoint.train, inputs.dim).max()) for checkpoint in inputs.checkpoints),
    )


def _require_unbiased(inputs: Inputs, metric: str) -> None:
    """Rounding errors average out only against vectors that do not share them."""
    checkpoint, train = inputs.checkpoints[0], inputs.train.name
    if "influence" in metric and (coded := coded_format(checkpoint.train)):
        raise GradattrError(
            f"--metric {metric} multiplies training rows with each other, which rounding to {coded} would bias in "
            f"{train}. Use --metric cosine or dot, or collect it with --store-dtype float16."
        )
    for side, store in zip(inputs.targets, checkpoint.targets, strict=True):
        if coded := coded_format(store):
            raise GradattrError(
                f"{side.name} was rounded to {coded}, and only training rows may be: alike rows round alike, which "
                f"inflates their scores. Collect targets with: gradattr collect --like {train} --data TARGETS "
                "--store-dtype float16 --out NEW.npy"
            )


def _ahead(reads: Iterator[Callable[[], RowBlock]]) -> Iterator[RowBlock]:
    """Each block is read while the one before is multiplied, which hides the disk for stores that are not cached."""
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(next(reads))
        for read in reads:
            block, pending = pending.result(), reader.submit(read)
            yield block
        yield pending.result()


class _Comparison:
    def __init__(
        self, inputs: Inputs, method: Method, sets: list[list[TargetSet]], groups: list[Groups], usable: np.ndarray
    ) -> None:
        self._inputs, self._method, self._sets, self._groups, self._usable = inputs, method, sets, groups, usable
        self._metrics: list[Callable[[int, RowBlock], np.ndarray]] = []

    def blocks(self) -> Iterator[ScoreBlock]:
        inputs, warned = self._inputs, False
        # Not earlier, since factorising is slow and --out may yet be refused.
        if not self._metrics:
            pairs = zip(inputs.checkpoints, self._sets, strict=True)
            self._metrics = [self._metric(checkpoint.train, sets) for checkpoint, sets in pairs]
        # A row costs its numbers, or its scores in float64 and their copies, whichever is more.
        ranges = list(spans(inputs.train.count, max(inputs.dim, 4 * len(self._usable))))
        read = _ahead(
            partial(read_block, checkpoint.train, inputs.dim, *span)
            for span in ranges
            for checkpoint in inputs.checkpoints
        )
        with tqdm(total=inputs.train.count, desc="scoring", unit="row", delay=2, leave=False, disable=None) as progress:
            for start, stop in ranges:
                with np.errstate(over="ignore", under="ignore", invalid="ignore"):
                    exact, usable = self._over_checkpoints(start, stop, read)
                    exact, by_set, best = aggregated(exact, self._groups, self._method.weights)
                    scores, by_set = exact.astype(np.float32), by_set.astype(np.float32)
                if not (finite := np.isfinite(scores).all(axis=1) & np.isfinite(by_set).all(axis=1)).all():
                    raise GradattrError(
                        f"The score of row {start + np.argmin(finite)} is too large for float32. "
                        "Use --metric cosine, or smaller --weights."
                    )
                if not warned and np.count_nonzero(scores) < np.count_nonzero(exact):
                    note("Some scores are too small for float32 and became 0. --metric cosine is free of scale.")
                    warned = True
                yield ScoreBlock(start, scores + np.float32(0), usable, by_set, best)  # adding zero clears -0.0
                progress.update(stop - start)

    def _metric(self, train: Store, sets: Sequence[TargetSet]) -> Callable[[int, RowBlock], np.ndarray]:
        method, numbers = self._method, len(train) * self._inputs.dim
        if method.damping is not None:
            from gradattr.attribution.influence import influence_on  # scipy is slow to import

            multiply = choose_products(numbers * min(len(train), method.dim))
            return influence_on(sets, train, method.dim, method.damping, multiply)
        metric = cosine if method.metric == "cosine" else dot
        multiply = choose_products(numbers * len(self._usable))
        return lambda _, block: np.hstack([metric(block, other, multiply) for item in sets for other in item.blocks()])

    def _over_checkpoints(self, start: int, stop: int, read: Iterator[RowBlock]) -> tuple[np.ndarray, np.ndarray]:
        """A row or target that lacks a gradient at any checkpoint scores 0, since a part of its mean is missing."""
        total, usable = np.zeros((stop - start, len(self._usable) or 1)), np.ones(stop - start, bool)
        for checkpoint, metric in zip(self._inputs.checkpoints, self._metrics, strict=True):
            block = safe_for_products(next(read))
            total += checkpoint.weight * metric(start, block)
            usable &= block.norms > 0
        total[~usable] = 0
        total[:, np.flatnonzero(~self._usable)] = 0
        return total, usable
