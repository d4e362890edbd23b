"""An explanation as HTML for notebooks, and as text for a terminal."""

import html
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from gradattr.console import printable
from gradattr.options.collect import LINEAR_TRANSFORMS
from gradattr.scoring.listing import one_line

if TYPE_CHECKING:
    from gradattr.explaining.explanation import Explanation

# Translucent, under the theme's own text colour, so that they read on light and dark pages.
_RAISES, _LOWERS, _STRONGEST = "40,130,240", "240,120,20", 0.65
_LISTED = 6
_TARGET_CHARACTERS = 240
_CONTEXT_CHARACTERS = 16
_CELL = "padding:1px 0.6em 1px 0;border:0;text-align:left;vertical-align:middle"
_MEANING = "A token's share arises where the model reads it and predicts the next one."
_HEADINGS = {
    "token": "Largest shares by ⟦token⟧",
    "layer": "Largest shares by layer",
    "module": "Largest shares by kind of module",
}

Shares = list[tuple[str, float]]


class _Word(NamedTuple):
    """A token, with those before it that held only part of a character."""

    text: str
    share: float
    labelled: bool


def as_text(why: "Explanation", transform: str, target: str) -> str:
    lines = [_headline(why), f"Target: {one_line(target, _TARGET_CHARACTERS)}", *_caveats(why, transform)]
    for side, words in _sides(why.tokens):
        lines += ["", *[f"{side}:"] * bool(side), "".join(word.text for word in words).strip()]
    lines += ["", _MEANING]
    for title, shares in _splits(why).items():
        lines += ["", _HEADINGS[title]]
        lines += [f"  {_number(share, why)}  {name}" for name, share in _largest(shares)]
    return printable("\n".join(lines), keep="\n\t")


def as_html(why: "Explanation", transform: str, target: str) -> str:
    sides = list(_sides(why.tokens))
    peak = max(abs(word.share) for _, words in sides for word in words) or 1.0
    parts = [
        f"<div><b>{_escaped(_headline(why))}</b></div>",
        f"<div>Target: {_escaped(one_line(target, _TARGET_CHARACTERS))}</div>",
        *(f"<div><i>{_escaped(caveat)}</i></div>" for caveat in _caveats(why, transform)),
    ]
    for side, words in sides:
        parts.append(
            '<div dir="auto" style="white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;line-height:1.7;'
            'margin:0.6em 0;padding:0.6em;border:1px solid rgba(128,128,128,0.4);border-radius:4px">'
            + f"<b>{side}</b><br>" * bool(side)
            + "".join(_highlighted(word, peak, why) for word in words)
            + "</div>"
        )
    parts.append(
        f'<div style="font-size:0.9em"><span style="background:{_colour(1)}">Blue</span> raises the score and '
        f'<span style="background:{_colour(-1)}">orange</span> lowers it, by at most {_number(peak, why)[1:]} here. '
        f"{_MEANING} Underlined tokens carry the loss.</div>"
    )
    bars = "".join(_bars(title, shares, why) for title, shares in _splits(why).items())
    parts.append(
        f'<div style="display:flex;flex-wrap:wrap;align-items:start;gap:0.6em 2em;margin-top:0.8em">{bars}</div>'
    )
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:62em">{"".join(parts)}</div>'


def _headline(why: "Explanation") -> str:
    return f"Training row {why.row} has the exact {why.metric} score {_number(why.score, why)}."


def _caveats(why: "Explanation", transform: str) -> list[str]:
    caveats = []
    if transform not in ("none", *LINEAR_TRANSFORMS):
        caveats.append(
            f"The {transform} transform is not linear, so the tokens split the plain gradient's score, "
            f"{_number(why.token_score, why)}. Layers and modules split the {transform} score."
        )
    if why.unplaced:
        caveats.append(
            f"No token holds {_number(why.unplaced, why)} of the score: it comes from parameters whose gradient "
            "cannot be split by position, such as those that need plain autograd."
        )
    return caveats


def _sides(tokens: pd.DataFrame) -> Iterator[tuple[str, list[_Word]]]:
    for side, own in tokens.groupby("side", sort=False) if "side" in tokens else [("", tokens)]:
        words, carried = [], 0.0
        for at, (text, share, labelled) in enumerate(zip(own["text"], own["share"], own["labelled"], strict=True), 1):
            carried += share
            if text or at == len(own):
                words.append(_Word(text, carried, labelled))
                carried = 0.0
        yield side, words


def _highlighted(word: _Word, peak: float, why: "Explanation") -> str:
    style = f"background:{_colour(word.share / peak)}" + ";border-bottom:1px solid" * bool(word.labelled)
    # A line end has no width to colour.
    text = _escaped(word.text).replace("\n", "↵<br>")
    return f'<span title="{_number(word.share, why)}" style="{style}">{text}</span>'


def _splits(why: "Explanation") -> dict[str, Shares]:
    """A token is named with the text before it."""
    tokens = []
    for side, words in _sides(why.tokens):
        before = ""
        for word in words:
            context = "…" * (len(before) > _CONTEXT_CHARACTERS) + before[-_CONTEXT_CHARACTERS:]
            marked = f"{side}: " * bool(side) + f"{context}⟦{word.text}⟧"
            tokens.append((printable(marked.replace("\n", "↵")), word.share))
            before += word.text
    return {"token": tokens} | {frame.index.name: list(frame["share"].items()) for frame in (why.layers, why.modules)}


def _bars(title: str, shares: Shares, why: "Explanation") -> str:
    """A table, which still reads where styles are stripped."""
    listed, peak = _largest(shares), max(abs(share) for _, share in shares) or 1.0
    rows = [f'<tr style="background:none"><th colspan="3" style="{_CELL}">{_HEADINGS[title]}</th></tr>']
    for at, (name, share) in enumerate(listed):
        # The sum of the others gets no bar, which would dwarf the rest.
        width = 0 if at == _LISTED < len(shares) - 1 else 3 * abs(share) / peak
        bar = f'<div style="height:0.8em;width:{width:.2f}em;background:{_colour(1 if share > 0 else -1)}"></div>'
        cells = "".join(f'<td style="{_CELL}">{cell}</td>' for cell in (_escaped(name), _number(share, why), bar))
        rows.append(f'<tr style="background:none">{cells}</tr>')
    style = "font-size:0.9em;color:inherit;table-layout:auto;margin:0;border:0;font-variant-numeric:tabular-nums"
    return f'<table style="{style}">{"".join(rows)}</table>'


def _largest(shares: Shares) -> Shares:
    ranked = sorted(shares, key=lambda item: -abs(item[1]))
    if len(ranked) <= _LISTED + 1:
        return ranked
    return [*ranked[:_LISTED], (f"the other {len(ranked) - _LISTED}", sum(share for _, share in ranked[_LISTED:]))]


def _colour(strength: float) -> str:
    """By the square root, or one large share, often the first token's, would leave all others blank."""
    return f"rgba({_RAISES if strength > 0 else _LOWERS},{abs(strength) ** 0.5 * _STRONGEST:.2f})"


def _number(value: float, why: "Explanation") -> str:
    return format(value, "+.4f" if why.metric == "cosine" else "+.3e")


def _escaped(text: str) -> str:
    """Notebooks typeset what lies between TeX's delimiters, unless those stand in elements of their own."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(printable(text, keep="\n\t")))
