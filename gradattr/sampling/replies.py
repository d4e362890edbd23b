"""Sampling replies, in the chat format that the model was trained in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm
from transformers import GenerationConfig

from gradattr.collection.tokeniser import Tokeniser
from gradattr.console import bars_hidden
from gradattr.data import IGNORED, own_rows
from gradattr.data.validation import held_notes
from gradattr.errors import GradattrError
from gradattr.models.memory import is_out_of_memory
from gradattr.models.names import input_embedding, language_model
from gradattr.options.data import TokenOptions
from gradattr.options.judging import SamplingOptions
from gradattr.sampling.prompts import PLACEHOLDER, Prompt
from gradattr.store import digest

_SAMPLES = 4
_BATCH_SEQUENCES, _BATCH_TOKENS = 32, 16384

# From a batch's digest and the way to sample it, to its replies.
Keep = Callable[[str, Callable[[], list[str]]], list[str]]


class _Sequence(NamedTuple):
    prompt: int
    ids: list[int]


class Sampler:
    """The same prompts, batches and random numbers for any model, so that models differ by their weights alone."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        tokeniser: Tokeniser,
        tokens: TokenOptions,
        options: SamplingOptions,
        *,
        greedy: bool = False,
    ) -> None:
        if tokeniser.tokenizer is None:
            raise GradattrError("Replies need a tokenizer, and the model has none. Name one with --tokenizer.")
        self.prompts, self._tokenizer, self._raw = prompts, tokeniser.tokenizer, tokens.chat_format == "raw"
        self._temperature = float(not greedy) if options.temperature is None else options.temperature
        self.samples = options.samples or (_SAMPLES if self._temperature else 1)
        self._new_tokens, self._stops = options.max_new_tokens, {self._tokenizer.eos_token_id} - {None}
        # A prompt is all that comes before the first token of a reply, and a reply's last token ends it.
        with (
            held_notes(),
            tokeniser(
                own_rows([own.with_reply(PLACEHOLDER) for own in prompts]),
                TokenOptions(chat_format=tokens.chat_format, loss_on="last"),
            ) as rows,
        ):
            self._ids = []
            for at in range(len(rows)):
                ids, labels, _ = rows.sequences(at)[0]
                labelled = np.flatnonzero(labels != IGNORED)
                if not len(labelled) or labelled[0] + self._new_tokens > (tokeniser.context or np.inf):
                    raise GradattrError(
                        f"Prompt {at} and {self._new_tokens:,} new tokens do not fit in the model's context of "
                        f"{tokeniser.context:,}. Shorten it, or lower --max-new-tokens."
                    )
                self._ids.append(ids[: labelled[0]].tolist())
                self._stops |= {int(ids[labelled[-1]])} & set(self._tokenizer.get_added_vocab().values())

    @property
    def identity(self) -> str:
        return digest([self._ids, self.samples, self._new_tokens, self._temperature])

    def replies(self, model: Any, seed: int, keep: Keep = lambda _, sample: sample()) -> list[list[str]]:
        """For each prompt. `model` may be a function that loads it, which is called only if something is sampled."""
        replies: list[list[str]] = [[] for _ in self.prompts]
        used = set[str]()
        for batch in tqdm(self._batches(), "sampling", unit=" batches", delay=2, leave=False, disable=bars_hidden()):
            key = digest([[own.ids for own in batch], seed, self._new_tokens, self._temperature])
            while key in used:  # it is the seed too, and a batch of the same prompts must not repeat its replies
                key = digest(key)
            used.add(key)

            def sample(batch: list[_Sequence] = batch, key: str = key) -> list[str]:
                return self._generate(model if isinstance(model, torch.nn.Module) else model(), batch, int(key, 16))

            for own, reply in zip(batch, keep(key, sample), strict=True):
                replies[own.prompt].append(reply)
        return replies

    def _batches(self) -> list[list[_Sequence]]:
        batches: list[list[_Sequence]] = [[]]
        for at in sorted(range(len(self._ids)), key=lambda at: -len(self._ids[at])):
            for _ in range(self.samples):
                width = len((batches[-1] or [_Sequence(at, self._ids[at])])[0].ids) + self._new_tokens
                if len(batches[-1]) >= max(1, min(_BATCH_SEQUENCES, _BATCH_TOKENS // width)):
                    batches.append([])
                batches[-1].append(_Sequence(at, self._ids[at]))
        return batches

    def _generate(self, model: Any, batch: list[_Sequence], seed: int) -> list[str]:
        inner, device, width = language_model(model), input_embedding(model).weight.device, len(batch[0].ids)
        own = getattr(inner.generation_config, "eos_token_id", None)
        stops = sorted(self._stops | set(np.ravel(own if own is not None else []).astype(int).tolist()))
        ids_ST = torch.tensor([[0] * (width - len(row.ids)) + row.ids for row in batch], device=device)
        mask_ST = torch.tensor([[at >= width - len(row.ids) for at in range(width)] for row in batch], device=device)
        sampling = {"do_sample": True, "temperature": self._temperature, "top_k": 0} if self._temperature else {}
        settings = GenerationConfig(
            max_new_tokens=self._new_tokens,
            eos_token_id=stops or None,
            pad_token_id=[*stops, 0][0],
            use_cache=True,
            **sampling,
        )
        # The model's own settings, such as a repetition penalty, would fill in whatever these leave open.
        saved, inner.generation_config = inner.generation_config, GenerationConfig()
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                torch.manual_seed(seed)
                new_ST = model.generate(input_ids=ids_ST, attention_mask=mask_ST.long(), generation_config=settings)[
                    :, width:
                ]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GradattrError(
                "Out of memory while sampling. Lower --max-new-tokens, or shorten the prompts."
            ) from None
        finally:
            inner.generation_config = saved
        texts = []
        for ids in new_ST.tolist():
            end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
            text = self._tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            texts.append(text if self._raw else text.strip())
        return texts
