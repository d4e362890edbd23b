"""Builds the model that the training loop trains, with its adapter, dropout and activation checkpointing."""

import dataclasses
import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import set_additional_trainable_modules
from torch import nn
from torch.nn.functional import dropout

from gradattr.config.model import ModelOptions
from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError
from gradattr.gradients.attention import detect_large_attention_logits, disable_fused_attention
from gradattr.gradients.forward import probe_batch
from gradattr.models import (
    adapter_weights,
    attach_lora,
    canonical_name,
    enable_checkpointing,
    language_model,
    load_model,
)
from gradattr.models.adapters import read_adapter, set_adapter_weights
from gradattr.models.distributed.parallelize import transformer_blocks
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import load_memory_mapped, rebuild_buffers
from gradattr.models.load import load_config, random_model
from gradattr.models.names import input_embedding
from gradattr.models.settings import config_settings
from gradattr.training.fp8 import convert_to_fp8
from gradattr.utils.console import format_count, note

# The names of the two layers whose outputs a block adds to the residual stream. Gemma 2 and OLMo 2 normalize those
# outputs before adding them, so their pair is tried first.
_RESIDUAL_BRANCHES = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("self_attn", "mlp"),
    ("attention", "mlp"),
    ("attn", "mlp"),
)


def build_model(options: TrainOptions, ranks: Ranks, checkpoint: Path | None) -> nn.Module:
    """Return the model in training mode, with the weights of `checkpoint` if there is one.

    Trainable weights are float32 whatever --dtype is, because half precision would round small updates away. The
    exception is a full model that will be sharded: it keeps its saved precision until its engine casts it, one block
    at a time.
    """
    is_sharded = ranks.mode in ("fsdp", "zero", "tp")
    loading = dataclasses.replace(options.loading, device="cpu" if is_sharded else str(ranks.device))
    if options.trains_adapter:
        model = load_model(loading)
        _avoid_inexact_attention(model, loading)
        model = _prepare_adapter(model, options, checkpoint)
    elif options.from_scratch and checkpoint is None:
        torch.manual_seed(options.seed)
        model = random_model(loading)
        _avoid_inexact_attention(model, loading)
    else:
        if checkpoint is not None:
            _check_same_config(loading, checkpoint)
        loading = dataclasses.replace(loading, model=str(checkpoint or loading.model), dtype="float32")
        model = load_memory_mapped(loading) if is_sharded else load_model(loading)
        _avoid_inexact_attention(model, loading)
        if is_sharded:
            rebuild_buffers(model, loading, torch.float32)
    if options.fp8:
        convert_to_fp8(model, ranks)
    if loading.activation_checkpointing:
        enable_checkpointing(model)
    if options.residual_dropout:
        add_residual_dropout(model, options.residual_dropout, by_depth=options.dropout_by_depth)
    if options.compile:
        for block in transformer_blocks(model):
            block.compile(dynamic=True)
    return model.train()


def set_dropout(model: nn.Module, on: bool) -> None:
    """Switch between training and evaluation mode, in a way that is safe for quantized layers."""
    model.train(on)
    for module in model.modules():
        if _is_quantized(module):
            module.training = True  # in evaluation mode, bitsandbytes would repack the weights permanently


def accepts_logit_mask(model: nn.Module) -> bool:
    """Return whether the model's `logits_to_keep` accepts a `LogitMask`, so that unlabelled positions skip the head."""
    code = inspect.unwrap(type(language_model(model)).forward).__code__
    # These are the newer and the older way in which transformers' models apply that argument.
    return "slice_logits_to_keep" in code.co_names or "slice_indices" in code.co_varnames


def add_residual_dropout(model: nn.Module, rate: float, *, by_depth: bool) -> None:
    """Apply dropout to what each block adds to the residual stream.

    With `by_depth`, the rate rises linearly from 0 in the first block to `rate` in the last.
    """
    blocks = transformer_blocks(model)
    for depth, block in enumerate(blocks):
        children = dict(block.named_children())
        names = next((pair for pair in _RESIDUAL_BRANCHES if set(pair) <= children.keys()), None)
        if names is None:
            raise GradattrError(
                f"--residual-dropout cannot find the attention and MLP layers of a {type(block).__name__}. "
                "Set the dropout in the model's config.json instead."
            )
        factor = depth / (len(blocks) - 1) if by_depth and len(blocks) > 1 else 1
        for name in names:
            children[name].register_forward_hook(partial(_dropout_hook, rate * factor))


