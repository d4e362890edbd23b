"""Measures collection with the user's model on random tokens, for `gradattr doctor --model`."""

import math
import resource
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.collector import LEAST_THREADED_BATCHES, Collector, open_collector
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import token_limits
from gradattr.config.collect import CollectOptions
from gradattr.config.declare import parse
from gradattr.data import IGNORED, Examples, rows_from_objects, tokenize
from gradattr.gradients.per_example import PerExampleGradients
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.models.distributed.parallelize import local_weight_bytes
from gradattr.utils.console import format_bytes, format_count, printable

_TARGET_SECONDS = 10
_MAX_BATCHES = 16


def time_model(settings: Mapping[str, Any], row_tokens: int) -> str:
    """Return a table of the gradient path, peak memory and speed that `collect` would have with these options."""
    options = parse(CollectOptions, settings)
    (spec,) = specs_by_checkpoint(GradientSpec.from_options(options, settings))
    vocabulary, context = token_limits(spec.loading)
    length = min(row_tokens, context or row_tokens)
    with open_collector(spec, options.work) as collector:
        model = collector.model
        batch_rows = 1 if collector.backend.one_row_at_a_time else max(1, collector.batch_tokens // length)
        ids = np.random.default_rng(0).integers(vocabulary, size=(batch_rows * _MAX_BATCHES, length)).tolist()
        rows = rows_from_objects(
            [{"input_ids": tokens, "labels": [IGNORED] * (length // 2) + tokens[length // 2 :]} for tokens in ids]
        )
        with tokenize(rows, None, spec.tokens, vocabulary=vocabulary, context=context) as examples:
            speed = _rows_per_second(collector, examples, batch_rows)
        peak, weights = format_bytes(_peak_bytes(model.device)), format_bytes(local_weight_bytes(model.module))
        lines = {
            "model": f"{model.checkpoint.name}, in {model.dtype} on {model.device}",
            "parameters": f"{model.params}: {format_count(len(model.selection.shapes), 'tensor')}",
            "path": _describe_path(collector.gradients),
            "memory": f"{peak} at the peak, with {weights} of weights and batches of {collector.batch_tokens:,} tokens",
            "speed": f"{speed:,.2f} rows a second, for rows of {length:,} tokens with the loss on the second half",
        }
    return "\n".join(f"{name:14}{printable(text)}" for name, text in lines.items())


def _rows_per_second(collector: Collector, examples: Examples, batch_rows: int) -> float:
    reducer = ProjectionReducer(collector.projectors)

    def seconds(batches: int) -> float:
        start = time.perf_counter()
        collector.compute(examples, np.arange(batches * batch_rows), None, reducer, "timing")
        return time.perf_counter() - start

    # On a CPU, collection uses worker threads only when it has enough tokens, so time at least that many.
    min_batches = LEAST_THREADED_BATCHES * collector.batch_tokens / examples.tokens[:batch_rows].sum()
    wanted = max(min_batches, _TARGET_SECONDS / seconds(1))  # the first batch warms up, and includes the self-check
    batches = min(_MAX_BATCHES, 2 * math.ceil(wanted / 2))
    return batches * batch_rows / seconds(batches)


def _describe_path(gradients: PerExampleGradients) -> str:
    layer_map, fused = gradients.layer_map, gradients.fused
    if layer_map.autograd_parameters:
        count = format_count(len(layer_map.autograd_parameters), "parameter")
        return f"one row at a time, with plain autograd for {count}"
    parts = ["the fused Llama backward" if fused and not fused.verified.failure else "the model's own blocks"]
    if layer_map.experts:
        parts.append(f"the rule for fused experts in {format_count(len(layer_map.experts), 'layer')}")
    if layer_map.copies.weights:
        parts.append(f"per-row copies of {format_count(len(layer_map.copies.weights), 'small parameter')}")
    return f"batched, with {' and '.join(parts)}"


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
