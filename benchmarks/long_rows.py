"""Peak memory and time of tokenizing one long row that --max-length cuts.

    python benchmarks/long_rows.py [--characters 5000 500000 5000000 15000000] [--max-length 32]

Each measurement runs in a process of its own, since a process's peak memory never falls.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from data_memory import peak_megabytes

from gradattr import GradattrError
from gradattr.data import RowOptions, TokenOptions, open_rows, tokenize

SHAPES = ("text", "long prompt", "long reply", "pair", "1,000 turns")


def make_row(shape: str, characters: int) -> dict[str, Any]:
    def text(share: float) -> str:
        return "A cat, 12 dogs. " * max(int(characters * share) // 16, 1)

    if shape == "text":
        return {"text": text(1)}
    if shape == "pair":
        return {"prompt": "Why?", "chosen": text(0.5), "rejected": "No. " + text(0.5)}
    if shape == "1,000 turns":
        return {"messages": [{"role": role, "content": text(0.001)} for role in ("user", "assistant") * 500]}
    prompt, reply = (text(1), "So.") if shape == "long prompt" else ("Why?", text(1))
    return {"prompt": prompt, "completion": reply}


def measure(path: Path, tokenizer_name: str, max_length: int) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    before, start, outcome = peak_megabytes(), time.perf_counter(), ""
    try:
        options = TokenOptions(max_length=max_length)
        tokenize(open_rows(path, RowOptions()), tokenizer, options, vocabulary=len(tokenizer), context=None).close()
    except GradattrError:
        outcome = ", refused"
    return f"{time.perf_counter() - start:.2f} s{outcome} | {before:.0f} MB | {peak_megabytes():.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--characters", type=int, nargs="+", default=[5000, 500_000, 5_000_000, 15_000_000])
    parser.add_argument("--shapes", choices=SHAPES, nargs="+", default=SHAPES)
    parser.add_argument("--max-length", type=int, default=32)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| Row | Characters | Read and tokenize | Peak before | Peak after |\n|---|---|---|---|---|")
    for shape in arguments.shapes:
        for characters in arguments.characters:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
                path = Path(folder) / "row.jsonl"
                path.write_text(json.dumps(make_row(shape, characters)) + "\n", encoding="utf-8")
                result = pool.submit(measure, path, arguments.tokenizer, arguments.max_length).result()
                print(f"| {shape} | {characters:,} | {result} |", flush=True)


if __name__ == "__main__":
    main()
