import re

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from tests.attribution.support import write_rows
from tests.ui.cases import DIM, EMPTY_ROW, ranked_rows, store_of_rows


def test_a_store_s_frame_has_its_facts_and_the_original_columns(corpus):
    frame = corpus.train.to_pandas()
    assert frame.index.name == "row" and frame.index.tolist() == list(range(60))
    assert frame[list(corpus.rows[0])].to_dict("records") == corpus.rows
    assert frame.text.tolist() == [row["prompt"][:200] for row in corpus.rows]
    assert frame.labelled.tolist() == list(range(1, 61))
    np.testing.assert_array_equal(frame.loss, [*np.arange(EMPTY_ROW) / 4, np.nan])


def test_scores_are_missing_where_there_is_no_gradient(corpus):
    scores, expected = gradattr.score(corpus.train, corpus.targets), corpus.expected.copy()
    expected[EMPTY_ROW] = expected[:, 4] = np.nan
    np.testing.assert_allclose(scores.to_pandas().filter(like="target_"), expected, atol=1e-6)
    one = scores.to_pandas(2)
    np.testing.assert_allclose(one.score, expected[:, 2], atol=1e-6)
    np.testing.assert_allclose(one.error, (1 - expected[:, 2] ** 2) / np.sqrt(DIM), atol=1e-6)
    assert scores.to_pandas(4).score.isna().all()
    with pytest.raises(GradattrError, match="5"):
        scores.to_pandas(5)


def test_scores_too_many_to_keep_are_computed_again(corpus, monkeypatch):
    monkeypatch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
    frame = gradattr.score(corpus.train, corpus.targets).to_pandas(3)
    np.testing.assert_allclose(frame.score[:EMPTY_ROW], corpus.expected[:EMPTY_ROW, 3], atol=1e-6)


def test_scores_that_were_fetched_need_the_store_no_more(corpus, monkeypatch):
    monkeypatch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
    scores = gradattr.score(corpus.train, corpus.targets)
    matrix = np.asarray(scores)
    monkeypatch.delattr("gradattr.attribution.from_stores.scoring.read_block")  # so that scoring again would fail
    np.testing.assert_array_equal(scores.to_pandas(3).score[:EMPTY_ROW], matrix[:EMPTY_ROW, 3])


def test_a_ranking_s_frame_keeps_its_order(corpus):
    scores, rows = gradattr.score(corpus.train, corpus.targets), ranked_rows(corpus, 1)[::-1][:4]
    frame = scores.bottom(1)[:4].to_pandas()
    assert frame.index.tolist() == rows and frame.note.tolist() == [f"note-{row}-end" for row in rows]
    np.testing.assert_allclose(frame.score, corpus.expected[rows, 1], atol=1e-6)
    assert scores.top(4).to_pandas().empty


def test_moved_data_is_noted_and_other_data_refused(corpus, capsys):
    moved = (corpus.folder / "train.jsonl").rename(corpus.folder / "moved.jsonl")
    assert "note" not in corpus.train.to_pandas()
    assert re.search("train.jsonl.*data=", capsys.readouterr().err)
    assert corpus.train.to_pandas(data=moved).note[3] == "note-3-end"
    with pytest.raises(GradattrError, match="jsonl"):
        corpus.train.to_pandas(data=write_rows(corpus.folder / "other.jsonl", corpus.rows[::-1]))


def test_no_original_column_is_lost_or_rounded(tmp_path):
    shared = {"prompt": "p", "completion": "c", "score": "theirs", "data_score": "also theirs"}
    store = store_of_rows(tmp_path / "train", [shared | {"id": 2**60 + 1}, shared], np.eye(2))
    first = gradattr.score(store, store).to_pandas(0).loc[0]
    assert (first.score, first.data_data_score, first.data_score, first.id) == (1, "theirs", "also theirs", 2**60 + 1)
