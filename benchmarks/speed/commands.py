"""CPU time of each command and its Python function, on a small and a large input, beside the work that it needs.

"Command" is a new process, so it includes Python's imports. "Function" is the same call in this process, once the
libraries are imported. "Work" is what no implementation could leave out, done in plain numpy or torch. Everything runs
once, on one thread of the CPU. The commands that take several passes over their rows use a smaller model.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

if __name__ == "__main__":  # the libraries read these when they are imported
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import gradattr
from benchmarks.speed.search import best_time
from benchmarks.support.models import MODEL, load, run_frozen_pass, run_minimal_loop
from benchmarks.support.random_stores import write_random_store
from benchmarks.support.stores import make_store
from gradattr.store.reader import read_header

SMALL_MODEL = "EleutherAI/pythia-14m"
GROUPS = ("stores", "gradients", "training")
SIZES = ("small", "large")
TARGETS = 20
AUDIT_SAMPLE = 10_000  # the default of `audit --sample`
REPLY_TOKENS = 16
OUT = "out"  # every call writes into this folder, which is emptied between calls
TokenRows = list[dict[str, list[int]]]


class Case(NamedTuple):
    """One line of the table."""

    name: str
    size: str
    work_name: str
    work: Callable[[], object]
    function: Callable[[], object]
    command: list[str] | None = None  # None if it exists only in Python


def call(name: str, *arguments: str, **options: Any) -> tuple[Callable[[], object], list[str]]:
    """Return the same call as a Python function and as the words of a command line."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    return partial(getattr(gradattr, name), *arguments, **options), [name, *arguments, *flags]


