"""The time of `score --exact --token-scores` under LoRA, over that of a frozen forward and backward pass.

The adapter has rank 8 on every linear layer. A CPU is timed in CPU seconds on one thread, and a GPU by the clock. The
time for the rows is that of the whole call, less that of a call with one row, which prepares the model and the target.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoTokenizer

import gradattr
from benchmarks.support.models import (
    DEVICE,
    FROZEN_PASS_TOKENS,
    MODEL,
    arguments,
    chat_rows,
    load,
    now,
    run_frozen_pass,
)

LINEAR_LAYERS = tuple(f"{name}_proj" for name in (*"qkvo", "gate", "up", "down"))


def seconds(work: Callable[[], object]) -> float:
    clock = now if DEVICE.type == "cuda" else time.process_time
    start = clock()
    work()
    return clock() - start


def main() -> None:
    parser = arguments(__doc__, rows=12)
    parser.add_argument("--metrics", nargs="+", choices=["dot", "cosine"], default=["dot", "cosine"])
    parser.add_argument("--repeats", type=int, default=1, help="the fastest of this many rounds counts")
    args = parser.parse_args()
    batch_tokens = 16384 if DEVICE.type == "cuda" else FROZEN_PASS_TOKENS
    if DEVICE.type == "cpu":
        torch.set_num_threads(1)
    model, tokenizer = load(8, LINEAR_LAYERS), AutoTokenizer.from_pretrained(MODEL)
    *rows, target = chat_rows(args.data, args.rows + 1)
    short_row = {key: ids[-4:] for key, ids in target.items()}
    print(f"{len(rows):,} rows with {sum(len(row['input_ids']) for row in rows):,} tokens, on {DEVICE}.", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        options = {"model": model, "tokenizer": tokenizer, "batch_tokens": batch_tokens, "aggregate": "mean"}
        score = partial(gradattr.score, exact=True, token_scores=f"{folder}/tokens.parquet", **options)
        score([short_row], [short_row], metric="dot")  # the first call imports modules and starts the GPU
        for metric in args.metrics:
            jobs = [partial(run_frozen_pass, model, rows, batch_tokens)]
            jobs += [partial(score, train, [target], metric=metric) for train in ([short_row], rows)]
            rounds = [[seconds(job) for job in jobs] for _ in range(args.repeats)]
            baseline, setup, whole = map(min, zip(*rounds, strict=True))
            print(
                f"--metric {metric}: the rows take {(whole - setup) / baseline:.2f} frozen passes of {baseline:.1f} s, "
                f"and the setup takes {setup:.1f} s.",
                flush=True,
            )


if __name__ == "__main__":
    main()
