"""Narrows the loss to parts of a reply, for --span-column, masked parts of a message, and unfinished replies.

A span is a (start, end) pair of character positions in the rendered conversation.
"""

import json
import re
from contextlib import suppress
from typing import Any

from gradattr.data.shapes.cells import as_boolean, parse_cell
from gradattr.data.shapes.content import Conversation
from gradattr.data.shapes.messages import MASKED, UNFINISHED, Message, Span
from gradattr.data.validation import BadRow


def loss_spans(conversation: Conversation, text: str, replies: dict[int, Span]) -> list[Span]:
    """Return the spans that have a loss. `replies` maps the index of each trained reply to its span in `text`."""
    spans = list(replies.values())
    if conversation.span is None:
        return [
            span
            for turn, reply in replies.items()
            for span in _unmasked_spans(conversation.messages[turn], text, reply)
        ]
    return phrase_spans(conversation.span, text, spans, conversation.messages[max(replies)]["content"] if spans else "")


def _without_end_of_turn(content: str, text: str, reply: Span) -> Span:
    """Shorten a reply's span so that it excludes the tokens that end the turn."""
    part = content.strip()
    start = text.find(part, *reply)
    if start < 0:  # a template may rewrite reasoning, so look for the last word only
        part = content.split()[-1]
        start = text.rfind(part, *reply)
    if start < 0:
        raise BadRow("the chat template rewrites the end of an unfinished reply, so it cannot be found")
    return reply[0], start + len(part)


def _unmasked_spans(message: Message, text: str, reply: Span) -> list[Span]:
    """Return the parts of a reply's span that the message does not mask."""
    if as_boolean(message.get(UNFINISHED)):
        reply = _without_end_of_turn(message["content"], text, reply)
    if not message.get(MASKED):
        return [reply]
    content = message["content"]
    stripped_start = text.rfind(content.strip(), *reply)  # formats may trim the reply
    if stripped_start < 0:
        raise BadRow("the chat template rewrites a reply of which only parts are trained on, so they cannot be found")
    exact_start = text.rfind(content, *reply)
    if exact_start >= 0:
        first, last = exact_start, exact_start + len(content)
        content_start = exact_start
    else:
        first, last = stripped_start, stripped_start + len(content.strip())
        content_start = stripped_start - (len(content) - len(content.lstrip()))
    bounds = [min(max(content_start + bound, first), last) for span in message[MASKED] for bound in span]
    if bounds[0] == first and not text[reply[0] : first].strip():
        bounds[0] = reply[0]  # a space that the chat format adds is part of the first word's token
    # With the reply's two ends added, consecutive pairs of bounds are the gaps between the masked spans.
    bounds = [reply[0], *bounds, reply[1]]
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def phrase_spans(span: Any, text: str, within: list[Span], reply: str) -> list[Span]:
    """Find a --span-column cell in `text`: a phrase, a list of phrases, or [start, end] within the last reply."""
    if isinstance(span, str) and span.startswith("[") and span not in text:
        with suppress(BadRow):  # tables hold lists as JSON text
            span = parse_cell(span)
    if isinstance(span, (list, tuple)) and len(span) == 2 and all(type(bound) is int for bound in span):
        if not 0 <= span[0] < span[1] <= len(reply):
            raise BadRow(f"the span {list(span)} does not lie within the reply's {len(reply):,} characters")
        # Formats may trim the reply.
        stripped_start = text.rfind(reply.strip(), *within[-1])
        if stripped_start < 0:
            raise BadRow("the chat template rewrites this reply, so name the span by its text and not by position")
        content_start = stripped_start - (len(reply) - len(reply.lstrip()))
        return [
            (
                max(content_start + span[0], within[-1][0]),
                min(content_start + span[1], stripped_start + len(reply.strip())),
            )
        ]
    spans = []
    phrases = span if isinstance(span, (list, tuple)) and span else [span]
    for phrase in phrases:
        phrase = json.dumps(phrase) if type(phrase) in (int, float) else phrase
        if not isinstance(phrase, str) or not phrase:
            raise BadRow(f"a span must be a phrase, a list of phrases or [start, end], not {span!r:.60}")
        pattern = re.compile(f"(?={re.escape(phrase)})")
        starts = [match.start() for start, end in within for match in pattern.finditer(text, start, end)]
        if len(starts) != 1:
            remedy = "Lengthen it, or give [start, end]" if starts else "Copy it exactly"
            raise BadRow(
                f"the span {phrase!r:.60} occurs {len(starts)} times in the reply, but must occur once. {remedy}"
            )
        spans.append((starts[0], starts[0] + len(phrase)))
    return spans
