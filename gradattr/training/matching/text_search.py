"""Finds rows inside recorded sequences whose tokens they do not equal, because of a template, truncation or packing.

Rows ("patterns") and sequences ("haystacks") are both written as strings of their tokens' names, so that a text is
found however it was split into tokens. Rare substrings of the patterns ("anchors") propose where a row might be, and
alignment.py checks each proposal. The best matches then claim their spans first.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradattr.training.matching.alignment import DISTINCTIVE, Match, align

_ANCHOR_LENGTH = 16  # characters
_MAX_ANCHOR_COUNT = 4  # an anchor that occurs more often is indexed only for patterns that have no rarer one
_LONGEST_WITHOUT_ANCHOR = 256  # a text up to this long may be cut so that neither half holds an anchor

# The texts of a row, such as its messages: one tuple for a plain row, or one for each sequence of a preference pair.
RowTexts = tuple[tuple[str, ...], ...]


class Pattern(NamedTuple):
    """One of the forms in which a row may appear in a sequence."""

    row: int
    copies: int  # the number of rows in the data with the same content
    texts: RowTexts
    is_complete: bool = False  # whether its one text is the whole row, including the template


class Haystack(NamedTuple):
    """A recorded example: one sequence, or the two of a pair."""

    sequences: tuple[str, ...]
    at_limit: tuple[bool, ...]  # whether each is as long as the run's longest, and so may have been truncated


class RowSpan(NamedTuple):
    """The characters `start:stop` of a haystack's first sequence, and the row that they belong to."""

    row: int | None  # None for text that belongs to no row
    start: int
    stop: int
    offset: int = 0  # how much of the row comes before this span, which orders the pieces of a split row


def find_rows(patterns: Sequence[Pattern], haystacks: Sequence[Haystack], eos: str) -> list[list[RowSpan]]:
    """Return the spans of each haystack, in order. They cover it entirely, or are empty if no row was found in it."""
    search = _Search(patterns, haystacks, eos)
    matches = sorted(search.propose(), key=lambda m: (-m.score, len(haystacks[m.haystack].sequences[0]), m))
    for match in matches:
        if not match.is_weak:
            search.claim(match)
    search.claim_edges()
    for match in matches:
        # A row's first few characters are believable at the end of a block in which other rows were found.
        ends_a_block = not match.cut_before and search.by_haystack[match.haystack]
        if match.is_weak and (match.pattern in search.by_pattern or ends_a_block):
            search.claim(match)
    search.claim_edges()
    # A run may format or pack its rows differently in each epoch.
    for match in matches:
        if not match.is_weak and match.score >= DISTINCTIVE:
            search.claim(match, allow_repeat=True)
    counts = [len(claims) for claims in search.by_haystack if claims]
    is_packed = 10 * sum(count > 1 for count in counts) >= len(counts)  # a tenth of the sequences hold several rows
    return [list(search.spans(index, is_packed)) for index in range(len(haystacks))]


