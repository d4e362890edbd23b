"""Both splits of a score, against plain autograd."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call

import gradattr
from tests.collector_internals import set_limit
from tests.exact import exact_rows, row_loss, with_lora
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer, token_rows

ROWS, TARGETS = token_rows(3, longest=12), token_rows(2, seed=1)


def explained(folder, model, row=0, rows=ROWS, target=TARGETS[0], metric="dot", session=None, **options):
    store = gradattr.collect(model, rows, out=folder / "train", proj_dim=64, **options)
    with gradattr.session(store, model, data=rows, **session or {}) as live:
        return live.explain(row, target, metric=metric)


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def by_parameter(model, vector):
    parameters = trained(model)
    parts = torch.as_tensor(vector).float().split([parameter.numel() for parameter in parameters.values()])
    return {name: part.view_as(parameters[name]) for name, part in zip(parameters, parts, strict=True)}


def shares_by_position(model, row, vector):
    """Each position gets a step size of its own along `vector`, and autograd gives the loss's slope in each."""
    directions = {trained(model)[name]: part for name, part in by_parameter(model, vector).items()}
    steps = torch.zeros(len(row["input_ids"]), requires_grad=True)
    busy = []

    def move(layer, args, kwargs, output):
        if busy:
            return None
        busy.append(layer)
        # Every such layer is affine in its own parameters, so this difference is the exact derivative.
        moved = {
            key: parameter + directions[parameter]
            for key, parameter in layer.named_parameters(recurse=False)
            if parameter in directions
        }
        change = (functional_call(layer, moved, args, kwargs) - output).detach()
        busy.clear()
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            change[args[0] == layer.padding_idx] = 0
        heads_first = model.config.model_type == "gemma3_text" and output.ndim == 4
        axis = 0 if output.ndim == 2 else 2 if heads_first else 1
        return output + steps.view([-1 if at == axis else 1 for at in range(output.ndim)]) * change

    layers = [layer for layer in model.modules() if directions.keys() & set(layer.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(move, with_kwargs=True) for layer in layers]
    shares = torch.autograd.grad(row_loss(model, row), steps)[0].numpy()
    for hook in hooks:
        hook.remove()
    return shares


def assert_close(actual, expected, tolerance=1e-4):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_sums(why, score, token_score=None):
    scale = 2e-5 * max(why.layers["share"].abs().sum(), why.tokens["share"].abs().sum())
    for total in (why.score, why.layers["share"].sum(), why.modules["share"].sum()):
        assert total == pytest.approx(score, abs=scale)
    for total in (why.token_score, why.tokens["share"].sum() + why.unplaced):
        assert total == pytest.approx(score if token_score is None else token_score, abs=scale)


def cosine(left, right):
    return left @ right / np.linalg.norm(left) / np.linalg.norm(right)


MODELS = {
    "tied with biases": lambda: tiny_model(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "lora": lambda: with_lora(tiny_model()),
    "gpt2": lambda: tiny_model("gpt2"),
    "opt": lambda: tiny_model("opt"),
    "gpt_neox": lambda: tiny_model("gpt_neox"),
    "qwen3": lambda: tiny_model("qwen3"),
    "gemma3": lambda: tiny_model("gemma3_text"),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_token_has_the_share_that_autograd_gives(tmp_path, name):
    model = MODELS[name]()
    row, target = exact_rows(model, [ROWS[0], TARGETS[0]]).astype(np.float64)
    why = explained(tmp_path, model)
    assert why.unplaced == 0 and why.tokens["id"].tolist() == ROWS[0]["input_ids"]
    assert_close(why.tokens["share"], shares_by_position(model, ROWS[0], target))
    assert_sums(why, row @ target)


def test_as_many_tokens_as_heads(tmp_path):
    model, rows = tiny_model("gemma3_text"), [{"input_ids": [5, 6, 7, 8, 9]}]
    expected = shares_by_position(model, rows[0], exact_rows(model, TARGETS[:1])[0])
    assert_close(explained(tmp_path, model, rows=rows).tokens["share"], expected)


def test_logits_in_parts_and_recomputed_blocks(tmp_path, monkeypatch):
    set_limit(monkeypatch, "logits at once", 2 * VOCABULARY)
    model = MODELS["tied with biases"]()
    expected = shares_by_position(model, ROWS[0], exact_rows(model, TARGETS[:1])[0])
    assert_close(explained(tmp_path, model, session={"activation_checkpointing": True}).tokens["share"], expected)


@pytest.mark.parametrize(("name", "module"), [("tied with biases", "self_attn.q_proj"), ("lora", "mlp.down_proj")])
def test_layers_and_modules_hold_their_parameters_products(tmp_path, name, module):
    model = MODELS[name]()
    row, target = exact_rows(model, [ROWS[0], TARGETS[0]]).astype(np.float64)
    products = {key: float(part.sum()) for key, part in by_parameter(model, row * target).items()}
    why = explained(tmp_path, model)
    for frame, label in ((why.layers, "model.layers.1"), (why.modules, module)):
        assert_close(frame.loc[label, "share"], sum(share for key, share in products.items() if label in key))


def test_only_biases(tmp_path):
    model = MODELS["tied with biases"]()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    expected = shares_by_position(model, ROWS[0], exact_rows(model, TARGETS[:1])[0])
    assert_close(explained(tmp_path, model, params="bias$").tokens["share"], expected)


def test_several_targets_give_their_mean_cosine(tmp_path):
    model = tiny_model()
    row, *targets = exact_rows(model, [ROWS[1], *TARGETS]).astype(np.float64)
    why = explained(tmp_path, model, 1, target=TARGETS, metric="cosine")
    assert_sums(why, np.mean([cosine(row, target) for target in targets]))


def test_a_pair_has_both_its_sides(tmp_path):
    model, tokenizer = tiny_model(tie_word_embeddings=True), tiny_tokenizer()
    pairs = [{"prompt": "Hi", "chosen": "Good day", "rejected": "No"}]
    why = explained(tmp_path, model, rows=pairs, tokenizer=tokenizer, session={"tokenizer": tokenizer})
    target, score = exact_rows(model, TARGETS[:1])[0].astype(np.float64), 0
    for side, sign, reply in (("chosen", 1, "Good day"), ("rejected", -1, "No")):
        tokens = why.tokens[why.tokens["side"] == side]
        assert "".join(tokens["text"][tokens["labelled"]]) == reply + "<|im_end|>"
        row = {"input_ids": tokens["id"].tolist(), "labels": tokens["id"].where(tokens["labelled"], -100).tolist()}
        weight = sign * tokens["labelled"].sum()
        assert_close(tokens["share"], weight * shares_by_position(model, row, target))
        score += weight * exact_rows(model, [row])[0] @ target
    assert_sums(why, score)
    assert "rejected" in str(why) and "rejected" in why._repr_html_()


@pytest.mark.parametrize("transform", ["rms", "adam", "less", "sign"])
def test_transforms(tmp_path, transform):
    model = with_lora(tiny_model()) if transform == "sign" else tiny_model(tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(trained(model).values(), lr=1e-3, eps=1e-4)
    for row in token_rows(3, seed=2):
        row_loss(model, row).backward()
        optimizer.step()
        optimizer.zero_grad()
    m, v = (
        torch.cat([optimizer.state[parameter][key].flatten() for parameter in trained(model).values()]).double().numpy()
        for key in ("exp_avg", "exp_avg_sq")
    )
    g, q = exact_rows(model, [ROWS[0], TARGETS[0]]).astype(np.float64)
    state = {} if transform == "sign" else {"optimizer_state": optimizer}
    session = {} if transform == "rms" else state
    why = explained(tmp_path, model, metric="cosine", session=session, transform=transform, **state)
    if transform == "rms":
        scale = 1 / (np.sqrt(v / (1 - 0.999**3)) + 1e-4)
        score = token_score = cosine(scale * g, scale * q)
        vector = scale**2 * q / np.linalg.norm(scale * q) / np.linalg.norm(scale * g)
    else:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        adam = m / (1 - 0.9**4) / (np.sqrt(v / (1 - 0.999**4)) + 1e-4)
        score = cosine({"adam": adam, "less": m / np.sqrt(v + 1e-8), "sign": np.sign(g)}[transform], q)
        token_score, vector = cosine(g, q), q / np.linalg.norm(q) / np.linalg.norm(g)
    assert_sums(why, score, token_score)
    assert_close(why.tokens["share"], shares_by_position(model, ROWS[0], vector), 1e-3)
    for shown in (str(why), why._repr_html_()):
        assert ("not linear" in shown) == (transform != "rms")


def test_parameters_that_need_plain_autograd_are_unplaced(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.linspace(0.1, 0.3, 32))

        def forward(self, x):
            return x * self.gain

    model = tiny_model()
    model.model.norm = Scaled()
    row, target = exact_rows(model, [ROWS[0], TARGETS[0]]).astype(np.float64)
    why = explained(tmp_path, model)
    assert_close(why.unplaced, float(by_parameter(model, row * target)["model.norm.gain"].sum()))
    assert_sums(why, row @ target)
    assert_close(why.predicted.share.sum(), row @ target)
    why = dataclasses.replace(why, by="read")
    assert "No token holds" in str(why) and "No token holds" in why._repr_html_()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(tmp_path, dtype):
    model = tiny_model().to(dtype).float()
    expected = shares_by_position(model, ROWS[0], exact_rows(model, TARGETS[:1])[0])
    why = explained(tmp_path, model.to(dtype))
    assert_close(why.tokens["share"], expected, 0.1)
    assert_sums(why, why.score)


def test_without_the_memory_for_forward_mode_tokens_are_shown_where_they_are_read(tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.autograd.forward_ad, "make_dual", out_of_memory)
    why = explained(tmp_path, tiny_model())
    assert why.predicted["share"].isna().all() and "nan" not in str(why)
    assert_sums(why, why.score)
