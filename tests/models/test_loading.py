"""Models and adapters as they lie on disk."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import gradattr
from gradattr import GradattrError
from gradattr.models import adapter_weights, canonical_name
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.models.support import with_fresh_adapter
from tests.tiny import VOCABULARY, save_tiny, tiny_model, token_rows

ROWS = token_rows(4)


def base():
    return tiny_model(tie_word_embeddings=True)


def checkpoint_of(folder, model, **options):
    out = folder / f"store{len(list(folder.iterdir()))}"
    return gradattr.collect(model, ROWS[:1], out=out, proj_dim=4, **options).header.checkpoints[0]


@pytest.mark.parametrize("given_as", ["adapter", "model", "adapter alone"])
def test_a_saved_adapter_is_used_and_all_of_it_collected(tmp_path, llama_folder, given_as):
    model = with_lora(AutoModelForCausalLM.from_pretrained(llama_folder), modules_to_save=["input_layernorm"])
    model.save_pretrained(folder := tmp_path / "adapter")
    named, options = {"adapter": (llama_folder, {"adapter": folder}), "model": (folder, {})}.get(
        given_as, (None, {"adapter": folder})
    )
    assert_rows_equal(whole_rows(tmp_path, named, ROWS, **options), exact_rows(model, ROWS))


def test_a_live_adapter_that_is_frozen_or_beside_an_inactive_one(tmp_path):
    model = with_lora(base(), name="mine")
    model.save_pretrained(tmp_path / "saved")
    expected = exact_rows(model, ROWS)
    loaded = PeftModel.from_pretrained(base(), tmp_path / "saved" / "mine", adapter_name="first")
    loaded.load_adapter(tmp_path / "saved" / "mine", "unused")
    assert_rows_equal(whole_rows(tmp_path, loaded, ROWS), expected)
    assert checkpoint_of(tmp_path, loaded).adapter == checkpoint_of(tmp_path, model).adapter
    loaded.merge_adapter()
    with pytest.raises(GradattrError, match="merged"):
        whole_rows(tmp_path, loaded, ROWS)


def test_a_fresh_adapter_depends_on_the_seed_alone(tmp_path):
    def first_row(seed):
        return next(iter(adapter_weights(with_fresh_adapter(base(), seed)).values()))[0, :3].tolist()

    assert first_row(0) == pytest.approx([-0.1402825, -0.0870633, 0.1435322], abs=1e-6) and first_row(1) != first_row(0)
    adapted = with_fresh_adapter(base(), 3)
    assert (adapted.peft_config["default"].r, adapted.peft_config["default"].lora_alpha) == (8, 32)
    assert_rows_equal(whole_rows(tmp_path, base(), ROWS, params="lora", seed=3), exact_rows(adapted, ROWS))


def test_fingerprints_follow_content_and_not_place_or_precision(tmp_path, llama_folder):
    saved = checkpoint_of(tmp_path, llama_folder)
    assert checkpoint_of(tmp_path, base()).weights == saved.weights
    assert checkpoint_of(tmp_path, llama_folder, dtype="bfloat16").weights == saved.weights
    nudged = base()
    nudged.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1e-6
    assert checkpoint_of(tmp_path, nudged).weights != saved.weights
    first, second = (checkpoint_of(tmp_path, with_lora(base(), lora_alpha=alpha)) for alpha in (8, 16))
    assert first.weights == second.weights == saved.weights and first.adapter != second.adapter


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_whose_vocabulary_was_resized_for_a_pad_token(tmp_path, tied):
    folder = save_tiny(tmp_path / "base", tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    model = with_lora(model)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    rows = [*ROWS, {"input_ids": [5, VOCABULARY, 6, VOCABULARY]}]
    assert_rows_equal(whole_rows(tmp_path, folder, rows, adapter=tmp_path / "adapter"), exact_rows(model, rows))


def test_rope_scaling_and_the_attention_implementation(tmp_path):
    folder = save_tiny(tmp_path / "model", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    scaled = tiny_model(rope_parameters={"rope_type": "linear", "rope_theta": 77.0, "factor": 2.0})
    rows = [*ROWS, {"input_ids": [*range(200)] * 3}]  # longer than the unscaled context
    assert_rows_equal(whole_rows(tmp_path, folder, rows, rope_scaling=2, attention="eager"), exact_rows(scaled, rows))
    stores = [gradattr.collect(folder, ROWS, out=tmp_path / f"{f}.npy", rope_scaling=f, proj_dim=8) for f in (None, 2)]
    with pytest.raises(GradattrError, match="rope"):
        gradattr.score(*stores)
    with pytest.raises(GradattrError, match="no_such_attention"):
        whole_rows(tmp_path, folder, ROWS, attention="no_such_attention")


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_lora_on_a_quantized_base(tmp_path, capsys, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    folder = save_tiny(tmp_path / "base", **sizes)
    with_lora(tiny_model(**sizes)).save_pretrained(tmp_path / "adapter")
    config = BitsAndBytesConfig(load_in_8bit=kind == "int8", load_in_4bit=kind == "nf4", bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    model = PeftModel.from_pretrained(quantized, tmp_path / "adapter", is_trainable=True).train()
    expected = exact_rows(model, ROWS)
    options = {"quantize": kind, "adapter": tmp_path / "adapter", "device": "cpu"}
    assert_rows_equal(whole_rows(tmp_path, folder, ROWS, **options), expected, 1e-4)
    assert_rows_equal(whole_rows(tmp_path, model.eval(), ROWS), expected, 1e-4)
    assert "Plain autograd" not in capsys.readouterr().err
    assert np.array_equal(exact_rows(model.train(), ROWS), expected)
    assert checkpoint_of(tmp_path, folder, **options).variant["quantize"] == kind
    with pytest.raises(GradattrError, match="params=.lora"):
        whole_rows(tmp_path, folder, ROWS, params="full", **options)


def test_weights_that_are_missing_are_never_made_up(tmp_path, llama_folder):
    with_lora(base()).save_pretrained(tmp_path / "adapter")
    save_tiny(tmp_path / "model")
    for path in (tmp_path / "adapter/adapter_model.safetensors", tmp_path / "model/model.safetensors"):
        save_file({key: value for key, value in load_file(path).items() if "1.mlp.down" not in key}, path)
    with pytest.raises(GradattrError, match="model.layers.1.mlp.down_proj"):
        whole_rows(tmp_path, tmp_path / "model", ROWS)
    with pytest.raises(GradattrError, match="1.mlp.down_proj.lora"):
        whole_rows(tmp_path, llama_folder, ROWS, adapter=tmp_path / "adapter")


def test_remote_code_runs_only_when_asked(tmp_path):
    folder = tmp_path / "model"
    save_tiny(folder)
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(GradattrError, match="trust_remote_code=True"):
        whole_rows(tmp_path, folder, ROWS)
    assert not (tmp_path / "ran").exists()
    assert_rows_equal(whole_rows(tmp_path, folder, ROWS, trust_remote_code=True), exact_rows(tiny_model(), ROWS))


def test_prompt_learning_is_refused(tmp_path):
    model = get_peft_model(base(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(GradattrError, match="prompt-learning"):
        whole_rows(tmp_path, model, ROWS)


@pytest.mark.parametrize(
    ("wrapped", "plain"),
    [
        ("module.base_model.model.model.layers.0.q_proj.base_layer.weight", "model.layers.0.q_proj.weight"),
        ("_orig_mod.model.layers.0._checkpoint_wrapped_module.q.lora_A.mine.weight", "model.layers.0.q.lora_A.weight"),
        ("base_model.model.model.q.lora_B.weight", "model.q.lora_B.weight"),
        ("_fsdp_wrapped_module.base_model.model.lm_head.modules_to_save.default.weight", "lm_head.weight"),
    ],
)
def test_names_lose_their_wrappers(wrapped, plain):
    assert canonical_name(wrapped) == plain


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is present")
def test_a_device_that_is_not_there(tmp_path, llama_folder):
    with pytest.raises(GradattrError, match="device=.cuda"):
        whole_rows(tmp_path, llama_folder, ROWS, device="cuda")


def test_an_adapter_from_train_brings_its_rope_scaling(tmp_path, llama_folder):
    [adapter] = gradattr.train(model=llama_folder, data=ROWS, out=tmp_path / "run", params="lora", rope_scaling=4)
    assert checkpoint_of(tmp_path, adapter).variant["rope_factor"] == 4
    assert checkpoint_of(tmp_path, adapter, rope_scaling=1).variant["rope_factor"] == 1


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_with_trainable_tokens_matches_autograd(tmp_path, tied):
    folder = save_tiny(tmp_path / "base", tie_word_embeddings=tied)
    config = LoraConfig(r=2, init_lora_weights=False, trainable_token_indices=ROWS[0]["input_ids"][:2])
    model = get_peft_model(tiny_model(tie_word_embeddings=tied), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    model(torch.tensor([ROWS[0]["input_ids"]]), labels=torch.tensor([ROWS[0]["labels"]])).loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    store = gradattr.collect(folder, ROWS[:1], adapter=tmp_path / "adapter", out=tmp_path / "s", projector="none")
    assert_rows_equal(np.asarray(store), expected[None].numpy())
    assert store.header.parameters[0][0] == "model.embed_tokens.trainable_tokens_delta"
    assert store.header.checkpoints[0].weights == checkpoint_of(tmp_path, folder).weights
