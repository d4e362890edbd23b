"""Reads the result of `optimizer.state_dict()`, which a checkpoint may nest among other things, for `load.py`."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import numbered, torchtune
from gradattr.gradients.optimizer_state.moments import Entry, check_adam
from gradattr.gradients.optimizer_state.unpickle import Inert

_MAX_NESTING = 4


def find_state_dicts(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each optimizer state dict in a loaded checkpoint, after the keys that lead to it joined by slashes."""
    if isinstance(content, dict) and {"state", "param_groups"} <= content.keys():
        yield "/".join(path), content
    elif isinstance(content, (dict, list, tuple)) and len(path) < _MAX_NESTING:
        items = content.items() if isinstance(content, dict) else enumerate(content)
        for key, value in items:
            yield from find_state_dicts(value, (*path, str(key)))


def read_state_dict(content: Any, model: nn.Module, folder: Path, names: Sequence[str]) -> dict[str, Entry]:
    """Return the entries, by parameter name, of the one optimizer in a checkpoint that was loaded from `folder`.

    If the state dict only numbers its parameters, their names are inferred, and those in `names` must be certain.
    """
    candidates = list(islice(find_state_dicts(content), 2))
    if not candidates:
        raise GradattrError(
            "it holds no optimizer state dict (a dict with `state` and `param_groups`) in its first "
            f"{_MAX_NESTING} levels."
        )
    if len(candidates) > 1:
        raise GradattrError(
            f"it holds several optimizers, such as {candidates[0][0]} and {candidates[1][0]}. "
            "Save the one that you mean in a separate file."
        )
    state_dict = candidates[0][1]
    groups, keys = [], []
    for group in state_dict["param_groups"]:
        groups.append([Entry.of(state_dict["state"].get(key, {}), group) for key in group["params"]])
        keys += group.get("param_names", group["params"])
    entries = [entry for group in groups for entry in group]
    for entry in entries:
        needed = (*entry.state.values(), entry.group.get("betas"), entry.group.get("eps"))
        if any(isinstance(value, Inert) for value in needed):
            raise GradattrError(
                "its moments or settings are Python objects, and loading those could run code. "
                "Save plain tensors and numbers."
            )
        check_adam(entry)
    if torchtune.is_recipe_state(content):
        return torchtune.name_entries(groups, keys, model, names)
    if not all(isinstance(key, str) for key in keys):
        return numbered.name_entries(groups, model, folder, names) if names else {}
    if len(set(keys)) < len(keys):
        raise GradattrError(f"the state of {max(keys, key=keys.count)} is ambiguous: that name occurs twice.")
    return dict(zip(keys, entries, strict=True))
