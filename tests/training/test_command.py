"""The command as users meet it: recipes, reruns, and refusals."""

import fcntl
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from gradattr.gradients.optimizer_state import native
from gradattr.models import select_parameters
from gradattr.training.optimizer import load_optimizer_state
from gradattr.training.zero_config import zero_config
from tests.tiny import save_tiny, tiny_model
from tests.training.runs import ROWS, assert_agree, interrupted_after, loaded, logged, parsed, raised_after, train

RECIPES = Path(__file__).parents[2] / "configs"
CHATS = [{"prompt": f"What is {n} + {n}?", "completion": f"It is {2 * n}."} for n in range(40)]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("train/*")))
def test_every_recipe_loads(name):
    assert parsed(config=f"train/{name}").loading.model == "meta-llama/Llama-2-7b-hf"


@pytest.mark.parametrize("name", sorted(path.name for path in RECIPES.glob("deepspeed/*")))
def test_every_deepspeed_file_loads(name):
    config = zero_config(parsed(parallel="zero", deepspeed=f"deepspeed/{name}"), 8, 1, 4096)
    assert f"zero{config['zero_optimization']['stage']}" in name and "auto" not in json.dumps(config)


@pytest.mark.parametrize("recipe, epochs, rows, count", [("less", 4, 2, 40), ("lora-8bit", 3, 4, 5)])
def test_the_recipes_for_one_process_train_a_tiny_model(recipe, epochs, rows, count, llama_folder, tmp_path, capsys):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS[:count])))
    flags = ["--model", llama_folder, "--data", str(tmp_path / "chats.jsonl"), "--out", str(tmp_path / "run")]
    main(["train", "--config", f"train/llama2-7b-{recipe}", *flags])
    captured = capsys.readouterr()
    assert captured.out == "" and f"on {rows} of {count} rows" in captured.err
    assert f"collect --adapter {tmp_path}/run/checkpoint-{epochs}" in captured.err
    assert ("--quantize int8" in captured.err) == ("8bit" in recipe)
    assert len(list(tmp_path.glob("run/checkpoint-*/adapter_model.safetensors"))) == epochs


