"""Reads a row's cells, according to its Shape, into a Conversation, a Document or Tokens.

The tokenizer and the reports work on these three types, and need not know which columns a row used.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

import numpy as np

from gradattr.config.data import RowOptions
from gradattr.data.shapes.cells import as_boolean, is_blank, parse_structured
from gradattr.data.shapes.messages import Message, holds_messages, is_empty, read_messages, read_system
from gradattr.data.shapes.schema import (
    EXCHANGE,
    IDS,
    MESSAGES,
    PAIR,
    SYSTEMS,
    TEXT,
    Shape,
    cell_text,
    fill_template,
)
from gradattr.data.shapes.token_ids import read_token_ids
from gradattr.data.shapes.tools import read_tools
from gradattr.data.shapes.unused_columns import note_unused_columns
from gradattr.data.validation import MAX_MESSAGES, BadRow, count_note

PREVIEW_CHARACTERS = 300
MAX_WEIGHT = 1e12

# The end of a prompt that is already formatted, such as "Assistant:" or "[/INST]".
_ASSISTANT_CUE = re.compile(r"(:|\|>|\[/INST\]|>\s*(assistant|model))\Z")
_OPENAI_REQUEST = re.compile(r"""\s*\{\s*["'](messages|tools|parallel_tool_calls)["']\s*:""")
_TWO_SYSTEMS = "with two system prompts, of which only the conversation's own, or else the first column's, is read"


@dataclass(frozen=True)
class Conversation:
    """Messages in the form that chat templates expect, with the row's tools and template settings."""

    messages: list[Message]
    prompt_turns: int  # how many messages come before the completion
    tools: list[dict[str, Any]] | None = None
    template_settings: dict[str, Any] = field(default_factory=dict)
    instruction_and_input: tuple[str, str] | None = None  # the Alpaca format keeps these apart
    span: Any = None  # the cell of --span-column, which limits the loss to a phrase

    @property
    def used_settings(self) -> list[str]:
        """The template settings that have a value. Parquet gives every row the keys of all rows."""
        return [str(key) for key, value in self.template_settings.items() if not is_blank(value)]


@dataclass(frozen=True)
class Document:
    """Plain text, which is tokenized without a chat format."""

    text: str
    loss_from: int = 0  # the first character that has a loss
    span: Any = None  # the cell of --span-column, which limits the loss to a phrase


@dataclass(frozen=True)
class Tokens:
    """Token ids and their labels. Labels are not shifted, and are IGNORED where there is no loss."""

    ids: np.ndarray
    labels: np.ndarray


Content = Conversation | Document | Tokens


def read_content(values: dict[str, Any], shape: Shape, options: RowOptions) -> list[Content]:
    """Return the row's content: one item, or the chosen and the rejected item of a preference pair."""
    note_unused_columns(values, shape)
    cells = {part: values[column] for part, column in (shape.columns | shape.extras).items() if part != "weight"}
    if shape.kind == IDS:
        # In a table, a column that only other rows have is blank.
        present = {part: cell for part, cell in cells.items() if cell != "" or part == "input_ids"}
        return [Tokens(*read_token_ids(present))]
    if shape.kind == TEXT:
        return [Document(cell_text(cells["text"], shape.columns["text"]), span=cells.get("span"))]
    if shape.kind == MESSAGES:
        messages = read_messages(cells["messages"], shape.columns["messages"])
        return [_build_conversation(cells, messages, _last_reply(messages))]
    return _read_prompt_and_replies(values, cells, shape, options)


def _read_prompt_and_replies(
    values: dict[str, Any], cells: dict[str, Any], shape: Shape, options: RowOptions
) -> list[Content]:
    """Read a prompt with one reply, or with a chosen and a rejected one. `cells` maps each part to its value."""

    def turns(part: str, role: str, template: str | None = None) -> list[Message]:
        if template:
            return [{"role": role, "content": fill_template(template, shape.fields, values)}]
        return _read_turns(cells[part], role, shape.columns[part]) if part in cells else []

    # In OpenAI's preference pairs, the prompt is a whole API request.
    request = cells.get("prompt")
    if shape.kind == PAIR and isinstance(request, str) and _OPENAI_REQUEST.match(request):
        request = parse_structured(request, shape.columns["prompt"])
    if isinstance(request, dict) and "messages" in request:
        cells |= {"prompt": request["messages"], "tools": request.get("tools") or cells.get("tools")}

    prompt = turns("prompt", "user", options.prompt_template)
    instruction_and_input = None
    alpaca_input = cell_text(cells.get("input", ""), "the input")
    if alpaca_input.strip():
        instruction_and_input = (prompt[-1]["content"], alpaca_input)
        prompt[-1]["content"] = "\n\n".join(instruction_and_input)

    if shape.kind == EXCHANGE:
        [reply] = _strip_repeated_prompt(prompt, [turns("response", "assistant", options.response_template)])
        sides = [_join_prompt(prompt, reply)]
        was_appended = len(sides[0]) == len(prompt) + len(reply)
        prompt_turns = len(prompt) if was_appended else _last_reply(sides[0])
    elif prompt or _read_system_prompt(cells) or holds_messages(cells["chosen"]) or holds_messages(cells["rejected"]):
        replies = _strip_repeated_prompt(prompt, [turns("chosen", "assistant"), turns("rejected", "assistant")])
        sides = [_join_prompt(prompt, reply) for reply in replies]
        prompt_turns = _count_shared_turns(*sides)
    else:
        return _document_pair(cells, shape)
    conversations = [_build_conversation(cells, side, prompt_turns) for side in sides]
    return [replace(conversation, instruction_and_input=instruction_and_input) for conversation in conversations]


def _count_shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many messages at the start of a pair are its prompt."""
    if (chosen[0]["role"] == "assistant") != (rejected[0]["role"] == "assistant"):
        raise BadRow("only one side of this pair contains the prompt. Put it in both, or in a separate column")
    for index, (first, second) in enumerate(zip(chosen, rejected, strict=False)):
        if first != second:
            return index
    return min(len(chosen), len(rejected)) - 1


def read_weight(values: dict[str, Any], shape: Shape) -> float:
    """Return the value of --weight-column, where true is 1 and false is -1. Without that flag, return 1."""
    if (column := shape.extras.get("weight")) is None:
        return 1.0
    cell = values[column]
    if (word := str(cell).strip().lower()) in ("true", "false"):
        return 1.0 if word == "true" else -1.0
    with suppress(TypeError, ValueError, OverflowError):
        if abs(weight := float(cell)) <= MAX_WEIGHT:
            return weight
    raise BadRow(f"{column} must be true, false or a number within ±{MAX_WEIGHT:g}, not {cell!r:.60}")


def _join_prompt(prompt: list[Message], side: list[Message]) -> list[Message]:
    """Join a prompt and a reply into one conversation. Many data sets repeat the prompt inside the reply."""
    has_user_turn = side[0]["role"] != "assistant" and any(message["role"] == "user" for message in side)
    if has_user_turn and prompt and prompt[-1]["role"] == "user":
        if not any(prompt[-1]["content"].strip() in message["content"] for message in side):
            count_note(
                "whose reply is a whole conversation that lacks the text of the prompt column, which is not read"
            )
        if len(side) > 1 and side[0] == prompt[-1] and side[: len(prompt)] != prompt:  # only the last turn is repeated
            return prompt + side[1:]
        side_texts = [message["content"] for message in side]
        if any(m["role"] != "system" and m["content"] not in side_texts for m in prompt[:-1]):
            count_note("whose reply is a whole conversation that lacks earlier turns of the prompt, which are not read")
        return side if side[0]["role"] == "system" else [m for m in prompt if m["role"] == "system"] + side
    return side if len(side) > len(prompt) > 1 and side[: len(prompt)] == prompt else prompt + side


def _strip_repeated_prompt(prompt: list[Message], sides: list[list[Message]]) -> list[list[Message]]:
    """Remove a copy of the prompt from the start of plain-text replies.

    A real reply may echo its prompt, so this happens only if both sides of a pair start with the copy, or if the prompt
    ends in a cue such as "Assistant:".
    """
    prompt_text = prompt[-1]["content"] if prompt else ""
    rests = [_text_after_prompt(prompt_text, side[0]["content"]) if _is_plain_reply(side) else None for side in sides]
    if None not in rests and (len(sides) == 2 or _ASSISTANT_CUE.search(prompt_text.rstrip()[-40:])):
        count_note("whose reply starts with a copy of the prompt, which is read once")
        return [[{"role": "assistant", "content": rest}] for rest in rests]
    texts = [side[0]["content"] for side in sides if _is_plain_reply(side)]
    quoted = len(texts) == 2 and _is_distinctive(prompt_text.strip()) and prompt_text.strip() in commonprefix(texts)
    if quoted or any(rests):
        count_note("whose reply repeats the prompt, and is learned with that copy")
    return sides


def _is_plain_reply(side: list[Message]) -> bool:
    return len(side) == 1 and len(side[0]) == 2 and side[0]["role"] == "assistant"


def _is_distinctive(prompt: str) -> bool:
    """Return whether a prompt is unlikely to be the start of a reply by chance."""
    return len(prompt) > 16 or " " in prompt or prompt.endswith((":", "?", "\N{FULLWIDTH QUESTION MARK}", "。"))


def _text_after_prompt(prompt: str, text: str) -> str | None:
    """Return what follows a copy of the prompt, or None. "Thank you!" does not count as a copy of "Thank you"."""
    core, text = prompt.strip(), text.lstrip()
    if not text.startswith(core) or not _is_distinctive(core):
        return None
    rest = text[len(core) :]
    if not rest.strip() or (core[-1].isalnum() and core[-1].isascii() and not rest[0].isspace()):
        return None
    return rest.removeprefix(prompt[len(prompt.rstrip()) :])


def _last_reply(messages: list[Message]) -> int:
    return max((i for i, message in enumerate(messages) if message["role"] == "assistant"), default=len(messages))


def _read_system_prompt(cells: dict[str, Any]) -> str:
    texts = list(dict.fromkeys(read_system(cells[part]) for part in SYSTEMS if cells.get(part)))
    if len(texts) > 1:
        count_note(_TWO_SYSTEMS)
    return texts[0] if texts else ""


def _build_conversation(cells: dict[str, Any], messages: list[Message], prompt_turns: int) -> Conversation:
    """Add the row's system prompt, history, tools and template settings to its messages."""
    earlier: list[Message] = []
    system = _read_system_prompt(cells)
    history = parse_structured(cells.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(turn, (list, tuple)) and len(turn) == 2 for turn in history):
        raise BadRow(f"history must be a list of [prompt, reply] pairs, not {history!r:.60}")
    if messages[0]["role"] == "system":
        if system and system.strip() != messages[0]["content"].strip():
            count_note(_TWO_SYSTEMS)
        if history:
            earlier, messages, prompt_turns = messages[:1], messages[1:], max(prompt_turns - 1, 0)
    elif system:
        earlier.append({"role": "system", "content": system})
    for past_prompt, past_reply in history:
        earlier.append({"role": "user", "content": cell_text(past_prompt, "history")})
        earlier.append({"role": "assistant", "content": cell_text(past_reply, "history")})
    if len(earlier) + len(messages) > MAX_MESSAGES:
        raise BadRow(f"a conversation may have at most {MAX_MESSAGES:,} messages")
    settings = parse_structured(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(settings, dict):
        raise BadRow(f"chat_template_kwargs must be an object, not {settings!r:.60}")
    if (thinking := as_boolean(cells.get("enable_thinking"))) is not None:
        settings = {"enable_thinking": thinking} | settings
    messages, tools = earlier + messages, read_tools(cells.get("tools")) or _read_functions(cells.get("functions"))
    if any(m["role"] == "assistant" and m.get("weight", 1) and is_empty(m) for m in messages):
        count_note("with an empty reply, which teaches only the end of a turn")
    return Conversation(messages, len(earlier) + prompt_turns, tools, settings, span=cells.get("span"))


def _read_functions(value: Any) -> list[dict[str, Any]] | None:
    """Read `functions`, OpenAI's earlier name for tools. A data set about code may use it for something else."""
    try:
        return read_tools(value)
    except BadRow:
        count_note("with functions that are not tool schemas, which the model does not see")
        return None


def _document_pair(cells: dict[str, Any], shape: Shape) -> list[Content]:
    """Read two plain texts whose common start is the prompt. Its losses would cancel, so it gets no labels."""
    for part in ("history", "tools", "chat_template_kwargs", "enable_thinking"):
        if not is_blank(cells.get(part)) and cells[part] not in ("[]", "{}"):
            raise BadRow(
                f"a pair of plain texts is not a conversation, so it cannot use {shape.extras[part]}. "
                "Add a prompt column, or remove that column"
            )
    chosen, rejected = cell_text(cells["chosen"], "chosen"), cell_text(cells["rejected"], "rejected")
    start = max(commonprefix([chosen, rejected]).rfind(" "), 0)
    return [Document(chosen, start), Document(rejected, start)]


def _read_turns(value: Any, role: str, column: str) -> list[Message]:
    """Read a cell that contains either messages or the text of one message."""
    if holds_messages(value):
        value = parse_structured(value, column)
        return read_messages([value] if isinstance(value, dict) else value, column)
    return [{"role": role, "content": cell_text(value, column)}]


def preview(contents: list[Content]) -> str:
    """Return the start of the prompt and the start of the reply. Token ids get their preview later, by decoding."""
    first = contents[0]
    if isinstance(first, Tokens):
        return ""
    if isinstance(first, Document):
        replies = [item.text[item.loss_from :] for item in contents if isinstance(item, Document)]
        return format_preview(first.text[: first.loss_from], replies)
    prompts = [message for message in first.messages[: first.prompt_turns] if message["role"] == "user"]
    replies = [_reply_preview(item) for item in contents if isinstance(item, Conversation)]
    return format_preview(prompts[-1]["content"] if prompts else "", replies)


def _reply_preview(conversation: Conversation) -> str:
    for message in conversation.messages[conversation.prompt_turns :]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return " ".join([message["content"], *(f"{call['name']}({call['arguments']})" for call in calls)])
    return ""


def format_preview(prompt: str, replies: list[str]) -> str:
    head = _shorten(prompt, PREVIEW_CHARACTERS // 2 - 10)
    max_length = (PREVIEW_CHARACTERS - len(head) - 12) // len(replies)
    tail = " [over] ".join(_shorten(reply, max_length) for reply in replies)
    return f"{head} -> {tail}" if head else tail


def _shorten(text: str, max_length: int) -> str:
    flat = " ".join(text[: 8 * max_length].split())
    return flat if len(flat) <= max_length else flat[: max_length - 3] + "..."
