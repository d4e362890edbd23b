"""Time, memory, size and cosine error of every tool, on the same rows of SmolLM2-135M-Instruct."""

import hashlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers.shared import Rows, layers_of
from benchmarks.quality.projection_error import cosines, exact_cosines
from benchmarks.support.interleaving import run_in_turns
from benchmarks.support.models import DEVICE, FROZEN_PASS_TOKENS, load, summed_row_losses, trained_parameters

LORA_RANKS = {"full": None, "lora": 8}
TITLES = {"full": "All weights", "lora": "LoRA, rank 8"}
EVERY, LINEAR, LORA = "", r"_proj\.weight", "lora_"
PILOT_ROWS = 3
BATCH_TOKENS = FROZEN_PASS_TOKENS if DEVICE.type == "cpu" else 4096  # of bergson and dattri-llm


@dataclass
class Case:
    name: str
    tool: str
    pattern: str  # of the weights that it covers
    settings: dict = field(default_factory=dict)
    by_norm: bool = False  # each layer's share of the numbers is its share of the squared gradient


def _ours(pattern: str, numbers: int, bits: int) -> Case:
    """For the bytes that the peers' numbers take in float32, or would take in half precision."""
    settings = {"numbers": numbers, "store_dtype": f"int{bits}"}
    return Case(f"gradattr, `int{bits}` in {numbers * bits // 8192} KB", "gradattr", pattern, settings)


CASES = {
    "full": [
        Case("gradattr", "gradattr", EVERY),
        _ours(EVERY, 32768, 4),
        _ours(EVERY, 131072, 1),
        Case("bergson, linear layers", "bergson", LINEAR),
        Case("dattri-llm, linear layers", "dattri", LINEAR),
        Case("dattri-llm, all layers, tuned", "dattri", EVERY, by_norm=True),
    ],
    "lora": [
        Case("gradattr", "gradattr", LORA),
        _ours(LORA, 131072, 1),
        _ours(LORA, 262144, 1),
        Case("bergson", "bergson", LORA),
        Case("dattri-llm, `dense`", "dattri", LORA, {"style": "dense"}),
        Case("dattri-llm, `dense`, tuned", "dattri", LORA, {"style": "dense"}, by_norm=True),
        Case("TRAK's projector", "trak", LORA),
    ],
}


def _shares(params: str, pattern: str, pilot: Rows) -> dict[str, float]:
    model = load(LORA_RANKS[params])
    trained_parameters(model)
    layers = layers_of(model, pattern)
    # A tied weight is listed once for each of its layers, which split its share.
    weights = [layer.weight for layer in layers.values()]
    uses = torch.tensor([sum(weight is other for other in weights) for weight in weights])
    shares = torch.zeros(len(weights))
    for row in pilot:
        gradients = torch.autograd.grad(summed_row_losses(model, [row]), weights)
        squares = torch.stack([gradient.square().sum() for gradient in gradients]).cpu() / uses
        shares += squares / squares.sum() / len(pilot)
    return dict(zip(layers, shares.tolist(), strict=True))


def _exact(params: str, rows: Rows, folder: Path) -> dict[str, np.ndarray]:
    """Kept, since they take about as long as a tool does."""
    patterns = sorted({case.pattern for case in CASES[params]})
    file = folder / f"exact-{hashlib.sha256(json.dumps([params, patterns, rows]).encode()).hexdigest()[:16]}.npy"
    if not file.exists():
        print(f"{TITLES[params]}: exact gradients", file=sys.stderr, flush=True)
        np.save(file, exact_cosines(load(LORA_RANKS[params]), rows, patterns))
    return dict(zip(patterns, np.load(file), strict=True))


def measure(params: str, sample: Rows, folder: Path, pythons: dict[str, Path], seed: int) -> list[dict]:
    """The last `PILOT_ROWS` of the sample serve only to tune a peer."""
    rows, pilot = sample[:-PILOT_ROWS], sample[-PILOT_ROWS:]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cases = [Case("The frozen pass", "baseline", EVERY), *(case for case in CASES[params] if case.tool in pythons)]
    outs = [folder / f"{params}-{index}-{case.tool}" for index, case in enumerate(cases)]
    commands = {}
    for case, out in zip(cases, outs, strict=True):
        settings = case.settings | {"pattern": case.pattern, "seed": seed}
        if case.tool in ("bergson", "dattri"):
            settings["batch_tokens"] = BATCH_TOKENS
        if case.by_norm:
            settings["shares"] = _shares(params, case.pattern, pilot)
        job = {"tool": case.tool, "rows": str(folder / "rows.jsonl"), "lora_rank": LORA_RANKS[params], "out": str(out)}
        worker = [pythons.get(case.tool, sys.executable), Path(__file__).with_name("worker.py")]
        commands[out.with_suffix(".log")] = [*worker, "collect", json.dumps(job | {"settings": settings})]
    print(f"{TITLES[params]}: {len(commands)} processes in turns", file=sys.stderr, flush=True)
    run_in_turns(commands)
    exact = _exact(params, rows, folder)
    whole = exact[CASES[params][0].pattern]
    results = []
    for case, out in zip(cases, outs, strict=True):
        result = {"name": case.name, "tool": case.tool, "rows": len(rows)}
        result |= json.loads(out.with_suffix(".json").read_text())
        if case.tool != "baseline":
            found = cosines(np.load(out.with_suffix(".npy")))
            for key, truth in (("error", whole), ("error_where_covered", exact[case.pattern])):
                result[key] = float(np.sqrt(np.mean((found - truth) ** 2)))
        results.append(result)
    return results


def _steady(result: dict) -> float:
    return result["seconds"] - result["one_off_seconds"]


def _least_error(result: dict) -> float:
    return min(result["error"], result["error_where_covered"])


def table(params: str, results: list[dict]) -> str:
    baseline, *tools = results
    columns = [
        "Seconds a row",
        "Over the frozen pass",
        "Steady, over the frozen pass",
        "Peak MB",
        "Numbers",
        "Bytes a row",
    ]
    lines = [[TITLES[params], *columns, "Cosine error"]]
    for item in results:
        ratios = item["seconds"] / baseline["seconds"], _steady(item) / _steady(baseline)
        cells = [f"{figure:.2f}" for figure in (item["seconds"] / item["rows"], *ratios)]
        cells = [item["name"], *cells, f"{item['peak_bytes'] / 1e6:,.0f}", "", "", ""]
        if item is not baseline:
            covered = f" ({item['error_where_covered']:.4f})" * (item["error_where_covered"] != item["error"])
            cells[-3:] = f"{item['numbers']:,}", f"{item['bytes_per_row']:,.0f}", f"{item['error']:.4f}{covered}"
        lines.append(cells)
    ours = [item for item in tools if item["tool"] == "gradattr"]
    peers = tools[len(ours) :]
    return _markdown(lines) + (f"\n\n{_comparison(ours, peers)}" if ours and peers else "")


def _comparison(ours: list[dict], peers: list[dict]) -> str:
    lines = [["gradattr", "Speed over the fastest peer's: whole, steady", "Error over the best peer's"]]
    for item in ours:
        speeds = [min(map(time, peers)) / time(item) for time in (lambda one: one["seconds"], _steady)]
        error = item["error"] / min(map(_least_error, peers))
        lines.append([item["name"], f"{speeds[0]:.2f}, {speeds[1]:.2f}", f"{error:.2f}"])
    return _markdown(lines)


def _markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [lines[0], ["---"] * len(lines[0]), *lines[1:]])