class _Search:
    """Keeps track of the matches that have claimed a span. Patterns and haystacks are passed by their index."""

    def __init__(self, patterns: Sequence[Pattern], haystacks: Sequence[Haystack], eos: str) -> None:
        self._patterns = patterns
        self._haystacks = haystacks
        self._eos = eos
        self.by_haystack: list[list[Match]] = [[] for _ in haystacks]
        self.by_pattern: dict[int, list[Match]] = {}
        self._pattern_of_row: dict[int, int] = {}  # for each row that was found, the pattern that found it

    def propose(self) -> Iterator[Match]:
        """Yield every match that an anchor leads to. They may overlap."""
        anchors = _AnchorIndex(self._patterns)
        for haystack, (sequences, _) in enumerate(self._haystacks):
            hits = {hit for sequence in sequences for hit in anchors.search(sequence)}
            hits = {hit for hit in hits if len(self._patterns[hit[0]].texts) == len(sequences)}
            if len(sequences) == 1:
                matches = {self._align(pattern, haystack, text, position) for pattern, text, position in hits}
            else:
                matches = {self._align_pair(pattern, haystack) for pattern in {hit[0] for hit in hits}}
            yield from filter(None, matches)

    def claim(self, match: Match, *, allow_repeat: bool = False) -> bool:
        """Give the match its span if that is free, and return whether it got it.

        Without `allow_repeat`, each part of a row is accepted only once for each copy of that row in the data.
        """
        if any(other.start < match.stop and match.start < other.stop for other in self.by_haystack[match.haystack]):
            return False
        pattern = self._patterns[match.pattern]
        if not allow_repeat:
            length = sum(len(text) for texts in pattern.texts for text in texts)
            repeats = sum(
                max(other.cut_before, match.cut_before) + max(other.cut_after, match.cut_after) < length
                for other in self.by_pattern.get(match.pattern, ())
            )
            if repeats >= pattern.copies or self._pattern_of_row.get(pattern.row, match.pattern) != match.pattern:
                return False
        self._pattern_of_row.setdefault(pattern.row, match.pattern)
        self.by_haystack[match.haystack].append(match)
        self.by_pattern.setdefault(match.pattern, []).append(match)
        return True

    def claim_edges(self) -> None:
        """Find the pieces of split rows that are too short to hold an anchor, at the unclaimed ends of sequences."""
        heads, tails = {}, {}
        for haystack, claims in enumerate(self.by_haystack):
            sequence, *rejected = self._haystacks[haystack].sequences
            if not rejected:
                heads[haystack] = sequence[: min((match.start for match in claims), default=len(sequence))]
                tails[haystack] = sequence[max((match.stop for match in claims), default=0) :][::-1]
        starts, ends = _Edges(heads), _Edges(tails)
        cuts = {cut for claims in self.by_haystack for match in claims for cut in self._cuts(match)}
        for _, pattern, text_index, cut, is_second_half in sorted(cuts, reverse=True):
            edges = starts if is_second_half else ends
            match = self._match_at_edge(edges, pattern, text_index, cut, is_second_half)
            if match and self.claim(match):
                edges.remove(match)
        for index, (row, _, texts, _) in enumerate(self._patterns):
            if row not in self._pattern_of_row and len(texts) == 1:
                self._claim_halves(index, starts, ends)

    def spans(self, haystack: int, is_packed: bool) -> Iterator[RowSpan]:
        """Divide a haystack among its matches, giving each row the template around its texts."""
        sequence = self._haystacks[haystack].sequences[0]
        claims = sorted(self.by_haystack[haystack], key=lambda match: match.start)
        if not claims:
            return
        if is_packed:
            bounds = self._packed_bounds(sequence, claims)
        else:
            bounds = list(pairwise([0, *(match.start for match in claims[1:]), len(sequence)]))
        covered = 0
        for match, (start, stop) in zip(claims, bounds, strict=True):
            if start > covered:
                yield RowSpan(None, covered, start)
            yield RowSpan(self._patterns[match.pattern].row, start, stop, match.cut_before)
            covered = stop
        if covered < len(sequence):
            yield RowSpan(None, covered, len(sequence))

    def _packed_bounds(self, sequence: str, claims: list[Match]) -> list[tuple[int, int]]:
        """Extend each match back to the end token before it, and forward to include the end token after it."""
        bounds, previous_stop = [], 0
        next_starts = [*(match.start for match in claims[1:]), len(sequence)]
        for match, next_start in zip(claims, next_starts, strict=True):
            eos = sequence.rfind(self._eos, previous_stop, match.start) if self._eos else -1
            start = previous_stop if eos < 0 else eos + len(self._eos)
            stop = match.stop
            if not self._patterns[match.pattern].is_complete:
                eos = sequence.find(self._eos, match.stop, next_start) if self._eos else -1
                stop = next_start if eos < 0 else eos + len(self._eos)
            bounds.append((start, stop))
            previous_stop = stop
        return bounds

    def _claim_halves(self, pattern: int, starts: "_Edges", ends: "_Edges") -> None:
        """Try every cut of a short row, for one that was split in the middle of its only anchors."""
        for text_index, text in enumerate(self._patterns[pattern].texts[0]):
            if len(text) > _LONGEST_WITHOUT_ANCHOR:
                continue
            for cut in range(1, len(text)):
                first = self._match_at_edge(ends, pattern, text_index, cut, False)
                if not first or first.cut_before:
                    continue
                second = self._match_at_edge(starts, pattern, text_index, cut, True)
                if second and not second.cut_after and self.claim(first):
                    ends.remove(first)
                    if self.claim(second):
                        starts.remove(second)
                    return

    def _cuts(self, match: Match) -> Iterator[tuple[int, int, int, int, bool]]:
        """Where a match breaks off inside a text, yield the missing length and the arguments of `_match_at_edge`."""
        texts, *rejected = self._patterns[match.pattern].texts
        if rejected:
            return
        offset, total = 0, sum(map(len, texts))
        for text_index, text in enumerate(texts):
            cut = match.cut_before - offset
            if 0 < cut < len(text):
                yield cut, match.pattern, text_index, cut, False
            cut = total - match.cut_after - offset
            if 0 < cut < len(text):
                yield len(text) - cut, match.pattern, text_index, cut, True
            offset += len(text)

    def _match_at_edge(
        self, edges: "_Edges", pattern: int, text_index: int, cut: int, is_second_half: bool
    ) -> Match | None:
        """Look for the half of a text after `cut` at the start of a sequence, or the half before it at an end."""
        text = self._patterns[pattern].texts[0][text_index]
        haystack = edges.find(text[cut:] if is_second_half else text[:cut][::-1])
        if haystack is None:
            return None
        position = -cut if is_second_half else len(self._haystacks[haystack].sequences[0]) - cut
        return self._align(pattern, haystack, text_index, position)

    def _align(self, pattern: int, haystack: int, text_index: int, position: int) -> Match | None:
        (sequence,), (at_limit,) = self._haystacks[haystack]
        may_end_early = at_limit or self._patterns[pattern].is_complete
        match = align(self._patterns[pattern].texts[0], sequence, text_index, position, may_end_early, self._eos)
        return match and match._replace(pattern=pattern, haystack=haystack)

    def _align_pair(self, pattern: int, haystack: int) -> Match | None:
        """Match both sequences of a preference pair. Pairs are never packed, so the match covers the haystack."""
        sequences, at_limits = self._haystacks[haystack]
        score = 0.0
        for texts, sequence, at_limit in zip(self._patterns[pattern].texts, sequences, at_limits, strict=True):
            position = sequence.find(texts[0][:DISTINCTIVE])
            match = align(texts, sequence, 0, position, at_limit, self._eos) if position >= 0 else None
            if match is None:
                return None
            score += match.score
        return Match(score, 0, len(sequences[0]), 0, 0, False, pattern, haystack)


