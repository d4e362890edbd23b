"""Ties a verb's function to its options class, which then gives its signature and its help."""

import inspect
import shutil
import textwrap
import typing
from collections.abc import Callable
from itertools import groupby
from typing import Any, Literal, TypeVar

from gradattr.options.declare import Declared, declared, flag

Function = TypeVar("Function", bound=Callable[..., Any])


def takes(kind: type) -> Callable[[Function], Function]:
    """Show the options behind a verb's `**options` to `help()` and to completion in notebooks."""

    def document(function: Function) -> Function:
        own = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        rest = [item for item in declared(kind) if item.key not in {p.name for p in own}]
        keywords = [inspect.Parameter(item.key, inspect.Parameter.KEYWORD_ONLY, default=item.default) for item in rest]
        function.__signature__ = inspect.Signature(own + keywords)  # type: ignore[attr-defined]
        lines = [f"    {item.key}: {item.help}" for item in declared(kind) if not item.prefix]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return function

    return document


def flag_help(kind: type) -> str:
    width = max(60, min(shutil.get_terminal_size().columns, 120))
    lines = []
    shown = sorted((item for item in declared(kind) if not item.python_only), key=lambda item: bool(item.title))
    for title, grouped in groupby(shown, key=lambda item: item.title):
        items = list(grouped)
        lines += ["", f"{title or 'Options'}:"]
        if items[0].prefix:
            names = ", ".join(flag(item.key) for item in items)
            lines += textwrap.wrap(names, width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            continue
        for item in items:
            lines.append(f"  {flag(item.key)} {_placeholder(item)}".rstrip())
            lines += textwrap.wrap(item.help + _default(item), width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _placeholder(item: Declared) -> str:
    if typing.get_origin(item.kind) is Literal:
        return "|".join(typing.get_args(item.kind))
    if typing.get_origin(item.kind) is tuple:
        return "VALUE[,...]"
    return {bool: "", int: "N", float: "X"}.get(item.kind, "VALUE")


def _default(item: Declared) -> str:
    if item.default is None or item.default is False:
        return ""
    return f" Default: {','.join(map(str, item.default)) if isinstance(item.default, tuple) else item.default}."
