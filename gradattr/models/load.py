"""Models and tokenizers from hub names and folders, and the precision that they run in."""

import dataclasses
import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
)

from gradattr.config.declare import flag, validate_options
from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.adapters import attach_saved, read_adapter
from gradattr.models.checkpoint import (
    adapter_folder,
    checkpoint_of,
    commit_of,
    find_file,
    is_hub_name,
    lost_values,
    main_dtype,
    wrap_load_errors,
)
from gradattr.models.memory import is_out_of_memory
from gradattr.models.multimodal import saved_on_multimodal_class
from gradattr.models.names import named_weights
from gradattr.models.quantization import ask_for_gradients, bitsandbytes_config, is_dequantized, require_gradients
from gradattr.utils.console import note


def resolve_names(options: ModelOptions, *, quantize_as_trained: bool = False) -> ModelOptions:
    """Split an adapter given as the model into adapter and base, and find the base of an adapter given alone.

    A revision that is given, or that the adapter names for its base, becomes a commit. With `quantize_as_trained`, an
    adapter that `train` made on a quantized base is put on such a base again.
    """
    model, adapter, revision = _inner_adapter(options.model), _inner_adapter(options.adapter), options.revision
    if isinstance(model, str) and find_file(model, "adapter_config.json") and not find_file(model, "config.json"):
        if adapter is not None:
            raise GradattrError(f"--model {model} is itself an adapter. Name its base model instead.")
        model, adapter = None, model
    if adapter is not None and (model is None or is_hub_name(model)):
        with wrap_load_errors("adapter", adapter):
            config = PeftConfig.from_pretrained(adapter)
        if model is None:
            if not (model := config.base_model_name_or_path):
                raise GradattrError(f"The adapter {adapter} does not name its base model. Give it with --model.")
            note(f"Using the adapter {adapter} on its base model, {model}.")
        has_revision = config.revision and config.revision != "unsloth"  # which writes its own name in that field
        if revision is None and has_revision and is_hub_name(model) and model == config.base_model_name_or_path:
            if not find_file(model, "config.json", config.revision):
                raise GradattrError(
                    f"{adapter} was trained on the revision {config.revision} of {model}, which was not found. "
                    "Choose the version of the base model with --revision."
                )
            revision = config.revision
    if revision is not None:
        if not is_hub_name(model):
            raise GradattrError("--revision chooses a version of a model on the hub, and --model is not a hub name.")
        revision = commit_of(model, revision)
    options = dataclasses.replace(options, model=model, adapter=adapter, revision=revision)
    return _as_trained(options, ("rope_scaling", "quantize") if quantize_as_trained else ("rope_scaling",))


def _inner_adapter(name: Any) -> Any:
    """The subfolder, if `name` is a checkpoint that keeps its adapter in one."""
    found = adapter_folder(name) if isinstance(name, str) else None
    return name if found is None or found == Path(name) else str(found)


def training_settings(folder: str) -> dict[str, Any]:
    """The options that `train` recorded with a checkpoint, if it is one."""
    record = Path(folder, "checkpoint.json")
    if not record.is_file():
        return {}
    try:
        settings = json.loads(record.read_bytes()).get("settings", {})
        return validate_options(ModelOptions, {key: settings.get(key) for key in ("rope_scaling", "quantize", "dtype")})
    except (OSError, ValueError, AttributeError, RecursionError):
        raise GradattrError(f"{record} is damaged. Remove it, and give the model's options yourself.") from None


def _as_trained(options: ModelOptions, inherited: tuple[str, ...]) -> ModelOptions:
    """An adapter's own files do not say how its base was loaded, but the record that `train` leaves with it does."""
    if options.adapter is None or not isinstance(options.model, str):
        return options
    trained = training_settings(options.adapter)
    for key, value in trained.items():
        if key in inherited and getattr(options, key) is None:
            note(f"Using {flag(key)} {value}, as when {options.adapter} was trained.")
            options = dataclasses.replace(options, **{key: value})
        elif key != "dtype" and getattr(options, key) != value:
            note(f"{options.adapter} was trained with {flag(key)} {value}, which this run does not use.")
    return options


