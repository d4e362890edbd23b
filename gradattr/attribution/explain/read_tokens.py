"""Splits a row's score by the position at which each token is read, for score_split.py.

A layer's weight gradient is a sum of one term for each position, made from the layer's input and output gradient there.
Multiplying each term with the target's vector gives that position's share.

Tensor names end in their shape: S is sequences, T is positions, L is all tokens, B is rows, M is output features and N
is input features.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.data import IGNORED, Batch
from gradattr.gradients.capture import HookedLayer
from gradattr.gradients.forward import LogitMask
from gradattr.gradients.layer_map import LayerMap
from gradattr.gradients.pieces import Dense, Factors, GradientPiece, RoutedFactors
from gradattr.gradients.rules import bias_piece

_PROBED_WIDTHS = (2, 3)  # the sequence lengths that `find_token_axes` tries


class SharesByPosition:
    """Receives each layer's inputs and output gradients during one row's backward pass, and sums their shares.

    `axes` comes from `find_token_axes`. `target` has the part of the targets' vector for each parameter. The
    result is `shares_ST`, and `unplaced` for layers whose output has no axis of tokens.
    """

    def __init__(self, axes: dict[str, int], target: dict[str, Tensor]) -> None:
        self._axes, self._target = axes, target

    def start(self, batch: Batch) -> None:
        self._labelled = np.flatnonzero(batch.next_ST != IGNORED)
        self.shares_ST = np.zeros(batch.ids_ST.shape)
        self.unplaced = 0.0
        self._logit_counts: Sequence[int] = ()
        self._earlier_logits = 0

    def add_tokens(self, hooked: HookedLayer, logits_per_row: Sequence[int], x: Tensor, g: Tensor) -> None:
        """Add the shares of one layer, given its input `x` and the gradient `g` of its output."""
        # Logits may be computed in several calls of the model. A new list of counts marks the start of a new call.
        if hooked.layout == "labelled" and logits_per_row is not self._logit_counts:
            self._earlier_logits += sum(self._logit_counts)
            self._logit_counts = logits_per_row
        # Treat each token as a separate row, so that the layer's gradient rule does not sum over the tokens.
        features = x.shape[-1:] if x.is_floating_point() else ()
        x_L1N, g_L1M = x.reshape(-1, 1, *features), g.float().reshape(-1, 1, g.shape[-1])
        for attribute, name in hooked.names.items():
            piece = hooked.rule(hooked.layer, x_L1N, g_L1M) if attribute == "weight" else bias_piece(g_L1M)
            shares = _token_products(piece, self._target[name].to(g.device)).cpu().double().numpy()
            self._add_at_positions(hooked, shares.reshape(g.shape[:-1]))

    def add_routed(self, name: str, piece: Factors | RoutedFactors) -> None:
        """Add the shares of a mixture-of-experts parameter, summed over the experts that each token was routed to."""
        by_token = type(piece)(*(tensor.transpose(0, 1) for tensor in piece))
        shares = _token_products(by_token, self._target[name].to(piece.left_BTM.device)).cpu().double().numpy()
        self.shares_ST += shares.reshape(len(self.shares_ST), -1, len(self.shares_ST[0])).sum(1)

    def _add_at_positions(self, hooked: HookedLayer, shares: np.ndarray) -> None:
        if hooked.layout == "labelled":
            self.shares_ST.flat[self._labelled[self._earlier_logits :][: len(shares)]] += shares
        elif hooked.layout == "flat":
            self.shares_ST += shares.reshape(self.shares_ST.shape)
        elif hooked.path in self._axes:
            self.shares_ST += np.moveaxis(shares, self._axes[hooked.path], 1).reshape(*self.shares_ST.shape, -1).sum(2)
        else:
            self.unplaced += float(shares.sum())


def find_token_axes(layer_map: LayerMap) -> dict[str, int]:
    """For each layer, return the axis of its output that runs over the tokens, if it has one.

    It is not always the second axis: some norms see [sequences, heads, tokens, features]. A row may have as many tokens
    as the model has heads, so this runs the model on two lengths and sees which axis follows them.
    """
    matching_axes: dict[str, list[set[int]]] = defaultdict(list)

    def record(hooked: HookedLayer, width: int, layer: Any, args: Any, output: Tensor) -> None:
        matching_axes[hooked.path].append({axis for axis, size in enumerate(output.shape[:-1]) if size == width})

    for width in _PROBED_WIDTHS:
        with ExitStack() as hooks, torch.no_grad():
            for hooked in layer_map.hooked_layers:
                hooks.enter_context(hooked.layer.register_forward_hook(partial(record, hooked, width)))
            ids_ST = torch.zeros(1, width, dtype=torch.long, device=layer_map.forward.device)
            layer_map.forward.logits(ids_ST, LogitMask.of(np.ones((1, width), bool), ids_ST.device))
    common = {path: set.intersection(*seen) for path, seen in matching_axes.items()}
    return {path: axes.pop() for path, axes in common.items() if len(axes) == 1}


def _token_products(piece: GradientPiece, vector: Tensor) -> Tensor:
    """Return the product of `vector` with each row of a gradient piece that has one token in each row."""
    if isinstance(piece, Dense):
        return piece.gradient_BMN.flatten(1) @ vector.flatten()
    if isinstance(piece, Factors):
        return ((piece.right_BTN[:, 0].float() @ vector.T) * piece.left_BTM[:, 0]).sum(1)
    if isinstance(piece, RoutedFactors):
        shares = vector.new_zeros(len(piece.experts_BT))
        for expert, matrix in enumerate(vector):
            is_routed_here = piece.experts_BT[:, 0] == expert
            shares[is_routed_here] = _token_products(
                Factors(piece.left_BTM[is_routed_here], piece.right_BTN[is_routed_here]), matrix
            )
        return shares
    return (vector[piece.ids_BT[:, 0]] * piece.right_BTN[:, 0]).sum(1)
