"""Runs one batch through the model, and passes each row's gradient through a transform to a reducer.

The collector calls `PerExampleGradients.compute` for every batch. Shape suffixes: B rows, S sequences, T tokens, M
and N a matrix's two sides.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradattr.data import Batch, Stop
from gradattr.errors import GradattrError
from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.experts import attach_experts
from gradattr.gradients.forward import ForwardPass
from gradattr.gradients.fused_llama import FusedStack
from gradattr.gradients.layer_map import LayerMap
from gradattr.gradients.objectives import Objective
from gradattr.gradients.parameters import SelectedParameters, watch_parameters
from gradattr.gradients.pieces import Dense, Factors, GradientPiece, Sink, slice_rows
from gradattr.gradients.reducers import OverflowCheck, Reducer
from gradattr.gradients.transforms import Transform
from gradattr.models.memory import empty_float32, upload

# The range of float16 is too narrow for gradients, so each row's loss is scaled until its logits' largest
# gradient is near this, and scaled down again if that overflows.
_FLOAT16_GRADIENT = 256.0
_FLOAT16_TRIES = 5
# The number of gradient elements that are materialized at a time, unless a single row has more.
_MATERIALIZED_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 26}


class ParameterReached(Exception):
    """Raised when a batch uses a parameter that the probe batch did not. Its argument is the parameter's name."""


def _raise_reached(name: str) -> None:
    raise ParameterReached(name)


@dataclass
class PerExampleGradients:
    """Computes the gradient of `objective` for each row of a batch, by the methods that `layer_map` chose."""

    layer_map: LayerMap
    selection: SelectedParameters
    objective: Objective
    float16: bool  # whether the model computes in float16, and so needs loss scaling
    fused: FusedStack | None  # the fused Llama backward, if the model can use it

    @property
    def forward(self) -> ForwardPass:
        return self.layer_map.forward

    @property
    def stop(self) -> Stop:
        return self.objective.stop

    @property
    def one_row_at_a_time(self) -> bool:
        return bool(self.layer_map.autograd_parameters)

    def compute(self, batch: Batch, transform: Transform | None, reducer: Reducer, buffers: Sequence[Tensor]) -> Tensor:
        """Add the rows' gradients to the reducer's zeroed `buffers`, and return the rows' losses.

        This does not wait for the GPU, except in float16.
        """
        if not self.float16:
            return self._backward(batch, transform, reducer, buffers, None)[0]
        if not reducer.sums_over_rows:
            return self._scaled_backward(batch, transform, reducer, buffers)[0]
        # A pass at the wrong scale must not reach the sums, so the scale is found by passes that keep nothing.
        _, scale_B = self._scaled_backward(batch, transform, OverflowCheck(dense=reducer.dense), buffers)
        return self._backward(batch, transform, reducer, buffers, scale_B)[0]

    def _scaled_backward(
        self, batch: Batch, transform: Transform | None, reducer: Reducer, buffers: Sequence[Tensor]
    ) -> tuple[Tensor, np.ndarray]:
        """Repeat the pass until float16 neither overflows nor underflows. Returns the losses and their last scales."""
        weights_B = np.abs(batch.weights_S[:: batch.sequences_per_row]).astype(np.float64)
        gains_B = np.full(len(batch.rows_B), _FLOAT16_GRADIENT)
        overflowed_B = np.zeros(len(batch.rows_B), dtype=bool)
        for _ in range(_FLOAT16_TRIES):
            for buffer in buffers:
                buffer.zero_()
            scale_B = np.exp2(np.round(np.log2(gains_B / np.where(weights_B > 0, weights_B, 1))))
            losses_B, largest = self._backward(batch, transform, reducer, buffers, scale_B)
            overflow_B = (~buffers[0].isfinite().all(1) & losses_B.isfinite()).cpu().numpy()
            largest_B = largest.cpu().numpy()
            overflowed_B |= overflow_B
            underflow_B = (largest_B > 0) & (largest_B * gains_B < _FLOAT16_GRADIENT / 64) & ~overflowed_B
            if not self.forward.max_over_ranks(int((overflow_B | underflow_B).any())):
                break
            gains_B[overflow_B] /= 32
            gains_B[underflow_B] = _FLOAT16_GRADIENT / np.maximum(largest_B[underflow_B], 1e-20)
        return losses_B, scale_B

    def _backward(
        self,
        batch: Batch,
        transform: Transform | None,
        reducer: Reducer,
        buffers: Sequence[Tensor],
        scale_B: np.ndarray | None,
    ) -> tuple[Tensor, Tensor]:
        """Run one pass. Returns each row's loss, and its largest gradient with respect to a logit."""
        rows, layer_map, forward = len(batch.rows_B), self.layer_map, self.forward
        reducer.start(batch)
        objective = self.objective.for_batch(forward, batch)

        def reduce(name: str, first_row: int, piece: GradientPiece) -> None:
            reducer.add(buffers, name, slice(first_row, first_row + len(piece[0])), piece)

        def transform_and_reduce(name: str, first_row: int, piece: GradientPiece) -> None:
            reduce(name, first_row, transform.before_sum(name, piece) if transform else piece)

        # Gradients stay as factors, unless the transform or the reducer needs them in full.
        dense = None
        if (transform is not None and transform.dense) or reducer.dense:
            always_zero = {
                name for name in layer_map.unreached.values() if transform is None or transform.keeps_zero(name)
            }
            shapes = {name: shape for name, shape in self.selection.shapes.items() if name not in always_zero}
            dense = _DenseSink(transform, shapes, layer_map.repeated, rows, forward.device, reduce)

        # A token sink needs the hooks, which the fused blocks bypass.
        fused = self.fused if self.fused and not reducer.token_sink and self.fused.may_run(batch.ids_ST) else None
        unscale_B = None if scale_B is None else upload((1 / scale_B).astype(np.float32), forward.device)
        # A linear result can be scaled back at the end, and the factors then stay in half precision.
        unscale_last = reducer.linear and dense is None
        capture = GradientCapture(
            fused.hooked_outside if fused else layer_map.hooked_layers,
            {name: self.selection.parameters[name] for name in layer_map.autograd_parameters},
            dense or transform_and_reduce,
            rows,
            batch.ids_ST.shape,
            None if unscale_last else unscale_B,
            reducer.token_sink,
        )
        scale_S = np.repeat(np.ones(rows) if scale_B is None else scale_B, batch.sequences_per_row)

        # The objective runs the model, and `capture` passes each gradient on as the backward pass reaches it.
        with ExitStack() as stack:
            if fused:
                stack.enter_context(fused.attached(capture))
            else:
                stack.enter_context(forward.attention_kernels(capture.positions))
            stack.enter_context(attach_experts(layer_map.experts, capture))
            stack.enter_context(layer_map.copies.attached(capture))
            stack.enter_context(watch_parameters(layer_map.unreached, _raise_reached))
            losses_B, largest_B = objective.backward(forward, batch, scale_S, capture)

        if dense is not None:
            with torch.autocast(forward.device.type, enabled=False):
                dense.close()
        if unscale_last and unscale_B is not None:
            for buffer in buffers:
                buffer.mul_(unscale_B[:, None])
        return losses_B, largest_B


