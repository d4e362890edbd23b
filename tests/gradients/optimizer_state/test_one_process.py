import json
import pickle
from pathlib import Path

import bitsandbytes
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from gradattr import GradattrError
from gradattr.gradients.optimizer_state import find_state, load_moments
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.gradients.optimizer_state.native import write_native
from gradattr.models import named_weights
from tests.gradients.optimizer_state.cases import SETTINGS, assert_same, llama, stepped, trained, two_groups, with_lora
from tests.tiny import tiny_model, token_rows


def live(optimizer, model):
    return load_moments(optimizer, model, list(trained(model)))


def saved(optimizer, folder):
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return folder


def save_native(optimizer, model, folder):
    entries = [(name, Entry(optimizer.state[weight], SETTINGS)) for name, weight in trained(model).items()]
    write_native(folder / "optimizer", entries, file_bytes=50_000)
    return folder


def run_trainer(model, folder, **settings):
    arguments = TrainingArguments(
        folder, max_steps=2, save_steps=2, per_device_train_batch_size=1, weight_decay=0.1, use_cpu=True, **settings
    )
    trainer = Trainer(model, arguments, train_dataset=token_rows(4))
    trainer.train()
    return trainer.optimizer, folder / "checkpoint-2"


def test_a_live_optimizer_gives_copies_of_its_tensors():
    model = llama()
    optimizer = stepped(model)
    moments = live(optimizer, model)
    for name, weight in named_weights(model).items():
        found = moments[name]
        assert (found.step, found.betas, found.eps) == (2, SETTINGS["betas"], SETTINGS["eps"])
        assert torch.equal(found.second, optimizer.state[weight]["exp_avg_sq"])
        found.first.fill_(7)
        assert torch.equal(moments[name].first, optimizer.state[weight]["exp_avg"])
        assert not torch.equal(moments[name].first, found.first)


@pytest.mark.parametrize("save", [save_native, lambda optimizer, model, folder: saved(optimizer, folder)])
def test_each_constant_reaches_its_name_over_two_groups_of_equal_shapes(save, tmp_path):
    model = llama(tied=False)
    optimizer = stepped(model)
    for number, weight in enumerate(named_weights(model).values()):
        optimizer.state[weight]["exp_avg"].fill_(-number)
        optimizer.state[weight]["exp_avg_sq"].fill_(number + 0.5)
    fresh = llama(tied=False).requires_grad_(False)
    moments = load_moments(save(optimizer, model, tmp_path), fresh, list(named_weights(fresh)))
    for number, found in enumerate(moments.values()):
        assert found.first.unique().tolist() == [-number] and found.second.unique().tolist() == [number + 0.5]


def test_our_format_is_found_from_any_of_its_files_and_read_on_demand(tmp_path):
    model = llama()
    optimizer = stepped(model)
    assert find_state(tmp_path) is None
    folder = find_state(save_native(optimizer, model, tmp_path))
    files = sorted(folder.iterdir())
    assert len(files) > 3
    for source in (tmp_path, str(folder), files[0], files[-1]):
        assert_same(source, model, live(optimizer, model))
    moments = load_moments(tmp_path, model, list(trained(model)))
    files[0].unlink()
    assert "model.embed_tokens.weight" in moments and moments["model.norm.weight"].step == 2
    with pytest.raises(GradattrError, match=files[0].name):
        moments["model.embed_tokens.weight"]


def test_a_later_version_of_our_format_is_refused(tmp_path):
    model = llama()
    index = save_native(stepped(model), model, tmp_path) / "optimizer" / "moments.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 2}))
    with pytest.raises(GradattrError, match="version 2"):
        load_moments(tmp_path, model, ["model.norm.weight"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "opt", "qwen3"])
def test_trainer_checkpoint_of_a_whole_model(family, tmp_path):
    model = llama() if family == "llama" else tiny_model(family)
    optimizer, folder = run_trainer(model, tmp_path)
    assert_same(folder, AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), live(optimizer, model))


