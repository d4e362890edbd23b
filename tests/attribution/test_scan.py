"""Large stores are scored without decoding them. Here every store counts as large."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.store.reader import shard_rows_of
from tests.attribution.support import limit_blocks, plain_store, reference
from tests.store.making import flip_byte, series_header, series_of, store_of
from tests.store.plain import BITS, rounded

FORMATS = ["float32", "float16", *BITS]
each_format = pytest.mark.parametrize("number_format", FORMATS)


@pytest.fixture(autouse=True)
def scan_in_threads(monkeypatch):
    monkeypatch.setattr("gradattr.attribution.from_stores.scoring.MIN_SCAN_NUMBERS", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


def normal(count, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((count, dim), np.float32)


def plain_scores(store, rows, targets, metric):
    """Return the scores in float64 numpy, and the products of the norms that they are relative to."""
    number_format, rows, targets = store.header.number_format, rows.astype(float), targets.astype(float)
    if number_format in BITS:
        stored = rounded(rows, number_format)
    else:
        stored = rows = np.asarray(store, float)
    sizes = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(targets, axis=1)).clip(1e-300)
    products = stored @ targets.T
    return ((products / sizes).clip(-1, 1), np.ones(sizes.shape)) if metric == "cosine" else (products, sizes)


def assert_agrees(result, expected, sizes, top_k):
    """Every score is within a fifth of its standard error, and the listed rows and their scores are the full ones."""
    assert (np.abs(np.asarray(result) - expected) <= np.nan_to_num(result.errors()) / 5 + 1e-6 * sizes).all()
    usable = np.flatnonzero(result.usable)
    for column in np.flatnonzero(result.source.usable_columns):
        for listed, sign in ((result.top(column), -1), (result.bottom(column), 1)):
            best = usable[np.argsort(sign * expected[usable, column])[:top_k]]
            assert [item.row for item in listed] == best.tolist()
            scores = np.array([item.score for item in listed])
            assert (np.abs(scores - expected[best, column]) <= 1e-6 * sizes[best, column]).all()
            assert np.array_equal(scores, np.asarray(result)[best, column])


@each_format
@pytest.mark.parametrize("count, dim, target_count", [(300, 1027, 1), (90, 5, 3), (60, 77, 20), (9, 270_001, 2)])
def test_scores_agree_with_numpy_for_rows_of_any_size(number_format, count, dim, target_count, monkeypatch):
    limit_blocks(monkeypatch, 40 * dim)
    rows, targets = normal(count, dim), normal(target_count + 1, dim, seed=1)
    targets[-1] = 0
    for metric, exponent in (("cosine", 36), ("dot", 12)):
        factors = np.float32(10.0 ** np.linspace(-exponent, exponent, count))[:, None]
        scaled, scaled_targets = rows * factors, targets * factors[-len(targets) :]
        scaled[2] = 0
        store = store_of(metric, scaled, number_format=number_format)
        if dim == 5 and metric == "cosine" and number_format in BITS:
            continue  # so few codes give tied cosines, whose order is arbitrary
        result = gradattr.score(store, scaled_targets, metric=metric, top_k=3)
        assert_agrees(result, *plain_scores(store, scaled, scaled_targets, metric), top_k=3)


@pytest.mark.parametrize("shape", ["gaussian", "signs", "spike", "half zeros", "heavy tails"])
def test_signs_agree_for_any_shape_of_target_and_for_rows_that_resemble_it(shape):
    dim, noise = 16384, normal(1, 16384, seed=1)
    target = {
        "gaussian": noise,
        "signs": np.sign(noise),
        "spike": np.where(np.arange(dim) == 7, 1e4, noise),
        "half zeros": noise * (np.arange(dim) % 2),
        "heavy tails": noise**5,
    }[shape].astype(np.float32)
    rows = normal(200, dim) + np.float32(np.linspace(-3, 3, 200)[:, None] ** 3) * noise
    rows[100:130] += 100 * target
    store = plain_store("s", rows, number_format="int1")
    for metric in ("cosine", "dot"):
        result = gradattr.score(store, target, metric=metric, top_k=2)
        expected, sizes = plain_scores(store, rows, target, metric)
        assert (np.abs(np.asarray(result) - expected) <= result.errors() / 5).all()
        # As in float32, the precision is relative to the stored row, which is far longer than a row with a spike.
        lengths = sizes[:, 0] * np.linalg.norm(np.asarray(store), axis=1) / np.linalg.norm(rows, axis=1)
        for item in (*result.top(), *result.bottom()):
            assert abs(item.score - expected[item.row, 0]) <= 1e-6 * lengths[item.row]


@each_format
def test_sums_over_targets_and_checkpoints_are_computed_in_full(number_format):
    rows, targets = [normal(80, 515, seed) for seed in (0, 1)], [normal(2, 515, seed) for seed in (2, 3)]
    header = series_header("ab", [3, 1], dims=(515,))
    train, target = series_of("s", rows, replace(header, number_format=number_format)), series_of("t", targets, header)
    by_checkpoint = [plain_scores(train.checkpoint(i), rows[i], targets[i], "cosine")[0] for i in range(2)]
    assert np.allclose(gradattr.score(train, target, top_k=1), np.average(by_checkpoint, 0, [3, 1]), atol=1e-6)
    contrast = gradattr.score(train.checkpoint(0), *targets[0], aggregate="mean", weights=(1, -1), top_k=1)
    assert np.allclose(contrast, by_checkpoint[0] @ [1, -1], atol=1e-6)


def test_unprojected_half_precision_keeps_its_smallest_numbers():
    rows = normal(4, 64) * np.float32(10.0 ** np.linspace(-11, 0, 64))
    store, targets = store_of("s", rows, number_format="float16", kind="none"), np.eye(64, dtype=np.float32)[::5]
    assert np.allclose(gradattr.score(store, targets, metric="dot"), np.asarray(store)[:, ::5], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name, number_format", [*(("s", name) for name in FORMATS), ("s.npy", "float32")])
@pytest.mark.parametrize("target_count", [1, 20])
def test_a_damaged_row_is_noticed_even_if_it_is_not_listed(name, number_format, target_count, monkeypatch):
    monkeypatch.setattr("gradattr.attribution.from_stores.kernels._CACHED_BYTES", 64)
    store = plain_store(name, normal(50, 64), number_format=number_format)
    location = shard_rows_of(store).shards[0].vectors[64]
    flip_byte(location.file.path, location.offset + 37 * location.number_format.row_bytes(64) + 3)
    with pytest.raises(GradattrError, match="row 37"):
        gradattr.score(name, normal(target_count, 64, seed=1), top_k=0)


@each_format
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_torch_device_gives_the_same_scores(number_format, device, monkeypatch):
    monkeypatch.setattr("gradattr.attribution.from_stores.scoring.choose_device", lambda _: device)
    monkeypatch.setitem(sys.modules, "numkong", None)  # a GPU image need not have it
    limit_blocks(monkeypatch, 4000)
    rows, targets = normal(60, 515) * np.float32(np.logspace(-30, 30, 60))[:, None], normal(20, 515, seed=1)
    store = store_of("s", rows, number_format=number_format)
    with torch.autocast(device, torch.bfloat16):
        assert np.allclose(gradattr.score(store, targets), plain_scores(store, rows, targets, "cosine")[0], atol=1e-6)


@pytest.mark.parametrize("number_format", ["float16", "int1"])
def test_a_full_device_leaves_the_work_to_the_cpu(number_format, monkeypatch):
    def out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    rows, targets = normal(60, 515), normal(20, 515, seed=1)
    store = store_of("s", rows, number_format=number_format)
    monkeypatch.setattr("gradattr.attribution.from_stores.scoring.choose_device", lambda _: "cpu")
    monkeypatch.setitem(sys.modules, "numkong", None)
    monkeypatch.setattr(torch, "tensor", out_of_memory)
    assert np.allclose(gradattr.score(store, targets), plain_scores(store, rows, targets, "cosine")[0], atol=1e-6)


@pytest.mark.parametrize("metric", ["cosine", "influence"])
def test_threads_score_bare_arrays_and_influence_in_order(metric, monkeypatch):
    limit_blocks(monkeypatch, 400)
    rows, targets = normal(200, 12), normal(3, 12, seed=1)
    assert np.allclose(gradattr.score(rows, targets, metric=metric), reference(rows, targets, metric), atol=1e-5)
