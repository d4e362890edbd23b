"""A live multimodal model on rows of text: batched, with zeros for its towers."""

import numpy as np
import pytest
import torch

import gradattr
from tests.collector_internals import watch_fused_blocks
from tests.exact import assert_rows_equal, batch_sizes, exact_rows, row_loss, whole_rows, with_lora
from tests.models.support import multimodal_model
from tests.tiny import token_rows

ROWS = token_rows(5)


@pytest.mark.parametrize(
    ("family", "lora"), [("gemma3", False), ("gemma3", True), ("llava", True), ("mistral3", False), ("qwen3_5", False)]
)
def test_rows_are_batched_and_equal_autograd(tmp_path, monkeypatch, capsys, family, lora):
    model, fused_blocks = multimodal_model(family), watch_fused_blocks(monkeypatch)
    model = with_lora(model, target_modules="all-linear") if lora else model
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), expected, 1e-4)
    notes = capsys.readouterr().err
    assert max(sizes) == len(ROWS)
    assert any(name in notes for name in ("vision_tower", "visual", "multi_modal_projector"))
    assert len(fused_blocks) == (2 if family in ("llava", "mistral3") else 0)


def test_adam_steps_a_tower_by_its_momentum(tmp_path):
    model = multimodal_model("llava")
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights, lr=1e-2, eps=1e-4)
    (row_loss(model, ROWS[0]) + sum(weight.sum() for weight in weights) / 100).backward()
    optimizer.step()
    m, v = (np.concatenate([optimizer.state[w][key].flatten() for w in weights]) for key in ("exp_avg", "exp_avg_sq"))
    g = exact_rows(model, ROWS)
    expected = (0.9 * m + 0.1 * g) / (1 - 0.9**2) / (np.sqrt((0.999 * v + 0.001 * g**2) / (1 - 0.999**2)) + 1e-4)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, transform="adam", optimizer_state=optimizer), expected, 2e-3)


@pytest.mark.parametrize("transform", ["none", "ekfac"])
def test_exact_scores_and_explanations(tmp_path, transform):
    model = multimodal_model("gemma3")
    options = {"projector": "none", "store_dtype": "float32", "transform": transform}
    store = gradattr.collect(model, ROWS, out=tmp_path / "store", **options)
    explanation = gradattr.session(store, model=model, data=ROWS).explain(1, ROWS[2:3], metric="dot")
    assert explanation.score == pytest.approx(float(np.asarray(store)[1] @ np.asarray(store)[2]), rel=1e-3)
