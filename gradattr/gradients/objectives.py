"""The objectives (`--objective`): the number that is differentiated for each row, and the backward pass from it.

To add one, subclass `Objective`, implement `per_token`, and build it in `gradattr/collection/objective.py`. Shape
suffixes: B rows, S sequences (two for a preference pair), T positions, L labeled positions, V vocabulary, F hidden
features.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from gradattr.data import IGNORED, Batch, Stop
from gradattr.errors import GradattrError
from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.forward import ForwardPass, LogitMask
from gradattr.gradients.logits import LabeledLogits, labeled_logits, logit_parts
from gradattr.gradients.reference import Reference
from gradattr.models.distributed.parallelize import transformer_blocks
from gradattr.models.memory import empty_float32, upload
from gradattr.models.names import language_model
from gradattr.models.state import wrapped_forward


class Objective:
    """A weighted sum of one value for each labeled position of a row.

    Most subclasses implement only `per_token`. One that is not a function of the logits overrides `backward`.
    """

    stop: Stop = "prediction"  # where sequences are cut
    needs_autograd: str | None = None  # the reason, if only plain autograd can differentiate it
    reference: Reference | None = None

    def for_batch(self, forward: ForwardPass, batch: Batch) -> "Objective":
        """Return the objective prepared for one batch. The hooks are not attached yet, so a reference can run."""
        return self

    def per_token(self, logits_LV: Tensor, labels_L: Tensor, weights_L: Tensor) -> tuple[Tensor, Tensor]:
        """Return each position's value, and the gradient of their weighted sum with respect to the logits."""
        raise NotImplementedError

    def largest_gradients(self, values_BT: Tensor) -> Tensor:
        """Estimate each row's largest gradient with respect to a logit. It sets the loss scale in float16."""
        return torch.ones(len(values_BT))

    def before_logits(self) -> None:
        """Prepare for the next call of the model."""

    def backward(
        self, forward: ForwardPass, batch: Batch, scale_S: np.ndarray, capture: GradientCapture
    ) -> tuple[Tensor, Tensor]:
        """Run the forward and backward pass, with each sequence's value multiplied by `scale_S`.

        The gradients go to `capture`. Returns each row's value and its `largest_gradients`.
        """
        with labeled_logits(forward, batch, capture) as logits:
            values_ST = self._backpropagate(logits, batch.weights_S * scale_S)
        return _sum_by_row(values_ST, batch), self.largest_gradients(values_ST.view(len(batch.rows_B), -1))

    def _backpropagate(self, logits: LabeledLogits, weights_S: np.ndarray, factors_S: Tensor | None = None) -> Tensor:
        """Run a backward pass from each part of the logits, and return each position's value.

        `factors_S` are further weights that are already on the device.
        """
        capture, width = logits.capture, logits.ids_ST.shape[1]
        values_ST = torch.zeros(logits.ids_ST.shape, dtype=torch.float64, device=logits.ids_ST.device)
        for call, positions in enumerate(logits.parts):
            self.before_logits()
            logits_LV, labels_L, positions_L = logits.part(call)
            weights_L = upload(weights_S[positions // width].astype(np.float32), logits_LV.device)
            if factors_S is not None:
                weights_L = weights_L * factors_S[positions_L // width].to(weights_L)
            values_L, grad_logits_LV = self.per_token(logits_LV.detach(), labels_L, weights_L)
            values_ST.view(-1).index_copy_(0, positions_L, values_L.to(values_ST))
            if logits_LV.requires_grad:
                # The edge stands in for the logits, so that they are freed before the backward pass.
                edge = torch.autograd.graph.get_gradient_edge(logits_LV)
                del logits_LV
                capture.backward(edge, grad_logits_LV)
            del grad_logits_LV
        return values_ST


def _sum_by_row(values_ST: Tensor, batch: Batch) -> Tensor:
    """Add up the values of each row, with the weights of its sequences."""
    return (values_ST.sum(1) * upload(batch.weights_S, values_ST.device)).view(len(batch.rows_B), -1).sum(1)


class CrossEntropy(Objective):
    """The usual language-modeling loss, and the default objective."""

    def per_token(self, logits_LV: Tensor, labels_L: Tensor, weights_L: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the gradient in one new [L, V] tensor, where autograd would allocate three."""
        grad_logits_LV = empty_float32(*logits_LV.shape, device=logits_LV.device)
        torch.softmax(logits_LV, -1, dtype=torch.float32, out=grad_logits_LV)
        # The label's probability may have underflowed, so its loss is computed relative to the likeliest token.
        gaps_L = logits_LV.amax(1).float() - logits_LV.gather(1, labels_L[:, None])[:, 0].float()
        losses_L = gaps_L - grad_logits_LV.amax(1).log()
        grad_logits_LV.scatter_(1, labels_L[:, None], torch.expm1(-losses_L)[:, None]).mul_(weights_L[:, None])
        return losses_L, grad_logits_LV.to(logits_LV.dtype)

    def largest_gradients(self, values_BT: Tensor) -> Tensor:
        return -torch.expm1(-values_BT.amax(1))


@dataclass
class SmoothedCrossEntropy(CrossEntropy):
    """Cross-entropy with label smoothing, as the transformers Trainer computes it."""

    smoothing: float

    def per_token(self, logits_LV: Tensor, labels_L: Tensor, weights_L: Tensor) -> tuple[Tensor, Tensor]:
        log_p_LV = logits_LV.log_softmax(-1, dtype=torch.float32)
        losses_L = -torch.lerp(log_p_LV.gather(1, labels_L[:, None])[:, 0], log_p_LV.mean(1), self.smoothing)
        grad_logits_LV = log_p_LV.exp_().sub_(self.smoothing / logits_LV.shape[1])
        grad_logits_LV.scatter_add_(1, labels_L[:, None], torch.full_like(losses_L, self.smoothing - 1)[:, None])
        return losses_L, grad_logits_LV.mul_(weights_L[:, None]).to(logits_LV.dtype)


class Margin(Objective):
    """The value log((1 - p) / p) for the label's probability p. Its gradient does not vanish as p approaches 1."""

    def per_token(self, logits_LV: Tensor, labels_L: Tensor, weights_L: Tensor) -> tuple[Tensor, Tensor]:
        label_logits_L = logits_LV.gather(1, labels_L[:, None])[:, 0].float()
        others_LV = empty_float32(*logits_LV.shape, device=logits_LV.device).copy_(logits_LV)
        best_L = others_LV.scatter_(1, labels_L[:, None], -torch.inf).amax(1)
        total_L = others_LV.sub_(best_L[:, None]).exp_().sum(1)
        others_LV.scatter_(1, labels_L[:, None], -total_L[:, None]).mul_((weights_L / total_L)[:, None])
        return best_L + total_L.log() - label_logits_L, others_LV.to(logits_LV.dtype)


class Preference(NamedTuple):
    """The inputs of a preference loss, for each pair in a batch."""

    chosen_B: Tensor  # the reply's log-probability minus that under the reference
    rejected_B: Tensor
    mean_margin_B: Tensor  # chosen minus rejected, each divided by its number of tokens
    beta: float
    smoothing: float

    @property
    def margin_B(self) -> Tensor:
        return self.beta * (self.chosen_B - self.rejected_B)


# The keys are TRL's `loss_type` names. `sft` is absent because it is the cross-entropy of a separate sequence.
PREFERENCE_LOSSES: dict[str, Callable[[Preference], Tensor]] = {
    "sigmoid": lambda p: softplus(-p.margin_B),
    "sigmoid_norm": lambda p: softplus(-p.beta * p.mean_margin_B),
    "hinge": lambda p: torch.relu(1 - p.margin_B),
    "ipo": lambda p: (p.mean_margin_B - 0.5 / p.beta) ** 2,
    "robust": lambda p: softplus(-p.margin_B) + p.smoothing / (2 * p.smoothing - 1) * p.margin_B,
    "bco_pair": lambda p: softplus(-p.beta * p.chosen_B) + softplus(p.beta * p.rejected_B),
    "sppo_hard": lambda p: (p.chosen_B - 0.5 / p.beta) ** 2 + (p.rejected_B + 0.5 / p.beta) ** 2,
    "apo_zero": lambda p: torch.sigmoid(-p.beta * p.chosen_B) + torch.sigmoid(p.beta * p.rejected_B),
    "apo_down": lambda p: torch.sigmoid(p.beta * p.chosen_B) + torch.sigmoid(-p.margin_B),
}


@dataclass
class Dpo(CrossEntropy):
    """The DPO loss of a preference pair. A row that is not a pair gets the cross-entropy.

    Its gradient is that of each reply's summed cross-entropy, times a factor that depends on the whole pair. So all
    logits are read once for the factors before the backward pass starts.
    """

    reference: Reference = field()
    beta: float = field()
    losses: tuple[tuple[str, float], ...] = (("sigmoid", 1.0),)  # a name in PREFERENCE_LOSSES, and its weight
    smoothing: float = 0.0
    reference_S: Tensor | None = None  # each sequence's summed cross-entropy under the reference

    def for_batch(self, forward: ForwardPass, batch: Batch) -> Objective:
        return replace(self, reference_S=self.reference_losses(forward, batch))

    def reference_losses(self, forward: ForwardPass, batch: Batch) -> Tensor:
        """Return each sequence's summed cross-entropy under the reference."""
        parts = logit_parts(forward, batch)
        return _summed_losses(self.reference.logits(batch, parts), parts, batch)

    def preference_losses(self, log_ratios_B2: Tensor, batch: Batch) -> Tensor:
        """Return each pair's loss, from the log-probabilities of its replies minus those under the reference."""
        counts_B2 = (batch.next_ST != IGNORED).sum(1).reshape(-1, 2).clip(min=1)
        means_B2 = log_ratios_B2 / upload(counts_B2, log_ratios_B2.device)
        pairs = Preference(
            log_ratios_B2[:, 0], log_ratios_B2[:, 1], means_B2[:, 0] - means_B2[:, 1], self.beta, self.smoothing
        )
        terms = (weight * PREFERENCE_LOSSES[name](pairs) for name, weight in self.losses)
        return sum(terms, 0 * pairs.chosen_B)

    def backward(
        self, forward: ForwardPass, batch: Batch, scale_S: np.ndarray, capture: GradientCapture
    ) -> tuple[Tensor, Tensor]:
        assert self.reference_S is not None
        rows, sequences_per_row = len(batch.rows_B), batch.sequences_per_row
        # Sharded ranks must call the model equally often, so single sequences take the same path as pairs.
        with labeled_logits(forward, batch, capture) as logits:
            losses_S = _summed_losses(logits.preview(), logits.parts, batch).to(forward.device)
            values_B, factors_S = losses_S, torch.ones_like(losses_S)
            if sequences_per_row == 2:
                values_B, factors_S = self.pair_losses(self.reference_S.to(forward.device) - losses_S, batch)
            values_ST = self._backpropagate(logits, batch.weights_S * scale_S, factors_S)
        largest_B = factors_S.view(rows, -1).abs().amax(1) * self.largest_gradients(values_ST.view(rows, -1))
        return values_B * upload(batch.weights_S[::sequences_per_row].copy(), forward.device), largest_B

    def pair_losses(self, log_ratios_S: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and its derivatives by the chosen reply's loss and minus the rejected one's."""
        log_ratios_B2 = log_ratios_S.view(-1, 2).requires_grad_()
        values_B = self.preference_losses(log_ratios_B2, batch)
        (slopes_B2,) = torch.autograd.grad(values_B.sum(), log_ratios_B2)
        return values_B.detach(), torch.stack([-slopes_B2[:, 0], slopes_B2[:, 1]], 1).flatten()


def _summed_losses(logits: Iterable[Tensor], parts: list[np.ndarray], batch: Batch) -> Tensor:
    """Return each sequence's cross-entropy, summed over its labeled positions."""
    losses = []
    for logits_LV, positions in zip(logits, parts, strict=True):
        labels_L = upload(batch.next_ST.flat[positions], logits_LV.device)
        losses.append(cross_entropy(logits_LV.float(), labels_L, reduction="none").double())
    losses_ST = losses[0].new_zeros(batch.ids_ST.shape)
    losses_ST.view(-1).index_copy_(0, upload(np.concatenate(parts), losses_ST.device), torch.cat(losses))
    return losses_ST.sum(1)


@dataclass
class Drift(Objective):
    """The negative KL(model || reference), so that a row scores high if it moved the model away from the reference."""

    reference: Reference = field()
    _later_logits: Iterator[Tensor] | None = None
    _next_logits: list[Tensor] = field(default_factory=list)

    def for_batch(self, forward: ForwardPass, batch: Batch) -> Objective:
        logits = self.reference.logits(batch, logit_parts(forward, batch))
        return replace(self, _later_logits=logits, _next_logits=[next(logits)])

    def before_logits(self) -> None:
        if not self._next_logits and self._later_logits:
            self._next_logits.append(next(self._later_logits))

    def per_token(self, logits_LV: Tensor, labels_L: Tensor, weights_L: Tensor) -> tuple[Tensor, Tensor]:
        probs_LV = logits_LV.log_softmax(-1, dtype=torch.float32)  # exponentiated in place below
        gaps_LV = self._next_logits.pop().to(probs_LV.device).log_softmax(-1, dtype=torch.float32).sub_(probs_LV)
        # Where both have ruled a token out, the gap is NaN and counts for nothing.
        terms_LV = gaps_LV.mul_(probs_LV.exp_()).masked_fill_(probs_LV == 0, 0)
        values_L = terms_LV.sum(1)
        grad_logits_LV = terms_LV.addcmul_(probs_LV, values_L[:, None], value=-1).mul_(weights_L[:, None])
        return values_L, grad_logits_LV.to(logits_LV.dtype)

    def largest_gradients(self, values_BT: Tensor) -> Tensor:
        return values_BT.abs().amax(1).sqrt().clamp(max=1)


@dataclass
class Direction(Objective):
    """The negative dot product of `hidden_states[layer]` with a vector, at the labeled tokens themselves."""

    vector_F: Tensor
    layer: int
    stop = "label"

    def backward(
        self, forward: ForwardPass, batch: Batch, scale_S: np.ndarray, capture: GradientCapture
    ) -> tuple[Tensor, Tensor]:
        blocks, hidden_states = decoder_blocks(forward), list[Tensor]()
        positions, width = np.flatnonzero(batch.next_ST != IGNORED) + 1, batch.ids_ST.shape[1]
        ids_ST, positions_L = upload(batch.ids_ST, forward.device), upload(positions, forward.device)

        def keep_input(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            hidden_states.append(args[0] if args else kwargs["hidden_states"])
            return run(*args, **kwargs)

        def keep_output(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = run(*args, **kwargs)
            hidden_states.append(output.last_hidden_state)
            return output

        is_last = self.layer == len(blocks)
        module, keep = (decoder(forward), keep_output) if is_last else (blocks[self.layer], keep_input)
        # Sharding engines need the backward pass to start from the root's output, so one position of each row
        # gets logits, whose gradient is zero.
        capture.logits_per_row = [1] * len(batch.rows_B)
        starts = np.arange(0, batch.ids_ST.size, width * batch.sequences_per_row)
        with capture.attached(), torch.enable_grad():
            with wrapped_forward(module, keep):
                logits_BV = forward.logits(ids_ST, LogitMask.at(starts, ids_ST))
            hidden_STF = hidden_states[0]
            if hidden_STF.shape != (*ids_ST.shape, len(self.vector_F)):
                raise GradattrError(
                    f"This model's hidden states have the shape {list(hidden_STF.shape)}, but the direction needs "
                    f"one vector of {len(self.vector_F)} numbers for each token. Use another objective."
                )
            if not hidden_STF.requires_grad:
                raise GradattrError(
                    f"No selected parameter comes before hidden state {self.layer}, so every gradient would be zero. "
                    "Raise the direction's layer, or select other --params."
                )
            device = hidden_STF.device
            hidden_LF = hidden_STF.flatten(0, 1).index_select(0, positions_L.to(device)).float()
            values_L = -(hidden_LF * self.vector_F.to(device)).sum(1)
            weights_L = upload((batch.weights_S * scale_S)[positions // width].astype(np.float32), device)
            capture.backward(values_L + 0 * logits_BV.float().mean().to(device), weights_L)
        values_ST = torch.zeros(ids_ST.shape, dtype=torch.float64, device=forward.device)
        values_ST.view(-1).index_copy_(0, positions_L, values_L.detach().to(values_ST))
        values_B = _sum_by_row(values_ST, batch)
        return values_B, self.vector_F.abs().amax().expand(len(values_B))


def decoder_blocks(forward: ForwardPass) -> list[nn.Module]:
    """Return the transformer blocks of the language model, or an empty list if they cannot be found."""
    return transformer_blocks(decoder(forward), required=False)


def decoder(forward: ForwardPass) -> nn.Module:
    return language_model(forward.model).get_decoder()


@dataclass
class CustomLoss(Objective):
    """The user's `loss_fn`, which is differentiated with plain autograd, one row at a time."""

    function: Callable[[nn.Module, dict[str, Tensor]], Tensor]
    stop = "end"
    needs_autograd = "loss_fn may use it in any way"

    def backward(
        self, forward: ForwardPass, batch: Batch, scale_S: np.ndarray, capture: GradientCapture
    ) -> tuple[Tensor, Tensor]:
        labels_ST = np.roll(batch.next_ST, 1, axis=1)
        labels_ST[:, 0] = IGNORED
        mask_ST = np.arange(batch.ids_ST.shape[1]) < batch.lengths_S[:, None]
        inputs = {"input_ids": batch.ids_ST, "attention_mask": mask_ST.astype(np.int64), "labels": labels_ST}
        with capture.attached(), torch.enable_grad():
            loss = self.function(forward.model, {key: upload(v, forward.device) for key, v in inputs.items()})
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise GradattrError(
                    "loss_fn must return one number, as a tensor computed from the selected parameters."
                )
            capture.backward(loss.float(), torch.full_like(loss, scale_S[0], dtype=torch.float32))
        return loss.detach().reshape(1).to(forward.device, torch.float64), torch.ones(1)
