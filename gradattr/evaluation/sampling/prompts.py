"""Reads the prompts to sample replies for, from data in any format. If a row also has a reply, that is dropped."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.data import BadRow, Row, Rows, is_missing, named_column, normalize_name, reopen_rows
from gradattr.data.shapes.content import Conversation, Document, read_content
from gradattr.data.shapes.messages import UNFINISHED
from gradattr.data.shapes.schema import cell_text
from gradattr.data.validation import capture_notes
from gradattr.errors import GradattrError

PLACEHOLDER = "Yes"  # stands in for the reply, where a row needs one to be read or tokenized
_REPLY_COLUMN = "gradattr_reply"


@dataclass(frozen=True)
class Prompt:
    """A conversation up to the point where the assistant replies."""

    messages: list[dict[str, Any]]
    settings: dict[str, Any]  # columns that the chat template reads beside the messages
    cells: dict[str, Any]  # the row's values in the columns that a judge needs

    @property
    def shown(self) -> Any:
        """The prompt as users see it: its text, or its list of messages if it has several."""
        return self.messages[0]["content"] if len(self.messages) == 1 else self.messages

    @property
    def text(self) -> str:
        if len(self.messages) == 1:
            return self.shown
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.messages)

    def with_reply(self, reply: str, *, unfinished: bool = False) -> dict[str, Any]:
        message = {"role": "assistant", "content": reply} | ({UNFINISHED: True} if unfinished else {})
        return {"messages": [*self.messages, message], **self.settings}


def read_prompts(
    source: Any, options: RowOptions, columns: dict[str, str], optional_columns: Collection[str] = ()
) -> list[Prompt]:
    """Read all prompts. `columns` maps each column to keep in `Prompt.cells` to the flag that named it.

    `optional_columns` are kept too, in the rows that have a value for them.
    """
    rows = reopen_rows(source, options, {})
    if options.text_rows != "line" and not any(reader.kind == "text" for reader in rows.readers):
        raise GradattrError("--target-text-rows has no effect, because the prompts are not in a .txt file. Remove it.")
    # A second view of the same rows, for those that have a prompt but no reply.
    prompt_only_rows = rows
    if not (options.messages_column or options.text_column or options.pair_columns):
        prompt_only_rows = reopen_rows(
            source, replace(options, response_column=_REPLY_COLUMN, response_template=None), {}
        )
    prompts = []
    for row in rows:
        try:
            with capture_notes():
                content = _read_row(row, rows, prompt_only_rows)
            filled_columns = tuple(key for key, value in row.values.items() if not is_missing(value))
            cells = {name: row.values[named_column(filled_columns, name, flag)] for name, flag in columns.items()}
            for name, cell in cells.items():
                cell_text(cell, name)
            for column in filled_columns:
                if normalize_name(column) in optional_columns:
                    cells[normalize_name(column)] = row.values[column]
        except BadRow as error:
            raise rows.refusal(row, error) from None
        prompts.append(_to_prompt(content, cells))
    if not prompts:
        raise GradattrError(f"There are no prompts in {', '.join(str(file['name']) for file in rows.sources)}.")
    return prompts


def _read_row(row: Row, rows: Rows, prompt_only_rows: Rows) -> Conversation | Document:
    """Read the row as a complete training row. If that fails, read it again with a placeholder for its reply."""
    try:
        content = read_content(row.values, rows.shape(row), rows.options)[0]
    except BadRow:
        if row.fault or prompt_only_rows is rows:
            raise
        row = replace(row, values=row.values | {_REPLY_COLUMN: PLACEHOLDER})
        try:
            content = read_content(row.values, prompt_only_rows.shape(row), prompt_only_rows.options)[0]
        except BadRow as error:
            raise BadRow(str(error).replace("--prompt-", "--target-prompt-")) from None
    if not isinstance(content, (Conversation, Document)):
        raise BadRow("a prompt must be text or messages, and this row has token ids")
    return content


def _to_prompt(content: Conversation | Document, cells: dict[str, Any]) -> Prompt:
    if isinstance(content, Document):
        return Prompt([{"role": "user", "content": content.text}], {}, cells)
    messages = list(content.messages)
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    settings = {"tools": content.tools, "chat_template_kwargs": content.template_settings}
    return Prompt(messages, {key: value for key, value in settings.items() if value}, cells)
