"""YAML recipes: files of options, named by path or taken from those that ship with the package."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from gradattr.config.declare import validate_options
from gradattr.errors import GradattrError, did_you_mean

MAX_RECIPE_BYTES = 1_000_000
_NULLS = ("", "~", "null")


def shipped_folder() -> Path:
    """Return the folder of shipped recipes. It is inside the package in a wheel, and is configs/ in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"


def find_recipe(name: str) -> Path:
    """Return the file at this path, or else the shipped recipe of this name. `configs/` and `.yaml` are optional."""
    if Path(name).is_file():
        return Path(name)
    folder = shipped_folder()
    shipped = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    short = name.removeprefix("configs/")
    for candidate in (short, short + ".yaml"):
        if candidate in shipped:
            return shipped[candidate]
    hint = did_you_mean(short, shipped) or f" The shipped recipes are {', '.join(shipped)}."
    raise GradattrError(f"{name} is neither a file nor a recipe that ships with gradattr.{hint}")


def with_recipe(options_class: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the keywords, and fill in those that are not set from the recipe that their `config` key names."""
    values = validate_options(options_class, keywords)
    if "config" not in values:
        return values
    path = find_recipe(values["config"])
    try:
        return validate_options(options_class, read_recipe(path)) | values
    except GradattrError as error:
        raise GradattrError(f"{path}: {error}") from None


def read_recipe(path: Path, sections: Collection[str] = ()) -> dict[str, Any]:
    """Read a recipe into a dict. Each key in `sections` holds a nested dict of options."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise GradattrError(f"a recipe may be at most {MAX_RECIPE_BYTES:,} bytes.")
    try:
        # `compose` leaves values as text, to be converted like flags. `load` would read 1e-4 as text and 010 as 8.
        root = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise GradattrError(f"not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise GradattrError("a recipe must hold `option: value` lines.")
    return read_options(root, sections)


def read_options(root: yaml.MappingNode, sections: Collection[str]) -> dict[str, Any]:
    """Read a YAML mapping as option names with text values, refusing duplicates and unexpected nesting."""
    values: dict[str, Any] = {}
    for key_node, node in root.value:
        key = str(_scalar(key_node)).replace("-", "_")
        if key in values or key == "config":
            cause = "a recipe cannot name another recipe" if key == "config" else f"{key} is given twice"
            raise GradattrError(f"line {key_node.start_mark.line + 1}: {cause}.")
        nested = isinstance(node, yaml.MappingNode)
        if nested and key.endswith("file_options"):
            values[key] = yaml.serialize(node)  # as it would be typed after the flag
            continue
        if sections and nested != (key in sections):
            wanted = (
                f"is not one of the sections, {', '.join(sections)}" if nested else "needs indented options below it"
            )
            raise GradattrError(f"line {key_node.start_mark.line + 1}: {key} {wanted}.")
        if key in sections:
            values[key] = read_options(node, ())
        elif isinstance(node, yaml.SequenceNode):
            values[key] = [_scalar(part) for part in node.value]
        else:
            values[key] = _scalar(node)
    return values


def _scalar(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise GradattrError(f"line {node.start_mark.line + 1}: expected a plain value or a flat list.")
    return None if node.style is None and node.value in _NULLS else node.value
