"""The faster linear layers give autograd's rows, on any processor that can take them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradattr.models import linears, memory
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.tiny import tiny_model, token_rows

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch has no oneDNN")
ROWS = token_rows(4, longest=120)


class CountsOnednn(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += "mkldnn" in str(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("kind", ["full", "lora", "sign"])
def test_rows_equal_autograd(tmp_path, monkeypatch, kind, enabled):
    monkeypatch.setattr(linears, "mkl_is_slow", lambda: True)
    model = tiny_model(hidden_size=128, head_dim=32, intermediate_size=160, mlp_bias=True, tie_word_embeddings=True)
    model = with_lora(model) if kind == "lora" else model
    options = {"transform": "sign", "batch_size": 1} if kind == "sign" else {"activation_checkpointing": kind == "lora"}
    with CountsOnednn() as seen, torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
        rows = whole_rows(tmp_path, model, ROWS, **options)
    assert (seen.calls > 0) == enabled
    exact = exact_rows(model, ROWS)
    if kind == "sign":
        assert (rows * exact > 0)[abs(exact) > 1e-5].all()
    else:
        assert_rows_equal(rows, exact)


@pytest.mark.parametrize("transform", ["none", "sign"])
def test_wide_outputs_in_numpys_memory(tmp_path, monkeypatch, transform):
    monkeypatch.setattr(linears, "mkl_is_slow", lambda: False)
    monkeypatch.setattr(linears, "_WIDE", 100)
    monkeypatch.setattr(memory, "_MAPPED_AFRESH", 1)
    assert memory.empty_float32(3, 5, device=torch.device("cpu")).data_ptr() % 64 == 0
    model = tiny_model(tie_word_embeddings=True)
    assert model.lm_head.out_features >= 100
    rows, exact = whole_rows(tmp_path, model, ROWS, transform=transform), exact_rows(model, ROWS)
    if transform == "sign":
        assert (rows * exact > 0)[abs(exact) > 1e-5].all()
    else:
        assert_rows_equal(rows, exact)
