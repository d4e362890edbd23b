"""gradattr, through the same few functions as the peers."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import gradattr
import gradattr.api.collect

# Or they would be imported inside the timed part.
import gradattr.collection.collect
from benchmarks.peers.shared import NUMBERS, Rows


def collect(model: nn.Module, rows: Rows, out: Path, pattern: str, numbers: int = NUMBERS, **options: Any) -> None:
    params = "lora" if "lora" in pattern else "full"
    gradattr.collect(model, rows, out=out, params=params, proj_dim=numbers, **options)


def cosines(model: nn.Module, rows: Rows, store: Path, **settings: Any) -> np.ndarray:
    """Of a store of few bits with the same rows as targets, which `score` takes only in floats."""
    collect(model, rows, store.with_name("targets"), **settings | {"store_dtype": "float16"})
    return np.asarray(gradattr.score(store, store.with_name("targets")), np.float64)


def read(out: Path) -> np.ndarray:
    return np.concatenate(list(gradattr.open_store(out).blocks()))
