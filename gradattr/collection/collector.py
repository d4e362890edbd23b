"""The loop that computes per-example gradients. Every command that needs gradients goes through `Collector.run`.

    examples -> batches -> objective -> per-example gradients -> transform -> reducer -> output

The objective is the loss that is differentiated. The transform preconditions a gradient, for example with Adam's
state. The reducer turns it into a small result, usually a random projection, and the output keeps that result.

In tensor names, B is the rows of a batch, S its sequences and T their tokens.
"""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.backend import Backend, choose_backend, longest_batched
from gradattr.collection.batches import Group, default_batch_tokens, padded_tokens, plan_groups, split_into_rounds
from gradattr.collection.follow.snapshots import Following
from gradattr.collection.loaded_model import LoadedModel, load_transform, open_model
from gradattr.collection.objective import LoadedObjective, load_objective
from gradattr.collection.output import Computed, Output, OutputThread, Pending, StoreOutput, work_then_save
from gradattr.collection.spec import GradientSpec
from gradattr.collection.threads import WorkerThreads, is_thread_safe
from gradattr.config.collect import ObjectiveOptions, WorkOptions
from gradattr.data import IGNORED, Batch, Examples, collate
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.gradients.per_example import ParameterReached, PerExampleGradients
from gradattr.gradients.reducers import BUFFER_NUMBERS, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.models.distributed.ranks import ONE_PROCESS, Ranks
from gradattr.models.memory import download, is_out_of_memory
from gradattr.store.writer import Writer
from gradattr.utils.console import format_count, note, note_on_every_rank
from projectors import Projector, Rademacher, Sketch, Whole

# This many rows at a time are sorted by length, which keeps both the padding and the list of batches small.
_WINDOW_ROWS = 4096
# A single process may compute this many batches ahead of the last one that was written.
_BATCHES_AHEAD = 4
# Below this many batches, one worker thread would stand idle for much of the run.
LEAST_THREADED_BATCHES = 4


class PassFailed(Exception):
    """A batch failed after part of it was added to a reducer's sums. Reset the reducer and run all its rows again.

    The collector has already made its batches smaller, or switched to autograd, so the same failure cannot repeat.
    """


@contextmanager
def open_collector(spec: GradientSpec, work: WorkOptions, ranks: Ranks = ONE_PROCESS) -> Iterator["Collector"]:
    """Load the model and the transform of one checkpoint. `spec` comes from `specs_by_checkpoint`."""
    with open_model(spec, ranks) as model:
        transform = load_transform(spec, model, ranks)
        if spec.follow:
            transform = Following(spec, model, transform, ranks)
        with closing(Collector(spec, model, transform, work, ranks)) as collector:
            yield collector


