"""Numbered state in the layouts of real trainers: each parameter gets its own moments, or the state is refused."""

import argparse
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from gradattr import GradattrError
from gradattr.gradients.optimizer_state import load_moments
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.gradients.optimizer_state.numbered import name_by_order
from tests.exact import whole_rows
from tests.gradients.optimizer_state.cases import SETTINGS, assert_same, llama, stepped, trained, with_lora
from tests.models.support import multimodal_model
from tests.tiny import VOCABULARY, tiny_model, token_rows

PROGRESS = {"seed": 0, "epochs_run": 1, "total_epochs": 3, "max_steps_per_epoch": None}


def grouped(model, number_of, decays):
    groups = [{"params": [], "weight_decay": decay} for decay in decays]
    for name, weight in trained(model).items():
        groups[number_of(name)]["params"].append(weight)
    return torch.optim.AdamW(groups, **SETTINGS)


def assert_read(content, folder, model, optimizer, names=None, loaded=None):
    torch.save(content, folder / "optimizer.pt")
    weights = trained(model)
    found = load_moments(folder, loaded or model, names or list(weights))
    assert len(found) > 0
    for name, moments in found.items():
        assert torch.equal(moments.first, optimizer.state[weights[name]]["exp_avg"]), name
        assert torch.equal(moments.second, optimizer.state[weights[name]]["exp_avg_sq"]), name


def every_assignment(groups, shapes, taken=frozenset()):
    """By brute force: for each way, the places of all entries, one group after another."""
    if not groups:
        yield ()
        return
    for places in itertools.combinations(sorted(set(range(len(shapes))) - taken), len(groups[0])):
        if all(shape in (None, shapes[place]) for shape, place in zip(groups[0], places, strict=True)):
            yield from (places + rest for rest in every_assignment(groups[1:], shapes, taken | set(places)))


def test_random_partitions_are_read_exactly_where_they_are_forced():
    draw, outcomes = random.Random(0), []
    for _ in range(600):
        shapes = [(draw.randint(1, 4),) for _ in range(draw.randint(2, 8))]
        count, frozen, unstepped = draw.randint(1, 4), draw.choice([0, 0, 0.3]), draw.choice([0, 0, 0.3])
        groups, truth = [[] for _ in range(count)], {}
        for place, shape in enumerate(shapes):
            if draw.random() >= frozen:
                truth[place] = Entry({} if draw.random() < unstepped else {"exp_avg": torch.zeros(shape)}, {})
                draw.choice(groups).append(truth[place])
        entries = sum(groups, [])
        ways = list(every_assignment([[entry.shape for entry in group] for group in groups], shapes))
        pool = {str(place): shape for place, shape in enumerate(shapes)}
        for place, entry in truth.items():
            if entry.shape is not None:
                index = next(index for index, other in enumerate(entries) if other is entry)
                outcomes.append(all(way[index] == place for way in ways))
                if outcomes[-1]:
                    assert name_by_order(groups, pool, [str(place)])[str(place)] is entry
                else:
                    with pytest.raises(GradattrError, match="ambiguous"):
                        name_by_order(groups, pool, [str(place)])
    assert 0.2 < np.mean(outcomes) < 0.8


def test_random_partitions_of_a_model_are_right_or_refused(tmp_path):
    model, draw, read = llama(tied=False), random.Random(1), 0
    state, names = stepped(model).state, list(trained(model))
    for _ in range(30):
        decays = [draw.choice([0, 0.1]) for _ in range(draw.randint(2, 4))]
        # By kind of parameter, as trainers do it.
        kinds = {name.split(".", 3)[-1]: draw.randrange(len(decays)) for name in names}
        optimizer = grouped(model, lambda name, kinds=kinds: kinds[name.split(".", 3)[-1]], decays)
        optimizer.state = state
        try:
            assert_read(optimizer.state_dict(), tmp_path, model, optimizer, draw.sample(names, 2))
            read += 1
        except GradattrError as error:
            assert "ambiguous" in str(error)
    assert 5 < read < 30


def is_embedding(name):
    return "embed_tokens" in name or "lm_head" in name


