"""Runs a model on fixed tokens, for the probe that a store's header keeps of each checkpoint."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from gradattr.collection.backend import longest_batched
from gradattr.collection.model import LoadedModel, load_transform, open_model
from gradattr.collection.spec import GradientSpec
from gradattr.gradients.attention import without_cudnn_attention
from gradattr.gradients.forward import Forward, LogitMask, find_forward
from gradattr.gradients.logits import calls_for_logits
from gradattr.models.config import config_settings, flattened, foreign_hooks, has_own_code
from gradattr.models.memory import is_out_of_memory, upload
from gradattr.models.names import input_embedding, text_config
from gradattr.models.ranks import Ranks
from gradattr.models.state import wrapped_forward
from gradattr.store import Checkpoint, Header, Probe, changed_settings, probe_positions

SHORTEST = 16
_LOGITS_KEPT = 4


def take_probe(model: LoadedModel, forward: Forward, longest: int, others: Sequence[Header] = ()) -> Probe:
    """For rows of up to `longest` tokens. It will be compared with the probes in `others`."""
    config, embedding = text_config(model.module), input_embedding(model.module)
    collected = any(weight is embedding.weight for weight in model.selection.parameters.values())
    probe = Probe(
        config=dict(flattened(config_settings(config))) | {"hooks": foreign_hooks(model.module)},
        transformers=transformers.__version__,
        live=model.live or has_own_code(config),
        attention=getattr(config, "_attn_implementation", None),
        dtype=model.dtype,
        tolerance=rounding_tolerance(model),
        padding=embedding.padding_idx if collected else None,
        longest=longest,
        tokens=0,
        logits=[],
    )
    # After a change of settings the logits must repeat, which in half precision takes the very same length.
    earlier = [item.probe for header in others for item in header.checkpoints if item.probe]
    longest = max([1, longest, *(item.longest for item in earlier if changed_settings(item, probe))])
    longest = min(longest, getattr(config, "max_position_embeddings", None) or longest)
    tokens = int(min(longest, max(SHORTEST, longest_batched(model)[0])))
    while (logits := _logits(forward, tokens, embedding.num_embeddings)) is None:
        tokens //= 2
    return replace(probe, longest=longest, tokens=tokens, logits=logits)


def probed_checkpoint(spec: GradientSpec, ranks: Ranks, longest: int) -> Checkpoint:
    """One of a series, which is loaded only for this."""
    with open_model(spec, ranks) as model:
        with without_cudnn_attention(model.device):
            forward = find_forward(model.module, model.device, ranks)
        probe = take_probe(model, forward, longest, list(spec.stores.values()))
        return model.checkpoint_with(load_transform(spec, model, ranks), probe)


def rounding_tolerance(model: LoadedModel) -> float:
    """How far results may be, as a share of their size, from the same model's in other batches or on another device."""
    if model.dtype not in ("float32", "float64") or "quantize" in model.checkpoint.variant:
        return 0.25
    return 1e-3 if model.device.type == "cpu" else 0.02  # a GPU may multiply in TF32


def _logits(forward: Forward, tokens: int, vocabulary: int) -> list[list[float]] | None:
    """None if so many tokens do not fit. Which tokens, and which logits, is part of the store's format."""
    places_T, positions = np.arange(tokens), probe_positions(tokens)
    ids_ST = upload(((7919 * places_T**2 + 104_729 * places_T + 11) % vocabulary)[None], forward.device)
    calls, kept = calls_for_logits(forward, len(positions)), []
    try:
        with (
            torch.no_grad(),
            without_cudnn_attention(forward.device),
            forward.own_attention(tokens),
            _first_output_repeated(forward.backbone) if forward.backbone and calls > 1 else nullcontext(),
        ):
            for own in np.array_split(positions, calls):
                logits_LV = forward.logits(ids_ST, LogitMask.of(np.isin(places_T, own)[None], forward.device)).float()
                step = max(1, logits_LV.shape[1] // (_LOGITS_KEPT + 1))
                kept.append(logits_LV[:, step::step][:, :_LOGITS_KEPT] - logits_LV.mean(1, keepdim=True))
                del logits_LV
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or forward.sharded or tokens == 1:
            raise
        return None
    return [[float(f"{value:.7g}") for value in row] for row in torch.cat(kept).nan_to_num(0, 0, 0).tolist()]


def _first_output_repeated(module: nn.Module) -> AbstractContextManager[Any]:
    outputs: list[Any] = []

    def forward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(run(*args, **kwargs))
        return outputs[0]

    return wrapped_forward(module, forward)
