"""A row's content to its ids and labels: render it, tokenize it, mask what carries no loss, and cut it to length."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradattr.config.data import TokenOptions, is_jinja
from gradattr.data.cells import parse_cell
from gradattr.data.chat_formats import render_format, uses_tools, with_tools_as_text
from gradattr.data.chat_templates import ChatTemplate, shared_start
from gradattr.data.content import IGNORED, Content, Conversation, Document, Tokens, preview
from gradattr.data.examples import SerializedRow, serialize
from gradattr.data.flags import RowFlag
from gradattr.data.messages import MASKED, UNFINISHED, Message, Span, as_boolean
from gradattr.data.omissions import remark_on_all_fields
from gradattr.data.prefixes import PrefixFinder
from gradattr.data.schema import format_list
from gradattr.data.validation import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Notes, capture_notes, note, remark
from gradattr.errors import GradattrError

Offsets = Callable[[int], Span]  # the characters of the token at a position

_BROKEN = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextWithSpans:
    """Text that is ready for the tokenizer. With `prompt`, the loss falls on whatever follows that text's tokens."""

    text: str
    spans: list[Span] | None  # the characters that carry the loss; None for every token
    add_bos: bool
    prompt: str | None = None


@dataclass
class TokenizedRow:
    notes: Notes
    chunks: list[SerializedRow]  # several if the row was cut into chunks, and none if it has a fault
    fault: BadRow | GradattrError | None = None


class RowTokenizer:
    """The costly part of tokenizing, which any process can do. Notes and faults are returned, for the caller to say."""

    def __init__(
        self, text_tokenizer: "TextTokenizer | None", options: TokenOptions, chunk_length: int | None, vocabulary: int
    ) -> None:
        self._text_tokenizer, self._options = text_tokenizer, options
        self._chunk_length, self._vocabulary = chunk_length, vocabulary

    def __call__(self, rows: list[list[Content]]) -> list[TokenizedRow]:
        """Each row has one side, or a pair's two."""
        results, rendered = [], []
        for contents in rows:
            with capture_notes() as notes:
                try:
                    rendered.append([self._render(item, in_pair=len(contents) == 2) for item in contents])
                    results.append(TokenizedRow(notes, []))
                except (BadRow, GradattrError) as error:
                    rendered.append([])
                    results.append(TokenizedRow(notes, [], error))
        # The tokenizer is much faster on all the texts at once.
        texts = [side for sides in rendered for side in sides if isinstance(side, TextWithSpans)]
        tokens = iter(self._text_tokenizer.encode(texts) if self._text_tokenizer else [])
        for contents, own, result in zip(rows, rendered, results, strict=True):
            sides = [next(tokens) if isinstance(side, TextWithSpans) else side for side in own]
            result.fault = result.fault or self._foreign_token(sides)
            if not result.fault:
                result.chunks = self._chunks(sides, preview(contents))
        return results

    def _render(self, content: Content, in_pair: bool) -> TextWithSpans | Tokens:
        if isinstance(content, Tokens):
            return content
        if self._text_tokenizer is None:
            raise GradattrError("Rows of text need a tokenizer. Give --tokenizer, or rows with input_ids.")
        return self._text_tokenizer.render(content, in_pair)

    def _foreign_token(self, sides: list[Tokens]) -> BadRow | None:
        for side in sides:
            for what, numbers in (("token id", side.ids), ("label", side.labels[side.labels != IGNORED])):
                # As unsigned numbers, the negative ones are too large as well.
                outside = numbers.view(np.uint64) >= self._vocabulary
                if outside.any():
                    return BadRow(
                        f"the {what} {numbers[outside][0]} is outside the model's embedding of {self._vocabulary:,}. "
                        "Use the tokenizer that belongs to the model"
                    )
        return None

    def _chunks(self, sides: list[Tokens], text: str) -> list[SerializedRow]:
        step, ids, labels = self._chunk_length, sides[0].ids, sides[0].labels
        if not step or len(ids) <= step:
            return [serialize(*self._cut(sides), text)]
        chunks = (Tokens(ids[at : at + step], labels[at : at + step]) for at in range(0, len(ids), step))
        return [serialize(*self._cut([chunk]), "") for chunk in chunks]  # each one's preview is decoded from its tokens

    def _cut(self, sides: list[Tokens]) -> tuple[list[Tokens], int]:
        longest, most_labels = self._options.max_length, self._options.max_response_length
        cut, flags = [], 0
        for side in sides:
            ids, labels = side.ids[:longest], side.labels[:longest].copy()
            labels[:1] = IGNORED  # nothing predicts the first token
            places = (labels != IGNORED).nonzero()[0]
            if most_labels:
                labels[places[most_labels:]] = IGNORED
            if len(ids) < len(side.ids):
                flags |= RowFlag.TRUNCATED
            if not len(places):
                flags |= RowFlag.NO_LABELS
            cut.append(Tokens(ids, labels))
        if len(cut) == 2 and (flags & RowFlag.NO_LABELS or _same_loss(*cut)):
            return [Tokens(side.ids, np.full_like(side.ids, IGNORED)) for side in cut], flags | RowFlag.NO_LABELS
        return cut, flags


