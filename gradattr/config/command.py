"""Connects each command's function to the dataclass that declares its options.

The dataclass supplies the function's signature and the list of options in its docstring. Errors are written with
flags such as `--max-length`, and are rewritten here with keywords such as `max_length=` for Python callers.
"""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from gradattr.config.collect import CollectOptions, DoctorOptions
from gradattr.config.declare import declared_options, defaults, keys
from gradattr.config.pipeline import RunOptions
from gradattr.config.recipes import with_recipe
from gradattr.config.rules import COMMAND_RULES, check_options_apply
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
# This matches a flag and the word after it. The first two alternatives match what must be left as it is: a whole
# command, which runs to the end of its line, and the user's text in quotes.
_FLAG = re.compile(
    r"(?:gradattr [a-z]+|torchrun)(?: [A-Z]+)* --.*"
    r"""|(?<!\w)(['"`]).*?\1"""
    r"|(?<![\w/-])--([a-z][a-z0-9-]*)(?: ([\w-]+))?"
)


def as_keywords(message: str) -> str:
    """Rewrite the flags in a message as Python keywords. For example, `--dtype float16` becomes `dtype="float16"`."""
    known = [option for options_class in COMMAND_OPTIONS.values() for option in declared_options(options_class)]

    def keyword(match: re.Match[str]) -> str:
        _quote, name, word = match.groups()
        if name is None:
            return match[0]
        key, rest = name.replace("-", "_"), f" {word}" if word else ""
        options = [option for option in known if option.key == key]
        if not options:
            return key + rest
        if options[0].kind is bool:
            return f"{key}=True{rest}"
        if word and word.isdigit():
            return f"{key}={word}"
        if any(word in option.choices for option in options) or (key == "params" and word in ("full", "lora")):
            return f'{key}="{word}"'
        return key if message[match.end(2) :].startswith(":") else f"{key}={rest}"

    return _FLAG.sub(keyword, message)


def flags_as_keywords(function: Function) -> Function:
    """Decorate a public function so that its errors name Python keywords instead of flags."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except GradattrError as error:
            error.args = (as_keywords(error.message),)
            raise

    return cast(Function, call)


def accepts_options(options_class: type) -> Callable[[Function], Function]:
    """Declare that a function's `**options` are those of `options_class`.

    Options that do not apply are refused before the function runs, and `help()` lists them all.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if options_class in COMMAND_RULES:
                arguments = signature.bind(*args, **kwargs).arguments
                options = arguments.pop("options", {}) | {
                    key: arguments[key] for key in keys(options_class) if key in arguments
                }
                user_values = with_recipe(options_class, options)
                check_options_apply(
                    COMMAND_RULES[options_class], user_values, arguments | defaults(options_class) | user_values
                )
            return function(*args, **kwargs)

        # In the signature that `help()` shows, `**options` is replaced by one keyword for each option.
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        rest = [option for option in declared_options(options_class) if option.key not in signature.parameters]
        keywords = [
            inspect.Parameter(option.key, inspect.Parameter.KEYWORD_ONLY, default=option.default) for option in rest
        ]
        call.__signature__ = inspect.Signature(named + keywords)  # type: ignore[attr-defined]
        lines = [f"    {option.key}: {option.help}" for option in declared_options(options_class) if not option.prefix]
        call.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return flags_as_keywords(cast(Function, call))

    return decorate
