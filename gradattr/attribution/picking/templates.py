"""Finds templates: long substrings that many rows share, such as an instruction or few-shot examples.

near_duplicates.py ignores templates, so that they do not make different rows look like copies. Frequency alone cannot
identify a template, because near-copies of one row share long substrings too. The difference is that rows fill a
template with content: a run of much rarer text, or a short answer to a rare prompt. Near-copies have only small edits.
A short run could be either, so it makes a substring a template only if most of the rows that contain the substring have
such a run.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

TEMPLATE_BYTES = 32  # the shortest substring that counts as a template
TEMPLATE_ROWS = 3  # how many different rows must have it
_SURE_CONTENT_BYTES = 24  # a run of rare text this long is content
_LIKELY_CONTENT_BYTES = 10  # and a run shorter than this is an edit
_RARITY_BYTES = 12  # text is as common as the most common substring of this length that contains it
_ANSWER_BYTES = 32  # a reply up to this long is a short answer, such as a label
_PADDING = 12  # zeros around each row, so that an edit near its ends looks like one in the middle
_BATCH_BYTES = 1 << 17
_TABLE_SIZES = (1 << 22, 1 << 27)  # limits on a hash table, which has one counter for each byte of text
_MAX_COUNT = 2**16 - 1


class RowText(NamedTuple):
    """A row's normalized text, in UTF-8."""

    reply: bytes  # the last reply of a chat; empty for a document
    rest: bytes  # everything else


class TextBatch(NamedTuple):
    """The text of consecutive rows in one buffer, with zeros between the rows."""

    data: bytes
    starts: np.ndarray
    stops: np.ndarray

    def uint64_at_each_byte(self) -> np.ndarray:
        """For each position, return the eight bytes that start there as one number."""
        return np.ndarray(len(self.data), "<u8", self.data + bytes(7), strides=(1,)).copy()

    def inside(self, width: int = 1) -> np.ndarray:
        """For each position, return whether the `width` bytes that start there lie within one row."""
        edges = np.stack([self.starts, np.maximum(self.starts, self.stops - width + 1)], axis=1).ravel()
        lengths = np.diff(edges, prepend=0, append=len(self.data))
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def text_batches(texts: Sequence[RowText], min_length: int = 0) -> Iterator[tuple[slice, TextBatch]]:
    """Yield slices of `texts` with their `TextBatch`. Shorter rows are padded to `min_length` with spaces."""
    first, size, rows, padding = 0, 0, [], bytes(2 * _PADDING)
    for number, text in enumerate(texts, 1):
        rows.append(b" ".join(filter(None, text)).ljust(min_length))
        size += len(rows[-1]) + len(padding)
        if size >= _BATCH_BYTES or number == len(texts):
            lengths = np.array([len(row) for row in rows])
            stops = np.cumsum(lengths + len(padding))
            yield slice(first, number), TextBatch(padding.join([b"", *rows, padding]), stops - lengths, stops)
            first, size, rows = number, 0, []


