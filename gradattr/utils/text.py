"""Prepares users' text for display: shortened to one line, stripped of folder names, or escaped in an HTML page."""

import json
import os
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from gradattr.utils.console import printable

if TYPE_CHECKING:
    import jinja2


def one_line(text: str, width: int) -> str:
    """Return the text as one printable line of at most `width` characters."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else text[: width - 3] + "..."


def short_name(name: str) -> str:
    """Drop the folders from an absolute path, because reports and plots are shared with other people."""
    return os.path.basename(name.rstrip(os.sep)) if os.path.isabs(name) else name


def short_names(names: Sequence[str]) -> list[str]:
    """Shorten several names like `short_name`, but keep enough folders to tell them apart."""
    short = [short_name(name) for name in names]
    if len(set(short)) == len(set(names)):
        return short
    paths = {name for name in names if os.path.isabs(name)}
    if len(paths) < 2:
        return list(names)
    shared = os.path.commonpath(list(paths))
    return [os.path.relpath(name, shared) if name in paths else name for name in names]


def render(template: str, **values: Any) -> str:
    """Fill in a file of gradattr/templates. Every value is escaped."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # most commands write no HTML

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradattr"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment


def format_setting(value: object) -> str:
    """Format the value of a setting for an error message."""
    if value is None:
        return "none"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 200 else text[:200] + "..."
