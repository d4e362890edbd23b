"""Mixtures of fused experts, whole and under LoRA, run in batches and give plain autograd's rows."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import gradattr
from projectors import Sketch
from tests.exact import assert_rows_equal, batch_sizes, exact_rows, row_loss, whole_rows, with_lora
from tests.tiny import tiny_model, tiny_tokenizer, token_rows

ROWS = token_rows(5)
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 16},
}


def moe(family="mixtral", lora=False, **settings):
    model = tiny_model(family, **FAMILIES[family] | settings)
    return with_lora(model, target_modules=["q_proj"], target_parameters=FUSED, r=3) if lora else model


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_are_batched_and_equal_autograd(tmp_path, family, lora):
    model = moe(family, lora)
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    checkpointing = family in ("mixtral", "qwen2_moe")
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, activation_checkpointing=checkpointing), expected, 1e-4)
    assert sizes.count(len(ROWS)) == 1


def test_sizes_that_the_grouped_product_refuses(tmp_path):
    model = moe(intermediate_size=21, experts_implementation="eager")
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), expected, 1e-4)
    assert max(sizes) == len(ROWS)


def test_a_fresh_adapter_on_experts_and_router(tmp_path):
    config = LoraConfig(r=2, target_modules=[], target_parameters=[*FUSED, "mlp.gate.weight"])
    model = get_peft_model(moe(), config).eval()
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), expected, 1e-4)
    assert max(sizes) == len(ROWS)


def test_nested_adapters_with_other_scalings_are_other_adapters(tmp_path):
    model = moe(lora=True)
    first = gradattr.collect(model, ROWS, out=tmp_path / "first", proj_dim=8)
    for layer in (model.model.model.layers[0].mlp.experts, model.model.model.layers[0].mlp.experts.base_layer):
        layer.scaling["default"] *= 2
        with pytest.raises(gradattr.GradattrError, match="adapter"):
            gradattr.score(first, gradattr.collect(model, ROWS, out=tmp_path / "next", proj_dim=8, overwrite=True))
        layer.scaling["default"] /= 2


@pytest.mark.parametrize("lora", [False, True])
def test_pairs(tmp_path, lora):
    model, pairs = moe("gpt_oss", lora), [{"prompt": "Is it?", "chosen": "Yes" * n, "rejected": "No."} for n in (1, 3)]
    options = {"tokenizer": tiny_tokenizer()}
    expected = whole_rows(tmp_path, model, pairs, plain_autograd=True, **options)
    assert_rows_equal(whole_rows(tmp_path, model, pairs, **options), expected, 1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_adam(tmp_path, lora):
    model = moe("gpt_oss", lora)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, lr=1e-2, eps=1e-4)
    row_loss(model, ROWS[0]).backward()
    optimizer.step()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    m, v = (np.concatenate([optimizer.state[w][key].flatten() for w in weights]) for key in ("exp_avg", "exp_avg_sq"))
    g = exact_rows(model, ROWS)
    expected = (0.9 * m + 0.1 * g) / (1 - 0.9**2) / (np.sqrt((0.999 * v + 0.001 * g**2) / (1 - 0.999**2)) + 1e-4)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, transform="adam", optimizer_state=optimizer), expected, 2e-3)


@pytest.mark.parametrize("lora", [False, True])
def test_a_whitened_score_splits_over_tokens(tmp_path, lora):
    model = moe("gpt_oss", lora)
    options = {"projector": "none", "store_dtype": "float32", "transform": "ekfac", "params": "experts"}
    store = gradattr.collect(model, ROWS, out=tmp_path / "store", **options)
    explanation = gradattr.session(store, model=model, data=ROWS).explain(1, ROWS[2:3], metric="dot")
    expected = float(np.asarray(store)[1] @ np.asarray(store)[2])
    assert explanation.score == pytest.approx(expected, rel=1e-3)
    assert explanation.tokens.share.sum() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lora", [False, True])
def test_half_precision(tmp_path, lora, dtype):
    """Every expert is chosen, so that rounding cannot send a token elsewhere."""
    model = moe("gpt_oss", lora, num_experts_per_tok=4).to(dtype)
    sizes = batch_sizes(model)
    rows = whole_rows(tmp_path, model, ROWS)
    assert_rows_equal(rows, exact_rows(model.float(), ROWS), 0.08 if dtype == torch.bfloat16 else 0.01)
    assert max(sizes) == len(ROWS)


def test_changed_experts_run_as_they_are(tmp_path):
    model = moe()
    experts = model.model.layers[1].mlp.experts
    experts.forward = lambda *inputs: 1.001 * type(experts).forward(experts, *inputs)
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), expected, 1e-4)
    assert len(ROWS) not in sizes


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), experts=st.integers(1, 9), left=st.integers(1, 90), right=st.integers(1, 300))
def test_the_sketch_of_routed_factors_is_that_of_their_gradient(seed, experts, left, right):
    random = np.random.default_rng(seed)
    left_BTM, right_BTN = (random.normal(size=(2, 11, side)).astype(np.float32) for side in (left, right))
    experts_BT = random.integers(experts, size=(2, 11))
    gradient = np.einsum("bte,btm,btn->bemn", np.eye(experts, dtype=np.float32)[experts_BT], left_BTM, right_BTN)
    sketch = Sketch({"w": (experts, left, right)}, 16, seed)
    ours, dense = sketch.zeros(2, "cpu"), sketch.zeros(2, "cpu")
    sketch.add_routed(ours, "w", *map(torch.from_numpy, (left_BTM, right_BTN, experts_BT)))
    sketch.add_dense(dense, "w", torch.from_numpy(gradient))
    assert_rows_equal(sketch.finish(ours), sketch.finish(dense), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora", [False, True])
def test_on_a_gpu(tmp_path, lora, dtype):
    model = moe("gpt_oss", lora, num_experts_per_tok=4).to(dtype)
    rows = whole_rows(tmp_path, model.cuda(), ROWS)
    assert_rows_equal(rows, exact_rows(model.cpu().float(), ROWS), 1e-4 if dtype == torch.float32 else 0.08)