class Collector:
    """Computes per-example gradients with a loaded model. Every rank must make the same calls, in the same order."""

    def __init__(
        self, spec: GradientSpec, model: LoadedModel, transform: Transform | None, work: WorkOptions, ranks: Ranks
    ) -> None:
        self.spec, self.model, self.transform, self.work, self.ranks = spec, model, transform, work, ranks
        self.backend = choose_backend(spec, model, ranks, plain_autograd=work.plain_autograd)
        # Longer rows are run alone and at full length, because their results would depend on the batch's length.
        self._longest_batched, _ = longest_batched(model)
        self.batch_tokens = work.batch_tokens or self._tokens_that_fit()
        self._objectives: dict[ObjectiveOptions, LoadedObjective] = {}
        self._references = ExitStack()
        self.identity: dict[str, Any] = {}  # identifies the current objective in a store's header
        self.probed_rows: dict[Examples, dict[str, list[float]]] = {}  # a cache for `probe.py`
        if isinstance(self.backend, PerExampleGradients):
            self.backend.objective, self.identity = self.objective(spec.objective)

    def close(self) -> None:
        """Release any reference models that objectives have loaded."""
        self._references.close()
        self._objectives.clear()

    def objective(self, options: ObjectiveOptions) -> LoadedObjective:
        """Return the objective with these options, and load it on first use."""
        if options not in self._objectives:
            forward = self.backend.forward
            self._objectives[options] = load_objective(
                self.spec, options, self.model, forward, self.ranks, self._references
            )
            if options.reference:
                self.refit_batch_size()
        return self._objectives[options]

    @contextmanager
    def using_objective(self, options: ObjectiveOptions) -> Iterator[None]:
        """Use another objective inside this block. Targets can have a different one from the training rows."""
        if options == self.spec.objective:
            yield
            return
        previous = self.gradients.objective, self.identity
        self.gradients.objective, self.identity = self.objective(options)
        try:
            yield
        finally:
            self.gradients.objective, self.identity = previous

    @property
    def gradients(self) -> PerExampleGradients:
        assert isinstance(self.backend, PerExampleGradients)
        return self.backend

    @property
    def target_transform(self) -> Transform | None:
        return self.transform and self.transform.for_targets()

    @cached_property
    def projectors(self) -> list[Projector]:
        """One projector for each value of --proj-dim."""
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
        """Compute, transform and reduce the gradient of each of `rows`, and add the results to `output`.

        Only the first rank's `rows` and `output` are used. Rows without labels are skipped. With `split=False`, this
        rank computes all the rows by itself. Finished results reach `output` even if the run is interrupted.
        """
        ranks = self.ranks if split else ONE_PROCESS
        total_tokens = ranks.broadcast(int(examples.tokens[rows].sum()))
        results = OutputThread(output, examples, total_tokens, quiet=not self.ranks.first or not output.title)
        if isinstance(transform, Following):
            # This calls `run` again for each snapshot of the training run's weights.
            work = partial(transform.run, self.run, examples, rows, reducer, results, self.batch_tokens)
        else:
            work = partial(self._loop, examples, rows, transform, reducer, results, ranks, total_tokens)
        work_then_save(work, results.close)

    def _loop(
        self,
        examples: Examples,
        rows: np.ndarray,
        transform: Transform | None,
        reducer: Reducer,
        results: OutputThread,
        ranks: Ranks,
        total_tokens: int,
    ) -> None:
        """In each round, the first rank hands out groups of batches, and gathers what every rank has computed.

        In a single process a round is one group, and a group is nearly always one batch.
        """
        rounds = split_into_rounds(self._groups(examples, rows, reducer), examples, ranks, reducer.result_bytes)

        def next_round() -> list[list[Group]]:
            results.wait(_BATCHES_AHEAD if ranks.count == 1 else 1)
            return next(rounds, [])

        with self._worker_threads(reducer, total_tokens // ranks.count) as workers:
            while groups_by_rank := ranks.run_on_first(next_round):
                # Sharded ranks cannot tell each other of an error, because the others are waiting inside the model.
                with nullcontext() if ranks.sharded else ranks.share_errors():
                    computed: list[Any] = [
                        self._dispatch_group(examples, group, transform, reducer, workers)
                        for group in groups_by_rank[ranks.rank]
                    ]
                    if ranks.sharded:
                        batch_counts = [sum(map(len, groups)) for groups in groups_by_rank]
                        for _ in range(max(batch_counts) - batch_counts[ranks.rank]):
                            self._run_dummy_batch(transform, reducer)
                    if ranks.count > 1:  # in a single process, the output thread does the waiting
                        computed = [wait_for_result() for wait_for_result in computed]
                results.put([result for from_rank in ranks.gather(computed) for result in from_rank])
            ranks.run_on_first(lambda: results.wait(0))

    def compute(
        self, examples: Examples, rows: np.ndarray, transform: Transform | None, reducer: Reducer, title: str
    ) -> Computed:
        """Run the rows and return their results on every rank. `rows` must be ascending, and must all have labels."""
        output = Output(title)
        self.run(examples, rows, transform, reducer, output)
        batch_rows, batch_vectors, batch_losses = zip(*self.ranks.broadcast(output.results), strict=True)
        order = np.concatenate(batch_rows).argsort()
        vectors = {
            width: np.concatenate([batch[width] for batch in batch_vectors])[order] for width in batch_vectors[0]
        }
        return Computed(rows, vectors, np.concatenate(batch_losses)[order])

    def write(
        self,
        examples: Examples,
        transform: Transform | None,
        reducer: Reducer,
        writer: Writer | None,
        title: str,
    ) -> None:
        """Compute and write the rows that a store still lacks. Only the first rank has a writer."""
        rows, output = np.arange(0), Output(title)
        with self.ranks.share_errors():
            if writer is not None:
                rows = writer.pending()
                output = StoreOutput(title, writer, examples)
                if len(rows) < len(examples):
                    note(f"{title}: {len(rows):,} of {format_count(len(examples), 'row')} to compute.")
                output.add_empty(rows, reducer.result_widths)
        try:
            self.run(examples, rows, transform, reducer, output)
        except KeyboardInterrupt:
            note("Stopping: the finished rows are kept. Rerun the same command to resume.")
            raise

    def make_batch(self, examples: Examples, rows: np.ndarray) -> Batch:
        """Collate the rows, leaving out trailing tokens that cannot affect the result."""
        return collate(examples, rows, "end" if self._must_run_alone(examples, rows) else self.backend.stop)

    def refit_batch_size(self) -> None:
        """Shrink the default batch size after something else, such as a reference model, has taken memory."""
        if self.work.batch_tokens is None:
            self.batch_tokens = min(self.ranks.all_gather(min(self.batch_tokens, self._tokens_that_fit())))

    def _tokens_that_fit(self) -> int:
        """Sharded ranks must split their batches alike, so the one with the least memory decides."""
        tokens = default_batch_tokens(self.backend.forward, fused=self.backend.fused is not None)
        return -self.ranks.max_if_sharded(-tokens)

    def _groups(self, examples: Examples, rows: np.ndarray, reducer: Reducer) -> Iterator[Group]:
        """Plan the batches a window at a time, so that a batch size that was lowered on the way takes effect."""
        for start in range(0, len(rows), _WINDOW_ROWS):
            max_rows = 1 if self.backend.one_row_at_a_time else max(1, BUFFER_NUMBERS // reducer.width)
            yield from plan_groups(
                examples,
                rows[start : start + _WINDOW_ROWS],
                batch_tokens=self.batch_tokens,
                max_rows=min(max_rows, self.work.batch_size or max_rows),
                longest_batched=self._longest_batched,
                rows_per_group=reducer.rows_per_group,
            )

    def _worker_threads(self, reducer: Reducer, tokens: int) -> AbstractContextManager[WorkerThreads | None]:
        """Start two worker threads if that is faster and safe."""
        possible = self.backend.fused and self.model.device.type == "cpu" and not self.ranks.sharded
        faster = torch.get_num_threads() > 1 and tokens >= LEAST_THREADED_BATCHES * self.batch_tokens
        if possible and faster and is_thread_safe(self.gradients, reducer):
            return closing(WorkerThreads(self.gradients))
        return nullcontext()

    def _dispatch_group(
        self,
        examples: Examples,
        group: Group,
        transform: Transform | None,
        reducer: Reducer,
        workers: WorkerThreads | None,
    ) -> Pending:
        """Run a group on a worker thread if it can be, and otherwise on this thread."""
        if workers and (fused := self.backend.fused):
            rows, tokens = np.concatenate(group), padded_tokens(examples, group)
            # A long row keeps all threads busy by itself, and two at once would double the peak of memory.
            fits = tokens <= self.batch_tokens and not self._must_run_alone(examples, rows)
            longest = int(examples.lengths[rows].max()) + (self.backend.stop == "label")
            if not fits or not fused.covers(longest):
                workers.wait()  # the model's unfused blocks may run now, and they change settings that threads share
            if fits and (fused.covers(longest) or fused.may_run(collate(examples, rows, self.backend.stop).ids_ST)):
                return workers.submit(
                    lambda backend: self._run_group(backend, examples, group, transform, reducer), tokens
                )
        return self._run_group(self.backend, examples, group, transform, reducer)

    def _run_group(
        self, backend: Backend, examples: Examples, group: Group, transform: Transform | None, reducer: Reducer
    ) -> Pending:
        """Compute a group's batches into shared buffers, halving any that fails. This does not wait for a GPU."""
        rows, device = np.concatenate(group), self.model.device
        buffers = reducer.buffers(len(rows), device)
        batches = deque(group)
        losses, rows_done = [], 0
        while batches:
            batch = batches.popleft()
            batch_buffers = [buffer[rows_done : rows_done + len(batch)] for buffer in buffers]
            losses_B = self._try_batch(backend, examples, batch, transform, reducer, batch_buffers)
            if losses_B is None:
                batches.extendleft(half for half in reversed(np.array_split(batch, 2)) if len(half))
            else:
                losses.append(losses_B)
                rows_done += len(batch)
        with torch.autocast(device.type, enabled=False):
            wait_for_vectors = reducer.finish(rows, buffers)
            wait_for_losses = download(torch.cat(losses))
        return lambda: Computed(rows, wait_for_vectors(), wait_for_losses()[0])

    def _try_batch(
        self,
        backend: Backend,
        examples: Examples,
        rows: np.ndarray,
        transform: Transform | None,
        reducer: Reducer,
        buffers: list[Tensor],
    ) -> Tensor | None:
        """Run the forward and backward pass of one batch into `buffers`, and return its losses.

        Returns None if the batch must be split and run again. Later batches are then adjusted to avoid the same
        failure.
        """
        tokens = padded_tokens(examples, [rows])
        if len(rows) > 1 and (tokens > self.batch_tokens or backend.one_row_at_a_time):
            return None
        batch = self.make_batch(examples, rows)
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

    def _run_dummy_batch(self, transform: Transform | None, reducer: Reducer) -> None:
        """Run two tokens and discard the result, so that ranks which still have rows can gather weights."""
        batch = Batch(np.array([-1]), np.zeros((1, 2), int), np.array([[0, IGNORED]]), np.array([2]), np.ones(1))
        with cudnn_attention_disabled(self.model.device):
            self.backend.compute(batch, transform, reducer, reducer.buffers(1, self.model.device))

    def _must_run_alone(self, examples: Examples, rows: np.ndarray) -> bool:
        return bool(examples.tokens[rows].max() > self._longest_batched)

    def _use_autograd(self, name: str) -> None:
        """Switch to plain autograd after a row has used a parameter that the trial batch did not use."""
        cause = f"Only some rows reach {name}, which therefore needs plain autograd."
        if self.ranks.sharded:
            raise GradattrError(f"{cause} Sharded ranks cannot use that: resume with --parallel ddp.")
        note_on_every_rank(f"{cause} The remaining rows are run one at a time, which is exact but slower.")
        self.gradients.layer_map = self.gradients.layer_map.with_autograd_for_unreached()

    def _halve_batches(self, rows: np.ndarray, tokens: int) -> None:
        """Lower the batch size after running out of memory, or raise an error if that cannot help."""
        if len(rows) == 1:
            raise GradattrError(
                f"Out of memory on row {rows[0]} alone, which has {tokens:,} tokens. To keep the rows so far, rerun "
                "with --activation-checkpointing, or on more GPUs with --parallel fsdp. To start again, give "
                "--overwrite with a lower --max-length or --dtype bfloat16."
            ) from None
        if self.ranks.sharded:
            raise GradattrError(
                f"Out of memory on a batch of {tokens:,} tokens, which sharded ranks cannot retry. "
                f"Rerun with --batch-tokens {tokens // 2} to resume."
            ) from None
        self.batch_tokens = tokens // 2
        note_on_every_rank(f"Out of memory: continuing with --batch-tokens {self.batch_tokens}.")
