"""A conversation as text, and the characters of its replies, by a Jinja chat template.

Few templates mark the assistant's turns, and many rewrite earlier turns as a conversation grows, so prefixes of the
conversation do not give them. Instead the whole conversation is rendered again with one turn swapped for a marker:
the text that differs is that turn.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.config.data import CHAT_FORMATS, is_jinja
from gradattr.data.chat_formats import uses_tools, with_tool_list_as_text, with_tools_as_text, with_usual_calls
from gradattr.data.content import Conversation
from gradattr.data.messages import Message, Span, as_json
from gradattr.data.omissions import mark, marks_in, remark_on_fields, remark_on_texts
from gradattr.data.validation import BadRow, remark
from gradattr.errors import GradattrError

_MARK = "\ue000gradattr\ue001"
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Wider than any template's own opening of a turn, such as an empty reasoning block.
_OPENING_CHARACTERS = 64
# A template that prints today's date would give other tokens tomorrow, and no run could be resumed.
_DATE = datetime(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_DATE.strftime('%' + code[-1])}')" for code in [*"aAbBdHmMSyY", "-d"])
    + " }}{% endmacro %}{{ '' }}"
)


def resolve_chat_format(chat_format: str) -> str:
    """A .jinja file's name gives way to its text, so that a record outlives the file."""
    if chat_format in CHAT_FORMATS or is_jinja(chat_format):
        return chat_format
    try:
        text = Path(chat_format).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise GradattrError(f"The chat template {chat_format} cannot be read: {error}.") from None
    if not is_jinja(text):
        raise GradattrError(f"{chat_format} is not a Jinja chat template.")
    return text


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str | None, note: Callable[[str], None]) -> None:
        self._tokenizer, self._template, self._note = tokenizer, template, note
        self._special = dict(tokenizer.special_tokens_map)
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added_token = re.compile(r"\s*(?:" + ("|".join(map(re.escape, added)) or "(?!)") + ")")
        question = Conversation([{"role": "user", "content": "?"}], 1)
        asked = self._try(question, question.messages, add_generation_prompt=True) or ""
        self._header = asked[shared_start(asked, self._try(question, question.messages) or asked) :]
        answered = self._try(question, [*question.messages, {"role": "assistant", "content": _MARK}]) or ""
        self._ending = answered.partition(_MARK)[2].rstrip()
        self._closing = self._closing_tokens(question)

    @property
    def has_generation_tags(self) -> bool:
        return bool(_GENERATION_TAG.search(self._tokenizer.get_chat_template(self._template)))

    def prepare(self, conversation: Conversation) -> tuple[Conversation, str]:
        """The conversation in a form that this template can show, and its text."""
        if uses_tools(conversation):
            conversation = self._with_tools_shown(conversation)
        text = self._render(conversation, conversation.messages)[0]
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            self._refuse_control_tokens(conversation)
        render = partial(self._try, conversation)
        remark_on_texts(conversation.messages, text, render)
        source = self._tokenizer.get_chat_template(self._template, conversation.tools)
        remark_on_fields(conversation.messages, text, render, source)
        for setting in conversation.used_settings:
            if setting not in source:
                remark(
                    "with settings that this chat template does not have, so no trainer applies them ({names})", setting
                )
        return conversation, text

    def locate(self, conversation: Conversation, text: str, turns: list[int], until: int) -> dict[int, Span]:
        """The characters of these replies, as far as the first that starts after `until`."""
        replies = {}
        for index in turns:
            replies[index] = self._span(conversation, text, index)
            if replies[index][0] > until:
                break
        return replies

    def generation_spans(self, conversation: Conversation) -> list[Span]:
        return self._render(conversation, conversation.messages, return_assistant_tokens_mask=True)[1]

    def prompt(self, conversation: Conversation, turns: int) -> str:
        return self._render(conversation, conversation.messages[:turns], add_generation_prompt=True)[0]

    def _closing_tokens(self, question: Conversation) -> str:
        """What follows a reply whether or not the conversation goes on, through its last added token.

        That leaves out the opening of the next turn, and an EOS that only ends the conversation.
        """
        answered = [*question.messages, {"role": "assistant", "content": _MARK}]
        before, _, last = (self._try(question, answered) or "").partition(_MARK)
        asked = self._try(question, question.messages) or ""
        final = [[token.strip() for token in self._added_token.findall(text)[-1:]] for text in (asked, last)]
        if asked.strip() == before.strip() and final[0] == final[1]:  # it always ends by opening another reply
            return ""
        followed = (self._try(question, answered + question.messages) or "").partition(_MARK)[2]
        shared = last[: shared_start(last, followed)]
        return shared[: max((token.end() for token in self._added_token.finditer(shared)), default=0)]

    def _with_tools_shown(self, conversation: Conversation) -> Conversation:
        """In the template's own layout, as far as it has one."""
        for index, message in enumerate(conversation.messages):
            if message.get("function_calls"):
                without = {key: value for key, value in message.items() if key != "function_calls"}
                if self._try(conversation, conversation.messages) in (
                    None,
                    self._with_turn(conversation, index, without),
                ):
                    self._note("The chat template has no place for function_calls, so they are read as tool calls.")
                    conversation = with_usual_calls(conversation)
                break
        # Some templates join the arguments to other text, and so fail on an object.
        for form in (conversation, _with_arguments_as_text(conversation)):
            if (text := self._try(form, form.messages)) is not None:
                break
        if text is None or not self._shows_tool_use(form):
            self._note(
                "The chat template has no place for tools, their calls or their results, so they are written "
                "into the turns as <tools>, <tool_call> and <tool_response> text."
            )
            return with_tools_as_text(conversation)
        if form.tools and text == self._try(replace(form, tools=None), form.messages):
            self._note(
                "The chat template has no place for tools' schemas, so they go in the first turn as <tools> text."
            )
            return with_tool_list_as_text(form)
        return form

    def _refuse_control_tokens(self, conversation: Conversation) -> None:
        """Such a tokenizer spells out control tokens found in messages, and the rendered text cannot show which."""
        for token in self._tokenizer.all_special_tokens:
            if any(token in message["content"] for message in conversation.messages):
                raise BadRow(f"a message holds {token}, which this tokenizer would escape. Give the row as input_ids")

    def _render(self, conversation: Conversation, messages: list[Message], **switches: bool) -> tuple[str, list[Span]]:
        # apply_chat_template is this call too, but it gives the generation tags only as a token mask.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            source = self._tokenizer.get_chat_template(self._template, conversation.tools)
            if "strftime_now" in source:
                self._note(f"The chat template asks for today's date, and gets {_DATE:%d %B %Y} so that runs agree.")
                source = _FIXED_CLOCK + source
            texts, spans = render_jinja_template(
                conversations=[messages],
                tools=conversation.tools,
                chat_template=source,
                **switches,
                **self._special | conversation.template_settings,
            )
        # A template is a program: it may raise anything.
        except Exception as error:
            raise BadRow(f"the chat template refuses this conversation ({str(error)[:200]})") from None
        return texts[0], spans[0] if spans else []

    def _try(self, conversation: Conversation, messages: list[Message], **switches: bool) -> str | None:
        try:
            return self._render(conversation, messages, **switches)[0] if messages else None
        except BadRow:
            return None

    def _with_turn(self, conversation: Conversation, index: int, message: Message) -> str:
        messages = conversation.messages
        return self._try(conversation, [*messages[:index], message, *messages[index + 1 :]]) or ""

    def _shows_tool_use(self, conversation: Conversation) -> bool:
        """Whether every call and every result is in the text."""
        marked, count = [], 0
        for message in conversation.messages:
            if message["role"] == "tool":
                message = message | {"content": mark(count)}
                count += 1
            if calls := message.get("tool_calls"):
                renamed = [c | {"function": c["function"] | {"name": mark(n)}} for n, c in enumerate(calls, count)]
                message = message | {"tool_calls": renamed}
                count += len(calls)
            marked.append(message)
        return not count or set(range(count)) <= marks_in(self._try(conversation, marked))

    def _span(self, conversation: Conversation, text: str, index: int) -> Span:
        marked = self._with_turn(conversation, index, {"role": "assistant", "content": _MARK})
        before, found, after = marked.partition(_MARK)
        if marked and not found and conversation.messages[index]["content"].strip() not in text:
            raise BadRow(f"the chat template leaves out the text of message {index + 1}. Choose another chat format")
        start = self._start(conversation, text, index, before if found else None)
        end = self._end(conversation, text, index, after if found else None)
        if start is None or end is None or end < start:
            raise BadRow(
                f"message {index + 1} cannot be found in what the chat template makes of this conversation. "
                "Use a template with generation tags, or put the loss on all tokens"
            )
        return start, end

    def _start(self, conversation: Conversation, text: str, index: int, before: str | None) -> int | None:
        """Where the model would begin to write: after the generation prompt, or else at the turn's own text."""
        same = len(text) if before is None else shared_start(before, text)
        if before is not None and same == len(before) and before.endswith(self._header):
            return same
        prompt = self._try(conversation, conversation.messages[:index], add_generation_prompt=True)
        if prompt is not None and (self._header or before is None) and text.startswith(prompt) and len(prompt) <= same:
            return len(prompt)
        return same if before is not None and len(before) - same <= _OPENING_CHARACTERS else None

    def _end(self, conversation: Conversation, text: str, index: int, after: str | None) -> int | None:
        """Just past the tokens that end the turn, and short of any white space that follows them."""
        messages, latest = conversation.messages, len(text)
        if index + 1 < len(messages) and messages[index + 1]["role"] == "tool":
            # Some templates write a tool's result inside the turn that called it.
            latest = shared_start(
                text, self._with_turn(conversation, index + 1, messages[index + 1] | {"content": _MARK})
            )
        if after is not None:
            ending = 0
            if self._ending and (token := self._added_token.match(after)):
                ending = token.end()
            elif after.startswith(self._ending):
                ending = len(self._ending)
            if after.startswith(self._closing):
                ending = max(ending, len(self._closing))
            end = len(text) - len(after) + ending
            if text.endswith(after[ending:]) and end <= latest:
                return end
        # Later turns depend on this one, as a tool's result may on its call.
        so_far = (self._try(conversation, messages[: index + 1]) or "").rstrip()
        return len(so_far) if so_far and text.startswith(so_far) else None


def _with_arguments_as_text(conversation: Conversation) -> Conversation:
    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}

    messages = [
        message | {"tool_calls": [spelled(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def shared_start(first: Any, second: Any) -> int:
    """The length of the common prefix of two strings or lists, by bisection so that C does the comparing."""
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle)
    return low
