"""Near-duplicate rows, by the Jaccard similarity of their five-byte pieces of text, estimated by MinHash.

Two rows must be similar both as they are and without their templates (see shared_text.py).
Text, not gradients: under Adam every row's vector shares the momentum, and all would look alike.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradattr.attribution.shared_text import RowText, Templates, batches
from gradattr.data import Row, own_text
from gradattr.data.trained_text import REPLY_ROLES, SETUP_ROLES, trained_passages
from gradattr.store.source_rows import SourceRows

_PIECE = 5
_SLOTS = 256
_EMPTY = 2**16 - 1
_ROWS_AT_ONCE = 4096
_FEW = 32  # so many rows are quicker to compare in full than to filter first
_HASH_BITS = 3  # of each slot's hash, kept as masks with a bit for each slot
# A hash is common if more than this share of the rows have it. Going through their list then costs more than a scan.
_COMMON_SHARE = 1 / 128


def distinct_rows(originals: SourceRows, threshold: float) -> "DistinctRows":
    """Read the data, and return an empty set to which its rows can be offered in any order."""
    numbers: dict[RowText, int] = {}
    text_numbers = [numbers.setdefault(_row_text(originals, row), len(numbers)) for row in originals]
    without_templates, whole = _signatures(list(numbers))
    del numbers  # the texts, before the index is built
    return DistinctRows(without_templates[text_numbers], whole[text_numbers], threshold)


def _row_text(originals: SourceRows, row: Row) -> RowText:
    def normalized(text: str) -> bytes:
        return " ".join(text.casefold().split()).encode(errors="replace")

    passages = [passage for passage in trained_passages(originals.rows, row) if passage.role not in SETUP_ROLES]
    if not passages:  # scores from another tool may come with columns of any names
        return RowText(b"", normalized(own_text(originals.rows, row, originals.used_columns)))
    reply = passages.pop().text if passages[-1].role in REPLY_ROLES else ""
    return RowText(normalized(reply), normalized(" ".join(passage.text for passage in passages)))


def _signatures(texts: Sequence[RowText]) -> tuple[np.ndarray, np.ndarray]:
    """Without templates and whole, each as [rows, slots]: the least hash among the pieces that fall into a slot."""
    templates = Templates(texts)
    without_templates, whole = (np.full((len(texts), _SLOTS), _EMPTY, np.uint16) for _ in range(2))
    for rows, batch in batches(texts, min_length=_PIECE):
        is_piece = batch.inside(_PIECE)
        hashes = batch.words()[is_piece] & np.uint64(256**_PIECE - 1)
        for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            hashes *= np.uint64(multiplier)
            hashes ^= hashes >> np.uint64(32)
        row_numbers = np.repeat(np.arange(rows.start, rows.stop), batch.stops - batch.starts - _PIECE + 1)
        slots = row_numbers * _SLOTS + (hashes >> np.uint64(56)).astype(int)
        values = (hashes % np.uint64(_EMPTY)).astype(np.uint16)
        kept = ~templates.mask(texts[rows], batch, _PIECE)[is_piece]
        np.minimum.at(whole.ravel(), slots, values)
        np.minimum.at(without_templates.ravel(), slots[kept], values[kept])
    # A row may be a new combination of nothing but templates.
    is_bare = without_templates.min(axis=1) == _EMPTY
    without_templates[is_bare] = whole[is_bare]
    return without_templates, whole


class DistinctRows:
    """The rows taken so far, none of them near another. The result is that of comparing all pairs of signatures.

    This is prefix filtering. With each row's hashes sorted from the rarest, the first that two near rows share is
    among the first few of both: their prefixes. If that hash is rare, an inverted index has the pair. If it is common,
    as a template's are, the two share no rare hash at all, and a scan of bit masks finds the pair.
    """

    def __init__(self, signatures: np.ndarray, whole: np.ndarray, threshold: float) -> None:
        """`signatures` find the pairs. Those of the `whole` rows keep apart one input under two instructions."""
        self._signatures, self._whole, self._threshold = signatures, whole, threshold
        self._most_differing = _most_differing(threshold)
        count, words = len(signatures), _SLOTS // 64
        self.copy_of = np.full(count, -1, np.int32)  # for each row that was passed over, the taken row that it copies

        self._hash_masks = np.empty((count, _HASH_BITS, words), np.uint64)
        self._rare_masks = np.empty((count, words), np.uint64)
        self._scanned = np.empty(count, bool)  # whether a row's prefix has a common hash
        self._sizes = np.empty((count, 2), np.int16)  # how many hashes a row has, and how many common ones
        self._index = _InvertedIndex(signatures, self._find_prefixes())

        self._scan_rows = np.empty(np.count_nonzero(self._scanned), np.int32)
        self._scan_masks = np.empty((_HASH_BITS + 1, words, len(self._scan_rows)), np.uint64)
        self._scan_count = 0

    @property
    def refused(self) -> int:
        return int(np.count_nonzero(self.copy_of >= 0))

    def take(self, row: int) -> bool:
        """Whether the row is far enough from all the others, and so is now among them. Give each row at most once."""
        if row >= len(self.copy_of):  # a sequence of a followed run that is not in the data
            return True
        candidates = self._from_index(row)
        if self._scanned[row]:
            candidates = np.concatenate([candidates, self._from_scan(row)])
        if len(candidates) and (original := self._nearest(row, np.unique(candidates))) is not None:
            self.copy_of[row] = original
            return False
        self._index.add(row)
        if self._scanned[row]:
            at = self._scan_count
            self._scan_rows[at] = row
            self._scan_masks[:-1, :, at], self._scan_masks[-1, :, at] = self._hash_masks[row], self._rare_masks[row]
            self._scan_count += 1
        return True

    def _find_prefixes(self) -> np.ndarray:
        """Fills in every row's masks, and says in which slots its prefix has a rare hash that another row has too."""
        levels = _frequency_levels(self._signatures)
        indexed = np.empty(levels.shape, bool, order="F")
        common_level = _level(max(8, len(levels) * _COMMON_SHARE))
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
                self._hash_masks[rows, bit] = _packed(codes & (1 << bit) > 0)
            self._rare_masks[rows] = _packed(filled & ~common)
            self._scanned[rows] = (prefix & common).any(axis=1)
            self._sizes[rows] = np.stack([sizes, common.sum(axis=1)], axis=1)
        return indexed

    def _from_index(self, row: int) -> np.ndarray:
        others = self._index.sharing(row)
        if len(others) <= _FEW:
            return others
        differing = _differing(self._hash_masks.take(others, axis=0).transpose(1, 2, 0), self._hash_masks[row])
        return others[_bit_counts(differing) <= self._most_differing[self._sizes[row, 0]]]

    def _from_scan(self, row: int) -> np.ndarray:
        """Only pairs that share no rare hash are sought here, so a slot where either row has one differs."""
        found, most = [self._scan_rows[:0]], self._most_differing[self._sizes[row, 1]]
        for start in range(0, self._scan_count, _ROWS_AT_ONCE):  # in pieces that stay in the cache
            span = slice(start, min(start + _ROWS_AT_ONCE, self._scan_count))
            masks = self._scan_masks[:, :, span]
            differing = masks[-1] | self._rare_masks[row, :, None]
            near = (_bit_counts(differing) <= most).nonzero()[0]
            if len(near) > _FEW:  # common hashes differ too, as with several templates
                differing |= _differing(masks[:-1], self._hash_masks[row])
                near = (_bit_counts(differing) <= most).nonzero()[0]
            found.append(self._scan_rows[span][near])
        return np.concatenate(found)

    def _nearest(self, row: int, others: np.ndarray) -> int | None:
        """The most similar of those that reach the threshold. Of equals, the first."""
        for signatures in (self._signatures, self._whole):
            mine, theirs = signatures[row], signatures[others]
            filled = mine != _EMPTY
            shared, either = ((theirs == mine) & filled).sum(axis=1), ((theirs != _EMPTY) | filled).sum(axis=1)
            if not (near := shared >= self._threshold * either).any():
                return None
            others, similarity = others[near], (shared / either)[near]
        return int(others[np.argmax(similarity)])


