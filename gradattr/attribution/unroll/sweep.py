"""Carries the targets' gradients backwards through a recorded run, and scores the tokens of each step on the way.

The adjoint is the derivative of a target's final objective with respect to the weights, and starts as the target's
gradient. For each step, from the last to the first:

    direction = the adjoint, taken back through the optimizer's update
    token scores += the slope of each token's loss along the direction
    adjoint -= the Gauss-Newton matrix of the step's loss, times the direction

The last line is how later steps undo what an earlier one did. Shape suffixes: K is targets, and P all trained weights.
"""

import math
import time
from collections.abc import Callable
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
from gradattr.utils.console import format_count, note, progress
from gradattr.utils.outputs import OutputFolder

# In a stable run the adjoint only shrinks. If it grows by this factor, the recursion has begun to overshoot.
MAX_GROWTH = 1.25
# The limit on each step's gain (see `_damping`) in each attempt. A target whose adjoint grows goes on to the next.
# At the last limit, the usual momentum of 0.9 no longer makes it oscillate.
GAIN_LIMITS = (math.inf, 1.0, 0.25, 0.03)
_SECONDS_BETWEEN_SAVES = 60
_MAX_SAVING_SHARE = 0.05  # of the time
_STATE_ARRAYS = ("targets_K", "diverged", "growth_K")


class UnstableRun(GradattrError):
    """The run cannot be unrolled, because the recursion diverges even when it is damped."""


