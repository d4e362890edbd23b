"""Ties a verb's function to its options class, which then gives its signature, its help and the names in its errors."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from gradattr.config.collect import CollectOptions, DoctorOptions
from gradattr.config.declare import declared_options, defaults, keys
from gradattr.config.pipeline import RunOptions
from gradattr.config.recipes import with_recipe
from gradattr.config.rules import COMMAND_RULES, refuse_unused
from gradattr.config.score import AuditOptions, ExportOptions, InfoOptions, ReportOptions, ScoreOptions, SelectOptions
from gradattr.config.trace import ExplainOptions, TraceOptions
from gradattr.config.train import EvaluateOptions, TrainOptions
from gradattr.errors import GradattrError

Function = TypeVar("Function", bound=Callable[..., Any])

COMMAND_OPTIONS: dict[str, type] = {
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
    known = [item for kind in COMMAND_OPTIONS.values() for item in declared_options(kind)]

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


def flags_as_keywords(function: Function) -> Function:
    """For what Python callers call: its errors name keywords, not flags."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except GradattrError as error:
            error.args = (as_keywords(error.message),)
            raise

    return cast(Function, call)


def accepts_options(kind: type) -> Callable[[Function], Function]:
    """Declare that a function's `**options` are those of `kind`.

    Options that do not apply are refused before the function runs, and `help()` lists them all.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if kind in COMMAND_RULES:
                arguments = signature.bind(*args, **kwargs).arguments
                options = arguments.pop("options", {}) | {key: arguments[key] for key in keys(kind) if key in arguments}
                given = with_recipe(kind, options)
                refuse_unused(COMMAND_RULES[kind], given, arguments | defaults(kind) | given)
            return function(*args, **kwargs)

        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        rest = [item for item in declared_options(kind) if item.key not in signature.parameters]
        keywords = [inspect.Parameter(item.key, inspect.Parameter.KEYWORD_ONLY, default=item.default) for item in rest]
        call.__signature__ = inspect.Signature(named + keywords)  # type: ignore[attr-defined]
        lines = [f"    {item.key}: {item.help}" for item in declared_options(kind) if not item.prefix]
        call.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return flags_as_keywords(cast(Function, call))

    return decorate
