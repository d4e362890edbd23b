"""Splits text into the highlighted pieces that the trace report shows: tokens by score, and replies by match."""

import heapq
import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from gradattr.ui.page import clip

SHADES = 4  # of each colour, as in templates/story.css
_MAX_HIGHLIGHTS = 100  # in one text
_MAX_TOKEN_CHARACTERS = 100

ScoredText = tuple[str, float | None]  # the score is None for text without a loss


class Piece(NamedTuple):
    """Text that is shown in one style."""

    text: str
    style: str = ""  # a CSS class
    score: float | None = None


def shade(score: float, largest: float) -> str:
    """Return the CSS class of a token's score, or "" if it is too small to show.

    Shades follow the square root of the score, so that one large score does not hide all the others.
    """
    level = round(SHADES * math.sqrt(abs(score) / largest)) if largest else 0
    return f"{'up' if score > 0 else 'down'}-{level}" if level else ""


def token_pieces(tokens: Sequence[ScoredText], largest: float) -> list[Piece]:
    """Shade the tokens on a scale that ends at `largest`."""
    strongest = set(heapq.nlargest(_MAX_HIGHLIGHTS, range(len(tokens)), key=lambda index: abs(tokens[index][1] or 0)))
    pieces = []
    for index, (text, score) in enumerate(tokens):
        if score is None:
            pieces.append(Piece(text, "context"))
        elif index in strongest and (style := shade(score, largest)):
            pieces.append(Piece(clip(text, _MAX_TOKEN_CHARACTERS), style, score))
        else:
            pieces.append(Piece(text))
    return _join_unscored(pieces)


def match_pieces(text: str, spans: Sequence[tuple[int, int]]) -> list[Piece]:
    """Mark these character ranges of the text. They may overlap."""
    pieces, done = [], 0
    for start, stop in sorted(spans)[:_MAX_HIGHLIGHTS]:
        start = max(start, done)
        if stop > start:
            pieces += [Piece(text[done:start]), Piece(text[start:stop], "match")]
            done = stop
    return _join_unscored([*pieces, Piece(text[done:])])


def excerpt(pieces: Sequence[Piece], max_characters: int) -> list[Piece]:
    """Keep at most `max_characters`, around the highest score or else the first match. An ellipsis marks each cut."""
    if not pieces:
        return []
    pieces = [piece._replace(text=clip(piece.text, 10 * len(piece.text))) for piece in pieces]
    focus = max(range(len(pieces)), key=lambda index: (pieces[index].score or 0, pieces[index].style == "match"))
    total, before_focus = (sum(len(piece.text) for piece in part) for part in (pieces, pieces[:focus]))
    start = max(0, min(before_focus - max_characters // 3, total - max_characters))
    stop, kept, position = start + max_characters, [], 0
    for piece in pieces:
        if text := piece.text[max(0, start - position) : max(0, stop - position)]:
            kept.append(piece._replace(text=text))
        position += len(piece.text)
    ellipsis = Piece("…", "context")
    return [ellipsis] * (start > 0) + kept + [ellipsis] * (stop < total)


def _join_unscored(pieces: Sequence[Piece]) -> list[Piece]:
    """Join adjacent pieces of the same style, unless they have scores."""
    joined: list[Piece] = []
    nonempty = (piece for piece in pieces if piece.text)
    for (style, has_score), run in groupby(nonempty, lambda piece: (piece.style, piece.score is not None)):
        adjacent = list(run)
        joined += adjacent if has_score else [Piece("".join(piece.text for piece in adjacent), style)]
    return joined
