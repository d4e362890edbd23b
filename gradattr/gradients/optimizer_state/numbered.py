"""Names for a state dict that only numbers its parameters, as the optimizer.pt of transformers' Trainer does."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import safe_open
from torch import nn

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.models import adapter_weights, canonical_name, named_weights

_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.)norm(?:$|\.)|_norm(?:$|\.)")

Shapes = dict[str, tuple[int, ...]]


def shape_of(weight: nn.Parameter) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))  # ZeRO-3 empties the tensor itself


def undecayed_names(model: nn.Module) -> set[str]:
    """Biases and norms, by the rule that Trainer uses."""
    norms = {id(p) for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()}
    return {name for name, p in named_weights(model).items() if id(p) in norms or _UNDECAYED.search(name.lower())}


def name_entries(groups: list[list[Entry]], model: nn.Module, folder: Path, wanted: Sequence[str]) -> dict[str, Entry]:
    """Each group is in the model's order, but may skip frozen parameters: a name counts only if its place is forced."""
    filled = [group for group in groups if group]
    trainer_like = len(groups) == 2 and not any(entry.group.get("weight_decay") for entry in groups[1])
    if len(filled) != 1 and not trainer_like:
        raise GradattrError(
            f"its {len(groups)} groups number their parameters and are not laid out as Trainer's are, so the state of "
            f"{wanted[0]} cannot be told. Pass the live optimizer, or build it from `named_parameters()`."
        )
    if not (folder / "trainer_state.json").is_file():
        note("The optimizer state only numbers its parameters, so they are taken to be in the model's order.")
    pools = [_candidates(model, folder, sum(map(len, groups)))]
    if len(filled) == 2:
        undecayed = undecayed_names(model)
        pools = [{name: s for name, s in pools[0].items() if (name in undecayed) == side} for side in (False, True)]

    named = {}
    for group, pool in zip(filled, pools, strict=True):
        names = list(pool)
        earliest = _fit(group, names, pool)
        if len(earliest) < len(group):
            raise GradattrError(
                f"a group of {len(group)} numbered parameters does not fit the order and shapes of the model's "
                f"{len(pool)}, so the state of {wanted[0]} cannot be told. "
                "Use the model or adapter that was saved with this state."
            )
        latest = _fit(group[::-1], names[::-1], pool)[::-1]
        for entry, first, last in zip(group, earliest, latest, strict=True):
            if first == last:
                named[first] = entry
                continue
            for name in names[names.index(first) : names.index(last) + 1]:
                if name in wanted and entry.shape == pool[name]:
                    raise GradattrError(
                        f"the state of {name} is ambiguous: only some parameters were trained, and one numbered entry "
                        f"fits both {first} and {last}. Pass the live optimizer, or build it from `named_parameters()`."
                    )
    return named


def _candidates(model: nn.Module, folder: Path, count: int) -> Shapes:
    """The parameters that may have been trained: an adapter's if that is what was saved, else all."""
    shapes = {name: shape_of(weight) for name, weight in named_weights(model).items()}
    if count == len(shapes):
        return shapes
    if (folder / "adapter_model.safetensors").is_file():
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            saved = {canonical_name(key).removesuffix(".weight") for key in file.offset_keys()}
        return {name: shape for name, shape in shapes.items() if name.removesuffix(".weight") in saved}
    adapter = {name: shapes[name] for name in adapter_weights(model)}
    return adapter if len(adapter) == count else shapes


def _fit(entries: Iterable[Entry], names: Iterable[str], shapes: Shapes) -> list[str]:
    """For each entry in turn, the next name of its shape, until the names run out."""
    remaining = iter(names)
    found = (next((name for name in remaining if entry.shape in (None, shapes[name])), None) for entry in entries)
    return [name for name in found if name is not None]
