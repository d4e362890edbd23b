"""Checks one parameter's optimizer state (an `Entry`) and converts it to Adam's `Moments` in float32.

torch calls the moments `exp_avg` and `exp_avg_sq`. bitsandbytes calls them `state1` and `state2`, and may store them
as 8-bit codes, with a lookup table (`qmap`) and a scale for each block (`absmax`).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradattr.errors import GradattrError
from gradattr.models.distributed.sharded import gather_weight

_NESTED_8BIT = "__bnb_optimizer_quant_state__"
_BLOCK_8BIT = 256
_KNOWN_KEYS = {"step", "exp_avg", "exp_avg_sq", "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"}


@dataclass(frozen=True)
class Moments:
    """Adam's running means of a parameter's gradient and squared gradient after `step` steps, not bias-corrected."""

    first: torch.Tensor
    second: torch.Tensor
    step: int
    betas: tuple[float, float]
    eps: float

    def denominator(self) -> torch.Tensor:
        """Return the tensor by which Adam divided its last update."""
        return (self.second / (1 - self.betas[1] ** self.step)).sqrt() + self.eps


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is still on disk."""

    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Entry:
    """A parameter's entry in an optimizer's `state`, and the group that holds its settings."""

    state: Mapping[str, Any]
    group: Mapping[str, Any]
    rows: torch.Tensor | None = None  # if the trainer reordered the parameter's rows, each row's index in the moments

    @classmethod
    def of(cls, state: Mapping[str, Any], group: Mapping[str, Any]) -> "Entry":
        """Build an entry, flattening the nested dict in which bitsandbytes saves its state."""
        flat = {key: value for key, value in state.items() if key != _NESTED_8BIT}
        return cls(flat | state.get(_NESTED_8BIT, {}), group)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the moments, or None for a parameter that never had a gradient."""
        first = self.state.get("exp_avg", self.state.get("state1"))
        return None if first is None else tuple(first.shape)

    @property
    def step(self) -> int:
        """The number of steps taken, or 0 if it was not saved. Fused optimizers count them for the whole group."""
        return int(read_state_value(self.state.get("step", self.group.get("step", 0))))


def read_state_value(value: Any) -> torch.Tensor:
    """Return a state value as a full tensor, reading it from disk or gathering it from other ranks if needed."""
    if isinstance(value, LazyTensor):
        return value.read()
    return gather_weight(torch.as_tensor(value))


def is_adam(entry: Entry) -> bool:
    """Return whether the entry comes from plain Adam or AdamW."""
    state, group = entry.state, entry.group
    has_both_moments = not state or {"exp_avg", "exp_avg_sq"} <= state.keys() or {"state1", "state2"} <= state.keys()
    has_settings = len(group.get("betas", ())) == 2 and "eps" in group
    # RAdam and LAMB keep the same tensors as Adam, and differ only in their settings.
    is_other_optimizer = ("capturable" in group and "amsgrad" not in group) or "max_coeff" in group
    is_variant = group.get("amsgrad") or group.get("maximize") or state.keys() - _KNOWN_KEYS
    return has_both_moments and has_settings and not is_other_optimizer and not is_variant


def check_adam(entry: Entry) -> None:
    if not is_adam(entry):
        raise GradattrError(
            "this is not the state of Adam or AdamW with amsgrad and maximize off. "
            "Warm up with `gradattr train`, or use another --transform."
        )


def check_entry(name: str, entry: Entry, shape: tuple[int, ...]) -> None:
    """Check everything that does not require reading the moments. `shape` is the parameter's shape in the model."""
    check_adam(entry)
    if entry.shape is None or entry.step < 1:
        raise GradattrError(f"it records no step on {name}. Select only trained parameters with --params.")
    for key in entry.state.keys() & {"exp_avg", "exp_avg_sq", "state1", "state2"}:
        if tuple(entry.state[key].shape) != shape:
            raise GradattrError(
                f"{name} has shape {list(shape)} in the model, but its moments have {list(entry.state[key].shape)}. "
                "Use the model or adapter that was saved with this state."
            )
    blocks = (math.ceil(math.prod(shape) / _BLOCK_8BIT),)
    if any(tuple(entry.state[key].shape) != blocks for key in entry.state.keys() & {"absmax1", "absmax2"}):
        raise GradattrError(
            f"the 8-bit moments of {name} are not in blocks of {_BLOCK_8BIT}, as bitsandbytes keeps them."
        )


def read_moments(name: str, entry: Entry) -> Moments:
    """Return copies of the entry's moments on the CPU, after checking that they are finite."""
    first, second = _read_moment(name, entry, "exp_avg", "1"), _read_moment(name, entry, "exp_avg_sq", "2")
    extremes = torch.stack([*first.aminmax(), *second.aminmax()]) if first.numel() else torch.zeros(4)
    if not extremes.isfinite().all() or extremes[2] < 0:
        raise GradattrError(
            f"the moments of {name} hold NaN, infinity or a negative square. Use an earlier checkpoint."
        )
    if entry.rows is not None:
        first, second = first[entry.rows], second[entry.rows]
    beta1, beta2 = entry.group["betas"]
    return Moments(first, second, entry.step, (float(beta1), float(beta2)), float(entry.group["eps"]))


def _read_moment(name: str, entry: Entry, plain_key: str, suffix: str) -> torch.Tensor:
    """Read one moment, which is under torch's `plain_key` or under the bitsandbytes keys that end in `suffix`."""
    state = entry.state
    stored = read_state_value(state[plain_key] if plain_key in state else state["state" + suffix])
    if stored.is_floating_point() and type(stored) is torch.Tensor:
        return stored.to("cpu", torch.float32, copy=True)
    if stored.dtype != torch.uint8 or not {"qmap" + suffix, "absmax" + suffix} <= state.keys():
        raise GradattrError(
            f"the moments of {name} are in an unknown number format ({type(stored).__name__}, {stored.dtype})."
        )
    levels, scales = (read_state_value(state[key + suffix]).to("cpu", torch.float32) for key in ("qmap", "absmax"))
    values = levels[stored.cpu().flatten().int()]
    return values.mul_(scales.repeat_interleave(_BLOCK_8BIT)[: len(values)]).view(stored.shape)
