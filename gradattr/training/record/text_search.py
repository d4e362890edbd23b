"""Finds rows in recorded sequences whose tokens they do not equal: other templates, cut rows and packed blocks.

Rows and sequences are both spelled as strings of their tokens' names, so that a text is found however it was split
into tokens. Rare substrings of the rows propose where a row might lie, each proposal is checked character by
character, and the best proposals claim their places first.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_ANCHOR = 16  # characters in the substrings that are indexed
_RARE = 4  # an anchor that occurs more often is indexed only for rows that have no rarer one
_DISTINCTIVE = 32  # a match of so many characters is no coincidence
_LONGEST_WITHOUT_ANCHOR = 256  # a row up to this long may be cut so that neither half holds an anchor
_GAP_PENALTY = 1 / 8  # for each character between a row's texts, so that it does not reach into a neighbour


class Reading(NamedTuple):
    """One way in which a row may appear in a sequence."""

    row: int
    copies: int  # rows of the file with the same content
    sides: tuple[tuple[str, ...], ...]  # the texts that must appear, for one sequence or for each side of a pair
    is_complete: bool = False  # whether its one text is the whole row, template included


class Haystack(NamedTuple):
    """A recorded example."""

    sides: tuple[str, ...]
    at_limit: tuple[bool, ...]  # whether each side is as long as the run's longest, and so may have been cut


class Found(NamedTuple):
    row: int | None  # None for text that belongs to no row
    start: int
    stop: int
    offset: int = 0  # how much of the row comes before, which orders the pieces of a row


class _Match(NamedTuple):
    score: float
    start: int
    stop: int
    before: int  # characters of the row's texts that are cut off on each side
    after: int
    is_weak: bool  # too little to identify the row by itself
    reading: int = 0
    haystack: int = 0


def find_rows(readings: Sequence[Reading], haystacks: Sequence[Haystack], eos: str) -> list[list[Found]]:
    """For each haystack, its rows in order. They cover it entirely, unless none was found."""
    search = _Search(readings, haystacks, eos)
    matches = sorted(search.proposals(), key=lambda m: (-m.score, len(haystacks[m.haystack].sides[0]), m))
    for match in matches:
        if not match.is_weak:
            search.claim(match)
    search.claim_edges()
    for match in matches:
        # A short start of a row is believable at the end of a block in which other rows were found.
        ends_a_block = not match.before and search.by_haystack[match.haystack]
        if match.is_weak and (match.reading in search.by_reading or ends_a_block):
            search.claim(match)
    search.claim_edges()
    # A run may format or pack its rows differently in each epoch.
    for match in matches:
        if not match.is_weak and match.score >= _DISTINCTIVE:
            search.claim(match, again=True)
    counts = [len(claims) for claims in search.by_haystack if claims]
    packed = 10 * sum(count > 1 for count in counts) >= len(counts)
    return [list(search.divide(index, packed)) for index in range(len(haystacks))]


class _Search:
    def __init__(self, readings: Sequence[Reading], haystacks: Sequence[Haystack], eos: str) -> None:
        self._readings, self._haystacks, self._eos = readings, haystacks, eos
        self.by_haystack: list[list[_Match]] = [[] for _ in haystacks]
        self.by_reading: dict[int, list[_Match]] = {}
        self._chosen: dict[int, int] = {}  # for each row that was found, by which of its readings

    def proposals(self) -> Iterator[_Match]:
        index = _AnchorIndex(self._readings)
        for number, haystack in enumerate(self._haystacks):
            hits = {hit for side in haystack.sides for hit in index.hits(side)}
            hits = {hit for hit in hits if len(self._readings[hit[0]].sides) == len(haystack.sides)}
            if len(haystack.sides) == 1:
                found = {self._align(reading, number, text, position) for reading, text, position in hits}
            else:
                found = {self._align_pair(reading, number) for reading in {hit[0] for hit in hits}}
            yield from filter(None, found)

    def claim(self, match: _Match, *, again: bool = False) -> bool:
        """Takes the match's place if it is free. Unless `again`, each part of a row is found once for each copy."""
        if any(m.start < match.stop and match.start < m.stop for m in self.by_haystack[match.haystack]):
            return False
        reading = self._readings[match.reading]
        length = sum(len(text) for side in reading.sides for text in side)
        earlier = self.by_reading.get(match.reading, ())
        overlapping = (max(m.before, match.before) + max(m.after, match.after) < length for m in earlier)
        is_other_reading = self._chosen.get(reading.row, match.reading) != match.reading
        if not again and (is_other_reading or sum(overlapping) >= reading.copies):
            return False
        self._chosen.setdefault(reading.row, match.reading)
        self.by_haystack[match.haystack].append(match)
        self.by_reading.setdefault(match.reading, []).append(match)
        return True

    def claim_edges(self) -> None:
        """Finds the pieces that are too short to hold an anchor, at the ends of sequences where nothing was found."""
        heads, tails = {}, {}
        for number, (haystack, claims) in enumerate(zip(self._haystacks, self.by_haystack, strict=True)):
            if len(haystack.sides) == 1:
                text = haystack.sides[0]
                heads[number] = text[: min((m.start for m in claims), default=len(text))]
                tails[number] = text[max((m.stop for m in claims), default=0) :][::-1]
        starts, ends = _Edges(heads), _Edges(tails)
        cuts = {cut for claims in self.by_haystack for match in claims for cut in self._cuts(match)}
        for _, number, text_number, cut, is_rest in sorted(cuts, reverse=True):
            edges = starts if is_rest else ends
            if (match := self._at_edge(edges, number, text_number, cut, is_rest)) and self.claim(match):
                edges.remove(match)
        for number, reading in enumerate(self._readings):
            if reading.row not in self._chosen and len(reading.sides) == 1:
                self._claim_halves(number, starts, ends)

    def _claim_halves(self, reading: int, starts: "_Edges", ends: "_Edges") -> None:
        """For a row that was cut where its only anchors are."""
        for number, text in enumerate(self._readings[reading].sides[0]):
            for cut in range(1, len(text)) if len(text) <= _LONGEST_WITHOUT_ANCHOR else ():
                first = self._at_edge(ends, reading, number, cut, False)
                if not first or first.before:
                    continue
                second = self._at_edge(starts, reading, number, cut, True)
                if second and not second.after and self.claim(first):
                    ends.remove(first)
                    if self.claim(second):
                        starts.remove(second)
                    return

    def divide(self, number: int, packed: bool) -> Iterator[Found]:
        """Gives the template around each match to its row. In a packed block, a row ends with an end token."""
        text, claims = self._haystacks[number].sides[0], sorted(self.by_haystack[number], key=lambda m: m.start)
        if not claims:
            return
        bounds = [[match.start, match.stop] for match in claims]
        if packed:
            for left, right in pairwise([None, *range(len(claims)), None]):
                start, stop = (
                    0 if left is None else claims[left].stop,
                    len(text) if right is None else claims[right].start,
                )
                if left is not None and not self._readings[claims[left].reading].is_complete:
                    end = text.find(self._eos, start, stop) if self._eos else -1
                    start = bounds[left][1] = stop if end < 0 else end + len(self._eos)
                if right is not None:
                    end = text.rfind(self._eos, start, stop) if self._eos else -1
                    bounds[right][0] = start if end < 0 else end + len(self._eos)
        else:
            starts = [0, *(match.start for match in claims[1:]), len(text)]
            bounds = [list(pair) for pair in pairwise(starts)]
        done = 0
        for match, (start, stop) in zip(claims, bounds, strict=True):
            if start > done:
                yield Found(None, done, start)
            yield Found(self._readings[match.reading].row, start, done := stop, match.before)
        if done < len(text):
            yield Found(None, done, len(text))

    def _cuts(self, match: _Match) -> Iterator[tuple[int, int, int, int, bool]]:
        """Where the match breaks off inside one of the row's texts, led by the length that is missing there."""
        sides = self._readings[match.reading].sides
        if len(sides) > 1:
            return
        done, total = 0, sum(map(len, sides[0]))
        for number, text in enumerate(sides[0]):
            if 0 < (cut := match.before - done) < len(text):
                yield cut, match.reading, number, cut, False
            if 0 < (cut := total - match.after - done) < len(text):
                yield len(text) - cut, match.reading, number, cut, True
            done += len(text)

    def _at_edge(self, edges: "_Edges", reading: int, text_number: int, cut: int, is_rest: bool) -> _Match | None:
        """The part of a text after `cut` at the start of a sequence, or the part before it at an end."""
        text = self._readings[reading].sides[0][text_number]
        if (number := edges.find(text[cut:] if is_rest else text[:cut][::-1])) is None:
            return None
        position = -cut if is_rest else len(self._haystacks[number].sides[0]) - cut
        return self._align(reading, number, text_number, position)

    def _align(self, reading: int, number: int, text_number: int, position: int) -> _Match | None:
        row, haystack = self._readings[reading], self._haystacks[number]
        may_end_early = haystack.at_limit[0] or row.is_complete
        match = _align(row.sides[0], haystack.sides[0], text_number, position, may_end_early, self._eos)
        return match and match._replace(reading=reading, haystack=number)

    def _align_pair(self, reading: int, number: int) -> _Match | None:
        haystack, score = self._haystacks[number], 0.0
        for texts, side, at_limit in zip(self._readings[reading].sides, *haystack, strict=True):
            position = side.find(texts[0][:_DISTINCTIVE])
            if position < 0 or not (match := _align(texts, side, 0, position, at_limit, self._eos)):
                return None
            score += match.score
        return _Match(score, 0, len(haystack.sides[0]), 0, 0, False, reading, number)


