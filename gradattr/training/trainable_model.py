"""The model as a run trains it, its loss, and its weights in a checkpoint."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights
from peft.utils.other import ModulesToSaveWrapper, set_additional_trainable_modules
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, softplus
from transformers.utils import logging

from gradattr.config.model import ModelOptions
from gradattr.config.train import TrainOptions
from gradattr.data import IGNORED, Batch
from gradattr.errors import GradattrError
from gradattr.gradients.attention import detect_large_attention_logits, keep_unfused
from gradattr.gradients.forward import LogitMask, probe_batch
from gradattr.models import (
    adapter_weights,
    attach_lora,
    canonical_name,
    enable_checkpointing,
    language_model,
    load_model,
)
from gradattr.models.adapters import read_adapter, set_adapter_weights
from gradattr.models.config import config_settings
from gradattr.models.load import load_config, random_model
from gradattr.models.names import input_embedding
from gradattr.models.parallel import blocks_of, full_tensor
from gradattr.models.ranks import Ranks
from gradattr.models.sharded import load_mapped, rebuild_buffers
from gradattr.models.state import adapter_off
from gradattr.utils.console import format_count, note

# The two layers whose outputs are added. Gemma 2 and OLMo 2 normalize them first, so their pair is tried first.
_BRANCHES = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("self_attn", "mlp"),
    ("attention", "mlp"),
    ("attn", "mlp"),
)


def build_model(options: TrainOptions, ranks: Ranks, checkpoint: Path | None) -> nn.Module:
    """Trained weights are float32 whatever --dtype is, since half precision would round small steps away.

    A whole model that is to be sharded comes as it was saved, and its engine casts it a part at a time.
    """
    sharded = ranks.mode in ("fsdp", "zero", "tp")
    loading = dataclasses.replace(options.loading, device="cpu" if sharded else str(ranks.device))
    if options.trains_adapter:
        model = _adapted(_loaded(loading), options, checkpoint)
    elif options.from_scratch and checkpoint is None:
        torch.manual_seed(options.seed)
        model = random_model(loading)
        _avoid_inexact_attention(model, loading)
    else:
        if checkpoint is not None:
            _require_same_config(loading, checkpoint)
        loading = dataclasses.replace(loading, model=str(checkpoint or loading.model), dtype="float32")
        model = _loaded(loading, mapped=sharded)
        if sharded:
            rebuild_buffers(model, loading, torch.float32)
    if loading.activation_checkpointing:
        enable_checkpointing(model)
    if options.residual_dropout:
        add_residual_dropout(model, options.residual_dropout, by_depth=options.dropout_by_depth)
    if options.compile:
        for block in blocks_of(model):
            block.compile(dynamic=True)
    return model.train()


def _require_same_config(loading: ModelOptions, checkpoint: Path) -> None:
    """A whole model resumes with the checkpoint's copy of it."""
    places = loading, dataclasses.replace(loading, model=str(checkpoint))
    start, saved = (config_settings(load_config(own).get_text_config(), training=True) for own in places)
    if key := next((key for key in start if saved.get(key, start[key]) != start[key]), None):
        raise GradattrError(
            f"{key} is {saved[key]!r} in {checkpoint / 'config.json'}, but {start[key]!r} for {loading.model}. "
            "Undo that edit, or add --overwrite to start again."
        )


def _loaded(loading: ModelOptions, *, mapped: bool = False) -> nn.Module:
    model = load_mapped(loading) if mapped else load_model(loading)
    _avoid_inexact_attention(model, loading)
    return model