def store_cases(rows: list[dict[str, str]], count: int) -> Iterator[Case]:
    """The commands that need no model."""
    train, data, scores, size = f"store-{count}", Path(f"store-{count}.jsonl"), f"scores-{count}.npy", f"{count:,} rows"
    words = " ".join(row["completion"] for row in rows).split()
    np.save("vectors.npy", make_store(Path(train), count, words).astype(np.float16))
    targets = make_store(Path("targets"), TARGETS, words)
    gradattr.score(train, "targets", aggregate="mean", out=scores)
    result = gradattr.score(train, "targets")

    def read() -> np.ndarray:
        return torch.from_numpy(np.load("vectors.npy")).float().numpy()

    def multiply() -> np.ndarray:
        return read() @ targets.T

    def parse() -> list[Any]:
        return list(map(json.loads, data.read_text().splitlines()))

    def multiply_rows() -> None:
        vectors = read()
        for block in np.array_split(vectors, -(-count // 1000)):
            block @ vectors[:AUDIT_SAMPLE].T

    def draw() -> None:
        figure = Figure()
        figure.subplots().hist(np.load(scores), 100)
        figure.savefig(io.BytesIO())

    def plot(kind: str) -> None:
        gradattr.plot(gradattr.score(train, "targets") if kind == "groups" else result, kind).savefig(io.BytesIO())

    draw()  # matplotlib loads its fonts once
    yield Case("info", size, "read", partial(np.load, "vectors.npy"), *call("info", train, verify=True))
    export = call("export", train, out=f"{OUT}/rows.npy")
    yield Case("export", size, "read, write", lambda: np.save(f"{OUT}/rows.npy", read()), *export)
    yield Case("score", size, "read, multiply", multiply, *call("score", train, "targets"))
    yield Case("select", size, "parse", parse, *call("select", scores, fraction=0.05, out=f"{OUT}/chosen.jsonl"))
    yield Case("audit", size, "parse, multiply", lambda: (parse(), multiply_rows()), *call("audit", train))
    report = call("report", train, "targets", out=f"{OUT}/report.html")
    yield Case("report", size, "parse, multiply", lambda: (parse(), multiply()), *report)
    yield Case("plot", size, "draw", draw, partial(plot, "distribution"))
    yield Case("plot by group", size, "parse, draw", lambda: (parse(), multiply(), draw()), partial(plot, "groups"))
    yield Case("to_pandas", size, "parse", lambda: pd.DataFrame(parse()), partial(result.to_pandas, 0))


def gradient_cases(rows: list[dict[str, str]], count: int, stored: int) -> Iterator[Case]:
    """The commands that take one gradient of each row."""
    size, store = f"{count} row{'s' * (count > 1)}, 135M", f"gradients-{count}"
    tokens, target_tokens = write_rows("train.jsonl", rows[:count], MODEL), write_rows("target.jsonl", rows[-1:], MODEL)
    collect = call("collect", model=MODEL, data="train.jsonl", out=f"{OUT}/store")
    yield Case("collect", size, "load, frozen passes", lambda: run_frozen_pass(load(), tokens), *collect)

    explained = range(min(count, 2))
    gradattr.collect(MODEL, "train.jsonl", limit=len(explained), out=store, proj_dim=8192)
    yield Case(
        "explain",
        f"{len(explained)} row{'s' * (count > 1)}, 135M",
        "load, gradients",
        lambda: run_minimal_loop(load(), [*tokens[: len(explained)], *target_tokens]),
        *call("explain", store, "target.jsonl", row=",".join(map(str, explained))),
    )

    size, large = f"{stored:,} rows, 135M", f"{store}-enlarged"
    write_random_store(Path(large), stored, read_header(gradattr.open_store(store)))
    yield Case("session", size, "load", load, lambda: gradattr.session(large).close())
    model = load()
    with gradattr.session(large) as session:
        ask = partial(session.score, "target.jsonl")
        yield Case("session.score", size, "frozen pass", partial(run_frozen_pass, model, target_tokens), ask)


def training_cases(rows: list[dict[str, str]], count: int) -> Iterator[Case]:
    """The commands that train, or that take several passes."""
    size, run = f"{count} rows, 14M", f"run-{count}"
    tokens = write_rows("train.jsonl", rows[:count], SMALL_MODEL)
    target_tokens = write_rows("target.jsonl", rows[-4:], SMALL_MODEL)
    Path("prompts.txt").write_text("\n".join(row["prompt"] for row in rows[-4:]))

    def passes(count: float, other_rows: TokenRows) -> None:
        """A step on a small adapter costs about a frozen pass."""
        run_frozen_pass(load(name=SMALL_MODEL), (tokens * 3)[: int(count * len(tokens))] + other_rows)

    inputs = {"model": SMALL_MODEL, "data": "train.jsonl"}
    training = inputs | {"params": "lora", "batch_size": 4, "lr": 1e-3}
    yield Case("train", size, "load, 1 pass", partial(passes, 1, []), *call("train", **training, out=f"{OUT}/run"))

    gradattr.train(**training, out=run)
    gradattr.score("train.jsonl", "target.jsonl", metric="bm25", aggregate="mean", out=f"{run}.npy")
    judge = {"prompts": "prompts.txt", "judge_pattern": r"\bthe\b", "max_new_tokens": REPLY_TOKENS}
    trace = call("trace", model=f"{run}/last", data="train.jsonl", **judge, out=f"{OUT}/work")
    yield Case("trace", size, "load, 1 pass, replies", partial(passes, 1, target_tokens * 4), *trace)
    removal = {"follow": run, "data": "train.jsonl", "target": "target.jsonl", "scores": f"{run}.npy", "count": 2}
    evaluate = call("evaluate", "removal", **removal, out=f"{OUT}/check")
    yield Case("evaluate", size, "load, 2 passes", partial(passes, 2, target_tokens), *evaluate)
    Path("recipe.yaml").write_text("train: {params: lora}\ncollect: {}\nscore: {aggregate: mean}\nselect: {count: 2}\n")
    recipe = call("run", "recipe.yaml", **inputs, target="target.jsonl", out=f"{OUT}/work")
    yield Case("run", size, "load, 2 passes", partial(passes, 2, target_tokens), *recipe)


def write_rows(name: str, rows: list[dict[str, str]], model: str) -> TokenRows:
    """Write the rows as JSON Lines, and return their tokens for the baselines."""
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer, tokenized = AutoTokenizer.from_pretrained(model), []
    for row in rows:
        prompt = row["prompt"]
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        asked, reply = tokenizer([prompt, row["completion"]])["input_ids"]
        tokenized.append({"input_ids": asked + reply, "labels": [-100] * len(asked) + reply})
    return tokenized


def time_call(work: Callable[[], object]) -> float:
    """Empty the output folder, and return the CPU time of the work, including any process that it starts."""
    shutil.rmtree(OUT, ignore_errors=True)
    os.mkdir(OUT)
    return best_time(work, 1)


def run_python(*words: str) -> None:
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def all_cases(rows: list[dict[str, str]], groups: list[str], sizes: list[str]) -> Iterator[Case]:
    for index in map(SIZES.index, sizes):
        if "stores" in groups:
            yield from store_cases(rows, (1000, 50_000)[index])
        if "gradients" in groups:
            yield from gradient_cases(rows, (1, 4)[index], (100, 20_000)[index])
        if "training" in groups:
            yield from training_cases(rows, (8, 24)[index])
    if "gradients" in groups and "small" in sizes:
        yield Case("doctor", "no model", "", lambda: None, *call("doctor"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with gsm8k_train.jsonl")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    args = parser.parse_args()
    lines = (args.data / "gsm8k_train.jsonl").read_text().splitlines()[:500]
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in map(json.loads, lines)]

    table = sys.stdout
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        os.chdir(folder)
        if args.groups != ["stores"]:
            gradattr.collect(SMALL_MODEL, rows[:1], out="warm-up")  # imports what the functions import on first use
            seconds = time_call(partial(run_python, "-c", "import torch, peft, transformers"))
            print(f"A process that only imports torch, transformers and peft takes {seconds:.1f} s.\n", file=table)
        print("| | Input | Command, s | Function, s | Work, s | The work |\n|---|---|---|---|---|---|", file=table)
        for case in all_cases(rows, args.groups, args.sizes):
            command = case.command and partial(run_python, "-m", "gradattr", *case.command)
            parts = (command, case.function, case.work if case.work_name else None)
            cells = [f"{time_call(part):.2f}" if part else "" for part in parts]
            print(f"| `{case.name}` | {case.size} | {' | '.join(cells)} | {case.work_name} |", file=table, flush=True)
        os.chdir(Path(folder).parent)


if __name__ == "__main__":
    main()
