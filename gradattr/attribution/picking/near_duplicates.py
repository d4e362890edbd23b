"""Finds near-duplicate rows, for `select --dedupe` and `audit`.

Similarity is the Jaccard index of two rows' five-byte shingles, estimated from MinHash signatures. Rows are duplicates
only if they are similar both as they are and with their templates removed (see templates.py). We compare text and not
gradients, because under Adam all rows' vectors share the momentum and would look alike.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradattr.attribution.picking.templates import RowText, Templates, text_batches
from gradattr.data import Row, search_text_of
from gradattr.data.trained_text import REPLY_ROLES, SETUP_ROLES, trained_passages
from gradattr.store.source_rows import SourceRows

_SHINGLE_BYTES = 5
_SLOTS = 256  # the length of a signature
_EMPTY = 2**16 - 1  # the value of a slot that no shingle fell into
_ROWS_AT_ONCE = 4096
_FEW_CANDIDATES = 32  # up to this many rows, comparing them in full is quicker than filtering them first
_HASH_BITS = 3  # how many bits of each slot's hash are kept in bit masks, for quick filtering
# A hash is common if more than this share of the rows have it. A scan is then quicker than its list in the index.
_COMMON_SHARE = 1 / 128


def duplicate_filter_for(data_rows: SourceRows, threshold: float) -> "DuplicateFilter":
    """Read the data and return a `DuplicateFilter` for it that has not accepted any row yet."""
    numbers: dict[RowText, int] = {}
    text_numbers = [numbers.setdefault(_row_text(data_rows, row), len(numbers)) for row in data_rows]
    without_templates, whole = _signatures(list(numbers))
    del numbers  # free the texts before the index is built
    return DuplicateFilter(without_templates[text_numbers], whole[text_numbers], threshold)


def _row_text(data_rows: SourceRows, row: Row) -> RowText:
    """Return the text that a row trains on, without system prompts, and with case and whitespace normalized."""

    def normalize(text: str) -> bytes:
        return " ".join(text.casefold().split()).encode(errors="replace")

    passages = [passage for passage in trained_passages(data_rows.rows, row) if passage.role not in SETUP_ROLES]
    if not passages:  # scores from another tool may come with columns of any names
        return RowText(b"", normalize(search_text_of(data_rows.rows, row, data_rows.used_columns)))
    reply = passages.pop().text if passages[-1].role in REPLY_ROLES else ""
    return RowText(normalize(reply), normalize(" ".join(passage.text for passage in passages)))


def _signatures(texts: Sequence[RowText]) -> tuple[np.ndarray, np.ndarray]:
    """Return the [rows, slots] MinHash signatures of the texts without their templates, and of the whole texts.

    Each shingle's hash falls into one slot, and a slot keeps the smallest hash that it receives.
    """
    templates = Templates(texts)
    without_templates, whole = (np.full((len(texts), _SLOTS), _EMPTY, np.uint16) for _ in range(2))
    for rows, batch in text_batches(texts, min_length=_SHINGLE_BYTES):
        is_shingle = batch.inside(_SHINGLE_BYTES)
        hashes = batch.uint64_at_each_byte()[is_shingle] & np.uint64(256**_SHINGLE_BYTES - 1)
        # Mix the bits, so that the top byte can choose the slot.
        for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            hashes *= np.uint64(multiplier)
            hashes ^= hashes >> np.uint64(32)
        row_numbers = np.repeat(np.arange(rows.start, rows.stop), batch.stops - batch.starts - _SHINGLE_BYTES + 1)
        slots = row_numbers * _SLOTS + (hashes >> np.uint64(56)).astype(int)
        values = (hashes % np.uint64(_EMPTY)).astype(np.uint16)
        kept = ~templates.mask(texts[rows], batch, _SHINGLE_BYTES)[is_shingle]
        np.minimum.at(whole.ravel(), slots, values)
        np.minimum.at(without_templates.ravel(), slots[kept], values[kept])
    # A row may be a new combination of nothing but templates.
    is_all_template = without_templates.min(axis=1) == _EMPTY
    without_templates[is_all_template] = whole[is_all_template]
    return without_templates, whole


class DuplicateFilter:
    """A growing set of rows in which no two are near-duplicates. Offer rows to it with `take`.

    It gives the same result as comparing all pairs of signatures, but uses prefix filtering to compare far fewer. Sort
    each row's hashes from rarest to most common, and call the first few its prefix. The first hash that two similar
    rows share is always in both prefixes. If that hash is rare, an inverted index finds the pair. If it is common, the
    two rows share no rare hash at all, and a scan over bit masks finds the pair.
    """

    def __init__(self, signatures: np.ndarray, whole: np.ndarray, threshold: float) -> None:
        """`signatures` are made without templates, and are used to find candidate pairs.

        The signatures of the `whole` rows must match too, so that one input under two different instructions is kept
        twice.
        """
        self._signatures, self._whole, self._threshold = signatures, whole, threshold
        self._max_differing_slots = _max_differing_slots(threshold)
        count, words = len(signatures), _SLOTS // 64
        self.copy_of = np.full(count, -1, np.int32)  # for each rejected row, the accepted row that it duplicates

        self._hash_masks = np.empty((count, _HASH_BITS, words), np.uint64)
        self._rare_masks = np.empty((count, words), np.uint64)
        self._needs_scan = np.empty(count, bool)  # whether a row's prefix has a common hash
        self._sizes = np.empty((count, 2), np.int16)  # how many hashes a row has, and how many common ones
        self._index = _InvertedIndex(signatures, self._find_prefixes())

        self._scan_rows = np.empty(np.count_nonzero(self._needs_scan), np.int32)
        self._scan_masks = np.empty((_HASH_BITS + 1, words, len(self._scan_rows)), np.uint64)
        self._scan_count = 0

    @property
    def refused(self) -> int:
        """The number of rows that were rejected as near-duplicates."""
        return int(np.count_nonzero(self.copy_of >= 0))

    def take(self, row: int) -> bool:
        """Accept the row and return True, unless it duplicates an accepted row. Offer each row at most once."""
        if row >= len(self.copy_of):  # a sequence from a recorded run that matches no row of the data
            return True
        candidates = self._candidates_from_index(row)
        if self._needs_scan[row]:
            candidates = np.concatenate([candidates, self._candidates_from_scan(row)])
        if len(candidates) and (original := self._nearest(row, np.unique(candidates))) is not None:
            self.copy_of[row] = original
            return False
        self._index.add(row)
        if self._needs_scan[row]:
            position = self._scan_count
            self._scan_rows[position] = row
            self._scan_masks[:-1, :, position], self._scan_masks[-1, :, position] = (
                self._hash_masks[row],
                self._rare_masks[row],
            )
            self._scan_count += 1
        return True

    def _find_prefixes(self) -> np.ndarray:
        """Fill in every row's bit masks, and return which of its slots belong in the inverted index.

        Those are the slots of its prefix whose hash is rare, but not unique to the row.
        """
        levels = _frequency_levels(self._signatures)
        indexed = np.empty(levels.shape, bool, order="F")
        common_level = _frequency_level(max(8, len(levels) * _COMMON_SHARE))
        for start in range(0, len(levels), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            hashes, level = self._signatures[rows], levels[rows]
            filled = hashes != _EMPTY
            sizes, common = filled.sum(axis=1), filled & (level > common_level)
            lengths = sizes - np.ceil(self._threshold * sizes) + 1
            prefix = np.empty_like(filled)
            order = np.argsort(level, axis=1, kind="stable")
            np.put_along_axis(prefix, order, np.arange(_SLOTS) < lengths[:, None], axis=1)
            indexed[rows] = prefix & ~common & (level > 0)

            codes = np.where(filled, hashes % (2**_HASH_BITS - 1) + 1, 0)
            for bit in range(_HASH_BITS):
                self._hash_masks[rows, bit] = _pack_bits(codes & (1 << bit) > 0)
            self._rare_masks[rows] = _pack_bits(filled & ~common)
            self._needs_scan[rows] = (prefix & common).any(axis=1)
            self._sizes[rows] = np.stack([sizes, common.sum(axis=1)], axis=1)
        return indexed

    def _candidates_from_index(self, row: int) -> np.ndarray:
        """Return the accepted rows that share a rare prefix hash with this row and may be similar to it."""
        others = self._index.sharing(row)
        if len(others) <= _FEW_CANDIDATES:
            return others
        differing = _differing_slots(self._hash_masks.take(others, axis=0).transpose(1, 2, 0), self._hash_masks[row])
        return others[_bit_counts(differing) <= self._max_differing_slots[self._sizes[row, 0]]]

    def _candidates_from_scan(self, row: int) -> np.ndarray:
        """Return the accepted rows that may be similar to this row through common hashes alone.

        Such a pair shares no rare hash, so every slot in which either row has a rare hash counts as different.
        """
        candidates, max_differing = [self._scan_rows[:0]], self._max_differing_slots[self._sizes[row, 1]]
        for start in range(0, self._scan_count, _ROWS_AT_ONCE):  # in pieces that stay in the cache
            span = slice(start, min(start + _ROWS_AT_ONCE, self._scan_count))
            masks = self._scan_masks[:, :, span]
            differing = masks[-1] | self._rare_masks[row, :, None]
            near = (_bit_counts(differing) <= max_differing).nonzero()[0]
            if len(near) > _FEW_CANDIDATES:  # common hashes differ too, as with several templates
                differing |= _differing_slots(masks[:-1], self._hash_masks[row])
                near = (_bit_counts(differing) <= max_differing).nonzero()[0]
            candidates.append(self._scan_rows[span][near])
        return np.concatenate(candidates)

    def _nearest(self, row: int, others: np.ndarray) -> int | None:
        """Return the most similar of `others` that reaches the threshold, if any does. Ties go to the first."""
        for signatures in (self._signatures, self._whole):
            signature, other_signatures = signatures[row], signatures[others]
            filled = signature != _EMPTY
            shared, union = (
                ((other_signatures == signature) & filled).sum(axis=1),
                ((other_signatures != _EMPTY) | filled).sum(axis=1),
            )
            near = shared >= self._threshold * union
            if not near.any():
                return None
            others, similarity = others[near], (shared / union)[near]
        return int(others[np.argmax(similarity)])


class _InvertedIndex:
    """Maps each slot and hash to the added rows that have that hash there. Only `indexed` slots are stored."""

    def __init__(self, signatures: np.ndarray, indexed: np.ndarray) -> None:
        self._bounds = np.append(0, indexed.sum(axis=1).cumsum())
        entries = int(self._bounds[-1])
        # The lists are stored end to end in `_rows`, each at its full capacity. A list's id is its start position.
        self._rows, self._lengths = np.empty(entries, np.int32), np.zeros(entries, np.int32)
        # `_lists[_bounds[row] : _bounds[row + 1]]` are the ids of the lists that a row belongs in.
        self._lists: np.ndarray = np.empty(entries, np.int32 if entries < 2**31 else np.int64)
        positions, used = self._bounds[:-1].copy(), 0
        for slot in range(_SLOTS):
            rows = indexed[:, slot].nonzero()[0]
            _, list_numbers, sizes = np.unique(signatures[rows, slot], return_inverse=True, return_counts=True)
            self._lists[positions[rows]] = (used + sizes.cumsum() - sizes)[list_numbers]
            positions[rows] += 1
            used += len(rows)

    def sharing(self, row: int) -> np.ndarray:
        """Return the added rows that share a hash with this row, once for each shared hash."""
        lists = self._lists[self._bounds[row] : self._bounds[row + 1]]
        lengths = self._lengths.take(lists)
        positions = (lists + lengths - lengths.cumsum()).repeat(lengths)
        return self._rows[positions + np.arange(len(positions))]

    def add(self, row: int) -> None:
        lists = self._lists[self._bounds[row] : self._bounds[row + 1]].astype(np.intp)
        self._rows[lists + self._lengths[lists]] = row
        self._lengths[lists] += 1


def _frequency_levels(signatures: np.ndarray) -> np.ndarray:
    """For each hash, return the `_frequency_level` of how many rows have it in that slot. Empty slots get 255."""
    levels = np.empty(signatures.shape, np.uint8)
    for slot in range(_SLOTS):
        hashes = signatures[:, slot].copy()
        levels[:, slot] = np.where(hashes == _EMPTY, 255, _frequency_level(np.bincount(hashes)[hashes]))
    return levels


def _frequency_level(rows: Any) -> np.ndarray:
    """Return a logarithm of a count of rows that fits in a byte. It is 0 only for a count of 1."""
    return (4 * np.log2(rows)).astype(np.uint8)


def _max_differing_slots(threshold: float) -> np.ndarray:
    """For each upper bound on the number of shared hashes, return in how many slots two similar rows can differ."""
    shared, union = np.ogrid[: _SLOTS + 1, : _SLOTS + 1]
    differing = np.where(shared >= threshold * union, union - shared, 0).max(axis=1)
    return np.maximum.accumulate(differing).astype(np.uint16)


def _pack_bits(slots: np.ndarray) -> np.ndarray:
    return np.packbits(slots, axis=1).view(np.uint64)


def _differing_slots(others: np.ndarray, row_masks: np.ndarray) -> np.ndarray:
    """Compare hash masks of [bits, words, rows] with one row's [bits, words], giving a [words, rows] mask.

    A set bit means that the slot differs. A few differing slots are missed, because masks keep only part of a hash.
    """
    differing = np.bitwise_xor(others[0], row_masks[0, :, None], order="C")
    for bit in range(1, _HASH_BITS):
        differing |= np.bitwise_xor(others[bit], row_masks[bit, :, None], order="C")
    return differing


def _bit_counts(masks: np.ndarray) -> np.ndarray:
    return np.bitwise_count(masks).sum(axis=0, dtype=np.uint16)
