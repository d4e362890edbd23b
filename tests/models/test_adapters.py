"""Fresh adapters on other families, and saved ones that do not simply sit on their base."""

import peft
import pytest
import torch
from packaging.version import Version
from peft import AdaLoraConfig, VBLoRAConfig, VeraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from gradattr.config.model import ModelOptions
from gradattr.models import adapter_weights, load_model, named_weights
from gradattr.models.distributed.sharded import load_memory_mapped
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.models.support import edit_json, edit_tensors, with_fresh_adapter
from tests.tiny import save_tiny, tiny_model, token_rows

ROWS = token_rows(3)
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def adapted_layers(model):
    return {name.split(".")[-3] for name in adapter_weights(model)}


@pytest.mark.parametrize(
    ("family", "settings", "layers"),
    [
        ("phi3", {}, {"qkv_proj"}),
        ("gpt_neox", {}, {"query_key_value"}),
        ("deepseek_v3", LATENT | {"num_key_value_heads": 4}, {"q_b_proj", "kv_b_proj"}),
        ("mamba", {"state_size": 4}, {"in_proj"}),
    ],
)
def test_a_fresh_adapter_finds_queries_and_values(tmp_path, family, settings, layers):
    adapted = with_fresh_adapter(tiny_model(family, **settings))
    assert adapted_layers(adapted) == layers
    rows = whole_rows(tmp_path, tiny_model(family, **settings), ROWS, params="lora")
    assert_rows_equal(rows, exact_rows(adapted, ROWS), 1e-4)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt_oss", ("q_proj", "gate_up_proj", "down_proj")), ("qwen3_moe", ("gate_proj", "up_proj", "down_proj"))],
)
def test_a_fresh_adapter_on_fused_experts(tmp_path, family, targets):
    settings = EXPERTS | ({"moe_intermediate_size": 16} if family == "qwen3_moe" else {})
    adapted = with_fresh_adapter(tiny_model(family, **settings), lora_targets=targets)
    assert sum(".experts." in name for name in adapter_weights(adapted)) == 2 * 2 * 2  # blocks, parameters, A and B
    torch.manual_seed(5)
    model = tiny_model(family, **settings)
    before = list(named_weights(model))
    rows = whole_rows(tmp_path, model, ROWS, params="lora", lora_targets=targets)
    assert_rows_equal(rows, exact_rows(adapted, ROWS), 1e-4)
    assert list(named_weights(model)) == before


def test_names_that_reach_no_expert_do_not_pass_in_silence(tmp_path, capsys):
    adapted = with_fresh_adapter(tiny_model("gpt_oss", **EXPERTS), lora_targets=("all-linear",))
    assert ("experts" in adapted_layers(adapted)) != ("down_proj,gate_up_proj" in capsys.readouterr().err)
    with pytest.raises(GradattrError, match="gate_up_proj"):
        targets = ("q_proj", "gate_proj", "up_proj")
        whole_rows(tmp_path, tiny_model("gpt_oss", **EXPERTS), ROWS, params="lora", lora_targets=targets)


