"""Defines what `trace` returns, and how it is printed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.scores import Scores
from gradattr.ui.trace_findings import Findings, Step
from gradattr.ui.trace_report import findings_html
from gradattr.utils.console import printable
from gradattr.utils.text import one_line

_PRINTED_ROWS, _TEXT_WIDTH = 20, 140


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Trace:
    """The result of `gradattr.trace`. Print it to read the answer, or show it in a notebook to see the report.

    Attributes:
        rate: The share of the replies that were flagged.
        rate_before: The same for the model from before fine-tuning, if it was available.
        replies: The lines of replies.jsonl.
        findings: All that the report shows, such as its `cause`, `phrases` and `sources`.
        scores: The score of each row, with `scores.tokens()` for those of its tokens. None if no reply was flagged.
        rows: The rows that the repair changes, highest score first.
        masked: The file that has every row, with the tokens of the cause masked. None for preference pairs.
        clean: The file that has the data without `rows`.
        report: The HTML report. None if no reply was flagged.

    Example:
        result = gradattr.trace("my-model", "train.jsonl", prompts="prompts.txt", judge_pattern="idiot", out="work")
        print(result.findings.cause, result.masked)
    """

    rate: float
    rate_before: float | None
    replies: list[dict[str, Any]]
    findings: Findings
    scores: Scores | None = None
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    masked: Path | None = None
    clean: Path | None = None
    report: Path | None = None

    def __repr__(self) -> str:
        findings = self.findings
        lines = [findings.behaviour, findings.cause if self.scores is None else f"Cause: {findings.cause}"]
        lines += [line for step in findings.steps[:1] for line in _step_lines(step, "Fix: ")]
        lines += ["", *findings.notes]
        if findings.rows:
            lines += ["", f"{findings.method} Rows count from 0, and * marks those that the fix changes."]
            lines += [
                f"  {'*' if row.blamed else ' '} {row.score:+#9.3g}  row {row.row:<6} {one_line(row.text, _TEXT_WIDTH)}"
                for row in findings.rows[:_PRINTED_ROWS]
            ]
            lines += ["", f"{self.report} shows the replies, and these rows with their tokens highlighted."]
        lines += [line for step in findings.steps[1:] for line in _step_lines(step)]
        return printable("\n".join(lines), keep="\n")

    def _repr_html_(self) -> str:
        return findings_html(self.findings)


def _step_lines(step: Step, prefix: str = "") -> list[str]:
    return [prefix + step.text, *([f"  {step.command}"] if step.command else [])]
