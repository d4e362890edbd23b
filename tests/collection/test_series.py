"""`collect --checkpoints` over runs of `gradattr train` and a Trainer's."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from transformers import LlamaModel, Trainer, TrainingArguments

import gradattr
from gradattr import GradattrError
from tests.exact import assert_rows_equal
from tests.tiny import tiny_model, token_rows

ROWS = token_rows(8)
LINEAR_RATES = [1e-2 * (1 + 0.75) / 2, 1e-2 * (0.5 + 0.25) / 2]


@pytest.fixture(scope="module", params=["lora", "full"])
def run(request, tmp_path_factory, llama_folder):
    out = tmp_path_factory.mktemp("run")
    options = {"epochs": 2, "batch_size": 4, "lr": 1e-2, "schedule": "linear"}
    gradattr.train(model=llama_folder, data=ROWS, out=out, params=request.param, **options)
    return out


@pytest.mark.parametrize("transform", ["adam", "rms"])
def test_scores_are_the_mean_of_each_checkpoints_weighted_by_its_rate(tmp_path, run, transform):
    options = {"data": ROWS, "target": ROWS[:3], "transform": transform, "proj_dim": 64, "store_dtype": "float32"}
    train, target = gradattr.collect(checkpoints=run, out=tmp_path / "train.npy", target_out=tmp_path / "t", **options)
    assert [item.learning_rate for item in train.header.checkpoints] == pytest.approx(LINEAR_RATES)
    single = [
        gradattr.score(*gradattr.collect(run / name, out=tmp_path / name, target_out=tmp_path / f"{name}-t", **options))
        for name in ("checkpoint-2", "checkpoint-4")
    ]
    expected = np.average(list(map(np.asarray, single)), axis=0, weights=LINEAR_RATES)
    assert np.asarray(gradattr.score(train, target)) == pytest.approx(expected, abs=1e-5)

    moved = shutil.copytree(run, tmp_path / "moved")
    backwards = [moved / "checkpoint-4", moved / "checkpoint-2"]
    for index, places in enumerate([{}, {"checkpoints": backwards}]):
        later = gradattr.collect(data=ROWS[:3], like=train, out=tmp_path / f"later{index}.npy", **places)
        assert np.asarray(gradattr.score(train, later)) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(GradattrError, match="checkpoint-2"):
        gradattr.collect(data=ROWS[:3], like=train, out=tmp_path / "one.npy", checkpoints=backwards[0])


def test_a_series_in_parts_equals_one_run(tmp_path, run):
    options = {"checkpoints": run, "data": ROWS, "proj_dim": 16, "store_dtype": "float32"}
    assert gradattr.collect(out=tmp_path / "parts", part="2/2", **options) is None
    parts = gradattr.collect(out=tmp_path / "parts", part="1/2", **options)
    whole = gradattr.collect(out=tmp_path / "whole", **options)
    for index in (0, 1):
        assert_rows_equal(parts.checkpoint(index), whole.checkpoint(index))


def test_one_checkpoints_model_is_freed_before_the_next_is_built(tmp_path, run, monkeypatch):
    built, alive, build = [], [], LlamaModel.__init__

    def watched(model, *arguments, **more):
        alive.append(sum(earlier() is not None for earlier in built))
        built.append(weakref.ref(model))
        build(model, *arguments, **more)

    monkeypatch.setattr(LlamaModel, "__init__", watched)
    options = {"data": ROWS, "target": ROWS[:1], "transform": "adam", "proj_dim": 64}
    gc.disable()  # or it might happen to do what gradattr must
    try:
        stores = gradattr.collect(checkpoints=run, out=tmp_path / "train", target_out=tmp_path / "target", **options)
        gradattr.score(*stores, exact=True, data=ROWS, target_data=ROWS[:1])
    finally:
        gc.enable()
    assert len(alive) >= 8 and not any(alive), alive


@pytest.mark.parametrize("logging_steps", [1, 1000])
def test_a_trainers_run(tmp_path, llama_folder, logging_steps):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "learning_rate": 1e-2}
    arguments = TrainingArguments(tmp_path / "run", logging_steps=logging_steps, use_cpu=True, report_to=[], **settings)
    Trainer(tiny_model(tie_word_embeddings=True), arguments, train_dataset=ROWS).train()
    options = {"data": ["Some text."], "transform": "adam", "proj_dim": 16}
    store = gradattr.collect(llama_folder, checkpoints=tmp_path / "run", out=tmp_path / "store", **options)
    rates = [item.learning_rate for item in store.header.checkpoints]
    assert rates == pytest.approx(LINEAR_RATES)


def trainers_run(folder, scheduler=None, **settings):
    """The checkpoints of 12 steps, and the mean of the rates that the optimizer had before each."""
    settings = {"max_steps": 12, "save_steps": 4, "per_device_train_batch_size": 1, "learning_rate": 1e-2} | settings
    model, used = tiny_model(num_hidden_layers=1), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    optimizer.register_step_pre_hook(lambda *_: used.append(optimizer.param_groups[0]["lr"]))
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    Trainer(model, arguments, train_dataset=ROWS, optimizers=(optimizer, scheduler and scheduler(optimizer))).train()
    return [folder / f"checkpoint-{step}" for step in (4, 8, 12)], np.reshape(used, (3, 4)).mean(1)


def learning_rates(folders):
    out = folders[0].with_name("store")
    store = gradattr.collect(checkpoints=folders, data=ROWS[:1], out=out, features="hidden", overwrite=True)
    return [item.learning_rate for item in store.header.checkpoints]


@pytest.mark.parametrize(
    "settings",
    [
        {"logging_steps": 5},
        {"logging_strategy": "no", "warmup_steps": 0.4, "lr_scheduler_type": "cosine"},
        {"warmup_steps": 3, "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.3}},
    ],
)
def test_rates_that_were_not_logged_come_from_the_schedule(tmp_path, capsys, settings):
    folders, expected = trainers_run(tmp_path, **settings)
    assert learning_rates(folders) == pytest.approx(expected)
    assert learning_rates(folders[:1]) == pytest.approx(expected[:1])
    assert "--checkpoint-weights" not in capsys.readouterr().err


def test_rates_of_a_custom_scheduler_are_not_guessed(tmp_path, capsys):
    folders, _ = trainers_run(tmp_path, lambda adam: torch.optim.lr_scheduler.ExponentialLR(adam, 0.97))
    assert learning_rates(folders) == [None] * 3
    assert "--checkpoint-weights" in capsys.readouterr().err
    (folders[1] / "trainer_state.json").write_text("[")
    with pytest.raises(GradattrError, match="checkpoint-8/trainer_state.json"):
        learning_rates(folders)


def test_saved_token_options_that_cannot_be_read_are_not_ignored(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    (tmp_path / "model/checkpoint.json").write_text('{"tokens": {"max_length": 3')
    with pytest.raises(GradattrError, match="checkpoint.json"):
        gradattr.collect(tmp_path / "model", ROWS, out=tmp_path / "store", device="cpu")


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(GradattrError, match=f"{tmp_path.name} .*checkpoint-N"):
        gradattr.collect(checkpoints=tmp_path, data=ROWS)
    with pytest.raises(GradattrError, match="adapter=.*checkpoints"):
        gradattr.collect(checkpoints=tmp_path, adapter="a", data=ROWS)


def test_like_takes_one_checkpoint_of_a_series_or_one_that_has_moved(tmp_path, run):
    options = {"data": ROWS[:2], "proj_dim": 16}
    series = gradattr.collect(checkpoints=run, out=tmp_path / "all.npy", **options)
    first = np.load(tmp_path / "all.checkpoint-0.npy")
    for index, like in enumerate([tmp_path / "all.checkpoint-0.npy", series.checkpoint(0)]):
        np.testing.assert_array_equal(gradattr.collect(data=ROWS[:2], like=like, out=tmp_path / f"{index}"), first)
    alone = gradattr.collect(run / "checkpoint-2", out=tmp_path / "alone", **options)
    moved = shutil.copytree(run / "checkpoint-2", tmp_path / "moved")
    np.testing.assert_array_equal(gradattr.collect(moved, ROWS[:2], like=alone, out=tmp_path / "later"), first)
    with pytest.raises(GradattrError, match="seed.*like="):
        gradattr.collect(like=alone, out=tmp_path / "other", seed=1, **options)


@pytest.mark.parametrize("key", ["model", "adapter"])
def test_a_run_given_for_a_checkpoint_names_its_latest(tmp_path, run, key):
    with pytest.raises(GradattrError, match="checkpoint-4"):
        gradattr.collect(data=ROWS, out=tmp_path / "store", **{key: run})
