"""`score --exact` on stores."""

import csv
import shutil

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from gradattr.store.array_record import ArrayRecord
from tests.attribution.exact.reference import products, write_rows
from tests.exact import row_loss
from tests.tiny import tiny_model

TOP = 3


@pytest.fixture(scope="module")
def stores(case, tmp_path_factory):
    """Noisy enough that the projected rankings are wrong, and fine enough that most rows can be passed over."""
    folder = tmp_path_factory.mktemp("stores")
    train = gradattr.collect(case.model, case.files["train"], out=folder / "train.npy", proj_dim=16384)
    return train, *(gradattr.collect(data=case.files[name], like=train, out=folder / name) for name in "ab")


def assert_reranked(scores, projected, expected):
    """Both ends are the true ones, what is marked exact is so, and all else is untouched."""
    actual, projected, exact, expected = (
        np.asarray(item).reshape(len(expected), -1) for item in (scores, projected, scores.errors() == 0, expected)
    )
    np.testing.assert_allclose(actual[exact], expected[exact], atol=2e-5 * np.abs(expected).max())
    assert np.array_equal(actual[~exact], projected[~exact])
    for column, order in enumerate(np.argsort(expected, axis=0).T):
        assert [(item.row, item.error) for item in scores.top(column)] == [(row, 0) for row in order[::-1][:TOP]]
        assert [(item.row, item.error) for item in scores.bottom(column)] == [(row, 0) for row in order[:TOP]]
    return exact


@pytest.mark.parametrize(
    "metric, aggregate", [("cosine", None), ("dot", None), ("cosine", "mean"), ("dot", "max"), ("cosine", "group-max")]
)
def test_both_ends_become_the_true_ones(case, stores, metric, aggregate):
    a, b = (products(case.gradients["train"], case.gradients[name], metric) for name in "ab")
    by_set = {
        "mean": [a.mean(1), b.mean(1)],
        "max": [a.max(1), b.max(1)],
        "group-max": [np.maximum(a[:, [0, 2]].mean(1), a[:, 1]), b.mean(1)],
    }.get(aggregate)
    options = {"metric": metric, "aggregate": aggregate, "weights": aggregate and "1,-0.5", "top_k": TOP}
    options["group_by"] = "topic" if aggregate == "group-max" else None
    scores = gradattr.score(*stores, exact=True, **options)
    expected = by_set[0] - by_set[1] / 2 if by_set else np.hstack([a, b])
    exact = assert_reranked(scores, gradattr.score(*stores, **options), expected)
    if by_set:
        assert scores.top()[0].by_set == pytest.approx([item[expected.argmax()] for item in by_set], rel=1e-3, abs=1e-6)
    assert aggregate != "mean" or not exact.all()


def test_a_budget_takes_the_likeliest_rows_and_says_what_is_left(case, stores):
    expected, options = (
        products(case.gradients["train"], case.gradients["a"]).mean(1),
        {"aggregate": "mean", "top_k": TOP},
    )
    projected = gradattr.score(*stores[:2], **options)
    for budget, words in ((4, "2 listed rows kept a projected"), (9, "other rows lie within"), (80, "was enough")):
        scores = gradattr.score(*stores[:2], exact=True, exact_rows=budget, **options)
        exact = scores.errors() == 0
        assert words in str(scores) and (exact.sum() == budget or budget == 80)
        assert exact[[np.argmax(projected), np.argmin(projected)]].all()
        np.testing.assert_allclose(np.asarray(scores)[exact], expected[exact], atol=1e-5)
    assert_reranked(scores, projected, expected)


def test_each_pass_takes_only_the_rows_of_its_targets_and_files_mark_them(case, stores, tmp_path):
    expected, projected = products(case.gradients["train"], case.gradients["a"]), gradattr.score(*stores[:2])
    assert not np.array_equal(np.argsort(projected, axis=0)[-TOP:], np.argsort(expected, axis=0)[-TOP:])
    options = {"exact": True, "top_k": TOP, "target_memory": 0}
    scores = gradattr.score(*stores[:2], out=tmp_path / "s.npy", **options)
    exact = assert_reranked(scores, projected, expected)
    assert (exact.any(axis=1) & ~exact.all(axis=1)).any()
    assert np.array_equal(np.load(tmp_path / "s.npy"), scores)
    assert np.array_equal(ArrayRecord(tmp_path / "s.npy").tensors.read("exact"), np.argwhere(exact))
    assert f"exact       {exact.sum()} of 240 scores" in gradattr.info(tmp_path / "s.npy")
    assert str(scores).count(" exact ") == 1 + 3 * 2 * TOP and "±" not in str(scores)
    gradattr.score(*stores[:2], out=tmp_path / "s.csv", **options)
    assert {float(line["error"]) for line in csv.DictReader((tmp_path / "s.csv").read_text().splitlines())} == {0}


