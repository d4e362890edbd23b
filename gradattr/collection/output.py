"""Where results go. The first rank keeps them in a thread of its own, while the next are computed."""

import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from gradattr.data import Examples
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.errors import GradattrError
from gradattr.store import RowFacts, Writer, finite_rows
from gradattr.utils.console import bars_hidden, format_count, note


class Computed(NamedTuple):
    rows: np.ndarray
    vectors: dict[int, Any]  # [rows, width], by width; for a store of few bits a number, already rounded
    losses: np.ndarray


Pending = Callable[[], Computed]  # waits for the device or a worker thread


class Output:
    """Keeps the results in memory. With an empty title, no progress is shown."""

    lasting = False  # whether its progress bar stays, and notes on its speed are given

    def __init__(self, title: str) -> None:
        self.title = title
        self.results: list[Computed] = []

    def add(self, computed: Computed) -> None:
        self.results.append(computed)

    def close(self) -> None:
        """Called however the run ends."""


class StoreOutput(Output):
    lasting = True

    def __init__(self, title: str, writer: Writer, examples: Examples) -> None:
        super().__init__(title)
        self._writer, self._examples, self._non_finite = writer, examples, 0

    def add_empty(self, rows: np.ndarray, dims: tuple[int, ...]) -> None:
        """Those of the rows that carry no loss, and so are in no batch."""
        for row in rows[self._examples.flags[rows] & int(EMPTY) != 0]:
            self.add(Computed(np.array([row]), {dim: np.zeros((1, dim), np.float32) for dim in dims}, np.zeros(1)))

    def add(self, computed: Computed) -> None:
        rows, examples = computed.rows, self._examples
        finite = np.logical_and.reduce([finite_rows(vectors) for vectors in computed.vectors.values()])
        facts = RowFacts(
            loss=np.where(finite, computed.losses, 0).astype(np.float32),
            tokens=examples.tokens[rows],
            labelled=examples.labelled[rows],
            flags=examples.flags[rows] | np.where(finite, 0, RowFlag.NON_FINITE),
            source=examples.source[rows],
            line=examples.line[rows],
            origin=examples.origin[rows],
            preview=[examples.preview(row) for row in rows],
        )
        self._writer.add(rows, computed.vectors, facts)
        self._non_finite += int((~finite).sum())

    def close(self) -> None:
        with suppress(GradattrError):  # the writer tries again as it finishes or is left, and reports it then
            self._writer.commit()
        if self._non_finite:
            note(
                f"{self.title}: {format_count(self._non_finite, 'row')} had a gradient that is not finite. Such rows are "
                "flagged, stored as zeros and never ranked. If the run was in float16, start afresh with "
                "--overwrite --dtype bfloat16."
            )


class OutputThread:
    """Hands results to an output in the order that they were put, and shows the progress."""

    def __init__(self, output: Output, examples: Examples, tokens: int, *, quiet: bool) -> None:
        self._output, self._examples = output, examples
        self._thread = ThreadPoolExecutor(1, "gradattr-output")
        self._unfinished: deque[Future[None]] = deque()
        self._progress = tqdm(
            total=tokens,
            desc=output.title,
            unit=" tokens",
            unit_scale=True,
            smoothing=0.05,
            mininterval=1,
            delay=0 if output.lasting else 2,
            leave=output.lasting,
            disable=quiet or not tokens or bars_hidden(),
        )

    def put(self, results: list[Computed] | list[Pending]) -> None:
        self._unfinished.append(self._thread.submit(self._add, results))

    def wait(self, unfinished: int) -> None:
        """Until at most so many calls of `put` are left. Raises what went wrong in the others."""
        while self._unfinished and (len(self._unfinished) > unfinished or self._unfinished[0].done()):
            self._unfinished.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()
        self._progress.close()
        self._output.close()

    def _add(self, results: list[Computed] | list[Pending]) -> None:
        for result in results:
            computed = result if isinstance(result, Computed) else result()
            self._output.add(computed)
            self._progress.update(int(self._examples.tokens[computed.rows].sum()))


def work_then_save(work: Callable[[], None], save: Callable[[], None]) -> None:
    """SIGTERM and Ctrl-C stop `work`, but wait for `save`. Handlers that the caller installed are left alone.

    A signal during the save is the usual case under torchrun, which sends its own after the scheduler's, or after
    another rank's error. This is no context manager, since a signal could then land between the block and its exit.
    """
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = (signal.SIG_DFL, signal.default_int_handler)
    previous = {number: handler for number in numbers if (handler := signal.getsignal(number)) in usual}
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
