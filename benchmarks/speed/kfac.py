"""What `--transform kfac` costs as models grow: a row's time over a frozen pass's, and the size of the fit.

Times are of one random block, folded as in its whole model. Sizes are arithmetic, for every weight of the model.
"""

import argparse
import math
import statistics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.support.models import DEVICE, now, run_frozen_pass
from gradattr.collection.collector import open_collector
from gradattr.collection.loaded_model import transform_from_fit
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import CollectOptions
from gradattr.config.declare import parse
from gradattr.data import Batch
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.gradients.transforms.kfac import fit_shapes
from projectors import Sketch

KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
SHAPES = {
    "SmolLM2-135M": ((576, 1536, 9, 3, 30), 49152),
    "SmolLM2-1.7B": ((2048, 8192, 32, 32, 24), 49152),
    "Llama-2-7B": ((4096, 11008, 32, 32, 32), 32000),
}
ROWS, TOKENS, FEW_WORDS = 3 if DEVICE.type == "cpu" else 24, 160, 16


def shapes_of(sizes: tuple[int, ...], vocabulary: int) -> dict[str, torch.Size]:
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(
            LlamaConfig(**dict(zip(KEYS, sizes, strict=True)), vocab_size=vocabulary)
        )
    return {name: weight.shape for name, weight in whole.named_parameters()}


def fit_bytes(sizes: tuple[int, ...], vocabulary: int) -> int:
    sides = fit_shapes(shapes_of(sizes, vocabulary)).values()
    return 2 * sum(size if size == vocabulary else size * width for size, width in sides)


def over_frozen_pass(sizes: tuple[int, ...], vocabulary: int, dim: int, dtype: torch.dtype, repeats: int) -> float:
    config = LlamaConfig(**dict(zip(KEYS, sizes, strict=True)) | {"num_hidden_layers": 1}, vocab_size=FEW_WORDS)
    model, twin = (AutoModelForCausalLM.from_config(config).to(DEVICE, dtype) for _ in range(2))
    given = {"model": model, "params": "layers", "transform": "kfac"}
    options, reducer, ratios = (
        parse(CollectOptions, given),
        ProjectionReducer([Sketch(shapes_of(sizes, vocabulary), dim, 0)]),
        [],
    )
    with open_collector(GradientSpec.from_options(options, given), options.work) as collector:
        shapes, random = collector.model.selection.shapes, np.random.default_rng(0)
        # The time does not depend on the fit's numbers.
        fit = {
            key: (random.random(item, np.float32) / item[1]).astype(np.float16)
            for key, item in fit_shapes(shapes).items()
        }
        fit |= {f"scale/{name}": np.ones(1) for name in shapes}
        transform = transform_from_fit(collector.spec, collector.model, collector.ranks, fit)
        for _ in range(1 + repeats):
            ids = random.integers(FEW_WORDS, size=(ROWS, TOKENS))
            batch = Batch(np.arange(ROWS), ids, ids, np.full(ROWS, TOKENS), np.ones(ROWS, np.float32))
            start = now()
            collector.gradients.compute(batch, transform, reducer, reducer.buffers(ROWS, DEVICE))
            middle = now()
            run_frozen_pass(twin, [{"input_ids": row, "labels": row} for row in ids.tolist()], ROWS * TOKENS)
            ratios.append((middle - start) / (now() - middle))
    return statistics.median(ratios[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--proj-dim", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for name, shape in SHAPES.items():
        ratio = over_frozen_pass(*shape, args.proj_dim, getattr(torch, args.dtype), args.repeats)
        print(
            f"{name:13} {ratio:.2f} times the frozen pass, with a fit of {fit_bytes(*shape) / 1e9:.2f} GB", flush=True
        )
    llama3 = (4096, 14336, 32, 8, 32), 128256
    weights = sum(map(math.prod, shapes_of(*llama3).values()))
    print(f"Llama-3-8B    a fit of {fit_bytes(*llama3) / 1e9:.2f} GB for {weights / 1e9:.2f} billion weights")
