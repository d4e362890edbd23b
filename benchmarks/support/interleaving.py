"""Processes that take turns of one batch, so that a drift in the machine's speed falls on all of them alike."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch

ROOT = Path(__file__).resolve().parents[2]
_PIPE = "TURNS_PROGRESS_FD"


def environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}


def failure(log: Path, code: int) -> SystemExit:
    ending = log.read_text(errors="replace")[-3000:]
    return SystemExit(f"{ending}\nA process failed with code {code}. Its whole output is in {log}.")


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # getrusage would count the peak of the process that started this one.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_in_turns(commands: dict[Path, list[str]]) -> None:
    """Each command holds a `Clock`, and is keyed by its log. The turn goes to the one that has seen fewest tokens."""
    with ExitStack() as stack:
        running = {}
        for log, command in commands.items():
            ours, theirs = os.pipe()
            output = stack.enter_context(log.open("w"))
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "pass_fds": [theirs]}
            process = subprocess.Popen(command, env=environment() | {_PIPE: str(theirs)}, bufsize=0, **streams)
            stack.enter_context(process)
            stack.callback(process.kill)
            os.close(theirs)
            running[log] = process, stack.enter_context(open(ours))
        seen: dict[Path, int] = {}

        def wait_for(log: Path) -> None:
            process, progress = running[log]
            if line := progress.readline():
                seen[log] = int(line)
                process.send_signal(signal.SIGSTOP)  # or its other threads would work on another's time
            elif process.wait():
                raise failure(log, process.returncode)

        for log in running:
            wait_for(log)
        while seen:
            log = min(seen, key=seen.__getitem__)
            del seen[log]
            running[log][0].send_signal(signal.SIGCONT)
            with suppress(BrokenPipeError):  # it has died, which is reported next
                running[log][0].stdin.write(b"\n")
            wait_for(log)


class Clock:
    """Counts this process's turns only. `one_off` is the part of `seconds` that more rows would not add to."""

    def __init__(self, shortest_row: int) -> None:
        self.seconds = self.one_off = 0.0
        self._tokens, self._shortest_row = 0, shortest_row
        self._lock = threading.Lock()

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Batches are seen as they enter the embedding, and not by a hook, which a tool might notice."""
        embed = torch.nn.Embedding.forward

        def forward(layer: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
            with self._lock:
                self._before(ids.numel())
            return embed(layer, ids)

        self._wait()
        with patch.object(torch.nn.Embedding, "forward", forward):
            yield
        self._count()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """For a cost that does not grow with the rows, but is paid after the first of them."""
        before = self._count()
        yield
        self.one_off += self._count() - before

    def _before(self, tokens: int) -> None:
        self._count()
        if not self._tokens:
            self.one_off = self.seconds
            if tokens < self._shortest_row or not torch.is_grad_enabled():  # the probe batch, or the header's probe
                return
        self._wait()
        self._tokens += tokens

    def _wait(self) -> None:
        os.write(int(os.environ[_PIPE]), b"%d\n" % self._tokens)
        if not sys.stdin.readline():
            sys.exit("The process that gives the turns has ended.")
        self._since = time.perf_counter()

    def _count(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds, self._since = self.seconds + now - self._since, now
        return self.seconds
