"""Time of `collect`, and of autograd loops, over the floor's.

`collect` is timed whole on a loaded model: fingerprint, trial run, projection and writing included. A shared machine's
speed drifts by a tenth within a minute, so the floor runs on a second copy of the model, in turns of one batch.
"""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from common import (
    DEVICE,
    FLOOR_TOKENS,
    MODEL,
    arguments,
    chat_rows,
    floor_batches,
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


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def beside_floor(work: Callable[[], object], model: torch.nn.Module, floor: Iterator[int]) -> tuple[float, float]:
    """The seconds of `work` and of the floor, which catches up whenever `model` starts on a batch."""
    behind, floor_seconds = 0, 0.0

    def catch_up(tokens: float) -> None:
        nonlocal behind, floor_seconds
        start, behind = now(), behind + tokens
        while behind > FLOOR_TOKENS / 2 and (done := next(floor, None)):
            behind -= done
        floor_seconds += now() - start

    start = now()
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: catch_up(ids[0].numel())):
        work()
    catch_up(math.inf)
    return now() - start - floor_seconds, floor_seconds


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
    twin = load(**ADAPTERS[params])
    run_floor(twin, rows[:2])
    for name, work in works.items():
        ours, floors = zip(*(beside_floor(work, model, floor_batches(twin, rows)) for _ in range(repeats)), strict=True)
        ratios = ", ".join(f"{own / floor:.2f}" for own, floor in zip(ours, floors, strict=True))
        print(
            f"{params:8}{name:12} {ratios} times a floor of {statistics.mean(floors) / len(rows):.2f} s a row",
            flush=True,
        )


if __name__ == "__main__":
    parser = arguments(__doc__, rows=36)
    parser.add_argument("--params", nargs="+", choices=ADAPTERS, default=list(ADAPTERS))
    parser.add_argument("--cases", nargs="+", choices=[*COLLECTS, *LOOPS], default=[*COLLECTS, *LOOPS])
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    sample = chat_rows(args.data, args.rows)
    import gradattr.collection.run

    print(f"{len(sample)} rows of {statistics.mean(len(row['input_ids']) for row in sample):.0f} tokens on {DEVICE}")
    for name in args.params:
        measure(name, args.cases, sample, args.repeats)
