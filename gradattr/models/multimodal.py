"""Separates the language model from the rest of a multimodal model, and translates names between its layouts.

One layer can be `model.layers.0` in the text-only class, `model.language_model.layers.0` in the multimodal class,
and `language_model.model.layers.0` in older versions of transformers. An adapter or optimizer state that was saved
under one of these must load under the others.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from gradattr.utils.console import format_count, note

_PREFIX = "base_model.model."
# These modules only contain others. Which of them a path includes depends on the class and the transformers version.
_CONTAINERS = ("model", "language_model", "text_model")
_TEXT_KEY = re.compile(r"\.(language_model|text_model)\.")


def non_text_towers(model: Any) -> list[str]:
    """Return the paths of the outermost modules that text does not pass through, such as a vision tower."""
    if not _is_multimodal(model):
        return []
    text_modules = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def find_towers(module: nn.Module, prefix: str) -> Iterable[str]:
        for name, child in module.named_children():
            if text_modules.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in text_modules:
                yield from find_towers(child, f"{prefix}{name}.")

    return [] if model in text_modules else list(find_towers(model, ""))


def saved_on_multimodal_class(keys: Iterable[str]) -> bool:
    """Return whether these weight names come from a multimodal class rather than a text-only one."""
    return any(map(_TEXT_KEY.search, keys))


def portable_name(name: str) -> str:
    """Return a form of a weight's or module's name that is the same in all three layouts."""
    first, *rest = [part for part in name.split(".") if part not in _CONTAINERS] or [""]
    return ".".join([first, *(part for part in rest if part != "vision_model")])


def rename_adapter_for(model: Any, config: Any, weights: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """Return an adapter's config and weights, rewritten to use the paths that `model` has for the same layers."""
    multimodal = _is_multimodal(model)
    if not multimodal and not saved_on_multimodal_class(weights):
        return config, weights
    paths = [path for path, _ in model.named_modules() if path.rpartition(".")[2] not in (*_CONTAINERS, "vision_model")]
    model_paths = {portable_name(path): path for path in paths if path} | {path: path for path in paths if path}

    renamed, dropped = {}, []
    moves = []  # pairs of a module's path in the adapter and its path in the model
    for key, value in weights.items():
        move = _locate_module(key.removeprefix(_PREFIX), model_paths) if key.startswith(_PREFIX) else None
        if move is not None:
            moves.append(move)
            renamed[key.replace(_PREFIX + move[0], _PREFIX + move[1], 1)] = value
        elif key.startswith(_PREFIX) and not multimodal and not _TEXT_KEY.search(key):
            dropped.append(key.removeprefix(_PREFIX))  # a text-only model has no vision tower to put it on
        else:
            renamed[key] = value
    if all(old == new for old, new in moves):
        return config, weights
    if dropped:
        count = format_count(len(dropped), "adapter weight")
        note(f"Leaving out {count} outside the language model, such as {dropped[0]}.")
    roots = {new: old for old, new in map(_outermost_move, moves)}
    old_paths = {
        path: old + path.removeprefix(new) for path in paths for new, old in roots.items() if is_within(path, new)
    }
    return _rename_targets(config, old_paths, model), renamed


def _is_multimodal(model: Any) -> bool:
    config = getattr(model, "config", None)
    return "text_config" in getattr(config, "sub_configs", ())


def _locate_module(name: str, model_paths: dict[str, str]) -> tuple[str, str] | None:
    """Find the innermost module in a weight's name that the model has. Return its path in the name and in the model."""
    while "." in name:
        name = name.rpartition(".")[0]
        path = model_paths.get(name) or model_paths.get(portable_name(name))
        if path and path.rpartition(".")[2] == name.rpartition(".")[2]:
            return name, path
    return None


def _outermost_move(move: tuple[str, str]) -> tuple[str, str]:
    """Shorten both paths of a move to the outermost modules that correspond, such as the two lists of blocks."""
    old, new = (path.split(".") for path in move)
    while len(old) > 1 and len(new) > 1 and old[-2] == new[-2] and old[-2] not in _CONTAINERS:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)


def is_within(path: str, root: str) -> bool:
    """Return whether the module at `path` is `root` or lies inside it."""
    return f"{path}.".startswith(f"{root}.")


def _rename_targets(config: Any, old_paths: dict[str, str], model: nn.Module) -> Any:
    """Copy a peft config, replacing each pattern by the new paths of the modules whose old paths it matched."""
    parameters = {
        f"{new}.{name}": f"{old}.{name}"
        for new, old in old_paths.items()
        for name, _ in model.get_submodule(new).named_parameters(recurse=False)
    }

    def ending_in(suffix: str, names: dict[str, str]) -> list[str]:
        return [new for new, old in names.items() if f".{old}".endswith(f".{suffix}")]

    moved = copy.deepcopy(config)
    # For an excluded module peft returns a marker object, which is truthy.
    matches = {new: check_target_module_exists(config, old) for new, old in old_paths.items()}
    moved.target_modules = {new for new, match in matches.items() if match is True or isinstance(match, re.Match)}
    for key in ("exclude_modules", "layers_to_transform", "layers_pattern"):
        if hasattr(config, key):
            setattr(moved, key, None)
    for key, names in (("modules_to_save", old_paths), ("target_parameters", parameters)):
        suffixes = getattr(config, key, None)
        if suffixes:
            setattr(moved, key, [new for suffix in suffixes for new in ending_in(suffix, names)])
    for key in ("rank_pattern", "alpha_pattern"):
        values = getattr(config, key, None)
        if values:
            patterns = {new: get_pattern_key(values, old) for new, old in (old_paths | parameters).items()}
            setattr(
                moved, key, {re.escape(new): values[pattern] for new, pattern in patterns.items() if pattern in values}
            )
    return moved
