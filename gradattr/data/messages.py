"""Messages and tools in the spellings of many trainers and APIs, brought to the one that chat templates expect."""

import json
import re
from typing import Any

from gradattr.data.cells import parse_cell
from gradattr.data.schema import cell_text, is_missing, meaning, normalize_name
from gradattr.data.validation import MAX_MESSAGES, BadRow, remark

Message = dict[str, Any]
Span = tuple[int, int]

REASONING = ("reasoning_content", "reasoning", "thinking")
MASKED = "masked_characters"  # the key for the spans of a message's content that carry no loss
UNFINISHED = "unfinished"  # marks a reply that was cut off, and so did not choose to end there

# Each trainer's flag on a turn or a part, with the value that says to train on it.
_FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True)
_FLAGS |= dict.fromkeys(("train", "training", "trainable", "compute_loss"), True) | {"masked": False}
_DETAILS = ("train_detail", "training_detail")
# What is read here, or only ties a result to its call.
_ACCOUNTED_FOR = {"role", "content", "tool_calls", "id", "tool_call_id", MASKED, UNFINISHED, *_FLAGS, *_DETAILS}
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"human": "user"}
_ROLES["prompter"] = "user"
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "chatbot", "model", "bot", "function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "ipython", "environment", "tool_response"), "tool")
_KEYS = {"from": "role", "value": "content"}
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value|parts)["']""")
# The first key may also be any other, if a role is one of a chat's.
_OBJECT_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")
_CHAT_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|model)["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_SPEECH = re.compile(r"""["'](content|value|parts|tool_calls|function_calls?)["']\s*:""")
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
# What a part of text may have besides, to no loss.
_PART_FIELDS = {"type", "value", "content", "id", "thought", "thoughtsignature", "signature", "cachecontrol"}
_PART_FIELDS |= {"annotations", "citations", "logprobs"}
_MEDIA = re.compile("image|audio|video|file|document|inlinedata", re.IGNORECASE)

_NULLS = (
    "with null in a tool's {names}, which is learnt as it stands. Parquet and Datasets add one for each key of another "
    "row, unless the cell is JSON text"
)
_UNREAD_FLAG = "with a weight or flag inside a message that has no effect ({names}): a text has a loss in full, or none"


def structured(value: Any, column: str) -> Any:
    """Tables hold lists and objects as JSON, or as Python prints them."""
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value) if value.strip() else None
    except BadRow as fault:
        raise BadRow(f"{column} holds text where a list is expected, and it is {fault}") from None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_boolean(value: Any) -> bool | None:
    """None for anything but true, false, 1 and 0, which a table holds as text."""
    return None if isinstance(value, (list, tuple, dict)) else _BOOLEANS.get(normalize_name(str(value)[:20]))


def is_blank(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, (str, list, tuple, dict)) and not value)


def holds_messages(value: Any) -> bool:
    """Other JSON in a text cell, such as the reply [{"from": "Paris", "to": "Rome"}], is text."""
    if isinstance(value, str):
        starts = _MESSAGE_LIST.match(value) or _PRINTED_MESSAGE.match(value)
        starts = starts or (_OBJECT_LIST.match(value) and _CHAT_ROLE.search(value))
        return bool(starts and _SPEAKER.search(value) and _SPEECH.search(value))
    return isinstance(value, (list, tuple, dict))


def other_fields(message: Message) -> list[str]:
    """Those that reach the model only if the chat template shows them."""
    fields = [key for key in message if key not in _ACCOUNTED_FOR and not is_blank(message[key])]
    return [key for key in fields if key != "name"] if message["role"] == "tool" else fields


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or any(map(message.get, ("tool_calls", "function_calls", *REASONING))))


