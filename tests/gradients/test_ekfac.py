"""`--transform ekfac` against EK-FAC written out in float64 numpy, from plain autograd."""

import numpy as np
import pytest
import torch
from torch import nn

import gradattr
from tests.collector_internals import set_limit
from tests.exact import assert_rows_equal, exact_rows, row_loss, with_lora
from tests.gradients.patches import forbid_fitting
from tests.tiny import VOCABULARY, save_tiny, tiny_model, token_rows

ROWS, TARGETS = token_rows(24, longest=40), token_rows(3, seed=1)
WHOLE = {"transform": "ekfac", "projector": "none"}


def covariances(model, rows):
    """For each weight, of the gradients at its layers' outputs and of their inputs, over the tokens that count."""
    sums, seen = {}, []
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, nn.Embedding)) and m.weight.requires_grad]
    hooks = [layer.register_forward_hook(lambda m, x, y: seen.append((m, x[0], y))) for layer in layers]
    for row in rows:
        seen.clear()
        loss, predicting = row_loss(model, row), np.flatnonzero(np.array(row["labels"][1:]) != -100)
        for (layer, x, _), g in zip(seen, torch.autograd.grad(loss, [y for *_, y in seen]), strict=True):
            x, g = x[0].detach().double().numpy(), g[0].double().numpy()
            if isinstance(layer, nn.Embedding):
                factors = {1: g[x != layer.padding_idx]}
            else:
                factors = {0: g, 1: x[predicting] if layer.out_features == VOCABULARY else x[: predicting[-1] + 1]}
            for axis, factor in factors.items():
                sums[layer.weight, axis] = sums.get((layer.weight, axis), 0) + factor.T @ factor
    for hook in hooks:
        hook.remove()
    return sums


def ekfac_influence(model, rows, targets, damping=1.0, block=1024):
    sums, parameters = covariances(model, rows), [p for p in model.parameters() if p.requires_grad]
    gradients = exact_rows(model, rows + targets).astype(np.float64)
    total = 0
    ends = np.cumsum([p.numel() for p in parameters])
    for parameter, gradient in zip(parameters, np.split(gradients, ends[:-1], axis=1), strict=True):
        gradient = gradient.reshape(len(gradient), *parameter.shape)
        for axis, size in enumerate(parameter.shape if parameter.ndim == 2 else ()):
            if size != VOCABULARY:
                width, basis = int(np.ceil(size / np.ceil(size / block))), np.zeros((size, size))
                for span in (slice(start, start + width) for start in range(0, size, width)):
                    basis[span, span] = np.linalg.eigh(sums[parameter, axis][span, span])[1]
                gradient = np.moveaxis(np.tensordot(gradient, basis, (axis + 1, 0)), -1, axis + 1)
        train, target = np.split(gradient.reshape(len(gradient), -1), [len(rows)])
        variances = (train**2).mean(0)
        total = total + train / (variances + damping * variances.mean()) @ target.T
    return total


def influence(folder, model, rows=ROWS, **options):
    stores = gradattr.collect(
        model, rows, target=TARGETS, out=folder / "train", target_out=folder / "target", **WHOLE | options
    )
    return np.asarray(gradattr.score(*stores, metric="dot"))


@pytest.mark.parametrize("kind", ["tied", "untied", "lora", "in blocks"])
def test_dot_products_are_ekfac_influence(tmp_path, monkeypatch, kind):
    model = tiny_model(tie_word_embeddings=kind == "tied", mlp_bias=kind == "untied")
    model = with_lora(model) if kind == "lora" else model
    settings = {"damping": 0.1, "block": 14} if kind == "in blocks" else {}
    set_limit(monkeypatch, "widest ekfac block", settings.get("block", 1024))
    ours = influence(tmp_path, model, ekfac_damping=settings.get("damping", 1.0), batch_tokens=100)
    assert_rows_equal(ours.T, ekfac_influence(model, ROWS, TARGETS, **settings).T, 1e-3)


@pytest.mark.parametrize("options", [{"plain_autograd": True}, {"ekfac_rows": 5}, {"params": "lora"}])
def test_the_fitted_rows_have_unit_variance_but_for_damping(tmp_path, options):
    rows = [*ROWS[:5], {"input_ids": [5, 6], "labels": [-100, -100]}]
    store = gradattr.collect(tiny_model(), rows, out=tmp_path / "x", ekfac_damping=1e-9, **WHOLE | options)
    variances = (np.asarray(store, np.float64)[:5] ** 2).mean(0)
    assert np.isfinite(variances).all() and variances.max() < 1.001
    assert np.median(variances[variances > 0]) > 0.999


