"""`Explanation`, which `Session.explain` and `gradattr explain` return, and its display as text or HTML."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pandas as pd

from gradattr.attribution.ranking import format_score
from gradattr.config.collect import LINEAR_TRANSFORMS
from gradattr.utils.console import printable
from gradattr.utils.text import one_line, render

# Highlights are translucent, so that the text on them is readable on both light and dark pages.
_POSITIVE_RGB, _NEGATIVE_RGB, _MAX_OPACITY = "40,130,240", "240,120,20", 0.65
_LISTED = 6  # how many of the largest shares are listed
_TARGET_CHARACTERS = 240
_CONTEXT_CHARACTERS = 16
_HEADINGS = {
    "token": "Largest shares by ⟦token⟧",
    "layer": "Largest shares by layer",
    "module": "Largest shares by kind of module",
}

NamedShares = list[tuple[str, float]]


class ShownToken(NamedTuple):
    """A token as it is displayed. It includes the shares of preceding tokens that held only part of a character."""

    text: str
    share: float
    labelled: bool


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Explanation:
    """A training row's exact score, split into shares over its tokens and over the model's layers.

    Print it, or show it in a notebook, to see which tokens raise and lower the score.

    Attributes:
        row: The number of the training row.
        metric: "cosine" or "dot".
        score: The exact score.
        layers: A frame with the `share` of each block of the model. The shares sum to `score`.
        modules: The same for each kind of module, such as `mlp.down_proj`.
        predicted: A frame with a line for each token, whose `share` comes from training the model to predict that
            token. Only labelled tokens have a share. The shares sum to `token_score`, or are NaN if the model does not
            support this split.
        tokens: The same frame, with each share at the position where the model reads that token and predicts the next.
            The shares sum to `token_score - unplaced`.
        token_score: Equal to `score`, unless the store's transform is not linear (adam, less or sign). Then it is the
            score of the plain gradient.
        unplaced: The share of parameters whose gradient cannot be split by position.
        transform: The store's gradient transform.
        target: A description of the target.
        by: Which split by token is displayed: "predicted" or "read".

    Example:
        explanation = session.explain(6, prompt="What is 2 + 2?", reply="5")
        explanation.predicted.nlargest(5, "share")
    """

    row: int
    metric: str
    score: float
    layers: pd.DataFrame
    modules: pd.DataFrame
    predicted: pd.DataFrame
    tokens: pd.DataFrame
    token_score: float
    unplaced: float
    transform: str
    target: str
    by: str

    def headline(self) -> str:
        return f"Training row {self.row} has the exact {self.metric} score {format_score(self.score, self.metric)}."

    def legend(self) -> str:
        """Return a sentence that says what the displayed token shares mean."""
        if self._shows_predicted():
            return "A token's share comes from training the model to predict it."
        return "A token's share arises where the model reads it and predicts the next one."

    def shown_tokens(self) -> list[tuple[str, list[ShownToken]]]:
        """Return the tokens of each sequence, under the name "chosen" or "rejected" for a pair, and "" otherwise."""
        table = self.predicted if self._shows_predicted() else self.tokens
        frames = list(table.groupby("side", sort=False)) if "side" in table else [("", table)]
        sequences = []
        for side, frame in frames:
            tokens, share = [], 0.0
            for number, line in enumerate(frame.itertuples(), 1):
                share += line.share
                if line.text or number == len(frame):
                    tokens.append(ShownToken(line.text, share, line.labelled))
                    share = 0.0
            sequences.append((side, tokens))
        return sequences

    def __repr__(self) -> str:
        lines = [self.headline(), f"Target: {one_line(self.target, _TARGET_CHARACTERS)}", *self._caveats()]
        for side, tokens in self.shown_tokens():
            lines.append("")
            if side:
                lines.append(f"{side}:")
            lines.append("".join(token.text for token in tokens).strip())
        lines += ["", self.legend()]
        for kind, shares in _named_shares(self).items():
            lines += ["", _HEADINGS[kind]]
            lines += [f"  {format_score(share, self.metric)}  {name}" for name, share in _largest_shares(shares)]
        return printable("\n".join(lines), keep="\n\t")

    def _repr_html_(self) -> str:
        sequences = self.shown_tokens()
        return render(
            "explanation.html",
            headline=self.headline(),
            target=one_line(self.target, _TARGET_CHARACTERS),
            caveats=self._caveats(),
            meaning=self.legend(),
            sides=sequences,
            peak=max(abs(token.share) for _, tokens in sequences for token in tokens) or 1.0,
            charts={_HEADINGS[kind]: _bars(shares) for kind, shares in _named_shares(self).items()},
            colour=_color,
            number=partial(format_score, metric=self.metric),
        )

    def _shows_predicted(self) -> bool:
        return self.by == "predicted" and bool(self.predicted["share"].notna().all())

    def _caveats(self) -> list[str]:
        caveats = []
        if self.transform not in ("none", *LINEAR_TRANSFORMS):
            caveats.append(
                f"The {self.transform} transform is not linear, so the tokens split the plain gradient's score, "
                f"{format_score(self.token_score, self.metric)}. Layers and modules split the {self.transform} score."
            )
        if self.by == "predicted" and not self._shows_predicted():
            caveats.append(
                "The split by predicted token failed for this model or for lack of memory, so tokens are shown where "
                "they are read. Another attention kernel, such as sdpa, or float32 may allow it."
            )
        if self.unplaced and not self._shows_predicted():
            caveats.append(
                f"No token holds {format_score(self.unplaced, self.metric)} of the score: it comes from parameters "
                "whose gradient cannot be split by position, such as those that need plain autograd."
            )
        return caveats


class Explanations(list[Explanation]):
    """A list of explanations that prints and displays all of them."""

    def __repr__(self) -> str:
        return "\n\n\n".join(map(repr, self))

    def _repr_html_(self) -> str:
        return "<hr>".join(explanation._repr_html_() for explanation in self)


def _named_shares(explanation: Explanation) -> dict[str, NamedShares]:
    """Return the shares of tokens, layers and modules with their names. A token's name includes the text before it."""
    token_shares = []
    for side, tokens in explanation.shown_tokens():
        before = ""
        for token in tokens:
            context = before if len(before) <= _CONTEXT_CHARACTERS else "…" + before[-_CONTEXT_CHARACTERS:]
            marked = f"{side}: {context}⟦{token.text}⟧" if side else f"{context}⟦{token.text}⟧"
            if token.share or token.labelled:
                token_shares.append((printable(marked.replace("\n", "↵")), token.share))
            before += token.text
    frames = [frame for frame in (explanation.layers, explanation.modules) if len(frame)]
    return {"token": token_shares} | {frame.index.name: list(frame["share"].items()) for frame in frames}


def _bars(shares: NamedShares) -> list[tuple[str, float, float]]:
    """Return the largest shares as names, shares and bar lengths from 0 to 1."""
    peak = max(abs(share) for _, share in shares) or 1.0
    bars = [(name, share, abs(share) / peak) for name, share in _largest_shares(shares)]
    if len(bars) < len(shares):  # the last is the sum of the others, whose bar would dwarf the rest
        name, share, _ = bars.pop()
        bars.append((name, share, 0.0))
    return bars


def _largest_shares(shares: NamedShares) -> NamedShares:
    """Return the shares with the largest absolute values, followed by the sum of all others."""
    ranked = sorted(shares, key=lambda item: -abs(item[1]))
    if len(ranked) <= _LISTED + 1:
        return ranked
    return [*ranked[:_LISTED], (f"the other {len(ranked) - _LISTED}", sum(share for _, share in ranked[_LISTED:]))]


def _color(strength: float) -> str:
    """Return the CSS color for a strength from -1 to 1. The square root keeps one large share from hiding the rest."""
    return f"rgba({_POSITIVE_RGB if strength > 0 else _NEGATIVE_RGB},{abs(strength) ** 0.5 * _MAX_OPACITY:.2f})"
