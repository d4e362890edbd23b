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
    """These options choose the rows and columns that are read. Targets never inherit them."""

    limit: int | None = option(
        None, "Use only the first N rows. A data set on the hub is then streamed instead of downloaded.", minimum=1
    )
    split: str | None = option(
        None, "The split to read from a data set on the hub or saved by the datasets library. The default is train."
    )
    subset: str | None = option(None, "The configuration to read, for a data set on the hub that has several.")
    data_revision: str | None = option(
        None,
        "The branch, tag or commit of a data set on the hub. The default is the commit that --out was started with, "
        "or else main.",
    )
    messages_column: str | None = option(None, "The column that holds a whole conversation.")
    prompt_column: str | None = option(None, "The column that holds the prompt.")
    response_column: str | None = option(None, "The column that holds the reply.")
    prompt_template: str | None = option(
        None, "A template that builds the prompt from columns, such as 'Read {Body} {Question}'."
    )
    response_template: str | None = option(
        None, "A template that builds the reply from columns, such as 'It is {Answer}.'"
    )
    pair_columns: tuple[str, ...] | None = option(
        None, "The two columns of preference pairs: first the chosen reply, and then the rejected one."
    )
    text_column: str | None = option(None, "The column that holds a plain document.")
    span_column: str | None = option(
        None, "A column that holds a phrase from the reply. The loss is computed only on that phrase."
    )
    weight_column: str | None = option(
        None,
        "A column of numbers, such as rewards, by which each row's objective is multiplied. true counts as 1, and "
        "false as -1.",
    )
    text_rows: Literal["line", "paragraph", "file"] = option(
        "line", "Whether each line, each paragraph or the whole of a .txt file is one row."
    )
    file_options: Any = option(
        None, f"Column options for individual files, which replace the general ones. An example is '{_EXAMPLE}'."
    )
    chunk_length: int | None = option(None, "Split each document into rows of N tokens.", minimum=2)
    keep_bad_rows: bool = option(
        False, "Continue past a row that cannot be read. It is kept as an empty row, and flagged."
    )

    def __post_init__(self) -> None:
        if self.file_options is not None:
            object.__setattr__(self, "file_options", _read_file_options(self.file_options))

    def for_file(self, file_values: Mapping[str, Any] | None) -> "RowOptions":
        """Return the options for one file. Its entry replaces all column options, since those exclude each other."""
        if file_values is None:
            return self
        values: dict[str, Any] = dict.fromkeys((*COLUMN_OPTIONS, "file_options"))
        return replace(self, **values | _validate_file_values(file_values))


def _read_file_options(raw: Any) -> dict[str, dict[str, Any]]:
    """Parse --file-options from a mapping or from YAML text, into the form in which a store's header saves it."""
    result = {}
    for name, values in _file_entries(raw):
        name = os.fspath(name) if isinstance(name, os.PathLike) else name
        if not (name and isinstance(name, str) and isinstance(values, (Mapping, yaml.MappingNode))):
            raise GradattrError(f"Give each file's name and then its options, as in '{_EXAMPLE}', not {name!r:.80}.")
        if name in result:
            raise GradattrError(f"The options of {name!r:.80} are given twice.")
        try:
            file_values = _validate_file_values(
                read_options(values, ()) if isinstance(values, yaml.MappingNode) else values
            )
        except GradattrError as error:
            raise GradattrError(f"In the options of {name!r:.80}: {error}") from None
        result[name] = {
            key: list(value) if isinstance(value, tuple) else value for key, value in sorted(file_values.items())
        }
    return dict(sorted(result.items()))


def _file_entries(raw: Any) -> list[tuple[Any, Any]]:
    """Return pairs of a file name and its options, which are a mapping or a YAML node that is yet to be read."""
    if isinstance(raw, Mapping):
        return list(raw.items())
    root, cause = None, ""
    if isinstance(raw, str) and len(raw) <= MAX_RECIPE_BYTES:
        try:
            root = yaml.compose(raw, Loader=yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError):
            cause = " That is not valid YAML: put patterns and templates in quotes."
    if not isinstance(root, yaml.MappingNode):
        raise GradattrError(f"Options for single files are given as in '{_EXAMPLE}', not {raw!r:.80}.{cause}")
    return [(key.value if isinstance(key, yaml.ScalarNode) else None, node) for key, node in root.value]


def _validate_file_values(values: Mapping[str, Any]) -> dict[str, Any]:
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    for key in values:
        if key not in _FILE_OPTIONS:
            hint = did_you_mean(key, _FILE_OPTIONS) or f" These options can: {', '.join(_FILE_OPTIONS)}."
            raise GradattrError(f"{key!r:.40} cannot be set for a single file.{hint}")
    return validate_options(RowOptions, values)


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """These options decide how a row becomes token ids and labels. Targets inherit them."""

    chat_format: str = option(
        "auto",
        "How a conversation becomes text: auto, plain, alpaca, tulu, llama2, raw, or a .jinja template file. auto "
        "uses the tokenizer's chat template, or plain if it has none.",
    )
    loss_on: Literal["assistant", "last", "all", "completion", "generation"] = option(
        "assistant",
        "The tokens on which the loss is computed. assistant is every assistant turn, last is only the last one, "
        "and all is every token. completion is everything after the prompt, and generation is whatever is inside "
        "the chat template's generation tags.",
    )
    max_length: int | None = option(
        None, "Truncate each row to N tokens. The default is the model's context length.", minimum=2
    )
    max_response_length: int | None = option(
        None, "Compute the loss only on the first N labelled tokens of each row.", minimum=1
    )

    def __post_init__(self) -> None:
        name = self.chat_format
        if name not in CHAT_FORMATS and not name.endswith(".jinja") and not is_jinja(name):
            raise GradattrError(
                f"The chat format must be one of {', '.join(CHAT_FORMATS)}, or a .jinja file, not {name!r:.80}."
                + did_you_mean(name, CHAT_FORMATS)
            )


def is_jinja(chat_format: str) -> bool:
    """Return whether the value is the text of a Jinja template, which is how a store records a .jinja file."""
    return "{{" in chat_format or "{%" in chat_format
