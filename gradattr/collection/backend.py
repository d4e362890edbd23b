"""Chooses how the collector computes a batch: with fused blocks, with hooks on each layer, or with plain autograd.

The user is told when a model needs one of the slower ways.
"""

import math
import re
from dataclasses import replace

import torch

from gradattr.collection.loaded_model import LoadedModel
from gradattr.collection.spec import GradientSpec
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled, detect_large_attention_logits
from gradattr.gradients.forward import ForwardPass, find_forward
from gradattr.gradients.fused_llama import fuse_blocks, not_fused_note
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.gradients.layer_map import LayerMap, map_layers
from gradattr.gradients.objectives import CrossEntropy, CustomLoss
from gradattr.gradients.per_example import PerExampleGradients
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.memory import is_out_of_memory
from gradattr.models.names import text_config
from gradattr.utils.console import format_count, note

Backend = PerExampleGradients | HiddenStates


def choose_backend(spec: GradientSpec, model: LoadedModel, ranks: Ranks, *, plain_autograd: bool) -> Backend:
    """Try the model on a few tokens, and return the fastest backend that is exact for it."""
    if model.device.type not in ("cpu", "cuda"):
        raise GradattrError(
            f"The model is on {model.device}, and gradattr runs on cpu and cuda. Move it to one of those."
        )
    longest, cause = longest_batched(model)
    backend: Backend
    try:
        with cudnn_attention_disabled(model.device):
            forward = _checked_forward(spec, model, ranks)
            if spec.gradient.features == "gradient":
                backend = _gradient_backend(spec, model, forward, plain_autograd)
            else:
                width = HiddenStates.states(forward, torch.zeros(1, 1, dtype=torch.long)).shape[-1]
                backend = HiddenStates(forward, width, spec.gradient.features)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise GradattrError(
            "Out of memory on a few tokens: the model's weights leave no room to compute. "
            "Free some memory, or spread the model over more GPUs with --parallel fsdp."
        ) from None
    if cause is not None:
        subject = f"Rows of over {longest:,} tokens" if longest else "Rows"
        note(f"{subject} are run whole and one at a time, since {cause} would make each depend on its batch.")
    if forward.backbone is None or not forward.masks_logits:
        note("This model cannot compute its logits in parts, so long rows need more memory than usual.")
    return backend


def longest_batched(model: LoadedModel) -> tuple[float, str | None]:
    """Return the most tokens that a row can have before its result depends on its batch, and the cause."""
    if model.checkpoint.variant.get("quantize") == "int8" and model.device.type == "cuda":
        return 0, "int8's choice of outlier columns"
    config = text_config(model.module)
    rope = getattr(config, "rope_parameters", None) or {}
    limits: list[tuple[float, str | None]] = [(math.inf, None)]
    # Some models have settings for each type of layer.
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") == "longrope":
            limits.append((settings.get("original_max_position_embeddings", 0), "longrope RoPE scaling"))
        elif settings.get("rope_type") == "dynamic":
            limits.append((config.max_position_embeddings - 1, "dynamic RoPE scaling"))
    return min(limits, key=lambda limit: limit[0])


def _checked_forward(spec: GradientSpec, model: LoadedModel, ranks: Ranks) -> ForwardPass:
    """Find the model's forward pass, and avoid fused attention in layers where its gradients are inaccurate."""
    with detect_large_attention_logits(model.module) as fragile:
        forward = find_forward(model.module, model.device, ranks)
    if not fragile or spec.gradient.features != "gradient":
        return forward
    problem = f"The attention logits are very large in {format_count(len(fragile), 'layer')}"
    if spec.loading.attention == "sdpa":
        note(f"{problem}, so the fused kernel's gradients may be inaccurate. Remove --attention sdpa to avoid it.")
        return forward
    note(f"{problem}, so the fused kernel would be inaccurate and is not used there. Long rows need more memory.")
    return replace(forward, fragile=tuple(fragile))


def _gradient_backend(
    spec: GradientSpec, model: LoadedModel, forward: ForwardPass, plain_autograd: bool
) -> PerExampleGradients:
    selection, fused = model.selection, None
    # The collector loads any other objective later.
    objective = CrossEntropy() if spec.loss_fn is None else CustomLoss(spec.loss_fn)
    if objective.needs_autograd or plain_autograd:
        reasons = dict.fromkeys(selection.shapes, objective.needs_autograd or "--plain-autograd was given")
        layer_map = LayerMap(replace(forward, window=None), [], frozenset(), reasons)
    else:
        layer_map = map_layers(forward, selection)
    if layer_map.autograd_parameters and forward.sharded:
        raise GradattrError(
            f"{_autograd_message(layer_map.autograd_parameters)} Sharded ranks would average it over different rows. "
            "Use --parallel ddp, or leave these parameters out with --params."
        )
    if unreached := list(dict.fromkeys(layer_map.unreached.values())):
        count = format_count(len(unreached), "parameter")
        note(f"Text inputs do not use {count}, such as {unreached[0]}, so their gradient is 0.")
    if layer_map.autograd_parameters:
        note(
            f"{_autograd_message(layer_map.autograd_parameters)} Rows are run one at a time, which is exact but slower."
        )
    elif isinstance(stack := fuse_blocks(layer_map, selection), str):
        note(not_fused_note(stack))
    else:
        fused = stack
    float16 = model.dtype == "float16" or forward.dtype == torch.float16
    return PerExampleGradients(layer_map, selection, objective, float16, fused)


def _autograd_message(autograd_parameters: dict[str, str]) -> str:
    """Say which parameters need plain autograd and why. The same parameter in each layer is listed once."""
    kinds = {re.sub(r"\.\d+\.", ".N.", name): reason for name, reason in autograd_parameters.items()}
    examples = "; ".join(f"{name} ({reason})" for name, reason in list(kinds.items())[:3])
    more = f"; and {len(kinds) - 3} more kinds" if len(kinds) > 3 else ""
    return f"Plain autograd is needed for {format_count(len(autograd_parameters), 'parameter')}: {examples}{more}."
