"""The rule for fused experts, whole or under LoRA: one 3-D weight for each projection, and tokens routed among them.

Their forward pass is run here, since transformers' own does not show which row each expert's tokens came from.
Suffixes give shapes: L tokens, K experts a token, P = L * K pairs of the two, E experts, R the rank.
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
from gradattr.gradients.capture import Capture
from gradattr.gradients.forward import POSITIONS, SEQUENCES, TOLERANCE, Forward, probe_logits
from gradattr.gradients.parameters import Place, standing_in
from gradattr.gradients.pieces import Factors, Routed
from gradattr.models.sharded import reshard
from gradattr.models.state import has_hooks, is_library_code, wrapped_forward

# torch's grouped product needs rows that start at multiples of this many bytes.
_ALIGNMENT = 16


@dataclass(frozen=True)
class _Routing:
    experts_P: Tensor  # ascending
    tokens_P: Tensor
    ends_E: Tensor
    places_LK: Tensor  # where each of a token's pairs was sorted to

    @classmethod
    def of(cls, experts_LK: Tensor, count: int) -> "_Routing":
        experts_P, order_P = experts_LK.flatten().sort(stable=True)
        ends_E = torch.searchsorted(experts_P, torch.arange(count, device=experts_P.device), right=True, out_int32=True)
        return cls(experts_P, order_P // experts_LK.shape[1], ends_E, order_P.argsort().view_as(experts_LK))

    def product(self, x_PN: Tensor, weight_ENM: Tensor) -> Tensor:
        x_PN = x_PN.to(weight_ENM.dtype)
        aligned = not any(side * x_PN.element_size() % _ALIGNMENT for side in weight_ENM.shape[1:])
        aligned = aligned and weight_ENM.data_ptr() % _ALIGNMENT == 0 and x_PN.dtype != torch.float64
        if aligned and (not x_PN.is_cuda or torch.cuda.get_device_capability(x_PN.device) >= (8, 0)):
            return torch._grouped_mm(x_PN.contiguous(), weight_ENM, offs=self.ends_E)
        parts = zip(x_PN.tensor_split(self.ends_E[:-1].tolist()), weight_ENM, strict=True)
        return torch.cat([part @ weight_NM for part, weight_NM in parts])


@dataclass(frozen=True, eq=False)
class Experts:
    """`wrappers` are peft's, one for each adapted projection, from the outermost in."""

    layer: Any
    wrappers: tuple[Any, ...]
    names: Mapping[Place, str]  # of the selected parameters

    @property
    def outermost(self) -> nn.Module:
        return self.wrappers[0] if self.wrappers else self.layer

    def adapters(self) -> Iterator[tuple[str, nn.Linear, nn.Linear, float]]:
        """The projection, A, B and the scaling of each active adapter."""
        for own in self.wrappers:
            for name in own.active_adapters:
                if name in own.lora_A:
                    yield own.parameter_name, own.lora_A[name], own.lora_B[name], own.scaling[name]

    def forward(self, capture: Capture | None, _: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden_LF, experts_LK, weights_LK = *args, *kwargs.values()
        if capture is not None and len(hidden_LF) != capture.sequences * capture.positions:
            raise GradattrError("The experts are given only some of a batch's tokens. Add --plain-autograd.")
        layer, routing = self.layer, _Routing.of(experts_LK, len(self.layer.down_proj))
        first, activation = ("gate_up_proj", layer._apply_gate) if layer.has_gate else ("up_proj", layer.act_fn)
        inner_PI = activation(self._linear(first, hidden_LF[routing.tokens_P], routing, capture))
        out_PF = self._linear("down_proj", inner_PI, routing, capture)
        out_LKF = out_PF.index_select(0, routing.places_LK.flatten()).unflatten(0, experts_LK.shape)
        return (out_LKF * weights_LK[..., None]).sum(1).to(hidden_LF.dtype)

    def _linear(self, key: str, x_PN: Tensor, routing: _Routing, capture: Capture | None) -> Tensor:
        layer, count = self.layer, len(routing.ends_E)

        def tapped(place: Place, output: Tensor, x: Tensor, rule: Callable[..., Factors | Routed]) -> Tensor:
            if capture is None or place not in self.names:
                return output
            return capture.tap(output, x, partial(_deliver, capture, self.names[place], routing, rule))

        weight = getattr(layer, key).detach()
        out_PM = routing.product(x_PN, weight if layer.is_transposed else weight.mT)
        out_PM = tapped((layer, key), out_PM, x_PN, partial(_weight_rule, layer.is_transposed))
        if layer.has_bias:
            out_PM = out_PM + getattr(layer, f"{key}_bias").detach()[routing.experts_P]
            out_PM = tapped((layer, f"{key}_bias"), out_PM, routing.experts_P, partial(_bias_rule, count))
        # peft would add the adapter to a copy of the whole weight, and autograd would keep that for every layer.
        for _, down, up, scaling in (adapter for adapter in self.adapters() if adapter[0] == key):
            down_ERN = down.weight.detach().to(weight.dtype).unflatten(0, (count, -1))
            up_EMR = up.weight.detach().to(weight.dtype).unflatten(1, (-1, count)).permute(2, 0, 1)
            rank, filler = down_ERN.shape[1], -down_ERN.shape[1] % 8
            low_PR = routing.product(x_PN, pad(down_ERN, (0, 0, 0, filler)).mT)
            low_PR = tapped((down, "weight"), low_PR, x_PN, partial(_down_rule, count, rank)) * scaling
            change_PM = routing.product(low_PR, pad(up_EMR, (0, filler)).contiguous().mT)
            out_PM = out_PM + tapped((up, "weight"), change_PM, low_PR, partial(_up_rule, count, rank))
        return out_PM


def _deliver(
    capture: Capture, name: str, routing: _Routing, rule: Callable[..., Factors | Routed], x: Tensor, g: Tensor
) -> None:
    """Each of a sequence's K choices of expert is laid out as a sequence of its own."""
    places = routing.places_LK.unflatten(0, (capture.sequences, -1)).mT.reshape(capture.rows, -1)
    with torch.autocast(g.device.type, enabled=False):
        capture.take_routed(name, rule(routing.experts_P[places], x[places], g[places]))


def _weight_rule(transposed: bool, experts_BT: Tensor, x_BTN: Tensor, g_BTM: Tensor) -> Factors | Routed:
    return Routed(x_BTN, g_BTM, experts_BT) if transposed else Routed(g_BTM, x_BTN, experts_BT)


def _bias_rule(count: int, experts_BT: Tensor, _: Tensor, g_BTM: Tensor) -> Factors | Routed:
    return Factors(_spread(torch.ones_like(g_BTM[..., :1]), experts_BT, count).flatten(2), g_BTM)


def _down_rule(count: int, rank: int, experts_BT: Tensor, x_BTN: Tensor, g_BTR: Tensor) -> Factors | Routed:
    return Factors(_spread(g_BTR[..., :rank], experts_BT, count).flatten(2), x_BTN)


def _up_rule(count: int, rank: int, experts_BT: Tensor, low_BTR: Tensor, g_BTM: Tensor) -> Factors | Routed:
    return Factors(g_BTM, _spread(low_BTR[..., :rank], experts_BT, count).mT.flatten(2))


def _spread(x_BTR: Tensor, experts_BT: Tensor, count: int) -> Tensor:
    """[B, T, E, R], with zeros for the experts that were not chosen."""
    chosen_BTE = experts_BT[..., None] == torch.arange(count, device=experts_BT.device)
    return chosen_BTE[..., None] * x_BTR[:, :, None]


@contextmanager
def experts_attached(experts: Sequence[Experts], capture: Capture | None) -> Iterator[None]:
    with ExitStack() as stack:
        for own in experts:
            stack.enter_context(wrapped_forward(own.outermost, partial(own.forward, capture)))
        yield


def find_experts(forward: Forward, places: Mapping[Place, str]) -> list[Experts]:
    """Those with a selected parameter, whose own forward pass gives on the probe batch what this file's does."""
    candidates = list(_candidates(forward.model, places))
    if not candidates:
        return []
    verdicts: list[list[bool]] = [[] for _ in candidates]

    def compare(experts: Experts, verdict: list[bool], run: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        given = [*args, *kwargs.values()]
        verdict.append(len(given) == 3 and all(isinstance(x, Tensor) and x.ndim == 2 for x in given))
        if not verdict[-1] or len(given[0]) != SEQUENCES * POSITIONS or given[1].is_floating_point():
            verdict[-1] = False
            return run(*args, **kwargs)
        with standing_in(_loud_adapters(experts)):
            own, ours = run(*args, **kwargs), experts.forward(None, None, *args, **kwargs)
        allowed = max(TOLERANCE[own.dtype], TOLERANCE[forward.dtype]) * own.float().norm()
        verdict[-1] = not (ours - own).float().norm() > allowed
        return own

    with ExitStack() as stack, torch.no_grad():
        for experts, verdict in zip(candidates, verdicts, strict=True):
            stack.enter_context(wrapped_forward(experts.outermost, partial(compare, experts, verdict)))
        probe_logits(forward)
    reshard(forward.model)
    return [
        own
        for own, verdict in zip(candidates, verdicts, strict=True)
        if not forward.max_over_ranks(int(verdict != [True]))
    ]


def _candidates(model: nn.Module, places: Mapping[Place, str]) -> Iterator[Experts]:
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
        names = {place: places[place] for place in covered if place in places}
        plain = all(key in projections for key, *_ in experts.adapters()) and all(map(_is_plain, modules[1:]))
        plain = plain and all(is_library_code(type(module).forward) for module in modules)
        weights = [layer._parameters.get(key) for key in projections]
        if names and plain and "forward" not in vars(modules[0]) and all(map(_is_float, weights)):
            yield Experts(layer, experts.wrappers, names)


def _is_plain(module: nn.Module) -> bool:
    return not has_hooks(module) and "forward" not in vars(module)


def _is_float(weight: Tensor | None) -> bool:
    return weight is not None and weight.dtype in TOLERANCE


def _loud_adapters(experts: Experts) -> dict[Place, Tensor]:
    """Random matrices that change the output by about its own size. A small or zero B would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    matrices: dict[Place, Tensor] = {}
    for key, down, up, scaling in experts.adapters():
        size = getattr(experts.layer, key)[0].float().std()
        rank = len(down.weight) // len(experts.layer.down_proj)
        for matrix, scale in ((down, size), (up, 1 / (scaling * rank**0.5 or 1))):
            matrices[matrix, "weight"] = torch.randn(matrix.weight.shape, generator=generator).to(matrix.weight) * scale
    return matrices
