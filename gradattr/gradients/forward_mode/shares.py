"""Splits the derivative of any objective along one tangent over the tokens, with the forward-mode pass.

Shape suffixes: B rows, S sequences, T positions, N the batch's labeled positions, L those of one part, V vocabulary.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.data import IGNORED, Batch
from gradattr.errors import GradattrError
from gradattr.gradients.forward import ForwardPass, LogitMask
from gradattr.gradients.forward_mode.dual_weights import DualWeights, Tensors
from gradattr.gradients.forward_mode.slopes import ForwardModePass, forward_mode
from gradattr.gradients.logits import logit_parts
from gradattr.gradients.objectives import CustomLoss, Direction, Dpo, Objective, decoder, decoder_blocks
from gradattr.models.memory import upload
from gradattr.models.state import wrapped_forward


def objective_slopes(
    forward: ForwardPass, batch: Batch, tangents: Mapping[str, Tensor], objective: Objective
) -> tuple[Tensor, Tensor]:
    """Return each row's objective, and each labeled token's share of the derivative of its row's objective.

    Each of `tangents` has the shape [1, *shape]. A row's shares add up to the product of its gradient with them.
    """
    if isinstance(objective, CustomLoss):
        raise GradattrError("A loss_fn gives one number for each row, which cannot be split over its tokens.")
    objective = objective.for_batch(forward, batch)
    with forward_mode(forward, batch):
        if isinstance(objective, Direction):
            values_N, slopes_N = _direction_slopes(forward, batch, tangents, objective)
        else:
            values_N, slopes_N = _slopes_from_logits(forward, batch, tangents, objective)
    device, sequences_N = slopes_N.device, upload(np.nonzero(batch.next_ST != IGNORED)[0], slopes_N.device)
    weights_S = upload(batch.weights_S, device).double()
    values_S = torch.zeros_like(weights_S).index_add_(0, sequences_N, values_N.double())
    values_B = (values_S * weights_S).view(len(batch.rows_B), -1).sum(1)
    if isinstance(objective, Dpo) and batch.sequences_per_row == 2:
        assert objective.reference_S is not None
        with torch.enable_grad():
            losses_B, factors_S = objective.pair_losses(objective.reference_S.to(device) - values_S, batch)
        values_B, weights_S = losses_B * weights_S[::2], weights_S * factors_S
    return values_B, (slopes_N * weights_S[sequences_N]).float()


def _slopes_from_logits(
    forward: ForwardPass, batch: Batch, tangents: Mapping[str, Tensor], objective: Objective
) -> tuple[Tensor, Tensor]:
    run, values, slopes = ForwardModePass(forward, batch, tangents), [], []
    # A reference model supplies its logits in these same parts.
    for start, stop in pairwise(np.cumsum([0, *map(len, logit_parts(forward, batch))])):
        objective.before_logits()
        logits_LV, tangent_1LV, labels_L = run.logits(slice(start, stop))
        ones_L = torch.ones_like(labels_L, dtype=torch.float32)
        values_L, gradient_LV = objective.per_token(logits_LV.float(), labels_L, ones_L)
        values.append(values_L)
        slopes.append(gradient_LV.mul_(tangent_1LV[0]).sum(1))
    return torch.cat(values), torch.cat(slopes)


def _direction_slopes(
    forward: ForwardPass, batch: Batch, tangents: Mapping[str, Tensor], objective: Direction
) -> tuple[Tensor, Tensor]:
    blocks, weights = decoder_blocks(forward), DualWeights(forward, tangents)
    ids_ST = upload(batch.ids_ST, forward.device)
    positions_N = upload(np.flatnonzero(batch.next_ST != IGNORED) + 1, forward.device)
    is_last, hidden_states = objective.layer == len(blocks), list[Tensor]()

    def keep(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = run(*args, **kwargs)
        hidden_states.append(output.last_hidden_state if is_last else args[0] if args else kwargs["hidden_states"])
        return output

    def values(_: Tensors) -> Tensor:
        module = decoder(forward) if is_last else blocks[objective.layer]
        with wrapped_forward(module, keep):
            forward.logits(ids_ST, LogitMask.at(np.zeros(1, int), ids_ST))
        hidden_NF = hidden_states[0].flatten(0, 1)[positions_N.to(hidden_states[0].device)].float()
        return -(hidden_NF * objective.vector_F.to(hidden_NF.device)).sum(1)

    values_N, slopes_1N = weights.push(values, weights.values)
    return values_N, weights.unscaled(slopes_1N)[0]
