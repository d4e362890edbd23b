"""Scores as a .npy file, with a record of which rows they belong to."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.console import note
from gradattr.scoring.comparison import Comparison, ScoreBlock
from gradattr.store import Store
from gradattr.store.exporting import prepare_output, row_tensors
from gradattr.store.files import explained
from gradattr.store.reader import identity_of
from gradattr.store.record import write_array


def save_scores(comparison: Comparison, blocks: Iterable[ScoreBlock], out: Path, overwrite: bool) -> None:
    inputs = comparison.inputs
    prepare_output(out, comparison.shape, [inputs.train, *inputs.targets], overwrite, None)
    usable = np.zeros(len(inputs.train), bool)

    def scores() -> Iterable[np.ndarray]:
        for block in blocks:
            usable[block.start : block.start + len(block.usable)] = block.usable
            yield block.scores

    def tensors() -> dict[str, np.ndarray]:
        targets = np.concatenate([item.usable for item in comparison.sets])
        return row_tensors(inputs.train) | {"usable": usable, "target_usable": targets}

    content = {
        "metric": comparison.metric,
        "aggregate": comparison.aggregate,
        "weights": list(comparison.weights),
        "dim": inputs.dim,
        "train": _source(inputs.train),
        "targets": [_source(store) for store in inputs.targets],
    }
    with explained(out):
        write_array(out, comparison.shape, scores(), "scores", content, tensors)
    note(f"Wrote float32 {list(comparison.shape)} to {out}.")


def _source(store: Store) -> dict[str, Any]:
    identity = identity_of(store)
    return {"name": str(store.path), "rows": len(store), **(identity.to_json() if identity else {"header": None})}
