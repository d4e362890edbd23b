"""Converts messages, as many trainers and APIs write them, to the form that chat templates expect.

The result has a `role`, text `content`, and optionally `tool_calls`, reasoning, and a `weight` of 0 for a turn that is
not trained on. In this file, `where` names the message for errors, as in "message 2 of conversations".
"""

import re
from typing import Any

from gradattr.data.shapes.cells import as_boolean, as_json, first_present, is_blank, map_to_dict, parse_structured
from gradattr.data.shapes.schema import cell_text, is_missing, meaning, normalize_name
from gradattr.data.shapes.tools import read_calls
from gradattr.data.validation import MAX_MESSAGES, BadRow, count_note

Message = dict[str, Any]
Span = tuple[int, int]

REASONING = ("reasoning_content", "reasoning", "thinking")
MASKED = "masked_characters"  # the key for the spans of a message's content that carry no loss
UNFINISHED = "unfinished"  # marks a reply that was cut off, and so did not choose to end there

# Each trainer's flag on a turn or a part, with the value that says to train on it.
_TRAINING_FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True)
_TRAINING_FLAGS |= dict.fromkeys(("train", "training", "trainable", "compute_loss"), True) | {"masked": False}
_DETAILS = ("train_detail", "training_detail")
# Fields that this module interprets, or that only link a tool's result to its call.
_HANDLED_FIELDS = {
    "role",
    "content",
    "tool_calls",
    "id",
    "tool_call_id",
    MASKED,
    UNFINISHED,
    *_TRAINING_FLAGS,
    *_DETAILS,
}

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"human": "user"}
_ROLES["prompter"] = "user"
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "chatbot", "model", "bot", "function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "ipython", "environment", "tool_response"), "tool")
_KEYS = {"from": "role", "value": "content"}
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value|parts)["']""")
# The first key may also be any other, if a role is one of a chat's.
_OBJECT_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")
_CHAT_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|model)["']""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_CONTENT_KEY = re.compile(r"""["'](content|value|parts|tool_calls|function_calls?)["']\s*:""")
_SYSTEM_OBJECT = re.compile(r"""\s*\{\s*(["']role["']\s*:\s*["']\w+["']\s*,\s*)?["']parts["']\s*:\s*(\[|array)""")
_TEXT_PARTS = re.compile(
    r"""\s*\[\s*\{(?=\s*["'](type|text)["']\s*:)(?=.*["']type["']\s*:\s*["']text["'])""", re.DOTALL
)
# One message, as pandas saves a dict. The same in JSON may well be what a model is taught to write.
_PRINTED_MESSAGE = re.compile(
    r"\{(?='(role|from|content|value)': )(?=.*'(role|from)': '(user|human|assistant|gpt)').*\}\Z", re.DOTALL
)

# A part's type, or its key where parts have no type, without underscores.
_PARTS = dict.fromkeys(("text", "inputtext", "outputtext", "refusal"), "text")
_PARTS |= dict.fromkeys(("reasoning", "thinking", "reasoningtext"), "reasoning")
_PARTS |= dict.fromkeys(("toolcall", "tooluse", "functioncall"), "call")
_PARTS |= dict.fromkeys(("toolresult", "toolresponse", "functionresponse"), "result")
# Other fields of a text part, which can be dropped without a note.
_PART_FIELDS = {"type", "value", "content", "id", "thought", "thoughtsignature", "signature", "cachecontrol"}
_PART_FIELDS |= {"annotations", "citations", "logprobs"}
_MEDIA = re.compile("image|audio|video|file|document|inlinedata", re.IGNORECASE)

_UNREAD_FLAG = (
    "with a weight or flag inside a message that has no effect ({names}): text is either trained on or masked"
)


def holds_messages(value: Any) -> bool:
    """Return whether a cell contains messages. Other JSON, such as [{"from": "Paris", "to": "Rome"}], is text."""
    if isinstance(value, str):
        starts = _MESSAGE_LIST.match(value) or _PRINTED_MESSAGE.match(value)
        starts = starts or (_OBJECT_LIST.match(value) and _CHAT_ROLE.search(value))
        return bool(starts and _ROLE_KEY.search(value) and _CONTENT_KEY.search(value))
    return isinstance(value, (list, tuple, dict))


def extra_fields(message: Message) -> list[str]:
    """Return the fields of a message that reach the model only if the chat template renders them."""
    fields = [key for key in message if key not in _HANDLED_FIELDS and not is_blank(message[key])]
    return [key for key in fields if key != "name"] if message["role"] == "tool" else fields


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or any(map(message.get, ("tool_calls", "function_calls", *REASONING))))


def read_messages(value: Any, column: str) -> list[Message]:
    """Convert a cell with a list of messages. Raises BadRow if it is malformed."""
    value = parse_structured(value, column)
    if not isinstance(value, (list, tuple)) or not value:
        raise BadRow(f"{column} must be a list of one message or more, not {value!r:.60}")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"a conversation may have at most {MAX_MESSAGES:,} messages, and this has {len(value):,}")
    messages: list[Message] = []
    for number, item in enumerate(value, 1):
        role, turns = _read_message(item, f"message {number} of {column}")
        last = messages[-1] if messages else {}
        # ms-swift gives each call of one turn a message of its own.
        if role == "tool_call" and last.get("role") == "assistant" and last.get("weight") == turns[-1].get("weight"):
            last["tool_calls"] = last.get("tool_calls", []) + turns[-1].get("tool_calls", [])
        else:
            messages += turns
    return messages


