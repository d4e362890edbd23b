"""Copying a model's weights to the first rank while it trains, and saving that copy for transformers or peft."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.utils import logging

from gradattr.models.ranks import Ranks
from gradattr.models.sharded import fsdp1_units, gather_weight, reshard

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


@contextmanager
def unflattened(root: nn.Module) -> Iterator[None]:
    """Within this, a model under FSDP1 has its parameters under their own names and shapes."""
    with FullyShardedDataParallel.summon_full_params(root, writeback=False) if fsdp1_units(root) else nullcontext():
        yield


def copy_weights(model: Any, ranks: Ranks) -> dict[str, Tensor]:
    """All that `save_weights` needs, on the first rank. Every rank must call this.

    Trainable weights are copied to the CPU, and frozen ones are left where they are. Tied weights stay one tensor.
    """
    if fsdp1_units(model):
        tensors = dict(model.named_parameters(remove_duplicate=False))
    else:
        reshard(model)
        tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        # peft also saves the embeddings if they were resized or have an adapter.
        embeddings = [layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
        adapter = f".{model.active_adapter}"
        tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.requires_grad or adapter in name or any(tensor is embedding for embedding in embeddings)
        }
    copies = {}
    for identity, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        values = gather_weight(tensor)
        if ranks.first:
            is_view = not tensor.requires_grad and type(tensor) is nn.Parameter and not hasattr(tensor, "ds_id")
            copies[identity] = values if is_view and not fsdp1_units(model) else values.to("cpu", copy=True)
    return {_WRAPPERS.sub("", name): copies[id(tensor)] for name, tensor in tensors.items()} if ranks.first else {}


def save_weights(folder: Path, model: Any, weights: dict[str, Tensor], tokenizer: Any) -> None:
    """On the first rank alone."""
    adapter = model.active_adapter if isinstance(model, PeftModel) else None
    bars_are_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model.save_pretrained(folder, state_dict=weights, **({"selected_adapters": [adapter]} if adapter else {}))
    finally:
        if bars_are_shown:
            logging.enable_progress_bar()
    if adapter and (subfolder := folder / adapter).is_dir():  # peft gives any but the default adapter a folder
        for path in list(subfolder.iterdir()):
            path.rename(folder / path.name)
        subfolder.rmdir()
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
