"""The text part of a multimodal model, and adapters that were saved under another layout of its names."""

import copy
import re
from collections.abc import Iterable
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from gradattr.utils.console import format_count, note

_PREFIX = "base_model.model."
# These only hold other modules. Classes and versions of transformers differ in which of them a name goes through.
_CONTAINERS = ("model", "language_model", "text_model")
_TEXT_KEY = re.compile(r"\.(language_model|text_model)\.")


def other_towers(model: Any) -> list[str]:
    """The outermost modules that hold no part of the language model, such as a vision tower and its projector."""
    if not _is_multimodal(model):
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def beside(module: nn.Module, prefix: str) -> Iterable[str]:
        for name, child in module.named_children():
            if text.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in text:
                yield from beside(child, f"{prefix}{name}.")

    return [] if model in text else list(beside(model, ""))


def saved_on_multimodal_class(keys: Iterable[str]) -> bool:
    return any(map(_TEXT_KEY.search, keys))


def portable_name(name: str) -> str:
    """The same for a weight or module in the text-only class, the multimodal class, and its older layout."""
    first, *rest = [part for part in name.split(".") if part not in _CONTAINERS] or [""]
    return ".".join([first, *(part for part in rest if part != "vision_model")])


def in_layout_of(model: Any, config: Any, weights: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """An adapter's configuration and weights, under the names that `model` has for the same layers."""
    multimodal = _is_multimodal(model)
    if not multimodal and not saved_on_multimodal_class(weights):
        return config, weights
    paths = [path for path, _ in model.named_modules() if path.rpartition(".")[2] not in (*_CONTAINERS, "vision_model")]
    homes = {portable_name(path): path for path in paths if path} | {path: path for path in paths if path}
    moves = {key: _move(key.removeprefix(_PREFIX), homes) for key in weights if key.startswith(_PREFIX)}
    if all(move is None or move[0] == move[1] for move in moves.values()):
        return config, weights
    # A text-only checkpoint has no place for what text never reaches.
    dropped = [key for key, move in moves.items() if move is None and not (multimodal or _TEXT_KEY.search(key))]
    if dropped:
        example = dropped[0].removeprefix(_PREFIX)
        note(
            f"Leaving out {format_count(len(dropped), 'adapter weight')} outside the language model, such as {example}."
        )
    renamed = {
        (key.replace(_PREFIX + move[0], _PREFIX + move[1], 1) if (move := moves.get(key)) else key): value
        for key, value in weights.items()
        if key not in dropped
    }
    roots = {new: old for old, new in map(_root, filter(None, moves.values()))}
    old_paths = {
        path: old + path.removeprefix(new) for path in paths for new, old in roots.items() if _is_within(path, new)
    }
    return _retargeted(config, old_paths, model), renamed


def _is_multimodal(model: Any) -> bool:
    config = getattr(model, "config", None)
    return "text_config" in getattr(config, "sub_configs", ())


def _move(name: str, homes: dict[str, str]) -> tuple[str, str] | None:
    """The innermost module in `name` that the model has, and its path there."""
    while name := name.rpartition(".")[0]:
        home = homes.get(name) or homes.get(portable_name(name))
        if home and home.rpartition(".")[2] == name.rpartition(".")[2]:
            return name, home
    return None


def _root(move: tuple[str, str]) -> tuple[str, str]:
    """The outermost modules that the move shows to be the same, such as the lists of blocks."""
    old, new = (path.split(".") for path in move)
    while len(old) > 1 and len(new) > 1 and old[-2] == new[-2] and old[-2] not in _CONTAINERS:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)


def _is_within(path: str, root: str) -> bool:
    return f"{path}.".startswith(f"{root}.")


def _retargeted(config: Any, old_paths: dict[str, str], model: nn.Module) -> Any:
    """Each pattern is matched against the old names, and gives way to the new names of what it matched."""
    parameters = {
        f"{new}.{name}": f"{old}.{name}"
        for new, old in old_paths.items()
        for name, _ in model.get_submodule(new).named_parameters(recurse=False)
    }

    def ending_in(suffix: str, names: dict[str, str]) -> list[str]:
        return [new for new, old in names.items() if f".{old}".endswith(f".{suffix}")]

    moved = copy.deepcopy(config)
    # peft marks an excluded module with an object that is true.
    matches = {new: check_target_module_exists(config, old) for new, old in old_paths.items()}
    moved.target_modules = {new for new, match in matches.items() if match is True or isinstance(match, re.Match)}
    for key in ("exclude_modules", "layers_to_transform", "layers_pattern"):
        if hasattr(config, key):
            setattr(moved, key, None)
    for key, names in (("modules_to_save", old_paths), ("target_parameters", parameters)):
        if suffixes := getattr(config, key, None):
            setattr(moved, key, [new for suffix in suffixes for new in ending_in(suffix, names)])
    for key in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, key, None):
            patterns = {new: get_pattern_key(values, old) for new, old in (old_paths | parameters).items()}
            setattr(moved, key, {re.escape(new): values[own] for new, own in patterns.items() if own in values})
    return moved
