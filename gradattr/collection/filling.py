"""Computing a store's pending rows."""

import numpy as np
from tqdm import tqdm

from gradattr.collection.engine import Computed, Engine
from gradattr.console import counted, note
from gradattr.data import Examples
from gradattr.flags import EMPTY, RowFlag
from gradattr.store import RowFacts, Writer
from projectors import Rademacher

# Rows are sorted by length within windows of this many, which keeps both the padding and the plan small.
_WINDOW_ROWS = 4096


def fill(writer: Writer, examples: Examples, engine: Engine, out: str) -> None:
    pending = writer.pending()
    if not len(pending):
        return
    if len(pending) < len(examples):
        note(f"{out}: {len(pending):,} of {counted(len(examples), 'row')} to compute.")
    announce_dense_cost(engine, len(pending))
    non_finite = 0
    tokens = int(examples.tokens[pending].sum())
    with tqdm(total=tokens, desc=out, unit=" tokens", unit_scale=True, smoothing=0.05, mininterval=1) as progress:
        for start in range(0, len(pending), _WINDOW_ROWS):
            window = pending[start : start + _WINDOW_ROWS]
            for row in window[examples.flags[window] & int(EMPTY) != 0]:
                zeros = {projector.dim: np.zeros((1, projector.dim), np.float32) for projector in engine.projectors}
                _store(writer, examples, Computed(np.array([row]), zeros, np.zeros(1)), progress)
            for group in engine.plan(examples, window):
                non_finite += _store(writer, examples, engine.compute(examples, group), progress)
    if non_finite:
        note(
            f"{out}: {counted(non_finite, 'row')} had a gradient that is not finite. Such rows are flagged, stored as "
            "zeros and never ranked. If the run was in float16, try --dtype bfloat16."
        )


def announce_dense_cost(engine: Engine, rows: int) -> None:
    dense = [projector for projector in engine.projectors if isinstance(projector, Rademacher)]
    if dense:
        seconds = sum(projector.estimate_seconds(rows, engine.device) for projector in dense)
        note(f"The dense projection alone will take about {tqdm.format_interval(seconds)}; the sketch needs far less.")


def _store(writer: Writer, examples: Examples, computed: Computed, progress: tqdm) -> int:
    """Returns the number of rows that were not finite."""
    rows = computed.rows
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
    writer.add(rows, computed.vectors, facts)
    progress.update(int(examples.tokens[rows].sum()))
    return int((~finite).sum())
