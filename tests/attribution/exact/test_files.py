"""`score --exact` on data files."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.attribution.exact.reference import gradients, products
from tests.collection.processes import Job
from tests.collector_internals import interrupt_once, watch_batches


def against(case, name, metric="cosine"):
    return products(case.gradients["train"], case.gradients[name], metric)


def assert_close(scores, expected):
    np.testing.assert_allclose(np.asarray(scores), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "metric, aggregate", [("cosine", None), ("dot", None), ("cosine", "mean"), ("dot", "max"), ("cosine", "group-max")]
)
def test_scores_equal_plain_autograds(case, metric, aggregate):
    a, b = against(case, "a", metric)[:12], against(case, "b", metric)[:12]
    expected = {
        None: np.hstack([a, b]),
        "mean": 2 * a.mean(1) - b.mean(1),
        "max": 2 * a.max(1) - b.max(1),
        "group-max": 2 * np.maximum(a[:, [0, 2]].mean(1), a[:, 1]) - b.mean(1),
    }
    options = {"aggregate": aggregate, "weights": aggregate and "2,-1"}
    options["group_by"] = "topic" if aggregate == "group-max" else None
    scores = gradattr.score(*case.files.values(), model=case.model, exact=True, limit=12, metric=metric, **options)
    assert_close(scores, expected[aggregate])
    assert not scores.errors().any()


def test_the_command_shows_each_set_and_feeds_select(case, tmp_path, capsys):
    a, b, out = against(case, "a").mean(1), against(case, "b").mean(1), tmp_path / "scores.npy"
    files = list(map(str, case.files.values()))
    main(
        ["score", *files, "--model", case.model, "--exact", "--aggregate", "mean", "--weights", "1,-1", f"--out={out}"]
    )
    best = np.argsort(b - a)[:5]
    assert f"exact    [{a[best[0]]:+.4f} {b[best[0]]:+.4f}]  row {best[0]}" in capsys.readouterr().out
    assert_close(np.load(out), a - b)
    assert "exact       every score" in gradattr.info(out)
    main(["select", str(out), "--count", "5", "--out", str(tmp_path / "picked.jsonl")])
    picked = list(map(json.loads, (tmp_path / "picked.jsonl").read_text().splitlines()))
    assert [row["input_ids"] for row in picked] == [case.rows["train"][row]["input_ids"] for row in best]


@pytest.mark.parametrize(("transform", "weights"), [("adam", None), ("rms", (1, 2))])
def test_a_series_with_optimizer_state(case, run, transform, weights):
    rows, targets = case.rows["train"][:6], case.rows["a"]
    options = {"checkpoints": run.folder, "transform": transform, "checkpoint_weights": weights}
    scores = gradattr.score(rows, targets, exact=True, aggregate="max", **options)
    assert_close(scores, run.scores(rows, targets, transform, weights=weights or run.RATES).max(1))


@pytest.mark.parametrize("options", [{}, {"plain_autograd": True}, {"transform": "sign"}])
def test_a_live_model_and_some_of_its_parameters(case, options):
    model, rows = AutoModelForCausalLM.from_pretrained(case.model), case.rows["train"][:4]
    scores = gradattr.score(rows, case.rows["b"], model=model, exact=True, params="mlp|norm", **options)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("mlp" in name or "norm" in name)
    train_gradients = gradients(model, rows)
    expected = products(
        np.sign(train_gradients) if "transform" in options else train_gradients, gradients(model, case.rows["b"])
    )
    assert np.asarray(scores) == pytest.approx(expected, abs=1e-5)


def test_targets_that_do_not_fit_take_several_passes(case, capsys):
    two = 2.5 * 4 * case.gradients["a"].shape[1] / 1e9
    scores = gradattr.score(*case.files.values(), model=case.model, exact=True, limit=5, target_memory=two)
    assert "3 passes" in capsys.readouterr().err
    assert_close(scores, np.hstack([against(case, "a"), against(case, "b")])[:5])


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_means_that_do_not_fit_become_one_vector(case, tmp_path, monkeypatch, metric):
    batches = watch_batches(monkeypatch, set_size=13)
    rows = [*case.rows["train"][:12], {"input_ids": [5, 6], "labels": [-100, -100]}]
    options = {"model": case.model, "exact": True, "aggregate": "mean", "metric": metric, "target_memory": 0}
    options |= {"top_k": 2, "out": tmp_path / "scores.jsonl", "overwrite": True}
    by_set = np.stack([against(case, name, metric)[:12].mean(1) for name in "ab"], axis=1)
    for weights in ((30, -20), (1, 2)):
        batches.clear()
        scores = gradattr.score(rows, case.files["a"], case.files["b"], weights=weights, **options)
        assert_close(scores, [*by_set @ weights, 0])
        computed = np.concatenate(batches)
        assert len(computed) == len(set(computed)) >= 12
        listed = [*scores.top(), *scores.bottom()]
        assert_close([item.by_set for item in listed], by_set[[item.row for item in listed]])
        lines = map(json.loads, options["out"].read_text().splitlines())
        assert {line["row"] for line in lines if line["score_2"] is not None} == {item.row for item in listed}


def test_rows_without_labels_are_neither_ranked_nor_averaged(case):
    empty = {"input_ids": [5, 6], "labels": [-100, -100]}
    rows, targets, expected = [empty, *case.rows["train"][:3]], [empty, *case.rows["a"]], against(case, "a")[:3]
    scores = gradattr.score(rows, targets, model=case.model, exact=True, aggregate="mean")
    assert_close(scores, [0, *expected.mean(1)])
    assert {item.row for item in scores.top()} == {1, 2, 3}
    assert_close(gradattr.score(rows, targets, model=case.model, exact=True), np.pad(expected, ((1, 0), (1, 0))))


def test_a_stopped_run_resumes_and_only_its_own_work_is_reused(case, tmp_path, monkeypatch):
    batches = interrupt_once(monkeypatch, after=6, set_size=20)

    def score(name="a", **options):
        options |= {"model": case.model, "limit": 20, "aggregate": "mean", "batch_tokens": 32}
        return gradattr.score(case.files["train"], case.files[name], exact=True, out=tmp_path / "s.npy", **options)

    with pytest.raises(KeyboardInterrupt):
        score()
    assert_close(score(), against(case, "a")[:20].mean(1))
    assert_close(score(weights=-3), -3 * against(case, "a")[:20].mean(1))
    assert sorted(np.concatenate(batches)) == list(range(20))
    assert_close(score("b"), against(case, "b")[:20].mean(1))
    assert_close(score(metric="dot"), against(case, "a", "dot")[:20].mean(1))


def test_a_target_with_no_finite_gradient_is_refused(case):
    model = AutoModelForCausalLM.from_pretrained(case.model)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(GradattrError, match="Row . of .*b.jsonl.*finite"):
        gradattr.score(case.files["train"], case.files["b"], model=model, exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "model="),
        ({"exact": False}, "model=.*exact=True"),
        ({"metric": "influence"}, "exact="),
        ({"aggregate": "mean"}, "weights="),
        ({"proj_dim": 8}, "proj_dim="),
        ({"transform": "adam"}, "optimizer.state"),
        ({"aggregate": "group-max", "group_by": "topik", "weights": "1,1"}, "topik"),
        ({"out": "taken.csv"}, "taken.csv"),
    ],
)
def test_refusals_come_before_the_weights_are_read(case, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.csv").touch()
    hollow = shutil.copytree(case.model, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(GradattrError, match=message):
        gradattr.score(*case.files.values(), **{"model": hollow, "exact": True} | options)


def on_each_rank(model, out, files):
    dist.init_process_group("gloo")
    options = {"exact": True, "aggregate": "mean", "weights": "1,-1", "batch_tokens": 24, "top_k": 1}
    for mode, memory in (("ddp", 4), ("fsdp", 0)):
        if not memory:
            pytest.MonkeyPatch().setattr("gradattr.attribution.exact.target_gradients.BUFFER_NUMBERS", 0)
        mode_options = {"parallel": mode, "target_memory": memory, "out": out / f"{mode}.npy"}
        scores = gradattr.score(*files, model=model, limit=21, **mode_options, **options)
        assert np.array_equal(scores, np.load(mode_options["out"]))
    stores = [
        gradattr.collect(model, file, out=out / f"store{index}", parallel="ddp") for index, file in enumerate(files)
    ]
    gradattr.score(*stores, parallel="ddp", out=out / "reranked.npy", **options)
    dist.destroy_process_group()


def test_two_ranks(case, tmp_path):
    codes, printed = Job(on_each_rank, case.model, tmp_path, list(case.files.values()), ranks=2).wait()
    assert codes == [0, 0], printed
    expected = against(case, "a").mean(1) - against(case, "b").mean(1)
    for mode in ("ddp", "fsdp"):
        assert_close(np.load(tmp_path / f"{mode}.npy"), expected[:21])
    ends = np.argsort(expected)[[0, -1]]
    assert_close(np.load(tmp_path / "reranked.npy")[ends], expected[ends])


@pytest.mark.gpu
def test_on_a_gpu(case):
    scores = gradattr.score(case.files["train"], case.files["a"], model=case.model, exact=True, device="cuda")
    assert np.asarray(scores) == pytest.approx(against(case, "a"), abs=1e-4)
