"""How often exact scores lie within two of the standard errors that gradattr gives for the sketch.

Exact gradients come from plain autograd, pass through a temporary file (540 MB a row for the full model), and are
then sketched under many seeds.
"""

import re
import tempfile

import numpy as np
import torch

import gradattr
from benchmarks.support.models import arguments, chat_rows, exact_gradients, inner_products, load
from benchmarks.support.random_stores import random_header
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer
from projectors import Sketch

LAST_BLOCK = r"layers\.29\."
DIMS = (1024, 8192)

# Exact inner products [rows, rows], and for each dimension the sketches [seeds, rows, dimension].
Measured = tuple[np.ndarray, dict[int, np.ndarray]]


def measure(model: torch.nn.Module, rows: list, seeds: dict[str, int]) -> list[Measured]:
    """For each pattern of parameter names, under that many seeds."""
    gradients, shapes = exact_gradients(model, rows), {name: item.shape for name, item in model.named_parameters()}
    return [
        project(gradients, {name: shapes[name] for name in gradients if re.search(pattern, name)}, count)
        for pattern, count in seeds.items()
    ]


def project(gradients: dict[str, torch.Tensor], shapes: dict[str, torch.Size], seeds: int) -> Measured:
    exact = sum(inner_products(gradients[name]) for name in shapes)
    sketched: dict[int, list[np.ndarray]] = {dim: [] for dim in DIMS}
    for dim in DIMS:
        for seed in range(seeds):
            sketch = Sketch(shapes, dim, seed)
            buffer = sketch.zeros(len(exact), "cpu")
            for name in shapes:
                sketch.add_dense(buffer, name, gradients[name])
            sketched[dim].append(sketch.finish(buffer).numpy())
    return exact, {dim: np.stack(vectors) for dim, vectors in sketched.items()}


def as_store(out: str, vectors: np.ndarray) -> None:
    count, dim = vectors.shape
    header = random_header(dim, "float16")
    with open_writer(out, header, hashes=np.arange(count), overwrite=False, shard_rows=None) as writer:
        writer.add(np.arange(count), {dim: vectors}, RowFacts(*np.zeros((7, count)), [""] * count))
        writer.finish()


def deviations(exact: np.ndarray, vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Errors in units of their standard error. For the mean, the last six rows are the targets."""
    lengths = np.sqrt(np.diag(exact))
    cosines, pairs = exact / np.outer(lengths, lengths), np.triu_indices(len(exact), 1)
    with tempfile.TemporaryDirectory() as folder:
        as_store(every := f"{folder}/every", vectors)
        as_store(last := f"{folder}/last", vectors[-6:])
        cases = {
            "cosine": (gradattr.score(every, every, top_k=0), cosines, pairs),
            "dot": (gradattr.score(every, every, top_k=0, metric="dot"), exact, pairs),
            "mean cosine": (gradattr.score(every, last, top_k=0, aggregate="mean"), cosines[:, -6:].mean(1), slice(-6)),
        }
        return {name: (np.asarray(s) - truth)[at] / s.errors()[at] for name, (s, truth, at) in cases.items()}


def report(label: str, measured: Measured) -> None:
    exact, sketched = measured
    for dim, by_seed in sketched.items():
        found = [deviations(exact, vectors) for vectors in by_seed]
        pooled = {name: np.concatenate([item[name] for item in found]) for name in found[0]}
        cells = (f"{name} {np.mean(abs(z) <= 2):.1%} (RMS {np.sqrt(np.mean(z**2)):.2f})" for name, z in pooled.items())
        print(f"{label:11}{dim:5}, {len(by_seed)} seeds: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__, rows=16)
    parser.add_argument("--seeds", type=int, default=10, help="for the full model; the others get four times as many")
    args = parser.parse_args()
    sample = chat_rows(args.data, args.rows)
    full, last_block = measure(load(), sample, {"": args.seeds, LAST_BLOCK: 4 * args.seeds})
    report("full", full)
    report("last block", last_block)
    report("lora", measure(load(lora_rank=8), sample, {"": 4 * args.seeds})[0])
