"""Carries the targets' gradients backwards through a recorded run, and scores the tokens of each step on the way.

The adjoint is the derivative of a target's final objective with respect to the weights, and starts as the target's
gradient. For each step, from the last to the first:

    direction = the adjoint, taken back through the optimizer's update
    token scores += the slope of each token's loss along the direction
    adjoint -= the Gauss-Newton matrix of the step's loss, times the direction

The last line is how later steps undo what an earlier one did. Shape suffixes: K is targets, and P all trained weights.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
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

# In a stable run the adjoint shrinks, apart from small swings that momentum causes. Past this factor it has diverged.
MAX_GROWTH = 2.0
# A gain of 1 removes the part of the adjoint that a step's batch acts on. Above 2, that part comes back larger.
_MAX_DAMPED_GAIN = 1.0
_SECONDS_BETWEEN_SAVES = 60
_MAX_SAVING_SHARE = 0.05  # of the time


class UnstableRun(GradattrError):
    """The run cannot be unrolled, because the recursion diverges even when it is damped."""


@dataclass
class SweepState:
    """All that a sweep needs in order to continue."""

    next_step: int  # 0 once the sweep is finished
    is_damped: bool
    totals: Totals
    growth_K: np.ndarray  # the factor by which each adjoint's norm has grown since it was smallest
    adjoint: Adjoint | None  # None once the sweep is finished
    is_consistent: bool = field(default=True, compare=False)  # False while a step's results are being added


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
    file: Path | None  # where the state is saved; its name must identify the run, the rows and the targets

    def run(self, target_gradients: Callable[[], Tensor]) -> SweepState:
        """Finish the sweep, or start it from the [K, P] gradients that the function computes at the final weights."""
        state = self._load() or self._start(target_gradients, is_damped=False)
        if not self._take_steps(state) and not state.is_damped:
            note(f"The recursion diverges at step {state.next_step + 1:,}, so it starts again with damping.")
            del state  # frees its tensors
            state = self._start(target_gradients, is_damped=True)
            self._take_steps(state)
        if not (state.growth_K <= MAX_GROWTH).all():
            raise UnstableRun(
                f"{self.record.run} cannot be unrolled: the recursion diverges at step {state.next_step + 1:,}, even "
                "with damping. Its learning rate was too high for the curvature of its loss, or its numbers overflow "
                "in this --dtype. Use --exact --follow in place of --unroll, which leaves the curvature out."
            )
        return state

    def _start(self, target_gradients: Callable[[], Tensor], *, is_damped: bool) -> SweepState:
        self.trajectory.set_weights(self.last_step + 1)
        gradients_KP = target_gradients().to(self.device)
        totals = self.rows.zeros(len(gradients_KP), with_tokens=self.with_tokens)
        adjoint = Adjoint(gradients_KP, torch.zeros_like(gradients_KP))
        return SweepState(self.last_step, is_damped, totals, np.ones(len(gradients_KP), np.float32), adjoint)

    def _take_steps(self, state: SweepState) -> bool:
        """Take the remaining steps. Stop and return False if the recursion diverges."""
        if not state.next_step:
            return True
        steps = self.record.steps_backward(state.next_step)
        next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        try:
            for step in progress("Unrolling", steps, total=state.next_step, unit="steps", hidden=not self.ranks.first):
                self._take_step(state, step)
                if not (state.growth_K <= MAX_GROWTH).all():  # this also catches NaN
                    return False
                if state.next_step and (now := time.monotonic()) > next_save:
                    self._save(state)
                    next_save = now + max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / _MAX_SAVING_SHARE)
        except KeyboardInterrupt:
            if state.is_consistent and (state.growth_K <= MAX_GROWTH).all():
                self._save(state)
            if self.file:
                note("Stopping: the finished steps are kept. Rerun the same command to resume.")
            raise
        state.adjoint = None
        with self.ranks.share_errors():
            self._save(state)
        return True

    def _take_step(self, state: SweepState, step: RecordedStep) -> None:
        if step.skipped:
            state.next_step = step.number - 1
            return
        assert state.adjoint
        count, scale_P = self.trajectory.update_count(step.number), self.trajectory.scale(step.number)
        adjoint, direction_KP, step_size_P = self.optimizer.step(state.adjoint, step.rates, step.clip, count, scale_P)
        self.trajectory.set_weights(step.number)
        token_scores, product_KP = self.loss.differentiate(step, direction_KP)
        if state.is_damped:
            product_KP *= _damping(direction_KP, product_KP, step_size_P)[:, None]
        adjoint.weights_KP.sub_(product_KP)

        # Adam's denominator defines the norm in which a stable step cannot make the adjoint longer.
        before_K, after_K = (item.weights_KP.square() @ scale_P for item in (state.adjoint, adjoint))
        ratios_K = torch.where(before_K == 0, 1, after_K / before_K).sqrt().cpu().numpy()
        growth_K = self.ranks.broadcast(np.maximum(state.growth_K * ratios_K, 1))

        state.is_consistent = False
        self.rows.add(state.totals, step, token_scores)
        state.adjoint, state.growth_K, state.next_step = adjoint, growth_K, step.number - 1
        state.is_consistent = True

    def _save(self, state: SweepState) -> None:
        if self.file is None or not self.ranks.first:
            return
        tensors = state.totals | {"growth": state.growth_K}
        if state.adjoint:
            tensors |= {name: tensor.cpu().numpy() for name, tensor in state.adjoint._asdict().items()}
        with OutputFolder(self.file.parent).write(self.file.name) as file:
            write_tensors(file, "sweep", {"next_step": state.next_step, "is_damped": state.is_damped}, tensors)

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
        growth_K, adjoint = arrays.pop("growth"), Adjoint(*tensors) if tensors else None
        return SweepState(content["next_step"], content["is_damped"], arrays, growth_K, adjoint)


def _damping(direction_KP: Tensor, product_KP: Tensor, step_size_P: Tensor) -> Tensor:
    """Return the factor on each target's Gauss-Newton product that keeps the step from overshooting.

    The gain is the step size times the curvature, in the directions on which this step acts. Where it is too high,
    real training is held in check by the loss's nonlinearity, and forgets a change where the linear recursion would
    amplify it. Scaling the product down to a gain of 1 makes the recursion forget it too.
    """
    gains_K = (product_KP.square() @ step_size_P) / (product_KP * direction_KP).sum(1)
    return torch.where(gains_K > _MAX_DAMPED_GAIN, _MAX_DAMPED_GAIN / gains_K, 1)
