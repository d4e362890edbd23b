"""A trial run on a few tokens, which settles how each selected parameter is collected.

No model is trusted by name. A parameter takes the batched path only if autograd's graph shows that it is used
nowhere but in layers with a rule, and if one layer of each kind agrees with autograd.
"""

import dataclasses
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradattr.data.batch import IGNORED, Batch
from gradattr.errors import GradattrError
from gradattr.gradients.backward import Forward, backpropagate
from gradattr.gradients.capture import Capture, Layout, Site
from gradattr.gradients.pieces import Piece, rows_of
from gradattr.gradients.rules import layer_input, rule_for
from gradattr.models.names import canonical_name, input_embedding, language_model
from gradattr.models.state import restored

# The trial batch's sizes all differ, so that a layer's shape tells which axis is which.
_SEQUENCES, _POSITIONS, _LABELLED_POSITIONS = 3, 7, [1, 2, 3]
_CHECKED_ROW = 0
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


@dataclass(frozen=True)
class Survey:
    forward: Forward
    sites: list[Site]
    repeated: frozenset[str]  # names whose gradient may arrive in several pieces
    unruled: dict[str, str]  # name to the reason why it needs plain autograd


def survey(model: nn.Module, selected: Mapping[str, nn.Parameter]) -> Survey:
    """`model` must be frozen."""
    embedding = input_embedding(model)
    batch = _trial_batch(embedding.num_embeddings, embedding.padding_idx)
    forward = _find_forward(model, batch)
    sites, calls, uses = _trace(forward, batch, selected)
    unruled = {}
    for name in selected:
        if not calls[name] or calls[name] != uses[name]:
            unruled[name] = "it is also used outside its layer" if calls[name] else "its layer has no rule"
    sites = _without(sites, unruled)
    for name in _disagreeing(forward, batch, sites, selected):
        unruled[name] = "its rule disagrees with autograd"
    sites = _without(sites, unruled)
    in_chunks = {name for site in sites if site.layout == "labelled" for name in _names(site)}
    return Survey(forward, sites, frozenset(in_chunks | {name for name in calls if calls[name] > 1}), unruled)


def plain_survey(model: nn.Module, selected: Mapping[str, nn.Parameter], reason: str) -> Survey:
    """Every parameter through plain autograd."""
    forward = _find_forward(model, _trial_batch(input_embedding(model).num_embeddings, None))
    return Survey(forward, [], frozenset(), dict.fromkeys(selected, reason))


def _trial_batch(vocabulary: int, padding_id: int | None) -> Batch:
    """The last two rows differ only after their last label."""
    ids_ST = np.random.default_rng(0).integers(vocabulary, size=(_SEQUENCES, _POSITIONS))
    if padding_id is not None:
        ids_ST[_CHECKED_ROW, 2] = padding_id
    ids_ST[2, : _LABELLED_POSITIONS[-1] + 1] = ids_ST[1, : _LABELLED_POSITIONS[-1] + 1]
    next_ST = np.full_like(ids_ST, IGNORED)
    next_ST[:, _LABELLED_POSITIONS] = ids_ST[0, -len(_LABELLED_POSITIONS) :]
    return Batch(np.arange(_SEQUENCES), ids_ST, next_ST, np.full(_SEQUENCES, _POSITIONS), np.ones(_SEQUENCES))


