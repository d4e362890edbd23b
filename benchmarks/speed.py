"""Time of `collect` over the floor's, both timed in turn in one process.

`collect` is timed whole on a loaded model: fingerprint, trial run, projection and writing included.
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from common import (
    DEVICE,
    MODEL,
    arguments,
    chat_rows,
    load,
    run_autograd_loop,
    run_floor,
    summed_row_losses,
    trained_parameters,
)
from transformers import AutoTokenizer

import gradattr
from gradattr.models.onednn import mkl_is_slow

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
# name: (adapter, collect's options, whether the autograd loop is timed too)
CASES = {
    "full": ({}, {}, True),
    "lora": ({"lora_rank": 8}, {}, True),
    "wide": ({}, {"proj_dim": 131072}, False),
    "wide-lora": ({"lora_rank": 8}, {"proj_dim": 131072}, False),
    "adam-full": ({}, {"transform": "adam"}, True),
    "adam-lora8": ({"lora_rank": 8}, {"transform": "adam"}, False),
    "adam-lora128": ({"lora_rank": 128, "targets": ATTENTION}, {"transform": "adam"}, False),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def adam_state(model: torch.nn.Module, rows: list) -> torch.optim.Optimizer:
    optimizer = torch.optim.Adam(trained_parameters(model).values(), lr=0.0)
    for row in rows[:2]:
        summed_row_losses(model, [row]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def measure(case: str, rows: list, repeats: int) -> None:
    adapter, options, with_loop = CASES[case]
    model = load(**adapter)
    if "transform" in options:
        options = options | {"optimizer_state": adam_state(model, rows)}

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def collect(onednn: bool) -> None:
        with tempfile.TemporaryDirectory() as folder, torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
            gradattr.collect(model, rows, tokenizer=tokenizer, out=f"{folder}/store", **options)

    works = {"floor": lambda: run_floor(model, rows), "collect": lambda: collect(True)}
    if DEVICE.type == "cpu" and mkl_is_slow():
        works["without oneDNN"] = lambda: collect(False)
    if with_loop:
        works["autograd loop"] = lambda: run_autograd_loop(model, rows)
    run_floor(model, rows[:3])
    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(repeats)]
    line = f"{case:13} floor {statistics.median(r['floor'] for r in rounds) / len(rows):.3f} s a row"
    for name in list(works)[1:]:
        ratios = [r[name] / r["floor"] for r in rounds]
        line += f" | {name} {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(line, flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    sample = chat_rows(args.data, args.rows)
    import gradattr.collection.run

    print(f"{len(sample)} rows of {statistics.mean(len(row['input_ids']) for row in sample):.0f} tokens on {DEVICE}")
    for name in args.cases:
        measure(name, sample, args.repeats)
