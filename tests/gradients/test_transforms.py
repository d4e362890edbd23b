"""Transformed rows against torch's own Adam, and against the formulas in numpy."""

import copy

import numpy as np
import pytest
import torch

import gradattr
from tests.collector_internals import set_limit
from tests.exact import assert_rows_equal, exact_rows, row_loss, whole_rows, with_lora
from tests.tiny import VOCABULARY, tiny_model, token_rows

ROWS = token_rows(4, seed=1, longest=60)
BETAS, EPS, STEPS = (0.8, 0.95), 1e-6, 3
MODELS = {
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "untied": tiny_model,
    "lora": lambda: with_lora(tiny_model(), name="mine"),
    "experts": lambda: tiny_model("mixtral", num_local_experts=6),
}


def warmed_up(kind):
    model = MODELS[kind]()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trained[:3], "betas": BETAS, "eps": EPS}, {"params": trained[3:]}]
    optimizer = torch.optim.Adam(groups, lr=1e-3, betas=BETAS, eps=EPS)
    for row in token_rows(STEPS, seed=5, longest=60):
        row_loss(model, row).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer, trained


def step_taken(model, optimizer, row):
    model, optimizer = copy.deepcopy((model, optimizer))
    row_loss(model, row).backward()
    trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in trained:
        parameter.data.zero_()  # so that the step is not rounded by the weight it is added to
    optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in trained]).numpy() / -1e-3


@pytest.mark.parametrize(("kind", "logits_at_once"), [("tied", 1000), *((kind, 10) for kind in MODELS)])
def test_adam_is_the_step_that_torch_takes(tmp_path, monkeypatch, kind, logits_at_once):
    set_limit(monkeypatch, "logits at once", logits_at_once * VOCABULARY)
    model, optimizer, _ = warmed_up(kind)
    optimizer.param_groups[1].update(betas=(0.5, 0.999), eps=1e-5)
    rows = whole_rows(tmp_path, model, ROWS, transform="adam", optimizer_state=optimizer)
    assert_rows_equal(rows, [step_taken(model, optimizer, row) for row in ROWS], 1e-3)


@pytest.mark.parametrize("kind", ["tied", "lora"])
@pytest.mark.parametrize("transform", ["less", "rms", "adam-scale"])
def test_the_formulas(tmp_path, kind, transform):
    model, optimizer, trained = warmed_up(kind)
    m, v = (
        np.concatenate([optimizer.state[p][key].double().flatten() for p in trained])
        for key in ("exp_avg", "exp_avg_sq")
    )
    g, (b1, b2) = exact_rows(model, ROWS).astype(np.float64), BETAS
    expected = {
        "less": (b1 * m + (1 - b1) * g) / np.sqrt(b2 * v + (1 - b2) * g**2 + 1e-8),
        "rms": g / (np.sqrt(v / (1 - b2**STEPS)) + EPS),
        "adam-scale": g / np.sqrt(np.sqrt(v / (1 - b2**STEPS)) + EPS),
    }[transform]
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, transform=transform, optimizer_state=optimizer), expected, 1e-4)


def test_sign_is_taken_after_tied_uses_are_summed(tmp_path):
    model = MODELS["tied"]()
    exact = exact_rows(model, ROWS)
    clear = (np.abs(exact) > 1e-7) | (exact == 0)
    assert np.array_equal(whole_rows(tmp_path, model, ROWS, transform="sign")[clear], np.sign(exact)[clear])


def test_transformed_rows_and_plain_targets_share_one_map(tmp_path):
    model, optimizer, _ = warmed_up("tied")
    options = {"transform": "adam", "optimizer_state": optimizer}
    train, target = gradattr.collect(
        model, ROWS, target=ROWS, out=tmp_path / "train", target_out=tmp_path / "target", proj_dim=2**17, **options
    )
    assert (train.header.transform, target.header.transform) == ("adam", "none")
    steps, gradients = whole_rows(tmp_path, model, ROWS, **options), exact_rows(model, ROWS)
    exact = steps @ gradients.T / np.outer(np.linalg.norm(steps, axis=1), np.linalg.norm(gradients, axis=1))
    assert np.diag(exact).min() > 0.2 and np.asarray(gradattr.score(train, target)) == pytest.approx(exact, abs=0.015)


@pytest.mark.parametrize("out", ["train", "train.npy"])
@pytest.mark.parametrize("transform", ["rms", "adam-scale"])
def test_scaled_targets_need_only_the_store(tmp_path, out, transform):
    model, optimizer, _ = warmed_up("lora")
    train = gradattr.collect(
        model, ROWS, out=tmp_path / out, transform=transform, optimizer_state=optimizer, proj_dim=64
    )
    target = gradattr.collect(model, ROWS, like=tmp_path / out, out=tmp_path / "target.npy")
    assert_rows_equal(target, train, 1e-3)
    assert np.diag(gradattr.score(train, target)) == pytest.approx(1, abs=1e-5)


def test_a_row_without_labels_stays_zero_under_adam(tmp_path):
    model, optimizer, _ = warmed_up("lora")
    rows = [ROWS[0], {"input_ids": [5, 6, 7], "labels": [-100] * 3}, ROWS[1]]
    collected = whole_rows(tmp_path, model, rows, transform="adam", optimizer_state=optimizer)
    assert collected.any(1).tolist() == [True, False, True]


def test_missing_state_is_refused(tmp_path, llama_folder):
    with pytest.raises(gradattr.GradattrError, match="optimizer_state"):
        whole_rows(tmp_path, llama_folder, ROWS, transform="adam")
    model, optimizer, _ = warmed_up("lora")
    with pytest.raises(gradattr.GradattrError, match="model.embed_tokens.weight"):
        whole_rows(tmp_path, model, ROWS, transform="adam", optimizer_state=optimizer, params="full")