def _avoid_inexact_attention(model: nn.Module, loading: ModelOptions) -> None:
    """The fused kernel gives wrong gradients at very large attention logits, so layers that have them do without it."""
    if loading.attention:
        return
    device = input_embedding(model).weight.device
    ids_ST = torch.from_numpy(probe_batch(model).ids_ST).to(device)
    # A model that its engine has yet to cast can have weights of several precisions.
    mixed = not loading.quantize and len({weight.dtype for weight in model.parameters()}) > 1
    set_dropout(model, False)
    with torch.no_grad(), torch.autocast(device.type, enabled=mixed), detect_large_attention_logits(model) as fragile:
        model(input_ids=ids_ST, use_cache=False)
    if fragile:
        note(f"Using unfused attention in {format_count(len(fragile), 'layer')} with very large logits.")
        keep_unfused(fragile)


def set_dropout(model: nn.Module, on: bool) -> None:
    model.train(on)
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            module.training = True  # its inference kernels would repack the weights for good


def weights_writer(model: Any, tokenizer: Any, options: TrainOptions, ranks: Ranks) -> Callable[[Path], None]:
    """A function that fills a folder for transformers or peft to load. Every rank calls it, and the first writes."""
    names = list(tensors := model.state_dict(keep_vars=True))
    extra = {}
    if options.trains_adapter:
        # A saved adapter may have brought its own embeddings, which must not be lost.
        brought = _brought_embeddings(model, options.loading.adapter)
        kept = {id(tensor) for tensor in (*adapter_weights(model).values(), *brought, *model.buffers())}
        names = [name for name in names if id(tensors[name]) in kept]
        extra["save_embedding_layers"] = bool(brought)

    def write(folder: Path) -> None:
        state = gathered_state(model, names, ranks)
        if not ranks.first:
            return
        shown = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            model.save_pretrained(folder, state_dict=state, **extra)
        finally:
            if shown:
                logging.enable_progress_bar()
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    return write


def gathered_state(model: nn.Module, names: list[str], ranks: Ranks) -> dict[str, torch.Tensor]:
    """Whole tensors on the first rank's CPU. Tied weights stay one tensor."""
    tensors = model.state_dict(keep_vars=True)
    copies = {}
    for identity, tensor in {id(tensors[name]): tensors[name] for name in names}.items():
        tensor = full_tensor(tensor)
        if ranks.first:
            copies[identity] = tensor.cpu()
    return {name: copies[id(tensors[name])] for name in names} if ranks.first else {}


def _adapted(model: Any, options: TrainOptions, checkpoint: Path | None) -> nn.Module:
    if options.loading.adapter is None:
        torch.manual_seed(options.seed)
        model = attach_lora(model, options.lora, options.seed, options.lora_dropout)
        if options.modules_to_save:
            _train_whole(model, options.modules_to_save)
    model.active_peft_config.base_model_name_or_path = options.loading.model
    model.active_peft_config.revision = options.loading.revision
    model.requires_grad_(False)
    for weight in adapter_weights(model).values():
        weight.data = weight.data.float()
        weight.requires_grad_()
    if checkpoint is not None:
        set_adapter_weights(model, read_adapter(str(checkpoint.absolute())).weights, str(checkpoint))
    return model


def _train_whole(model: Any, names: tuple[str, ...]) -> None:
    adapted = {name.partition(".lora_")[0] for name in adapter_weights(model)}
    config = model.active_peft_config
    config.modules_to_save = []
    layers = [(f".{canonical_name(path)}", layer) for path, layer in language_model(model).named_modules()]
    for name in names:
        chosen = [(path, layer) for path, layer in layers if path.endswith(f".{name}")]
        if not chosen:
            raise GradattrError(f"--modules-to-save names {name}, but this model has no such layer.")
        # Older peft takes any ending for a match, so that norm would mean input_layernorm too.
        is_plain = sum(path.endswith(name) for path, _ in layers) == len(chosen)
        config.modules_to_save += [name] if is_plain else sorted({path[1:] for path, _ in chosen})
        for path, layer in chosen:
            if any(f".{inner}.".startswith(f"{path}.") for inner in adapted):
                raise GradattrError(f"{name} is in --modules-to-save and under LoRA as well. Choose one.")
            if any(type(part).__module__.startswith("bitsandbytes") for part in layer.modules()):
                raise GradattrError(f"--modules-to-save names {name}, which is quantized and cannot be trained.")
    set_additional_trainable_modules(language_model(model), config, model.config, model.active_adapter)


