"""Per-example gradients of fused mixture-of-experts layers, with or without LoRA.

Such a layer has one 3-D weight for each projection. Its forward pass is reimplemented here, because the one in
transformers does not show which row each expert's tokens came from. `layer_map.py` calls `find_experts` once, and
`per_example.py` runs each batch inside `attach_experts`.

Shape suffixes: B rows, T a row's tokens, L the batch's tokens, K experts per token, P = L * K (token, expert) pairs,
E experts, R LoRA rank, F hidden features, I an expert's inner features, M and N a projection's outputs and inputs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import pad

from gradattr.errors import GradattrError
from gradattr.gradients.capture import GradientCapture
from gradattr.gradients.forward import PROBE_POSITIONS, PROBE_SEQUENCES, TOLERANCE, ForwardPass, probe_logits
from gradattr.gradients.parameters import Location, substitute_parameters
from gradattr.gradients.pieces import Factors, RoutedFactors
from gradattr.models.distributed.sharded import reshard
from gradattr.models.state import has_hooks, is_library_code, wrapped_forward

# torch's grouped product needs rows that start at multiples of this many bytes.
_ALIGNMENT = 16


@dataclass(frozen=True)
class _Routing:
    """A batch's (token, expert) pairs, sorted by expert so that one grouped matrix product serves them all."""

    experts_P: Tensor  # ascending
    tokens_P: Tensor
    ends_E: Tensor  # where each expert's pairs end
    sorted_index_LK: Tensor  # where each of a token's pairs was sorted to

    @classmethod
    def of(cls, experts_LK: Tensor, count: int) -> "_Routing":
        experts_P, order_P = experts_LK.flatten().sort(stable=True)
        ends_E = torch.searchsorted(experts_P, torch.arange(count, device=experts_P.device), right=True, out_int32=True)
        return cls(experts_P, order_P // experts_LK.shape[1], ends_E, order_P.argsort().view_as(experts_LK))

    def product(self, x_PN: Tensor, weight_ENM: Tensor) -> Tensor:
        """Multiply each pair's vector by its expert's matrix."""
        x_PN = x_PN.to(weight_ENM.dtype)
        aligned = not any(size * x_PN.element_size() % _ALIGNMENT for size in weight_ENM.shape[1:])
        aligned = aligned and weight_ENM.data_ptr() % _ALIGNMENT == 0 and x_PN.dtype != torch.float64
        if aligned and (not x_PN.is_cuda or torch.cuda.get_device_capability(x_PN.device) >= (8, 0)):
            return torch._grouped_mm(x_PN.contiguous(), weight_ENM, offs=self.ends_E)
        parts = zip(x_PN.tensor_split(self.ends_E[:-1].tolist()), weight_ENM, strict=True)
        return torch.cat([part @ weight_NM for part, weight_NM in parts])


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer of fused experts that has selected parameters."""

    layer: Any
    wrappers: tuple[Any, ...]  # peft's, one for each adapted projection, outermost first
    names: Mapping[Location, str]  # of the selected parameters

    @property
    def outermost(self) -> nn.Module:
        return self.wrappers[0] if self.wrappers else self.layer

    def adapters(self) -> Iterator[tuple[str, nn.Linear, nn.Linear, float]]:
        """Yield the projection's name, the LoRA matrices A and B, and the scaling of each active adapter."""
        for wrapper in self.wrappers:
            for name in wrapper.active_adapters:
                if name in wrapper.lora_A:
                    yield wrapper.parameter_name, wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name]

    def forward(self, capture: GradientCapture | None, _: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Compute the layer's output. With a `capture`, the backward pass also delivers per-example gradients."""
        hidden_LF, experts_LK, weights_LK = *args, *kwargs.values()
        if capture is not None and len(hidden_LF) != capture.sequences * capture.positions:
            raise GradattrError("The experts are given only some of a batch's tokens. Add --plain-autograd.")
        layer, routing = self.layer, _Routing.of(experts_LK, len(self.layer.down_proj))
        first, activation = ("gate_up_proj", layer._apply_gate) if layer.has_gate else ("up_proj", layer.act_fn)
        inner_PI = activation(self._linear(first, hidden_LF[routing.tokens_P], routing, capture))
        out_PF = self._linear("down_proj", inner_PI, routing, capture)
        out_LKF = out_PF.index_select(0, routing.sorted_index_LK.flatten()).unflatten(0, experts_LK.shape)
        return (out_LKF * weights_LK[..., None]).sum(1).to(hidden_LF.dtype)

    def _linear(self, key: str, x_PN: Tensor, routing: _Routing, capture: GradientCapture | None) -> Tensor:
        """Apply the projection named `key`, with its bias and adapters."""
        layer, count = self.layer, len(routing.ends_E)

        def tap(location: Location, output: Tensor, x: Tensor, rule: Callable[..., Factors | RoutedFactors]) -> Tensor:
            if capture is None or location not in self.names:
                return output
            return capture.tap(output, x, partial(_deliver, capture, self.names[location], routing, rule))

        weight = getattr(layer, key).detach()
        out_PM = routing.product(x_PN, weight if layer.is_transposed else weight.mT)
        out_PM = tap((layer, key), out_PM, x_PN, partial(_weight_rule, layer.is_transposed))
        if layer.has_bias:
            out_PM = out_PM + getattr(layer, f"{key}_bias").detach()[routing.experts_P]
            out_PM = tap((layer, f"{key}_bias"), out_PM, routing.experts_P, partial(_bias_rule, count))
        # peft would add the adapter to a copy of the whole weight, and autograd would keep that for every layer.
        for projection, down, up, scaling in self.adapters():
            if projection != key:
                continue
            down_ERN = down.weight.detach().to(weight.dtype).unflatten(0, (count, -1))
            up_EMR = up.weight.detach().to(weight.dtype).unflatten(1, (-1, count)).permute(2, 0, 1)
            rank = down_ERN.shape[1]
            padding = -rank % 8  # keeps the rows aligned for the grouped product
            low_PR = routing.product(x_PN, pad(down_ERN, (0, 0, 0, padding)).mT)
            low_PR = tap((down, "weight"), low_PR, x_PN, partial(_down_rule, count, rank)) * scaling
            change_PM = routing.product(low_PR, pad(up_EMR, (0, padding)).contiguous().mT)
            out_PM = out_PM + tap((up, "weight"), change_PM, low_PR, partial(_up_rule, count, rank))
        return out_PM


def _deliver(
    capture: GradientCapture,
    name: str,
    routing: _Routing,
    rule: Callable[..., Factors | RoutedFactors],
    x: Tensor,
    g: Tensor,
) -> None:
    """Regroup the pairs by row and apply `rule`. Each of a sequence's K choices is laid out as a separate sequence."""
    pairs_BT = routing.sorted_index_LK.unflatten(0, (capture.sequences, -1)).mT.reshape(capture.rows, -1)
    capture.take_routed(name, rule(routing.experts_P[pairs_BT], x[pairs_BT], g[pairs_BT]))


def _weight_rule(transposed: bool, experts_BT: Tensor, x_BTN: Tensor, g_BTM: Tensor) -> Factors | RoutedFactors:
    return RoutedFactors(x_BTN, g_BTM, experts_BT) if transposed else RoutedFactors(g_BTM, x_BTN, experts_BT)


def _bias_rule(count: int, experts_BT: Tensor, _: Tensor, g_BTM: Tensor) -> Factors | RoutedFactors:
    return Factors(_spread_over_experts(torch.ones_like(g_BTM[..., :1]), experts_BT, count).flatten(2), g_BTM)


def _down_rule(count: int, rank: int, experts_BT: Tensor, x_BTN: Tensor, g_BTR: Tensor) -> Factors | RoutedFactors:
    return Factors(_spread_over_experts(g_BTR[..., :rank], experts_BT, count).flatten(2), x_BTN)


def _up_rule(count: int, rank: int, experts_BT: Tensor, low_BTR: Tensor, g_BTM: Tensor) -> Factors | RoutedFactors:
    return Factors(g_BTM, _spread_over_experts(low_BTR[..., :rank], experts_BT, count).mT.flatten(2))


def _spread_over_experts(x_BTR: Tensor, experts_BT: Tensor, count: int) -> Tensor:
    """Expand `x` to [B, T, E, R], with zeros for the experts that were not chosen."""
    chosen_BTE = experts_BT[..., None] == torch.arange(count, device=experts_BT.device)
    return chosen_BTE[..., None] * x_BTR[:, :, None]


@contextmanager
def attach_experts(experts: Sequence[Experts], capture: GradientCapture | None) -> Iterator[None]:
    """Make these layers run `Experts.forward` within this context."""
    with ExitStack() as stack:
        for layer in experts:
            stack.enter_context(wrapped_forward(layer.outermost, partial(layer.forward, capture)))
        yield


def find_experts(forward: ForwardPass, locations: Mapping[Location, str]) -> list[Experts]:
    """Return the expert layers that have a selected parameter and that `Experts.forward` reproduces.

    A layer must be called exactly once on the probe batch, and give the same output both ways.
    """
    matches: dict[Experts, list[bool]] = {experts: [] for experts in _find_candidates(forward.model, locations)}
    if not matches:
        return []

    def compare(experts: Experts, run: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if not _are_expert_inputs([*args, *kwargs.values()]):
            matches[experts].append(False)
            return run(*args, **kwargs)
        with substitute_parameters(_random_adapter_weights(experts)):
            expected = run(*args, **kwargs)
            actual = experts.forward(None, None, *args, **kwargs)
        allowed = max(TOLERANCE[expected.dtype], TOLERANCE[forward.dtype]) * expected.float().norm()
        matches[experts].append(not (actual - expected).float().norm() > allowed)  # NaN is no mismatch
        return expected

    with ExitStack() as stack, torch.no_grad():
        for experts in matches:
            stack.enter_context(wrapped_forward(experts.outermost, partial(compare, experts)))
        probe_logits(forward)
    reshard(forward.model)
    return [experts for experts, calls in matches.items() if not forward.max_over_ranks(int(calls != [True]))]


def _are_expert_inputs(inputs: list[Any]) -> bool:
    """Return whether these are hidden states, expert indices and routing weights for all of the probe's tokens."""
    if len(inputs) != 3 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in inputs):
        return False
    return len(inputs[0]) == PROBE_SEQUENCES * PROBE_POSITIONS and not inputs[1].is_floating_point()


def _find_candidates(model: nn.Module, locations: Mapping[Location, str]) -> Iterator[Experts]:
    """Yield the expert layers that have a selected parameter, unquantized weights and unmodified code."""
    wrapper_of = {module.base_layer: module for module in model.modules() if isinstance(module, ParamWrapper)}
    for layer in model.modules():
        # transformers gives these to every class of experts that its interchangeable kernels can run.
        if not all(hasattr(layer, key) for key in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
            continue
        modules = [layer]
        while modules[0] in wrapper_of:
            modules.insert(0, wrapper_of[modules[0]])
        experts = Experts(layer, tuple(modules[:-1]), {})
        projections = ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")
        covered = [(layer, key + ending) for key in projections for ending in ("", "_bias")]
        covered += [(matrix, "weight") for _, down, up, _ in experts.adapters() for matrix in (down, up)]
        names = {location: locations[location] for location in covered if location in locations}
        plain = all(key in projections for key, *_ in experts.adapters()) and all(map(_is_plain, modules[1:]))
        plain = plain and all(is_library_code(type(module).forward) for module in modules)
        weights = [layer._parameters.get(key) for key in projections]
        if names and plain and "forward" not in vars(modules[0]) and all(map(_is_float, weights)):
            yield Experts(layer, experts.wrappers, names)


def _is_plain(module: nn.Module) -> bool:
    return not has_hooks(module) and "forward" not in vars(module)


def _is_float(weight: Tensor | None) -> bool:
    return weight is not None and weight.dtype in TOLERANCE


def _random_adapter_weights(experts: Experts) -> dict[Location, Tensor]:
    """Make LoRA matrices that change the output substantially. A small or zero B would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    matrices: dict[Location, Tensor] = {}
    for key, down, up, scaling in experts.adapters():
        size = getattr(experts.layer, key)[0].float().std()
        rank = len(down.weight) // len(experts.layer.down_proj)
        for matrix, scale in ((down, size), (up, 1 / (scaling * rank**0.5 or 1))):
            matrices[matrix, "weight"] = torch.randn(matrix.weight.shape, generator=generator).to(matrix.weight) * scale
    return matrices
