"""Groups examples of similar length into batches under a token budget, and pads them for the model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradattr.data.examples import Examples
from gradattr.data.flags import EMPTY
from gradattr.data.shapes.token_ids import IGNORED

# Where a sequence is cut: at the position that predicts its last label, at that label, or at its end.
Stop = Literal["prediction", "label", "end"]
BATCH_TOKENS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class Batch:
    """Rows as right-padded sequences. Suffixes give shapes: B rows, S sequences, T positions.

    A plain row is one sequence and a preference pair is two, chosen first. A batch holds one kind only, and a
    row's sequences are adjacent. A row's loss is the sum over its sequences of `weight` times the summed
    cross-entropy: the weight is 1 / labelled tokens for a plain row, and +1 and -1 for a pair.
    """

    rows_B: np.ndarray  # int64 row numbers in the data
    ids_ST: np.ndarray  # int64, padded with 0, which every embedding has
    next_ST: np.ndarray  # int64 token that each position must predict, or IGNORED: labels, already shifted
    lengths_S: np.ndarray  # int64 positions in use
    weights_S: np.ndarray  # float32

    @property
    def sequences_per_row(self) -> int:
        return len(self.ids_ST) // len(self.rows_B)


def plan_batches(examples: Examples, rows: np.ndarray, *, token_budget: int, max_rows: int | None) -> list[np.ndarray]:
    """Split the non-empty rows into batches. The longest come first, so that running out of memory happens early."""
    rows = np.asarray(rows, dtype=np.int64)
    rows = rows[examples.flags[rows] & int(EMPTY) == 0]
    rows = rows[np.argsort(-examples.lengths[rows], kind="stable")]
    batches = []
    for sequences, group in ((1, rows[~examples.is_pair[rows]]), (2, rows[examples.is_pair[rows]])):
        batch_sizes = np.clip(token_budget // (sequences * examples.lengths[group].astype(np.int64)), 1, max_rows)
        start = 0
        while start < len(group):
            batches.append(group[start : start + batch_sizes[start]])
            start += len(batches[-1])
    return sorted(batches, key=lambda batch: -examples.lengths[batch[0]])


def collate(examples: Examples, rows: np.ndarray, stop: Stop = "prediction") -> Batch:
    """Pad rows into a Batch, cutting each sequence where `stop` says."""
    rows = np.asarray(rows, dtype=np.int64)
    if not len(rows) or len(set(examples.is_pair[rows])) > 1 or (examples.flags[rows] & int(EMPTY)).any():
        raise ValueError("A batch needs rows of one kind and no empty ones, as plan_batches gives them.")
    sequences = [sequence for row in rows for sequence in examples.sequences(row)]
    lengths_S = np.array([np.flatnonzero(sequence.labels != IGNORED)[-1] for sequence in sequences], dtype=np.int64)
    if stop == "label":
        lengths_S += 1
    elif stop == "end":
        lengths_S = np.array([len(sequence.ids) for sequence in sequences])
    ids_ST = np.zeros((len(sequences), lengths_S.max()), dtype=np.int64)
    next_ST = np.full_like(ids_ST, IGNORED)
    for index, (sequence, length) in enumerate(zip(sequences, lengths_S, strict=True)):
        ids_ST[index, :length] = sequence.ids[:length]
        following = sequence.labels[1 : length + 1]
        next_ST[index, : len(following)] = following
    return Batch(rows, ids_ST, next_ST, lengths_S, np.array([s.weight for s in sequences], dtype=np.float32))
