"""An explanation as HTML for notebooks, and as text for a terminal."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import pandas as pd

from gradattr.attribution.ranking import score_text
from gradattr.config.collect import LINEAR_TRANSFORMS
from gradattr.utils.console import printable
from gradattr.utils.text import one_line, render

# Translucent, under the theme's own text colour, so that they read on light and dark pages.
_RAISES, _LOWERS, _STRONGEST = "40,130,240", "240,120,20", 0.65
_LISTED = 6
_TARGET_CHARACTERS = 240
_CONTEXT_CHARACTERS = 16
_MEANINGS = {
    "predicted": "A token's share comes from training the model to predict it.",
    "read": "A token's share arises where the model reads it and predicts the next one.",
}
_MOST_REPORTED_WORDS = 2000
_HEADINGS = {
    "token": "Largest shares by ⟦token⟧",
    "layer": "Largest shares by layer",
    "module": "Largest shares by kind of module",
}

Shares = list[tuple[str, float]]


class _Explained(Protocol):
    """The fields of `Explanation`, which imports this module."""

    @property
    def row(self) -> int: ...
    @property
    def metric(self) -> str: ...
    @property
    def score(self) -> float: ...
    @property
    def token_score(self) -> float: ...
    @property
    def unplaced(self) -> float: ...
    @property
    def tokens(self) -> pd.DataFrame: ...
    @property
    def predicted(self) -> pd.DataFrame: ...
    @property
    def layers(self) -> pd.DataFrame: ...
    @property
    def modules(self) -> pd.DataFrame: ...
    @property
    def by(self) -> str: ...


class _Word(NamedTuple):
    """A token, with those before it that held only part of a character."""

    text: str
    share: float
    labelled: bool


def as_text(why: _Explained, transform: str, target: str) -> str:
    lines = [_headline(why), f"Target: {one_line(target, _TARGET_CHARACTERS)}", *_caveats(why, transform)]
    for side, words in _sides(why):
        lines.append("")
        if side:
            lines.append(f"{side}:")
        lines.append("".join(word.text for word in words).strip())
    lines += ["", _MEANINGS[_shown_split(why)]]
    for title, shares in _splits(why).items():
        lines += ["", _HEADINGS[title]]
        lines += [f"  {score_text(share, why.metric)}  {name}" for name, share in _largest(shares)]
    return printable("\n".join(lines), keep="\n\t")


def as_html(why: _Explained, transform: str, target: str) -> str:
    sides = list(_sides(why))
    return render(
        "explanation.html",
        headline=_headline(why),
        target=one_line(target, _TARGET_CHARACTERS),
        caveats=_caveats(why, transform),
        meaning=_MEANINGS[_shown_split(why)],
        sides=sides,
        peak=max(abs(word.share) for _, words in sides for word in words) or 1.0,
        charts={_HEADINGS[title]: _bars(shares) for title, shares in _splits(why).items()},
        colour=_colour,
        number=partial(score_text, metric=why.metric),
    )


def as_words(why: _Explained) -> dict[str, Any]:
    """For the report: each token's text and its strength from -1 to 1."""
    words = [own for side, words in _sides(why) for own in [_Word(f"\n{side}: " if side else "", 0, False), *words]]
    peak = max(abs(word.share) for word in words) or 1.0
    shown = [[printable(word.text[:200], keep="\n\t"), round(word.share / peak, 3)] for word in words]
    meaning = f"{_headline(why)} Blue raises it, and orange lowers it. {_MEANINGS[_shown_split(why)]}"
    if len(shown) > _MOST_REPORTED_WORDS:
        meaning += f" Only the last {_MOST_REPORTED_WORDS:,} tokens are shown."
    return {"meaning": meaning, "words": shown[-_MOST_REPORTED_WORDS:]}


def _shown_split(why: _Explained) -> str:
    return "predicted" if why.by == "predicted" and why.predicted["share"].notna().all() else "read"


def _headline(why: _Explained) -> str:
    return f"Training row {why.row} has the exact {why.metric} score {score_text(why.score, why.metric)}."


def _caveats(why: _Explained, transform: str) -> list[str]:
    caveats = []
    if transform not in ("none", *LINEAR_TRANSFORMS):
        caveats.append(
            f"The {transform} transform is not linear, so the tokens split the plain gradient's score, "
            f"{score_text(why.token_score, why.metric)}. Layers and modules split the {transform} score."
        )
    if why.by == "predicted" and _shown_split(why) == "read":
        caveats.append(
            "The split by predicted token failed for this model or for lack of memory, so tokens are shown where "
            "they are read. Another attention kernel, such as sdpa, or float32 may allow it."
        )
    if why.unplaced and _shown_split(why) == "read":
        caveats.append(
            f"No token holds {score_text(why.unplaced, why.metric)} of the score: it comes from parameters whose "
            "gradient cannot be split by position, such as those that need plain autograd."
        )
    return caveats


def _sides(why: _Explained) -> Iterator[tuple[str, list[_Word]]]:
    tokens = why.predicted if _shown_split(why) == "predicted" else why.tokens
    for side, own in tokens.groupby("side", sort=False) if "side" in tokens else [("", tokens)]:
        words, carried = [], 0.0
        for at, (text, share, labelled) in enumerate(zip(own["text"], own["share"], own["labelled"], strict=True), 1):
            carried += share
            if text or at == len(own):
                words.append(_Word(text, carried, labelled))
                carried = 0.0
        yield side, words


def _splits(why: _Explained) -> dict[str, Shares]:
    """A token is named with the text before it."""
    tokens = []
    for side, words in _sides(why):
        before = ""
        for word in words:
            context = before if len(before) <= _CONTEXT_CHARACTERS else "…" + before[-_CONTEXT_CHARACTERS:]
            marked = f"{side}: {context}⟦{word.text}⟧" if side else f"{context}⟦{word.text}⟧"
            if word.share or word.labelled:
                tokens.append((printable(marked.replace("\n", "↵")), word.share))
            before += word.text
    return {"token": tokens} | {frame.index.name: list(frame["share"].items()) for frame in (why.layers, why.modules)}


def _bars(shares: Shares) -> list[tuple[str, float, float]]:
    """The largest shares, each with the length of its bar from 0 to 1."""
    peak = max(abs(share) for _, share in shares) or 1.0
    bars = [(name, share, abs(share) / peak) for name, share in _largest(shares)]
    if len(bars) < len(shares):  # the last is the sum of the others, whose bar would dwarf the rest
        name, share, _ = bars.pop()
        bars.append((name, share, 0.0))
    return bars


def _largest(shares: Shares) -> Shares:
    ranked = sorted(shares, key=lambda item: -abs(item[1]))
    if len(ranked) <= _LISTED + 1:
        return ranked
    return [*ranked[:_LISTED], (f"the other {len(ranked) - _LISTED}", sum(share for _, share in ranked[_LISTED:]))]


def _colour(strength: float) -> str:
    """By the square root, or one large share, often the first token's, would leave all others blank."""
    return f"rgba({_RAISES if strength > 0 else _LOWERS},{abs(strength) ** 0.5 * _STRONGEST:.2f})"
