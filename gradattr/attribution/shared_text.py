"""Finding the long stretches of text that many rows share, such as an instruction or few-shot examples.

Such a stretch must not make rows look like copies. But near-copies of one row share long stretches too, so frequency
alone cannot tell the two apart. The difference is that rows fill a template with content: a run of much rarer text, or
a short answer to a prompt that is rare too. Near-copies have only small edits, and are compared whole. A short run
could be either, so it makes a stretch a template only if most of the rows with that stretch have such a run.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

TEMPLATE_BYTES = 32  # the shortest stretch that counts as a template
TEMPLATE_ROWS = 3  # how many different rows must have it
_SURE_CONTENT_BYTES = 24  # a run of rare text this long is content
_LIKELY_CONTENT_BYTES = 10  # and a run shorter than this is an edit
_RARITY_BYTES = 12  # text is as common as the most common stretch of this length that contains it
_ANSWER_BYTES = 32
_PADDING = 12  # zeros around each row, so that an edit near its ends looks like one in the middle
_BATCH_BYTES = 1 << 17
_COUNTERS = (1 << 22, 1 << 27)  # the fewest and the most in a table; in between, one for each byte of text
_MAX_COUNT = 2**16 - 1


class RowText(NamedTuple):
    """Normalized text, in UTF-8."""

    reply: bytes  # the last one; empty for a document
    rest: bytes


class TextBatch(NamedTuple):
    """Consecutive rows in one buffer, with zeros between them."""

    data: bytes
    starts: np.ndarray
    stops: np.ndarray

    def words(self) -> np.ndarray:
        """The eight bytes that start at each position, as one number."""
        return np.ndarray(len(self.data), "<u8", self.data + bytes(7), strides=(1,)).copy()

    def inside(self, width: int = 1) -> np.ndarray:
        """For each position, whether the `width` bytes that start there lie within a row."""
        edges = np.stack([self.starts, np.maximum(self.starts, self.stops - width + 1)], axis=1).ravel()
        lengths = np.diff(edges, prepend=0, append=len(self.data))
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def batches(texts: Sequence[RowText], min_length: int = 0) -> Iterator[tuple[slice, TextBatch]]:
    """Slices of `texts` with their batches. Rows are filled up to `min_length` with spaces."""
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
        size = int(np.clip(sum(len(reply) + len(rest) for reply, rest in texts), *_COUNTERS))
        self._short = _StretchCounts(size, _RARITY_BYTES, offsets=(0, 2))
        self._long = _StretchCounts(size, TEMPLATE_BYTES, offsets=(0, 8, 16))
        for _, batch in batches(texts):
            words = batch.words()
            self._short.add(words)
            self._long.add(words)
        answered = [text for text in texts if 0 < len(text.reply) <= _ANSWER_BYTES]
        self._answers = Counter(text.reply for text in answered)
        self._prompts = Counter(text.rest for text in answered)
        self._votes = _StretchCounts(size, TEMPLATE_BYTES, offsets=(0, 8, 16))
        for rows, batch in batches(texts):
            words = batch.words()
            counts = self._long.counts(words) * batch.inside(TEMPLATE_BYTES)
            if counts.max() >= TEMPLATE_ROWS:
                self._votes.add(words, counts >= self._needed(texts[rows], batch, words, _LIKELY_CONTENT_BYTES))

    def mask(self, texts: Sequence[RowText], batch: TextBatch, width: int) -> np.ndarray:
        """For each position of the batch of `texts`, whether the `width` bytes that start there lie in a template."""
        words = batch.words()
        counts = self._long.counts(words) * batch.inside(TEMPLATE_BYTES)
        is_template = counts >= TEMPLATE_ROWS
        if is_template.any():
            votes = self._votes.counts(words)
            is_voted = (votes >= TEMPLATE_ROWS) & (votes > counts // 2)
            is_template &= is_voted | (counts >= self._needed(texts, batch, words, _SURE_CONTENT_BYTES))
        return _spread(is_template, TEMPLATE_BYTES - width + 1)

    def _needed(self, texts: Sequence[RowText], batch: TextBatch, words: np.ndarray, run: int) -> np.ndarray:
        """For each position, the count from which a stretch is a template: twice that of its row's rarest content."""
        commonness = _spread(self._short.counts(words), _RARITY_BYTES)
        commonness[~batch.inside()] = _MAX_COUNT
        rarest = np.minimum.reduceat(_sliding(np.maximum, commonness, run), batch.starts).astype(np.int32)
        for at, (reply, rest) in enumerate(texts):
            if reply in self._answers:
                rarest[at] = min(rarest[at], max(self._answers[reply], self._prompts[rest]))
        needed = np.maximum(2 * np.append(_MAX_COUNT, rarest), TEMPLATE_ROWS)
        return np.repeat(needed, np.diff(batch.starts, prepend=0, append=len(words)))


class _StretchCounts:
    """How often each stretch of `length` bytes occurs, estimated from a hash table that ignores collisions.

    The table counts somewhat shorter windows, made of the eight bytes at each of `offsets`. A stretch gets the lowest
    count among its windows, which is rarely raised by a collision.
    """

    def __init__(self, size: int, length: int, offsets: tuple[int, ...]) -> None:
        self._table, self._offsets = np.zeros(size, np.uint16), offsets
        self._windows = length - (offsets[-1] + 8) + 1

    def add(self, words: np.ndarray, where: np.ndarray | None = None) -> None:
        """Count every stretch, or those that start `where`."""
        slots = self._slots(words)
        slots, counts = np.unique(slots if where is None else slots[_spread(where, self._windows)], return_counts=True)
        self._table[slots] = np.minimum(self._table[slots] + counts, _MAX_COUNT)

    def counts(self, words: np.ndarray) -> np.ndarray:
        """Of the stretch that starts at each position."""
        return _sliding(np.minimum, self._table.take(self._slots(words)), self._windows)

    def _slots(self, words: np.ndarray) -> np.ndarray:
        hashes = np.zeros_like(words)
        for offset in self._offsets:
            hashes[: len(words) - offset] += words[offset:]
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
        return ((hashes >> np.uint64(32)) * np.uint64(len(self._table)) >> np.uint64(32)).astype(np.int32)


def _sliding(combine: np.ufunc, values: np.ndarray, width: int) -> np.ndarray:
    """The minimum or maximum of the `width` values from each position on. Far quicker than scipy's filters."""
    values, covered = values.copy(), 1
    while step := min(covered, width - covered):
        values[:-step] = combine(values[:-step], values[step:])
        covered += step
    return values


def _spread(values: np.ndarray, width: int) -> np.ndarray:
    """The maximum of the `width` values up to each position."""
    return _sliding(np.maximum, values[::-1], width)[::-1]
