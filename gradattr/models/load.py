"""Loads a model from a Hub name or a folder, and chooses the device and the precision that it runs in.

`load_model` is the entry point. Pass the options through `resolve_names` first, which finds an adapter's base.
"""

import dataclasses
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.adapters import load_adapter, read_adapter
from gradattr.models.checkpoint import wrap_load_errors
from gradattr.models.memory import is_out_of_memory
from gradattr.models.multimodal import saved_on_multimodal_class
from gradattr.models.names import named_weights
from gradattr.models.quantization import (
    bitsandbytes_config,
    check_passes_gradients,
    is_dequantized,
    request_dequantization,
)
from gradattr.models.resolve import training_settings
from gradattr.models.saved_weights import compute_dtype, main_dtype, original_values
from gradattr.utils.console import note


def choose_device(name: str | None) -> torch.device:
    """Return the device that --device names. The default is the current GPU, or the CPU if there is none."""
    if name is None:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise GradattrError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise GradattrError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices.")
    return device


def default_dtype(options: ModelOptions) -> str:
    """Return the default for --dtype: the checkpoint's half precision if the GPU supports it, otherwise float32."""
    device = choose_device(options.device)
    if device.type != "cuda":
        return "float32"
    config = load_config(options)
    saved = config.dtype or config.get_text_config().dtype or main_dtype(options)
    # `gradattr train` always saves float32 weights, so its record says which precision it computed in.
    dtype = training_settings(options.model).get("dtype") or str(saved).removeprefix("torch.")
    # Never replace bfloat16 with float16: models that were trained in bfloat16 overflow in it.
    if dtype == "float16" or (dtype == "bfloat16" and _has_bfloat16(device)):
        return dtype
    return "float32"


def with_default_dtype(options: ModelOptions) -> ModelOptions:
    """Fill in --dtype for a model that is loaded by name, and tell a GPU user which precision was chosen."""
    if options.dtype is not None or not isinstance(options.model, str):
        return options
    dtype = default_dtype(options)
    if dtype != "float32":
        note(f"Computing in {dtype}, as the checkpoint was saved. --dtype float32 is more accurate, but much slower.")
    elif choose_device(options.device).type == "cuda":
        note("Computing in float32, since the checkpoint is not in a half precision that this GPU supports.")
    return dataclasses.replace(options, dtype=dtype)  # type: ignore[arg-type]


