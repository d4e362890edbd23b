"""Samples tokens from a model, with the same results as transformers' `generate` for the same seed.

It does less work than `generate`, which matters on a CPU: a prompt is read once for all of its samples, and a reply
leaves the batch when it ends. It also never applies the model's generation settings, such as a repetition penalty.

Shape suffixes: B counts the replies, A those that have not ended, S the sequences of a forward pass, T positions, and
V the vocabulary.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from gradattr.models.names import input_embedding, language_model

_PADDING = -1


@torch.no_grad()
def generate_tokens(
    model: nn.Module, prompts: Sequence[list[int]], stops: list[int], *, limit: int, temperature: float, seed: int
) -> list[list[int]]:
    """Return one reply to each prompt. It ends with the first of the `stops` tokens, or after `limit` tokens."""
    device, width = input_embedding(model).weight.device, max(map(len, prompts))
    generator = torch.Generator(device).manual_seed(seed)
    prompts_BT = torch.tensor([[_PADDING] * (width - len(ids)) + ids for ids in prompts], device=device)
    stop_ids = torch.tensor(stops, dtype=torch.long, device=device)
    replies: list[list[int]] = [[] for _ in prompts]
    active_A = torch.arange(len(prompts), device=device)
    # The samples of a prompt are adjacent, and share one sequence until their first token is drawn.
    ids_ST, sequence_index_A = prompts_BT.unique_consecutive(dim=0, return_inverse=True)
    logits_SV, cache = _next_logits(model, ids_ST, None)
    logits_BV = logits_SV[sequence_index_A]
    for length in range(1, limit + 1):
        # Replies that have ended draw a token too, so that a reply's random numbers are the same under every model.
        if temperature:
            tokens_A = torch.multinomial((logits_BV / temperature).softmax(1), 1, generator=generator)[active_A, 0]
        else:
            tokens_A = logits_BV[active_A].argmax(1)
        for index, token in zip(active_A.tolist(), tokens_A.tolist(), strict=True):
            replies[index].append(token)
        continues_A = ~torch.isin(tokens_A, stop_ids)
        if length == limit or not continues_A.any():
            break
        active_A, sequence_index_A = active_A[continues_A], sequence_index_A[continues_A]
        if length == 1 or not continues_A.all():  # shared sequences split up, or finished ones leave
            if type(cache) is DynamicCache:
                cache.reorder_cache(sequence_index_A)
            else:  # a family's special cache may hold state that is not reordered, so read the sequences again
                cache = None
        ids_ST = torch.cat([ids_ST[sequence_index_A], tokens_A[continues_A, None]], dim=1)
        sequence_index_A = torch.arange(len(ids_ST), device=device)
        logits_BV[active_A], cache = _next_logits(model, ids_ST, cache)
    return replies


def _next_logits(model: nn.Module, ids_ST: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """Return the logits of the next token, and the new cache. `cache` holds all tokens but the last, or is None."""
    inner, mask_ST = language_model(model), (ids_ST != _PADDING).long()
    accepted = inspect.signature(inner.forward).parameters
    cache_name = "cache" if "cache" in accepted else "past_key_values"  # transformers renamed it
    optional = {"position_ids": (mask_ST.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1, cache_name: cache}
    # Some model families override this method, for example to drop the mask once there is a cache.
    inputs = inner.prepare_inputs_for_generation(
        ids_ST.clamp(min=0),
        next_sequence_length=None if cache is None else 1,
        is_first_iteration=cache is None,
        attention_mask=mask_ST,
        use_cache=True,
        **{name: value for name, value in optional.items() if name in accepted},
    )
    output = model(**inputs | {"return_dict": True})
    return output.logits[:, -1].to(ids_ST.device, torch.float32), output.get(cache_name)
