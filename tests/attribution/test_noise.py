"""Standard errors, against what other seeds of the projection really give."""

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.data import RowFlag
from projectors import Sketch
from tests.attribution.support import plain_series, plain_store, reference
from tests.exact import exact_rows
from tests.store.making import series_header, store_of, vectors_for
from tests.tiny import tiny_model, token_rows


def test_exact_scores_of_a_model_lie_within_two_errors_of_the_sketch():
    model = tiny_model()
    gradients = exact_rows(model, token_rows(16))
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    pieces = torch.from_numpy(gradients).split([shape.numel() for shape in shapes.values()], dim=1)
    covered = {"cosine": [], "dot": []}
    for seed in range(12):
        sketch = Sketch(shapes, 256, seed)
        buffer = sketch.zeros(16, "cpu")
        for name, piece in zip(shapes, pieces, strict=True):
            sketch.add_dense(buffer, name, piece)
        store = plain_store(f"s{seed}", sketch.finish(buffer).numpy())
        for metric, found in covered.items():
            result = gradattr.score(store, store, metric=metric, top_k=0)
            inside = abs(np.asarray(result) - reference(gradients, gradients, metric)) <= 2 * result.errors()
            found.append(inside[np.triu_indices(16, 1)])
    assert all(0.90 <= np.mean(found) <= 0.98 for found in covered.values())


@pytest.mark.parametrize("shared", [0, 1.5])
def test_errors_hold_for_aggregates_of_correlated_targets_and_checkpoints(shared):
    random, dim = np.random.default_rng(0), 128
    common, drift = shared * random.normal(size=600), 0.5 * random.normal(size=(2, 42, 600))
    exact = (random.normal(size=(42, 600)) + common + drift) * random.uniform(0.5, 2, (2, 42, 1))
    parts = {"train": slice(20), "first": slice(20, 40), "second": slice(40, 42)}
    cases = [(metric, aggregate) for metric in ("cosine", "dot") for aggregate in (None, "mean", "max")]
    covered = {case: [] for case in cases}
    for seed in range(20):
        projected = exact @ random.normal(size=(600, dim)) / dim**0.5
        header = series_header("ab", [3, 1], dims=(dim,), kind="rademacher")
        train, *sets = (plain_series(f"{name}{seed}", projected[:, rows], header) for name, rows in parts.items())
        for metric, aggregate in cases:
            truth = np.average([reference(vectors[:20], vectors[20:], metric) for vectors in exact], 0, [3, 1])
            if aggregate:
                result = gradattr.score(train, *sets, metric=metric, aggregate=aggregate, weights=(1, -0.5), top_k=1)
                truth = getattr(truth[:, :20], aggregate)(1) - 0.5 * getattr(truth[:, 20:], aggregate)(1)
            else:
                result, truth = gradattr.score(train, sets[1], metric=metric, top_k=1), truth[:, 20:]
            errors, best = result.errors(), result.top()[0]
            assert best.error == pytest.approx(errors.reshape(20, -1)[best.row, 0], rel=1e-5)
            covered[metric, aggregate].append(abs(np.asarray(result) - truth) <= 2 * errors)
    shares = {case: np.mean(found) for case, found in covered.items()}
    assert all(0.90 <= share <= (1 if aggregate == "max" else 0.99) for (_, aggregate), share in shares.items()), shares


def test_one_pair_has_the_closed_form():
    rows = vectors_for(5, 64).astype(float)
    store = store_of("s", rows, flags=[0, 0, 0, 0, RowFlag.NO_LABELS])
    cosines, products = reference(rows, rows)[:4, :4], reference(rows, rows, "dot")[:4, :4]
    errors = gradattr.score(store, store).errors()
    assert np.allclose(errors[:4, :4], (1 - cosines**2) / 8, atol=1e-6)
    assert np.isnan(errors[4]).all() and np.isnan(errors[:, 4]).all()
    expected = np.sqrt((np.outer(products.diagonal(), products.diagonal()) + products**2) / 64)
    assert np.allclose(gradattr.score(store, store, metric="dot").errors()[:4, :4], expected)


def test_one_dimension_never_passes_for_exact():
    store = store_of("s", [[1], [-2]])
    assert gradattr.score(store, store).top()[0].error is None
    with pytest.raises(GradattrError, match="proj_dim="):
        gradattr.score(store, store, exact=True)


def test_whole_gradients_have_no_noise_and_bare_arrays_no_known_noise():
    store = store_of("s", vectors_for(4), kind="none")
    assert not gradattr.score(store, store).errors().any() and "noise" not in str(gradattr.score(store, store))
    bare = gradattr.score(vectors_for(4), vectors_for(4))
    assert bare.top()[0].error is None and "±" not in str(bare)
    with pytest.raises(GradattrError, match="[Ss]tandard errors"):
        bare.errors()


@pytest.mark.parametrize(
    "planted, statement", [([], "The top is within"), ([1, 1], "The first place is within"), ([1, 0.5], None)]
)
def test_the_listing_says_when_the_top_is_within_the_noise(planted, statement):
    rows, target = vectors_for(200, 1024), vectors_for(1, 1024, seed=1)
    rows[: len(planted)] += np.float32(planted)[:, None] * target
    listing = str(gradattr.score(store_of("s", rows), store_of("t", target), top_k=1))
    assert statement in listing if statement else "within the noise" not in listing
