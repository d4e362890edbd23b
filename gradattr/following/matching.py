"""Which steps of a run saw each row. Rows are known by their tokens alone, so their order and file are no matter."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np

from gradattr.data import IGNORED, Examples
from gradattr.flags import EMPTY
from gradattr.following.packing import rows_in_blocks, token_key
from gradattr.following.record import UNKNOWN, RunRecord

_COMPARED = 8  # sequences whose nearest neighbour on the other side is looked for
_SHOWN = 8  # tokens on each side of a difference


@dataclass(frozen=True)
class Matches:
    rates_RS: np.ndarray  # for each row and snapshot, the summed rates of its steps there; NaN where it had none
    usable: int  # rows that carry a loss
    matched: int
    too_few: bool
    other_labels: int  # matched rows of which the run labelled more or fewer tokens
    difference: Callable[[Any], str]  # from a tokenizer, where a row first differs from the run's; perhaps empty


def match_rows(record: RunRecord, snapshots: Sequence[int], examples: Examples) -> Matches:
    """`snapshots` are ascending steps. Equal rows cannot be told apart, so they share their steps equally."""
    last, usable = snapshots[-1], np.flatnonzero(examples.flags & int(EMPTY) == 0).tolist()
    keys = {row: tuple(token_key(own.ids) for own in examples.sequences(row)) for row in usable}
    rates, labelled = _rates_by_tokens(record, snapshots)
    known = {key for own in keys.values() for key in own}
    strays = rates.keys() - known
    possible, found = min(len(known), len(rates)), len(rates) - len(strays)

    def stray_sequences() -> Iterator[np.ndarray]:
        return (own.ids for own in record.sequences(last) if token_key(own.ids) in strays)

    def unseen_sequences() -> Iterator[tuple[int, np.ndarray]]:
        unseen = (row for row in usable if not all(key in rates for key in keys[row]))
        return ((row, own.ids) for row in unseen for own in examples.sequences(row) if token_key(own.ids) not in rates)

    if 2 * found < possible:
        for block, inside in rows_in_blocks(stray_sequences(), lambda: (ids for _, ids in unseen_sequences())).items():
            strays.remove(block)
            for key in inside:
                rates[key] = _added(rates[key], rates[block]) if key in rates else rates[block]
        found = len(known & rates.keys())

    rates_RS, copies, other_labels = np.full((len(examples), len(snapshots)), np.nan), Counter(keys.values()), 0
    by_keys = defaultdict(list)
    for row, own in keys.items():
        by_keys[own].append(row)
        if all(key in rates for key in own):
            # A pair counts where both of its sides were seen.
            rates_RS[row] = np.minimum.reduce([rates[key] for key in own]) / copies[own]
            counts = [labelled.get(key, UNKNOWN) for key in own]
            other_labels += UNKNOWN not in counts and sum(counts) != examples.labelled[row]

    for own, rates_S in _rates_of_ranked_pairs(record, snapshots, copies).items():
        rates_RS[by_keys[own]] = rates_S

    def difference(tokenizer: Any) -> str:
        if len(known) - found <= len(strays):
            pair = _nearest(unseen_sequences(), enumerate(stray_sequences()))
        else:
            pair = _nearest(enumerate(stray_sequences()), unseen_sequences())[::-1]
        return _first_difference(*pair[0], pair[1][1], tokenizer) if pair else ""

    matched = int((~np.isnan(rates_RS)).any(axis=1).sum())
    return Matches(rates_RS, len(usable), matched, not matched or 2 * found < possible, int(other_labels), difference)


def count_labelled(labels: np.ndarray | None) -> int:
    """No position predicts a sequence's first token."""
    return UNKNOWN if labels is None else int((labels[1:] != IGNORED).sum())


def _rates_by_tokens(record: RunRecord, snapshots: Sequence[int]) -> tuple[dict[int, np.ndarray], dict[int, int]]:
    """A step goes to its nearest snapshot, and of two to the earlier."""
    middles = (np.array(snapshots[:-1]) + np.array(snapshots[1:])) / 2
    rates: dict[int, np.ndarray] = defaultdict(lambda: np.full(len(snapshots), np.nan))
    labelled = {}
    for seen in record.sequences(snapshots[-1]):
        key, at = token_key(seen.ids), middles.searchsorted(seen.step)
        own, labelled[key] = rates[key], seen.labelled
        own[at] = seen.rate if np.isnan(own[at]) else own[at] + seen.rate
    return dict(rates), labelled


def _rates_of_ranked_pairs(
    record: RunRecord, snapshots: Sequence[int], copies: Counter[tuple[int, ...]]
) -> dict[tuple[int, ...], np.ndarray]:
    """Pairs that share a reply with another count only at the steps that saw both of their sides."""
    pairs_of: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for pair in copies:
        for key in pair if len(pair) == 2 else ():
            pairs_of[key].append(pair)
    rates = {pair: np.full(len(snapshots), np.nan) for own in pairs_of.values() if len(own) > 1 for pair in own}
    middles = (np.array(snapshots[:-1]) + np.array(snapshots[1:])) / 2
    for (step, rate), seen in groupby(
        record.sequences(snapshots[-1]) if rates else (), lambda own: (own.step, own.rate)
    ):
        counts, at = Counter(token_key(own.ids) for own in seen), middles.searchsorted(step)
        present = {pair for key in counts for pair in pairs_of[key] if pair in rates and all(map(counts.get, pair))}
        users = Counter(key for pair in present for key in pair * copies[pair])
        for pair in present:
            rates[pair][at] = np.nan_to_num(rates[pair][at]) + rate * min(counts[key] / users[key] for key in pair)
    return rates


def _added(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(left), right, left + np.nan_to_num(right))


def _nearest(
    few: Iterable[tuple[int, np.ndarray]], many: Iterable[tuple[int, np.ndarray]]
) -> list[tuple[int, np.ndarray]]:
    """One of each, with the largest share of tokens in common."""
    candidates = [(own, set(own[1].tolist())) for own in islice(few, _COMPARED)]
    best, pair = -1.0, []
    for other in many if candidates else ():
        theirs = set(other[1].tolist())
        for own, ours in candidates:
            if (share := len(ours & theirs) / len(ours | theirs)) > best:
                best, pair = share, [own, other]
    return pair


def _first_difference(row: int, ours: np.ndarray, theirs: np.ndarray, tokenizer: Any) -> str:
    shared = min(len(ours), len(theirs))
    at = int(np.argmax(np.append(ours[:shared] != theirs[:shared], True)))

    def shown(ids: np.ndarray) -> str:
        parts = ids[max(0, at - _SHOWN) : at].tolist(), ids[at : at + _SHOWN].tolist()
        before, after = (tokenizer.decode(part) if tokenizer else part for part in parts)
        return f"{before!r} then " + (repr(after) if parts[1] else "its end") + f" ({len(ids):,} tokens)"

    return (
        f"Row {row} first differs from the run's most similar sequence at token {at}:\n"
        f"  here:       {shown(ours)}\n  in the run: {shown(theirs)}"
    )
