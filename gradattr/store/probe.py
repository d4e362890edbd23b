"""The rule that says whether two models with the same weights are the same model.

A model that is loaded from files is identified by their content. A live model can change while its weights and config
stay the same, so it must also give the same numbers as before on a probe. `collection/probe.py` takes the probe.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradattr.utils.text import shown_value

# The last digits of a float32 result depend on the number of threads. One rounding step in half precision is far more.
_LAST_DIGITS = 3e-5
_MOST_SHOWN = 5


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


def probe_differences(left: Probe | None, right: Probe | None, left_name: str, right_name: str) -> list[str]:
    """Lines for an error if gradients from the two models cannot be compared. Stores of release 0.1.0 have no probe."""
    if left is None or right is None:
        return []
    if lines := _changed_settings(left, right, left_name, right_name):
        return lines
    # Stores from other devices and precisions can be compared, although their numbers never match. Only hooks leave
    # no trace in the weights and config.
    if (left.environment == right.environment or left.config["hooks"]) and not _same_fixed_results(left, right):
        return [_changed_results(left, right, left_name, right_name)]
    return []


def resume_probe_differences(stored: Probe | None, now: Probe | None, name: str, *, loss_fn: bool) -> list[str]:
    """Lines for an error if this run's model may not add rows to the store `name`."""
    if now is None:
        return []
    if now.rows and not (stored and stored.rows) and (loss_fn or now.config["hooks"]):
        return [f"  model's probe: {name} has no record of what the model's hooks or the loss_fn computed"]
    if stored is None:
        return []
    # A hook that only watches may come and go, if the rows show that it changes nothing.
    ignored = "hooks" if stored.rows and now.rows else None
    if lines := _changed_settings(stored, now, name, "this run", ignored):
        return lines
    if not (_same_fixed_results(stored, now) and _same_rows(stored, now)):
        return [_changed_results(stored, now, name, "this run")]
    return []


def _changed_settings(
    left: Probe, right: Probe, left_name: str, right_name: str, ignored: str | None = None
) -> list[str]:
    before, after = (probe.config | {"pad_token_id": probe.padding} for probe in (left, right))
    keys = before.keys() | after.keys() if left.transformers == right.transformers else before.keys() & after.keys()
    changed = sorted(key for key in keys - {ignored} if before.get(key) != after.get(key))
    return [
        f"  model's {key}: {shown_value(before.get(key))} in {left_name}, "
        f"but {shown_value(after.get(key))} in {right_name}"
        for key in changed[:_MOST_SHOWN]
    ]


def _same_fixed_results(left: Probe, right: Probe) -> bool:
    if not (left.live or right.live):
        return True
    if left.gradient and right.gradient and not _match(left.gradient, right.gradient):
        return False
    return all(map(_match, left.logits, right.logits))


def _same_rows(left: Probe, right: Probe) -> bool:
    if not (left.rows and right.rows):
        return True
    return left.rows.keys() == right.rows.keys() and all(
        _match(values[:1], right.rows[row][:1]) and _match(values[1:], right.rows[row][1:])
        for row, values in left.rows.items()
    )


def _match(left: ArrayLike, right: ArrayLike) -> bool:
    if np.shape(left) != np.shape(right):
        return False
    return bool(np.linalg.norm(np.subtract(left, right)) <= _LAST_DIGITS * np.linalg.norm(np.asarray(left)))


def _changed_results(left: Probe, right: Probe, left_name: str, right_name: str) -> str:
    cause = "A hook, a module, the attention kernel or a loss_fn has changed"
    if left.environment and right.environment and left.environment != right.environment:
        cause = f"One ran in {left.environment}, and the other in {right.environment}"
    return f"  model's probe: the same tokens gave different results in {left_name} and {right_name}. {cause}"
