"""Settles how each selected parameter is collected.

No model is trusted by name. A parameter takes a rule only if autograd's graph shows that it is used nowhere but in
layers with that rule, and if one layer of each kind agrees with autograd. Small parameters with no rule get a copy for
each row, if that agrees with autograd too.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from gradattr.errors import GradattrError
from gradattr.gradients.capture import HookedLayer, Layout
from gradattr.gradients.copies import RowCopies, find_copies
from gradattr.gradients.experts import Experts, experts_attached, find_experts
from gradattr.gradients.forward import LABELLED_POSITIONS, POSITIONS, SEQUENCES, Forward, probe_logits
from gradattr.gradients.parameters import Place, SelectedParameters, watching
from gradattr.gradients.rules import is_routed, layer_input, rule_for
from gradattr.gradients.self_check import disagreeing, used_outside_their_layers
from gradattr.models.names import canonical_name
from gradattr.models.sharded import fsdp1_units, reshard
from gradattr.models.state import preserve_model_state

_NO_RULE, _USED_OUTSIDE = "its layer has no rule", "it is also used outside its layer"


@dataclass(frozen=True)
class LayerMap:
    forward: Forward
    hooked_layers: list[HookedLayer]
    repeated: frozenset[str]  # names whose gradient may arrive in several pieces
    autograd_parameters: dict[str, str]  # name to the reason why it needs plain autograd
    experts: Sequence[Experts] = ()
    copies: RowCopies = field(default_factory=RowCopies)
    unreached: Mapping[Place, str] = field(default_factory=dict)  # by text, as a vision tower's are

    def with_autograd_for_unreached(self) -> "LayerMap":
        reasons = dict.fromkeys(self.unreached.values(), "only some rows may reach it")
        return dataclasses.replace(self, autograd_parameters=self.autograd_parameters | reasons, unreached={})


def map_layers(forward: Forward, selection: SelectedParameters) -> LayerMap:
    experts = find_experts(forward, selection.places)
    with experts_attached(experts, None):
        found, uses = _with_rules(forward, selection, {name for own in experts for name in own.names.values()})
        # The experts' rule detaches their weights, so any use that autograd saw is another one.
        holders = Counter(selection.places.values())
        shared = [own for own in experts if any(uses[name] or holders[name] > 1 for name in own.names.values())]
        no_rule = {
            place: name for place, name in selection.places.items() if found.autograd_parameters.get(name) == _NO_RULE
        }
        unreached, copies = {}, RowCopies()
        if no_rule and not fsdp1_units(forward.model):  # FSDP1 hides a weight in the very way that a stand-in does
            # peft takes a parameter out of its layer, and puts it back, to adapt it.
            adapted = {layer.get_base_layer() for layer in forward.model.modules() if isinstance(layer, ParamWrapper)}
            no_rule = {place: name for place, name in no_rule.items() if place[0] not in adapted}
            unreached = _unreached(forward, {place: name for place, name in no_rule.items() if not uses[name]})
            copies = find_copies(forward, {p: name for p, name in no_rule.items() if p not in unreached}, selection)
    settled = {*unreached.values(), *copies.weights}
    autograd_parameters = {name: reason for name, reason in found.autograd_parameters.items() if name not in settled}
    autograd_parameters |= {name: _USED_OUTSIDE for own in shared for name in own.names.values()}
    experts = [own for own in experts if own not in shared]
    found = LayerMap(forward, found.hooked_layers, found.repeated, autograd_parameters, experts, copies, unreached)
    # Experts that are separate layers need autograd, and the probe batch reaches only some of them.
    return found.with_autograd_for_unreached() if autograd_parameters else found


def _unreached(forward: Forward, places: Mapping[Place, str]) -> dict[Place, str]:
    """Autograd's graph is not enough: it does not show the tensors that FSDP puts in a parameter's place."""
    used: set[str] = set()
    if places:
        with watching(places, used.add), torch.no_grad():
            probe_logits(forward)
        reshard(forward.model)
    return {place: name for place, name in places.items() if name not in used}


def _with_rules(
    forward: Forward, selection: SelectedParameters, of_experts: Collection[str]
) -> tuple[LayerMap, Counter[str]]:
    hooked_layers, calls, uses = _trace(forward, selection)
    autograd_parameters = {}
    for name in used_outside_their_layers(forward, selection.places) if fsdp1_units(forward.model) else ():
        uses[name] = calls[name] + 1  # FSDP1's weights are views of a flat tensor, so autograd's graph has none of them
    for name in selection.shapes:
        if name not in of_experts and (not calls[name] or uses[name] > calls[name]):
            autograd_parameters[name] = _USED_OUTSIDE if calls[name] else _NO_RULE
    hooked_layers = _without(hooked_layers, autograd_parameters)

    def kind(hooked: HookedLayer) -> tuple[object, ...]:
        # One layer may have been given a forward pass of its own, which its siblings' check would not cover.
        own = vars(hooked.layer).get("forward")
        own = own.func if isinstance(own, partial) else own
        return re.sub(r"\d+", "", hooked.path), type(hooked.layer), hooked.layout, getattr(own, "__code__", id(own))

    one_of_each_kind = list({kind(hooked): hooked for hooked in hooked_layers}.values())
    failed = {kind(hooked) for hooked in disagreeing(forward, one_of_each_kind)}
    for hooked in hooked_layers:
        if kind(hooked) in failed:
            autograd_parameters |= dict.fromkeys(hooked.names.values(), "its rule disagrees with autograd")
    hooked_layers = _without(hooked_layers, autograd_parameters)
    repeated = {name for name in calls if calls[name] > 1}
    # The head runs once for each part of the logits.
    repeated |= {name for hooked in hooked_layers if hooked.layout == "labelled" for name in hooked.names.values()}
    return LayerMap(forward, hooked_layers, frozenset(repeated), autograd_parameters), uses


def _trace(forward: Forward, selection: SelectedParameters) -> tuple[list[HookedLayer], Counter[str], Counter[str]]:
    """The layers that can be hooked, how often they use each parameter, and how often autograd sees it used."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in selection.parameters.items()}
    layouts: dict[nn.Module, list[Layout | None]] = defaultdict(list)

    def record(hooked: HookedLayer, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        known = layer_input(layer, args, kwargs) is not None and isinstance(output, Tensor)
        layouts[layer].append(_layout(hooked.path, output) if known else None)
        # Under FSDP, these are not the tensors that the layer holds at rest.
        names.update({getattr(layer, attribute): name for attribute, name in hooked.names.items()})

    candidates = []
    reshard(forward.model)
    with preserve_model_state(forward.model), ExitStack() as hooks, torch.enable_grad():
        for path, layer in forward.model.named_modules():
            held = {key: selection.places[layer, key] for key in ("weight", "bias") if (layer, key) in selection.places}
            if held and (rule := rule_for(layer)):
                candidates.append(hooked := HookedLayer(canonical_name(path), layer, rule, "sequences", held))
                hooks.enter_context(
                    layer.register_forward_hook(partial(record, hooked), with_kwargs=True, prepend=True)
                )
            if any(weight.element_size() == 1 for weight in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(partial(_require_gradient, canonical_name(path))))
        for parameter in selection.parameters.values():
            parameter.requires_grad_()
        uses = _count_uses(probe_logits(forward), names)
        reshard(forward.model)

    hooked_layers, calls = [], Counter[str]()
    for hooked in candidates:
        seen = layouts[hooked.layer]
        if len(set(seen)) == 1 and seen[0] is not None:
            hooked_layers.append(dataclasses.replace(hooked, layout=seen[0]))
            calls.update(dict.fromkeys(hooked.names.values(), len(seen)))
    return hooked_layers, calls, uses


def _require_gradient(path: str, _: nn.Module, args: Any, output: Any) -> None:
    """Some quantized kernels serve inference alone. The residual stream would carry on with a part of the gradient."""
    if args and getattr(args[0], "requires_grad", False) and isinstance(output, Tensor) and not output.requires_grad:
        raise GradattrError(f"{path} is quantized and passes no gradient to its input. Load the model dequantized.")


def _layout(path: str, output: Tensor) -> Layout | None:
    if output.ndim >= 3:
        if len(output) == SEQUENCES:
            return "sequences"
        return "shared" if output.shape[:2] == (1, POSITIONS) else None
    # An expert sees whichever tokens are routed to it, and their number may fit by chance.
    if output.ndim < 2 or is_routed(path):
        return None
    flat: dict[int, Layout] = {SEQUENCES * POSITIONS: "flat", SEQUENCES * len(LABELLED_POSITIONS): "labelled"}
    return flat.get(len(output))


def _count_uses(output: Tensor, names: dict[Tensor, str]) -> Counter[str]:
    uses = Counter[str]()
    waiting = [output.grad_fn] if output.grad_fn else []
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if (leaf := getattr(node, "variable", None)) is not None:
                uses[names.get(leaf, "")] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses


def _without(hooked_layers: list[HookedLayer], names: Collection[str]) -> list[HookedLayer]:
    kept = []
    for hooked in hooked_layers:
        if left := {attribute: name for attribute, name in hooked.names.items() if name not in names}:
            kept.append(dataclasses.replace(hooked, names=left))
    return kept
