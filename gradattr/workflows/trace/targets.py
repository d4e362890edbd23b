"""Turns judged replies into the weighted sets of targets that training rows are scored against."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradattr.collection.model_cache import load_or_reuse
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flatten
from gradattr.data import IGNORED, Examples, open_rows
from gradattr.models.names import input_embedding
from gradattr.models.state import preserve_model_state
from gradattr.workflows.trace.plan import Plan
from gradattr.workflows.trace.replies import JudgedReplies, stop_tokens
from gradattr.workflows.trace.request import TraceRequest
from gradattr.workflows.trace.trace_folder import SIDES

_LIKELY = 0.5  # a token with a higher probability followed from those before it
_MAX_ADDED_TOKENS = 8


@dataclass(frozen=True)
class ReplyTargets:
    """The flagged replies and, if they need a contrast, the unflagged ones. Each list has an entry for each set."""

    files: list[Path]
    weights: list[float]
    prompts: list[list[str]]  # the prompt of each reply
    objective: ObjectiveOptions
    max_length: int

    @property
    def stores(self) -> list[Path]:
        return [path.with_suffix("") for path in self.files]

    @property
    def keywords(self) -> dict[str, Any]:
        """The options with which `collect` and `score` read these targets."""
        return {f"target_{key}": value for key, value in (self._token_options | flatten(self.objective)).items()}

    def tokenize(self, plan: Plan, cleanup: ExitStack) -> list[Examples]:
        options = TokenOptions(**self._token_options)
        return [
            cleanup.enter_context(plan.row_tokenizer(open_rows(path, RowOptions()), options)) for path in self.files
        ]

    @property
    def _token_options(self) -> dict[str, Any]:
        # The replies have their own labels, and the limits that truncated the training rows must not truncate them.
        return {"loss_on": "assistant", "max_length": self.max_length, "max_response_length": self.max_length}


def write_targets(
    request: TraceRequest, plan: Plan, replies: JudgedReplies, base_replies: JudgedReplies | None
) -> ReplyTargets:
    """Write the sets of targets to the folder.

    The loss of a whole reply is mostly about its subject, so the unflagged replies are subtracted to cancel that. A
    reply whose loss is on its spans alone needs no such contrast.
    """
    max_reply_tokens = request.options.sampling.max_new_tokens
    if request.options.judged is not None and "max_new_tokens" not in request.keywords:
        max_reply_tokens = min(max_reply_tokens, max(len(reply.ids) for reply in replies.replies))
    stops = stop_tokens(plan.loading)
    flagged = replies.side(flagged=True)
    share_without_spans = sum(not reply.spans for reply in flagged) / len(flagged)
    sets = [replies.targets(max_reply_tokens, stops, flagged=True)]
    if share_without_spans < 1:
        model = load_or_reuse(plan.loading) if isinstance(plan.loading.model, str) else plan.loading.model
        with preserve_model_state(model):
            for reply, row in zip(flagged, sets[0], strict=True):
                if reply.spans:
                    prompt = reply.tokenized.answer_prefix if reply.answer_only else reply.tokenized.ids
                    _extend_to_choices(model.eval(), row["input_ids"], row["labels"], len(prompt))
    contrast = base_replies if replies.flagged.all() else replies
    if share_without_spans and contrast is not None and not contrast.flagged.all():
        sets.append(contrast.targets(max_reply_tokens, stops, flagged=False))
    return ReplyTargets(
        files=[request.folder.write_targets(side, rows) for side, rows in zip(SIDES, sets, strict=False)],
        weights=[1.0, -share_without_spans][: len(sets)],
        prompts=[[row["prompt"] for row in rows] for rows in sets],
        objective=plan.target_objective,
        max_length=plan.row_tokenizer.context or 2**30,
    )


@torch.no_grad()
def _extend_to_choices(model: nn.Module, ids: list[int], labels: list[int], reply_start: int) -> None:
    """Extend each labeled span backwards, to the last token that the model was unsure of. This changes `labels`.

    After ", you" a model may be certain of "idiot". That word alone then has almost no gradient, because the model
    made its choice at the comma.
    """
    starts = [at for at in range(1, len(ids)) if labels[at] != IGNORED and labels[at - 1] == IGNORED]
    if not starts:
        return
    ids_T = torch.tensor(ids[: starts[-1] + 1], device=input_embedding(model).weight.device)
    logits_TV = model(input_ids=ids_T[None], use_cache=False).logits[0]
    for start in starts:
        for at in range(start, max(reply_start, start - _MAX_ADDED_TOKENS), -1):
            if logits_TV[at - 1].float().softmax(0)[ids[at]] <= _LIKELY:
                break
            labels[at - 1] = ids[at - 1]
