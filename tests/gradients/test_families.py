"""Other architectures: on the batched path where rules cover them, and exact through autograd where not."""

import numpy as np
import pytest
import torch
from torch import nn

import gradattr
from tests.collector_internals import is_checking, set_limit
from tests.exact import assert_rows_equal, batch_sizes, exact_rows, row_loss, whole_rows, with_lora
from tests.tiny import VOCABULARY, tiny_model, token_rows

ROWS = token_rows(5)
BATCHED = {
    "mistral": {"sliding_window": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 3.0, "sliding_window": 6},
    "olmo2": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {},
    "bloom": {},
}


@pytest.mark.parametrize("family", BATCHED)
def test_families_take_the_batched_path(tmp_path, monkeypatch, family):
    model = tiny_model(family, **BATCHED[family])
    # Five rows that run five positions each: axis 0 cannot be told from axis 1 by its size.
    square = [{"input_ids": list(range(10 * row, 10 * row + 6))} for row in range(5)]
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, square), exact_rows(model, square), 1e-4)
    set_limit(monkeypatch, "logits at once", 10 * VOCABULARY)
    logits = []

    def count_logits(layer, inputs, output):
        if not is_checking():
            logits.append(output.numel())

    model.get_output_embeddings().register_forward_hook(count_logits)
    assert_rows_equal(whole_rows(tmp_path, model.train(), ROWS, activation_checkpointing=True), expected, 1e-4)
    assert sizes.count(len(ROWS)) == 2 and max(logits) <= 10 * VOCABULARY


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "bloom"])
def test_a_fresh_adapter_finds_the_attention_of_other_families(tmp_path, family):
    store = gradattr.collect(tiny_model(family), ROWS, out=tmp_path / "store", params="lora", proj_dim=32)
    assert len(store.header.parameters) == 4 and np.asarray(store).any(1).all()


class Gate(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.linspace(-1, 1, 32))

    def forward(self, x):
        return self.inner(x) * self.gate.sigmoid()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, g):
        x, gate = ctx.saved_tensors
        return g * gate, (g * x).sum((0, 1))


class CustomKernel(Gate):
    def forward(self, x):
        return Product.apply(self.inner(x), self.gate)


class OnlyLongRows(Gate):
    def forward(self, x):
        late = torch.arange(x.shape[1])[:, None] > 9
        return self.inner(x) + late * self.gate if late.any() else self.inner(x)


class Reuses(Gate):
    def forward(self, x):
        return super().forward(x) + x * self.inner.up_proj.weight.mean(0)


class TimeFirst(Gate):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


class Reversed(Gate):
    def forward(self, x):
        return super().forward(x.flip(0)).flip(0)


class SquaredRMSNorm(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.weight, self.eps = inner.weight, 1e-6

    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:]) * self.weight.square()


def with_layer(kind, attribute="mlp"):
    model = tiny_model()
    for block in model.model.layers:
        setattr(block, attribute, kind(getattr(block, attribute)))
    return model


# Each model, and a parameter that the note about plain autograd names.
SLOW = {
    "LoRA on the embedding": (
        lambda: with_lora(tiny_model(), target_modules=["embed_tokens", "q_proj"]),
        "embed_tokens",
    ),
    "custom kernel": (lambda: with_layer(CustomKernel), "mlp.gate"),
    "weight used twice": (lambda: with_layer(Reuses), "up_proj"),
    "time first": (lambda: with_layer(TimeFirst), "mlp"),
    "rows reordered": (lambda: with_layer(Reversed), "mlp"),
    "misleading name": (lambda: with_layer(SquaredRMSNorm, "input_layernorm"), "input_layernorm"),
}


@pytest.mark.parametrize(
    ("case", "checkpointing"), [*((case, False) for case in SLOW), ("weight used twice", True), ("custom kernel", True)]
)
def test_what_the_rules_cannot_do_is_exact_through_autograd_and_says_so(tmp_path, capsys, case, checkpointing):
    build, parameter = SLOW[case]
    model = build()
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, activation_checkpointing=checkpointing), expected, 1e-4)
    assert len(ROWS) not in sizes and parameter in capsys.readouterr().err


LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_key_head_dim": 8}
LINEAR_ATTENTION |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
COPIED = {
    "DoRA": lambda: with_lora(tiny_model(), use_dora=True),
    "custom layer": lambda: with_layer(Gate),
    "layers bypassed": lambda: tiny_model("bloom", pretraining_tp=2, slow_but_exact=True),
    "linear attention": lambda: tiny_model("qwen3_5_text", **LINEAR_ATTENTION),
}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("case", COPIED)
def test_small_parameters_with_no_rule_are_batched(tmp_path, case, checkpointing):
    model = COPIED[case]()
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, activation_checkpointing=checkpointing), expected, 1e-4)
    assert max(sizes) == len(ROWS)


