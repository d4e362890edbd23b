"""Time of `collect` over the floor's, which is timed before and after each round in the same process.

`collect` is timed whole on a loaded model: fingerprint, trial run, projection and writing included.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from common import (
    DEVICE,
    MODEL,
    arguments,
    chat_rows,
    load,
    run_floor,
    run_lean_loop,
    run_usual_loop,
    summed_row_losses,
    trained_parameters,
)
from transformers import AutoTokenizer

import gradattr
from gradattr.models.linears import mkl_is_slow

ADAPTERS = {
    "full": {},
    "lora8": {"lora_rank": 8},
    "lora128": {"lora_rank": 128, "targets": ("q_proj", "k_proj", "v_proj", "o_proj")},
}
COLLECTS = {"plain": {}, "wide": {"proj_dim": 131072}, "adam": {"transform": "adam"}}
LOOPS = {"usual-loop": run_usual_loop, "lean-loop": run_lean_loop}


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


def measure(params: str, cases: list[str], rows: list, repeats: int) -> None:
    model, tokenizer = load(**ADAPTERS[params]), AutoTokenizer.from_pretrained(MODEL)
    state = adam_state(model, rows) if "adam" in cases else None

    def collect(case: str, onednn: bool = True) -> None:
        options = COLLECTS[case] | {"optimizer_state": state if case == "adam" else None}
        with tempfile.TemporaryDirectory() as folder, torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
            gradattr.collect(model, rows, tokenizer=tokenizer, out=f"{folder}/store", **options)

    works = {case: partial(LOOPS[case], model, rows) if case in LOOPS else partial(collect, case) for case in cases}
    if DEVICE.type == "cpu" and mkl_is_slow():  # the baselines do not have this advantage
        works |= {f"{case} without oneDNN": partial(collect, case, False) for case in cases if case in COLLECTS}
    run_floor(model, rows[:3])
    floors, ratios = [seconds(partial(run_floor, model, rows))], {name: [] for name in works}
    for _ in range(repeats):
        times = {name: seconds(work) for name, work in works.items()}
        floors.append(seconds(partial(run_floor, model, rows)))
        for name, taken in times.items():
            ratios[name].append(taken / statistics.mean(floors[-2:]))
    print(f"{params}: the floor takes {min(floors) / len(rows):.3f} to {max(floors) / len(rows):.3f} s a row")
    for name, own in ratios.items():
        print(f"  {name:10} {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})", flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__, rows=36)
    parser.add_argument("--params", nargs="+", choices=ADAPTERS, default=list(ADAPTERS))
    parser.add_argument("--cases", nargs="+", choices=[*COLLECTS, *LOOPS], default=[*COLLECTS, *LOOPS])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    sample = chat_rows(args.data, args.rows)
    import gradattr.collection.run

    print(f"{len(sample)} rows of {statistics.mean(len(row['input_ids']) for row in sample):.0f} tokens on {DEVICE}")
    for name in args.params:
        measure(name, args.cases, sample, args.repeats)
