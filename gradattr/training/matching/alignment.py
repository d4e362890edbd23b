"""Checks whether a row's texts occur at a proposed position in a recorded sequence. text_search.py proposes them.

All lengths and positions are in characters.
"""

from collections.abc import Sequence
from typing import NamedTuple

MIN_MATCH = 16  # a cut row must match at least this much to be identified without other evidence
DISTINCTIVE = 32  # a match of this length is not a coincidence
_GAP_PENALTY = 1 / 8  # for each character between a row's texts, so that a match does not reach into a neighbour


class Match(NamedTuple):
    """The span `start:stop` of a recorded sequence, in which a row's texts were found."""

    score: float
    start: int
    stop: int
    cut_before: int  # how much of the row's texts is missing before the span
    cut_after: int  # and after it
    is_weak: bool  # whether too little matched to identify the row by itself
    pattern: int = 0  # these two indices are filled in by the search
    haystack: int = 0


def align(texts: Sequence[str], sequence: str, index: int, position: int, at_limit: bool, eos: str) -> Match | None:
    """Place `texts[index]` at `position`, and look for the row's other texts, such as its messages, around it.

    `position` is negative if the row's start was cut off. `at_limit` says that the sequence may have been truncated,
    so that the row's end may be missing. `eos` is the end token. Returns None if the row is not there.
    """

    def is_same_row(start: int, stop: int) -> bool:
        return not at_limit or eos not in sequence[start:stop]

    text = texts[index]
    start, stop = max(position, 0), min(position + len(text), len(sequence))
    if sequence[start:stop] != text[start - position : stop - position]:
        # Some trainers add the end token after they have truncated a row.
        stop = len(sequence.removesuffix(eos))
        if not at_limit or stop <= start or sequence[start:stop] != text[start - position : stop - position]:
            return None
    matched = stop - start
    cut_before = sum(map(len, texts[:index])) + start - position
    cut_after = sum(map(len, texts[index:])) - (stop - position)
    left, right = start, stop  # the search for the other texts moves outwards from here

    later_texts = texts[index + 1 :] if stop == position + len(text) else []
    for later in later_texts:
        if (ahead := _find_reply(sequence, later, right, eos)) >= 0:
            right = stop = ahead + len(later)
        elif (behind := sequence.rfind(later, 0, left)) >= 0 and is_same_row(behind, left):
            start = min(start, behind)  # the template puts the texts in another order
        else:  # the sequence ends within or before this text
            size = _overlap(sequence[right:], later)
            matched += size
            cut_after -= size
            break
        matched += len(later)
        cut_after -= len(later)

    is_at_start = position < 0
    earlier_texts = [] if is_at_start else texts[:index]
    for earlier in reversed(earlier_texts):
        if (behind := sequence.rfind(earlier, 0, left)) >= 0:
            left = behind
            start = min(start, behind)
        elif (ahead := sequence.find(earlier, right)) >= 0 and is_same_row(right, ahead):
            stop = max(stop, ahead + len(earlier))
        else:  # the sequence starts within or after this text
            size = _overlap(earlier, sequence[:left])
            matched += size
            cut_before -= size
            is_at_start = size >= MIN_MATCH
            break
        matched += len(earlier)
        cut_before -= len(earlier)

    if cut_after and not at_limit:
        return None
    score = matched - _GAP_PENALTY * max(0, stop - start - matched)
    if eos and sequence.startswith(eos, stop):
        score += 1
    may_lack_start = is_at_start or (at_limit and matched >= DISTINCTIVE)
    is_weak = bool(cut_before or cut_after) and (matched < MIN_MATCH or bool(cut_before and not may_lack_start))
    start = 0 if cut_before else start
    stop = len(sequence) if cut_after else stop
    return Match(score, start, stop, cut_before, cut_after, is_weak)


def _find_reply(sequence: str, text: str, start: int, eos: str) -> int:
    """Like `str.find`, but prefer an occurrence just before the end token. A short reply may be in the template too."""
    position = sequence.find(text, start)
    if position < 0 or not eos:
        return position
    end = sequence.find(eos, position)
    return end - len(text) if end >= 0 and sequence.endswith(text, position, end) else position


def _overlap(left: str, right: str) -> int:
    """Return the length of the longest suffix of `left` that is a prefix of `right`."""
    start = max(0, len(left) - len(right))
    while right and (start := left.find(right[0], start)) >= 0:
        # The first test is a shortcut, which avoids copying a long suffix.
        if right.startswith(left[start : start + MIN_MATCH]) and right.startswith(left[start:]):
            return len(left) - start
        start += 1
    return 0
