"""Decides whether two models with the same weights are really the same model, for comparing and resuming stores.

A model that is loaded from files is identified by their content. A live model, which is passed as a Python object, can
change while its weights and config stay the same. So a store also records a probe, which is the model's results on a
few fixed inputs. The collection package runs the probe, and this module compares two of them.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradattr.utils.text import format_setting

# The last digits of a float32 result depend on the number of threads. One rounding step in half precision is far more.
_RELATIVE_TOLERANCE = 3e-5
_MAX_LISTED_SETTINGS = 5


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a store records about a model, apart from its weights. Older stores lack the fields with defaults."""

    config: dict[str, Any]  # the settings that can change what the model computes, and under "hooks", the user's hooks
    transformers: str  # its version, since a later one may add settings
    padding: int | None  # the token whose embedding gets no gradient, if the embedding is collected
    live: bool  # passed as an object, or loaded with remote code
    logits: list[list[float]] = field(repr=False)  # a few at each position of a fixed sequence
    environment: str = ""  # the precision, device and torch version, which all change the rounding
    gradient: list[float] | None = field(default=None, repr=False)  # for fixed tokens, if the model has hooks
    # By row number, the loss and a small projection of the gradient, for a live model or a loss_fn.
    rows: dict[str, list[float]] | None = field(default=None, repr=False)
    reference_config: dict[str, Any] | None = field(default=None, repr=False)  # of the --reference model, if any


def probe_differences(left: Probe | None, right: Probe | None, left_name: str, right_name: str) -> list[str]:
    """Return lines for an error if gradients of the two models cannot be compared. Old stores have no probe."""
    if left is None or right is None:
        return []
    if lines := _setting_differences(left, right, left_name, right_name):
        return lines
    # Results from different devices or precisions never match exactly, so weights and config have to be enough there.
    # Hooks are the exception, because only the results show what they do.
    if (left.environment == right.environment or left.config["hooks"]) and not _same_fixed_results(left, right):
        return [_results_differ_line(left, right, left_name, right_name)]
    return []


def resume_probe_differences(stored: Probe | None, now: Probe | None, name: str, *, loss_fn: bool) -> list[str]:
    """Return lines for an error if this run's model may not add rows to the store called `name`."""
    if now is None:
        return []
    if now.rows and not (stored and stored.rows) and (loss_fn or now.config["hooks"]):
        return [f"  model's probe: {name} has no record of what the model's hooks or the loss_fn computed"]
    if stored is None:
        return []
    before, after = stored.reference_config or {}, now.reference_config or {}
    if lines := _difference_lines("reference model", before, after, before.keys() & after.keys(), name, "this run"):
        return lines
    # Hooks may be added or removed, as long as the probed rows show that the results are the same.
    ignored = "hooks" if stored.rows and now.rows else None
    if lines := _setting_differences(stored, now, name, "this run", ignored):
        return lines
    if not (_same_fixed_results(stored, now) and _same_rows(stored, now)):
        return [_results_differ_line(stored, now, name, "this run")]
    return []


def _setting_differences(
    left: Probe, right: Probe, left_name: str, right_name: str, ignored: str | None = None
) -> list[str]:
    before, after = (probe.config | {"pad_token_id": probe.padding} for probe in (left, right))
    keys = before.keys() | after.keys()
    if left.transformers != right.transformers:  # a later version may have added settings
        keys = before.keys() & after.keys()
    return _difference_lines("model", before, after, keys - {ignored}, left_name, right_name)


def _difference_lines(
    subject: str, left: dict[str, Any], right: dict[str, Any], keys: set[str], left_name: str, right_name: str
) -> list[str]:
    changed = sorted(key for key in keys if left.get(key) != right.get(key))
    return [
        f"  {subject}'s {key}: {format_setting(left.get(key))} in {left_name}, "
        f"but {format_setting(right.get(key))} in {right_name}"
        for key in changed[:_MAX_LISTED_SETTINGS]
    ]


def _same_fixed_results(left: Probe, right: Probe) -> bool:
    if not (left.live or right.live):
        return True
    if left.gradient and right.gradient and not _is_close(left.gradient, right.gradient):
        return False
    return all(map(_is_close, left.logits, right.logits))


def _same_rows(left: Probe, right: Probe) -> bool:
    if not (left.rows and right.rows):
        return True
    if left.rows.keys() != right.rows.keys():
        return False
    for row, (left_loss, *left_gradient) in left.rows.items():
        right_loss, *right_gradient = right.rows[row]
        if not (_is_close(left_loss, right_loss) and _is_close(left_gradient, right_gradient)):
            return False
    return True


def _is_close(left: ArrayLike, right: ArrayLike) -> bool:
    if np.shape(left) != np.shape(right):
        return False
    return bool(np.linalg.norm(np.subtract(left, right)) <= _RELATIVE_TOLERANCE * np.linalg.norm(np.asarray(left)))


def _results_differ_line(left: Probe, right: Probe, left_name: str, right_name: str) -> str:
    cause = "A hook, a module, the attention kernel or a loss_fn has changed"
    if left.environment and right.environment and left.environment != right.environment:
        cause = f"One ran in {left.environment}, and the other in {right.environment}"
    return f"  model's probe: the same tokens gave different results in {left_name} and {right_name}. {cause}"
