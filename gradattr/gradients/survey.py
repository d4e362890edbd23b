"""Settles how each selected parameter is collected.

No model is trusted by name. A parameter takes the batched path only if autograd's graph shows that it is used
nowhere but in layers with a rule, and if one layer of each kind agrees with autograd.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradattr.gradients.backward import Forward
from gradattr.gradients.capture import Layout, Site
from gradattr.gradients.check import disagreeing
from gradattr.gradients.rules import layer_input, rule_for
from gradattr.gradients.selection import Selection
from gradattr.gradients.trial import LABELLED_POSITIONS, POSITIONS, SEQUENCES, trial_logits
from gradattr.models.names import canonical_name
from gradattr.models.sharded import release
from gradattr.models.state import restored


@dataclass(frozen=True)
class Survey:
    forward: Forward
    sites: list[Site]
    repeated: frozenset[str]  # names whose gradient may arrive in several pieces
    unruled: dict[str, str]  # name to the reason why it needs plain autograd


def survey(forward: Forward, selection: Selection) -> Survey:
    sites, calls, uses = _trace(forward, selection)
    unruled = {}
    for name in selection.shapes:
        if not calls[name] or uses[name] > calls[name]:
            unruled[name] = "it is also used outside its layer" if calls[name] else "its layer has no rule"
    sites = _without(sites, unruled)

    def kind(site: Site) -> tuple[object, ...]:
        # One layer may have been given a forward pass of its own, which its siblings' check would not cover.
        own = vars(site.layer).get("forward")
        own = own.func if isinstance(own, partial) else own
        return re.sub(r"\d+", "", site.path), type(site.layer), site.layout, getattr(own, "__code__", id(own))

    failed = {kind(site) for site in disagreeing(forward, list({kind(site): site for site in sites}.values()))}
    unruled |= {
        name: "its rule disagrees with autograd" for s in sites if kind(s) in failed for name in s.names.values()
    }
    sites = _without(sites, unruled)
    in_chunks = {name for site in sites if site.layout == "labelled" for name in site.names.values()}
    return Survey(forward, sites, frozenset(in_chunks | {name for name in calls if calls[name] > 1}), unruled)


def _trace(forward: Forward, selection: Selection) -> tuple[list[Site], Counter[str], Counter[str]]:
    """The layers that can be tapped, how often they use each parameter, and how often autograd sees it used."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in selection.parameters.items()}
    layouts: dict[nn.Module, list[Layout | None]] = defaultdict(list)

    def record(site: Site, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        known = layer_input(layer, args, kwargs) is not None and isinstance(output, Tensor)
        layouts[layer].append(_layout(site.path, output) if known else None)
        # Under FSDP, these are not the tensors that the layer holds at rest.
        names.update({getattr(layer, attribute): name for attribute, name in site.names.items()})

    candidates = []
    release(forward.model)
    with restored(forward.model), ExitStack() as hooks, torch.enable_grad():
        for path, layer in forward.model.named_modules():
            held = {key: selection.places[layer, key] for key in ("weight", "bias") if (layer, key) in selection.places}
            if held and (rule := rule_for(layer)):
                candidates.append(site := Site(canonical_name(path), layer, rule, "sequences", held))
                hooks.enter_context(layer.register_forward_hook(partial(record, site), with_kwargs=True, prepend=True))
        for parameter in selection.parameters.values():
            parameter.requires_grad_()
        uses = _count_uses(trial_logits(forward), names)
        release(forward.model)

    sites, calls = [], Counter[str]()
    for site in candidates:
        seen = layouts[site.layer]
        if len(set(seen)) == 1 and seen[0] is not None:
            sites.append(dataclasses.replace(site, layout=seen[0]))
            calls.update(dict.fromkeys(site.names.values(), len(seen)))
    return sites, calls, uses


def _layout(path: str, output: Tensor) -> Layout | None:
    if output.ndim >= 3:
        if len(output) == SEQUENCES:
            return "sequences"
        return "shared" if output.shape[:2] == (1, POSITIONS) else None
    # An expert sees whichever tokens are routed to it, and their number may fit by chance.
    if output.ndim < 2 or "expert" in path:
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


def _without(sites: list[Site], names: Collection[str]) -> list[Site]:
    kept = (dataclasses.replace(s, names={key: n for key, n in s.names.items() if n not in names}) for s in sites)
    return [site for site in kept if site.names]