class Templates:
    """The templates among `texts`, which must all differ: exact copies of a row do not make it a template."""

    def __init__(self, texts: Sequence[RowText]) -> None:
        size = int(np.clip(sum(len(reply) + len(rest) for reply, rest in texts), *_TABLE_SIZES))
        self._short = _SubstringCounts(size, _RARITY_BYTES, offsets=(0, 2))
        self._long = _SubstringCounts(size, TEMPLATE_BYTES, offsets=(0, 8, 16))
        for _, batch in text_batches(texts):
            eight_bytes = batch.uint64_at_each_byte()
            self._short.add(eight_bytes)
            self._long.add(eight_bytes)
        answered = [text for text in texts if 0 < len(text.reply) <= _ANSWER_BYTES]
        self._answers = Counter(text.reply for text in answered)
        self._prompts = Counter(text.rest for text in answered)
        # A row votes for a substring if it pairs that substring with a short run of much rarer text.
        self._votes = _SubstringCounts(size, TEMPLATE_BYTES, offsets=(0, 8, 16))
        for rows, batch in text_batches(texts):
            eight_bytes = batch.uint64_at_each_byte()
            counts = self._long.counts(eight_bytes) * batch.inside(TEMPLATE_BYTES)
            if counts.max() >= TEMPLATE_ROWS:
                self._votes.add(
                    eight_bytes,
                    counts >= self._template_thresholds(texts[rows], batch, eight_bytes, _LIKELY_CONTENT_BYTES),
                )

    def mask(self, texts: Sequence[RowText], batch: TextBatch, width: int) -> np.ndarray:
        """For each position in the batch of `texts`, return whether the `width` bytes from there lie in a template."""
        eight_bytes = batch.uint64_at_each_byte()
        counts = self._long.counts(eight_bytes) * batch.inside(TEMPLATE_BYTES)
        is_template = counts >= TEMPLATE_ROWS
        if is_template.any():
            votes = self._votes.counts(eight_bytes)
            is_voted = (votes >= TEMPLATE_ROWS) & (votes > counts // 2)
            is_template &= is_voted | (
                counts >= self._template_thresholds(texts, batch, eight_bytes, _SURE_CONTENT_BYTES)
            )
        return _trailing_max(is_template, TEMPLATE_BYTES - width + 1)

    def _template_thresholds(
        self, texts: Sequence[RowText], batch: TextBatch, eight_bytes: np.ndarray, content_bytes: int
    ) -> np.ndarray:
        """For each position, return how often a substring there must occur to be a template.

        That is twice the frequency of the rarest content in its row, where content is a run of `content_bytes` or a
        short answer.
        """
        frequency = _trailing_max(self._short.counts(eight_bytes), _RARITY_BYTES)
        frequency[~batch.inside()] = _MAX_COUNT
        rarest = np.minimum.reduceat(_sliding(np.maximum, frequency, content_bytes), batch.starts).astype(np.int32)
        for index, (reply, rest) in enumerate(texts):
            if reply in self._answers:
                rarest[index] = min(rarest[index], max(self._answers[reply], self._prompts[rest]))
        thresholds = np.maximum(2 * np.append(_MAX_COUNT, rarest), TEMPLATE_ROWS)
        return np.repeat(thresholds, np.diff(batch.starts, prepend=0, append=len(eight_bytes)))


class _SubstringCounts:
    """How often each substring of `length` bytes occurs, estimated from a hash table that ignores collisions.

    The table counts somewhat shorter windows, made of the eight bytes at each of `offsets`. A substring gets the lowest
    count among its windows, which is rarely raised by a collision.
    """

    def __init__(self, size: int, length: int, offsets: tuple[int, ...]) -> None:
        self._table, self._offsets = np.zeros(size, np.uint16), offsets
        self._windows = length - (offsets[-1] + 8) + 1

    def add(self, eight_bytes: np.ndarray, where: np.ndarray | None = None) -> None:
        """Count every substring of a batch, or only those that start at the positions marked in `where`."""
        slots = self._slots(eight_bytes)
        slots, counts = np.unique(
            slots if where is None else slots[_trailing_max(where, self._windows)], return_counts=True
        )
        self._table[slots] = np.minimum(self._table[slots] + counts, _MAX_COUNT)

    def counts(self, eight_bytes: np.ndarray) -> np.ndarray:
        """For each position, return the count of the substring that starts there."""
        return _sliding(np.minimum, self._table.take(self._slots(eight_bytes)), self._windows)

    def _slots(self, eight_bytes: np.ndarray) -> np.ndarray:
        hashes = np.zeros_like(eight_bytes)
        for offset in self._offsets:
            hashes[: len(eight_bytes) - offset] += eight_bytes[offset:]
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
        return ((hashes >> np.uint64(32)) * np.uint64(len(self._table)) >> np.uint64(32)).astype(np.int32)


def _sliding(combine: np.ufunc, values: np.ndarray, width: int) -> np.ndarray:
    """Return the minimum or maximum of the `width` values from each position on. scipy's filters are far slower."""
    values, covered = values.copy(), 1
    while step := min(covered, width - covered):
        values[:-step] = combine(values[:-step], values[step:])
        covered += step
    return values


def _trailing_max(values: np.ndarray, width: int) -> np.ndarray:
    """Return the maximum of the `width` values that end at each position."""
    return _sliding(np.maximum, values[::-1], width)[::-1]
