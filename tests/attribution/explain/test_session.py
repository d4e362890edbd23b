"""A session as people use it: new targets, live models, refusals and what is shown."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from tests.tiny import save_tiny, tiny_model, token_rows

HOSTILE = "<script>alert(1)</script> costs $5 or $6 \\(x\\) 日本語 \x1b[31m"
ROWS = [
    {"prompt": "Name a bird.", "completion": "The owl."},
    {"prompt": "Add 2 and 3.", "completion": "It is 5."},
    {"prompt": "Say it.", "completion": HOSTILE},
    {"prompt": "Greet me.", "completion": "Hello there."},
]
TYPED = {"prompt": "Name a fish.", "reply": "The eel."}
TARGET = {"prompt": "Name a fish.", "completion": "The eel."}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def store(llama_folder, data):
    return gradattr.collect(llama_folder, data, out=data.with_name("train.npy"), proj_dim=256)


@pytest.fixture(scope="module")
def live(store):
    with gradattr.session(store.path) as session:
        yield session


@pytest.fixture(scope="module")
def run(llama_folder, data):
    return gradattr.train(model=llama_folder, data=data, out=data.with_name("run"), params="lora", epochs=2, lr=0.01)


def assert_as_collected(session, train, folder, targets=(TARGET,), model=None, **options):
    stored = gradattr.collect(model, list(targets), like=train, out=folder / "q", store_dtype="float32", overwrite=True)
    expected = np.asarray(gradattr.score(train, stored, **options))
    actual = np.asarray(session.score(list(targets), **options))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("options", [{}, {"metric": "dot", "aggregate": "max"}, {"metric": "influence", "damping": 1}])
def test_scores_equal_those_of_collect_and_score(live, store, tmp_path, options):
    assert_as_collected(live, store, tmp_path, [TARGET, ROWS[0]], **options)


def test_a_typed_target_needs_no_load_and_outlives_its_session(store, llama_folder, tmp_path, capsys):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    with gradattr.session(store, folder) as session:
        shutil.rmtree(folder)
        capsys.readouterr()
        scores = session.score(prompt="Add 2 and 3.", reply="It is 5.", top_k=2)
        why = session.explain(scores.top()[0], prompt="Add 2 and 3.", reply="It is 5.")
        assert capsys.readouterr() == ("", "")
    assert why.row == 1 and why.score == pytest.approx(1, abs=1e-5)
    assert scores.errors().shape == (4, 1) and "It is 5." in str(scores)
    with pytest.raises(GradattrError, match="closed"):
        session.score(TARGET)


def test_a_session_may_be_left_open_at_exit(store):
    code = f"import gradattr; live = gradattr.session({str(store.path)!r}); print(live.explain(0, {TARGET}).row)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ended.stdout == "0\n" and "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    "options", [{"features": "hidden"}, {"params": "lora"}, {"proj_dim": "32,64"}, {"max_response_length": 2}]
)
def test_other_kinds_of_store(llama_folder, data, tmp_path, options):
    train = gradattr.collect(llama_folder, data, out=tmp_path / "train", **options)
    assert_as_collected(gradattr.session(train), train, tmp_path)


def test_a_second_dimension_in_a_small_and_a_large_store(llama_folder, data, tmp_path, monkeypatch):
    train, target = gradattr.collect(
        llama_folder, data, target=[TARGET], out=tmp_path / "a.npy", target_out=tmp_path / "b.npy", proj_dim="32,64"
    )
    expected = np.asarray(gradattr.score(train, target, proj_dim=64))
    for limit in (10**9, 0):
        monkeypatch.setattr("gradattr.attribution.from_stores.scoring.MIN_SCAN_NUMBERS", limit)
        np.testing.assert_allclose(gradattr.session(train, proj_dim=64).score(TARGET), expected, atol=1e-3)


@pytest.mark.parametrize("transform", ["adam", "rms"])
def test_explained_scores_are_those_of_an_unprojected_store(run, data, tmp_path, transform):
    train = gradattr.collect(adapter=run[-1], data=data, out=tmp_path / "train", transform=transform, projector="none")
    session = gradattr.session(train)
    assert_as_collected(session, train, tmp_path)
    for metric in ("cosine", "dot"):
        for target in (TARGET, ROWS[3]):
            exact = [session.explain(row, target, metric=metric).score for row in range(2)]
            np.testing.assert_allclose(exact, np.asarray(session.score(target, metric=metric))[:2, 0], rtol=1e-3)


def test_other_optimizer_state_is_refused(run, data, tmp_path):
    train = gradattr.collect(adapter=run[-1], data=data, out=tmp_path / "train", transform="adam")
    with pytest.raises(GradattrError, match="optimizer_state="):
        gradattr.session(train, optimizer_state=run[0]).explain(0, TARGET)


def test_a_series_is_taken_one_checkpoint_at_a_time(run, data, tmp_path):
    options = {"data": data, "transform": "adam", "projector": "none"}
    series = gradattr.collect(checkpoints=run[0].parent, out=tmp_path / "series", **options)
    with pytest.raises(GradattrError, match=r"2 checkpoints.*checkpoint\(-1\)"):
        gradattr.session(series)
    alone = gradattr.collect(adapter=run[0], out=tmp_path / "alone", **options)
    expected = np.asarray(gradattr.session(alone).score(TARGET))
    session = gradattr.session(series.checkpoint(0))
    np.testing.assert_allclose(session.score(TARGET), expected, atol=1e-5)
    assert session.explain(1, TARGET).score == pytest.approx(expected[1, 0], abs=1e-4)


@pytest.mark.parametrize("params", ["full", "lora"])
def test_a_live_model_is_as_it_was_between_calls(llama_folder, data, tmp_path, params):
    train = gradattr.collect(llama_folder, data, out=tmp_path / "train", params=params)
    model = AutoModelForCausalLM.from_pretrained(llama_folder).train()
    model.model.norm.weight.grad = torch.ones(32)

    def state():
        modules = [(name, m.training, len(m._forward_hooks), sorted(vars(m))) for name, m in model.named_modules()]
        return modules, [(p.requires_grad, id(p.grad)) for p in model.parameters()]

    before, named = state(), gradattr.session(train)
    session = gradattr.session(train, model)
    assert state() == before
    with torch.no_grad():
        np.testing.assert_allclose(session.score(TARGET), named.score(TARGET), atol=1e-5)
        assert session.explain(0, TARGET).score == pytest.approx(named.explain(0, TARGET).score, abs=1e-5)
    assert state() == before
    model.model.norm.weight.data += 0.1
    with pytest.raises(GradattrError, match="changed"):
        session.score(TARGET)
    assert state() == before


def test_another_model_is_refused(store, tmp_path):
    with pytest.raises(GradattrError, match="weights"):
        gradattr.session(store, save_tiny(tmp_path, seed=1, tie_word_embeddings=True))


def test_the_row_is_checked_by_its_tokens(store, live, tmp_path):
    session = gradattr.session(store, data=write(tmp_path / "moved.jsonl", [ROWS[0], ROWS[3]]))
    assert session.explain(0, TARGET).score == pytest.approx(live.explain(0, TARGET).score)
    for row in (1, 3):
        with pytest.raises(GradattrError, match="data="):
            session.explain(row, TARGET)


def test_a_chunk_of_a_document(llama_folder, tmp_path):
    documents = write(tmp_path / "documents.jsonl", [{"text": "Short."}, {"text": "0123456789abcdefghij"}])
    train = gradattr.collect(llama_folder, documents, out=tmp_path / "train", chunk_length=8)
    assert "".join(gradattr.session(train).explain(2, TARGET).tokens["text"]) == "89abcdef"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda live: live.score(), "prompt="),
        (lambda live: live.score(prompt="Alone"), "prompt="),
        (lambda live: live.score(TARGET, **TYPED), "prompt="),
        (lambda live: live.score(TARGET, metric="bm25"), "bm25"),
        (lambda live: live.score(TARGET, damping=1), "damping"),
        (lambda live: live.score({"input_ids": [3, 4], "labels": [-100, -100]}), "Target 0"),
        (lambda live: live.explain(4, TARGET), "0 to 3"),
        (lambda live: live.explain(-1, TARGET), "0 to 3"),
        (lambda live: live.explain(0.5, TARGET), "0 to 3"),
        (lambda live: live.explain(0, TARGET, metric="influence"), "influence"),
        (torch.inference_mode()(lambda live: live.score(TARGET)), "inference_mode"),
    ],
)
def test_bad_questions(live, call, message):
    with pytest.raises(GradattrError, match=message):
        call(live)


@pytest.mark.parametrize(
    ("options", "row", "message"),
    [
        ({"features": "hidden"}, 0, "hidden states"),
        ({"loss_fn": lambda model, batch: model(**batch).loss}, 0, "loss_fn"),
        ({}, 2, "no gradient"),
        ({}, 0, "data="),
    ],
)
def test_what_cannot_be_explained(tmp_path, options, row, message):
    model, rows = tiny_model(), [*token_rows(2), {"input_ids": [3, 4], "labels": [-100, -100]}]
    train = gradattr.collect(model, rows, out=tmp_path / "train", **options)
    with pytest.raises(GradattrError, match=message):
        gradattr.session(train, model).explain(row, rows[1])


def test_a_bare_array_names_no_model(tmp_path):
    np.save(tmp_path / "bare.npy", np.ones((2, 4)))
    with pytest.raises(GradattrError, match="bare.npy"):
        gradattr.session(tmp_path / "bare.npy")


def test_the_listed_shares_are_the_largest_and_sum_to_the_score(live):
    why = live.explain(0, TARGET)
    for section, frame in zip(
        str(why).split("Largest shares by ")[1:], (why.predicted, why.layers, why.modules), strict=True
    ):
        listed = [float(line.split()[0]) for line in section.strip().splitlines()[1:]]
        assert abs(listed[0]) == pytest.approx(frame["share"].abs().max(), abs=1e-4)
        assert sum(listed) == pytest.approx(why.score, abs=4e-4)
        assert all(f">{share:+.4f}</td>" in why._repr_html_() for share in listed)


def test_markup_stays_text(live):
    why = live.explain(2, prompt="<img src=x> $a$", reply="<b>$b$</b>")
    assert "".join(why.tokens["text"][why.tokens["labelled"]]) == HOSTILE + "<|im_end|>"
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(why._repr_html_())
    assert tags == {"div", "span", "b", "br", "table", "tr", "th", "td"}
    assert all(len(text) == 1 for text in texts if "$" in text or "\\" in text)
    for shown in ("".join(texts), str(why)):
        assert HOSTILE.replace("\x1b", "\\x1b") in shown and "<img src=x> $a$" in shown
