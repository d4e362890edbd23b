import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.printed import numbers_in
from tests.ui.cases import EMPTY_ROW, content_of, ranked_rows, store_of_rows


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def test_the_command_reports_the_numbers_that_numpy_gives(corpus, out, monkeypatch):
    monkeypatch.setattr("gradattr.attribution.scores.MAX_FETCHED_BYTES", 4 * 60 * 3)  # three targets in a pass
    main(["report", str(corpus.train.path), str(corpus.targets.path), "--out", str(out), "--top-k", "6"])
    content = content_of(out)
    names = ["chat", "code", "maths"]
    assert content["groups"] == {"by": "source", "names": names, "labels": names, "counts": [19, 20, 20]}
    assert [target["number"] for target in content["targets"]] == [0, 1, 2, 3]
    for at, target in enumerate(content["targets"]):
        column, order = corpus.expected[:EMPTY_ROW, at], ranked_rows(corpus, at)
        places = [place for end in target["ends"] for place in end]
        assert [place[0] for place in places] == (rows := order[:6] + order[::-1][:6])
        assert [float(place[1]) for place in places] == pytest.approx(column[rows], abs=6e-5)
        counts = target["distribution"]["counts"]
        assert counts == np.histogram(column, len(counts))[0].tolist()
        parts = [column[first::3] for first in (2, 1, 0)]
        spreads = [[np.percentile(part, 10), part.mean(), np.percentile(part, 90)] for part in parts]
        np.testing.assert_allclose(target["groups"], spreads, atol=1e-5)
    assert content["map"]["means"][0][2] == pytest.approx(corpus.expected[2:EMPTY_ROW:3, :4:3].mean(), abs=1e-5)
    assert str(corpus.folder) not in out.read_text("utf-8")


def test_the_size_is_bounded_with_every_limit_passed(tmp_path, out):
    random, costly = np.random.default_rng(0), "<" * 400  # each takes six bytes in the page
    rows = [{"prompt": costly, "completion": costly, "source": f"{at % 40}{costly}"} for at in range(8400)]
    # Each target has 20 rows along its own axis and 20 against it, so that no two rankings share a row.
    train = np.repeat(np.vstack([np.eye(210), -np.eye(210)]), 20, axis=0) + random.normal(size=(8400, 210)) / 100
    stores = store_of_rows(tmp_path / "a", rows, train), store_of_rows(tmp_path / "b", rows[:210], np.eye(210))
    content = content_of(gradattr.report(*stores, out=out))
    assert (len(content["targets"]), len(content["rows"])) == (200, 8000)
    assert [200, 210] in map(numbers_in, content["limits"])
    assert all(row["cut"] and row["fields"] for row in content["rows"].values())
    assert 7_000_000 < out.stat().st_size < 10_000_000


def test_longer_rankings_leave_room_for_fewer_targets(out):
    random = np.random.default_rng(0)
    content = content_of(gradattr.report(random.normal(size=(1200, 8)), random.normal(size=(9, 8)), out=out, top_k=500))
    assert [[len(end) for end in target["ends"]] for target in content["targets"]] == [[500, 500]] * 8


def test_only_an_earlier_report_is_replaced_unasked(corpus, out):
    out.write_text("my own page")
    with pytest.raises(GradattrError, match="overwrite=True"):
        gradattr.report(corpus.train, corpus.targets, out=out)
    assert out.read_text() == "my own page"
    gradattr.report(corpus.train, corpus.targets, out=out, overwrite=True)
    assert content_of(gradattr.report(corpus.train, corpus.targets, out=out, metric="dot"))["metric"] == "dot"


def test_moved_data_costs_only_the_columns(corpus, out):
    moved = (corpus.folder / "train.jsonl").rename(corpus.folder / "moved.jsonl")
    content = content_of(gradattr.report(corpus.train, corpus.targets, out=out, top_k=30))
    assert content["rows"]["9"] == {"text": "question number 9", "length": 10}
    assert any("original data" in limit for limit in content["limits"])
    content = content_of(gradattr.report(corpus.train, corpus.targets, out=out, top_k=30, data=moved))
    assert content["rows"]["9"]["fields"] == [["user", "question number 9"], ["assistant", "yes"]]


def test_changed_data_is_never_shown_beside_the_scores(corpus, out):
    data = corpus.folder / "train.jsonl"
    data.write_text(data.read_text().replace("question ", "changed-"))
    assert "changed-" not in gradattr.report(corpus.train, corpus.targets, out=out).read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "report.txt"}, r"\.html.*report\.txt"),
        ({"top_k": 501}, "500"),
        ({"by": "sorce"}, "'sorce'.*source"),
        ({"aggregate": "mean", "target_by": "level"}, "target_by="),
        ({"aggregate": "mean", "target_data": "targets.jsonl"}, "target_data="),
    ],
)
def test_wrong_options_write_nothing(corpus, options, message, monkeypatch):
    monkeypatch.chdir(corpus.folder)
    with pytest.raises(GradattrError, match=message):
        gradattr.report(corpus.train, corpus.targets, **options)
    assert not list(corpus.folder.glob("report*"))


def test_computed_scores_are_reported_as_they_are(corpus, out):
    scores = gradattr.score(corpus.train, corpus.targets, top_k=3)
    assert len(content_of(gradattr.report(scores, out=out))["targets"][0]["ends"][0]) == 3
    with pytest.raises(GradattrError, match="metric="):
        gradattr.report(scores, out=out, metric="dot")


def test_saved_scores_are_reported_like_fresh_ones(corpus, out):
    fresh = gradattr.score(corpus.train, corpus.targets, top_k=4, out=(saved := corpus.folder / "scores.npy"))
    expected = content_of(gradattr.report(fresh, out=out))
    main(["report", str(saved), "--top-k", "4", "--out", str(out)])
    found = content_of(out)
    assert (found["rows"], found["map"]) == (expected["rows"], expected["map"])
    for target, other in zip(found["targets"], expected["targets"], strict=True):
        assert [place[:2] for end in target["ends"] for place in end] == [p[:2] for end in other["ends"] for p in end]
        assert target["fields"] == other["fields"] and target["text"]
    with pytest.raises(GradattrError, match="TARGET"):
        gradattr.report(saved, corpus.targets, out=out)
