"""Names the entries of torchtune's recipe_state.pt, for `state_dict.py`.

torchtune trains its own model classes and converts the weights to transformers' layout on export. It does not
convert the optimizer state, so its names, its order of parameters and its order of rows are translated here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.gradients.optimizer_state.numbered import name_by_order, short_name
from gradattr.models import adapter_weights, language_model, named_weights
from gradattr.models.distributed.sharded import full_shape

FILE = "recipe_state.pt"

# In these families torchtune keeps each RoPE pair of q_proj's and k_proj's rows adjacent, and reorders them on export.
_INTERLEAVED = ("llama", "mistral")
# In these it does not reorder them.
_AS_EXPORTED = ("qwen2",)
# torchtune's word for each part of a transformers name.
_PARTS = {
    "embed_tokens": "tok_embeddings",
    "self_attn": "attn",
    "o_proj": "output_proj",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "input_layernorm": "sa_norm",
    "post_attention_layernorm": "mlp_norm",
    "lm_head": "output",
    "lora_A": "lora_a",
    "lora_B": "lora_b",
}
_REMEDY = "Warm up with `gradattr train`, or use another --transform."


def is_recipe_state(saved: Any) -> bool:
    """Return whether a loaded checkpoint was saved by a torchtune recipe."""
    return isinstance(saved, dict) and {"epochs_run", "total_epochs"} <= saved.keys()


def name_entries(
    groups: list[list[Entry]], keys: list[Any], model: nn.Module, wanted: Sequence[str]
) -> dict[str, Entry]:
    """Return the entries by canonical name. `keys` are names in distributed recipes, and numbers in the others."""
    config, adapter = language_model(model).config, adapter_weights(model)
    if any("magnitude" in name for name in adapter):
        raise GradattrError(f"torchtune's state for DoRA cannot be read. {_REMEDY}")
    if not adapter and config.model_type not in _INTERLEAVED + _AS_EXPORTED:
        raise GradattrError(
            f"torchtune's state for all weights of a {config.model_type} model cannot be read. {_REMEDY}"
        )
    shapes = {name: full_shape(weight) for name, weight in (adapter or named_weights(model)).items()}
    if all(isinstance(key, str) for key in keys):
        saved = dict(zip(map(short_name, keys), (entry for group in groups for entry in group), strict=True))
        named = {name: saved[_torchtune_name(name)] for name in shapes if _torchtune_name(name) in saved}
    else:
        # Its LoRA recipes give the optimizer the frozen weights too.
        with_moments = [[entry for entry in group if entry.shape is not None] for group in groups]
        inferred = name_by_order(with_moments, {name: shapes[name] for name in _torchtune_order(list(shapes))}, wanted)
        if inferred is None:
            raise GradattrError(
                "its numbered parameters do not fit the model's shapes in torchtune's order. "
                "Use the model or adapter that was saved with this state."
            )
        named = inferred
    for name in wanted:
        if name not in named or {"q_proj", "k_proj"}.isdisjoint(name.split(".")) or ".lora_A." in name:
            continue
        if config.model_type in _INTERLEAVED and name.endswith(".weight"):
            head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            named[name] = replace(
                named[name], rows=torch.arange(shapes[name][0]).view(-1, head_dim // 2, 2).mT.flatten()
            )
        elif adapter or config.model_type not in _AS_EXPORTED:
            raise GradattrError(
                f"torchtune may reorder the rows of {name} on export, and for a {config.model_type} model gradattr "
                f"cannot do the same to its moments. Leave q_proj and k_proj out with --params. {_REMEDY}"
            )
    return named


def _torchtune_name(name: str) -> str:
    renamed = ".".join(_PARTS.get(part, part) for part in short_name(name).split("."))
    return renamed.replace("norm.weight", "norm.scale")


def _torchtune_order(names: list[str]) -> list[str]:
    """Sort the names into torchtune's order, in which an MLP's layers are gate, down, up."""
    mlp_starts: dict[str, int] = {}
    for position, name in enumerate(names):
        mlp_starts.setdefault(name.partition(".mlp.")[0], position)
    return sorted(names, key=lambda name: (mlp_starts[name.partition(".mlp.")[0]], ".mlp.up_proj." in name))
