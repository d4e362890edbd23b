"""Makes sure that a quantized model gives exact gradients, for the code that loads models.

A gradient must pass backward through every layer, and many quantized kernels have no backward pass. So a checkpoint
is dequantized where transformers can do that, and refused if its kernels would block the gradient.
"""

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
    """Return the `quantization_config` for --quantize."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise GradattrError("--quantize needs bitsandbytes: pip install bitsandbytes")
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=dtype)


def is_dequantized(config: Any) -> bool:
    """Return whether a checkpoint with this config is quantized on disk and is loaded as plain weights."""
    return _saved_quantization(config).get("quant_method") in _DEQUANTIZED


def _saved_quantization(config: Any) -> dict[str, Any]:
    """Return the checkpoint's quantization settings, which a multimodal model may keep in its text config."""
    candidates = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, candidates), {})


def request_dequantization(config: Any, name: str, quantize: str | None) -> None:
    """Edit the config so that the checkpoint is dequantized if possible. Raise if it cannot give exact gradients."""
    settings = _saved_quantization(config)
    method = settings.get("quant_method")
    if settings and not AutoHfQuantizer.supports_quant_method(settings):
        # transformers would load the rounded weights without their scales.
        raise GradattrError(f"{name} is quantized by {method}, which transformers cannot read. {_REMEDY}")
    if quantize and method not in (None, "bitsandbytes"):
        raise GradattrError(f"{name} is already quantized by {method}. Leave out --quantize.")
    if method == "compressed-tensors":
        groups = (settings.get("config_groups") or {}).values()
        quantizes_activations = any(
            group.get("input_activations") or group.get("output_activations") for group in groups
        )
        if quantizes_activations or settings.get("kv_cache_scheme"):
            raise GradattrError(f"{name} quantizes its activations, so it has no exact gradient. {_REMEDY}")
    if method in _DEQUANTIZED:
        settings["dequantize"] = True


def check_passes_gradients(model: Any, name: str) -> None:
    """Raise if a loaded model runs quantized kernels that do not pass exact gradients."""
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
