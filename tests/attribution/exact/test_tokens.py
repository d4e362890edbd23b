"""`score --exact --token-scores`, against one autograd call for each token, and against the rows' exact scores."""

from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from tests.attribution.exact.reference import write_rows
from tests.collector_internals import set_limit
from tests.exact import exact_rows, with_lora
from tests.gradients.objective_reference import PAIRS, ROWS, TERMS, VECTOR
from tests.launch import launch
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer, token_rows

TARGETS = token_rows(3, seed=1), token_rows(2, seed=2)
EXACT = {"exact": True, "aggregate": "mean"}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("v.npy", VECTOR)


def live(model):
    return {"model": model, "tokenizer": tiny_tokenizer()}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


def check_tokens_add_up(train, *targets, **options):
    rows = gradattr.score(train, *targets, **EXACT, **options)
    scores = gradattr.score(train, *targets, **EXACT, **options, token_scores="tokens.parquet")
    tokens = scores.tokens()
    assert_close(np.bincount(tokens["row"], tokens["score"], rows.shape[0]), np.asarray(rows))
    assert_close(np.asarray(scores), np.asarray(rows))
    assert (scores.usable == rows.usable).all()
    everything = np.arange(rows.shape[0])
    assert_close(scores.source.train.facts(everything).loss, rows.source.train.facts(everything).loss)
    return scores, rows


@pytest.mark.parametrize("name", TERMS)
def test_a_tokens_score_is_the_product_of_its_own_gradient(name, monkeypatch):
    set_limit(monkeypatch, "logits at once", 7 * VOCABULARY)
    model, options = with_lora(tiny_model()), {"direction": "v.npy"} if name == "direction" else {}
    scores = gradattr.score(
        ROWS, TARGETS[0], **live(model), **EXACT, metric="dot", objective=name, token_scores="t.parquet", **options
    )
    tokens = [(row, position) for row, line in enumerate(ROWS) for position in range(1, len(line["labels"]))]
    tokens = [(row, position) for row, position in tokens if ROWS[row]["labels"][position] != -100]
    terms = [(row, [r for r, _ in tokens[:index]].count(row)) for index, (row, _) in enumerate(tokens)]
    gradients = exact_rows(model, terms, loss=lambda model, term: TERMS[name](model, ROWS[term[0]])[term[1]])
    frame = scores.tokens()
    assert list(zip(frame["row"], frame["position"], strict=True)) == tokens
    assert_close(frame["score"], gradients @ exact_rows(model, TARGETS[0]).mean(0))


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_weighted_targets_and_weighted_or_empty_rows(metric):
    rows = [row | {"w": weight} for row, weight in zip(ROWS, [1, -2, 0, 0.5, 1], strict=True)]
    rows[-1] |= {"labels": [-100] * len(rows[-1]["labels"])}
    options = {"metric": metric, "weights": (2, -1), "weight_column": "w", "keep_bad_rows": True}
    scores, expected = check_tokens_add_up(rows, *TARGETS, **live(tiny_model()), **options)
    assert_close(scores.top()[0].by_set, expected.top()[0].by_set)


@pytest.mark.parametrize("objective", ["loss", "dpo"])
def test_preference_pairs(objective):
    options = {"objective": objective, "target_objective": "dpo", "weights": (-3,)}
    check_tokens_add_up(PAIRS, PAIRS[:2], **live(with_lora(tiny_model())), **options)


def test_several_checkpoints_under_a_linear_transform(run):
    check_tokens_add_up(ROWS, TARGETS[0], checkpoints=str(run.folder), transform="rms")


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_following_a_run(llama_folder, metric):
    data = write_rows(Path("train.jsonl"), ROWS)
    gradattr.train(model=llama_folder, data=data, out="run", params="lora", batch_size=2, lr=0.01, epochs=2)
    check_tokens_add_up(data, TARGETS[0], follow="run", metric=metric)


def test_a_row_that_is_not_finite_is_left_out():
    model = with_lora(tiny_model(tie_word_embeddings=False))
    model.get_input_embeddings().weight.data[7] = np.nan
    rows = [{"input_ids": ids, "labels": ids} for ids in ([4, 5, 6], [4, 7, 6], [6, 5, 4])]
    scores = gradattr.score(rows, rows[:1], **live(model), **EXACT, metric="dot", token_scores="t.parquet")
    assert scores.usable.tolist() == [True, False, True]
    assert np.isfinite(np.asarray(scores)).all()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"transform": "sign"}, "transform"),
        ({"aggregate": "max"}, "aggregate"),
        ({"aggregate": None}, "aggregate"),
        ({"token_scores": "tokens.csv"}, "tokens.csv"),
        ({"token_scores": "mine.parquet"}, "mine.parquet"),
        ({"out": "tokens.parquet"}, "tokens.parquet"),
        ({"parallel": "fsdp"}, "parallel"),
    ],
)
def test_refusals_come_before_the_model_is_loaded(llama_folder, monkeypatch, options, named):
    Path("mine.parquet").write_text("mine")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
    with pytest.raises(GradattrError, match=named):
        gradattr.score(ROWS, TARGETS[0], model=llama_folder, **EXACT | {"token_scores": "tokens.parquet"} | options)


def test_stores_are_refused():
    store = gradattr.collect(tiny_model(), ROWS, proj_dim=16)
    with pytest.raises(GradattrError, match="token_scores"):
        gradattr.score(store, store, **EXACT, token_scores="tokens.parquet")


def test_two_ranks_write_the_same_scores(case):
    files = case.files["train"], case.files["a"]
    flags = ["--model", case.model, "--exact", "--aggregate", "mean", "--batch-tokens", 64]
    launch("-m", "gradattr", "score", *files, *flags, "--token-scores", "ranks.parquet")
    alone = gradattr.score(*files, model=case.model, **EXACT, token_scores="alone.parquet")
    assert_close(pytest.importorskip("pandas").read_parquet("ranks.parquet")["score"], alone.tokens()["score"])


@pytest.mark.gpu
def test_on_cuda():
    check_tokens_add_up(ROWS, *TARGETS, **live(with_lora(tiny_model()).cuda()), weights=(1, -1))
    check_tokens_add_up(PAIRS, TARGETS[0], **live(with_lora(tiny_model()).cuda()), objective="dpo")
