"""Reads pickled checkpoint files, such as optimizer.pt and training_args.bin, without running any code in them.

Every class or function that a pickle names, other than tensors and plain data, is replaced by `Inert`.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from gradattr.errors import GradattrError


class Inert:
    """A placeholder for any pickled class or function. It stores the object's arguments and attributes."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class InertUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. `torch.Size` becomes a tuple, and everything else becomes `Inert`."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else Inert


def load_tensors(path: Path) -> Any:
    """Load a file from `torch.save` with its tensors memory-mapped, and with `Inert` in place of other objects."""
    if not zipfile.is_zipfile(path):
        raise GradattrError(f"{path.name} is truncated, or was not written by torch.save. Copy or save it again.")
    unsafe_names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    try:
        with torch.serialization.safe_globals([(Inert, name) for name in unsafe_names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, TypeError, AttributeError, RuntimeError) as error:
        if not unsafe_names:
            raise
        raise GradattrError(
            f"{path.name} holds Python objects ({', '.join(unsafe_names[:3])}), and loading those could run code. "
            "Save plain tensors, as `optimizer.state_dict()` of torch's or bitsandbytes' Adam gives them."
        ) from error
