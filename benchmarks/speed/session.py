"""CPU time of a session's answer to a new target, over that of one gradient by plain autograd, in turn in one process.

One store holds the bundled sample. A large one has the same record, and random numbers for rows.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import gradattr
from benchmarks.support.models import MODEL, load, run_minimal_loop
from gradattr.data import SAMPLE_TARGET, SAMPLE_TRAIN
from gradattr.store.reader import Store, read_header
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer


def cpu_seconds(work: Callable[..., object], *args: object, **keywords: object) -> float:
    start = time.process_time()
    work(*args, **keywords)
    return time.process_time() - start


def enlarged(store: Store, out: str, count: int) -> Store | None:
    (dim,), random = store.dims, np.random.default_rng(0)
    with open_writer(out, read_header(store), hashes=np.arange(count), overwrite=False, shard_rows=None) as writer:
        for rows in np.array_split(writer.pending(), -(-count // 1000)):
            facts = RowFacts(*np.zeros((7, len(rows))), [""] * len(rows))
            writer.add(rows, {dim: random.random((len(rows), dim), np.float32) - 0.5}, facts)
        return writer.finish()


def main(folder: str, repeats: int, count: int) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load().cpu()
    store = gradattr.collect(MODEL, SAMPLE_TRAIN, out=f"{folder}/train", device="cpu")
    targets = [json.loads(line)["messages"] for line in Path(SAMPLE_TARGET).read_text().splitlines()]
    rounds, lengths = [], []
    with (
        gradattr.session(store, device="cpu") as named,
        gradattr.session(store, model, tokenizer=tokenizer) as live,
        gradattr.session(enlarged(store, f"{folder}/large", count), device="cpu") as large,
    ):
        for turns in [targets[-1], *targets * repeats]:
            typed = {"prompt": turns[0]["content"], "reply": turns[1]["content"]}
            start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
            ids = tokenizer.apply_chat_template(turns)["input_ids"][:-1]
            row = {"input_ids": ids, "labels": [-100] * start + ids[start:]}
            lengths.append(len(ids))
            rounds.append(
                {
                    "gradient": cpu_seconds(run_minimal_loop, model, [row]),
                    "score": cpu_seconds(named.score, **typed),
                    f"score, {count:,} rows": cpu_seconds(large.score, **typed),
                    "score, with a live model": cpu_seconds(live.score, **typed),
                    "explain": cpu_seconds(named.explain, 0, **typed),
                    "explain another row": cpu_seconds(named.explain, 1, **typed),
                }
            )
    del rounds[0], lengths[0]  # the warm-up
    gradient = statistics.median(times["gradient"] for times in rounds)
    print(f"One gradient of {statistics.mean(lengths):.0f} tokens: {gradient:.2f} s")
    for name in list(rounds[0])[1:]:
        ratios = [times[name] / times["gradient"] for times in rounds]
        print(f"{name:26}{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--rows", type=int, default=50_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, args.repeats, args.rows)
