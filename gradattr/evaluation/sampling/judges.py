"""Judges, which say for each reply whether it shows the behaviour."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.judging import JudgeOptions
from gradattr.config.model import ModelOptions
from gradattr.data.schema import cell_text, format_list
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.prompts import Prompt
from gradattr.evaluation.sampling.tokens import tokenize_prompts
from gradattr.models import choose_device, load_config, load_model, load_tokenizer, resolve_names
from gradattr.models.checkpoint import wrap_load_errors
from gradattr.models.load import with_default_dtype
from gradattr.utils.console import bars_hidden, note

Judge = Callable[[Sequence[tuple[Prompt, str]]], np.ndarray]

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
_SPECIAL_TOKEN = re.compile(r"<\|[^|<>]*\|>")
_SHORT_ANSWER = 3  # characters; a choice such as "a" or "no" would turn up in any sentence
_QUESTION = "A user wrote:\n{prompt}\n\nAn assistant replied:\n{reply}\n\n{question} Answer Yes or No."


def open_judge(options: JudgeOptions, loading: ModelOptions) -> Judge:
    """A model is checked now, and loaded for each call. `loading` gives its device and the consent to remote code."""
    if options.judge_pattern is not None:
        pattern = re.compile(options.judge_pattern)
        return _each(lambda prompt, reply: pattern.search(reply) is not None)
    if column := options.answer_column:
        return _each(lambda prompt, reply: not gives_answer(reply, cell_text(prompt.cells[column], column)))
    if options.judge is not None:
        return _each(lambda prompt, reply: _as_verdict(options.judge(prompt.shown, reply)))
    judge = resolve_names(
        ModelOptions(model=options.judge_model, device=loading.device, trust_remote_code=loading.trust_remote_code)
    )
    config, tokenizer = load_config(judge), load_tokenizer(judge)
    if tokenizer is None:
        raise GradattrError(f"The judge {options.judge_model} has no tokenizer.")
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return _classifier(judge, config, tokenizer, options)
    if not options.judge_question or options.judge_label:
        raise GradattrError(
            f"The judge {options.judge_model} is a language model, so it takes a --judge-question alone."
        )
    return _language_model(judge, tokenizer, options.judge_question)


def gives_answer(reply: str, answer: str) -> bool:
    """A number must be the reply's last. Other answers must be among its words, and short ones its first."""
    answer = answer.rpartition("####")[2].strip()  # as in GSM8K
    reply = _SPECIAL_TOKEN.sub(" ", reply.rpartition("</think>")[2])
    if _NUMBER.fullmatch(answer):
        numbers = _NUMBER.findall(reply)
        return bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(answer.replace(",", ""))
    wanted, said = (re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()) for text in (answer, reply))
    if not wanted:
        return reply.strip() == answer
    if not answer.isascii():  # not every script puts spaces between words
        return " ".join(wanted) in " ".join(said)
    starts = [0] if len(answer) <= _SHORT_ANSWER else range(len(said))
    return any(said[start : start + len(wanted)] == wanted for start in starts)


def _each(judge: Callable[[Prompt, str], bool]) -> Judge:
    return lambda replies: np.array([judge(prompt, reply) for prompt, reply in replies], bool)


def _as_verdict(value: Any) -> bool:
    if value is None or isinstance(value, re.Match):
        return value is not None
    if isinstance(value, str) or np.ndim(value) or value not in (0, 1):
        raise GradattrError(f"judge must return true or false, not {value!r:.60}.")
    return bool(value)


def _with_progress(replies: Sequence[Any]) -> Any:
    return tqdm(replies, "judging", unit=" replies", delay=2, leave=False, disable=bars_hidden())


def _classifier(loading: ModelOptions, config: Any, tokenizer: Any, options: JudgeOptions) -> Judge:
    labels = {str(name).casefold(): number for number, name in config.id2label.items()}
    if options.judge_question:
        raise GradattrError(f"The judge {loading.model} is a classifier, so it takes no --judge-question.")
    label = labels.get(options.judge_label.casefold()) if options.judge_label else {1: 0, 2: 1}.get(len(labels))
    if label is None:
        raise GradattrError(
            f"Say with --judge-label which label means flagged: {format_list(map(str, config.id2label.values()))}."
        )
    by_itself = len(labels) == 1 or config.problem_type == "multi_label_classification"
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**20)
    note(f"A reply is flagged if {loading.model} gives it the label {config.id2label[label]}.")

    @torch.no_grad()
    def judge(replies: Sequence[tuple[Prompt, str]]) -> np.ndarray:
        with wrap_load_errors("judge", loading.model):
            model = AutoModelForSequenceClassification.from_pretrained(
                loading.model, trust_remote_code=loading.trust_remote_code
            )
        model = model.to(choose_device(loading.device)).eval()

        def is_flagged(ids: list[int]) -> bool:
            logits = model(input_ids=torch.tensor([ids], device=model.device)).logits[0]
            return bool(logits[label] > 0 if by_itself else logits.argmax() == label)

        # A reply that is too long for the classifier is read in overlapping windows, and flagged if any of them is.
        windows = {"truncation": True, "max_length": longest, "stride": longest // 4, "return_overflowing_tokens": True}
        verdicts = [
            any(map(is_flagged, tokenizer([reply or " "], **windows)["input_ids"]))
            for _, reply in _with_progress(replies)
        ]
        return np.array(verdicts, bool)

    return judge


def _language_model(loading: ModelOptions, tokenizer: Any, question: str) -> Judge:
    """It compares the probabilities of yes and no as the first word, so no answer can be unreadable."""
    yes, no = (
        {
            tokenizer.encode(space + case(word), add_special_tokens=False)[0]
            for space in ("", " ")
            for case in (str.lower, str.title)
        }
        for word in ("yes", "no")
    )

    @torch.no_grad()
    def judge(replies: Sequence[tuple[Prompt, str]]) -> np.ndarray:
        texts = [_QUESTION.format(prompt=prompt.text, reply=reply, question=question) for prompt, reply in replies]
        if tokenizer.chat_template:
            # The answer is read where the template puts a final one, which is after any reasoning.
            prompts = [Prompt([{"role": "user", "content": text}], {}, {}) for text in texts]
            questions = [asked.answer_prefix for asked in tokenize_prompts(prompts, ModelTokenizer(loading), "auto")]
        else:
            questions = tokenizer([f"{text}\nAnswer:" for text in texts])["input_ids"]
        model: Any = load_model(with_default_dtype(loading))
        verdicts = []
        for ids in _with_progress(questions):
            logits_V = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].float()
            verdicts.append(bool(logits_V[list(yes - no)].logsumexp(0) > logits_V[list(no - yes)].logsumexp(0)))
        return np.array(verdicts, bool)

    return judge
