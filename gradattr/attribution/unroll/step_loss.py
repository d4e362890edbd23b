"""Runs the model on one recorded step, for its tokens' scores and the Gauss-Newton product of its loss.

Shape suffixes: K is targets, P all trained weights, B examples, S sequences (a preference pair has two), T positions,
and N labelled tokens, in the order of the examples and then of their sequences.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.backend import longest_batched
from gradattr.collection.collector import Collector
from gradattr.collection.follow.recorded_loss import supervised_weight
from gradattr.collection.follow.recorded_rows import sft_factors
from gradattr.data import IGNORED, Batch
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward_mode import token_slopes
from gradattr.gradients.objectives import Dpo
from gradattr.models.memory import is_out_of_memory, upload
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedExample, RecordedStep

_MEMORY_FACTOR = 3  # of a pass with tangents, over the pass that the collector's batch size allows for


class StepResult(NamedTuple):
    """The result of `StepLoss.differentiate`. It is the same on every rank."""

    token_scores: list[np.ndarray]  # [K, N] for each of the step's examples
    product_KP: Tensor  # the Gauss-Newton matrix of the step's loss, times each direction


class _Slopes(NamedTuple):
    """What the model gives for one example."""

    slopes_KN: np.ndarray  # of each token's cross-entropy, along each direction
    pair_factors_N: np.ndarray | float  # the derivative of the step's preference loss by each token's cross-entropy


def averages_tokens(record: RunRecord) -> bool:
    """Return whether the run's loss was a mean over labelled tokens, as a Trainer's is, and not a mean over rows."""
    return record.loss.get("average") == "token"


class StepLoss:
    """The loss of a recorded run, at whatever weights the collector's model has."""

    def __init__(self, collector: Collector, record: RunRecord) -> None:
        self._collector, self._forward = collector, collector.gradients.forward
        objective = collector.gradients.objective
        self._dpo = objective if isinstance(objective, Dpo) else None
        self._sft_weight = supervised_weight(record)
        self._smoothing = 0.0 if self._dpo else record.loss.get("label_smoothing") or 0.0
        self._subtracts_mean = averages_tokens(record) or bool(self._sft_weight)
        self._longest_batched, _ = longest_batched(collector.model)
        self._batch_tokens = collector.batch_tokens
        if collector.work.batch_tokens is None and collector.model.device.type == "cuda":
            self._batch_tokens //= _MEMORY_FACTOR

    def differentiate(self, step: RecordedStep, direction_KP: Tensor) -> StepResult:
        """Return each token's score along these directions, and the Gauss-Newton product. Ranks share the examples."""
        ranks, token_weights = self._collector.ranks, self._token_weights(step)
        longest_first = sorted(range(len(step.examples)), key=lambda index: -_length(step.examples[index]))
        with ranks.share_errors():
            slopes, product_KP = self._run(step, longest_first[ranks.rank :: ranks.count], token_weights, direction_KP)
        slopes = {index: item for from_rank in ranks.all_gather(slopes) for index, item in from_rank.items()}
        in_order = [slopes[index] for index in range(len(step.examples))]
        return StepResult(self._token_scores(step, in_order, token_weights), ranks.sum(product_KP))

    def _token_weights(self, step: RecordedStep) -> list[np.ndarray]:
        """Return, for each example, the factor on each token's cross-entropy in the step's loss, apart from DPO's."""
        weights = []
        factors = sft_factors(step) if self._sft_weight else {}
        for example in step.examples:
            first = example.sequences[0]
            weights_N = np.zeros(sum(sequence.labelled for sequence in example.sequences), np.float32)
            if self._dpo is None:
                weights_N[:] = example.weight / first.labelled
            elif self._sft_weight:
                weights_N[: first.labelled] = example.weight * self._sft_weight * factors[_batch_number(example)]
            weights.append(weights_N)
        return weights

    def _token_scores(
        self, step: RecordedStep, slopes: Sequence[_Slopes], token_weights: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Weight the slopes as the step's loss did.

        A Trainer divides by the number of labelled tokens, so masking one raises the weight of the others, and only its
        slope above their mean counts. `gradattr train` and DPO divide by the number of rows, which masking keeps.
        """
        scores = [item.slopes_KN * item.pair_factors_N for item in slopes]
        # A mean covers the batches that have the same normalizer: those of the step, those of a rank, or just one.
        means: dict[Any, list[int]] = {}
        for index, example in enumerate(step.examples):
            number = _batch_number(example)
            means.setdefault(number if self._dpo else step.batches[number].normalizer, []).append(index)
        for members in means.values():
            mean_K1: Any = 0.0
            total_weight = sum(token_weights[index].sum() for index in members)
            if self._subtracts_mean and total_weight:
                mean_K1 = (
                    sum(slopes[index].slopes_KN @ token_weights[index][:, None] for index in members) / total_weight
                )
            for index in members:
                scores[index] += (slopes[index].slopes_KN - mean_K1) * token_weights[index]
        return scores

    def _run(
        self, step: RecordedStep, indices: list[int], token_weights: Sequence[np.ndarray], direction_KP: Tensor
    ) -> tuple[dict[int, _Slopes], Tensor]:
        """Run these examples of the step in batches. If memory runs out, start again with smaller ones."""
        while True:
            slopes: dict[int, _Slopes] = {}
            product_KP, batch = torch.zeros_like(direction_KP), indices
            try:
                with cudnn_attention_disabled(self._forward.device):
                    for batch in self._batches(step, indices):
                        weights_N = np.concatenate([token_weights[index] for index in batch])
                        examples = [step.examples[index] for index in batch]
                        results = self._run_batch(step, examples, weights_N, direction_KP, product_KP)
                        slopes |= dict(zip(batch, results, strict=True))
                return slopes, product_KP
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                tokens = len(batch) * _padded_tokens(step.examples[batch[0]])
                if len(batch) == 1:
                    raise GradattrError(
                        f"Out of memory on {tokens:,} tokens of step {step.number:,}. Add --activation-checkpointing, "
                        "use --dtype bfloat16, or lower --target-memory so that fewer targets are unrolled at once."
                    ) from None
                self._batch_tokens = tokens // 2

    def _batches(self, step: RecordedStep, indices: list[int]) -> Iterator[list[int]]:
        """Split examples, of which the longest come first, into batches that fit --batch-tokens."""
        while indices:
            longest = step.examples[indices[0]]
            size = max(1, self._batch_tokens // _padded_tokens(longest))
            if _length(longest) > self._longest_batched:
                size = 1
            yield indices[:size]
            indices = indices[size:]

    def _run_batch(
        self,
        step: RecordedStep,
        examples: Sequence[RecordedExample],
        weights_N: np.ndarray,
        direction_KP: Tensor,
        product_KP: Tensor,
    ) -> list[_Slopes]:
        """Return the slopes of these examples, and add their Gauss-Newton product to `product_KP`."""
        selection, device = self._collector.model.selection, self._forward.device
        batch = _collate(examples)
        tangents = {
            name: part.view(-1, *selection.shapes[name]) for name, part in selection.split(direction_KP).items()
        }
        pairs = (
            _PairLoss(self._dpo, batch, examples, self._reference_losses(step, examples, batch)) if self._dpo else None
        )
        result = token_slopes(
            self._forward,
            batch,
            tangents,
            # A row with a negative weight has negative curvature, which would make the recursion grow.
            curvature_N=upload(weights_N.clip(min=0), device) if pairs is None or self._sft_weight else None,
            loss_cotangents=pairs.cotangents if pairs else None,
            label_smoothing=self._smoothing,
        )
        assert result.products is not None
        product_KP += torch.cat([result.products[name].flatten(1).to(product_KP.device) for name in tangents], 1)
        ends = np.cumsum([sum(sequence.labelled for sequence in example.sequences) for example in examples])[:-1]
        slopes = np.split(result.slopes_KN.cpu().numpy(), ends, axis=1)
        factors = np.split(pairs.factors_N, ends) if pairs else [0.0] * len(examples)
        return list(map(_Slopes, slopes, factors))

    def _reference_losses(self, step: RecordedStep, examples: Sequence[RecordedExample], batch: Batch) -> Tensor:
        """Return each sequence's summed cross-entropy under DPO's reference model."""
        assert self._dpo
        if "ref_chosen_logps" not in step.batches[0].inputs:
            return self._dpo.reference_losses(self._forward, batch).cpu()
        losses = []
        for example in examples:
            assert example.sequences[0].place
            number, line, _ = example.sequences[0].place
            losses += [
                -float(step.batches[number].inputs[f"ref_{side}_logps"][line]) for side in ("chosen", "rejected")
            ]
        return torch.tensor(losses, dtype=torch.float64)


class _PairLoss:
    """The preference loss of one batch, which is a function of each reply's summed cross-entropy."""

    def __init__(self, dpo: Dpo, batch: Batch, examples: Sequence[RecordedExample], reference_S: Tensor) -> None:
        self._dpo, self._batch, self._reference_S = dpo, batch, reference_S
        self._weights_B = torch.tensor([example.weight for example in examples], dtype=torch.float64)
        self._sequence_N = torch.from_numpy(np.nonzero(batch.next_ST != IGNORED)[0])
        self.factors_N = np.zeros(0, np.float32)  # set by `cotangents`

    def cotangents(self, losses_N: Tensor, slopes_KN: Tensor) -> Tensor:
        """Return how each direction changes the factors on the tokens' gradients, which is the Gauss-Newton product."""
        losses_B2, slopes_KB2 = self._sum_by_sequence(losses_N[None])[0], self._sum_by_sequence(slopes_KN)
        with torch.enable_grad():
            losses_B2.requires_grad_()
            loss = self._dpo.preference_losses(self._reference_S.view(-1, 2) - losses_B2, self._batch) @ self._weights_B
            # The added term keeps the second derivative defined for a loss that is linear.
            (factors_B2,) = torch.autograd.grad(loss + 0 * losses_B2.square().sum(), losses_B2, create_graph=True)
            # Pairs are independent, so two passes give the 2 x 2 Hessians of them all.
            rows = [torch.autograd.grad(factors_B2[:, side].sum(), losses_B2, retain_graph=True)[0] for side in (0, 1)]
        self.factors_N = factors_B2.detach().flatten()[self._sequence_N].float().numpy()
        # Some of TRL's losses are not convex, and negative curvature would make the recursion grow.
        values_B2, vectors_B22 = torch.linalg.eigh(torch.stack(rows, 1))
        hessians_B22 = vectors_B22 * values_B2.clamp(min=0)[:, None] @ vectors_B22.mT
        cotangents_KS = torch.einsum("bij,kbj->kbi", hessians_B22, slopes_KB2).flatten(1)
        return cotangents_KS[:, self._sequence_N].to(slopes_KN)

    def _sum_by_sequence(self, values_KN: Tensor) -> Tensor:
        sums_KS = torch.zeros(len(values_KN), len(self._reference_S), dtype=torch.float64)
        return sums_KS.index_add_(1, self._sequence_N, values_KN.detach().cpu().double()).view(len(values_KN), -1, 2)


def _batch_number(example: RecordedExample) -> int:
    assert example.sequences[0].place
    return example.sequences[0].place[0]


def _length(example: RecordedExample) -> int:
    return max(len(sequence.ids) for sequence in example.sequences)


def _padded_tokens(example: RecordedExample) -> int:
    return len(example.sequences) * _length(example)


def _collate(examples: Sequence[RecordedExample]) -> Batch:
    """Pad recorded examples on the right. The last token of a sequence is only predicted, so it is left out."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    lengths_S = np.array([len(sequence.ids) - 1 for sequence in sequences])
    ids_ST = np.zeros((len(sequences), lengths_S.max()), np.int64)
    next_ST = np.full_like(ids_ST, IGNORED)
    for line, (sequence, length) in enumerate(zip(sequences, lengths_S, strict=True)):
        assert sequence.labels is not None
        ids_ST[line, :length], next_ST[line, :length] = sequence.ids[:-1], sequence.labels[1:]
    return Batch(np.arange(len(examples)), ids_ST, next_ST, lengths_S, np.ones(len(sequences), np.float32))
