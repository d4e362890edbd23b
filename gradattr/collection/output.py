"""Receives the collector's results, and keeps them in memory or writes them to a store.

A background thread on the first rank does this while the next batches are computed.
"""

import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.store.shard import RowFacts
from gradattr.store.writer import Writer
from gradattr.utils.console import Progress, format_count, note, progress


class Computed(NamedTuple):
    """The results of some rows."""

    rows: np.ndarray
    vectors: dict[int, Any]  # a [rows, width] array for each width; already quantized for a low-bit store
    losses: np.ndarray


Pending = Callable[[], Computed]  # waits for the device or a worker thread


class Output:
    """Keeps the results in memory. With an empty title, no progress is shown."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.results: list[Computed] = []

    def add(self, computed: Computed) -> None:
        # Small arrays that stay in the memory of torch tensors fragment the heap, which then grows with every batch.
        self.results.append(deepcopy(computed))

    def close(self) -> None:
        """Finish the output. This is also called after an error or an interruption."""


class StoreOutput(Output):
    """Writes the results to a store, with each row's loss, token counts and flags."""

    def __init__(self, title: str, writer: Writer, examples: Examples) -> None:
        super().__init__(title)
        self._writer, self._examples = writer, examples

    def add_empty(self, rows: np.ndarray, dims: tuple[int, ...]) -> None:
        """Store zeros for those of `rows` that have no labels, since they are not in any batch."""
        for row in rows[self._examples.flags[rows] & int(EMPTY) != 0]:
            self.add(Computed(np.array([row]), {dim: np.zeros((1, dim), np.float32) for dim in dims}, np.zeros(1)))

    def add(self, computed: Computed) -> None:
        rows, examples = computed.rows, self._examples
        metadata = RowFacts(
            loss=computed.losses,
            tokens=examples.tokens[rows],
            labelled=examples.labelled[rows],
            flags=examples.flags[rows],
            source=examples.source[rows],
            line=examples.line[rows],
            origin=examples.origin[rows],
            preview=[examples.preview(row) for row in rows],
        )
        self._writer.add(rows, computed.vectors, metadata)

    def close(self) -> None:
        with suppress(GradattrError):  # the writer tries again when it is closed, and reports the error then
            self._writer.commit()
        if count := self._writer.non_finite_rows:
            note(
                f"{self.title}: {format_count(count, 'row')} had a gradient that is not finite. Such rows "
                "are flagged, stored as zeros and never ranked. If the run was in float16, start again with "
                "--overwrite --dtype bfloat16."
            )


class OutputThread:
    """Hands results to an output in the order that they were put, and shows the progress."""

    def __init__(self, output: Output, examples: Examples, tokens: int, *, quiet: bool) -> None:
        self.output, self._examples = output, examples
        self._thread = ThreadPoolExecutor(1, "gradattr-output")
        self._unfinished: deque[Future[None]] = deque()
        self._progress: Progress[None] = progress(output.title, total=tokens, unit="tokens", hidden=quiet or not tokens)

    def put(self, results: list[Computed] | list[Pending]) -> None:
        """Queue results for the output, without waiting."""
        self._unfinished.append(self._thread.submit(self._add, results))

    def wait(self, unfinished: int) -> None:
        """Block until at most `unfinished` calls of `put` remain, and raise any error from the finished ones."""
        while self._unfinished and (len(self._unfinished) > unfinished or self._unfinished[0].done()):
            self._unfinished.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()
        self._progress.close()
        self.output.close()

    def _add(self, results: list[Computed] | list[Pending]) -> None:
        for result in results:
            computed = result if isinstance(result, Computed) else result()
            self.output.add(computed)
            self._progress.update(int(self._examples.tokens[computed.rows].sum()))


def work_then_save(work: Callable[[], None], save: Callable[[], None]) -> None:
    """Run `work` and then always `save`. SIGTERM and Ctrl-C interrupt `work`, but wait until `save` is done.

    Signal handlers that the caller installed are left alone. A signal during the save is common, because torchrun
    sends one after the scheduler's, or after another rank fails. This is not a context manager, because a signal
    could then arrive between the end of the block and `__exit__`.
    """
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    default_handlers = (signal.SIG_DFL, signal.default_int_handler)
    previous = {number: signal.getsignal(number) for number in signals if signal.getsignal(number) in default_handlers}
    received: list[int] = []
    saving = False

    def handle(number: int, _: object) -> None:
        received.append(number)
        if not saving:
            raise KeyboardInterrupt

    try:
        for number in previous:
            signal.signal(number, handle)
        work()
    finally:
        saving = True
        try:
            save()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            if received:
                signal.raise_signal(received[0])
