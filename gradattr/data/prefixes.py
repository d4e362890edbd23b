"""The start of a long text that settles its first tokens. A tokenizer holds some 300 bytes for each character."""

import re
from typing import Any

from gradattr.data.validation import MAX_UNBROKEN_CHARACTERS, BadRow

# A cut changes the few tokens just before it, so the prefix has this many more than are wanted.
_SPARE_TOKENS = 1024
_CHARACTERS_A_TOKEN = 6
# Longer than any added token, which may swallow the white space before it.
_SPARE_CHARACTERS = 128
# How a word is split may depend on its far end, so a prefix reaches past the end of one.
_WORD_END = re.compile(r"\S\s")
# BPE merges neighbours only, but the step before it may group digits from the right.
_BPE_PLACE = re.compile(r"[^\d\s]")


class PrefixFinder:
    """Called with a text, gives a prefix with more than `tokens` tokens and the same first ones, or else all of it."""

    def __init__(self, tokenizer: Any, tokens: int) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens + _SPARE_TOKENS
        model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
        self._place = _BPE_PLACE if type(model).__name__ == "BPE" else _WORD_END

    def __call__(self, text: str) -> str:
        size = _CHARACTERS_A_TOKEN * self._tokens
        # A prefix is tokenized twice, which pays only if it is less than half of the text.
        while 2 * size < len(text):
            place = self._place.search(text, size, size + MAX_UNBROKEN_CHARACTERS)
            if place is None and len(text) > size + MAX_UNBROKEN_CHARACTERS:
                raise BadRow(
                    "a row that is cut to length may have no word, number or stretch of white space of more than "
                    f"{MAX_UNBROKEN_CHARACTERS:,} characters at the cut. Shorten it"
                )
            if place is None:
                break
            prefix = text[: place.end() + _SPARE_CHARACTERS]
            if len(self._tokenizer(prefix, add_special_tokens=False, verbose=False)["input_ids"]) > self._tokens:
                return prefix
            size = 2 * len(prefix)
        return text