def _align(texts: Sequence[str], sequence: str, number: int, position: int, at_limit: bool, eos: str) -> _Match | None:
    """Puts `texts[number]` at `position`, which may lie before the sequence's start, and finds the others around it."""

    def is_same_row(start: int, stop: int) -> bool:
        return not at_limit or eos not in sequence[start:stop]

    text = texts[number]
    start, stop = max(position, 0), min(position + len(text), len(sequence))
    if sequence[start:stop] != text[start - position : stop - position]:
        # Some trainers add the end token after they have cut a row.
        stop = len(sequence.removesuffix(eos))
        if not at_limit or stop <= start or sequence[start:stop] != text[start - position : stop - position]:
            return None
    matched, left, right = stop - start, start, stop
    before = sum(map(len, texts[:number])) + start - position
    after = sum(map(len, texts[number:])) - (stop - position)
    for later in texts[number + 1 :] if stop == position + len(text) else ():
        found = sequence.find(later, right)
        # A short reply may also occur in the template. The reply itself comes just before the end token.
        if found >= 0 and eos and (end := sequence.find(eos, found)) >= 0 and sequence.endswith(later, found, end):
            found = end - len(later)
        if found >= 0:
            right = stop = found + len(later)
        elif (found := sequence.rfind(later, 0, left)) >= 0 and is_same_row(found, left):  # in another order
            start = min(start, found)
        else:
            size = _overlap(sequence[right:], later)
            matched, after = matched + size, after - size
            break
        matched, after = matched + len(later), after - len(later)
    at_edge = position < 0
    for earlier in reversed(texts[:number]) if not at_edge else ():
        if (found := sequence.rfind(earlier, 0, left)) >= 0:
            left, start = found, min(start, found)
        elif (found := sequence.find(earlier, right)) >= 0 and is_same_row(right, found):
            stop = max(stop, found + len(earlier))
        else:
            size = _overlap(earlier, sequence[:left])
            matched, before, at_edge = matched + size, before - size, size >= _ANCHOR
            break
        matched, before = matched + len(earlier), before - len(earlier)
    if after and not at_limit:
        return None
    score = matched - _GAP_PENALTY * max(0, stop - start - matched) + bool(eos and sequence.startswith(eos, stop))
    may_start_late = at_edge or (at_limit and matched >= _DISTINCTIVE)
    is_weak = bool(before or after) and (matched < _ANCHOR or bool(before and not may_start_late))
    return _Match(score, 0 if before else start, len(sequence) if after else stop, before, after, is_weak)


