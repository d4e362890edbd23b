import errno
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.attribution.from_stores.influence import gram_matrix
from gradattr.attribution.from_stores.similarity import choose_products, cpu_products, torch_products
from gradattr.cli import main
from tests.attribution.support import limit_blocks, reference
from tests.store.making import facts_for, flip_byte, make_header, store_of, vectors_for, writer_for

both_shapes = pytest.mark.parametrize("count, dim", [(9, 20), (20, 9), (9, 9)])


@both_shapes
@pytest.mark.parametrize("size, damping", [(1, 0.1), (1e-20, 1e-6), (1e20, 30)])
def test_influence_and_self_influence_equal_numpy(count, dim, size, damping, monkeypatch):
    limit_blocks(monkeypatch, 250)
    rows = vectors_for(count, dim) * size
    rows[1], rows[2], rows[3] = 0, rows[0], rows[3] * 1e-6
    store, targets = store_of("s", rows, number_format="float16"), vectors_for(4, dim, seed=1) * size
    result = gradattr.score(store, targets, metric="influence", damping=damping)
    assert np.allclose(result, reference(store, targets, "influence", damping), rtol=1e-5, atol=0)
    scores = gradattr.score(store, metric="self-influence", damping=damping)
    assert scores.shape == (count,) and scores.top()[0].error is None
    assert np.allclose(scores, left_out_influence(store, damping), rtol=1e-5, atol=0)


def left_out_influence(rows, damping):
    rows = np.asarray(rows, np.float64)
    count, dim = rows.shape
    ridge, scores = damping * np.square(rows).sum() / count / dim * np.eye(dim), []
    for at, row in enumerate(rows):
        others = np.delete(rows, at, axis=0)
        scores.append(row @ np.linalg.solve(others.T @ others / count + ridge, row))
    return scores


def test_default_self_influence_separates_few_rows_of_many_dimensions():
    """All rows have the same norm. The odd ones share no direction with the others."""
    random, odd = np.random.default_rng(0), [5, 20]
    rows = random.normal(size=(3, 2048))[np.arange(36) % 3] + 0.5 * random.normal(size=(36, 2048))
    rows[odd] = random.normal(size=(2, 2048))
    scores = np.asarray(gradattr.score(rows / np.linalg.norm(rows, axis=1, keepdims=True), metric="self-influence"))
    assert scores[odd].min() > 3 * np.delete(scores, odd).max()


@both_shapes
@pytest.mark.parametrize("name", ["s", "s.npy", "bare.npy"])
def test_the_factor_is_kept_until_the_rows_change(name, count, dim, monkeypatch):
    passes = []  # one entry for each pass over the training rows
    monkeypatch.setattr(
        "gradattr.attribution.from_stores.influence.gram_matrix",
        lambda *args: passes.append(args) or gram_matrix(*args),
    )

    def make(seed):
        rows = vectors_for(count, dim, seed)
        if name == "bare.npy":
            np.save(name, rows)
        else:
            with_overwrite(name, rows)
        return rows

    def check(rows, damping, expected_passes):
        result = gradattr.score(name, rows[:2], metric="influence", damping=damping)
        assert np.allclose(result, reference(rows, rows[:2], "influence", damping), rtol=1e-5)
        assert len(passes) == expected_passes

    rows = make(0)
    for damping in (0.1, 0.1, 2, 2, 0.1):
        check(rows, damping, 1)
    (cache,) = Path().rglob("*influence*")
    flip_byte(cache, -100)
    check(rows, 0.1, 2)
    check(make(1), 0.1, 3)


def with_overwrite(name, rows):
    with writer_for(name, len(rows), make_header((rows.shape[1],)), overwrite=True) as writer:
        writer.add(np.arange(len(rows)), {rows.shape[1]: rows}, facts_for(np.arange(len(rows))))
        writer.finish()


def test_a_store_that_cannot_be_written_to_still_works(monkeypatch, capsys):
    def read_only(*paths):
        raise OSError(errno.EROFS, "Read-only file system")

    store = store_of("s", vectors_for(5))
    monkeypatch.setattr("os.replace", read_only)  # permissions would not stop root
    assert np.allclose(gradattr.score(store, store, metric="influence"), reference(store, store, "influence"))
    assert "influence" in capsys.readouterr().err


def test_few_rows_need_no_matrix_of_the_dimension():
    rows = vectors_for(3, 1_000_000)
    gram = reference(rows, rows, "dot") / 3
    expected = 3 * np.linalg.solve(gram + 0.1 * np.trace(gram) / 1e6 * np.eye(3), gram)
    assert np.allclose(gradattr.score(rows, rows, metric="influence"), expected, atol=1e-6)


def test_self_influence_finds_the_odd_row(capsys):
    rows = vectors_for(30) * [1, 1, 1, 0, 0, 0, 0, 0]
    rows[17] = [0, 0, 0, 1.5, 0, 0, 0, 0]
    store_of("s", rows)
    main(["score", "s", "--metric", "self-influence", "--top-k", "1"])
    assert "row 17" in capsys.readouterr().out.split("highest")[1].split("lowest")[0]


@pytest.mark.parametrize("value, message", [(0, "all zeros"), (1e200, "too large")])
def test_rows_with_no_usable_curvature_are_refused(value, message):
    with pytest.raises(GradattrError, match=message):
        gradattr.score(np.full((3, 2), value, float), np.ones(2), metric="influence")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("metric, count", [("cosine", 30), ("dot", 30), ("influence", 30), ("influence", 5)])
def test_products_through_torch_are_the_same(device, metric, count, monkeypatch):
    on_device = partial(torch_products, device=device)
    monkeypatch.setattr("gradattr.attribution.from_stores.scoring.choose_products", lambda _: on_device)
    rows, targets = vectors_for(count), vectors_for(3, seed=1)
    with torch.autocast(device, torch.bfloat16):
        assert np.allclose(gradattr.score(rows, targets, metric=metric), reference(rows, targets, metric), rtol=1e-6)


def test_a_gpu_is_chosen_only_when_it_is_there_and_worth_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("gradattr.attribution.from_stores.similarity.GPU_DRIVERS", ("driver",))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert choose_products(1e15) is cpu_products
    Path("driver").touch()
    assert choose_products(1e15) is not cpu_products
    assert choose_products(1e6) is cpu_products
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_products(1e15) is cpu_products