def _brought_embeddings(model: Any, adapter: str | None) -> list[nn.Parameter]:
    if adapter is None:
        return []
    saved = {canonical_name(key) for key in load_peft_weights(adapter, device="cpu")}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    frozen = [layer.weight for layer in layers if not isinstance(layer, ModulesToSaveWrapper)]
    names = model.named_parameters(remove_duplicate=False)
    return frozen if any(canonical_name(n) in saved and any(p is w for w in frozen) for n, p in names) else []


def add_residual_dropout(model: nn.Module, rate: float, *, by_depth: bool) -> None:
    """Dropout on what each block adds to the residual stream, for models that have none of their own."""
    blocks = blocks_of(model)
    for depth, block in enumerate(blocks):
        children = dict(block.named_children())
        names = next((pair for pair in _BRANCHES if set(pair) <= children.keys()), None)
        if names is None:
            raise GradattrError(
                f"--residual-dropout cannot find the two branches of a {type(block).__name__}. "
                "Set the dropout in the model's config.json instead."
            )
        share = depth / (len(blocks) - 1) if by_depth and len(blocks) > 1 else 1
        for name in names:
            children[name].register_forward_hook(partial(_drop, rate * share))


def _drop(rate: float, layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (dropout(output[0], rate, layer.training), *output[1:])
    return dropout(output, rate, layer.training)


def masks_logits(model: nn.Module) -> bool:
    """Whether `logits_to_keep` takes a `LogitMask`, which spares the head its work at unlabelled positions."""
    code = inspect.unwrap(type(language_model(model)).forward).__code__
    # The two ways in which transformers' models apply it, newer and older.
    return "slice_logits_to_keep" in code.co_names or "slice_indices" in code.co_varnames


def summed_loss(forward: Callable[..., Any], batch: Batch, device: torch.device, *, masked: bool) -> Tensor:
    losses_N, labelled_ST = _token_losses(forward, batch, device, masked)
    return losses_N @ torch.from_numpy(batch.weights_S).to(device)[:, None].expand_as(labelled_ST)[labelled_ST]


def summed_dpo_loss(
    forward: Callable[..., Any], model: nn.Module, batch: Batch, device: torch.device, beta: float, *, masked: bool
) -> Tensor:
    """`forward` calls `model`, whose adapter is off for the reference."""

    def gaps() -> Tensor:
        losses_N, _ = _token_losses(forward, batch, device, masked)
        losses_S = torch.stack([own.sum() for own in losses_N.split((batch.next_ST != IGNORED).sum(1).tolist())])
        return losses_S[1::2] - losses_S[::2]

    with torch.no_grad(), adapter_off(model):
        reference_B = gaps()
    return softplus(-beta * (gaps() - reference_B)) @ torch.from_numpy(batch.weights_S[::2].copy()).to(device)


def _token_losses(
    forward: Callable[..., Any], batch: Batch, device: torch.device, masked: bool
) -> tuple[Tensor, Tensor]:
    ids_ST, next_ST = (torch.from_numpy(a).to(device) for a in (batch.ids_ST, batch.next_ST))
    labelled_ST = LogitMask.of(batch.next_ST != IGNORED, device)
    # Padding is on the right, where causal attention never looks, so no mask is needed.
    if masked:
        logits_NV = forward(input_ids=ids_ST, use_cache=False, logits_to_keep=labelled_ST).logits
    else:
        logits_NV = forward(input_ids=ids_ST, use_cache=False).logits[labelled_ST]
    return cross_entropy(logits_NV.float(), next_ST[labelled_ST], reduction="none"), labelled_ST
