"""`gradattr score --exact --token-scores`: splits every training row's exact score over its labeled tokens.

A token's score is the derivative of its term of the row's objective along the targets' gradient. One forward-mode pass
gives that for a whole batch, so a dot product needs no backward pass. A cosine needs one, for the rows' norms.

Shape suffixes: R all rows, B the rows of a batch, N its labeled tokens, P parameters.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gradattr.attribution.exact.scorer import ExactScorer, ExactScores
from gradattr.attribution.exact.target_gradients import mean_gradients
from gradattr.attribution.token_scores import TokenScoreBuffer
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.follow.snapshots import Following
from gradattr.data import IGNORED, Batch, Examples
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.gradients.forward_mode import objective_slopes
from gradattr.gradients.per_example import PerExampleGradients
from gradattr.gradients.reducers import DotProductReducer, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.models.distributed.ranks import Ranks
from gradattr.utils.console import format_count, note

_ALL_REDUCE_NUMBERS = 1 << 24


class ScoredTokens(NamedTuple):
    """The result of `score_tokens`, which is the same on every rank."""

    tokens: TokenScoreBuffer
    scores: np.ndarray  # float32: the sum of each row's token scores, or NaN if the row has no gradient
    losses: np.ndarray


def score_tokens(
    collector: Collector, examples: Examples, target_P: Tensor, *, unit: bool, norms: np.ndarray | None = None
) -> ScoredTokens:
    """Score every labeled token against the vector from `mean_gradients`, with a model that is already loaded.

    Every rank must call this. The collector's transform is applied if it is linear or follows a run. Otherwise, the
    scores are those of the plain gradients.

    Args:
        unit: Divide by the norm of each row's gradient, for a cosine.
        norms: Those norms, if they are already known, which saves a forward and backward pass.
    """
    tokens = TokenScoreBuffer(examples)
    losses = _add_token_scores(tokens, collector, examples, target_P, unit, norms)
    return ScoredTokens(tokens, _finish(tokens, collector.ranks)[0], losses)


def score_tokens_at_checkpoints(scorer: ExactScorer, weights: Sequence[float]) -> tuple[TokenScoreBuffer, ExactScores]:
    """Score the scorer's rows against the weighted sum of its means, and average over its checkpoints."""
    tokens, ranks = TokenScoreBuffer(scorer.train), scorer.ranks
    for index, (weight, spec) in enumerate(scorer.specs):
        with open_collector(spec, scorer.work, ranks) as collector:
            if len(scorer.specs) > 1:
                note(f"Checkpoint {index + 1} of {len(scorer.specs)}: {collector.model.checkpoint.name}")
            (target_P,) = mean_gradients(collector, scorer.means, [weight * w for w in weights], unit=scorer.unit)
            losses = _add_token_scores(tokens, collector, scorer.train, target_P, scorer.unit, None)
        parameters = len(target_P)
        del collector, target_P  # free this checkpoint's model before the next one is loaded
    scores, non_finite = _finish(tokens, ranks)
    flags = (scorer.train.flags | np.where(non_finite, RowFlag.NON_FINITE, 0)).astype(np.uint32)
    return tokens, ExactScores(scores[:, None], np.where(non_finite, np.float32(0), losses), flags, parameters)


def target_by_parameter(collector: Collector, transform: Transform | None, target_P: Tensor) -> dict[str, Tensor]:
    """Split the targets' vector into one tensor for each parameter, on the model's device.

    A linear `transform` is moved from the row's gradient to this vector, so that the row stays a sum over its tokens.
    """
    selection, parts = collector.model.selection, {}
    for name, part in selection.split(target_P).items():
        # Forward mode copies a tangent that is a view of a larger tensor. DLPack shares its memory without being one.
        part = torch.from_dlpack(part.view(selection.shapes[name])).to(collector.model.device)
        parts[name] = transform.transposed(name, part) if transform else part
    return parts


def _add_token_scores(
    tokens: TokenScoreBuffer,
    collector: Collector,
    examples: Examples,
    target_P: Tensor,
    unit: bool,
    norms_R: np.ndarray | None,
) -> np.ndarray:
    """Add the scores of this rank's batches to `tokens`, and return every row's loss."""
    rows, transform = np.flatnonzero(examples.flags & int(EMPTY) == 0), collector.transform
    losses_R, factors_R = np.zeros(len(examples), np.float32), np.ones(len(examples))
    if not len(rows):
        return losses_R
    if transform and not isinstance(transform, Following) and not transform.linear:
        transform, norms_R = None, None
    if unit:
        if norms_R is None:
            norms_R = np.zeros(len(examples))
            reducer = DotProductReducer(collector.model.selection, target_P.new_zeros(0, len(target_P)))
            norms_R[rows] = collector.compute(examples, rows, transform, reducer, "Gradient norms").vectors[1][:, 0]
        factors_R = np.divide(1, norms_R, out=np.zeros(len(examples)), where=norms_R != 0)
    if isinstance(transform, Following):
        return _add_along_run(tokens, collector, transform, examples, rows, target_P, factors_R)

    def add(batch: Batch, slopes_N: np.ndarray) -> None:
        counts_B = (batch.next_ST != IGNORED).reshape(len(batch.rows_B), -1).sum(1)
        tokens.add_rows(batch.rows_B, slopes_N * np.repeat(factors_R[batch.rows_B], counts_B))

    losses_R[rows] = _run_rows(collector, examples, rows, transform, target_P, add)
    return losses_R


