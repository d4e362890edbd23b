"""Rankings as text for a terminal."""

import shutil
from collections.abc import Sequence
from typing import NamedTuple

from gradattr.console import printable

_TITLE_CHARACTERS = 400


class Ranked(NamedTuple):
    """A training row in a ranking. Rows count from 0, and those of a bare array have no text."""

    row: int
    score: float
    text: str


def ranking_lines(title: str, top: Sequence[Ranked], bottom: Sequence[Ranked], metric: str) -> list[str]:
    lines = [one_line(title, _TITLE_CHARACTERS)]
    if not top:
        return [*lines, "  Nothing to rank: this target, or every training row, has no gradient."]
    shown = {item.row for item in top}
    ends = {"most similar": top, "least similar": [item for item in bottom if item.row not in shown]}
    digits = len(str(max(item.row for item in (*top, *bottom))))
    width = max(80, shutil.get_terminal_size((140, 24)).columns)
    for heading, items in ends.items():
        lines += [f"  {heading}"] * bool(items)
        for item in items:
            number = f"{item.score:+.4f}" if metric == "cosine" else f"{item.score:+.3e}"
            start = f"    {number}  row {item.row:<{digits}}  "
            lines.append((start + one_line(item.text, width - len(start) - 1)).rstrip())
    return lines


def one_line(text: str, width: int) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else text[: width - 3] + "..."
