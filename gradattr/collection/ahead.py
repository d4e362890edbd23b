"""Tokenising that goes on while the model is loaded and tried."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from gradattr.data import Examples

# A small file, or a fault near the start of a large one, is thus dealt with before any weight is read.
HEAD_START_SECONDS = 5.0


class Tokenising:
    """`sets` each take a function that raises once the run has been given up."""

    def __init__(
        self, sets: Sequence[Callable[[Callable[[], None]], Examples]], stack: ExitStack, *, aside: bool
    ) -> None:
        self._given_up = threading.Event()
        self._done: list[Examples] = []
        stack.callback(self._close)
        self._worker = ThreadPoolExecutor(1, "gradattr-tokenising")

        def work() -> None:
            for tokenise in sets:
                self._done.append(tokenise(self._check))

        self._future = self._worker.submit(work) if aside else None
        if self._future is None:
            work()
        elif wait([self._future], HEAD_START_SECONDS).done:
            self._future.result()

    def result(self) -> list[Examples]:
        if self._future is not None:
            self._future.result()
        return self._done

    def _check(self) -> None:
        if self._given_up.is_set():
            raise InterruptedError

    def _close(self) -> None:
        self._given_up.set()
        self._worker.shutdown()
        for examples in self._done:
            examples.close()