@pytest.mark.parametrize(
    "family, number_of, decays",
    [
        ("qwen2", lambda name: "bias" in name, [0.1, 0]),
        ("gpt2", lambda name: "bias" in name, [0, 0]),
        ("gpt2", lambda name: "bias" not in name, [0, 0.1]),
        ("gpt2", lambda name: "bias" not in name and "ln_" not in name, [0, 0.1]),
        ("llama", is_embedding, [0.1, 0.1]),
        ("qwen2", lambda name: 1 if is_embedding(name) else 2 * ("bias" in name or "norm" in name), [0.1, 0, 0]),
        ("llama", lambda name: 3 * ("mlp" in name), [0.1, 0, 0, 0.1]),
    ],
)
def test_groups_of_whole_models(family, number_of, decays, tmp_path):
    model = tiny_model(family)
    optimizer = stepped(model, grouped(model, number_of, decays))
    assert_read(optimizer.state_dict(), tmp_path, model, optimizer)


@pytest.mark.parametrize("settings", [{"r": 32}, {"use_dora": True, "target_modules": ["embed_tokens", "v_proj"]}])
def test_lora_plus(settings, tmp_path):
    model = with_lora(llama(tied=False), **settings)
    optimizer = stepped(model, create_loraplus_optimizer(model, torch.optim.AdamW, loraplus_lr_ratio=8, **SETTINGS))
    assert_read(optimizer.state_dict(), tmp_path, model, optimizer)


def test_a_group_for_each_of_many_equal_blocks_is_ambiguous_but_for_the_rest(tmp_path):
    model = tiny_model(num_hidden_layers=24)
    optimizer = grouped(model, lambda name: int(name.split(".")[2]) if ".layers." in name else 24, [0.1] * 25)
    state = stepped(model, optimizer, steps=1).state_dict()
    assert_read(state, tmp_path, model, optimizer, ["model.embed_tokens.weight", "lm_head.weight"])
    with pytest.raises(GradattrError, match="layers.3.mlp.up_proj.weight.*named_parameters"):
        load_moments(tmp_path, model, ["model.layers.3.mlp.up_proj.weight"])


def test_state_among_other_things(tmp_path):
    model = llama()
    optimizer = stepped(model)
    state, others = optimizer.state_dict(), {"args": argparse.Namespace(out=Path("run")), "rng": np.random.get_state()}
    for content in ({"optimizer_states": [state], "state_dict": model.state_dict()}, {"run": {"adam": state}} | others):
        assert_read(content, tmp_path, model, optimizer)
    with pytest.raises(GradattrError, match="both/0.*both/1"):
        assert_read({"both": [state, state]}, tmp_path, model, optimizer)
    state["param_groups"][0]["betas"] = argparse.Namespace()
    with pytest.raises(GradattrError, match="Python objects"):
        assert_read(state, tmp_path, model, optimizer)