def read_messages(value: Any, column: str) -> list[Message]:
    value = structured(value, column)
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
    """Text, parts, or a message that holds either."""
    if isinstance(value, str) and (_SYSTEM_OBJECT.match(value) or _TEXT_PARTS.match(value)):
        value = structured(value, "system")
    if isinstance(value, dict) and "role" in value:
        value = value.get("parts") or value.get("content") or ""
    elif isinstance(value, dict):
        value = value.get("parts") or value
    return _text(value, "system")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Each schema as transformers and OpenAI wrap it."""
    tools = structured(value, "tools")
    if not tools:
        return None
    tools = [structured(tool, "tools") for tool in tools] if isinstance(tools, (list, tuple)) else [tools]
    tools = [schema for tool in tools for schema in _declared(tool)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"tools must be a list of objects, not {tools!r:.60}")
    tools = [_wrapped(tool) for tool in tools]
    if not isinstance(value, str) and any(map(_has_null_property, tools)):
        remark(_NULLS, "schema")
    return tools


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    calls = structured(value, what) or []
    return [_tool_call(call, what) for call in (calls if isinstance(calls, (list, tuple)) else [calls])]


def _has_null_property(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    if isinstance(properties := schema.get("properties"), dict) and None in properties.values():
        return True
    return any(map(_has_null_property, schema.values()))


def _as_object(value: Any) -> Any:
    """pyarrow gives a map as a list of tuples."""
    is_map = isinstance(value, list) and value and all(isinstance(item, tuple) and len(item) == 2 for item in value)
    return dict(value) if is_map else value


def _declared(tool: Any) -> list[Any]:
    """Gemini lists several schemas under one tool."""
    schemas = _first(tool, "functionDeclarations", "function_declarations") if isinstance(tool, dict) else None
    return schemas if isinstance(schemas, list) else [tool]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("function") or not tool.get("name") or tool.get("type") not in (None, "function"):
        return tool
    schema = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": schema}


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has a tool call without a function name")
    # OpenAI's files hold the arguments as JSON text, and chat templates expect an object.
    given = _first(function, "arguments", "args", "input", "parameters")
    arguments = _as_object(structured(given, f"the tool call in {what}")) or {}
    if isinstance(given, dict) and any(value is None for value in given.values()):
        remark(_NULLS, "arguments")
    identity = {"id": found} if (found := call.get("id") or call.get("toolUseId")) else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _first(item: dict[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if not is_missing(item.get(key))), None)


def _read_message(item: Any, what: str) -> tuple[str, list[Message]]:
    """Its role as written, and its turns: each result of a tool among its parts is one."""
    if not isinstance(item := _as_object(item), dict):
        raise BadRow(f"{what} must be an object with role and content, not {item!r:.60}")
    message = {}
    for key, value in item.items():
        if not is_missing(value):
            name = normalize_name(str(key))
            message[_KEYS.get(name, name)] = value
    role = normalize_name(str(message.get("role", "user" if "parts" in message else None)))  # Gemini's default
    if role not in _ROLES:
        raise BadRow(f"{what} has the role {message.get('role')!r:.40}. Use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    for key in ("parts", "text", "refusal"):
        if key in message and "content" not in message:
            message["content"] = message.pop(key)
    calls = message.pop("content", None) if role in ("function_call", "tool_call") else None
    if calls := read_calls(calls or message.pop("tool_calls", None) or message.pop("function_call", None), what):
        message["tool_calls"] = calls
    elif "content" not in message and not any(map(message.get, ("function_calls", "functions", "tools", *REASONING))):
        raise BadRow(f"{what} has no content")
    content, results = message.get("content", ""), []
    if message["role"] == "tool" and _is_data(content):
        message["content"] = as_json(content)
    elif isinstance(content, (list, tuple, dict)):
        results = _read_parts(message, [content] if isinstance(content, dict) else content, what)
    else:
        message["content"] = cell_text(content, f"the content of {what}")
    if len(message) > 2:
        _read_flags(message, what)
    return role, results if results and is_empty(message) else [*results, message]


def _read_parts(message: Message, parts: Any, what: str) -> list[Message]:
    """Gives the message its text, reasoning and calls, and returns the results of tools."""
    texts, thoughts, results, masked, flags, length = [], [], [], [], [], 0
    for part in parts:
        kind, body = _part(part, what)
        flag = _trained(part, what) if isinstance(part, dict) else None
        flags.append((kind, flag))
        if kind == "text":
            texts.append(cell_text(body, f"a part of {what}"))
            if flag is False:
                masked.append((length, length + len(texts[-1])))
            length += len(texts[-1])
        elif kind == "reasoning":
            thoughts.append(_text(body, what))
        elif kind == "call":
            message.setdefault("tool_calls", []).extend(read_calls(body, what))
        else:
            results.append(_result(body, what))
        for key in part if isinstance(part, dict) else ():
            if key in _FLAGS or is_blank(part[key]):
                continue
            if meaning(str(key)) in ("weight", "mask"):
                remark(_UNREAD_FLAG, key)
            elif kind == "text" and not _is_part_field(key):
                remark("with a field in a part of a message that is not read ({names})", key)
    message["content"] = "".join(texts)
    if thoughts:
        message["reasoning_content"] = message["thinking"] = "".join(thoughts)
    if flags and all(flag is False for _, flag in flags):
        message["weight"] = 0
    elif message["role"] != "assistant":
        if any(flag for _, flag in flags):
            message.setdefault("weight", 1)
    elif any(flag is False and kind != "text" for kind, flag in flags):
        remark(_UNREAD_FLAG, "on reasoning or a tool call")
    if masked:
        message[MASKED] = masked
    return results


def _is_part_field(key: Any) -> bool:
    name = normalize_name(str(key)).replace("_", "")
    return name in _PARTS or name in _PART_FIELDS or key in _FLAGS


def _is_data(result: Any) -> bool:
    """Whether a tool's result is JSON of its own, and not text or a list of parts."""

    def is_part(item: Any) -> bool:
        filled = {key: value for key, value in item.items() if not is_missing(value)} if isinstance(item, dict) else {}
        if kind := normalize_name(str(filled.get("type", ""))).replace("_", ""):
            return kind in _PARTS or bool(_MEDIA.search(kind))
        names = {normalize_name(str(key)).replace("_", "") for key in filled}
        return bool(names & _PARTS.keys()) and all(map(_is_part_field, filled))

    return isinstance(result, dict) or (isinstance(result, (list, tuple)) and not all(map(is_part, result)))


