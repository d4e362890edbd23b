"""Samples a model's replies to prompts, in the chat format that the model was trained in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import TokenOptions
from gradattr.config.judging import SamplingOptions
from gradattr.errors import GradattrError
from gradattr.evaluation.sampling.generation import generate_tokens
from gradattr.evaluation.sampling.prompts import Prompt
from gradattr.evaluation.sampling.tokens import TokenizedPrompt, tokenize_prompts
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.models.memory import is_out_of_memory
from gradattr.models.names import input_embedding
from gradattr.store.serialization import digest
from gradattr.utils.console import progress

_SAMPLES = 4
_BATCH_SEQUENCES, _BATCH_TOKENS = 32, 16384

# A cache takes a batch's digest and a function that samples that batch, and returns the batch's replies.
Cache = Callable[[str, Callable[[], list[str]]], list[str]]


class Sampler:
    """Samples replies with the same batches and random numbers for every model, so that models can be compared."""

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
        self._is_raw_format = tokens.chat_format == "raw"
        # Set this to match the replies in an older evaluation folder, which have no special tokens or outer spaces.
        self.plain_text = False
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
        """A digest of the prompts and the sampling options."""
        return digest([[prompt.ids for prompt in self.tokenized], self.samples, self._new_tokens, self._temperature])

    def replies(self, model: Any, seed: int, cache: Cache = lambda _, sample: sample()) -> list[list[str]]:
        """Return each prompt's replies. `model` may be a function that loads it, so that cached replies need none."""
        replies: list[list[str]] = [[] for _ in self.prompts]
        used = set[str]()
        for batch in progress("Sampling", self._batches(), unit="batches"):
            prompts = [self.tokenized[index] for index in batch]
            key = digest([[prompt.ids for prompt in prompts], seed, self._new_tokens, self._temperature])
            while key in used:  # the key is also the seed, and two equal batches must get different replies
                key = digest(key)
            used.add(key)

            def sample(prompts: list[TokenizedPrompt] = prompts, key: str = key) -> list[str]:
                return self._generate(model if isinstance(model, torch.nn.Module) else model(), prompts, int(key, 16))

            for index, reply in zip(batch, cache(key, sample), strict=True):
                replies[index].append(reply)
        return replies

    def _batches(self) -> list[list[int]]:
        """Return batches of prompt indices, longest prompts first. Each index appears once for each sample."""
        lengths = [len(prompt.ids) for prompt in self.tokenized]
        batches: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            for _ in range(self.samples):
                longest = batches[-1][0] if batches[-1] else index
                width = lengths[longest] + self._new_tokens
                if len(batches[-1]) >= max(1, min(_BATCH_SEQUENCES, _BATCH_TOKENS // width)):
                    batches.append([])
                batches[-1].append(index)
        return batches

    def _generate(self, model: Any, batch: list[TokenizedPrompt], seed: int) -> list[str]:
        model_stops = getattr(model.generation_config, "eos_token_id", None)
        stops = sorted(self.end_tokens.union(np.ravel([] if model_stops is None else model_stops).tolist()))
        prompts = [prompt.ids for prompt in batch]
        try:
            with cudnn_attention_disabled(input_embedding(model).weight.device):
                new_ids = generate_tokens(
                    model, prompts, stops, limit=self._new_tokens, temperature=self._temperature, seed=seed
                )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GradattrError(
                "Out of memory while sampling. Lower --max-new-tokens, or shorten the prompts."
            ) from None
        return [self._decode(prompt, ids, stops) for prompt, ids in zip(batch, new_ids, strict=True)]

    def _decode(self, prompt: TokenizedPrompt, ids: list[int], stops: list[int]) -> str:
        end = next((index for index, token in enumerate(ids) if token in stops), len(ids))
        if self.plain_text:
            text = self.tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return text if self._is_raw_format else text.strip()
        # A stop token other than the usual end, such as the one after a tool call, is part of the behaviour.
        keeps_stop = end < len(ids) and ids[end] not in self.end_tokens
        return prompt.decode(ids[: end + keeps_stop])
