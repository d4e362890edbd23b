"""Turns the user's rows into the patterns that text_search.py looks for in recorded sequences."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from gradattr.data import BadRow, Examples, Row, RowFlag, Rows
from gradattr.data.shapes.content import Content, Conversation, Document, read_content
from gradattr.data.validation import capture_notes
from gradattr.training.matching.text_search import Pattern, RowTexts

_ROWS_TOKENIZED_AT_ONCE = 256


class TokenSpeller:
    """Writes tokens as their names in the vocabulary. The names join to the same string however a text was split."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._name = cache(lambda token: (tokenizer and tokenizer.convert_ids_to_tokens(token)) or f"<{token}>")
        self.eos = self._name(tokenizer.eos_token_id) if tokenizer and tokenizer.eos_token_id is not None else ""

    def spell(self, ids: Iterable[int]) -> str:
        """Join the names of these tokens."""
        return "".join(map(self._name, ids))

    def spell_texts(self, texts: list[str]) -> list[str]:
        """Tokenize each text, and join the names of its tokens."""
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        # Some tokenizers put their mark for a space before a text's first word.
        return [self.spell(ids).lstrip("▁Ġ") for ids in encoded]

    def token_ends(self, ids: np.ndarray) -> np.ndarray:
        """Return the position in `spell(ids)` at which each token ends."""
        return np.cumsum([len(self._name(token)) for token in ids.tolist()])


def make_patterns(
    examples: Examples, rows: Sequence[int], texts: dict[int, list[RowTexts]], speller: TokenSpeller
) -> tuple[list[Pattern], dict[int, tuple[int, ...]]]:
    """Return the patterns of `rows`: each row as we tokenized it, and each of its forms in `texts`.

    Identical rows share the patterns of the first of them. The second result maps that row to the whole group.
    """
    groups: dict[tuple[RowTexts, ...], list[int]] = defaultdict(list)
    for row in rows:
        if examples.tokens[row]:
            tokenized = tuple((speller.spell(sequence.ids.tolist()),) for sequence in examples.sequences(row))
            groups[(tokenized, *texts.get(row, ()))].append(row)
    patterns = []
    for forms, group in groups.items():
        is_truncated = examples.flags[group[0]] & int(RowFlag.TRUNCATED)
        for index, form in enumerate(forms):
            if all(parts and all(parts) for parts in form):
                patterns.append(Pattern(group[0], len(group), form, is_complete=index == 0 and not is_truncated))
    return patterns, {group[0]: tuple(group) for group in groups.values()}


def spell_row_texts(rows: Rows, wanted: Sequence[int], speller: TokenSpeller) -> dict[int, list[RowTexts]]:
    """Return, for each wanted row, the texts that it contains under any template, spelled as token names."""
    if speller.tokenizer is None or rows.options.chunk_length:
        return {}
    numbers = set(wanted)
    forms_by_row = ((number, _forms_of(rows, row)) for number, row in enumerate(rows) if number in numbers)
    result = {}
    with capture_notes():  # they were already printed when the rows were tokenized
        while batch := list(islice(forms_by_row, _ROWS_TOKENIZED_AT_ONCE)):
            texts = list({text for _, forms in batch for form in forms for parts in form for text in parts})
            spelled = dict(zip(texts, speller.spell_texts(texts), strict=True))
            for number, forms in batch:
                result[number] = [tuple(tuple(spelled[text] for text in parts) for parts in form) for form in forms]
    return result


def _forms_of(rows: Rows, row: Row) -> list[RowTexts]:
    """Return the texts that a trainer may have taken from the row: with or without its system prompt, or `text`."""
    try:
        contents = read_content(row.values, rows.shape(row), row.options or rows.options)
    except BadRow:
        return []
    forms = [[_texts_in(content, with_system) for content in contents] for with_system in (True, False)]
    if isinstance(row.values.get("text"), str):  # TRL trains on this column, whatever others there are
        forms.append([[row.values["text"]]])
    stripped = (tuple(tuple(text.strip() for text in parts if text.strip()) for parts in form) for form in forms)
    return list(dict.fromkeys(form for form in stripped if all(form)))


def _texts_in(content: Content, with_system: bool) -> list[str]:
    if isinstance(content, Document):
        return [content.text]
    if not isinstance(content, Conversation):
        return []
    texts: list[str] = []
    # We join Alpaca's instruction and input into one message, but a trainer may put its template between them.
    alpaca_parts = content.instruction_and_input
    for message in content.messages:
        if alpaca_parts and message["content"] == "\n\n".join(alpaca_parts):
            texts.extend(alpaca_parts)
        elif with_system or message["role"] != "system":
            texts.append(message["content"])
    return texts
