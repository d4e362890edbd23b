"""Settles whether a model gets lean blocks: they must reproduce its trial, which a patched class would prevent."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from gradattr.gradients.backward import Forward
from gradattr.gradients.capture import Capture
from gradattr.gradients.lean.recognising import is_known
from gradattr.gradients.lean.stack import LeanStack
from gradattr.gradients.selection import Selection
from gradattr.gradients.survey import Survey
from gradattr.gradients.trial import TOLERANCE, trial_batch, trial_logits
from gradattr.models.sharded import release
from gradattr.models.state import wrapped_forward

Outputs = Mapping[nn.Module, Any]


@contextmanager
def recording_outputs(model: nn.Module) -> Iterator[Outputs]:
    """Run the trial batch inside this, to have the output of each block, before any hook's change, and the root's."""
    outputs: dict[nn.Module, Any] = {}
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with ExitStack() as hooks:
        for module in [*blocks, model]:
            hook = module.register_forward_hook(lambda key, _, output: outputs.update({key: output}), prepend=True)
            hooks.enter_context(hook)
        yield outputs


def lean_stack(survey: Survey, selection: Selection, outputs: Outputs, *, prefixes: bool) -> LeanStack | None:
    """None where the model's own blocks must run. The rows are the same either way."""
    forward = survey.forward
    backbone: Any = forward.backbone
    if survey.unruled or not forward.masks_logits or not is_known(backbone):
        return None
    inside = set(backbone.layers.modules())
    if any(name in survey.repeated for (layer, _), name in selection.places.items() if layer in inside):
        return None
    stack = LeanStack(survey, selection, prefixes=prefixes)
    # Ranks in step must all make the trial or none, and one of them may have a hook that the others lack.
    if forward.most(int(not stack.usable())):
        return None
    return None if forward.most(int(not _agrees(stack, forward, list(backbone.layers), outputs))) else stack


@torch.no_grad()
def _agrees(stack: LeanStack, forward: Forward, blocks: list[nn.Module], expected: Outputs) -> bool:
    """All blocks are of one class, so the first and the last stand for the others."""
    verdicts: list[bool] = []

    def replay(block: nn.Module, run: Any, /, x_STF: Tensor, **kwargs: Any) -> Tensor:
        if block in (blocks[0], blocks[-1]):
            own = expected[block]
            error, change, size = (x.float().norm(dim=-1) for x in (run(x_STF, **kwargs) - own, own - x_STF, own))
            allowed = TOLERANCE[own.dtype] * change + 4 * torch.finfo(own.dtype).eps * size
            verdicts.append(bool((error <= allowed).all()))
        return expected[block]

    batch = trial_batch(forward.model)
    capture = Capture([], {}, lambda *_: None, len(batch.rows_B), batch.ids_ST.shape)
    with stack.attached(batch.ids_ST, capture), ExitStack() as replays:
        for block in blocks:
            replays.enter_context(wrapped_forward(block, partial(replay, block)))
        logits_LV = trial_logits(forward)
    release(forward.model)
    stack.forget()
    own_LV = expected[forward.model].logits.float()
    return all(verdicts) and bool((logits_LV - own_LV).norm() <= TOLERANCE[logits_LV.dtype] * own_LV.norm())
