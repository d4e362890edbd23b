"""A followed store is an ordinary one, and --transform auto chooses by the files."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

import gradattr
from gradattr import GradattrError
from tests.collection.follow import reference
from tests.collector_internals import interrupt_once, set_limit
from tests.exact import assert_rows_equal, exact_rows
from tests.printed import numbers_in


def units(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture
def files(run):
    for name, rows in (("rows.jsonl", run.rows), ("targets.jsonl", run.targets)):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data": "rows.jsonl", "target": "targets.jsonl"}


def test_without_a_record_every_row_counts_at_every_checkpoint(run, capsys):
    shutil.copytree(run.folder, "run", ignore=shutil.ignore_patterns("_gradattr-record"))
    rows, targets = gradattr.collect(follow="run", data=run.rows, target=run.targets, projector="none", out="rows")
    assert "3 checkpoints" in capsys.readouterr().err
    model, expected, watcher = copy.deepcopy(run.model).eval(), 0, run.watcher
    for step in (2, 4, 6):
        set_peft_model_state_dict(model, load_file(f"run/checkpoint-{step}/adapter_model.safetensors"))
        rate = (watcher.rates[step - 1] + watcher.rates[step]) / 2 * 2 / 3  # two steps are 2/3 of an epoch
        expected += rate * exact_rows(model, run.rows) / watcher.scales[step] * np.sqrt(watcher.scales[6])
    assert_rows_equal(rows, expected, 1e-4)
    assert_rows_equal(targets, run.expected[1], 1e-4)
    Path("run/checkpoint-2/optimizer.pt").unlink()
    with pytest.raises(GradattrError, match="checkpoint-2.*transform="):
        gradattr.collect(follow="run", data=run.rows, out="other")


def test_it_resumes_splits_into_parts_and_takes_later_targets(run, monkeypatch):
    set_limit(monkeypatch, "batches in a followed window", 1)
    options = {"follow": run.folder, "data": run.rows, "projector": "none", "batch_tokens": 40}
    with monkeypatch.context() as patch:
        batches = interrupt_once(patch, after=9)
        with pytest.raises(KeyboardInterrupt):
            gradattr.collect(**options, out="rows")
        assert "of 11 rows" in gradattr.info("rows") and "11 of 11" not in gradattr.info("rows")
        assert_rows_equal(gradattr.collect(**options, out="rows"), run.expected[0], 1e-4)
        assert sum(map(len, batches)) < 2 * 11 + 6
    assert gradattr.collect(**options, out="parts", part="1/2") is None
    assert_rows_equal(gradattr.collect(**options, out="parts", part="2/2"), run.expected[0], 1e-4)
    later = gradattr.collect(like="parts", data=run.targets)
    assert_rows_equal(later, run.expected[1], 1e-4)
    expected = run.expected[0] @ run.expected[1].T
    np.testing.assert_allclose(gradattr.score("rows", later, metric="dot"), expected, atol=1e-4 * abs(expected).max())
    with pytest.raises(GradattrError, match="follow: "):
        final = run.folder / "_gradattr-record/final"
        gradattr.collect(adapter=final, data=run.rows, projector="none", transform="adam-scale", out="rows")


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_exact_scores_and_explanations(run, files, metric):
    shutil.copytree(run.folder, "run")
    gradattr.collect(follow="run", **files, proj_dim=256, store_dtype="int1")
    rows, targets = map(units, run.expected) if metric == "cosine" else run.expected
    expected = rows @ targets.T
    close = {"atol": 2e-4 * abs(expected).max()}
    found = gradattr.score(*files.values(), follow="run", exact=True, metric=metric)
    np.testing.assert_allclose(found, expected, **close)
    Path("run").rename("moved")
    found = gradattr.score("train", "target.npy", exact=True, metric=metric, follow="moved")
    np.testing.assert_allclose(found, expected, **close)
    with gradattr.session("train", follow="moved") as session:
        before = np.asarray(session.score(run.targets))
        explanation = session.explain(4, run.targets[1], metric=metric)
        np.testing.assert_array_equal(session.score(run.targets), before)
    for total in (explanation.score, explanation.tokens.share.sum(), explanation.layers.share.sum()):
        np.testing.assert_allclose(total, expected[4, 1], **close)
    with pytest.raises(GradattrError, match="follow="):
        gradattr.score("train", "target.npy", exact=True, follow="moved/checkpoint-4")


def test_its_projection_is_measured(run, files):
    gradattr.collect(follow=run.folder, **files, proj_dim=4096)
    assert gradattr.evaluate("projection", store="train.npy", sample=4).estimates[4096].value < 0.05


def test_auto_takes_the_best_that_the_files_allow(run, llama_folder, capsys):
    def chosen(out, data=run.rows, **options):
        store = gradattr.collect(data=data, transform="auto", projector="none", out=out, **options)
        said = next(line for line in capsys.readouterr().err.splitlines() if "--transform auto" in line)
        assert said.partition("since ")[2][:-1] in gradattr.info(out)
        return store, said

    def transform_chosen(out, **options):
        store, said = chosen(out, **options)
        assert store.header.transform in said and "--follow" not in said
        return store.header.transform

    shutil.copytree(run.folder, "run")
    run.model.save_pretrained("run")
    run.model.save_pretrained("alone")
    for name, place in (("a", "run"), ("b", "run/checkpoint-6")):
        store, said = chosen(name, model=place)
        assert "--follow" in said
        assert_rows_equal(store, run.expected[0], 1e-4)
    assert_rows_equal(gradattr.collect(like="a", data=run.targets, transform="auto"), run.expected[1], 1e-4)
    store, said = chosen("c", run.targets + run.rows, model="run")
    assert store.header.transform == "adam-scale" and "--follow" not in said and numbers_in(said)[-2:] == [11, 14]
    assert_rows_equal(np.asarray(store)[:3], run.expected[1], 1e-4)
    assert transform_chosen("d", checkpoints="run") == "adam-scale"
    assert transform_chosen("e", model="alone") == "kfac"
    assert transform_chosen("f", model=llama_folder) == "kfac"
    shutil.copy("run/checkpoint-6/optimizer.pt", "alone")
    assert transform_chosen("e", model="alone") == "kfac"
    assert transform_chosen("g", model="alone") == "adam-scale"
    reference.train(reference.adapted(llama_folder), run.rows, "other", optim="adafactor", save_strategy="epoch")
    assert transform_chosen("h", model="other/checkpoint-6") == "kfac"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "adam"}, "transform"),
        ({"checkpoints": "."}, "follow"),
        ({"bytes_per_row": 64}, "follow"),
        ({"follow": "nowhere"}, "nowhere"),
        ({"follow": "."}, "checkpoint"),
        ({"adapter": "other"}, "other"),
    ],
)
def test_refusals(run, llama_folder, options, message):
    reference.adapted(llama_folder).save_pretrained("other")
    with pytest.raises(GradattrError, match=message):
        gradattr.collect(**{"follow": run.folder, "data": run.rows} | options)
