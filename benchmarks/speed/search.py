"""How long searching a store takes, beside the time to read its bytes or to multiply its rows.

Every figure is a ratio of CPU times within this run, with one thread, and each time is the best of several. Stores are
written to a temporary folder, scored from the page cache and deleted. With --million, it reports the wall-clock time of
one target on a million rows of 16 KB instead, with all cores, from the disk and from the page cache.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

import gradattr
from benchmarks.support.random_stores import random_header, write_random_store
from gradattr.store.reader import read_header, shard_rows_of

DIMS = {"int1": 131_072, "int4": 32_768, "int8": 16_384, "float16": 8192}  # 16 KB a row
GOALS = {"int1": 10, "int4": 10, "int8": 10, "float16": 4}


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def best_time(work: Callable[[], object], repeats: int, clock: Callable[[], float] = cpu_seconds) -> float:
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def map_vectors(folder: Path) -> list[np.ndarray]:
    """Memory-map each shard's vectors as 64-bit integers."""
    maps = []
    for shard in shard_rows_of(gradattr.open_store(folder)).shards:
        for dim, location in shard.vectors.items():
            words = len(shard.rows) * location.number_format.row_bytes(dim) // 8
            maps.append(np.memmap(location.file.path, np.uint64, "r", location.offset, (words,)))
    return maps


def sum_bytes(maps: list[np.ndarray]) -> None:
    """After the first call, which pays for the page faults, this is the least that reading the bytes can take."""
    for words in maps:
        words.sum()


def run_command(*arguments: object) -> None:
    command = [sys.executable, "-m", "gradattr", "score", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def compare_interfaces(folder: Path, number_format: str, rows: int, targets: int, goal: float) -> Iterator[str]:
    """Time each interface on a large store, less its time on a store of 16 rows.

    That leaves out what does not depend on the store: starting Python, and computing the targets' gradients. One target
    is compared with summing the store's bytes, and several with a float32 matrix product.
    """
    from tests.tiny import tiny_model, token_rows

    model, target_rows, dim = tiny_model(), token_rows(targets), DIMS[number_format]
    small, large, target = (folder / f"{name}-{number_format}-{targets}" for name in ("small", "large", "target"))
    gradattr.collect(model, token_rows(16), out=small, proj_dim=dim, store_dtype=number_format)
    vectors = np.asarray(gradattr.collect(model, target_rows, out=target, proj_dim=dim, store_dtype="float32"))
    write_random_store(large, rows, read_header(small))
    if targets == 1:
        baseline, repeats = best_time(partial(sum_bytes, map_vectors(large)), 5), 5
        yield f"1 target on {rows:,} rows of {number_format}, over their sum at {1e6 * baseline / rows:.2f} us a row:"
    else:
        # The product is timed on a tenth of the rows, which is still far more than the cache holds.
        matrix = np.random.default_rng(0).standard_normal((rows // 10, dim), np.float32)
        baseline, repeats = 10 * best_time(lambda: matrix @ vectors.T, 5), 2
        yield f"{targets} targets on {rows:,} rows of {number_format}, over a float32 product of {baseline:.2f} s:"

    seconds: dict[str, list[float]] = {"command": [], "function": [], "session": []}
    for store in (small, large):
        seconds["command"].append(best_time(partial(run_command, store, target), repeats))
        seconds["function"].append(best_time(partial(gradattr.score, store, target), repeats))
        with gradattr.session(store, model=model) as session:
            seconds["session"].append(best_time(partial(session.score, target_rows), repeats))
    for name, (fixed, whole) in seconds.items():
        yield (
            f"  {name:9}{(whole - fixed) / baseline:5.2f} (goal {goal}), "
            f"or {whole / baseline:.2f} with the {fixed:.3f} s that 16 rows take"
        )
    shutil.rmtree(large)


def evict(store: Path) -> None:
    """Drop a store's shards from the page cache."""
    for path in store.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_and_warm(folder: Path, rows: int = 1_000_000) -> Iterator[str]:
    """Yield the wall-clock time of the whole command for one target on 1-bit rows of 16 KB."""
    train, target, header = folder / "million", folder / "million-target", random_header(DIMS["int1"], "int1")
    write_random_store(target, 1, replace(header, number_format="float32"))
    seconds = best_time(partial(write_random_store, train, rows, header), 1, time.perf_counter)
    yield f"Wrote {rows:,} rows of int1 in {seconds:.0f} s."
    for name, work in {
        "summing the bytes in one thread": lambda: sum_bytes(map_vectors(train)),
        "gradattr score": partial(run_command, train, target),
    }.items():
        evict(train)
        for cache in ("cold", "warm"):
            start = time.perf_counter()
            busy = best_time(work, 1)
            yield f"One target, {name}, {cache}: {time.perf_counter() - start:.2f} s, with {busy:.2f} s of CPU time"
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        seconds = best_time(partial(run_command, train, target), 1, time.perf_counter)
    yield f"The same in one thread: {seconds:.2f} s warm"
    shutil.rmtree(train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--million", action="store_true", help="needs 17 GB of disk, and as much memory to be warm")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every number of rows")
    parser.add_argument("--folder", type=Path, help="where the temporary folder is made; it should be on a real disk")
    args = parser.parse_args()

    def scaled(rows: int) -> int:
        return int(rows * args.scale)

    with tempfile.TemporaryDirectory(dir=args.folder) as temporary:
        folder = Path(temporary).absolute()
        if args.million:
            parts = [cold_and_warm(folder, scaled(1_000_000))]
        else:
            os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
            threadpool_limits(1)
            parts = [compare_interfaces(folder, name, scaled(65_536), 1, goal) for name, goal in GOALS.items()]
            parts.append(compare_interfaces(folder, "float16", scaled(100_000), 100, 1.3))
        for part in parts:
            with redirect_stderr(StringIO()):  # hides the commands' notes
                for line in part:
                    print(line, flush=True)


if __name__ == "__main__":
    main()
