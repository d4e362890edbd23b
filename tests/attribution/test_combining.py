"""Checkpoints, groups and sets, in the order in which they combine."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gradattr
from gradattr import GradattrError
from gradattr.data import RowFlag
from tests.attribution.support import data_record, limit_blocks, plain_series, reference, store_for, write_rows
from tests.store.making import series_header, series_of, store_of, vectors_for

TASKS = ["b", "a", "b", "c", "b", "a"]  # unequal in size, and not contiguous


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 999),
    metric=st.sampled_from(["cosine", "dot", "influence"]),
    aggregate=st.sampled_from([None, "mean", "max", "group-max"]),
    name=st.sampled_from(["train", "train.npy"]),
    given_weights=st.sampled_from([None, (1, 0, 3)]),
)
def test_a_series_against_sets_equals_numpy(tmp_path_factory, seed, metric, aggregate, name, given_weights):
    folder, random = tmp_path_factory.mktemp("score"), np.random.default_rng(seed)
    count, dim = random.integers(2, 24, 2).tolist()
    rows, first, second = (random.normal(size=(3, size, dim)).astype(np.float32) for size in (count, 6, 6))
    data = data_record(write_rows(folder / "t.jsonl", [{"text": "t", "task": task} for task in TASKS]))
    train = series_of(folder / name, rows, series_header("abc", [3e-5, 2e-5, 1e-5], dims=(dim,)))
    sets = [
        plain_series(folder / "first", first[[2, 0, 1]], series_header("cab", dims=(dim,), data=data)),
        plain_series(folder / "second.npy", second[::-1], series_header("cba", dims=(dim,), data=data)),
    ]
    options = {"metric": metric, "checkpoint_weights": given_weights, "top_k": 1}
    options |= {"aggregate": aggregate, "weights": (2, -1)} if aggregate else {}
    with pytest.MonkeyPatch.context() as patch:
        limit_blocks(patch, 700)
        result = gradattr.score(train, *sets, **options, group_by="task" if aggregate == "group-max" else None)

    by_set = [
        np.average([reference(*pair, metric) for pair in zip(rows, values, strict=True)], 0, given_weights or (3, 2, 1))
        for values in (first, second)
    ]
    if aggregate == "group-max":
        by_set = [np.max([values[:, np.equal(TASKS, task)].mean(1) for task in "abc"], 0) for values in by_set]
    elif aggregate:
        by_set = [getattr(values, aggregate)(1) for values in by_set]
    assert np.allclose(result, 2 * by_set[0] - by_set[1] if aggregate else np.hstack(by_set), rtol=1e-5, atol=1e-5)
    for best in (result.top()[0], result.bottom()[0]):
        assert np.allclose(best.by_set, [values[best.row] for values in by_set] if aggregate else [], atol=1e-5)


def test_weights_are_equal_only_if_no_rate_is_known(capsys):
    rows = [vectors_for(4, seed=seed) for seed in (0, 1)]
    store = series_of("s", rows, series_header("ab", [None, None]))
    partly_known = series_of("partly", rows, series_header("ab", [1e-5, None]))
    with pytest.raises(GradattrError, match="checkpoint_weights="):
        gradattr.score(partly_known, partly_known)
    with pytest.raises(GradattrError, match="checkpoint_weights="):
        gradattr.audit(partly_known)
    assert gradattr.audit(partly_known, checkpoint_weights=(1, 3)).scores.source.method.checkpoint_weights == (
        0.25,
        0.75,
    )
    result = gradattr.score(store, store)
    assert np.allclose(result, np.mean([reference(values, values) for values in rows], 0), atol=1e-6)
    assert re.search("checkpoint.weights", capsys.readouterr().err) and "0.5, 0.5" in str(result)


def test_a_missing_or_unknown_checkpoint_is_refused():
    rows = [vectors_for(4)] * 2
    series_of("s", rows, series_header("ab"))
    series_of("t", rows, series_header("ac"))
    with pytest.raises(GradattrError, match="step-b"):
        gradattr.score("s", "t")
    with pytest.raises(GradattrError, match="2 checkpoints.*1 checkpoint"):
        gradattr.score("s", rows[0])


def test_a_row_that_failed_at_one_checkpoint_is_not_ranked():
    store = series_of("s", [vectors_for(3)] * 2, series_header("ab"), flags=[[0, RowFlag.NON_FINITE, 0], [0, 0, 0]])
    result = gradattr.score(store, store)
    assert [item.row for item in result.top(0)] == [0, 2] and result.top(1) == []
    assert not np.asarray(result)[1].any() and not np.asarray(result)[:, 1].any()


def test_groups_are_read_from_the_data_that_was_collected():
    rows = [{"text": "t", "Task": task} for task in TASKS]
    targets, train = vectors_for(6, seed=1), store_of("train", vectors_for(5))
    store_for("t", write_rows("t.jsonl", rows), targets, flags=[0, 0, 0, RowFlag.NO_LABELS, 0, 0])
    options = {"aggregate": "group-max", "group_by": "task"}
    cosines = reference(train, targets)
    expected = np.maximum(cosines[:, [0, 2, 4]].mean(1), cosines[:, [1, 5]].mean(1))
    with pytest.raises(GradattrError, match="line 1.*'tsak'.*text, Task"):
        gradattr.score(train, "t", **options | {"group_by": "tsak"})
    Path("t.jsonl").rename("moved.jsonl")
    with pytest.raises(GradattrError, match="target_data="):
        gradattr.score(train, "t", **options)
    for place in ("moved.jsonl", rows):
        assert np.allclose(gradattr.score(train, "t", target_data=place, **options), expected, atol=1e-6)
    with pytest.raises(GradattrError, match="target_data="):
        gradattr.score(train, "t", target_data=rows[::-1], **options)
    bare = np.asarray(gradattr.open_store("t"))
    assert np.allclose(gradattr.score(train, bare, target_data=rows, **options), expected, atol=1e-6)
    with pytest.raises(GradattrError, match="5 rows.*6"):
        gradattr.score(train, bare, target_data=rows[:5], **options)
