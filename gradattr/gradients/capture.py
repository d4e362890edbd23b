"""Hooks that collect per-example gradients during one backward pass through a frozen model.

`per_example.py` makes one `GradientCapture` for each batch. Shape suffixes: B rows, S sequences, T positions, L labeled
positions, M and N a layer's output and input features.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from gradattr.errors import GradattrError
from gradattr.gradients.pieces import Dense, Factors, RoutedFactors, Sink
from gradattr.gradients.rules import Rule, bias_piece, layer_input

# How a layer's tokens are arranged:
#   sequences  [S, ...]           the usual
#   flat       [S * T, features]  as in OPT's MLP
#   shared     [1, T, features]   computed once for the batch, as GPT-2's positions are
#   labelled   [L, features]      only where logits are needed, as in the output head
Layout = Literal["sequences", "flat", "shared", "labelled"]


@dataclass(frozen=True)
class HookedLayer:
    """A layer whose parameters' gradients are computed by a rule from `rules.py`."""

    path: str
    layer: nn.Module
    rule: Rule
    layout: Layout
    names: dict[str, str]  # maps "weight" or "bias" to the parameter's name, for the selected ones


class TokenSink(Protocol):
    """Receives each layer's inputs and output gradients token by token, so that a score can be split by token."""

    def add_tokens(self, hooked: HookedLayer, logits_per_row: Sequence[int], x: Tensor, g: Tensor) -> None: ...

    def add_routed(self, name: str, piece: Factors | RoutedFactors) -> None: ...