@pytest.mark.parametrize("params, key", [("full", "model"), ("lora", "adapter")])
def test_collect_gives_the_step_that_adam_would_take_from_a_checkpoint(params, key, llama_folder, tmp_path):
    last = train(llama_folder, tmp_path / "run", params=params)[-1]
    out = tmp_path / "adam.npy"
    gradattr.collect(**{key: last}, data=ROWS[:2], out=out, transform="adam", projector="none", store_dtype="float32")

    model = loaded(last)
    chosen = select_parameters(model.requires_grad_(), params)
    model(**{name: torch.tensor([values]) for name, values in ROWS[0].items()}).loss.backward()
    optimizer = torch.optim.Adam(chosen.values(), lr=1, eps=1e-3)
    load_optimizer_state(optimizer, model, last)
    for weight in chosen.values():
        weight.data = torch.zeros_like(weight)
    optimizer.step()
    step = -torch.cat([weight.detach().flatten() for weight in chosen.values()])
    # Sorted, since the order of the columns is the projector's business.
    np.testing.assert_allclose(np.sort(np.load(out)[0]), np.sort(step), atol=1e-4)


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(plain, llama_folder, tmp_path):
    shutil.copytree(plain, tmp_path, symlinks=True, dirs_exist_ok=True)
    checkpoints = [tmp_path / "checkpoint-3", tmp_path / "checkpoint-6"]
    before = snapshot(tmp_path)
    assert train(llama_folder, tmp_path, micro_batch_size=1, log_every=5) == checkpoints
    for options, cause in [
        ({"lr": 0.5}, "lr=.*0.01.*0.5"),
        ({"epochs": 3}, "epochs=.*2.*3"),
        ({"data": ROWS[::-1]}, "data"),
        ({"max_length": 8}, "data"),
    ]:
        with pytest.raises(GradattrError, match=cause):
            train(llama_folder, tmp_path, **options)
    with pytest.raises(GradattrError, match="model=.*out="):
        train(tmp_path / "last", tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_overwrite_deletes_only_our_files_and_only_once_a_step_has_succeeded(plain, llama_folder, tmp_path):
    out = shutil.copytree(plain, tmp_path / "run", symlinks=True)
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    broken = tiny_model()
    broken.model.norm.weight.data[0] = float("nan")
    broken.save_pretrained(tmp_path / "broken")
    with pytest.raises(GradattrError, match="step 1"):
        train(tmp_path / "broken", out, overwrite=True)
    assert snapshot(out) == before
    assert [path.name for path in train(llama_folder, out, overwrite=True, steps=2)] == ["checkpoint-2"]
    assert logged(out, "step") == [1, 2] and (out / "notes.txt").read_text() == "mine"


def test_a_checkpoint_that_fails_half_way_is_never_seen(plain, llama_folder, tmp_path):
    with interrupted_after(4):
        train(llama_folder, tmp_path / "run", keep=1)
    full_disk = patch.object(native, "save_file", side_effect=OSError("No space left"))
    with full_disk, pytest.raises(GradattrError, match="No space left"):
        train(llama_folder, tmp_path / "run", keep=1)
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-3"]
    train(llama_folder, shutil.move(tmp_path / "run", tmp_path / "moved"), keep=1)
    assert_agree(tmp_path / "moved", plain)


def test_the_advice_after_running_out_of_memory_works_or_says_what_it_needs(plain, llama_folder, tmp_path, capsys):
    with raised_after(4, torch.OutOfMemoryError), pytest.raises(GradattrError) as refusal:
        train(llama_folder, tmp_path / "run")
    flags = set(re.findall(r"--[a-z-]+", refusal.value.message))
    assert flags == {"--micro-batch-size", "--activation-checkpointing", "--max-length", "--out"}
    for name, value in (("micro_batch_size", 1), ("activation_checkpointing", True)):
        train(llama_folder, shutil.copytree(tmp_path / "run", tmp_path / name, symlinks=True), **{name: value})
        assert "checkpoint-3" in capsys.readouterr().err
        assert_agree(tmp_path / name, plain, 2e-5)
    with pytest.raises(GradattrError, match="data"):
        train(llama_folder, tmp_path / "run", max_length=8)
    train(llama_folder, tmp_path / "run", max_length=8, overwrite=True, steps=1)
    assert logged(tmp_path / "run", "step") == [1]


def test_folders_that_are_not_ours_to_write_are_refused(llama_folder, tmp_path):
    (tmp_path / "theirs/checkpoint-500").mkdir(parents=True)
    with pytest.raises(GradattrError, match="checkpoint-500"):
        train(llama_folder, tmp_path / "theirs", overwrite=True)
    (tmp_path / "file").touch()
    with pytest.raises(GradattrError, match="file"):
        train(llama_folder, tmp_path / "file")
    other_run = os.open(tmp_path / ".gradattr-lock", os.O_RDWR | os.O_CREAT)
    fcntl.flock(other_run, fcntl.LOCK_EX)
    with pytest.raises(GradattrError, match=str(tmp_path)):
        train(llama_folder, tmp_path)
    os.close(other_run)


@pytest.fixture(scope="module")
def no_weights(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-weights")
    return shutil.copytree(llama_folder, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"data": None}, "--data"),
        ({"model": tiny_model()}, "model"),
        ({"betas": "0.9"}, "--betas"),
        ({"warmup": 2.5}, "--warmup"),
        ({"schedule": "linear", "restarts": 1}, "--restarts"),
        ({"dropout_by_depth": True}, "--residual-dropout"),
        ({"lora_rank": 4}, "--lora-rank"),
        ({"quantize": "int8"}, "--params lora"),
        ({"params": "lora", "from_scratch": True}, "--from-scratch"),
        ({"adapter": "a", "params": "full"}, "adapter"),
        ({"adapter": "a", "lora_dropout": 0.1}, "--lora-dropout"),
        ({"params": "lora", "quantize": "nf4", "parallel": "fsdp"}, "--quantize"),
        ({"optimizer": "adamw-8bit", "parallel": "zero"}, "adamw-8bit"),
        ({"deepspeed": "x.json"}, "--deepspeed"),
        ({"compile": True, "parallel": "tp"}, "--compile"),
        ({"parallel": "fsdp"}, "torchrun"),
        ({"holdout": 14}, "--holdout"),
        ({"data": [{"prompt": "a", "chosen": "b", "rejected": "c"}]}, "--objective dpo"),
    ],
)
def test_bad_requests_are_refused_before_the_weights_are_read(options, cause, no_weights, tmp_path):
    with pytest.raises(GradattrError) as refusal:
        train(**{"model": no_weights, "out": tmp_path / "run"} | options)
    assert cause in refusal.value.message
    assert not (tmp_path / "run").exists()


