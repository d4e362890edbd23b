"""CPU time of the plots, frames and report on many rows, and the report's size.

The rows are synthetic, and their vectors narrow: the time of scoring is benchmarks/scoring.py's subject. The stores
are made in FOLDER if they are not there, and the pictures and the report are left in it.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gradattr
from gradattr.config.data import RowOptions
from gradattr.data import open_rows
from gradattr.store.header import Checkpoint, Header, Projection
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer

DIM = 128
SOURCES = 20
WORDS = ["the", "model", "answer", "because", "seven", "function", "river", "returns", "which", "of", "a", "list"]


def make_store(out: Path, count: int, sources: int) -> None:
    """Sources differ in size and direction, and long rows lean towards a direction that all share."""
    random, directions = np.random.default_rng(count), np.random.default_rng(0).normal(size=(SOURCES + 1, DIM))
    sizes = 1 / np.arange(1, sources + 1)
    source = random.choice(sources, count, p=sizes / sizes.sum())
    lengths = random.lognormal(4.5, 0.9, count).clip(2, 2048).astype(int)
    vectors = random.standard_normal((count, DIM), np.float32)
    vectors += random.uniform(0, 1.2, (count, 1)) * directions[source] + np.log(lengths)[:, None] / 20 * directions[-1]
    prose, data = " ".join(random.choice(WORDS, 10_000)), out.with_suffix(".jsonl")
    prompts = [f"Question {row}: {prose[row % 9000 :][:120]}" for row in range(count)]
    with data.open("w") as file:
        for row, prompt in enumerate(prompts):
            reply = prose[row % 7000 :][: 4 * lengths[row]]
            print(json.dumps({"prompt": prompt, "completion": reply, "source": f"source {source[row]}"}), file=file)
    rows = open_rows(str(data), RowOptions())
    header = Header(
        features="gradient",
        checkpoints=(Checkpoint("random", None, None, {}, "random", None),),
        parameters=(),
        projection=Projection("sketch", 1, 0, (DIM,), ("",)),
        transform="none",
        number_format="float16",
        tokenizer=None,
        data={"sources": rows.sources, "original_rows": count, "fingerprint": rows.fingerprint()},
        settings={},
        fixed={},
    )
    numbers, zeros = np.arange(count), np.zeros(count, int)
    with open_writer(out, header, hashes=numbers, overwrite=True, shard_rows=None) as writer:
        facts = RowFacts(zeros + 1, lengths + 30, lengths, zeros, zeros, numbers + 1, numbers, prompts)
        writer.add(numbers, {DIM: vectors}, facts)
        writer.finish()


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{label:34}{time.process_time() - start:7.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--targets", type=int, default=50)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    train, targets = args.folder / f"train-{args.rows}", args.folder / f"targets-{args.targets}"
    for store, count, sources in ((train, args.rows, SOURCES), (targets, args.targets, 5)):
        if not store.exists():
            make_store(store, count, sources)
    print(f"The training data takes {train.with_suffix('.jsonl').stat().st_size / 1e6:.0f} MB.")

    with timed("score"):
        scores = gradattr.score(train, targets, top_k=20)
    with timed("importing matplotlib and pandas"):
        import matplotlib.figure  # noqa: F401
        import pandas  # noqa: F401
    with timed("notebook display"):
        scores._repr_html_()
    with timed("first grouped plot, with reading"):
        gradattr.plot(scores, "groups").savefig(args.folder / "groups.png")
    for kind in ("distribution", "length", "groups", "map"):
        with timed(f"{kind} plot, to PNG"):
            gradattr.plot(scores, kind).savefig(args.folder / f"{kind}.png")
    with timed("frame of every row"):
        scores.to_pandas(0)
    with timed("report"):
        report = gradattr.report(scores, out=args.folder / "report.html")
    print(f"The report takes {report.stat().st_size / 1e6:.2f} MB.")
