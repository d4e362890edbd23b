"""Ties a verb's function to its options class, which then gives its signature, its help and the names in its errors."""

import inspect
import re
import shutil
import textwrap
import typing
from collections.abc import Callable
from functools import wraps
from itertools import groupby
from typing import Any, TypeVar, cast

from gradattr.errors import GradattrError
from gradattr.options.collect import CollectOptions, DoctorOptions
from gradattr.options.declare import Declared, declared, flag
from gradattr.options.run import RunOptions
from gradattr.options.score import AuditOptions, ExportOptions, InfoOptions, ReportOptions, ScoreOptions, SelectOptions
from gradattr.options.trace import ExplainOptions, TraceOptions
from gradattr.options.train import EvaluateOptions, TrainOptions

Function = TypeVar("Function", bound=Callable[..., Any])

VERB_OPTIONS: dict[str, type] = {
    "collect": CollectOptions,
    "score": ScoreOptions,
    "select": SelectOptions,
    "audit": AuditOptions,
    "report": ReportOptions,
    "trace": TraceOptions,
    "explain": ExplainOptions,
    "info": InfoOptions,
    "export": ExportOptions,
    "train": TrainOptions,
    "run": RunOptions,
    "evaluate": EvaluateOptions,
    "doctor": DoctorOptions,
}
# A flag and the next word. Whole commands, which end their line, and users' quoted text are matched to be skipped.
_FLAG = re.compile(
    r"(?:gradattr [a-z]+|torchrun)(?: [A-Z]+)* --.*"
    r"""|(?<!\w)(['"`]).*?\1"""
    r"|(?<![\w/-])--([a-z][a-z0-9-]*)(?: ([\w-]+))?"
)


def as_keywords(message: str) -> str:
    """`--dtype float16` becomes `dtype="float16"`, `--overwrite` `overwrite=True`, and `--max-length` `max_length=`."""
    known = [item for kind in VERB_OPTIONS.values() for item in declared(kind)]

    def keyword(match: re.Match[str]) -> str:
        _, name, word = match.groups()
        if name is None:
            return match[0]
        key, rest = name.replace("-", "_"), f" {word}" if word else ""
        items = [item for item in known if item.key == key]
        if not items:
            return key + rest
        if items[0].kind is bool:
            return f"{key}=True{rest}"
        if word and word.isdigit():
            return f"{key}={word}"
        if any(word in item.choices for item in items) or (key == "params" and word in ("full", "lora")):
            return f'{key}="{word}"'
        return key if message[match.end(2) :].startswith(":") else f"{key}={rest}"

    return _FLAG.sub(keyword, message)


def names_keywords(function: Function) -> Function:
    """For what Python callers call: its errors name keywords, not flags."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except GradattrError as error:
            error.args = (as_keywords(error.message),)
            raise

    return cast(Function, call)


def takes(kind: type) -> Callable[[Function], Function]:
    """Show the options behind a verb's `**options` to `help()` and to completion in notebooks."""

    def document(function: Function) -> Function:
        own = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        rest = [item for item in declared(kind) if item.key not in {p.name for p in own}]
        keywords = [inspect.Parameter(item.key, inspect.Parameter.KEYWORD_ONLY, default=item.default) for item in rest]
        function.__signature__ = inspect.Signature(own + keywords)  # type: ignore[attr-defined]
        lines = [f"    {item.key}: {item.help}" for item in declared(kind) if not item.prefix]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return names_keywords(function)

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
    if item.choices:
        return "|".join(item.choices)
    if typing.get_origin(item.kind) is tuple:
        return "VALUE[,...]"
    return {bool: "", int: "N", float: "X"}.get(item.kind, "VALUE")


def _default(item: Declared) -> str:
    if item.default is None or item.default is False:
        return ""
    return f" Default: {','.join(map(str, item.default)) if isinstance(item.default, tuple) else item.default}."