def choose_device(name: str | None) -> torch.device:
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
    """For a model given by name: on CUDA the checkpoint's own half precision, and otherwise float32."""
    device = choose_device(options.device)
    if device.type != "cuda":
        return "float32"
    own = _own_dtype(options)
    # float16 is no stand-in for bfloat16: models that were trained in the latter overflow in it.
    return own if own == "float16" or (own == "bfloat16" and _has_bfloat16(device)) else "float32"


def with_default_dtype(options: ModelOptions) -> ModelOptions:
    if options.dtype is not None or not isinstance(options.model, str):
        return options
    dtype = default_dtype(options)
    if dtype != "float32":
        note(f"Computing in {dtype}, the checkpoint's own precision. --dtype float32 is closer, and much slower.")
    elif choose_device(options.device).type == "cuda":
        note("Computing in float32, since the checkpoint has no half precision that this GPU has. See --dtype.")
    return dataclasses.replace(options, dtype=dtype)  # type: ignore[arg-type]


def load_config(options: ModelOptions) -> Any:
    with wrap_load_errors("model", options.model):
        config = AutoConfig.from_pretrained(
            options.model, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    if options.rope_scaling is not None:
        text = config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("default", "linear"):
            cause = f"already has {rope['rope_type']} scaling" if "rope_type" in rope else "has no single RoPE setting"
            raise GradattrError(f"--rope-scaling cannot be used: {options.model} {cause}.")
        text.rope_parameters = rope | {"rope_type": "linear", "factor": float(options.rope_scaling)}
        if rope["rope_type"] == "default":
            text.max_position_embeddings = int(text.max_position_embeddings * options.rope_scaling)
    return config


def model_class(options: ModelOptions, config: Any) -> Any:
    """The Auto class that loads the checkpoint: the causal one, unless there is none or the adapter was not on it."""
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING or (remote and options.trust_remote_code):
        return AutoModelForCausalLM
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM if config.is_encoder_decoder else AutoModelForMultimodalLM
    on_whole = options.adapter is not None and saved_on_multimodal_class(read_adapter(options.adapter).weights)
    return AutoModelForMultimodalLM if on_whole else AutoModelForCausalLM


def load_tokenizer(options: ModelOptions) -> Any:
    """The tokenizer given, else the adapter's, else the model's; None if neither has one."""
    if options.tokenizer is not None and not isinstance(options.tokenizer, str):
        if not hasattr(options.tokenizer, "get_added_vocab"):
            kind = type(options.tokenizer).__name__
            raise GradattrError(f"tokenizer must be a name, a folder or a transformers tokenizer, not {kind}.")
        return options.tokenizer
    name = options.tokenizer
    if name is None:
        checkpoint = options.adapter and str(checkpoint_of(options.adapter))
        homes = (options.adapter, checkpoint, getattr(options.model, "name_or_path", options.model))
        name = next((home for home in homes if isinstance(home, str) and home and _has_tokenizer(home, options)), None)
        if name is None:
            return None
    with wrap_load_errors("tokenizer", name):
        # transformers would build an empty tokenizer from a model's config alone.
        if Path(name).is_dir() and not _has_tokenizer(name, options):
            raise GradattrError(f"--tokenizer {name} holds no tokenizer files.")
        revision = _revision_of(name, options)
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=options.trust_remote_code)


def load_model(options: ModelOptions, *, as_saved: bool = False) -> nn.Module:
    """The model with its adapter, on its device, in eval mode.

    `as_saved` keeps each weight in its file's precision, as a view of that file, for a caller who casts it later.
    """
    with wrap_out_of_memory(options):
        model = load_base(options, as_saved=as_saved)
        if options.adapter is not None:
            model = attach_saved(model, options, as_saved=as_saved)
        return model.eval()


def load_base(options: ModelOptions, *, as_saved: bool) -> Any:
    """Without its adapter, but in the class that the adapter needs."""
    if not as_saved or is_dequantized(load_config(options)):
        return _pretrained(options, getattr(torch, options.dtype or "float32"))
    model = _pretrained(options, main_dtype(options))
    if getattr(model, "is_quantized", False):
        raise GradattrError(f"{options.model} is quantized, so it cannot be sharded. Use --parallel ddp.")
    weights = named_weights(model)
    for name, value in lost_values(model, options).items():
        if value is None:
            return _pretrained(options, torch.float32)
        weights[name].data = value
    return model


