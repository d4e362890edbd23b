"""Rankings as text for a terminal."""

import math
import shutil
from collections.abc import Sequence

import numpy as np

from gradattr.console import counted, printable
from gradattr.scoring.noise import largest_of
from gradattr.scoring.ranking import Ranked
from gradattr.scoring.source import ScoreSource

_TITLE_CHARACTERS = 400


def opening_lines(source: ScoreSource, empty: int, noisy: bool) -> list[str]:
    method, checkpoints = source.method, sum(map(bool, source.method.checkpoint_weights))
    against = f" against {counted(len(source.usable_targets), 'target')}" if source.targets else ""
    shares = ", ".join(f"{weight:.3g}" for weight in method.checkpoint_weights)
    meaning = "training on the row lowers the target's loss more" if source.targets else "the row is more unusual"
    lines = [
        f"{method.metric.capitalize()} scores of {counted(source.train.count, 'training row')}{against}, "
        f"from {counted(method.dim, 'dimension')}"
        + (f" at {counted(checkpoints, 'checkpoint')} (weights {shares})" * (len(method.checkpoint_weights) > 1))
        + ".",
        f"Higher means that {meaning}. Rows count from 0.",
    ]
    if source.exact is not False:
        which = "All scores" if source.exact is True else "Scores marked exact"
        lines.append(f"{which} come from the whole gradients, with no projection.")
    if noisy:
        lines.append(error_legend(source))
    if len(method.weights) > 1:
        lines.append("In brackets stands each TARGET's own score, before its weight.")
    if empty:
        lines.append(f"Not ranked: {counted(empty, 'training row')} with no gradient.")
    return lines


def titles(source: ScoreSource) -> list[str]:
    """One for each column."""
    method, sides = source.method, source.targets
    if not sides:
        return [f"All rows of {source.train.name}"]
    if method.aggregate:
        terms = [
            f"{method.aggregate} over {side.name}" + f" by {method.group_by}" * bool(method.group_by) for side in sides
        ]
        if method.weights != (1.0,):
            terms = [f"{weight:+g} x {term}" for weight, term in zip(method.weights, terms, strict=True)]
        return ["All targets: " + " ".join(terms)]
    return [
        f"Target {row}" + (f" of {side.name}" if len(sides) > 1 else "") + (f": {text}" if text else "")
        for side in sides
        for row, text in enumerate(side.texts(np.arange(side.count)))
    ]


def ranking_lines(title: str, top: Sequence[Ranked], bottom: Sequence[Ranked], metric: str) -> list[str]:
    lines = [one_line(title, _TITLE_CHARACTERS)]
    if not top:
        return [*lines, "  Nothing to rank: this target, or every training row, has no gradient."]
    shown = {item.row for item in top}
    headings = ("highest", "lowest") if "influence" in metric else ("most similar", "least similar")
    digits = len(str(max(item.row for item in (*top, *bottom))))
    width = max(80, shutil.get_terminal_size((140, 24)).columns)
    for heading, items in zip(headings, (top, [item for item in bottom if item.row not in shown]), strict=True):
        lines += [f"  {heading}"] * bool(items)
        for item in items:
            start = f"    {_numbers(item, metric)}  row {item.row:<{digits}}  "
            lines.append((start + one_line(item.text, max(20, width - len(start) - 1))).rstrip())
    return lines


def noise_lines(top: Sequence[Ranked], ranked: int) -> list[str]:
    """What the noise means for the top of a ranking among this many rows."""
    if not top or top[0].error is None:
        return []
    first, error = top[0], top[0].error
    if abs(first.score) < largest_of(2 * ranked) * error:
        return [
            f"  The top is within the noise: among {counted(ranked, 'row')}, noise alone can give such a score.",
            "  --exact, or a larger --proj-dim, would show whether any row stands out.",
        ]
    if any(first.score - item.score < 2 * math.hypot(error, item.error or 0) for item in top[1:]):
        return ["  The first place is within the noise: another seed of the projection could put another row there."]
    return []


def one_line(text: str, width: int) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else text[: width - 3] + "..."


def score_text(score: float, metric: str) -> str:
    return format(score, "+.4f" if metric == "cosine" else "+.3e")


def error_text(error: float | None, metric: str) -> str:
    if not error:
        return "" if error is None else "exact"
    return "±" + format(error, ".4f" if metric == "cosine" else ".1e")


def error_legend(source: ScoreSource) -> str:
    cause = "the projection and the store's rounding add" if source.rounding else "the projection adds"
    return f"After ± stands the standard error that {cause}."


def _numbers(item: Ranked, metric: str) -> str:
    text = score_text(item.score, metric)
    if item.error is not None:
        text += " " + error_text(item.error, metric).ljust(len(error_text(1, metric)))
    return text + (f"  [{' '.join(score_text(score, metric) for score in item.by_set)}]" if item.by_set else "")
