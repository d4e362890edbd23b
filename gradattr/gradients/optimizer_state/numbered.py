"""Infers parameter names for an optimizer state that only numbers its parameters, as Trainer's optimizer.pt does.

Each parameter group is assumed to follow the model's order, though it may skip parameters. An entry is named only if
order and shapes leave exactly one possibility, because the wrong moments would silently give wrong scores.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from safetensors import safe_open
from torch import nn

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.matching import narrow_candidates
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.models import adapter_weights, canonical_name, language_model, named_weights
from gradattr.models.distributed.sharded import full_shape
from gradattr.models.multimodal import non_text_towers, portable_name
from gradattr.utils.console import format_count, note

_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.)norm(?:$|\.)|_norm(?:$|\.)")
_REMEDY = "Pass the live optimizer, or build it from `named_parameters()`."

Shapes = dict[str, tuple[int, ...]]
GroupingRule = Callable[[int, str], bool]  # whether the group with this index may contain the parameter with this name


def short_name(name: str) -> str:
    """Return a form of the name that is the same under training wrappers and in multimodal and text-only classes."""
    return portable_name(canonical_name(name)).removeprefix("base_model.")


def undecayed_names(model: nn.Module) -> set[str]:
    """Return the names of the biases and norm weights, to which Trainer applies no weight decay."""
    norms = {
        id(weight) for module in model.modules() if isinstance(module, nn.LayerNorm) for weight in module.parameters()
    }
    return {
        name for name, weight in named_weights(model).items() if id(weight) in norms or _UNDECAYED.search(name.lower())
    }


def tower_names(model: nn.Module) -> set[str]:
    """Return the names of a multimodal model's parameters outside its language model and head."""
    inner = language_model(model)
    in_towers = {weight for path in non_text_towers(inner) for weight in inner.get_submodule(path).parameters()}
    return {name for name, weight in named_weights(model).items() if weight in in_towers}


def name_entries(groups: list[list[Entry]], model: nn.Module, folder: Path, wanted: Sequence[str]) -> dict[str, Entry]:
    """Name the entries of the state in `folder`, under the first assumption about the trainer that fits them."""
    if not (folder / "trainer_state.json").is_file():
        note("The optimizer state has no parameter names, so each group is assumed to be in the model's order.")
    # Entries without moments normally count. But they may be a vision tower's, which a text-only class lacks.
    with_moments = [[entry for entry in group if entry.shape is not None] for group in groups]
    attempts = [groups, with_moments]
    if sum(map(len, with_moments)) == len(named_weights(model)) - len(tower_names(model)):
        attempts.reverse()
    for attempt in attempts:
        for shapes in _trained_parameter_sets(model, folder, sum(map(len, attempt))):
            for rule in _grouping_rules(attempt, model, shapes):
                named = name_by_order(attempt, shapes, wanted, rule)
                if named is not None:
                    return named
    count = format_count(sum(map(len, groups)), "numbered parameter")
    raise GradattrError(
        f"its {count} in {format_count(len(groups), 'group')} do not fit the model's order and shapes, so the state of "
        f"{wanted[0]} cannot be identified. Use the model or adapter that was saved with this state. If you did, "
        f"the training loop reordered the parameters. {_REMEDY}"
    )


def name_by_order(
    groups: list[list[Entry]], shapes: Shapes, wanted: Sequence[str], rule: GroupingRule = lambda group, name: True
) -> dict[str, Entry] | None:
    """Name each entry that can belong to only one of the parameters in `shapes`, or return None if they do not fit.

    Raises if an entry might belong either to a `wanted` parameter or to another one.
    """
    names = list(shapes)
    candidates = []
    for index, group in enumerate(groups):
        # Positions in `names`. An entry without moments has no shape, and fits any position.
        by_shape: dict[tuple[int, ...] | None, set[int]] = defaultdict(set)
        for position, name in enumerate(names):
            if rule(index, name):
                by_shape[shapes[name]].add(position)
                by_shape[None].add(position)
        candidates.append([by_shape[entry.shape] for entry in group])
    possible = narrow_candidates(candidates)
    if possible is None:
        return None
    named, wanted_names = {}, set(wanted)
    for entry, positions in zip(chain(*groups), chain(*possible), strict=True):
        owners = [names[position] for position in sorted(positions)]
        if len(owners) == 1:
            named[owners[0]] = entry
        elif entry.shape is not None and not wanted_names.isdisjoint(owners):
            name, other, *_ = sorted(owners, key=lambda name: name not in wanted_names)
            raise GradattrError(
                f"the state of {name} is ambiguous: by order and shape, one numbered entry could belong to it "
                f"or to {other}. {_REMEDY}"
            )
    return named


def _trained_parameter_sets(model: nn.Module, folder: Path, count: int) -> Iterator[Shapes]:
    """Yield the sets of parameters that an optimizer with `count` entries may have trained, the likeliest first."""
    shapes = {name: full_shape(weight) for name, weight in named_weights(model).items()}
    if count != len(shapes) and (folder / "adapter_model.safetensors").is_file():
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            saved = {short_name(key).removesuffix(".weight") for key in file.offset_keys()}
        yield {name: shape for name, shape in shapes.items() if short_name(name).removesuffix(".weight") in saved}
        return
    for part in (adapter_weights(model).keys(), shapes.keys() - tower_names(model)):
        if len(part) == count < len(shapes):
            yield {name: shape for name, shape in shapes.items() if name in part}
    yield shapes


def _grouping_rules(groups: list[list[Entry]], model: nn.Module, shapes: Shapes) -> Iterator[GroupingRule]:
    """Yield the rules of known trainers, which tell parameters of equal shape apart, and then one that allows all."""
    has_all = sum(map(len, groups)) == len(shapes)
    if len(groups) == 2 and all(groups):
        undecayed = undecayed_names(model)
        first_decays, second_decays = (bool(group[0].group.get("weight_decay")) for group in groups)
        if not second_decays:  # Trainer puts biases and norms in the second group
            yield lambda group, name: (group == 1) == (name in undecayed)
        if has_all and not (first_decays and second_decays):
            no_decay_group = 0 if second_decays else 1
            yield lambda group, name: (group == no_decay_group) == (name in undecayed)
            yield lambda group, name: (group == no_decay_group) == ("bias" in name)
    if has_all and len(groups) == 4 and not any(entry.group.get("weight_decay") for entry in groups[3]):
        yield _lora_plus_rule
    yield lambda group, name: True


def _lora_plus_rule(group: int, name: str) -> bool:
    if ".lora_A." in name:
        return group == 0
    if ".lora_B." in name:
        return group == 2
    return True
