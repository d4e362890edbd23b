"""Estimates the weights and Adam's denominator at every step of a run, from the few snapshots that were saved.

Only the snapshots on either side of the current step are in memory. In tensor names, P is all trained weights,
flattened.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.follow.snapshot_files import MIN_DENOMINATOR, has_denominators, read_denominators, read_weights
from gradattr.collection.loaded_model import LoadedModel
from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.training.record.rates import is_adam
from gradattr.training.record.training_run import TrainingRun

# In Adam's first updates, a denominator is tiny wherever a few gradients happened to cancel. Any change to the batch
# changes it too, so treating it as a constant would inflate those steps' scores. A later one is used in its place.
_NOISY_UPDATES = 4


class Trajectory:
    """The path of a recorded run through weight space. Steps count from 1."""

    def __init__(self, run: TrainingRun, model: LoadedModel, loading: ModelOptions) -> None:
        assert run.record
        self._model, self._loading, self._last = model, loading, run.step
        steps = [(max(step.rates), not step.skipped) for step in run.record.steps(run.step)]
        rates, is_applied = map(np.array, zip(*steps, strict=True))
        self._update_counts = is_applied.cumsum()
        # The weights move in proportion to the learning rate, so its sum says how far they have come before a step.
        self._distances = np.concatenate([[0, 0], (rates * is_applied).cumsum()])

        snapshots = run.snapshots()
        # A snapshot file has the weights from before its step, and a checkpoint has those from after it.
        self._weight_files = {step + path.is_dir(): path for step, path in snapshots.items()} | {1: run.record.start}
        self._scale_files = {step: path for step, path in snapshots.items() if has_denominators(path)}
        later_files = {
            step: path for step, path in self._scale_files.items() if self.update_count(step) > _NOISY_UPDATES
        }
        self._scale_files = later_files or self._scale_files
        self._is_adam = is_adam(run.record)
        if self._is_adam and not self._scale_files:
            raise GradattrError(
                f"{run.folder} was trained with Adam, but none of its snapshots or checkpoints has Adam's state. "
                "Train again with gradattr.Recorder, and without save_only_model."
            )
        self._weights = _Neighbors(sorted(self._weight_files), self._read_weights)
        self._denominators = _Neighbors(sorted(self._scale_files), self._read_denominators)

    def update_count(self, step: int) -> int:
        """Return how many updates the optimizer had made after this step. Skipped steps do not count."""
        return int(self._update_counts[step - 1])

    @contextmanager
    def at_final_weights(self) -> Iterator[None]:
        """Give the model the run's final weights. When the block ends, it gets back those that it had before."""
        parameters = self._model.selection.parameters
        originals = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}
        try:
            self.set_weights(self._last + 1)
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data.copy_(originals[name])

    def set_weights(self, step: int) -> None:
        """Give the model the weights at which this step's gradient was computed."""
        (start, earlier_P), (end, later_P) = self._weights.around(step)
        length = self._distances[end] - self._distances[start]
        fraction = (self._distances[step] - self._distances[start]) / length if length else 0.0
        selection = self._model.selection
        parts = selection.split(torch.lerp(earlier_P, later_P, float(fraction)))
        values = [parts[name].view(shape) for name, shape in selection.shapes.items()]
        torch._foreach_copy_([selection.parameters[name].data for name in selection.shapes], values)

    def scale(self, step: int) -> Tensor:
        """Return 1 over Adam's denominator in this step, or ones under SGD."""
        if not self._is_adam:
            return torch.ones(self._model.selection.numel, device=self._model.device)
        (start, earlier_P), (end, later_P) = self._denominators.around(step)
        fraction = (step - start) / (end - start) if end > start else 0.0
        # A weight that had no gradient yet, such as a rare token's embedding, has only Adam's epsilon here. By the
        # time that it matters, it has had one. Squares are interpolated, because those are what Adam averages.
        earlier_P = torch.where(earlier_P > MIN_DENOMINATOR, earlier_P, later_P)
        scale_P = torch.lerp(earlier_P.square(), later_P.square(), fraction).rsqrt_()
        return scale_P.masked_fill_(earlier_P <= MIN_DENOMINATOR, 0)

    def _read_weights(self, step: int) -> Tensor:
        path = self._weight_files[step]
        weights = dict(read_weights(path, self._model.module, self._loading))
        for name, shape in self._model.selection.shapes.items():
            if name not in weights or tuple(weights[name].shape) != shape:
                raise GradattrError(f"{path} does not have the model's weight {name}, of shape {list(shape)}.")
        return self._flatten(weights.get)

    def _read_denominators(self, step: int) -> Tensor:
        names = list(self._model.selection.shapes)
        return self._flatten(read_denominators(self._scale_files[step], self._model.module, names))

    def _flatten(self, read: Callable[[str], Tensor | None]) -> Tensor:
        """Join one tensor for each parameter. Where `read` has none, the result is 0."""
        selection = self._model.selection
        values_P = torch.zeros(selection.numel, device=self._model.device)
        for name, part in selection.split(values_P).items():
            if (value := read(name)) is not None:
                part.copy_(value.detach().flatten())
        return values_P


class _Neighbors:
    """Reads the saved tensors on either side of a step, and keeps them until the sweep has moved past them."""

    def __init__(self, steps: Sequence[int], read: Callable[[int], Tensor]) -> None:
        self._steps, self._read = steps, read
        self._loaded: dict[int, Tensor] = {}

    def around(self, step: int) -> list[tuple[int, Tensor]]:
        """Return the nearest saved steps before and after, with their tensors. Beyond the ends, both are the same."""
        index = bisect_right(self._steps, step)
        wanted = self._steps[max(index - 1, 0)], self._steps[min(index, len(self._steps) - 1)]
        self._loaded = {saved: tensor for saved, tensor in self._loaded.items() if saved in wanted}
        for saved in set(wanted) - self._loaded.keys():
            self._loaded[saved] = self._read(saved)
        return [(saved, self._loaded[saved]) for saved in wanted]
