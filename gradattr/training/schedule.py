"""Learning rate schedules, equal to those of transformers."""

import math

from gradattr.options.train import OptimizerOptions


def rate_factor(options: OptimizerOptions, done: int, total: int) -> float:
    """The share of the peak rate for the step that follows `done` steps, of `total`."""
    warmup = int(options.warmup) if options.warmup >= 1 else math.ceil(options.warmup * total)
    if done < warmup:
        return done / warmup
    if options.schedule == "constant":
        return 1.0
    span = total - warmup
    progress = (done - warmup) * (options.restarts + 1) % span / span
    return 1 - progress if options.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
