"""The fused Llama backward gives plain autograd's rows, is used where it can be, and stands aside where it cannot."""

from functools import wraps

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from torch import nn
from transformers.models.llama import modeling_llama

import gradattr
from tests.collector_internals import set_limit, watch_fused_blocks
from tests.exact import assert_rows_equal, exact_rows, row_loss, whole_rows, with_lora
from tests.gradients.patches import RanOnMeta, forbid_waiting_for_gpu, run_on_meta_device, watch_fused_forwards
from tests.tiny import VOCABULARY, tiny_model, token_rows

EVERY_LINEAR = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]


def with_two_adapters():
    model = with_lora(tiny_model())
    model.add_adapter("second", LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False))
    model.set_adapter("second")
    return model.eval()


MODELS = {
    "llama": lambda: tiny_model(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "one key a head": lambda: tiny_model(num_key_value_heads=4, attn_implementation="eager"),
    "mistral": lambda: tiny_model("mistral", sliding_window=9),
    "qwen2": lambda: tiny_model("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": lambda: tiny_model("qwen3", head_dim=16),
    "yarn": lambda: tiny_model(rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}),
    "lora": lambda: with_lora(tiny_model("qwen3"), target_modules=EVERY_LINEAR, use_rslora=True),
    "the second of two adapters": with_two_adapters,
}


def prompted(rows, opening, labelled=False):
    labels = list(opening) if labelled else [-100] * len(opening)
    return [{"input_ids": [*opening, *row["input_ids"]], "labels": labels + row["labels"]} for row in rows]


ROWS = prompted(token_rows(7), range(10, 16))


@pytest.fixture
def fused_blocks(monkeypatch):
    return watch_fused_blocks(monkeypatch)


@pytest.mark.parametrize("kind", MODELS)
def test_rows_equal_autograd(tmp_path, monkeypatch, fused_blocks, kind):
    model = MODELS[kind]()
    expected = exact_rows(model, ROWS)
    set_limit(monkeypatch, "queries in a fused band", 7)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, batch_size=2), expected)
    assert fused_blocks == [2, 2, 2, 2, 2, 2, 1, 1]
    set_limit(monkeypatch, "longest row in bands", 0)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, batch_size=2, activation_checkpointing=True), expected)
    assert len(fused_blocks) == 16


@settings(max_examples=3)
@given(seed=st.integers(0, 1000), batch_size=st.integers(1, 3), labelled=st.booleans())
def test_rows_that_share_any_openings(tmp_path_factory, seed, batch_size, labelled):
    random, distinct, repeats = np.random.default_rng(seed), [], []
    for row in token_rows(9, seed, longest=6):
        opening = [7] * random.integers(6) + [random.integers(2)] * random.integers(4)
        distinct += prompted([row], list(map(int, opening)), labelled)
        repeats.append(random.integers(1, 4))
    model, rows = MODELS["llama"](), np.repeat(distinct, repeats).tolist()
    collected = whole_rows(tmp_path_factory.mktemp("any"), model, rows, batch_size=batch_size)
    assert_rows_equal(collected, exact_rows(model, distinct).repeat(repeats, 0))


@pytest.mark.parametrize("params", ["layers.0.input_layernorm", "layers.1.mlp.down", "k_proj.bias", "embed_tokens"])
def test_any_part_of_the_parameters(tmp_path, fused_blocks, params):
    model = MODELS["llama"]()
    chosen = [parameter for name, parameter in model.named_parameters() if params in name]
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, params=params), exact_rows(model, ROWS, chosen), 1e-4)
    assert len(fused_blocks) == (1 if "layers.1" in params else 2)


def test_checkpointing_recomputes(tmp_path, monkeypatch):
    passes = watch_fused_forwards(monkeypatch)
    whole_rows(tmp_path, tiny_model(), ROWS, activation_checkpointing=True)
    assert passes.count(len(ROWS)) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_half_precision_is_as_accurate_as_autograd(tmp_path, fused_blocks, kind, dtype):
    model = MODELS[kind]()
    for name, parameter in model.named_parameters():
        if "lora_" not in name:
            parameter.data = parameter.data.to(dtype)
    ours, theirs = whole_rows(tmp_path, model, ROWS, batch_size=2), exact_rows(model, ROWS)
    exact = exact_rows(model.float(), ROWS)
    assert fused_blocks and np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(theirs - exact)


def hook_inside(model, monkeypatch):
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 2)


def replaced_forward(model, monkeypatch):
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = lambda x: torch.nn.Linear.forward(layer, x).tanh()


def patched_class(model, monkeypatch):
    run = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: 1.01 * run(self, x))


def patched_backbone(model, monkeypatch):
    run = modeling_llama.LlamaModel.forward

    def scaled(self, input_ids, **kwargs):
        return run(self, **kwargs | {"inputs_embeds": 2 * self.embed_tokens(input_ids)})

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", scaled)


def other_activation(model, monkeypatch):
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()


def mask_from_a_hook(model, monkeypatch):
    def narrow(_, args, kwargs):
        return args, kwargs | {"attention_mask": torch.ones(2 * args[0].shape[1:2]).tril().triu(-8).bool()}

    model.model.layers[1].register_forward_pre_hook(narrow, with_kwargs=True)


def removed(path):
    return lambda model, monkeypatch: model.set_submodule(f"model.layers.1.{path}", nn.Identity())


def added_norm(model, monkeypatch):
    model.model.layers[1].self_attn.q_norm = modeling_llama.LlamaRMSNorm(8)


