"""Names for a state dict that only numbers its parameters, as the optimizer.pt of transformers' Trainer does."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from safetensors import safe_open
from torch import nn

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.matching import narrowed
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.models import adapter_weights, canonical_name, language_model, named_weights
from gradattr.models.multimodal import other_towers, portable_name
from gradattr.models.sharded import shape_of
from gradattr.utils.console import format_count, note

_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.)norm(?:$|\.)|_norm(?:$|\.)")
_REMEDY = "Pass the live optimizer, or build it from `named_parameters()`."

Shapes = dict[str, tuple[int, ...]]
Layout = Callable[[int, str], bool]  # whether the group of that number may hold that name


def short_name(name: str) -> str:
    """The same under a training module's wrapper, and on the multimodal and the text class of a checkpoint."""
    return portable_name(canonical_name(name)).removeprefix("base_model.")


def undecayed_names(model: nn.Module) -> set[str]:
    """Biases and norms, by the rule that Trainer uses."""
    norms = {id(p) for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()}
    return {name for name, p in named_weights(model).items() if id(p) in norms or _UNDECAYED.search(name.lower())}


def tower_names(model: nn.Module) -> set[str]:
    """The parameters of a multimodal model outside its language model and head."""
    inner = language_model(model)
    own = {weight for path in other_towers(inner) for weight in inner.get_submodule(path).parameters()}
    return {name for name, weight in named_weights(model).items() if weight in own}


def name_entries(groups: list[list[Entry]], model: nn.Module, folder: Path, wanted: Sequence[str]) -> dict[str, Entry]:
    """Each group is in the model's order, but may skip parameters: a name counts only if its place is forced."""
    if not (folder / "trainer_state.json").is_file():
        note("The optimizer state only numbers its parameters, so each group is taken to be in the model's order.")
    # Entries without moments hold places too, unless they are of towers, which this class of the model may lack.
    stepped = [[entry for entry in group if entry.shape is not None] for group in groups]
    text_alone = sum(map(len, stepped)) == len(named_weights(model)) - len(tower_names(model))
    for own in (stepped, groups) if text_alone else (groups, stepped):
        for pool in _pools(model, folder, sum(map(len, own))):
            for layout in _layouts(own, model, pool):
                if (named := forced_names(own, pool, wanted, layout)) is not None:
                    return named
    raise GradattrError(
        f"its {format_count(sum(map(len, groups)), 'numbered parameter')} in {format_count(len(groups), 'group')} do not fit "
        f"the model's order and shapes, so the state of {wanted[0]} cannot be told. Use the model or adapter that "
        f"was saved with this state. If it is that one, the groups have an order of their own. {_REMEDY}"
    )


def forced_names(
    groups: list[list[Entry]], pool: Shapes, wanted: Sequence[str], layout: Layout = lambda number, name: True
) -> dict[str, Entry] | None:
    """None if the groups do not fit the pool. A wanted name that they leave open is refused."""
    names = list(pool)
    fitting = []
    for number, group in enumerate(groups):
        by_shape: dict[tuple[int, ...] | None, int] = defaultdict(int)
        for place, name in enumerate(names):
            if layout(number, name):
                by_shape[pool[name]] |= 1 << place
                by_shape[None] |= 1 << place
        fitting.append([by_shape[entry.shape] for entry in group])
    if (possible := narrowed(fitting)) is None:
        return None
    named, asked = {}, set(wanted)
    for group, of_group in zip(groups, possible, strict=True):
        for entry, places in zip(group, of_group, strict=True):
            if places.bit_count() == 1:
                named[names[places.bit_length() - 1]] = entry
            elif entry.shape is not None:
                fits = [name for place, name in enumerate(names) if places >> place & 1]
                if unsure := next((name for name in fits if name in asked), None):
                    other = next(name for name in fits if name != unsure)
                    raise GradattrError(
                        f"the state of {unsure} is ambiguous: order and shapes let one numbered entry be its own or "
                        f"that of {other}. {_REMEDY}"
                    )
    return named


def _pools(model: nn.Module, folder: Path, count: int) -> Iterator[Shapes]:
    """The parameters that may have been trained, the likeliest first."""
    shapes = {name: shape_of(weight) for name, weight in named_weights(model).items()}
    if count != len(shapes) and (folder / "adapter_model.safetensors").is_file():
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            saved = {short_name(key).removesuffix(".weight") for key in file.offset_keys()}
        yield {name: shape for name, shape in shapes.items() if short_name(name).removesuffix(".weight") in saved}
        return
    for part in (adapter_weights(model).keys(), shapes.keys() - tower_names(model)):
        if len(part) == count < len(shapes):
            yield {name: shape for name, shape in shapes.items() if name in part}
    yield shapes


def _layouts(groups: list[list[Entry]], model: nn.Module, pool: Shapes) -> Iterator[Layout]:
    """The rules of known trainers come first, since they tell neighbours of one shape apart. The last allows all."""
    whole = sum(map(len, groups)) == len(pool)
    if len(groups) == 2 and all(groups):
        undecayed = undecayed_names(model)
        first, second = (bool(group[0].group.get("weight_decay")) for group in groups)
        if not second:
            yield lambda number, name: number == (name in undecayed)
        if whole and not (first and second):
            plain = 0 if second else 1
            yield lambda number, name: (number == plain) == (name in undecayed)
            yield lambda number, name: (number == plain) == ("bias" in name)
    if whole and len(groups) == 4 and not any(entry.group.get("weight_decay") for entry in groups[3]):  # LoRA+
        yield lambda number, name: not (".lora_A." in name and number != 0 or ".lora_B." in name and number != 2)
    yield lambda number, name: True