def read_system(value: Any) -> str:
    """Return a system prompt that is given as text, as a list of parts, or as a message."""
    if isinstance(value, str) and (_SYSTEM_OBJECT.match(value) or _TEXT_PARTS.match(value)):
        value = parse_structured(value, "system")
    if isinstance(value, dict) and "role" in value:
        value = value.get("parts") or value.get("content") or ""
    elif isinstance(value, dict):
        value = value.get("parts") or value
    return _read_text(value, "system")


def _read_message(item: Any, where: str) -> tuple[str, list[Message]]:
    """Return the message's original role and its turns. Each tool result among its parts becomes a separate turn."""
    item = map_to_dict(item)
    if not isinstance(item, dict):
        raise BadRow(f"{where} must be an object with role and content, not {item!r:.60}")
    message = {}
    for key, value in item.items():
        if not is_missing(value):
            name = normalize_name(str(key))
            message[_KEYS.get(name, name)] = value
    role = normalize_name(str(message.get("role", "user" if "parts" in message else None)))  # Gemini's default
    if role not in _ROLES:
        raise BadRow(f"{where} has the role {message.get('role')!r:.40}. Use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    for key in ("parts", "text", "refusal"):
        if key in message and "content" not in message:
            message["content"] = message.pop(key)
    # Some formats put a call in the content of a message that has a special role.
    raw_calls = message.pop("content", None) if role in ("function_call", "tool_call") else None
    calls = read_calls(raw_calls or message.pop("tool_calls", None) or message.pop("function_call", None), where)
    if calls:
        message["tool_calls"] = calls
    elif "content" not in message and not any(map(message.get, ("function_calls", "functions", "tools", *REASONING))):
        raise BadRow(f"{where} has no content")
    content, results = message.get("content", ""), []
    if message["role"] == "tool" and _is_json_result(content):
        message["content"] = as_json(content)
    elif isinstance(content, (list, tuple, dict)):
        results = _read_parts(message, [content] if isinstance(content, dict) else content, where)
    else:
        message["content"] = cell_text(content, f"the content of {where}")
    if len(message) > 2:
        _read_flags(message, where)
    if results and is_empty(message):
        return role, results
    return role, [*results, message]


def _read_parts(message: Message, parts: Any, where: str) -> list[Message]:
    """Set the message's text, reasoning and tool calls from a list of parts, and return the tool results in it."""
    texts, thoughts, results = [], [], []
    masked = []  # the spans of text that are not trained on
    flags = []  # each part's kind and training flag
    length = 0
    for part in parts:
        kind, body = _classify_part(part, where)
        flag = _training_flag(part, where) if isinstance(part, dict) else None
        flags.append((kind, flag))
        if kind == "text":
            texts.append(cell_text(body, f"a part of {where}"))
            if flag is False:
                masked.append((length, length + len(texts[-1])))
            length += len(texts[-1])
        elif kind == "reasoning":
            thoughts.append(_read_text(body, where))
        elif kind == "call":
            message.setdefault("tool_calls", []).extend(read_calls(body, where))
        else:
            results.append(_read_tool_result(body, where))
        if isinstance(part, dict):
            _note_unread_fields(part, kind)
    message["content"] = "".join(texts)
    if thoughts:
        message["reasoning_content"] = message["thinking"] = "".join(thoughts)
    if flags and all(flag is False for _, flag in flags):
        message["weight"] = 0
    elif message["role"] != "assistant":
        if any(flag for _, flag in flags):
            message.setdefault("weight", 1)
    elif any(flag is False and kind != "text" for kind, flag in flags):
        count_note(_UNREAD_FLAG, "on reasoning or a tool call")
    if masked:
        message[MASKED] = masked
    return results


def _note_unread_fields(part: dict[str, Any], kind: str) -> None:
    for key, value in part.items():
        if key in _TRAINING_FLAGS or is_blank(value):
            continue
        if meaning(str(key)) in ("weight", "mask"):
            count_note(_UNREAD_FLAG, key)
        elif kind == "text" and not _is_part_field(key):
            count_note("with a field in a part of a message that is not read ({names})", key)


def _compact_name(key: Any) -> str:
    """Return a key in lowercase without underscores, so that tool_call equals toolCall."""
    return normalize_name(str(key)).replace("_", "")


def _is_part_field(key: Any) -> bool:
    name = _compact_name(key)
    return name in _PARTS or name in _PART_FIELDS or key in _TRAINING_FLAGS


def _is_json_result(result: Any) -> bool:
    """Return whether a tool's result is arbitrary JSON, as opposed to text or a list of parts."""

    def is_part(item: Any) -> bool:
        present = {key: value for key, value in item.items() if not is_missing(value)} if isinstance(item, dict) else {}
        if kind := _compact_name(present.get("type", "")):
            return kind in _PARTS or bool(_MEDIA.search(kind))
        names = {_compact_name(key) for key in present}
        return bool(names & _PARTS.keys()) and all(map(_is_part_field, present))

    return isinstance(result, dict) or (isinstance(result, (list, tuple)) and not all(map(is_part, result)))


def _classify_part(part: Any, where: str) -> tuple[str, Any]:
    """Return a part's kind ("text", "reasoning", "call" or "result") and its content."""
    if not isinstance(part, dict):
        return "text", part
    present = {str(key): value for key, value in part.items() if not is_missing(value)}
    known = [key for key in present if _compact_name(key) in _PARTS]
    if present.get("type"):
        name = str(present["type"])
    elif known:
        name = known[0]
    elif present.keys() & {"value", "content"}:
        name = "text"
    else:
        name = next(iter(present), "text")
    kind = _PARTS.get(_compact_name(name))
    if kind is None:
        raise BadRow(f"{where} has a part of type {name!r:.40}, and only text can be read")
    if kind in ("call", "result"):
        return kind, first_present(present, name, "value") or present
    if present.get("thought") is True:  # Gemini's mark for reasoning
        kind = "reasoning"
    return kind, first_present(present, "text", name, "value", "content")


def _read_text(value: Any, where: str) -> str:
    """Return the text of a string, or of a list of text parts."""
    if not isinstance(value, (list, tuple, dict)):
        return cell_text(value, where)
    parts = [_classify_part(part, where) for part in ([value] if isinstance(value, dict) else value)]
    return "".join(cell_text(body, f"a part of {where}") for _, body in parts)


def _read_tool_result(body: Any, where: str) -> Message:
    if not isinstance(body, dict):
        return {"role": "tool", "content": as_json(body) if _is_json_result(body) else _read_text(body, where)}
    if (response := body.get("response")) is not None:
        content = response if isinstance(response, str) else as_json(response)
    else:
        output = first_present(body, "content", "output", "text") or ""
        content = (
            as_json(output)
            if _is_json_result([output] if isinstance(output, dict) else output)
            else _read_text(output, where)
        )
    identifiers = {
        "name": body.get("name"),
        "tool_call_id": first_present(body, "tool_call_id", "tool_use_id", "toolUseId", "id"),
    }
    return {"role": "tool", "content": content} | {key: value for key, value in identifiers.items() if value}


def _training_flag(item: dict[str, Any], where: str) -> bool | None:
    """Return whether the flags on a message or part say to train on it, or None if it has no flag."""
    answers = []
    for key in item:
        if key in _TRAINING_FLAGS and not is_missing(item[key]):
            if (value := as_boolean(item[key])) is None:
                raise BadRow(f"{where} has the {key} {item[key]!r:.20}, but a turn cannot be weighted. Use 0 or 1")
            answers.append(value == _TRAINING_FLAGS[key])
    return all(answers) if answers else None


def _read_flags(message: Message, where: str) -> None:
    """Convert any trainer's flag to `weight`, and axolotl's character offsets to masked spans."""
    trained = _training_flag(message, where)
    if details := parse_structured(first_present(message, *_DETAILS), where):
        spans = _trained_spans(details, where)
        ends = [0, *(end for _, end in spans)]
        starts = [*(start for start, _ in spans), len(message["content"])]
        message[MASKED] = [(end, start) for end, start in zip(ends, starts, strict=True) if end < start]
        trained = bool(spans) and trained is not False
    if trained is False or (trained and ("weight" in message or message["role"] != "assistant")):
        message["weight"] = int(trained)


def _trained_spans(details: Any, where: str) -> list[Span]:
    """Return axolotl's trained spans, sorted and merged. Its `end_offset` is inclusive."""
    spans = []
    if not isinstance(details, (list, tuple)):
        raise BadRow(f"the train_detail of {where} must be a list")
    for item in details:
        detail = item if isinstance(item, dict) else {}
        start, last = detail.get("begin_offset"), detail.get("end_offset")
        if type(start) is not int or type(last) is not int or not 0 <= start <= last:
            raise BadRow(f"the train_detail of {where} must be a list of begin_offset, end_offset and train")
        if _training_flag(detail, where):
            spans.append((start, last + 1))
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, earlier_end = merged.pop()
            end = max(end, earlier_end)
        merged.append((start, end))
    return merged
