"""margin, dpo, drift, direction and weights, against their formulas under plain autograd."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from tests.collector_internals import set_limit, watch_batches, watch_fused_blocks
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.gradients.objective_reference import PAIRS, ROWS, TERMS, VECTOR, value_of
from tests.tiny import VOCABULARY, save_tiny, tiny_model, tiny_tokenizer, token_rows

NAMES = ("margin", "dpo", "drift", "direction")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("v.npy", VECTOR)


def options_of(name, prefix=""):
    return {f"{prefix}objective": name} | ({f"{prefix}direction": "v.npy"} if name == "direction" else {})


def rows_of(name):
    return PAIRS if name == "dpo" else ROWS


@pytest.fixture
def saved(llama_folder):
    model = with_lora(AutoModelForCausalLM.from_pretrained(llama_folder))
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("path", ["fused", "hooks", "checkpointing", "plain autograd", "sign"])
def test_rows_and_values_are_the_formulas(monkeypatch, name, path):
    family, saved_whole = ("gemma2", ["lm_head", "norm"]) if path == "hooks" else ("llama", ["lm_head"])
    model, rows = with_lora(tiny_model(family, tie_word_embeddings=False), modules_to_save=saved_whole), rows_of(name)
    options = {"checkpointing": {"activation_checkpointing": True}, "plain autograd": {"plain_autograd": True}}.get(
        path, {}
    )
    if path in ("checkpointing", "sign"):
        set_limit(monkeypatch, "logits at once", 7 * VOCABULARY)
    fused, batches = watch_fused_blocks(monkeypatch), watch_batches(monkeypatch)
    options |= options_of(name) | {"tokenizer": tiny_tokenizer(), "transform": "sign" if path == "sign" else None}
    store = gradattr.collect(model, rows, projector="none", **options)
    expected = exact_rows(model, rows, loss=value_of(name))
    if path == "sign":
        assert (np.asarray(store) == np.sign(expected)).mean() > 0.999
    else:
        assert_rows_equal(store, expected, 1e-4)
    values = [value_of(name)(model, row).item() for row in rows]
    np.testing.assert_allclose(store.facts().loss, values, rtol=1e-4)
    assert bool(fused) == (path not in ("hooks", "plain autograd")) and (len(batches) < len(rows) or "plain" in path)


@pytest.mark.parametrize("name", NAMES)
def test_half_precision_and_worker_threads(saved, name, tmp_path, monkeypatch):
    rows = rows_of(name) * 2
    expected, options = exact_rows(saved, rows, loss=value_of(name)), options_of(name)
    for dtype, tolerance in (("float16", 0.03), ("bfloat16", 0.25)):
        assert_rows_equal(whole_rows(tmp_path, "adapter", rows, dtype=dtype, **options), expected, tolerance)
    sketched = options | {"projector": "sketch", "proj_dim": 64, "batch_tokens": 140 if name == "dpo" else 40}
    alone = whole_rows(tmp_path, "adapter", rows, **sketched)
    torch.set_num_threads(2)
    try:
        assert_rows_equal(whole_rows(tmp_path, "adapter", rows, **sketched), alone, 1e-4)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("name", ["dpo", "drift"])
def test_another_model_as_the_reference(name, tmp_path, monkeypatch):
    set_limit(monkeypatch, "logits at once", 9 * VOCABULARY)
    model, other, rows = tiny_model(), save_tiny(tmp_path / "before", seed=1), rows_of(name)
    settings = {"beta": 0.02} if name == "dpo" else {}
    options = {"objective": name, "reference": other, "tokenizer": tiny_tokenizer(), "projector": "none"} | settings
    expected = exact_rows(model, rows, loss=value_of(name, reference=tiny_model(seed=1), **settings))
    assert_rows_equal(gradattr.collect(model, rows, **options), expected, 1e-4)
    save_tiny(other, seed=2)
    with pytest.raises(GradattrError, match="reference"):
        gradattr.collect(model, rows, **options)


@pytest.mark.parametrize("layer", [0, 1, 2, -2])
def test_layers_are_numbered_as_by_transformers(tmp_path, layer):
    save_file({"any name": VECTOR[None]}, "v.safetensors")
    model = tiny_model()
    result = whole_rows(tmp_path, model, ROWS, objective="direction", direction="v.safetensors", direction_layer=layer)
    assert_rows_equal(result, exact_rows(model, ROWS, loss=value_of("direction", layer=layer)), 1e-4)


def test_dpo_is_that_of_trls_trainer(saved):
    trl = pytest.importorskip("trl")
    settings = trl.DPOConfig("out", beta=0.3, use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False)
    base = AutoModelForCausalLM.from_pretrained(saved.peft_config["default"].base_model_name_or_path)
    trainer = trl.DPOTrainer(
        saved, base, settings, train_dataset=Dataset.from_list(PAIRS), processing_class=tiny_tokenizer()
    )
    theirs = exact_rows(
        saved, trainer.train_dataset, loss=lambda model, row: trainer.compute_loss(model, trainer.data_collator([row]))
    )
    ours = gradattr.collect("adapter", PAIRS, objective="dpo", beta=0.3, chat_format="raw", projector="none")
    assert_rows_equal(ours, theirs, 1e-4)


@pytest.mark.parametrize("name", ["loss", "dpo"])
def test_weights_multiply_rows(saved, name):
    cells, weights = [2.5, "-0.5", True, "False", 0], [2.5, -0.5, 1, -1, 0]
    rows = [row | {"reward": cell} for row, cell in zip(rows_of(name), cells, strict=True)]
    options = {"objective": name, "weight_column": "reward", "projector": "none"}
    store = gradattr.collect("adapter", rows, **options)
    assert_rows_equal(store, exact_rows(saved, rows, loss=value_of(name)) * np.array(weights)[:, None], 1e-4)

    with pytest.raises(GradattrError, match="row 1"):
        gradattr.collect("adapter", [rows[0], rows[1] | {"reward": 1}, *rows[2:]], **options)


@pytest.mark.parametrize("name", NAMES)
def test_targets_exact_scores_and_explanations_keep_their_own_objectives(saved, name):
    other = NAMES[NAMES.index(name) - 1]
    sets = {"data": rows_of(name), "target": [row | {"w": -1} for row in rows_of(other)[:2]]}
    for key, rows in sets.items():
        Path(f"{key}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    of_targets = options_of(other, "target_") | {"target_weight_column": "w"}
    options = options_of(name) | of_targets
    gradattr.collect("adapter", "data.jsonl", target="target.jsonl", proj_dim=64, **options)
    rows, targets = (
        exact_rows(saved, sets["data"], loss=value_of(name)),
        exact_rows(saved, sets["target"], loss=value_of(other)),
    )
    expected = -rows @ targets.T
    assert_rows_equal(gradattr.score("train.npy", "target.npy", exact=True, metric="dot").matrix().T, expected.T, 1e-3)
    on_files = gradattr.score("data.jsonl", "target.jsonl", exact=True, metric="dot", model="adapter", **options)
    assert_rows_equal(on_files.matrix().T, expected.T, 1e-3)
    with gradattr.session("train.npy", **of_targets) as live:
        result = [live.explain(1, "target.jsonl", metric="dot")]
        assert_rows_equal(live.score("target.jsonl"), gradattr.score("train.npy", "target.npy"), 1e-3)
    for why in [*result, *gradattr.explain("train.npy", "target.npy", row=1, metric="dot")]:
        totals = [why.score, why.tokens.share.sum(), why.predicted.share.sum(skipna=False)]
        np.testing.assert_allclose(totals, expected[1].mean(), rtol=2e-3)
    later = gradattr.collect(like="train.npy", data=ROWS, out="later.npy")
    assert "--objective" not in later.header.fixed
    if "direction" in (name, other):
        np.save("v.npy", -VECTOR)
        with pytest.raises(GradattrError, match="direction"):
            gradattr.score("train.npy", "target.npy", exact=True)


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_predicted_tokens_share_is_its_own_terms_score(name, family):
    model, target = with_lora(tiny_model(family), target_modules=["q_proj", "v_proj"]), token_rows(1, seed=3)
    store = gradattr.collect(model, ROWS, proj_dim=16, **options_of(name))
    with gradattr.session(store, model, data=ROWS) as live:
        why = live.explain(2, target, metric="dot")
    positions = np.flatnonzero(np.array(ROWS[2]["labels"][1:]) != -100) + 1
    terms = exact_rows(model, range(len(positions)), loss=lambda model, term: TERMS[name](model, ROWS[2])[term])
    expected = np.zeros(len(why.tokens))
    expected[positions] = terms @ exact_rows(model, target)[0]
    np.testing.assert_allclose(why.predicted.share, expected, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "drift"}, "reference"),
        ({"objective": "drift", "params": "lora"}, "reference"),
        ({"target": PAIRS, "target_objective": "dpo"}, "target_reference"),
        ({"objective": "drift", "reference": "./nowhere"}, "nowhere"),
        ({"objective": "dpo", "params": "lora"}, "row 0"),
        ({"objective": "direction"}, "direction"),
        ({"objective": "direction", "direction": "short.npy"}, "31"),
        ({"objective": "direction", "direction": "v.npy", "direction_layer": 3}, "direction_layer"),
        ({"beta": 0.2}, "beta"),
        ({"objective": "margin", "features": "hidden"}, "hidden"),
        ({"weight_column": "w"}, "'high'"),
        ({"weight_column": "reward"}, "reward"),
    ],
)
def test_refusals_come_before_the_model_is_loaded(llama_folder, monkeypatch, options, message):
    np.save("short.npy", VECTOR[1:])
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
    with pytest.raises(GradattrError, match=message):
        gradattr.collect(llama_folder, [ROWS[0] | {"w": 1}, ROWS[1] | {"w": "high"}], **options)


def test_train_takes_dpos_steps(saved):
    (last,) = gradattr.train(
        adapter="adapter", data=PAIRS, objective="dpo", beta=0.5, lr=1e-3, max_grad_norm=0, out="run"
    )
    optimizer = torch.optim.Adam([weight for weight in saved.parameters() if weight.requires_grad], lr=1e-3)
    (sum(value_of("dpo", beta=0.5)(saved, pair) for pair in PAIRS) / len(PAIRS)).backward()
    optimizer.step()
    result = gradattr.collect(last, PAIRS, objective="dpo", beta=0.5, transform="auto")
    np.testing.assert_allclose(
        result.facts().loss, [value_of("dpo", beta=0.5)(saved, pair).item() for pair in PAIRS], rtol=1e-3
    )
    assert result.header.fixed["--follow"]
