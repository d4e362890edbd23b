"""The built-in chat formats, for models that were trained without their tokenizer's template."""

from dataclasses import dataclass

from gradattr.data.content import Conversation
from gradattr.data.messages import Message, with_tools_as_text
from gradattr.data.records import BadRow

Span = tuple[int, int]

_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ALPACA_INPUT = ", paired with an input that provides further context"
_LLAMA2_FOLLOWS: dict[str, list[str | None]] = {
    "system": [None],
    "user": [None, "system", "assistant"],
    "assistant": ["user"],
}


@dataclass(frozen=True)
class Rendered:
    text: str
    replies: dict[int, Span]  # message number -> its characters, end-of-turn token included


def render_format(name: str, conversation: Conversation, bos: str, eos: str) -> Rendered:
    """The text starts without BOS, which is the tokenizer's to add."""
    messages = with_tools_as_text(conversation.messages, conversation.tools)
    added = len(messages) - len(conversation.messages)
    text, replies = "", {}
    for index, message in enumerate(messages):
        before, body, after = _turn(name, conversation, messages, index, bos)
        text += before
        if message["role"] == "assistant":
            body += "" if body.endswith(eos) else eos
            replies[index - added] = (len(text), len(text) + len(body))
        text += body + (after if index + 1 < len(messages) else "")
    return Rendered(text, replies)


def _turn(name: str, conversation: Conversation, messages: list[Message], index: int, bos: str) -> tuple[str, str, str]:
    """What goes before a message, the message, and what goes between it and the next."""
    role, content = _role(messages[index]), messages[index]["content"]
    if name == "raw":
        return "", content, ""
    if name == "plain":
        return f"{role.capitalize()}: ", content, "\n\n"
    if name == "tulu":
        return f"<|{role}|>\n", content.strip(), "\n"
    if name == "alpaca":
        apart = conversation.instruction_and_input
        preamble = _ALPACA.format(_ALPACA_INPUT if apart else "") + "\n\n" if index == 0 and role != "system" else ""
        if apart and content == "\n\n".join(apart):
            content = "\n\n### Input:\n".join(apart)
        return (
            preamble + {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}[role],
            content,
            "\n\n",
        )
    previous = _role(messages[index - 1]) if index else None
    if previous not in _LLAMA2_FOLLOWS[role]:
        raise BadRow("the llama2 format needs user and assistant turns that alternate, after at most one system turn")
    if role == "system":
        return "[INST] <<SYS>>\n", content, "\n<</SYS>>\n\n"
    if role == "user":
        return {None: "[INST] ", "system": "", "assistant": bos + "[INST] "}[previous], content.strip(), " [/INST]"
    return " ", content.strip() + " ", ""


def _role(message: Message) -> str:
    return "system" if message["role"] == "developer" else message["role"]