def test_the_sketch_and_later_targets_use_the_stores_fit(tmp_path):
    folder, options = save_tiny(tmp_path / "model"), {"transform": "ekfac", "ekfac_rows": 8}
    whole = influence(tmp_path, folder, ekfac_rows=8)
    train = gradattr.collect(folder, ROWS, out=tmp_path / "x.npy", **options)
    later = gradattr.collect(data=TARGETS, like=train, out=tmp_path / "later.npy")
    scores = gradattr.score(train, later, metric="dot")
    assert (np.abs(np.asarray(scores) - whole) < 5 * scores.errors()).all()

    other = gradattr.collect(folder, TARGETS, out=tmp_path / "other.npy", **options)
    with pytest.raises(gradattr.GradattrError, match="ekfac"):
        gradattr.score(train, other)
    with pytest.raises(gradattr.GradattrError, match="ekfac"):
        gradattr.score(train, gradattr.collect(folder, TARGETS, out=tmp_path / "plain.npy"))


@pytest.mark.parametrize("name", ["x", "x.npy"])
def test_a_rerun_goes_on_with_the_first_fit(tmp_path, monkeypatch, name):
    model, out = tiny_model(), tmp_path / name
    clean = np.asarray(
        gradattr.collect(model, ROWS[:8], target=ROWS, **WHOLE, out=tmp_path / "a", target_out=tmp_path / "b")[1]
    )
    assert gradattr.collect(model, ROWS[:8], out=out, part="1/2", **WHOLE) is None
    with monkeypatch.context() as patch:
        forbid_fitting(patch)
        gradattr.collect(model, ROWS[:8], out=out, part="2/2", batch_size=1, **WHOLE)
        assert_rows_equal(gradattr.collect(model, ROWS, out=out, **WHOLE), clean, 1e-4)
        with pytest.raises(gradattr.GradattrError, match="ekfac_damping"):
            gradattr.collect(model, ROWS, out=out, ekfac_damping=0.5, **WHOLE)
    refitted = gradattr.collect(model, ROWS, out=out, overwrite=True, ekfac_rows=24, **WHOLE)
    assert not np.allclose(refitted, clean, rtol=0.1)


def test_exact_scores_and_explanations_are_unprojected_ekfac(tmp_path):
    folder, (data, targets) = save_tiny(tmp_path / "model"), (tmp_path / name for name in ("a.jsonl", "b.jsonl"))
    for path, rows in ((data, ROWS), (targets, TARGETS)):
        path.write_text("\n".join(map(str, rows)).replace("'", '"'))
    expected = ekfac_influence(tiny_model(), ROWS, TARGETS)
    outputs = {"out": tmp_path / "train", "target_out": tmp_path / "target.npy"}
    train, target = gradattr.collect(folder, data, target=targets, bytes_per_row=256, **outputs)
    assert (train.header.transform, train.dims, train.header.number_format) == ("ekfac", (2048,), "int1")
    assert (target.header.transform, target.header.number_format) == ("ekfac", "float16")
    best = gradattr.score(train, target, metric="dot", exact=True, top_k=3).top(1)
    assert [item.row for item in best] == np.argsort(-expected[:, 1])[:3].tolist()
    assert best[0].score == pytest.approx(expected[:, 1].max(), rel=1e-3)
    with gradattr.session(train) as live:
        why = live.explain(best[0].row, TARGETS[1], metric="dot")
    for total in (why.score, why.tokens["share"].sum(), why.layers["share"].sum()):
        assert total == pytest.approx(best[0].score, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ekfac_rows": 9}, "ekfac_rows"),
        ({"bytes_per_row": 64, "proj_dim": 8}, "bytes_per_row"),
        ({"transform": "ekfac", "optimizer_state": "somewhere"}, "optimizer_state"),
        ({"transform": "ekfac", "data": [{"input_ids": [5, 6], "labels": [-100, -100]}]}, "token"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(gradattr.GradattrError, match=message):
        gradattr.collect(**{"model": tiny_model(), "data": ROWS, "out": tmp_path / "x"} | options)


def test_targets_of_other_settings_are_refused_before_the_fit(tmp_path, monkeypatch):
    model, outputs = tiny_model(), {"out": tmp_path / "train", "target_out": tmp_path / "target.npy"}
    gradattr.collect(model, ROWS[:2], out=outputs["target_out"], proj_dim=16)
    forbid_fitting(monkeypatch)
    with pytest.raises(gradattr.GradattrError, match="target.npy"):
        gradattr.collect(model, ROWS, target=ROWS[:2], transform="ekfac", proj_dim=16, **outputs)
