"""Time and peak memory of `gradattr score` on large stores, beside the bare numpy product.

The stores are made in FOLDER if they are not there, and take 22 GB. Each figure is the best of several whole
processes. The largest store need not fit in the page cache, so growth is measured from the disk at both sizes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from gradattr.store.header import Checkpoint, Header, Projection
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer

DIM = 8192
STORES = {"target.npy": 100, "train.npy": 100_000, "half": 100_000, "million": 1_000_000}
BARE_PRODUCT = "import numpy as np; np.load('train.npy', mmap_mode='r') @ np.load('target.npy').T"


def make_store(out: Path, count: int, dim: int = DIM) -> None:
    header = Header(
        features="gradient",
        checkpoints=(Checkpoint("random", None, None, {}, "random", None),),
        parameters=(),
        projection=Projection("sketch", 1, 0, (dim,), ("",)),
        transform="none",
        number_format="float32" if out.suffix else "float16",
        tokenizer=None,
        data={},
        settings={},
        fixed={},
    )
    # Rows are windows on one stream of random numbers, which is much quicker than drawing each.
    stream = np.random.default_rng(count).standard_normal(count + dim, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(stream, dim)
    with open_writer(out, header, hashes=np.arange(count), overwrite=False, shard_rows=None) as writer:
        pending = writer.pending()
        for start in range(0, len(pending), 500):
            rows = pending[start : start + 500]
            texts = [f"Row {row}. " + "Some words. " * 20 for row in rows]
            writer.add(rows, {dim: windows[rows]}, RowFacts(*np.zeros((6, len(rows))), rows, texts))
        writer.finish()


def evict(store: Path) -> None:
    for path in store.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(label: str, arguments: list[str], folder: Path, repeats: int, uncached: str | None = None) -> float:
    times, peak = [], 0
    for _ in range(repeats):
        if uncached:
            evict(folder / uncached)
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{label} failed")
        times.append(time.perf_counter() - start)
        peak = max(peak, usage.ru_maxrss)
    print(f"{label:42}{min(times):7.2f} s {peak / 1000:6.0f} MB", flush=True)
    return min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--make-only", action="store_true")
    args = parser.parse_args()
    if args.make_only:
        for name, count in STORES.items():
            make_store(args.folder / name, count)
        if not (args.folder / "bare.npy").exists():
            os.link(args.folder / "train.npy", args.folder / "bare.npy")
        raise SystemExit
    if not (args.folder / "bare.npy").exists():
        # In a process of its item, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, str(args.folder), "--make-only"], check=True)

    def score(label: str, train: str, *flags: str, cold: bool = False) -> float:
        command = ["-m", "gradattr", "score", train, "target.npy", *flags]
        return measure(label, command, args.folder, args.repeats, train if cold else None)

    measure("bare numpy product, 100,000 rows", ["-c", BARE_PRODUCT], args.folder, args.repeats)
    score("float32 .npy with its record, to --out", "train.npy", "--out", "scores.npy")
    score("bare float32 .npy, to --out", "bare.npy", "--out", "scores.npy")
    score("half-precision store, to --out", "half", "--out", "scores.npy")
    cached = score("half-precision store, top 10", "half")
    small = score("the same, from the disk", "half", cold=True)
    large = score("1,000,000 rows, top 10, from the disk", "million", cold=True)
    print(f"Ten times the rows took {large / small:.1f} times as long, or {large / cached:.1f} times the cached run.")
