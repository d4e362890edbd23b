"""Fingerprints of saved models: of the files' values, once a run, and matching those of the first release."""

import numpy as np
import pytest
import torch
import xxhash
from peft import PeftModel
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import gradattr
from gradattr import GradattrError
from gradattr.config.model import ModelOptions
from gradattr.models import fingerprint, load_model
from gradattr.models.fingerprint import CheckpointHasher, tensor_digest
from tests.exact import with_lora
from tests.models.support import edit_json, edit_tensors, record_calls
from tests.tiny import VOCABULARY, save_tiny, tiny_model, token_rows

ROWS = token_rows(3)


def save_mixed(folder, family="llama", wide="norm", **settings):
    """bfloat16, but for some weights, as checkpoints of hybrid models are."""
    save_tiny(folder, family, **settings)
    edit_tensors(
        folder / "model.safetensors", lambda tensors: {k: v if wide in k else v.bfloat16() for k, v in tensors.items()}
    )
    edit_json(folder / "config.json", dtype="bfloat16")
    return folder


def identity(folder, model, **options):
    out = folder / f"store{len(list(folder.iterdir()))}"
    checkpoint = gradattr.collect(model, ROWS[:1], out=out, proj_dim=4, device="cpu", **options).header.checkpoints[0]
    return checkpoint.weights, checkpoint.adapter


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_digest_is_of_the_shape_and_the_float32_bytes(dtype):
    tensor = torch.randn(1100, 1001, generator=torch.Generator().manual_seed(0)).to(dtype).T
    expected = xxhash.xxh3_128_hexdigest(b"(1001, 1100)" + tensor.float().numpy().tobytes())
    assert tensor_digest(tensor) == expected


def test_mixed_precisions_and_whole_layers_hash_alike_in_every_dtype_with_one_load(tmp_path, monkeypatch):
    base = save_mixed(tmp_path / "base", tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model = with_lora(model, modules_to_save=["post_attention_layernorm"])
    model.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=True)
    expected, loads = identity(tmp_path, model), record_calls(monkeypatch, LlamaForCausalLM, "post_init")
    settings = [{"dtype": dtype} for dtype in ("float32", "bfloat16", "float16")] + [{"quantize": "int8"}]
    assert [identity(tmp_path, base, adapter=adapter, **options) for options in settings] == [expected] * 4
    assert len(loads) == 4


def test_a_tied_head_is_found_under_the_name_of_the_embedding(tmp_path, llama_folder):
    model = with_lora(AutoModelForCausalLM.from_pretrained(llama_folder), modules_to_save=["embed_tokens"])
    model.save_pretrained(tmp_path / "adapter")
    assert identity(tmp_path, llama_folder, adapter=tmp_path / "adapter", dtype="bfloat16") == identity(tmp_path, model)


def test_experts_that_are_fused_and_rounded_on_loading(tmp_path):
    base = save_mixed(tmp_path / "base", "mixtral", "experts", num_local_experts=2)
    expected = identity(tmp_path, AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32))
    assert identity(tmp_path, base, dtype="bfloat16") == expected


@pytest.mark.parametrize("like", [False, True])
def test_a_store_with_the_hashes_of_rounded_weights_resumes_and_compares(tmp_path, like):
    """The first release hashed a model given by name as a live one is still hashed."""
    base = save_mixed(tmp_path / "base")
    with_lora(tiny_model(), modules_to_save=["lm_head"]).save_pretrained(adapter := tmp_path / "adapter")
    live = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    first = gradattr.collect(live, ROWS[:2], out=tmp_path / "old", proj_dim=64).header.checkpoints[0]
    options = {"adapter": adapter, "dtype": "bfloat16", "device": "cpu", "proj_dim": 64}
    old = gradattr.collect(base, ROWS, out=tmp_path / "old", **options)
    new = gradattr.collect(base, ROWS, out=tmp_path / "new", like=old if like else None, **options)
    second = new.header.checkpoints[0]
    assert (second.weights == first.weights, second.adapter == first.adapter) == (like, like)
    for pair in ((old, new), (new, old)):
        assert np.diag(gradattr.score(*pair)) == pytest.approx(1, abs=0.01)


def test_checkpoints_that_round_alike_are_still_told_apart(tmp_path):
    bases = [save_mixed(tmp_path / name) for name in "ab"]
    nudged = lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1e-6}  # noqa: E731
    edit_tensors(bases[1] / "model.safetensors", nudged)
    stores = [gradattr.collect(base, ROWS, out=base / "s", dtype="bfloat16", proj_dim=4) for base in bases]
    assert len({str(store.header.settings["aliases"].values()) for store in stores}) == 1
    with pytest.raises(GradattrError, match="weights"):
        gradattr.score(*stores)


@pytest.mark.parametrize("params", ["lora", "full"])
def test_a_series_hashes_each_weight_once(tmp_path, llama_folder, monkeypatch, params):
    saved = gradattr.train(model=llama_folder, data=ROWS, out=tmp_path / "run", params=params, epochs=2)
    hashed = record_calls(monkeypatch, fingerprint, "tensor_digest")
    gradattr.collect(data=ROWS, checkpoints=tmp_path / "run", out=tmp_path / "s", proj_dim=4)
    base = len(list(tiny_model(tie_word_embeddings=True).parameters()))
    assert len(saved) == 2 and len(hashed) == (base + 2 * 8 if params == "lora" else 2 * base)


def test_a_file_that_is_replaced_within_a_run_is_hashed_again(tmp_path):
    options, cache, hashes = ModelOptions(model=str(tmp_path), device="cpu"), {}, []
    for seed in (0, 1, 0):
        save_tiny(tmp_path, seed=seed)
        hashes.append(CheckpointHasher(options, cache, sharded=False).fingerprints(load_model(options)).weights)
    assert hashes[0] == hashes[2] != hashes[1]
