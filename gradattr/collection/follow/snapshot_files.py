"""Reads the weights and Adam's denominators of a snapshot, which is a file in a run's record or a checkpoint folder."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gradattr.config.model import ModelOptions
from gradattr.gradients.optimizer_state import has_adam_state, load_moments
from gradattr.models import adapter_folder, named_weights
from gradattr.models.adapters import saved_adapter_values
from gradattr.models.distributed.sharded import load_memory_mapped
from gradattr.store.serialization import TensorFile
from gradattr.training.record.run_record import SCALE, WEIGHT

MIN_DENOMINATOR = 1.001e-8  # a denominator no larger than Adam's usual epsilon means that it has seen no gradient


def read_weights(snapshot: Path, model: nn.Module, loading: ModelOptions) -> Iterable[tuple[str, Tensor]]:
    """Return the snapshot's weights with their names in `model`, which was loaded with `loading`."""
    if snapshot.is_file():
        file = TensorFile(snapshot, "snapshot")
        keys = [key for key in file.entries if key.startswith(WEIGHT)]
        return ((key.removeprefix(WEIGHT), torch.from_numpy(file.read(key))) for key in keys)
    if adapter := adapter_folder(snapshot):
        return saved_adapter_values(model, str(adapter)).items()
    return named_weights(load_memory_mapped(replace(loading, model=str(snapshot), revision=None))).items()


def has_denominators(snapshot: Path) -> bool:
    """Return whether the snapshot has Adam's denominators, or the state that they are computed from."""
    if snapshot.is_dir():
        return has_adam_state(snapshot)
    return any(key.startswith(SCALE) for key in TensorFile(snapshot, "snapshot").entries)


def read_denominators(snapshot: Path, model: nn.Module, names: Sequence[str]) -> Callable[[str], Tensor | None]:
    """Return a function from one of these names to Adam's denominator, or to None if Adam had not updated it."""
    if snapshot.is_dir():
        moments = load_moments(snapshot, model, names)
        return lambda name: moments[name].denominator()
    file = TensorFile(snapshot, "snapshot")
    return lambda name: torch.from_numpy(file.read(SCALE + name)) if SCALE + name in file.entries else None
