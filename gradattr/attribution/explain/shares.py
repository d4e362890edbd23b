"""One row's exact score, split by parameter and by the position at which each weight was used."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradattr.attribution.explain.predictions import shares_by_prediction
from gradattr.collection.collector import Collector
from gradattr.collection.follow.snapshots import Following
from gradattr.data import IGNORED, Batch, Examples
from gradattr.gradients.capture import HookedLayer
from gradattr.gradients.forward import TOLERANCE, LogitMask
from gradattr.gradients.layer_map import LayerMap
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import Dense, Factors, Piece, Routed
from gradattr.gradients.reducers import Products, Reducer
from gradattr.gradients.rules import bias_piece
from gradattr.gradients.transforms import Transform

_PROBED_WIDTHS = (2, 3)


class Split(NamedTuple):
    score: float
    by_parameter: dict[str, float]  # sums to `score`
    token_score: float  # `score`, but of the plain gradient where the transform is not linear
    by_position: np.ndarray  # [sequences, positions]; with `unplaced`, sums to `token_score`
    unplaced: float
    by_prediction: np.ndarray  # [sequences, positions + 1]; sums to `token_score`, or is NaN if it cannot be had


def split_score(
    collector: Collector, transform: Transform | None, row: Examples, target_P: Tensor, metric: str
) -> Split:
    """`row` has one row. For a cosine, `target_P` is already scaled."""
    if isinstance(transform, Following):
        return _split_over_snapshots(collector, transform, row, target_P, metric)
    selection, layer_map = collector.model.selection, collector.gradients.layer_map
    parts = selection.split(target_P)
    linear = transform if transform and transform.linear else None

    def vector(name: str) -> Tensor:
        # A linear transform can go to the target, so that the row's tokens stay apart.
        part = parts[name].view(selection.shapes[name])
        return linear.transposed(name, part.to(collector.model.device)) if linear else part

    def shares(transform: Transform | None, tokens: _TokenShares | None) -> tuple[dict[str, float], float]:
        """Each parameter's share of the score, and the factor that turns a product into a share."""
        reducer = _ProductsByParameter(selection, target_P, tokens)
        computed = collector.compute(row, np.zeros(1, int), transform, reducer, "explaining")
        products, squares = computed.vectors[reducer.width].reshape(-1, 2).T
        length = math.sqrt(squares.sum())
        factor = math.nan if not 0 < length < math.inf else 1 / length if metric == "cosine" else 1.0
        return dict(zip(selection.shapes, (products * factor).tolist(), strict=True)), factor

    tokens = _TokenShares(_token_axes(layer_map), vector)
    of_tokens, factor = shares(linear, tokens)
    by_parameter = of_tokens if transform is linear else shares(transform, None)[0]
    by_position, by_prediction = tokens.shares_ST, shares_by_prediction(collector, row, vector)
    # A kernel that cannot be differentiated twice may also just pass nothing on.
    error = np.inf if by_prediction is None else abs(by_prediction.sum() * factor - sum(of_tokens.values()))
    size = 0 if by_prediction is None else np.abs(by_prediction).sum() * factor
    if by_prediction is None or not error <= 4 * TOLERANCE[collector.gradients.forward.dtype] * size:
        by_prediction = np.pad(by_position, ((0, 0), (0, 1))) * np.nan
    unhooked = [*collector.gradients.layer_map.autograd_parameters, *layer_map.copies.weights]
    return Split(
        score=sum(by_parameter.values()),
        by_parameter=by_parameter,
        token_score=sum(of_tokens.values()),
        by_position=by_position * factor,
        by_prediction=by_prediction * factor,
        unplaced=tokens.unplaced * factor + sum(of_tokens[name] for name in unhooked),
    )


def _split_over_snapshots(
    collector: Collector, following: Following, row: Examples, target_P: Tensor, metric: str
) -> Split:
    first, length = np.zeros(1, int), 1.0
    if metric == "cosine":
        lengths = Products(collector.model.selection, target_P.new_zeros(0, len(target_P)))
        length = float(collector.compute(row, first, following, lengths, "explaining").vectors[1][0, 0]) or math.nan
    pieces, parts = following.pieces, []
    with following.weights_restored():
        for scaling, numbers, rates in following.passes(pieces.of(row, first)[0]):
            for number, rate in zip(numbers, rates.tolist(), strict=True):
                with pieces.examples.take(np.array([number])) as piece:
                    split = split_score(collector, scaling, piece, target_P, "dot")
                parts.append((rate / length, _placed(split, row, pieces.starts[number], pieces.offsets[number])))

    def total(part: Callable[[Split], Any]) -> Any:
        return sum(factor * part(split) for factor, split in parts)

    return Split(
        score=total(lambda split: split.score),
        by_parameter={name: total(lambda split: split.by_parameter[name]) for name in parts[0][1].by_parameter},  # noqa: B023
        token_score=total(lambda split: split.token_score),
        by_position=total(lambda split: split.by_position),
        unplaced=total(lambda split: split.unplaced),
        by_prediction=total(lambda split: split.by_prediction),
    )


def _placed(split: Split, row: Examples, start: int, offset: int) -> Split:
    """Moves a piece's shares from position `start` to `offset` in its row. Those before it are on other rows."""
    sequences = row.sequences(0)

    def moved(shares_ST: np.ndarray) -> np.ndarray:
        result_ST = np.zeros((len(sequences), max(len(sequence.ids) for sequence in sequences) + 1))
        kept_ST = shares_ST[:, start:][:, : result_ST.shape[1] - offset]
        result_ST[: len(kept_ST), offset : offset + kept_ST.shape[1]] = kept_ST
        return result_ST + 0 * shares_ST.sum()  # shares that could not be computed stay NaN throughout

    by_position = moved(split.by_position)
    unplaced = split.unplaced + float(split.by_position.sum() - by_position.sum())
    return split._replace(by_position=by_position, by_prediction=moved(split.by_prediction), unplaced=unplaced)


