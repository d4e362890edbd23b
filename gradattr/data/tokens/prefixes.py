"""Shortens a long text before it is tokenized, without changing its first --max-length tokens.

A tokenizer uses about 300 bytes of memory for each character, so tokenizing a whole book to keep its start is costly.
"""

import re
from typing import Any

from gradattr.data.validation import MAX_UNBROKEN_CHARACTERS, BadRow

# A cut changes the few tokens just before it, so the prefix has this many more than are wanted.
_SPARE_TOKENS = 1024
_CHARACTERS_PER_TOKEN = 6
# Longer than any added token, which may swallow the white space before it.
_SPARE_CHARACTERS = 128
# How a word is split may depend on its far end, so a prefix reaches past the end of one.
_WORD_END = re.compile(r"\S\s")
# BPE merges neighbours only, but the step before it may group digits from the right.
_BPE_BOUNDARY = re.compile(r"[^\d\s]")


class PrefixFinder:
    """A function that returns a prefix of a text with the same first `tokens` tokens, or the whole of a short text."""

    def __init__(self, tokenizer: Any, tokens: int) -> None:
        self._tokenizer, self.token_count = tokenizer, tokens + _SPARE_TOKENS
        model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
        self._boundary = _BPE_BOUNDARY if type(model).__name__ == "BPE" else _WORD_END

    def __call__(self, text: str) -> str:
        size = _CHARACTERS_PER_TOKEN * self.token_count
        # A prefix is tokenized twice, which pays only if it is less than half of the text.
        while 2 * size < len(text):
            boundary = self._boundary.search(text, size, size + MAX_UNBROKEN_CHARACTERS)
            if boundary is None and len(text) > size + MAX_UNBROKEN_CHARACTERS:
                raise BadRow(
                    "a row that is cut to length may have no word, number or stretch of white space of more than "
                    f"{MAX_UNBROKEN_CHARACTERS:,} characters at the cut. Shorten it"
                )
            if boundary is None:
                break
            prefix = text[: boundary.end() + _SPARE_CHARACTERS]
            if len(self._tokenizer(prefix, add_special_tokens=False, verbose=False)["input_ids"]) > self.token_count:
                return prefix
            size = 2 * len(prefix)
        return text
