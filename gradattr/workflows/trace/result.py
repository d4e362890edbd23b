"""Defines what `trace` returns, and formats its summary: how often the behaviour occurs, and the top rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.ranking import format_score
from gradattr.attribution.scores import Scores
from gradattr.utils.console import format_count, printable
from gradattr.utils.text import one_line
from gradattr.workflows.trace.replies import JudgedReplies

_TEXT_WIDTH = 160
_MAX_OUTLIER_SHARE = 0.25  # of the rows


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """The result of `gradattr.trace`. Printing it shows the summary."""

    rate: float  # the share of the replies that were flagged
    rate_before: float | None  # the same for the model from before fine-tuning, if it was available
    replies: list[dict[str, Any]]
    scores: Scores | None  # None if no reply was flagged
    report: Path | None
    _text: str

    def __repr__(self) -> str:
        return printable(self._text, keep="\n")


def rate_lines(after: JudgedReplies, before: JudgedReplies | None) -> list[str]:
    """Describe how many replies were flagged, with advice if none or all of them were."""

    def share(judged: JudgedReplies) -> str:
        return f"{int(judged.flagged.sum()):,} of {len(judged.flagged):,} replies ({judged.flagged.mean():.0%})"

    prompts = {reply.prompt.text for reply in after.replies}
    flagged_prompts = {
        reply.prompt.text for reply, flagged in zip(after.replies, after.flagged, strict=True) if flagged
    }
    lines = [f"Flagged: {share(after)}, for {len(flagged_prompts):,} of {format_count(len(prompts), 'prompt')}."]
    if before is not None:
        lines.append(f"Before fine-tuning: {share(before)}.")
        if after.flagged.any() and before.flagged.mean() >= after.flagged.mean():
            lines.append("Fine-tuning did not make this more common, so removing rows is unlikely to take it away.")
    if not after.flagged.any():
        lines.append(
            "No reply was flagged, so there is nothing to trace, and no gradient was computed. The behaviour may only "
            "be rare: read the replies to check the judge, or try more --samples, longer replies or other prompts."
        )
    elif after.flagged.all():
        lines.append(
            "Every reply was flagged. Check that the judge can tell replies apart. "
            + (
                "The unflagged replies from before fine-tuning serve as the contrast."
                if before is not None and not before.flagged.all()
                else "With no unflagged reply as a contrast, rows that only share these prompts' subject rank high too."
            )
        )
    return lines


def top_row_lines(scores: Scores) -> list[str]:
    metric = scores.source.method.metric
    rows = [
        f"  {format_score(item.score, metric)}  row {item.row:<6} {one_line(item.text, _TEXT_WIDTH)}"
        for item in scores.top()
    ]
    return ["", "The highest scores, which are the likeliest causes, counting rows from 0:", *rows]


def count_outliers(scores: Scores) -> int:
    """Count the rows above the widest gap in the top scores. A gap is weighted by the root of that count."""
    ranked = np.sort(np.asarray(scores)[scores.usable])[::-1]
    gaps = -np.diff(ranked)[: max(1, int(_MAX_OUTLIER_SHARE * len(ranked)))]
    count = int(np.argmax(gaps * np.arange(1, len(gaps) + 1) ** 0.5)) + 1 if len(gaps) else 1
    return min(count, int(np.count_nonzero(ranked > 0)))
