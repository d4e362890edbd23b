"""Each objective's formula, on one unpadded row, with transformers' own outputs."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from tests.tiny import tiny_tokenizer, token_rows

WORDS = ["yes", "no, never", "perhaps", "it is a long story", "red", "a blue one"]
PAIRS = [
    {"prompt": f"q{index}" * (1 + index), "chosen": a, "rejected": b}
    for index, (a, b) in enumerate(zip(WORDS, WORDS[1:], strict=False))
]
ROWS, VECTOR = token_rows(5), np.random.default_rng(0).standard_normal(32).astype(np.float32)


def outputs(model, row):
    """At labelled tokens: the log-probabilities that predict them, their ids, and the hidden states at them."""
    ids, labels = (torch.tensor(row[key]) for key in ("input_ids", "labels"))
    positions = torch.nonzero(labels[1:] != -100)[:, 0]
    output = model(input_ids=ids[None], output_hidden_states=True)
    return (
        output.logits[0, positions].log_softmax(-1),
        labels[positions + 1],
        [states[0, positions + 1] for states in output.hidden_states],
    )


def log_probabilities(model, row):
    predicted, labels, _ = outputs(model, row)
    return predicted[range(len(labels)), labels]


def as_reference(model, reference):
    return nullcontext() if reference else model.disable_adapter()


def loss_terms(model, row):
    terms = log_probabilities(model, row)
    return -terms / len(terms)


def margin_terms(model, row):
    p = log_probabilities(model, row).double().exp()
    return ((1 - p) / p).log() / len(p)


def drift_terms(model, row, reference=None):
    with torch.no_grad(), as_reference(model, reference):
        theirs = outputs(reference or model, row)[0]
    ours = outputs(model, row)[0]
    return -(ours.exp() * (ours - theirs)).sum(1) / len(ours)


def direction_terms(model, row, layer=-1):
    terms = outputs(model, row)[2][layer] @ torch.tensor(VECTOR)
    return -terms / len(terms)


def sides(pair):
    tokenizer, asked = tiny_tokenizer(), [{"role": "user", "content": pair["prompt"]}]
    start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    for side in ("chosen", "rejected"):
        ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": pair[side]}])["input_ids"][:-1]
        yield {"input_ids": ids, "labels": [-100] * start + ids[start:]}


def dpo(model, pair, beta=0.1, reference=None):
    with torch.no_grad(), as_reference(model, reference):
        chosen_before, rejected_before = (
            log_probabilities(reference or model, sequence).sum() for sequence in sides(pair)
        )
    chosen, rejected = (log_probabilities(model, sequence).sum() for sequence in sides(pair))
    return -logsigmoid(beta * ((chosen - chosen_before) - (rejected - rejected_before)))


TERMS = {"loss": loss_terms, "margin": margin_terms, "drift": drift_terms, "direction": direction_terms}


def value_of(name, **settings):
    return partial(dpo, **settings) if name == "dpo" else lambda model, row: TERMS[name](model, row, **settings).sum()
