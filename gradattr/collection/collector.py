"""The one loop over examples. Ranks, worker threads and retries are driven from here.

examples -> batches -> objective -> per-example gradients -> transform -> reducer -> output
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.backend import Backend, choose_backend, longest_batched
from gradattr.collection.batches import Group, default_batch_tokens, in_rounds, padded_tokens
from gradattr.collection.follow.snapshots import Following
from gradattr.collection.loaded_model import LoadedModel, load_transform, open_model
from gradattr.collection.objective import LoadedObjective, load_objective
from gradattr.collection.output import Computed, Output, OutputThread, Pending, StoreOutput, work_then_save
from gradattr.collection.spec import GradientSpec
from gradattr.collection.threads import WorkerThreads, why_one_thread
from gradattr.config.collect import ObjectiveOptions, WorkOptions
from gradattr.data import IGNORED, Batch, Examples, collate, plan_batches
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.gradients.per_example import ParameterReached, PerExampleGradients
from gradattr.gradients.reducers import BUFFER_NUMBERS, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.models.memory import download, is_out_of_memory
from gradattr.models.ranks import ONE_PROCESS, Ranks
from gradattr.models.state import is_checkpointed
from gradattr.store import Writer
from gradattr.utils.console import alarm, format_count, note
from projectors import Projector, Rademacher, Sketch, Whole

# Rows are sorted by length within windows of this many, which keeps both the padding and the plan small.
_WINDOW_ROWS = 4096
# A lone rank runs this many batches ahead of the last one that its output has taken.
_BATCHES_AHEAD = 4
# Below this many batches, one worker thread would stand idle for much of the run.
LEAST_THREADED_BATCHES = 4


class PassFailed(Exception):
    """A batch failed after part of it was added to a reducer's sums. Reset the reducer and run all its rows again.

    The collector has already made its batches smaller, or switched to autograd, so the same failure cannot repeat.
    """


@contextmanager
def open_collector(spec: GradientSpec, work: WorkOptions, ranks: Ranks = ONE_PROCESS) -> Iterator["Collector"]:
    """`spec` is one of those that `at_each_checkpoint` gives."""
    with (
        open_model(spec, ranks) as model,
        closing(Collector(spec, model, row_transform(spec, model, ranks), work, ranks)) as collector,
    ):
        yield collector


def row_transform(spec: GradientSpec, model: LoadedModel, ranks: Ranks) -> Transform | None:
    transform = load_transform(spec, model, ranks)
    return Following(spec, model, transform, ranks) if spec.follow else transform


class Collector:
    """A loaded model, and the path that its gradients take. All ranks must make the same calls of it."""

    def __init__(
        self, spec: GradientSpec, model: LoadedModel, transform: Transform | None, work: WorkOptions, ranks: Ranks
    ) -> None:
        self.spec, self.model, self.transform, self.work, self.ranks = spec, model, transform, work, ranks
        self.backend = choose_backend(spec, model, ranks, plain_autograd=work.plain_autograd)
        # Rows of more tokens run alone and to their end, since their numbers would depend on the batch's length.
        self._longest_batched, _ = longest_batched(model)
        self.batch_tokens = work.batch_tokens or self._tokens_that_fit()
        self._said: set[str] = set()
        self._objectives: dict[ObjectiveOptions, LoadedObjective] = {}
        self._references = ExitStack()
        self.identity: dict[str, Any] = {}  # of its objective
        self.probed_rows: dict[Examples, dict[str, list[float]]] = {}  # so that `probe.py` runs them only once
        if isinstance(self.backend, PerExampleGradients):
            self.backend.objective, self.identity = self.objective(spec.objective)

    def close(self) -> None:
        self._references.close()
        self._objectives.clear()

    def objective(self, options: ObjectiveOptions) -> LoadedObjective:
        """Loaded on first use. All ranks must ask for the same."""
        if options not in self._objectives:
            forward = self.backend.forward
            self._objectives[options] = load_objective(
                self.spec, options, self.model, forward, self.ranks, self._references
            )
            if options.reference:
                self.fit_batches_again()
        return self._objectives[options]

    @contextmanager
    def differentiating(self, options: ObjectiveOptions) -> Iterator[None]:
        """Within this, runs have another objective than the spec's, as targets may."""
        if options == self.spec.objective:
            yield
            return
        before = self.gradients.objective, self.identity
        self.gradients.objective, self.identity = self.objective(options)
        try:
            yield
        finally:
            self.gradients.objective, self.identity = before

    @property
    def gradients(self) -> PerExampleGradients:
        assert isinstance(self.backend, PerExampleGradients)
        return self.backend

    @property
    def target_transform(self) -> Transform | None:
        return self.transform and self.transform.for_targets()

    @cached_property
    def projectors(self) -> list[Projector]:
        gradient, shapes = self.spec.gradient, self.model.selection.shapes
        if isinstance(self.backend, HiddenStates):
            return [Whole({"hidden": (self.backend.width,)})]
        if gradient.projector == "none":
            return [Whole(shapes)]
        if gradient.projector == "rademacher":
            return [Rademacher(shapes, dim, gradient.seed, self.work.block_size) for dim in gradient.proj_dim]
        return [Sketch(shapes, dim, gradient.seed) for dim in gradient.proj_dim]

    def run(
        self,
        examples: Examples,
        rows: np.ndarray,
        transform: Transform | None,
        reducer: Reducer,
        output: Output,
        *,
        split: bool = True,
    ) -> None:
        """The first rank hands out `rows` in rounds of batches, and its `output` gets the results.

        A round gives each rank a share of groups. In one process a round is one group, which is nearly always one
        batch: `_dispatch_group` picks its thread, `_run_group` makes and finishes its buffers, and `_try_batch` runs
        it.

        Without `split`, this rank runs all the rows by itself. Rows that carry no loss are skipped.
        """
        ranks = self.ranks if split else ONE_PROCESS
        tokens = ranks.broadcast(int(examples.tokens[rows].sum()))
        results = OutputThread(output, examples, tokens, quiet=not self.ranks.first or not output.title)
        if isinstance(transform, Following):
            work_then_save(lambda: self._follow(examples, rows, transform, reducer, results), results.close)
            return
        rounds = in_rounds(self._groups(examples, rows, reducer), examples, ranks, reducer.result_bytes)

        def next_round() -> list[list[Group]]:
            results.wait(_BATCHES_AHEAD if ranks.count == 1 else 1)
            return next(rounds, [])

        def work() -> None:
            with self._worker_threads(reducer, tokens // ranks.count, explain=output.lasting) as workers:
                while shares := ranks.run_on_first(next_round):
                    own = shares[ranks.rank]
                    # Sharded ranks cannot share an error: the others are waiting inside the model.
                    with nullcontext() if ranks.sharded else ranks.all_or_none():
                        pending = [self._dispatch_group(examples, group, transform, reducer, workers) for group in own]
                        if ranks.sharded:
                            for _ in range(max(sum(map(len, share)) for share in shares) - sum(map(len, own))):
                                self._idle(transform, reducer)
                        report: list[Any] = pending if ranks.count == 1 else [result() for result in pending]
                    results.put([result for reported in ranks.gather(report) for result in reported])
                ranks.run_on_first(lambda: results.wait(0))

        work_then_save(work, results.close)

    def compute(
        self, examples: Examples, rows: np.ndarray, transform: Transform | None, reducer: Reducer, title: str
    ) -> Computed:
        """The results of `run` for ascending rows that all carry a loss, on every rank."""
        self.run(examples, rows, transform, reducer, output := Output(title))
        found, vectors, losses = zip(*self.ranks.broadcast(output.results), strict=True)
        order = np.concatenate(found).argsort()
        joined = {width: np.concatenate([own[width] for own in vectors])[order] for width in vectors[0]}
        return Computed(rows, joined, np.concatenate(losses)[order])

    def write(
        self,
        examples: Examples,
        transform: Transform | None,
        reducer: Reducer,
        writer: Writer | None,
        title: str,
        only: np.ndarray | None = None,
    ) -> None:
        """Run the rows that a store lacks, or `only` these of them. Only the first rank has the writer."""
        rows, output = np.arange(0), Output(title)
        with self.ranks.all_or_none():
            if writer is not None:
                rows, output = writer.pending() if only is None else only, StoreOutput(title, writer, examples)
                if only is None and len(rows) < len(examples):
                    note(f"{title}: {len(rows):,} of {format_count(len(examples), 'row')} to compute.")
                output.add_empty(rows, reducer.result_widths)
        try:
            self.run(examples, rows, transform, reducer, output)
        except KeyboardInterrupt:
            note("Stopping: the finished rows are kept. Rerun the same command to go on.")
            raise

    def batch_of(self, examples: Examples, rows: np.ndarray) -> Batch:
        return collate(examples, rows, "end" if self._runs_whole(examples, rows) else self.backend.stop)

    def fit_batches_again(self) -> None:
        """After something else has taken some of the batches' memory."""
        if self.work.batch_tokens is None:
            self.batch_tokens = min(self.ranks.all_gather(min(self.batch_tokens, self._tokens_that_fit())))

    def _follow(
        self, examples: Examples, rows: np.ndarray, following: Following, reducer: Reducer, results: OutputThread
    ) -> None:
        def run_pass(own: np.ndarray, scaling: Transform | None, inner: Reducer, pieces: Examples) -> list[Computed]:
            self.ranks.run_on_first(lambda: results.wait(1))
            self.run(pieces, own, scaling, inner, output := Output(""))
            return output.results

        rows, tokens = self.ranks.broadcast((rows, self.batch_tokens))
        with following.weights_restored():
            for computed in following.results(examples, rows, reducer, tokens, run_pass):
                results.put([computed])
        self.ranks.run_on_first(lambda: results.wait(0))

    def _tokens_that_fit(self) -> int:
        """Sharded ranks must split their batches alike, so the one with the least memory decides."""
        own = default_batch_tokens(self.backend.forward, fused=self.backend.fused is not None)
        return -self.ranks.max_if_sharded(-own)

    def _groups(self, examples: Examples, rows: np.ndarray, reducer: Reducer) -> Iterator[Group]:
        for start in range(0, len(rows), _WINDOW_ROWS):
            window = rows[start : start + _WINDOW_ROWS]
            most = 1 if self.backend.one_row_at_a_time else max(1, BUFFER_NUMBERS // reducer.width)
            most, alone = min(most, self.work.batch_size or most), examples.tokens[window] > self._longest_batched
            batches = plan_batches(examples, window[alone], token_budget=self.batch_tokens, max_rows=1)
            batches += plan_batches(examples, window[~alone], token_budget=self.batch_tokens, max_rows=most)
            groups: list[Group] = []
            room = 0
            for batch in batches:
                if len(batch) > room:
                    groups.append([])
                    room = max(len(batch), reducer.rows_per_group)
                groups[-1].append(batch)
                room -= len(batch)
            yield from groups

    @contextmanager
    def _worker_threads(self, reducer: Reducer, tokens: int, *, explain: bool) -> Iterator[WorkerThreads | None]:
        """`explain` is off for fits, targets and sessions, where a note would seem to be about the store's rows."""
        possible = self.backend.fused and self.model.device.type == "cpu" and not self.ranks.sharded
        if not possible or torch.get_num_threads() < 2 or tokens < LEAST_THREADED_BATCHES * self.batch_tokens:
            yield None
        elif reason := why_one_thread(self.gradients, reducer):
            if explain and reason not in self._said:
                self._said.add(reason)
                note(f"Batches run one after another, not two at once, since {reason}.")
            yield None
        else:
            with closing(WorkerThreads(self.gradients)) as workers:
                yield workers

    def _dispatch_group(
        self,
        examples: Examples,
        group: Group,
        transform: Transform | None,
        reducer: Reducer,
        workers: WorkerThreads | None,
    ) -> Pending:
        if workers and (fused := self.backend.fused):
            rows, tokens = np.concatenate(group), padded_tokens(examples, group)
            # A long row keeps all threads busy by itself, and two at once would double the peak of memory.
            fits = tokens <= self.batch_tokens and not self._runs_whole(examples, rows)
            longest = int(examples.lengths[rows].max()) + (self.backend.stop == "label")
            if not fits or not fused.covers(longest):
                workers.wait()  # the model's own blocks, which a self-check runs, flip switches that all threads share
            if fits and (fused.covers(longest) or fused.may_run(collate(examples, rows, self.backend.stop).ids_ST)):
                return workers.submit(lambda own: self._run_group(own, examples, group, transform, reducer), tokens)
        return self._run_group(self.backend, examples, group, transform, reducer)

    def _run_group(
        self, backend: Backend, examples: Examples, group: Group, transform: Transform | None, reducer: Reducer
    ) -> Pending:
        """On a GPU, this returns while the work goes on."""
        rows, device = np.concatenate(group), self.model.device
        buffers, losses = reducer.buffers(len(rows), device), []
        waiting, done = group[::-1], 0
        while waiting:
            batch = waiting.pop()
            own = [buffer[done : done + len(batch)] for buffer in buffers]
            if (losses_B := self._try_batch(backend, examples, batch, transform, reducer, own)) is not None:
                losses.append(losses_B)
                done += len(batch)
            else:
                waiting += [half for half in reversed(np.array_split(batch, 2)) if len(half)]
        with torch.autocast(device.type, enabled=False):
            vectors, all_losses = reducer.finish(rows, buffers), download(torch.cat(losses))
        return lambda: Computed(rows, vectors(), all_losses()[0])

    def _try_batch(
        self,
        backend: Backend,
        examples: Examples,
        rows: np.ndarray,
        transform: Transform | None,
        reducer: Reducer,
        buffers: list[Tensor],
    ) -> Tensor | None:
        """One batch's losses, or None if it must be halved. What made it fail then holds for later batches too."""
        tokens = padded_tokens(examples, [rows])
        if len(rows) > 1 and (tokens > self.batch_tokens or backend.one_row_at_a_time):
            return None
        batch = self.batch_of(examples, rows)
        try:
            with cudnn_attention_disabled(self.model.device):
                return backend.compute(batch, transform, reducer, buffers)
        except ParameterReached as reached:
            self._use_autograd(str(reached))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._halve_batches(rows, tokens)
        gc.collect()
        torch.cuda.empty_cache()
        if reducer.sums_over_rows:
            raise PassFailed
        for buffer in buffers:
            buffer.zero_()
        return None

    def _idle(self, transform: Transform | None, reducer: Reducer) -> None:
        """Run two tokens and discard the result, so that ranks which still have rows can gather weights."""
        batch = Batch(np.array([-1]), np.zeros((1, 2), int), np.array([[0, IGNORED]]), np.array([2]), np.ones(1))
        with cudnn_attention_disabled(self.model.device):
            self.backend.compute(batch, transform, reducer, reducer.buffers(1, self.model.device))

    def _runs_whole(self, examples: Examples, rows: np.ndarray) -> bool:
        return bool(examples.tokens[rows].max() > self._longest_batched)

    def _use_autograd(self, name: str) -> None:
        cause = f"Only some rows reach {name}, which therefore needs plain autograd."
        if self.ranks.sharded:
            raise GradattrError(f"{cause} Sharded ranks cannot use that: resume with --parallel ddp.")
        alarm(f"{cause} So rows are run one at a time from here on: exact, but slower.")
        self.gradients.layer_map = self.gradients.layer_map.with_autograd_for_unreached()

    def _halve_batches(self, rows: np.ndarray, tokens: int) -> None:
        if len(rows) == 1:
            resume = "on more GPUs with --parallel fsdp" if self.model.device.type == "cuda" else "with more memory"
            if not any(map(is_checkpointed, self.model.module.modules())):
                resume = f"with --activation-checkpointing, or {resume}"
            smaller = "a lower --max-length"
            if self.backend.forward.dtype.itemsize > 2:
                smaller += " or --dtype bfloat16"
            raise GradattrError(
                f"Out of memory on row {rows[0]} alone, which has {tokens:,} tokens. To keep the rows so far, rerun "
                f"{resume}. To start afresh, give --overwrite with {smaller}."
            ) from None
        if self.ranks.sharded:
            raise GradattrError(
                f"Out of memory on a batch of {tokens:,} tokens, which sharded ranks cannot retry. "
                f"Rerun with --batch-tokens {tokens // 2} to resume."
            ) from None
        self.batch_tokens = tokens // 2
        alarm(f"Out of memory: going on with --batch-tokens {self.batch_tokens}.")