def _same_loss(chosen: Tokens, rejected: Tokens) -> bool:
    """Such a pair's gradient would be rounding error, which has a direction and would be ranked."""
    ends = [int(np.flatnonzero(side.labels != IGNORED)[-1]) + 1 for side in (chosen, rejected)]
    same_ids = np.array_equal(chosen.ids[: ends[0]], rejected.ids[: ends[1]])
    return same_ids and np.array_equal(chosen.labels[: ends[0]], rejected.labels[: ends[1]])


class TextTokenizer:
    """`render` gives text with the characters that carry the loss, and `encode` turns those into ids and labels."""

    def __init__(self, tokenizer: Any, options: TokenOptions, flag: Callable[[str], str], chunked: bool) -> None:
        self._prefix = PrefixFinder(tokenizer, options.max_length) if options.max_length and not chunked else None
        self._tokenizer, self._format, self._loss_on, self._flag = tokenizer, options.chat_format, options.loss_on, flag
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._said: set[str] = set()
        self._template = None
        if is_jinja(self._format) or (self._format == "auto" and tokenizer.chat_template):
            self._template = ChatTemplate(tokenizer, None if self._format == "auto" else self._format, self._note)
        bare, dressed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._opening = dressed[: dressed.index(bare[0])] if bare and bare[0] in dressed else []

    def render(self, content: Conversation | Document, in_pair: bool) -> TextWithSpans:
        rendered = self._document(content) if isinstance(content, Document) else self._conversation(content, in_pair)
        if in_pair and isinstance(content, Document) and not content.loss_from:
            self._note(
                "Some pairs have no prompt: their two texts differ from the first word. "
                f"If a column holds it, name that with {self._flag('prompt_column')}."
            )
        return rendered

    def _kept(self, text: str) -> str:
        """The text, or as much of a long one as its tokens up to --max-length depend on."""
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG)
        if broken := _BROKEN.search(text):
            near = text[max(broken.start() - 20, 0) : broken.start()]
            raise BadRow(f"the text after {near!r} is not valid Unicode. Repair it, and save the file as UTF-8")
        return self._prefix(text) if self._prefix else text

    def encode(self, texts: list[TextWithSpans]) -> list[Tokens]:
        if not texts:
            return []
        encoded = self._encode([rendered.text for rendered in texts])
        found = getattr(encoded, "encodings", None) or [None] * len(texts)
        return [
            # Offsets are asked for a few tokens each, since listing them all costs a tenth of the whole pass.
            self._labelled(rendered, ids, own.token_to_chars if own and len(own) == len(ids) else None)
            for rendered, ids, own in zip(texts, encoded["input_ids"], found, strict=True)
        ]

    def _encode(self, text: str | list[str]) -> Any:
        return self._tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _labelled(self, rendered: TextWithSpans, ids: list[int], offsets: Offsets | None) -> Tokens:
        opening = self._opening if rendered.add_bos and ids[: len(self._opening)] != self._opening else []
        if rendered.prompt is not None:
            runs = [(self._tokens_shared(rendered.prompt, ids), len(ids))]
        elif rendered.spans is None:
            runs = [(-len(opening), len(ids))]
        else:
            runs = [self._run(rendered.text, ids, offsets, start, end) for start, end in rendered.spans if end > start]
        array = np.array(opening + ids, dtype=np.int64)
        labels = np.full(len(array), IGNORED)
        for first, last in runs:
            run = slice(first + len(opening), last + len(opening))
            labels[run] = array[run]
        return Tokens(array, labels)

    def _run(self, text: str, ids: list[int], offsets: Offsets | None, start: int, end: int) -> Span:
        """The tokens that overlap these characters."""
        if offsets is not None:
            positions = range(len(ids))
            first = bisect_right(positions, start, key=lambda at: offsets(at)[1])
            return first, bisect_left(positions, end, key=lambda at: offsets(at)[0])
        # Tokenizers written in Python give no offsets.
        through = self._encode(text[:end])["input_ids"]
        whole = shared_start(through, ids)
        last = whole + 1 if whole < len(through) else whole  # a token may straddle the end
        return self._tokens_shared(text[:start], ids), last

    def _tokens_shared(self, prefix: str, ids: list[int]) -> int:
        return shared_start(self._encode(prefix)["input_ids"], ids)

    def _note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            note(message)

    def _document(self, document: Document) -> TextWithSpans:
        if not document.text.strip():
            return TextWithSpans(self._kept(document.text), [], add_bos=True)
        text = document.text + ("" if document.text.endswith(self._eos) else self._eos)
        spans = [(document.loss_from, len(text))] if document.loss_from else None
        if document.span is not None:
            spans = _named_spans(document.span, text, [(0, len(text))], document.text)
        return TextWithSpans(self._kept(text), spans, add_bos=True)

    def _conversation(self, conversation: Conversation, in_pair: bool) -> TextWithSpans:
        template, loss_on = self._template, self._loss_on
        if (conversation.span is not None and loss_on != "last") or (in_pair and loss_on != "completion"):
            loss_on = "assistant"
        if loss_on == "generation" and not (template and template.has_generation_tags):
            raise GradattrError(
                f"{self._flag('loss_on')} generation needs a chat template with generation tags. "
                f"Name one with {self._flag('chat_format')} FILE.jinja, or use {self._flag('loss_on')} assistant."
            )
        if self._eos and self._format != "raw" and self._eos in conversation.messages[0]["content"]:
            self._note(
                f"Some prompts already hold {self._eos}, and are put into a chat format again. "
                f"If the rows are formatted as they stand, give {self._flag('chat_format')} raw."
            )
        self._remark_on_flags(conversation, loss_on)
        if template is None:
            return self._in_format(conversation, loss_on, in_pair)
        conversation, text = template.prepare(conversation)
        kept = self._kept(text)
        if loss_on == "all":
            return TextWithSpans(kept, None, add_bos=False)
        if loss_on == "generation":
            return TextWithSpans(kept, template.generation_spans(conversation), add_bos=False)
        if loss_on == "completion" and conversation.prompt_turns:
            prompt = self._kept(template.prompt(conversation, conversation.prompt_turns))
            return TextWithSpans(kept, [], add_bos=False, prompt=prompt)
        turns = _turns_with_loss(conversation, loss_on, in_pair)
        # A named phrase must occur once in all the replies.
        replies = template.locate(conversation, text, turns, len(kept if conversation.span is None else text))
        return TextWithSpans(kept, _narrowed(conversation, text, replies), add_bos=False)

    def _remark_on_flags(self, conversation: Conversation, loss_on: str) -> None:
        """On those that --loss-on overrules."""
        for index, message in enumerate(conversation.messages):
            if "weight" not in message and MASKED not in message:
                continue
            is_reply = message["role"] == "assistant"
            overruled = {"all": True, "generation": is_reply, "completion": index >= conversation.prompt_turns}
            if overruled.get(loss_on):
                if not message.get("weight", 1) or message.get(MASKED):
                    remark(f"with text marked as not to be trained on, which {self._flag('loss_on')} {loss_on} ignores")
            elif message.get("weight") and not is_reply:
                remark(
                    "with a turn that is marked for training but has no loss, as it is no reply ({names})",
                    message["role"],
                )

    def _in_format(self, conversation: Conversation, loss_on: str, in_pair: bool) -> TextWithSpans:
        if settings := conversation.used_settings:
            raise BadRow(
                f"the row has settings for a chat template ({format_list(settings)}), which a built-in chat format cannot "
                f"use. Name the template with {self._flag('chat_format')} FILE.jinja, or remove chat_template_kwargs "
                "and enable_thinking from the rows"
            )
        if self._format == "auto":
            self._note(
                "The tokenizer has no chat template, so conversations take the plain format (User: ... Assistant: "
                f"...). {self._flag('chat_format')} picks another."
            )
        if uses_tools(conversation):
            self._note(
                "The built-in formats have no place for tools, their calls or their results, so they are written "
                "into the turns as <tools>, <tool_call> and <tool_response> text."
            )
            conversation = with_tools_as_text(conversation)
        remark_on_all_fields(conversation.messages)
        chat = render_format("plain" if self._format == "auto" else self._format, conversation, self._bos, self._eos)
        text, kept = chat.text, self._kept(chat.text)
        if loss_on == "all":
            return TextWithSpans(kept, None, add_bos=True)
        replies = {turn: chat.replies[turn] for turn in _turns_with_loss(conversation, loss_on, in_pair)}
        if loss_on == "completion" and replies:
            return TextWithSpans(kept, [], add_bos=True, prompt=self._kept(text[: min(replies.values())[0]]))
        return TextWithSpans(kept, _narrowed(conversation, text, replies), add_bos=True)


