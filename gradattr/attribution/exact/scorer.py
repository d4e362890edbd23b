"""Exact scores of rows against means of targets, over checkpoints, in as many passes as memory demands."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradattr.attribution.exact.targets import (
    Mean,
    default_memory,
    mean_gradients,
    means_digest,
    require_objective_as_recorded,
    require_targets_as_recorded,
)
from gradattr.attribution.groups import Groups
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.header import make_header, require_same_on_all_ranks
from gradattr.collection.probe import take_probe, with_probed_rows
from gradattr.collection.spec import GradientSpec, objective_identity
from gradattr.config.collect import WorkOptions
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.reducers import Products
from gradattr.models.ranks import Ranks
from gradattr.store import (
    Checkpoint,
    Header,
    Probe,
    Projection,
    Writer,
    array_digest,
    differences,
    digest,
    logit_differences,
    open_writer,
    read_existing_header,
    resume_key,
)
from gradattr.store.probe import resume_probe_differences
from gradattr.utils.console import format_bytes, format_count, note

_TIMED_SHARE = 16  # at most one row in so many is run twice, for the estimate


class ExactScores(NamedTuple):
    scores: np.ndarray  # float32 [rows, means]; NaN where not asked for, or where the row has no gradient
    losses: np.ndarray  # at the last checkpoint
    flags: np.ndarray  # from any checkpoint
    parameters: int


@dataclass(frozen=True, kw_only=True)
class ExactScorer:
    specs: Sequence[tuple[float, GradientSpec]]  # one for each checkpoint, with its weight
    work: WorkOptions
    ranks: Ranks
    train: Examples
    means: Sequence[Mean]
    unit: bool  # cosines, not dot products
    target_memory: float | None  # GB for the vectors of one pass
    folder: Path
    recorded: Sequence[Header] = ()  # what a store says that each checkpoint must be
    store_name: str = ""

    def score(self, rows: np.ndarray, wanted: np.ndarray | None = None, shares: Sequence[float] = ()) -> ExactScores:
        """`wanted` is [rows, means]. Scores that were not asked for may come free with those that were.

        With `shares`, whose sizes sum to at most 1, means that do not fit in memory together give way to their
        weighted sum, and the scores have that one column.
        """
        scores = np.zeros((len(rows), len(self.means)), np.float32)
        losses, flags = np.zeros(len(rows), np.float32), np.zeros(len(rows), np.uint32)
        for at, (weight, spec) in enumerate(self.specs):
            with open_collector(spec, self.work, self.ranks) as collector:
                probe = take_probe(collector.model, collector.backend.forward)
                checkpoint = collector.model.checkpoint_with(collector.transform, probe)
                if self.recorded:
                    require_as_recorded(collector, probe, self.recorded[at], self.store_name)
                if len(self.specs) > 1:
                    note(f"Checkpoint {at + 1} of {len(self.specs)}: {collector.model.checkpoint.name}")
                size, memory = collector.model.selection.numel, self._memory(collector)
                summed = shares if len(self.means) > _fitting(size, memory) else ()
                passes = [slice(None)] if summed else self._passes(size, memory, announce=not at)
                for done, columns in enumerate(passes, at * len(passes) + 1):
                    asked = np.ones(len(rows), bool) if wanted is None else wanted[:, columns].any(axis=1)
                    scores[~asked, columns] = np.nan
                    if asked.any():
                        own, own_losses, own_flags = self._pass(
                            collector,
                            checkpoint,
                            rows[asked],
                            self.means[columns],
                            summed,
                            len(self.specs) * len(passes) - done,
                        )
                        scores[asked, columns] += weight * own
                        losses[asked] = own_losses
                        flags[asked] |= own_flags
            del collector  # or its model would lie beside the next checkpoint's
        return ExactScores(scores[:, :1] if summed else scores, losses, flags, size)

    def _memory(self, collector: Collector) -> float:
        if self.target_memory is None:
            return default_memory(collector.model.device, self.folder, self.ranks)
        return self.target_memory * 1e9

    def _passes(self, size: int, memory: float, announce: bool) -> list[slice]:
        count, step = len(self.means), _fitting(size, memory)
        passes = [slice(start, start + step) for start in range(0, count, step)]
        if announce and len(passes) > 1:
            message = (
                f"The {count:,} target vectors take {format_bytes(4 * size)} each, so {step:,} fit in --target-memory "
                f"{memory / 1e9:.3g} and there will be {len(passes):,} passes at each checkpoint."
            )
            if count > len({mean.examples for mean in self.means}):
                message += " --aggregate mean needs only one vector for each TARGET."
            note(message)
        return passes

    def _pass(
        self,
        collector: Collector,
        checkpoint: Checkpoint,
        rows: np.ndarray,
        means: Sequence[Mean],
        shares: Sequence[float],
        passes_left: int,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The products are kept in a small store of their own, so that the work resumes as a collection does."""
        ranks = self.ranks
        with ExitStack() as stack:
            examples = self.train if len(rows) == len(self.train) else stack.enter_context(self.train.take(rows))
            header = self._header(collector, checkpoint, examples, means, shares)
            require_same_on_all_ranks(ranks, header, examples)
            writer = None
            with ranks.all_or_none():
                if ranks.first:
                    place = self._place(header, examples)
                    if checkpoint.probe and checkpoint.probe.config["hooks"]:  # nothing shows all that a hook does
                        place = stack.enter_context(work_folder(None)) / place.name
                    writer = open_writer(place, header, hashes=examples.hashes, overwrite=False, shard_rows=None)
                    stack.enter_context(writer)
            if ranks.run_on_first(lambda: writer and len(writer.pending())):
                vectors_DP = mean_gradients(collector, means, shares, unit=self.unit)
                products = Products(collector.model.selection, vectors_DP, exact_length=self.unit)
                _write_timed(collector, examples, products, writer, passes_left)
            else:
                note(f"The exact scores of {format_count(len(rows), 'row')} are already in {self.folder}.")
            return ranks.run_on_first(lambda: self._scores(writer))

    def _place(self, header: Header, examples: Examples) -> Path:
        """Named by all that decides its numbers, so that work with other settings is neither used nor lost."""
        name = digest([resume_key(header), array_digest(examples.hashes)])
        places = (self.folder / (digest([name, number]) if number else name) for number in itertools.count())
        return next(place for place in places if _may_continue(read_existing_header(place), header))

    def _header(
        self,
        collector: Collector,
        checkpoint: Checkpoint,
        examples: Examples,
        means: Sequence[Mean],
        shares: Sequence[float],
    ) -> Header:
        objectives = [collector.objective(mean.objective).identity for mean in means]
        require_targets_as_recorded(collector, means)
        vectors = 1 if shares else len(means)
        layout = digest([means_digest(means), self.unit, *shares, *(objectives if any(objectives) else ())])
        projection = Projection("products", 1, 0, (vectors + 1,), (layout,))
        header = make_header(
            collector.spec, collector.model, [checkpoint], projection, examples.record(), {}, collector.identity
        )
        header = with_probed_rows(header, collector, examples)
        return replace(header, features="products", number_format="float32")

    def _scores(self, writer: Writer | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        store = writer.finish() if writer else None
        assert store is not None
        numbers, facts = np.asarray(store), store.facts()
        scores, lengths = numbers[:, :-1], numbers[:, -1:]
        if self.unit:
            scores = (scores / np.where(lengths > 0, lengths, 1)).clip(-1, 1)
        return np.where(lengths > 0, scores, np.float32("nan")), facts.loss, facts.flags


@contextmanager
def work_folder(out: Path | None) -> Iterator[Path]:
    """Beside --out it stays, so that a rerun computes only what is missing."""
    if out:
        yield out.with_name(out.name + ".exact")
    else:
        with tempfile.TemporaryDirectory(prefix="gradattr-") as folder:
            yield Path(folder)


def _write_timed(
    collector: Collector, examples: Examples, products: Products, writer: Writer | None, passes_left: int
) -> None:
    """About one batch of rows of middling length comes first, and tells how long all will take."""
    pending = collector.ranks.run_on_first(lambda: writer.pending() if writer else np.arange(0))
    rows = pending[examples.flags[pending] & int(EMPTY) == 0]
    rows, tokens = rows[np.argsort(examples.tokens[rows], kind="stable")], int(examples.tokens[rows].sum())
    middle = rows[len(rows) // 2 :][: max(1, len(rows) // _TIMED_SHARE)]
    budget = collector.ranks.broadcast(collector.batch_tokens) * collector.ranks.count
    sample = np.sort(middle[: max(1, examples.tokens[middle].cumsum().searchsorted(budget))])
    if len(sample):
        started = time.perf_counter()
        collector.write(examples, collector.transform, products, writer, "timing", sample)
        seconds = (time.perf_counter() - started) * tokens / examples.tokens[sample].sum()
        message = f"This pass over {format_count(len(rows), 'row')} will take about {_duration(seconds)}."
        if passes_left:
            message += f" With the {passes_left:,} more to come, about {_duration(seconds * (1 + passes_left))}."
        note(message)
    collector.write(examples, collector.transform, products, writer, "exact scores", np.setdiff1d(pending, sample))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return format_count(max(1, round(seconds)), "second")
    return format_count(round(seconds / 60), "minute") if seconds < 6000 else f"{seconds / 3600:,.1f} hours"


def _may_continue(begun: Header | None, header: Header) -> bool:
    probe = header.checkpoints[0].probe
    return not begun or not resume_probe_differences(begun.checkpoints[0].probe, probe, "", loss_fn=False)


def _fitting(size: int, memory: float) -> int:
    return max(1, int(memory // (4 * size)))


def model_differences(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], header: Header, name: str
) -> list[str]:
    """From the model of the store `name`."""
    now = replace(header, checkpoints=(checkpoint,), parameters=tuple(shapes.items()))
    lines = differences(resume_key(header), resume_key(now), name, "this run", (header, now))
    return lines or logit_differences(header, now, name, "this run")


def require_as_recorded(collector: Collector, probe: Probe, header: Header, name: str) -> None:
    checkpoint = collector.model.checkpoint_with(collector.transform, probe)
    if lines := model_differences(checkpoint, collector.model.selection.shapes, header, name):
        remedy = f"Point --model, --adapter or --checkpoints, and --optimizer-state, at what {name} was made with."
        raise GradattrError("\n".join([f"This is not the model of {name}:", *lines, remedy]))
    require_objective_as_recorded(collector.identity, objective_identity(header), name, "")


def combine(
    scores: np.ndarray, groups: Sequence[Groups], weights: Sequence[float], usable_targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The columns, and each TARGET's own aggregate if there are several. No weights means no aggregate."""
    if not weights:
        columns = np.zeros((len(scores), len(usable_targets)), np.float32)
        columns[:, usable_targets] = scores
        return columns, columns[:, :0]
    parts = np.split(scores, np.cumsum([len(item.names) for item in groups[:-1]], dtype=int), axis=1)
    by_set = np.stack([part.max(axis=1) for part in parts], axis=1)
    with np.errstate(over="ignore"):
        total = (by_set * np.array(weights)).sum(axis=1, keepdims=True).astype(np.float32)
    if np.isinf(total).any():
        raise GradattrError("A score is too large for float32. Use --metric cosine, or smaller --weights.")
    return total, by_set if len(parts) > 1 else by_set[:, :0]
