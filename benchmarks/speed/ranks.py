"""Two one-thread ranks against one: the time of `collect`, and each rank's peak memory in every mode. Linux only.

`collect` is measured whole, from the model's name to the finished store, loading included. Python's imports are not
timed. Private memory is what belongs to the process alone; resident memory adds the mapped files (libraries and the
checkpoint), which the ranks of a node share and the kernel can drop.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import gradattr
from benchmarks.support.models import MODEL, arguments, chat_rows


def megabytes(key: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return int(line.split()[1]) * 1024 / 1e6


def run_rank(folder: Path, options: dict, sample_memory: bool) -> None:
    import gradattr.collection.collect
    from gradattr.models.distributed.zero import import_deepspeed

    if options.get("parallel") == "zero":
        import_deepspeed()
    figures = {"imports": megabytes("RssAnon"), "private": 0.0}

    def sample() -> None:
        # The kernel records the peak of resident memory, but not of its private part.
        while True:
            figures["private"] = max(figures["private"], megabytes("RssAnon"))
            time.sleep(0.002)

    if sample_memory:
        threading.Thread(target=sample, daemon=True).start()
    start, busy = time.time(), time.process_time()
    gradattr.collect(MODEL, folder / "rows.jsonl", out=folder / "store", device="cpu", **options)
    figures |= {"start": start, "end": time.time(), "resident": megabytes("VmHWM")}
    figures["busy"] = time.process_time() - busy
    (folder / f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))


def measure(rows: list, mode: str | None, *, memory: bool = False, **options: object) -> tuple[list[dict], np.ndarray]:
    """Each rank's figures, and the vectors. With no mode, one plain process."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        work = json.dumps([options | {"parallel": mode, "store_dtype": "float32"}, memory])
        command = [sys.executable, *(launcher if mode else []), __file__, name, "--rank-work", work]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        return ranks, np.asarray(gradattr.open_store(folder / "store"))


def difference(vectors: np.ndarray, expected: np.ndarray) -> float:
    return float((np.linalg.norm(vectors - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def report_speed(rows: list, modes: list[str], repeats: int) -> None:
    def seconds(ranks: list[dict]) -> float:
        return max(rank["end"] for rank in ranks) - min(rank["start"] for rank in ranks)

    for _ in range(repeats):
        alone, expected = measure(rows, None)
        print(f"one rank: {seconds(alone):.1f} s, busy for {alone[0]['busy']:.1f} s", flush=True)
        for mode in modes:
            ranks, vectors = measure(rows, mode)
            print(
                f"two ranks, {mode}: {seconds(ranks):.1f} s, {seconds(alone) / seconds(ranks):.2f} times as fast; "
                f"busy for {ranks[0]['busy']:.1f} and {ranks[1]['busy']:.1f} s; "
                f"rows differ by at most {difference(vectors, expected):.1e}",
                flush=True,
            )


def report_memory(rows: list, modes: list[str], **options: object) -> None:
    for mode in modes:
        for number, rank in enumerate(measure(rows, mode, memory=True, **options)[0]):
            print(
                f"{mode:4} rank {number}: private {rank['private']:.0f} MB ({rank['private'] - rank['imports']:.0f} "
                f"above the imports), resident {rank['resident']:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parser = arguments(__doc__, rows=96)
    parser.add_argument("--measure", choices=["speed", "memory"], default="speed")
    parser.add_argument("--modes", nargs="+", choices=["ddp", "fsdp", "zero"], default=["ddp", "fsdp", "zero"])
    parser.add_argument("--repeats", type=int, default=1, help="of the timings")
    parser.add_argument("--options", type=json.loads, default={}, help="of collect, as JSON, for the memory runs")
    parser.add_argument("--rank-work", type=json.loads, help="run as one rank")
    args = parser.parse_args()
    if args.rank_work:
        run_rank(args.data, *args.rank_work)
        sys.exit()
    sample = chat_rows(args.data, args.rows)
    print(f"{len(sample)} rows of {statistics.mean(len(row['input_ids']) for row in sample):.0f} tokens", flush=True)
    if args.measure == "speed":
        report_speed(sample, args.modes, args.repeats)
    else:
        report_memory(sample, args.modes, **args.options)