def _add_along_run(
    tokens: TokenScoreBuffer,
    collector: Collector,
    following: Following,
    examples: Examples,
    rows: np.ndarray,
    target_P: Tensor,
    factors_R: np.ndarray,
) -> np.ndarray:
    """Score each sequence that the run trained on (a "piece") at the weights of that time, and credit its row."""
    pieces = following.pieces
    numbers, row_indices = pieces.of(examples, rows)
    row_of_piece, rate_of_piece = np.zeros(len(pieces.examples), int), np.zeros(len(pieces.examples))
    row_of_piece[numbers] = rows[row_indices]

    def add(batch: Batch, slopes_N: np.ndarray) -> None:
        labeled_ST = batch.next_ST != IGNORED
        for index, slopes in enumerate(np.split(slopes_N, labeled_ST.sum(1).cumsum()[:-1])):
            piece, side = batch.rows_B[index // batch.sequences_per_row], index % batch.sequences_per_row
            row, positions = row_of_piece[piece], np.flatnonzero(labeled_ST[index]) + 1
            labeled = [np.flatnonzero(sequence.labels != IGNORED) for sequence in examples.sequences(row)]
            in_row = positions - pieces.starts[piece] + pieces.offsets[piece]
            token_numbers = tokens.first[row] + sum(map(len, labeled[:side])) + labeled[side].searchsorted(in_row)
            token_numbers = np.where(np.isin(in_row, labeled[side]), token_numbers, -1)
            tokens.add(token_numbers, slopes * rate_of_piece[piece] * factors_R[row])

    losses_R, counts_R = np.zeros((2, len(examples)))
    with following.weights_restored():
        for scaling, seen, rates in following.passes(np.sort(numbers)):
            rate_of_piece[seen] = rates
            losses = _run_rows(collector, pieces.examples, seen, scaling, target_P, add)
            np.add.at(losses_R, row_of_piece[seen], pieces.loss_weights[seen] * losses)
            np.add.at(counts_R, row_of_piece[seen], pieces.loss_counts[seen])
    return (losses_R / np.maximum(counts_R, 1)).astype(np.float32)


@dataclass
class _TokenBackend(PerExampleGradients):
    """Takes the place of the collector's backward pass, so that the collector batches the rows and shares them out."""

    tangents: dict[str, Tensor]
    add: Callable[[Batch, np.ndarray], None]

    @property
    def one_row_at_a_time(self) -> bool:
        return False

    def compute(self, batch: Batch, transform: Transform | None, reducer: Reducer, buffers: Sequence[Tensor]) -> Tensor:
        losses_B, slopes_N = objective_slopes(self.forward, batch, self.tangents, self.objective)
        self.add(batch, slopes_N.cpu().numpy())
        return losses_B


def _run_rows(
    collector: Collector,
    examples: Examples,
    rows: np.ndarray,
    transform: Transform | None,
    target_P: Tensor,
    add: Callable[[Batch, np.ndarray], None],
) -> np.ndarray:
    """Call `add` with each of this rank's batches and its tokens' slopes, and return the losses of all `rows`."""
    gradients = collector.gradients
    tangents = {name: part[None] for name, part in target_by_parameter(collector, transform, target_P).items()}
    collector = copy(collector)
    collector.backend = _TokenBackend(
        gradients.layer_map, gradients.selection, gradients.objective, gradients.float16, None, tangents, add
    )
    return collector.compute(examples, rows, None, Reducer(), "Token scores").losses


def _finish(tokens: TokenScoreBuffer, ranks: Ranks) -> tuple[np.ndarray, np.ndarray]:
    """Sum the ranks' scores, and clear the rows that are not finite. Returns each row's score, and those rows."""
    if ranks.count > 1:
        for part in torch.from_numpy(tokens.values).split(_ALL_REDUCE_NUMBERS):
            dist.all_reduce(part, group=ranks.control)
    scores_R = tokens.row_sums()
    non_finite_R = ~np.isfinite(scores_R)
    for row in np.flatnonzero(non_finite_R | (scores_R == 0)):
        values = tokens.values[tokens.first[row] : tokens.first[row + 1]]
        if non_finite_R[row] or not values.any():
            values[:], scores_R[row] = 0, np.nan
    if count := int(non_finite_R.sum()):
        note(
            f"{format_count(count, 'row')} had token scores that are not finite. Such rows get zeros and are never "
            "ranked. If the model is in float16, use --dtype bfloat16."
        )
    return scores_R, non_finite_R
