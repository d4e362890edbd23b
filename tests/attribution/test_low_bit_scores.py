"""Training rows of 8, 4 and 1 bits a number, against targets in floats."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.attribution.exact.candidates import REACH, find_contenders
from projectors import Sketch
from tests.attribution.support import plain_series, plain_store, reference, write_rows
from tests.exact import exact_rows
from tests.store.making import series_header, store_of, vectors_for
from tests.store.plain import BITS, rounded
from tests.tiny import tiny_model, token_rows

each_format = pytest.mark.parametrize("number_format", BITS)


@each_format
@pytest.mark.parametrize("dim", [77, 131075])
def test_scores_are_those_of_plain_numpy_and_a_row_meets_itself_exactly(number_format, dim):
    rows = vectors_for(5, dim) * np.float32([[1], [1e-9], [1e6], [1], [0]])
    store, targets = store_of("s", rows, number_format=number_format), store_of("t", rows[:3])
    norms = np.linalg.norm(rows.astype(np.float64), axis=1).clip(1e-30)
    sizes = np.outer(norms, norms[:3])
    expected = rounded(rows, number_format) @ rows[:3].T / sizes
    assert np.allclose(expected.diagonal(), 1)
    for metric, size in (("cosine", 1), ("dot", sizes)):
        for aggregate in (None, "mean"):
            result = gradattr.score(store, targets, metric=metric, aggregate=aggregate)
            assert (result.errors()[:4] > 0).all() and np.isnan(result.errors()[4]).all()
            assert len(result.top()) == 4 and "rounding" in str(result) and "exact\n" not in str(result)
        assert np.allclose(np.asarray(gradattr.score(store, targets, metric=metric)) / size, expected, atol=1e-5)


@pytest.fixture(scope="module")
def sketched():
    model = tiny_model()
    gradients = exact_rows(model, token_rows(16))
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    pieces = torch.from_numpy(gradients).split([shape.numel() for shape in shapes.values()], dim=1)
    projected = []
    for seed in range(12):
        sketch = Sketch(shapes, 515, seed)
        buffer = sketch.zeros(16, "cpu")
        for name, piece in zip(shapes, pieces, strict=True):
            sketch.add_dense(buffer, name, piece)
        projected.append(sketch.finish(buffer).numpy())
    return gradients, projected


@each_format
def test_exact_scores_of_a_model_lie_within_two_errors(number_format, sketched):
    gradients, projected = sketched
    covered = {"cosine": [], "dot": []}
    for seed, rows in enumerate(projected):
        store, targets = plain_store(f"s{seed}", rows, number_format=number_format), plain_store(f"t{seed}", rows)
        for metric, found in covered.items():
            result = gradattr.score(store, targets, metric=metric, top_k=0)
            inside = abs(np.asarray(result) - reference(gradients, gradients, metric)) <= 2 * result.errors()
            found.append(inside[~np.eye(16, dtype=bool)])
    assert all(0.90 <= np.mean(found) <= 0.98 for found in covered.values())


def misses(number_format, rates, seeds):
    """By how many errors each score is too far from 0, for rows that range from unlike the targets to very like."""
    random, dim, width = np.random.default_rng(0), 131, 200
    topics = random.normal(size=(8, width)) + 0.5 * random.normal(size=width)
    pool = random.normal(size=(64, width)) + np.linspace(-1.5, 1.5, 64)[:, None] ** 3 * np.tile(topics, (8, 1))
    drift = 0.3 * random.normal(size=(len(rates), 72, width))
    exact = (np.vstack([pool, topics]) + drift) * random.uniform(0.5, 2, (len(rates), 72, 1))
    header = series_header("ab"[: len(rates)], rates, dims=(dim,), kind="rademacher")
    found = {(metric, aggregate): [] for metric in ("cosine", "dot") for aggregate in (None, "mean", "max")}
    for seed in range(seeds):
        projected = exact @ random.normal(size=(width, dim)) / dim**0.5
        train = plain_series(f"s{seed}", projected[:, :64], replace(header, number_format=number_format))
        targets = plain_series(f"t{seed}", projected[:, 64:], header)
        for (metric, aggregate), deviations in found.items():
            truth = np.average([reference(rows[:64], rows[64:], metric) for rows in exact], 0, rates)
            truth = getattr(truth, aggregate)(1) if aggregate else truth
            result = gradattr.score(train, targets, metric=metric, aggregate=aggregate, top_k=0)
            deviations.append(np.sign(truth) * (np.asarray(result) - truth) / result.errors())
    return found


@pytest.mark.parametrize("number_format, rates", [("int8", [1]), ("int4", [1]), ("int1", [1]), ("int1", [3, 1])])
def test_scores_do_not_shrink_and_the_errors_of_aggregates_hold(number_format, rates):
    for (metric, aggregate), found in misses(number_format, rates, 10).items():
        assert 0.90 <= np.mean(np.abs(found) <= 2) <= (1 if aggregate == "max" else 0.98), (metric, aggregate)
        assert abs(np.mean(found)) < 0.5, (metric, aggregate)


def test_the_errors_of_aggregates_and_of_pairs_agree():
    target = vectors_for(1, 8192, seed=1)
    rows = vectors_for(6, 8192) + np.float32([[0], [0.5], [1], [2], [5], [-10]]) * target
    store, targets = store_of("s", rows, number_format="int1"), store_of("t", target)
    cosines = reference(rows, target)[:, 0]
    unlike = 1 - cosines**2
    variances = {"cosine": unlike**2, "dot": 1 + cosines**2}
    for metric, size in (("cosine", 1), ("dot", np.linalg.norm(rows, axis=1) * np.linalg.norm(target))):
        expected = size * np.sqrt((variances[metric] + (np.pi / 2 - 1) * unlike) / 8192)
        for aggregate in (None, "mean"):
            errors = gradattr.score(store, targets, metric=metric, aggregate=aggregate).errors()
            assert np.allclose(errors.ravel(), expected, rtol=0.15, atol=0)


def test_exact_looks_as_far_as_the_errors_reach_even_for_rows_that_round_badly():
    rows = vectors_for(50, 256) ** 5
    result = gradattr.score(store_of("s", rows, number_format="int1"), store_of("t", vectors_for(1, 256, seed=1)))
    bar = 0.75
    found, reach = find_contenders(result.source, np.full((2, 1), bar), None).rows, REACH
    within = bar - abs(np.asarray(result)) <= reach * result.errors()
    assert 0 < len(found) < 50 and found.tolist() == np.flatnonzero(within).tolist()


@each_format
def test_products_of_rounded_rows_with_each_other_are_refused(number_format):
    store, floats = store_of("s", vectors_for(4), number_format=number_format), store_of("t", vectors_for(4))
    for train in (store, floats, vectors_for(4)):
        with pytest.raises(GradattrError, match=f"{number_format}"):
            gradattr.score(train, floats, store)
    for metric, targets in (("influence", [floats]), ("self-influence", [])):
        with pytest.raises(GradattrError, match=f'metric="{metric}".*{number_format}'):
            gradattr.score(store, *targets, metric=metric)


def test_a_collected_store_of_signs_serves_exact_scores_sessions_and_reports(llama_folder):
    model, rows = tiny_model(tie_word_embeddings=True), token_rows(24)
    data, target = write_rows("pool.jsonl", rows), write_rows("task.jsonl", token_rows(2, seed=1))
    options = {"proj_dim": 4099, "store_dtype": "int1", "out": "s", "target_out": "t.npy"}
    gradattr.collect(model=llama_folder, data=data, target=target, **options)
    truth = reference(exact_rows(model, rows), exact_rows(model, token_rows(2, seed=1)))
    result = gradattr.score("s", "t.npy")
    assert (abs(np.asarray(result) - truth) < 4 * result.errors()).all()
    exact = gradattr.score("s", "t.npy", exact=True, top_k=2)
    for column in range(2):
        assert [item.score for item in exact.top(column)] == pytest.approx(np.sort(truth[:, column])[:-3:-1], abs=1e-4)
    with gradattr.session("s") as session:
        asked = session.score(target)
    assert np.allclose(asked, result, atol=1e-4) and np.allclose(asked.errors(), result.errors(), atol=1e-5)
    assert f"{result.top()[0].score:+.4f}" in gradattr.report("s", "t.npy", out="report.html").read_text()
