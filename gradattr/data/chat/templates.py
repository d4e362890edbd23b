"""Renders a conversation with a Jinja chat template, and finds the characters of each assistant reply.

Few templates mark the assistant's turns, and many rewrite earlier turns as a conversation grows, so rendering prefixes
does not locate them. Instead, the whole conversation is rendered again with one reply replaced by a marker. The text
that differs is that reply.
"""

import copy
import re
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.config.data import CHAT_FORMATS, is_jinja
from gradattr.data.chat.omissions import find_markers, marker, note_omissions
from gradattr.data.chat.tools_as_text import (
    uses_tools,
    with_standard_tool_calls,
    with_tool_list_as_text,
    with_tools_as_text,
)
from gradattr.data.shapes.cells import as_json
from gradattr.data.shapes.content import Conversation
from gradattr.data.shapes.messages import Message, Span
from gradattr.data.validation import BadRow, count_note
from gradattr.errors import GradattrError

_MARKER = "\ue000gradattr\ue001"
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Wider than any template's own opening of a turn, such as an empty reasoning block.
_OPENING_CHARACTERS = 64
# A template that prints today's date would give other tokens tomorrow, and no run could be resumed.
_DATE = datetime(2024, 7, 26)
# This Jinja macro replaces strftime_now. It cannot be passed as a variable, which transformers would turn into text.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_DATE.strftime('%' + code[-1])}')" for code in [*"aAbBdHmMSyY", "-d"])
    + " }}{% endmacro %}{{ '' }}"
)


