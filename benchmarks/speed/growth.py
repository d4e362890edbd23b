"""How the time and memory of `select`, `audit` and ranking grow, from one size to ten times that size.

Each run is a process of its own. Time is CPU time, the better of two runs at the smaller size. Memory is how far the
resident peak rises, which counts the pages of a mapped file of scores too. A ratio of 10 means growth in proportion,
and 100 with the square.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from itertools import accumulate
from pathlib import Path

import numpy as np

import gradattr
from benchmarks.support.random_stores import random_header, write_random_store

Work = Callable[[], object]
TEMPLATE = "Please tell me where my parcel is now, its code is "


def letters(draw: random.Random, count: int) -> str:
    return "".join(draw.choices(string.ascii_lowercase, k=count))


def prose(draw: random.Random, count: int) -> list[str]:
    """Rows of 60 made-up words, whose frequencies follow Zipf's law."""
    words = [letters(draw, draw.randint(2, 9)) for _ in range(20_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return [" ".join(draw.choices(words, cum_weights=weights, k=60)) for _ in range(count)]


def template(draw: random.Random, count: int) -> list[str]:
    """Two rows have a Jaccard index of 0.6."""
    return [TEMPLATE + letters(draw, 16) for _ in range(count)]


def close_template(draw: random.Random, count: int) -> list[str]:
    """Two whole rows have a Jaccard index of 0.7, so the index rules out no pair unless the template is left out."""
    shared = letters(draw, 470)
    return [shared + letters(draw, 100) for _ in range(count)]


def copies(draw: random.Random, count: int) -> list[str]:
    originals = prose(draw, count // 10)
    return [draw.choice(originals) + letters(draw, 5) for _ in range(count)]


def write_pool(texts: list[str]) -> None:
    Path("pool.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def dedupe(pool: Callable[[random.Random, int], list[str]], threshold: float, rows: int) -> Work:
    write_pool(pool(random.Random(0), rows))
    return partial(gradattr.select, np.arange(rows, dtype=np.float32), "pool.jsonl", fraction=1, dedupe=threshold)


def quota(rows: int, targets: int, fraction: float, *, equal: bool = False) -> Work:
    write_pool([f"row {row}" for row in range(rows)])
    draw = np.random.default_rng(0)
    vectors = np.ones((targets, 16)) if equal else draw.normal(size=(targets, 16))
    gradattr.score(draw.normal(size=(rows, 16)), vectors, top_k=0, out="scores.npy", overwrite=True)
    return partial(gradattr.select, "scores.npy", "pool.jsonl", fraction=fraction, quota=True)


def ranking(rows: int, targets: int, top_k: int) -> Work:
    draw = np.random.default_rng(0)
    train, target = (draw.standard_normal((count, 16), np.float32) for count in (rows, targets))
    return partial(gradattr.score, train, target, top_k=top_k)


def audit(rows: int) -> Work:
    write_pool(prose(random.Random(0), rows))
    write_random_store(Path(f"store-{rows}"), rows, random_header(1024, "float16"))
    return partial(gradattr.audit, f"store-{rows}", data="pool.jsonl")


# Each makes its inputs for a size, and gives the work to measure.
CASES: dict[str, Callable[[int], Work]] = {
    "dedupe 0.8, prose": partial(dedupe, prose, 0.8),
    "dedupe 0.5, prose": partial(dedupe, prose, 0.5),
    "dedupe 0.8, ten copies of each row": partial(dedupe, copies, 0.8),
    "dedupe 0.8, one template": partial(dedupe, template, 0.8),
    "dedupe 0.8, one template, close to the threshold": partial(dedupe, close_template, 0.8),
    "quota of 5%, 1,000 targets, more rows": lambda size: quota(size, 1000, 0.05),
    "quota of 5%, more targets": lambda size: quota(10_000, size // 10, 0.05),
    "quota of all rows, 1,000 equal targets": lambda size: quota(size, 1000, 1, equal=True),
    "top 10, more targets": lambda size: ranking(10_000, size // 10, 10),
    "top tenth, 10 targets, more rows": lambda size: ranking(size, 10, size // 10),
    "audit, 1,024 dimensions": audit,
}


def peak_megabytes() -> float:
    """Not ru_maxrss, which starts at the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def cost(work: Work) -> tuple[float, float]:
    start, before = time.process_time(), peak_megabytes()
    with redirect_stderr(StringIO()):
        work()
    return time.process_time() - start, peak_megabytes() - before


def measure(make: Callable[[int], Work], size: int, repeats: int) -> tuple[float, float]:
    with redirect_stderr(StringIO()):
        work = make(size)
    costs = []
    for _ in range(repeats):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            costs.append(process.submit(cost, work).result())
    return min(costs)


def main(size: int, only: str) -> None:
    print(f"From size {size:,} to {10 * size:,}.")
    for name, make in CASES.items():
        if only in name:
            times, peaks = zip(measure(make, size, 2), measure(make, 10 * size, 1), strict=True)
            print(
                f"{name}: {times[0]:.2f} to {times[1]:.2f} s ({times[1] / times[0]:.1f} times), "
                f"{peaks[0]:.0f} to {peaks[1]:.0f} MB ({peaks[1] / max(peaks[0], 1):.1f} times)",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000, help="rows, or ten times the targets, at the smaller size")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        main(args.size, args.only)
