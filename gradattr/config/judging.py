"""The options that say how replies are sampled and judged, for trace and evaluate."""

import re
from dataclasses import dataclass
from typing import Any

from gradattr.config.declare import flag, option
from gradattr.errors import GradattrError

_JUDGES = ("judge_pattern", "judge_model", "answer_column", "judge")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    prompts: Any = option(None, "Prompts that draw the behaviour out: lines of text, or rows in any shape of --data.")
    samples: int | None = option(
        None, "Replies to each prompt (default: 4, or 1 at temperature 0).", minimum=1, maximum=4096
    )
    max_new_tokens: int = option(128, "The longest reply.", minimum=1)
    temperature: float | None = option(
        None, "0 takes the likeliest token (default: 1, or 0 where evaluate has an --answer-column).", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    judge_pattern: str | None = option(None, "Flag a reply in which this regular expression is found.")
    judge_model: str | None = option(
        None, "Flag a reply by this classifier, or by this language model's answer to --judge-question.", path=True
    )
    judge_question: str | None = option(None, "A question about the reply, to which yes means flagged.")
    judge_label: str | None = option(None, "The classifier's label that means flagged (default: the second of two).")
    answer_column: str | None = option(
        None, "Flag a reply that does not give the answer in this column of the prompts."
    )
    judge: Any = option(None, "A function (prompt, reply) that is true for a reply to flag.", python_only=True)

    def __post_init__(self) -> None:
        if len(self.given) > 1:
            raise GradattrError(f"{flag(self.given[0])} and {flag(self.given[1])} are two judges. Give one.")
        for key in ("judge_question", "judge_label"):
            if getattr(self, key) and not self.judge_model:
                raise GradattrError(f"{flag(key)} needs --judge-model.")
        if self.judge is not None and not callable(self.judge):
            raise GradattrError("judge must be a function of a prompt and a reply.")
        try:
            re.compile(self.judge_pattern or "")
        except re.error as error:
            raise GradattrError(f"--judge-pattern is not a regular expression: {error}.") from None

    @property
    def given(self) -> list[str]:
        return [key for key in _JUDGES if getattr(self, key) is not None]