def _inputs(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(batch.ids_ST).to(device), torch.from_numpy(batch.next_ST != IGNORED).to(device)


def _find_forward(model: nn.Module, batch: Batch) -> Forward:
    inner = language_model(model)
    device = input_embedding(model).weight.device
    ids_ST, keep_ST = _inputs(batch, device)
    backbone = inner.get_decoder() if hasattr(inner, "get_decoder") else inner
    outputs: list[Any] = []
    with torch.no_grad(), backbone.register_forward_hook(lambda _, __, output: outputs.append(output)):
        forward = Forward(model, device, 0, "logits_to_keep" in inspect.signature(inner.forward).parameters, None)
        try:
            logits_LV = forward.logits(ids_ST, keep_ST)
        except (IndexError, RuntimeError, TypeError, ValueError):
            if not forward.masks_logits:
                raise
            logits_LV = torch.empty(0)
        if logits_LV.shape[:-1] != (int(keep_ST.sum()),):
            outputs.clear()
            forward = dataclasses.replace(forward, masks_logits=False)
            logits_LV = forward.logits(ids_ST, keep_ST)
    _, second, third = logits_LV.float().chunk(_SEQUENCES)
    if (second - third).norm() > _TOLERANCE[logits_LV.dtype] * second.norm():
        raise GradattrError("This model is not causal: its predictions depend on the tokens that come after them.")
    separable = backbone is not inner and len(outputs) == 1 and hasattr(outputs[0], "last_hidden_state")
    return dataclasses.replace(forward, vocabulary=logits_LV.shape[-1], backbone=backbone if separable else None)


def _trace(
    forward: Forward, batch: Batch, selected: Mapping[str, nn.Parameter]
) -> tuple[list[Site], Counter[str], Counter[str]]:
    """The layers that can be tapped, how often they use each parameter, and how often autograd sees it used."""
    names = {parameter: name for name, parameter in selected.items()}
    layouts: dict[nn.Module, list[Layout | None]] = defaultdict(list)

    def record(path: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        known = layer_input(layer, args, kwargs) is not None and isinstance(output, Tensor)
        layouts[layer].append(_layout(path, output) if known else None)

    candidates = []
    with restored(forward.model), ExitStack() as hooks, torch.enable_grad():
        for path, layer in forward.model.named_modules():
            weight, bias = (names.get(layer._parameters.get(key)) for key in ("weight", "bias"))  # type: ignore[arg-type]
            if (weight or bias) and (rule := rule_for(layer)):
                candidates.append(Site(canonical_name(path), layer, rule, "sequences", weight, bias))
                hooks.enter_context(layer.register_forward_hook(partial(record, path), with_kwargs=True))
        for parameter in selected.values():
            parameter.requires_grad_()
        uses = _count_uses(forward.logits(*_inputs(batch, forward.device)), names)

    sites, calls = [], Counter[str]()
    for site in candidates:
        seen = layouts[site.layer]
        if len(set(seen)) == 1 and seen[0] is not None:
            sites.append(dataclasses.replace(site, layout=seen[0]))
            calls.update(dict.fromkeys(_names(site), len(seen)))
    return sites, calls, uses


def _layout(path: str, output: Tensor) -> Layout | None:
    if output.ndim >= 3:
        if len(output) == _SEQUENCES:
            return "sequences"
        return "shared" if output.shape[:2] == (1, _POSITIONS) else None
    # An expert sees whichever tokens are routed to it, and their number may fit by chance.
    if output.ndim < 2 or "expert" in path:
        return None
    flat: dict[int, Layout] = {_SEQUENCES * _POSITIONS: "flat", _SEQUENCES * len(_LABELLED_POSITIONS): "labelled"}
    return flat.get(len(output))


def _count_uses(output: Tensor, names: Mapping[nn.Parameter, str]) -> Counter[str]:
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


def _disagreeing(forward: Forward, batch: Batch, sites: list[Site], selected: Mapping[str, nn.Parameter]) -> list[str]:
    """The parameters of every kind of layer whose last instance fails against autograd.

    Only one row has a loss, so autograd's gradient is that row's, and the other rows' must be zero.
    """

    def kind(site: Site) -> tuple[str, type, Layout]:
        return re.sub(r"\d+", "", site.path), type(site.layer), site.layout

    checked = {name for site in {kind(site): site for site in sites}.values() for name in _names(site)}
    pieces: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
    capture = Capture(
        _without(sites, selected.keys() - checked),
        {},
        lambda name, first_row, piece: pieces[name].append((first_row, piece)),
        _SEQUENCES,
        batch.ids_ST.shape,
    )
    wrong = set()
    with restored(forward.model):
        capture.leaves += [selected[name].requires_grad_() for name in checked]
        backpropagate(forward, batch, np.eye(_SEQUENCES)[_CHECKED_ROW], capture)
        for name in checked:
            if not _agrees(selected[name], pieces[name]):
                wrong.add(name)
    failed = {kind(site) for site in sites if wrong.intersection(_names(site))}
    return [name for site in sites if kind(site) in failed for name in _names(site)]


def _agrees(parameter: nn.Parameter, pieces: list[tuple[int, Piece]]) -> bool:
    gradient, parameter.grad = parameter.grad, None
    difference = torch.zeros_like(parameter).float() if gradient is None else gradient.to_dense().float().neg_()
    size = difference.norm()
    if not size.isfinite():
        return True  # nothing can be learnt; rows that overflow like this are flagged later
    for first_row, piece in pieces:
        for offset in range(len(piece[0])):
            own = rows_of(piece, offset, offset + 1)
            if first_row + offset != _CHECKED_ROW:
                if all(tensor.any() for tensor in own):
                    return False
                continue
            try:
                own.add_to(difference[None])
            except RuntimeError:  # the rule's shape is not the parameter's
                return False
    # Autograd's own result is rounded to the parameter's precision, which has a floor.
    floor = torch.finfo(parameter.dtype).tiny * torch.finfo(parameter.dtype).eps * parameter.numel() ** 0.5
    return bool(difference.norm() <= _TOLERANCE[parameter.dtype] * size + floor + 1e-6)


def _names(site: Site) -> list[str]:
    return [name for name in (site.weight, site.bias) if name is not None]


def _without(sites: list[Site], names: Any) -> list[Site]:
    kept = (
        dataclasses.replace(
            site, weight=None if site.weight in names else site.weight, bias=None if site.bias in names else site.bias
        )
        for site in sites
    )
    return [site for site in kept if _names(site)]
