"""One job of one tool, in a process of its own: `worker.py collect|score JSON`."""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.peers.shared import Task, read_rows
from benchmarks.support.interleaving import Clock, peak_bytes
from benchmarks.support.models import MODEL, load, run_frozen_pass, summed_row_losses


def collect(tool: str, rows: str, lora_rank: int | None, settings: dict, out: str) -> None:
    """Leaves the figures in OUT.json, and the rows' inner products or cosines in OUT.npy."""
    model, sample = load(lora_rank), read_rows(Path(rows))
    shortest = min(sample, key=lambda row: len(row["input_ids"]))
    with torch.no_grad():  # a process's first pass is slow, whatever the tool
        summed_row_losses(model, [shortest])
    clock = Clock(len(shortest["input_ids"]))
    adapter = None if tool == "baseline" else importlib.import_module(f"benchmarks.peers.with_{tool}")
    if tool == "gradattr":
        settings["tokenizer"] = AutoTokenizer.from_pretrained(MODEL)
    if tool == "trak":
        settings["drawing"] = clock.setting_up
    with tempfile.TemporaryDirectory(dir=Path(out).parent) as folder:
        store = Path(folder, "store")
        with clock.timing():
            adapter.collect(model, sample, store, **settings) if adapter else run_frozen_pass(model, sample)
        figures = {"seconds": clock.seconds, "one_off_seconds": clock.one_off, "peak_bytes": peak_bytes()}
        if adapter:
            vectors = adapter.read(store).astype(np.float64)
            rounded = "store_dtype" in settings
            np.save(f"{out}.npy", adapter.cosines(model, sample, store, **settings) if rounded else vectors @ vectors.T)
            stored = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
            figures |= {"numbers": vectors.shape[1], "bytes_per_row": stored / len(sample)}
    Path(f"{out}.json").write_text(json.dumps(figures))


def score(tool: str, recipe: str, folder: str, pattern: str, seed: int, out: str) -> None:
    """Leaves the scores of each of the recipe's settings in OUT.npz, which appears only when it is whole."""
    with tempfile.TemporaryDirectory(dir=Path(out).parent) as scratch:
        task = Task(Path(folder), pattern, Path(scratch), seed)
        scores = getattr(importlib.import_module(f"benchmarks.peers.with_{tool}"), recipe)(task)
        np.savez(task.scratch / "scores.npz", **{name: item.double().cpu().numpy() for name, item in scores})
        (task.scratch / "scores.npz").rename(f"{out}.npz")


if __name__ == "__main__":
    {"collect": collect, "score": score}[sys.argv[1]](**json.loads(sys.argv[2]))
