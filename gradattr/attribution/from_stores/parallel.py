"""Divides the blocks of a store among the threads of this process and, under torchrun, among the ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from gradattr.errors import GradattrError

if TYPE_CHECKING:
    from gradattr.models.distributed.ranks import Ranks

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_PER_THREAD = 4  # in one round; more would keep more results in memory, and fewer leave threads waiting


def available_threads() -> int:
    """Return OMP_NUM_THREADS if it is set, and otherwise the number of cores that this process may use."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """The processes that score a store together. Without `ranks`, this process works alone."""

    def __init__(self, ranks: "Ranks | None" = None) -> None:
        self.ranks = ranks
        self.first = ranks is None or ranks.first

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
        """Yield the result for every item, in order and on every rank. Each item is computed by only one rank."""
        rank, count = (self.ranks.rank, self.ranks.count) if self.ranks else (0, 1)
        round_size = 1 if count == threads == 1 else _ITEMS_PER_THREAD * sum(self._all_gather(lambda: threads))
        with _thread_map(threads) as map_in_threads:
            for start in range(0, len(items), round_size):
                batch = items[start : start + round_size]
                by_rank = self._all_gather(lambda: map_in_threads(function, batch[rank::count]))  # noqa: B023
                for index in range(len(batch)):
                    yield by_rank[index % count][index // count]

    def check_same(self, inputs: object) -> None:
        """Raise unless every rank gives an equal description of its inputs."""
        for rank, other in enumerate(self._all_gather(lambda: inputs)):
            if other != inputs:
                raise GradattrError(
                    f"Rank {rank} opened other training rows or targets than this rank. "
                    "Put the stores on a disk that all machines share, and give every rank the same arguments."
                )

    def first_then_others(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank, and then on the others, which can use what it has cached on disk."""
        results: list[Result] = []
        self._all_gather(lambda: results.append(work()) if self.first else None)
        return results[0] if results else work()

    def _all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """Return the result of `work` from every rank. If it fails on one, all raise and stop working together."""
        if self.ranks is None:
            return [work()]
        ranks, self.ranks = self.ranks, None
        with ranks.share_errors():
            result = work()
        self.ranks = ranks
        return ranks.all_gather(result)


@contextmanager
def join_workers(use_ranks: bool) -> Iterator[Workers]:
    """Join torchrun's ranks if `use_ranks` is set. An error on any rank is then raised on all.

    After the `with` block the workers are this process alone, so that each rank can read the scores again by itself.
    """
    if not use_ranks:
        yield Workers()
        return
    from gradattr.models.distributed.ranks import init_ranks  # imports torch, which is slow

    with init_ranks("ddp", None) as ranks:
        workers = Workers(ranks)
        try:
            yield workers
        except Exception:
            if workers.ranks is None:  # every rank has this error already
                raise
            with ranks.share_errors():
                raise
        finally:
            workers.ranks = None
        with ranks.share_errors():  # the first rank may still fail to write the scores
            pass


@contextmanager
def _thread_map(threads: int) -> Iterator[Callable[[Callable[[Item], Result], Sequence[Item]], list[Result]]]:
    """Yield a function like `map` that runs in this many threads, and returns a list."""
    if threads == 1:
        yield lambda function, items: list(map(function, items))
        return
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController()

    def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        with libraries.limit(limits=1, user_api="blas"):  # or every thread would start one more for each core
            return list(pool.map(function, items))

    with ThreadPoolExecutor(threads) as pool:
        yield map_in_threads
