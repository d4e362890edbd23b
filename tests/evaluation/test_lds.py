import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.evaluation import reference
from tests.tiny import save_tiny, token_rows


def kept(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        return dict(arrays)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".npz", ".safetensors")}


def test_losses_are_those_of_plain_retraining(setting, truth):
    runs = [kept(truth, f"subset-{at}") for at in range(6)]
    assert all(len(set(run["rows"]) - {3}) == 6 for run in runs)
    assert len({tuple(run["rows"]) for run in runs}) == 6
    for run in (runs[0], runs[5], kept(truth, "all"), kept(truth, "start")):
        expected = reference.losses(reference.retrained(setting, run["rows"]), setting["target"])
        np.testing.assert_allclose(run["losses"], expected, atol=2e-4)
    assert np.nanmean(np.abs(runs[0]["losses"] - runs[5]["losses"])) > 0.02


@pytest.mark.parametrize(("drop_fraction", "kept_rows"), [(0.1, 11), (0.9, 2)])
def test_dropped_rows_can_stay_in_their_batches(setting, tmp_path, drop_fraction, kept_rows):
    options = {"drop_fraction": drop_fraction, "runs": 2, "repeats": 0, "out": tmp_path / "truth"}
    assert gradattr.evaluate("lds", **setting, **options, zero_weight=True).agreement is None
    run = kept(tmp_path / "truth", "subset-1")
    expected = reference.losses(reference.retrained(setting, run["rows"], zero_weight=True), setting["target"])
    np.testing.assert_allclose(run["losses"], expected, atol=2e-4)
    assert len(run["rows"]) == kept_rows
    with pytest.raises(GradattrError, match="zero_weight"):
        gradattr.evaluate("lds", **setting, **options)


def test_agreement_is_that_of_retraining_in_another_order(setting, truth):
    first, second = (
        np.array([kept(truth, f"subset-{at}{end}")["losses"] for at in range(6)]) for end in ("", "-again")
    )
    again = reference.retrained(setting, kept(truth, "subset-2")["rows"], seed=1)
    np.testing.assert_allclose(second[2], reference.losses(again, setting["target"]), atol=2e-4)
    expected = np.mean([spearmanr(first[:, at], second[:, at]).statistic for at in (0, 2, 3, 4, 5)])
    result = gradattr.evaluate("lds", out=truth)
    assert result.agreement.value == pytest.approx(expected) and f"agree at {expected:.4f}" in str(result)


def test_baselines(setting, truth):
    model, sets = AutoModelForCausalLM.from_pretrained(truth / "checkpoint"), (setting["data"], setting["target"])
    np.testing.assert_allclose(reference.losses(model, sets[1]), kept(truth, "all")["losses"], atol=1e-5)
    np.testing.assert_allclose(kept(truth, "baselines")["hidden"], reference.hidden_cosines(model, *sets), atol=1e-5)
    np.testing.assert_allclose(kept(truth, "baselines")["bm25"], reference.bm25(*sets), rtol=1e-5)


@pytest.mark.parametrize(("report_on", "targets"), [(None, [0, 2, 3, 4, 5]), ("2-4", [2, 3]), ("6-6", [5])])
def test_score_is_scipys_spearman(truth, report_on, targets):
    runs = [kept(truth, f"subset-{at}") for at in range(6)]
    members, losses = np.array([np.isin(range(13), run["rows"]) for run in runs]), np.array([r["losses"] for r in runs])
    fitted = np.linalg.pinv(members) @ -np.nan_to_num(losses)
    scores = {"fitted": fitted, "tied": np.random.default_rng(0).integers(0, 3, (13, 6)), "zero": np.zeros((13, 6))}
    result = gradattr.evaluate("lds", out=truth, scores=scores, report_on=report_on)
    values = {name: estimate.value for name, estimate in result.estimates.items()}
    assert list(values) == ["fitted", "tied", "zero", "bm25", "hidden", "random"]
    for name, matrix in (("tied", scores["tied"]), ("bm25", kept(truth, "baselines")["bm25"].astype(float))):
        expected = np.mean([spearmanr((members @ matrix)[:, at], -losses[:, at]).statistic for at in targets])
        assert values[name] == pytest.approx(expected)
    assert values["fitted"] == pytest.approx(1) and values["zero"] == 0
    assert result.difference("tied", "bm25").value == pytest.approx(values["tied"] - values["bm25"])
    assert result.ratio("tied", "fitted").value == pytest.approx(values["tied"])
    assert result.difference("tied", "tied") == (0, 0, 0)


