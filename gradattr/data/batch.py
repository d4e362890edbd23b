"""A padded batch: what the data stage hands to the gradient and training stages."""

from dataclasses import dataclass

import numpy as np

IGNORED = -100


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