def with_changed_base(tmp_path, init, dtype=torch.float32):
    """Returns the trained model, and the options that load it."""
    tiny_model().to(dtype).save_pretrained(tmp_path / "base")
    extra = {"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}} if init == "loftq" else {}
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = with_lora(base, init_lora_weights=init, **extra)
    model.save_pretrained(tmp_path / "adapter")
    return model, {"model": str(tmp_path / "base"), "adapter": str(tmp_path / "adapter")}


@pytest.mark.parametrize("init", ["pissa", "olora", "loftq"])
def test_a_change_to_the_base_that_loading_repeats(tmp_path, init):
    if init == "loftq" and Version(peft.__version__) < Version("0.22") and not torch.cuda.is_available():
        pytest.skip("this peft computes LoftQ only on a GPU")
    model, names = with_changed_base(tmp_path, init)
    assert_rows_equal(whole_rows(tmp_path, rows=ROWS, **names), exact_rows(model, ROWS), 1e-4)
    everything = list(model.requires_grad_().parameters())
    assert_rows_equal(
        whole_rows(tmp_path, rows=ROWS, params="full", **names), exact_rows(model, ROWS, everything), 1e-4
    )


def test_pissa_is_repeated_on_unrounded_weights_and_told_apart_by_its_fingerprint(tmp_path):
    model, names = with_changed_base(tmp_path, "pissa")
    loaded = named_weights(load_model(ModelOptions(dtype="bfloat16", device="cpu", **names)))
    for name, weight in named_weights(model).items():
        assert torch.equal(loaded[name], weight if "lora_" in name else weight.bfloat16()), name
    sources = {"live": {"model": model}, "float32": names, "bfloat16": names | {"dtype": "bfloat16"}}
    live, single, half = (
        gradattr.collect(data=ROWS, out=tmp_path / out, **options) for out, options in sources.items()
    )
    assert gradattr.score(live, single).shape == gradattr.score(single, half).shape == (3, 3)
    edit_json(tmp_path / "adapter/adapter_config.json", init_lora_weights=True)
    with pytest.raises(GradattrError, match="weights"):
        gradattr.score(single, gradattr.collect(data=ROWS, out=tmp_path / "plain", **names))


def test_a_model_that_is_to_be_sharded_is_not_rounded_to_its_checkpoint(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = with_lora(base, init_lora_weights="pissa", modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path / "adapter")
    loaded = named_weights(
        load_memory_mapped(ModelOptions(model=str(tmp_path / "base"), adapter=str(tmp_path / "adapter")))
    )
    assert all(torch.equal(loaded[name].float(), weight) for name, weight in named_weights(model).items())


@pytest.mark.parametrize("init", ["pissa_niter_4", "corda", "lora_ga", "invented_later"])
def test_a_change_to_the_base_that_loading_cannot_repeat(tmp_path, llama_folder, init):
    with_lora(tiny_model()).save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", init_lora_weights=init)
    with pytest.raises(GradattrError, match=init):
        whole_rows(tmp_path, llama_folder, ROWS, adapter=tmp_path / "adapter")


def test_pissa_on_a_quantized_base_is_refused(tmp_path):
    with pytest.raises(GradattrError, match="pissa.*quantized"):
        whole_rows(tmp_path, rows=ROWS, quantize="nf4", device="cpu", **with_changed_base(tmp_path, "pissa")[1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda tensors: {key.replace("layers.1.", "layers.7."): tensors[key] for key in tensors},
            r"layers\.1\..*layers\.7\.",
        ),
        (lambda tensors: tensors | {"base_model.model.model.norm.lora_A.weight": torch.ones(4, 32)}, "norm.lora_A"),
        (lambda tensors: {key: tensors[key] for key in tensors if "lm_head" not in key}, "lm_head"),
    ],
)
def test_an_adapter_must_fill_its_layers_and_nothing_else(tmp_path, llama_folder, edit, message):
    with_lora(tiny_model(), modules_to_save=["lm_head"]).save_pretrained(tmp_path / "adapter")
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", edit)
    with pytest.raises(GradattrError, match=message):
        whole_rows(tmp_path, llama_folder, ROWS, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    "config",
    [
        AdaLoraConfig(total_step=2),
        VBLoRAConfig(vector_length=8, num_vectors=4),
        VeraConfig(r=4, target_modules=["q_proj"], init_weights=False),
    ],
)
def test_other_kinds_of_adapter_load_whole(tmp_path, config):
    model = get_peft_model(tiny_model(), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    loaded = load_model(
        ModelOptions(model=save_tiny(tmp_path / "base"), adapter=str(tmp_path / "adapter"), device="cpu")
    )
    ids = torch.tensor([ROWS[0]["input_ids"]])
    assert torch.equal(loaded(ids).logits, model(ids).logits)