def test_from_checkpoint_to_report(setting, truth, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sets = {key: setting[key] for key in ("data", "target", "params")}
    gradattr.collect(model=truth / "checkpoint", **sets, transform="rms", proj_dim=64)
    gradattr.score("train.npy", "target.npy", out="rms.npy")
    np.save("bare.npy", np.load("rms.npy"))
    capsys.readouterr()
    main(["evaluate", "lds", "--out", str(truth), "--scores", "rms.npy,bare.npy"])
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    expected = gradattr.evaluate("lds", out=truth, scores=np.load("rms.npy")).estimates["scores 1"]
    assert rows["rms.npy"][:3] == [f"{expected.value:.4f}", "±", f"{expected.high - expected.value:.4f}"]
    assert rows["bare.npy"][-3:] == ["+0.0000", "±", "0.0000"]

    gradattr.collect(like="train.npy", data=setting["target"][::-1], out="other.npy")
    gradattr.score("train.npy", "other.npy", out="reversed.npy")
    with pytest.raises(GradattrError, match="reversed.npy.*target="):
        gradattr.evaluate("lds", out=truth, scores="reversed.npy")


def test_adapter_is_the_one_that_train_gives(setting, tmp_path):
    options = setting | {"params": "lora", "lora_rank": 2, "seed": 5}
    gradattr.evaluate("lds", **options, runs=2, out=tmp_path / "truth")
    del options["target"]
    last = gradattr.train(**options, out=tmp_path / "run")[-1]
    for name in ("adapter_model.safetensors", "optimizer/moments-00000.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / "truth/checkpoint" / name), load_file(last / name))


def test_resumes_with_a_model_that_has_moved(setting, truth, tmp_path):
    out = shutil.copytree(truth, tmp_path / "truth")
    (out / "subset-4.npz").unlink()
    with pytest.raises(GradattrError, match="runs=4"):
        gradattr.evaluate("lds", out=out)
    assert "over 4 subsets" in str(gradattr.evaluate("lds", out=out, runs=4))
    before = stamps(out)
    moved = setting | {"model": shutil.copytree(setting["model"], tmp_path / "moved")}
    gradattr.evaluate("lds", **moved, runs=7, out=out)
    assert {path.name for path, _ in stamps(out).items() - before.items()} == {"subset-4.npz", "subset-6.npz"}
    np.testing.assert_array_equal(kept(out, "subset-4")["losses"], kept(truth, "subset-4")["losses"])

    (out / "subset-2.npz").write_bytes((out / "subset-2.npz").read_bytes()[:-30])
    with pytest.raises(GradattrError, match="subset-2.npz"):
        gradattr.evaluate("lds", out=out)


def test_other_settings_are_refused(setting, truth, tmp_path):
    before, record = stamps(truth), json.loads((truth / "evaluation.json").read_text())
    changes = {
        "lr=.*0.01.*0.02": {"lr": 0.02},
        "params=": {"params": "full"},
        "fraction=": {"fraction": 0.25},
        "seed=": {"seed": 1},
        "data=": {"data": setting["data"][::-1]},
        "target=": {"target": token_rows(6, seed=2)},
        "model=": {"model": save_tiny(tmp_path, seed=1, tie_word_embeddings=True)},
    }
    for message, change in changes.items():
        with pytest.raises(GradattrError, match=message):
            gradattr.evaluate("lds", **setting | change, runs=9, out=truth)
    assert stamps(truth) == before and json.loads((truth / "evaluation.json").read_text()) == record


@pytest.mark.parametrize(
    ("measure", "options", "message"),
    [
        ("ldss", {}, "ldss.*lds"),
        ("lds", {"scores": np.zeros(13)}, "aggregate="),
        ("lds", {"scores": np.zeros((6, 13))}, r"shape \[6, 13\]"),
        ("lds", {"scores": np.full((13, 6), np.nan)}, "NaN"),
        ("lds", {"scores": {"bm25": np.zeros((13, 6))}}, "bm25"),
        ("lds", {"scores": "absent.npy"}, "absent.npy"),
        ("lds", {"report_on": "2-7"}, "report_on="),
        ("lds", {"report_on": "0-3"}, "report_on="),
        ("lds", {"report_on": "2-2"}, "target="),
        ("lds", {"lr": 0.1}, "model=.*data=.*target="),
        ("lds", {"sample": 8}, "sample="),
        ("selection", {"model": "m", "data": "d", "target": "t"}, "evaluate lds"),
        ("projection", {"store": "s"}, "out="),
    ],
)
def test_bad_input(truth, measure, options, message):
    with pytest.raises(GradattrError, match=message):
        gradattr.evaluate(measure, out=truth, **options)


def test_nothing_is_written_before_a_refusal(setting, tmp_path):
    for change, message in (({"scores": np.zeros((2, 2))}, "shape"), ({"params": "absent"}, "absent")):
        with pytest.raises(GradattrError, match=message):
            gradattr.evaluate("lds", **setting | change, out=tmp_path / "truth")
    assert not any(tmp_path.iterdir())
    (tmp_path / "mine.txt").touch()
    with pytest.raises(GradattrError, match="out="):
        gradattr.evaluate("lds", **setting, out=tmp_path)
