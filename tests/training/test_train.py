"""Training in one process."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradattr import GradattrError
from gradattr.config.model import LoraOptions
from gradattr.gradients.optimizer_state import load_moments
from gradattr.models import attach_lora, named_weights
from tests.gradients.optimizer_state.cases import assert_same, trained, with_lora
from tests.tiny import VOCABULARY, save_tiny, tiny_model
from tests.training.runs import OVERFLOWING, ROWS, assert_agree, interrupted_after, loaded, logged, train, weights


def row_loss(model, number):
    return model(**{key: torch.tensor([values]) for key, values in ROWS[number].items()}).loss


def textbook(model, out, rate_of):
    """The same run with autograd on one unpadded row at a time, and torch's own clipping and schedule."""
    rows = np.array(json.loads((out / "rows.json").read_text())["train"])
    groups = [
        {"params": [weight], "lr": rate_of(name), "weight_decay": 0.1 * (weight.ndim > 1)}
        for name, weight in trained(model).items()
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    losses, norms = [], []
    for epoch in (1, 2):
        for batch in np.split(rows[np.random.RandomState([0, epoch]).permutation(len(rows))], [5, 10]):
            loss = torch.stack([row_loss(model, number) for number in batch]).mean()
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0).item())
            losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    assert logged(out, "loss") == pytest.approx(losses, rel=1e-5)
    assert logged(out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    held_out = [row_loss(model, number).item() for number in json.loads((out / "rows.json").read_text())["holdout"]]
    assert logged(out, "holdout_loss")[-1] == pytest.approx(np.mean(held_out), rel=1e-5)
    return optimizer


def assert_checkpoint_is(saved, checkpoint, model, optimizer):
    torch.testing.assert_close(named_weights(saved), named_weights(model), rtol=0, atol=2e-5)
    assert_same(checkpoint, saved, load_moments(optimizer, model, list(trained(model))), tolerance=1e-3)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("gemma2", {}),
        ("gpt_neox", {}),
        ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
        ("bloom", {}),
        ("mixtral", {}),
    ],
)
def test_full_training_equals_a_textbook_loop(family, settings, tmp_path):
    folder = save_tiny(tmp_path / "model", family, **settings)
    checkpoints = train(folder, tmp_path / "run")
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = textbook(model, tmp_path / "run", lambda name: 1e-2)
    assert [path.name for path in checkpoints] == ["checkpoint-3", "checkpoint-6"]
    assert_checkpoint_is(AutoModelForCausalLM.from_pretrained(checkpoints[-1]), checkpoints[-1], model, optimizer)
    assert AutoTokenizer.from_pretrained(checkpoints[-1]).chat_template


def test_lora_has_its_own_rate_and_its_checkpoint_finds_its_base(llama_folder, tmp_path):
    options = {"params": "lora", "lora_lr": 3e-2, "modules_to_save": "norm", "activation_checkpointing": True}
    last = train(llama_folder, tmp_path, **options)[-1]
    assert json.loads((last / "adapter_config.json").read_text())["base_model_name_or_path"] == llama_folder
    model = attach_lora(AutoModelForCausalLM.from_pretrained(llama_folder), LoraOptions(), seed=0)
    model.get_decoder().norm.requires_grad_()
    optimizer = textbook(model, tmp_path, lambda name: 3e-2 if "lora" in name else 1e-2)
    assert_checkpoint_is(loaded(last), last, model, optimizer)
    assert logged(tmp_path, "lr")[0] == 3e-2


def test_a_saved_adapter_is_trained_on_and_keeps_its_larger_vocabulary(llama_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(llama_folder)
    base.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model = with_lora(base)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    last = train(tmp_path / "adapter", tmp_path / "run")[-1]
    optimizer = textbook(model, tmp_path / "run", lambda name: 1e-2)
    assert_checkpoint_is(loaded(last), last, model, optimizer)
    new_token = [{"input_ids": [5, VOCABULARY + 1, 7]}]
    assert train(tmp_path / "adapter", tmp_path / "new", data=new_token, holdout=0, steps=1)[-1].is_dir()


@pytest.mark.parametrize(
    "options",
    [
        {"residual_dropout": 0.2, "dropout_by_depth": True, "activation_checkpointing": True, "rope_scaling": 2},
        {"from_scratch": True, "optimizer": "adamw-8bit"},
        {"dtype": "float16"},
        {"params": "lora", "dtype": "bfloat16", "lora_dropout": 0.3, "modules_to_save": "norm,embed_tokens"},
        {"params": "lora", "quantize": "nf4", "lora_rank": 128, "optimizer": "adamw-8bit"},
        {"params": "lora", "quantize": "int8"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_resumed_run_equals_an_unbroken_one(options, tmp_path, capsys):
    folder = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)
    first, last = train(folder, tmp_path / "whole", **options)
    with interrupted_after(5):
        train(folder, tmp_path / "broken", **options)
    train(folder, tmp_path / "broken", **options)
    assert str(tmp_path / "broken/checkpoint-3") in capsys.readouterr().err
    assert_agree(tmp_path / "broken", tmp_path / "whole")
    assert all(not torch.equal(weight, weights(last)[name]) for name, weight in weights(first).items())
    assert {weight.dtype for weight in weights(last).values()} == {torch.float32}
    state = json.loads((tmp_path / "broken/last/checkpoint.json").read_text())
    assert (state["step"], state["previous_step"], state["epoch"]) == (6, 3, 2)
    assert state["mean_lr"] == pytest.approx(np.mean(logged(tmp_path / "whole", "lr")[3:]))


@pytest.mark.parametrize("options", [{"micro_batch_size": 1}, {"micro_batch_size": 64}, {"attention": "eager"}])
def test_the_split_of_a_batch_changes_nothing(options, plain, llama_folder, tmp_path):
    train(llama_folder, tmp_path, **options)
    assert_agree(tmp_path, plain, 2e-5)


def test_compiled_blocks_change_nothing(plain, llama_folder, tmp_path):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    # Tracing is what depends on our code. Building C++ kernels from the graphs would add minutes.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        train(llama_folder, tmp_path, compile=True, activation_checkpointing=True)
    assert counters["stats"]["unique_graphs"] > before
    assert_agree(tmp_path, plain, 2e-5)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 0.05), ("float16", 0.01)])