@pytest.mark.parametrize(
    "name, settings",
    [
        ("default", {}),
        ("maths", {"use_dora": True, "bias": "lora_only"}),
        ("default", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("default", {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_trainer_checkpoint_of_an_adapter_loaded_frozen_under_another_name(name, settings, tmp_path):
    model = with_lora(llama(tied=False), name, **settings)
    optimizer, folder = run_trainer(model, tmp_path)
    loaded = PeftModel.from_pretrained(llama(tied=False), folder / name if name != "default" else folder, "other")
    assert_same(folder, loaded, live(optimizer, model))
    with pytest.raises(GradattrError, match=r"model\.layers\.0\.mlp\.up_proj\.weight"):
        load_moments(folder, loaded, ["model.layers.0.mlp.up_proj.weight"])


def test_an_adapter_on_other_layers_of_the_same_shapes_is_refused(tmp_path):
    _, folder = run_trainer(with_lora(llama(), target_modules=["q_proj"]), tmp_path)
    other = with_lora(llama(), target_modules=["o_proj"])
    with pytest.raises(GradattrError, match=r"o_proj\.lora_A\.weight"):
        load_moments(folder, other, list(trained(other)))


@pytest.mark.parametrize("optim", ["adamw_bnb_8bit", "paged_adamw_32bit"])
def test_bitsandbytes_moments_are_dequantized(optim, tmp_path):
    model = tiny_model(hidden_size=72, intermediate_size=75)
    optimizer, folder = run_trainer(model, tmp_path, optim=optim)
    moments = live(optimizer, model)
    assert_same(folder, model, moments)
    quantized = 0
    for name, weight in named_weights(model).items():
        state = optimizer.state[weight]
        for number, found in (("1", moments[name].first), ("2", moments[name].second)):
            expected = state["state" + number]
            if expected.dtype == torch.uint8:
                quantized += 1
                expected = bitsandbytes.functional.dequantize_blockwise(
                    expected, absmax=state["absmax" + number], code=state["qmap" + number], blocksize=256
                )
            torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)
    assert bool(quantized) == ("8bit" in optim)


def test_a_partly_frozen_model_resolves_only_where_the_order_is_forced(tmp_path):
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    optimizer = stepped(model)
    assert_same(saved(optimizer, tmp_path), llama(), live(optimizer, model))

    model.model.layers[0].requires_grad_(False)
    with pytest.raises(GradattrError, match=r"model\.layers\.1\.mlp\.up_proj\.weight"):
        load_moments(saved(stepped(model), tmp_path), model, ["model.layers.1.mlp.up_proj.weight"])


def test_one_group_over_all_parameters_frozen_ones_included(tmp_path, capsys):
    model = with_lora(llama())
    optimizer = stepped(model, torch.optim.Adam(model.parameters(), **SETTINGS))
    assert_same(saved(optimizer, tmp_path) / "optimizer.pt", model, live(optimizer, model))
    assert "order" in capsys.readouterr().err
    with pytest.raises(GradattrError, match=r"model\.norm\.weight"):
        load_moments(tmp_path, model, ["model.norm.weight"])


def test_recorded_names_decide_whatever_the_order_the_adapter_name_or_the_tied_name(tmp_path):
    model = with_lora(llama(), "maths").requires_grad_()
    named = [(name.replace("model.embed_tokens", "lm_head"), weight) for name, weight in model.named_parameters()]
    groups = [{"params": named[start::3][::-1], "eps": 10.0**-start} for start in range(3)]
    optimizer = stepped(model, torch.optim.AdamW(groups))
    assert_same(saved(optimizer, tmp_path), with_lora(llama()), live(optimizer, model))

    state = optimizer.state_dict()
    for group in state["param_groups"]:
        del group["param_names"]
    torch.save(state, tmp_path / "optimizer.pt")
    with pytest.raises(GradattrError, match=r"model\.norm\.weight"):
        load_moments(tmp_path, model, ["model.norm.weight"])


def test_two_adapters_in_one_state_are_ambiguous(tmp_path):
    model = with_lora(llama())
    model.add_adapter("second", model.peft_config["default"])
    saved(stepped(model, torch.optim.AdamW(model.named_parameters())), tmp_path)
    with pytest.raises(GradattrError, match=r"q_proj\.lora_A\.weight"):
        load_moments(tmp_path, model, list(trained(model)))


def test_state_of_another_model_is_refused(tmp_path):
    model = llama()
    optimizer = stepped(model)
    name = "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(GradattrError, match="optimizer"):
        load_moments(optimizer, llama(), [name])
    with pytest.raises(GradattrError, match=f"{name}"):
        load_moments(saved(optimizer, tmp_path), tiny_model(), [name])
    with pytest.raises(GradattrError, match=rf"{name}.*\[48, 32\].*\[45, 32\]"):
        load_moments(save_native(optimizer, model, tmp_path), tiny_model(), [name])


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda groups: torch.optim.SGD(groups, momentum=0.9), "AdamW"),
        (torch.optim.SGD, "AdamW"),
        (torch.optim.NAdam, "AdamW"),
        (torch.optim.RAdam, "AdamW"),
        (torch.optim.Adamax, "AdamW"),
        (torch.optim.Adafactor, "AdamW"),
        (bitsandbytes.optim.Lion, "AdamW"),
        (bitsandbytes.optim.AdEMAMix, "AdamW"),
        (lambda groups: torch.optim.Adam(groups, amsgrad=True), "amsgrad"),
        (lambda groups: torch.optim.Adam(groups, maximize=True), "maximize"),
    ],
)
def test_other_optimizers_are_refused(make, cause, tmp_path):
    model = llama()
    optimizer = stepped(model, make(two_groups(model)), steps=1)
    for source in (optimizer, saved(optimizer, tmp_path)):
        with pytest.raises(GradattrError, match=cause):
            load_moments(source, model, ["model.norm.weight"])


def test_unusable_moments_are_refused():
    model = llama()
    with pytest.raises(GradattrError, match=r"model\.norm\.weight"):
        load_moments(stepped(model, steps=0), model, ["model.norm.weight"])
    optimizer = stepped(model)
    optimizer.state[model.model.norm.weight]["exp_avg"][3] = torch.nan
    with pytest.raises(GradattrError, match=r"model\.norm\.weight.*NaN"):
        live(optimizer, model)["model.norm.weight"]


def test_missing_and_damaged_files_get_a_message(tmp_path):
    model = llama()

    def refusal(source):
        with pytest.raises(GradattrError) as caught:
            load_moments(source, model, ["model.norm.weight"])
        return str(caught.value)

    assert "absent" in refusal(tmp_path / "absent")
    assert "optimizer.pt" in refusal(tmp_path)
    assert "--optimizer-state" in refusal({})
    file = saved(stepped(model), tmp_path) / "optimizer.pt"
    file.write_bytes(file.read_bytes()[:5000])
    assert "optimizer.pt" in refusal(tmp_path)
    torch.save(model.state_dict(), file)
    assert "param_groups" in refusal(tmp_path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["optimizer.pt", ".metadata", "zero_pp_rank_0_mp_rank_00_optim_states.pt"])
def test_code_in_a_pickle_is_never_run(name, tmp_path):
    content = {"state": Touch(tmp_path / "ran")}
    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name == ".metadata" else torch.save)(content, file)
    with pytest.raises(GradattrError):
        load_moments(tmp_path, llama(), ["model.norm.weight"])
    assert not (tmp_path / "ran").exists()
