"""Sampling replies, in the chat format that the model was trained in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import GenerationConfig

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import TokenOptions
from gradattr.config.judging import SamplingOptions
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.prompts import Prompt
from gradattr.evaluation.sampling.tokens import TokenizedPrompt, tokenize_prompts
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.models.memory import is_out_of_memory
from gradattr.models.names import input_embedding
from gradattr.store import digest
from gradattr.utils.console import bars_hidden

_SAMPLES = 4
_BATCH_SEQUENCES, _BATCH_TOKENS = 32, 16384

# Given a batch's digest and a function that samples the batch, returns its replies.
Cache = Callable[[str, Callable[[], list[str]]], list[str]]


class Sampler:
    """The same prompts, batches and random numbers for any model, so that models differ by their weights alone."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        row_tokenizer: ModelTokenizer,
        tokens: TokenOptions,
        options: SamplingOptions,
        *,
        greedy: bool = False,
    ) -> None:
        self.prompts, self.tokenizer = prompts, row_tokenizer.tokenizer
        self.tokenized = tokenize_prompts(prompts, row_tokenizer, tokens.chat_format)
        self._temperature = float(not greedy) if options.temperature is None else options.temperature
        self.samples = options.samples or (_SAMPLES if self._temperature else 1)
        self._new_tokens = options.max_new_tokens
        for index, prompt in enumerate(self.tokenized):
            if len(prompt.ids) + self._new_tokens > (row_tokenizer.context or np.inf):
                raise GradattrError(
                    f"Prompt {index} and {self._new_tokens:,} new tokens do not fit in the model's context of "
                    f"{row_tokenizer.context:,}. Shorten it, or lower --max-new-tokens."
                )
        last_tokens = {token for prompt in self.tokenized for token in prompt.ending[-1:]}
        self.end_tokens = last_tokens & set(self.tokenizer.get_added_vocab().values())
        self.end_tokens |= {self.tokenizer.eos_token_id} - {None}

    @property
    def identity(self) -> str:
        return digest([[prompt.ids for prompt in self.tokenized], self.samples, self._new_tokens, self._temperature])

    def replies(self, model: Any, seed: int, cache: Cache = lambda _, sample: sample()) -> list[list[str]]:
        """For each prompt. `model` may be a function that loads it, which is called only if something is sampled."""
        replies: list[list[str]] = [[] for _ in self.prompts]
        used = set[str]()
        for batch in tqdm(self._batches(), "sampling", unit=" batches", delay=2, leave=False, disable=bars_hidden()):
            prompts = [self.tokenized[index] for index in batch]
            key = digest([[prompt.ids for prompt in prompts], seed, self._new_tokens, self._temperature])
            while key in used:  # it is the seed too, and a batch of the same prompts must not repeat its replies
                key = digest(key)
            used.add(key)

            def sample(prompts: list[TokenizedPrompt] = prompts, key: str = key) -> list[str]:
                return self._generate(model if isinstance(model, torch.nn.Module) else model(), prompts, int(key, 16))

            for index, reply in zip(batch, cache(key, sample), strict=True):
                replies[index].append(reply)
        return replies

    def _batches(self) -> list[list[int]]:
        """The indices of the prompts, once for each sample, longest first."""
        lengths = [len(prompt.ids) for prompt in self.tokenized]
        batches: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            for _ in range(self.samples):
                width = lengths[(batches[-1] or [index])[0]] + self._new_tokens
                if len(batches[-1]) >= max(1, min(_BATCH_SEQUENCES, _BATCH_TOKENS // width)):
                    batches.append([])
                batches[-1].append(index)
        return batches

    def _generate(self, model: Any, batch: list[TokenizedPrompt], seed: int) -> list[str]:
        device, width = input_embedding(model).weight.device, len(batch[0].ids)
        model_stops = getattr(model.generation_config, "eos_token_id", None)
        stops = sorted(self.end_tokens.union(np.ravel([] if model_stops is None else model_stops).tolist()))
        ids_ST = torch.tensor([[0] * (width - len(row.ids)) + row.ids for row in batch], device=device)
        mask_ST = torch.tensor([[0] * (width - len(row.ids)) + [1] * len(row.ids) for row in batch], device=device)
        sampling = {"do_sample": True, "temperature": self._temperature, "top_k": 0} if self._temperature else {}
        settings = GenerationConfig(
            max_new_tokens=self._new_tokens,
            eos_token_id=stops or None,
            pad_token_id=[*stops, 0][0],
            use_cache=True,
            **sampling,
        )
        try:
            with (
                torch.no_grad(),
                torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
                cudnn_attention_disabled(device),
                _without_generation_config(model),
            ):
                torch.manual_seed(seed)
                output_ST = model.generate(input_ids=ids_ST, attention_mask=mask_ST, generation_config=settings)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GradattrError(
                "Out of memory while sampling. Lower --max-new-tokens, or shorten the prompts."
            ) from None
        texts = []
        for prompt, ids in zip(batch, output_ST[:, width:].tolist(), strict=True):
            end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
            # A stop token other than the usual end, such as the one after a tool call, is part of the behaviour.
            keeps_stop = end < len(ids) and ids[end] not in self.end_tokens
            texts.append(prompt.decode(ids[: end + keeps_stop]))
        return texts


@contextmanager
def _without_generation_config(model: torch.nn.Module) -> Iterator[None]:
    """The model's settings, such as a repetition penalty, would fill in whatever ours leave open.

    A PeftModel may have settings of its own, which it copies onto the model inside when it generates.
    """
    holders: list[Any] = [module for module in model.modules() if "generation_config" in vars(module)]
    saved = [holder.generation_config for holder in holders]
    for holder in holders:
        holder.generation_config = GenerationConfig()
    try:
        yield
    finally:
        for holder, config in zip(holders, saved, strict=True):
            holder.generation_config = config
