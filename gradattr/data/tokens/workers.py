"""Shares tokenization among worker processes once it has proved slow enough to be worth starting them."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from gradattr.data.rows import Row
from gradattr.data.shapes.content import Content, Tokens
from gradattr.data.tokens.row_tokenizer import RowTokenizer, TokenizedRow
from gradattr.data.validation import BadRow, Notes
from gradattr.utils import console

# A worker takes a second or more to start, so there are none until tokenizing has taken this long.
SECONDS_BEFORE_WORKERS = 2.0
# The one process that reads the rows cannot keep more workers busy than this.
_MAX_WORKERS = 8
_GROUPS_PER_WORKER = 2
_worker_tokenizer: RowTokenizer  # set in each worker


class ParsedRow(NamedTuple):
    """A row with its content, or with the reason why it could not be read."""

    row: Row
    notes: Notes
    contents: list[Content]
    weight: float = 1.0
    fault: BadRow | None = None


def _worker_count() -> int:
    """Return this rank's share of the cores that CPU affinity and the container allow."""
    import loky

    if multiprocessing.current_process().daemon:  # which may have no children
        return 0
    return min(loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MAX_WORKERS)


class WorkerPool:
    """Tokenizes groups of rows. The main process does the work while workers start, and again if they fail.

    loky starts fresh interpreters and does not import the caller's script, so threads, CUDA, notebooks and a missing
    `__main__` guard are all safe.
    """

    def __init__(self, row_tokenizer: RowTokenizer) -> None:
        self._row_tokenizer = row_tokenizer
        self._seconds = 0.0
        self._count: int | None = None  # the number of workers, or None until it is time to start them
        self._pool: Any = None
        self._froze_gc = False
        # A group that both a worker and this process tokenize. Workers get no other until the two agree.
        self._self_check: tuple[Future[list[TokenizedRow]], list[TokenizedRow]] | None = None

    def map(self, groups: Iterable[list[ParsedRow]]) -> Iterator[tuple[ParsedRow, TokenizedRow]]:
        """Yield each row with its result, in order."""
        waiting: deque[tuple[list[ParsedRow], Future[list[TokenizedRow]] | None]] = deque()
        for group in groups:
            waiting.append((group, self._submit(_contents(group))))
            while waiting and (waiting[0][1] is None or len(waiting) > _GROUPS_PER_WORKER * (self._count or 0)):
                yield from self._rows_with_results(*waiting.popleft())
        self._count = self._count or 0  # too late to start any
        while waiting:
            yield from self._rows_with_results(*waiting.popleft())

    def close(self) -> None:
        if self._froze_gc:
            gc.unfreeze()
        self._stop()

    def _stop(self) -> None:
        if self._pool is not None:
            pool, self._pool = self._pool, None
            pool.shutdown(kill_workers=True)

    def _submit(self, contents: list[list[Content]]) -> Future[list[TokenizedRow]] | None:
        """Send a group to a worker. Returns None if the main process must tokenize it."""
        if self._pool is None or not _has_text(contents):
            return None
        try:
            if self._self_check:
                future, expected = self._self_check
                if not future.done():
                    return None
                # A tokenizer whose class was patched in this process behaves differently in a worker.
                if [row.chunks for row in future.result()] != [row.chunks for row in expected]:
                    raise ValueError("a copy of the tokenizer gives other tokens")
                self._self_check = None
            return self._pool.submit(_tokenize_in_worker, contents)
        except Exception as error:
            self._fall_back_to_one_process(error)
        return None

    def _rows_with_results(
        self, group: list[ParsedRow], future: Future[list[TokenizedRow]] | None
    ) -> Iterator[tuple[ParsedRow, TokenizedRow]]:
        return zip(group, self._results(_contents(group), future), strict=True)

    def _results(self, contents: list[list[Content]], future: Future[list[TokenizedRow]] | None) -> list[TokenizedRow]:
        if future is not None and self._pool is not None:
            try:
                return future.result()
            except Exception as error:  # if the rows are the cause, it is raised again below
                self._fall_back_to_one_process(error)
        start_time = time.monotonic()
        results = self._row_tokenizer(contents)
        if self._count is None and _has_text(contents):
            self._seconds += time.monotonic() - start_time
            if self._seconds >= SECONDS_BEFORE_WORKERS:
                self._start(contents, results)
        return results

    def _start(self, contents: list[list[Content]], expected: list[TokenizedRow]) -> None:
        import cloudpickle
        import loky

        # Rows in flight set off full collections, and walking all that is imported would take a sixth of the time.
        self._froze_gc = not gc.get_freeze_count()
        if self._froze_gc:
            gc.freeze()
        self._count = _worker_count()
        if self._count < 2:
            return
        try:
            # As bytes, or each start would wait for a worker's imports.
            pickled = cloudpickle.dumps(self._row_tokenizer)
            one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._pool = loky.ProcessPoolExecutor(
                self._count,
                context=loky.backend.get_context("loky"),
                initializer=_start_worker,
                initargs=(pickled, os.getpid()),
                env=one_thread,
            )
            self._self_check = self._pool.submit(_tokenize_in_worker, contents), expected
        except Exception as error:
            self._fall_back_to_one_process(error)

    def _fall_back_to_one_process(self, error: Exception) -> None:
        cause = " ".join(str(error).split())[:200]
        console.note(f"Tokenizing continues in one process, because the workers failed: {cause}")
        self._stop()


def _contents(group: list[ParsedRow]) -> list[list[Content]]:
    return [parsed.contents for parsed in group]


def _has_text(contents: list[list[Content]]) -> bool:
    """Return whether any row is text. Token ids cost less to check here than to send to a worker."""
    return not all(isinstance(side, Tokens) for sides in contents for side in sides)


def _start_worker(pickled: bytes, parent: int) -> None:
    global _worker_tokenizer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends its workers
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    _worker_tokenizer = pickle.loads(pickled)
    gc.freeze()


def _exit_with_parent(parent: int) -> None:
    """Exit when the parent process is gone, because a parent that is killed cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _tokenize_in_worker(contents: list[list[Content]]) -> list[TokenizedRow]:
    return _worker_tokenizer(contents)
