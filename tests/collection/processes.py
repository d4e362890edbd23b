"""The command line in real processes, and the mishaps that befall them.

They are forked from a server that has done the imports. With no launcher, nothing ends a rank that hangs.
"""

import ctypes
import gc
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed.run

from gradattr import cli, open_store
from gradattr.models.distributed.zero import import_deepspeed
from tests.collection.watch import wait_for_output
from tests.collector_internals import is_checking
from tests.exact import assert_rows_equal
from tests.launch import kill_with_children
from tests.tiny import VOCABULARY

ROWS = 12
COMMAND_LINE = Path(cli.__file__).with_name("__main__.py")
_SHORTEST = 12  # longer than the batches on which a model is tried out
IMPORTED_LATE = ["gradattr.collection.collect", "gradattr.attribution.exact.reranking"]
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload([__name__, *IMPORTED_LATE, "transformers.models.llama.modeling_llama"])
ONE_CPU_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
ONE_CPU_THREAD["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def write_rows(path, count=ROWS, seed=0):
    """Fewer rows of one seed are the first of more."""
    random = np.random.default_rng(seed)
    rows = [
        {"input_ids": random.integers(VOCABULARY, size=random.integers(_SHORTEST, 40)).tolist()} for _ in range(count)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def collect_words(model, data, out, *more, dim=64):
    words = ["collect", "--model", model, "--data", data, "--out", out, "--proj-dim", dim, "--store-dtype", "float32"]
    return [str(word) for word in (*words, "--device", "cpu", *more)]


def assert_same_store(path, expected):
    store, expected = open_store(path), open_store(expected)
    assert_rows_equal(store, expected)
    assert np.allclose(store.facts().loss, expected.facts().loss, rtol=1e-5)
    assert store.facts().line.tolist() == expected.facts().line.tolist()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """`work(*arguments)` on each rank, after `mishap()` on those that have one."""

    def __init__(self, work, *arguments, ranks=1, mishaps=None):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name, str(rank)) for rank in range(ranks)]
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank, log in enumerate(self._logs):
            variables = group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            started = (ONE_CPU_THREAD | variables, log, (mishaps or {}).get(rank), work, arguments)
            self.processes.append(_SERVER.Process(target=_run, args=started, daemon=True))
            self.processes[-1].start()

    def wait(self, seconds=300):
        """Each rank's exit code, and what each printed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(process.is_alive() for process in self.processes):
            if any(process.exitcode for process in self.processes):  # the others should notice and end by themselves
                deadline = min(deadline, time.monotonic() + 90)
            time.sleep(0.02)
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            if process.is_alive():
                kill_with_children(process.pid)
        with self._folder:
            printed = [log.read_text(errors="replace") for log in self._logs]
        assert None not in codes, f"a rank hangs: {printed}"
        return codes, printed


def run(words, ranks=1, mishaps=None):
    return Job(cli.main, words, ranks=ranks, mishaps=mishaps).wait()


def torchrun(words, folder):
    """Work for a job: the real launcher, in that folder. Its words name a script, and it forks its ranks too."""
    multiprocessing.current_process().daemon = False  # or it could have no children
    os.chdir(folder)
    torch.distributed.run.main(["--start-method=fork", "--run-path", "--master-addr=127.0.0.1", *map(str, words)])


def _run(environment, log, mishap, work, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits SIG_IGN
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if work is cli.main and "zero" in arguments[0]:
        import_deepspeed()
    if mishap:
        mishap()
    work(*arguments)


def on_batches(function):
    """Call `function(ids)` as each batch of rows to be stored enters any model."""

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[1] >= _SHORTEST - 1 and not is_checking():
            function(inputs[0])

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


def at_batch(number, action, *arguments):
    """Counted from 0. The rows before it are first let through the writing thread, so that tests can count them."""
    batches = itertools.count()

    def act(_):
        if next(batches) == number:
            wait_for_output()
            action(*arguments)

    return on_batches(act)


def send(number):
    os.kill(os.getpid(), number)


def throw(error):
    raise error


def pause(flag):
    """Create the file, and wait until it is gone."""
    Path(flag).touch()
    while Path(flag).exists():
        time.sleep(0.02)


def wait_for(flag, alive):
    deadline = time.monotonic() + 300
    while not Path(flag).exists():
        assert alive() and time.monotonic() < deadline
        time.sleep(0.02)


def signal_each_commit(number, first_batch=None):
    """The signal comes when a shard is written but not yet named, and perhaps in a batch before that."""
    rename = os.replace

    def replace(source, destination):
        if Path(destination).name.startswith("shard-"):
            send(number)
        rename(source, destination)

    os.replace = replace
    if first_batch is not None:
        at_batch(first_batch, send, number)
    else:
        at_batch(4, time.sleep, 300)  # or further rows might be finished while the shard of four is written


def mount_small_disk(folder):
    """A tmpfs that only this process sees. Gives a function that remounts it, or None where that is not allowed."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_user_and_mounts, remount, read_only = 0x10020000, 32, 1
    if sys.platform != "linux" or libc.unshare(new_user_and_mounts):
        return None
    try:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except OSError:
        return None

    def mount(flags):
        return libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(flags), b"size=1m") == 0

    return (lambda *, writable: mount(remount | (0 if writable else read_only))) if mount(0) else None


def failure_of(words):
    """The exit code of a command in this process."""
    try:
        cli.main(words)
    except SystemExit as stop:
        return stop.code
    return 0


def fill_the_disk(words, out, clean):
    """Exits with 77 if there can be no disk to fill."""
    remount = mount_small_disk(out.parent)
    if remount is None:
        sys.exit(77)
    ballast = out.parent / "ballast"

    def fill():
        status = os.statvfs(out.parent)
        ballast.write_bytes(bytes(status.f_bavail * status.f_frsize))

    fill()
    assert failure_of(words) == 2 and list(out.parent.iterdir()) == [ballast]
    ballast.unlink()
    # First a shard finds no room, and then the end of the run.
    for batch in (5, ROWS - 4 - 1):
        with at_batch(batch, fill):
            assert failure_of(words) == 2
        ballast.unlink()
    assert remount(writable=False) and failure_of(words) == 2
    assert remount(writable=True) and failure_of(words) == 0
    assert_same_store(out, clean)
    assert remount(writable=False) and failure_of(words) == 0 and failure_of([*words, "--overwrite"]) == 2
    assert_same_store(out, clean)
