"""The options that say how replies are sampled and judged, for trace and evaluate."""

import re
from dataclasses import dataclass
from typing import Any

from gradattr.config.declare import flag, option
from gradattr.errors import GradattrError

# The options that each choose a judge. The judges themselves are in evaluation/sampling/judges.py.
_JUDGES = ("judge_pattern", "judge_model", "answer_column", "judge")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """These options decide which replies are sampled."""

    prompts: Any = option(
        None,
        "Prompts that bring out the behaviour. Give a text file with one on each line, or rows in any format that "
        "--data accepts.",
    )
    samples: int | None = option(
        None,
        "The number of replies to sample for each prompt. The default is 4, or 1 at temperature 0.",
        minimum=1,
        maximum=4096,
    )
    max_new_tokens: int = option(128, "The most tokens in a sampled reply.", minimum=1)
    temperature: float | None = option(
        None,
        "The sampling temperature. 0 always takes the likeliest token. The default is 1, except that evaluate uses "
        "0 with --answer-column.",
        minimum=0,
    )


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    """These options choose the judge, which flags the replies that show the behaviour."""

    judge_pattern: str | None = option(None, "Flag each reply that contains a match of this regular expression.")
    judge_model: str | None = option(
        None,
        "Flag replies with this model. It is either a classifier, or a language model that answers --judge-question.",
        path=True,
    )
    judge_question: str | None = option(
        None, "A yes-or-no question that --judge-model is asked about each reply. Yes flags the reply."
    )
    judge_label: str | None = option(
        None, "The label of a classifier judge that flags a reply. If it has two labels, the default is the second."
    )
    answer_column: str | None = option(
        None, "The column of the prompts that holds the correct answer. Each reply that does not give it is flagged."
    )
    judge: Any = option(
        None, "A function that takes a prompt and a reply, and returns True to flag the reply.", python_only=True
    )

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
        """The names of the judge options that are set. Valid options have at most one."""
        return [key for key in _JUDGES if getattr(self, key) is not None]
