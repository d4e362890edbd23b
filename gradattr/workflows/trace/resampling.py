"""Chooses how many rows to blame, and finds out how much that choice depends on which prompts were asked.

Scoring every row for every prompt would cost a training for each. So only the rows near the cut are scored again, for
a few groups of prompts. Resampling the groups shows how far each of those scores could move.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_GROUPS, _MIN_GROUPS = 8, 3
_RESAMPLES = 200
_MIN_BELOW_CUT, _MAX_EACH_SIDE = 8, 128  # how many rows around the cut are scored again
_MIN_SHARE_OF_MEAN = 0.25  # a blamed row has at least this share of the blamed rows' mean score
_MAD_TO_DEVIATION = 1.4826


class PromptGroup(NamedTuple):
    """The replies of one target set to one group of prompts."""

    target_set: int
    group: int
    replies: np.ndarray  # their numbers within the set


class Cut(NamedTuple):
    rows: np.ndarray  # the rows to blame, highest score first
    agreement: dict[int, float]  # for the leading rows, the share of resamples that blame each; empty without any


# Takes ascending row numbers, and returns each row's mean score for each group's replies, as [rows, groups].
ScoreGroups = Callable[[np.ndarray, list[PromptGroup]], np.ndarray]


def choose_rows(
    scores: np.ndarray, usable: np.ndarray, prompts: list[list[str]], weights: list[float], score_groups: ScoreGroups
) -> Cut:
    """Choose the rows to blame. `prompts` has the prompt of each reply of each target set, flagged replies first."""
    ranked = np.flatnonzero(usable)[np.argsort(-scores[usable], kind="stable")]
    positive = int(np.count_nonzero(scores[ranked] > 0))
    if not positive:
        return Cut(ranked[:0], {})
    noise = _noise_ceiling(scores[ranked])
    count = max(1, _count_outstanding(scores[ranked], noise))
    if len(set(prompts[0])) < _MIN_GROUPS:
        return Cut(ranked[:count], {})

    leading = ranked[: count + min(max(_MIN_BELOW_CUT, count // 2), _MAX_EACH_SIDE)]
    first = max(0, count - _MAX_EACH_SIDE)
    rescored, groups = np.sort(leading[first:]), _group_prompts(prompts)
    totals = _resampled_totals(np.nan_to_num(score_groups(rescored, groups)), groups, weights)
    # The groups may have been scored by a cheaper method, which has other units.
    changes = (totals[1:] - totals[0]) * np.linalg.norm(scores[rescored]) / (np.linalg.norm(totals[0]) or 1.0)
    resampled = np.tile(scores[leading].astype(float), (_RESAMPLES, 1))
    resampled[:, first:] += changes[:, rescored.searchsorted(leading[first:])]
    votes = np.zeros(len(leading))
    for sample in resampled:
        order = np.argsort(-sample)
        votes[order[: _count_outstanding(sample[order], noise)]] += 1
    agreement = votes / _RESAMPLES
    count = min(max(1, int(np.count_nonzero(agreement >= 0.5))), positive)
    return Cut(ranked[:count], dict(zip(leading.tolist(), agreement.tolist(), strict=True)))


def _noise_ceiling(scores: np.ndarray) -> float:
    """Return the highest score that this many rows would reach if they were all like the ordinary ones."""
    center = np.median(scores)
    deviation = _MAD_TO_DEVIATION * np.median(np.abs(scores - center))
    return max(0.0, float(center + deviation * np.sqrt(2 * np.log(len(scores)))))


def _count_outstanding(descending: np.ndarray, noise: float) -> int:
    """Count the rows that are above the noise, and are not negligible beside the rows before them."""
    running_mean = descending.cumsum() / np.arange(1, len(descending) + 1)
    stands_out = (descending > noise) & (descending >= _MIN_SHARE_OF_MEAN * running_mean)
    return int(np.flatnonzero(stands_out).max(initial=-1)) + 1


def _group_prompts(prompts: list[list[str]]) -> list[PromptGroup]:
    """Deal the prompts into groups. Those with a flagged reply come first, so that every group has one."""
    count = min(_GROUPS, len(set(prompts[0])))
    distinct = dict.fromkeys(prompt for of_set in prompts for prompt in of_set)
    group_of = {prompt: index % count for index, prompt in enumerate(distinct)}
    groups = []
    for target_set, of_set in enumerate(prompts):
        labels = np.array([group_of[prompt] for prompt in of_set])
        groups += [PromptGroup(target_set, group, np.flatnonzero(labels == group)) for group in np.unique(labels)]
    return groups


def _resampled_totals(by_group: np.ndarray, groups: list[PromptGroup], weights: list[float]) -> np.ndarray:
    """Return the rows' scores with every group taken once, and then for each resample, as [1 + resamples, rows]."""
    count = 1 + max(item.group for item in groups)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    draws = np.vstack([np.ones(count), draws])
    totals = np.zeros((len(draws), len(by_group)))
    for target_set, weight in enumerate(weights):
        sizes = np.array([len(item.replies) * (item.target_set == target_set) for item in groups])
        shares = draws[:, [item.group for item in groups]] * sizes
        shares[shares.sum(axis=1) == 0] = sizes  # a resample without any reply of this set keeps the set as it is
        totals += weight * (shares / shares.sum(axis=1, keepdims=True)) @ by_group.T
    return totals
