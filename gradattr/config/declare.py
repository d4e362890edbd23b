"""Declares options as the fields of frozen dataclasses, and parses users' values into those dataclasses.

An option is declared once, with `option`, and is then a flag, a YAML key and a Python keyword. `group` nests one
options class in another, but users always see one flat list of names. `parse` builds the nested dataclass from a flat
dict, and `flatten` does the reverse.
"""

import dataclasses
import json
import math
import operator
import os
import re
import shlex
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from gradattr.errors import GradattrError, did_you_mean

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def option(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Iterable[str] = (),
    suffixes: tuple[str, ...] = (),
    python_only: bool = False,
    path: bool = False,
    output: bool = False,
) -> Any:
    """Declare a dataclass field as an option. The field's annotation decides how a value is converted.

    The annotation can be bool, int, float, str, a Literal or tuple[X, ...] (written with commas), each with or without
    `| None`. It can also be Any, which passes Python objects through. With `path`, a leading `~` is expanded.
    Files that a `path` or Any option names count as inputs, which no command overwrites, unless `output` is set.
    With `suffixes`, the value must end in one of them.
    """
    checks = {"minimum": minimum, "maximum": maximum, "declared_choices": tuple(choices), "suffixes": suffixes}
    metadata = {"help": help, "python_only": python_only, "path": path, "output": output, **checks}
    return dataclasses.field(default=default, metadata=metadata)


def option_of(options_class: type, name: str) -> Any:
    """Reuse the declaration of an option from another options class."""
    field = next(field for field in dataclasses.fields(options_class) if field.name == name)
    return dataclasses.field(default=field.default, metadata=field.metadata)


def group(
    options_class: type, title: str, *, prefix: str = "", inherits: str | None = None, without: Iterable[str] = ()
) -> Any:
    """Declare a field that holds another options class. Users set its options by their names, with `prefix` in front.

    With `inherits`, keys that are not given take the values of that earlier group. The options named in `without`
    (with no prefix) are not offered, and keep their defaults.
    """
    metadata = {
        "group": options_class,
        "title": title,
        "prefix": prefix,
        "inherits": inherits,
        "without": tuple(without),
    }
    return dataclasses.field(default_factory=options_class, metadata=metadata)


@dataclass(frozen=True)
class Declared:
    """One option under its flat name, with all that `option` and `group` declared about it."""

    key: str  # the Python keyword, such as "target_max_length"
    annotation: Any
    default: Any
    help: str
    minimum: float | None
    maximum: float | None
    python_only: bool
    path: bool
    output: bool
    declared_choices: tuple[str, ...]
    suffixes: tuple[str, ...]
    title: str  # the heading of its group in the help, or "" if it is in no group
    prefix: str  # the start of `key` that its group added, such as "target_"

    @property
    def kind(self) -> Any:
        """The type of the option's value, which is its annotation without `| None`."""
        if typing.get_origin(self.annotation) in (typing.Union, types.UnionType):
            return next(member for member in typing.get_args(self.annotation) if member is not type(None))
        return self.annotation

    @property
    def is_input(self) -> bool:
        """Whether the value may name a file that the command reads, and so must not overwrite."""
        return (self.path or self.kind is Any) and not self.output

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else self.declared_choices


def flag(key: str) -> str:
    """Return the flag for an option, such as `--max-length` for `max_length`."""
    return "--" + key.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """Format option values as the flags that would be typed in a shell."""

    def format_value(value: Any) -> str:
        if isinstance(value, Mapping):
            return json.dumps(value)
        return ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)

    words = (
        flag(key) if value is True else f"{flag(key)} {shlex.quote(format_value(value))}"
        for key, value in values.items()
    )
    return " ".join(words)


def non_default_options(options: Any) -> dict[str, Any]:
    """Return the options whose values differ from their defaults."""
    default_values = flatten(type(options)())
    return {key: value for key, value in flatten(options).items() if value != default_values[key]}


def declared_options(options_class: type, title: str = "", prefix: str = "") -> Iterator[Declared]:
    """Yield every option of a class, including those of its groups."""
    for field in dataclasses.fields(options_class):
        if "group" in field.metadata:
            group_prefix = prefix + field.metadata["prefix"]
            for item in declared_options(field.metadata["group"], field.metadata["title"], group_prefix):
                if item.key.removeprefix(group_prefix) not in field.metadata["without"]:
                    yield item
        else:
            yield Declared(prefix + field.name, field.type, field.default, **field.metadata, title=title, prefix=prefix)


