"""Kills `gradattr collect` with SIGKILL at seeded moments, reruns it, and compares the store with a clean run's.

A moment is a line of gradattr's own code, drawn evenly from those that a whole run executes in one place: a phase of
the main thread, the writing thread, or one of the two worker threads. The stack at the kill must be that thread's.
No row whose commit had returned may be computed again.
Equal means: the same header and attachments; every fact of every row the same, and the loss to 1e-5; rows that were
committed before the kill the same to the bit; the others within 1e-5 of their length, since a resumed run batches
them differently and float32 sums then round differently. No temporary file or work folder may be left.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gradattr.collection.collect  # imported once, for all the forked runs
from gradattr import cli, open_store
from gradattr.collection.output import OutputThread

ROWS, DIMS, TOLERANCE = 24, (64, 16), 1e-5
PACKAGE = os.path.dirname(gradattr.__file__)
# In the main thread, the phase of a line is that of the innermost of these functions around it.
PHASES = {
    ("writer.py", "open_writer"): "opening",
    ("collector.py", "run"): "computing",
    ("writer.py", "commit"): "committing",
    ("writer.py", "finish"): "exporting",
}
WRITING, WORKERS = "the writing thread", ("the first worker", "the second worker")
# Where to kill, and with how many of torch's threads. It takes two for worker threads to start.
PLACES = [(phase, 1) for phase in PHASES.values()] + [(place, 2) for place in ("computing", WRITING, *WORKERS)]
# What was at --out before, and its name.
SCENARIOS = [(before, name) for before in ("nothing", "fewer rows", "another result") for name in ("x.npy", "x")]


def in_child(work: Callable[[], object], log: Path) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Tracer:
    """Runs a command and counts each place's lines, but dies just before the line that `moment` names.

    What it sees goes to the file `events` at once, as lines of JSON, since nothing else outlives the kill.
    """

    def __init__(self, events: Path, moment: tuple[str, int] | None) -> None:
        self._events, self._moment = os.open(events, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), moment
        self._lines, self._local = Counter[str](), threading.local()
        self._gradients: list[object] = []  # each worker thread's own copy of the model

    def run(self, words: list[str]) -> None:
        threading.settrace(self._trace)
        sys.settrace(self._trace)
        cli.main(words)
        sys.settrace(None)
        self._record("lines", self._lines)

    def _trace(self, frame: FrameType, event: str, _: object) -> Callable | None:
        code = frame.f_code
        # How often `wait` loops depends on the writing thread's pace, and counts must be the same in every run.
        # `_use_threads` runs before a worker has a batch, by which its stack could be known.
        if not code.co_filename.startswith(PACKAGE) or code.co_name in ("wait", "_use_threads"):
            return None
        if not hasattr(self._local, "places"):
            self._local.places = places_of_thread()
        places = self._local.places
        if event == "line" and places:
            if self._moment == (places[-1], self._lines[places[-1]]):
                self._record("killed", [self._thread_of(frame), f"{Path(code.co_filename).name}:{frame.f_lineno}"])
                os.kill(os.getpid(), signal.SIGKILL)
            self._lines[places[-1]] += 1
        elif event in ("call", "return"):
            function = (os.path.basename(code.co_filename), code.co_name)
            if function in PHASES and threading.current_thread() is threading.main_thread():
                places.append(PHASES[function]) if event == "call" else places.pop()
            if (*function, event) == ("writer.py", "commit", "return"):
                self._record("committed", np.setdiff1d(np.arange(ROWS), frame.f_locals["self"].pending()).tolist())
            elif (*function, event) == ("writer.py", "add", "call"):
                self._record("computed", frame.f_locals["rows"].tolist())
            elif (*function, event) == ("threads.py", "submit", "call"):
                self._gradients = [worker.gradients for worker in frame.f_locals["self"]._workers]
        return self._trace

    def _thread_of(self, frame: FrameType) -> str:
        """By what is on the stack, so as to check the names of threads, by which the moment was found."""
        stack = [item for item, _ in traceback.walk_stack(frame)]
        if any(item.f_code is Tracer.run.__code__ for item in stack):
            return "the main thread"
        if any(item.f_code is OutputThread._add.__code__ for item in stack):
            return WRITING
        outermost = [item for item in stack if item.f_code.co_filename.startswith(PACKAGE)][-1]
        for worker, gradients in zip(WORKERS, self._gradients, strict=False):
            if any(value is gradients for value in outermost.f_locals.values()):
                return worker
        return f"a thread in {outermost.f_code.co_name}"

    def _record(self, name: str, value: object) -> None:
        os.write(self._events, f"{json.dumps([name, value])}\n".encode())


def places_of_thread() -> list[str]:
    thread = threading.current_thread()
    if thread.name.startswith("gradattr-worker"):
        # They have one name, and are listed in the order in which they started.
        return [WORKERS[[other for other in threading.enumerate() if other.name == thread.name].index(thread)]]
    return [WRITING] if thread.name.startswith("gradattr-output") else []


def make_inputs(root: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, tie_word_embeddings=True, **sizes))
    rows = [torch.randint(100, (int(length),)) for length in torch.randint(4, 40, (ROWS,))]
    optimizer = torch.optim.Adam(model.named_parameters(), eps=1e-4)
    for ids in rows[:4]:
        model(ids[None], labels=ids[None]).loss.backward()
        optimizer.step()
    model.save_pretrained(root / "model")
    torch.save(optimizer.state_dict(), root / "model/optimizer.pt")
    for name, count in (("all", ROWS), ("first", ROWS // 3)):
        (root / f"{name}.jsonl").write_text("\n".join(json.dumps({"input_ids": ids.tolist()}) for ids in rows[:count]))


def command(root: Path, out: Path, *more: str, data: str = "all") -> list[str]:
    """With two dimensions and a transform that has attachments, so that every kind of file is written."""
    words = f"--proj-dim {DIMS[0]},{DIMS[1]} --transform rms --store-dtype float32 --shard-rows 5 --batch-tokens 60"
    places = ["--model", root / "model", "--data", root / f"{data}.jsonl", "--out", out]
    return ["collect", *map(str, places), *words.split(), "--device", "cpu", *more]


def vectors(out: Path) -> np.ndarray:
    if out.suffix:
        return np.hstack([np.load(out), np.load(out.with_suffix(f".{DIMS[1]}.npy"))])
    return np.hstack([np.vstack(list(open_store(out).blocks(dim))) for dim in DIMS])


def compare(out: Path, clean: Path, committed: list[int]) -> float:
    """The largest difference of a row, over its length."""
    store, expected, actual, wanted = open_store(out), open_store(clean), vectors(out), vectors(clean)
    assert replace(store.header, settings={}) == replace(expected.header, settings={}), "the headers differ"
    np.testing.assert_equal(dict(store.attachments), dict(expected.attachments))
    np.testing.assert_equal(vars(store.facts()) | {"loss": 0}, vars(expected.facts()) | {"loss": 0})
    np.testing.assert_allclose(store.facts().loss, expected.facts().loss, rtol=TOLERANCE)
    np.testing.assert_array_equal(actual[committed], wanted[committed])
    difference = (np.linalg.norm(actual - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()
    assert difference <= TOLERANCE, f"a row differs by {difference}"
    left, normal = ({path.name for path in place.parent.iterdir()} for place in (out, clean))
    assert left == normal and not list(out.parent.rglob("*.tmp")), f"files are left over: {left}"
    return float(difference)


class Scenario:
    def __init__(self, root: Path, before: str, name: str, threads: int) -> None:
        self._root, self._name, self._threads, self._log = root, name, threads, root / "log"
        self._folder = Path(tempfile.mkdtemp(dir=root))
        start = self._folder / "start"
        start.mkdir()
        self._more = ["--overwrite"] if before == "another result" else []
        if before == "fewer rows":
            self._run(command(root, start / name, data="first"))
        elif before == "another result":
            self._run(command(root, start / name, "--seed", "1"))
        self._clean = self._fresh("clean")
        [self.lines] = self._run(command(root, self._clean, *self._more))["lines"]

    def kill_and_resume(self, place: str, line: int) -> tuple[float, int]:
        """The largest difference from the clean store, and how many rows were kept."""
        out = self._fresh("killed")
        words = command(self._root, out, *self._more)
        killed = self._run(words, (place, line))
        [(thread, where)] = killed["killed"]
        assert thread == ("the main thread" if place in PHASES.values() else place), f"killed {thread} at {where}"
        committed = sorted({row for rows in killed["committed"] for row in rows})
        if self._more:
            old, new = (np.asarray(open_store(path)) for path in (self._folder / "start" / self._name, self._clean))
            kept = np.load(out) if out.suffix else np.asarray(open_store(out))
            assert np.array_equal(kept, old) or np.array_equal(kept, new), f"at {where}, neither result is whole"
            if np.array_equal(kept, new):  # --overwrite has done its work, and may start afresh
                committed = []
        again = set(committed) & {row for rows in self._run(words)["computed"] for row in rows}
        assert not again, f"after a kill at {where}, the committed rows {sorted(again)} were computed again"
        return compare(out, self._clean, committed), len(committed)

    def _fresh(self, name: str) -> Path:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        return shutil.copytree(self._folder / "start", self._folder / name) / self._name

    def _run(self, words: list[str], moment: tuple[str, int] | None = None) -> dict[str, list]:
        """What the tracer recorded, by name."""
        events, expected = self._root / "events", -signal.SIGKILL if moment else 0

        def work() -> None:
            torch.set_num_threads(self._threads)
            Tracer(events, moment).run(words)

        self._log.write_text("")
        code = in_child(work, self._log)
        assert code == expected, f"exit code {code}, not {expected}:\n{self._log.read_text()}"
        recorded: dict[str, list] = {"committed": [], "computed": []}
        for name, value in map(json.loads, events.read_text().splitlines()):
            recorded.setdefault(name, []).append(value)
        return recorded


def main(kills: int, seed: int, root: Path) -> int:
    torch.set_num_threads(1)
    assert in_child(lambda: make_inputs(root), root / "log") == 0, (root / "log").read_text()
    draw = random.Random(seed)
    scenarios: dict[tuple[str, str, int], Scenario] = {}
    differences, kept, by_place = [], 0, Counter[str]()
    for kill in range(kills):
        place, threads = PLACES[kill % len(PLACES)]
        before, name = SCENARIOS[kill // len(PLACES) % len(SCENARIOS)]
        if (setting := (before, name, threads)) not in scenarios:
            scenarios[setting] = Scenario(root, *setting)
        line = draw.randrange(scenarios[setting].lines[place])
        by_place[place] += 1
        try:
            difference, rows = scenarios[setting].kill_and_resume(place, line)
        except (AssertionError, gradattr.GradattrError) as error:
            print(f"FAILED at line {line} of {place}, writing {name} over {before}: {error}", flush=True)
        else:
            differences.append(difference)
            kept += rows
    print(f"Kills: {', '.join(f'{count} in {place}' for place, count in by_place.items())}.")
    print(
        f"{len(differences)} of {kills} resumed stores equal the clean one: {differences.count(0)} to the bit, "
        f"and no row differs by more than {max(differences, default=0):.1e} of its length. "
        f"They kept all {kept:,} rows that were committed before a kill."
    )
    return kills - len(differences)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(args.kills, args.seed, Path(temporary)) > 0)
