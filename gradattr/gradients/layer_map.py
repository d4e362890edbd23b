"""Chooses how the per-example gradient of each selected parameter is computed. It runs once for each model.

The choice comes from running the model on a tiny fixed batch (the probe batch), and never from its name. There are
four methods, and the first three are checked against autograd:

- a rule (rules.py) computes the gradient from a layer's input and output gradient, if only that layer uses the weight;
- fused mixture-of-experts layers get a forward pass that exposes each token's routing (experts.py);
- a parameter without a rule is given one copy for each row (copies.py);
- any other needs plain autograd, and the rows then run one at a time.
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
from gradattr.gradients.experts import Experts, attach_experts, find_experts
from gradattr.gradients.forward import (
    PROBE_LABELED_POSITIONS,
    PROBE_POSITIONS,
    PROBE_SEQUENCES,
    ForwardPass,
    probe_logits,
)
from gradattr.gradients.parameters import Location, SelectedParameters, watch_parameters
from gradattr.gradients.rules import is_routed, layer_input, rule_for
from gradattr.gradients.self_check import find_disagreeing_layers, find_uses_outside_layers
from gradattr.models.distributed.sharded import fsdp1_units, reshard
from gradattr.models.names import canonical_name
from gradattr.models.state import preserve_model_state

# Reasons why a parameter needs plain autograd. They are shown to the user.
_NO_RULE = "its layer has no rule"
_USED_OUTSIDE = "it is also used outside its layer"


@dataclass(frozen=True)
class LayerMap:
    """Says which method computes the per-example gradient of each selected parameter."""

    forward: ForwardPass
    hooked_layers: list[HookedLayer]
    repeated: frozenset[str]  # parameters whose gradient may arrive in several pieces, such as tied embeddings
    autograd_parameters: dict[str, str]  # maps a parameter's name to the reason why it needs plain autograd
    experts: Sequence[Experts] = ()
    copies: RowCopies = field(default_factory=RowCopies)
    unreached: Mapping[Location, str] = field(default_factory=dict)  # unused by text, as in a vision tower

    def with_autograd_for_unreached(self) -> "LayerMap":
        """Return a copy that uses plain autograd for the unreached parameters, instead of assuming zero."""
        reasons = dict.fromkeys(self.unreached.values(), "only some rows may reach it")
        return dataclasses.replace(self, autograd_parameters=self.autograd_parameters | reasons, unreached={})


def map_layers(forward: ForwardPass, selection: SelectedParameters) -> LayerMap:
    """Choose a method for each selected parameter, by running the model on the probe batch."""
    experts = find_experts(forward, selection.locations)
    expert_parameters = {name for layer in experts for name in layer.names.values()}
    with attach_experts(experts, None):
        hooked_layers, calls, uses = _trace_layers(forward, selection)
        reasons = {
            name: _USED_OUTSIDE if calls[name] else _NO_RULE
            for name in selection.shapes
            if name not in expert_parameters and (not calls[name] or uses[name] > calls[name])
        }
        for hooked in _find_failing_layers(forward, _drop_parameters(hooked_layers, reasons)):
            reasons |= dict.fromkeys(hooked.names.values(), "its rule disagrees with autograd")
        hooked_layers = _drop_parameters(hooked_layers, reasons)
        no_rule = {location: name for location, name in selection.locations.items() if reasons.get(name) == _NO_RULE}
        unreached, copies = _handle_parameters_without_rule(forward, selection, no_rule, uses)
    handled = {*unreached.values(), *copies.weights}
    reasons = {name: reason for name, reason in reasons.items() if name not in handled}

    layers_holding = Counter(selection.locations.values())
    usable_experts = []
    for layer in experts:
        # `Experts.forward` detaches the weights, so any use that autograd saw is somewhere else.
        if any(uses[name] or layers_holding[name] > 1 for name in layer.names.values()):
            reasons |= dict.fromkeys(layer.names.values(), _USED_OUTSIDE)
        else:
            usable_experts.append(layer)

    repeated = {name for name in calls if calls[name] > 1}
    # Only the output head has the layout "labelled". It runs once for each chunk of the logits.
    repeated |= {name for hooked in hooked_layers if hooked.layout == "labelled" for name in hooked.names.values()}
    layer_map = LayerMap(forward, hooked_layers, frozenset(repeated), reasons, usable_experts, copies, unreached)
    # If autograd is needed anyway, it also takes the unreached parameters. They may be experts that other rows reach.
    return layer_map.with_autograd_for_unreached() if reasons else layer_map


def _handle_parameters_without_rule(
    forward: ForwardPass, selection: SelectedParameters, no_rule: Mapping[Location, str], uses: Counter[str]
) -> tuple[dict[Location, str], RowCopies]:
    """Return those of `no_rule` that the probe batch does not use, and per-row copies of the others if they work."""
    # Both need `substitute_parameters`, and FSDP1 replaces the same attributes itself.
    if not no_rule or fsdp1_units(forward.model):
        return {}, RowCopies()
    # peft takes a parameter out of its layer, and puts it back, to adapt it.
    adapted = {layer.get_base_layer() for layer in forward.model.modules() if isinstance(layer, ParamWrapper)}
    no_rule = {location: name for location, name in no_rule.items() if location[0] not in adapted}
    unreached = _find_unreached(forward, {location: name for location, name in no_rule.items() if not uses[name]})
    reached = {location: name for location, name in no_rule.items() if location not in unreached}
    return unreached, find_copies(forward, reached, selection)


def _find_unreached(forward: ForwardPass, locations: Mapping[Location, str]) -> dict[Location, str]:
    """Return those of these parameters that the probe batch does not use.

    Autograd's graph is not enough to tell, since it does not show the tensors that FSDP puts in a parameter's place.
    """
    used: set[str] = set()
    if locations:
        with watch_parameters(locations, used.add), torch.no_grad():
            probe_logits(forward)
        reshard(forward.model)
    return {location: name for location, name in locations.items() if name not in used}


def _find_failing_layers(forward: ForwardPass, hooked_layers: list[HookedLayer]) -> list[HookedLayer]:
    """Check one layer of each kind against autograd, and return all layers of the kinds that disagree."""

    def kind(hooked: HookedLayer) -> tuple[object, ...]:
        # A layer whose `forward` was replaced is a separate kind, since checking a sibling would not cover it.
        override = vars(hooked.layer).get("forward")
        override = override.func if isinstance(override, partial) else override
        return (
            re.sub(r"\d+", "", hooked.path),
            type(hooked.layer),
            hooked.layout,
            getattr(override, "__code__", id(override)),
        )

    one_of_each_kind = list({kind(hooked): hooked for hooked in hooked_layers}.values())
    failed = {kind(hooked) for hooked in find_disagreeing_layers(forward, one_of_each_kind)}
    return [hooked for hooked in hooked_layers if kind(hooked) in failed]


def _trace_layers(
    forward: ForwardPass, selection: SelectedParameters
) -> tuple[list[HookedLayer], Counter[str], Counter[str]]:
    """Return the layers that can be hooked, and for each parameter their calls and its uses in autograd's graph."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in selection.parameters.items()}
    layouts: dict[nn.Module, list[Layout | None]] = defaultdict(list)

    def record(hooked: HookedLayer, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        known = layer_input(layer, args, kwargs) is not None and isinstance(output, Tensor)
        layouts[layer].append(_infer_layout(hooked.path, output) if known else None)
        # Under FSDP, these are not the tensors that the layer holds between passes.
        names.update({getattr(layer, attribute): name for attribute, name in hooked.names.items()})

    candidates = []
    reshard(forward.model)
    with preserve_model_state(forward.model), ExitStack() as hooks, torch.enable_grad():
        for path, layer in forward.model.named_modules():
            selected = {
                key: selection.locations[layer, key]
                for key in ("weight", "bias")
                if (layer, key) in selection.locations
            }
            rule = rule_for(layer) if selected else None
            if rule:
                hooked = HookedLayer(canonical_name(path), layer, rule, "sequences", selected)  # layout is set below
                candidates.append(hooked)
                hooks.enter_context(
                    layer.register_forward_hook(partial(record, hooked), with_kwargs=True, prepend=True)
                )
            if any(weight.element_size() == 1 for weight in layer.parameters(recurse=False)):  # quantized
                hooks.enter_context(layer.register_forward_hook(partial(_check_passes_gradient, canonical_name(path))))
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
    if fsdp1_units(forward.model):
        # FSDP1's weights are views of one flat tensor, so they do not appear in autograd's graph.
        for name in find_uses_outside_layers(forward, selection.locations):
            uses[name] = calls[name] + 1  # more uses than calls means that it is used outside its layer
    return hooked_layers, calls, uses


def _check_passes_gradient(path: str, _: nn.Module, args: Any, output: Any) -> None:
    """Refuse an inference-only quantized kernel. Gradients below it would silently be incomplete."""
    if args and getattr(args[0], "requires_grad", False) and isinstance(output, Tensor) and not output.requires_grad:
        raise GradattrError(f"{path} is quantized and passes no gradient to its input. Load the model dequantized.")


def _infer_layout(path: str, output: Tensor) -> Layout | None:
    """Tell how a layer arranges its tokens from the shape of its output on the probe batch."""
    if output.ndim >= 3:
        if len(output) == PROBE_SEQUENCES:
            return "sequences"
        return "shared" if output.shape[:2] == (1, PROBE_POSITIONS) else None
    # An expert sees whichever tokens are routed to it, and their number may fit by chance.
    if output.ndim < 2 or is_routed(path):
        return None
    flat: dict[int, Layout] = {
        PROBE_SEQUENCES * PROBE_POSITIONS: "flat",
        PROBE_SEQUENCES * len(PROBE_LABELED_POSITIONS): "labelled",
    }
    return flat.get(len(output))


def _count_uses(output: Tensor, names: dict[Tensor, str]) -> Counter[str]:
    """Count the edges that lead to each named parameter in the autograd graph of `output`."""
    uses = Counter[str]()
    waiting = [output.grad_fn] if output.grad_fn else []
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and hasattr(node, "variable"):
                uses[names.get(node.variable, "")] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses


def _drop_parameters(hooked_layers: list[HookedLayer], names: Collection[str]) -> list[HookedLayer]:
    kept = []
    for hooked in hooked_layers:
        remaining = {attribute: name for attribute, name in hooked.names.items() if name not in names}
        if remaining:
            kept.append(dataclasses.replace(hooked, names=remaining))
    return kept
