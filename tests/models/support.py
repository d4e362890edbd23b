"""Tiny multimodal models, and edits of saved files."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from gradattr.config.model import LoraOptions
from gradattr.models import attach_lora
from tests.tiny import VOCABULARY

TEXT = {"vocab_size": VOCABULARY + 1, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 2}
_VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 4, "patch_size": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 1}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_PARTS = {
    "gemma3": ({}, _VISION),
    "llava": ({"model_type": "llama"}, _VISION | {"model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral"}, _VISION | {"model_type": "pixtral"}),
    "qwen3_5": (_HYBRID, {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "patch_size": 2}),
}


def multimodal_model(family, **text):
    settings, vision = _PARTS[family]
    extra = {"mm_tokens_per_image": 1} if family == "gemma3" else {}
    config = AutoConfig.for_model(family, text_config=TEXT | settings | text, vision_config=dict(vision), **extra)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def edit_tensors(path, edit):
    save_file({key: value.clone() for key, value in edit(load_file(path)).items()}, path, {"format": "pt"})


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def without_zero_columns(rows):
    return rows[:, np.abs(rows).max(axis=0) > 0]


def with_fresh_adapter(model, seed=0, **options):
    """Attach the adapter that `collect(params="lora")` uses, and leave it on so that autograd can run on it."""
    return attach_lora(model, LoraOptions(**options), seed).eval()


def record_calls(monkeypatch, owner, name):
    """Return a list that gains the arguments of each call of `owner.name`."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls
