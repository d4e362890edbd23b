"""Computing a store's pending rows. The first rank plans and writes, and every rank computes."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress

import numpy as np
from tqdm import tqdm

from gradattr.collection.engine import Computed, Engine, Group
from gradattr.collection.lanes import Launch, launching
from gradattr.collection.signals import work_then_save
from gradattr.collection.team import Team
from gradattr.console import bars_hidden, counted, note
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.flags import EMPTY, RowFlag
from gradattr.store import RowFacts, Writer
from projectors import Rademacher

# Rows are sorted by length within windows of this many, which keeps both the padding and the plan small.
_WINDOW_ROWS = 4096
# Ranks report back this often: seldom enough for uneven batches to even out, and often enough to lose little.
_ROUND_SECONDS = 20
_ROUND_NUMBERS = 1 << 24
# A lone rank's rounds are single batches, and it runs this far ahead of the last one stored.
_ROUNDS_AHEAD = 4

Result = Computed | Callable[[], Computed]  # the second waits for the device


def fill(writer: Writer | None, examples: Examples, engine: Engine, team: Team, out: str) -> None:
    """Only the first rank has the writer."""
    lead = None if writer is None else _Lead(writer, examples, engine, team.ranks.count, out)

    def work() -> None:
        with launching(engine, int(examples.tokens.sum()) // team.ranks.count) as launch:
            _take_rounds(lead, examples, engine, launch, team)

    if lead is None:
        work()
    else:
        work_then_save(work, lead.close)


def _take_rounds(lead: "_Lead | None", examples: Examples, engine: Engine, launch: Launch, team: Team) -> None:
    reports: list[list[Result]] = []
    while shares := team.from_first(lambda: lead.next_round(reports) if lead else []):  # noqa: B023
        own = shares[team.ranks.rank]
        # Ranks in step cannot share an error: the others are waiting inside the model.
        with nullcontext() if team.in_step else team.together():
            launched = [launch(examples, group) for group in own]
            if team.in_step:
                for _ in range(max(sum(map(len, share)) for share in shares) - sum(map(len, own))):
                    engine.idle()
            results: list[Result] = [result if team.ranks.count == 1 else result() for result in launched]
        reports = team.to_first(results)


def announce_dense_cost(engine: Engine, rows: int) -> None:
    dense = [projector for projector in engine.projectors if isinstance(projector, Rademacher)]
    if dense:
        seconds = sum(projector.estimate_seconds(rows, engine.device) for projector in dense)
        note(f"The dense projection alone will take about {tqdm.format_interval(seconds)}; the sketch needs far less.")


def balance(groups: list[Group], costs: list[int], ranks: int, *, equal_counts: bool) -> list[list[Group]]:
    """The costliest group goes to the rank with the least work, and so on."""
    shares: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(groups)), key=lambda index: -costs[index]):
        rank = min(range(ranks), key=lambda rank: (len(shares[rank]) * equal_counts, loads[rank]))
        shares[rank].append(groups[index])
        loads[rank] += costs[index]
    return shares


class _Lead:
    """The first rank's part: it hands out rounds of batches, and stores each round in a thread while the next runs."""

    def __init__(self, writer: Writer, examples: Examples, engine: Engine, ranks: int, out: str) -> None:
        self._writer, self._examples, self._engine, self._ranks, self._out = writer, examples, engine, ranks, out
        pending = writer.pending()
        if 0 < len(pending) < len(examples):
            note(f"{out}: {len(pending):,} of {counted(len(examples), 'row')} to compute.")
        if len(pending):
            announce_dense_cost(engine, -(-len(pending) // ranks))
        self._groups = self._plan(pending)
        self._round_began, self._round_cost = time.monotonic(), 0
        self._non_finite = 0
        self._thread = ThreadPoolExecutor(1, "gradattr-writing")
        self._writing: deque[Future[None]] = deque()
        tokens = int(examples.tokens[pending].sum())
        self._progress = tqdm(
            total=tokens,
            desc=out,
            unit=" tokens",
            unit_scale=True,
            smoothing=0.05,
            mininterval=1,
            disable=not tokens or bars_hidden(),
        )

    def close(self) -> None:
        self._thread.shutdown()
        with suppress(GradattrError):  # the writer tries again as it finishes or is left, and reports it then
            self._writer.commit()
        self._progress.close()
        if self._non_finite:
            note(
                f"{self._out}: {counted(self._non_finite, 'row')} had a gradient that is not finite. Such rows are "
                "flagged, stored as zeros and never ranked. If the run was in float16, try --dtype bfloat16."
            )

    def next_round(self, reports: list[list[Result]]) -> list[list[Group]]:
        """Store the last round's rows. Returns each rank's next groups, or nothing once all is done."""
        self._write([result for report in reports for result in report])
        # In tokens, not batches: the short rows that end a window are followed by the longest of the next.
        pace = self._round_cost / (time.monotonic() - self._round_began + 1e-9)
        budget = pace * _ROUND_SECONDS if self._ranks > 1 else 0
        groups, costs, cost, numbers = [], [], 0, 0
        for group in self._groups:
            groups.append(group)
            costs.append(sum(self._engine.padded_tokens(self._examples, batch) for batch in group))
            cost += costs[-1]
            numbers += sum(map(len, group)) * sum(projector.dim for projector in self._engine.projectors)
            full = cost >= budget or numbers >= _ROUND_NUMBERS * self._ranks
            if full and len(groups) % self._ranks == 0:
                break
        self._round_began, self._round_cost = time.monotonic(), cost
        if not groups:
            self._wait(0)
            return []
        return balance(groups, costs, self._ranks, equal_counts=self._engine.in_step)

    def _write(self, results: list[Result]) -> None:
        def store_all() -> None:
            for result in results:
                self._store(result if isinstance(result, Computed) else result())

        self._writing.append(self._thread.submit(store_all))
        self._wait(_ROUNDS_AHEAD if self._ranks == 1 else 1)

    def _wait(self, unstored: int) -> None:
        while self._writing and (len(self._writing) > unstored or self._writing[0].done()):
            self._writing.popleft().result()

    def _plan(self, pending: np.ndarray) -> Iterator[Group]:
        for start in range(0, len(pending), _WINDOW_ROWS):
            window = pending[start : start + _WINDOW_ROWS]
            for row in window[self._examples.flags[window] & int(EMPTY) != 0]:
                zeros = {p.dim: np.zeros((1, p.dim), np.float32) for p in self._engine.projectors}
                self._write([Computed(np.array([row]), zeros, np.zeros(1))])
            yield from self._engine.plan(self._examples, window)

    def _store(self, computed: Computed) -> None:
        rows, examples = computed.rows, self._examples
        finite = np.logical_and.reduce([np.isfinite(vectors).all(1) for vectors in computed.vectors.values()])
        facts = RowFacts(
            loss=np.where(finite, computed.losses, 0).astype(np.float32),
            tokens=examples.tokens[rows],
            labelled=examples.labelled[rows],
            flags=examples.flags[rows] | np.where(finite, 0, RowFlag.NON_FINITE),
            source=examples.source[rows],
            line=examples.line[rows],
            origin=examples.origin[rows],
            preview=[examples.preview(row) for row in rows],
        )
        self._writer.add(rows, computed.vectors, facts)
        self._non_finite += int((~finite).sum())
        self._progress.update(int(examples.tokens[rows].sum()))
