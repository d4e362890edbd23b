"""Two worker threads on a CPU, each with a batch of its own and half of torch's threads.

Only the matrix products of a batch spread well over threads. Side by side, the many small steps between them do too.
"""

import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradattr.collection.output import Computed, Pending
from gradattr.gradients.per_example import PerExampleGradients
from gradattr.gradients.reducers import Reducer
from gradattr.models.names import language_model
from gradattr.models.state import has_hooks


@dataclass
class _Worker:
    gradients: PerExampleGradients
    thread: ThreadPoolExecutor
    tokens: int = 0
    latest: Future[Pending] | None = None


class WorkerThreads:
    def __init__(self, gradients: PerExampleGradients) -> None:
        self._threads, self._closed = torch.get_num_threads(), threading.Event()
        self._workers = [
            _Worker(_copied(gradients, self._closed), ThreadPoolExecutor(1, "gradattr-worker", _use_threads, (share,)))
            for share in (self._threads // 2, self._threads - self._threads // 2)
        ]

    def submit(self, work: Callable[[PerExampleGradients], Pending], tokens: int) -> Pending:
        # Not whichever is free first: workers may have different numbers of threads, which changes their rounding.
        worker = min(self._workers, key=lambda worker: worker.tokens)
        worker.tokens += tokens
        worker.latest = future = worker.thread.submit(work, worker.gradients)

        def result() -> Computed:
            pending = future.result()
            return pending()

        return result

    def wait(self) -> None:
        wait([worker.latest for worker in self._workers if worker.latest])

    def close(self) -> None:
        """Batches that are under way stop at their next block."""
        self._closed.set()
        for worker in self._workers:
            worker.thread.shutdown()
        torch.set_num_threads(self._threads)


def why_one_thread(gradients: PerExampleGradients, reducer: Reducer) -> str | None:
    assert gradients.fused
    if any(map(has_hooks, gradients.forward.model.modules())):
        return "the model has a hook, which would be run on a copy and in another thread"
    if not gradients.fused.fused_attention:
        return "unfused attention flips a switch that all threads share"
    if gradients.layer_map.unreached or gradients.layer_map.copies.weights:
        return "some parameters have no rule"
    if (reference := gradients.objective.reference) and reference.forward.window is not None:
        return "the reference's sliding window flips a switch that all threads share"
    if not reducer.thread_safe:
        return "only the sketch is small enough to fill twice"
    return None


def _copied(gradients: PerExampleGradients, closed: threading.Event) -> PerExampleGradients:
    """With modules of its own, to hook as it likes, around the very same weights."""
    assert gradients.fused
    forward = gradients.forward
    shared = [gradients.fused.verified, forward.max_over_ranks, *gradients.selection.parameters.values()]
    copies: dict[int, Any] = {id(one): one for one in shared}
    reference = gradients.objective.reference
    for module in [*forward.model.modules(), *(reference.forward.model.modules() if reference else ())]:
        for key, value in vars(module).items():
            if key not in ("_modules", "forward") and not isinstance(value, nn.Module):
                copies[id(value)] = value.copy() if "_hooks" in key and isinstance(value, dict) else value
    own = copy.deepcopy(gradients, copies)

    def check(_: object) -> None:
        if closed.is_set():
            raise InterruptedError

    def check_both_ways(block: nn.Module, inputs: Any, output: Tensor) -> None:
        check(output)
        if output.requires_grad:
            output.register_hook(check)

    for block in language_model(copies[id(forward.model)]).get_decoder().layers:
        block.register_forward_hook(check_both_ways)
    return own


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call takes over the process's setting, and would undo the next line
    torch.set_num_threads(count)