class _ProductsByParameter(Reducer):
    """Two results for each parameter: its gradient's product with its part of a vector, and its squared length."""

    dense = True

    def __init__(self, selection: SelectedParameters, vector_P: Tensor, tokens: "_TokenShares | None") -> None:
        self.width, self.token_sink, self._tokens = 2 * len(selection.shapes), tokens, tokens
        self._products = Products(selection, vector_P[None])
        self._columns = {name: slice(2 * at, 2 * at + 2) for at, name in enumerate(selection.shapes)}

    def start(self, batch: Batch) -> None:
        if self._tokens:
            self._tokens.start(batch)

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: Piece) -> None:
        self._products.add([buffers[0][:, self._columns[name]]], name, rows, piece)


class _TokenShares:
    """For a batch of one row. `vector` gives, for a parameter's name, what its gradient is multiplied with."""

    def __init__(self, axes: dict[str, int], vector: Callable[[str], Tensor]) -> None:
        self._axes, self._vector = axes, vector

    def start(self, batch: Batch) -> None:
        self._labelled = np.flatnonzero(batch.next_ST != IGNORED)
        self.shares_ST = np.zeros(batch.ids_ST.shape)
        self.unplaced = 0.0
        self._call: Sequence[int] = ()
        self._earlier_logits = 0

    def add_tokens(self, hooked: HookedLayer, logits_per_row: Sequence[int], x: Tensor, g: Tensor) -> None:
        # Logits come in several calls of the model, each with a list of counts of its own.
        if hooked.layout == "labelled" and logits_per_row is not self._call:
            self._earlier_logits += sum(self._call)
            self._call = logits_per_row
        # Each token stands as a row of its own, which keeps a rule from summing over them.
        features = x.shape[-1:] if x.is_floating_point() else ()
        x_L1N, g_L1M = x.reshape(-1, 1, *features), g.float().reshape(-1, 1, g.shape[-1])
        for attribute, name in hooked.names.items():
            piece = hooked.rule(hooked.layer, x_L1N, g_L1M) if attribute == "weight" else bias_piece(g_L1M)
            shares = _products(piece, self._vector(name).to(g.device)).cpu().double().numpy()
            self._place(hooked, shares.reshape(g.shape[:-1]))

    def add_routed(self, name: str, piece: Factors | Routed) -> None:
        by_token = type(piece)(*(tensor.transpose(0, 1) for tensor in piece))
        shares = _products(by_token, self._vector(name).to(piece.left_BTM.device)).cpu().double().numpy()
        self.shares_ST += shares.reshape(len(self.shares_ST), -1, len(self.shares_ST[0])).sum(1)

    def _place(self, hooked: HookedLayer, shares: np.ndarray) -> None:
        if hooked.layout == "labelled":
            self.shares_ST.flat[self._labelled[self._earlier_logits :][: len(shares)]] += shares
        elif hooked.layout == "flat":
            self.shares_ST += shares.reshape(self.shares_ST.shape)
        elif hooked.path in self._axes:
            self.shares_ST += np.moveaxis(shares, self._axes[hooked.path], 1).reshape(*self.shares_ST.shape, -1).sum(2)
        else:
            self.unplaced += float(shares.sum())


def _token_axes(layer_map: LayerMap) -> dict[str, int]:
    """For each layer that has one, the axis of its output along which tokens run.

    It is not always the second: some norms see [sequences, heads, tokens, features]. One batch's shapes cannot tell,
    since a row may have as many tokens as the model has heads.
    """
    fits: dict[str, list[set[int]]] = defaultdict(list)

    def record(hooked: HookedLayer, width: int, layer: Any, args: Any, output: Tensor) -> None:
        fits[hooked.path].append({axis for axis, size in enumerate(output.shape[:-1]) if size == width})

    for width in _PROBED_WIDTHS:
        with ExitStack() as hooks, torch.no_grad():
            for hooked in layer_map.hooked_layers:
                hooks.enter_context(hooked.layer.register_forward_hook(partial(record, hooked, width)))
            ids_ST = torch.zeros(1, width, dtype=torch.long, device=layer_map.forward.device)
            layer_map.forward.logits(ids_ST, LogitMask.of(np.ones((1, width), bool), ids_ST.device))
    common = {path: set.intersection(*seen) for path, seen in fits.items()}
    return {path: axes.pop() for path, axes in common.items() if len(axes) == 1}


def _products(piece: Piece, vector: Tensor) -> Tensor:
    """Of each row of a piece that has one token a row."""
    if isinstance(piece, Dense):
        return piece.gradient_BMN.flatten(1) @ vector.flatten()
    if isinstance(piece, Factors):
        return ((piece.right_BTN[:, 0].float() @ vector.T) * piece.left_BTM[:, 0]).sum(1)
    if isinstance(piece, Routed):
        shares = vector.new_zeros(len(piece.experts_BT))
        for expert, matrix in enumerate(vector):
            own = piece.experts_BT[:, 0] == expert
            shares[own] = _products(Factors(piece.left_BTM[own], piece.right_BTN[own]), matrix)
        return shares
    return (vector[piece.ids_BT[:, 0]] * piece.right_BTN[:, 0]).sum(1)
