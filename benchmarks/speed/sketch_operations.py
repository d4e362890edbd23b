"""The operations that the sketch adds to a frozen pass at Llama-3-8B's shapes, for all weights. It needs no GPU.

The counts come from the sketch's fold widths, for rows of 360 tokens of which half are labelled. A multiplication and
an addition count as one operation each.
"""

import math

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu import LLAMA_3_8B, frozen_pass_operations
from projectors.sketch import BFLOAT16_PRODUCT_SIZE, fold_widths

TOKENS, LABELLED = 360, 180


def sketch_operations(shapes: dict[str, torch.Size], dim: int) -> dict[str, int]:
    """Return the operations that projecting one row takes on a GPU, by their kind."""
    counts = {"bfloat16 products": 0, "float32 products": 0, "float32 folds": 0}
    for name, (left, right) in fold_widths(shapes, dim).items():
        shape, tokens = shapes[name], LABELLED if "lm_head" in name else TOKENS
        if len(shape) == 1 or "embed_tokens" in name:  # these gradients need no matrix product
            counts["float32 folds"] += 2 * tokens * shape[-1]
            continue
        precision = "bfloat16" if left * right >= BFLOAT16_PRODUCT_SIZE else "float32"
        counts[f"{precision} products"] += 2 * tokens * left * right
        counts["float32 folds"] += 2 * tokens * sum(shape) + left * right
    counts["float32 folds"] += int(5 * dim * math.log2(dim))  # the Fourier transform at the end
    return counts


if __name__ == "__main__":
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_8B))
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    frozen = frozen_pass_operations(model, [{"labels": [-100] * (TOKENS - LABELLED) + [0] * LABELLED}])
    for dim in (8192, 131_072):
        counts = sketch_operations(shapes, dim)
        parts = ", ".join(f"{count / frozen:.4f} for {kind}" for kind, count in counts.items())
        print(f"{dim:,} dimensions: {1 + sum(counts.values()) / frozen:.3f} frozen passes, including {parts}")