def test_the_remedy_for_preference_pairs_works(llama_folder, tmp_path):
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    gradattr.train(model=llama_folder, data=pairs, out=tmp_path, prompt_column="prompt", response_column="chosen")
    assert logged(tmp_path, "step") == [1]


@pytest.mark.parametrize("name", ["nrom", "self_attn"])
def test_layers_that_cannot_be_trained_whole_are_refused(name, llama_folder, tmp_path):
    with pytest.raises(GradattrError, match=name):
        train(llama_folder, tmp_path, params="lora", modules_to_save=name)


@pytest.mark.parametrize("package, options", [("wandb", {"wandb": "p"}), ("bitsandbytes", {"optimizer": "adamw-8bit"})])
def test_a_missing_extra_is_named(package, options, llama_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(GradattrError, match=next(iter(options))):
        train(llama_folder, tmp_path, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("bfloat16", 0.05), ("float16", 0.02)])
def test_cuda_agrees_with_the_cpu(dtype, tolerance, tmp_path):
    folder = save_tiny(tmp_path / "model")
    train(folder, tmp_path / "cpu", device="cpu")
    with interrupted_after(4):
        train(folder, tmp_path / "cuda", device="cuda", dtype=dtype)
    train(folder, tmp_path / "cuda", device="cuda", dtype=dtype)
    assert_agree(tmp_path / "cuda", tmp_path / "cpu", tolerance)


def test_a_run_whose_link_was_copied_as_a_folder_resumes_and_starts_again(tmp_path, capsys, llama_folder):
    with interrupted_after(4):
        train(llama_folder, tmp_path / "run")
    assert "checkpoint-3" in capsys.readouterr().err
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    train(llama_folder, copy)
    assert (copy / "last").resolve().name == "checkpoint-6"

    second = shutil.copytree(copy, tmp_path / "second")
    shutil.rmtree(second / "checkpoint-6")
    with pytest.raises(GradattrError, match="last.*checkpoint-6"):
        train(llama_folder, second)
    with pytest.raises(GradattrError, match="model=.*out="):
        train(second / "last", second, overwrite=True)
    train(llama_folder, second, steps=1, overwrite=True)
    assert (second / "last").resolve().name == "checkpoint-1"


def test_the_suggested_command_has_the_token_options_of_the_training(tmp_path, capsys, llama_folder):
    (checkpoint,) = train(llama_folder, tmp_path / "run", data=CHATS, steps=1, chat_format="tulu", loss_on="all")
    assert f"--model {checkpoint} --chat-format tulu --loss-on all --transform" in capsys.readouterr().err


def test_a_model_that_cannot_be_built_from_scratch_is_one_message(tmp_path, llama_folder):
    with pytest.raises(GradattrError, match="attn_implementation"):
        train(llama_folder, tmp_path / "run", from_scratch=True, attention="nonesuch")
