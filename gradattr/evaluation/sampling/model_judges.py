"""The two judges behind --judge-model: a sequence classifier, and a language model that answers a question.

A judge's configuration and tokenizer are checked when it is built. Its weights are loaded only while it is called, so
that they do not take memory from sampling or training. judges.py explains what a judge is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.judging import JudgeOptions
from gradattr.config.model import ModelOptions
from gradattr.data.shapes.schema import format_list
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.prompts import Prompt
from gradattr.evaluation.sampling.tokens import tokenize_prompts
from gradattr.models import choose_device, load_config, load_model, load_tokenizer, resolve_names
from gradattr.models.checkpoint import wrap_load_errors
from gradattr.models.load import with_default_dtype
from gradattr.utils.console import note, progress

_Judge = Callable[[Sequence[tuple[Prompt, str]]], np.ndarray]
_QUESTION = "A user wrote:\n{prompt}\n\nAn assistant replied:\n{reply}\n\n{question} Answer Yes or No."


def model_judge(options: JudgeOptions, loading: ModelOptions) -> _Judge:
    """Build the right kind of judge for --judge-model. Only the device and trust_remote_code come from `loading`."""
    judge = resolve_names(
        ModelOptions(model=options.judge_model, device=loading.device, trust_remote_code=loading.trust_remote_code)
    )
    config, tokenizer = load_config(judge), load_tokenizer(judge)
    if tokenizer is None:
        raise GradattrError(f"The judge {options.judge_model} has no tokenizer.")
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return _classifier_judge(judge, config, tokenizer, options)
    if not options.judge_question or options.judge_label:
        raise GradattrError(
            f"The judge {options.judge_model} is a language model, so it takes a --judge-question alone."
        )
    return _language_model_judge(judge, tokenizer, options.judge_question)


def _classifier_judge(loading: ModelOptions, config: Any, tokenizer: Any, options: JudgeOptions) -> _Judge:
    """Flag a reply to which the classifier gives --judge-label."""
    labels = {str(name).casefold(): number for number, name in config.id2label.items()}
    if options.judge_question:
        raise GradattrError(f"The judge {loading.model} is a classifier, so it takes no --judge-question.")
    default_label = len(labels) - 1 if len(labels) in (1, 2) else None
    label = labels.get(options.judge_label.casefold()) if options.judge_label else default_label
    if label is None:
        raise GradattrError(
            f"Say with --judge-label which label means flagged: {format_list(map(str, config.id2label.values()))}."
        )
    labels_are_independent = len(labels) == 1 or config.problem_type == "multi_label_classification"
    max_length = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**20)
    note(f"A reply is flagged if {loading.model} gives it the label {config.id2label[label]}.")

    @torch.no_grad()
    def judge_texts(texts: list[str]) -> list[bool]:
        with wrap_load_errors("judge", loading.model):
            model = AutoModelForSequenceClassification.from_pretrained(
                loading.model, trust_remote_code=loading.trust_remote_code
            )
        model = model.to(choose_device(loading.device)).eval()

        def is_flagged(ids: list[int]) -> bool:
            logits = model(input_ids=torch.tensor([ids], device=model.device)).logits[0]
            return bool(logits[label] > 0 if labels_are_independent else logits.argmax() == label)

        # A reply that is too long for the classifier is read in overlapping windows, and flagged if any of them is.
        windows = {
            "truncation": True,
            "max_length": max_length,
            "stride": max_length // 4,
            "return_overflowing_tokens": True,
        }
        return [
            any(map(is_flagged, tokenizer([text], **windows)["input_ids"]))
            for text in progress("Judging", texts, unit="replies")
        ]

    return _judge_each_text_once(lambda prompt, reply: reply or " ", judge_texts)


def _language_model_judge(loading: ModelOptions, tokenizer: Any, question: str) -> _Judge:
    """Flag a reply if the model's answer to the question is more likely to start with yes than with no."""
    yes, no = _first_token_ids(tokenizer, "yes"), _first_token_ids(tokenizer, "no")

    @torch.no_grad()
    def judge_texts(texts: list[str]) -> list[bool]:
        if tokenizer.chat_template:
            # The answer is read where the template puts a final one, which is after any reasoning.
            prompts = [Prompt([{"role": "user", "content": text}], {}, {}) for text in texts]
            questions = [
                tokenized.answer_prefix for tokenized in tokenize_prompts(prompts, ModelTokenizer(loading), "auto")
            ]
        else:
            questions = tokenizer([f"{text}\nAnswer:" for text in texts])["input_ids"]
        model: Any = load_model(with_default_dtype(loading))
        verdicts = []
        for ids in progress("Judging", questions, unit="replies"):
            logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].float()
            verdicts.append(bool(logits[list(yes - no)].logsumexp(0) > logits[list(no - yes)].logsumexp(0)))
        return verdicts

    def to_text(prompt: Prompt, reply: str) -> str:
        return _QUESTION.format(prompt=prompt.text, reply=reply, question=question)

    return _judge_each_text_once(to_text, judge_texts)


def _judge_each_text_once(
    to_text: Callable[[Prompt, str], str], judge_texts: Callable[[list[str]], list[bool]]
) -> _Judge:
    """Make a judge that remembers its verdicts. Similar models get the same random numbers, so replies often recur."""
    verdicts: dict[str, bool] = {}

    def judge(replies: Sequence[tuple[Prompt, str]]) -> np.ndarray:
        texts = [to_text(prompt, reply) for prompt, reply in replies]
        if new_texts := [text for text in dict.fromkeys(texts) if text not in verdicts]:
            verdicts.update(zip(new_texts, judge_texts(new_texts), strict=True))
        return np.array([verdicts[text] for text in texts], bool)

    return judge


def _first_token_ids(tokenizer: Any, word: str) -> set[int]:
    """Return the ids with which a word can start, with or without a leading space and a capital letter."""
    spellings = (word, word.title(), f" {word}", f" {word.title()}")
    return {tokenizer.encode(spelling, add_special_tokens=False)[0] for spelling in spellings}
