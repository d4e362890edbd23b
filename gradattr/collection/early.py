"""Gradients for the first rows of a file whose later rows are still being tokenised.

A store's header holds the hash of all rows, so nothing can be written yet: the results wait in memory.
"""

import os
from collections.abc import Iterator
from itertools import count

import numpy as np

from gradattr.collection.ahead import Tokenising
from gradattr.collection.engine import Computed, Engine, Group
from gradattr.collection.request import Job
from gradattr.collection.rounds import WINDOW_ROWS, Result, arrived, take_rounds
from gradattr.collection.team import Team
from gradattr.data import Examples
from gradattr.store.documents import array_digest
from gradattr.store.reader import as_path
from gradattr.store.record import is_npy, work_folder

# On a CPU, gradients would take the very cores that tokenising needs.
_DEVICES = ("cuda",)
_HELD_NUMBERS = 1 << 26


def early_rows(job: Job, tokenising: Tokenising, engine: Engine, team: Team) -> list[Computed]:
    """Only the first rank gets them. They are the batches that `fill` would begin with, so it gives the same store."""
    if not team.from_first(lambda: engine.device.type in _DEVICES and _needs_every_row(job)):
        return []
    held: list[Result] = []
    room = _HELD_NUMBERS // sum(projector.dim for projector in engine.projectors)

    def plan(examples: Examples, window: np.ndarray) -> Iterator[Group]:
        nonlocal room
        for group in engine.plan(examples, window):
            room -= sum(map(len, group))
            if room < 0 or tokenising.has_ended():
                return
            yield group

    for start in count(0, WINDOW_ROWS):
        examples = tokenising.first_rows(start + WINDOW_ROWS) if room > 0 else None
        # Ranks whose rows differ are refused afterwards, as are bad rows.
        digests = team.share(None if examples is None else array_digest(examples.hashes))
        if examples is None or len(set(digests)) > 1:
            break
        take_rounds(plan(examples, np.arange(start, len(examples))), held.extend, examples, engine, engine.launch, team)
    return list(map(arrived, held))


def _needs_every_row(job: Job) -> bool:
    out = as_path(job.out)
    begun = os.path.exists(out) or (is_npy(out) and os.path.exists(work_folder(out)))
    return not job.options.work.part and (job.options.overwrite or not begun)
