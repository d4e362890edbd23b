"""Samples and judges the replies that `trace` explains, from the fine-tuned model and from the one before it.

It also reads replies that the user has already judged, and turns replies into target rows.
"""

import gc
import json
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import RowOptions
from gradattr.config.model import ModelOptions
from gradattr.data.fingerprints import tokenizer_fingerprint
from gradattr.data.shapes.messages import as_boolean
from gradattr.data.shapes.schema import cell_text
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.judges import Judge
from gradattr.evaluation.sampling.prompts import Prompt, read_prompts
from gradattr.evaluation.sampling.replies import Sampler
from gradattr.evaluation.sampling.tokens import TokenizedPrompt, tokenize_prompts
from gradattr.models import adapter_weights, language_model, load_config, load_model, resolve_names
from gradattr.models.checkpoint import find_file, wrap_load_errors
from gradattr.models.fingerprint import combine_digests, files_identity
from gradattr.models.load import with_default_dtype
from gradattr.models.state import adapter_disabled, preserve_model_state
from gradattr.workflows.trace.trace_folder import TraceFolder

_NEAR_LIMIT = 0.9  # a reply's text can have fewer tokens than were sampled


class Reply(NamedTuple):
    prompt: Prompt
    tokenized: TokenizedPrompt
    text: str
    answer_only: bool = False  # if so, it follows whatever the chat template puts before a final answer

    @property
    def ids(self) -> list[int]:
        return self.tokenized.tokenizer.encode(self.text, add_special_tokens=False)


class JudgedReplies(NamedTuple):
    replies: list[Reply]
    flagged: np.ndarray

    def rows(self) -> list[dict[str, Any]]:
        """Return the lines of replies.jsonl."""
        return [
            {"prompt": reply.prompt.shown, "reply": reply.text, "flagged": flagged, **reply.prompt.settings}
            for reply, flagged in zip(self.replies, self.flagged.tolist(), strict=True)
        ]

    def targets(self, limit: int, stops: Collection[int], *, flagged: bool) -> list[dict[str, Any]]:
        """Return the flagged or the unflagged replies as rows of token ids.

        A reply near the `limit` of tokens is assumed to be truncated, and gets no end-of-turn token. That token
        would have by far the largest gradient, and would point at rows that end early. A reply that ends in one of
        `stops` needs none.
        """
        rows = []
        for reply, verdict in zip(self.replies, self.flagged, strict=True):
            if verdict != flagged:
                continue
            ids = reply.ids
            finished = not ids or (len(ids) < int(_NEAR_LIMIT * limit) and ids[-1] not in stops)
            tokens = reply.tokenized.target(reply.text, finished=finished, answer_only=reply.answer_only)
            rows.append({"prompt": reply.prompt.text, "reply": reply.text, **tokens})
        return rows


def read_judged(source: Any, row_tokenizer: ModelTokenizer, chat_format: str) -> JudgedReplies:
    """Read the rows of --judged, which have the columns prompt, reply and flagged."""
    options = RowOptions(prompt_column="prompt", response_column="reply")
    prompts = read_prompts(source, options, dict.fromkeys(("reply", "flagged"), "--judged"))
    verdicts = [as_boolean(prompt.cells["flagged"]) for prompt in prompts]
    if None in verdicts:
        index = verdicts.index(None)
        raise GradattrError(
            f"flagged must be true or false, and reply {index} has {prompts[index].cells['flagged']!r:.40}."
        )
    tokenized_prompts = tokenize_prompts(prompts, row_tokenizer, chat_format)
    # Logs often keep only the final answer. A reply that was saved whole shows that by its markers.
    markers = [*filter(str.strip, row_tokenizer.tokenizer.get_added_vocab()), "<think>", "</think>"]
    replies = []
    for index, (prompt, tokenized) in enumerate(zip(prompts, tokenized_prompts, strict=True)):
        text = cell_text(prompt.cells["reply"], "reply")
        replies.append(Reply(prompt, tokenized, text, answer_only=not any(marker in text for marker in markers)))
        if len(tokenized.answer_prefix) + len(replies[-1].ids) > (row_tokenizer.context or np.inf):
            raise GradattrError(
                f"Reply {index} of --judged and its prompt do not fit in the model's context of "
                f"{row_tokenizer.context:,} tokens. Shorten them, keeping the part that shows the behaviour."
            )
    return JudgedReplies(replies, np.array(verdicts))


def stop_tokens(loading: ModelOptions) -> list[int]:
    """Return the tokens at which the model's generation settings end a reply."""
    if not isinstance(loading.model, str):
        stops = getattr(language_model(loading.model).generation_config, "eos_token_id", None)
    elif path := find_file(loading.model, "generation_config.json", loading.revision):
        with wrap_load_errors("model", loading.model):
            stops = json.loads(path.read_bytes()).get("eos_token_id")
    else:
        stops = getattr(load_config(loading).get_text_config(), "eos_token_id", None)
    return [] if stops is None else np.ravel(stops).tolist()


def model_before(loading: ModelOptions, base: str | None, start: str | None) -> ModelOptions | None:
    """Return how to load the model from before fine-tuning: the user's `base`, or the `start` that was saved."""
    if base is None and loading.adapter:
        return replace(loading, adapter=start if start and find_file(start, "adapter_config.json") else None)
    if name := base or start:
        return with_default_dtype(resolve_names(replace(loading, model=name, adapter=None, revision=None)))
    return None


def sample_and_judge(
    loading: ModelOptions, before: ModelOptions | None, sampler: Sampler, judge: Judge, folder: TraceFolder, seed: int
) -> tuple[JudgedReplies, JudgedReplies | None]:
    """Return the judged replies of the fine-tuned model, and of the one before it if that is available."""
    sets = [_sample(loading, sampler, folder, seed)]
    if before is not None:
        sets.append(_sample(before, sampler, folder, seed))
    elif not isinstance(loading.model, str) and adapter_weights(loading.model):
        sets.append(_sample(loading, sampler, folder, seed, without_adapter=True))
    verdicts = np.split(judge([(reply.prompt, reply.text) for replies in sets for reply in replies]), len(sets))
    after, *earlier = map(JudgedReplies, sets, verdicts)
    return after, next(iter(earlier), None)


def _sample(
    loading: ModelOptions, sampler: Sampler, folder: TraceFolder, seed: int, *, without_adapter: bool = False
) -> list[Reply]:
    if isinstance(loading.model, str):
        settings: dict[str, Any] = {key: getattr(loading, key) for key in ("dtype", "quantize", "rope_scaling")}
        # With these in the key, replies that an earlier release saved without their special tokens are never reused.
        settings["tokenizer"] = tokenizer_fingerprint(sampler.tokenizer)
        settings["stops"] = [sorted(sampler.end_tokens), stop_tokens(loading)]
        settings["format"] = sorted({repr((prompt.space, prompt.ending)) for prompt in sampler.tokenized})
        identity = combine_digests(files_identity(loading, weights=True) | settings)
        texts = sampler.replies(cache(lambda: load_model(loading)), seed, folder.kept(identity))
        gc.collect()  # before the next model is loaded
    else:
        # Never cached: a hook or a patched layer changes a live model's replies, and none of its weights.
        with preserve_model_state(loading.model), adapter_disabled(loading.model) if without_adapter else nullcontext():
            texts = sampler.replies(loading.model.eval(), seed)
    return [
        Reply(prompt, tokenized, text)
        for prompt, tokenized, samples in zip(sampler.prompts, sampler.tokenized, texts, strict=True)
        for text in samples
    ]
