"""Works out which parameter each entry of a numbered optimizer state can belong to, for `numbered.py`.

The model's parameters have positions 0, 1, 2 and so on. The optimizer has groups of entries, and each entry has a set
of candidate positions (those of the right shape). A valid assignment gives every entry a different position, in
increasing order within each group. Positions may stay unused, since some parameters are frozen.
"""

import math
from collections.abc import Iterator

# At worst the search is exponential in the number of groups. Real layouts with one answer need far fewer states.
_MAX_STATES = 200_000

Candidates = list[list[set[int]]]  # for each group, for each of its entries, a set of positions
State = tuple[int, ...]  # for each group, how many of its entries have been given a position


def narrow_candidates(groups: Candidates) -> Candidates | None:
    """Keep only the positions that an entry has in some valid assignment. Return None if there is no assignment.

    If the search would be too large, some impossible positions are kept too. A possible one is never removed.
    """
    groups = [_narrow_alone(group) for group in groups]
    if not all(map(all, groups)):
        return None
    positions = sorted({position for group in groups for candidates in group for position in candidates})
    spare = len(positions) - sum(map(len, groups))  # how many positions an assignment leaves unused
    last_candidates = [[*map(max, group), math.inf] for group in groups]

    def moves(state: State, position: int) -> Iterator[tuple[int | None, State]]:
        """Yield each group that can take this position, or None to leave it unused, with the state afterwards."""
        yield None, state
        for index, (group, done) in enumerate(zip(groups, state, strict=True)):
            if done < len(group) and position in group[done]:
                yield index, (*state[:index], done + 1, *state[index + 1 :])

    def can_continue(state: State, position: int) -> bool:
        return all(last[done] > position for last, done in zip(last_candidates, state, strict=True))

    # Forward pass: levels[n] holds the states that the first n positions can lead to.
    levels, state_count = [{(0,) * len(groups)}], 0
    for count, position in enumerate(positions, 1):
        reached = {after for state in levels[-1] for _, after in moves(state, position) if count - sum(after) <= spare}
        levels.append({state for state in reached if can_continue(state, position)})
        state_count += len(levels[-1])
        if state_count + len(levels[-1]) * len(groups) > _MAX_STATES:
            return groups

    # Backward pass: keep the moves from which the assignment can be completed.
    possible: Candidates = [[set() for _ in group] for group in groups]
    completable = levels.pop()
    for position, level in zip(reversed(positions), reversed(levels), strict=True):
        later, completable = completable, set()
        for state in level:
            for index, after in moves(state, position):
                if after in later:
                    completable.add(state)
                    if index is not None:
                        possible[index][state[index]].add(position)
    return possible if completable else None


def _narrow_alone(group: list[set[int]]) -> list[set[int]]:
    """Keep each entry's positions that are after the previous entry's first, and before the next entry's last."""
    narrowed, first, last = [], -math.inf, math.inf
    for candidates in group:
        narrowed.append({position for position in candidates if position > first})
        first = min(narrowed[-1], default=math.inf)
    for index in reversed(range(len(group))):
        narrowed[index] = {position for position in narrowed[index] if position < last}
        last = max(narrowed[index], default=-math.inf)
    return narrowed