def test_mixed_precision_stays_near_float32(dtype, tolerance, plain, llama_folder, tmp_path):
    train(llama_folder, tmp_path, dtype=dtype)
    assert logged(tmp_path, "loss") != logged(plain, "loss")
    assert_agree(tmp_path, plain, tolerance)


def test_a_batch_that_overflows_float16_is_tried_again(llama_folder, tmp_path):
    for dtype in ("float32", "float16"):
        train(llama_folder, tmp_path / dtype, dtype=dtype, **OVERFLOWING)
    assert json.loads((tmp_path / "float16/last/checkpoint.json").read_text())["engine"]["loss_scale"] < 2**16
    assert_agree(tmp_path / "float16", tmp_path / "float32", 0.02)


@pytest.mark.parametrize("options", [{"residual_dropout": 0.3}, {"rope_scaling": 4}, {"seed": 1}])
def test_settings_take_effect(options, plain, llama_folder, tmp_path):
    last = train(llama_folder, tmp_path, **options)[-1]
    assert abs(logged(tmp_path, "loss")[0] - logged(plain, "loss")[0]) > 1e-4
    model = AutoModelForCausalLM.from_pretrained(last)
    held_out = [
        row_loss(model, number).item() for number in json.loads((tmp_path / "rows.json").read_text())["holdout"]
    ]
    assert logged(tmp_path, "holdout_loss")[-1] == pytest.approx(np.mean(held_out), rel=1e-5)


def test_from_scratch_needs_only_a_configuration_and_leaves_the_callers_randomness_alone(tmp_path):
    tiny_model().config.save_pretrained(tmp_path / "config")
    state = torch.get_rng_state()
    with torch.no_grad():
        train(tmp_path / "config", tmp_path / "run", from_scratch=True, epochs=4)
    losses = logged(tmp_path / "run", "loss")
    assert losses[0] == pytest.approx(np.log(VOCABULARY), rel=0.02) and losses[-2] < losses[0] - 0.3
    assert torch.equal(state, torch.get_rng_state())


def test_8_bit_state_is_stored_small_and_read_as_moments(tmp_path):
    folder = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=64)
    exact, small = (train(folder, tmp_path / name, optimizer=name, steps=1)[-1] for name in ("adamw", "adamw-8bit"))
    sizes = [(path / "optimizer/moments-00000.safetensors").stat().st_size for path in (exact, small)]
    assert sizes[1] < 0.7 * sizes[0]
    model = AutoModelForCausalLM.from_pretrained(small)
    assert_same(small, model, load_moments(exact, model, list(named_weights(model))), tolerance=0.02)


def test_checkpoints_by_step_within_a_limit(llama_folder, tmp_path):
    checkpoints = train(llama_folder, tmp_path, steps=11, save_every=2, keep=3, params="lora")
    assert [path.name for path in checkpoints] == ["checkpoint-8", "checkpoint-10", "checkpoint-11"]
    assert (tmp_path / "last").resolve() == checkpoints[-1]
    assert [path.name for path in tmp_path.glob(".*")] == [".gradattr-manifest"]
    assert isinstance(PeftModel.from_pretrained(tiny_model(), tmp_path / "last"), PeftModel)


def test_every_figure_reaches_the_terminal_and_tensorboard(llama_folder, tmp_path, capsys):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(llama_folder, tmp_path, log_every=2)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step")]
    assert [line.split()[1] for line in lines] == ["2/6", "3/6", "4/6", "6/6"]
    assert all(word in lines[-1] for word in ("loss", "lr", "tokens/s", "TFLOP/s", "B  held-out"))
    events = reading.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for key in ("loss", "lr", "seconds", "tokens_per_second", "tflops", "peak_memory", "holdout_loss"):
        assert [event.value for event in events.Scalars(key)] == pytest.approx(logged(tmp_path, key))


def test_by_default_the_terminal_gets_a_line_only_at_checkpoints(llama_folder, tmp_path, capsys):
    train(llama_folder, tmp_path)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step")]
    assert [line.split()[1] for line in lines] == ["3/6", "6/6"]


def test_weights_and_biases_offline(llama_folder, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        train(llama_folder, tmp_path / "run", wandb="trial")
    finally:
        wandb.teardown()
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"tokens_per_second" in file.read_bytes() and b"holdout_loss" in file.read_bytes()


def test_divergence_stops_the_run_before_it_saves(llama_folder, tmp_path):
    with pytest.raises(GradattrError, match="lr"):
        train(llama_folder, tmp_path, lr=1e30, epochs=9, save_every=99)
    assert not list(tmp_path.glob("checkpoint-*"))
