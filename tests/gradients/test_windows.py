"""Sliding windows give the dense mask's rows, and never build that mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gradattr.gradients.attention import causal_attention
from tests.collector_internals import set_limit
from tests.exact import assert_rows_equal, exact_rows, whole_rows
from tests.tiny import tiny_model, token_rows

LENGTH = 173
ROWS = [*token_rows(3), {"input_ids": list(range(3, LENGTH + 4))}]


@given(positions=st.integers(1, 40), window=st.integers(1, 45), band=st.integers(1, 12), group=st.integers(1, 3))
def test_bands_equal_masked_softmax(positions, window, band, group):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, positions, 8, requires_grad=True) for heads in (2 * group, 2, 2))
    distance = torch.arange(positions)[:, None] - torch.arange(positions)
    logits = (0.3 * q @ k.repeat_interleave(group, 1).mT).masked_fill((distance < 0) | (distance >= window), -torch.inf)
    expected = logits.softmax(-1) @ v.repeat_interleave(group, 1)
    with pytest.MonkeyPatch.context() as patch:
        set_limit(patch, "queries in a sliding band", band)
        output = causal_attention(q, k, v, 0.3, window)
    both = [(result, *torch.autograd.grad(result.sin().sum(), (q, k, v))) for result in (output, expected)]
    torch.testing.assert_close(*both, atol=1e-5, rtol=1e-4)


class Squares(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen += isinstance(result, torch.Tensor) and result.shape[-2:] == (LENGTH, LENGTH)
        return result


@pytest.mark.parametrize(("family", "checkpointing"), [("mistral", True), ("gemma3_text", False), ("mixtral", True)])
def test_no_tensor_grows_with_the_square_of_the_length(tmp_path, monkeypatch, family, checkpointing):
    model = tiny_model(family, sliding_window=16)
    set_limit(monkeypatch, "queries in a sliding band", 50)
    with Squares() as dense:
        expected = exact_rows(model, ROWS[:3] + [{"input_ids": ROWS[3]["input_ids"][:LENGTH]}])
    expected[3] = exact_rows(model, ROWS[3:])[0]
    with Squares() as ours:
        rows = whole_rows(tmp_path, model, ROWS, activation_checkpointing=checkpointing)
    assert_rows_equal(rows, expected, 1e-4)
    assert dense.seen and not ours.seen and model.config._attn_implementation == "sdpa"
