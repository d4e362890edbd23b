"""Carries the targets' gradients backwards through a recorded run, and scores the tokens of each step on the way.

The adjoint is the derivative of a target's objective with respect to the weights, and starts as the target's gradient.
For each step, from the last to the first:

    direction = the adjoint, taken back through the optimizer's update
    token scores += the slope of each token's loss along the direction
    adjoint -= the Gauss-Newton matrix of the step's loss, times the direction

The last line is how later steps undo what an earlier one did. Shape suffixes: K is targets, and P all trained weights.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gradattr.attribution.unroll.optimizer import Adjoint, ReverseOptimizer
from gradattr.attribution.unroll.step_loss import StepLoss
from gradattr.attribution.unroll.totals import Totals, TrainingRows
from gradattr.attribution.unroll.trajectory import Trajectory
from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.store.serialization import TensorFile, write_tensors
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedStep
from gradattr.utils.console import note, progress
from gradattr.utils.outputs import OutputFolder

_SECONDS_BETWEEN_SAVES = 60
_MAX_SAVING_SHARE = 0.05  # the state is saved less often if that would take more of the time than this


@dataclass
class SweepState:
    """All that a sweep needs in order to continue."""

    next_step: int  # 0 once the sweep is finished
    totals: Totals  # the scores of rows and tokens so far
    adjoint: Adjoint | None  # None once the sweep is finished
    product_norms_K: np.ndarray  # the norms of each target's Gauss-Newton products, summed over the steps
    damped_norms_K: np.ndarray  # the part of that sum that damping has removed
    is_consistent: bool = True  # False while a step's results are being added

    @property
    def damped_share(self) -> float:
        """The share of the curvature that had to be left out, for the target that needed the most damping."""
        return float((self.damped_norms_K / np.maximum(self.product_norms_K, 1e-300)).max())


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """One backward pass over a run, for a few targets. Every rank runs it, and holds the same state."""

    record: RunRecord
    trajectory: Trajectory
    optimizer: ReverseOptimizer
    loss: StepLoss
    rows: TrainingRows
    ranks: Ranks
    device: torch.device
    target_gradients: Callable[[], Tensor]  # computes [K, P] at the model's current weights
    measured_steps: Sequence[int]  # ascending. The objective is the mean of its values after each of these steps
    with_tokens: bool
    file: Path | None  # where the state is saved; its name must identify the run, the rows and the targets

    def run(self, target_count: int, weight_count: int) -> SweepState:
        """Do the sweep, or finish the one that is saved."""
        state = self._load() or SweepState(
            next_step=self.measured_steps[-1],
            totals=self.rows.zeros(target_count, self.with_tokens),
            adjoint=Adjoint(*torch.zeros(2, target_count, weight_count, device=self.device)),
            product_norms_K=np.zeros(target_count),
            damped_norms_K=np.zeros(target_count),
        )
        if not state.next_step:
            return state
        steps = self.record.steps_backward(state.next_step)
        next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        try:
            for step in progress("Unrolling", steps, total=state.next_step, unit="steps", hidden=not self.ranks.first):
                self._take_step(state, step)
                if state.next_step and (now := time.monotonic()) > next_save:
                    self._save(state)
                    next_save = now + max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / _MAX_SAVING_SHARE)
        except KeyboardInterrupt:
            if state.is_consistent:
                self._save(state)
            if self.file:
                note("Stopping: the finished steps are kept. Rerun the same command to resume.")
            raise
        state.adjoint = None
        with self.ranks.share_errors():
            self._save(state)
        return state

    def _take_step(self, state: SweepState, step: RecordedStep) -> None:
        assert state.adjoint
        adjoint = state.adjoint
        if step.number in self.measured_steps:
            self.trajectory.set_weights(step.number + 1)  # the weights after this step's update
            gradients_KP = self.target_gradients().to(self.device) / len(self.measured_steps)
            adjoint = Adjoint(adjoint.weights_KP + gradients_KP, adjoint.momentum_KP)
        if step.skipped:
            state.adjoint, state.next_step = adjoint, step.number - 1
            return

        updates = self.trajectory.update_count(step.number)
        scale_P = self.trajectory.scale(step.number)  # 1 over Adam's denominator
        adjoint, direction_KP, step_size_P = self.optimizer.step(adjoint, step.rates, step.clip, updates, scale_P)
        self.trajectory.set_weights(step.number)
        token_scores, product_KP = self.loss.differentiate(step, direction_KP)
        if not all(np.isfinite(scores).all() for scores in token_scores) or not product_KP.sum().isfinite():
            raise GradattrError(
                f"Unrolling {self.record.run} gave numbers that are not finite at step {step.number:,}. Either the "
                "training itself diverged, or they overflow in this --dtype. Try --dtype float32."
            )
        factors_K = damping_factors(adjoint.weights_KP, product_KP, step_size_P)
        adjoint.weights_KP.addcmul_(product_KP, factors_K[:, None], value=-1)
        norms_K = (product_KP.square() @ scale_P).sqrt().cpu().numpy()

        state.is_consistent = False
        self.rows.add(state.totals, step, token_scores)
        state.product_norms_K += norms_K
        state.damped_norms_K += norms_K * (1 - factors_K.cpu().numpy())
        state.adjoint, state.next_step = adjoint, step.number - 1
        state.is_consistent = True

    def _save(self, state: SweepState) -> None:
        if self.file is None or not self.ranks.first:
            return
        tensors = state.totals | {"product_norms_K": state.product_norms_K, "damped_norms_K": state.damped_norms_K}
        if state.adjoint:
            tensors |= {name: tensor.cpu().numpy() for name, tensor in state.adjoint._asdict().items()}
        with OutputFolder(self.file.parent).write(self.file.name) as file:
            write_tensors(file, "sweep", {"next_step": state.next_step}, tensors)

    def _load(self) -> SweepState | None:
        def read() -> tuple[int, Totals] | None:
            if self.file is None or not self.file.exists():
                return None
            saved = TensorFile(self.file, "sweep")
            return saved.content["next_step"], {name: saved.read(name) for name in saved.entries}

        if (saved := self.ranks.run_on_first(read)) is None:
            return None
        next_step, arrays = saved
        last_step = self.measured_steps[-1]
        note(f"{last_step - next_step:,} of {last_step:,} steps are already in {self.file}.")
        tensors = [torch.from_numpy(arrays.pop(name)).to(self.device) for name in Adjoint._fields if name in arrays]
        norms = arrays.pop("product_norms_K"), arrays.pop("damped_norms_K")
        return SweepState(next_step, arrays, Adjoint(*tensors) if tensors else None, *norms)


def damping_factors(adjoint_KP: Tensor, product_KP: Tensor, step_size_P: Tensor) -> Tensor:
    """Return how much of each target's Gauss-Newton product to subtract from its adjoint, between 0 and 1.

    In a stable run the product undoes a part of the adjoint, and the factor is 1. If the learning rate is too high for
    the curvature, or momentum delays the correction, subtracting all of it would overshoot and the recursion could
    diverge. Real training is then held in check by clipping, Adam's denominator and the loss's nonlinearity, which the
    recursion leaves out. In their place, the subtraction stops where the adjoint is shortest, so it never grows.
    """
    scaled_KP = product_KP * step_size_P
    shortest_at_K = (scaled_KP * adjoint_KP).sum(1) / (scaled_KP * product_KP).sum(1)
    return shortest_at_K.nan_to_num(1).clamp(0, 1)
