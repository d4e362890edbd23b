"""Hooks that take per-example gradients out of one backward pass through a frozen model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.errors import GradattrError
from gradattr.gradients.pieces import Dense, Factors, Routed, Sink
from gradattr.gradients.rules import Rule, bias_piece, layer_input
from gradattr.models.memory import upload

# How a layer's tokens are arranged:
#   sequences  [S, ...]           the usual
#   flat       [S * T, features]  as in OPT's MLP
#   shared     [1, T, features]   computed once for the batch, as GPT-2's positions are
#   labelled   [L, features]      only where logits are needed, as in the output head
Layout = Literal["sequences", "flat", "shared", "labelled"]


@dataclass(frozen=True)
class HookedLayer:
    """A layer with a rule, and the canonical names of its selected parameters."""

    path: str
    layer: nn.Module
    rule: Rule
    layout: Layout
    names: dict[str, str]  # by attribute, `weight` or `bias`


class TokenSink(Protocol):
    """Gets what layers saw, before a rule sums it over tokens."""

    def add_tokens(self, hooked: HookedLayer, logits_per_row: Sequence[int], x: Tensor, g: Tensor) -> None: ...

    def add_routed(self, name: str, piece: Factors | Routed) -> None: ...


class _Tap(torch.autograd.Function):
    """Passes a layer's output through, and in the backward pass hands its gradient and the input to `deliver`.

    The input is saved through autograd, so activation checkpointing drops and recomputes it like any other. The
    anchor makes the output need a gradient, so the backward pass reaches the lowest tap and goes no further.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, anchor: Tensor, deliver: Callable[..., None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.deliver = deliver
        return output.detach()  # not `output` itself, which could no longer be changed in place

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.deliver(ctx.saved_tensors[0], g)
        return g, None, None, None


class Capture:
    """The hooks for one batch. `autograd_parameters` get no hooks, and need a batch of one row."""

    def __init__(
        self,
        hooked_layers: Sequence[HookedLayer],
        autograd_parameters: Mapping[str, nn.Parameter],
        sink: Sink,
        rows: int,
        shape_ST: Sequence[int],
        unscale_B: Tensor | None = None,
        token_sink: TokenSink | None = None,
    ) -> None:
        assert rows == 1 or not autograd_parameters
        self._hooked_layers, self._autograd_parameters, self._sink = hooked_layers, autograd_parameters, sink
        self.rows, (self.sequences, self.positions), self._unscale_B = rows, shape_ST, unscale_B
        self._token_sink = token_sink
        self.anchor = torch.zeros((), requires_grad=True)
        self.leaves = [self.anchor, *autograd_parameters.values()]
        # Set before each call of the model: the positions with logits in each row, and whether it is the last call.
        self.logits_per_row: Sequence[int] = ()
        self.last_call = True

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for hooked in self._hooked_layers:
                # First in line, to see the output before any hook of the caller's changes it.
                hook = hooked.layer.register_forward_hook(partial(self._tap, hooked), with_kwargs=True, prepend=True)
                hooks.enter_context(hook)
            for name, parameter in self._autograd_parameters.items():
                hooks.callback(parameter.requires_grad_, parameter.requires_grad)
                hooks.callback(setattr, parameter, "grad", None)
                parameter.requires_grad_()
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._hand_over, name)))
            yield
            for name, parameter in self._autograd_parameters.items():
                self._hand_over(name, parameter)

    def weights(self, weights_L: np.ndarray, positions_L: np.ndarray, device: torch.device) -> Tensor:
        """Those of an objective's terms, each of which belongs to a flat position."""
        return upload(weights_L.astype(np.float32), device)

    def backward(self, output: Any, gradient: Tensor) -> None:
        """From a tensor, or its edge in the graph."""
        torch.autograd.backward([output], [gradient], inputs=self.leaves)

    def tap(self, output: Tensor, x: Tensor, deliver: Callable[[Tensor, Tensor], None]) -> Tensor:
        """What to use in place of `output`, for `deliver` to get `x` and its gradient in the backward pass."""
        return _Tap.apply(output, x.detach(), self.anchor, deliver)

    def take(self, name: str, piece: Dense | Factors | Routed) -> None:
        """A piece for all rows that was made without the hooks."""
        gradient, *rest = piece
        self._sink(name, 0, type(piece)(self._unscaled(gradient, 0), *rest))

    def take_routed(self, name: str, piece: Factors | Routed) -> None:
        """A piece whose tokens run over sequences, then each token's choices of expert, then positions."""
        self.take(name, piece)
        if self._token_sink:
            self._token_sink.add_routed(name, piece._replace(left_BTM=self._unscaled(piece.left_BTM, 0)))

    def _hand_over(self, name: str, parameter: Tensor) -> None:
        if self.last_call and parameter.grad is not None:
            with torch.autocast(parameter.device.type, enabled=False):
                self._sink(name, 0, Dense(self._unscaled(parameter.grad.to_dense()[None].float(), 0)))
            parameter.grad = None

    def _tap(self, hooked: HookedLayer, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        x = layer_input(layer, args, kwargs)
        sequences, positions = self.sequences, self.positions
        leading = {"sequences": sequences, "flat": sequences * positions, "shared": 1}
        if x is None or len(output) != leading.get(hooked.layout, sum(self.logits_per_row)):
            raise GradattrError(
                f"{hooked.path} arranges its tokens differently from batch to batch, so its gradient cannot be split "
                "by row. Add --plain-autograd."
            )
        if hooked.layout == "shared":
            x, output = x.expand(sequences, *x.shape[1:]), output.expand(sequences, *output.shape[1:])
        return self.tap(output, x, partial(self._deliver, hooked, self.logits_per_row))

    def _deliver(self, hooked: HookedLayer, logits_per_row: Sequence[int], x: Tensor, g: Tensor) -> None:
        x = x.to(g.device)
        if self._token_sink:
            with torch.autocast(g.device.type, enabled=False):
                self._token_sink.add_tokens(hooked, logits_per_row, x, self._unscaled(g[None], 0)[0])
        if hooked.layout != "labelled":
            # A pair's two sequences are adjacent, so this joins them into one row of twice the tokens.
            features = x.shape[-1:] if x.is_floating_point() else ()
            self._apply(hooked, 0, x.reshape(self.rows, -1, *features), g.reshape(self.rows, -1, g.shape[-1]))
            return
        for row, (x_TN, g_TM) in enumerate(zip(x.split(logits_per_row), g.split(logits_per_row), strict=True)):
            if len(g_TM):
                self._apply(hooked, row, x_TN[None], g_TM[None])

    def _apply(self, hooked: HookedLayer, first_row: int, x: Tensor, g: Tensor) -> None:
        with torch.autocast(g.device.type, enabled=False):
            g = self._unscaled(g, first_row)
            for attribute, name in hooked.names.items():
                self._sink(name, first_row, hooked.rule(hooked.layer, x, g) if attribute == "weight" else bias_piece(g))

    def _unscaled(self, g: Tensor, first_row: int) -> Tensor:
        if self._unscale_B is None:
            return g
        factors = self._unscale_B[first_row : first_row + len(g)].to(g.device)
        return g.float() * factors.view(-1, *[1] * (g.ndim - 1))
