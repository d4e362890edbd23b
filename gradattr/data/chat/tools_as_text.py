"""Writes tool schemas, calls and results into ordinary turns, for chat formats that do not support tools."""

from dataclasses import replace

from gradattr.data.shapes.cells import as_json
from gradattr.data.shapes.content import Conversation
from gradattr.data.shapes.messages import Message, extra_fields
from gradattr.data.shapes.tools import read_calls
from gradattr.data.validation import BadRow, count_note

_AS_TEXT = "with tools that the chat format has no place for, which are written into the turns as {names} text"


def uses_tools(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any(
        message["role"] == "tool" or "tool_calls" in message or message.get("function_calls")
        for message in conversation.messages
    )


def with_standard_tool_calls(conversation: Conversation) -> Conversation:
    """Convert `function_calls` to `tool_calls`, or to text if they use a model-specific syntax."""
    messages = [dict(message) for message in conversation.messages]
    for message in messages:
        if calls := message.pop("function_calls", None):
            try:
                if tool_calls := message.get("tool_calls") or read_calls(calls, "function_calls"):
                    message["tool_calls"] = tool_calls
            except BadRow:
                _append_text(message, [_wrap_in_tag("tool_call", calls if isinstance(calls, str) else as_json(calls))])
    return replace(conversation, messages=messages)


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """Rewrite schemas, calls and results as <tools>, <tool_call> and <tool_response> text."""
    count_note(_AS_TEXT, "<tool_call> and <tool_response>")
    messages = []
    for message in with_standard_tool_calls(conversation).messages:
        _append_text(
            message, [_wrap_in_tag("tool_call", as_json(call["function"])) for call in message.pop("tool_calls", ())]
        )
        if message["role"] == "tool":
            others = {field: message[field] for field in extra_fields(message)}
            message = {"role": "user", "content": _wrap_in_tag("tool_response", message["content"])} | others
        messages.append(message)
    return with_tool_list_as_text(replace(conversation, messages=messages))


def with_tool_list_as_text(conversation: Conversation) -> Conversation:
    """Move only the tool schemas into the first turn, as <tools> text."""
    if not conversation.tools:
        return conversation
    count_note(_AS_TEXT, "<tools>")
    listing = _wrap_in_tag("tools", "\n".join(map(as_json, conversation.tools)))
    first, *others = conversation.messages
    if first["role"] == "assistant":
        messages = [{"role": "system", "content": listing}, first, *others]
        return replace(conversation, messages=messages, tools=None, prompt_turns=conversation.prompt_turns + 1)
    return replace(
        conversation, messages=[first | {"content": f"{first['content']}\n\n{listing}"}, *others], tools=None
    )


def _append_text(message: Message, texts: list[str]) -> None:
    message["content"] = "\n".join(filter(None, [message["content"], *texts]))


def _wrap_in_tag(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
