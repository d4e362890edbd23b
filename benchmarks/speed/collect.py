"""Time and peak memory of `collect`, and of autograd loops, over the frozen pass's.

`collect` is timed whole on a loaded model: fingerprint, self-check, projection and writing included. Each case has a
process of its own, and takes turns with the frozen pass, since a shared machine's speed drifts within a minute.
"""

import importlib
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.support.interleaving import Clock, peak_bytes, run_in_turns
from benchmarks.support.models import (
    DEVICE,
    MODEL,
    arguments,
    chat_rows,
    load,
    run_frozen_pass,
    run_minimal_loop,
    run_usual_loop,
    summed_row_losses,
    trained_parameters,
)

ADAPTERS = {
    "full": {},
    "lora8": {"lora_rank": 8},
    "lora128": {"lora_rank": 128, "targets": ("q_proj", "k_proj", "v_proj", "o_proj")},
}
COLLECTS = {
    "plain": {},
    "wide": {"proj_dim": 131072},
    "adam": {"transform": "adam"},
    "one-thread": {},
    "hooks": {"batch_tokens": 400},  # as the fused backward has on a CPU
}
# Any hook keeps `collect` to one thread, and one inside a block also turns off the fused backward pass.
HOOKED = {"one-thread": "model.norm", "hooks": "layers.0.mlp"}
LOOPS = {"baseline": run_frozen_pass, "usual-loop": run_usual_loop, "minimal-loop": run_minimal_loop}


def long_rows(folder: Path, count: int, length: int) -> list[dict[str, list[int]]]:
    """Chat rows joined end to end, and cut."""
    short, rows = iter(chat_rows(folder, count * length // 50)), []
    for _ in range(count):
        row: dict[str, list[int]] = {"input_ids": [], "labels": []}
        while len(row["labels"]) < length:
            row = {key: row[key] + more for key, more in next(short).items()}
        row["labels"][length - 1] = row["input_ids"][length - 1]  # or `collect` could stop short of the end
        rows.append({key: numbers[:length] for key, numbers in row.items()})
    return rows


def adam_state(model: torch.nn.Module, rows: list) -> torch.optim.Optimizer:
    optimizer = torch.optim.Adam(trained_parameters(model).values(), lr=0.0)
    for row in rows[:2]:
        summed_row_losses(model, [row]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def run_case(name: str, params: str, case: str, folder: Path) -> None:
    model, rows = load(**ADAPTERS[params], name=name), json.loads((folder / "rows.json").read_text())
    clock = Clock(min(len(row["input_ids"]) for row in rows) - 1)
    if case in LOOPS:
        work = partial(LOOPS[case], model, rows)
        LOOPS[case](model, rows[:2])  # the baselines are warmed up, and `collect` is not
    else:
        import gradattr

        importlib.import_module("gradattr.collection.collect")
        fused = importlib.import_module("gradattr.gradients.fused_llama.stack")
        options = COLLECTS[case] | {"optimizer_state": adam_state(model, rows) if case == "adam" else None}
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        work = partial(gradattr.collect, model, rows, tokenizer=tokenizer, out=folder / case, **options)
        for path, module in model.named_modules():
            if case in HOOKED and path.endswith(HOOKED[case]):
                module.register_forward_hook(lambda *_: None)
        # The self-check runs again on the longest row, which more rows do not repeat.
        fused.FusedStack.check = clock.setting_up()(fused.FusedStack.check)
    with clock.timing():
        work()
    (folder / f"{case}.json").write_text(json.dumps([clock.seconds, clock.one_off, peak_bytes()]))


def measure(model: str, params: str, cases: list[str], rows: list) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, every = Path(name), ["baseline", *cases]
        (folder / "rows.json").write_text(json.dumps(rows))
        run_in_turns(
            {folder / f"{case}.log": [sys.executable, __file__, "--", model, params, case, name] for case in every}
        )
        figures = {case: json.loads((folder / f"{case}.json").read_text()) for case in every}
    baseline, _, baseline_peak = figures.pop("baseline")
    print(f"{params}: the frozen pass takes {baseline / len(rows):.2f} s a row and {baseline_peak / 1e6:,.0f} MB")
    for case, (seconds, one_off, peak) in figures.items():
        print(
            f"  {case:12} time {seconds / baseline:.2f} ({(seconds - one_off) / baseline:.2f} without "
            f"{one_off:.1f} s of "
            f"set-up), memory {peak / baseline_peak:.2f} ({peak / 1e6:,.0f} MB)",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:
        sys.exit(run_case(*sys.argv[2:5], Path(sys.argv[5])))
    parser = arguments(__doc__, rows=96)
    parser.add_argument("--model", default=MODEL, help="one of the SmolLM2 family, which share a tokenizer")
    parser.add_argument("--params", nargs="+", choices=ADAPTERS, default=["full", "lora8"])
    parser.add_argument("--cases", nargs="+", choices=[*COLLECTS, *list(LOOPS)[1:]], default=["plain"])
    parser.add_argument("--length", type=int, help="join chat rows into rows of this many tokens")
    args = parser.parse_args()
    sample = long_rows(args.data, args.rows, args.length) if args.length else chat_rows(args.data, args.rows)
    print(f"{len(sample)} rows of {statistics.mean(len(row['input_ids']) for row in sample):.0f} tokens on {DEVICE}")
    for name in args.params:
        measure(args.model, name, args.cases, sample)