def resolve_chat_format(chat_format: str) -> str:
    """Replace the name of a .jinja file with its text, so that a store does not depend on the file."""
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
    """A tokenizer's chat template, or `template` if one is given."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._special_tokens = dict(tokenizer.special_tokens_map)
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added_token = re.compile(r"\s*(?:" + ("|".join(map(re.escape, added)) or "(?!)") + ")")
        # A trial conversation shows what the template writes before a reply, after the last one, and after any one.
        question = Conversation([{"role": "user", "content": "?"}], 1)
        question_text = self._try_render(question, question.messages, add_generation_prompt=True) or ""
        self._reply_header = question_text[
            common_prefix_length(question_text, self._try_render(question, question.messages) or question_text) :
        ]
        answered = self._try_render(question, [*question.messages, {"role": "assistant", "content": _MARKER}]) or ""
        self._final_ending = answered.partition(_MARKER)[2].rstrip()
        self._turn_ending = self._closing_tokens(question)

    @property
    def has_generation_tags(self) -> bool:
        return bool(_GENERATION_TAG.search(self._tokenizer.get_chat_template(self._template)))

    def prepare(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Return the conversation, with its tools adapted to what this template supports, and its rendered text."""
        if uses_tools(conversation):
            conversation = self._adapt_tools(conversation)
        text = self._render(conversation, conversation.messages)[0]
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            self._check_no_control_tokens(conversation)
        source = self._tokenizer.get_chat_template(self._template, conversation.tools)
        note_omissions(conversation.messages, text, partial(self._try_render, conversation), source)
        for setting in conversation.used_settings:
            if setting not in source:
                count_note(
                    "with settings that this chat template does not have, so no trainer applies them ({names})", setting
                )
        return conversation, text

    def locate(self, conversation: Conversation, text: str, turns: list[int], until: int) -> dict[int, Span]:
        """Return the span in `text` of each reply in `turns`, stopping at the first that starts after `until`."""
        replies = {}
        for index in turns:
            replies[index] = self._reply_span(conversation, text, index)
            if replies[index][0] > until:
                break
        return replies

    def generation_spans(self, conversation: Conversation) -> list[Span]:
        """Return the spans inside the template's generation tags."""
        return self._render(conversation, conversation.messages, return_assistant_tokens_mask=True)[1]

    def prompt(self, conversation: Conversation, turns: int) -> str:
        """Render the first `turns` messages, followed by the generation prompt."""
        return self._render(conversation, conversation.messages[:turns], add_generation_prompt=True)[0]

    def _closing_tokens(self, question: Conversation) -> str:
        """Return the text that follows every reply, up to and including its last added token.

        That excludes the opening of the next turn, and an EOS that only ends the whole conversation.
        """
        answered = [*question.messages, {"role": "assistant", "content": _MARKER}]
        before, _, after_last_reply = (self._try_render(question, answered) or "").partition(_MARKER)
        question_text = self._try_render(question, question.messages) or ""
        # Some templates always end by opening another reply, so nothing after the marker belongs to this one.
        if question_text.strip() == before.strip() and self._last_token(question_text) == self._last_token(
            after_last_reply
        ):
            return ""
        after_earlier_reply = (self._try_render(question, answered + question.messages) or "").partition(_MARKER)[2]
        shared = after_last_reply[: common_prefix_length(after_last_reply, after_earlier_reply)]
        return shared[: max((token.end() for token in self._added_token.finditer(shared)), default=0)]

    def _last_token(self, text: str) -> str | None:
        """Return the last added token in the text, or None."""
        tokens = self._added_token.findall(text)
        return tokens[-1].strip() if tokens else None

    def _adapt_tools(self, conversation: Conversation) -> Conversation:
        """Keep the tools in the template's layout where it has one, and write the rest as text."""
        for index, message in enumerate(conversation.messages):
            if message.get("function_calls"):
                without = {key: value for key, value in message.items() if key != "function_calls"}
                text = self._try_render(conversation, conversation.messages)
                if text is None or text == self._render_with_turn(conversation, index, without):
                    conversation = with_standard_tool_calls(conversation)
                break
        # Some templates join the arguments to other text, and so fail on an object.
        adapted = conversation
        text = self._try_render(adapted, adapted.messages)
        if text is None:
            adapted = _with_arguments_as_text(conversation)
            text = self._try_render(adapted, adapted.messages)
        if text is None or not self._shows_tool_use(adapted):
            return with_tools_as_text(conversation)
        if adapted.tools and text == self._try_render(replace(adapted, tools=None), adapted.messages):
            return with_tool_list_as_text(adapted)
        return adapted

    def _check_no_control_tokens(self, conversation: Conversation) -> None:
        """Refuse control tokens in messages. This tokenizer escapes them, but rendered text cannot show which."""
        for token in self._tokenizer.all_special_tokens:
            if any(token in message["content"] for message in conversation.messages):
                raise BadRow(f"a message holds {token}, which this tokenizer would escape. Give the row as input_ids")

    def _render(self, conversation: Conversation, messages: list[Message], **switches: bool) -> tuple[str, list[Span]]:
        # apply_chat_template is this call too, but it gives the generation tags only as a token mask.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            source = self._tokenizer.get_chat_template(self._template, conversation.tools)
            if "strftime_now" in source:
                source = _FIXED_CLOCK + source
            texts, spans = render_jinja_template(
                conversations=[messages],
                tools=conversation.tools,
                chat_template=source,
                **switches,
                **self._special_tokens | conversation.template_settings,
            )
        # A template is a program: it may raise anything.
        except Exception as error:
            raise BadRow(f"the chat template refuses this conversation ({str(error)[:200]})") from None
        return texts[0], spans[0] if spans else []

    def _try_render(self, conversation: Conversation, messages: list[Message], **switches: bool) -> str | None:
        try:
            return self._render(conversation, messages, **switches)[0] if messages else None
        except BadRow:
            return None

    def _render_with_turn(self, conversation: Conversation, index: int, message: Message) -> str:
        """Render the conversation with one message replaced. Returns "" if the template fails."""
        messages = conversation.messages
        return self._try_render(conversation, [*messages[:index], message, *messages[index + 1 :]]) or ""

    def _shows_tool_use(self, conversation: Conversation) -> bool:
        """Return whether the template renders every tool call and every result."""
        marked, count = [], 0
        for message in conversation.messages:
            if message["role"] == "tool":
                message = message | {"content": marker(count)}
                count += 1
            if calls := message.get("tool_calls"):
                renamed = [c | {"function": c["function"] | {"name": marker(n)}} for n, c in enumerate(calls, count)]
                message = message | {"tool_calls": renamed}
                count += len(calls)
            marked.append(message)
        return not count or set(range(count)) <= find_markers(self._try_render(conversation, marked))

    def _reply_span(self, conversation: Conversation, text: str, index: int) -> Span:
        marked = self._render_with_turn(conversation, index, {"role": "assistant", "content": _MARKER})
        before, marker_found, after = marked.partition(_MARKER)
        if marked and not marker_found and conversation.messages[index]["content"].strip() not in text:
            raise BadRow(f"the chat template leaves out the text of message {index + 1}. Choose another chat format")
        start = self._reply_start(conversation, text, index, before if marker_found else None)
        end = self._reply_end(conversation, text, index, after if marker_found else None)
        if start is None or end is None or end < start:
            raise BadRow(
                f"message {index + 1} cannot be found in what the chat template makes of this conversation. "
                "Use a template with generation tags, or put the loss on all tokens"
            )
        return start, end

    def _reply_start(self, conversation: Conversation, text: str, index: int, before: str | None) -> int | None:
        """Return where the model starts writing: after the generation prompt, or else at the reply's text.

        `before` is the text before the marker, or None if the template dropped the marker.
        """
        common_length = len(text) if before is None else common_prefix_length(before, text)
        if before is not None and common_length == len(before) and before.endswith(self._reply_header):
            return common_length
        prompt = self._try_render(conversation, conversation.messages[:index], add_generation_prompt=True)
        if (
            prompt is not None
            and (self._reply_header or before is None)
            and text.startswith(prompt)
            and len(prompt) <= common_length
        ):
            return len(prompt)
        return common_length if before is not None and len(before) - common_length <= _OPENING_CHARACTERS else None

    def _reply_end(self, conversation: Conversation, text: str, index: int, after: str | None) -> int | None:
        """Return the position after the tokens that end the turn, excluding any white space that follows them.

        `after` is the text after the marker, or None if the template dropped the marker.
        """
        messages, latest = conversation.messages, len(text)
        if index + 1 < len(messages) and messages[index + 1]["role"] == "tool":
            # Some templates write a tool's result inside the turn that called it.
            latest = common_prefix_length(
                text, self._render_with_turn(conversation, index + 1, messages[index + 1] | {"content": _MARKER})
            )
        if after is not None:
            ending = 0
            if self._final_ending and (token := self._added_token.match(after)):
                ending = token.end()
            elif after.startswith(self._final_ending):
                ending = len(self._final_ending)
            if after.startswith(self._turn_ending):
                ending = max(ending, len(self._turn_ending))
            end = len(text) - len(after) + ending
            if text.endswith(after[ending:]) and end <= latest:
                return end
        # Later turns depend on this one, as a tool's result may on its call.
        so_far = (self._try_render(conversation, messages[: index + 1]) or "").rstrip()
        return len(so_far) if so_far and text.startswith(so_far) else None


def _with_arguments_as_text(conversation: Conversation) -> Conversation:
    """Return a copy in which the arguments of every tool call are JSON text."""
    messages = copy.deepcopy(conversation.messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = as_json(call["function"]["arguments"])
    return replace(conversation, messages=messages)


def common_prefix_length(first: Any, second: Any) -> int:
    """Return the length of the common prefix of two strings or lists. Bisection lets C do the comparing."""
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle)
    return low
