"""Nanoseconds a number for cosine scores of each number format against 100 targets, and the peak memory.

Each store is made in a temporary folder, scored from the page cache and deleted. Times are the CPU time of a process
with one thread for its products, the best of several, so that other work on the machine counts little.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import gradattr
from gradattr.store.header import Checkpoint, Header, Projection
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer

TARGETS = 100
# 16 KB a row, but for the last two, which show what the width alone costs.
CASES = ["float32:4096", "float16:8192", "int8:16384", "int4:32768", "int1:131072", "float16:131072", "float32:131072"]


def make_store(out: Path, count: int, dim: int, number_format: str) -> None:
    header = Header(
        features="gradient",
        checkpoints=(Checkpoint("random", None, None, {}, "random", None),),
        parameters=(),
        projection=Projection("sketch", 1, 0, (dim,), ("",)),
        transform="none",
        number_format=number_format,
        tokenizer=None,
        data={},
        settings={},
        fixed={},
    )
    # Rows are windows on one stream of random numbers, which is much quicker than drawing each.
    stream = np.random.default_rng(count).standard_normal(count + dim, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(stream, dim)
    with open_writer(out, header, hashes=np.arange(count), overwrite=False, shard_rows=None) as writer:
        for rows in np.array_split(writer.pending(), max(1, count * dim // 2_000_000)):
            writer.add(rows, {dim: windows[rows]}, RowFacts(*np.zeros((7, len(rows))), [""] * len(rows)))
        writer.finish()


def make_stores(folder: Path, count: int, dim: int, number_format: str) -> None:
    make_store(folder / "train", count, dim, number_format)
    make_store(folder / "targets", TARGETS, dim, "float16")


def measure(folder: Path, repeats: int) -> tuple[float, int]:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        gradattr.score(folder / "train", folder / "targets")
        times.append(time.process_time() - start)
    return min(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="FORMAT:DIM")
    parser.add_argument("--numbers", type=float, default=4e8, help="in each store")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    # A process for each step, so that the peak memory is that of scoring alone.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in args.cases:
            number_format, dim = case.split(":")[0], int(case.split(":")[1])
            count = int(args.numbers // dim)
            with tempfile.TemporaryDirectory() as folder:
                pool.apply(make_stores, (Path(folder), count, dim, number_format))
                seconds, peak = pool.apply(measure, (Path(folder), args.repeats))
            cost = f"{1e9 * seconds / (count * dim):5.2f} ns a number {1e6 * seconds / count:6.0f} us a row"
            print(f"{number_format:8}{count:8,} x {dim:<7}{cost} {peak / 1000:5.0f} MB", flush=True)