class _Tap(torch.autograd.Function):
    """An identity function on a layer's output, whose backward pass calls `deliver(layer input, output gradient)`.

    The input is saved through autograd, so activation checkpointing drops and recomputes it like any other. The
    model is frozen, so `anchor` is a dummy leaf that makes the output require a gradient. The backward pass then
    reaches the lowest tapped layer and stops there.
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


class GradientCapture:
    """Collects the per-example gradients of one batch, and passes them to `sink` as the backward pass produces them.

    Args:
        hooked_layers: The layers to hook.
        autograd_parameters: Parameters whose gradient is read from `.grad`. They need a batch of one row.
        sink: Receives each gradient.
        rows: The number of rows in the batch.
        shape_ST: The shape of the batch's token ids.
        unscale_B: A factor for each row's gradient, which undoes float16 loss scaling.
        token_sink: Also receives the layers' inputs and output gradients, before they are summed over tokens.
    """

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
        self.rows = rows
        self.sequences, self.positions = shape_ST
        self._hooked_layers = hooked_layers
        self._autograd_parameters = autograd_parameters
        self._sink = sink
        self._unscale_B = unscale_B
        self._token_sink = token_sink
        self.anchor = torch.zeros((), requires_grad=True)
        self.leaves = [self.anchor, *autograd_parameters.values()]  # what the backward pass differentiates
        # The model may be called several times for a batch (see logits.py). These are set before each call.
        self.logits_per_row: Sequence[int] = ()
        self.last_call = True

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Install the hooks for the duration of this context."""
        with ExitStack() as hooks:
            for hooked in self._hooked_layers:
                # Prepended, so that it sees the output before any of the user's hooks changes it.
                hook = hooked.layer.register_forward_hook(
                    partial(self._forward_hook, hooked), with_kwargs=True, prepend=True
                )
                hooks.enter_context(hook)
            for name, parameter in self._autograd_parameters.items():
                hooks.callback(parameter.requires_grad_, parameter.requires_grad)
                hooks.callback(setattr, parameter, "grad", None)
                parameter.requires_grad_()
                hooks.enter_context(
                    parameter.register_post_accumulate_grad_hook(partial(self._deliver_autograd_gradient, name))
                )
            yield
            for name, parameter in self._autograd_parameters.items():
                self._deliver_autograd_gradient(name, parameter)

    def backward(self, output: Any, gradient: Tensor) -> None:
        """Run the backward pass from `output`, which is a tensor or its `GradientEdge`."""
        # The rules, transforms and reducers run inside this pass, and autocast would round their products.
        with torch.autocast(gradient.device.type, enabled=False):
            torch.autograd.backward([output], [gradient], inputs=self.leaves)

    def tap(self, output: Tensor, x: Tensor, deliver: Callable[[Tensor, Tensor], None]) -> Tensor:
        """Return a replacement for `output` that calls `deliver(x, output's gradient)` in the backward pass."""
        return _Tap.apply(output, x.detach(), self.anchor, deliver)

    def take(self, name: str, piece: Dense | Factors | RoutedFactors) -> None:
        """Accept a gradient for all rows that was computed without the hooks, as the fused blocks do."""
        gradient, *rest = piece
        self._sink(name, 0, type(piece)(self._unscale(gradient, 0), *rest))

    def take_routed(self, name: str, piece: Factors | RoutedFactors) -> None:
        """Accept an expert's gradient. Its tokens are ordered by sequence, then choice of expert, then position."""
        self.take(name, piece)
        if self._token_sink:
            self._token_sink.add_routed(name, piece._replace(left_BTM=self._unscale(piece.left_BTM, 0)))

    def _deliver_autograd_gradient(self, name: str, parameter: Tensor) -> None:
        if self.last_call and parameter.grad is not None:
            with torch.autocast(parameter.device.type, enabled=False):
                self._sink(name, 0, Dense(self._unscale(parameter.grad.to_dense()[None].float(), 0)))
            parameter.grad = None

    def _forward_hook(self, hooked: HookedLayer, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        x = layer_input(layer, args, kwargs)
        sequences, positions = self.sequences, self.positions
        expected_lengths = {"sequences": sequences, "flat": sequences * positions, "shared": 1}
        if x is None or len(output) != expected_lengths.get(hooked.layout, sum(self.logits_per_row)):
            raise GradattrError(
                f"{hooked.path} arranges its tokens differently from batch to batch, so its gradient cannot be split "
                "by row. Add --plain-autograd."
            )
        if hooked.layout == "shared":
            x, output = x.expand(sequences, *x.shape[1:]), output.expand(sequences, *output.shape[1:])
        return self.tap(output, x, partial(self._deliver, hooked, self.logits_per_row))

    def _deliver(self, hooked: HookedLayer, logits_per_row: Sequence[int], x: Tensor, g: Tensor) -> None:
        """Split a layer's input `x` and output gradient `g` by row, and apply the layer's rule."""
        x = x.to(g.device)
        if self._token_sink:
            self._token_sink.add_tokens(hooked, logits_per_row, x, self._unscale(g[None], 0)[0])
        if hooked.layout != "labelled":
            # A pair's two sequences are adjacent, so this joins them into one row of twice the tokens.
            features = x.shape[-1:] if x.is_floating_point() else ()
            self._apply_rule(hooked, 0, x.reshape(self.rows, -1, *features), g.reshape(self.rows, -1, g.shape[-1]))
            return
        for row, (x_TN, g_TM) in enumerate(zip(x.split(logits_per_row), g.split(logits_per_row), strict=True)):
            if len(g_TM):
                self._apply_rule(hooked, row, x_TN[None], g_TM[None])

    def _apply_rule(self, hooked: HookedLayer, first_row: int, x: Tensor, g: Tensor) -> None:
        g = self._unscale(g, first_row)
        for attribute, name in hooked.names.items():
            self._sink(name, first_row, hooked.rule(hooked.layer, x, g) if attribute == "weight" else bias_piece(g))

    def _unscale(self, g: Tensor, first_row: int) -> Tensor:
        if self._unscale_B is None:
            return g
        factors = self._unscale_B[first_row : first_row + len(g)].to(g.device)
        return g.float() * factors.view(-1, *[1] * (g.ndim - 1))
