"""A large store of random vectors with its data file, for timing the commands that read stores."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.support.random_stores import random_header
from gradattr.config.data import RowOptions
from gradattr.data import open_rows
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer

DIM = 256
SOURCES = 20


def make_store(out: Path, count: int, words: list[str]) -> np.ndarray:
    """Write a store and, beside it, a .jsonl file of rows that are drawn from `words`. Return the vectors.

    The rows' sources differ in size and direction, and long rows lean towards a direction that all share.
    """
    random, directions = np.random.default_rng(count), np.random.default_rng(0).normal(size=(SOURCES + 1, DIM))
    sizes = 1 / np.arange(1, SOURCES + 1)
    source = random.choice(SOURCES, count, p=sizes / sizes.sum())
    lengths = random.lognormal(4.5, 0.9, count).clip(2, 2048).astype(int)
    vectors = random.standard_normal((count, DIM), np.float32)
    vectors += random.uniform(0, 1.2, (count, 1)) * directions[source] + np.log(lengths)[:, None] / 20 * directions[-1]
    choices, data = np.array(words, object), out.with_suffix(".jsonl")
    prompts = [" ".join(random.choice(choices, 20)) for _ in range(count)]
    with data.open("w") as file:
        for row, prompt in enumerate(prompts):
            reply = " ".join(random.choice(choices, lengths[row]))
            print(json.dumps({"prompt": prompt, "completion": reply, "source": f"source {source[row]}"}), file=file)
    rows = open_rows(str(data), RowOptions())
    source_file = {"sources": rows.sources, "original_rows": count, "fingerprint": rows.fingerprint()}
    header = replace(random_header(DIM, "float16"), data=source_file)
    numbers, zeros = np.arange(count), np.zeros(count, int)
    with open_writer(out, header, hashes=numbers, overwrite=True, shard_rows=None) as writer:
        facts = RowFacts(zeros + 1, lengths + 30, lengths, zeros, zeros, numbers + 1, numbers, prompts)
        writer.add(numbers, {DIM: vectors}, facts)
        writer.finish()
    return vectors
