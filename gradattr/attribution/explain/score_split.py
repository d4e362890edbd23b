"""Splits one training row's exact score into shares: by parameter, by token read, and by token predicted.

`Session.explain` calls `split_score`. Tensor names end in their shape: P is parameters, S is sequences and T is
positions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradattr.attribution.exact.tokens import target_by_parameter
from gradattr.attribution.explain.read_tokens import SharesByPosition
from gradattr.collection.collector import Collector
from gradattr.collection.follow.snapshots import Following
from gradattr.data import IGNORED, Batch, Examples
from gradattr.gradients.forward import TOLERANCE
from gradattr.gradients.forward_mode import NoForwardMode, objective_slopes
from gradattr.gradients.parameters import SelectedParameters
from gradattr.gradients.pieces import GradientPiece
from gradattr.gradients.reducers import DotProductReducer, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.models.memory import is_out_of_memory


class ScoreSplit(NamedTuple):
    """One score and three ways of splitting it."""

    by_parameter: dict[str, float]  # sums to the score
    token_score: float  # the same score, or the plain gradient's score if the transform is not linear
    by_position: np.ndarray  # [sequences, positions]; with `unplaced`, sums to `token_score`
    unplaced: float  # the share that belongs to no position
    by_prediction: np.ndarray  # [sequences, positions + 1]; sums to `token_score`, or is NaN if it is unavailable


def split_score(
    collector: Collector,
    transform: Transform | None,
    row: Examples,
    target_P: Tensor,
    metric: str,
    token_axes: dict[str, int],
) -> ScoreSplit:
    """Split the score of the single row in `row` against the vector `target_P`.

    For a cosine, `target_P` must already be built from normalized gradients. `token_axes` is from `find_token_axes`.
    """
    if isinstance(transform, Following):
        return _split_over_snapshots(collector, transform, row, target_P, metric, token_axes)
    selection, layer_map = collector.model.selection, collector.gradients.layer_map
    linear = transform if transform and transform.linear else None
    target = target_by_parameter(collector, linear, target_P)

    def parameter_shares(
        transform: Transform | None, tokens: SharesByPosition | None
    ) -> tuple[dict[str, float], float]:
        """Return each parameter's share of the score, and the factor that turns a product into a share."""
        reducer = _ProductsByParameter(selection, target_P, tokens)
        computed = collector.compute(row, np.zeros(1, int), transform, reducer, "Explaining")
        products, squares = computed.vectors[reducer.width].reshape(-1, 2).T
        norm = math.sqrt(squares.sum())
        if not 0 < norm < math.inf:
            factor = math.nan
        elif metric == "cosine":
            factor = 1 / norm
        else:
            factor = 1.0
        return dict(zip(selection.shapes, (products * factor).tolist(), strict=True)), factor

    tokens = SharesByPosition(token_axes, target)
    linear_shares, factor = parameter_shares(linear, tokens)
    token_score = sum(linear_shares.values())
    by_parameter = linear_shares if transform is linear else parameter_shares(transform, None)[0]

    by_position = tokens.shares_ST * factor
    by_prediction = _shares_by_prediction(collector, row, target) * factor
    # A kernel that has no forward-mode derivative may silently give zeros, so check that the shares add up.
    tolerance = 4 * TOLERANCE[collector.gradients.forward.dtype] * np.abs(by_prediction).sum()
    if not abs(by_prediction.sum() - token_score) <= tolerance:
        by_prediction = np.full_like(by_prediction, np.nan)

    unhooked = [*layer_map.autograd_parameters, *layer_map.copies.weights]
    return ScoreSplit(
        by_parameter=by_parameter,
        token_score=token_score,
        by_position=by_position,
        by_prediction=by_prediction,
        unplaced=tokens.unplaced * factor + sum(linear_shares[name] for name in unhooked),
    )


