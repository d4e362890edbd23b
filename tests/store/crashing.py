"""Real processes, killed or racing. Run as a program, so that it can fork without torch's threads around."""

import itertools
import os
import re
import shutil
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

from gradattr import open_store
from tests.store.making import collect, flip_byte, make_header, shards_of, vectors_for, writer_for

OLD, NEW = make_header((8, 4), seed=1), make_header((8, 4))
ATTACHED = {"attachments": {"v": np.ones(2)}}


def fork(work):
    if child := os.fork():
        return child
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at(moment):
    """SIGKILL this process just before its `moment`th change to the disk."""
    calls = itertools.count()

    def guarded(function):
        def call(*arguments, **keywords):
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    for name in ("replace", "link", "unlink", "rmdir", "mkdir"):
        setattr(os, name, guarded(getattr(os, name)))


def check(out):
    store = open_store(out)
    for dim in (8, 4):
        assert np.array_equal(np.vstack(list(store.blocks(dim))), vectors_for(6, dim))
    assert store.attachments["v"].tolist() == [1, 1]
    assert not list(out.parent.rglob("*.tmp")) and not list(out.parent.rglob("*.work"))
    assert len(list(out.parent.rglob("shards-*"))) == out.is_dir()


def disk_state(folder):
    """Every name, less its random part, and every file's content."""
    return sorted(
        (
            re.sub("-[0-9a-f]{8,16}(?=[.])", "", str(path.relative_to(folder))),
            path.read_bytes() if path.is_file() else b"",
        )
        for path in folder.rglob("*")
    )


def kill_everywhere(root, name, scenario):
    start, checked = root / "start" / name, []
    start.parent.mkdir()
    if scenario != "fresh":
        collect(start, 4 if scenario == "append" else 6, OLD if scenario == "overwrite" else NEW, **ATTACHED)
    if scenario == "repair" and start.is_dir():
        flip_byte(shards_of(start)[0], -40)
    elif scenario == "repair":
        os.truncate(start, start.stat().st_size - 40)
    for moment in itertools.count():
        out = shutil.copytree(start.parent, root / str(moment)) / name

        def run(out=out):
            collect(out, 6, NEW, overwrite=scenario == "overwrite", **ATTACHED)

        code = exit_code(fork(lambda moment=moment: (die_at(moment), run())))
        if code == 0:
            return moment
        assert code == -signal.SIGKILL
        if (state := disk_state(out.parent)) in checked:  # many calls change nothing
            continue
        checked.append(state)
        if scenario == "overwrite":
            kept = np.asarray(open_store(out)) if out.is_dir() else np.load(out)
            assert any(np.array_equal(kept, vectors_for(6, seed=seed)) for seed in (0, 1))
        run()
        check(out)


def race(root, name, scenario):
    for attempt in range(6):
        out = root / str(attempt) / name
        overwrite = attempt % 2 == 1
        if overwrite:
            collect(out, 6, OLD)
        start, go = os.pipe()

        def run(index, out=out, start=start, overwrite=overwrite):
            os.read(start, 1)
            collect(out, 6, NEW, part=(index, 4), overwrite=overwrite, shard_rows=1, **ATTACHED)

        children = [fork(lambda index=index: run(index)) for index in (1, 2, 3, 4)]
        os.write(go, b"1234")
        assert [exit_code(child) for child in children] == [0] * 4
        check(out)
    return attempt


def orphan(root, name, scenario):
    """A killed writer's forked helper lives on, and must not keep the lock."""
    (hold, let_go), (ready, tell) = os.pipe(), os.pipe()

    def run():
        writer_for(root / name, 6, NEW, **ATTACHED)
        fork(lambda: (os.close(let_go), os.write(tell, b"1"), os.read(hold, 1)))
        os.read(ready, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(fork(run)) == -signal.SIGKILL
    return len(collect(root / name, 6, NEW, **ATTACHED)[0])


if __name__ == "__main__":
    root, name, scenario = sys.argv[1:]
    os.fsync = lambda _: None  # slow, and only matters when the machine dies
    print({"race": race, "orphan": orphan}.get(scenario, kill_everywhere)(Path(root), name, scenario))
