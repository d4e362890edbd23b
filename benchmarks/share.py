"""The sketch's share of the time in one block, as models grow.

The block is random, and is folded to the widths that it would get as part of its whole model, at 8192 dimensions.
"""

import argparse
import statistics
from typing import Any

import numpy as np
import torch
from common import DEVICE, now
from transformers import AutoModelForCausalLM, LlamaConfig

from gradattr.collection.collector import open_collector
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import CollectOptions
from gradattr.config.declare import parse
from gradattr.data import Batch
from gradattr.gradients.reducers import Project
from projectors import Sketch

KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
SHAPES = {
    "SmolLM2-135M": ((576, 1536, 9, 3, 30), 49152),
    "SmolLM2-1.7B": ((2048, 8192, 32, 32, 24), 49152),
    "Llama-2-7B": ((4096, 11008, 32, 32, 32), 32000),
}
ROWS, TOKENS, FEW_WORDS = 3 if DEVICE.type == "cpu" else 24, 160, 16


class TimedSketch(Sketch):
    seconds = 0.0

    def add_dense(self, *arguments: Any) -> None:
        start = now()
        super().add_dense(*arguments)
        self.seconds += now() - start

    def add_factors(self, *arguments: Any) -> None:
        start = now()
        super().add_factors(*arguments)
        self.seconds += now() - start


def shapes_of(sizes: tuple[int, ...], vocabulary: int) -> dict[str, torch.Size]:
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(
            LlamaConfig(**dict(zip(KEYS, sizes, strict=True)), vocab_size=vocabulary)
        )
    return {name: weight.shape for name, weight in whole.named_parameters()}


def share(sizes: tuple[int, ...], vocabulary: int, dtype: torch.dtype, repeats: int) -> tuple[float, float]:
    """The median share, and the median seconds of a batch."""
    settings = dict(zip(KEYS, sizes, strict=True))
    sketch = TimedSketch(shapes_of(sizes, vocabulary), 8192, 0)
    config = LlamaConfig(**settings | {"num_hidden_layers": 1}, vocab_size=FEW_WORDS)
    given = {"model": AutoModelForCausalLM.from_config(config).to(DEVICE, dtype), "params": "layers"}
    options, reducer, figures = parse(CollectOptions, given), Project([sketch]), []
    with open_collector(GradientSpec.from_options(options, given), options.work) as collector:
        for seed in range(1 + repeats):
            ids = np.random.default_rng(seed).integers(FEW_WORDS, size=(ROWS, TOKENS))
            batch = Batch(np.arange(ROWS), ids, ids, np.full(ROWS, TOKENS), np.ones(ROWS, np.float32))
            sketch.seconds, start = 0.0, now()
            collector.gradients.compute(batch, None, reducer, reducer.buffers(ROWS, DEVICE))
            seconds = now() - start
            figures.append((sketch.seconds / seconds, seconds))
    shares, times = zip(*figures[1:], strict=True)
    return statistics.median(shares), statistics.median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for name, shape in SHAPES.items():
        part, seconds = share(*shape, getattr(torch, args.dtype), args.repeats)
        print(f"{name:13} {part:.1%} of {seconds:.2f} s for {ROWS} rows of {TOKENS} tokens on {DEVICE}", flush=True)
