"""Lets the collector compute two batches at once on a CPU, each on a worker thread with half of torch's threads.

Within one batch, only the matrix products use several cores well. With two batches, the many small operations
between the products run in parallel too.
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
    """Two threads, each with a copy of the model's modules. The copies share the weights."""

    def __init__(self, gradients: PerExampleGradients) -> None:
        self._threads, self._closed = torch.get_num_threads(), threading.Event()
        self._workers = [
            _Worker(
                _copy_for_worker(gradients, self._closed),
                ThreadPoolExecutor(1, "gradattr-worker", _use_threads, (share,)),
            )
            for share in (self._threads // 2, self._threads - self._threads // 2)
        ]

    def submit(self, work: Callable[[PerExampleGradients], Pending], tokens: int) -> Pending:
        """Queue `work` on the worker that has been given fewer tokens, and return a function that waits for it."""
        # The choice must not depend on timing: workers may have different thread counts, and so round differently.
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
        """Stop the workers. A batch in progress stops at its next transformer block."""
        self._closed.set()
        for worker in self._workers:
            worker.thread.shutdown()
        torch.set_num_threads(self._threads)


def is_thread_safe(gradients: PerExampleGradients, reducer: Reducer) -> bool:
    """Tell whether two batches can run at once."""
    assert gradients.fused
    if any(map(has_hooks, gradients.forward.model.modules())):
        return False  # the user's hook would run on a copy, and in another thread
    if gradients.layer_map.unreached or gradients.layer_map.copies.weights:
        return False  # these parameters are outside the layers that gradattr supports directly
    # Unfused attention and a reference's sliding window both change a setting that all threads share.
    reference = gradients.objective.reference
    if not gradients.fused.fused_attention or (reference and reference.forward.window is not None):
        return False
    return reducer.thread_safe


def _copy_for_worker(gradients: PerExampleGradients, closed: threading.Event) -> PerExampleGradients:
    """Copy the modules but not the weights, so that a worker can add hooks without affecting the other."""
    assert gradients.fused
    forward = gradients.forward
    shared = [gradients.fused.verified, forward.max_over_ranks, *gradients.selection.parameters.values()]
    # This is deepcopy's memo: an object that is listed here is replaced by its entry, and is not copied.
    copies: dict[int, Any] = {id(value): value for value in shared}
    reference = gradients.objective.reference
    modules = list(forward.model.modules())
    if reference:
        modules += reference.forward.model.modules()
    for module in modules:
        for key, value in vars(module).items():
            if key not in ("_modules", "forward") and not isinstance(value, nn.Module):
                copies[id(value)] = value.copy() if "_hooks" in key and isinstance(value, dict) else value
    worker_gradients = copy.deepcopy(gradients, copies)

    def stop_if_closed(_: object) -> None:
        if closed.is_set():
            raise InterruptedError

    def stop_in_either_pass(block: nn.Module, inputs: Any, output: Tensor) -> None:
        stop_if_closed(output)
        if output.requires_grad:
            output.register_hook(stop_if_closed)

    for block in language_model(copies[id(forward.model)]).get_decoder().layers:
        block.register_forward_hook(stop_in_either_pass)
    return worker_gradients


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call takes over the process's setting, and would undo the next line
    torch.set_num_threads(count)
