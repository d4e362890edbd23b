"""Tokenizing in several processes gives what one gives, and leaves none behind."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from itertools import cycle
from types import SimpleNamespace

import cloudpickle
import loky
import numpy as np
import psutil
import pytest

from gradattr import GradattrError
from gradattr.data.examples import TokenFile
from gradattr.data.tokens import tokenization, workers
from tests.data.support import END, assistant, examples_of, jsonl, user, written
from tests.launch import ROOT
from tests.tiny import tiny_tokenizer


def before_each_write(monkeypatch, action):
    """Call `action` with the number of rows written so far, before each row is written."""
    append = TokenFile.append

    def watched(self, *arguments, **location):
        action(len(self))
        append(self, *arguments, **location)

    monkeypatch.setattr(TokenFile, "append", watched)


def mixed_rows(number, seed=0, bad=True):
    """Every shape and every kind of note, each first met somewhere in the file."""
    kinds = [
        lambda text: {"prompt": text, "completion": text[::-1]},
        lambda text: {"messages": [user(text), assistant("a"), user("b"), assistant(text)], "id": 1},
        lambda text: {"text": text},
        lambda text: {"input_ids": [len(text), 5, 6]},
        lambda text: {"chosen": f"yes {text}", "rejected": f"no {text}"},
        lambda text: {"prompt": text + END, "completion": "é"},
        lambda text: {"messages": [user(text), {"role": "tool", "content": "1"}, assistant(text)]},
    ]
    if bad:
        kinds += [lambda text: {"input_ids": [1, 999]}, lambda text: {"unknown": text}, lambda text: [text]]
    random = np.random.default_rng(seed)
    picks = [0] * 8 + random.integers(len(kinds), size=number - 8).tolist()
    return [kinds[pick](f"row {at} " * random.integers(1, 9)) for at, pick in enumerate(picks)]


def outcome(capsys, source, tokenizer=None, **options):
    try:
        with examples_of(source, tokenizer, max_length=120, **options) as examples:
            columns = [getattr(examples, name).tolist() for name in ("hashes", "flags", "lengths", "line", "origin")]
            rows = [examples.marked(row) + examples.preview(row) for row in range(len(examples))]
            result = columns, rows, examples.record(), examples.rows_digest
    except GradattrError as error:
        result = str(error)
    return result, capsys.readouterr().err


class CopiesInThisProcess:
    """Pickled copies of the tokenizer take turns in place of loky's pool, which takes seconds to start."""

    def __init__(self, number, initargs, **_):
        self._copies = cycle([cloudpickle.loads(initargs[0]) for _ in range(number)])

    def submit(self, _, group):
        future = Future()
        future.set_result(cloudpickle.loads(cloudpickle.dumps(next(self._copies)(group))))
        return future

    def shutdown(self, **_):
        pass


@pytest.fixture
def spread(monkeypatch):
    """Calling it makes workers start after the first group. Gives their number, and their work after that group."""
    monkeypatch.setattr(tokenization, "GROUP_ROWS", 4)

    def switch_on(pool=CopiesInThisProcess, cores=2):
        seen = SimpleNamespace(workers=0, futures=[])

        class Watched(pool):
            def __init__(self, number, **settings):
                super().__init__(number, **settings)
                seen.workers, self.started = number, False

            def submit(self, *arguments):
                future = super().submit(*arguments)
                if self.started:
                    seen.futures.append(future)
                else:
                    future.exception(120)  # or the rows would run out before a worker is up
                    self.started = True
                return future

        monkeypatch.setattr(workers, "SECONDS_BEFORE_WORKERS", 0)
        monkeypatch.setattr(loky, "cpu_count", lambda: cores)
        monkeypatch.setattr(loky, "ProcessPoolExecutor", Watched)
        return seen

    return switch_on


def worker_processes(parent):
    return [child for child in parent.children() if "--process-name" in child.cmdline()]


def test_workers_give_the_same_rows_and_notes_and_one_that_dies_loses_nothing(tmp_path, capsys, monkeypatch, spread):
    path = written(tmp_path / "a.jsonl", jsonl(mixed_rows(200)))
    expected, notes = outcome(capsys, path, keep_bad_rows=True)
    seen = spread(loky.ProcessPoolExecutor)

    def kill_one(rows_written):
        if rows_written == 150:
            worker_processes(psutil.Process())[0].kill()
            time.sleep(0.3)

    before_each_write(monkeypatch, kill_one)
    actual, printed = outcome(capsys, path, keep_bad_rows=True)
    others = [line for line in printed.splitlines() if "one process" not in line]
    assert actual == expected and sorted(others) == sorted(notes.splitlines())
    assert len(printed.splitlines()) == len(others) + 1
    assert len(seen.futures) > 30 and not worker_processes(psutil.Process())