@dataclass
class _DenseSink:
    """Sums each parameter's pieces into a full gradient, transforms it, and passes it to `sink`.

    A `repeated` parameter, such as a tied embedding, may get more pieces at any time, so it is held until `close`.
    """

    transform: Transform | None
    shapes: Mapping[str, Sequence[int]]
    repeated: frozenset[str]
    rows: int
    device: torch.device
    sink: Sink
    _pending: dict[tuple[str, int], list[GradientPiece]] = field(default_factory=lambda: defaultdict(list))
    _emitted: set[str] = field(default_factory=set)

    def __call__(self, name: str, first_row: int, piece: GradientPiece) -> None:
        if self.transform:
            piece = self.transform.before_sum(name, piece)
        if name in self.repeated:
            for offset in range(len(piece[0])):
                self._accumulate(name, first_row + offset, slice_rows(piece, offset, offset + 1))
            return
        if name in self._emitted:
            raise GradattrError(f"{name} is used more often in some batches than in others. Add --plain-autograd.")
        self._emitted.add(name)
        step = max(1, _MATERIALIZED_AT_ONCE[self.device.type] // math.prod(self.shapes[name]))
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            self._emit(name, start, self._materialize(name, stop - start, [slice_rows(piece, start, stop)]))

    def close(self) -> None:
        """Emit the held parameters, and zeros for unused ones, since Adam steps even on a zero gradient."""
        for name in self.shapes:
            if name not in self._emitted:
                for row in range(self.rows):
                    self._emit(name, row, self._materialize(name, 1, self._pending.pop((name, row), [])))

    def _accumulate(self, name: str, row: int, piece: GradientPiece) -> None:
        pieces = self._pending[name, row]
        pieces.append(piece)
        # For a long row, the full gradient takes less memory than its factors.
        if sum(tensor.numel() for part in pieces for tensor in part) > math.prod(self.shapes[name]):
            pieces[:] = [Dense(self._materialize(name, 1, pieces))]

    def _materialize(self, name: str, rows: int, pieces: list[GradientPiece]) -> Tensor:
        if pieces and isinstance(pieces[0], Factors):
            total, pieces = _multiply_factors(*pieces[0]), pieces[1:]
        else:
            total = torch.zeros(rows, *self.shapes[name], dtype=torch.float32, device=self.device)
        for piece in pieces:
            piece.add_to(total)
        return total

    def _emit(self, name: str, first_row: int, gradient: Tensor) -> None:
        if self.transform:
            self.transform.apply(name, gradient.view(len(gradient), -1))
        self.sink(name, first_row, Dense(gradient))


def _multiply_factors(left_BTM: Tensor, right_BTN: Tensor) -> Tensor:
    if not left_BTM.is_cpu and left_BTM.dtype == right_BTN.dtype and left_BTM.element_size() < 4:
        # Products of half-precision numbers are exact in float32, and a GPU makes them ten times as fast.
        return torch.bmm(left_BTM.mT, right_BTN, out_dtype=torch.float32)
    left_BTM, right_BTN = left_BTM.float(), right_BTN.float()
    total_BMN = empty_float32(len(left_BTM), left_BTM.shape[-1], right_BTN.shape[-1], device=left_BTM.device)
    return torch.bmm(left_BTM.mT, right_BTN, out=total_BMN)