def patched_gradient(model, monkeypatch):
    run = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", wraps(run)(lambda self, x: run(self, x.detach())))


def patched_rope(model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))


def torch_patched_for_late_positions(model, monkeypatch):
    """Neither the model's code nor the probe batch shows this."""
    run = nn.functional.scaled_dot_product_attention

    def late(q, *args, **kwargs):
        return run(q * (1 + (torch.arange(q.shape[2]) > 12))[:, None], *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", late)


def torch_patched_backwards(model, monkeypatch):
    run = nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda q, *a, **k: run(q.detach(), *a, **k))


# Each change, and what the note about it names.
CHANGES = {
    "hook inside": (hook_inside, "mlp"),
    "replaced forward": (replaced_forward, "mlp.up_proj"),
    "patched class": (patched_class, "LlamaMLP.forward"),
    "patched gradient": (patched_gradient, "LlamaMLP.forward"),
    "patched backbone": (patched_backbone, "LlamaModel.forward"),
    "patched rope": (patched_rope, "rotate_half"),
    "other activation": (other_activation, "mlp.act_fn"),
    "mask from a hook": (mask_from_a_hook, "hook"),
    "no mlp": (removed("mlp"), "mlp"),
    "no norm": (removed("input_layernorm"), "input_layernorm"),
    "no projection": (removed("self_attn.o_proj"), "self_attn.o_proj"),
    "added norm": (added_norm, "self_attn.q_norm"),
    "torch patched for late positions": (torch_patched_for_late_positions, "block 0"),
    "torch patched backwards": (torch_patched_backwards, "block 0"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_changed_model_is_not_fused_and_says_why(tmp_path, monkeypatch, capsys, fused_blocks, case):
    change, named = CHANGES[case]
    model = tiny_model()
    change(model, monkeypatch)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, batch_size=2), exact_rows(model, ROWS))
    notes = capsys.readouterr().err
    assert not fused_blocks and (named in notes or "autograd" in notes) and notes.count("fused Llama") <= 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_a_window_counts_only_where_the_model_makes_a_mask_of_it(tmp_path, fused_blocks, family, attention):
    model = tiny_model(family, attn_implementation=attention)
    model.config.sliding_window, model.model.layers[1].self_attn.sliding_window = 12, 9
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), exact_rows(model, ROWS))
    assert fused_blocks


def test_hooks_around_the_blocks_are_followed(tmp_path, fused_blocks):
    model = tiny_model()
    for module in (model.model.embed_tokens, model.model.layers[0], model.model.norm):
        module.register_forward_hook(lambda _, __, output: output.sin())
    model.model.layers[0].register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, batch_size=2), exact_rows(model, ROWS))
    assert fused_blocks


def test_rope_that_depends_on_the_length(tmp_path, fused_blocks):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny_model(rope_parameters=rope | {"original_max_position_embeddings": 20, "factor": 2.0})
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), exact_rows(model, ROWS))
    assert fused_blocks


def add_backward_hook(model, monkeypatch):
    model.model.layers[0].mlp.register_full_backward_hook(lambda _, inputs, __: (2 * inputs[0],))


@pytest.mark.parametrize(
    "change", [removed("mlp.act_fn"), add_backward_hook, lambda model, _: setattr(model.config, "sliding_window", 5)]
)
def test_a_session_refuses_a_change_to_the_callers_model(tmp_path, change):
    model = tiny_model("mistral", sliding_window=9)
    store = gradattr.collect(model, ROWS, out=tmp_path / "store", projector="none")
    session = gradattr.session(store, model=model)
    session.score(ROWS, metric="dot")
    change(model, None)
    with pytest.raises(gradattr.GradattrError, match="changed"):
        session.score(ROWS[:1], metric="dot")


def test_a_block_in_the_callers_checkpointing_and_losses(tmp_path, fused_blocks):
    model = tiny_model()
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    store = gradattr.collect(model.train(), ROWS, out=tmp_path / "store", batch_size=2)
    assert store.facts().loss == pytest.approx([row_loss(model.eval(), row).item() for row in ROWS], rel=1e-5)
    assert fused_blocks


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", torch.float32), ("llama", torch.bfloat16), ("mistral", torch.bfloat16), ("lora", torch.float32)],
)
def test_a_batch_never_asks_the_device_for_a_value(tmp_path, monkeypatch, kind, dtype):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises there."""
    model = tiny_model(hidden_size=160, intermediate_size=200) if kind == "llama" else MODELS[kind]()
    set_limit(monkeypatch, "logits at once", 10 * VOCABULARY)
    shapes = run_on_meta_device(monkeypatch, times=3)
    with pytest.raises(RanOnMeta):
        gradattr.collect(model.to(dtype), ROWS, out=tmp_path / "store", proj_dim=32)
    assert shapes == [((7,), (7, 32))] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_first_batch_waits_for_a_gpu(tmp_path, monkeypatch, fused_blocks, dtype):
    model = tiny_model(hidden_size=160, intermediate_size=200).to(dtype)
    options = {"projector": "sketch", "proj_dim": 32, "batch_size": 2}
    expected = whole_rows(tmp_path, model, ROWS, **options)
    forbid_waiting_for_gpu(monkeypatch)
    rows = whole_rows(tmp_path, model.cuda(), ROWS, **options)
    assert_rows_equal(rows, expected, 1e-4 if dtype == torch.float32 else 0.1)