def _overlap(left: str, right: str) -> int:
    """The length of the longest end of `left` with which `right` begins."""
    start = max(0, len(left) - len(right))
    while right and (start := left.find(right[0], start)) >= 0:
        if right.startswith(left[start : start + _ANCHOR]) and right.startswith(left[start:]):
            return len(left) - start
        start += 1
    return 0


class _Edges:
    """The ends of sequences that no row has claimed, looked up by how they begin."""

    def __init__(self, texts: dict[int, str]) -> None:
        """`texts` has the unclaimed text at one end of each haystack, read from that end inwards."""
        self._texts, self._sorted = texts, sorted((text, number) for number, text in texts.items())

    def find(self, prefix: str) -> int | None:
        at = bisect_left(self._sorted, (prefix,))
        return self._sorted[at][1] if at < len(self._sorted) and self._sorted[at][0].startswith(prefix) else None

    def remove(self, match: _Match) -> None:
        del self._sorted[bisect_left(self._sorted, (self._texts[match.haystack], match.haystack))]


class _AnchorIndex:
    """The hashes of rare substrings of the readings, with the reading, text and offset of each."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        anchors = (
            (hash(text[offset : offset + size]), size, reading_number, text_number, offset)
            for reading_number, reading in enumerate(readings)
            for side in reading.sides
            for text_number, text in enumerate(side)
            for size in [min(_ANCHOR, 1 << len(text).bit_length() - 1)]
            for offset in [*range(0, len(text) - size, size), len(text) - size]
        )
        table = np.fromiter(
            anchors, [("hash", "i8"), ("size", "i1"), ("reading", "i4"), ("text", "i4"), ("offset", "i4")]
        )
        _, kinds, counts = np.unique(table["hash"], return_inverse=True, return_counts=True)
        keep = counts[kinds] <= _RARE
        by_rarity = np.lexsort((-table["size"], counts[kinds], table["reading"]))
        keep[by_rarity[np.unique(table["reading"][by_rarity], return_index=True)[1]]] = True
        self._table = table[keep][np.argsort(table["hash"][keep], kind="stable")]
        self._hashes, self._sizes = self._table["hash"].copy(), np.unique(self._table["size"]).tolist()

    def hits(self, sequence: str) -> Iterator[tuple[int, int, int]]:
        """A reading, one of its texts, and where in the sequence that text would start."""
        for size in self._sizes:
            hashes = np.array([hash(sequence[at : at + size]) for at in range(len(sequence) - size + 1)], np.int64)
            lows, highs = self._hashes.searchsorted(hashes), self._hashes.searchsorted(hashes, "right")
            for at in np.flatnonzero(highs > lows).tolist():
                for _, _, reading, text, offset in self._table[lows[at] : highs[at]].tolist():
                    yield reading, text, at - offset
