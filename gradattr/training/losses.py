"""The losses that the training loop minimizes: cross-entropy and DPO.

Shape suffixes: B is a row, S a sequence (a preference pair has two), T a position, N a labelled token of the batch,
and V the vocabulary. `forward` runs the model. With `mask_logits`, it computes logits only at labelled positions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from gradattr.data import IGNORED, Batch
from gradattr.gradients.forward import LogitMask
from gradattr.models.state import adapter_disabled


def summed_loss(forward: Callable[..., Any], batch: Batch, device: torch.device, mask_logits: bool) -> Tensor:
    """Return the sum of the tokens' cross-entropies, each multiplied by the weight of its sequence."""
    losses_N, labelled_ST = token_losses(forward, batch, device, mask_logits)
    weights_ST = torch.from_numpy(batch.weights_S).to(device)[:, None].expand_as(labelled_ST)
    return losses_N @ weights_ST[labelled_ST]


def summed_dpo_loss(
    forward: Callable[..., Any], model: nn.Module, batch: Batch, device: torch.device, beta: float, mask_logits: bool
) -> Tensor:
    """Return the weighted sum of the pairs' DPO losses. The reference is `model` with its adapter disabled."""
    label_counts = (batch.next_ST != IGNORED).sum(1).tolist()

    def margins() -> Tensor:
        """Return log p(chosen) - log p(rejected) for each pair. The two alternate in the batch."""
        losses_N, _ = token_losses(forward, batch, device, mask_logits)
        losses_S = torch.stack([losses.sum() for losses in losses_N.split(label_counts)])
        return losses_S[1::2] - losses_S[::2]

    with torch.no_grad(), adapter_disabled(model):
        reference_B = margins()
    weights_B = torch.from_numpy(batch.weights_S[::2].copy()).to(device)
    return softplus(-beta * (margins() - reference_B)) @ weights_B


def token_losses(
    forward: Callable[..., Any], batch: Batch, device: torch.device, mask_logits: bool
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy of each labelled token, and the mask of their positions."""
    ids_ST = torch.from_numpy(batch.ids_ST).to(device)
    next_ST = torch.from_numpy(batch.next_ST).to(device)
    labelled_ST = LogitMask.of(batch.next_ST != IGNORED, device)
    # Padding is on the right, where causal attention never looks, so no attention mask is needed.
    if mask_logits:
        logits_NV = forward(input_ids=ids_ST, use_cache=False, logits_to_keep=labelled_ST).logits
    else:
        logits_NV = forward(input_ids=ids_ST, use_cache=False).logits[labelled_ST]
    return cross_entropy(logits_NV.float(), next_ST[labelled_ST], reduction="none"), labelled_ST
