"""The vectors that training rows are multiplied with: one for each group of targets, the mean of its gradients."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from tqdm import tqdm

from gradattr.collection.engine import Engine
from gradattr.collection.team import Team
from gradattr.console import bars_hidden
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.scoring.groups import Groups
from gradattr.store.numbers import row_norms

_SHORTEST = 1e-30  # float32 cannot scale a shorter gradient to length 1


class Mean(NamedTuple):
    """A group of one TARGET's rows. Without an aggregate, and for max, every row is a group."""

    name: str
    examples: Examples
    rows: np.ndarray


def means_of(name: str, examples: Examples, groups: Groups) -> list[Mean]:
    return [Mean(name, examples, np.flatnonzero(groups.shares(np.array([at]))[0])) for at in range(len(groups.names))]


def one_for_each(usable: np.ndarray) -> Groups:
    return Groups(list(map(str, range(len(usable)))), usable)


def means_digest(means: Sequence[Mean]) -> str:
    return xxhash.xxh3_128_hexdigest(repr([mean.examples.hashes[mean.rows].tolist() for mean in means]).encode())


def mean_vectors(means: Sequence[Mean], shares: Sequence[float], unit: bool, engine: Engine, team: Team) -> Tensor:
    """[means, parameters] on every rank, or with `shares` their weighted sum as [1, parameters].

    `engine` gives whole gradients, which `unit` first scales to length 1.
    """
    size, ranks = engine.projectors[0].dim, team.ranks
    places: dict[Examples, dict[int, int]] = {}
    for at, mean in enumerate(means):
        places.setdefault(mean.examples, {}).update(dict.fromkeys(mean.rows.tolist(), at))
    work = [(own, group) for own, rows in places.items() for group in engine.plan(own, np.array(sorted(rows)))]
    share, faults = work[ranks.rank :: ranks.count], []
    with nullcontext() if team.in_step else team.together():
        vectors_DP = torch.zeros(1 if shares else len(means), size, dtype=torch.float32)
        quiet = not ranks.first or bars_hidden()
        for examples, group in tqdm(share, "targets", unit=" batches", delay=2, leave=False, disable=quiet):
            rows, gradients, _ = engine.compute(examples, group)
            for row, gradient, length in zip(rows.tolist(), gradients[size], row_norms(gradients[size]), strict=True):
                at = places[examples][row]
                if _SHORTEST < length < np.inf:
                    vector_P, weight = (vectors_DP[0], shares[at]) if shares else (vectors_DP[at], 1.0)
                    weight /= len(means[at].rows) * (length if unit else 1)
                    vector_P.add_(torch.from_numpy(gradient), alpha=weight)
                else:
                    faults.append(_fault(means[at].name, row, length))
        if team.in_step and len(share) * ranks.count < len(work):
            engine.idle()
    for fault in sum(team.share(faults[:1]), []):
        raise GradattrError(fault)
    if ranks.count > 1:
        dist.all_reduce(vectors_DP, group=team.control)
    return vectors_DP


def _fault(name: str, row: int, length: float) -> str:
    if np.isfinite(length):
        return f"Row {row} of {name} has a gradient of zero, so nothing can be scored against it. Leave it out."
    return f"Row {row} of {name} has a gradient that is not finite. Leave it out, or try --dtype bfloat16 or float32."
