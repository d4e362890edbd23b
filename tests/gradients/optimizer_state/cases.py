"""Models, optimizers and comparisons that the one-process and two-rank tests share."""

import torch
from peft import LoraConfig, get_peft_model

from gradattr.gradients.optimizer_state import load_moments
from gradattr.models import named_weights
from tests.tiny import VOCABULARY, tiny_model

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
