"""The text part of multimodal checkpoints, with adapters saved under each layout of its names."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerState

import gradattr
from gradattr import GradattrError
from gradattr.collection import loaded_model
from gradattr.models.fingerprint import variant
from tests.exact import assert_rows_equal, exact_rows, row_loss, whole_rows, with_lora
from tests.models.support import edit_json, edit_tensors, multimodal_model, without_zero_columns
from tests.tiny import token_rows

ROWS = token_rows(3)
PATTERNS = {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "modules_to_save": ["lm_head"]}


def saved(tmp_path, family, **text):
    model = multimodal_model(family, **text)
    model.save_pretrained(tmp_path / "base")
    return model, tmp_path / "base"


def text_class_of(model):
    text = AutoModelForCausalLM.from_config(model.config.text_config)
    text.model.load_state_dict(model.model.language_model.state_dict())
    text.lm_head.load_state_dict(model.lm_head.state_dict())
    return text


def names_in(store):
    return [name for name, _ in store.header.parameters]


@pytest.mark.parametrize("family", ["llava", "mistral3"])
def test_a_checkpoint_with_no_causal_class(tmp_path, family):
    model, base = saved(tmp_path, family)
    assert_rows_equal(whole_rows(tmp_path, base, ROWS), exact_rows(model, ROWS), 1e-4)


@pytest.mark.parametrize(("family", "first"), [("gemma3", "model.vision_tower."), ("qwen3_5", "model.embed_tokens.")])
def test_a_checkpoint_with_a_causal_class_is_loaded_as_that(tmp_path, family, first):
    store = gradattr.collect(saved(tmp_path, family)[1], ROWS[:1], out=tmp_path / "s", proj_dim=4)
    assert names_in(store)[0].startswith(first)


def test_an_adapter_of_the_multimodal_class_on_the_whole_checkpoint_and_on_its_text_part(tmp_path, capsys):
    model, base = saved(tmp_path, "qwen3_5")
    text_class_of(model).save_pretrained(tmp_path / "text")
    model = with_lora(model, target_modules=["q_proj", "in_proj_qkv", "qkv"], **PATTERNS)
    model.save_pretrained(adapter := tmp_path / "adapter")
    expected = exact_rows(model, ROWS)
    assert_rows_equal(whole_rows(tmp_path, base, ROWS, adapter=adapter), expected, 1e-4)
    use_text_config = whole_rows(tmp_path, tmp_path / "text", ROWS, adapter=adapter)
    assert_rows_equal(without_zero_columns(use_text_config), without_zero_columns(expected), 1e-4)
    assert "2 adapter weights" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_an_adapter_of_the_text_class_with_its_adam_state(tmp_path, family):
    model, base = saved(tmp_path, family)
    text = with_lora(text_class_of(model), alpha_pattern={r"^model\.layers\.0\.mlp\.down_proj": 3}, **PATTERNS)
    optimizer = torch.optim.AdamW([weight for weight in text.parameters() if weight.requires_grad])
    row_loss(text, ROWS[0]).backward()
    optimizer.step()
    text.save_pretrained(adapter := tmp_path / "adapter")
    torch.save(optimizer.state_dict(), adapter / "optimizer.pt")
    TrainerState(global_step=1).save_to_json(adapter / "trainer_state.json")
    assert_rows_equal(whole_rows(tmp_path, base, ROWS, adapter=adapter), exact_rows(text, ROWS), 1e-4)
    live = whole_rows(tmp_path, text, ROWS, transform="adam", optimizer_state=optimizer)
    assert_rows_equal(whole_rows(tmp_path, base, ROWS, adapter=adapter, transform="adam"), live, 1e-3)
    edit_tensors(
        adapter / "adapter_model.safetensors", lambda tensors: {k: tensors[k] for k in tensors if ".1." not in k}
    )
    with pytest.raises(GradattrError, match=r"layers\.1\."):
        whole_rows(tmp_path, base, ROWS, adapter=adapter)


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_an_adapter_in_the_older_layout(tmp_path, family):
    model, base = saved(tmp_path, family)
    model = with_lora(model, target_modules=["v_proj"], modules_to_save=["lm_head"])
    model.save_pretrained(adapter := tmp_path / "adapter")

    def older(key):
        key = key.replace(".model.language_model.", ".language_model.model.")
        key = key.replace(".model.vision_tower.", ".vision_tower.vision_model.")
        return key.replace(".lm_head.", ".language_model.lm_head.")

    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: {older(key): tensors[key] for key in tensors})
    edit_json(adapter / "adapter_config.json", target_modules=r"(language_model\.model|vision_tower)\..*v_proj")
    assert_rows_equal(whole_rows(tmp_path, base, ROWS, adapter=adapter), exact_rows(model, ROWS), 1e-4)


def test_a_fresh_adapter_is_on_the_text_part_unless_a_seed_already_gave_more(tmp_path):
    def has_vision(model, out, **options):
        store = gradattr.collect(model, ROWS[:1], out=tmp_path / out, **options)
        return any("vision" in name for name in names_in(store))

    fresh = {"params": "lora", "proj_dim": 4}
    model, base = saved(tmp_path, "llava")
    assert not has_vision(base, "named", **fresh) and not has_vision(base, "all", lora_targets="all-linear", **fresh)
    assert has_vision(model, "live", **fresh)
    assert not has_vision(model, "like named", like=tmp_path / "named")
    assert has_vision(base, "like live", like=tmp_path / "live")
    assert has_vision(saved(tmp_path, "gemma3")[1], "gemma", **fresh)


@pytest.mark.parametrize(("family", "params"), [("mistral3", "lora"), ("mistral3", "full"), ("qwen3_5", "lora")])
def test_training_and_then_collecting_with_its_state(tmp_path, family, params):
    model, base = saved(tmp_path, family)
    [last] = gradattr.train(model=base, data=ROWS, out=tmp_path / "run", params=params, lr=1e-2, warmup=0)
    store = gradattr.collect(last, ROWS, out=tmp_path / "s", transform="adam", proj_dim=8)
    assert np.isfinite(store).all() and np.asarray(store).any(axis=1).all()
    assert store.facts().loss.mean() < np.mean([row_loss(model, row).item() for row in ROWS])


def test_rope_scaling_reaches_the_text_config_and_is_recorded(tmp_path):
    base = saved(tmp_path, "llava", rope_parameters={"rope_type": "default", "rope_theta": 50.0})[1]
    scaled = multimodal_model("llava", rope_parameters={"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0})
    assert_rows_equal(whole_rows(tmp_path, base, ROWS, rope_scaling=2), exact_rows(scaled, ROWS), 1e-4)
    stores = [
        gradattr.collect(model, ROWS, out=tmp_path / f"{index}", proj_dim=4)
        for index, model in enumerate((base, scaled))
    ]
    with pytest.raises(GradattrError, match="rope"):
        gradattr.score(*stores)


def test_a_store_that_recorded_no_rope_settings_resumes_and_compares(tmp_path, monkeypatch):
    model, base = saved(tmp_path, "llava")
    with monkeypatch.context() as patch:
        patch.setattr(loaded_model, "variant", lambda model, **_: variant(model, use_text_config=False))
        first = gradattr.collect(model, ROWS[:2], out=tmp_path / "old", proj_dim=4)
    assert first.header.checkpoints[0].variant == {"model_type": "llava"}
    old, new = (gradattr.collect(base, ROWS, out=tmp_path / name, proj_dim=4) for name in ("old", "new"))
    assert np.diag(gradattr.score(old, new)) == pytest.approx(1, abs=1e-3)
    with pytest.raises(GradattrError, match="rope"):
        gradattr.score(old, gradattr.collect(base, ROWS, out=tmp_path / "scaled", proj_dim=4, rope_scaling=2))