class _Edges:
    """Looks up haystacks by the unclaimed text at one of their ends. `texts` reads from that end inwards."""

    def __init__(self, texts: dict[int, str]) -> None:
        self._texts = texts
        self._sorted = sorted((text, haystack) for haystack, text in texts.items())

    def find(self, prefix: str) -> int | None:
        index = bisect_left(self._sorted, (prefix,))
        if index < len(self._sorted) and self._sorted[index][0].startswith(prefix):
            return self._sorted[index][1]
        return None

    def remove(self, match: Match) -> None:
        del self._sorted[bisect_left(self._sorted, (self._texts[match.haystack], match.haystack))]


class _AnchorIndex:
    """A sorted table of the hashes of the patterns' rare substrings, with the pattern, text and offset of each."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        columns = [("hash", "i8"), ("size", "i1"), ("pattern", "i4"), ("text", "i4"), ("offset", "i4")]
        table = np.fromiter(self._all_anchors(patterns), columns)
        _, inverse, counts = np.unique(table["hash"], return_inverse=True, return_counts=True)
        keep = counts[inverse] <= _MAX_ANCHOR_COUNT
        # Each pattern also keeps its rarest anchor, however common that is.
        by_rarity = np.lexsort((-table["size"], counts[inverse], table["pattern"]))
        _, first_of_pattern = np.unique(table["pattern"][by_rarity], return_index=True)
        keep[by_rarity[first_of_pattern]] = True
        self._table = table[keep][np.argsort(table["hash"][keep], kind="stable")]
        self._hashes = self._table["hash"].copy()
        self._sizes = np.unique(self._table["size"]).tolist()

    @staticmethod
    def _all_anchors(patterns: Sequence[Pattern]) -> Iterator[tuple[int, int, int, int, int]]:
        for index, pattern in enumerate(patterns):
            for texts in pattern.texts:
                for text_index, text in enumerate(texts):
                    # Short texts use a power of two, so that there are few sizes to search for.
                    size = min(_ANCHOR_LENGTH, 2 ** (len(text).bit_length() - 1))
                    for offset in [*range(0, len(text) - size, size), len(text) - size]:
                        yield hash(text[offset : offset + size]), size, index, text_index, offset

    def search(self, sequence: str) -> Iterator[tuple[int, int, int]]:
        """For each anchor in the sequence, yield its pattern, its text's index, and where that text would start."""
        for size in self._sizes:
            hashes = np.array([hash(sequence[i : i + size]) for i in range(len(sequence) - size + 1)], np.int64)
            lows, highs = self._hashes.searchsorted(hashes), self._hashes.searchsorted(hashes, "right")
            for position in np.flatnonzero(highs > lows).tolist():
                for _, _, pattern, text_index, offset in self._table[lows[position] : highs[position]].tolist():
                    yield pattern, text_index, position - offset