def _dropout_hook(rate: float, layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (dropout(output[0], rate, layer.training), *output[1:])
    return dropout(output, rate, layer.training)


def _is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes")


def _check_same_config(loading: ModelOptions, checkpoint: Path) -> None:
    """Raise if the checkpoint's config.json, which a resumed full model is built from, differs from the model's."""
    saved_config = load_config(dataclasses.replace(loading, model=str(checkpoint)))
    saved = config_settings(saved_config.get_text_config(), training=True)
    original = config_settings(load_config(loading).get_text_config(), training=True)
    for key, value in original.items():
        if saved.get(key, value) != value:
            raise GradattrError(
                f"{key} is {saved[key]!r} in {checkpoint / 'config.json'}, but {value!r} for {loading.model}. "
                "Undo that edit, or add --overwrite to start again."
            )


def _avoid_inexact_attention(model: nn.Module, loading: ModelOptions) -> None:
    """Use unfused attention in layers with very large attention logits, where the fused kernel's gradient is wrong."""
    if loading.attention:
        return
    device = input_embedding(model).weight.device
    ids = torch.from_numpy(probe_batch(model).ids_ST).to(device)
    # A model that its engine has not cast yet can have weights of several precisions.
    is_mixed = not loading.quantize and len({weight.dtype for weight in model.parameters()}) > 1
    set_dropout(model, False)
    with torch.no_grad(), torch.autocast(device.type, enabled=is_mixed), detect_large_attention_logits(model) as layers:
        model(input_ids=ids, use_cache=False)
    if layers:
        note(f"Using unfused attention in {format_count(len(layers), 'layer')} with very large logits.")
        disable_fused_attention(layers)


def _prepare_adapter(model: Any, options: TrainOptions, checkpoint: Path | None) -> nn.Module:
    """Attach a new LoRA adapter unless one was loaded, and make only the adapter trainable."""
    if options.loading.adapter is None:
        torch.manual_seed(options.seed)
        model = attach_lora(model, options.lora, options.seed, options.lora_dropout)
        if options.modules_to_save:
            _add_modules_to_save(model, options.modules_to_save)
    model.active_peft_config.base_model_name_or_path = options.loading.model
    model.active_peft_config.revision = options.loading.revision
    model.requires_grad_(False)
    for weight in adapter_weights(model).values():
        weight.data = weight.data.float()
        weight.requires_grad_()
    if checkpoint is not None:
        set_adapter_weights(model, read_adapter(str(checkpoint.absolute())).weights, str(checkpoint))
    return model


def _add_modules_to_save(model: Any, names: tuple[str, ...]) -> None:
    """Give the adapter a fully trained copy of each layer that has one of these names."""
    lora_layers = {name.partition(".lora_")[0] for name in adapter_weights(model)}
    config = model.active_peft_config
    config.modules_to_save = []
    layers = [(f".{canonical_name(path)}", layer) for path, layer in language_model(model).named_modules()]
    for name in names:
        chosen = [(path, layer) for path, layer in layers if path.endswith(f".{name}")]
        if not chosen:
            raise GradattrError(f"--modules-to-save names {name}, but this model has no such layer.")
        for path, layer in chosen:
            if any(f".{lora_layer}.".startswith(f"{path}.") for lora_layer in lora_layers):
                raise GradattrError(f"{name} is in --modules-to-save and also has LoRA weights. Choose one of the two.")
            if any(map(_is_quantized, layer.modules())):
                raise GradattrError(f"--modules-to-save names {name}, which is quantized and cannot be trained.")
        # Older peft matches any suffix, so "norm" would also select input_layernorm. Full paths prevent that.
        is_ambiguous = sum(path.endswith(name) for path, _ in layers) > len(chosen)
        config.modules_to_save += sorted({path[1:] for path, _ in chosen}) if is_ambiguous else [name]
    set_additional_trainable_modules(language_model(model), config, model.config, model.active_adapter)
