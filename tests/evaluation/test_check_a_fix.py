"""`evaluate removal --follow`, the settings of a removal without it, and `evaluate compare`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel
from transformers import AutoModelForSequenceClassification

import gradattr
from gradattr import GradattrError
from tests.evaluation.recorded import PAIRS, ROWS, TARGETS, load, train, train_with_trl
from tests.tiny import tiny_model, tiny_tokenizer

CHOSEN = [1, 4, 5, 6, 8, 9, 11]  # so many that some batches and steps lose all their labels
SCORES = {"ours": np.isin(range(len(ROWS)), CHOSEN).astype(float)}
ASKED = {"prompts": [{"prompt": word} for word in "abcdefgh"], "max_new_tokens": 6, "samples": 2}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(llama_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(load(llama_folder), out, optim="adafactor", gradient_accumulation_steps=1).save_pretrained(out / "saved")
    return out


def mean_loss(model, rows):
    return gradattr.collect(model.eval(), rows, proj_dim=8, out="losses.npy", overwrite=True).facts().loss.mean()


def removal(run, **options):
    defaults = {"follow": run, "data": ROWS, "scores": SCORES, "count": len(CHOSEN), "out": "check"}
    return gradattr.evaluate("removal", **defaults | options)


def test_a_replayed_removal_is_the_trainers_own_retraining_with_those_labels_masked(llama_folder, run, capsys):
    result = removal(run, target=TARGETS)
    assert "2 trainings" in capsys.readouterr().err
    masked = [row | {"labels": [-100] * len(row["labels"])} if at in CHOSEN else row for at, row in enumerate(ROWS)]
    for name, rows in {"all rows": ROWS, "ours": masked}.items():
        model = train(load(llama_folder), name, rows, optim="adafactor", gradient_accumulation_steps=1)
        assert result.estimates[name].value == pytest.approx(mean_loss(model, TARGETS), abs=1e-5)
    assert result.estimates["untrained"].value == pytest.approx(mean_loss(load(llama_folder), TARGETS), abs=1e-5)
    assert abs(result.difference("ours", "all rows").value) > 1e-3
    assert list(result.estimates) == list(result.loss.estimates) == ["all rows", "ours", "random", "untrained"]

    written = {path: path.stat().st_mtime_ns for path in Path("check").glob("*.npz")}
    assert removal(run, target=TARGETS, runs=2).estimates["ours"] == result.estimates["ours"]
    assert len(list(Path("check").glob("*.npz"))) == len(written) + 1
    assert written == {path: path.stat().st_mtime_ns for path in written}
    with pytest.raises(GradattrError, match="target"):
        removal(run, target=TARGETS[:2])


def test_a_masked_pair_has_no_gradient_and_still_counts_in_its_batch(llama_folder):
    pytest.importorskip("trl")
    train_with_trl("DPO", load(llama_folder), "run", PAIRS)
    result = removal("run", data=PAIRS, target=TARGETS, scores={"ours": -np.arange(len(PAIRS))}, count=3)
    # The same holds for a pair of two equal replies.
    tied = [pair | {"rejected": pair["chosen"]} for pair in PAIRS[:3]] + PAIRS[3:]
    expected = mean_loss(train_with_trl("DPO", load(llama_folder), "tied", tied), TARGETS)
    assert result.estimates["ours"].value == pytest.approx(expected, abs=1e-4)
    assert abs(result.difference("ours", "all rows").value) > 1e-3


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_a_packed_row_is_masked_and_its_neighbours_are_not(llama_folder, strategy):
    pytest.importorskip("trl")
    settings = {"packing": True, "packing_strategy": strategy, "max_length": 32}
    train_with_trl("SFT", load(llama_folder), "run", ROWS, **settings)
    masked = [row | {"labels": [-100] * len(row["labels"])} if at in CHOSEN else row for at, row in enumerate(ROWS)]
    expected = mean_loss(train_with_trl("SFT", load(llama_folder), "masked", masked, **settings), TARGETS)
    assert removal("run", target=TARGETS).estimates["ours"].value == pytest.approx(expected, abs=1e-4)


def test_scores_along_the_run_may_lead_with_a_sequence_that_the_data_lacks(llama_folder, run):
    stores = gradattr.collect(follow=run, data=ROWS[:-1], target=ROWS[-1:], proj_dim=256)
    assert np.argmax(gradattr.score(*stores, aggregate="mean", out="scores.npy")) == len(ROWS) - 1
    result = removal(run, data=ROWS[:-1], target=TARGETS, scores="scores.npy", count=1)
    whole = removal(run, target=TARGETS, scores={"last": np.arange(len(ROWS))}, count=1, out="whole")
    assert result.estimates["scores.npy"] == whole.estimates["last"]


def test_a_model_judge_reads_each_distinct_reply_once(run, monkeypatch):
    classifier = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=2).config)
    classifier.score.weight.data[:] = 0  # so every reply gets the first label
    classifier.save_pretrained("judge")
    tiny_tokenizer().save_pretrained("judge")
    read, forward = [], type(classifier).forward

    def reading(self, input_ids):
        read.append(tuple(input_ids[0].tolist()))
        return forward(self, input_ids=input_ids)

    monkeypatch.setattr(type(classifier), "forward", reading)
    result = removal(run, **ASKED, judge_model="judge", judge_label="LABEL_0")
    assert {estimate.value for estimate in result.estimates.values()} == {1}
    assert 1 < len(read) == len(set(read))


def test_a_run_with_dropout_is_replayed_with_dropout(llama_folder):
    losses = []
    for dropout in (0, 0.5):
        train(load(llama_folder, lora_dropout=dropout), f"run{dropout}")
        losses.append(removal(f"run{dropout}", target=TARGETS, out=f"check{dropout}").estimates["ours"].value)
    assert 1e-4 < abs(losses[0] - losses[1]) < 0.1


def test_nothing_is_trained_if_the_model_lacks_the_behaviour(run):
    with pytest.raises(GradattrError, match="prompts"):
        removal(run, **ASKED, judge_pattern="no such reply")
    assert [path.name for path in Path("check").glob("*.npz")] == ["all.npz"]
    assert removal(run, **ASKED, judge_pattern="^").estimates["ours"] == pytest.approx((1, 0.6, 1), abs=0.05)


@pytest.mark.parametrize("option", [{"lr": 0.1}, {"params": "lora"}, {"epochs": 2}, {"model": "other"}], ids=str)
def test_a_replay_refuses_training_options(run, option):
    with pytest.raises(GradattrError, match=f"{next(iter(option))}.*follow"):
        removal(run, target=TARGETS, **option)


def test_a_run_without_a_record_is_refused(llama_folder):
    gradattr.train(model=llama_folder, data=ROWS, params="lora", out="run", snapshots=0)
    with pytest.raises(GradattrError, match="follow"):
        removal("run", target=TARGETS)


@pytest.mark.parametrize("engine", ["gradattr", "Trainer"])
def test_removal_without_follow_repeats_the_training_behind_the_scores(llama_folder, run, engine):
    tuned = run / "saved"
    if engine == "gradattr":
        settings = {"params": "lora", "lr": 0.02, "schedule": "linear", "epochs": 2, "lora_rank": 2}
        *_, tuned = gradattr.train(model=llama_folder, data=ROWS, out="run", **settings)
    stores = gradattr.collect(tuned, ROWS, target=TARGETS, proj_dim=64)
    gradattr.score(*stores, aggregate="mean", out="scores.npy")
    options = {"follow": None, "model": llama_folder, "params": "lora", "scores": "scores.npy", "runs": 2}
    for _ in range(2):  # the second time from the folder
        result = removal(None, target=TARGETS, **options)
        assert result.estimates["all rows"].value == pytest.approx(stores[1].facts().loss.mean(), abs=1e-4)
    assert "--lr 0.005" in str(removal(None, target=TARGETS, **options, lr=0.005, out="other"))


def test_compare_gives_paired_losses_and_rates(llama_folder, run):
    models = {"model": run / "saved", "fixed": llama_folder}
    result = gradattr.evaluate("compare", **models, target=TARGETS, other=ROWS)
    for found, rows in ((result, TARGETS), (result.loss, ROWS)):
        before, after = (
            gradattr.collect(model, rows, proj_dim=8, overwrite=True).facts().loss for model in models.values()
        )
        wanted = ttest_rel(after, before).confidence_interval()
        assert found.difference("after", "before") == pytest.approx(((after - before).mean(), *wanted), abs=1e-4)

    shutil.copytree(run / "saved", "copy")
    same = gradattr.evaluate("compare", model=run / "saved", fixed="copy", **ASKED, judge_pattern="[a-m]")
    value, low, high = same.difference("after", "before")
    assert 0 < same.estimates["after"].value < 1 and low < value == 0 < high
    with pytest.raises(GradattrError, match="lr"):
        gradattr.evaluate("compare", **models, target=TARGETS, lr=0.1)