class _InvertedIndex:
    """For each slot and hash, a list of the rows added that have it there. Only a row's `indexed` slots count."""

    def __init__(self, signatures: np.ndarray, indexed: np.ndarray) -> None:
        self._bounds = np.append(0, indexed.sum(axis=1).cumsum())
        entries = int(self._bounds[-1])
        # The lists lie end to end in `_rows`, each with room for all that may come, and are known by where they start.
        self._rows, self._lengths = np.empty(entries, np.int32), np.zeros(entries, np.int32)
        # Each row's lists, between its bounds.
        self._lists: np.ndarray = np.empty(entries, np.int32 if entries < 2**31 else np.int64)
        places, used = self._bounds[:-1].copy(), 0
        for slot in range(_SLOTS):
            rows = indexed[:, slot].nonzero()[0]
            _, which, sizes = np.unique(signatures[rows, slot], return_inverse=True, return_counts=True)
            self._lists[places[rows]] = (used + sizes.cumsum() - sizes)[which]
            places[rows] += 1
            used += len(rows)

    def sharing(self, row: int) -> np.ndarray:
        """The rows added, once for each hash that they share with this one."""
        lists = self._lists[self._bounds[row] : self._bounds[row + 1]]
        lengths = self._lengths.take(lists)
        places = (lists + lengths - lengths.cumsum()).repeat(lengths)
        return self._rows[places + np.arange(len(places))]

    def add(self, row: int) -> None:
        lists = self._lists[self._bounds[row] : self._bounds[row + 1]].astype(np.intp)
        self._rows[lists + self._lengths[lists]] = row
        self._lengths[lists] += 1


def _frequency_levels(signatures: np.ndarray) -> np.ndarray:
    """For each hash, the `_level` of the number of rows that have it in that slot. Empty slots come last."""
    levels = np.empty(signatures.shape, np.uint8)
    for slot in range(_SLOTS):
        hashes = signatures[:, slot].copy()
        levels[:, slot] = np.where(hashes == _EMPTY, 255, _level(np.bincount(hashes)[hashes]))
    return levels


def _level(rows: Any) -> np.ndarray:
    """A logarithm that fits a byte. Only one row gives 0."""
    return (4 * np.log2(rows)).astype(np.uint8)


def _most_differing(threshold: float) -> np.ndarray:
    """For each number of hashes that two near rows share at most, in how many slots they can differ."""
    shared, either = np.ogrid[: _SLOTS + 1, : _SLOTS + 1]
    return np.maximum.accumulate(np.where(shared >= threshold * either, either - shared, 0).max(axis=1)).astype(
        np.uint16
    )


def _packed(slots: np.ndarray) -> np.ndarray:
    return np.packbits(slots, axis=1).view(np.uint64)


def _differing(others: np.ndarray, own: np.ndarray) -> np.ndarray:
    """From hash masks, [bits, words, rows] and [bits, words], to most of the slots that differ, as [words, rows]."""
    differing = np.bitwise_xor(others[0], own[0, :, None], order="C")
    for bit in range(1, _HASH_BITS):
        differing |= np.bitwise_xor(others[bit], own[bit, :, None], order="C")
    return differing


def _bit_counts(masks: np.ndarray) -> np.ndarray:
    return np.bitwise_count(masks).sum(axis=0, dtype=np.uint16)
