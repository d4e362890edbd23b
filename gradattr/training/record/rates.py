"""Computes how strongly each recorded step's gradient changed the final weights. `--follow` weights rows by this.

Shape suffixes: T is a step, and G an optimizer parameter group.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradattr.training.record.run_record import RunRecord


def effective_rates(record: RunRecord, last: int) -> np.ndarray:
    """Return, for each step and group, the factor on that step's gradient in the weight change up to step `last`.

    Clipping scales a gradient down, and momentum applies it again at the rates of all later steps. Adam's
    denominator is not included.
    """
    steps = [(step.rates, step.clip, step.skipped) for step in record.steps(last)]
    rates_TG, clips_T, skipped_T = map(np.array, zip(*steps, strict=True))
    result_TG = np.zeros(rates_TG.shape)
    for group in range(rates_TG.shape[1]):
        rates_T = rates_TG[~skipped_T, group]
        if record.version > 1:
            rates_T = _with_momentum(rates_T, record.optimizer["groups"][group], is_adam(record))
        result_TG[~skipped_T, group] = rates_T * clips_T[~skipped_T]
    return result_TG


def is_adam(record: RunRecord) -> bool:
    """Return whether the run's optimizer is a variant of Adam."""
    return "adam" in record.optimizer["class"].rpartition(".")[2].lower()


def _with_momentum(rates_T: np.ndarray, group: Mapping[str, Any], adam: bool) -> np.ndarray:
    """Add to each step's rate the later updates that momentum makes from the same gradient."""
    if adam and group.get("betas"):
        decay = float(group["betas"][0])
        bias_correction_T = 1 - decay ** np.arange(1, len(rates_T) + 1)
        return (1 - decay) * _discounted_sums(rates_T / bias_correction_T, decay)
    decay = float(group.get("momentum") or 0)
    if not decay:
        return rates_T
    through_buffer_T = _discounted_sums(rates_T, decay)
    through_buffer_T[1:] *= 1 - (group.get("dampening") or 0)  # torch starts the buffer with the whole gradient
    return rates_T + decay * through_buffer_T if group.get("nesterov") else through_buffer_T


def _discounted_sums(values_T: np.ndarray, decay: float) -> np.ndarray:
    """Return for each step the sum over it and all later ones of value * decay ** distance."""
    sums_T = values_T.astype(float)
    for step in reversed(range(len(sums_T) - 1)):
        sums_T[step] += decay * sums_T[step + 1]
    return sums_T
