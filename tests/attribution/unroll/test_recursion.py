"""Unrolled scores against a dense implementation, on runs that have a snapshot at every step."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

import gradattr
from gradattr.training.record.run_record import RunRecord
from gradattr.training.recording.recorder import RunRecorder
from tests.attribution.unroll import dense
from tests.collection.follow import reference
from tests.evaluation.recorded import PAIRS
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
    # Damping is not linear, so the weighted sum of the targets is unrolled as a third target.
    gradients = torch.cat([gradients, 2 * gradients[:1] - gradients[1:]])
    expected = dense.unrolled(steps.steps, watcher.clips, step_loss, gradients, kind is torch.optim.AdamW)

    dense.assert_close(gradattr.score(ROWS, TARGETS, unroll="run"), [tokens.sum(0)[:2] for tokens in expected])
    sets = [[row] for row in TARGETS]
    options = {"aggregate": "mean", "weights": (2, -1), "batch_tokens": 8, "token_scores": "tokens.parquet"}
    scores = gradattr.score(ROWS, *sets, unroll="run", **options)
    dense.assert_close(scores.tokens()["score"], np.concatenate(expected)[:, 2])
    dense.assert_close(scores, [tokens.sum(0)[2] for tokens in expected])


def test_a_skipped_step_counts_for_nothing(llama_folder, monkeypatch):
    """The third batch is recorded as skipped, so the run must unroll like the five steps that were applied."""
    model, steps = small_adapter(llama_folder), dense.Steps()
    after_step = RunRecorder.after_step

    def skip_third(self, number, *arguments, **keywords):
        after_step(self, number, *arguments, **keywords | {"skipped": number == 3})

    class Skipping(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step + 1 == 3:
                model.zero_grad()  # the optimizer passes over weights without a gradient

    monkeypatch.setattr(RunRecorder, "after_step", skip_third)
    callbacks = [Skipping(), LastRateIsZero(), steps, gradattr.Recorder(100)]
    watcher = reference.train(model, ROWS, "run", callbacks, learning_rate=0.004)
    applied = [1, 2, 4, 5, 6]
    seen, clips = ({new: values[old] for new, old in enumerate(applied, 1)} for values in (watcher.seen, watcher.clips))
    exact = dense.Dense(model)
    step_loss = dense.token_mean_loss(exact, ROWS, seen)
    expected = dense.unrolled(
        [steps.steps[old - 1] for old in applied], clips, step_loss, exact.gradient(TARGETS[0])[None]
    )
    dense.assert_close(gradattr.score(ROWS, TARGETS[:1], unroll="run"), [tokens.sum(0) for tokens in expected])


def recorded_rows(step):
    for example in step.examples:
        yield [{"input_ids": side.ids.tolist(), "labels": side.labels.tolist()} for side in example.sequences]


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["sigmoid"], "precompute_ref_log_probs": False},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]},
        {"loss_type": ["sigmoid"], "precompute_ref_log_probs": True},
    ],
    ids=["plain", "with sft", "precomputed"],
)
def test_dpo(llama_folder, settings):
    pytest.importorskip("trl")
    from tests.collection.follow.test_trainers import trl_trainer

    pairs, beta, sft = PAIRS[:4], 0.5, settings.get("loss_weights", [0])[-1]
    model, steps = small_adapter(llama_folder), dense.Steps()
    exact = dense.Dense(model)
    start, callbacks = exact.final, [LastRateIsZero(), steps, gradattr.Recorder(100)]
    settings = settings | {"beta": beta, "learning_rate": 0.02, "max_grad_norm": 0}
    trl_trainer("DPO", model, pairs, given={"callbacks": callbacks}, **settings).train()
    exact.final, recorded = dense.flat(dense.trained(model).values()), list(RunRecord(Path("run")).steps(4))

    def step_loss(number, weights):
        batch, curvature, changes = list(recorded_rows(recorded[number - 1])), 0, {}
        sides = [[exact.derivatives(weights, side) for side in pair] for pair in batch]
        all_chosen = torch.cat([chosen[1] for chosen, _ in sides])
        for pair, (chosen, rejected) in zip(batch, sides, strict=True):
            before = [exact.derivatives(start, side)[0].sum() for side in pair]
            wrong = torch.sigmoid(beta * (chosen[0].sum() - before[0] - rejected[0].sum() + before[1]))
            gap = chosen[1].sum(0) - rejected[1].sum(0)
            curvature = curvature + beta**2 * wrong * (1 - wrong) * torch.outer(gap, gap) / len(batch)
            curvature = curvature + sft * chosen[2].sum(0) / len(all_chosen)
            change = -beta * wrong * torch.cat([chosen[1], -rejected[1]]) / len(batch)
            change[: len(chosen[1])] += sft * (all_chosen.mean(0) - chosen[1]) / len(all_chosen)
            changes[pair[0]["input_ids"][0]] = change  # the prompts begin with different letters, in ascending order
        return curvature, changes

    expected = dense.unrolled(steps.steps, {}, step_loss, exact.gradient(TARGETS[0])[None])
    scores = gradattr.score(pairs, TARGETS[:1], unroll="run", aggregate="mean", token_scores="tokens.parquet")
    dense.assert_close(scores.tokens()["score"], np.concatenate(expected)[:, 0])
    dense.assert_close(scores, [tokens.sum() for tokens in expected])


def test_gradattr_train_with_weighted_rows(llama_folder):
    """At so low a rate, a row's score is the sum of its updates times the target's gradient."""
    rows = [row | {"reward": reward} for row, reward in zip(ROWS, (1, 2, -1, 0.5, 1, 1), strict=True)]
    small_adapter(llama_folder).save_pretrained("adapter")
    options = {"lr": 1e-6, "batch_size": 6, "steps": 1, "schedule": "constant", "max_grad_norm": 0}
    gradattr.train(adapter="adapter", data=rows, weight_column="reward", out="run", **options)
    exact = dense.Dense(small_adapter(llama_folder))
    gradients = torch.stack([row["reward"] * exact.gradient(row) for row in rows]) / len(rows)
    expected = 1e-6 * (gradients / (gradients.sum(0).abs() + 1e-8) @ exact.gradient(TARGETS[0])).numpy()
    scores = gradattr.score(rows, TARGETS[:1], unroll="run", aggregate="mean", token_scores="tokens.parquet")
    dense.assert_close(scores, expected - expected.mean() / 2, 2e-3)
    dense.assert_close(scores.tokens().groupby("row")["score"].sum(), scores)
