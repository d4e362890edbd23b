"""What the host does beside the model: storing rows, tokenizing them, and checking a finished store.

    python benchmarks/host.py DATA

`collect` runs whole, on a tiny model whose gradients are skipped: ready vectors stand in for the projected ones.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import MODEL, arguments
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import gradattr
from gradattr.collection.collector import Collector
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.data import open_rows, tokenize
from gradattr.gradients.per_example import PerExampleGradients
from projectors import Sketch

DIMS_IN_16_KB = {"int1": 131072, "int4": 32768, "int8": 16384, "float16": 8192}
BATCH_ROWS = 16


def tiny_model(vocabulary: int) -> torch.nn.Module:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes))


@contextmanager
def without_gradients(dim: int) -> Iterator[list[tuple[float, float]]]:
    """Gives the clock and the CPU time at which each store began to be filled."""
    # All rows are equal, so that a rerun's check of stored rows repeats them.
    vectors, fill, began = torch.randn(dim).repeat(max(BATCH_ROWS, 2**21 // dim), 1), Collector.run, []

    def filling(*given: Any, **more: Any) -> None:
        with (
            mock.patch.object(PerExampleGradients, "compute", lambda *given: torch.zeros(len(given[1].rows_B))),
            mock.patch.object(Sketch, "zeros", lambda _, rows, device: torch.empty(rows, 0)),
            mock.patch.object(Sketch, "finish", lambda _, buffer: vectors[: len(buffer)]),
        ):
            began.append((time.perf_counter(), time.process_time()))
            fill(*given, **more)

    with mock.patch.object(Collector, "run", filling), redirect_stderr(StringIO()):
        yield began


def storing(folder: Path, count: int, number_format: str, **options: Any) -> str:
    """From the first batch to the finished store, synced to disk, with rounding."""
    dim, rows = DIMS_IN_16_KB[number_format], [{"input_ids": [1 + row % 90, 2, 3, 4]} for row in range(count)]
    options |= {"proj_dim": dim, "store_dtype": number_format, "batch_size": BATCH_ROWS}
    with without_gradients(dim) as began:
        gradattr.collect(tiny_model(100), rows, out=folder / number_format, **options)
    clock, cpu = time.perf_counter() - began[0][0], time.process_time() - began[0][1]
    return f"{number_format:>8} x {dim:<7}{count / clock:8,.0f} rows/s{count / cpu:8,.0f} a CPU second"


def plain_writing(folder: Path, count: int) -> str:
    row, began = os.urandom(16384), time.perf_counter()
    with open(folder / "plain", "wb") as file:
        for _ in range(count):
            file.write(row)
        file.flush()
        os.fsync(file.fileno())
    return f"{'bytes alone':>11}{'':7}{count / (time.perf_counter() - began):8,.0f} rows/s"


def repeated(lines: list[str], count: int, path: Path) -> Path:
    path.write_text("\n".join(islice(cycle(lines), count)))
    return path


def tokenizing(path: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with redirect_stderr(StringIO()):
        rows, clock, cpu = open_rows(path, RowOptions()), time.perf_counter(), time.process_time()
        with tokenize(rows, tokenizer, TokenOptions(), vocabulary=len(tokenizer), context=2048) as examples:
            clock, cpu, count = time.perf_counter() - clock, time.process_time() - cpu, len(examples)
    return (
        f"{count:,} rows of {examples.tokens.mean():.0f} tokens on {len(os.sched_getaffinity(0))} of the cores: "
        f"{count / clock:,.0f} rows/s, and {count / cpu:,.0f} a CPU second of the main process"
    )


def running_again(path: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model, options = tiny_model(len(tokenizer)), {"tokenizer": tokenizer, "proj_dim": 64, "batch_tokens": 10**5}
    with without_gradients(64) as began:
        first = time.perf_counter()
        gradattr.collect(model, path, out=path.with_name("store"), **options)
        clock, cpu = time.perf_counter(), time.process_time()
        store = gradattr.collect(model, path, out=path.with_name("store"), **options)
    return (
        f"{len(store):,} rows: {time.perf_counter() - clock:.1f} s ({time.process_time() - cpu:.1f} s of CPU), "
        f"where the first run took {began[0][0] - first:.1f} s to reach its first batch"
    )


@contextmanager
def on_one_core() -> Iterator[None]:
    def pin(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):  # BLAS has started its own already
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    cores = os.sched_getaffinity(0)
    pin({sorted(cores)[int(os.environ.get("RANK", 0)) % len(cores)]})
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        yield
    pin(cores)


def main() -> None:
    parser = arguments(__doc__, rows=8192)
    parser.add_argument("--chats", type=int, default=40_000)
    parser.add_argument("--finished-rows", type=int, default=200_000)
    parser.add_argument("--folder", type=Path, help="where stores are written (default: the temporary folder)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        with on_one_core():
            result = storing(args.folder, args.rows, "int1", parallel="ddp", device="cpu")
        if os.environ["RANK"] == "0":
            print(f"{result} of the first of two ranks", flush=True)
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        print(f"From projected vectors to disk, {args.rows:,} rows of 16 KB, on one core a rank", flush=True)
        with on_one_core():
            for number_format in DIMS_IN_16_KB:
                print(storing(folder, args.rows, number_format), flush=True)
            print(plain_writing(folder, args.rows), flush=True)
        ranks = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        own = [__file__, str(args.data), f"--rows={args.rows}", f"--folder={folder / 'ranks'}"]
        subprocess.run(
            [*ranks, *own], env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}, check=True
        )

        print("Tokenizing GSM8K through SmolLM2's chat template", flush=True)
        chats = (args.data / "gsm8k_train.jsonl").read_text().splitlines()
        with on_one_core():
            print(tokenizing(repeated(chats, args.chats // 4, folder / "chats.jsonl")), flush=True)
        print(tokenizing(repeated(chats, args.chats, folder / "chats.jsonl")), flush=True)

        print("A finished command run again, on short texts", flush=True)
        texts = [json.dumps({"text": json.loads(line)["question"][:100]}) for line in chats]
        print(running_again(repeated(texts, args.finished_rows, folder / "texts.jsonl")))


if __name__ == "__main__":
    main()