def _turns_with_loss(conversation: Conversation, loss_on: str, in_pair: bool) -> list[int]:
    first = conversation.prompt_turns if in_pair or loss_on == "completion" else 0
    messages = conversation.messages
    turns = [
        i for i in range(first, len(messages)) if messages[i]["role"] == "assistant" and messages[i].get("weight", 1)
    ]
    return turns[-1:] if loss_on == "last" else turns


def _narrowed(conversation: Conversation, text: str, replies: dict[int, Span]) -> list[Span]:
    spans = list(replies.values())
    if conversation.span is None:
        return [span for turn, reply in replies.items() for span in _unmasked(conversation.messages[turn], text, reply)]
    return _named_spans(conversation.span, text, spans, conversation.messages[max(replies)]["content"] if spans else "")


def _without_end(content: str, text: str, reply: Span) -> Span:
    if (start := text.find(part := content.strip(), *reply)) < 0:  # a template may rewrite reasoning
        start = text.rfind(part := content.split()[-1], *reply)
    if start < 0:
        raise BadRow("the chat template rewrites the end of an unfinished reply, so it cannot be found")
    return reply[0], start + len(part)


def _unmasked(message: Message, text: str, reply: Span) -> list[Span]:
    if as_boolean(message.get(UNFINISHED)):
        reply = _without_end(message["content"], text, reply)
    if not message.get(MASKED):
        return [reply]
    content = message["content"]
    core = text.rfind(content.strip(), *reply)  # formats may trim the reply
    if core < 0:
        raise BadRow("the chat template rewrites a reply of which only parts are trained on, so they cannot be found")
    whole = text.rfind(content, *reply)
    first, last = (whole, whole + len(content)) if whole >= 0 else (core, core + len(content.strip()))
    origin = whole if whole >= 0 else core - (len(content) - len(content.lstrip()))
    bounds = [min(max(origin + bound, first), last) for span in message[MASKED] for bound in span]
    if bounds[0] == first and not text[reply[0] : first].strip():
        bounds[0] = reply[0]  # a format's own space is part of the first word's token
    bounds = [reply[0], *bounds, reply[1]]
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def _named_spans(span: Any, text: str, within: list[Span], reply: str) -> list[Span]:
    """A phrase, a list of phrases, or [start, end] in the characters of the last reply."""
    if isinstance(span, str) and span.startswith("[") and span not in text:
        with suppress(BadRow):  # tables hold lists as JSON text
            span = parse_cell(span)
    if isinstance(span, (list, tuple)) and len(span) == 2 and all(type(bound) is int for bound in span):
        if not 0 <= span[0] < span[1] <= len(reply):
            raise BadRow(f"the span {list(span)} does not lie within the reply's {len(reply):,} characters")
        # Formats may trim the reply.
        core = text.rfind(reply.strip(), *within[-1])
        if core < 0:
            raise BadRow("the chat template rewrites this reply, so name the span by its text and not by position")
        origin = core - (len(reply) - len(reply.lstrip()))
        return [(max(origin + span[0], within[-1][0]), min(origin + span[1], core + len(reply.strip())))]
    found = []
    for phrase in span if isinstance(span, (list, tuple)) and span else [span]:
        phrase = json.dumps(phrase) if type(phrase) in (int, float) else phrase
        if not isinstance(phrase, str) or not phrase:
            raise BadRow(f"a span must be a phrase, a list of phrases or [start, end], not {span!r:.60}")
        pattern = re.compile(f"(?={re.escape(phrase)})")
        places = [match.start() for start, end in within for match in pattern.finditer(text, start, end)]
        if len(places) != 1:
            remedy = "Lengthen it, or give [start, end]" if places else "Copy it exactly"
            raise BadRow(f"the span {phrase!r:.60} occurs {len(places)} times in the reply, and must once. {remedy}")
        found.append((places[0], places[0] + len(phrase)))
    return found
