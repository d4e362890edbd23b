"""Conversations in their many spellings, brought to the one that chat templates expect."""

import json
import re
from typing import Any

from gradattr.data.columns import cell_text, folded, is_gap
from gradattr.data.json_files import parse_json
from gradattr.data.records import MAX_MESSAGES, BadRow

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool", "ipython": "tool"}
_KEYS = {"from": "role", "value": "content"}
_SERIALISED = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_SPEECH = re.compile(r"""["'](content|value|tool_calls|function_call)["']\s*:""")


def structured(value: Any, column: str) -> Any:
    """Tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRow as fault:
        raise BadRow(f"{column} holds text where a list is expected, and it is {fault}") from None


def holds_messages(value: Any) -> bool:
    """Other JSON in a text cell, such as the reply [{"from": "Paris", "to": "Rome"}], is text."""
    if isinstance(value, str):
        return bool(_SERIALISED.match(value) and _SPEAKER.search(value) and _SPEECH.search(value))
    return isinstance(value, (list, tuple, dict))


def read_turns(value: Any, role: str, column: str) -> list[Message]:
    """A cell that is either some messages or the text of one."""
    if holds_messages(value):
        return read_messages([value] if isinstance(value, dict) else value, column)
    return [{"role": role, "content": cell_text(value, column)}]


def read_messages(value: Any, column: str) -> list[Message]:
    value = structured(value, column)
    if not isinstance(value, (list, tuple)) or not value:
        raise BadRow(f"{column} must be a list of one message or more, not {value!r:.60}")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"a conversation may have at most {MAX_MESSAGES:,} messages, and this has {len(value):,}")
    return [_message(item, f"message {number} of {column}") for number, item in enumerate(value, 1)]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = structured(value, "tools")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow(f"tools must be a list of objects, not {tools!r:.60}")
    return tools or None


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"{what} must be an object with role and content, not {item!r:.60}")
    message = {_KEYS.get(name := folded(str(key)), name): value for key, value in item.items() if not is_gap(value)}
    role = folded(str(message.get("role")))
    if role not in _ROLES:
        raise BadRow(f"{what} has the role {message.get('role')!r:.40}. Use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    calls = structured(message.pop("content", None) if role == "function_call" else None, what)
    calls = calls or structured(message.pop("tool_calls", None) or message.pop("function_call", None), what)
    if calls:
        message["tool_calls"] = [_tool_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise BadRow(f"{what} has no content")
    message["content"] = _content(message.get("content", ""), what)
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"{what} has the weight {message['weight']!r:.20}. Use 1, or 0 for a turn without loss")
    return message


def _content(value: Any, what: str) -> str:
    if not isinstance(value, list):
        return cell_text(value, f"the content of {what}")
    texts = []
    for part in value:
        kind = part.get("type") or "text" if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise BadRow(f"{what} has a part of type {kind!r:.40}, and only text can be read")
        texts.append(cell_text(part.get("text") if isinstance(part, dict) else part, f"a part of {what}"))
    return "".join(texts)


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has a tool call without a function name")
    # OpenAI's files hold the arguments as JSON text, and chat templates expect an object.
    arguments = structured(function.get("arguments"), f"the tool call in {what}") or {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For formats with no place for tools: their list, calls and results become the text of ordinary turns."""
    written = []
    for message in messages:
        message = dict(message)
        calls = [_tagged("tool_call", _json(call["function"])) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            message = {"role": "user", "content": _tagged("tool_response", message["content"])}
        written.append(message)
    if tools:
        listing = _tagged("tools", "\n".join(map(_json, tools)))
        if written[0]["role"] == "assistant":
            written.insert(0, {"role": "system", "content": listing})
        else:
            written[0]["content"] += "\n\n" + listing
    return written


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
