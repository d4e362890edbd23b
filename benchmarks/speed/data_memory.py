"""Peak memory and time of reading, tokenizing and planning, as the data grows.

    python -m benchmarks data-memory [--rows 10000 100000 1000000] [--shape text|messages|ids]

Each size runs in a process of its own, since a process's peak memory never falls.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from gradattr.data import SAMPLE_TRAIN, RowOptions, TokenOptions, open_rows, plan_batches, tokenize

WINDOW_ROWS = 4096


def write_rows(path: Path, count: int, shape: str) -> None:
    """The bundled sample over and over, with a number in each row so that no two are alike."""
    sample = [json.loads(line)["messages"] for line in SAMPLE_TRAIN.read_text(encoding="utf-8").splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            question, answer = sample[number % len(sample)]
            text = f"{number}. {answer['content']}"
            rows = {
                "text": {"text": text},
                "messages": {"messages": [question, answer | {"content": text}]},
                "ids": {"input_ids": list(text.encode())},
            }
            file.write(json.dumps(rows[shape]) + "\n")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(path: Path, tokenizer_name: str) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    before, start = peak_megabytes(), time.perf_counter()
    rows = open_rows(path, RowOptions())
    with tokenize(rows, tokenizer, TokenOptions(), vocabulary=len(tokenizer), context=2048) as examples:
        tokenized = time.perf_counter()
        for first in range(0, len(examples), WINDOW_ROWS):
            window = np.arange(first, min(first + WINDOW_ROWS, len(examples)))
            plan_batches(examples, window, token_budget=4096, max_rows=None)
        return (
            f"| {len(examples):,} | {examples.tokens.sum():,} | {tokenized - start:.1f} s "
            f"| {time.perf_counter() - tokenized:.2f} s | {before:.0f} MB | {peak_megabytes():.0f} MB |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--shape", choices=["text", "messages", "ids"], default="text")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| Rows | Tokens | Read and tokenize | Plan | Peak before | Peak after |\n|---|---|---|---|---|---|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            path = Path(folder) / "rows.jsonl"
            write_rows(path, count, arguments.shape)
            print(pool.submit(measure, path, arguments.tokenizer).result(), flush=True)


if __name__ == "__main__":
    main()