def load_config(options: ModelOptions) -> Any:
    """Load the model's transformers config, with --rope-scaling applied."""
    with wrap_load_errors("model", options.model):
        config = AutoConfig.from_pretrained(
            options.model, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    if options.rope_scaling is not None:
        text_config = config.get_text_config()
        rope = getattr(text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("default", "linear"):
            cause = f"already has {rope['rope_type']} scaling" if "rope_type" in rope else "has no single RoPE setting"
            raise GradattrError(f"--rope-scaling cannot be used: {options.model} {cause}.")
        text_config.rope_parameters = rope | {"rope_type": "linear", "factor": float(options.rope_scaling)}
        if rope["rope_type"] == "default":
            text_config.max_position_embeddings = int(text_config.max_position_embeddings * options.rope_scaling)
    return config


def model_class(options: ModelOptions, config: Any) -> Any:
    """Return the Auto class that loads the checkpoint.

    That is the causal class, unless the family has only a multimodal class or the adapter was trained on that one.
    """
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING or (remote and options.trust_remote_code):
        return AutoModelForCausalLM
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM if config.is_encoder_decoder else AutoModelForMultimodalLM
    on_multimodal = options.adapter is not None and saved_on_multimodal_class(read_adapter(options.adapter).weights)
    return AutoModelForMultimodalLM if on_multimodal else AutoModelForCausalLM


def load_model(options: ModelOptions, *, as_saved: bool = False) -> nn.Module:
    """Load the model with its adapter, on its device, in eval mode.

    With `as_saved`, each weight keeps the dtype of its file and stays memory-mapped, for a caller that casts it
    later.
    """
    with wrap_out_of_memory(options):
        model = load_base(options, as_saved=as_saved)
        if options.adapter is not None:
            model = load_adapter(model, options, as_saved=as_saved)
        return model.eval()


def load_base(options: ModelOptions, *, as_saved: bool) -> Any:
    """Load the model without its adapter, but in the class that the adapter needs."""
    if not as_saved or is_dequantized(load_config(options)):
        return _from_pretrained(options, compute_dtype(options))
    model = _from_pretrained(options, main_dtype(options))
    if getattr(model, "is_quantized", False):
        raise GradattrError(f"{options.model} is quantized, so it cannot be sharded. Use --parallel ddp.")
    weights = named_weights(model)
    for name, value in original_values(model, options).items():
        if value is None:
            return _from_pretrained(options, torch.float32)
        weights[name].data = value
    return model


def random_model(options: ModelOptions) -> nn.Module:
    """Build the model from its config with new float32 weights, drawn from torch's random state."""
    extra = {"attn_implementation": options.attention} if options.attention else {}
    config = load_config(options)
    with wrap_out_of_memory(options), wrap_load_errors("model", options.model):
        model = model_class(options, config).from_config(
            config, dtype=torch.float32, trust_remote_code=options.trust_remote_code, **extra
        )
        return model.to(options.device)


@contextmanager
def wrap_out_of_memory(options: ModelOptions) -> Iterator[None]:
    """Turn running out of memory while loading into a GradattrError that lists the options that would help."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise GradattrError(
            f"{options.model} does not fit in memory in {options.quantize or options.dtype or 'float32'}. Make it "
            "smaller with --dtype bfloat16, or with --quantize nf4 and --params lora (existing results then need "
            "--overwrite or a new --out). Or use more RAM, or several GPUs by torchrun with --parallel fsdp."
        ) from None


def _from_pretrained(options: ModelOptions, dtype: torch.dtype) -> Any:
    """Call `from_pretrained`, and refuse a result that has random weights or cannot pass gradients."""
    device, config = choose_device(options.device), load_config(options)
    extra: dict[str, Any] = {"attn_implementation": options.attention} if options.attention else {}
    dequantized = is_dequantized(config)
    if options.quantize:
        extra["quantization_config"] = bitsandbytes_config(options.quantize, dtype)
    with wrap_load_errors("model", options.model), _reraise_hidden_out_of_memory():
        request_dequantization(config, options.model, options.quantize)
        model, info = model_class(options, config).from_pretrained(
            options.model,
            revision=options.revision,
            config=config,
            dtype=dtype,
            device_map={"": device} if device.type != "cpu" or options.quantize else None,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **extra,
        )
    if info["missing_keys"]:
        raise GradattrError(
            f"{options.model} has no weights for {', '.join(sorted(info['missing_keys'])[:3])}, which would be "
            "random. Is it a complete causal language model?"
        )
    weights = model.state_dict().keys()
    for key in sorted(info["unexpected_keys"]):
        if key.endswith(("weight_scale", "weight_scale_inv")) and key.rpartition("_scale")[0] in weights:
            raise GradattrError(
                f"{options.model} holds scales such as {key}, but its config.json does not say how it is quantized. "
                "Use the checkpoint from which it was quantized."
            )
    check_passes_gradients(model, options.model)
    # Older versions of transformers dequantize MXFP4 to bfloat16, whichever precision was asked for.
    if dequantized:
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(dtype)
    return model


@contextmanager
def _reraise_hidden_out_of_memory() -> Iterator[None]:
    """Recover an out-of-memory error that occurred while transformers was fusing expert weights.

    transformers keeps only the text of such an error, in a local variable, and raises a generic one later.
    """
    try:
        yield
    except RuntimeError as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for message in getattr(frame.f_locals.get("loading_info"), "conversion_errors", {}).values():
                if is_out_of_memory(cause := RuntimeError(message)):
                    raise cause from error
        raise


def _has_bfloat16(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