def keys(*options_classes: type, prefix: str = "") -> list[str]:
    """Return the names of all options of these classes."""
    return [prefix + item.key for options_class in options_classes for item in declared_options(options_class)]


def defaults(options_class: type) -> dict[str, Any]:
    return {item.key: item.default for item in declared_options(options_class)}


def validate_options(options_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check each value and convert it to its option's type. None means "not set", and is left out."""
    known = {item.key: item for item in declared_options(options_class)}
    result = {}
    for key, value in values.items():
        if key not in known:
            raise GradattrError(f"Unknown option {flag(key)}.{did_you_mean(flag(key), map(flag, known))}")
        if value is not None:
            result[key] = _convert(known[key], known[key].kind, value)
    return result


def parse(options_class: type[T], values: Mapping[str, Any]) -> T:
    """Build an options class from flat keys. Checks across options belong in its `__post_init__`."""
    return _build(options_class, validate_options(options_class, values), "", None)


def parse_subset(options_class: type[T], values: Mapping[str, Any]) -> T:
    """Build an options class like `parse`, but ignore the keys that it does not declare."""
    return parse(options_class, {item.key: values.get(item.key) for item in declared_options(options_class)})


def parse_range(key: str, value: str, example: str) -> tuple[int, int]:
    """Read an option whose value is two numbers in order, counting from 1, with the separator that `example` has."""
    separator = example.strip("0123456789")
    match = re.fullmatch(f"([0-9]{{1,12}}){separator}([0-9]{{1,12}})", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise GradattrError(f"{flag(key)} must look like {example}, counting from 1, not {value!r:.40}.")
    return int(match[1]), int(match[2])


def flatten(options: Any, prefix: str = "") -> dict[str, Any]:
    """Return all values of an options instance as a flat dict. This is the inverse of `parse`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if "group" in field.metadata:
            values |= flatten(value, prefix + field.metadata["prefix"])
        else:
            values[prefix + field.name] = value
    return values


def _build(options_class: Any, values: Mapping[str, Any], prefix: str, parent: Any) -> Any:
    """Build an options class and its groups. An option that is not in `values` is inherited from `parent`, if any."""
    built: dict[str, Any] = {}
    for field in dataclasses.fields(options_class):
        if "group" in field.metadata:
            inherited = built.get(field.metadata["inherits"])
            built[field.name] = _build(field.metadata["group"], values, prefix + field.metadata["prefix"], inherited)
        elif prefix + field.name in values:
            built[field.name] = values[prefix + field.name]
        elif parent is not None:
            built[field.name] = getattr(parent, field.name)
    return options_class(**built)


def _convert(item: Declared, value_type: Any, value: Any) -> Any:
    """Convert one value to `value_type`, or raise an error that names the option."""

    def invalid(wanted: str) -> GradattrError:
        return GradattrError(f"{flag(item.key)} must be {wanted}, not {value!r:.80}.")

    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if item.path and isinstance(value, str):
        value = os.path.expanduser(value)
    if value_type is Any:
        return value
    if typing.get_origin(value_type) is tuple:
        parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
        parts = list(parts) if isinstance(parts, (list, tuple)) else [parts]
        if not parts:
            raise invalid("one value or more")
        return tuple(_convert(item, typing.get_args(value_type)[0], part) for part in parts)
    if item.choices:
        # str(torch.float16) is "torch.float16", so Python callers may pass the dtype itself.
        word = str(value).removeprefix("torch.")
        if word not in item.choices:
            raise invalid("one of " + ", ".join(item.choices))
        return word
    if value_type is bool:
        if str(value).lower() not in _BOOLEANS:
            raise invalid("true or false")
        return _BOOLEANS[str(value).lower()]
    if value_type is str:
        value = str(value) if type(value).__name__ == "device" else value  # accepts a torch.device
        if not isinstance(value, str) or not value:
            raise invalid("some text")
        if item.suffixes and not value.lower().endswith(item.suffixes):
            raise GradattrError(f"{flag(item.key)} must end in {', '.join(item.suffixes)}, and {value} does not.")
        return value

    number = _parse_number(value_type, value)
    if number is None:
        raise invalid("a whole number" if value_type is int else "a finite number")
    if item.minimum is not None and number < item.minimum:
        raise invalid(f"at least {item.minimum:,}")
    if item.maximum is not None and number > item.maximum:
        raise invalid(f"at most {item.maximum:,}")
    return number


def _parse_number(value_type: type, value: Any) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        if value_type is int:
            return int(value) if isinstance(value, str) else operator.index(value)
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