@pytest.mark.parametrize("options", [{}, {"keep_bad_rows": True}, {"keep_bad_rows": True, "loss_on": "completion"}])
def test_workers_give_the_same_tokens_or_the_same_error(tmp_path, capsys, spread, options):
    path = written(tmp_path / "a.jsonl", jsonl(mixed_rows(30, bad=False) + mixed_rows(20)[8:]))
    expected, _ = outcome(capsys, path, **options)
    seen = spread()
    assert outcome(capsys, path, **options)[0] == expected and seen.futures


def test_a_file_that_breaks_off_while_workers_run_is_refused(tmp_path, spread):
    path = written(tmp_path / "a.json", "[" + '{"text": "a"},\n' * 40 + '{"text": "a" "b"')
    seen = spread()
    with pytest.raises(GradattrError, match="a.json, line 41"):
        examples_of(path, keep_bad_rows=True)
    assert seen.futures


def test_only_a_few_groups_are_read_ahead(monkeypatch, spread):
    class Counted:
        def __iter__(self):
            for number in range(200):
                self.read = number
                yield {"text": "a"}

    gc.unfreeze()  # what conftest.py froze
    rows, ahead, seen = Counted(), [], spread()
    before_each_write(monkeypatch, lambda rows_written: ahead.append(rows.read - rows_written))
    assert len(examples_of(rows)) == 200 and seen.futures and max(ahead) < 5 * 4
    assert not gc.get_freeze_count()


@pytest.mark.parametrize("trouble", ["cannot be pickled", "other tokens"])
def test_a_tokenizer_that_cannot_be_copied_stays_in_one_process(capsys, spread, trouble):
    class Uncopyable(type(tiny_tokenizer())):
        def __getstate__(self):
            if trouble == "cannot be pickled":
                raise TypeError(trouble)
            return vars(self) | {"split_special_tokens": True}

    tokenizer, rows = tiny_tokenizer(), mixed_rows(20, bad=False)
    tokenizer.__class__ = Uncopyable
    expected, _ = outcome(capsys, rows, tokenizer)
    seen = spread()
    actual, printed = outcome(capsys, rows, tokenizer)
    assert actual == expected and not seen.futures and printed.count(trouble) == 1


def test_small_files_and_token_ids_start_no_process(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(loky, "ProcessPoolExecutor", lambda *_, **__: pytest.fail("started"))
    monkeypatch.setattr(tokenization, "GROUP_ROWS", 4)
    assert len(examples_of(mixed_rows(20, bad=False))) == 20
    monkeypatch.setattr(workers, "SECONDS_BEFORE_WORKERS", 0)
    assert len(examples_of([{"input_ids": [1, 2]}] * 20)) == 20


@pytest.mark.parametrize("cores, ranks, expected", [(64, 1, 8), (16, 4, 4), (8, 8, 0), (1, 1, 0)])
def test_the_ranks_of_a_node_share_the_cores_that_they_may_use(monkeypatch, spread, cores, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    seen = spread(cores=cores)
    assert len(examples_of(["a"] * 12)) == 12 and seen.workers == expected


# Its tokenizer is its own, since each of the three processes would take seconds to import transformers.
SCRIPT = """
import itertools, signal, sys
import loky
from gradattr.data import RowOptions, TokenOptions, open_rows, tokenize
from gradattr.data.tokens import workers

class Letters:
    bos_token = eos_token = chat_template = None

    def __call__(self, text, **_):
        return {"input_ids": list(text.encode()) if isinstance(text, str) else [list(one.encode()) for one in text]}

class Endless:
    def __iter__(self):
        return itertools.repeat({"text": "a"})

submit, sent = loky.ProcessPoolExecutor.submit, itertools.count()

def noting(*arguments):
    if next(sent) == 10:
        print("busy", flush=True)
    return submit(*arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)
workers.SECONDS_BEFORE_WORKERS = 0
loky.cpu_count, loky.ProcessPoolExecutor.submit = lambda: 2, noting
try:
    tokenize(open_rows(Endless(), RowOptions()), Letters(), TokenOptions(), vocabulary=999, context=None)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGKILL"])
def test_a_script_with_no_main_guard_runs_once_and_leaves_no_process(tmp_path, how):
    command = [sys.executable, written(tmp_path / "script.py", SCRIPT)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as script:
        try:
            assert [script.stdout.readline() for _ in range(2)] == ["started\n", "busy\n"]
            assert len(worker_processes(psutil.Process(script.pid))) == 2
            if how == "Ctrl-C":
                os.killpg(script.pid, signal.SIGINT)
            else:
                script.kill()
            # The pipes close only when every process that the script started has ended.
            printed, errors = script.communicate(timeout=60)
        finally:
            script.kill()
    assert script.returncode == (130 if how == "Ctrl-C" else -signal.SIGKILL)
    assert not printed and "Traceback" not in errors
