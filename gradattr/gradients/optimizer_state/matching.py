"""Works out which parameter each entry of a numbered optimizer state can belong to, for `numbered.py`.

The model's parameters have positions 0, 1, 2 and so on. The optimizer has groups of entries, and each entry has a set
of candidate positions (those of the right shape). A valid assignment gives every entry a different position, in
increasing order within each group. Positions may stay unused, since some parameters are frozen.

A set of positions is an int in which bit `p` stands for position `p`.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_

# At worst the search is exponential in the number of groups. Real layouts with one answer need far fewer states.
_MAX_STATES = 200_000

Candidates = list[list[int]]  # for each group, for each of its entries, a set of positions
State = tuple[int, ...]  # for each group, how many of its entries have been given a position


def narrow_candidates(groups: Candidates) -> Candidates | None:
    """Keep only the positions that an entry has in some valid assignment. Return None if there is no assignment.

    If the search would be too large, some impossible positions are kept too. A possible one is never removed.
    """
    # Each group alone is cheap to search, and often leaves few groups that compete for the same positions.
    narrowed = []
    for group in groups:
        result = _search([group])
        if result is None:
            return None
        narrowed += result
    for indices in _competing_groups(narrowed):
        result = _search([narrowed[index] for index in indices])
        if result is None:
            return None
        for index, group in zip(indices, result, strict=True):
            narrowed[index] = group
    return narrowed


def _competing_groups(groups: Candidates) -> list[list[int]]:
    """Return the indices of each cluster of groups that are connected by shared candidate positions."""
    clusters: list[tuple[int, list[int]]] = []
    for index, group in enumerate(groups):
        positions, members, separate = _union(group), [], []
        for other_positions, other_members in clusters:
            if other_positions & positions:
                positions |= other_positions
                members += other_members
            else:
                separate.append((other_positions, other_members))
        clusters = [*separate, (positions, [*members, index])]
    return [members for _, members in clusters if len(members) > 1]


def _search(groups: Candidates) -> Candidates | None:
    """Narrow the groups together, by dynamic programming over states, assigning positions from left to right."""
    all_positions = _union(map(_union, groups))
    entry_count = sum(map(len, groups))
    spare = all_positions.bit_count() - entry_count  # how many positions an assignment leaves unused
    # Identical groups are interchangeable, so only states in which the earlier one is not behind are searched.
    previous_twins = [
        max((other for other in range(index) if groups[other] == group), default=None)
        for index, group in enumerate(groups)
    ]

    def moves(state: State) -> Iterator[tuple[int, int, State]]:
        """Yield each group whose next entry can be assigned, that entry's candidates, and the state afterwards."""
        for index, (group, done, twin) in enumerate(zip(groups, state, previous_twins, strict=True)):
            if done < len(group) and (twin is None or state[twin] > done):
                yield index, group[done], (*state[:index], done + 1, *state[index + 1 :])

    # Forward pass: levels[n] maps each reachable state with n assigned entries to its earliest next free position.
    levels = [{(0,) * len(groups): 0}]
    state_count = 0
    for assigned in range(1, entry_count + 1):
        level: dict[State, int] = {}
        for state, start in levels[-1].items():
            for _, candidates, next_state in moves(state):
                free = candidates & ~_below(start)
                end = (free & -free).bit_length()  # one past the first free candidate
                if free and (all_positions & _below(end)).bit_count() - assigned <= spare:
                    level[next_state] = min(end, level.get(next_state, end))
            if state_count + len(level) > _MAX_STATES:
                return groups
        if not level:
            return None
        state_count += len(level)
        levels.append(level)

    # Backward pass: `latest` maps each state to the last position from which its remaining entries still fit.
    possible = [[0] * len(group) for group in groups]
    latest = dict.fromkeys(levels.pop(), all_positions.bit_length())
    for level in reversed(levels):
        next_latest, latest = latest, {}
        for state, start in level.items():
            for index, candidates, next_state in moves(state):
                free = candidates & ~_below(start) & _below(next_latest.get(next_state, 0))
                if free:
                    possible[index][state[index]] |= free
                    latest[state] = max(free.bit_length() - 1, latest.get(state, 0))

    # Whatever is possible for one group is possible for each identical group.
    result = []
    for group in groups:
        twins = [positions for positions, other in zip(possible, groups, strict=True) if other == group]
        result.append([_union(positions) for positions in zip(*twins, strict=True)])
    return result


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _below(end: int) -> int:
    """Return the set of all positions before `end`."""
    return (1 << end) - 1
