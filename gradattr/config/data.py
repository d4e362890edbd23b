"""Options that say which rows are read and how they become tokens."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import yaml

from gradattr.config.declare import option, validate_options
from gradattr.config.recipes import MAX_RECIPE_BYTES, read_options
from gradattr.errors import GradattrError, did_you_mean

CHAT_FORMATS = ("auto", "plain", "alpaca", "tulu", "llama2", "raw")
COLUMN_OPTIONS = (
    *("messages_column", "prompt_column", "response_column", "prompt_template", "response_template"),
    *("pair_columns", "text_column", "span_column"),
)
_FILE_OPTIONS = (*COLUMN_OPTIONS, "text_rows")
_EXAMPLE = "{qa.csv: {prompt_column: Q, response_column: A}}"


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """Which rows and columns are read. Targets never inherit these."""

    limit: int | None = option(None, "Use only the first N rows. A hub data set is then streamed.", minimum=1)
    split: str | None = option(None, "Split of a hub data set or datasets folder (default: train).")
    subset: str | None = option(None, "Configuration of a hub data set that has several.")
    data_revision: str | None = option(
        None, "Branch, tag or commit of a hub data set (default: the commit that --out was begun with, else main)."
    )
    messages_column: str | None = option(None, "Column that holds a whole conversation.")
    prompt_column: str | None = option(None, "Column that holds the prompt.")
    response_column: str | None = option(None, "Column that holds the reply.")
    prompt_template: str | None = option(None, "Build the prompt from columns, as in 'Read {Body} {Question}'.")
    response_template: str | None = option(None, "Build the reply from columns, as in 'It is {Answer}.'")
    pair_columns: tuple[str, ...] | None = option(None, "The chosen and the rejected column of preference pairs.")
    text_column: str | None = option(None, "Column that holds a plain document.")
    span_column: str | None = option(None, "Column that names the phrase in the reply that alone carries the loss.")
    weight_column: str | None = option(
        None, "Column with a number that multiplies the row's objective, such as a reward. true is 1, and false -1."
    )
    text_rows: Literal["line", "paragraph", "file"] = option("line", "What makes one row of a .txt file.")
    file_options: Any = option(None, f"Column options for single files, in place of those above: '{_EXAMPLE}'.")
    chunk_length: int | None = option(None, "Cut each document into rows of N tokens.", minimum=2)
    keep_bad_rows: bool = option(False, "Keep a row that cannot be read as a flagged empty row, and go on.")

    def __post_init__(self) -> None:
        if self.file_options is not None:
            object.__setattr__(self, "file_options", _read_file_options(self.file_options))

    def for_file(self, own: Mapping[str, Any] | None) -> "RowOptions":
        """A file's own options replace every column option, since those exclude each other."""
        if own is None:
            return self
        values: dict[str, Any] = dict.fromkeys((*COLUMN_OPTIONS, "file_options"))
        return replace(self, **values | _checked_for_file(own))


def _read_file_options(given: Any) -> dict[str, dict[str, Any]]:
    """From a mapping or its YAML text, in the form that a store's header gives back."""
    result = {}
    for name, values in _entries(given):
        name = os.fspath(name) if isinstance(name, os.PathLike) else name
        if not (name and isinstance(name, str) and isinstance(values, (Mapping, yaml.MappingNode))):
            raise GradattrError(f"Give each file's name and then its options, as in '{_EXAMPLE}', not {name!r:.80}.")
        if name in result:
            raise GradattrError(f"The options of {name!r:.80} are given twice.")
        try:
            own = _checked_for_file(read_options(values, ()) if isinstance(values, yaml.MappingNode) else values)
        except GradattrError as error:
            raise GradattrError(f"In the options of {name!r:.80}: {error}") from None
        result[name] = {key: list(value) if isinstance(value, tuple) else value for key, value in sorted(own.items())}
    return dict(sorted(result.items()))


def _entries(given: Any) -> list[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        return list(given.items())
    root, cause = None, ""
    if isinstance(given, str) and len(given) <= MAX_RECIPE_BYTES:
        try:
            root = yaml.compose(given, Loader=yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError):
            cause = " That is not valid YAML: put patterns and templates in quotes."
    if not isinstance(root, yaml.MappingNode):
        raise GradattrError(f"Options for single files are given as in '{_EXAMPLE}', not {given!r:.80}.{cause}")
    return [(key.value if isinstance(key, yaml.ScalarNode) else None, node) for key, node in root.value]


def _checked_for_file(values: Mapping[str, Any]) -> dict[str, Any]:
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    for key in values:
        if key not in _FILE_OPTIONS:
            hint = did_you_mean(key, _FILE_OPTIONS) or f" It can have {', '.join(_FILE_OPTIONS)}."
            raise GradattrError(f"a file cannot have its own {key!r:.40}.{hint}")
    return validate_options(RowOptions, values)


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """How a row becomes ids and labels. Targets inherit these."""

    chat_format: str = option(
        "auto", "auto (the tokenizer's chat template, else plain), plain, alpaca, tulu, llama2, raw, or a .jinja file."
    )
    loss_on: Literal["assistant", "last", "all", "completion", "generation"] = option(
        "assistant",
        "Tokens that carry the loss: every assistant turn, the last one, all tokens, all that follow the prompt, "
        "or those inside the chat template's generation tags.",
    )
    max_length: int | None = option(None, "Cut rows to N tokens (default: the model's context).", minimum=2)
    max_response_length: int | None = option(None, "Keep the loss on a row's first N labelled tokens.", minimum=1)

    def __post_init__(self) -> None:
        name = self.chat_format
        if name not in CHAT_FORMATS and not name.endswith(".jinja") and not is_jinja(name):
            raise GradattrError(
                f"The chat format must be one of {', '.join(CHAT_FORMATS)}, or a .jinja file, not {name!r:.80}."
                + did_you_mean(name, CHAT_FORMATS)
            )


def is_jinja(chat_format: str) -> bool:
    """Whether this is a template's own text, which is how a store records a .jinja file."""
    return "{{" in chat_format or "{%" in chat_format
