"""The judged replies of a trace, from the model and from the one before its fine-tuning."""

import gc
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradattr.data.messages import as_boolean
from gradattr.data.schema import cell_text
from gradattr.errors import GradattrError
from gradattr.models import adapter_weights, load_model, resolve_names
from gradattr.models.fingerprint import combine_digests, files_identity, tensor_digests
from gradattr.models.load import with_default_dtype
from gradattr.models.names import named_weights
from gradattr.models.state import adapter_off, restored
from gradattr.options.data import RowOptions
from gradattr.options.model import ModelOptions
from gradattr.sampling.judges import Judge
from gradattr.sampling.prompts import Prompt, read_prompts
from gradattr.sampling.replies import Sampler
from gradattr.tracing.folder import TraceFolder
from gradattr.tracing.settings import recorded_base, recorded_start

_NEAR_LIMIT = 0.9  # a reply's text can have fewer tokens than were sampled


class JudgedReplies(NamedTuple):
    replies: list[tuple[Prompt, str]]
    flagged: np.ndarray

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"prompt": prompt.shown, "reply": reply, "flagged": flagged, **prompt.settings}
            for (prompt, reply), flagged in zip(self.replies, self.flagged.tolist(), strict=True)
        ]

    def lengths(self, tokenizer: Any) -> list[int]:
        return [len(tokenizer.encode(reply, add_special_tokens=False)) for _, reply in self.replies]

    def targets(self, tokenizer: Any, limit: int, *, flagged: bool) -> list[dict[str, Any]]:
        """A reply that ran into the `limit` of tokens gets no loss on its end.

        That token would have by far the largest gradient, and point at the rows that end early.
        """
        lengths, cut_from = self.lengths(tokenizer), int(_NEAR_LIMIT * limit)
        return [
            prompt.with_reply(reply, unfinished=length >= cut_from and bool(reply.strip()))
            for (prompt, reply), length, verdict in zip(self.replies, lengths, self.flagged, strict=True)
            if verdict == flagged
        ]


def read_judged(source: Any) -> JudgedReplies:
    options = RowOptions(prompt_column="prompt", response_column="reply")
    prompts = read_prompts(source, options, dict.fromkeys(("reply", "flagged"), "--judged"))
    verdicts = [as_boolean(prompt.cells["flagged"]) for prompt in prompts]
    if None in verdicts:
        at = verdicts.index(None)
        raise GradattrError(f"flagged must be true or false, and reply {at} has {prompts[at].cells['flagged']!r:.40}.")
    return JudgedReplies(
        [(prompt, cell_text(prompt.cells["reply"], "reply")) for prompt in prompts], np.array(verdicts)
    )


def sample_and_judge(
    loading: ModelOptions, base: str | None, sampler: Sampler, judge: Judge, folder: TraceFolder, seed: int
) -> tuple[JudgedReplies, JudgedReplies | None]:
    """After fine-tuning, and before it if that model is at hand."""
    models = [(loading, False)]
    named = isinstance(loading.model, str)
    if base := base or (recorded_base(Path(loading.model)) if named and not loading.adapter else None):
        models.append(
            (with_default_dtype(resolve_names(replace(loading, model=base, adapter=None, revision=None))), False)
        )
    elif named and loading.adapter:
        models.append((replace(loading, adapter=recorded_start(Path(loading.adapter))), False))
    elif not named and adapter_weights(loading.model):
        models.append((loading, True))
    sets = [_sampled(own, without_adapter, sampler, folder, seed) for own, without_adapter in models]
    verdicts = np.split(judge([reply for own in sets for reply in own]), len(sets))
    after, *before = map(JudgedReplies, sets, verdicts)
    return after, next(iter(before), None)


def _sampled(
    loading: ModelOptions, without_adapter: bool, sampler: Sampler, folder: TraceFolder, seed: int
) -> list[tuple[Prompt, str]]:
    if isinstance(loading.model, str):
        facts: dict[str, Any] = {key: getattr(loading, key) for key in ("dtype", "quantize", "rope_scaling")}
        identity = combine_digests(files_identity(loading, weights=True) | facts)
        replies = sampler.replies(cache(lambda: load_model(loading)), seed, folder.kept(identity))
        gc.collect()  # before the next model is loaded
    else:
        identity = combine_digests({**tensor_digests(named_weights(loading.model)), "off": without_adapter})
        with restored(loading.model), adapter_off(loading.model) if without_adapter else nullcontext():
            replies = sampler.replies(loading.model.eval(), seed, folder.kept(identity))
    return [(prompt, reply) for prompt, own in zip(sampler.prompts, replies, strict=True) for reply in own]
