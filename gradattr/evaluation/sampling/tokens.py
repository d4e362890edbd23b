"""Tokenizes prompts for sampling, and converts the replies that follow them between text and tokens.

A reply never goes through the chat template, which may rewrite it: many templates drop or add reasoning. The template
renders each prompt with a placeholder for its reply, and that shows what comes before and after one.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from jinja2 import TemplateError

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import TokenOptions, is_jinja
from gradattr.data import IGNORED, rows_from_objects
from gradattr.data.chat.templates import resolve_chat_format
from gradattr.data.shapes.messages import Span
from gradattr.data.validation import capture_notes
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.prompts import PLACEHOLDER, Prompt


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt's tokens, and what the chat format puts around a reply to it."""

    tokenizer: Any
    ids: list[int]  # what the model is given to continue
    answer_prefix: list[int]  # all that the template puts before a final answer, such as an empty reasoning block
    space: str  # white space that the format puts at the start of a reply
    ending: list[int]  # the tokens that end a turn

    def decode(self, reply_ids: list[int]) -> str:
        """Return the text of a reply, with its special tokens, but without the format's own space and ending."""
        reply_ids = reply_ids[: len(reply_ids) - _overlap(reply_ids, self.ending)]
        return _decode_after(self.tokenizer, self.ids, reply_ids).removeprefix(self.space)

    def target(
        self, reply: str, *, finished: bool, answer_only: bool = False, spans: Sequence[Span] = ()
    ) -> dict[str, list[int]]:
        """Return `input_ids` and `labels` with the loss on the reply, and on the end of its turn if `finished`.

        With `spans`, which are ranges of the reply's characters, only the tokens that overlap them have a loss.
        """
        prefix = self.answer_prefix if answer_only else self.ids
        reply_ids = _encode_after(self.tokenizer, prefix, self.space + reply)
        has_loss = self._overlapping(prefix, reply_ids, spans)
        if finished and not spans:
            reply_ids += self.ending[_overlap(reply_ids, self.ending) :]
        labels = np.where(has_loss, reply_ids, IGNORED).tolist() if spans else reply_ids
        return {"input_ids": prefix + reply_ids, "labels": [IGNORED] * len(prefix) + labels}

    def _overlapping(self, prefix: list[int], reply_ids: list[int], spans: Sequence[Span]) -> np.ndarray:
        """Return whether each token overlaps a span. All tokens of a character that has several are included."""

        @cache
        def characters(count: int) -> int:
            """The number of the reply's characters that its first `count` tokens complete."""
            return len(_decode_after(self.tokenizer, prefix, reply_ids[:count]).rstrip("\ufffd")) - len(self.space)

        overlaps, counts = np.zeros(len(reply_ids), bool), range(len(reply_ids))
        for start, end in spans:
            before = max(bisect_right(counts, start, key=characters) - 1, 0)
            first = bisect_left(counts, characters(before), key=characters)
            overlaps[first : bisect_left(counts, end, key=characters)] = True
        return overlaps


def tokenize_prompts(
    prompts: Sequence[Prompt], row_tokenizer: ModelTokenizer, chat_format: str
) -> list[TokenizedPrompt]:
    """Tokenize each prompt exactly as the start of a training row in this chat format."""
    tokenizer = row_tokenizer.tokenizer
    if tokenizer is None:
        raise GradattrError("Replies need a tokenizer, and the model has none. Name one with --tokenizer.")
    rows = rows_from_objects([prompt.with_reply(PLACEHOLDER) for prompt in prompts])
    chat_format, tokenized = resolve_chat_format(chat_format), []
    with capture_notes(), row_tokenizer(rows, TokenOptions(chat_format=chat_format, loss_on="last")) as examples:
        for index, prompt in enumerate(prompts):
            ids, labels, _ = examples.sequences(index)[0]
            labelled = np.flatnonzero(labels != IGNORED)
            if not len(labelled):
                raise GradattrError(f"Prompt {index} leaves no room for a reply in the model's context. Shorten it.")
            prefix, turn = ids[: labelled[0]].tolist(), ids[labelled].tolist()
            start, end = _find_placeholder(tokenizer, turn)
            answer_prefix = prefix + turn[:start]
            answer = _decode_after(tokenizer, answer_prefix, turn[start:end])
            space = answer[: len(answer) - len(answer.lstrip())]
            if start and not tokenizer.decode(turn[:start]).strip():  # the space is a token of its own
                answer_prefix, space = prefix, _decode_after(tokenizer, prefix, turn[:start]) + space
            prefix = _with_generation_prompt(tokenizer, chat_format, prompt, prefix)
            tokenized.append(TokenizedPrompt(tokenizer, prefix, answer_prefix, space, turn[end:]))
    return tokenized


def _find_placeholder(tokenizer: Any, turn: list[int]) -> tuple[int, int]:
    """Return the placeholder's start and end in the turn. If it is not found, assume that one token follows it."""
    text = tokenizer.decode(tokenizer.encode(PLACEHOLDER, add_special_tokens=False)).strip()
    end = next((n for n in range(1, len(turn) + 1) if text in tokenizer.decode(turn[:n])), len(turn) - 1)
    return max((n for n in range(end) if text in tokenizer.decode(turn[n:end])), default=0), end


def _with_generation_prompt(tokenizer: Any, chat_format: str, prompt: Prompt, prefix: list[int]) -> list[int]:
    """Some templates open the reasoning when they ask for a reply, and leave that out of a finished turn."""
    if not (is_jinja(chat_format) or (chat_format == "auto" and tokenizer.chat_template)):
        return prefix
    settings = {"tools": prompt.settings.get("tools"), **prompt.settings.get("chat_template_kwargs", {})}
    settings |= {"chat_template": None if chat_format == "auto" else chat_format, "add_generation_prompt": True}
    with suppress(TemplateError, TypeError):  # it may accept tool calls only as gradattr rewrites them
        ids = list(tokenizer.apply_chat_template(prompt.messages, **settings)["input_ids"])
        if ids[: len(prefix)] == prefix and tokenizer.decode(ids[len(prefix) :]).strip():
            return ids
    return prefix


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _decode_after(tokenizer: Any, prefix: list[int], ids: list[int]) -> str:
    """SentencePiece drops a space at the start of a text, so the token before is decoded too."""
    before, whole = _decode(tokenizer, prefix[-1:]), _decode(tokenizer, prefix[-1:] + ids)
    return whole[len(os.path.commonprefix([before, whole])) :]


def _encode_after(tokenizer: Any, prefix: list[int], text: str) -> list[int]:
    """SentencePiece adds a space at the start of a text, so the token before is encoded too, unless the two merge."""
    anchor = _decode(tokenizer, prefix[-1:])
    before, whole, alone = tokenizer([anchor, anchor + text, text], add_special_tokens=False)["input_ids"]
    return whole[len(before) :] if whole[: len(before)] == before else alone


def _overlap(ids: list[int], ending: list[int]) -> int:
    """Return how many of the first tokens of `ending` are already at the end of `ids`."""
    return max((n for n in range(1, len(ending) + 1) if ids[-n:] == ending[:n]), default=0)
