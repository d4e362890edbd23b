"""Finding rows in blocks that were cut from all rows laid end to end, with nothing to mark where each begins."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import xxhash

_Ends = dict[int, set[int]]  # from the key of a row's part to the blocks that hold it


def token_key(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype("<i4").tobytes())


def rows_in_blocks(blocks: Iterable[np.ndarray], rows: Callable[[], Iterable[np.ndarray]]) -> dict[int, list[int]]:
    """For each block's key, the keys of its rows. Empty unless most blocks hold parts of several rows.

    That keeps a row from matching a sequence which only has a token more, as under another chat template.
    A row that is cut in two goes with one of its blocks, and one that is spread over three is not found.
    """
    edges = {token_key(ids): (int(ids[0]), int(ids[-1]), len(ids)) for ids in rows()}
    firsts, lasts, lengths = ({edge[at] for edge in edges.values()} for at in range(3))
    first_ids, last_ids = np.array(list(firsts)), np.array(list(lasts))
    inside: dict[int, list[int]] = {}
    heads: _Ends = defaultdict(set)
    tails: _Ends = defaultdict(set)
    for ids in blocks:
        if (block := token_key(ids)) in inside:
            continue
        cuts = [0, *(np.flatnonzero(np.isin(ids[:-1], last_ids) & np.isin(ids[1:], first_ids)) + 1).tolist(), len(ids)]
        spans, done = [], 0
        for start in cuts:
            stops = (stop for stop in reversed(cuts) if start >= done and stop - start in lengths)
            if stop := next((stop for stop in stops if token_key(ids[start:stop]) in edges), 0):
                spans.append((start, done := stop))
        inside[block] = [token_key(ids[start:stop]) for start, stop in spans]
        for cut in [spans[0][0]] if spans else cuts[1:]:
            heads[token_key(ids[:cut])].add(block)
        for cut in [spans[-1][1]] if spans else cuts[:-1]:
            tails[token_key(ids[cut:])].add(block)

    parts = {block: len(own) for block, own in inside.items()}
    whole = {key for own in inside.values() for key in own}
    for ids in rows():
        if (key := token_key(ids)) not in whole and (halves := _halves(ids, heads, tails)):
            whole.add(key)
            surer = halves[0] if len(halves[0]) <= len(halves[1]) else halves[1]
            inside[min(surer)].append(key)
            for half in halves:
                parts[min(half)] += 1
    if 2 * sum(count > 1 for count in parts.values()) <= sum(count > 0 for count in parts.values()):
        return {}
    return {block: own for block, own in inside.items() if parts[block]}


def _halves(ids: np.ndarray, heads: _Ends, tails: _Ends) -> list[set[int]]:
    """The blocks that may hold the row's longer part, and those for its shorter."""
    for cut in range(1, len(ids)):
        if (before := tails.get(token_key(ids[:cut]))) and (after := heads.get(token_key(ids[cut:]))):
            return [before, after] if 2 * cut > len(ids) else [after, before]
    return []
