"""Tokenizes a group of rows, then truncates or chunks them. This is the work that worker processes share."""

from dataclasses import dataclass

import numpy as np

from gradattr.config.data import TokenOptions
from gradattr.data.examples import SerializedRow, serialize
from gradattr.data.flags import RowFlag
from gradattr.data.shapes.content import Content, Tokens, preview
from gradattr.data.shapes.token_ids import IGNORED
from gradattr.data.tokens.labels import TextTokenizer, TextWithSpans
from gradattr.data.validation import BadRow, Notes, capture_notes
from gradattr.errors import GradattrError


@dataclass
class TokenizedRow:
    notes: Notes
    chunks: list[SerializedRow]  # several if the row was cut into chunks, and none if it has a fault
    fault: BadRow | GradattrError | None = None


class RowTokenizer:
    """Tokenizes the contents of rows. It can be pickled, and it returns notes and errors instead of reporting them."""

    def __init__(
        self, text_tokenizer: TextTokenizer | None, options: TokenOptions, chunk_length: int | None, vocabulary: int
    ) -> None:
        self._text_tokenizer, self._options = text_tokenizer, options
        self._chunk_length, self._vocabulary = chunk_length, vocabulary

    def __call__(self, rows: list[list[Content]]) -> list[TokenizedRow]:
        """Tokenize rows. Each has one content, two "sides" if it is a preference pair, or none if it is a bad row."""
        results, rendered = [], []
        for contents in rows:
            with capture_notes() as notes:
                try:
                    rendered.append([self._render(item, in_pair=len(contents) == 2) for item in contents])
                    results.append(TokenizedRow(notes, []))
                except (BadRow, GradattrError) as error:
                    rendered.append([])
                    results.append(TokenizedRow(notes, [], error))
        # The tokenizer is much faster on all the texts at once.
        texts = [side for sides in rendered for side in sides if isinstance(side, TextWithSpans)]
        tokens = iter(self._text_tokenizer.encode(texts) if self._text_tokenizer else [])
        for contents, rendered_sides, result in zip(rows, rendered, results, strict=True):
            sides = [next(tokens) if isinstance(side, TextWithSpans) else side for side in rendered_sides]
            result.fault = result.fault or self._find_invalid_token(sides)
            if contents and not result.fault:
                result.chunks = self._chunks(sides, preview(contents))
        return results

    def _render(self, content: Content, in_pair: bool) -> TextWithSpans | Tokens:
        if isinstance(content, Tokens):
            return content
        if self._text_tokenizer is None:
            raise GradattrError("Rows of text need a tokenizer. Give --tokenizer, or rows with input_ids.")
        return self._text_tokenizer.render(content, in_pair)

    def _find_invalid_token(self, sides: list[Tokens]) -> BadRow | None:
        for side in sides:
            for what, numbers in (("token id", side.ids), ("label", side.labels[side.labels != IGNORED])):
                # As unsigned numbers, the negative ones are too large as well.
                outside = numbers.view(np.uint64) >= self._vocabulary
                if outside.any():
                    return BadRow(
                        f"the {what} {numbers[outside][0]} is outside the model's embedding of {self._vocabulary:,}. "
                        "Use the tokenizer that belongs to the model"
                    )
        return None

    def _chunks(self, sides: list[Tokens], text: str) -> list[SerializedRow]:
        step, ids, labels = self._chunk_length, sides[0].ids, sides[0].labels
        if not step or len(ids) <= step:
            return [serialize(*self._truncate(sides), text)]
        chunks = (Tokens(ids[start : start + step], labels[start : start + step]) for start in range(0, len(ids), step))
        # The preview of a chunk is left empty, and later decoded from its tokens.
        return [serialize(*self._truncate([chunk]), "") for chunk in chunks]

    def _truncate(self, sides: list[Tokens]) -> tuple[list[Tokens], int]:
        """Apply --max-length and --max-response-length, and return the result with its RowFlags."""
        max_length, max_labels = self._options.max_length, self._options.max_response_length
        truncated, flags = [], 0
        for side in sides:
            ids, labels = side.ids[:max_length], side.labels[:max_length].copy()
            labels[:1] = IGNORED  # nothing predicts the first token
            label_positions = (labels != IGNORED).nonzero()[0]
            if max_labels:
                labels[label_positions[max_labels:]] = IGNORED
            if len(ids) < len(side.ids):
                flags |= RowFlag.TRUNCATED
            if not len(label_positions):
                flags |= RowFlag.NO_LABELS
            truncated.append(Tokens(ids, labels))
        if len(truncated) == 2 and (flags & RowFlag.NO_LABELS or _same_loss(*truncated)):
            return [Tokens(side.ids, np.full_like(side.ids, IGNORED)) for side in truncated], flags | RowFlag.NO_LABELS
        return truncated, flags


def _same_loss(chosen: Tokens, rejected: Tokens) -> bool:
    """Return whether a pair's sides have the same loss, in which case its gradient would be only rounding error."""
    ends = [int(np.flatnonzero(side.labels != IGNORED)[-1]) + 1 for side in (chosen, rejected)]
    same_ids = np.array_equal(chosen.ids[: ends[0]], rejected.ids[: ends[1]])
    return same_ids and np.array_equal(chosen.labels[: ends[0]], rejected.labels[: ends[1]])
