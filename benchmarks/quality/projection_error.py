"""Error of projected cosines against exact ones, over a dense random projection's.

Exact gradients come from plain autograd and pass through a temporary file: 4 bytes a weight and row.
"""

import re
import tempfile

import numpy as np
import torch

import gradattr
from benchmarks.support.models import (
    MODEL,
    arguments,
    chat_rows,
    load,
    summed_row_losses,
    trained_parameters,
    with_adapter,
)

DIMS = (8192, 131072)


def exact_cosines(model: torch.nn.Module, rows: list, patterns: list[str]) -> list[np.ndarray]:
    """For each pattern, over the parameters that it matches."""
    parameters = trained_parameters(model)
    sizes = [parameter.numel() for parameter in parameters.values()]
    products = [np.zeros((len(rows), len(rows))) for _ in patterns]
    with tempfile.TemporaryFile() as file:
        for row in rows:
            for gradient in torch.autograd.grad(summed_row_losses(model, [row]), list(parameters.values())):
                file.write(gradient.cpu().contiguous().numpy().data)
        file.flush()
        gradients = np.memmap(file, np.float32, "r", shape=(len(rows), sum(sizes)))
        for name, stop, size in zip(parameters, np.cumsum(sizes), sizes, strict=True):
            for start in range(stop - size, stop, 1 << 18):
                block = gradients[:, start : min(stop, start + (1 << 18))].astype(np.float64)
                product = block @ block.T
                for pattern, total in zip(patterns, products, strict=True):
                    if re.search(pattern, name):
                        total += product
    return [cosines(total) for total in products]


def cosines(products: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.diag(products))
    return (products / np.outer(lengths, lengths))[np.triu_indices(len(products), 1)]


def report(label: str, model: torch.nn.Module, rows: list, params: str, exact: np.ndarray, seeds: int) -> None:
    errors: dict[int, list[float]] = {dim: [] for dim in DIMS}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            store = gradattr.collect(model, rows, out=f"{folder}/store", params=params, proj_dim=DIMS, seed=seed)
            for dim in DIMS:
                vectors = np.concatenate(list(store.blocks(dim))).astype(np.float64)
                errors[dim].append(np.sqrt(np.mean((cosines(vectors @ vectors.T) - exact) ** 2)))
    for dim in DIMS:
        # Under a dense Gaussian map, the sample cosine has a standard error of (1 - c^2) / sqrt(k).
        dense = np.sqrt(np.mean((1 - exact**2) ** 2) / dim)
        ratios = np.array(errors[dim]) / dense
        print(
            f"{label:11} {dim:6}: error {np.mean(errors[dim]):.5f}, dense {dense:.5f}, "
            f"ratio {ratios.mean():.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
            flush=True,
        )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--model", default=MODEL, help="one of the SmolLM2 family, which share a tokenizer")
    args = parser.parse_args()
    sample = chat_rows(args.data, args.rows)
    whole = load(name=args.model)
    last_block = rf"layers\.{whole.config.num_hidden_layers - 1}\."
    full, last = exact_cosines(whole, sample, ["", last_block])
    report("full", whole, sample, "full", full, args.seeds)
    report("last block", whole, sample, last_block, last, args.seeds)
    adapted = with_adapter(whole, 8)
    report("lora", adapted, sample, "lora", exact_cosines(adapted, sample, [""])[0], args.seeds)
