"""Rows of a Llama equal plain autograd, however they are batched."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradattr
from projectors import Rademacher, Sketch
from tests.collector_internals import is_checking, set_limit
from tests.exact import assert_rows_equal, batch_sizes, exact_rows, row_loss, whole_rows, with_lora
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer, token_rows

ROWS = token_rows(7)
MODELS = {
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "untied": lambda: tiny_model(attention_bias=True, mlp_bias=True),
    "lora": lambda: with_lora(tiny_model(tie_word_embeddings=True)),
    "lora on the head": lambda: with_lora(tiny_model(), target_modules=["lm_head", "up_proj"], bias="all"),
}


def record(values, value):
    """Append `value`, unless the pass is the probe that identifies a live model before its rows are collected."""
    if not is_checking():
        values.append(value)


@pytest.mark.parametrize("kind", MODELS)
def test_rows_equal_autograd(tmp_path, kind):
    model = MODELS[kind]()
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    for batch_size, checkpointing in [(1, False), (3, True), (7, False)]:
        rows = whole_rows(tmp_path, model, ROWS, batch_size=batch_size, activation_checkpointing=checkpointing)
        assert_rows_equal(rows, expected)
    assert 7 in sizes


@settings(max_examples=6)
@given(seed=st.integers(0, 1000), count=st.integers(1, 9), batch_tokens=st.integers(1, 200))
def test_any_rows_and_token_budget(tmp_path_factory, seed, count, batch_tokens):
    model, rows = MODELS["tied"](), token_rows(count, seed)
    collected = whole_rows(tmp_path_factory.mktemp("any"), model, rows, batch_tokens=batch_tokens)
    assert_rows_equal(collected, exact_rows(model, rows))


@pytest.mark.parametrize("projector", [Sketch, Rademacher])
@pytest.mark.parametrize("tied", [False, True])
def test_the_projection_of_the_hook_path_is_that_of_the_autograd_gradient(tmp_path, projector, tied):
    # Wide enough for both sides of the matrices to be folded.
    model = tiny_model(hidden_size=160, head_dim=40, intermediate_size=200, tie_word_embeddings=tied)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    expected = projector(shapes, 48, 3)
    buffer = expected.zeros(len(ROWS), "cpu")
    exact = torch.from_numpy(exact_rows(model, ROWS)).split([shape.numel() for shape in shapes.values()], 1)
    for name, gradient in zip(shapes, exact, strict=True):
        expected.add_dense(buffer, name, gradient)
    rows = whole_rows(tmp_path, model, ROWS, projector=projector.KIND, proj_dim=48, seed=3, batch_size=3)
    assert_rows_equal(rows, expected.finish(buffer))


def test_the_store_lists_every_parameter_and_each_rows_facts(tmp_path):
    model = MODELS["tied"]()
    store = gradattr.collect(model, ROWS, out=tmp_path / "store", proj_dim=16)
    assert store.header.parameters == tuple((name, tuple(p.shape)) for name, p in model.named_parameters())
    facts = store.facts()
    assert facts.loss == pytest.approx([row_loss(model, row).item() for row in ROWS], rel=1e-5)
    assert facts.tokens.tolist() == [len(row["input_ids"]) for row in ROWS]
    assert facts.labelled.tolist() == [sum(label != -100 for label in row["labels"][1:]) for row in ROWS]


def test_the_padding_id_gets_no_gradient_from_the_lookup(tmp_path):
    model, rows = tiny_model(), [{"input_ids": [5, 2, 7, 2, 9]}]
    gradient = whole_rows(tmp_path, model, rows, params="embed_tokens").reshape(VOCABULARY, -1)
    assert np.flatnonzero(gradient.any(1)).tolist() == [5, 7]


def test_a_pattern_selects_a_tied_weight_by_either_name(tmp_path):
    model = MODELS["tied"]()
    assert_rows_equal(
        whole_rows(tmp_path, model, ROWS, params="lm_head"), exact_rows(model, ROWS, [model.lm_head.weight])
    )


def test_full_with_an_adapter_takes_base_and_adapter(tmp_path):
    model = MODELS["lora"]().requires_grad_()
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, params="full"), exact_rows(model, ROWS))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_no_backward_pass_runs_below_the_lowest_selected_layer(tmp_path, checkpointing):
    model, reached = tiny_model(num_hidden_layers=3), []
    model.enable_input_require_grads()
    for index, block in enumerate(model.model.layers):
        block.mlp.register_full_backward_hook(lambda *_, index=index: record(reached, index))
    rows = whole_rows(tmp_path, model, ROWS, params=r"layers\.[12]\.", activation_checkpointing=checkpointing)
    assert set(reached) == {1, 2}
    assert_rows_equal(rows, exact_rows(model, ROWS, list(model.model.layers[1:].parameters())))


def test_no_tokens_after_the_last_label_and_no_logits_without_one(tmp_path):
    model, shapes = tiny_model(), []
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:-1]))
    ids = list(range(10, 110))
    rows = whole_rows(tmp_path, model, [{"input_ids": ids, "labels": [-100] * 20 + ids[20:]}], max_response_length=10)
    assert shapes[-2:] == [(1, 29), (10,)]
    assert_rows_equal(rows, exact_rows(model, [{"input_ids": ids, "labels": [-100] * 20 + ids[20:30] + [-100] * 70}]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("untied", {}),
        ("tied", {"activation_checkpointing": True}),
        ("tied", {"plain_autograd": True}),
        ("tied", {"params": "lm_head"}),
        ("untied", {"params": "lm_head"}),
    ],
)
def test_logits_come_a_bounded_number_at_a_time(tmp_path, monkeypatch, kind, options):
    set_limit(monkeypatch, "logits at once", 10 * VOCABULARY)
    model, logits, blocks = MODELS[kind](), [], []
    model.lm_head.register_forward_hook(lambda _, __, output: record(logits, len(output)))
    model.model.layers[0].register_forward_hook(lambda *_: record(blocks, 1))
    rows = token_rows(3, longest=90)
    collected = whole_rows(tmp_path, model, rows, **options)
    assert max(logits) <= 10 and len(blocks) < len(logits) / 2
    assert_rows_equal(collected, exact_rows(model, rows, [model.lm_head.weight] if "params" in options else None))


@pytest.mark.parametrize("switched_on_by", ["option", "caller"])
def test_checkpointing_recomputes_and_dropout_is_off(tmp_path, switched_on_by):
    model = with_lora(tiny_model(attention_dropout=0.5), lora_dropout=0.5)
    expected = exact_rows(model, ROWS)
    if switched_on_by == "caller":
        model.gradient_checkpointing_enable()
    batches = []
    model.get_base_model().model.layers[1].mlp.up_proj.register_forward_hook(lambda _, x, __: batches.append(len(x[0])))
    rows = whole_rows(tmp_path, model.train(), ROWS, activation_checkpointing=switched_on_by == "option")
    assert batches.count(len(ROWS)) == 2
    assert_rows_equal(rows, expected)


def snapshot(model):
    return (
        [
            (name, p.requires_grad, id(p.grad), len(p._post_accumulate_grad_hooks or ()))
            for name, p in model.named_parameters()
        ],
        [(name, type(m), m.training, sorted(vars(m)), len(m._forward_hooks)) for name, m in model.named_modules()],
        [getattr(module, "gradient_checkpointing", None) for module in model.modules()],
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"params": "lora"}, {"activation_checkpointing": True}, {"plain_autograd": True}, {"params": "nothing"}],
)
def test_the_callers_model_comes_back_as_it_was(tmp_path, options):
    model = tiny_model().train()
    model.model.layers[0].eval().mlp.requires_grad_(False)
    row_loss(model, ROWS[0]).backward()
    before, weights, random_state = snapshot(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    gradient = model.lm_head.weight.grad.clone()
    if options.get("params") == "nothing":
        with pytest.raises(gradattr.GradattrError, match="nothing"):
            whole_rows(tmp_path, model, ROWS, **options)
    else:
        with torch.no_grad():
            assert whole_rows(tmp_path, model, ROWS, **options).any(1).all()
    assert snapshot(model) == before and torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(model.lm_head.weight.grad, gradient)
    assert all(torch.equal(weights[name], weight) for name, weight in model.state_dict().items())


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_pair_is_chosen_minus_rejected(tmp_path, batch_size):
    model, tokenizer = MODELS["tied"](), tiny_tokenizer()
    pairs = [{"prompt": "Hi" * n, "chosen": "Hello there"[: 12 - 3 * n], "rejected": "Go away"} for n in (1, 2, 3)]

    def summed(model, prompt, reply):
        start = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        start, end = (tokenizer(text)["input_ids"] for text in (start, reply + "<|im_end|>"))
        return len(end) * row_loss(model, {"input_ids": start + end, "labels": [-100] * len(start) + end})

    def loss(model, pair):
        return summed(model, pair["prompt"], pair["chosen"]) - summed(model, pair["prompt"], pair["rejected"])

    rows = whole_rows(tmp_path, model, pairs, tokenizer=tokenizer, batch_size=batch_size)
    assert_rows_equal(rows, exact_rows(model, pairs, loss=loss))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"projector": "sketch", "proj_dim": 64}, {"projector": "rademacher", "proj_dim": 64}]
)
def test_a_gpu_gives_the_rows_of_a_cpu(tmp_path, kind, options):
    model = MODELS[kind]()
    expected = whole_rows(tmp_path, model, ROWS, **options)
    assert_rows_equal(whole_rows(tmp_path, model.cuda(), ROWS, **options), expected, 1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_huge_attention_logits_avoid_the_fused_kernel(tmp_path, capsys, checkpointing):
    model, rows = tiny_model(attention_bias=True), token_rows(4)
    attention = model.model.layers[1].self_attn
    # RoPE barely turns a head's last coordinate, so this adds much the same to every logit.
    for layer in (attention.q_proj, attention.k_proj):
        layer.bias.data[attention.head_dim - 1 :: attention.head_dim] = 60
    fused = {}

    def record(layer, *_):
        fused[layer] = torch.backends.cuda.flash_sdp_enabled()

    for block in model.model.layers:
        block.self_attn.o_proj.register_forward_hook(record)
    ours = whole_rows(tmp_path, model, rows, activation_checkpointing=checkpointing)
    assert "1 layer" in capsys.readouterr().err
    assert [layer for layer, on in fused.items() if not on] == [attention.o_proj]
    assert "forward" not in vars(attention)
    assert_rows_equal(ours, exact_rows(model.double(), rows), 1e-3)
