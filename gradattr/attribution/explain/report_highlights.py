"""Converts an `Explanation` into the JSON from which the HTML report of `trace` highlights a row's tokens."""

from typing import Any

from gradattr.attribution.explain.explanation import Explanation, ShownToken
from gradattr.utils.console import printable

_MAX_TOKENS = 2000
_MAX_TOKEN_CHARACTERS = 200


def report_highlights(explanation: Explanation) -> dict[str, Any]:
    """Return a caption as "meaning", and as "words" each token's text with its strength from -1 to 1."""
    tokens = []
    for side, sequence in explanation.shown_tokens():
        tokens.append(ShownToken(f"\n{side}: " if side else "", 0, False))
        tokens += sequence
    peak = max(abs(token.share) for token in tokens) or 1.0
    words = [
        [printable(token.text[:_MAX_TOKEN_CHARACTERS], keep="\n\t"), round(token.share / peak, 3)]
        for token in tokens[-_MAX_TOKENS:]
    ]
    caption = f"{explanation.headline()} Blue raises it, and orange lowers it. {explanation.legend()}"
    if len(tokens) > _MAX_TOKENS:
        caption += f" Only the last {_MAX_TOKENS:,} tokens are shown."
    return {"meaning": caption, "words": words}