def _part(part: Any, what: str) -> tuple[str, Any]:
    """Its kind, and what it holds."""
    if not isinstance(part, dict):
        return "text", part
    filled = {str(key): value for key, value in part.items() if not is_missing(value)}
    known = [key for key in filled if normalize_name(key).replace("_", "") in _PARTS]
    if "type" in filled and filled["type"]:
        name = str(filled["type"])
    else:
        name = known[0] if known else "text" if filled.keys() & {"value", "content"} else next(iter(filled), "text")
    kind = _PARTS.get(normalize_name(name).replace("_", ""))
    if kind is None:
        raise BadRow(f"{what} has a part of type {name!r:.40}, and only text can be read")
    if kind in ("call", "result"):
        return kind, _first(filled, name, "value") or filled
    return "reasoning" if filled.get("thought") is True else kind, _first(filled, "text", name, "value", "content")


def _text(value: Any, what: str) -> str:
    """Of text, or of parts that hold nothing else."""
    if not isinstance(value, (list, tuple, dict)):
        return cell_text(value, what)
    parts = [_part(part, what) for part in ([value] if isinstance(value, dict) else value)]
    return "".join(cell_text(body, f"a part of {what}") for _, body in parts)


def _result(body: Any, what: str) -> Message:
    if not isinstance(body, dict):
        return {"role": "tool", "content": as_json(body) if _is_data(body) else _text(body, what)}
    if (response := body.get("response")) is not None:
        content = response if isinstance(response, str) else as_json(response)
    else:
        given = _first(body, "content", "output", "text") or ""
        content = as_json(given) if _is_data([given] if isinstance(given, dict) else given) else _text(given, what)
    ties = {"name": body.get("name"), "tool_call_id": _first(body, "tool_call_id", "tool_use_id", "toolUseId", "id")}
    return {"role": "tool", "content": content} | {key: value for key, value in ties.items() if value}


def _trained(item: dict[str, Any], what: str) -> bool | None:
    """None if no flag says."""
    answers = []
    for key in item:
        if key in _FLAGS and not is_missing(item[key]):
            if (value := as_boolean(item[key])) is None:
                raise BadRow(f"{what} has the {key} {item[key]!r:.20}, but a turn cannot be weighted. Use 0 or 1")
            answers.append(value == _FLAGS[key])
    return all(answers) if answers else None


def _read_flags(message: Message, what: str) -> None:
    """All of them become `weight`, and axolotl's offsets become masked spans."""
    trained = _trained(message, what)
    if details := structured(_first(message, *_DETAILS), what):
        spans = _trained_spans(details, what)
        ends = [0, *(end for _, end in spans)]
        starts = [*(start for start, _ in spans), len(message["content"])]
        message[MASKED] = [(end, start) for end, start in zip(ends, starts, strict=True) if end < start]
        trained = bool(spans) and trained is not False
    if trained is False or (trained and ("weight" in message or message["role"] != "assistant")):
        message["weight"] = int(trained)


def _trained_spans(details: Any, what: str) -> list[Span]:
    """In order, and with no overlap. `end_offset` is the last character that counts."""
    spans = []
    for item in details if isinstance(details, (list, tuple)) else [None]:
        detail = item if isinstance(item, dict) else {}
        start, last = detail.get("begin_offset"), detail.get("end_offset")
        if type(start) is not int or type(last) is not int or not 0 <= start <= last:
            raise BadRow(f"the train_detail of {what} must be a list of begin_offset, end_offset and train")
        if _trained(detail, what):
            spans.append((start, last + 1))
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, earlier_end = merged.pop()
            end = max(end, earlier_end)
        merged.append((start, end))
    return merged
