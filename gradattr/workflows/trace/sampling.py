"""Samples and judges replies from the fine-tuned model, and from the model as it was before fine-tuning."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
from torch import nn

from gradattr.collection.model_cache import load_or_reuse
from gradattr.config.model import ModelOptions
from gradattr.config.trace import TraceOptions
from gradattr.data.fingerprints import tokenizer_fingerprint
from gradattr.evaluation.sampling.judges import open_judge
from gradattr.evaluation.sampling.prompts import Prompt
from gradattr.evaluation.sampling.replies import Sampler
from gradattr.models import adapter_weights, load_model, named_weights, resolve_names
from gradattr.models.adapters import changed_weights, saved_adapter_values
from gradattr.models.checkpoint import find_file
from gradattr.models.fingerprint import combine_digests, files_identity
from gradattr.models.load import with_default_dtype
from gradattr.models.state import adapter_disabled, preserve_model_state
from gradattr.workflows.trace.plan import Plan
from gradattr.workflows.trace.replies import JudgedReplies, Reply, stop_tokens
from gradattr.workflows.trace.trace_folder import TraceFolder


def sample_and_judge(
    options: TraceOptions, plan: Plan, prompts: list[Prompt], folder: TraceFolder
) -> tuple[JudgedReplies, JudgedReplies | None]:
    """Return the judged replies of the fine-tuned model, and of the one before it if that is available."""
    loading, seed = plan.loading, options.seed
    judge = open_judge(options.judging, loading)
    sampler = Sampler(prompts, plan.row_tokenizer, plan.tokens, options.sampling)
    before = _model_before(loading, options.base, plan.start)
    folder.begin()

    # The earlier model goes first, so that one which has to be loaded is freed before the fine-tuned one is.
    sets = []
    if before is not None:
        with ExitStack() as stack:

            def load_before() -> nn.Module:
                if options.base is None and loading.adapter is not None:
                    return stack.enter_context(_with_earlier_adapter(loading, before))
                return load_model(before)

            sets.append(_sample(before, load_before, sampler, folder, seed))
        gc.collect()
    elif not isinstance(loading.model, str) and adapter_weights(loading.model):
        sets.append(_sample_live(loading.model, sampler, seed, without_adapter=True))
    if isinstance(loading.model, str):
        sets.insert(0, _sample(loading, lambda: load_or_reuse(loading), sampler, folder, seed))
    else:
        sets.insert(0, _sample_live(loading.model, sampler, seed, without_adapter=False))

    verdicts = np.split(judge([(reply.prompt, reply.text) for replies in sets for reply in replies]), len(sets))
    after, *earlier = map(JudgedReplies, sets, verdicts)
    if options.judging.judge_pattern is not None:
        after = after.with_matches(options.judging.judge_pattern)
    return after, next(iter(earlier), None)


def _model_before(loading: ModelOptions, base: str | None, start: str | None) -> ModelOptions | None:
    """Return how to load the model from before fine-tuning: the user's `base`, or the `start` that was saved."""
    if base is None and loading.adapter:
        return replace(loading, adapter=start if start and find_file(start, "adapter_config.json") else None)
    if name := base or start:
        return with_default_dtype(resolve_names(replace(loading, model=name, adapter=None, revision=None)))
    return None


@contextmanager
def _with_earlier_adapter(loading: ModelOptions, before: ModelOptions) -> Iterator[nn.Module]:
    """Yield the fine-tuned model with its adapter switched off, or with the weights that training started from."""
    model = load_or_reuse(loading)
    if before.adapter is None:
        if changed_weights(model):  # an adapter such as PiSSA has also changed the base
            yield load_model(before)
        else:
            with adapter_disabled(model):
                yield model
        return
    weights, earlier = named_weights(model), saved_adapter_values(model, before.adapter)
    final = {name: weights[name].data for name in earlier}
    try:
        for name, value in earlier.items():
            weights[name].data = value.to(final[name])
        yield model
    finally:
        for name, value in final.items():
            weights[name].data = value


def _sample(
    loading: ModelOptions, load: Callable[[], nn.Module], sampler: Sampler, folder: TraceFolder, seed: int
) -> list[Reply]:
    """Sample from the saved model that `loading` names. `load` is called only if some replies are not cached."""
    settings = {key: getattr(loading, key) for key in ("dtype", "quantize", "rope_scaling")}
    # With these in the key, replies that an earlier release saved without their special tokens are never reused.
    settings["tokenizer"] = tokenizer_fingerprint(sampler.tokenizer)
    settings["stops"] = [sorted(sampler.end_tokens), stop_tokens(loading)]
    settings["format"] = sorted({repr((prompt.space, prompt.ending)) for prompt in sampler.tokenized})
    identity = combine_digests(files_identity(loading, weights=True) | settings)
    return _as_replies(sampler, sampler.replies(cache(load), seed, folder.kept(identity)))


def _sample_live(model: nn.Module, sampler: Sampler, seed: int, *, without_adapter: bool) -> list[Reply]:
    """Nothing is cached, since a hook or a patched layer changes a live model's replies and none of its weights."""
    with preserve_model_state(model), adapter_disabled(model) if without_adapter else nullcontext():
        return _as_replies(sampler, sampler.replies(model.eval(), seed))


def _as_replies(sampler: Sampler, texts: list[list[str]]) -> list[Reply]:
    return [
        Reply(prompt, tokenized, text)
        for prompt, tokenized, samples in zip(sampler.prompts, sampler.tokenized, texts, strict=True)
        for text in samples
    ]
