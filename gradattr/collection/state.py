"""The transform that a run asks for, with the optimizer state behind it."""

import math
from typing import Any

from gradattr.collection.request import Request
from gradattr.collection.subject import Subject
from gradattr.collection.team import Team
from gradattr.errors import GradattrError
from gradattr.gradients.held_state import HeldState
from gradattr.gradients.optimizer_state import find_state, load_moments
from gradattr.gradients.transforms import NEEDS_STATE, Transform, rms_from_attachments, transform_from_moments
from gradattr.models.sharded import with_plain_parameters
from gradattr.options.collect import CollectOptions
from gradattr.store import open_store


def locate_state(options: CollectOptions) -> Any:
    """Where the moments are, or None if the run needs none or takes them from its --like store."""
    kind = options.gradient.transform
    if kind not in NEEDS_STATE or options.optimizer_state is not None:
        return options.optimizer_state
    if kind == "rms" and options.like is not None:
        return None
    home = options.loading.adapter or options.loading.model
    if not isinstance(home, str) or find_state(home) is None:
        where = f"{home} holds none" if isinstance(home, str) else "a live model has none"
        raise GradattrError(
            f"--transform {kind} needs optimizer state, and {where}. "
            "Name a checkpoint with --optimizer-state, or warm up with `gradattr train`."
        )
    return home


def load_transform(request: Request, options: CollectOptions, subject: Subject, team: Team) -> Transform | None:
    kind, shapes, state = options.gradient.transform, subject.selection.shapes, locate_state(options)
    if kind not in NEEDS_STATE:
        return None if kind == "none" else Transform(kind)
    sharded = team.ranks if team.in_step else None
    numbers = 2 * sum(map(math.prod, shapes.values())) // (sharded.count if sharded else 1)
    held = HeldState(subject.device, numbers, sharded)
    if state is None and request.like is not None:
        held_for = [(item.weights, item.adapter) for item in request.like.checkpoints]
        own = (subject.checkpoint.weights, subject.checkpoint.adapter)
        index = held_for.index(own) if own in held_for else 0  # other weights are refused with the header
        attachments = open_store(options.like).checkpoint(index).attachments
        return rms_from_attachments(attachments, request.like.checkpoints[index].optimizer, held)
    if subject.fresh_adapter:
        raise GradattrError("A fresh adapter has no optimizer state. Name the trained one with --adapter.")
    with with_plain_parameters(subject.model):
        moments = load_moments(state, subject.model, list(shapes))
    return transform_from_moments(kind, moments, held)
