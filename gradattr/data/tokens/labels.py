"""Turns a Conversation or Document into token ids and labels.

It renders the text, works out which characters have a loss under --loss-on, and labels the tokens that overlap them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradattr.config.data import TokenOptions, is_jinja
from gradattr.data.chat.builtin_formats import render_format
from gradattr.data.chat.omissions import note_all_fields
from gradattr.data.chat.templates import ChatTemplate, common_prefix_length
from gradattr.data.chat.tools_as_text import uses_tools, with_tools_as_text
from gradattr.data.shapes.content import Conversation, Document, Tokens
from gradattr.data.shapes.messages import MASKED, Span
from gradattr.data.shapes.schema import format_list
from gradattr.data.shapes.token_ids import IGNORED
from gradattr.data.tokens.prefixes import PrefixFinder
from gradattr.data.tokens.spans import loss_spans, phrase_spans
from gradattr.data.validation import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, count_note
from gradattr.errors import GradattrError

Offsets = Callable[[int], Span]  # the characters of the token at a position

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextWithSpans:
    """Text that is ready for the tokenizer. With `prompt`, the loss falls on whatever follows that text's tokens."""

    text: str
    spans: list[Span] | None  # the characters that carry the loss; None for every token
    add_bos: bool
    prompt: str | None = None


