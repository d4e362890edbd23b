import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradattr
from gradattr.data import RowFlag
from tests.attribution.support import limit_blocks, reference
from tests.store.making import collect, make_header, store_of, vectors_for


@given(
    seed=st.integers(0, 999),
    metric=st.sampled_from(["cosine", "dot"]),
    aggregate=st.sampled_from([None, "mean", "max"]),
    number_format=st.sampled_from(["float16", "float32"]),
    name=st.sampled_from(["train", "train.npy"]),
    top_k=st.integers(1, 12),
    little_memory=st.booleans(),
)
def test_scores_and_rankings_equal_numpy(
    tmp_path_factory, seed, metric, aggregate, number_format, name, top_k, little_memory
):
    folder, random = tmp_path_factory.mktemp("score"), np.random.default_rng(seed)
    count, dim = random.integers(1, 40, 2)
    flags = random.choice([0, 0, RowFlag.TRUNCATED, RowFlag.NO_LABELS], count)
    rows = random.normal(size=(count, dim))
    train = store_of(folder / name, rows, flags=flags, shuffle=seed, number_format=number_format)
    sets = [store_of(folder / f"t{size}", random.normal(size=(size, dim))) for size in (1, 5)]
    with pytest.MonkeyPatch.context() as patch:
        if little_memory:
            limit_blocks(patch, 300)
            patch.setattr("gradattr.attribution.from_stores.scoring.MAX_TARGET_BYTES", 0)
            patch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
        options = {"metric": metric, "aggregate": aggregate, "weights": (2, -0.5) if aggregate else None}
        result = gradattr.score(train, *sets, **options, top_k=top_k, out=folder / "scores.npy")
        actual = np.asarray(result)

    by_set = [reference(train, targets, metric) for targets in sets]
    if aggregate:
        first, second = (getattr(np, aggregate)(matrix, axis=1) for matrix in by_set)
    expected = 2 * first - 0.5 * second if aggregate else np.hstack(by_set)
    assert (actual.dtype, actual.shape, result.shape) == (np.float32, expected.shape, expected.shape)
    assert np.allclose(actual, expected, rtol=1e-5, atol=1e-5)
    assert np.array_equal(np.load(folder / "scores.npy"), actual)
    usable = np.flatnonzero(flags != RowFlag.NO_LABELS)
    for target, column in enumerate(actual.reshape(count, -1).T):
        for end, sign in ((result.top, -1), (result.bottom, 1)):
            order = usable[np.argsort(sign * column[usable], kind="stable")[:top_k]]
            assert [item[:3] for item in end(target)] == [(row, column[row], f"text é{row}") for row in order]


@pytest.mark.parametrize("number_format", ["float16", "float32"])
@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_rows_of_any_size_keep_their_cosines(tmp_path, name, number_format):
    directions = np.random.default_rng(0).normal(size=(6, 256))
    rows = directions * np.array([1e-9, 1e6, 1e-30, 1e30, 1e-37, 1e37])[:, None]
    store = store_of(tmp_path / name, rows, number_format=number_format)
    assert np.allclose(gradattr.score(store, store), reference(directions, directions), atol=1e-4)


@pytest.mark.parametrize("dtype, size", [(np.float32, 1e-30), (np.float32, 1e37), (float, 1e-200), (float, 1e200)])
def test_arrays_of_any_size_keep_their_cosines(dtype, size):
    directions = vectors_for(5)
    rows = (directions.astype(float) * size).astype(dtype)
    before = rows.copy()
    assert np.allclose(gradattr.score(rows, rows), reference(directions, directions), atol=1e-6)
    assert np.array_equal(rows, before)


def test_dot_products_outside_float32_are_never_silent(capsys):
    tiny, huge = np.float32([[1e-30, 0]]), np.float32([[1e30, 0]])
    assert np.allclose(gradattr.score(tiny, huge, metric="dot"), 1)
    assert "float32" not in capsys.readouterr().err
    assert np.asarray(gradattr.score(tiny, tiny, metric="dot")) == 0
    assert "float32" in capsys.readouterr().err
    with pytest.raises(gradattr.GradattrError, match="float32"):
        gradattr.score(huge, huge, metric="dot")


def test_very_long_rows_are_summed_accurately():
    rows = np.full((1, 9_000_000), 0.1, np.float32)
    assert np.allclose(gradattr.score(rows, rows, metric="dot"), 90_000, rtol=2e-5)
    assert np.allclose(gradattr.score(rows, -rows), -1, rtol=2e-5)


def test_a_step_on_the_top_row_lowers_the_target_loss_most():
    random = np.random.default_rng(0)
    inputs, answers = random.normal(size=(21, 5)), random.normal(size=21)
    gradients = -2 * answers[:, None] * inputs  # of (w . x - y)^2 at w = 0
    losses = (-1e-4 * gradients[:-1] @ inputs[-1] - answers[-1]) ** 2
    result = gradattr.score(gradients[:-1], gradients[-1], metric="dot")
    assert (result.top()[0].row, result.bottom()[0].row) == (losses.argmin(), losses.argmax())
    assert losses.min() < answers[-1] ** 2


@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_empty_targets_are_left_out_of_aggregates(tmp_path, capsys, aggregate):
    train, targets = vectors_for(9), vectors_for(2, seed=1)
    store = store_of(tmp_path / "t", targets, flags=[RowFlag.NO_LABELS, 0])
    assert np.allclose(gradattr.score(train, store, aggregate=aggregate), reference(train, targets)[:, 1], atol=1e-6)
    assert "1 row" in capsys.readouterr().err
    with pytest.raises(gradattr.GradattrError, match="gradient"):
        gradattr.score(train, np.zeros(8), aggregate=aggregate)


@pytest.mark.parametrize("suffix", ["", ".npy"])
def test_a_dimension_is_chosen_among_several(tmp_path, suffix):
    both, _ = collect(tmp_path / f"both{suffix}", header=make_header((8, 4)))
    alone, _ = collect(tmp_path / f"alone{suffix}", header=make_header((4,)))
    for targets, options, dim in ((both, {}, 8), (both, {"proj_dim": 4}, 4), (alone, {}, 4)):
        expected = reference(vectors_for(10, dim), vectors_for(10, dim))
        assert np.allclose(gradattr.score(both, targets, **options), expected, atol=1e-6)


def test_ranking_holds_neither_the_store_nor_the_matrix(tmp_path, monkeypatch):
    store = store_of(tmp_path / "s", vectors_for(8000, 256))  # 8 MB, and so are its scores
    targets = vectors_for(256, 256)
    limit_blocks(monkeypatch, 400_000)
    monkeypatch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
    gradattr.score(targets, targets)  # imports are not part of the measurement
    tracemalloc.start()
    try:
        result = gradattr.score(store, targets, top_k=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.top(200)[0].row == 200 and peak < 3_000_000