@pytest.mark.parametrize("transform", ["adam", "rms"])
def test_a_series_that_has_moved(case, run, tmp_path, transform):
    rows, first = case.rows["train"][:16], shutil.copytree(run.folder, tmp_path / "first")
    options = {"data": rows, "target": case.files["a"], "transform": transform, "proj_dim": 512}
    both = gradattr.collect(checkpoints=first, out=tmp_path / "train", target_out=tmp_path / "a.npy", **options)
    expected, options = run.scores(rows, case.rows["a"], transform), {"exact": True, "top_k": TOP, "data": rows}
    assert_reranked(gradattr.score(*both, **options), gradattr.score(*both), expected)

    shutil.rmtree(first)
    with pytest.raises(GradattrError, match="checkpoints="):
        gradattr.score(*both, **options)
    late, early = run.folder / "checkpoint-2", run.folder / "checkpoint-1"
    assert_reranked(gradattr.score(*both, checkpoints=[late, early], **options), gradattr.score(*both), expected)
    with pytest.raises(GradattrError, match="checkpoint-1"):
        gradattr.score(*both, checkpoints=late, **options)
    last = {"checkpoint_weights": "0,1"}
    expected = run.scores(rows, case.rows["a"], transform, weights=(0, 1))
    assert_reranked(gradattr.score(*both, checkpoints=late, **last, **options), gradattr.score(*both, **last), expected)


def test_other_optimizer_state_is_refused(case, run, tmp_path):
    options = {"data": case.files["b"], "target": case.files["a"], "transform": "adam", "proj_dim": 64}
    both = gradattr.collect(run.folder / "checkpoint-2", out=tmp_path / "b", target_out=tmp_path / "a", **options)
    with pytest.raises(GradattrError, match="optimizer.state"):
        gradattr.score(*both, exact=True, optimizer_state=run.folder / "checkpoint-1")


def test_text_under_a_fresh_adapter_is_repeated_from_the_record(case, tmp_path):
    rows = [{"q": f"What is {n} + {n}?", "r": f"It is {2 * n}, I think."} for n in range(6)]
    files = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "target.jsonl", rows[:2])
    options = {"data": files[0], "target": files[1], "params": "lora", "seed": 3, "lora_rank": 2, "limit": 5}
    options |= {"prompt_column": "q", "response_column": "r", "max_response_length": 9, "chat_format": "tulu"}
    options |= {"target_prompt_column": "r", "target_response_column": "q", "target_max_response_length": 4}
    whole = gradattr.collect(case.model, out=tmp_path / "w", target_out=tmp_path / "wt", projector="none", **options)
    both = gradattr.collect(case.model, out=tmp_path / "p", target_out=tmp_path / "pt", proj_dim=16, **options)
    expected = products(*(np.asarray(store, np.float64) for store in whole))
    for pair in (both, whole):
        assert np.asarray(gradattr.score(*pair, exact=True)) == pytest.approx(expected, abs=1e-5)


def test_model_and_data_are_checked_by_content(case, stores, tmp_path):
    both, live = stores[:2], AutoModelForCausalLM.from_pretrained(case.model)
    scores = gradattr.score(
        *both, exact=True, top_k=TOP, model=live, data=case.rows["train"], target_data=case.rows["a"]
    )
    assert_reranked(scores, gradattr.score(*both), products(case.gradients["train"], case.gradients["a"]))
    swapped = [case.rows["train"][row] for row in (0, 2, 1, *range(3, 80))]
    for options, message in [
        ({"model": tiny_model(seed=1, tie_word_embeddings=True)}, "\n  weights"),
        ({"data": swapped}, "row 1 .* data="),
        ({"target_data": case.files["b"]}, "2 rows.*3.*target_data="),
        ({"max_length": 8}, "max_length="),
        ({"top_k": 0}, "top_k="),
    ]:
        with pytest.raises(GradattrError, match=message):
            gradattr.score(*both, exact=True, **options)


def test_what_cannot_be_computed_again_is_refused(case, stores, tmp_path):
    with pytest.raises(GradattrError, match="the target array"):
        gradattr.score(stores[0], np.asarray(stores[1]), exact=True)
    with pytest.raises(GradattrError, match="exact="):
        gradattr.score(stores[0], case.files["a"], exact=True)

    def loss(model, batch):
        return 2 * row_loss(model, {"input_ids": batch["input_ids"][0].tolist()})

    custom = gradattr.collect(data=case.files["b"], like=stores[0], out=tmp_path / "custom", loss_fn=loss)
    with pytest.raises(GradattrError, match="loss_fn"):
        gradattr.score(stores[0], custom, exact=True)