class TextTokenizer:
    """Tokenizes in two steps: `render` gives text with its loss spans, and `encode` gives ids and labels.

    `flag` spells an option's flag for messages. `chunked` means that long texts are split, so all their tokens are
    needed.
    """

    def __init__(self, tokenizer: Any, options: TokenOptions, flag: Callable[[str], str], chunked: bool) -> None:
        self._prefix = PrefixFinder(tokenizer, options.max_length) if options.max_length and not chunked else None
        self._tokenizer, self._format, self._loss_on, self._flag = tokenizer, options.chat_format, options.loss_on, flag
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._template = None
        if is_jinja(self._format) or (self._format == "auto" and tokenizer.chat_template):
            self._template = ChatTemplate(tokenizer, None if self._format == "auto" else self._format)
        without_special, with_special = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._bos_ids = (
            with_special[: with_special.index(without_special[0])]
            if without_special and without_special[0] in with_special
            else []
        )

    def render(self, content: Conversation | Document, in_pair: bool) -> TextWithSpans:
        if isinstance(content, Conversation):
            return self._render_conversation(content, in_pair)
        if in_pair and not content.loss_from:
            count_note(f"with a pair that has no prompt. If a column holds it, give {self._flag('prompt_column')}")
        return self._render_document(content)

    def _check_and_shorten(self, text: str) -> str:
        """Check the text, and return as much of it as the first --max-length tokens depend on."""
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG)
        if broken := _SURROGATE.search(text):
            near = text[max(broken.start() - 20, 0) : broken.start()]
            raise BadRow(f"the text after {near!r} is not valid Unicode. Repair it, and save the file as UTF-8")
        return self._prefix(text) if self._prefix else text

    def encode(self, texts: list[TextWithSpans]) -> list[Tokens]:
        if not texts:
            return []
        encoded = self._encode([rendered.text for rendered in texts])
        encodings = getattr(encoded, "encodings", None) or [None] * len(texts)
        return [
            # Offsets are asked for a few tokens each, since listing them all costs a tenth of the whole pass.
            self._label_tokens(
                rendered, ids, encoding.token_to_chars if encoding and len(encoding) == len(ids) else None
            )
            for rendered, ids, encoding in zip(texts, encoded["input_ids"], encodings, strict=True)
        ]

    def _encode(self, text: str | list[str]) -> Any:
        return self._tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _label_tokens(self, rendered: TextWithSpans, ids: list[int], offsets: Offsets | None) -> Tokens:
        bos_ids = self._bos_ids if rendered.add_bos and ids[: len(self._bos_ids)] != self._bos_ids else []
        if rendered.prompt is not None:
            runs = [(self._count_prefix_tokens(rendered.prompt, ids), len(ids))]
        elif rendered.spans is None:
            runs = [(-len(bos_ids), len(ids))]
        else:
            runs = [
                self._token_range(rendered.text, ids, offsets, start, end)
                for start, end in rendered.spans
                if end > start
            ]
        array = np.array(bos_ids + ids, dtype=np.int64)
        labels = np.full(len(array), IGNORED)
        for first, last in runs:
            run = slice(first + len(bos_ids), last + len(bos_ids))
            labels[run] = array[run]
        return Tokens(array, labels)

    def _token_range(self, text: str, ids: list[int], offsets: Offsets | None, start: int, end: int) -> Span:
        """Return the range of the tokens that overlap the characters from `start` to `end`."""
        if offsets is not None:
            positions = range(len(ids))
            first = bisect_right(positions, start, key=lambda position: offsets(position)[1])
            return first, bisect_left(positions, end, key=lambda position: offsets(position)[0])
        # Tokenizers written in Python give no offsets.
        through = self._encode(text[:end])["input_ids"]
        whole = common_prefix_length(through, ids)
        last = whole + 1 if whole < len(through) else whole  # a token may straddle the end
        return self._count_prefix_tokens(text[:start], ids), last

    def _count_prefix_tokens(self, prefix: str, ids: list[int]) -> int:
        return common_prefix_length(self._encode(prefix)["input_ids"], ids)

    def _render_document(self, document: Document) -> TextWithSpans:
        if not document.text.strip():
            return TextWithSpans(self._check_and_shorten(document.text), [], add_bos=True)
        text = document.text + ("" if document.text.endswith(self._eos) else self._eos)
        spans = [(document.loss_from, len(text))] if document.loss_from else None
        if document.span is not None:
            spans = phrase_spans(document.span, text, [(0, len(text))], document.text)
        return TextWithSpans(self._check_and_shorten(text), spans, add_bos=True)

    def _render_conversation(self, conversation: Conversation, in_pair: bool) -> TextWithSpans:
        template, loss_on = self._template, self._loss_on
        # A phrase or a preference pair needs the spans of the replies, whatever --loss-on says.
        if (conversation.span is not None and loss_on != "last") or (in_pair and loss_on != "completion"):
            loss_on = "assistant"
        if loss_on == "generation" and not (template and template.has_generation_tags):
            raise GradattrError(
                f"{self._flag('loss_on')} generation needs a chat template with generation tags. "
                f"Name one with {self._flag('chat_format')} FILE.jinja, or use {self._flag('loss_on')} assistant."
            )
        if self._eos and self._format != "raw" and self._eos in conversation.messages[0]["content"]:
            remedy = f"If they are already formatted, give {self._flag('chat_format')} raw"
            count_note("with {names} in the prompt, which is put into a chat format again. " + remedy, self._eos)
        self._note_ignored_flags(conversation, loss_on)
        if template is None:
            return self._render_builtin(conversation, loss_on, in_pair)
        conversation, text = template.prepare(conversation)
        shortened = self._check_and_shorten(text)
        if loss_on == "all":
            return TextWithSpans(shortened, None, add_bos=False)
        if loss_on == "generation":
            return TextWithSpans(shortened, template.generation_spans(conversation), add_bos=False)
        if loss_on == "completion" and conversation.prompt_turns:
            prompt = self._check_and_shorten(template.prompt(conversation, conversation.prompt_turns))
            return TextWithSpans(shortened, [], add_bos=False, prompt=prompt)
        turns = _turns_with_loss(conversation, loss_on, in_pair)
        # A named phrase must occur once in all the replies.
        replies = template.locate(conversation, text, turns, len(shortened if conversation.span is None else text))
        return TextWithSpans(shortened, loss_spans(conversation, text, replies), add_bos=False)

    def _note_ignored_flags(self, conversation: Conversation, loss_on: str) -> None:
        """Count a note for each training flag on a message that has no effect under this --loss-on."""
        for index, message in enumerate(conversation.messages):
            if "weight" not in message and MASKED not in message:
                continue
            is_reply = message["role"] == "assistant"
            overruled = {"all": True, "generation": is_reply, "completion": index >= conversation.prompt_turns}
            if overruled.get(loss_on):
                if not message.get("weight", 1) or message.get(MASKED):
                    count_note(
                        f"with text marked as not to be trained on, which {self._flag('loss_on')} {loss_on} ignores"
                    )
            elif message.get("weight") and not is_reply:
                count_note(
                    "with a turn that is marked for training but has no loss, as it is not a reply ({names})",
                    message["role"],
                )

    def _render_builtin(self, conversation: Conversation, loss_on: str, in_pair: bool) -> TextWithSpans:
        if settings := conversation.used_settings:
            raise BadRow(
                f"the row has settings for a chat template ({format_list(settings)}), which a built-in chat "
                f"format cannot use. Name the template with {self._flag('chat_format')} FILE.jinja, or remove "
                "chat_template_kwargs and enable_thinking from the rows"
            )
        if self._format == "auto":
            count_note(
                "in the plain format (User: ... Assistant: ...), because the tokenizer has no chat template. "
                f"{self._flag('chat_format')} picks another"
            )
        if uses_tools(conversation):
            conversation = with_tools_as_text(conversation)
        note_all_fields(conversation.messages)
        chat = render_format("plain" if self._format == "auto" else self._format, conversation, self._bos, self._eos)
        text, shortened = chat.text, self._check_and_shorten(chat.text)
        if loss_on == "all":
            return TextWithSpans(shortened, None, add_bos=True)
        replies = {turn: chat.replies[turn] for turn in _turns_with_loss(conversation, loss_on, in_pair)}
        if loss_on == "completion" and replies:
            return TextWithSpans(
                shortened, [], add_bos=True, prompt=self._check_and_shorten(text[: min(replies.values())[0]])
            )
        return TextWithSpans(shortened, loss_spans(conversation, text, replies), add_bos=True)


def _turns_with_loss(conversation: Conversation, loss_on: str, in_pair: bool) -> list[int]:
    first = conversation.prompt_turns if in_pair or loss_on == "completion" else 0
    messages = conversation.messages
    turns = [
        i for i in range(first, len(messages)) if messages[i]["role"] == "assistant" and messages[i].get("weight", 1)
    ]
    return turns[-1:] if loss_on == "last" else turns
