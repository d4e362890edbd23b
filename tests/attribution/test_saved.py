"""Scores that are read back from a file, or made from bare numbers, act as those that were just computed."""

import numpy as np
import pytest

import gradattr
from gradattr.attribution.scores import open_scores
from gradattr.data import RowFlag
from tests.attribution.support import limit_blocks, store_for, write_rows
from tests.store.making import store_of, vectors_for


@pytest.mark.parametrize(
    "sets, options",
    [(2, {}), (2, {"aggregate": "max", "weights": (1, -2)}), (0, {"metric": "self-influence"})],
)
def test_saved_scores_come_back_whole(sets, options, monkeypatch):
    limit_blocks(monkeypatch, 40)
    data = write_rows("data.jsonl", [{"text": f"row {at}", "id": at} for at in range(12)])
    train = store_for("train", data, vectors_for(12), flags=[RowFlag.NO_LABELS, *[0] * 11])
    targets = [store_of("a", vectors_for(2, seed=1), flags=[0, RowFlag.NO_LABELS]), vectors_for(3, seed=2)]
    fresh = gradattr.score(train, *targets[:sets], **options, top_k=4, out="s.npy")
    saved = open_scores("s.npy", top_k=4)
    assert open_scores(fresh) is fresh and repr(saved) == repr(fresh)
    assert np.array_equal(saved, fresh) and len(saved.top()) == 4
    for target in range(np.prod(fresh.shape[1:], dtype=int)):
        assert saved.ends(target) == tuple([item._replace(error=None) for item in end] for end in fresh.ends(target))
        assert saved.to_pandas(target).equals(fresh.to_pandas(target).drop(columns="error", errors="ignore"))
    assert str(saved).splitlines()[0] == str(fresh).splitlines()[0]


def test_bare_scores_keep_their_precision():
    values = [1, 1 + 2e-12, 1 + 1e-12]
    selection = gradattr.select(values, [{"id": at} for at in range(3)], count=3)
    assert selection.rows.tolist() == [1, 2, 0] and selection.scores.tolist() == sorted(values, reverse=True)
    assert [item.row for item in open_scores([[1, 0], [3, -1], [2, 5]]).top(1)] == [2, 0, 1]
