"""Lets a command with several steps, such as `trace`, load its model once.

Every step opens its model with `open_model`, which leaves the model as it found it. So steps can share one.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import nn

from gradattr.config.model import ModelOptions
from gradattr.models import load_model

_kept: ContextVar[tuple[tuple[Any, ...], Callable[[], nn.Module]] | None] = ContextVar("kept_model", default=None)


@contextmanager
def keep_loaded(loading: ModelOptions) -> Iterator[None]:
    """Inside this block, `load_or_reuse` loads this model only the first time that it is asked for."""
    token = _kept.set((_identity(loading), cache(lambda: load_model(loading))))
    try:
        yield
    finally:
        _kept.reset(token)


def load_or_reuse(loading: ModelOptions) -> nn.Module:
    kept = _kept.get()
    return kept[1]() if kept and kept[0] == _identity(loading) else load_model(loading)


def _identity(loading: ModelOptions) -> tuple[Any, ...]:
    names = [loading.model, loading.adapter]
    paths = [os.path.realpath(name) if isinstance(name, str) and os.path.exists(name) else name for name in names]
    return *paths, loading.revision, loading.dtype, loading.quantize, loading.attention, loading.rope_scaling
