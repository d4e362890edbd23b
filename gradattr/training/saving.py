"""Saves a model's weights during training, in a folder that transformers or peft can load.

Checkpoints and the run record both use it. Saving has two steps: every rank calls `copy_weights`, which gathers
sharded weights on the first rank, and the first rank passes the copy to `save_weights`, at once or later.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel, load_peft_weights
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from gradattr.models import canonical_name
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.sharded import fsdp1_units, gather_weight, reshard
from gradattr.utils.console import quiet_libraries

_WRAPPER_PREFIX = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def unflatten_fsdp1(root: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which a model under FSDP1 has its parameters under their usual names and shapes."""
    return FullyShardedDataParallel.summon_full_params(root, writeback=False) if fsdp1_units(root) else nullcontext()


def copy_weights(model: Any, ranks: Ranks) -> dict[str, Tensor]:
    """Return the state dict to save on the first rank, and an empty one on the others. Every rank must call this.

    Weights that can change are copied to the CPU, and frozen ones stay where they are. Tied weights stay one tensor.
    """
    is_fsdp1 = bool(fsdp1_units(model))
    if is_fsdp1:
        tensors = dict(model.named_parameters(remove_duplicate=False))
    else:
        reshard(model)
        tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        # peft also saves the embeddings if they were resized or have an adapter.
        embeddings = {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
        tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.requires_grad or f".{model.active_adapter}" in name or id(tensor) in embeddings
        }

    copies = {}
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    for key, tensor in distinct.items():
        values = gather_weight(tensor)
        if ranks.first:
            is_plain = type(tensor) is nn.Parameter and not hasattr(tensor, "ds_id") and not is_fsdp1
            copies[key] = values if is_plain and not tensor.requires_grad else values.to("cpu", copy=True)
    if not ranks.first:
        return {}
    return {_WRAPPER_PREFIX.sub("", name): copies[id(tensor)] for name, tensor in tensors.items()}


def save_weights(
    folder: Path, model: Any, weights: dict[str, Tensor], tokenizer: Any, save_embeddings: bool | None = None
) -> None:
    """Write `weights`, the model's configuration and the tokenizer to `folder`.

    `save_embeddings` says whether an adapter is saved with the base model's embeddings. By default peft decides.
    """
    adapter = model.active_adapter if isinstance(model, PeftModel) else None
    peft_options: dict[str, Any] = {}
    if adapter:
        peft_options["selected_adapters"] = [adapter]
        peft_options["save_embedding_layers"] = "auto" if save_embeddings is None else save_embeddings
    with quiet_libraries():
        model.save_pretrained(folder, state_dict=weights, **peft_options)
    if adapter and (folder / adapter).is_dir():  # peft puts any adapter but "default" in a subfolder
        for path in list((folder / adapter).iterdir()):
            path.rename(folder / path.name)
        (folder / adapter).rmdir()
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)


def adapter_has_embeddings(model: Any, adapter: str | None) -> bool:
    """Return whether the saved `adapter` that `model` was loaded with replaced the base model's frozen embeddings."""
    if adapter is None:
        return False
    saved_names = {canonical_name(key) for key in load_peft_weights(adapter, device="cpu")}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings = {id(layer.weight) for layer in layers if not isinstance(layer, ModulesToSaveWrapper)}
    weights = model.named_parameters(remove_duplicate=False)
    return any(id(weight) in embeddings and canonical_name(name) in saved_names for name, weight in weights)
