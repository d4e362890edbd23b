"""`--transform kfac` against K-FAC written out in float64 numpy, from plain autograd."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag, fractional_matrix_power
from torch import nn

import gradattr
from tests.collector_internals import interrupt_once, set_limit
from tests.exact import assert_rows_equal, exact_rows, row_loss, whole_rows, with_lora
from tests.gradients.patches import forbid_fitting, forbid_forming
from tests.tiny import VOCABULARY, tiny_model, token_rows

ROWS, TARGETS = token_rows(16, longest=40), token_rows(3, seed=1)
WHOLE = {"transform": "kfac", "projector": "none"}
HALF = 2e-3  # the fit is kept in float16


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def factors(model, rows):
    """For each matrix, the left and right factors of all tokens that count."""
    by_weight, seen = {}, []
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, nn.Embedding)) and m.weight.requires_grad]
    hooks = [layer.register_forward_hook(lambda m, x, y: seen.append((m, x[0], y))) for layer in layers]
    for row in rows:
        seen.clear()
        loss, predicting = row_loss(model, row), np.flatnonzero(np.array(row["labels"][1:]) != -100)
        for (layer, x, _), g in zip(seen, torch.autograd.grad(loss, [y for *_, y in seen]), strict=True):
            x, g, kept = x[0].detach().numpy(), g[0].double().numpy(), np.arange(predicting[-1] + 1)
            if isinstance(layer, nn.Embedding):
                kept = kept[: np.flatnonzero(x[kept] != layer.padding_idx).max(initial=-1) + 1]
                pair = np.eye(VOCABULARY)[x[kept]], g[kept] * (x[kept] != layer.padding_idx)[:, None]
            else:
                kept = predicting if layer.out_features == VOCABULARY else kept
                pair = g[kept], x[kept].astype(np.float64)
            by_weight.setdefault(layer.weight, []).append(pair)
    for hook in hooks:
        hook.remove()
    return {weight: [np.concatenate(side) for side in zip(*pairs, strict=True)] for weight, pairs in by_weight.items()}


def inverse_root(vectors, width, damping):
    covariance = vectors.T @ vectors
    covariance = covariance / covariance.diagonal().mean() + damping * np.eye(len(covariance))
    spans = [slice(start, start + width) for start in range(0, len(covariance), width)]
    return block_diag(*(fractional_matrix_power(covariance[span, span], -0.5) for span in spans))


def whitened(model, rows, fitted_on, damping=0.1, widths=None):
    sides, parameters = factors(model, fitted_on), [p for p in model.parameters() if p.requires_grad]
    ends, parts = np.cumsum([p.numel() for p in parameters])[:-1], []
    gradients, sample = (np.split(exact_rows(model, data).astype(np.float64), ends, 1) for data in (rows, fitted_on))
    for parameter, gradient, fitted in zip(parameters, gradients, sample, strict=True):
        if parameter.ndim == 1:
            gradient, squares = gradient @ inverse_root(fitted, 1, damping), (fitted**2).sum()
        else:
            left, right = (
                inverse_root(side, ({VOCABULARY: 1} | (widths or {})).get(side.shape[1], 512), damping)
                for side in sides[parameter]
            )
            gradient = left @ gradient.reshape(-1, *parameter.shape) @ right
            squares = np.prod([(side**2).sum(1) for side in sides[parameter]], axis=0).sum()
        parts.append(gradient.reshape(len(gradient), -1) / np.sqrt(squares / len(fitted_on) / parameter.numel()))
    return np.hstack(parts)


@pytest.mark.parametrize("kind", ["tied", "untied", "lora", "in blocks"])
def test_rows_are_whitened_and_no_gradient_is_formed(monkeypatch, kind):
    model = tiny_model(tie_word_embeddings=kind == "tied", mlp_bias=kind == "untied", intermediate_size=44)
    model = with_lora(model) if kind == "lora" else model
    settings = {"damping": 0.5, "widths": {32: 16, 44: 16}} if kind == "in blocks" else {}
    set_limit(monkeypatch, "widest kfac block", 16 if settings else 512)
    forbid_forming(monkeypatch)
    stores = gradattr.collect(model, ROWS, target=TARGETS, kfac_damping=settings.get("damping"), **WHOLE)
    assert_rows_equal(np.vstack(stores), whitened(model, ROWS + TARGETS, ROWS, **settings), HALF)


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "gemma2"])
def test_factors_and_whole_gradients_get_the_same_transform(tmp_path, family):
    model = tiny_model(family)
    store = gradattr.collect(model, ROWS[:6], **WHOLE)
    assert_rows_equal(gradattr.collect(model, ROWS[:6], like=store, plain_autograd=True), store, 1e-4)
    cosines = np.corrcoef(whole_rows(tmp_path, model, ROWS[:6], transform="kfac", plain_autograd=True), store)
    assert (cosines.diagonal(6) > 0.5).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(llama_folder, tmp_path, dtype):
    full, half = (whole_rows(tmp_path, llama_folder, ROWS, transform="kfac", dtype=name) for name in ("float32", dtype))
    assert (np.corrcoef(full, half).diagonal(len(ROWS)) > 0.99).all()


def test_a_fresh_adapter_whose_first_matrices_have_no_gradient(llama_folder):
    rows = np.asarray(gradattr.collect(llama_folder, ROWS, params="lora", **WHOLE))
    assert np.isfinite(rows).all() and 0.3 < (rows == 0).mean() < 0.7


@pytest.mark.parametrize("out", ["rows", "rows.npy"])
def test_the_fit_is_kept_once_and_found_from_targets(llama_folder, monkeypatch, out):
    Path("here").mkdir()
    rows, targets = gradattr.collect(
        llama_folder, ROWS, target=TARGETS, out=f"here/{out}", target_out="here/t", **WHOLE
    )
    expected = np.asarray(targets)
    assert {array.dtype.name for array in rows.attachments.values() if array.size > 1} == {"float16"}
    forbid_fitting(monkeypatch, "kfac")
    gradattr.collect(llama_folder, ROWS + TARGETS, target=TARGETS, out=f"here/{out}", target_out="here/t", **WHOLE)
    Path("here").rename("there")
    for number, like in enumerate([f"there/{out}", "there/t", "later0.npy"]):
        later = gradattr.collect(like=like, data=TARGETS, out=f"later{number}.npy")
        assert_rows_equal(later, expected)
        assert not later.attachments and not gradattr.open_store("there/t").attachments
    shutil.copytree("there/t", "alone")
    with pytest.raises(gradattr.GradattrError, match="kfac"):
        gradattr.collect(like="alone", data=TARGETS, out="lost.npy")


@pytest.mark.parametrize("out", ["rows", "rows.npy"])
def test_a_series_has_one_fit_from_its_last_checkpoint(monkeypatch, out):
    models = [tiny_model(seed=seed) for seed in (0, 1)]
    for number, model in enumerate(models, 1):
        model.save_pretrained(f"run/checkpoint-{number}")
    options = {"checkpoints": "run", "data": ROWS, "target": TARGETS, "out": out, "batch_size": 4} | WHOLE
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_once(patch, after=9, set_size=len(ROWS))
        gradattr.collect(**options)
    forbid_fitting(monkeypatch, "kfac")
    rows, targets = gradattr.collect(**options)
    assert rows.checkpoint(0).attachments and not rows.checkpoint(1).attachments
    assert_rows_equal(np.vstack([rows, targets]), whitened(models[1], ROWS + TARGETS, ROWS), HALF)
    last = rows.checkpoint(-1)
    assert_rows_equal(gradattr.collect(like=last, data=TARGETS, out="one.npy"), targets)
    first = gradattr.collect(like=rows, data=ROWS[:2], out="all.npy").checkpoint(0)
    assert_rows_equal(first, np.asarray(rows.checkpoint(0))[:2], 1e-4)


def test_exact_scores_and_explanations_use_the_fit(llama_folder):
    rows, targets = (np.asarray(store) for store in gradattr.collect(llama_folder, ROWS, target=TARGETS, **WHOLE))
    stores = gradattr.collect(
        llama_folder, ROWS, target=TARGETS, transform="kfac", out="a", target_out="b", proj_dim=64
    )
    exact = gradattr.score(*stores, exact=True, metric="dot", data=ROWS, target_data=TARGETS)
    assert_rows_equal(exact, rows @ targets.T, 1e-3)
    with gradattr.session(stores[0], data=ROWS) as session:
        explanation = session.explain(3, TARGETS[0], metric="dot")
    assert explanation.tokens.share.sum() == pytest.approx(rows[3] @ targets[0], rel=2e-3)
