"""What a row says, whichever columns said it: a conversation, a document or token ids."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

import numpy as np

from gradattr.config.data import RowOptions
from gradattr.data.messages import (
    Message,
    as_boolean,
    holds_messages,
    is_blank,
    is_empty,
    read_messages,
    read_system,
    read_tools,
    structured,
)
from gradattr.data.remarks import remark_on_columns
from gradattr.data.schema import (
    BOUNDS,
    EXCHANGE,
    IDS,
    LENGTHS,
    MESSAGES,
    PAIR,
    POSITIONS,
    SEGMENTS,
    SYSTEMS,
    TEXT,
    TOKEN_MASKS,
    Shape,
    cell_text,
    fill_template,
)
from gradattr.data.validation import MAX_MESSAGES, BadRow, remark

IGNORED = -100  # the label of a token without a loss, as in transformers
PREVIEW_CHARACTERS = 300
MAX_WEIGHT = 1e12

# How a transcript hands over to the assistant.
_CUE = re.compile(r"(:|\|>|\[/INST\]|>\s*(assistant|model))\Z")
_REQUEST = re.compile(r"""\s*\{\s*["'](messages|tools|parallel_tool_calls)["']\s*:""")
_TWO_SYSTEMS = "with two system prompts, of which only the conversation's own, or else the first column's, is read"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    prompt_turns: int  # how many messages come before the completion
    tools: list[dict[str, Any]] | None = None
    template_settings: dict[str, Any] = field(default_factory=dict)
    instruction_and_input: tuple[str, str] | None = None  # the Alpaca format keeps these apart
    span: Any = None

    @property
    def used_settings(self) -> list[str]:
        """The template settings that have a value. Parquet gives every row the keys of all rows."""
        return [str(key) for key, value in self.template_settings.items() if not is_blank(value)]


@dataclass(frozen=True)
class Document:
    text: str
    loss_from: int = 0
    span: Any = None


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    labels: np.ndarray


Content = Conversation | Document | Tokens


def read_content(values: dict[str, Any], shape: Shape, options: RowOptions) -> list[Content]:
    """One item, or the chosen and the rejected one."""
    remark_on_columns(values, shape)
    cells = {part: values[column] for part, column in (shape.columns | shape.extras).items() if part != "weight"}
    if shape.kind == IDS:
        # In a table, a column that only other rows have is blank.
        return [_tokens({part: cell for part, cell in cells.items() if cell != "" or part == "input_ids"})]
    if shape.kind == TEXT:
        return [Document(cell_text(cells["text"], shape.columns["text"]), span=cells.get("span"))]
    if shape.kind == MESSAGES:
        messages = read_messages(cells["messages"], shape.columns["messages"])
        return [_conversation(cells, messages, _last_reply(messages))]

    def turns(part: str, role: str, template: str | None = None) -> list[Message]:
        if template:
            return [{"role": role, "content": fill_template(template, shape.fields, values)}]
        return _turns(cells[part], role, shape.columns[part]) if part in cells else []

    request = cells.get("prompt")
    if shape.kind == PAIR and isinstance(request, str) and _REQUEST.match(request):
        request = structured(request, shape.columns["prompt"])
    if isinstance(request, dict) and "messages" in request:  # as in OpenAI's pairs
        cells |= {"prompt": request["messages"], "tools": request.get("tools") or cells.get("tools")}
    prompt = turns("prompt", "user", options.prompt_template)
    apart = None
    extra = cell_text(cells.get("input", ""), "the input")
    if extra.strip():
        apart = (prompt[-1]["content"], extra)
        prompt[-1]["content"] = "\n\n".join(apart)
    if shape.kind == EXCHANGE:
        [reply] = _without_prompt(prompt, [turns("response", "assistant", options.response_template)])
        sides = [_with_prompt(prompt, reply)]
        shared = len(prompt) if len(sides[0]) == len(prompt) + len(reply) else _last_reply(sides[0])
    elif not (prompt or _system(cells) or holds_messages(cells["chosen"]) or holds_messages(cells["rejected"])):
        for part in ("history", "tools", "chat_template_kwargs", "enable_thinking"):
            if not is_blank(cells.get(part)) and cells[part] not in ("[]", "{}"):
                raise BadRow(
                    f"a pair of plain texts is no conversation, so it cannot use {shape.extras[part]}. "
                    "Add a prompt column, or remove that column"
                )
        return _document_pair(cell_text(cells["chosen"], "chosen"), cell_text(cells["rejected"], "rejected"))
    else:
        replies = _without_prompt(prompt, [turns(part, "assistant") for part in ("chosen", "rejected")])
        sides = [_with_prompt(prompt, reply) for reply in replies]
        if (sides[0][0]["role"] == "assistant") != (sides[1][0]["role"] == "assistant"):
            raise BadRow("only one side of this pair holds the prompt. Put it in both, or in a column of its own")
        shared = next((i for i, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
    return [replace(_conversation(cells, side, shared), instruction_and_input=apart) for side in sides]


def read_weight(values: dict[str, Any], shape: Shape) -> float:
    if (column := shape.extras.get("weight")) is None:
        return 1.0
    cell = values[column]
    if (word := str(cell).strip().lower()) in ("true", "false"):
        return 1.0 if word == "true" else -1.0
    with suppress(TypeError, ValueError, OverflowError):
        if abs(weight := float(cell)) <= MAX_WEIGHT:
            return weight
    raise BadRow(f"{column} must be true, false or a number within ±{MAX_WEIGHT:g}, not {cell!r:.60}")


def _with_prompt(prompt: list[Message], side: list[Message]) -> list[Message]:
    """A reply or a pair's side carries on from the prompt, or, as in many sets, repeats it."""
    asks = side[0]["role"] != "assistant" and any(message["role"] == "user" for message in side)
    if asks and prompt and prompt[-1]["role"] == "user":
        if not any(prompt[-1]["content"].strip() in message["content"] for message in side):
            remark("whose reply is a whole conversation that lacks the text of the prompt column, which is not read")
        if len(side) > 1 and side[0] == prompt[-1] and side[: len(prompt)] != prompt:  # only the last turn is repeated
            return prompt + side[1:]
        said = [message["content"] for message in side]
        if any(m["role"] != "system" and m["content"] not in said for m in prompt[:-1]):
            remark("whose reply is a whole conversation that lacks earlier turns of the prompt, which are not read")
        return side if side[0]["role"] == "system" else [m for m in prompt if m["role"] == "system"] + side
    return side if len(side) > len(prompt) > 1 and side[: len(prompt)] == prompt else prompt + side


def _without_prompt(prompt: list[Message], sides: list[list[Message]]) -> list[list[Message]]:
    """Texts that go on from a copy of the prompt lose the copy.

    A reply may also echo its prompt, so it takes both sides of a pair, or a prompt that is a transcript.
    """
    asked = prompt[-1]["content"] if prompt else ""
    rests = [_rest(asked, side[0]["content"]) if _is_plain_reply(side) else None for side in sides]
    if None not in rests and (len(sides) == 2 or _CUE.search(asked.rstrip()[-40:])):
        remark("whose reply starts with a copy of the prompt, which is read once")
        return [[{"role": "assistant", "content": rest}] for rest in rests]
    texts = [side[0]["content"] for side in sides if _is_plain_reply(side)]
    quoted = len(texts) == 2 and _is_distinctive(asked.strip()) and asked.strip() in commonprefix(texts)
    if quoted or any(rests):
        remark("whose reply repeats the prompt, and is learnt with that copy")
    return sides


def _is_plain_reply(side: list[Message]) -> bool:
    return len(side) == 1 and len(side[0]) == 2 and side[0]["role"] == "assistant"


def _is_distinctive(prompt: str) -> bool:
    return len(prompt) > 16 or " " in prompt or prompt.endswith((":", "?", "\N{FULLWIDTH QUESTION MARK}", "。"))


def _rest(prompt: str, text: str) -> str | None:
    """What follows the prompt in this text. "Hi there" holds no copy of "Hi", nor "Thank you!" of "Thank you"."""
    core, text = prompt.strip(), text.lstrip()
    if not text.startswith(core) or not _is_distinctive(core):
        return None
    rest = text[len(core) :]
    if not rest.strip() or (core[-1].isalnum() and core[-1].isascii() and not rest[0].isspace()):
        return None
    return rest.removeprefix(prompt[len(prompt.rstrip()) :])


def _last_reply(messages: list[Message]) -> int:
    return max((i for i, message in enumerate(messages) if message["role"] == "assistant"), default=len(messages))


def _system(cells: dict[str, Any]) -> str:
    texts = list(dict.fromkeys(read_system(cells[part]) for part in SYSTEMS if cells.get(part)))
    if len(texts) > 1:
        remark(_TWO_SYSTEMS)
    return texts[0] if texts else ""


def _conversation(cells: dict[str, Any], messages: list[Message], prompt_turns: int) -> Conversation:
    earlier: list[Message] = []
    system = _system(cells)
    history = structured(cells.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(turn, (list, tuple)) and len(turn) == 2 for turn in history):
        raise BadRow(f"history must be a list of [prompt, reply] pairs, not {history!r:.60}")
    if messages[0]["role"] == "system":
        if system and system.strip() != messages[0]["content"].strip():
            remark(_TWO_SYSTEMS)
        if history:
            earlier, messages, prompt_turns = messages[:1], messages[1:], max(prompt_turns - 1, 0)
    elif system:
        earlier.append({"role": "system", "content": system})
    for turn in history:
        earlier += [
            {"role": r, "content": cell_text(t, "history")} for r, t in zip(("user", "assistant"), turn, strict=True)
        ]
    if len(earlier) + len(messages) > MAX_MESSAGES:
        raise BadRow(f"a conversation may have at most {MAX_MESSAGES:,} messages")
    settings = structured(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(settings, dict):
        raise BadRow(f"chat_template_kwargs must be an object, not {settings!r:.60}")
    if (thinking := as_boolean(cells.get("enable_thinking"))) is not None:
        settings = {"enable_thinking": thinking} | settings
    messages, tools = earlier + messages, read_tools(cells.get("tools")) or _functions(cells.get("functions"))
    if any(m["role"] == "assistant" and m.get("weight", 1) and is_empty(m) for m in messages):
        remark("with an empty reply, which teaches only the end of a turn")
    return Conversation(messages, len(earlier) + prompt_turns, tools, settings, span=cells.get("span"))


def _functions(value: Any) -> list[dict[str, Any]] | None:
    """OpenAI's earlier name for tools, which a set about code may use for something else."""
    try:
        return read_tools(value)
    except BadRow:
        remark("with functions that are no tool schemas, which the model does not see")
        return None


def _document_pair(chosen: str, rejected: str) -> list[Content]:
    """Two texts whose shared beginning is the prompt. Its losses would cancel, so it gets no labels."""
    start = max(commonprefix([chosen, rejected]).rfind(" "), 0)
    return [Document(chosen, start), Document(rejected, start)]


def _tokens(cells: dict[str, Any]) -> Tokens:
    ids = _integers(cells, "input_ids", None)
    labels = _integers(cells, "labels", len(ids)) if "labels" in cells else ids
    real = np.arange(len(ids))
    if "attention_mask" in cells:
        real = np.flatnonzero(_integers(cells, "attention_mask", len(ids)))
    for column in (*POSITIONS, *LENGTHS, *BOUNDS, *SEGMENTS):
        if column in cells and _shows_packing(cells, column, len(ids), real):
            raise BadRow(
                f"several examples are packed into this row, as its {column} shows. "
                "Give the data as it was before packing"
            )
    if len(real) and real[-1] - real[0] >= len(real):
        raise BadRow("attention_mask has zeros between its ones. Pad only at the ends")
    for column in TOKEN_MASKS:
        if column == "loss_mask" and column in cells:
            mask = _integers(cells, column, len(ids))
            if not np.isin(mask, (0, 1)).all():
                raise BadRow("loss_mask may hold only 0 and 1, since tokens cannot be weighted")
            labels = np.where(mask != 0, labels, IGNORED)
        elif column in cells and "labels" not in cells:
            labels = np.where(_integers(cells, column, len(ids)) != 0, labels, IGNORED)
        elif (mask := _numbers(cells, column)).shape == ids.shape and (labels[real][mask[real] == 0] != IGNORED).any():
            remark("with labels on tokens that a mask leaves out ({names}): the labels count", column)
    return Tokens(ids[real], labels[real])


def _shows_packing(cells: dict[str, Any], column: str, length: int, real: np.ndarray) -> bool:
    """`real` has the places of the tokens that are not padding."""
    if column in POSITIONS:
        return bool((np.diff(_integers(cells, column, length)[real]) != 1).any())
    numbers = _numbers(cells, column).ravel()
    if column in LENGTHS:
        return int(np.count_nonzero(numbers > 0)) > 1
    if column in BOUNDS:
        return len(real) > 0 and bool(((real[0] < numbers) & (numbers <= real[-1])).any())
    return len(numbers) == length and bool(np.diff(numbers[real]).any())


def _numbers(cells: dict[str, Any], column: str) -> np.ndarray:
    """Empty if the column is missing, or holds something else under this name."""
    try:
        return np.asarray(structured(cells[column], column) if column in cells else [], dtype=float)
    except (BadRow, ValueError, TypeError, OverflowError):
        return np.empty(0)


def _integers(cells: dict[str, Any], column: str, length: int | None) -> np.ndarray:
    value = structured(cells[column], column)
    try:
        numbers = np.asarray(value)
    except ValueError:
        numbers = np.asarray(None)
    if "mask" in column and numbers.dtype.kind == "f" and np.isin(numbers, (0, 1)).all():
        numbers = numbers.astype(bool)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in ("ib" if "mask" in column else "i")):
        raise BadRow(f"{column} must be a flat list of whole numbers, not {value!r:.60}")
    if length is not None and len(numbers) != length:
        raise BadRow(f"{column} has {len(numbers):,} entries and input_ids has {length:,}. They must match")
    return numbers.astype(np.int64)


def _turns(value: Any, role: str, column: str) -> list[Message]:
    """A cell that is either some messages or the text of one."""
    if holds_messages(value):
        value = structured(value, column)
        return read_messages([value] if isinstance(value, dict) else value, column)
    return [{"role": role, "content": cell_text(value, column)}]


def preview(contents: list[Content]) -> str:
    """The start of the prompt and the start of the reply. Token ids have none until they are decoded."""
    first = contents[0]
    if isinstance(first, Tokens):
        return ""
    if isinstance(first, Document):
        replies = [item.text[item.loss_from :] for item in contents if isinstance(item, Document)]
        return joined_preview(first.text[: first.loss_from], replies)
    prompts = [message for message in first.messages[: first.prompt_turns] if message["role"] == "user"]
    replies = [_reply(item) for item in contents if isinstance(item, Conversation)]
    return joined_preview(prompts[-1]["content"] if prompts else "", replies)


def _reply(conversation: Conversation) -> str:
    for message in conversation.messages[conversation.prompt_turns :]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return " ".join([message["content"], *(f"{call['name']}({call['arguments']})" for call in calls)])
    return ""


def joined_preview(prompt: str, replies: list[str]) -> str:
    head = _shortened(prompt, PREVIEW_CHARACTERS // 2 - 10)
    room = (PREVIEW_CHARACTERS - len(head) - 12) // len(replies)
    tail = " [over] ".join(_shortened(reply, room) for reply in replies)
    return f"{head} -> {tail}" if head else tail


def _shortened(text: str, room: int) -> str:
    flat = " ".join(text[: 8 * room].split())
    return flat if len(flat) <= room else flat[: room - 3] + "..."
