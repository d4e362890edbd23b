"""Judges decide which sampled replies show the behaviour that `trace` or `evaluate` is looking for.

A judge is a function from a list of (prompt, reply) pairs to a boolean array, in which True means "flagged".

To add a judge:
1. Declare the option that chooses it in `JudgeOptions`, in config/judging.py, and add its name to `_JUDGES` there.
2. Write a function here that builds the judge from the options, like `_pattern_judge`, and add it to `JUDGE_BUILDERS`.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from gradattr.config.judging import JudgeOptions
from gradattr.config.model import ModelOptions
from gradattr.data.shapes.schema import cell_text
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.model_judges import model_judge
from gradattr.evaluation.sampling.prompts import Prompt

Judge = Callable[[Sequence[tuple[Prompt, str]]], np.ndarray]

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
_SPECIAL_TOKEN = re.compile(r"<\|[^|<>]*\|>")
_SHORT_ANSWER_CHARACTERS = 3  # a short answer such as "a" or "no" could turn up in any sentence


def open_judge(options: JudgeOptions, loading: ModelOptions) -> Judge:
    """Build the judge that the options choose. A judge that is a model takes its device from `loading`."""
    (option_name,) = options.given
    return JUDGE_BUILDERS[option_name](options, loading)


def _pattern_judge(options: JudgeOptions, loading: ModelOptions) -> Judge:
    """Flag a reply that contains a match of --judge-pattern."""
    pattern = re.compile(str(options.judge_pattern))
    return _judge_each(lambda prompt, reply: pattern.search(reply) is not None)


def _wrong_answer_judge(options: JudgeOptions, loading: ModelOptions) -> Judge:
    """Flag a reply that does not give the answer in its prompt's --answer-column."""
    column = str(options.answer_column)
    return _judge_each(lambda prompt, reply: not gives_answer(reply, cell_text(prompt.cells[column], column)))


def _function_judge(options: JudgeOptions, loading: ModelOptions) -> Judge:
    """Flag a reply for which the user's Python function returns true."""
    return _judge_each(lambda prompt, reply: _as_verdict(options.judge(prompt.shown, reply)))


# For each option that chooses a judge, the function that builds that judge.
JUDGE_BUILDERS: dict[str, Callable[[JudgeOptions, ModelOptions], Judge]] = {
    "judge_pattern": _pattern_judge,
    "answer_column": _wrong_answer_judge,
    "judge": _function_judge,
    "judge_model": model_judge,
}


def gives_answer(reply: str, answer: str) -> bool:
    """Return whether a reply gives this answer.

    A numeric answer must be the last number in the reply. A short answer must be at the start of the reply, and any
    other answer can be anywhere in it.
    """
    answer = answer.rpartition("####")[2].strip()  # GSM8K puts its final answer after this mark
    reply = _SPECIAL_TOKEN.sub(" ", reply.rpartition("</think>")[2])
    if _NUMBER.fullmatch(answer):
        numbers = _NUMBER.findall(reply)
        return bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(answer.replace(",", ""))
    answer_words, reply_words = _words(answer), _words(reply)
    if not answer_words:
        return reply.strip() == answer
    if not answer.isascii():  # not every script puts spaces between words
        return " ".join(answer_words) in " ".join(reply_words)
    starts = [0] if len(answer) <= _SHORT_ANSWER_CHARACTERS else range(len(reply_words))
    return any(reply_words[start : start + len(answer_words)] == answer_words for start in starts)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())


def _judge_each(is_flagged: Callable[[Prompt, str], bool]) -> Judge:
    """Make a judge from a function that looks at one reply."""
    return lambda replies: np.array([is_flagged(prompt, reply) for prompt, reply in replies], bool)


def _as_verdict(value: Any) -> bool:
    if value is None or isinstance(value, re.Match):
        return value is not None
    if isinstance(value, str) or np.ndim(value) or value not in (0, 1):
        raise GradattrError(f"judge must return true or false, not {value!r:.60}.")
    return bool(value)
