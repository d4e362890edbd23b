"""Unrolled scores against a dense implementation, on runs that have a snapshot at every step."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

import gradattr
from tests.attribution.unroll import dense
from tests.collection.follow import reference
from tests.tiny import token_rows

ROWS, TARGETS = token_rows(6, longest=10), token_rows(2, seed=1, longest=10)


def small_adapter(folder):
    """It has 112 trained weights, so dense matrices are cheap."""
    torch.manual_seed(0)
    config = LoraConfig(r=1, target_modules=["0.self_attn.v_proj", "1.self_attn.o_proj"], init_lora_weights=False)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)


class LastRateIsZero(TrainerCallback):
    """The last step has no snapshot, so its weights are exact only if it does not move them."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step + 1 == state.max_steps else ():
            group["lr"] = 0.0


def with_optimizer(monkeypatch, model, kind, **settings):
    """Makes the Trainer use two groups with different rates and decays."""
    weights = list(dense.trained(model).values())
    groups = [{"params": weights[:1], "lr": settings["lr"] / 3, "weight_decay": 0.0}, {"params": weights[1:]}]
    optimizer = kind(groups, **settings)
    monkeypatch.setattr(
        reference.WatchedTrainer,
        "create_optimizer",
        lambda self, *_: setattr(self, "optimizer", optimizer) or optimizer,
    )


@pytest.mark.parametrize(
    ("kind", "optimizer", "trainer"),
    [
        (torch.optim.AdamW, {"lr": 0.004, "weight_decay": 10.0}, {"max_grad_norm": 0.3, "warmup_steps": 2}),
        (
            torch.optim.Adam,
            {"lr": 0.004, "weight_decay": 0.1},
            {"gradient_accumulation_steps": 2, "num_train_epochs": 3},
        ),
        (torch.optim.SGD, {"lr": 0.05, "momentum": 0.7, "dampening": 0.2, "weight_decay": 1.0}, {}),
        (torch.optim.SGD, {"lr": 0.05, "momentum": 0.7, "nesterov": True}, {"label_smoothing_factor": 0.2}),
    ],
    ids=["adamw", "adam", "momentum", "nesterov"],
)
def test_a_trainers_run(llama_folder, monkeypatch, kind, optimizer, trainer):
    model, steps = small_adapter(llama_folder), dense.Steps()
    with_optimizer(monkeypatch, model, kind, **optimizer)
    watcher = reference.train(model, ROWS, "run", [LastRateIsZero(), steps, gradattr.Recorder(100)], **trainer)
    exact = dense.Dense(model)
    step_loss = dense.token_mean_loss(exact, ROWS, watcher.seen, trainer.get("label_smoothing_factor", 0.0))
    gradients = torch.stack([exact.gradient(row) for row in TARGETS])
    expected = dense.unrolled(steps.steps, watcher.clips, step_loss, gradients, kind is torch.optim.AdamW)

    dense.assert_close(gradattr.score(ROWS, TARGETS, unroll="run"), [tokens.sum(0) for tokens in expected])
    sets = [[row] for row in TARGETS]
    options = {"aggregate": "mean", "weights": (2, -1), "batch_tokens": 8, "token_scores": "tokens.parquet"}
    scores = gradattr.score(ROWS, *sets, unroll="run", **options)
    dense.assert_close(scores.tokens()["score"], np.concatenate(expected) @ [2, -1])
    dense.assert_close(scores, [tokens.sum(0) @ [2, -1] for tokens in expected])
