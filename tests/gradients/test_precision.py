"""Half precision loses digits, but never a row's size or direction."""

import copy

import numpy as np
import pytest
import torch

import gradattr
from gradattr.data import RowFlag
from tests.exact import assert_rows_equal, batch_sizes, exact_rows, whole_rows
from tests.tiny import tiny_model, token_rows

ROWS = token_rows(4, longest=60)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
def test_rows_are_near_those_of_float32(tmp_path, dtype, tolerance, plain):
    model = tiny_model(tie_word_embeddings=True).to(dtype)
    sizes = batch_sizes(model)
    rows = whole_rows(tmp_path, model, ROWS, plain_autograd=plain)
    assert_rows_equal(rows, exact_rows(model.float(), ROWS), tolerance)
    assert plain or len(ROWS) in sizes


def test_autocast_around_the_call_does_not_round_the_projection(tmp_path):
    model = tiny_model()
    with torch.autocast("cpu", torch.bfloat16):
        rows = whole_rows(tmp_path, model, ROWS, projector="sketch", proj_dim=64)
    assert_rows_equal(rows, whole_rows(tmp_path, model, ROWS, projector="sketch", proj_dim=64), 0.08)


def test_float16_keeps_the_gradient_of_a_row_that_is_all_but_learnt(tmp_path):
    model = tiny_model().half()
    model.lm_head.bias = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight[:, 0]))
    model.lm_head.bias.data[7] = 17
    rows = [{"input_ids": [7] * 60}, ROWS[0]]

    def precise_loss(model, row):
        ids = torch.tensor([row["input_ids"]])
        return torch.nn.functional.cross_entropy(
            model(ids).logits[0, :-1], torch.tensor(row.get("labels", row["input_ids"]))[1:]
        )

    layers = copy.deepcopy(model).double()
    expected = exact_rows(layers, rows, list(layers.model.parameters()), precise_loss)
    unscaled = exact_rows(model, rows[:1], list(model.model.parameters()))
    assert np.linalg.norm(unscaled - expected[:1]) > 0.2 * np.linalg.norm(expected[0])
    assert_rows_equal(whole_rows(tmp_path, model, rows, params=r"^model\."), expected, 0.03)


def test_float16_scales_down_where_it_would_overflow(tmp_path):
    model = tiny_model().half()
    model.model.embed_tokens.weight.data *= 0.01
    model.lm_head.weight.data *= 8
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), exact_rows(model.float(), ROWS), 0.05)


@pytest.mark.parametrize("transform", ["none", "sign"])
def test_a_gradient_that_is_not_finite_is_flagged_and_leaves_its_batch_alone(tmp_path, capsys, transform):
    model = tiny_model()
    model.model.embed_tokens.weight.data[200] = torch.inf
    rows = [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [5, 200, 7, 8]}]
    store = gradattr.collect(model, rows, out=tmp_path / "store", projector="none", transform=transform)
    assert store.facts().flags.tolist() == [0, RowFlag.NON_FINITE] and np.isfinite(store.facts().loss).all()
    expected = exact_rows(model, rows[:1])
    assert_rows_equal(np.asarray(store)[:1], np.sign(expected) if transform == "sign" else expected)
    assert not np.asarray(store)[1].any() and "1 row" in capsys.readouterr().err
