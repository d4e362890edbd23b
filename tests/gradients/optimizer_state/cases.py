"""Models, optimizers and comparisons that the one-process and two-rank tests share."""

import re
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

from gradattr.gradients.optimizer_state import load_moments
from gradattr.models import named_weights
from tests.exact import assert_rows_equal, whole_rows
from tests.tiny import VOCABULARY, tiny_model, token_rows

SETTINGS = {"lr": 1e-3, "betas": (0.8, 0.95), "eps": 1e-6}


def llama(tied=True):
    """Odd sizes, so that shards are padded; biases, so that both groups hold equal shapes."""
    return tiny_model(tie_word_embeddings=tied, attention_bias=True, mlp_bias=True, intermediate_size=45)


def with_lora(model, name="default", **settings):
    torch.manual_seed(1)
    config = {"r": 3, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | settings
    return get_peft_model(model, LoraConfig(**config), adapter_name=name)


def trained(model):
    return {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}


def two_groups(model):
    weights = trained(model).items()
    groups = [
        {"params": [weight for name, weight in weights if "bias" not in name and "norm" not in name]},
        {"params": [weight for name, weight in weights if "bias" in name or "norm" in name], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def loss_of(model, step):
    ids = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(step))
    return model(input_ids=ids, labels=ids).loss


def stepped(model, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.AdamW(two_groups(model), **SETTINGS)
    for step in range(steps):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def assert_same(source, model, expected, tolerance=0.0):
    """`tolerance` is relative to a tensor's largest entry."""
    found = load_moments(source, model, list(expected))
    assert list(found) == list(expected) and len(found) > 0
    for name, theirs in expected.items():
        ours = found[name]
        assert (ours.step, ours.betas, ours.eps) == (theirs.step, theirs.betas, theirs.eps), name
        for a, b in ((ours.first, theirs.first), (ours.second, theirs.second)):
            assert a.dtype == torch.float32 and a.shape == b.shape, name
            assert (a - b).abs().max() <= tolerance * b.abs().max(), name
    # Adam divides by each entry's own size, which magnifies the rounding between two separate trainings.
    assert_same_rows(source, model, expected, max(1e-5, 10 * tolerance))


def assert_same_rows(source, model, expected, tolerance):
    """`collect --transform adam` from `source` gives the step that the expected moments lead to."""
    rows, params = token_rows(2), "|".join(f"^{re.escape(name)}$" for name in expected)
    with tempfile.TemporaryDirectory() as folder:
        plain = whole_rows(Path(folder), model, rows, params=params)
        found = whole_rows(Path(folder), model, rows, params=params, transform="adam", optimizer_state=source)
    ordered = [expected[name] for name in named_weights(model) if name in expected]
    steps = []
    for g, state in zip(
        torch.tensor(plain).double().split([s.first.numel() for s in ordered], 1), ordered, strict=True
    ):
        (b1, b2), t = state.betas, state.step + 1
        first, second = b1 * state.first.flatten() + (1 - b1) * g, b2 * state.second.flatten() + (1 - b2) * g**2
        steps.append(first / (1 - b1**t) / ((second / (1 - b2**t)).sqrt() + state.eps))
    assert_rows_equal(found, torch.cat(steps, 1), tolerance)
