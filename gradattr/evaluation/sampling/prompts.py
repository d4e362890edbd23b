"""Prompts from any file of rows. A reply that a row may have is not part of its prompt."""

from dataclasses import dataclass, replace
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.data import BadRow, Row, Rows, is_missing, named_column, reopen_rows
from gradattr.data.content import Conversation, Document, read_content
from gradattr.data.messages import UNFINISHED
from gradattr.data.schema import cell_text
from gradattr.data.validation import capture_notes
from gradattr.errors import GradattrError

PLACEHOLDER = "Yes"  # a reply, where a row needs one to be read or tokenized
_REPLY_COLUMN = "gradattr_reply"


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, Any]]
    settings: dict[str, Any]  # columns that the chat template reads beside the messages
    cells: dict[str, Any]  # those that were asked for

    @property
    def shown(self) -> Any:
        """Its text, or its messages if it has several."""
        return self.messages[0]["content"] if len(self.messages) == 1 else self.messages

    @property
    def text(self) -> str:
        if len(self.messages) == 1:
            return self.shown
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.messages)

    def with_reply(self, reply: str, *, unfinished: bool = False) -> dict[str, Any]:
        message = {"role": "assistant", "content": reply} | ({UNFINISHED: True} if unfinished else {})
        return {"messages": [*self.messages, message], **self.settings}


def read_prompts(source: Any, options: RowOptions, columns: dict[str, str]) -> list[Prompt]:
    """`columns` are those to keep, each with the flag that named it."""
    whole, prompts = reopen_rows(source, options, {}), []
    if options.text_rows != "line" and not any(found.kind == "text" for found in whole.readers):
        raise GradattrError("--target-text-rows has no effect, because the prompts are not in a .txt file. Remove it.")
    lone = (
        reopen_rows(source, replace(options, response_column=_REPLY_COLUMN, response_template=None), {})
        if _takes_reply(options)
        else whole
    )
    for row in whole:
        try:
            with capture_notes():
                content = _content(row, whole, lone)
            filled = tuple(key for key, value in row.values.items() if not is_missing(value))
            cells = {name: row.values[named_column(filled, name, flag)] for name, flag in columns.items()}
            for name, cell in cells.items():
                cell_text(cell, name)
        except BadRow as fault:
            raise whole.refusal(row, fault) from None
        prompts.append(_prompt_of(content, cells))
    if not prompts:
        raise GradattrError(f"There are no prompts in {', '.join(str(own['name']) for own in whole.sources)}.")
    return prompts


def _takes_reply(options: RowOptions) -> bool:
    return not (options.messages_column or options.text_column or options.pair_columns)


def _content(row: Row, whole: Rows, lone: Rows) -> Conversation | Document:
    """As a training row if it is one, and otherwise as the prompt of one."""
    try:
        content = read_content(row.values, whole.shape(row), whole.options)[0]
    except BadRow:
        if row.fault or lone is whole:
            raise
        row = replace(row, values=row.values | {_REPLY_COLUMN: PLACEHOLDER})
        try:
            content = read_content(row.values, lone.shape(row), lone.options)[0]
        except BadRow as fault:
            raise BadRow(str(fault).replace("--prompt-", "--target-prompt-")) from None
    if not isinstance(content, (Conversation, Document)):
        raise BadRow("a prompt must be text or messages, and this row has token ids")
    return content


def _prompt_of(content: Conversation | Document, cells: dict[str, Any]) -> Prompt:
    if isinstance(content, Document):
        return Prompt([{"role": "user", "content": content.text}], {}, cells)
    messages = list(content.messages)
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    settings = {"tools": content.tools, "chat_template_kwargs": content.template_settings}
    return Prompt(messages, {key: value for key, value in settings.items() if value}, cells)
