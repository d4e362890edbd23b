"""The built-in chat formats, for models that were trained without a chat template.

To add a format, write a function that formats one turn, add it to _FORMATS, and add its name to CHAT_FORMATS in
config/data.py.
"""

from dataclasses import dataclass

from gradattr.data.shapes.content import Conversation
from gradattr.data.shapes.messages import Message, Span
from gradattr.data.validation import BadRow

_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ALPACA_INPUT = ", paired with an input that provides further context"
# The roles that each role may follow, where None is the start of the conversation.
_LLAMA2_FOLLOWS: dict[str, list[str | None]] = {
    "system": [None],
    "user": [None, "system", "assistant"],
    "assistant": ["user"],
}


Turn = tuple[str, str, str]  # the text before a message, the message, and the text between it and the next


@dataclass(frozen=True)
class RenderedChat:
    text: str
    replies: dict[int, Span]  # message number -> its characters, end-of-turn token included


def render_format(name: str, conversation: Conversation, bos: str, eos: str) -> RenderedChat:
    """Render a conversation in a built-in format. Tools must already be text, and the tokenizer adds the first BOS."""
    messages = conversation.messages
    text, replies = "", {}
    for index, message in enumerate(messages):
        before, body, after = _FORMATS[name](conversation, index, bos)
        text += before
        if message["role"] == "assistant":
            if not body.endswith(eos):
                body += eos
            replies[index] = (len(text), len(text) + len(body))
        text += body + (after if index + 1 < len(messages) else "")
    return RenderedChat(text, replies)


def _raw_turn(conversation: Conversation, index: int, bos: str) -> Turn:
    return "", conversation.messages[index]["content"], ""


def _plain_turn(conversation: Conversation, index: int, bos: str) -> Turn:
    message = conversation.messages[index]
    return f"{_role(message).capitalize()}: ", message["content"], "\n\n"


def _tulu_turn(conversation: Conversation, index: int, bos: str) -> Turn:
    message = conversation.messages[index]
    return f"<|{_role(message)}|>\n", message["content"].strip(), "\n"


def _alpaca_turn(conversation: Conversation, index: int, bos: str) -> Turn:
    message, instruction_and_input = conversation.messages[index], conversation.instruction_and_input
    role, content = _role(message), message["content"]
    header = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}[role]
    if index == 0 and role != "system":
        header = _ALPACA.format(_ALPACA_INPUT if instruction_and_input else "") + "\n\n" + header
    if instruction_and_input and content == "\n\n".join(instruction_and_input):
        content = "\n\n### Input:\n".join(instruction_and_input)
    return header, content, "\n\n"


def _llama2_turn(conversation: Conversation, index: int, bos: str) -> Turn:
    messages = conversation.messages
    role, content = _role(messages[index]), messages[index]["content"]
    previous = _role(messages[index - 1]) if index else None
    if previous not in _LLAMA2_FOLLOWS[role]:
        raise BadRow("the llama2 format needs user and assistant turns that alternate, after at most one system turn")
    if role == "system":
        return "[INST] <<SYS>>\n", content, "\n<</SYS>>\n\n"
    if role == "user":
        return {None: "[INST] ", "system": "", "assistant": bos + "[INST] "}[previous], content.strip(), " [/INST]"
    return " ", content.strip() + " ", ""


_FORMATS = {"raw": _raw_turn, "plain": _plain_turn, "tulu": _tulu_turn, "alpaca": _alpaca_turn, "llama2": _llama2_turn}


def _role(message: Message) -> str:
    return "system" if message["role"] == "developer" else message["role"]