@dataclass
class SweepState:
    """All that a sweep needs in order to continue."""

    attempt: int  # an index into GAIN_LIMITS
    next_step: int  # 0 once the attempt is finished
    totals: Totals
    targets_K: np.ndarray  # the targets of this attempt that have not diverged, as columns of the totals
    diverged: np.ndarray  # those that have
    growth_K: np.ndarray  # the factor by which each adjoint's norm has grown since it was smallest
    adjoint: Adjoint | None  # None once the attempt is finished
    is_consistent: bool = True  # False while a step's results are being added


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """One backward pass over a run, for a few targets. Every rank runs it, and holds the same state."""

    record: RunRecord
    last_step: int
    trajectory: Trajectory
    optimizer: ReverseOptimizer
    loss: StepLoss
    rows: TrainingRows
    ranks: Ranks
    device: torch.device
    with_tokens: bool
    damp: bool  # whether to try again with damping if the recursion diverges
    file: Path | None  # where the state is saved; its name must identify the run, the rows and the targets

    def run(self, target_gradients: Callable[[], Tensor]) -> SweepState:
        """Finish the sweep, or start it from the [K, P] gradients that the function computes at the final weights."""
        state = self._load() or self._start(target_gradients, None)
        self._take_steps(state)
        if not self.damp and (state.attempt or len(state.diverged)):
            raise UnstableRun(f"{self.record.run} cannot be unrolled without damping.")
        while len(state.diverged):
            if state.attempt + 1 == len(GAIN_LIMITS):
                raise UnstableRun(
                    f"{self.record.run} cannot be unrolled: the recursion diverges, even with damping. Its learning "
                    "rate was too high for the curvature of its loss, or its numbers overflow in this --dtype. "
                    "Use --exact --follow in place of --unroll, which leaves the curvature out."
                )
            note(f"The recursion diverged for {format_count(len(state.diverged), 'target')}. Retrying with damping.")
            state = self._start(target_gradients, state)
            self._take_steps(state)
        return state

    def _start(self, target_gradients: Callable[[], Tensor], previous: SweepState | None) -> SweepState:
        """Begin the first attempt for all targets, or the next one for those that diverged in `previous`."""
        self.trajectory.set_weights(self.last_step + 1)
        gradients_KP = target_gradients().to(self.device)
        targets_K, totals = np.arange(len(gradients_KP)), self.rows.zeros(len(gradients_KP), self.with_tokens)
        if previous:
            is_finished = ~np.isin(targets_K, previous.diverged)
            totals["rows"][:, is_finished] = previous.totals["rows"][:, is_finished]
            targets_K, gradients_KP = previous.diverged, gradients_KP[previous.diverged.tolist()]
        return SweepState(
            attempt=previous.attempt + 1 if previous else 0,
            next_step=self.last_step,
            totals=totals,
            targets_K=targets_K,
            diverged=targets_K[:0],
            growth_K=np.ones(len(targets_K), np.float32),
            adjoint=Adjoint(gradients_KP, torch.zeros_like(gradients_KP)),
        )

    def _take_steps(self, state: SweepState) -> None:
        """Take the remaining steps of an attempt, or stop early if every target diverges."""
        if state.adjoint is None:
            return
        steps = self.record.steps_backward(state.next_step)
        next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        try:
            for step in progress("Unrolling", steps, total=state.next_step, unit="steps", hidden=not self.ranks.first):
                self._take_step(state, step)
                if not len(state.targets_K):
                    break
                if state.next_step and (now := time.monotonic()) > next_save:
                    self._save(state)
                    next_save = now + max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / _MAX_SAVING_SHARE)
        except KeyboardInterrupt:
            if state.is_consistent and len(state.targets_K):
                self._save(state)
            if self.file:
                note("Stopping: the finished steps are kept. Rerun the same command to resume.")
            raise
        state.adjoint, state.next_step = None, 0
        with self.ranks.share_errors():
            self._save(state)

    def _take_step(self, state: SweepState, step: RecordedStep) -> None:
        if step.skipped:
            state.next_step = step.number - 1
            return
        assert state.adjoint
        count, scale_P = self.trajectory.update_count(step.number), self.trajectory.scale(step.number)
        adjoint, direction_KP, step_size_P = self.optimizer.step(state.adjoint, step.rates, step.clip, count, scale_P)
        self.trajectory.set_weights(step.number)
        token_scores, product_KP = self.loss.differentiate(step, direction_KP)
        if state.attempt:
            product_KP *= _damping(direction_KP, product_KP, step_size_P, GAIN_LIMITS[state.attempt])[:, None]
        adjoint.weights_KP.sub_(product_KP)

        # The step sizes define the norm in which a stable step cannot make the adjoint longer.
        before_K, after_K = (item.weights_KP.square() @ step_size_P for item in (state.adjoint, adjoint))
        ratios_K = torch.where(before_K == 0, 1, after_K / before_K).sqrt().cpu().numpy()
        growth_K = self.ranks.broadcast(np.maximum(state.growth_K * ratios_K, 1))
        # No score depends on the adjoint from before the first step, so there only NaN and infinity count.
        is_stable_K = growth_K <= MAX_GROWTH if step.number > 1 else np.isfinite(growth_K)
        if not is_stable_K.all():
            adjoint = Adjoint(*(tensor[np.flatnonzero(is_stable_K).tolist()] for tensor in adjoint))

        state.is_consistent = False
        self.rows.add(state.totals, state.targets_K, step, token_scores)
        state.diverged = np.append(state.diverged, state.targets_K[~is_stable_K])
        state.targets_K, state.growth_K = state.targets_K[is_stable_K], growth_K[is_stable_K]
        state.adjoint, state.next_step = adjoint, step.number - 1
        state.is_consistent = True

    def _save(self, state: SweepState) -> None:
        if self.file is None or not self.ranks.first:
            return
        tensors = state.totals | {name: getattr(state, name) for name in _STATE_ARRAYS}
        if state.adjoint:
            tensors |= {name: tensor.cpu().numpy() for name, tensor in state.adjoint._asdict().items()}
        with OutputFolder(self.file.parent).write(self.file.name) as file:
            write_tensors(file, "sweep", {"next_step": state.next_step, "attempt": state.attempt}, tensors)

    def _load(self) -> SweepState | None:
        def read() -> tuple[dict, Totals] | None:
            if self.file is None or not self.file.exists():
                return None
            saved = TensorFile(self.file, "sweep")
            return saved.content, {name: saved.read(name) for name in saved.entries}

        if (saved := self.ranks.run_on_first(read)) is None:
            return None
        content, arrays = saved
        tensors = [torch.from_numpy(arrays.pop(name)).to(self.device) for name in Adjoint._fields if name in arrays]
        note(f"{self.last_step - content['next_step']:,} of {self.last_step:,} steps are already in {self.file}.")
        targets_K, diverged, growth_K = (arrays.pop(name) for name in _STATE_ARRAYS)
        adjoint = Adjoint(*tensors) if tensors else None
        return SweepState(content["attempt"], content["next_step"], arrays, targets_K, diverged, growth_K, adjoint)


def _damping(direction_KP: Tensor, product_KP: Tensor, step_size_P: Tensor, limit: float) -> Tensor:
    """Return the factor on each target's Gauss-Newton product that keeps the step from overshooting.

    The gain is the step size times the curvature, in the directions on which this step acts. A gain of 1 removes that
    part of the adjoint. A higher one overshoots, and so does a lower one that momentum delays. Real training is then
    held in check by clipping, by Adam's denominator and by the loss's nonlinearity, all of which the recursion leaves
    out. Scaling the product down to a gain of `limit` stands in for them.
    """
    gains_K = (product_KP.square() @ step_size_P) / (product_KP * direction_KP).sum(1)
    return torch.where(gains_K > limit, limit / gains_K, 1)
