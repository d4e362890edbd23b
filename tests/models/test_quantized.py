"""Checkpoints that are quantized on disk give the gradient of what they stand for, or are refused."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.quantizers import AutoHfQuantizer

import gradattr
from gradattr import GradattrError
from gradattr.config.model import ModelOptions
from gradattr.models.distributed.sharded import load_memory_mapped
from tests.exact import assert_rows_equal, exact_rows, whole_rows
from tests.models.support import edit_json, edit_tensors
from tests.tiny import save_tiny, tiny_model, token_rows

ROWS = token_rows(3)


def save_fp8(folder):
    """Returns the model that the files stand for."""
    model = tiny_model()
    model.save_pretrained(folder)
    quantized = {}
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            scales = torch.rand(len(weight) // 16, weight.shape[1] // 16) / 100 + 0.002
            spread = torch.kron(scales, torch.ones(16, 16))
            quantized |= {name: (weight.data / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            weight.data = quantized[name].float() * spread
    edit_tensors(folder / "model.safetensors", lambda held: held | quantized)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return model


def save_mxfp4(folder):
    model = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2, intermediate_size=32)
    model.save_pretrained(folder)
    levels, packed = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            codes = torch.randint(16, (len(weight), weight.shape[2], 1, 32), dtype=torch.uint8)
            packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            packed[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
            weight.data = (torch.cat([levels, -levels])[codes.long()] / 32).flatten(2).transpose(1, 2).contiguous()
    edit_tensors(folder / "model.safetensors", lambda held: {k: v for k, v in held.items() if v.ndim < 3} | packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


@pytest.mark.parametrize("save", [save_fp8, save_mxfp4])
def test_a_quantized_checkpoint_is_dequantized_even_where_its_kernels_would_run(tmp_path, monkeypatch, save):
    torch.manual_seed(0)
    model = save(base := tmp_path / "base")
    settings = json.loads((base / "config.json").read_text())["quantization_config"]
    quantizer = type(AutoHfQuantizer.from_config(settings))
    # This is where transformers falls back to dequantizing, if it finds no GPU.
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    assert_rows_equal(whole_rows(tmp_path, base, ROWS, dtype="float32"), exact_rows(model, ROWS), 1e-4)
    stores = [gradattr.collect(base, ROWS, out=tmp_path / dtype, dtype=dtype) for dtype in ("float32", "bfloat16")]
    assert np.diag(gradattr.score(*stores)) == pytest.approx(1, abs=0.05)
    with pytest.raises(GradattrError, match="quantize="):
        whole_rows(tmp_path, base, ROWS, quantize="nf4", params="lora")


@pytest.mark.parametrize(("settings", "message"), [({"quant_method": "other"}, "other"), (None, "weight_scale_inv")])
def test_quantized_weights_never_load_without_their_scales(tmp_path, settings, message):
    save_fp8(tmp_path / "base")
    edit_json(tmp_path / "base/config.json", quantization_config=settings)
    with pytest.raises(GradattrError, match=message):
        whole_rows(tmp_path, tmp_path / "base", ROWS)


def test_a_live_model_on_quantized_kernels_is_refused(tmp_path):
    model = tiny_model()
    model.hf_quantizer = AutoHfQuantizer.from_config(FineGrainedFP8Config())
    with pytest.raises(GradattrError, match="fp8.*dequantize=True"):
        whole_rows(tmp_path, model, ROWS)


def test_a_checkpoint_saved_by_bitsandbytes_stays_quantized_and_is_not_sharded(tmp_path):
    base = save_tiny(tmp_path / "plain", hidden_size=64, intermediate_size=128, head_dim=16)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    model.save_pretrained(saved := tmp_path / "saved")
    options = {"params": "lora", "device": "cpu"}
    expected = whole_rows(tmp_path, base, ROWS, quantize="nf4", **options)
    assert_rows_equal(whole_rows(tmp_path, saved, ROWS, **options), expected)
    with pytest.raises(GradattrError, match="--parallel ddp"):
        load_memory_mapped(ModelOptions(model=str(saved)))
