"""The options of `gradattr.session`, and of what a session is asked."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.options.collect import WorkOptions
from gradattr.options.declare import group, option, option_of
from gradattr.options.model import ModelOptions
from gradattr.options.score import ScoreOptions


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    data: Any = option(None, "For explain, the store's data, if it has moved or was passed in Python.")
    optimizer_state: Any = option(None, "For explain under adam and less, the checkpoint with the moments, if moved.")
    proj_dim: int | None = option(None, "Dimension to score in (default: the store's first).", minimum=1)
    batch_tokens: int | None = option_of(WorkOptions, "batch_tokens")
    plain_autograd: bool = option_of(WorkOptions, "plain_autograd")
    loading: ModelOptions = group(ModelOptions, "Model (default: as the store records it)")


@dataclass(frozen=True, kw_only=True)
class AskOptions:
    metric: Literal["cosine", "dot", "influence"] = option(
        "cosine", "cosine compares directions, dot also lengths, and influence discounts what many training rows share."
    )
    damping: float | None = option_of(ScoreOptions, "damping")
    aggregate: Literal["mean", "max"] | None = option(None, "Give each training row one score, over all the targets.")
    top_k: int = option_of(ScoreOptions, "top_k")