@pytest.mark.parametrize("tower", ["frozen", "never stepped", "adapted"])
def test_a_tower_without_state_has_rows_of_zeros(tower, tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    text, vision = sizes | {"model_type": "llama", "vocab_size": VOCABULARY}, sizes | {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision, image_token_index=VOCABULARY)
    model = AutoModelForImageTextToText.from_config(config).eval()
    if tower == "frozen":
        for name, weight in model.named_parameters():
            weight.requires_grad_("language_model" in name or "lm_head" in name)
    elif tower == "adapted":
        model = with_lora(model, target_modules=["q_proj"])
    optimizer = stepped(model, grouped(model, lambda name: "bias" in name or "norm" in name, [0.1, 0]))
    reached = [name for name, weight in trained(model).items() if weight in optimizer.state]
    assert_read(optimizer.state_dict(), tmp_path, model, optimizer, reached)
    for transform in ("adam", "rms"):
        options = {"transform": transform, "optimizer_state": tmp_path / "optimizer.pt"}
        rows = whole_rows(tmp_path, model, token_rows(1), **options)
        text_only = "language_model.*lora_" if tower == "adapted" else "language_model|lm_head"
        expected = whole_rows(tmp_path, model, token_rows(1), params=text_only, **options)
        assert rows[rows != 0] == pytest.approx(expected[expected != 0], rel=1e-3, abs=1e-5)
    assert "zero" in capsys.readouterr().err


def test_state_of_the_multimodal_class_serves_the_text_class(tmp_path):
    model = multimodal_model("qwen3_5")
    optimizer = stepped(model, grouped(model, lambda name: "bias" in name or "norm" in name, [0.1, 0]))
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    text, weights = AutoModelForCausalLM.from_pretrained(tmp_path), trained(model)
    for name, moments in load_moments(tmp_path, text, list(trained(text))).items():
        weight = weights[name.replace("model.", "model.language_model.")]
        assert torch.equal(moments.second, optimizer.state[weight]["exp_avg_sq"]), name


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_lora_on_fused_experts(family, tmp_path):
    def base():
        sizes = {"num_experts": 4, "moe_intermediate_size": 16} if family == "qwen3_moe" else {"num_local_experts": 4}
        return tiny_model(family, num_experts_per_tok=2, **sizes)

    fused = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
    model = with_lora(base(), r=8, target_modules=["q_proj"], target_parameters=fused)
    optimizer = stepped(model, torch.optim.AdamW(pair for pair in model.named_parameters() if pair[1].requires_grad))
    model.save_pretrained(tmp_path)
    loaded, state = PeftModel.from_pretrained(base(), tmp_path, "other"), optimizer.state_dict()
    assert len(trained(model)) == 12
    assert_read(state, tmp_path, model, optimizer, loaded=loaded)
    del state["param_groups"][0]["param_names"]
    assert_read(state, tmp_path, model, optimizer, loaded=loaded)
    assert_same(tmp_path, loaded, load_moments(optimizer, model, list(trained(model))))


def as_torchtune(model, optimizer, *, named, interleaved=True):
    """Its order and names written out, with the frozen weights among them."""
    adapted, weights, entries = isinstance(model, PeftModel), trained(model), {}

    def add(tune_name, name, heads=0):
        state = dict(optimizer.state[weights[name]]) if name in weights else {}
        for key in ("exp_avg", "exp_avg_sq") if state and heads and interleaved else ():
            halves = state[key].unflatten(0, (heads, 2, -1))
            state[key] = torch.stack([halves[:, 0], halves[:, 1]], 2).flatten(0, 2)
        entries[tune_name] = state

    add("tok_embeddings.weight", "model.embed_tokens.weight")
    layers = [("attn.q_proj", "self_attn.q_proj", 4), ("attn.k_proj", "self_attn.k_proj", 2)]
    layers += [("attn.v_proj", "self_attn.v_proj", 0), ("attn.output_proj", "self_attn.o_proj", 0)]
    layers += [("mlp.w1", "mlp.gate_proj", 0), ("mlp.w2", "mlp.down_proj", 0), ("mlp.w3", "mlp.up_proj", 0)]
    for block in ("layers.0", "layers.1"):
        for tune_name, name, heads in layers:
            add(f"{block}.{tune_name}.weight", f"model.{block}.{name}.weight", heads)
            if f"model.{block}.{name}.bias" in weights:
                add(f"{block}.{tune_name}.bias", f"model.{block}.{name}.bias")
            if adapted:
                add(f"{block}.{tune_name}.lora_a.weight", f"model.{block}.{name}.lora_A.weight")
                add(f"{block}.{tune_name}.lora_b.weight", f"model.{block}.{name}.lora_B.weight", heads)
        add(f"{block}.sa_norm.scale", f"model.{block}.input_layernorm.weight")
        add(f"{block}.mlp_norm.scale", f"model.{block}.post_attention_layernorm.weight")
    add("norm.scale", "model.norm.weight")
    add("output.weight", "lm_head.weight")
    keys = list(entries) if named else list(range(len(entries)))
    state = {key: entry for key, entry in zip(keys, entries.values(), strict=True) if entry}
    group = optimizer.state_dict()["param_groups"][0] | {"params": keys}
    return {"optimizer": {"state": state, "param_groups": [group]}} | PROGRESS


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("family, adapted", [("llama", False), ("mistral", True), ("qwen2", False)])
def test_torchtune(family, adapted, named, tmp_path):
    model = tiny_model(family, intermediate_size=32)  # so that shapes do not tell the MLP's layers apart
    model = with_lora(model, target_modules="all-linear") if adapted else model
    optimizer = stepped(model)
    assert_read(as_torchtune(model, optimizer, named=named, interleaved=family != "qwen2"), tmp_path, model, optimizer)


def test_torchtunes_queries_of_other_families_are_refused(tmp_path):
    model = with_lora(tiny_model("qwen2"), target_modules="all-linear")
    optimizer = stepped(model)
    content = as_torchtune(model, optimizer, named=False)
    assert_read(content, tmp_path, model, optimizer, [name for name in trained(model) if "mlp" in name])
    with pytest.raises(GradattrError, match="model.layers.0.self_attn.q_proj.lora_B"):
        assert_read(content, tmp_path, model, optimizer)
