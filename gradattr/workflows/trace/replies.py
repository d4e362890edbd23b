"""Holds the judged replies that `trace` explains, reads those of --judged, and turns replies into target rows."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import RowOptions
from gradattr.config.model import ModelOptions
from gradattr.data import BadRow
from gradattr.data.shapes.cells import parse_cell
from gradattr.data.shapes.messages import Span, as_boolean
from gradattr.data.shapes.schema import cell_text
from gradattr.data.tokens.spans import phrase_spans
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.prompts import Prompt, read_prompts
from gradattr.evaluation.sampling.tokens import TokenizedPrompt, tokenize_prompts
from gradattr.models import language_model, load_config
from gradattr.models.checkpoint import find_file, wrap_load_errors

_SPAN_COLUMNS = ("span", "spans")
_NEAR_LIMIT = 0.9  # a reply's text can have fewer tokens than were sampled


class Reply(NamedTuple):
    prompt: Prompt
    tokenized: TokenizedPrompt
    text: str
    answer_only: bool = False  # if so, it follows whatever the chat template puts before a final answer
    spans: tuple[Span, ...] = ()  # the ranges of characters that show the behaviour, if they are known

    @property
    def ids(self) -> list[int]:
        return self.tokenized.tokenizer.encode(self.text, add_special_tokens=False)


class JudgedReplies(NamedTuple):
    replies: list[Reply]
    flagged: np.ndarray

    def rows(self) -> list[dict[str, Any]]:
        """Return the lines of replies.jsonl."""
        return [
            {"prompt": reply.prompt.shown, "reply": reply.text, "flagged": flagged, **reply.prompt.settings}
            | ({"span": [list(span) for span in reply.spans]} if reply.spans else {})
            for reply, flagged in zip(self.replies, self.flagged.tolist(), strict=True)
        ]

    def with_matches(self, pattern: str) -> "JudgedReplies":
        """Return the replies with the matches of a regular expression as their spans."""
        replies = [
            reply._replace(spans=tuple(match.span() for match in re.finditer(pattern, reply.text) if match[0]))
            for reply in self.replies
        ]
        return JudgedReplies(replies, self.flagged)

    def side(self, *, flagged: bool) -> list[Reply]:
        return [reply for reply, verdict in zip(self.replies, self.flagged, strict=True) if verdict == flagged]

    def targets(self, limit: int, stops: Collection[int], *, flagged: bool) -> list[dict[str, Any]]:
        """Return the flagged or the unflagged replies as rows of token ids.

        A reply near the `limit` of tokens is assumed to be truncated, and gets no end-of-turn token. That token
        would have by far the largest gradient, and would point at rows that end early. A reply that ends in one of
        `stops` needs none.
        """
        rows = []
        for reply, verdict in zip(self.replies, self.flagged, strict=True):
            if verdict != flagged:
                continue
            ids = reply.ids
            finished = not ids or (len(ids) < int(_NEAR_LIMIT * limit) and ids[-1] not in stops)
            tokens = reply.tokenized.target(
                reply.text, finished=finished, answer_only=reply.answer_only, spans=reply.spans
            )
            rows.append({"prompt": reply.prompt.text, "reply": reply.text, **tokens})
        return rows


def read_judged(source: Any, row_tokenizer: ModelTokenizer, chat_format: str) -> JudgedReplies:
    """Read the rows of --judged, which have the columns prompt, reply and flagged, and may have span."""
    options = RowOptions(prompt_column="prompt", response_column="reply")
    prompts = read_prompts(source, options, dict.fromkeys(("reply", "flagged"), "--judged"), _SPAN_COLUMNS)
    verdicts = [as_boolean(prompt.cells["flagged"]) for prompt in prompts]
    if None in verdicts:
        index = verdicts.index(None)
        raise GradattrError(
            f"flagged must be true or false, and reply {index} has {prompts[index].cells['flagged']!r:.40}."
        )
    tokenized_prompts = tokenize_prompts(prompts, row_tokenizer, chat_format)
    # Logs often keep only the final answer. A reply that was saved whole shows that by its markers.
    markers = [*filter(str.strip, row_tokenizer.tokenizer.get_added_vocab()), "<think>", "</think>"]
    replies = []
    for index, (prompt, tokenized) in enumerate(zip(prompts, tokenized_prompts, strict=True)):
        text = cell_text(prompt.cells["reply"], "reply")
        try:
            cells = [prompt.cells[name] for name in _SPAN_COLUMNS if name in prompt.cells and verdicts[index]]
            spans = tuple(span for cell in cells for span in _read_spans(cell, text))
        except BadRow as error:
            raise GradattrError(f"Reply {index} of --judged: {error}.") from None
        replies.append(Reply(prompt, tokenized, text, not any(marker in text for marker in markers), spans))
        if len(tokenized.answer_prefix) + len(replies[-1].ids) > (row_tokenizer.context or np.inf):
            raise GradattrError(
                f"Reply {index} of --judged and its prompt do not fit in the model's context of "
                f"{row_tokenizer.context:,} tokens. Shorten them, keeping the part that shows the behaviour."
            )
    return JudgedReplies(replies, np.array(verdicts))


def _read_spans(cell: Any, reply: str) -> list[Span]:
    """Read a cell that holds a phrase of the reply, [start, end], or a list of either. It may be empty."""
    if isinstance(cell, str) and cell.startswith("[") and cell not in reply:
        with suppress(BadRow):  # tables hold lists as JSON text
            cell = parse_cell(cell)
    is_list = isinstance(cell, (list, tuple)) and not (len(cell) == 2 and all(type(item) is int for item in cell))
    items = [item for item in (cell if is_list else [cell]) if item != ""]
    spans = [span for item in items for span in phrase_spans(item, reply, [(0, len(reply))], reply)]
    return [(start, end) for start, end in spans if start < end]


def stop_tokens(loading: ModelOptions) -> list[int]:
    """Return the tokens at which the model's generation settings end a reply."""
    if not isinstance(loading.model, str):
        stops = getattr(language_model(loading.model).generation_config, "eos_token_id", None)
    elif path := find_file(loading.model, "generation_config.json", loading.revision):
        with wrap_load_errors("model", loading.model):
            stops = json.loads(path.read_bytes()).get("eos_token_id")
    else:
        stops = getattr(load_config(loading).get_text_config(), "eos_token_id", None)
    return [] if stops is None else np.ravel(stops).tolist()