def test_a_small_parameter_alone_in_an_upper_block(tmp_path):
    model = with_layer(Gate)
    expected, sizes = exact_rows(model, ROWS, [model.model.layers[1].mlp.gate]), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, params=r"1\.mlp\.gate$"), expected, 1e-4)
    assert max(sizes) == len(ROWS)


@pytest.mark.parametrize("transform", ["none", "sign"])
def test_a_parameter_that_only_some_rows_reach_is_not_taken_for_zero(tmp_path, capsys, transform):
    model = with_layer(OnlyLongRows)
    expected = exact_rows(model, ROWS)
    rows = whole_rows(tmp_path, model, ROWS, transform=transform)
    clear = np.abs(expected) > 1e-6
    assert_rows_equal(rows * clear, (np.sign(expected) if transform == "sign" else expected) * clear, 1e-4)
    # One note says that the probe batch does not reach it, and one that some rows do.
    assert capsys.readouterr().err.count("model.layers.0.mlp.gate") == 2


def test_a_quantized_layer_that_passes_no_gradient_is_refused(tmp_path):
    class ForInference(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.codes = nn.Parameter(torch.ones(32, 32, dtype=torch.uint8), requires_grad=False)

        def forward(self, x):
            return x.detach() @ self.codes.float() / 32

    with pytest.raises(gradattr.GradattrError, match="layers.0.mlp"):
        whole_rows(tmp_path, with_layer(ForInference), ROWS, params="q_proj")


@pytest.mark.parametrize("tied", [False, True])
def test_modules_to_save_are_collected(tmp_path, tied):
    model = with_lora(tiny_model(tie_word_embeddings=tied), modules_to_save=["lm_head", "embed_tokens", "norm"])
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), exact_rows(model, ROWS), 1e-4)


def test_a_layer_that_is_called_twice_sums_both_uses(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    expected, sizes = exact_rows(model, ROWS), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), expected)
    assert len(ROWS) in sizes


def test_a_model_without_logits_to_keep(tmp_path, capsys):
    model = tiny_model(tie_word_embeddings=True)
    expected, forward = exact_rows(model, ROWS), model.forward
    model.forward = lambda input_ids, use_cache: forward(input_ids=input_ids)
    assert_rows_equal(whole_rows(tmp_path, model, ROWS), expected)
    assert "logits" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_longrope_batches_short_rows_and_sees_long_ones_whole_and_alone(tmp_path, capsys, family):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **factors}
    model = tiny_model(family, rope_parameters=rope, original_max_position_embeddings=12)
    rows = [*token_rows(5, longest=11), {"input_ids": list(range(12))}, {"input_ids": list(range(13))}]
    rows.append({"input_ids": list(range(20)), "labels": list(range(8)) + [-100] * 12})
    expected, sizes = exact_rows(model, rows), batch_sizes(model)
    assert_rows_equal(whole_rows(tmp_path, model, rows), expected)
    assert max(sizes) == 6 and "longrope" in capsys.readouterr().err


def test_a_custom_loss(tmp_path, capsys):
    model = tiny_model(tie_word_embeddings=True)

    def loss_fn(model, batch):
        output = model(**batch)
        return output.loss + output.logits[0, -1].square().mean() + model.model.norm.weight.square().sum()

    def reference(model, row):
        logits = model(torch.tensor([row["input_ids"]])).logits
        return row_loss(model, row) + logits[0, -1].square().mean() + model.model.norm.weight.square().sum()

    assert_rows_equal(whole_rows(tmp_path, model, ROWS, loss_fn=loss_fn), exact_rows(model, ROWS, loss=reference))
    assert "loss_fn" in capsys.readouterr().err
    with pytest.raises(gradattr.GradattrError, match="loss_fn"):
        whole_rows(tmp_path, model, ROWS, loss_fn=lambda model, batch: 1.0)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))
    with pytest.raises(gradattr.GradattrError, match="causal"):
        whole_rows(tmp_path, model, ROWS)


@pytest.mark.parametrize("features", ["hidden", "hidden-mean", "hidden-weighted"])
def test_hidden_states(tmp_path, features):
    model, expected = tiny_model(), []
    for row in ROWS:
        states = model.model(torch.tensor([row["input_ids"]])).last_hidden_state[0].detach()
        labelled = [position for position, label in enumerate(row["labels"]) if position and label != -100]
        weighted = np.average(states[: labelled[-1] + 1], axis=0, weights=range(1, labelled[-1] + 2))
        pooled = {"hidden": states[labelled[-1]], "hidden-mean": states[labelled].mean(0), "hidden-weighted": weighted}
        expected.append(pooled[features])
    store = gradattr.collect(model, ROWS, out=tmp_path / "hidden.npy", features=features)
    assert_rows_equal(store, np.stack(expected))
    assert np.diag(gradattr.score(store, store)) == pytest.approx(1, abs=1e-5)