def random_model(options: ModelOptions) -> nn.Module:
    """Fresh float32 weights for the model's configuration, drawn from torch's random state."""
    extra = {"attn_implementation": options.attention} if options.attention else {}
    config = load_config(options)
    with wrap_out_of_memory(options), wrap_load_errors("model", options.model):
        model = model_class(options, config).from_config(
            config, dtype=torch.float32, trust_remote_code=options.trust_remote_code, **extra
        )
        return model.to(options.device)


@contextmanager
def wrap_out_of_memory(options: ModelOptions) -> Iterator[None]:
    """Running out of memory while weights are loaded becomes one message, with the ways that are left."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        dtype, ways = options.dtype or "float32", []
        if dtype == "float32":
            ways.append("--dtype bfloat16 (with --overwrite or another --out, if float32 results are there)")
        if not options.quantize:
            ways.append("--quantize nf4 with --params lora (for new results, too)")
        on_gpu = isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error)
        if on_gpu:
            ways.append("several GPUs, by torchrun with --parallel fsdp and no --quantize")
        ways.append("a larger GPU" if on_gpu else "more RAM, or fewer ranks on this machine")
        place = "the GPU's memory" if on_gpu else "main memory"
        raise GradattrError(
            f"{options.model} does not fit in {place} in {options.quantize or dtype}. Use {'; or '.join(ways)}."
        ) from None


def _pretrained(options: ModelOptions, dtype: torch.dtype) -> Any:
    device, config = choose_device(options.device), load_config(options)
    extra: dict[str, Any] = {"attn_implementation": options.attention} if options.attention else {}
    dequantized = is_dequantized(config)
    if options.quantize:
        extra["quantization_config"] = bitsandbytes_config(options.quantize, dtype)
    with wrap_load_errors("model", options.model), _conversion_faults():
        ask_for_gradients(config, options.model, options.quantize)
        model, report = model_class(options, config).from_pretrained(
            options.model,
            revision=options.revision,
            config=config,
            dtype=dtype,
            device_map={"": device} if device.type != "cpu" or options.quantize else None,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **extra,
        )
    if report["missing_keys"]:
        raise GradattrError(
            f"{options.model} has no weights for {', '.join(sorted(report['missing_keys'])[:3])}, which would be "
            "random. Is it a whole causal language model?"
        )
    weights = model.state_dict().keys()
    for key in sorted(report["unexpected_keys"]):
        if key.endswith(("weight_scale", "weight_scale_inv")) and key.rpartition("_scale")[0] in weights:
            raise GradattrError(
                f"{options.model} holds scales such as {key}, but its config.json does not say how it is quantized. "
                "Use the checkpoint from which it was quantized."
            )
    require_gradients(model, options.model)
    # Older versions of transformers dequantize MXFP4 to bfloat16, whichever precision was asked for.
    for weight in model.parameters() if dequantized else ():
        if weight.dtype == torch.bfloat16:
            weight.data = weight.data.to(dtype)
    return model


@contextmanager
def _conversion_faults() -> Iterator[None]:
    """transformers keeps only the text of an error that arose as it fused experts, and raises a general one later."""
    try:
        yield
    except RuntimeError as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for text in getattr(frame.f_locals.get("loading_info"), "conversion_errors", {}).values():
                if is_out_of_memory(cause := RuntimeError(text)):
                    raise cause from error
        raise


def _revision_of(home: str, options: ModelOptions) -> str | None:
    return options.revision if home == options.model else None


def _has_tokenizer(home: str, options: ModelOptions) -> bool:
    files = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
    return any(find_file(home, file, _revision_of(home, options)) for file in files)


def _own_dtype(options: ModelOptions) -> str:
    config = load_config(options)
    saved = config.dtype or config.get_text_config().dtype or main_dtype(options)
    # `train` saves float32 weights, whichever precision it computed in.
    return training_settings(options.model).get("dtype") or str(saved).removeprefix("torch.")


def _has_bfloat16(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
