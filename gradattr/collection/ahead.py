"""Tokenising that goes on while the model is loaded and tried, and while the first rows are computed."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from gradattr.data import Examples
from gradattr.data.examples import Spill

# A small file, or a fault near the start of a large one, is thus dealt with before any weight is read.
HEAD_START_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Tokenising:
    """`sets` are `tokenise` with all but `spill` and `between_groups` given."""

    def __init__(self, sets: Sequence[Callable[..., Examples]], stack: ExitStack, *, aside: bool) -> None:
        self._given_up = threading.Event()
        self._spills = [Spill() for _ in sets]
        self._done: list[Examples] = []
        stack.callback(self._close)
        self._worker = ThreadPoolExecutor(1, "gradattr-tokenising")

        def work() -> None:
            for tokenise, spill in zip(sets, self._spills, strict=True):
                self._done.append(tokenise(spill=spill, between_groups=self._check))

        self._future = self._worker.submit(work) if aside else None
        if self._future is None:
            work()
        elif self.has_ended(HEAD_START_SECONDS):
            self._future.result()

    def has_ended(self, patience: float = 0) -> bool:
        """Whether well or badly."""
        return self._future is None or bool(wait([self._future], patience).done)

    def first_rows(self, count: int) -> Examples | None:
        """Of the first set, once it has so many. None when there is no more tokenising to work beside."""
        while not self.has_ended():
            if len(self._spills[0]) >= count:
                return Examples(self._spills[0], None, {}, first=count)
            self.has_ended(_POLL_SECONDS)
        return None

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
        for spill in self._spills:
            spill.close()
