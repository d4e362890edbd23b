"""Error of projected cosines against exact ones, over a dense random projection's.

Exact gradients come from plain autograd and pass through a temporary file: 4 bytes a weight and row.
"""

import re
import tempfile

import numpy as np
import torch

import gradattr
from benchmarks.support.models import MODEL, arguments, chat_rows, exact_gradients, inner_products, load, with_adapter

DIMS = (8192, 131072)


def exact_cosines(model: torch.nn.Module, rows: list, patterns: list[str]) -> list[np.ndarray]:
    """For each pattern, over the parameters that it matches."""
    products = {name: inner_products(gradients) for name, gradients in exact_gradients(model, rows).items()}
    return [cosines(sum(products[name] for name in products if re.search(pattern, name))) for pattern in patterns]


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