def _shares_by_prediction(collector: Collector, row: Examples, target: dict[str, Tensor]) -> np.ndarray:
    """Return [sequences, positions + 1] shares, or NaN without a forward-mode derivative or the memory for it."""
    gradients, batch = collector.gradients, collector.make_batch(row, np.zeros(1, int))
    shares_ST = np.zeros((len(batch.ids_ST), batch.ids_ST.shape[1] + 1))
    tangents = {name: part[None] for name, part in target.items()}
    try:
        _, slopes_N = objective_slopes(gradients.forward, batch, tangents, gradients.objective)
    except (NoForwardMode, RuntimeError, MemoryError) as error:
        if not isinstance(error, NoForwardMode) and not is_out_of_memory(error):
            raise
        return np.full_like(shares_ST, np.nan)
    shares_ST[:, 1:][batch.next_ST != IGNORED] = slopes_N.cpu().numpy()
    return shares_ST


def _split_over_snapshots(
    collector: Collector, following: Following, row: Examples, target_P: Tensor, metric: str, token_axes: dict[str, int]
) -> ScoreSplit:
    """Split a score that follows a training run.

    It is a weighted sum over each use of the row in that run (a "piece"), scored at the weights of that time.
    """
    row_numbers, norm = np.zeros(1, int), 1.0
    if metric == "cosine":
        norm_reducer = DotProductReducer(collector.model.selection, target_P.new_zeros(0, len(target_P)))
        norm = (
            float(collector.compute(row, row_numbers, following, norm_reducer, "Explaining").vectors[1][0, 0])
            or math.nan
        )
    pieces, parts = following.pieces, []
    with following.weights_restored():
        for scaling, numbers, rates in following.passes(pieces.of(row, row_numbers)[0]):
            for number, rate in zip(numbers, rates.tolist(), strict=True):
                with pieces.examples.take(np.array([number])) as piece:
                    split = split_score(collector, scaling, piece, target_P, "dot", token_axes)
                parts.append((rate / norm, _align_with_row(split, row, pieces.starts[number], pieces.offsets[number])))

    return ScoreSplit(
        by_parameter={
            name: sum(factor * split.by_parameter[name] for factor, split in parts)
            for name in collector.model.selection.shapes
        },
        token_score=sum(factor * split.token_score for factor, split in parts),
        by_position=np.sum([factor * split.by_position for factor, split in parts], axis=0),
        unplaced=sum(factor * split.unplaced for factor, split in parts),
        by_prediction=np.sum([factor * split.by_prediction for factor, split in parts], axis=0),
    )


def _align_with_row(split: ScoreSplit, row: Examples, start: int, offset: int) -> ScoreSplit:
    """Move shares from their positions in a training sequence to their positions in the row.

    The row's tokens begin at `start` in the sequence and at `offset` in the row. Earlier positions belong to other rows
    that were packed into the sequence, so their shares become unplaced.
    """
    sequences = row.sequences(0)

    def align(shares_ST: np.ndarray) -> np.ndarray:
        result_ST = np.zeros((len(sequences), max(len(sequence.ids) for sequence in sequences) + 1))
        kept_ST = shares_ST[:, start:][:, : result_ST.shape[1] - offset]
        result_ST[: len(kept_ST), offset : offset + kept_ST.shape[1]] = kept_ST
        return result_ST + 0 * shares_ST.sum()  # shares that could not be computed stay NaN throughout

    by_position = align(split.by_position)
    unplaced = split.unplaced + float(split.by_position.sum() - by_position.sum())
    return split._replace(by_position=by_position, by_prediction=align(split.by_prediction), unplaced=unplaced)


class _ProductsByParameter(Reducer):
    """Computes two numbers for each parameter: its gradient's product with a vector, and its squared gradient norm."""

    dense = True

    def __init__(self, selection: SelectedParameters, vector_P: Tensor, tokens: SharesByPosition | None) -> None:
        self.width, self.token_sink, self._tokens = 2 * len(selection.shapes), tokens, tokens
        self._products = DotProductReducer(selection, vector_P[None])
        self._columns = {name: slice(2 * index, 2 * index + 2) for index, name in enumerate(selection.shapes)}

    def start(self, batch: Batch) -> None:
        if self._tokens:
            self._tokens.start(batch)

    def add(self, buffers: Sequence[Tensor], name: str, rows: slice, piece: GradientPiece) -> None:
        self._products.add([buffers[0][:, self._columns[name]]], name, rows, piece)
