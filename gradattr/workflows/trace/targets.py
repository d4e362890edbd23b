"""Turns judged replies into the weighted sets of targets that training rows are scored against."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flatten
from gradattr.data import Examples, open_rows
from gradattr.workflows.trace.plan import Plan
from gradattr.workflows.trace.replies import JudgedReplies, stop_tokens
from gradattr.workflows.trace.request import TraceRequest
from gradattr.workflows.trace.trace_folder import SIDES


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
        limits = {"max_length": self.max_length, "max_response_length": self.max_length}
        return {"chat_format": "auto", "loss_on": "assistant", **limits}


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
