"""The scores that need no gradient product, and what else takes any scores: groups' shares, reports and plots."""

import math
import random

import numpy as np
import pytest

import gradattr
from tests.attribution.support import write_rows
from tests.store.making import make_header, series_of
from tests.ui.cases import content_of, store_of_rows


def plain_bm25(documents, query):
    mean, scores = sum(map(len, documents)) / len(documents), []
    for words in documents:
        total = 0
        for word in query:
            holding, count = sum(word in item for item in documents), words.count(word)
            rarity = math.log(1 + (len(documents) - holding + 0.5) / (holding + 0.5))
            total += rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(words) / mean))
        scores.append(total)
    return scores


def as_rows(documents, **columns):
    return [{"prompt": " ".join(item[1:]).title() + "?", "completion": item[0], **columns} for item in documents]


@pytest.mark.parametrize("seed", range(3))
def test_bm25_is_the_formula_on_words(tmp_path, seed):
    chance = random.Random(seed)
    words = [f"w{at}" for at in range(30)]
    documents, queries = ([chance.choices(words, k=chance.randint(2, 12)) for _ in range(count)] for count in (25, 4))
    queries[0].append("unseen")
    train = write_rows(tmp_path / "train.jsonl", as_rows(documents, note="w1 w2 is in no column that is trained on"))
    expected = np.array([plain_bm25(documents, query) for query in queries]).T
    assert np.asarray(gradattr.score(train, as_rows(queries), metric="bm25")) == pytest.approx(expected, rel=1e-5)
    sides = as_rows(queries[:3]), as_rows(queries[3:])
    contrast = gradattr.score(train, *sides, metric="bm25", aggregate="mean", weights=(1, -1))
    assert np.asarray(contrast) == pytest.approx(expected[:, :3].mean(1) - expected[:, 3], abs=1e-5)


def test_bm25_scores_serve_select_and_report(tmp_path):
    texts = ["red apples", "训练数据", "green pears", "...", "red cars"]
    train = write_rows(tmp_path / "train.jsonl", [{"text": text} for text in texts])
    target = write_rows(tmp_path / "target.jsonl", [{"text": "PEARS"}, {"text": "数据集"}])
    scores = gradattr.score(train, target, metric="bm25", out=tmp_path / "bm25.npy")
    assert "1 training row" in str(scores) and "green pears" in str(scores)
    assert gradattr.select(tmp_path / "bm25.npy", count=2, quota=True).rows.tolist() == [2, 1]
    content = content_of(gradattr.report(tmp_path / "bm25.npy", out=tmp_path / "report.html"))
    assert [item["ends"][0][0][0] for item in content["targets"]] == [2, 1]
    write_rows(train, [{"text": text} for text in texts[::-1]])
    with pytest.raises(gradattr.GradattrError, match="data="):
        gradattr.select(tmp_path / "bm25.npy", count=2, quota=True)


def test_bm25_reads_what_is_said_however_a_chat_is_saved():
    def turns(prompt, reply, **more):
        return [{"role": "user", "content": prompt, **more}, {"role": "assistant", "content": reply, **more}]

    pairs = [("किताब कहाँ", "text id"), ("कुत्ता बो", "no"), ("which type", "किताब")]
    forms = [
        lambda a, b: {"prompt": a, "completion": b},
        lambda a, b: {"messages": turns(a, b, id="text", model="which type")},
        lambda a, b: {"messages": turns([{"type": "text", "text": a}], [{"type": "text", "text": b}])},
        lambda a, b: {"prompt": a, "chosen": turns(a, b), "rejected": turns(a, "?")},
    ]
    expected = plain_bm25([" ".join(pair).split() for pair in pairs], ["किताब", "text", "type"])
    for form in forms:
        scores = gradattr.score([form(*pair) for pair in pairs], ["किताब text type"], metric="bm25")
        assert np.asarray(scores)[:, 0] == pytest.approx(expected, rel=1e-5)


def test_a_row_that_matches_no_group_counts_for_none():
    targets = [{"text": "red", "task": "a"}, {"text": "blue", "task": "b"}]
    rows = ["blue", "x", "y", "z"]
    scores = gradattr.score(rows, targets, metric="bm25", aggregate="group-max", group_by="task")
    lines = [line.split() for line in str(gradattr.select(scores, rows, count=2)).splitlines()]
    assert ["a", "0.0%", "0.0%"] in lines and ["b", "50.0%", "25.0%"] in lines


def test_bm25_refuses_a_bad_row_unless_it_is_kept(tmp_path):
    (train := tmp_path / "train.jsonl").write_text('{"text": "a b"}\n{"text": \n{"text": "c"}\n')
    with pytest.raises(gradattr.GradattrError, match="line 2.*keep_bad_rows="):
        gradattr.score(train, ["c"], metric="bm25")
    assert [item.row for item in gradattr.score(train, ["c"], metric="bm25", keep_bad_rows=True).top()] == [2, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"model": "m"}, "model="), ({"exact": True}, "exact="), ({"chunk_length": 9}, "chunk_length=")],
)
def test_bm25_refuses_what_it_would_ignore(options, expected):
    with pytest.raises(gradattr.GradattrError, match=expected):
        gradattr.score(["a"], ["a"], metric="bm25", **options)


def test_loss_ranks_the_rows_that_have_one(tmp_path):
    rows, losses = as_rows([["a", "b"]] * 4), np.array([1, 3, 0, 2], np.float32)
    store = store_of_rows(tmp_path / "train", rows, np.diag([1, 1, 0, 1]), flags=np.array([0, 1, 2, 0]), loss=losses)
    scores = gradattr.score(store, metric="loss", out=tmp_path / "loss.npy")
    assert np.asarray(scores).tolist() == losses.tolist() and [item.row for item in scores.top()] == [1, 3, 0]
    assert gradattr.select(tmp_path / "loss.npy", count=1, bottom=True).rows.tolist() == [0]
    with pytest.raises(gradattr.GradattrError, match="bm25"):
        gradattr.score(store, rows, metric="bm25")


def test_loss_is_refused_where_none_was_recorded(tmp_path):
    hidden = series_of(tmp_path / "hidden", [np.eye(3, dtype=np.float32)], make_header((3,), features="hidden-mean"))
    for store, expected in [(hidden, "hidden states"), (np.eye(3), "loss")]:
        with pytest.raises(gradattr.GradattrError, match=expected):
            gradattr.score(store, metric="loss")


@pytest.mark.parametrize("saved", [False, True])
def test_a_selection_by_group_max_says_which_groups_it_serves(tmp_path, saved):
    vectors = np.array([[1, 0, 0, 0.1], [1, 0, 0, 0.2], [0, 1, 0, 0.3], [1, 0, 0, 0.4], [0, 0, 1, 9]])
    train = store_of_rows(tmp_path / "train", as_rows([["a", "b"]] * 5), vectors)
    rows = [{"prompt": "p", "completion": "c", "task": name} for name in ("sums", "code", "chat")]
    targets = store_of_rows(tmp_path / "targets", rows, np.eye(3, 4))
    scores = gradattr.score(train, targets, aggregate="group-max", group_by="task", out=tmp_path / "scores.npy")
    report = str(gradattr.select(tmp_path / "scores.npy" if saved else scores, count=4))
    lines = [line.split() for line in report.splitlines()]
    assert all(item.split() in lines for item in ("sums 75.0% 60.0%", "code 25.0% 20.0%", "chat 0.0% 20.0%"))
    assert "1 group: chat" in report
