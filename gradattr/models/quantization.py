"""Quantized weights. A gradient must pass through every layer, and many quantized kernels pass none."""

import importlib.util
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from gradattr.errors import GradattrError

# transformers can dequantize these while it loads them.
_DEQUANTIZED = ("mxfp4", "fp8", "mxfp8", "metal", "compressed-tensors")
_REMEDY = "Use the checkpoint from which it was quantized, with --quantize nf4 if memory is short."


def bitsandbytes_config(kind: str, dtype: torch.dtype) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise GradattrError("--quantize needs bitsandbytes: pip install bitsandbytes")
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=dtype)


def is_dequantized(config: Any) -> bool:
    """Whether a checkpoint with this configuration is quantized on disk, and loads as plain weights."""
    return saved_quantization(config).get("quant_method") in _DEQUANTIZED


def saved_quantization(config: Any) -> dict[str, Any]:
    own = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, own), {})


def ask_for_gradients(config: Any, name: str, quantize: str | None) -> None:
    """Edit a quantized checkpoint's configuration so that it is dequantized where it can be."""
    settings = saved_quantization(config)
    method = settings.get("quant_method")
    if settings and not AutoHfQuantizer.supports_quant_method(settings):
        # transformers would load the rounded weights without their scales.
        raise GradattrError(f"{name} is quantized by {method}, which transformers cannot read. {_REMEDY}")
    if quantize and method not in (None, "bitsandbytes"):
        raise GradattrError(f"{name} is already quantized by {method}. Leave out --quantize.")
    if method == "compressed-tensors":
        groups = (settings.get("config_groups") or {}).values()
        rounded = any(group.get("input_activations") or group.get("output_activations") for group in groups)
        if rounded or settings.get("kv_cache_scheme"):
            raise GradattrError(f"{name} quantizes its activations, so it has no exact gradient. {_REMEDY}")
    if method in _DEQUANTIZED:
        settings["dequantize"] = True


def require_gradients(model: Any, name: str) -> None:
    """For a loaded model, the caller's too."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or getattr(quantizer.quantization_config, "dequantize", False):
        return
    method = quantizer.quantization_config.quant_method
    method = getattr(method, "value", method)
    if method in _DEQUANTIZED:
        raise GradattrError(
            f"{name} runs {method} kernels, which give no exact gradient. Pass its name or folder, or load it with "
            "dequantize=True in its quantization_config."
        )
    if not quantizer.is_trainable:
        raise GradattrError(f"{name} is quantized by {method}, whose layers pass no gradient back. {_REMEDY}")
